//! Keeps one copy of a system or sysbatch group on every node that suits it.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    draft::{Draft, Halt},
    evaluate::{Missing, open_allocs, unsettled_allocs, visit_outdated},
    feasibility::{Choice, Infeasible, PlacementRequest},
    plan::{Cause, Step},
    reconcile_action::{ReconcileAction, has_expired, reconcile_action},
};
use crate::model::{
    Alloc, AllocId, Group, Job, JobKey, Membership, Node, NodeId, PlacementFailure, State, StopReason,
};

/// The group's copy on a node, running or not, unless it is history.
pub(crate) fn copy_on<'s>(
    state: &'s State,
    job: &JobKey,
    group: &str,
    node: NodeId,
) -> Option<&'s Arc<Alloc>> {
    state.allocs_on(node).find(|alloc| {
        alloc.desired.membership != Membership::Released && alloc.job == *job && &*alloc.group == group
    })
}

/// Looks at `nodes`, or with `None` at every node. With `is_rolling`, it also takes a rollout's next step.
pub(super) fn reconcile(
    draft: &mut Draft<'_>,
    job: &Job,
    group: &Group,
    nodes: Option<&BTreeSet<NodeId>>,
    is_rolling: bool,
    missing: &mut Missing,
) -> Result<(), Halt> {
    let (before, is_local) = (draft.state.clone(), nodes.is_some());
    let (mut copies, nodes): (Vec<Arc<Alloc>>, Vec<&Arc<Node>>) = match nodes {
        None => (open_allocs(&before, &job.key, &group.name), before.nodes(..).collect()),
        Some(ids) => (
            ids.iter().filter_map(|id| copy_on(&before, &job.key, &group.name, *id)).cloned().collect(),
            ids.iter().filter_map(|id| before.node(*id)).collect(),
        ),
    };
    let mut fitting = Fitting { draft, job, group, shortfall: PlacementFailure::default(), lack_storage: 0 };
    if is_local && is_rolling {
        let known: BTreeSet<AllocId> = copies.iter().map(|alloc| alloc.id).collect();
        copies.extend(
            unsettled_allocs(&before, &job.key, &group.name).into_iter().filter(|it| !known.contains(&it.id)),
        );
    }
    // A rollout starts with the copies that serve least.
    copies.sort_by_cached_key(|alloc| before.readiness(alloc));
    for alloc in &copies {
        fitting.review(alloc)?;
    }
    if is_local && is_rolling {
        visit_outdated(&fitting.draft.state.clone(), job, group, |alloc| fitting.review(alloc))?;
    }
    let is_whole_fleet = nodes.len() == before.node_count();
    for node in nodes.into_iter().filter(|_| group.count > 0) {
        if copy_on(&fitting.draft.state, &job.key, &group.name, node.id).is_none() {
            fitting.place(node, None)?;
        }
    }
    // Nodes that don't suit the job are no failure, unless none does.
    let Fitting { draft, mut shortfall, lack_storage, .. } = fitting;
    let suits_none = is_whole_fleet
        && !shortfall.filtered.is_empty()
        && draft.state.tally(&job.key, &group.name).filled() == 0;
    shortfall.copies = (shortfall.exhausted.values().sum::<u32>() + lack_storage).max(u32::from(suits_none));
    if shortfall.copies > 0 {
        missing.add(shortfall);
    }
    Ok(())
}

struct Fitting<'f, 'd> {
    draft: &'f mut Draft<'d>,
    job: &'f Job,
    group: &'f Group,
    shortfall: PlacementFailure,
    /// Nodes whose copy waits for a volume.
    lack_storage: u32,
}

impl Fitting<'_, '_> {
    /// Returns whether the copy has to wait.
    fn review(&mut self, alloc: &Alloc) -> Result<bool, Halt> {
        let (job, group, state) = (self.job, self.group, &self.draft.state);
        let ask = PlacementRequest { job, group, index: 0, replacing: Some(alloc) };
        let suited =
            state.node(alloc.node).filter(|node| group.count > 0 && ask.check_rules(node, |_| true).is_ok());
        match suited.cloned() {
            _ if has_expired(alloc, self.draft.now) => {
                if state.alloc(alloc.id).is_some_and(|alloc| !alloc.has_ended()) {
                    self.draft.take(&job.key, Step::Lose { alloc: alloc.id })?;
                }
            }
            None => {
                self.draft.take(&job.key, Step::Stop { alloc: alloc.id, reason: StopReason::NotNeeded })?
            }
            Some(node) => match reconcile_action(state, job, group, alloc, self.draft.now) {
                ReconcileAction::Keep => {}
                ReconcileAction::Wait(_) => return Ok(true),
                ReconcileAction::UpdateInPlace => {
                    self.draft.take(&job.key, Step::Update { alloc: alloc.id })?
                }
                ReconcileAction::Replace(cause) => self.place(&node, Some((alloc, cause)))?,
            },
        }
        Ok(false)
    }

    fn place(&mut self, node: &Node, replacing: Option<(&Alloc, Cause)>) -> Result<(), Halt> {
        let ask = PlacementRequest {
            job: self.job,
            group: self.group,
            index: 0,
            replacing: replacing.map(|(old, _)| old),
        };
        let verdict = ask.check(&self.draft.state, node);
        if !matches!(verdict, Err(Infeasible::Unavailable | Infeasible::Datacenter)) {
            *self.shortfall.available.entry(node.profile.datacenter.clone()).or_default() += 1;
        }
        match verdict {
            Ok(()) => self.draft.place_on(
                &ask,
                replacing.map(|(_, cause)| cause),
                Choice { node: node.id, score: 0 },
            )?,
            Err(misfit) => {
                self.lack_storage += u32::from(matches!(misfit, Infeasible::Storage(_)));
                self.shortfall.note(misfit, 1);
            }
        }
        Ok(())
    }
}
