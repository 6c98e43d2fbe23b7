//! Who drained, fenced or forced what.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use unmoor_state::model::{self, State};

use super::wording::{history, ids::shown_node_id};

/// One thing that was done to the cluster, or that went wrong.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct HistoryEntry {
    /// It grows by one with each entry.
    pub sequence: u64,
    /// When it happened.
    #[serde(with = "humantime_serde")]
    pub at: SystemTime,
    /// A stable name for what happened, such as `node-fenced`.
    pub code: String,
    /// What happened, for a person.
    pub text: String,
    /// Who did it: a token, a rule, a hook, the host, or unmoor itself.
    pub by: String,
    /// Why, in their words. It may be empty.
    pub reason: String,
    /// The IDs of the nodes. An action on more than 100 makes several entries.
    #[serde(rename = "NodeIDs")]
    pub node_ids: Vec<String>,
    /// Their names, in the same order.
    pub node_names: Vec<String>,
    /// The fleet drain's ID, if it is part of one.
    pub fleet_drain: Option<String>,
    /// Whether someone should know of it, so that the webhook is told.
    pub is_notable: bool,
}

impl HistoryEntry {
    pub(crate) fn of(state: &State, entry: &model::HistoryEntry) -> Self {
        Self {
            sequence: entry.sequence,
            at: entry.time_of_day.into(),
            code: history::code(&entry.event).into(),
            text: history::text(entry),
            by: entry.by.clone(),
            reason: entry.reason.clone(),
            node_ids: entry.nodes.iter().map(|node| shown_node_id(state, node)).collect(),
            node_names: entry.nodes.iter().map(|node| node.shown_name().to_string()).collect(),
            fleet_drain: entry.fleet_drain.map(|id| id.to_string()),
            is_notable: entry.event.is_notable(),
        }
    }
}
