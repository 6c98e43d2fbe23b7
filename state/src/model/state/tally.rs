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
pub(super) struct Placed<'a> {
    pub alloc: &'a Alloc,
    pub host: Host,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Host {
    ready: bool,
    /// The stage that a drain has reached, and its deadline.
    draining: Option<(Stage, Timestamp)>,
}

impl Host {
    pub fn of(node: Option<&Node>) -> Self {
        node.map_or_else(Self::default, |node| Self {
            ready: node.status == NodeStatus::Ready,
            draining: node.drain.map(|drain| (drain.stage, drain.force_at.unwrap_or(Timestamp::MAX))),
        })
    }
}

/// What a copy is worth to its group's availability, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Readiness {
    Unhealthy,
    /// It has no verdict. One may be on its way.
    Unproven,
    Healthy,
}

impl State {
    pub fn readiness(&self, alloc: &Alloc) -> Readiness {
        Placed { alloc, host: Host::of(self.node(alloc.node).map(Arc::as_ref)) }.readiness()
    }
}

/// Sorts the copies that cost least first, then those whose deadline is nearest, node by node.
type Leaving = (Readiness, Timestamp, NodeId, AllocId);

/// Sorts the copies of a revision by how much they serve, then by slot.
type Settled = (Index, Readiness, u32, AllocId);

impl Placed<'_> {
    fn readiness(self) -> Readiness {
        let serves =
            self.alloc.is_active() && self.alloc.observed.status == ClientStatus::Running && self.host.ready;
        match self.alloc.observed.healthy {
            Some(true) if serves => Readiness::Healthy,
            Some(false) => Readiness::Unhealthy,
            _ => Readiness::Unproven,
        }
    }

    fn is_outgoing(self) -> bool {
        self.alloc.desired.membership == Membership::Outgoing
    }

    fn holding(self) -> Option<(Index, Readiness)> {
        let readiness = if self.alloc.observed.status == ClientStatus::Failed {
            Readiness::Unhealthy
        } else {
            self.readiness()
        };
        (self.alloc.desired.membership == Membership::Holds).then_some((self.alloc.revision, readiness))
    }

    fn settled(self) -> Option<Settled> {
        let alloc = self.alloc;
        let has_finished = alloc.kind.runs_to_completion() && alloc.observed.status == ClientStatus::Complete;
        (alloc.desired.membership == Membership::Holds
            && alloc.observed.unknown.is_none()
            && (alloc.is_active() || has_finished))
            .then(|| (alloc.revision, self.readiness(), alloc.index, alloc.id))
    }

    fn unsettled(self) -> Option<(u32, AllocId)> {
        (self.alloc.desired.membership != Membership::Released && self.settled().is_none())
            .then_some((self.alloc.index, self.alloc.id))
    }

    fn leaving(self) -> Option<Leaving> {
        let (alloc, (stage, force_at)) = (self.alloc, self.host.draining?);
        let moves = alloc.kind == JobKind::Service
            && alloc.desired.membership == Membership::Holds
            && alloc.is_active()
            && alloc.observed.status != ClientStatus::Unknown;
        (moves && alloc.stage() <= stage).then(|| (self.readiness(), force_at, alloc.node, alloc.id))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupTally {
    /// Allocations that are not yet history, by slot.
    open: OrdSet<(u32, AllocId)>,
    /// The same in two parts: those that need nothing unless the job changes, and the rest.
    settled: OrdSet<Settled>,
    unsettled: OrdSet<(u32, AllocId)>,
    filled: u32,
    /// Allocations that serve until their replacement does, and how many of those are healthy.
    outgoing: u32,
    healthy_outgoing: u32,
    /// Holders of a slot, by revision and readiness.
    holding: OrdMap<(Index, Readiness), u32>,
    leaving: OrdSet<Leaving>,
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

    fn update(&mut self, old: Option<Placed<'_>>, new: Option<Placed<'_>>) {
        let (was, is) = (old.map(|placed| placed.alloc), new.map(|placed| placed.alloc));
        let open = |alloc: &Alloc| {
            (alloc.desired.membership != Membership::Released).then_some((alloc.index, alloc.id))
        };
        swap(&mut self.open, was.and_then(open), is.and_then(open));
        swap(&mut self.settled, old.and_then(Placed::settled), new.and_then(Placed::settled));
        swap(&mut self.unsettled, old.and_then(Placed::unsettled), new.and_then(Placed::unsettled));
        let fills = |alloc: Option<&Alloc>| {
            u32::from(alloc.is_some_and(|alloc| alloc.desired.membership.fills_index()))
        };
        self.filled = self.filled + fills(is) - fills(was);
        let outgoing = |placed: Option<Placed<'_>>| u32::from(placed.is_some_and(Placed::is_outgoing));
        self.outgoing = self.outgoing + outgoing(new) - outgoing(old);
        let healthy_outgoing = |placed: Option<Placed<'_>>| {
            outgoing(placed.filter(|placed| placed.readiness() == Readiness::Healthy))
        };
        self.healthy_outgoing = self.healthy_outgoing + healthy_outgoing(new) - healthy_outgoing(old);
        recount(&mut self.holding, old.and_then(Placed::holding), new.and_then(Placed::holding));
        swap(&mut self.leaving, old.and_then(Placed::leaving), new.and_then(Placed::leaving));
        let node = |alloc: &Alloc| (!alloc.has_ended()).then_some(alloc.node);
        recount(&mut self.nodes, was.and_then(node), is.and_then(node));
        was.inspect(|alloc| self.statuses[alloc.observed.status as usize] -= 1);
        is.inspect(|alloc| self.statuses[alloc.observed.status as usize] += 1);
    }

    /// Allocations that are not yet history, in slot order.
    pub fn open(&self) -> impl Iterator<Item = AllocId> {
        self.open.iter().map(|(_, id)| *id)
    }

    /// The open allocations in that slot and the higher ones.
    pub fn open_from(&self, index: u32) -> impl Iterator<Item = AllocId> {
        self.open.range((index, AllocId::MIN)..).map(|(_, id)| *id)
    }

    pub fn open_in(&self, index: u32) -> impl Iterator<Item = AllocId> {
        self.open.range((index, AllocId::MIN)..=(index, AllocId::MAX)).map(|(_, id)| *id)
    }

    /// Open allocations that have ended too soon, were stopped, or are or were out of touch. In slot order.
    pub fn unsettled(&self) -> impl Iterator<Item = AllocId> {
        self.unsettled.iter().map(|(_, id)| *id)
    }

    /// The other open allocations that run a revision and have that readiness, in slot order.
    pub fn settled(&self, revision: Index, readiness: Readiness) -> impl Iterator<Item = AllocId> {
        let end = |index, id| (revision, readiness, index, id);
        self.settled.range(end(0, AllocId::MIN)..=end(u32::MAX, AllocId::MAX)).map(|(.., id)| *id)
    }

    /// Each revision and readiness that some holder of a slot has.
    pub fn kinds_of_holder(&self) -> impl Iterator<Item = (Index, Readiness)> {
        self.holding.keys().copied()
    }

    /// Slots that have a copy or await its replacement.
    pub fn filled(&self) -> u32 {
        self.filled
    }

    /// Copies that hold a slot and pass `test`, which is given their revision and their readiness.
    pub fn holders(&self, test: impl Fn(Index, Readiness) -> bool) -> u32 {
        self.holding
            .iter()
            .filter(|((revision, readiness), _)| test(*revision, *readiness))
            .map(|(_, n)| n)
            .sum()
    }

    /// Copies that count towards the budget.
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

    /// Copies that a drain is waiting to move, in the order in which they should.
    pub fn leaving(&self) -> impl Iterator<Item = AllocId> {
        self.leaving.iter().map(|(_, _, _, id)| *id)
    }

    pub fn nodes(&self) -> impl Iterator<Item = (NodeId, u32)> {
        self.nodes.iter().map(|(node, copies)| (*node, *copies))
    }

    pub fn copies_on(&self, node: NodeId) -> u32 {
        self.nodes.get(&node).copied().unwrap_or(0)
    }

    pub fn with_status(&self, status: ClientStatus) -> u32 {
        self.statuses[status as usize]
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct JobTally {
    pub allocs: OrdSet<AllocId>,
    /// A map's smallest node has room for 16 values, so large ones are kept behind a pointer.
    pub groups: OrdMap<Name, Arc<GroupTally>>,
    pub evals: OrdSet<EvalId>,
    pub pending: OrdSet<(Option<Timestamp>, EvalId)>,
    /// Oldest first.
    pub deployments: OrdSet<(Index, DeploymentId)>,
    /// How many allocations run each revision, and how many each evaluation made.
    pub revisions: OrdMap<Index, u32>,
    pub made_by: OrdMap<EvalId, u32>,
}

impl JobTally {
    pub fn is_empty(&self) -> bool {
        self.allocs.is_empty() && self.evals.is_empty() && self.deployments.is_empty()
    }

    pub fn update_alloc(&mut self, group: &Name, old: Option<Placed<'_>>, new: Option<Placed<'_>>) {
        swap(&mut self.allocs, old.map(|placed| placed.alloc.id), new.map(|placed| placed.alloc.id));
        recount(
            &mut self.revisions,
            old.map(|placed| placed.alloc.revision),
            new.map(|placed| placed.alloc.revision),
        );
        recount(&mut self.made_by, old.map(|placed| placed.alloc.eval), new.map(|placed| placed.alloc.eval));
        edit(
            &mut self.groups,
            group,
            |tally| tally.statuses == [0; 6],
            |tally| Arc::make_mut(tally).update(old, new),
        );
    }

    pub fn update_eval(&mut self, old: Option<&Eval>, new: Option<&Eval>) {
        swap(&mut self.evals, old.map(|eval| eval.id), new.map(|eval| eval.id));
        let pending =
            |eval: &Eval| (eval.status == EvalStatus::Pending).then_some((eval.wait_until, eval.id));
        swap(&mut self.pending, old.and_then(pending), new.and_then(pending));
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct NodeTally {
    pub allocs: OrdSet<AllocId>,
    pub assigned: OrdSet<(Stage, u8, AllocId)>,
    pub used: Resources,
}

impl NodeTally {
    pub fn update(&mut self, old: Option<&Alloc>, new: Option<&Alloc>) {
        swap(&mut self.allocs, old.map(|alloc| alloc.id), new.map(|alloc| alloc.id));
        let (old, new) = (
            old.filter(|alloc| !alloc.observed.end_confirmed),
            new.filter(|alloc| !alloc.observed.end_confirmed),
        );
        let entry = |alloc: &Alloc| (alloc.stage(), alloc.tier, alloc.id);
        swap(&mut self.assigned, old.map(entry), new.map(entry));
        let held = |alloc: Option<&Alloc>| alloc.map(|alloc| alloc.resources).unwrap_or_default();
        self.used = self.used.minus(held(old)).plus(held(new));
    }
}
