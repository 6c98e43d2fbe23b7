//! The simulated host: its true cluster, and an agenda of what it does next.

mod actions;
mod churn;
mod feed;
mod operator;
mod placement;
mod port;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use actions::{ActionLog, Delivery};
use fastrand::Rng;
use feed::Feed;
pub use feed::FeedStep;
use operator::Operator;
pub use operator::{OperatorStep, operate, read_drains};
use placement::AllocStep;
use tokio::{sync::Notify, time::Instant};

use super::{
    checker::{Checker, Violation},
    cluster::{Cluster, Fact, Id, Life, Mount},
    event::Event,
    report::Report,
    scenario::{Churn, GroupSpec, Scenario},
    verdict_watch::VerdictWatch,
};
use crate::sim::report::Failure;

/// How many events a failure shows.
const KEPT_EVENTS: usize = 300;

pub enum Step {
    Host(HostStep),
    Feed(FeedStep),
    Operator(OperatorStep),
    StartEngine,
    KillEngine {
        downtime: Duration,
    },
    /// Ends the run if the cluster is at rest, or is out of time.
    CheckRest,
}

/// A step that needs no engine.
pub enum HostStep {
    Churn(Churn),
    EndChurn,
    Alloc { id: Id, life: Life, step: AllocStep },
    Detach { mount: Mount, life: Life },
    NodeReturns(Id),
    Handle(Delivery),
}

pub struct Host {
    pub scenario: Arc<Scenario>,
    groups: Vec<Arc<GroupSpec>>,
    rng: Rng,
    began: Instant,
    /// By time, and then by the order of their scheduling.
    agenda: BTreeMap<(Duration, u64), Step>,
    scheduled: u64,
    agenda_changed: Arc<Notify>,
    cluster: Cluster,
    /// Counts the changes to the cluster.
    version: u64,
    /// The version at which `place_missing` last ran.
    placed_version: u64,
    lives: Life,
    /// The machines that write to a volume, whatever the host's records say.
    writers: BTreeMap<Mount, Life>,
    /// The nodes that are down for good.
    dead_nodes: BTreeSet<Id>,
    /// Until when each node that was powered on again is spared further loss.
    spared_until: BTreeMap<Id, Duration>,
    feed: Feed,
    actions: ActionLog,
    operator: Operator,
    pub checker: Checker,
    recent_events: VecDeque<(Duration, Event)>,
    report: Report,
    verdict: VerdictWatch,
}

/// The host, as the driver and the engine's calls share it. They run on one thread.
#[derive(Clone)]
pub struct SharedHost(Arc<Mutex<Host>>);

impl SharedHost {
    /// A host with its fleet running, and its churn on the agenda.
    pub fn new(scenario: &Scenario, seed: u64, agenda_changed: Arc<Notify>) -> Self {
        let groups: Vec<_> = scenario.groups.iter().cloned().map(Arc::new).collect();
        let mut host = Host {
            scenario: Arc::new(scenario.clone()),
            checker: Checker::new(groups.clone()),
            groups,
            rng: Rng::with_seed(seed),
            began: Instant::now(),
            agenda: BTreeMap::new(),
            scheduled: 0,
            agenda_changed,
            cluster: Cluster::default(),
            version: 0,
            placed_version: 0,
            lives: 0,
            writers: BTreeMap::new(),
            dead_nodes: BTreeSet::new(),
            spared_until: BTreeMap::new(),
            feed: Feed::default(),
            actions: ActionLog::default(),
            operator: Operator::default(),
            recent_events: VecDeque::new(),
            report: Report { seed, ..Report::default() },
            verdict: VerdictWatch::default(),
        };
        host.start_fleet();
        host.schedule(Duration::ZERO, Step::StartEngine);
        host.schedule(Duration::ZERO, Step::Operator(OperatorStep::Look));
        host.schedule_churn();
        Self(Arc::new(Mutex::new(host)))
    }

    pub fn lock(&self) -> MutexGuard<'_, Host> {
        // The engine catches a panic in one of its calls, so this passes it on.
        self.0.lock().expect("the simulated host has panicked")
    }
}

impl Host {
    pub fn now(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn schedule(&mut self, after: Duration, step: Step) {
        self.scheduled += 1;
        self.agenda.insert((self.now() + after, self.scheduled), step);
        self.agenda_changed.notify_one();
    }

    fn schedule_own(&mut self, after: Duration, step: HostStep) {
        self.schedule(after, Step::Host(step));
    }

    pub fn next_step_at(&self) -> Option<Instant> {
        self.agenda.first_key_value().map(|((at, _), _)| self.began + *at)
    }

    pub fn take_due_step(&mut self) -> Option<Step> {
        let now = self.now();
        let first = self.agenda.first_entry().filter(|first| first.key().0 <= now)?;
        Some(first.remove())
    }

    pub fn take_step(&mut self, step: HostStep) {
        match step {
            HostStep::Churn(churn) => self.fire(churn),
            HostStep::EndChurn => self.end_churn(),
            HostStep::Alloc { id, life, step } => self.advance_alloc(id, life, step),
            HostStep::Detach { mount, life } => self.detach_unused(mount, life),
            HostStep::NodeReturns(node) => self.return_node(&node),
            HostStep::Handle(delivery) => self.handle(delivery),
        }
        if self.placed_version < self.version {
            self.place_missing();
            self.placed_version = self.version;
        }
    }

    /// Changes the truth, and reports that.
    fn change(&mut self, fact: Fact) {
        self.version += 1;
        self.verdict.before_change(self.now(), &self.cluster, &fact);
        self.cluster.apply(fact.clone());
        self.record(Event::Changed { version: self.version, fact: fact.clone() });
        self.send_report(fact);
    }

    pub fn record(&mut self, event: Event) {
        if self.has_failed() {
            return;
        }
        let now = self.now();
        let verdict = self.checker.check(now, &event);
        self.report.count(&event);
        self.verdict.observe(now, &event);
        if self.recent_events.len() == KEPT_EVENTS {
            self.recent_events.pop_front();
        }
        self.recent_events.push_back((now, event));
        if let Err(violation) = verdict {
            self.fail(violation);
        }
    }

    pub fn fail(&mut self, Violation { promise, subject, what }: Violation) {
        let lines = self.recent_events.iter().map(|(at, event)| format!("{:9.3} {event}", at.as_secs_f64()));
        let at_seconds = self.now().as_secs_f64();
        let failure = Failure { promise, subject, what, at_seconds, last_events: lines.collect() };
        self.report.violation.get_or_insert(failure);
        self.report.violations = 1;
    }

    pub fn has_failed(&self) -> bool {
        self.report.violation.is_some()
    }

    pub fn take_report(&mut self) -> Report {
        let verdict = std::mem::take(&mut self.verdict).into_verdict(self.now(), !self.has_failed());
        Report { verdict, virtual_seconds: self.now().as_secs_f64(), ..std::mem::take(&mut self.report) }
    }

    /// Whether the churn and the faults are over.
    fn is_calm(&self) -> bool {
        self.scenario.duration <= self.now()
    }

    /// Whether a fault with this share hits now.
    fn is_hit(&mut self, share: f64) -> bool {
        !self.is_calm() && self.rng.f64() < share
    }

    /// In whole milliseconds, as tokio's timers are.
    fn up_to(&mut self, longest: Duration) -> Duration {
        Duration::from_millis(self.rng.u64(..=longest.as_millis() as u64))
    }

    /// From 0.5 to 1.5 times the mean.
    fn around(&mut self, mean: Duration) -> Duration {
        Duration::from_millis(mean.as_millis() as u64 / 2) + self.up_to(mean)
    }

    /// As [`Self::around`], but over by the end of the churn.
    fn episode(&mut self, mean: Duration) -> Duration {
        self.around(mean).min(self.scenario.duration.saturating_sub(self.now()))
    }
}
