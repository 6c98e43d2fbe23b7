//! Registering volumes, and keeping the plugins' records.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::claims;
use crate::model::{
    Applied, AttachmentKey, AttachmentMode, Capability, Name, NodeId, Plugin, PluginInstance, Refusal, Share,
    State, Txn, Volume, VolumeKey, VolumeSpec, limits,
};

/// The name of a node that has the volume.
fn holder_name(state: &State, key: &VolumeKey) -> Name {
    state.attachments_of(key).next().map(|attachment| attachment.site.name.clone()).unwrap_or_default()
}

fn in_use(state: &State, key: &VolumeKey, advice: &str) -> Refusal {
    let holder = holder_name(state, key);
    Refusal::Conflict(format!("volume in use: {key} is claimed by or attached to {holder}; {advice}"))
}

fn check_change(state: &State, key: &VolumeKey, old: &VolumeSpec, new: &VolumeSpec) -> Result<(), Refusal> {
    let fixed = [
        ("name", old.name == new.name),
        ("external ID", old.external_id == new.external_id),
        ("plugin", old.plugin == new.plugin),
        ("parameters", old.parameters == new.parameters),
    ];
    if let Some((what, _)) = fixed.iter().find(|(_, is_same)| !is_same) {
        return Err(Refusal::Conflict(format!(
            "volume {key}: its {what} cannot be changed; deregister it first"
        )));
    }
    // A node would keep the old directory mounted, where the check for aliases no longer sees it.
    if is_busy(state, key) && Share::named_by(&old.context) != Share::named_by(&new.context) {
        return Err(in_use(state, key, "the share in its context cannot change until it is free"));
    }
    match state.volume_tally(key).modes() {
        Some(_) if old.mount != new.mount => {
            Err(in_use(state, key, "its mount options cannot change until it is free"))
        }
        Some(modes) if !new.capabilities.contains(&modes) => {
            Err(in_use(state, key, &format!("keep its capability for {modes}")))
        }
        _ => Ok(()),
    }
}

/// Whether the plugin may find this volume's storage by its external ID alone.
fn is_found_by_id(state: &State, spec: &VolumeSpec) -> bool {
    if spec.capabilities.iter().any(|modes| modes.medium == AttachmentMode::BlockDevice) {
        return true;
    }
    let Some(plugin) = state.plugin(&spec.plugin) else { return true };
    let has_met_controller = !plugin.capabilities.is_empty() || state.has_controller(plugin);
    if plugin.controller_required && !has_met_controller {
        return true;
    }
    // CSI's detach carries no context.
    plugin.can(Capability::Attach)
}

/// Claims and attachments are kept by volume, so two names for one disk would undo each other's.
fn is_alias(state: &State, one: &VolumeSpec, other: &VolumeSpec) -> bool {
    if one.plugin != other.plugin || one.external_id != other.external_id {
        return false;
    }
    if is_found_by_id(state, one) || is_found_by_id(state, other) {
        return true;
    }
    match (Share::named_by(&one.context), Share::named_by(&other.context)) {
        (Some(one), Some(other)) => one.overlaps(&other),
        _ => true,
    }
}

/// The registered volumes that have the plugin and the external ID of `spec`.
fn with_same_external_id(state: &State, spec: &VolumeSpec) -> Vec<VolumeKey> {
    let volumes = state.plugin_tally(&spec.plugin).volumes;
    volumes
        .range((spec.external_id.clone(), VolumeKey::new("", ""))..)
        .take_while(|(id, _)| *id == spec.external_id)
        .map(|(_, key)| key.clone())
        .collect()
}

/// Names `other` to someone who may only know of the namespace of `key`.
fn mention(other: &VolumeKey, key: &VolumeKey) -> String {
    if other.namespace == key.namespace {
        format!("volume {other}")
    } else {
        "a volume of another namespace".into()
    }
}

fn check(
    state: &State,
    key: &VolumeKey,
    spec: &VolumeSpec,
    earlier: &[(VolumeKey, Arc<VolumeSpec>)],
) -> Result<(), Refusal> {
    Refusal::unless_empty(spec.problems(key))?;
    let invalid = |problem: String| Err(Refusal::Invalid(vec![problem]));
    state.namespace(&key.namespace).ok_or_else(|| Refusal::NoSuchNamespace(key.namespace.clone()))?;
    if state.plugin(&spec.plugin).is_none() {
        return Err(Refusal::UnknownPlugin(spec.plugin.clone()));
    }
    if spec.external_id.is_empty() || earlier.iter().any(|(other, _)| other == key) {
        return invalid(format!("volume {key} has no external ID, or is given twice"));
    }
    let same_id = with_same_external_id(state, spec);
    let stored = same_id.iter().filter_map(|other| Some((other, &state.volume(other)?.spec)));
    let mut others = stored.chain(earlier.iter().map(|(other, spec)| (other, spec)));
    if let Some((other, _)) =
        others.find(|(other, other_spec)| *other != key && is_alias(state, spec, other_spec))
    {
        let other = mention(other, key);
        return Err(Refusal::Conflict(format!(
            "volume {key} is the same disk as {other}, which could give it two writers; use that one"
        )));
    }
    state.volume(key).map_or(Ok(()), |old| check_change(state, key, &old.spec, spec))
}

pub(crate) fn register(txn: &mut Txn<'_>, volumes: &[(VolumeKey, Arc<VolumeSpec>)]) -> Applied {
    if !(1..=limits::VOLUMES_AT_ONCE).contains(&volumes.len()) {
        return Err(Refusal::Invalid(vec![format!(
            "missing volume definition, or over the limit of {} in one request",
            limits::VOLUMES_AT_ONCE
        )]));
    }
    volumes.iter().enumerate().try_for_each(|(at, (key, spec))| check(txn, key, spec, &volumes[..at]))?;
    for (key, spec) in volumes {
        let fresh = Volume {
            key: key.clone(),
            spec: spec.clone(),
            deleting_until: None,
            suspects: Vec::new(),
            events: Vec::new(),
            created_at: txn.now,
            modified_at: txn.now,
            create_index: txn.index,
            modify_index: txn.index,
        };
        let volume = txn.volume(key).map_or(fresh, |old| Volume { spec: spec.clone(), ..Volume::clone(old) });
        txn.set_volume(key, Some(volume));
        // New secrets may be just what a failed call lacked.
        let attachments: Vec<AttachmentKey> =
            txn.attachments_of(key).map(|attachment| attachment.key()).collect();
        claims::retry(txn, &attachments);
    }
    Ok(Vec::new())
}

/// A detach that has been overridden no longer counts.
fn is_busy(state: &State, key: &VolumeKey) -> bool {
    state.attachments_of(key).any(|it| !it.claims.is_empty() || (it.owes_detach() && !it.overridden))
}

pub(crate) fn deregister(txn: &mut Txn<'_>, key: &VolumeKey, force: bool) -> Applied {
    txn.volume(key).ok_or_else(|| Refusal::NoSuchVolume(key.clone()))?;
    let mut holders = txn.attachments_of(key).flat_map(|attachment| attachment.claims.keys());
    if holders.any(|id| txn.alloc(*id).is_some_and(|alloc| !alloc.has_ended())) {
        return Err(in_use(txn, key, "stop the job that uses it first"));
    }
    drop(holders);
    if !force && is_busy(txn, key) {
        return Err(Refusal::VolumeNotReleased { volume: key.clone(), node_name: holder_name(txn, key) });
    }
    for attachment in txn.attachments_of(key).map(|attachment| attachment.key()).collect::<Vec<_>>() {
        txn.set_attachment(&attachment, None);
    }
    txn.set_volume(key, None);
    Ok(Vec::new())
}

fn check_can_delete(state: &State, volume: &Volume) -> Result<(), Refusal> {
    let key = &volume.key;
    if is_busy(state, key) {
        return Err(in_use(state, key, "it can be deleted once it is free"));
    }
    // CSI's delete carries no context, so it could destroy the storage of either.
    match with_same_external_id(state, &volume.spec).iter().find(|other| *other != key) {
        Some(other) => Err(Refusal::Conflict(format!(
            "volume {key} has the same external ID as {}, and the plugin deletes by that alone; \
             deregister it instead",
            mention(other, key)
        ))),
        None => Ok(()),
    }
}

/// Bars claims for as long as a call to destroy the storage may take, or with `None` lifts the bar.
pub(crate) fn mark_deleting(txn: &mut Txn<'_>, key: &VolumeKey, span: Option<Duration>) -> Applied {
    let volume = txn.volume(key).ok_or_else(|| Refusal::NoSuchVolume(key.clone()))?;
    if span.is_some() {
        check_can_delete(txn, volume)?;
    }
    let until = span.map(|span| txn.now + span);
    txn.edit_volume(key, |volume| volume.deleting_until = until);
    Ok(Vec::new())
}

fn plugin_to_edit(txn: &Txn<'_>, id: &Name) -> Plugin {
    txn.plugin(id).map(|plugin| Plugin::clone(plugin)).unwrap_or_else(|| Plugin {
        id: id.clone(),
        provider: String::new(),
        version: String::new(),
        controller_required: false,
        capabilities: BTreeSet::new(),
        hosted: false,
        created_at: txn.now,
        modified_at: txn.now,
        create_index: txn.index,
        modify_index: txn.index,
    })
}

fn learn(txn: &mut Txn<'_>, instance: &PluginInstance, is_hosted: bool) {
    let mut plugin = plugin_to_edit(txn, &instance.id);
    if !instance.provider.is_empty() {
        (plugin.provider, plugin.version) = (instance.provider.clone(), instance.version.clone());
    }
    plugin.controller_required |= instance.controller_required || instance.kind.controls();
    plugin.hosted |= is_hosted;
    if instance.kind.controls() {
        plugin.capabilities =
            instance.capabilities.iter().copied().filter(|can| *can != Capability::Stage).collect();
    }
    txn.set_plugin(&instance.id, Some(plugin));
}

/// Takes note of the plugins that a node has just reported. Calls that failed there may now work.
pub(crate) fn meet_plugins(txn: &mut Txn<'_>, node: NodeId, old: &[PluginInstance], new: &[PluginInstance]) {
    for instance in new.iter().filter(|instance| instance.healthy && !old.contains(instance)) {
        learn(txn, instance, false);
        let concerned: Vec<AttachmentKey> = match instance.kind.controls() {
            true => {
                txn.failing_attachments().filter(|it| it.plugin == instance.id).map(|it| it.key()).collect()
            }
            false => txn.attachments_on(node).map(|it| it.key()).collect(),
        };
        claims::retry(txn, &concerned);
    }
}

pub(crate) fn host_controllers(txn: &mut Txn<'_>, controllers: &[PluginInstance]) -> Applied {
    Refusal::unless_empty(controllers.iter().flat_map(PluginInstance::problems).collect())?;
    let is_dropped =
        |plugin: &&Arc<Plugin>| plugin.hosted && controllers.iter().all(|kept| kept.id != plugin.id);
    for plugin in txn.plugins().filter(is_dropped).cloned().collect::<Vec<_>>() {
        txn.set_plugin(&plugin.id, Some(Plugin { hosted: false, ..Plugin::clone(&plugin) }));
    }
    controllers.iter().for_each(|controller| learn(txn, controller, true));
    Ok(Vec::new())
}

pub(crate) fn delete_plugin(txn: &mut Txn<'_>, id: &Name) -> Applied {
    let plugin = txn.plugin(id).ok_or_else(|| Refusal::NoSuchPlugin(id.clone()))?;
    let tally = txn.plugin_tally(id);
    if plugin.hosted || !tally.is_empty() {
        return Err(Refusal::Conflict(format!(
            "plugin in use: {id} has {} volumes, {} jobs and {} instances; remove those first",
            tally.volumes.len(),
            tally.jobs.len(),
            tally.nodes.union(tally.controllers).len() + usize::from(plugin.hosted)
        )));
    }
    txn.set_plugin(id, None);
    Ok(Vec::new())
}
