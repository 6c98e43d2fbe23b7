//! The release of claims that a dead node holds.
//!
//! Nomad frees the claims of ended allocations whenever any volume is written. That is the only way to hurry it, and it
//! frees those of every node. So a release is triggered only if no such claim is on a node that may still be writing.

use std::time::Duration;

use reqwest::Method;
use serde_json::json;
use unmoor_state::model::{DEFAULT_NAMESPACE, VolumeKey};

use super::{api::Nomad, fence_record::FenceRecord, seen};
use crate::{
    api::{Error, ErrorKind},
    client::ClientError,
    text::clipped,
};

/// The volume that is registered and removed again.
pub const SCRATCH_VOLUME: &str = "unmoor-scratch";
/// How long Nomad gets to free the claims.
const TIME_TO_FREE: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(50);

/// Held while this process has a scratch volume registered.
static SCRATCH_IN_USE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// A claim that Nomad would free now, since its allocation has ended or has been told to stop.
#[derive(Clone, Debug)]
pub struct EndedClaim {
    pub volume: seen::Volume,
    pub alloc: seen::Alloc,
}

/// Whether the volume may be given to another node. `node` is `None` if it has been purged.
fn may_release(claim: &EndedClaim, node: Option<&seen::Node>, fence: Option<&FenceRecord>) -> bool {
    let EndedClaim { volume, alloc } = claim;
    if !volume.needs_fence_of(alloc) {
        return true;
    }
    // This is an ordinary stop, in which Nomad waits for the node to unmount the volume.
    if alloc.client_status != "lost" && node.is_some_and(seen::Node::is_ready) {
        return true;
    }
    fence.is_some_and(|fence| fence.covers(&alloc.id, node))
}

pub async fn claimed_volumes(nomad: &Nomad) -> Result<Vec<seen::Volume>, ClientError> {
    let (stubs, _) = nomad.list::<seen::Volume>("volumes", &[("type", "csi")]).await?;
    let keys = stubs.into_iter().filter(seen::Volume::is_claimed).map(|it| (it.namespace, it.id)).collect();
    nomad.find_each(&["volume", "csi"], keys).await
}

pub async fn ended_claims(nomad: &Nomad) -> Result<Vec<EndedClaim>, ClientError> {
    let mut claims = Vec::new();
    for volume in claimed_volumes(nomad).await? {
        let ended = volume
            .holders()
            .filter_map(|(_, alloc)| alloc)
            .filter(|alloc| alloc.has_ended() || alloc.is_told_to_stop());
        claims.extend(ended.map(|alloc| EndedClaim { volume: volume.clone(), alloc: alloc.clone() }));
    }
    Ok(claims)
}

/// Returns the claims that a release would free now, or names a node that is in its way.
async fn check_release(nomad: &Nomad) -> Result<Vec<EndedClaim>, Error> {
    let claims = ended_claims(nomad).await?;
    for claim in &claims {
        let seen::Alloc { node: id, node_name, .. } = &claim.alloc;
        let node = nomad.find::<seen::Node>(DEFAULT_NAMESPACE, &["node", id]).await?;
        if !may_release(claim, node.as_ref(), FenceRecord::read(nomad, id).await?.as_ref()) {
            return Err(Error::new(
                ErrorKind::Conflict,
                format!(
                    "nothing was released, since Nomad would also free volume {} on node {node_name}, which is not \
                     fenced; if that machine is off too, run `unmoor fence {}`",
                    claim.volume.key(),
                    clipped(id, 8)
                ),
            ));
        }
    }
    Ok(claims)
}

/// Has Nomad free the claims of ended allocations, if that is safe for all of them, and removes any scratch volume.
///
/// Returns the volumes whose awaited claims are still held afterwards.
pub async fn release(
    nomad: &Nomad,
    is_awaited: impl Fn(&EndedClaim) -> bool,
) -> Result<Vec<VolumeKey>, Error> {
    // Removing a scratch volume is a write too, so the check comes before that.
    let claims = check_release(nomad).await?;
    let (volumes, _) =
        nomad.list::<seen::Volume>("volumes", &[("type", "csi"), ("prefix", SCRATCH_VOLUME)]).await?;
    for left in volumes.iter().filter(|volume| volume.id == SCRATCH_VOLUME) {
        remove_scratch(nomad, &left.namespace).await?;
    }
    let awaited: Vec<&EndedClaim> = claims.iter().filter(|claim| is_awaited(claim)).collect();
    let Some(model) = awaited.iter().min_by_key(|claim| claim.volume.controller_required) else {
        return Ok(Vec::new());
    };
    // As a task, it goes on if this future is dropped.
    let written = tokio::spawn(write_scratch(nomad.clone(), model.volume.clone())).await;
    written.map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))??;

    let give_up_at = tokio::time::Instant::now() + TIME_TO_FREE;
    loop {
        let held = still_held(nomad, &awaited).await?;
        if held.is_empty() || tokio::time::Instant::now() >= give_up_at {
            return Ok(held);
        }
        tokio::time::sleep(POLL).await;
    }
}

/// Waits until this process has no scratch volume registered, so that it may exit.
pub async fn until_scratch_is_removed() {
    drop(SCRATCH_IN_USE.lock().await);
}

async fn still_held(nomad: &Nomad, claims: &[&EndedClaim]) -> Result<Vec<VolumeKey>, ClientError> {
    let mut held = Vec::new();
    for EndedClaim { volume, alloc } in claims {
        let now = nomad.find::<seen::Volume>(&volume.namespace, &["volume", "csi", &volume.id]).await?;
        if now.is_some_and(|now| now.holders().any(|(id, _)| *id == alloc.id)) {
            held.push(volume.key());
        }
    }
    Ok(held)
}

async fn write_scratch(nomad: Nomad, model: seen::Volume) -> Result<(), ClientError> {
    let _in_use = SCRATCH_IN_USE.lock().await;
    // A controller accepts only storage that exists. Otherwise the scratch volume names none.
    let external_id = if model.controller_required { &model.external_id } else { SCRATCH_VOLUME };
    let volume = json!({
        "ID": SCRATCH_VOLUME,
        "Name": "unmoor-scratch (deregister, never delete)",
        "Namespace": model.namespace,
        "PluginID": model.plugin,
        "ExternalID": external_id,
        "RequestedCapabilities": model.requested_capabilities,
        "Context": model.context,
    });
    let request = nomad.request(Method::PUT, &model.namespace, &["volume", "csi", SCRATCH_VOLUME]);
    let registered = nomad.send_ignoring_reply(request.json(&json!({ "Volumes": [volume] }))).await;
    // The registration may have been stored although it failed.
    let removed = remove_scratch(&nomad, &model.namespace).await;
    registered.and(removed)
}

/// This only deregisters, and so touches no storage.
async fn remove_scratch(nomad: &Nomad, namespace: &str) -> Result<(), ClientError> {
    match nomad
        .send_ignoring_reply(nomad.request(Method::DELETE, namespace, &["volume", "csi", SCRATCH_VOLUME]))
        .await
    {
        Err(ClientError::Refused { text, .. }) if text.contains("volume not found") => Ok(()),
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::from_value;

    use super::*;

    #[test]
    fn a_silent_writers_claim_needs_a_fence_that_still_stands() {
        const ONE: &str = "single-node-writer";
        let cases = [
            ("complete", ONE, Some("ready"), None, true),
            ("running", ONE, Some("ready"), None, true),
            ("running", ONE, Some("down"), None, false),
            ("unknown", ONE, Some("disconnected"), None, false),
            ("lost", "multi-node-multi-writer", Some("down"), None, true),
            ("lost", "a-newer-mode", Some("down"), None, false),
            ("lost", ONE, Some("down"), None, false),
            ("lost", ONE, Some("down"), Some((7, "a")), true),
            ("lost", ONE, Some("down"), Some((6, "a")), false),
            ("lost", ONE, Some("ready"), Some((7, "a")), false),
            ("lost", ONE, None, None, false),
            ("lost", ONE, None, Some((6, "a")), true),
            ("lost", ONE, None, Some((6, "an earlier one")), false),
        ];
        for case @ (alloc_status, mode, node_status, fence, expected) in cases {
            let claim = EndedClaim {
                volume: from_value(json!({ "AccessMode": mode, "WriteAllocs": { "a": null } })).unwrap(),
                alloc: from_value(json!({ "ID": "a", "ClientStatus": alloc_status })).unwrap(),
            };
            let node =
                node_status.map(|it| from_value(json!({ "Status": it, "StatusUpdatedAt": 7 })).unwrap());
            let fence = fence.map(|(status_updated_at, alloc)| FenceRecord {
                silence: seen::Silence { status_updated_at, began_at_index: 0 },
                allocs: vec![alloc.into()],
            });
            assert_eq!(may_release(&claim, node.as_ref(), fence.as_ref()), expected, "{case:?}");
        }
    }
}
