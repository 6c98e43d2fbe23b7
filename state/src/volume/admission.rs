//! Whether an allocation may claim a volume, by its access mode and by who holds it.

use crate::model::{
    Access, Alloc, AllocId, Capability, ClaimConflict, ClaimPhase, Modes, Node, NodeId, Refusal, State,
    Timestamp, Volume, VolumeKey, VolumeRequest,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Admission {
    /// The node may mount it.
    Granted,
    /// The claim is stored, and the volume is being attached.
    Reserved,
    /// Nothing stands in the way of a claim.
    Open,
    Denied(ClaimConflict),
}

/// What keeps a volume from being used in this way on any node.
pub(crate) fn usable_volume<'s>(
    state: &'s State,
    key: &VolumeKey,
    modes: Modes,
) -> Result<&'s Volume, String> {
    let volume = state.volume(key).ok_or_else(|| format!("volume {key} is not registered"))?;
    if !volume.spec.capabilities.contains(&modes) {
        return Err(format!("volume {key} has no capability for {modes}"));
    }
    match state.plugin(&volume.spec.plugin) {
        Some(plugin) if !plugin.controller_required || state.has_controller(plugin) => Ok(volume),
        _ => Err(format!("plugin {} has no healthy controller", volume.spec.plugin)),
    }
}

/// What keeps a volume from being mounted on this node.
pub(crate) fn why_unusable_on(state: &State, volume: &Volume, node: &Node) -> Option<String> {
    let plugin = &volume.spec.plugin;
    let Some(instance) = node.profile.node_plugin(plugin).filter(|instance| instance.healthy) else {
        return Some(format!("plugin {plugin} is missing or unhealthy"));
    };
    if instance.external_node.is_empty()
        && state.plugin(plugin).is_some_and(|plugin| plugin.can(Capability::Attach))
    {
        return Some(format!("plugin {plugin} has no ID for the node"));
    }
    (!volume.spec.reaches(&instance.topology))
        .then(|| format!("outside the topology of volume {}", volume.key))
}

/// An earlier identity of this machine with a lost copy, which attaching the volume here would give its disk back.
pub(crate) fn stale_identity(state: &State, volume: &Volume, node: &Node) -> Option<NodeId> {
    let boot = |node: &Node| node.profile.attributes.get("unique.boot_id").cloned();
    let has_restarted = |twin: &Node| boot(twin).zip(boot(node)).is_some_and(|(then, now)| then != now);
    let may_write = |alloc: &Alloc| {
        let fences_itself = state.group_of(alloc).is_some_and(|group| group.self_fence_time().is_some());
        alloc.has_ended()
            && !fences_itself
            && state
                .volumes_of(alloc)
                .any(|(key, it)| key == volume.key && it.modes.access.excludes(!it.read_only))
    };
    let twins = state
        .nodes_known_as(&volume.spec.plugin, &node.profile.node_plugin(&volume.spec.plugin)?.external_node);
    let mut twins =
        twins.into_iter().filter(|twin| twin.id != node.id && !twin.fenced && !has_restarted(twin));
    twins.find(|twin| state.assigned_to(twin.id).any(|alloc| may_write(alloc))).map(|twin| twin.id)
}

/// A claim that shuts out a new one, among those that pass `counts`.
pub(crate) fn conflicting_claim(
    state: &State,
    key: &VolumeKey,
    request: &VolumeRequest,
    counts: impl Fn(NodeId, AllocId) -> bool,
) -> Option<(NodeId, AllocId)> {
    let (tally, access) = (state.volume_tally(key), request.modes.access);
    let (bars_writers, bars_readers) = match access {
        _ if tally.modes().is_some_and(|modes| modes != request.modes) => (true, true),
        // CSI publishes a single-node volume once at a time, even on one node.
        Access::SingleNodeWriter | Access::SingleNodeReader => (true, true),
        Access::MultiNodeSingleWriter => (!request.read_only, false),
        Access::MultiNodeReader | Access::MultiNodeMultiWriter => (false, false),
    };
    let writers = tally.writers.iter().take_while(|_| bars_writers);
    let readers = tally.readers.iter().take_while(|_| bars_readers);
    writers.chain(readers).copied().find(|(node, alloc)| counts(*node, *alloc))
}

/// Whether the controller should attach it for reading only.
pub(crate) fn attaches_read_only(state: &State, volume: &Volume, request: &VolumeRequest) -> bool {
    request.read_only
        && state.plugin(&volume.spec.plugin).is_some_and(|plugin| plugin.can(Capability::AttachReadOnly))
}

/// The allocation, if it is that node's, should run, and asks for the volume.
pub fn claimant<'s>(
    state: &'s State,
    node: NodeId,
    id: AllocId,
    volume: &str,
) -> Result<(&'s Alloc, VolumeKey, &'s VolumeRequest), Refusal> {
    let alloc = state.alloc(id).filter(|alloc| alloc.node == node).ok_or(Refusal::NoSuchAlloc(id))?;
    let (key, request) = state
        .volumes_of(alloc)
        .find(|(key, _)| &*key.id == volume)
        .ok_or_else(|| Refusal::Invalid(vec![format!("allocation {id} does not ask for that volume")]))?;
    if !alloc.is_active() {
        return Err(Refusal::Conflict(format!("allocation {id} is no longer meant to run")));
    }
    state.volume(&key).ok_or_else(|| Refusal::NoSuchVolume(key.clone()))?;
    Ok((alloc, key, request))
}

pub fn admission(
    state: &State,
    alloc: &Alloc,
    key: &VolumeKey,
    request: &VolumeRequest,
    now: Timestamp,
) -> Admission {
    let Some(node) = state.node(alloc.node).filter(|node| node.status.is_connected()) else {
        return Admission::Denied(ClaimConflict::Unusable("the node's heartbeat is missing".into()));
    };
    let here = state.attachment(key, node.id);
    match here.and_then(|here| Some((here.claims.get(&alloc.id)?.phase, here.publish_state.is_usable()))) {
        Some((ClaimPhase::Taken, true)) => Admission::Granted,
        Some(_) => Admission::Reserved,
        None => {
            find_conflict(state, alloc, node, key, request, now).map_or(Admission::Open, Admission::Denied)
        }
    }
}

fn find_conflict(
    state: &State,
    alloc: &Alloc,
    node: &Node,
    key: &VolumeKey,
    request: &VolumeRequest,
    now: Timestamp,
) -> Option<ClaimConflict> {
    if let Some((node, alloc)) = conflicting_claim(state, key, request, |_, _| true) {
        return Some(ClaimConflict::Held { node, alloc });
    }
    let volume = match usable_volume(state, key, request.modes) {
        Ok(volume) if volume.deleting_until.is_some_and(|until| now < until) => {
            return Some(ClaimConflict::Unusable("it is being deleted".into()));
        }
        Ok(volume) => volume,
        Err(why) => return Some(ClaimConflict::Unusable(why)),
    };
    if let Some(why) = why_unusable_on(state, volume, node) {
        return Some(ClaimConflict::Unusable(why));
    }
    let here = state.attachment(key, node.id);
    let has_lost_it = |other: &Alloc| {
        let has_claim = here.is_some_and(|here| here.claims.contains_key(&other.id));
        other.has_ended() || (other.desired.stop.is_some() && !has_claim)
    };
    let mut others = state.assigned_to(node.id).filter(|other| other.id != alloc.id && has_lost_it(other));
    if let Some(stale) = others.find(|other| state.volumes_of(other).any(|(other, _)| other == *key)) {
        return Some(ClaimConflict::StaleAlloc(stale.id));
    }
    let external_id = node.profile.node_plugin(&volume.spec.plugin).map(|instance| &instance.external_node);
    // One machine has one attachment, so the other node's detach would take this one's disk.
    let twin = external_id.and_then(|id| state.attachment_under_other_identity(key, node.id, id));
    if let Some((node, alloc)) = twin.and_then(|twin| Some((twin.site.node, *twin.claims.keys().next()?))) {
        return Some(ClaimConflict::Held { node, alloc });
    }
    if let Some(twin) = stale_identity(state, volume, node) {
        return Some(ClaimConflict::StaleIdentity(twin));
    }
    let differs = here.or(twin).filter(|here| !here.publish_state.is_gone()).is_some_and(|here| {
        let read_only = attaches_read_only(state, volume, request);
        // A reader can share an attachment for writing, while one is there.
        let suits = here.read_only == read_only || (read_only && !here.claims.is_empty());
        here.modes != request.modes || !suits || Some(&here.site.external_id) != external_id
    });
    differs.then_some(ClaimConflict::AttachedOtherwise)
}
