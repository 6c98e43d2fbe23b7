//! What a node's reports on an allocation's tasks add to the reason for a wait.

use crate::model::{Alloc, TaskPhase};

/// A task that has exited when it should have run on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Crash {
    pub task: String,
    pub restarts: u32,
    /// In the node's words, such as "exit code 1".
    pub last_exit: String,
}

impl Crash {
    /// The task that has failed, is between two tries, or has been restarted more than once.
    pub fn of(alloc: &Alloc) -> Option<Self> {
        alloc.observed.tasks.as_deref()?.iter().find_map(|(name, task)| {
            let is_between_tries = task.restarts > 0 && task.phase == TaskPhase::Pending;
            if !task.failed && !is_between_tries && task.restarts < 2 {
                return None;
            }
            Some(Self {
                task: name.to_string(),
                restarts: task.restarts,
                last_exit: task.last_exit()?.into(),
            })
        })
    }
}

/// Why the node cannot confirm that the allocation has ended, if it has said.
pub(crate) fn unverified_stop(alloc: &Alloc) -> Option<&str> {
    alloc.observed.tasks.as_deref()?.values().find_map(|task| task.unverified_stop())
}
