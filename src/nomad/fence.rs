//! A fence on Nomad, by hand or by the hook: records that a machine is off, frees its claims, and has its work replaced.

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

/// Held while this process frees claims. Two releases at once would remove each other's scratch volume.
static FREEING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// Stores that the machine is off. `silent` is the node as it was last read, or `None` if it has been purged.
///
/// `may_write_volumes` checks the rights for a namespace in which the node has a claim.
pub async fn record(
    nomad: &Nomad,
    node: &str,
    silent: Option<&seen::Node>,
    reason: &str,
    may_write_volumes: impl Fn(&str) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut record =
        FenceRecord { silence: silent.map(seen::Node::silence).unwrap_or_default(), allocs: Vec::new() };
    for (namespace, alloc) in claims_on(nomad, node).await? {
        may_write_volumes(&namespace)?;
        record.allocs.push(alloc);
    }
    record.write(nomad, node, reason).await
}

/// Whether a fence that is on record still stands, and covers every claim of the node.
pub async fn is_on_record(nomad: &Nomad, node: &str, silent: Option<&seen::Node>) -> Result<bool, Error> {
    let Some(record) = FenceRecord::read(nomad, node).await? else { return Ok(false) };
    let claims = claims_on(nomad, node).await?;
    Ok(record.stands(silent) && claims.iter().all(|(_, alloc)| record.covers(alloc, silent)))
}

/// Frees the claims of a node whose fence is on record, and has its work replaced. It may be repeated.
pub async fn carry_out(nomad: &Nomad, node: &str) -> Result<(), Error> {
    let _freeing = FREEING.lock().await;
    for node in free_claims_and_work(nomad, node).await? {
        // Another fenced node may have further claims, which only its own purge frees.
        if claims_on(nomad, &node).await.is_ok_and(|claims| claims.is_empty()) {
            // A record that is left behind covers only claims that are gone.
            let _ = FenceRecord::delete(nomad, &node).await;
        }
    }
    Ok(())
}

/// `None` if it has been purged.
pub async fn read_node(nomad: &Nomad, id: &str) -> Result<Option<seen::Node>, Error> {
    Ok(nomad.find(DEFAULT_NAMESPACE, &["node", id]).await?)
}

/// The namespace and the allocation of each.
async fn claims_on(nomad: &Nomad, node: &str) -> Result<Vec<(String, String)>, Error> {
    let mut claims = Vec::new();
    for volume in lost_claims::claimed_volumes(nomad).await? {
        let holders = volume.holders().filter_map(|(_, alloc)| alloc).filter(|alloc| alloc.node == node);
        claims.extend(holders.map(|alloc| (volume.namespace.clone(), alloc.id.clone())));
    }
    Ok(claims)
}

/// Returns the fenced nodes whose claims it has freed.
async fn free_claims_and_work(nomad: &Nomad, node: &str) -> Result<BTreeSet<String>, Error> {
    let is_held = |alloc: &seen::Alloc| alloc.client_status == "unknown";
    let held = wait_for_allocs(nomad, open_allocs(nomad, node).await?, is_held).await?;
    let fenced = release_fenced(nomad, node).await?;
    // Only a purge ends what a `disconnect` block holds. It comes last, since Nomad then skips every detach.
    if !held.is_empty() {
        purge_if_still_fenced(nomad, node).await?;
        wait_for_allocs(nomad, held, |_| false).await?;
        release_fenced(nomad, node).await?;
    }
    Ok(fenced)
}

/// After a purge nothing shows any more that the machine has been back, so this is the last chance to look.
async fn purge_if_still_fenced(nomad: &Nomad, id: &str) -> Result<(), Error> {
    let record = FenceRecord::read(nomad, id).await?;
    let Some(node) = read_node(nomad, id).await? else { return Ok(()) };
    if !record.is_some_and(|record| record.stands(Some(&node))) {
        return Err(conflict(format!(
            "the status of node {} has changed since; if the machine is still off, fence it again",
            node.name
        )));
    }
    nomad.write::<Value>(DEFAULT_NAMESPACE, &["node", id, "purge"], &json!({})).await?;
    Ok(())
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
pub async fn wait_until_silent(nomad: &Nomad, id: &str) -> Result<Option<seen::Node>, Error> {
    let give_up_at = Instant::now() + TIME_TO_GO_DOWN;
    loop {
        let Some(node) = read_node(nomad, id).await? else { return Ok(None) };
        if node.is_silent() {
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
