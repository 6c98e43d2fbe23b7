//! How a host describes its cluster. Every ID is the host's own, of 1 to 512 bytes with no control character.

use std::sync::Arc;

use unmoor_state::{
    attached::{self, AllocView, AttachmentView, Fact, GroupView, NodeView},
    model::{HostLiveness, HostPhase, JobKind, Name, Profile},
};

/// The whole description of one object, or the news that it is gone.
///
/// A [`Node`], [`Group`], [`Allocation`] or [`Attachment`] converts into one.
#[derive(Clone, Debug, PartialEq)]
pub struct Observation(pub(crate) attached::Observation);

impl Observation {
    fn of(fact: Fact) -> Self {
        Self(attached::Observation { version: 0, fact })
    }

    /// The machine has left the cluster. This does not say that it is off.
    pub fn node_gone(node: impl AsRef<str>) -> Self {
        Self::of(Fact::Node { id: name(node), view: None })
    }

    /// The group has been deleted.
    pub fn group_gone(group: impl AsRef<str>) -> Self {
        Self::of(Fact::Group { id: name(group), view: None })
    }

    /// The allocation has ended, or the host has given it up along with its lost node.
    pub fn allocation_gone(allocation: impl AsRef<str>) -> Self {
        Self::of(Fact::Alloc { id: name(allocation), view: None })
    }

    /// The volume is detached from the node.
    pub fn attachment_gone(volume: impl AsRef<str>, node: impl AsRef<str>) -> Self {
        Self::of(Fact::Attachment { volume: name(volume), node: name(node), view: None })
    }

    /// For a feed that may be out of order: an observation is dropped if its object is known at a higher version.
    ///
    /// The versions of one ID must grow, from 1, even if the object is deleted and made again.
    #[must_use]
    pub fn version(mut self, version: u64) -> Self {
        self.0.version = version;
        self
    }
}

fn name(id: impl AsRef<str>) -> Name {
    id.as_ref().into()
}

/// What the host knows of a machine's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NodeState {
    /// It is reachable.
    Up,
    /// It is unreachable, and may still be running. It is lost after `[heartbeat] grace`, unless the brake holds it.
    Down,
    /// It is known to be powered off, so it is lost at once and writes to no volume. This is the result of a fence.
    Off,
}

/// A machine.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Node {
    profile: Profile,
    state: NodeState,
    is_schedulable: bool,
}

impl Node {
    /// A node that is up and schedulable, in the datacenter `dc1`.
    pub fn new(id: impl AsRef<str>) -> Self {
        let profile = Profile { name: name(id), datacenter: "dc1".into(), ..Profile::default() };
        Self { profile, state: NodeState::Up, is_schedulable: true }
    }

    /// The brake counts the nodes of each datacenter on their own.
    pub fn datacenter(mut self, datacenter: impl AsRef<str>) -> Self {
        self.profile.datacenter = name(datacenter);
        self
    }

    /// A drain's selector matches it as `meta.KEY=VALUE`.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.profile.meta.insert(key.into(), value.into());
        self
    }

    /// Whether the machine is reachable, or known to be off.
    pub fn state(self, state: NodeState) -> Self {
        Self { state, ..self }
    }

    /// `false` is the result of a cordon. Say so only once no further work can land on the node.
    pub fn schedulable(self, is_schedulable: bool) -> Self {
        Self { is_schedulable, ..self }
    }
}

impl From<Node> for Observation {
    fn from(Node { profile, state, is_schedulable }: Node) -> Self {
        let liveness = match state {
            NodeState::Up => HostLiveness::Up,
            NodeState::Down => HostLiveness::Down,
            NodeState::Off => HostLiveness::Off,
        };
        let id = profile.name.clone();
        Self::of(Fact::Node {
            id,
            view: Some(NodeView {
                profile: Arc::new(profile),
                liveness,
                is_schedulable,
                silent_since: None,
                replaces_lost_work: false,
            }),
        })
    }
}

/// Allocations that stand in for each other and share a budget, such as the replicas of one shard.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Group {
    id: Name,
    view: GroupView,
}

impl Group {
    fn new(id: impl AsRef<str>, kind: JobKind, count: u32) -> Self {
        Self {
            id: name(id),
            view: GroupView { kind, count, max_parallel: 1, drain_order: 0, starts_first: false },
        }
    }

    /// `count` allocations should run. A drain moves one at a time.
    pub fn service(id: impl AsRef<str>, count: u32) -> Self {
        Self::new(id, JobKind::Service, count)
    }

    /// Work that ends by itself. A drain waits for it, and stops it only at the deadline.
    pub fn batch(id: impl AsRef<str>) -> Self {
        Self::new(id, JobKind::Batch, 0)
    }

    /// Work that belongs to its node, such as a log shipper. A drain stops it last, with no replacement.
    pub fn system(id: impl AsRef<str>) -> Self {
        Self::new(id, JobKind::System, 0)
    }

    /// The budget: a drain leaves a service at least `count - max_parallel` healthy allocations. Default: 1.
    pub fn max_parallel(mut self, max_parallel: u32) -> Self {
        self.view.max_parallel = max_parallel;
        self
    }

    /// Its allocations leave a node after those of groups with a lower number. Default: 0.
    pub fn drain_order(mut self, order: u8) -> Self {
        self.view.drain_order = order;
        self
    }

    /// A drain starts the replacement first, and stops the old allocation once that is healthy.
    pub fn start_first(mut self) -> Self {
        self.view.starts_first = true;
        self
    }
}

impl From<Group> for Observation {
    fn from(Group { id, view }: Group) -> Self {
        Self::of(Fact::Group { id, view: Some(view) })
    }
}

/// Where an allocation is in its life. One that has ended is [gone](Observation::allocation_gone).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// It is placed, and does not run yet.
    Starting,
    /// Only in this phase can it count as healthy.
    Running,
    /// It is on its way out. The engine waits for it, and asks for its removal only at a deadline or on a lost node.
    Stopping,
}

/// One instance of a group on one node: a replica, a process or a virtual machine.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Allocation {
    id: Name,
    view: AllocView,
}

impl Allocation {
    /// An allocation that is running, with no verdict on its health yet.
    pub fn new(id: impl AsRef<str>, group: impl AsRef<str>, node: impl AsRef<str>) -> Self {
        let view = AllocView {
            group: name(group),
            node: name(node),
            phase: HostPhase::Running,
            healthy: None,
            replaces: None,
        };
        Self { id: name(id), view }
    }

    /// Whether it is starting, running or stopping.
    pub fn phase(mut self, phase: Phase) -> Self {
        self.view.phase = match phase {
            Phase::Starting => HostPhase::Starting,
            Phase::Running => HostPhase::Running,
            Phase::Stopping => HostPhase::Stopping,
        };
        self
    }

    /// `true` counts towards its group's budget. `false` says that it serves nobody, so a drain may move it at once.
    /// With `None`, as while it catches up, it does not count, and moves only if its group is at its floor without it.
    pub fn healthy(mut self, healthy: impl Into<Option<bool>>) -> Self {
        self.view.healthy = healthy.into();
        self
    }

    /// It was started beside that allocation. This is the result of a `StartReplacement`.
    pub fn replaces(mut self, allocation: impl AsRef<str>) -> Self {
        self.view.replaces = Some(name(allocation));
        self
    }
}

impl From<Allocation> for Observation {
    fn from(Allocation { id, view }: Allocation) -> Self {
        Self::of(Fact::Alloc { id, view: Some(view) })
    }
}

/// A volume that is attached to a node. A drain waits until it is gone.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Attachment {
    volume: Name,
    node: Name,
    view: AttachmentView,
}

impl Attachment {
    /// `allocation` is the one that uses the volume there, or last did. If several do, name one that still runs.
    pub fn new(volume: impl AsRef<str>, node: impl AsRef<str>, allocation: impl AsRef<str>) -> Self {
        let view = AttachmentView { allocation: name(allocation), needs_fence: true, is_shared: false };
        Self { volume: name(volume), node: name(node), view }
    }

    /// A lost node's claim may be released without powering the machine off, because the host's detach cuts a running
    /// machine off, or because the volume can have several writers.
    pub fn needs_no_fence(mut self) -> Self {
        self.view.needs_fence = false;
        self
    }

    /// Whether other nodes may use the volume meanwhile, so that `[fencing] hook` is not run for its sake.
    #[cfg(feature = "cli")]
    pub(crate) fn shared(mut self, is_shared: bool) -> Self {
        self.view.is_shared = is_shared;
        self
    }
}

impl From<Attachment> for Observation {
    fn from(Attachment { volume, node, view }: Attachment) -> Self {
        Self::of(Fact::Attachment { volume, node, view: Some(view) })
    }
}
