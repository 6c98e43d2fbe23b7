//! Why something waits.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use unmoor_actors::EngineContext;
use unmoor_state::{
    explain::{Causes, Chain, Waiter, Waiting},
    model::{Advice, Crash, State, Timestamp, Wait},
};

use super::system_time;

/// One wait, with the waits behind it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Reason {
    /// What waits: `alloc`, `claim`, or `group` for copies that have found no node.
    pub kind: String,
    /// The ID of the allocation or of the job. For a detach that is owed, that of the node.
    #[serde(rename = "ID")]
    pub id: String,
    /// What waits, for a person.
    pub name: String,
    /// A stable name for the reason, such as `too-few-healthy`.
    pub code: String,
    /// The reason, for a person.
    #[serde(rename = "Reason")]
    pub text: String,
    /// When this wait began.
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
    /// What time alone will bring.
    #[serde(default)]
    pub next: Option<Next>,
    /// A command that ends the wait when it is run as it stands. The text says when that is safe.
    #[serde(default)]
    pub fix: Option<String>,
    /// Where no command ends the wait, one that shows what to mend.
    #[serde(default)]
    pub see: Option<String>,
    /// Its causes. One that an earlier reason has shown is not repeated.
    #[serde(default)]
    pub because: Vec<Reason>,
}

/// Something that happens at a set time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Next {
    /// Such as "the call is tried again".
    pub what: String,
    /// When it happens.
    #[serde(with = "humantime_serde")]
    pub at: SystemTime,
}

impl Reason {
    pub(crate) fn of(state: &State, chain: &Chain, shows: &dyn Fn(&Waiter) -> bool) -> Self {
        Self { because: Self::all(state, &chain.because, shows), ..Self::alone(state, &chain.waiter) }
    }

    pub(crate) fn all(state: &State, chains: &[Chain], shows: &dyn Fn(&Waiter) -> bool) -> Vec<Self> {
        chains
            .iter()
            .filter(|chain| shows(&chain.waiter))
            .map(|chain| Self::of(state, chain, shows))
            .collect()
    }

    pub(crate) fn alone(state: &State, waiter: &Waiter) -> Self {
        let new = |[kind, id, name, code, text]: [&str; 5],
                   since: Timestamp,
                   next: Option<(&str, Timestamp)>,
                   advice: Option<Advice>| Self {
            kind: kind.into(),
            id: id.into(),
            name: name.into(),
            code: code.into(),
            text: text.into(),
            since: system_time(state, since),
            next: next.map(|(what, at)| Next { what: what.into(), at: system_time(state, at) }),
            fix: if let Some(Advice::Fix(command)) = &advice { Some(command.clone()) } else { None },
            see: if let Some(Advice::See(command)) = advice { Some(command) } else { None },
            because: Vec::new(),
        };
        match waiter {
            Waiter::Alloc(Waiting { alloc, wait }) => {
                let drain = state.node(alloc.node).and_then(|node| node.drain).filter(|_| alloc.is_active());
                let since = drain.map_or(alloc.modified_at, |drain| drain.started_at.max(alloc.modified_at));
                let deadline =
                    drain.filter(|drain| alloc.stage() == drain.stage).and_then(|drain| drain.force_at);
                let next = wait.next().or(deadline.map(|at| ("the deadline stops it", at)));
                let mut text = wait.text(state.clock_offset()).to_string();
                if matches!(wait, Wait::Unhealthy | Wait::RescheduleDelay { .. } | Wait::NoAttemptsLeft)
                    && let Some(crash) = Crash::of(alloc)
                {
                    text += &format!("; {crash}");
                }
                new(
                    ["alloc", &alloc.id.to_string(), &alloc.name(), wait.code(), &text],
                    since,
                    next,
                    wait.advice(alloc),
                )
            }
            Waiter::Claim(attachment, report) => {
                let (volume, site, wait) = (&attachment.volume, &attachment.site, &report.wait);
                let (id, name) = match &report.claim {
                    Some((id, claim)) => (id.to_string(), format!("claim of {} on {volume}", claim.name())),
                    None => (site.node.to_string(), format!("detach of {volume} from {}", site.name)),
                };
                new(
                    ["claim", &id, &name, wait.blocker.code(), &wait.text(state.clock_offset()).to_string()],
                    report.since(state, attachment),
                    wait.blocker.next(),
                    wait.advice(),
                )
            }
            Waiter::Unplaced { job, group, shortfall, since } => {
                let text = format!(
                    "no node can take {} of its copies ({shortfall}); add or free one",
                    shortfall.copies
                );
                new(
                    ["group", &job.id, &format!("{job}.{group}"), "no-room", &text],
                    *since,
                    None,
                    Some(Advice::See("nomad node status".into())),
                )
            }
        }
    }

    /// The cause at the end of the chain: one with a command to run if there is such a one, or else the first.
    pub fn root(&self) -> &Self {
        let deepest = Self::root_of(&self.because);
        deepest.filter(|root| root.has_advice() || !self.has_advice()).unwrap_or(self)
    }

    pub(crate) fn has_advice(&self) -> bool {
        self.fix.is_some() || self.see.is_some()
    }

    pub(crate) fn root_of(reasons: &[Self]) -> Option<&Self> {
        reasons.iter().map(Self::root).min_by_key(|root| !root.has_advice())
    }

    pub(crate) fn chains(
        context: &EngineContext,
        state: &State,
        ask: impl FnOnce(&mut Causes<'_>) -> Vec<Chain>,
    ) -> Vec<Chain> {
        ask(&mut Causes::new(
            state,
            &*context.placer,
            &|plugin| context.claim_rules(plugin),
            context.clock.now(),
        ))
    }
}
