//! The watchers' own wake-ups and plans, called one after the other. Each command is applied at once.

use std::{collections::BTreeSet, mem};

use unmoor_state::{
    command::{Command, apply},
    drain::DrainPolicy,
    explain::RulesFor,
    model::{Changes, IdSource, Refusal, Stamp, State, Timestamp},
    scheduler::{Draft, Placer},
};

use super::assumed_hooks::AssumedMaintenance;
use crate::{
    runtime::{ActorName, Change, KeysWokenBy, PlanContext, Planned, ReconcileKey, Watcher},
    settings::Settings,
    watchers::{
        deployment::DeploymentWatcher, job::JobWatcher, node_drain::NodeDrainWatcher, scheduler::Scheduler,
    },
};

/// More than in a real pass, since a dry run has no commit for a deadline to wait for.
const STEPS_PER_PLAN: usize = 2048;

/// What a dry run takes from the engine that it stands for.
pub struct DryRunRules<'a> {
    pub placer: &'a dyn Placer,
    pub drain: DrainPolicy,
    pub claims: RulesFor<'a>,
    pub maintenance: AssumedMaintenance,
}

type PlanFn = dyn FnMut(&mut Draft<'_>, &ReconcileKey, &PlanContext<'_>) -> Result<Planned, Refusal>;

/// A watcher with no actor around it.
pub(super) struct InlineWatcher {
    name: ActorName,
    keys_woken_by: KeysWokenBy,
    plan: Box<PlanFn>,
}

impl InlineWatcher {
    pub fn of<W: Watcher>() -> Self {
        let mut watcher = W::default();
        Self {
            name: W::NAME,
            keys_woken_by: W::keys_woken_by,
            plan: Box::new(move |draft, key, context| watcher.plan(draft, key, context)),
        }
    }
}

/// A key of one watcher. A pass goes by key, and for one key by the order of the watchers.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Task {
    pub key: ReconcileKey,
    watcher: usize,
}

pub(super) struct InlineEngine<'a> {
    pub state: State,
    pub now: Timestamp,
    pub ids: IdSource,
    pub rules: &'a DryRunRules<'a>,
    pub dirty: BTreeSet<Task>,
    pub settings: Settings,
    watchers: Vec<InlineWatcher>,
}

impl<'a> InlineEngine<'a> {
    pub fn new(state: State, start: Stamp, rules: &'a DryRunRules<'a>, watchers: Vec<InlineWatcher>) -> Self {
        let mut settings = Settings::default();
        settings.drain.when_no_room = rules.drain.when_no_room;
        settings.drain.stage_grace = rules.drain.stage_grace;
        settings.maintenance = rules.maintenance.policy.clone();
        Self { state, now: start.now, ids: start.ids, rules, dirty: BTreeSet::new(), settings, watchers }
    }

    pub fn owner_of(&self, task: &Task) -> ActorName {
        self.watchers[task.watcher].name
    }

    /// Applies a command, and wakes the watchers as a commit does.
    pub fn apply(&mut self, command: &Command) -> Result<Changes, Refusal> {
        let mut changes = Changes::default();
        let stamp = self.stamp();
        apply(&mut self.state, command, stamp, &mut changes)?;
        self.announce_all(&changes);
        Ok(changes)
    }

    pub fn announce_all(&mut self, changes: &Changes) {
        let state = self.state.clone();
        for change in Change::list(&state, changes) {
            self.announce(change);
        }
    }

    pub fn stamp(&mut self) -> Stamp {
        Stamp { now: self.now, ids: self.ids.fork() }
    }

    pub fn announce(&mut self, change: Change<'_>) {
        for (position, watcher) in self.watchers.iter().enumerate() {
            for key in (watcher.keys_woken_by)(&self.state, change) {
                self.dirty.insert(Task { key, watcher: position });
            }
        }
    }

    pub fn mark(&mut self, owner: ActorName, key: ReconcileKey) {
        if let Some(watcher) = self.watchers.iter().position(|watcher| watcher.name == owner) {
            self.dirty.insert(Task { key, watcher });
        }
    }

    /// Takes the dirty keys. Each hint is replaced by the keys that it names, as in an actor's pass.
    pub fn begin_pass(&mut self) -> BTreeSet<Task> {
        let (hints, mut tasks): (BTreeSet<Task>, BTreeSet<Task>) =
            mem::take(&mut self.dirty).into_iter().partition(|task| task.key.is_hint());
        for hint in &hints {
            let Ok(planned) = self.plan(hint) else { continue };
            tasks.extend(hint.with_keys(planned.follow_ups));
        }
        tasks
    }

    pub fn plan(&mut self, task: &Task) -> Result<Planned, Refusal> {
        let context = PlanContext {
            settings: &self.settings,
            claim_rules: self.rules.claims,
            is_set_aside: &|_, _| false,
            leader_since: Timestamp::EPOCH,
            is_dry_run: true,
        };
        let mut draft =
            Draft::new(self.state.clone(), self.now, &mut self.ids, self.rules.placer, STEPS_PER_PLAN);
        (self.watchers[task.watcher].plan)(&mut draft, &task.key, &context)
    }
}

impl Task {
    /// Other keys of the same watcher.
    pub fn with_keys(&self, keys: Vec<ReconcileKey>) -> impl Iterator<Item = Self> {
        keys.into_iter().map(|key| Self { key, watcher: self.watcher })
    }
}

/// Applies a command, and has the watchers of nodes and jobs plan the keys that it wakes them for, with their
/// follow-ups. What their commands wake in turn is left alone, so this is the work that one event causes.
pub fn react(
    state: &mut State,
    command: &Command,
    stamp: Stamp,
    rules: &DryRunRules<'_>,
) -> Result<(), Refusal> {
    let watchers = vec![
        InlineWatcher::of::<NodeDrainWatcher>(),
        InlineWatcher::of::<Scheduler>(),
        InlineWatcher::of::<JobWatcher>(),
        InlineWatcher::of::<DeploymentWatcher>(),
    ];
    let mut engine = InlineEngine::new(state.clone(), stamp, rules, watchers);
    engine.apply(command)?;
    let mut tasks = engine.begin_pass();
    while let Some(task) = tasks.pop_first() {
        let planned = engine.plan(&task)?;
        if let Some(command) = planned.command {
            engine.apply(&command)?;
        }
        tasks.extend(task.with_keys(planned.follow_ups));
    }
    *state = engine.state;
    Ok(())
}
