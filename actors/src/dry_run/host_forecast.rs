//! What a drain would do in attached mode: the real watchers, against an [`AssumedHost`]. The real host is not called.
//!
//! Each action is accepted and takes effect at once, and a new allocation is healthy after [`TIME_TO_HEALTHY`].

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::Duration,
};

use unmoor_state::{
    attached::{AssumedHost, CallResult, HostCommand},
    command::Command,
    explain::{HostRules, HostWaits},
    model::{
        Changes, FleetDrainId, HostAnswer, HostCallKind, HostWait, IdSource, Intent, JobKind, Key, Name,
        NodeId, Refusal, Removal, RemovalCause, RemovalMethod, Stamp, State, Timestamp, Wait,
    },
};

use super::{
    assumed_hooks::AssumedHooks,
    engine::{DryRunRules, InlineEngine, InlineWatcher, Task},
    recorder::{Forecast, ForecastOutcome, Recorder},
    simulation::MAX_STEPS,
};
use crate::{
    runtime::{Change, EngineContext},
    store::Feed,
    watchers::{
        hook::HookWatcher, host_job::HostJobWatcher, intent::IntentWatcher, node_drain::NodeDrainWatcher,
    },
};

/// A host does not say how long its allocations take, so this is the default `min_healthy_time`.
const TIME_TO_HEALTHY: Duration = Duration::from_secs(10);

type TextOf<'a> = &'a dyn Fn(&State, &HostWait) -> String;

/// What a dry run takes from the attached engine that it stands for.
pub struct HostDryRun<'a> {
    pub context: &'a EngineContext,
    pub feed: &'a Feed,
    pub host_rules: HostRules,
    pub rules: &'a DryRunRules<'a>,
    /// A wait may name an allocation that only the dry run's own state has, so it is worded during the run.
    pub text_of: TextOf<'a>,
}

impl HostDryRun<'_> {
    /// `state` must be synced, and `start` is the command that starts the drains of `nodes`.
    pub fn forecast(
        &self,
        state: &State,
        start: &Command,
        nodes: &BTreeSet<NodeId>,
    ) -> Result<Forecast<String>, Refusal> {
        let Self { context, feed, host_rules, rules, text_of } = *self;
        let involved: Vec<&Name> = state
            .nodes(..)
            .filter(|node| {
                nodes.contains(&node.id)
                    || state.is_projected(&node.profile.name)
                    || state.fleet_drain_holding(node).is_some()
            })
            .map(|node| &node.profile.name)
            .collect();
        let host = AssumedHost::new(&feed.inventory(), involved);
        let watchers = vec![
            InlineWatcher::of::<NodeDrainWatcher>(),
            InlineWatcher::of::<HostJobWatcher>(),
            InlineWatcher::of::<IntentWatcher>(),
            InlineWatcher::of::<HookWatcher>(),
        ];
        let now = context.clock.now();
        let stamp = Stamp { now, ids: IdSource::new(state.index().into()) };
        let mut engine = InlineEngine::new(state.clone(), stamp, rules, watchers);
        engine.settings.attach = context.settings().attach.clone();
        let simulation = HostSimulation {
            engine,
            host,
            host_rules,
            text_of,
            recorder: Recorder::new(nodes, rules, now),
            last_idle: None,
            hooks: AssumedHooks::new(&rules.maintenance),
            commands: 0,
            round: 0,
            timers: BTreeSet::new(),
            deadlines: BTreeMap::new(),
            fleet_drains: BTreeSet::new(),
        };
        simulation.run(start)
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Healthy(Name),
    Reconcile(Task),
}

struct HostSimulation<'a> {
    engine: InlineEngine<'a>,
    host: AssumedHost,
    host_rules: HostRules,
    text_of: TextOf<'a>,
    recorder: Recorder<'a, String>,
    /// The state when time last passed, and the time until then. It says what a deadline has overridden.
    last_idle: Option<(State, Timestamp)>,
    hooks: AssumedHooks,
    commands: usize,
    /// How often time has been let pass.
    round: usize,
    timers: BTreeSet<(Timestamp, Timer)>,
    /// The one timer of each watcher's key.
    deadlines: BTreeMap<Task, Timestamp>,
    /// Those that may have steps to run.
    fleet_drains: BTreeSet<FleetDrainId>,
}

impl HostSimulation<'_> {
    /// Runs until the recorded drains are complete, or nothing more would happen.
    fn run(mut self, start: &Command) -> Result<Forecast<String>, Refusal> {
        self.resume_work_in_progress();
        self.apply(start)?;
        self.finish_open_actions();
        while !self.is_cut_short() {
            self.observe_host();
            for fleet_drain in mem::take(&mut self.fleet_drains) {
                for report in self.hooks.begin_steps(&self.engine.state, fleet_drain, self.engine.now) {
                    self.try_apply(report);
                }
            }
            if self.engine.dirty.is_empty() && !self.advance_time() {
                break;
            }
            for task in self.engine.begin_pass() {
                self.reconcile(task);
            }
        }
        let is_cut_short = self.is_cut_short();
        let InlineEngine { state, now, .. } = &self.engine;
        if !is_cut_short {
            let waits = HostWaits { state, rules: self.host_rules, now: *now };
            self.recorder
                .record_stuck(state, *now, |alloc| Some((self.text_of)(state, &waits.of_alloc(alloc)?)));
        }
        Ok(self.recorder.into_forecast(is_cut_short))
    }

    fn is_cut_short(&self) -> bool {
        self.commands >= MAX_STEPS || self.round >= MAX_STEPS
    }

    /// The real watchers have timers running, which a dry run must set again.
    fn resume_work_in_progress(&mut self) {
        let state = self.engine.state.clone();
        for node in state.projected_nodes() {
            self.engine.announce(Change::Node(node.id));
        }
        self.fleet_drains.extend(state.fleet_drains(..).map(|fleet_drain| fleet_drain.id));
    }

    /// The host carries out what it has been asked already, without waiting for the next repeat.
    fn finish_open_actions(&mut self) {
        let state = self.engine.state.clone();
        let has_its_replacement =
            |removal: &Removal| removal.method == RemovalMethod::StartReplacement && removal.has_replacement;
        for intent in state.intents() {
            if intent.may_have_begun() && !intent.removal().is_some_and(has_its_replacement) {
                self.perform(intent);
            }
        }
    }

    fn perform(&mut self, intent: &Intent) {
        if let Some(removal) = intent.removal() {
            self.record(removal);
        }
        self.host.perform(intent);
    }

    /// Fires the next timers. Returns whether there were any, and a drain left to wait for.
    fn advance_time(&mut self) -> bool {
        if self.recorder.are_all_drained() {
            return false;
        }
        let next_timer = self.timers.first().map(|(at, _)| *at);
        let Some(next) = next_timer.into_iter().chain(self.hooks.next_end()).min() else { return false };
        self.last_idle = Some((self.engine.state.clone(), self.engine.now));
        self.engine.now = next;
        self.round += 1;
        for command in self.hooks.end_due_steps(&self.engine.state, next) {
            self.try_apply(command);
        }
        while self.timers.first().is_some_and(|(at, _)| *at <= self.engine.now) {
            match self.timers.pop_first() {
                Some((_, Timer::Healthy(alloc))) => self.host.make_healthy(&alloc),
                Some((_, Timer::Reconcile(task))) => {
                    self.engine.dirty.insert(task);
                }
                None => {}
            }
        }
        self.observe_host();
        true
    }

    fn observe_host(&mut self) {
        for alloc in self.host.take_starting() {
            self.timers.insert((self.engine.now + TIME_TO_HEALTHY, Timer::Healthy(alloc)));
        }
        let mut changes = Changes::default();
        let stamp = self.engine.stamp();
        self.host.project_observations(&mut self.engine.state, stamp, &mut changes);
        self.engine.announce_all(&changes);
    }

    fn apply(&mut self, command: &Command) -> Result<(), Refusal> {
        let before = self.engine.state.clone();
        self.commands += 1;
        let written = self.engine.apply(command)?;
        let mut projected = Changes::default();
        let stamp = self.engine.stamp();
        self.host.project_changes(&mut self.engine.state, &written.records, stamp, &mut projected);
        self.engine.announce_all(&projected);
        self.fleet_drains.extend(&written.fleet_drains);
        for key in &written.records {
            let Key::Node(id) = *key else { continue };
            let Some(node) = self.engine.state.node(id) else { continue };
            self.recorder.node_changed(node, self.engine.now);
            if before.node(id).is_some_and(|node| node.drain.is_some()) && node.is_drained() {
                self.recorder.node_drained(id, self.engine.now);
            }
        }
        Ok(())
    }

    fn try_apply(&mut self, command: impl Into<Command>) {
        // A refusal means that the step no longer holds, as it does for an actor.
        let _ = self.apply(&command.into());
    }

    fn reconcile(&mut self, task: Task) {
        let Ok(planned) = self.engine.plan(&task) else { return };
        if let Some(old) = self.deadlines.remove(&task) {
            self.timers.remove(&(old, Timer::Reconcile(task.clone())));
        }
        if let Some(at) = planned.revisit_at.filter(|at| self.engine.now < *at) {
            self.deadlines.insert(task.clone(), at);
            self.timers.insert((at, Timer::Reconcile(task.clone())));
        }
        self.engine.dirty.extend(task.with_keys(planned.follow_ups));
        if let Some(command) = planned.command {
            self.try_apply(command);
        }
        for command in self.hooks.pass_gates(&self.engine.state, &planned.hook_tasks, self.engine.now) {
            self.try_apply(command);
        }
        for intent in planned.host_calls {
            self.call_host(&intent);
        }
    }

    fn call_host(&mut self, intent: &Intent) {
        let rules = self.host_rules.intents;
        if self.apply(&HostCommand::BeginCall { key: intent.key(), id: intent.id, rules }.into()).is_err() {
            return;
        }
        let Some(sent) = self.engine.state.intent(&intent.key()).cloned() else { return };
        let result = if sent.progress.in_flight.is_some_and(|call| call.kind == HostCallKind::Inspect) {
            CallResult::Listed(self.host.inspect(&sent.node_name))
        } else {
            self.perform(&sent);
            CallResult::Answered(HostAnswer::Accepted)
        };
        self.try_apply(HostCommand::EndCall { sent, result: Box::new(result), rules });
    }

    fn record(&mut self, removal: &Removal) {
        let state = &self.engine.state;
        let Some(alloc) = state.alloc(removal.alloc).filter(|alloc| self.recorder.awaits(alloc)) else {
            return;
        };
        let outcome = if alloc.kind.is_per_node() {
            ForecastOutcome::Stopped
        } else if removal.cause == RemovalCause::Deadline {
            ForecastOutcome::Killed { despite: self.overridden_wait(removal), replaced_on: None }
        } else {
            ForecastOutcome::Moved { to: None, wave: self.recorder.wave_of(alloc, self.round) }
        };
        let was_serving = alloc.kind == JobKind::Service && alloc.observed.healthy == Some(true);
        let is_outage = was_serving && state.serving(&alloc.job, &alloc.group) == 0;
        self.recorder.record(alloc, outcome, self.engine.now).is_outage = is_outage;
    }

    /// What the allocation waited for before the deadline came.
    fn overridden_wait(&self, removal: &Removal) -> Option<String> {
        let (state, now) = self.last_idle.as_ref()?;
        let wait =
            HostWaits { state, rules: self.host_rules, now: *now }.of_alloc(state.alloc(removal.alloc)?)?;
        (wait != HostWait::Rule(Wait::Unblocked)).then(|| (self.text_of)(state, &wait))
    }
}
