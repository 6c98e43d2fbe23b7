//! What happens to a wait if nobody acts.

use crate::model::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Upcoming {
    pub event: UpcomingEvent,
    pub at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UpcomingEvent {
    AllocReplaced,
    AllocLost,
    DrainDeadline,
    ReleaseBegins,
    ClaimFreed,
    CallTimesOut,
    CallRetried,
    BudgetFreed,
    StageGivenUp,
    WindowOpens,
    HookRetried,
    WaitEnds,
}

impl UpcomingEvent {
    pub fn at(self, at: Timestamp) -> Upcoming {
        Upcoming { event: self, at }
    }
}
