//! The maintainer frees the claims of each node that has been fenced, and tries again until that works.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::sleep;
use unmoor_state::model::{State, limits};

use super::attachment::{Role, Running};
use crate::{
    nomad::{cluster::Cluster, fence},
    text::flattened,
};

const TICK: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(3);
/// They are stored in the head, which is small.
const MOST_NOTED: usize = 8;

/// Nomad's IDs of the fenced nodes that still hold a claim.
fn fenced_with_claims(state: &State) -> Vec<String> {
    let fenced = state.silent_nodes().filter(|node| node.fenced && state.claims_on(node.id).next().is_some());
    fenced.map(|node| node.profile.name.to_string()).collect()
}

pub async fn free_fenced_claims(cluster: Arc<Cluster>, running: Arc<Running>) {
    let Role::Leader(variables) = &running.role else { return };
    if !running.is_maintainer {
        return;
    }
    while let Ok(nodes) = running.engine.inspect(|_, state| fenced_with_claims(state)) {
        let mut unreleased = BTreeMap::new();
        for node in nodes {
            let Err(error) = fence::carry_out(&cluster.nomad, &node).await else { continue };
            if !variables.notes().unreleased.contains_key(&node) {
                tracing::warn!(node, "cannot free the claims of a fenced node yet: {error}");
            }
            if unreleased.len() < MOST_NOTED {
                unreleased.insert(node, flattened(&error.to_string(), limits::TEXT_BYTES / 2));
            }
        }
        let pause = if unreleased.is_empty() { TICK } else { RETRY };
        variables.notes().unreleased = unreleased;
        sleep(pause).await;
    }
}
