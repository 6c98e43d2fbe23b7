//! How an actor learns that there is work: a set of dirty keys and at most one message in flight.

use std::{
    collections::{BTreeSet, VecDeque},
    fmt,
};

use actix::{Message, Recipient};
use parking_lot::Mutex;
use unmoor_state::{
    gc::GcKind,
    model::{AttachmentKey, FleetDrainId, JobKey, Name, NodeId},
};

/// The supervised actors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ActorKind {
    DrainWatcher,
    JobWatcher,
    Scheduler,
    VolumeWatcher,
    DeploymentWatcher,
    Collector,
    DeadlineNotifier,
    /// The supervisor's own watch on heartbeats.
    Liveness,
}

impl ActorKind {
    pub const ALL: [Self; 8] = [
        Self::DrainWatcher,
        Self::JobWatcher,
        Self::Scheduler,
        Self::VolumeWatcher,
        Self::DeploymentWatcher,
        Self::Collector,
        Self::DeadlineNotifier,
        Self::Liveness,
    ];
}

/// The actors that share a thread. Only their own group can hold them up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ActorGroup {
    /// Deadlines, liveness and the watch on the writer. It runs no placer and no code of a host's.
    Timing,
    Planning,
    /// Volume claims, and the calls to storage plugins.
    Storage,
}

impl ActorGroup {
    pub const ALL: [Self; 3] = [Self::Timing, Self::Planning, Self::Storage];
}

impl ActorKind {
    pub fn group(self) -> ActorGroup {
        match self {
            Self::DrainWatcher | Self::DeadlineNotifier | Self::Liveness => ActorGroup::Timing,
            Self::JobWatcher | Self::Scheduler | Self::DeploymentWatcher | Self::Collector => {
                ActorGroup::Planning
            }
            Self::VolumeWatcher => ActorGroup::Storage,
        }
    }
}

impl fmt::Display for ActorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::DrainWatcher => "node-drain-watcher",
            Self::JobWatcher => "job-watcher",
            Self::Scheduler => "scheduler",
            Self::DeploymentWatcher => "deployment-watcher",
            Self::Collector => "collector",
            Self::VolumeWatcher => "volume-claim-watcher",
            Self::DeadlineNotifier => "deadline-notifier",
            Self::Liveness => "node-liveness",
        })
    }
}

/// A key: what an actor should look at. It carries no facts, so a duplicate is harmless.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReconcileKey {
    Node(NodeId),
    Job(JobKey),
    /// Work might now fit on this node.
    Room(NodeId),
    Attachment(AttachmentKey),
    /// Its controllers have changed.
    Plugin(Name),
    /// Work that needs a volume might now be placed.
    Storage,
    Garbage(GcKind),
    FleetDrain(FleetDrainId),
}

impl ReconcileKey {
    /// The span of all that is logged while this is worked on, at any level.
    pub(crate) fn span(&self, actor: ActorKind) -> tracing::Span {
        match self {
            Self::Node(node) | Self::Room(node) => tracing::error_span!("plan", %actor, node_id = %node),
            Self::Job(job) => tracing::error_span!("plan", %actor, %job),
            Self::Attachment(at) => {
                tracing::error_span!("plan", %actor, volume = %at.volume, node_id = %at.node)
            }
            _ => tracing::error_span!("plan", %actor, subject = %self),
        }
    }
}

impl fmt::Display for ReconcileKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(node) => write!(f, "node {node}"),
            Self::Job(job) => write!(f, "job {job}"),
            Self::Room(node) => write!(f, "room on node {node}"),
            Self::Attachment(at) => at.fmt(f),
            Self::Plugin(plugin) => write!(f, "plugin {plugin}"),
            Self::Storage => write!(f, "storage"),
            Self::FleetDrain(fleet_drain) => write!(f, "fleet drain {fleet_drain}"),
            Self::Garbage(sweep) => write!(f, "the collection of {}", format!("{sweep:?}").to_lowercase()),
        }
    }
}

pub(crate) struct Wake;

impl Message for Wake {
    type Result = ();
}

#[derive(Default)]
pub(crate) struct WorkQueue(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    /// Oldest first, so that a busy key cannot starve the others.
    order: VecDeque<ReconcileKey>,
    dirty: BTreeSet<ReconcileKey>,
    wants_rescan: bool,
    actor: Option<Recipient<Wake>>,
    /// A wake is on its way or being handled.
    is_awake: bool,
}

impl Contents {
    fn wake(&mut self) {
        if let Some(actor) = self.actor.as_ref().filter(|_| !self.is_awake) {
            actor.do_send(Wake);
            self.is_awake = true;
        }
    }
}

impl WorkQueue {
    /// Hands the inbox to a new actor, which knows nothing and so must look at its whole share.
    pub fn attach(&self, actor: Recipient<Wake>) {
        let mut contents = self.0.lock();
        (contents.actor, contents.is_awake, contents.wants_rescan) = (Some(actor), false, true);
        contents.wake();
    }

    pub fn mark(&self, subjects: impl IntoIterator<Item = ReconcileKey>) {
        let mut contents = self.0.lock();
        for subject in subjects {
            if contents.dirty.insert(subject.clone()) {
                contents.order.push_back(subject);
                contents.wake();
            }
        }
    }

    /// Wakes the actor with no key.
    pub fn wake(&self) {
        self.0.lock().wake();
    }

    pub fn is_idle(&self) -> bool {
        let contents = self.0.lock();
        contents.order.is_empty() && !contents.wants_rescan
    }

    pub fn ask_rescan(&self) {
        let mut contents = self.0.lock();
        contents.wants_rescan = true;
        contents.wake();
    }

    pub fn take_rescan(&self) -> bool {
        std::mem::take(&mut self.0.lock().wants_rescan)
    }

    /// Takes the oldest keys. Read the snapshot after this, so that it shows what made them dirty.
    pub fn take(&self, most: usize) -> Vec<ReconcileKey> {
        let contents = &mut *self.0.lock();
        let taken: Vec<ReconcileKey> = contents.order.drain(..most.min(contents.order.len())).collect();
        for subject in &taken {
            contents.dirty.remove(subject);
        }
        taken
    }

    /// Ends a pass, and wakes the actor again if there is more to do.
    pub fn finish_pass(&self) {
        let mut contents = self.0.lock();
        contents.is_awake = false;
        if contents.wants_rescan || !contents.order.is_empty() {
            contents.wake();
        }
    }

    pub fn len(&self) -> usize {
        self.0.lock().order.len()
    }
}
