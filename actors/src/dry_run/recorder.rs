//! Notes what becomes of each allocation on the nodes that a dry run drains.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use unmoor_state::{
    explain::explain_alloc,
    model::{Alloc, AllocId, JobKey, JobKind, Name, Node, NodeId, State, Timestamp, Wait},
};

use super::engine::DryRunRules;

#[derive(Clone, Debug, PartialEq)]
pub enum ForecastOutcome<W = Wait> {
    /// Within its budget, in that wave of its group. In attached mode, only the host knows where to.
    Moved { to: Option<Name>, wave: u32 },
    /// The allocation belongs to its node.
    Stopped,
    /// The deadline, or the lack of capacity, stops it despite the reason for which it had been kept.
    Killed { despite: Option<W>, replaced_on: Option<Name> },
    /// The allocation would never leave.
    Stuck(W),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ForecastEntry<W = Wait> {
    pub alloc: Arc<Alloc>,
    pub outcome: ForecastOutcome<W>,
    /// From the start until that is decided.
    pub after: Duration,
    /// Its leaving takes the last healthy allocation of a service.
    pub is_outage: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Forecast<W = Wait> {
    /// In the order of time.
    pub entries: Vec<ForecastEntry<W>>,
    /// In the order of time.
    pub starts: Vec<NodeStart>,
    /// Until the last drain ends, or `None` if some drain would never be complete.
    pub takes: Option<Duration>,
    /// The drain is too large, and this is only its beginning.
    pub is_cut_short: bool,
}

/// When a node's drain begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeStart {
    pub node: NodeId,
    pub at: Timestamp,
}

/// `W` is the type of the reasons for waiting, which depends on the mode.
pub(super) struct Recorder<'a, W = Wait> {
    pub entries: Vec<ForecastEntry<W>>,
    nodes: &'a BTreeSet<NodeId>,
    rules: &'a DryRunRules<'a>,
    began: Timestamp,
    /// Where each allocation is in `entries`.
    positions: BTreeMap<AllocId, usize>,
    /// By job and group.
    latest_waves: BTreeMap<(JobKey, Name), Wave>,
    starts: Vec<NodeStart>,
    started: BTreeSet<NodeId>,
    drained_at: BTreeMap<NodeId, Timestamp>,
}

/// The moves of a group between which no time passes.
struct Wave {
    number: u32,
    round: usize,
}

impl<'a, W> Recorder<'a, W> {
    pub fn new(nodes: &'a BTreeSet<NodeId>, rules: &'a DryRunRules<'a>, began: Timestamp) -> Self {
        Self {
            entries: Vec::new(),
            nodes,
            rules,
            began,
            positions: BTreeMap::new(),
            latest_waves: BTreeMap::new(),
            starts: Vec::new(),
            started: BTreeSet::new(),
            drained_at: BTreeMap::new(),
        }
    }

    pub fn are_all_drained(&self) -> bool {
        self.drained_at.len() == self.nodes.len()
    }

    /// Until the last drain ended, if all have.
    fn duration(&self) -> Option<Duration> {
        if !self.are_all_drained() {
            return None;
        }
        Some(self.drained_at.values().max()?.since(self.began))
    }

    pub fn into_forecast(self, is_cut_short: bool) -> Forecast<W> {
        Forecast { takes: self.duration(), entries: self.entries, starts: self.starts, is_cut_short }
    }

    pub fn node_changed(&mut self, node: &Node, now: Timestamp) {
        let has_begun = node.drain.is_some() && !node.is_to_be_drained();
        if has_begun && self.nodes.contains(&node.id) && self.started.insert(node.id) {
            self.starts.push(NodeStart { node: node.id, at: now });
        }
    }

    pub fn node_drained(&mut self, node: NodeId, now: Timestamp) {
        if self.nodes.contains(&node) {
            self.drained_at.insert(node, now);
        }
    }

    /// Whether the allocation is on one of the nodes, and has no entry yet.
    pub fn awaits(&self, alloc: &Alloc) -> bool {
        self.nodes.contains(&alloc.node) && !self.positions.contains_key(&alloc.id)
    }

    pub fn record(
        &mut self,
        alloc: &Arc<Alloc>,
        outcome: ForecastOutcome<W>,
        now: Timestamp,
    ) -> &mut ForecastEntry<W> {
        let position = self.entries.len();
        self.positions.insert(alloc.id, position);
        let after = now.since(self.began);
        self.entries.push(ForecastEntry { alloc: alloc.clone(), outcome, after, is_outage: false });
        &mut self.entries[position]
    }

    /// Records what is still on the nodes at the end.
    pub fn record_stuck(&mut self, state: &State, now: Timestamp, explain: impl Fn(&Alloc) -> Option<W>) {
        for node in self.nodes {
            if self.drained_at.contains_key(node) {
                continue;
            }
            for alloc in state.assigned_to(*node) {
                if let Some(wait) = explain(alloc) {
                    self.record(alloc, ForecastOutcome::Stuck(wait), now);
                }
            }
        }
    }

    pub fn wave_of(&mut self, alloc: &Alloc, round: usize) -> u32 {
        let group = (alloc.job.clone(), alloc.group.clone());
        let wave = self.latest_waves.entry(group).or_insert(Wave { number: 1, round });
        if wave.round != round {
            *wave = Wave { number: wave.number + 1, round };
        }
        wave.number
    }
}

/// Standalone mode, in which an allocation's own record shows that it leaves.
impl Recorder<'_> {
    pub fn alloc_changed(
        &mut self,
        id: AllocId,
        before: &State,
        after: &State,
        now: Timestamp,
        round: usize,
    ) {
        let Some(old) = before.alloc(id) else { return };
        let Some(new) = after.alloc(id) else { return };
        let next_node = new.next().and_then(|next| after.alloc(next)).map(|next| next.node_name.clone());
        if let Some(position) = self.positions.get(&id) {
            if let ForecastOutcome::Killed { replaced_on, .. } = &mut self.entries[*position].outcome {
                *replaced_on = next_node;
            }
            return;
        }
        let is_leaving = old.is_active() && (new.desired.stop.is_some() || new.next != old.next);
        if !is_leaving || !self.nodes.contains(&old.node) {
            return;
        }
        let outcome = if old.kind.is_per_node() {
            ForecastOutcome::Stopped
        } else if let Some(to) = next_node {
            ForecastOutcome::Moved { to: Some(to), wave: self.wave_of(old, round) }
        } else {
            let just_before = now - Duration::from_nanos(1);
            let despite = self.explain(before, old, just_before).filter(|wait| *wait != Wait::Unblocked);
            ForecastOutcome::Killed { despite, replaced_on: None }
        };
        let was_serving = before.serving(&old.job, &old.group) > 0;
        let is_serving = after.serving(&old.job, &old.group) > 0;
        self.record(old, outcome, now).is_outage = old.kind == JobKind::Service && was_serving && !is_serving;
    }

    fn explain(&self, state: &State, alloc: &Arc<Alloc>, now: Timestamp) -> Option<Wait> {
        explain_alloc(state, self.rules.placer, self.rules.claims, alloc, now)
    }
}
