//! Plays the nodes, the storage plugins and the operator around the real watchers, and lets time pass.
//!
//! A new allocation is healthy once its `min_healthy_time` has passed, a stop takes its `shutdown_delay`, and storage
//! answers at once. Batch work never finishes, and what is unhealthy, disconnected or failing now stays so. Jobs
//! that no drain touches are left as they are.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::Duration,
};

use unmoor_state::{
    command::Command,
    liveness::{AllocUpdate, NodeCommand},
    model::{
        Alloc, AllocId, AttachmentKey, ClientStatus, FleetDrainId, IdSource, JobKey, Key, NodeId,
        PendingCall, Refusal, Stamp, State, Timestamp,
    },
    scheduler::waiting_system_jobs,
    volume::{Admission, VolumeCommand, admission, review},
};

use super::{
    assumed_hooks::AssumedHooks,
    engine::{DryRunRules, InlineEngine, InlineWatcher, Task},
    recorder::Recorder,
};
use crate::{
    runtime::{Change, ReconcileKey, Watcher},
    watchers::{
        hook::HookWatcher,
        job::JobWatcher,
        node_drain::NodeDrainWatcher,
        scheduler::{self, Scheduler},
        volume_claim::VolumeClaimWatcher,
    },
};

/// A run is cut short after this many commands, or this many steps of time.
pub(super) const MAX_STEPS: usize = 200_000;

/// A pass handles its events in this order.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Report(AllocId, ClientStatus),
    Reconcile(Task),
    /// The allocation's node looks at what is desired of the allocation.
    SyncAlloc(AllocId),
    /// The operator runs the steps of the fleet drain's empty nodes.
    RunSteps(FleetDrainId),
}

pub(super) struct Simulation<'a> {
    pub engine: InlineEngine<'a>,
    pub recorder: Recorder<'a>,
    hooks: AssumedHooks,
    commands: usize,
    /// How often time has been let pass.
    round: usize,
    events: BTreeSet<Event>,
    timers: BTreeSet<(Timestamp, Event)>,
    /// The one timer of each watcher's key.
    deadlines: BTreeMap<Task, Timestamp>,
    scheduled_reports: BTreeSet<(AllocId, ClientStatus)>,
    /// The jobs and the draining nodes whose work in progress has been taken up.
    jobs: BTreeSet<JobKey>,
    nodes: BTreeSet<NodeId>,
    waiting_for_volume: BTreeSet<AllocId>,
}

impl<'a> Simulation<'a> {
    pub fn new(state: &State, now: Timestamp, rules: &'a DryRunRules<'a>, recorder: Recorder<'a>) -> Self {
        let watchers = vec![
            InlineWatcher::of::<NodeDrainWatcher>(),
            InlineWatcher::of::<Scheduler>(),
            InlineWatcher::of::<JobWatcher>(),
            InlineWatcher::of::<VolumeClaimWatcher>(),
            InlineWatcher::of::<HookWatcher>(),
        ];
        let start = Stamp { now, ids: IdSource::new(state.index().into()) };
        Self {
            engine: InlineEngine::new(state.clone(), start, rules, watchers),
            recorder,
            hooks: AssumedHooks::new(&rules.maintenance),
            commands: 0,
            round: 0,
            events: BTreeSet::new(),
            timers: BTreeSet::new(),
            deadlines: BTreeMap::new(),
            scheduled_reports: BTreeSet::new(),
            jobs: BTreeSet::new(),
            nodes: BTreeSet::new(),
            waiting_for_volume: BTreeSet::new(),
        }
    }

    /// Runs until the recorded drains are complete, or nothing more would happen.
    pub fn run(&mut self, start: &Command) -> Result<(), Refusal> {
        self.resume_work_in_progress();
        self.apply(start)?;
        while !self.is_cut_short() {
            let is_idle = self.events.is_empty() && self.engine.dirty.is_empty();
            if is_idle && !self.advance_time() {
                break;
            }
            let mut events = mem::take(&mut self.events);
            events.extend(self.engine.begin_pass().into_iter().map(Event::Reconcile));
            for event in events {
                self.handle(event);
            }
        }
        Ok(())
    }

    pub fn is_cut_short(&self) -> bool {
        self.commands >= MAX_STEPS || self.round >= MAX_STEPS
    }

    fn resume_work_in_progress(&mut self) {
        let state = self.engine.state.clone();
        for node in state.draining_nodes() {
            self.take_up_node(node);
        }
        for key in JobWatcher::all_keys(&state) {
            if let ReconcileKey::Job(job) = key {
                self.take_up_job(&job);
            }
        }
        // No move takes the capacity of these jobs, so they must get their turn.
        for job in waiting_system_jobs(&state, self.engine.now) {
            self.take_up_job(&job);
        }
    }

    /// The real watchers and nodes have timers running for the job, which a dry run must set again.
    fn take_up_job(&mut self, job: &JobKey) {
        if !self.jobs.insert(job.clone()) {
            return;
        }
        self.engine.announce(Change::Job(job));
        self.engine.mark(scheduler::NAME, ReconcileKey::Job(job.clone()));
        self.events.extend(self.engine.state.allocs_of(job).map(|alloc| Event::SyncAlloc(alloc.id)));
    }

    /// The same for a draining node.
    fn take_up_node(&mut self, node: NodeId) {
        if !self.nodes.insert(node) {
            return;
        }
        self.engine.announce(Change::NodeAllocs(node));
        self.engine.announce(Change::Claimants(node));
        self.events.extend(self.engine.state.assigned_to(node).map(|alloc| Event::SyncAlloc(alloc.id)));
    }

    /// Fires the next timers. Returns whether there were any, and a drain left to wait for.
    fn advance_time(&mut self) -> bool {
        if self.recorder.are_all_drained() {
            return false;
        }
        let next_timer = self.timers.first().map(|(at, _)| *at);
        let Some(next) = next_timer.into_iter().chain(self.hooks.next_end()).min() else { return false };
        self.engine.now = next;
        self.round += 1;
        for command in self.hooks.end_due_steps(&self.engine.state, next) {
            self.try_apply(command);
        }
        while self.timers.first().is_some_and(|(at, _)| *at <= self.engine.now) {
            self.events.extend(self.timers.pop_first().map(|(_, event)| event));
        }
        true
    }

    fn handle(&mut self, event: Event) {
        if self.is_cut_short() {
            return;
        }
        match event {
            Event::Report(alloc, status) => self.report(alloc, status),
            Event::Reconcile(task) => self.reconcile(task),
            Event::SyncAlloc(alloc) => self.sync_alloc(alloc),
            Event::RunSteps(fleet_drain) => self.run_steps(fleet_drain),
        }
    }

    fn apply(&mut self, command: &Command) -> Result<(), Refusal> {
        let before = self.engine.state.clone();
        self.commands += 1;
        let changes = self.engine.apply(command)?;
        let after = self.engine.state.clone();
        for change in Change::list(&after, &changes) {
            match change {
                Change::Job(job) => self.take_up_job(job),
                Change::Node(node) => self.node_changed(node, &before),
                Change::FleetDrain(id) => {
                    self.events.insert(Event::RunSteps(id));
                }
                Change::Attachment(_) => {
                    let waiting = mem::take(&mut self.waiting_for_volume);
                    self.events.extend(waiting.into_iter().map(Event::SyncAlloc));
                }
                _ => {}
            }
        }
        for key in &changes.records {
            if let Key::Alloc(id) = *key {
                self.events.insert(Event::SyncAlloc(id));
                self.recorder.alloc_changed(id, &before, &after, self.engine.now, self.round);
            }
        }
        Ok(())
    }

    fn try_apply(&mut self, command: impl Into<Command>) {
        // A refusal means that the step no longer holds, as it does for an actor.
        let _ = self.apply(&command.into());
    }

    fn node_changed(&mut self, id: NodeId, before: &State) {
        let Some(node) = self.engine.state.node(id) else { return };
        self.recorder.node_changed(node, self.engine.now);
        if node.drain.is_some() {
            self.take_up_node(id);
            return;
        }
        let was_draining = before.node(id).is_some_and(|node| node.drain.is_some());
        if was_draining && node.is_drained() {
            self.recorder.node_drained(id, self.engine.now);
        }
        self.nodes.remove(&id);
    }

    fn reconcile(&mut self, task: Task) {
        if let ReconcileKey::Job(job) = &task.key {
            if self.engine.owner_of(&task) == scheduler::NAME && !self.jobs.contains(job) {
                return;
            }
            self.take_up_job(job);
        }
        let Ok(planned) = self.engine.plan(&task) else { return };
        self.set_deadline(&task, planned.revisit_at);
        self.engine.dirty.extend(task.with_keys(planned.follow_ups));
        if let Some(command) = planned.command {
            self.try_apply(command);
        }
        for command in self.hooks.pass_gates(&self.engine.state, &planned.hook_tasks, self.engine.now) {
            self.try_apply(command);
        }
        if let Some(at) = planned.csi_call {
            self.answer_csi_call(at);
        }
    }

    fn set_deadline(&mut self, task: &Task, at: Option<Timestamp>) {
        if let Some(old) = self.deadlines.remove(task) {
            self.timers.remove(&(old, Event::Reconcile(task.clone())));
        }
        if let Some(at) = at
            && at > self.engine.now
        {
            self.deadlines.insert(task.clone(), at);
            self.timers.insert((at, Event::Reconcile(task.clone())));
        }
    }

    fn answer_csi_call(&mut self, at: AttachmentKey) {
        let InlineEngine { state, now, ids, rules, .. } = &mut self.engine;
        let Some(attachment) = state.attachment(&at.volume, at.node) else { return };
        if attachment.failure.is_some() {
            return;
        }
        let rules = (rules.claims)(&attachment.plugin);
        let Some((kind, via)) = review(state, attachment, &rules, *now).call else { return };
        let call = PendingCall::new(ids.fresh(), kind, via, rules.call_timeout, *now);
        self.try_apply(VolumeCommand::IssueCall { at: at.clone(), call, rules });
        self.try_apply(VolumeCommand::CallAnswered { at, call: call.id, answer: Box::default() });
    }

    /// Schedules the report that the allocation's node will send next.
    fn sync_alloc(&mut self, id: AllocId) {
        let state = self.engine.state.clone();
        let Some(alloc) = state.alloc(id) else { return };
        let is_connected = state.node(alloc.node).is_some_and(|node| node.status.is_connected());
        if !is_connected || alloc.observed.end_confirmed {
            return;
        }
        let Some(group) = state.group_of(alloc) else { return };
        if alloc.desired.stop.is_some() {
            let slowest_task = group.tasks.iter().map(|task| task.shutdown_delay).max().unwrap_or_default();
            self.schedule_report(
                id,
                ClientStatus::Complete,
                group.shutdown_delay.saturating_add(slowest_task),
            );
            return;
        }
        if alloc.observed.healthy.is_none() && self.claim_volumes(alloc) {
            let running_for =
                alloc.observed.started_at.map_or(Duration::ZERO, |at| self.engine.now.since(at));
            let until_healthy = group.health_pace(alloc.rollout).min_healthy_time.saturating_sub(running_for);
            self.schedule_report(id, ClientStatus::Running, until_healthy);
        }
    }

    fn schedule_report(&mut self, id: AllocId, status: ClientStatus, delay: Duration) {
        if self.scheduled_reports.insert((id, status)) {
            self.timers.insert((self.engine.now + delay, Event::Report(id, status)));
        }
    }

    fn report(&mut self, id: AllocId, status: ClientStatus) {
        let Some(node) = self.engine.state.alloc(id).map(|alloc| alloc.node) else { return };
        let healthy = if status.is_final() { None } else { Some(true) };
        let updates = vec![AllocUpdate { id, status, healthy, tasks: None, sequence: None }];
        self.try_apply(NodeCommand::Report { node, updates });
    }

    /// Claims the first volume that the allocation lacks. Returns whether it has them all.
    fn claim_volumes(&mut self, alloc: &Alloc) -> bool {
        let state = self.engine.state.clone();
        for (volume, request) in state.volumes_of(alloc) {
            let admission = admission(&state, alloc, &volume, request, self.engine.now);
            if admission == Admission::Granted {
                continue;
            }
            self.waiting_for_volume.insert(alloc.id);
            if admission == Admission::Open {
                self.try_apply(VolumeCommand::Claim { node: alloc.node, alloc: alloc.id, volume: volume.id });
            }
            return false;
        }
        true
    }

    fn run_steps(&mut self, fleet_drain: FleetDrainId) {
        for command in self.hooks.begin_steps(&self.engine.state, fleet_drain, self.engine.now) {
            self.try_apply(command);
        }
    }
}
