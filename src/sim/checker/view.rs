//! What the checker knows of each node, allocation and job.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use unmoor_state::model::{AllocId, Resources};

use super::{
    budget::{Count, Loss},
    drain::DrainView,
};
use crate::sim::{event::SimAlloc, scenario::Jobs};

#[derive(Default)]
pub(super) struct NodeView {
    pub capacity: Resources,
    pub used: Resources,
    pub running: BTreeSet<AllocId>,
    pub is_dead: bool,
    pub is_ineligible: bool,
    pub disconnected_since: Option<Duration>,
    /// When the node last reconnected after long enough to have been marked lost.
    pub returned_at: Option<Duration>,
    /// When the node last reconnected.
    pub reconnected_at: Duration,
    /// Allocations that died with the node or fenced themselves, and that the server has no report of.
    pub ended_unreported: Vec<SimAlloc>,
    pub drains: Vec<DrainView>,
}

impl NodeView {
    /// Whether the server may rightly have marked the node lost at some time from `since` on.
    pub fn may_have_been_lost(&self, since: Duration) -> bool {
        if self.is_dead || self.disconnected_since.is_some() {
            return true;
        }
        self.returned_at.is_some_and(|at| at >= since)
    }

    pub fn has_drained_since(&self, since: Duration) -> bool {
        self.drains_since(since).next().is_some()
    }

    /// The drains that were open at some time from `since` on, newest first.
    pub fn drains_since(&self, since: Duration) -> impl Iterator<Item = &DrainView> {
        self.drains.iter().rev().take_while(move |drain| drain.ended_at.is_none_or(|at| at >= since))
    }
}

pub(super) struct AllocView {
    pub alloc: SimAlloc,
    pub started_at: Duration,
    pub is_healthy: bool,
    /// The allocation got a stop request for a reason other than `Lost`.
    pub has_planned_stop: bool,
    /// The allocation got a stop request for any reason.
    pub is_stopping: bool,
    pub has_been_unhealthy: bool,
    /// When the server acknowledged its present period of health.
    pub known_healthy_at: Option<Duration>,
}

pub(super) struct JobView {
    pub spec: Rc<Jobs>,
    pub running: BTreeSet<(u32, AllocId)>,
    pub healthy: u32,
    /// The healthy allocations that went some other way than within a budget.
    pub losses: BTreeMap<AllocId, Loss>,
    /// When each healthy allocation that a drain stopped within the budget got its stop request.
    pub moved_at: Vec<Duration>,
    /// Oldest first.
    pub counts: Vec<Count>,
    /// When the job last had its full count of healthy allocations.
    pub whole_at: Option<Duration>,
    /// An operator has updated or scaled it.
    pub has_changed: bool,
    /// Batch indexes that must not run again.
    pub finished: BTreeSet<u32>,
    /// Batch indexes that need not run again.
    pub settled: BTreeSet<u32>,
}

impl JobView {
    pub fn new(spec: Rc<Jobs>) -> Self {
        Self {
            counts: vec![Count { count: spec.count, until: None }],
            spec,
            running: BTreeSet::new(),
            healthy: 0,
            losses: BTreeMap::new(),
            moved_at: Vec::new(),
            whole_at: None,
            has_changed: false,
            finished: BTreeSet::new(),
            settled: BTreeSet::new(),
        }
    }

    pub fn running_at(&self, index: u32) -> impl Iterator<Item = &AllocId> {
        self.running.range((index, AllocId::MIN)..=(index, AllocId::MAX)).map(|(_, id)| id)
    }
}
