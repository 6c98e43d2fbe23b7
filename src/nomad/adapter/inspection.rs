//! Reads a node afresh, and leaves the mark of a complete drain on one that is empty.

use std::time::Duration;

use serde_json::{Value, json};
use unmoor_state::model::DEFAULT_NAMESPACE;

use super::Adapter;
use crate::{
    api::attach::{Attachment, Observation},
    client::ClientError,
    nomad::{
        cluster::{Kind, View, observe_node, unfinished_move, volume_id},
        seen,
    },
};

/// Nomad ends the drain of an empty node at once. `doctor --fix` ends one that hangs.
const TIME_TO_MARK: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub(super) enum OwnDrain {
    WithinBudgets,
    Forced,
}

#[derive(Default)]
pub(super) struct Inspection {
    pub listing: Vec<Observation>,
    /// The node is cordoned, and nothing is left that a drain must take off it.
    pub is_drained: bool,
}

impl Adapter {
    pub(super) async fn read_node(&self, id: &str) -> Result<Inspection, ClientError> {
        let nomad = &self.cluster.nomad;
        // The node is read first: once it is cordoned, nothing can land on it unseen by the later reads.
        let Some(node) = nomad.find::<seen::Node>(DEFAULT_NAMESPACE, &["node", id]).await? else {
            self.cluster.remove_node(id);
            return Ok(Inspection::default());
        };
        let allocs = nomad.find::<Vec<seen::Alloc>>(DEFAULT_NAMESPACE, &["node", id, "allocations"]).await?;
        let allocs: Vec<seen::Alloc> =
            allocs.into_iter().flatten().filter(|alloc| !alloc.has_ended()).collect();
        self.cluster.read_volumes().await?;

        Ok(self.cluster.read(|view| Inspection {
            listing: listing(view, &node, &allocs),
            is_drained: node.is_cordoned() && !has_work(view, id, &allocs),
        }))
    }

    /// Other tools look for `LastDrain`, which only Nomad's own drain sets. Someone else's drain is left as it is.
    pub(super) async fn mark_drained(&self, id: &str) -> Result<(), ClientError> {
        // The drain may have been cancelled since the node was read.
        let no_uncordon = self.uncordons.read().await;
        let node = self.cluster.nomad.find::<seen::Node>(DEFAULT_NAMESPACE, &["node", id]).await?;
        if node.is_none_or(|node| !node.is_cordoned() || node.has_own_drain()) {
            return Ok(());
        }
        let index = self.start_own_drain(id, OwnDrain::WithinBudgets).await?;
        drop(no_uncordon);
        let has_ended = |node: &seen::Node| node.modify_index >= index && !node.has_own_drain();
        self.cluster.wait_until(TIME_TO_MARK, |view| view.nodes.get(id).is_none_or(has_ended)).await;
        Ok(())
    }

    /// Has Nomad stop all but the system jobs on the node. Returns the index of that write.
    pub(super) async fn start_own_drain(&self, node: &str, kind: OwnDrain) -> Result<u64, ClientError> {
        let deadline = match kind {
            OwnDrain::WithinBudgets => 0,
            OwnDrain::Forced => -1,
        };
        let body = json!({
            "DrainSpec": { "Deadline": deadline, "IgnoreSystemJobs": true },
            "Meta": { "message": "drained by unmoor" },
        });
        let reply: Value =
            self.cluster.nomad.write(DEFAULT_NAMESPACE, &["node", node, "drain"], &body).await?;
        Ok(reply["NodeModifyIndex"].as_u64().unwrap_or(0))
    }
}

fn listing(view: &View, node: &seen::Node, allocs: &[seen::Alloc]) -> Vec<Observation> {
    let mut listing = vec![observe_node(node)];
    listing.extend(allocs.iter().map(|alloc| view.allocation(alloc).into()));
    let has_ended = |id: &str| allocs.iter().all(|alloc| alloc.id != id);
    let handovers = view.handovers.iter().filter(|it| it.node == node.id && has_ended(&it.alloc));
    listing.extend(handovers.map(unfinished_move));
    let mut claims: Vec<_> = view.claims().filter(|claim| claim.alloc.node == node.id).collect();
    claims.sort_by_key(|claim| !has_ended(&claim.alloc.id));
    listing
        .extend(claims.iter().map(|it| Attachment::new(volume_id(it.volume), &node.id, &it.alloc.id).into()));
    listing
}

/// Whether anything is left but system jobs and their claims, which a drain may have been told to leave.
fn has_work(view: &View, node: &str, allocs: &[seen::Alloc]) -> bool {
    let is_system = |alloc: &seen::Alloc| view.job_of(alloc).is_some_and(|job| job.kind() == Kind::System);
    if !allocs.iter().all(is_system) {
        return true;
    }
    if view.handovers.iter().any(|handover| handover.node == node) {
        return true;
    }
    view.claims()
        .any(|claim| claim.alloc.node == node && allocs.iter().all(|alloc| alloc.id != claim.alloc.id))
}
