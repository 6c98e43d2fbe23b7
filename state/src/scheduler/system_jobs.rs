//! Keeps one allocation of a system or sysbatch group on every node that suits it.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    draft::{Draft, Halt},
    evaluate::Scope,
    feasibility::{Choice, Infeasible, PlacementRequest},
    group_allocs::{Visited, open_allocs, unsettled_allocs, visit_outdated},
    plan::{Cause, Step},
    reconcile_action::{ReconcileAction, has_expired, reconcile_action},
};
use crate::model::{
    Alloc, AllocId, Eval, Group, Job, JobKey, JobKind, Node, NodeId, PlacementFailure, State, StopReason,
};

/// A blocked evaluation lists up to this many nodes of a group. Past that, each new try looks at every node.
const MOST_LISTED_NODES: usize = 256;

/// The only nodes that a new try of the blocked evaluation has to look at, if they are known.
pub(super) fn nodes_waited_for(job: &Job, blocked: &Eval) -> Option<Vec<NodeId>> {
    // Nothing evaluates a sysbatch job for a node that joins.
    if job.spec.kind != JobKind::System {
        return None;
    }
    // These rule out a node for a while, and can cease to with no change to that node.
    let mut rules = job.spec.groups.iter().flat_map(|group| job.spec.constraints_on(group));
    if job.spec.uses_volumes() || rules.any(|rule| rule.is_distinct()) {
        return None;
    }
    if blocked.revision != job.revision {
        return None;
    }
    let is_listed = |failure: &PlacementFailure| failure.exhausted.is_empty() || !failure.nodes.is_empty();
    if !blocked.unplaced.values().all(is_listed) {
        return None;
    }
    Some(blocked.unplaced.values().flat_map(|failure| failure.nodes.iter().copied()).collect())
}

/// Whether the blocked evaluation of a system or sysbatch job may be waiting for capacity on this node.
pub fn waits_on_node(state: &State, key: &JobKey, node: NodeId) -> bool {
    let Some(job) = state.job(key) else { return false };
    let Some(blocked) = state.blocked_eval(key) else { return false };
    nodes_waited_for(job, blocked).is_none_or(|nodes| nodes.contains(&node))
}

/// The group's allocation on a node, running or not, unless it is released.
pub(super) fn alloc_on<'s>(
    state: &'s State,
    job: &JobKey,
    group: &str,
    node: NodeId,
) -> Option<&'s Arc<Alloc>> {
    state.allocs_on(node).find(|alloc| !alloc.is_retired() && alloc.job == *job && &*alloc.group == group)
}

/// Returns how many allocations could not be placed, and why.
pub(super) fn reconcile(
    draft: &mut Draft<'_>,
    job: &Job,
    group: &Group,
    scope: &Scope,
) -> Result<Option<PlacementFailure>, Halt> {
    let before = draft.state.clone();
    let mut reconciler = SystemReconciler {
        draft,
        job,
        group,
        failure: PlacementFailure::default(),
        nodes_lacking_storage: 0,
        waiting_nodes: BTreeSet::new(),
    };

    let mut allocs = allocs_in_scope(&before, job, group, scope);
    // A rollout starts with the least healthy allocations.
    allocs.sort_by_cached_key(|alloc| before.readiness(alloc));
    for alloc in &allocs {
        reconciler.reconcile_alloc(alloc)?;
    }
    if let Scope::Nodes { continues_rollout: true, .. } = scope {
        let state = reconciler.draft.state.clone();
        visit_outdated(&state, job, group, |alloc| reconciler.reconcile_alloc(alloc))?;
    }

    let nodes: Vec<&Arc<Node>> = match scope {
        Scope::WholeJob => before.nodes(..).collect(),
        Scope::Nodes { ids, .. } => ids.iter().filter_map(|id| before.node(*id)).collect(),
    };
    if group.count > 0 {
        for node in &nodes {
            if alloc_on(&reconciler.draft.state, &job.key, &group.name, node.id).is_none() {
                reconciler.place(node, None, None)?;
            }
        }
    }

    let SystemReconciler { draft, mut failure, nodes_lacking_storage, waiting_nodes, .. } = reconciler;
    failure.allocs = failure.exhausted.values().sum::<u32>() + nodes_lacking_storage;
    if waiting_nodes.len() <= MOST_LISTED_NODES {
        failure.nodes = waiting_nodes.into_iter().collect();
    }
    let saw_every_node = nodes.len() == before.node_count();
    let earlier_failure = before.blocked_eval(&job.key).and_then(|eval| eval.unplaced.get(&group.name));
    // The counts of the nodes that don't suit stay those of the last plan that saw them all.
    if !saw_every_node && let Some(earlier) = earlier_failure {
        failure.available = earlier.available.clone();
        failure.filtered = earlier.filtered.clone();
    }
    let has_counts = saw_every_node || earlier_failure.is_some();
    // Nodes that don't suit the job are no failure, unless none does.
    let runs_nowhere = draft.state.tally(&job.key, &group.name).filled() == 0;
    if has_counts && runs_nowhere && !failure.filtered.is_empty() {
        failure.allocs = failure.allocs.max(1);
    }
    Ok((failure.allocs > 0).then_some(failure))
}

fn allocs_in_scope(state: &State, job: &Job, group: &Group, scope: &Scope) -> Vec<Arc<Alloc>> {
    let Scope::Nodes { ids, continues_rollout } = scope else {
        return open_allocs(state, &job.key, &group.name);
    };
    let mut allocs: Vec<Arc<Alloc>> =
        ids.iter().filter_map(|id| alloc_on(state, &job.key, &group.name, *id)).cloned().collect();
    if *continues_rollout {
        let listed: BTreeSet<AllocId> = allocs.iter().map(|alloc| alloc.id).collect();
        let unsettled = unsettled_allocs(state, &job.key, &group.name);
        allocs.extend(unsettled.into_iter().filter(|alloc| !listed.contains(&alloc.id)));
    }
    allocs
}

struct SystemReconciler<'r, 'd> {
    draft: &'r mut Draft<'d>,
    job: &'r Job,
    group: &'r Group,
    failure: PlacementFailure,
    /// Nodes whose allocation waits for a volume.
    nodes_lacking_storage: u32,
    /// Nodes whose allocation waits for capacity or for a volume.
    waiting_nodes: BTreeSet<NodeId>,
}

impl SystemReconciler<'_, '_> {
    fn reconcile_alloc(&mut self, alloc: &Alloc) -> Result<Visited, Halt> {
        let Self { job, group, .. } = *self;
        if has_expired(alloc, self.draft.now) {
            // An earlier step may have taken the node down, and this allocation with it.
            if self.draft.state.alloc(alloc.id).is_some_and(|current| !current.has_ended()) {
                self.draft.take(&job.key, Step::Lose { alloc: alloc.id })?;
            }
            return Ok(Visited::Handled);
        }
        let Some(node) = self.suitable_node_of(alloc) else {
            self.draft.take(&job.key, Step::Stop { alloc: alloc.id, reason: StopReason::NotNeeded })?;
            return Ok(Visited::Handled);
        };
        match reconcile_action(&self.draft.state, job, group, alloc, self.draft.now) {
            ReconcileAction::Keep => {}
            ReconcileAction::Wait(_) => return Ok(Visited::MustWait),
            ReconcileAction::UpdateInPlace => self.draft.take(&job.key, Step::Update { alloc: alloc.id })?,
            ReconcileAction::Replace(cause) => self.place(&node, Some(alloc), Some(cause))?,
        }
        Ok(Visited::Handled)
    }

    /// The allocation's node, if the group should still run there.
    fn suitable_node_of(&self, alloc: &Alloc) -> Option<Arc<Node>> {
        if self.group.count == 0 {
            return None;
        }
        let node = self.draft.state.node(alloc.node)?;
        let request = PlacementRequest { job: self.job, group: self.group, index: 0, replacing: Some(alloc) };
        request.check_rules(node).ok()?;
        Some(node.clone())
    }

    fn place(&mut self, node: &Node, replacing: Option<&Alloc>, cause: Option<Cause>) -> Result<(), Halt> {
        // A rollout's next step may be on a node that this plan has looked at.
        if self.waiting_nodes.contains(&node.id) {
            return Ok(());
        }
        let request = PlacementRequest { job: self.job, group: self.group, index: 0, replacing };
        let verdict = request.check(&self.draft.state, node);
        if !matches!(verdict, Err(Infeasible::Unavailable | Infeasible::Datacenter)) {
            *self.failure.available.entry(node.profile.datacenter.clone()).or_default() += 1;
        }
        let Err(infeasible) = verdict else {
            return self.draft.place_on(&request, cause, Choice { node: node.id, score: 0 });
        };
        if matches!(infeasible, Infeasible::Storage(_)) {
            self.nodes_lacking_storage += 1;
        }
        if matches!(infeasible, Infeasible::Storage(_) | Infeasible::Exhausted(_)) {
            self.waiting_nodes.insert(node.id);
        }
        self.failure.note(infeasible, 1);
        Ok(())
    }
}
