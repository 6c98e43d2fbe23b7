//! The real planners and `apply` on a copy of the state, with nodes that do as they are told.
//!
//! A new copy is healthy once its `min_healthy_time` has passed, a stop takes its `shutdown_delay`, and storage
//! answers at once. Batch work never finishes, and what is unhealthy, silent or failing now stays so.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::forecast::Notes;
use crate::{
    command::Command,
    command::apply,
    drain::{DrainCommand, DrainDecision, StepStatus, decide_drain},
    liveness::{AllocUpdate, NodeCommand},
    model::{
        Alloc, AllocId, AttachmentKey, Changes, ClientStatus, FleetDrainId, FleetPhase, IdSource, JobKey,
        Key, NodeId, PendingCall, Refusal, Stamp, State, Timestamp, Topic, Wait,
    },
    scheduler::{Draft, plan_job, plan_moves},
    volume::{Admission, VolumeCommand, admission, review},
};

const MAX_COMMANDS: usize = 200_000;
const MAX_STEPS: usize = 2048;

/// What to look at. A pass takes them in this order.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Cue {
    Report(AllocId, ClientStatus),
    Node(NodeId),
    Job(JobKey),
    Attachment(AttachmentKey),
    Alloc(AllocId),
    FleetDrain(FleetDrainId),
}

pub(super) struct DryRun<'a> {
    pub state: State,
    pub now: Timestamp,
    pub notes: Notes<'a>,
    pub is_cut_short: bool,
    ids: IdSource,
    commands: usize,
    /// How often time has been let pass.
    round: usize,
    dirty: BTreeSet<Cue>,
    alarms: BTreeSet<(Timestamp, Cue)>,
    /// Reports that have had their alarm set, and jobs and nodes whose copies have all been looked at.
    seen: BTreeSet<Cue>,
    /// Jobs that wait for room, and copies that wait for a volume.
    cramped: BTreeSet<Cue>,
    diskless: BTreeSet<Cue>,
}

impl<'a> DryRun<'a> {
    pub fn run(state: &State, start: &Command, notes: Notes<'a>, now: Timestamp) -> Result<Self, Refusal> {
        // What is under way already goes on too.
        let jobs = state.known_jobs().filter(|job| state.has_copies_to_move(job)).cloned().map(Cue::Job);
        let mut run = Self {
            state: state.clone(),
            now,
            notes,
            is_cut_short: false,
            ids: IdSource::new(state.index().into()),
            commands: 0,
            round: 0,
            dirty: state.draining_nodes().map(Cue::Node).chain(jobs).collect(),
            alarms: BTreeSet::new(),
            seen: BTreeSet::new(),
            cramped: BTreeSet::new(),
            diskless: BTreeSet::new(),
        };
        run.apply(start)?;
        while !run.is_cut_short && (!run.dirty.is_empty() || run.pass_time()) {
            std::mem::take(&mut run.dirty).into_iter().for_each(|cue| run.follow(cue));
        }
        Ok(run)
    }

    /// Rings the next alarms. Returns whether there were any, and a drain left to wait for.
    fn pass_time(&mut self) -> bool {
        let Some((next, _)) = self.alarms.first().filter(|_| !self.notes.is_over()) else { return false };
        (self.now, self.round) = (*next, self.round + 1);
        while self.alarms.first().is_some_and(|(at, _)| *at <= self.now) {
            self.dirty.extend(self.alarms.pop_first().map(|(_, cue)| cue));
        }
        true
    }

    fn follow(&mut self, cue: Cue) {
        self.is_cut_short = self.commands >= MAX_COMMANDS;
        let is_new = matches!(cue, Cue::Job(_) | Cue::Node(_)) && self.seen.insert(cue.clone());
        match cue {
            _ if self.is_cut_short => {}
            Cue::Node(node) => self.plan_node(node, is_new),
            Cue::Job(job) => self.plan_job(&job, is_new),
            Cue::Attachment(at) => self.plan_attachment(&at),
            Cue::Alloc(alloc) => self.play_node(alloc),
            Cue::FleetDrain(fleet_drain) => self.play_operator(fleet_drain),
            Cue::Report(id, status) => {
                let updates = vec![AllocUpdate {
                    id,
                    status,
                    healthy: (!status.is_final()).then_some(true),
                    tasks: None,
                    sequence: None,
                }];
                self.try_apply(
                    self.state
                        .alloc(id)
                        .map(|alloc| Command::Node(NodeCommand::Report { node: alloc.node, updates })),
                );
            }
        }
    }

    fn apply(&mut self, command: &Command) -> Result<(), Refusal> {
        let (before, mut changes) = (self.state.clone(), Changes::default());
        self.commands += 1;
        apply(&mut self.state, command, Stamp { now: self.now, ids: self.ids.fork() }, &mut changes)?;
        let (state, dirty) = (&self.state, &mut self.dirty);
        for topic in changes.topics {
            match topic {
                Topic::Job(job) => dirty.extend([Cue::Job(job)]),
                Topic::Node(node) | Topic::NodeAllocs(node) => dirty.extend([Cue::Node(node)]),
                Topic::Volume(volume) => {
                    dirty.extend(state.attachments_of(&volume).map(|it| Cue::Attachment(it.key())))
                }
                _ => {}
            }
        }
        for key in changes.records {
            match key {
                Key::Alloc(id) => {
                    dirty.insert(Cue::Alloc(id));
                    self.notes.alloc_changed(id, [&before, state], self.now, self.round);
                }
                Key::Attachment(at) => {
                    dirty.extend(std::mem::take(&mut self.diskless).into_iter().chain([Cue::Node(at.node)]))
                }
                _ => {}
            }
        }
        dirty.extend(changes.fleet_drains.into_iter().map(Cue::FleetDrain));
        dirty.extend(state.draining_nodes().take_while(|_| changes.frees_storage).map(Cue::Node));
        if !changes.room.is_empty() || changes.frees_storage {
            dirty.extend(std::mem::take(&mut self.cramped));
        }
        Ok(())
    }

    /// A refusal means that the step no longer holds, as it does for an actor.
    fn try_apply(&mut self, command: Option<Command>) {
        command.map(|command| self.apply(&command));
    }

    fn revisit(&mut self, at: Option<Timestamp>, cue: Cue) {
        self.alarms.extend(at.filter(|at| *at > self.now).map(|at| (at, cue)));
    }

    fn plan_job(&mut self, job: &JobKey, is_new: bool) {
        self.dirty.extend(self.state.allocs_of(job).take_while(|_| is_new).map(|alloc| Cue::Alloc(alloc.id)));
        let rules = self.notes.rules;
        let mut draft = Draft::new(self.state.clone(), self.now, &mut self.ids, rules.placer, MAX_STEPS);
        let scheduled = plan_job(&mut draft, job).unwrap_or_default();
        let moves = plan_moves(&mut draft, job, rules.drain.when_no_room).ok();
        let is_cramped =
            moves.iter().flat_map(|moves| moves.waits.values()).any(|wait| matches!(wait, Wait::NoRoom(_)));
        self.revisit(scheduled.revisit_at, Cue::Job(job.clone()));
        self.try_apply(scheduled.command);
        self.try_apply(moves.and_then(|moves| moves.command));
        self.cramped
            .extend((is_cramped || self.state.blocked_eval(job).is_some()).then(|| Cue::Job(job.clone())));
    }

    fn plan_node(&mut self, id: NodeId, is_new: bool) {
        let (state, stage_grace) = (&self.state, self.notes.rules.drain.stage_grace);
        self.dirty.extend(state.attachments_on(id).map(|it| Cue::Attachment(it.key())));
        let Some((node, drain)) = state.node(id).and_then(|node| Some((node, node.drain?))) else {
            // Its drain may be yet to come.
            self.seen.remove(&Cue::Node(id));
            return;
        };
        self.dirty.extend(state.assigned_to(id).take_while(|_| is_new).map(|alloc| Cue::Alloc(alloc.id)));
        self.dirty.extend(state.jobs_in_later_tiers(id).cloned().map(Cue::Job));
        match decide_drain(state, node, &drain, stage_grace, self.now) {
            DrainDecision::Wait { until } => self.revisit(until, Cue::Node(id)),
            _ => self.try_apply(Some(Command::Drain(DrainCommand::Advance { node: id, stage_grace }))),
        }
        if self.state.node(id).is_some_and(|node| node.is_drained()) {
            self.notes.node_drained(id, self.now);
        }
    }

    fn plan_attachment(&mut self, at: &AttachmentKey) {
        let Some(attachment) = self.state.attachment(&at.volume, at.node) else { return };
        let rules = (self.notes.rules.claims)(&attachment.plugin);
        let (next, is_failing) =
            (review(&self.state, attachment, &rules, self.now), attachment.failure.is_some());
        if next.is_over || !next.free.is_empty() {
            self.try_apply(Some(Command::Volume(VolumeCommand::AdvanceClaims { at: at.clone(), rules })));
        } else if let Some((kind, via)) = next.call.filter(|_| !is_failing) {
            let call = PendingCall::new(self.ids.fresh(), kind, via, rules.call_timeout, self.now);
            self.try_apply(Some(Command::Volume(VolumeCommand::IssueCall { at: at.clone(), call, rules })));
            self.try_apply(Some(Command::Volume(VolumeCommand::CallAnswered {
                at: at.clone(),
                call: call.id,
                answer: Box::default(),
            })));
        } else {
            self.revisit(next.revisit_at, Cue::Attachment(at.clone()));
        }
    }

    fn play_node(&mut self, id: AllocId) {
        let is_connected =
            |alloc: &&Arc<Alloc>| self.state.node(alloc.node).is_some_and(|node| node.status.is_connected());
        let Some(alloc) =
            self.state.alloc(id).filter(is_connected).filter(|alloc| !alloc.observed.end_confirmed).cloned()
        else {
            return;
        };
        let Some(group) = self.state.group_of(&alloc) else { return };
        let (status, delay) = if alloc.desired.stop.is_some() {
            let slowest = group.tasks.iter().map(|task| task.shutdown_delay).max().unwrap_or_default();
            (ClientStatus::Complete, group.shutdown_delay.saturating_add(slowest))
        } else {
            let so_far = alloc.observed.started_at.map_or(Duration::ZERO, |at| self.now.since(at));
            (ClientStatus::Running, group.health_pace(alloc.rollout).min_healthy_time.saturating_sub(so_far))
        };
        let is_due = status == ClientStatus::Complete
            || (alloc.observed.healthy.is_none() && self.claim_volumes(&alloc));
        if is_due && self.seen.insert(Cue::Report(id, status)) {
            self.alarms.insert((self.now + delay, Cue::Report(id, status)));
        }
    }

    /// Returns whether it has them all.
    fn claim_volumes(&mut self, alloc: &Alloc) -> bool {
        let lacking = self
            .state
            .volumes_of(alloc)
            .map(|(key, request)| (admission(&self.state, alloc, &key, request, self.now), key))
            .find(|(verdict, _)| *verdict != Admission::Granted);
        let Some((verdict, key)) = lacking else { return true };
        self.diskless.insert(Cue::Alloc(alloc.id));
        self.try_apply((verdict == Admission::Open).then_some(Command::Volume(VolumeCommand::Claim {
            node: alloc.node,
            alloc: alloc.id,
            volume: key.id,
        })));
        false
    }

    /// A step takes no time.
    fn play_operator(&mut self, fleet_drain: FleetDrainId) {
        self.try_apply(Some(Command::Drain(DrainCommand::AdvanceFleet { fleet_drain })));
        for node in
            self.state.nodes_in_phase(fleet_drain, FleetPhase::Empty).map(|node| node.id).collect::<Vec<_>>()
        {
            [StepStatus::Begun { runner: 0 }, StepStatus::Done].into_iter().for_each(|news| {
                self.try_apply(Some(Command::Drain(DrainCommand::ReportStep { fleet_drain, node, news })))
            });
        }
    }
}
