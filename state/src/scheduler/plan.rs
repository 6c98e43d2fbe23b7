//! What the scheduler asks the writer to do to one job.

use std::time::Duration;

use crate::model::{AllocId, EvalId, Index, JobKey, Name, NodeId, StopReason, Timestamp, Unplaced};

/// Changes to one job's allocations. `apply` checks each step anew and skips those that no longer hold.
#[derive(Clone, Debug)]
pub struct Plan {
    pub job: JobKey,
    /// The job's revision when this was planned; `None` if it was purged.
    pub revision: Option<Index>,
    /// The evaluation that new allocations belong to.
    pub eval: EvalId,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Place(Placement),
    /// Ends an allocation's part in its group, with no replacement.
    Stop {
        alloc: AllocId,
        reason: StopReason,
    },
    /// Stops an allocation for a drain although there is no capacity for its replacement yet.
    Vacate {
        alloc: AllocId,
    },
    /// Moves a running allocation to the job's current version, with no restart.
    Update {
        alloc: AllocId,
    },
    /// Has the job evaluated again when the allocation may be replaced.
    Defer {
        alloc: AllocId,
        until: Timestamp,
    },
    /// Gives up on an unknown allocation whose window has closed.
    Lose {
        alloc: AllocId,
    },
    /// Gives a returned allocation its index back, and stops whichever allocation held it meanwhile.
    Restore {
        alloc: AllocId,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub id: AllocId,
    pub group: Name,
    pub index: u32,
    pub node: NodeId,
    pub score: i32,
    /// [`State::returns_before`](crate::model::State::returns_before) for the node, as the planner saw it.
    pub returns_before: Option<usize>,
    /// The allocation that this one takes over from, and why.
    pub replaces: Option<(AllocId, Cause)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// It is on a draining node. Spends the `migrate` budget.
    Drain,
    /// It runs an older version. Spends the `update` budget.
    Update,
    /// It was stopped or lost, or it ended when it should have gone on.
    Vacancy,
    /// It failed, and this long was waited.
    Reschedule(Duration),
    /// Its node is silent, and this long was waited. It is not stopped.
    Cover(Duration),
}

/// How the evaluations behind a plan end. The plan has looked at all that an older blocked evaluation waits for.
#[derive(Clone, Debug)]
pub struct Verdict {
    pub evals: Vec<EvalId>,
    pub unplaced: Unplaced,
}
