//! Turns the core's codes and data into sentences and next steps for whoever is asking.

mod advice;
mod alloc_wait;
mod claim_wait;
pub(crate) mod history;
mod host_wait;
pub(crate) mod ids;
mod maintenance_wait;
pub(crate) mod refusal;
#[cfg(test)]
pub(crate) mod samples;
pub(crate) mod shell;
#[cfg(test)]
mod tests;

use unmoor_state::model::{State, Timestamp, UpcomingEvent};

pub(crate) use host_wait::blocked_calls_text;
use ids::{IdLength, Subject, shown_id};

/// Who reads a message, which decides what the message may tell them to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Audience {
    /// Uses the HTTP API or the command line, and can run `nomad` and `unmoor`.
    Operator,
    /// Calls the library, and has no command line.
    Embedder,
}

impl Audience {
    pub(crate) fn pick<T>(self, for_operator: T, for_embedder: T) -> T {
        match self {
            Self::Operator => for_operator,
            Self::Embedder => for_embedder,
        }
    }
}

/// Words the waits of one state for one audience.
#[derive(Clone, Copy)]
pub(crate) struct Wording<'a> {
    state: &'a State,
    audience: Audience,
}

impl<'a> Wording<'a> {
    pub(crate) fn new(state: &'a State, audience: Audience) -> Self {
        Self { state, audience }
    }

    /// An embedder gets full IDs, since not every call takes a prefix.
    fn id(self, subject: impl Into<Subject>) -> String {
        shown_id(self.state, subject, self.audience.pick(IdLength::Short, IdLength::Full))
    }

    fn time(self, at: Timestamp) -> String {
        self.state.time_of_day(at).to_string()
    }
}

/// What is about to happen, to be followed by a time.
pub(crate) fn upcoming(event: UpcomingEvent) -> &'static str {
    match event {
        UpcomingEvent::AllocReplaced => "it is replaced",
        UpcomingEvent::AllocLost => "it is marked lost",
        UpcomingEvent::DrainDeadline => "the deadline stops it",
        UpcomingEvent::ReleaseBegins => "the release begins",
        UpcomingEvent::ClaimFreed => "the claim is freed",
        UpcomingEvent::CallTimesOut => "the call times out",
        UpcomingEvent::CallRetried => "the call is tried again",
        UpcomingEvent::BudgetFreed => "its budget is free again",
        UpcomingEvent::StageGivenUp => "the drain stops waiting",
        UpcomingEvent::WindowOpens => "the window opens",
        UpcomingEvent::HookRetried => "the hook is run again",
        UpcomingEvent::WaitEnds => "this wait ends",
    }
}
