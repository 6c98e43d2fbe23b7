//! What a hook is told, and what is kept of its run.

use std::{collections::BTreeMap, time::SystemTime};

use serde::{Deserialize, Serialize};
use unmoor_state::model::{self, State};

use super::{system_time, wording::ids::shown_node_id};

/// Why a hook is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum HookPurpose {
    /// The node is about to be drained. A success lets it begin.
    Gate,
    /// The node is empty. After a success it goes back into service.
    Step,
    /// The node is lost. A success declares that the machine is powered off.
    Fence,
}

impl HookPurpose {
    fn of(purpose: model::HookPurpose) -> Self {
        match purpose {
            model::HookPurpose::Gate => Self::Gate,
            model::HookPurpose::Step => Self::Step,
            model::HookPurpose::Fence => Self::Fence,
        }
    }
}

/// One run of a hook that the host has given to [`Builder::hook`](crate::Builder::hook).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HookCall {
    /// Why it is run.
    pub purpose: HookPurpose,
    /// The node's ID. In attached mode, the host's own.
    pub node_id: String,
    /// The node's name.
    pub node_name: String,
    /// The node's datacenter.
    pub datacenter: String,
    /// The node's class.
    pub class: String,
    /// The node's meta.
    pub meta: BTreeMap<String, String>,
    /// The fleet drain's ID, unless this is a fence.
    pub fleet_drain: Option<String>,
}

impl HookCall {
    pub(crate) fn of(call: &unmoor_actors::HookCall) -> Self {
        Self {
            purpose: HookPurpose::of(call.purpose),
            node_id: call.node_id.clone(),
            node_name: call.node.shown_name().to_string(),
            datacenter: call.node.datacenter.to_string(),
            class: call.node.class.clone(),
            meta: call.node.meta.clone(),
            fleet_drain: call.fleet_drain.map(|id| id.to_string()),
        }
    }
}

/// The latest run of a hook for one node and one purpose. A gate's run is kept only if it failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct HookRun {
    /// The hook's name.
    pub hook: String,
    /// Why it was run.
    pub purpose: HookPurpose,
    /// The node's ID.
    #[serde(rename = "NodeID")]
    pub node_id: String,
    /// The node's name.
    pub node_name: String,
    /// The fleet drain's ID, unless it was a fence.
    pub fleet_drain: Option<String>,
    /// When it ended.
    #[serde(with = "humantime_serde")]
    pub ended_at: SystemTime,
    /// Why it failed, if it did.
    pub failure: Option<String>,
    /// The last 4 KiB of its output. It may hold control characters.
    pub output: String,
}

impl HookRun {
    /// Newest first.
    pub(crate) fn all(state: &State, is_wanted: impl Fn(&model::HookRun) -> bool) -> Vec<Self> {
        let mut runs: Vec<&model::HookRun> =
            state.hook_runs().map(|run| &**run).filter(|run| is_wanted(run)).collect();
        runs.sort_by_key(|run| std::cmp::Reverse(run.ended_at));
        runs.into_iter().map(|run| Self::of(state, run)).collect()
    }

    fn of(state: &State, run: &model::HookRun) -> Self {
        Self {
            hook: run.hook.to_string(),
            purpose: HookPurpose::of(run.purpose),
            node_id: shown_node_id(state, &run.node),
            node_name: run.node.shown_name().to_string(),
            fleet_drain: run.fleet_drain.map(|id| id.to_string()),
            ended_at: system_time(state, run.ended_at),
            failure: run.outcome.failure.clone(),
            output: run.outcome.output.clone(),
        }
    }
}
