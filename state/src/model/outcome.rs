//! What a command is applied with, and what comes of it.

use super::{
    ids::{EvalId, IdSource, Index},
    refusal::Refusal,
    time::Timestamp,
};

/// The time and the fresh IDs that one command is applied with.
#[derive(Clone, Debug)]
pub struct Stamp {
    pub now: Timestamp,
    pub ids: IdSource,
}

/// What a command did.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    /// The state's index after it.
    pub index: Index,
    /// The evaluations that it asked for.
    pub evals: Vec<EvalId>,
    /// How many steps of a plan no longer held.
    pub stale_steps: usize,
}

/// The evaluations that a command asked for, or why it was refused.
pub(crate) type Applied = Result<Vec<EvalId>, Refusal>;
