//! Running totals for each node, job and group, so that no decision needs a pass over them.

use std::sync::{Arc, LazyLock};

use imbl::{OrdMap, OrdSet};

use super::multi::{edit, recount, swap};
use crate::model::{
    Alloc, AllocId, ClientStatus, DeploymentId, Eval, EvalId, EvalStatus, Index, JobKind, Membership, Name,
    Node, NodeId, NodeStatus, Resources, Stage, State, Timestamp,
};

/// An allocation together with what its totals need to know of its node.
#[derive(Clone, Copy)]
pub(super) struct AllocOnNode<'a> {
    pub alloc: &'a Alloc,
    pub node: NodeCondition,
}

/// All of a node's record that the totals depend on.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct NodeCondition {
    is_ready: bool,
    drain: Option<DrainProgress>,
}

#[derive(Clone, Copy, PartialEq)]
struct DrainProgress {
    stage: Stage,
    /// [`Timestamp::MAX`] if the drain has no deadline.
    force_at: Timestamp,
}

impl NodeCondition {
    pub fn of(node: Option<&Node>) -> Self {
        let Some(node) = node else { return Self::default() };
        let drain = node.drain.map(|drain| DrainProgress {
            stage: drain.stage,
            force_at: drain.force_at.unwrap_or(Timestamp::MAX),
        });
        Self { is_ready: node.status == NodeStatus::Ready, drain }
    }
}

/// What an allocation is worth to its group's availability, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Readiness {
    Unhealthy,
    /// It has no verdict. One may be on its way.
    Unproven,
    Healthy,
}

impl State {
    pub fn readiness(&self, alloc: &Alloc) -> Readiness {
        let node = NodeCondition::of(self.node(alloc.node).map(Arc::as_ref));
        AllocOnNode { alloc, node }.readiness()
    }
}

/// Allocations of one class are alike to a rolling update.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct HolderClass {
    pub revision: Index,
    pub readiness: Readiness,
}

/// Sorts allocations by their index in the group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct IndexKey {
    index: u32,
    id: AllocId,
}

impl IndexKey {
    fn first_at(index: u32) -> Self {
        Self { index, id: AllocId::MIN }
    }

    fn last_at(index: u32) -> Self {
        Self { index, id: AllocId::MAX }
    }
}

/// Sorts allocations by class, then by index. It is flat because nested structs would add padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct SettledKey {
    revision: Index,
    readiness: Readiness,
    index: u32,
    id: AllocId,
}

/// The order in which allocations leave: the least healthy first, then the nearest deadline, node by node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct LeavingKey {
    readiness: Readiness,
    force_at: Timestamp,
    node: NodeId,
    id: AllocId,
}

/// The methods that return an `Option` give the allocation's entry in one field of [`GroupTally`], if it has one.
impl AllocOnNode<'_> {
    fn readiness(self) -> Readiness {
        match self.alloc.observed.healthy {
            Some(true) if self.is_serving() => Readiness::Healthy,
            Some(false) => Readiness::Unhealthy,
            Some(true) | None => Readiness::Unproven,
        }
    }

    fn is_serving(self) -> bool {
        self.alloc.is_active() && self.alloc.observed.status == ClientStatus::Running && self.node.is_ready
    }

    fn holds_index(self) -> bool {
        self.alloc.desired.membership == Membership::Current
    }

    /// Whether the allocation needs nothing unless its job changes.
    fn is_settled(self) -> bool {
        if !self.holds_index() || self.alloc.observed.unknown.is_some() {
            return false;
        }
        self.alloc.is_active() || self.alloc.has_finished()
    }

    fn open(self) -> Option<IndexKey> {
        if self.alloc.is_retired() {
            return None;
        }
        Some(IndexKey { index: self.alloc.index, id: self.alloc.id })
    }

    fn settled(self) -> Option<SettledKey> {
        if !self.is_settled() {
            return None;
        }
        let Alloc { revision, index, id, .. } = *self.alloc;
        Some(SettledKey { revision, readiness: self.readiness(), index, id })
    }

    fn unsettled(self) -> Option<IndexKey> {
        if self.is_settled() {
            return None;
        }
        self.open()
    }

    fn holding(self) -> Option<HolderClass> {
        if !self.holds_index() {
            return None;
        }
        let has_failed = self.alloc.observed.status == ClientStatus::Failed;
        let readiness = if has_failed { Readiness::Unhealthy } else { self.readiness() };
        Some(HolderClass { revision: self.alloc.revision, readiness })
    }

    fn leaving(self) -> Option<LeavingKey> {
        let alloc = self.alloc;
        let drain = self.node.drain?;
        if alloc.kind != JobKind::Service {
            return None;
        }
        if !self.holds_index() || !alloc.is_active() {
            return None;
        }
        if alloc.observed.status == ClientStatus::Unknown {
            return None;
        }
        if alloc.stage() > drain.stage {
            return None;
        }
        Some(LeavingKey {
            readiness: self.readiness(),
            force_at: drain.force_at,
            node: alloc.node,
            id: alloc.id,
        })
    }

    fn occupied_node(self) -> Option<NodeId> {
        (!self.alloc.has_ended()).then_some(self.alloc.node)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupTally {
    /// Allocations that are not released.
    open: OrdSet<IndexKey>,
    /// The same in two parts: those that need nothing unless the job changes, and the rest.
    settled: OrdSet<SettledKey>,
    unsettled: OrdSet<IndexKey>,
    filled: u32,
    /// Allocations that serve until their replacement does, and how many of those are healthy.
    outgoing: u32,
    healthy_outgoing: u32,
    /// How many allocations of each class hold an index.
    holding: OrdMap<HolderClass, u32>,
    leaving: OrdSet<LeavingKey>,
    /// Allocations that have not ended, by node.
    nodes: OrdMap<NodeId, u32>,
    /// By [`ClientStatus`].
    statuses: [u32; 6],
}

impl GroupTally {
    pub(super) fn empty() -> &'static Self {
        static EMPTY: LazyLock<GroupTally> = LazyLock::new(GroupTally::default);
        &EMPTY
    }

    fn update(&mut self, old: Option<AllocOnNode<'_>>, new: Option<AllocOnNode<'_>>) {
        swap(&mut self.open, old.and_then(AllocOnNode::open), new.and_then(AllocOnNode::open));
        swap(&mut self.settled, old.and_then(AllocOnNode::settled), new.and_then(AllocOnNode::settled));
        swap(&mut self.unsettled, old.and_then(AllocOnNode::unsettled), new.and_then(AllocOnNode::unsettled));
        swap(&mut self.leaving, old.and_then(AllocOnNode::leaving), new.and_then(AllocOnNode::leaving));
        recount(&mut self.holding, old.and_then(AllocOnNode::holding), new.and_then(AllocOnNode::holding));
        recount(
            &mut self.nodes,
            old.and_then(AllocOnNode::occupied_node),
            new.and_then(AllocOnNode::occupied_node),
        );
        if let Some(old) = old {
            self.for_each_counter_of(old, |counter| *counter -= 1);
        }
        if let Some(new) = new {
            self.for_each_counter_of(new, |counter| *counter += 1);
        }
    }

    /// Applies `change` to each counter that includes the allocation.
    fn for_each_counter_of(&mut self, entry: AllocOnNode<'_>, change: impl Fn(&mut u32)) {
        let membership = entry.alloc.desired.membership;
        change(&mut self.statuses[entry.alloc.observed.status as usize]);
        if membership.fills_index() {
            change(&mut self.filled);
        }
        if membership == Membership::Outgoing {
            change(&mut self.outgoing);
            if entry.readiness() == Readiness::Healthy {
                change(&mut self.healthy_outgoing);
            }
        }
    }

    /// Allocations that are not released, in index order.
    pub fn open(&self) -> impl Iterator<Item = AllocId> {
        self.open.iter().map(|key| key.id)
    }

    pub fn open_count(&self) -> u32 {
        self.open.len() as u32
    }

    /// The open allocations at that index and the higher ones.
    pub fn open_from(&self, index: u32) -> impl Iterator<Item = AllocId> {
        self.open.range(IndexKey::first_at(index)..).map(|key| key.id)
    }

    pub fn open_in(&self, index: u32) -> impl Iterator<Item = AllocId> {
        self.open.range(IndexKey::first_at(index)..=IndexKey::last_at(index)).map(|key| key.id)
    }

    /// Open allocations that have ended too soon, were stopped, or are or were out of touch. In index order.
    pub fn unsettled(&self) -> impl Iterator<Item = AllocId> {
        self.unsettled.iter().map(|key| key.id)
    }

    /// The other open allocations of one class, in index order.
    pub(crate) fn settled(&self, class: HolderClass) -> impl Iterator<Item = AllocId> {
        let HolderClass { revision, readiness } = class;
        let first = SettledKey { revision, readiness, index: 0, id: AllocId::MIN };
        let last = SettledKey { revision, readiness, index: u32::MAX, id: AllocId::MAX };
        self.settled.range(first..=last).map(|key| key.id)
    }

    /// Each class that some holder of an index is in.
    pub(crate) fn holder_classes(&self) -> impl Iterator<Item = HolderClass> {
        self.holding.keys().copied()
    }

    /// Indexes that have an allocation or await its replacement.
    pub fn filled(&self) -> u32 {
        self.filled
    }

    /// Allocations that hold an index and pass `test`, which is given their revision and their readiness.
    pub fn holders(&self, test: impl Fn(Index, Readiness) -> bool) -> u32 {
        let passing = self.holding.iter().filter(|(class, _)| test(class.revision, class.readiness));
        passing.map(|(_, count)| count).sum()
    }

    /// Allocations that count towards the budget.
    pub fn healthy(&self) -> u32 {
        self.holders(|_, readiness| readiness == Readiness::Healthy)
    }

    /// The healthy allocations, with those that serve until their replacement does.
    pub fn serving(&self) -> u32 {
        self.healthy() + self.healthy_outgoing
    }

    /// Whether a start-first move is under way.
    pub fn has_outgoing(&self) -> bool {
        self.outgoing > 0
    }

    /// Allocations that a drain is waiting to move, in the order in which they should.
    pub fn leaving(&self) -> impl Iterator<Item = AllocId> {
        self.leaving.iter().map(|key| key.id)
    }

    pub fn nodes(&self) -> impl Iterator<Item = (NodeId, u32)> {
        self.nodes.iter().map(|(node, count)| (*node, *count))
    }

    pub fn allocs_on(&self, node: NodeId) -> u32 {
        self.nodes.get(&node).copied().unwrap_or(0)
    }

    pub fn with_status(&self, status: ClientStatus) -> u32 {
        self.statuses[status as usize]
    }
}

/// Sorts the evaluations with no delay first, then the others by their time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PendingKey {
    pub wait_until: Option<Timestamp>,
    pub id: EvalId,
}

/// Sorts the oldest deployment first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct DeploymentKey {
    pub create_index: Index,
    pub id: DeploymentId,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct JobTally {
    pub allocs: OrdSet<AllocId>,
    /// A map's smallest node has space for 16 values, so large ones are kept behind a pointer.
    pub groups: OrdMap<Name, Arc<GroupTally>>,
    pub evals: OrdSet<EvalId>,
    pub pending: OrdSet<PendingKey>,
    pub deployments: OrdSet<DeploymentKey>,
    /// How many allocations run each revision, and how many each evaluation made.
    pub revisions: OrdMap<Index, u32>,
    pub made_by: OrdMap<EvalId, u32>,
}

impl JobTally {
    pub fn is_empty(&self) -> bool {
        self.allocs.is_empty() && self.evals.is_empty() && self.deployments.is_empty()
    }

    pub fn update_alloc(&mut self, group: &Name, old: Option<AllocOnNode<'_>>, new: Option<AllocOnNode<'_>>) {
        swap(&mut self.allocs, old.map(|old| old.alloc.id), new.map(|new| new.alloc.id));
        recount(&mut self.revisions, old.map(|old| old.alloc.revision), new.map(|new| new.alloc.revision));
        recount(&mut self.made_by, old.map(|old| old.alloc.eval), new.map(|new| new.alloc.eval));
        let is_empty = |tally: &Arc<GroupTally>| tally.statuses == [0; 6];
        edit(&mut self.groups, group, is_empty, |tally| Arc::make_mut(tally).update(old, new));
    }

    pub fn update_eval(&mut self, old: Option<&Eval>, new: Option<&Eval>) {
        swap(&mut self.evals, old.map(|eval| eval.id), new.map(|eval| eval.id));
        let pending = |eval: &Eval| {
            let key = PendingKey { wait_until: eval.wait_until, id: eval.id };
            (eval.status == EvalStatus::Pending).then_some(key)
        };
        swap(&mut self.pending, old.and_then(pending), new.and_then(pending));
    }
}

/// Sorts a node's allocations in the order in which a drain takes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct AssignedKey {
    pub stage: Stage,
    pub tier: u8,
    pub id: AllocId,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct NodeTally {
    pub allocs: OrdSet<AllocId>,
    /// The allocations whose end the node has not confirmed, and the resources that those hold.
    pub assigned: OrdSet<AssignedKey>,
    pub used: Resources,
}

impl NodeTally {
    pub fn is_empty(&self) -> bool {
        self.allocs.is_empty()
    }

    pub fn update(&mut self, old: Option<&Alloc>, new: Option<&Alloc>) {
        swap(&mut self.allocs, old.map(|alloc| alloc.id), new.map(|alloc| alloc.id));
        let old = old.filter(|alloc| !alloc.observed.end_confirmed);
        let new = new.filter(|alloc| !alloc.observed.end_confirmed);
        let key = |alloc: &Alloc| AssignedKey { stage: alloc.stage(), tier: alloc.tier, id: alloc.id };
        swap(&mut self.assigned, old.map(key), new.map(key));
        let held = |alloc: Option<&Alloc>| alloc.map(|alloc| alloc.resources).unwrap_or_default();
        self.used = self.used.minus(held(old)).plus(held(new));
    }
}
