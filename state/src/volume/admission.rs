//! Whether an allocation may claim a volume, by its access mode and by who holds it.

use crate::model::{
    Access, Alloc, AllocId, Attachment, Capability, ClaimConflict, ClaimPhase, Modes, Node, NodeId, Refusal,
    State, Timestamp, Volume, VolumeKey, VolumeRequest,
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

/// Returns the volume, or why no node can use it in these modes.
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

/// Returns why the volume cannot be mounted on this node, if it cannot.
pub(crate) fn why_unusable_on(state: &State, volume: &Volume, node: &Node) -> Option<String> {
    let plugin = &volume.spec.plugin;
    let Some(instance) = node.profile.node_plugin(plugin).filter(|instance| instance.healthy) else {
        return Some(format!("plugin {plugin} is missing or unhealthy"));
    };
    if instance.external_node.is_empty() && plugin_can(state, volume, Capability::Attach) {
        return Some(format!("plugin {plugin} has no ID for the node"));
    }
    if !volume.spec.reaches(&instance.topology) {
        return Some(format!("outside the topology of volume {}", volume.key));
    }
    None
}

pub(super) fn plugin_can(state: &State, volume: &Volume, capability: Capability) -> bool {
    state.plugin(&volume.spec.plugin).is_some_and(|plugin| plugin.can(capability))
}

/// Finds an earlier node identity of this machine whose lost allocation may still run.
///
/// Attaching the volume to the machine again would give that allocation its disk back.
pub(crate) fn stale_identity(state: &State, volume: &Volume, node: &Node) -> Option<NodeId> {
    let plugin = &volume.spec.plugin;
    let external_id = &node.profile.node_plugin(plugin)?.external_node;
    for earlier in state.nodes_known_as(plugin, external_id) {
        if earlier.id == node.id {
            continue;
        }
        if earlier.fenced || has_rebooted_since(earlier, node) {
            continue;
        }
        if state.assigned_to(earlier.id).any(|alloc| is_lost_with_exclusive_access(state, alloc, &volume.key))
        {
            return Some(earlier.id);
        }
    }
    None
}

/// Without both boot IDs, the machine is assumed not to have rebooted.
fn has_rebooted_since(earlier: &Node, current: &Node) -> bool {
    const BOOT_ID: &str = "unique.boot_id";
    match (earlier.profile.attributes.get(BOOT_ID), current.profile.attributes.get(BOOT_ID)) {
        (Some(earlier), Some(current)) => earlier != current,
        _ => false,
    }
}

/// Whether the allocation was given up, does not stop itself, and needs the volume to itself.
fn is_lost_with_exclusive_access(state: &State, alloc: &Alloc, volume: &VolumeKey) -> bool {
    if !alloc.has_ended() {
        return false;
    }
    if state.group_of(alloc).is_some_and(|group| group.self_fence_time().is_some()) {
        return false;
    }
    state.volumes_of(alloc).any(|(key, request)| key == *volume && request.is_exclusive())
}

/// Which of a volume's existing claims rule out a new one.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ConflictsWith {
    Nobody,
    Writers,
    Everyone,
}

fn conflicts_with(request: &VolumeRequest, modes_in_use: Option<Modes>) -> ConflictsWith {
    if modes_in_use.is_some_and(|modes| modes != request.modes) {
        return ConflictsWith::Everyone;
    }
    match request.modes.access {
        // CSI publishes a single-node volume once at a time, even on one node.
        Access::SingleNodeWriter | Access::SingleNodeReader => ConflictsWith::Everyone,
        Access::MultiNodeSingleWriter if request.read_only => ConflictsWith::Nobody,
        Access::MultiNodeSingleWriter => ConflictsWith::Writers,
        Access::MultiNodeReader | Access::MultiNodeMultiWriter => ConflictsWith::Nobody,
    }
}

/// Finds a claim that rules out the requested one, among those that pass `counts`.
pub(crate) fn conflicting_claim(
    state: &State,
    key: &VolumeKey,
    request: &VolumeRequest,
    counts: impl Fn(NodeId, AllocId) -> bool,
) -> Option<(NodeId, AllocId)> {
    let tally = state.volume_tally(key);
    let counts = |&(node, alloc): &(NodeId, AllocId)| counts(node, alloc);
    match conflicts_with(request, tally.modes()) {
        ConflictsWith::Nobody => None,
        ConflictsWith::Writers => tally.writers.iter().copied().find(counts),
        ConflictsWith::Everyone => tally.writers.iter().chain(tally.readers.iter()).copied().find(counts),
    }
}

/// Whether the controller should attach it for reading only.
pub(crate) fn attaches_read_only(state: &State, volume: &Volume, request: &VolumeRequest) -> bool {
    request.read_only && plugin_can(state, volume, Capability::AttachReadOnly)
}

/// Looks up the allocation behind a claim. It must be on that node, be meant to run, and request the volume.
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

/// Decides whether the allocation has its claim already, may take it, or is denied.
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
    if let Some(attachment) = state.attachment(key, node.id)
        && let Some(claim) = attachment.claims.get(&alloc.id)
    {
        if claim.phase == ClaimPhase::Taken && attachment.publish_state.is_usable() {
            return Admission::Granted;
        }
        return Admission::Reserved;
    }
    match find_conflict(state, alloc, node, key, request, now) {
        Some(conflict) => Admission::Denied(conflict),
        None => Admission::Open,
    }
}

/// Returns the first rule that denies a new claim.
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
        Ok(volume) => volume,
        Err(why) => return Some(ClaimConflict::Unusable(why)),
    };
    if volume.deleting_until.is_some_and(|until| now < until) {
        return Some(ClaimConflict::Unusable("it is being deleted".into()));
    }
    if let Some(why) = why_unusable_on(state, volume, node) {
        return Some(ClaimConflict::Unusable(why));
    }
    if let Some(stale) = stale_alloc(state, alloc, key) {
        return Some(ClaimConflict::StaleAlloc(stale));
    }
    let external_id = node.profile.node_plugin(&volume.spec.plugin).map(|instance| &instance.external_node);
    // One machine has one attachment, so a detach for its other identity would take this node's disk.
    let same_machine = external_id.and_then(|id| state.attachment_under_other_identity(key, node.id, id));
    if let Some(other) = same_machine
        && let Some(&holder) = other.claims.keys().next()
    {
        return Some(ClaimConflict::Held { node: other.site.node, alloc: holder });
    }
    if let Some(earlier) = stale_identity(state, volume, node) {
        return Some(ClaimConflict::StaleIdentity(earlier));
    }
    let existing = state.attachment(key, node.id).or(same_machine)?;
    if existing.publish_state.needs_no_detach() {
        return None;
    }
    if Some(&existing.site.external_id) != external_id || !can_share(state, existing, volume, request) {
        return Some(ClaimConflict::AttachedOtherwise);
    }
    None
}

/// Finds another allocation on the claimant's node that has lost its right to the volume, but may still run.
fn stale_alloc(state: &State, claimant: &Alloc, key: &VolumeKey) -> Option<AllocId> {
    let attachment = state.attachment(key, claimant.node);
    for other in state.assigned_to(claimant.node) {
        if other.id == claimant.id {
            continue;
        }
        let has_claim = attachment.is_some_and(|attachment| attachment.claims.contains_key(&other.id));
        let is_stopping_without_claim = other.desired.stop.is_some() && !has_claim;
        if !other.has_ended() && !is_stopping_without_claim {
            continue;
        }
        if state.volumes_of(other).any(|(requested, _)| requested == *key) {
            return Some(other.id);
        }
    }
    None
}

/// Whether an attachment that exists already serves this request too.
fn can_share(state: &State, existing: &Attachment, volume: &Volume, request: &VolumeRequest) -> bool {
    if existing.modes != request.modes {
        return false;
    }
    let wants_read_only = attaches_read_only(state, volume, request);
    if existing.read_only == wants_read_only {
        return true;
    }
    // A reader can share a read-write attachment while another claim keeps it there.
    wants_read_only && !existing.claims.is_empty()
}
