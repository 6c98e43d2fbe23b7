//! An evaluation as Nomad shows it.

use serde_json::{Map, Value, json};
use unmoor_state::model::{Eval, EvalStatus, PlacementFailure, State, Trigger};

use super::{KINDS, alloc::id_or_empty, spelled, time};

pub fn eval_status(status: EvalStatus) -> &'static str {
    match status {
        EvalStatus::Pending => "pending",
        EvalStatus::Blocked => "blocked",
        EvalStatus::Complete => "complete",
        EvalStatus::Canceled => "canceled",
    }
}

fn trigger(trigger: Trigger) -> &'static str {
    match trigger {
        Trigger::JobRegister => "job-register",
        Trigger::JobDeregister => "job-deregister",
        Trigger::NodeUpdate => "node-update",
        Trigger::NodeDrain => "node-drain",
        Trigger::AllocStop => "alloc-stop",
        Trigger::AllocFailure => "alloc-failure",
        Trigger::Rollout => "deployment-watcher",
        Trigger::QueuedAllocs => "queued-allocs",
        Trigger::DisconnectTimeout => "max-disconnect-timeout",
        Trigger::Reconnect => "reconnect",
    }
}

fn placement_metrics(failure: &PlacementFailure) -> Value {
    let nodes: u32 = failure.available.values().sum();
    json!({
        "NodesEvaluated": nodes,
        "NodesInPool": nodes,
        "NodesAvailable": failure.available,
        "NodesFiltered": failure.filtered.values().sum::<u32>(),
        "ConstraintFiltered": failure.filtered,
        "NodesExhausted": failure.exhausted.values().sum::<u32>(),
        "DimensionExhausted": failure.exhausted,
        "CoalescedFailures": failure.allocs.saturating_sub(1),
    })
}

pub fn eval(state: &State, eval: &Eval) -> Value {
    let by_group = |show: fn(&PlacementFailure) -> Value| {
        let groups = eval.unplaced.iter().map(|(group, failure)| (group.to_string(), show(failure)));
        (!eval.unplaced.is_empty()).then(|| groups.collect::<Map<_, _>>())
    };
    json!({
        "ID": eval.id,
        "Namespace": eval.job.namespace,
        "JobID": eval.job.id,
        "JobModifyIndex": eval.revision,
        "Type": spelled(&KINDS, eval.kind),
        "Priority": eval.priority,
        "TriggeredBy": trigger(eval.trigger),
        "NodeID": id_or_empty(eval.node),
        "Status": eval_status(eval.status),
        "StatusDescription": if eval.status == EvalStatus::Blocked { "waiting for capacity" } else { "" },
        "WaitUntil": eval.wait_until.map(|at| time(state, at)),
        "PreviousEval": id_or_empty(eval.previous),
        "DeploymentID": id_or_empty(eval.deployment),
        "BlockedEval": id_or_empty(eval.blocked),
        "FailedTGAllocs": by_group(placement_metrics),
        "QueuedAllocations": by_group(|failure| failure.allocs.into()),
        "CreateTime": state.time_of_day(eval.created_at),
        "ModifyTime": state.time_of_day(eval.modified_at),
        "CreateIndex": eval.create_index,
        "ModifyIndex": eval.modify_index,
    })
}
