//! Registering, deregistering and deleting volumes.

use std::{sync::Arc, time::Duration};

use super::claims;
use crate::model::{
    Applied, AttachmentKey, AttachmentMode, Capability, Name, Refusal, Share, State, Txn, Volume, VolumeKey,
    VolumeSpec, limits,
};

/// Whether a volume may be deregistered before its claims are released and it is detached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Deregistration {
    OnlyIfReleased,
    Forced,
}

/// The name of a node that has the volume.
fn holder_name(state: &State, key: &VolumeKey) -> Name {
    state.attachments_of(key).next().map(|attachment| attachment.site.name.clone()).unwrap_or_default()
}

fn in_use(state: &State, key: &VolumeKey, advice: &str) -> Refusal {
    let holder = holder_name(state, key);
    Refusal::Conflict(format!("volume in use: {key} is claimed by or attached to {holder}; {advice}"))
}

fn check_change(state: &State, key: &VolumeKey, old: &VolumeSpec, new: &VolumeSpec) -> Result<(), Refusal> {
    if let Some(field) = changed_immutable_field(old, new) {
        return Err(Refusal::Conflict(format!(
            "volume {key}: its {field} cannot be changed; deregister it first"
        )));
    }
    // A node would keep the old directory mounted, where the check for aliases no longer sees it.
    if is_busy(state, key) && Share::named_by(&old.context) != Share::named_by(&new.context) {
        return Err(in_use(state, key, "the share in its context cannot change until it is free"));
    }
    let Some(modes_in_use) = state.volume_tally(key).modes() else { return Ok(()) };
    if old.mount != new.mount {
        return Err(in_use(state, key, "its mount options cannot change until it is free"));
    }
    if !new.capabilities.contains(&modes_in_use) {
        return Err(in_use(state, key, &format!("keep its capability for {modes_in_use}")));
    }
    Ok(())
}

fn changed_immutable_field(old: &VolumeSpec, new: &VolumeSpec) -> Option<&'static str> {
    if old.name != new.name {
        return Some("name");
    }
    if old.external_id != new.external_id {
        return Some("external ID");
    }
    if old.plugin != new.plugin {
        return Some("plugin");
    }
    if old.parameters != new.parameters {
        return Some("parameters");
    }
    None
}

/// Whether the plugin may find this volume's storage by its external ID alone.
fn is_found_by_id(state: &State, spec: &VolumeSpec) -> bool {
    if spec.capabilities.iter().any(|modes| modes.medium == AttachmentMode::BlockDevice) {
        return true;
    }
    let Some(plugin) = state.plugin(&spec.plugin) else { return true };
    let are_capabilities_known = !plugin.capabilities.is_empty() || state.has_controller(plugin);
    if plugin.controller_required && !are_capabilities_known {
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

/// Checks one volume of a request. `earlier` are those before it in the same request.
fn check_registration(
    state: &State,
    key: &VolumeKey,
    spec: &VolumeSpec,
    earlier: &[(VolumeKey, Arc<VolumeSpec>)],
) -> Result<(), Refusal> {
    Refusal::unless_empty(spec.problems(key))?;
    if state.namespace(&key.namespace).is_none() {
        return Err(Refusal::NoSuchNamespace(key.namespace.clone()));
    }
    if state.plugin(&spec.plugin).is_none() {
        return Err(Refusal::UnknownPlugin(spec.plugin.clone()));
    }
    let is_given_twice = earlier.iter().any(|(other, _)| other == key);
    if spec.external_id.is_empty() || is_given_twice {
        return Err(Refusal::Invalid(vec![format!("volume {key} has no external ID, or is given twice")]));
    }
    if let Some(alias) = find_alias(state, key, spec, earlier) {
        let alias = mention(&alias, key);
        return Err(Refusal::Conflict(format!(
            "volume {key} is the same disk as {alias}, which could give it two writers; use that one"
        )));
    }
    match state.volume(key) {
        Some(old) => check_change(state, key, &old.spec, spec),
        None => Ok(()),
    }
}

/// Finds another name for the same disk, among the registered volumes and then in `earlier`.
fn find_alias(
    state: &State,
    key: &VolumeKey,
    spec: &VolumeSpec,
    earlier: &[(VolumeKey, Arc<VolumeSpec>)],
) -> Option<VolumeKey> {
    for other in with_same_external_id(state, spec) {
        if other != *key && state.volume(&other).is_some_and(|volume| is_alias(state, spec, &volume.spec)) {
            return Some(other);
        }
    }
    for (other, other_spec) in earlier {
        if other != key && is_alias(state, spec, other_spec) {
            return Some(other.clone());
        }
    }
    None
}

/// Registers or updates all of these volumes, or none.
pub(super) fn register(txn: &mut Txn<'_>, volumes: &[(VolumeKey, Arc<VolumeSpec>)]) -> Applied {
    if volumes.is_empty() || volumes.len() > limits::VOLUMES_AT_ONCE {
        return Err(Refusal::Invalid(vec![format!(
            "missing volume definition, or over the limit of {} in one request",
            limits::VOLUMES_AT_ONCE
        )]));
    }
    for (position, (key, spec)) in volumes.iter().enumerate() {
        check_registration(txn, key, spec, &volumes[..position])?;
    }
    for (key, spec) in volumes {
        let volume = match txn.volume(key) {
            Some(old) => Volume { spec: spec.clone(), ..Volume::clone(old) },
            None => Volume {
                key: key.clone(),
                spec: spec.clone(),
                deleting_until: None,
                suspects: Vec::new(),
                events: Vec::new(),
                created_at: txn.now,
                modified_at: txn.now,
                create_index: txn.index,
                modify_index: txn.index,
            },
        };
        txn.set_volume(key, Some(volume));
        // New secrets may be just what a failed call lacked.
        let attachments = attachment_keys(txn, key);
        claims::retry(txn, &attachments);
    }
    Ok(Vec::new())
}

fn attachment_keys(state: &State, key: &VolumeKey) -> Vec<AttachmentKey> {
    state.attachments_of(key).map(|attachment| attachment.key()).collect()
}

/// Whether the volume is claimed or still has to be detached. A detach that was overridden does not count.
fn is_busy(state: &State, key: &VolumeKey) -> bool {
    state.attachments_of(key).any(|attachment| {
        let awaits_detach = attachment.has_pending_detach() && !attachment.overridden;
        !attachment.claims.is_empty() || awaits_detach
    })
}

fn is_claimed_by_live_alloc(state: &State, key: &VolumeKey) -> bool {
    let mut holders = state.attachments_of(key).flat_map(|attachment| attachment.claims.keys());
    holders.any(|id| state.alloc(*id).is_some_and(|alloc| !alloc.has_ended()))
}

pub(super) fn deregister(txn: &mut Txn<'_>, key: &VolumeKey, mode: Deregistration) -> Applied {
    if txn.volume(key).is_none() {
        return Err(Refusal::NoSuchVolume(key.clone()));
    }
    if is_claimed_by_live_alloc(txn, key) {
        return Err(in_use(txn, key, "stop the job that uses it first"));
    }
    if mode == Deregistration::OnlyIfReleased && is_busy(txn, key) {
        return Err(Refusal::VolumeNotReleased { volume: key.clone(), node_name: holder_name(txn, key) });
    }
    for attachment in attachment_keys(txn, key) {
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

/// Denies new claims for as long as a call to delete the storage may take. `None` allows them again.
pub(super) fn mark_deleting(txn: &mut Txn<'_>, key: &VolumeKey, span: Option<Duration>) -> Applied {
    let volume = txn.volume(key).ok_or_else(|| Refusal::NoSuchVolume(key.clone()))?;
    if span.is_some() {
        check_can_delete(txn, volume)?;
    }
    let until = span.map(|span| txn.now + span);
    txn.edit_volume(key, |volume| volume.deleting_until = until);
    Ok(Vec::new())
}
