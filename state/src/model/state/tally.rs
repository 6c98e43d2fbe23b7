//! Running totals for each node, job and group, so that no decision needs a pass over them.

use std::sync::{Arc, LazyLock};

use super::{
    filled_indexes::FilledIndexes,
    multi::{MultiMap, counts_of, edit_shared, recount, swap},
};
use crate::model::{
    Alloc, AllocId, ClientStatus, DeploymentId, Eval, EvalId, EvalStatus, Index, JobKind, Membership, Name,
    Node, NodeId, NodeStatus, Resources, SortedMap, SortedSet, Stage, State, Timestamp,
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
    fills_index: bool,
}

impl IndexKey {
    fn first_at(index: u32) -> Self {
        Self { index, id: AllocId::MIN, fills_index: false }
    }

    fn last_at(index: u32) -> Self {
        Self { index, id: AllocId::MAX, fills_index: true }
    }
}

/// The same for those that are settled, which all fill their index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct SettledKey {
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

    fn settled(self) -> Option<(HolderClass, SettledKey)> {
        if !self.is_settled() {
            return None;
        }
        let Alloc { index, id, .. } = *self.alloc;
        Some((
            HolderClass { revision: self.alloc.revision, readiness: self.readiness() },
            SettledKey { index, id },
        ))
    }

    fn unsettled(self) -> Option<IndexKey> {
        if self.is_settled() || self.alloc.is_retired() {
            return None;
        }
        let Alloc { index, id, .. } = *self.alloc;
        Some(IndexKey { index, id, fills_index: self.filled_index().is_some() })
    }

    fn retired(self) -> Option<AllocId> {
        self.alloc.is_retired().then_some(self.alloc.id)
    }

    fn filled_index(self) -> Option<u32> {
        self.alloc.desired.membership.fills_index().then_some(self.alloc.index)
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
    /// Each allocation is in one of these three: it needs nothing unless the job changes, it may need something,
    /// or it has left the group. The first two are called open.
    settled: MultiMap<HolderClass, SettledKey>,
    unsettled: SortedSet<IndexKey>,
    retired: SortedSet<AllocId>,
    filled: u32,
    filled_indexes: FilledIndexes,
    /// Allocations that serve until their replacement does, and how many of those are healthy.
    outgoing: u32,
    healthy_outgoing: u32,
    /// How many allocations of each class hold an index.
    holding: SortedMap<HolderClass, u32>,
    leaving: SortedSet<LeavingKey>,
    /// Allocations that have not ended, by node.
    nodes: SortedMap<NodeId, u32>,
    /// By [`ClientStatus`].
    statuses: [u32; 6],
}

impl GroupTally {
    pub(super) fn empty() -> &'static Self {
        static EMPTY: LazyLock<GroupTally> = LazyLock::new(GroupTally::default);
        &EMPTY
    }

    /// The same as an [`Self::update`] for each of them.
    fn of(allocs: &[AllocOnNode<'_>]) -> Self {
        let all = || allocs.iter().copied();
        let mut tally = Self {
            settled: all().filter_map(AllocOnNode::settled).collect(),
            unsettled: all().filter_map(AllocOnNode::unsettled).collect(),
            retired: all().filter_map(AllocOnNode::retired).collect(),
            leaving: all().filter_map(AllocOnNode::leaving).collect(),
            holding: counts_of(all().filter_map(AllocOnNode::holding)),
            nodes: counts_of(all().filter_map(AllocOnNode::occupied_node)),
            filled_indexes: all().filter_map(AllocOnNode::filled_index).collect(),
            ..Self::default()
        };
        for alloc in all() {
            tally.for_each_counter_of(alloc, |counter| *counter += 1);
        }
        tally
    }

    fn update(&mut self, old: Option<AllocOnNode<'_>>, new: Option<AllocOnNode<'_>>) {
        swap(&mut self.retired, old.and_then(AllocOnNode::retired), new.and_then(AllocOnNode::retired));
        self.settled.swap(old.and_then(AllocOnNode::settled), new.and_then(AllocOnNode::settled));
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
        self.refill(old.and_then(AllocOnNode::filled_index), new.and_then(AllocOnNode::filled_index));
    }

    /// Call this once the sets of allocations are up to date.
    fn refill(&mut self, old: Option<u32>, new: Option<u32>) {
        if old == new {
            return;
        }
        // A system job's allocations all have one index.
        if let Some(index) = old
            && !self.open_between(index, index).any(|key| key.fills_index)
        {
            self.filled_indexes.free(index);
        }
        if let Some(index) = new {
            self.filled_indexes.fill(index);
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

    /// The open allocations from one index to another, class by class.
    fn open_between(&self, first: u32, last: u32) -> impl Iterator<Item = IndexKey> {
        let settled = self.holder_classes().flat_map(move |class| self.settled_between(class, first, last));
        let settled = settled.map(|key| IndexKey { index: key.index, id: key.id, fills_index: true });
        settled.chain(self.unsettled.range(IndexKey::first_at(first)..=IndexKey::last_at(last)).copied())
    }

    fn settled_between(
        &self,
        class: HolderClass,
        first: u32,
        last: u32,
    ) -> impl Iterator<Item = &SettledKey> {
        let first = SettledKey { index: first, id: AllocId::MIN };
        let last = SettledKey { index: last, id: AllocId::MAX };
        self.settled.range(&class, first..=last)
    }

    /// Allocations that are not retired, in no useful order.
    pub fn open(&self) -> impl Iterator<Item = AllocId> {
        self.open_between(0, u32::MAX).map(|key| key.id)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = AllocId> {
        self.open().chain(self.retired.iter().copied())
    }

    pub fn open_count(&self) -> u32 {
        (self.settled.value_count() + self.unsettled.len()) as u32
    }

    /// The open allocations at that index and the higher ones, in index order.
    pub fn open_from(&self, index: u32) -> impl Iterator<Item = AllocId> {
        let mut keys: Vec<IndexKey> = self.open_between(index, u32::MAX).collect();
        keys.sort_unstable();
        keys.into_iter().map(|key| key.id)
    }

    pub fn open_in(&self, index: u32) -> impl Iterator<Item = AllocId> {
        self.open_between(index, index).map(|key| key.id)
    }

    /// The lowest index from this one on that has no allocation and awaits no replacement.
    pub fn first_free_index_from(&self, index: u32) -> u32 {
        self.filled_indexes.first_free_from(index)
    }

    /// Open allocations that have ended too soon, were stopped, or are or were out of touch. In index order.
    pub fn unsettled(&self) -> impl Iterator<Item = AllocId> {
        self.unsettled.iter().map(|key| key.id)
    }

    /// The other open allocations of one class, in index order.
    pub(crate) fn settled(&self, class: HolderClass) -> impl Iterator<Item = AllocId> {
        self.settled_between(class, 0, u32::MAX).map(|key| key.id)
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
    pub groups: SortedMap<Name, Arc<GroupTally>>,
    pub evals: SortedSet<EvalId>,
    pub pending: SortedSet<PendingKey>,
    pub deployments: SortedSet<DeploymentKey>,
    /// How many allocations run each revision, and how many each evaluation made.
    pub revisions: SortedMap<Index, u32>,
    pub made_by: SortedMap<EvalId, u32>,
}

impl JobTally {
    /// The same as an [`Self::update_alloc`] for each of a job's allocations.
    pub fn of(allocs: &mut [AllocOnNode<'_>]) -> Self {
        allocs.sort_unstable_by_key(|entry| &entry.alloc.group);
        let groups = allocs.chunk_by(|one, other| one.alloc.group == other.alloc.group);
        Self {
            groups: groups
                .map(|group| (group[0].alloc.group.clone(), GroupTally::of(group).into()))
                .collect(),
            revisions: counts_of(allocs.iter().map(|entry| entry.alloc.revision)),
            made_by: counts_of(allocs.iter().map(|entry| entry.alloc.eval)),
            ..Self::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty() && self.evals.is_empty() && self.deployments.is_empty()
    }

    pub fn update_alloc(&mut self, group: &Name, old: Option<AllocOnNode<'_>>, new: Option<AllocOnNode<'_>>) {
        recount(&mut self.revisions, old.map(|old| old.alloc.revision), new.map(|new| new.alloc.revision));
        recount(&mut self.made_by, old.map(|old| old.alloc.eval), new.map(|new| new.alloc.eval));
        edit_shared(
            &mut self.groups,
            group,
            |tally| tally.statuses == [0; 6],
            |tally| tally.update(old, new),
        );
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
    /// The allocations whose end the node has not confirmed, and the resources that those hold.
    pub assigned: SortedSet<AssignedKey>,
    pub used: Resources,
    /// The others.
    pub ended: SortedSet<AllocId>,
}

fn assigned(alloc: &Alloc) -> Option<AssignedKey> {
    (!alloc.observed.end_confirmed).then(|| AssignedKey {
        stage: alloc.stage(),
        tier: alloc.tier,
        id: alloc.id,
    })
}

fn ended(alloc: &Alloc) -> Option<AllocId> {
    alloc.observed.end_confirmed.then_some(alloc.id)
}

fn held(alloc: &Alloc) -> Resources {
    if alloc.observed.end_confirmed { Resources::default() } else { alloc.resources }
}

impl NodeTally {
    /// The same as an [`Self::update`] for each of a node's allocations.
    pub fn of(allocs: &[&Alloc]) -> Self {
        let all = || allocs.iter().copied();
        Self {
            assigned: all().filter_map(assigned).collect(),
            used: all().map(held).fold(Resources::default(), Resources::plus),
            ended: all().filter_map(ended).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.assigned.is_empty() && self.ended.is_empty()
    }

    /// Whether going from one version of an allocation to the other changes anything here.
    pub fn is_changed_by(old: Option<&Alloc>, new: Option<&Alloc>) -> bool {
        let entry = |alloc| (assigned(alloc), held(alloc));
        old.map(entry) != new.map(entry)
    }

    pub fn update(&mut self, old: Option<&Alloc>, new: Option<&Alloc>) {
        swap(&mut self.assigned, old.and_then(assigned), new.and_then(assigned));
        swap(&mut self.ended, old.and_then(ended), new.and_then(ended));
        self.used =
            self.used.minus(old.map(held).unwrap_or_default()).plus(new.map(held).unwrap_or_default());
    }
}
