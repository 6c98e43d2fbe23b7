//! Why something waits.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use unmoor_actors::EngineContext;
use unmoor_state::{
    explain::{Causes, Chain, ClaimReport, HostSubject, HostWaiting, NodeWaiting, Waiter, Waiting},
    model::{
        Advice, Alloc, Attachment, Drain, HostWait, NodeId, State, Timestamp, Upcoming, UpcomingEvent, Wait,
    },
};

use super::{links::Links, system_time};

use super::wording::{
    self, Audience, Wording,
    ids::{IdLength, shown_id, shown_node_id},
};

/// One wait, with the waits behind it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Reason {
    /// What waits: `alloc`, `claim`, `node`, or `group` for allocations that have found no node. In attached mode also
    /// `volume`.
    pub kind: String,
    /// The ID of the allocation, the node or the job. For a pending detach, that of the node.
    ///
    /// In attached mode, the host's ID of what waits. For a claim, that of its allocation.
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
    /// What happens if nobody acts.
    #[serde(default)]
    pub next: Option<Next>,
    /// What ends the wait. The text says when that is safe.
    ///
    /// In a reason from an `Engine` call this is a library call, such as `Engine::release_brake()`, or `None` if the
    /// library has none. In the HTTP API it is a command that runs as printed.
    #[serde(default)]
    pub fix: Option<String>,
    /// Where nothing ends the wait, what shows the thing to repair. A call or a command, as for [`Self::fix`].
    #[serde(default)]
    pub see: Option<String>,
    /// Its causes. One that an earlier reason has shown is not repeated.
    #[serde(default)]
    pub because: Vec<Reason>,
    #[serde(flatten)]
    pub(crate) links: Links,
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

/// Who asks for reasons, and which waits they may see.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub audience: Audience,
    pub may_see: &'a dyn Fn(&Waiter) -> bool,
}

impl<'a> Reader<'a> {
    pub(crate) fn embedder() -> Self {
        Self { audience: Audience::Embedder, may_see: &|_| true }
    }

    #[cfg(feature = "server")]
    pub(crate) fn operator(may_see: &'a dyn Fn(&Waiter) -> bool) -> Self {
        Self { audience: Audience::Operator, may_see }
    }
}

/// A wait before its advice and its times are worded.
struct Described {
    kind: &'static str,
    id: String,
    name: String,
    code: &'static str,
    text: String,
    since: Timestamp,
    next: Option<Upcoming>,
    advice: Option<Advice>,
}

impl Described {
    fn of(state: &State, wording: Wording<'_>, waiter: &Waiter) -> Self {
        match waiter {
            Waiter::Alloc(Waiting { alloc, wait }) => Self::alloc(state, wording, alloc, wait),
            Waiter::Claim(attachment, report) => Self::claim(state, wording, attachment, report),
            Waiter::Host(waiting) => Self::host(wording, waiting),
            Waiter::Node(waiting) => Self::node(state, wording, waiting),
            Waiter::Unplaced { job, group, failure, since } => Self {
                kind: "group",
                id: job.id.to_string(),
                name: format!("{job}.{group}"),
                code: "no-room",
                text: wording.unplaced(failure),
                since: *since,
                next: None,
                advice: Some(Advice::InspectNodes),
            },
        }
    }

    fn node(state: &State, wording: Wording<'_>, waiting: &NodeWaiting) -> Self {
        let NodeWaiting { node, fleet_drain, wait, since } = waiting;
        Self {
            kind: "node",
            id: shown_node_id(state, node),
            name: node.name.to_string(),
            code: wait.code(),
            text: wording.maintenance_wait(waiting),
            since: *since,
            next: wait.next(),
            advice: wait.advice(node.id, *fleet_drain),
        }
    }

    fn host(wording: Wording<'_>, HostWaiting { subject, wait, since, next }: &HostWaiting) -> Self {
        let (kind, id) = match subject {
            HostSubject::Node(id) => ("node", id),
            HostSubject::Alloc(id) => ("alloc", id),
            HostSubject::Claim { allocation, .. } => ("claim", allocation),
            HostSubject::Volume(id) => ("volume", id),
            HostSubject::Group(id) => ("group", id),
        };
        let name = match subject {
            HostSubject::Claim { volume, allocation } => format!("claim of {allocation} on {volume}"),
            _ => id.to_string(),
        };
        Self {
            kind,
            id: id.to_string(),
            name,
            code: wait.code(),
            text: wording.host_wait(wait),
            since: *since,
            next: *next,
            advice: wait.advice(),
        }
    }

    fn alloc(state: &State, wording: Wording<'_>, alloc: &Alloc, wait: &Wait) -> Self {
        let drain = drain_under(state, alloc);
        let deadline = drain.filter(|drain| alloc.stage() == drain.stage).and_then(|drain| drain.force_at);
        Self {
            kind: "alloc",
            id: shown_id(state, alloc.id, IdLength::Full),
            name: alloc.name(),
            code: wait.code(),
            text: wording.wait_of(alloc, wait),
            since: drain.map_or(alloc.modified_at, |drain| drain.started_at.max(alloc.modified_at)),
            next: wait.next().or(deadline.map(|at| UpcomingEvent::DrainDeadline.at(at))),
            advice: wait.advice(alloc),
        }
    }

    fn claim(state: &State, wording: Wording<'_>, attachment: &Attachment, report: &ClaimReport) -> Self {
        let Attachment { volume, site, .. } = attachment;
        let (id, name) = match &report.claim {
            Some((alloc, claim)) => {
                (shown_id(state, *alloc, IdLength::Full), format!("claim of {} on {volume}", claim.name()))
            }
            None => {
                (shown_id(state, site.node, IdLength::Full), format!("detach of {volume} from {}", site.name))
            }
        };
        Self {
            kind: "claim",
            id,
            name,
            code: report.wait.blocker.code(),
            text: wording.claim_wait(&report.wait),
            since: report.since(state, attachment),
            next: report.wait.blocker.next(),
            advice: report.wait.advice(),
        }
    }
}

/// The drain of the allocation's node, unless the allocation is already stopping or has ended.
fn drain_under(state: &State, alloc: &Alloc) -> Option<Drain> {
    if !alloc.is_active() {
        return None;
    }
    state.node(alloc.node)?.drain
}

fn lacks_a_sync(waiter: &Waiter) -> bool {
    matches!(waiter, Waiter::Host(HostWaiting { wait: HostWait::NotSynced | HostWait::FeedBroken, .. }))
}

impl Reason {
    pub(crate) fn of(state: &State, chain: &Chain, reader: Reader<'_>) -> Self {
        let because = Self::all(state, &chain.because, reader);
        Self { because, ..Self::alone(state, &chain.waiter, reader.audience) }
    }

    pub(crate) fn all(state: &State, chains: &[Chain], reader: Reader<'_>) -> Vec<Self> {
        let visible = chains.iter().filter(|chain| (reader.may_see)(&chain.waiter));
        visible.map(|chain| Self::of(state, chain, reader)).collect()
    }

    /// The wait without its causes.
    pub(crate) fn alone(state: &State, waiter: &Waiter, audience: Audience) -> Self {
        let mut wording = Wording::new(state, audience);
        if matches!(waiter, Waiter::Host(_)) {
            wording = wording.for_host();
        }
        let wait = Described::of(state, wording, waiter);
        let (fix, see) = match &wait.advice {
            Some(advice) if advice.ends_the_wait() => (wording.advice(advice), None),
            Some(advice) => (None, wording.advice(advice)),
            None if lacks_a_sync(waiter) => (Some("Engine::sync(everything)".into()), None),
            None => (None, None),
        };
        let next = wait
            .next
            .map(|next| Next { what: wording::upcoming(next.event).into(), at: system_time(state, next.at) });
        Self {
            kind: wait.kind.into(),
            id: wait.id,
            name: wait.name,
            code: wait.code.into(),
            text: wait.text,
            since: system_time(state, wait.since),
            next,
            fix,
            see,
            because: Vec::new(),
            links: Links::of(state, waiter),
        }
    }

    /// The cause at the end of the chain: the first that has a `fix` or a `see`, or else the first of all.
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
        let rules = |plugin: &str| context.claim_rules(plugin);
        let mut causes = Causes::new(state, &*context.placer, &rules, context.clock.now());
        if let Some(rules) = context.host_rules() {
            causes = causes.attached(rules);
        }
        let mut chains = ask(&mut causes);
        context.maintenance_waits(state).add_fences(&mut chains);
        chains
    }

    /// What is on the node waits for, and then what the node itself waits for from its fleet drain or a rule.
    pub(crate) fn node_chains(context: &EngineContext, state: &State, id: NodeId) -> Vec<Chain> {
        let mut chains = Self::chains(context, state, |causes| causes.of_node(id));
        if let Some(node) = state.node(id)
            && !state.awaits_sync()
        {
            chains.extend(context.maintenance_waits(state).of_node(node).into_iter().map(Chain::from));
        }
        chains
    }
}
