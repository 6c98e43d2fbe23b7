//! What a drain would do, copy by copy.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::{allocs::explain_alloc, claims::RulesFor, dry_run::DryRun};
use crate::{
    command::Command,
    drain::DrainPolicy,
    model::{Alloc, AllocId, JobKey, JobKind, Name, NodeId, Refusal, State, Timestamp, Wait},
    scheduler::Placer,
};

pub struct Rules<'a> {
    pub placer: &'a dyn Placer,
    pub drain: DrainPolicy,
    pub claims: RulesFor<'a>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ForecastOutcome {
    /// Within its budget, in that wave of its group.
    Moved { to: Name, wave: u32 },
    /// It belongs to its node.
    Stopped,
    /// The deadline, or the lack of room, stops it despite the reason for which it had been kept.
    Killed { despite: Option<Wait>, replaced_on: Option<Name> },
    /// It would never leave.
    Stuck(Wait),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ForecastEntry {
    pub alloc: Arc<Alloc>,
    pub fortune: ForecastOutcome,
    /// From the start until that is decided.
    pub after: Duration,
    /// Its leaving takes the last healthy copy of a service.
    pub is_outage: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Forecast {
    /// In the order of time.
    pub leavers: Vec<ForecastEntry>,
    /// Until the last drain ends, or `None` if some drain would never be complete.
    pub takes: Option<Duration>,
    /// It is too large, and this is only its beginning.
    pub is_cut_short: bool,
}

/// `start` is the command that starts the drains of `nodes`.
pub fn forecast(
    state: &State,
    start: &Command,
    nodes: &BTreeSet<NodeId>,
    rules: &Rules<'_>,
    now: Timestamp,
) -> Result<Forecast, Refusal> {
    let notes = Notes {
        nodes,
        rules,
        began: now,
        leavers: Vec::new(),
        places: BTreeMap::new(),
        waves: BTreeMap::new(),
        drained: BTreeMap::new(),
    };
    let DryRun { state, now, mut notes, is_cut_short, .. } = DryRun::run(state, start, notes, now)?;
    let (after, open) = (
        now.since(notes.began),
        nodes.iter().filter(|node| !is_cut_short && !notes.drained.contains_key(node)),
    );
    for alloc in open.flat_map(|node| state.assigned_to(*node)) {
        let wait = explain_alloc(&state, rules.placer, rules.claims, alloc, now);
        notes.leavers.extend(wait.map(|wait| ForecastEntry {
            alloc: alloc.clone(),
            fortune: ForecastOutcome::Stuck(wait),
            after,
            is_outage: false,
        }));
    }
    let last = notes.drained.values().max().filter(|_| notes.is_over());
    Ok(Forecast { takes: last.map(|at| at.since(notes.began)), leavers: notes.leavers, is_cut_short })
}

/// What is written down during the rehearsal.
pub(super) struct Notes<'a> {
    pub nodes: &'a BTreeSet<NodeId>,
    pub rules: &'a Rules<'a>,
    began: Timestamp,
    leavers: Vec<ForecastEntry>,
    /// Where each is in `leavers`.
    places: BTreeMap<AllocId, usize>,
    /// Each group's latest wave, and the round of reports that it came in.
    waves: BTreeMap<(JobKey, Name), (u32, usize)>,
    drained: BTreeMap<NodeId, Timestamp>,
}

impl Notes<'_> {
    pub fn is_over(&self) -> bool {
        self.drained.len() == self.nodes.len()
    }

    pub fn node_drained(&mut self, node: NodeId, now: Timestamp) {
        self.drained.extend(self.nodes.contains(&node).then_some((node, now)));
    }

    pub fn alloc_changed(&mut self, id: AllocId, [before, after]: [&State; 2], now: Timestamp, round: usize) {
        let Some((old, new)) = before.alloc(id).zip(after.alloc(id)) else { return };
        let next_node = new.next.and_then(|next| after.alloc(next)).map(|next| next.node_name.clone());
        if let Some(place) = self.places.get(&id) {
            if let ForecastOutcome::Killed { replaced_on, .. } = &mut self.leavers[*place].fortune {
                *replaced_on = next_node;
            }
            return;
        }
        let is_sent_off = old.is_active() && (new.desired.stop.is_some() || new.next != old.next);
        if !is_sent_off || !self.nodes.contains(&old.node) {
            return;
        }
        let fortune = match next_node {
            _ if old.kind.is_per_node() => ForecastOutcome::Stopped,
            Some(to) => {
                let (wave, last) =
                    self.waves.entry((old.job.clone(), old.group.clone())).or_insert((1, round));
                *wave += u32::from(std::mem::replace(last, round) != round);
                ForecastOutcome::Moved { to, wave: *wave }
            }
            None => {
                let despite = explain_alloc(
                    before,
                    self.rules.placer,
                    self.rules.claims,
                    old,
                    now - Duration::from_nanos(1),
                );
                ForecastOutcome::Killed {
                    despite: despite.filter(|wait| *wait != Wait::InHand),
                    replaced_on: None,
                }
            }
        };
        self.places.insert(id, self.leavers.len());
        let [was, is] = [before, after].map(|state| state.serving(&old.job, &old.group));
        let is_outage = old.kind == JobKind::Service && was > 0 && is == 0;
        self.leavers.push(ForecastEntry {
            alloc: old.clone(),
            fortune,
            after: now.since(self.began),
            is_outage,
        });
    }
}
