//! The runs of hooks, the attempts to fence, and the marks that rules leave on nodes.

use std::sync::Arc;

use crate::model::{
    FenceAttempt, HookPurpose, HookRun, Key, Name, NodeId, Record, RuleMark, SortedMap, State, Txn,
};

const MAX_HOOK_RUNS: usize = 256;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct MaintenanceTables {
    pub hook_runs: SortedMap<(NodeId, HookPurpose), Arc<HookRun>>,
    pub fence_attempts: SortedMap<NodeId, Arc<FenceAttempt>>,
    pub rule_marks: SortedMap<(NodeId, Name), Arc<RuleMark>>,
}

impl State {
    pub fn hook_run(&self, node: NodeId, purpose: HookPurpose) -> Option<&Arc<HookRun>> {
        self.maintenance.hook_runs.get(&(node, purpose))
    }

    /// There are at most 256.
    pub fn hook_runs(&self) -> impl Iterator<Item = &Arc<HookRun>> {
        self.maintenance.hook_runs.values()
    }

    pub fn fence_attempt(&self, node: NodeId) -> Option<&Arc<FenceAttempt>> {
        self.maintenance.fence_attempts.get(&node)
    }

    pub fn fence_attempts(&self) -> impl Iterator<Item = &Arc<FenceAttempt>> {
        self.maintenance.fence_attempts.values()
    }

    pub fn rule_mark(&self, node: NodeId, rule: &Name) -> Option<&Arc<RuleMark>> {
        self.maintenance.rule_marks.get(&(node, rule.clone()))
    }

    pub fn rule_marks(&self) -> impl Iterator<Item = &Arc<RuleMark>> {
        self.maintenance.rule_marks.values()
    }
}

impl Txn<'_> {
    /// Past the limit, the oldest success is dropped, or else the oldest failure.
    pub(crate) fn put_hook_run(&mut self, run: HookRun) {
        let key = Key::HookRun(run.node.id, run.purpose);
        if self.record(&key).is_none() && self.maintenance.hook_runs.len() >= MAX_HOOK_RUNS {
            let oldest = self.hook_runs().min_by_key(|run| (run.outcome.failure.is_some(), run.ended_at));
            if let Some(oldest) = oldest.map(|run| Key::HookRun(run.node.id, run.purpose)) {
                self.delete(&oldest);
            }
        }
        self.put(Record::HookRun(run.into()));
    }
}
