//! `unmoor fence` on Nomad: records that a machine is off, frees its claims, and has its work replaced.

use std::{collections::BTreeSet, time::Duration};

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use unmoor_state::model::DEFAULT_NAMESPACE;

use super::{api::Nomad, fence_record::FenceRecord, lost_claims, seen};
use crate::api::{Error, ErrorKind};

/// Longer than Nomad takes to miss a node's heartbeat in a cluster of 1,000 nodes.
const TIME_TO_GO_DOWN: Duration = Duration::from_secs(60);
const TIME_TO_GIVE_UP_WORK: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(50);

/// `may_write_volumes` checks the rights for a namespace in which the node has a claim.
pub async fn fence(
    nomad: &Nomad,
    node: &str,
    reason: &str,
    may_write_volumes: impl Fn(&str) -> Result<(), Error>,
) -> Result<(), Error> {
    let silent = wait_until_silent(nomad, node).await?;
    let mut record =
        FenceRecord { silent_since: silent.map_or(0, |node| node.status_updated_at), allocs: Vec::new() };
    for volume in lost_claims::claimed_volumes(nomad).await? {
        for alloc in volume.holders().filter_map(|(_, alloc)| alloc).filter(|alloc| alloc.node == node) {
            may_write_volumes(&volume.namespace)?;
            record.allocs.push(alloc.id.clone());
        }
    }
    record.write(nomad, node, reason).await?;
    let outcome = free_claims_and_work(nomad, node).await;
    let fenced =
        outcome.map_err(|error| Error::new(error.kind(), format!("the fence is recorded, but {error}")))?;
    for node in fenced {
        // A record that is left behind covers only claims that are gone.
        let _ = FenceRecord::delete(nomad, &node).await;
    }
    Ok(())
}

/// Returns the nodes whose claims are now free.
async fn free_claims_and_work(nomad: &Nomad, node: &str) -> Result<BTreeSet<String>, Error> {
    let is_held = |alloc: &seen::Alloc| alloc.client_status == "unknown";
    let held = wait_for_allocs(nomad, open_allocs(nomad, node).await?, is_held).await?;
    let fenced = release_fenced(nomad, node).await?;
    // Only a purge ends what a `disconnect` block holds. It comes last, since Nomad then skips every detach.
    if !held.is_empty() {
        nomad.write::<Value>(DEFAULT_NAMESPACE, &["node", node, "purge"], &json!({})).await?;
        wait_for_allocs(nomad, held, |_| false).await?;
        release_fenced(nomad, node).await?;
    }
    Ok(fenced)
}

/// An earlier fence may have been held up by this node, so its claims are awaited too.
async fn release_fenced(nomad: &Nomad, node: &str) -> Result<BTreeSet<String>, Error> {
    let mut fenced = BTreeSet::from([node.to_owned()]);
    for claim in lost_claims::ended_claims(nomad).await? {
        if FenceRecord::read(nomad, &claim.alloc.node)
            .await?
            .is_some_and(|it| it.allocs.contains(&claim.alloc.id))
        {
            fenced.insert(claim.alloc.node);
        }
    }
    let held =
        lost_claims::release(nomad, |claim| claim.alloc.has_ended() && fenced.contains(&claim.alloc.node))
            .await?;
    match held.first() {
        None => Ok(fenced),
        Some(volume) => {
            Err(conflict(format!("Nomad has not freed volume {volume} yet; see its log, and run this again")))
        }
    }
}

/// Only Nomad can mark a node down. Returns `None` for a node that has been purged.
async fn wait_until_silent(nomad: &Nomad, id: &str) -> Result<Option<seen::Node>, Error> {
    let give_up_at = Instant::now() + TIME_TO_GO_DOWN;
    loop {
        let Some(node) = nomad.find::<seen::Node>(DEFAULT_NAMESPACE, &["node", id]).await? else {
            return Ok(None);
        };
        if node.is_down() || node.is_disconnected() {
            return Ok(Some(node));
        }
        if Instant::now() >= give_up_at {
            return Err(conflict(format!(
                "node {} is still {} after 60 s, so it seems to be running; power it off, and run this again",
                node.name, node.status
            )));
        }
        sleep(POLL * 4).await;
    }
}

async fn open_allocs(nomad: &Nomad, node: &str) -> Result<Vec<seen::Alloc>, Error> {
    let allocs = nomad.find::<Vec<seen::Alloc>>(DEFAULT_NAMESPACE, &["node", node, "allocations"]).await?;
    Ok(allocs.into_iter().flatten().filter(|alloc| !alloc.has_ended()).collect())
}

/// Waits until each allocation has ended, or may stay. Returns those that stay.
async fn wait_for_allocs(
    nomad: &Nomad,
    mut open: Vec<seen::Alloc>,
    may_stay: impl Fn(&seen::Alloc) -> bool,
) -> Result<Vec<seen::Alloc>, Error> {
    let give_up_at = Instant::now() + TIME_TO_GIVE_UP_WORK;
    while let Some(alloc) = open.iter().find(|alloc| !may_stay(alloc)) {
        if Instant::now() >= give_up_at {
            return Err(conflict(format!("Nomad has not given up {} yet; run this again", alloc.name)));
        }
        sleep(POLL).await;
        let keys = open.into_iter().map(|alloc| (alloc.namespace, alloc.id)).collect();
        open = nomad.find_each::<seen::Alloc>(&["allocation"], keys).await?;
        open.retain(|alloc| !alloc.has_ended());
    }
    Ok(open)
}

fn conflict(text: String) -> Error {
    Error::new(ErrorKind::Conflict, text)
}
