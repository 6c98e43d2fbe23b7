//! One generation of actors, and what its actors share. The watchdog replaces a generation as a whole.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use actix::Recipient;
use parking_lot::Mutex;
use unmoor_state::model::Timestamp;

use super::{
    actor::{ActorName, Fault, Probe},
    context::EngineContext,
    csi_tasks::CsiTasks,
    deadline_queue::{DEADLINE_NOTIFIER, DeadlineQueue},
    hook_tasks::HookTasks,
    host_tasks::HostTasks,
    key::ReconcileKey,
    work_queue::{WorkQueue, WorkQueues},
};

pub struct ActorSet {
    pub(crate) context: Arc<EngineContext>,
    pub(crate) deadlines: DeadlineQueue,
    pub(crate) csi_tasks: CsiTasks,
    pub(crate) host_tasks: HostTasks,
    pub(crate) hook_tasks: HookTasks,
    pub(crate) probes: Mutex<HashMap<ActorName, Recipient<Probe>>>,
    queues: Arc<WorkQueues>,
    is_retired: AtomicBool,
}

impl ActorSet {
    /// Makes this the generation that the store wakes. Nothing runs until the set is given to the supervisor.
    pub fn new(context: Arc<EngineContext>) -> Arc<Self> {
        let queues =
            Arc::new(WorkQueues::new(context.actors.iter().map(|actor| (actor.name, actor.keys_woken_by))));
        context.send_changes_to(&queues);
        Arc::new(Self {
            deadlines: DeadlineQueue::new(context.actors.iter().map(|actor| actor.name)),
            context,
            csi_tasks: CsiTasks::default(),
            host_tasks: HostTasks::default(),
            hook_tasks: HookTasks::default(),
            probes: Mutex::default(),
            queues,
            is_retired: AtomicBool::new(false),
        })
    }

    pub fn inject(&self, actor: ActorName, fault: Fault) {
        if let Some(probe) = self.probes.lock().get(&actor) {
            probe.do_send(Probe(Some(fault)));
        }
    }

    pub(crate) fn queue(&self, actor: ActorName) -> &WorkQueue {
        self.queues.get(actor).expect("the actor is in the engine's list")
    }

    /// Has `owner` look at `key` again at that time, or with `None` at no set time.
    pub(crate) fn set_deadline(&self, owner: ActorName, key: &ReconcileKey, at: Option<Timestamp>) {
        if self.deadlines.set(owner, key, at) {
            self.queue(DEADLINE_NOTIFIER).ask_rescan();
        }
    }

    /// Another generation is taking over, so this one must no longer touch the engine's shared state.
    pub(crate) fn retire(&self) {
        self.is_retired.store(true, Ordering::SeqCst);
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.is_retired.load(Ordering::SeqCst)
    }
}
