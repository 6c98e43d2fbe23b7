//! What happens next to a draining node as a whole.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{AllocId, Drain, Node, NodeStatus, Stage, State, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DrainPolicy {
    pub when_no_room: WhenNoRoom,
    /// After the deadline, how long a stage waits beyond the time that its work may take to stop.
    pub stage_grace: Duration,
}

/// What a drain does, before its deadline, with a copy whose replacement has nowhere to go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WhenNoRoom {
    Hold,
    Stop,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DrainDecision {
    /// Nothing to do until something changes, or until that time.
    Wait {
        until: Option<Timestamp>,
    },
    /// Stop these, whatever their budgets.
    Stop(Vec<AllocId>),
    Enter(Stage),
    /// End the drain. It is complete only if nothing is left.
    Finish {
        left: Vec<String>,
    },
}

pub fn decide_drain(
    state: &State,
    node: &Node,
    drain: &Drain,
    stage_grace: Duration,
    now: Timestamp,
) -> DrainDecision {
    // Nobody knows what runs there. The lost-node rules end this, one way or the other.
    if node.status == NodeStatus::Disconnected {
        return DrainDecision::Wait { until: None };
    }
    // A down node's work counts as stopped, but a returned node's only once it says so.
    let is_down = node.status == NodeStatus::Down;
    let remaining =
        |stage: Stage| state.assigned_in(node.id, stage).filter(move |alloc| !(is_down && alloc.has_ended()));

    if remaining(drain.stage).next().is_some() {
        if is_down || drain.is_overdue(now) || drain.stage != Stage::Work {
            let running: Vec<AllocId> = remaining(drain.stage)
                .filter(|alloc| is_down || alloc.stop.is_none())
                .map(|alloc| alloc.id)
                .collect();
            if !running.is_empty() {
                return DrainDecision::Stop(running);
            }
        }
        let Some(force_at) = drain.force_at.filter(|_| drain.is_overdue(now)) else {
            return DrainDecision::Wait { until: drain.force_at };
        };
        let slowest = remaining(drain.stage)
            .filter_map(|alloc| state.group_of(alloc))
            .map(|group| group.stop_time())
            .max();
        let give_up_at = force_at.max(drain.stage_since) + slowest.unwrap_or_default() + stage_grace;
        if now < give_up_at {
            return DrainDecision::Wait { until: Some(give_up_at) };
        }
    }
    match drain.stages().iter().find(|stage| **stage > drain.stage) {
        Some(next) => DrainDecision::Enter(*next),
        None => {
            let left = drain.stages().iter().flat_map(|stage| remaining(*stage));
            DrainDecision::Finish {
                left: left.map(|alloc| format!("{} ({})", alloc.name(), alloc.id)).collect(),
            }
        }
    }
}
