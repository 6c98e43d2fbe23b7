//! Intents, and what they and the host's observations make of an allocation.
//!
//! In attached mode nothing writes an allocation's `desired` and `observed` but [`State::derive_host_alloc`]. That is
//! how an intent spends the budget: from the moment it is stored, its allocation no longer counts as healthy.

use std::sync::Arc;

use imbl::OrdSet;

use super::{
    multi::{IndexOp, Multi, reindex, set},
    write::replace,
};
use crate::model::{
    Alloc, AllocId, Changes, ClientStatus, Desired, HostFeed, HostLiveness, HostPhase, IdSource, Intent,
    IntentKey, IntentKind, JobKey, JobKind, Key, Membership, Name, Node, NodeId, NodeStatus, Observed,
    Progress, Record, Removal, RemovalCause, RemovalMethod, State, StopReason, Target, Timestamp, Txn,
    Unknown,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct HostIndexes {
    removals_by_job: Multi<JobKey, IntentKey>,
    /// By the host's ID of the allocation that each replaces.
    replacements: Multi<Name, AllocId>,
    projected_nodes: OrdSet<Name>,
}

impl HostIndexes {
    pub fn index_node(&mut self, node: &Node, op: IndexOp) {
        if node.host.is_some_and(|host| host.is_projected) {
            set(&mut self.projected_nodes, node.profile.name.clone(), op);
        }
    }

    pub fn index_alloc(&mut self, alloc: &Alloc, op: IndexOp) {
        if let Some(replaced) = alloc.host.as_ref().and_then(|host| host.replaces.as_ref()) {
            self.replacements.set(replaced, alloc.id, op);
        }
    }
}

impl State {
    pub(super) fn set_intent(&mut self, key: &IntentKey, new: Option<Arc<Intent>>) {
        let old = replace(&mut self.intents, key, new.clone());
        for (intent, op) in reindex(old, new) {
            if let Some(removal) = intent.removal() {
                self.derived.host.removals_by_job.set(&removal.job, key.clone(), op);
            }
        }
    }

    /// `None` in standalone mode.
    pub fn host_feed(&self) -> Option<HostFeed> {
        self.host_feed
    }

    pub fn is_attached(&self) -> bool {
        self.host_feed.is_some()
    }

    /// Whether the engine is attached and lacks a full sync, so that it must take no action.
    pub fn awaits_sync(&self) -> bool {
        self.host_feed.is_some_and(|feed| feed.synced_at.is_none())
    }

    pub fn is_projected(&self, node: &str) -> bool {
        self.derived.host.projected_nodes.contains(node)
    }

    pub fn projected_nodes(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.derived.host.projected_nodes.iter().flat_map(|name| self.nodes_named(name))
    }

    pub fn intent(&self, key: &IntentKey) -> Option<&Arc<Intent>> {
        self.intents.get(key)
    }

    pub fn intent_at(&self, node: NodeId, target: Target) -> Option<&Arc<Intent>> {
        self.intent(&IntentKey { node, target })
    }

    pub fn intent_for(&self, alloc: &Alloc) -> Option<&Arc<Intent>> {
        self.intent_at(alloc.node, Target::Alloc(alloc.id))
    }

    pub fn intents(&self) -> impl Iterator<Item = &Arc<Intent>> {
        self.intents.values()
    }

    pub fn intents_on(&self, node: NodeId) -> impl Iterator<Item = &Arc<Intent>> {
        let first = IntentKey { node, target: Target::Eligibility };
        let last = IntentKey { node, target: Target::Emptiness };
        self.intents.range(first..=last).map(|(_, intent)| intent)
    }

    /// The intents to remove one of the job's allocations.
    pub fn removals_of(&self, job: &JobKey) -> impl Iterator<Item = &Arc<Intent>> + use<'_> {
        self.derived.host.removals_by_job.get(job).filter_map(|key| self.intent(key))
    }

    /// The allocation that the host has started beside this one. Of several, the healthiest.
    pub fn host_replacement(&self, alloc: &Alloc) -> Option<&Arc<Alloc>> {
        let named = self.derived.host.replacements.get(&alloc.host.as_ref()?.id);
        named
            .filter_map(|id| self.alloc(*id))
            .filter(|other| other.id != alloc.id && other.job == alloc.job && other.is_active())
            .max_by_key(|other| self.readiness(other))
    }

    /// The removal that takes the allocation off its node in one step, with no budget to wait for.
    pub(crate) fn direct_removal(&self, alloc: &Alloc, cause: RemovalCause) -> Removal {
        let has_replacement = self.host_replacement(alloc).is_some();
        let has_started = alloc.host.as_ref().is_some_and(|host| host.phase != HostPhase::Starting);
        // Batch work that a deadline cuts short does not run again.
        let is_cut_short = alloc.kind == JobKind::Batch && has_started && cause == RemovalCause::Deadline;
        let needs_no_replacement = alloc.kind.is_per_node() || has_replacement || is_cut_short;
        let method = if needs_no_replacement { RemovalMethod::Stop } else { RemovalMethod::Move };
        let keeps_budget =
            self.node(alloc.node).and_then(|node| node.drain).is_some_and(|drain| drain.keeps_budgets);
        Removal { has_replacement, keeps_budget, ..Removal::of(alloc, method, cause) }
    }

    /// The state as it would be had the intent never been stored, to ask a rule whether it still allows the intent.
    pub(crate) fn without_intent(&self, key: &IntentKey, now: Timestamp) -> Self {
        let mut state = self.clone();
        Txn::new(&mut state, &mut Changes::default(), &mut IdSource::new(0), now).delete_intent(key);
        state
    }

    /// Sets what is desired and observed of a host's allocation, from its description, its node and its intent.
    pub(crate) fn derive_host_alloc(&self, alloc: &mut Alloc) {
        let Some(host) = alloc.host.clone() else { return };
        let node = self.node(alloc.node);
        let is_up = node.and_then(|node| node.host).is_some_and(|host| host.liveness == HostLiveness::Up);
        let is_starting = host.phase == HostPhase::Starting;
        alloc.desired = Desired::RUNNING;
        alloc.observed = Observed {
            status: if is_starting { ClientStatus::Pending } else { ClientStatus::Running },
            healthy: if is_up { host.healthy } else { None },
            started_at: if is_starting { None } else { Some(alloc.created_at) },
            ..Observed::PENDING
        };
        match node.map(|node| (node.status, node.status_since)) {
            Some((NodeStatus::Down, since)) => {
                alloc.observed.status = ClientStatus::Lost;
                alloc.observed.healthy = None;
                alloc.observed.ended_at = Some(since);
                alloc.vacate(StopReason::Lost);
                return;
            }
            Some((NodeStatus::Disconnected, since)) => {
                alloc.observed.status = ClientStatus::Unknown;
                alloc.observed.healthy = None;
                alloc.observed.unknown = Some(Box::new(Unknown { since, expires: None }));
            }
            _ => {}
        }
        let intent = self.intent_for(alloc).filter(|intent| !intent.is_withdrawn());
        match intent.and_then(|intent| intent.removal()).map(|removal| removal.method) {
            Some(RemovalMethod::Move | RemovalMethod::Stop) => alloc.vacate(StopReason::Drained),
            _ if host.phase == HostPhase::Stopping => alloc.vacate(StopReason::Operator),
            Some(RemovalMethod::StartReplacement) => alloc.desired.membership = Membership::Outgoing,
            None => {}
        }
    }
}

impl Removal {
    pub(crate) fn of(alloc: &Alloc, method: RemovalMethod, cause: RemovalCause) -> Self {
        let allocation = alloc.name().into();
        Self {
            alloc: alloc.id,
            allocation,
            job: alloc.job.clone(),
            method,
            cause,
            has_replacement: false,
            keeps_budget: false,
        }
    }
}

impl Txn<'_> {
    /// Stores a new intent, with a new ID. If it takes the place of one that may have begun, it inherits that doubt.
    pub(crate) fn start_intent(&mut self, node: &Node, kind: IntentKind) {
        let mut progress = Progress::UNSENT;
        if let Some(earlier) = self.intent_at(node.id, kind.target()) {
            // A replacement that may have been started takes nothing from the allocation beside it.
            let only_starts =
                earlier.removal().is_some_and(|removal| removal.method == RemovalMethod::StartReplacement);
            progress.is_in_doubt = earlier.may_have_begun() && !only_starts;
            progress.last_sent_at = earlier.progress.last_sent_at;
            if earlier.kind == kind {
                // The same request once more, so its back-off and its reason carry on.
                progress.calls = earlier.progress.calls;
                progress.answer = earlier.progress.answer.clone();
            }
        }
        let intent = Intent {
            id: self.ids.fresh(),
            node: node.id,
            node_name: node.profile.name.clone(),
            kind,
            attempts: 0,
            created_at: self.now,
            progress,
        };
        self.put_intent(intent);
    }

    pub(crate) fn put_intent(&mut self, intent: Intent) {
        let target = intent.kind.target();
        self.put(Record::Intent(intent.into()));
        self.refresh_target(&target);
    }

    pub(crate) fn delete_intent(&mut self, key: &IntentKey) {
        if self.intent(key).is_some() {
            self.delete(&Key::Intent(key.clone()));
            self.refresh_target(&key.target);
        }
    }

    fn refresh_target(&mut self, target: &Target) {
        if let Target::Alloc(id) = target {
            self.refresh_host_alloc(*id);
        }
    }

    pub(crate) fn refresh_host_alloc(&mut self, id: AllocId) {
        if let Some(mut alloc) = self.alloc(id).map(|alloc| Alloc::clone(alloc)) {
            self.derive_host_alloc(&mut alloc);
            self.put_alloc(alloc);
        }
    }
}
