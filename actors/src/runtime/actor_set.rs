//! One generation of actors: their inboxes, and which change wakes whom.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use actix::{Actor, ActorContext, AsyncContext, Context, Message, Recipient, fut};
use futures_util::future::join_all;
use parking_lot::Mutex;
use unmoor_state::model::{AttachmentKey, Changes, EvalStatus, JobKey, Key, State, Topic, Trigger};

use crate::{
    ActorGroup, ActorKind, EngineContext, ReconcileKey, deadlines::Alarms, inbox::WorkQueue,
    storage::Couriers, store::Listener, supervisor,
};

pub struct ActorSet {
    pub(crate) context: Arc<EngineContext>,
    pub(crate) alarms: Alarms,
    pub(crate) couriers: Couriers,
    pub(crate) probes: Mutex<BTreeMap<ActorKind, Recipient<Probe>>>,
    inboxes: [WorkQueue; ActorKind::ALL.len()],
    is_dismissed: AtomicBool,
}

/// A failure to put an actor through, for tests and the simulator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Panic,
    Exit,
    /// It stops answering, but leaves its thread free.
    Hang,
}

/// The supervisor's ping, or an injected fault.
pub(crate) struct Probe(pub Option<Fault>);

impl Message for Probe {
    type Result = ();
}

impl Probe {
    pub fn answer<A: Actor<Context = Context<A>>>(self, ctx: &mut Context<A>) {
        match self.0 {
            None => {}
            // Unlike `panic!`, this prints nothing.
            Some(Fault::Panic) => std::panic::resume_unwind(Box::new("an injected fault")),
            Some(Fault::Exit) => ctx.terminate(),
            Some(Fault::Hang) => ctx.wait(fut::wrap_future(std::future::pending())),
        }
    }
}

impl ActorSet {
    /// Makes this the crew that the store wakes. Nothing happens until [`Self::run`].
    pub fn new(context: Arc<EngineContext>) -> Arc<Self> {
        let crew = Arc::new(Self {
            alarms: Alarms::default(),
            context,
            probes: Mutex::default(),
            couriers: Couriers::default(),
            inboxes: Default::default(),
            is_dismissed: AtomicBool::new(false),
        });
        crew.context.store.listen(Arc::<Self>::downgrade(&crew));
        crew
    }

    /// Runs every group of actors on this one thread, as [`Self::run_group`] does.
    pub async fn run(self: Arc<Self>) {
        join_all(ActorGroup::ALL.map(|group| self.clone().run_group(group))).await;
    }

    /// Runs a group of actors under their supervisor until the future is dropped. It needs a `LocalSet`.
    pub async fn run_group(self: Arc<Self>, group: ActorGroup) {
        supervisor::supervise(self, group).await;
    }

    pub fn inject(&self, role: ActorKind, fault: Fault) {
        self.probes.lock().get(&role).inspect(|actor| actor.do_send(Probe(Some(fault))));
    }

    pub(crate) fn inbox(&self, role: ActorKind) -> &WorkQueue {
        &self.inboxes[role as usize]
    }

    /// Another crew has taken over, so this one must keep its hands off what they share.
    pub(crate) fn dismiss(&self) {
        self.is_dismissed.store(true, Ordering::SeqCst);
    }

    pub(crate) fn is_dismissed(&self) -> bool {
        self.is_dismissed.load(Ordering::SeqCst)
    }
}

impl ActorSet {
    fn storage_changed(&self, state: &State, changes: &Changes) {
        let watcher = self.inbox(ActorKind::VolumeWatcher);
        watcher.mark(changes.controllers.iter().cloned().map(ReconcileKey::Plugin));
        for topic in &changes.topics {
            if let Topic::Node(node) | Topic::NodeAllocs(node) = topic {
                watcher.mark(
                    state.attachments_on(*node).map(|attachment| ReconcileKey::Attachment(attachment.key())),
                );
            }
        }
        for key in &changes.records {
            let Key::Attachment(at) = key else { continue };
            watcher.mark([ReconcileKey::Attachment(at.clone())]);
            if state.node(at.node).is_some_and(|node| node.drain.is_some()) {
                self.inbox(ActorKind::DrainWatcher).mark([ReconcileKey::Node(at.node)]);
            }
            // Other nodes may have been waiting for this detach.
            if state.attachment(&at.volume, at.node).is_none_or(|attachment| attachment.claims.is_empty()) {
                let waiting = state.volume_tally(&at.volume).attaching.into_iter();
                watcher
                    .mark(waiting.map(|node| ReconcileKey::Attachment(AttachmentKey { node, ..at.clone() })));
            }
        }
    }
}

/// The job whose update may no longer wait for room, now that its rollout has failed or a drain has moved a copy.
fn update_held_back_by<'s>(state: &'s State, changed: &'s Key) -> Option<&'s JobKey> {
    match changed {
        Key::Job(job) => Some(job),
        Key::Eval(id) => {
            let job = &state.eval(*id).filter(|eval| eval.trigger == Trigger::NodeDrain)?.job;
            // During a rollout, a pass that is under way may be about to store a blocked evaluation.
            let may_wait = state.blocked_eval(job).is_some() || state.running_deployment(job).is_some();
            may_wait.then_some(job)
        }
        _ => None,
    }
}

impl Listener for ActorSet {
    fn changed(&self, state: &State, changes: &Changes) {
        for topic in &changes.topics {
            match topic {
                Topic::Node(node) => {
                    self.inbox(ActorKind::DrainWatcher).mark([ReconcileKey::Node(*node)]);
                    self.inbox(ActorKind::Liveness).mark([ReconcileKey::Node(*node)]);
                }
                Topic::NodeAllocs(node) if state.node(*node).is_some_and(|node| node.drain.is_some()) => {
                    self.inbox(ActorKind::DrainWatcher).mark([ReconcileKey::Node(*node)]);
                    self.inbox(ActorKind::JobWatcher)
                        .mark(state.jobs_in_later_tiers(*node).cloned().map(ReconcileKey::Job));
                }
                Topic::Job(job) => {
                    let subject = || ReconcileKey::Job(job.clone());
                    self.inbox(ActorKind::JobWatcher).mark(state.has_copies_to_move(job).then(subject));
                    self.inbox(ActorKind::DeploymentWatcher)
                        .mark(state.running_deployment(job).map(|_| subject()));
                }
                _ => {}
            }
        }
        let evals = changes
            .records
            .iter()
            .filter_map(|key| if let Key::Eval(id) = key { state.eval(*id) } else { None });
        let asked = evals.filter(|eval| eval.status == EvalStatus::Pending);
        self.inbox(ActorKind::Scheduler).mark(asked.map(|eval| ReconcileKey::Job(eval.job.clone())));
        // Even if nothing waits for room yet: a pass that is under way may be about to.
        for role in [ActorKind::JobWatcher, ActorKind::Scheduler] {
            self.inbox(role).mark(changes.room.iter().copied().map(ReconcileKey::Room));
            self.inbox(role).mark(changes.frees_storage.then_some(ReconcileKey::Storage));
        }
        let held_back = changes.records.iter().filter_map(|key| update_held_back_by(state, key));
        self.inbox(ActorKind::Scheduler).mark(held_back.cloned().map(ReconcileKey::Job));
        self.inbox(ActorKind::Scheduler).mark(changes.closed.iter().copied().map(ReconcileKey::Node));
        self.inbox(ActorKind::DrainWatcher)
            .mark(changes.fleet_drains.iter().copied().map(ReconcileKey::FleetDrain));
        let may_free_a_plugin = changes.frees_storage || changes.topics.contains(&Topic::Nodes);
        self.inbox(ActorKind::DrainWatcher).mark(may_free_a_plugin.then_some(ReconcileKey::Storage));
        self.storage_changed(state, changes);
    }

    fn reloaded(&self) {
        self.inboxes.iter().for_each(WorkQueue::ask_rescan);
    }

    fn dirty_keys(&self, role: ActorKind) -> usize {
        self.inbox(role).len()
    }
}
