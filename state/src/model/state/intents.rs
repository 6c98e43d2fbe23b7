//! Intents, and what they and the host's observations make of an allocation.
//!
//! In attached mode nothing writes an allocation's `desired` and `observed` but [`State::derive_host_alloc`]. That is
//! how an intent spends the budget: from the moment it is stored, its allocation no longer counts as healthy.

use std::{iter, sync::Arc};

use super::{
    multi::{IndexOp, MultiMap, reindex, set},
    write::replace,
};
use crate::model::{
    Alloc, AllocId, Changes, ClientStatus, Desired, HostFeed, HostLiveness, HostPhase, IdSource, Intent,
    IntentKey, IntentKind, JobKey, JobKind, Key, Membership, Name, Node, NodeId, NodeStatus, Observed,
    Progress, Record, Removal, RemovalCause, RemovalMethod, SortedSet, Standing, State, StopReason, Target,
    Timestamp, Txn, Unknown, VolumeKey,
};

/// Bounds the search for allocations that name each other as replacements.
const LONGEST_RING: usize = 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct HostIndexes {
    removals_by_job: MultiMap<JobKey, IntentKey>,
    /// By the host's ID of the allocation that each replaces.
    replacements: MultiMap<Name, AllocId>,
    by_host_id: SortedSet<(Name, AllocId)>,
    /// By job, the allocations that name one to replace or are on their way out.
    in_transition: MultiMap<JobKey, AllocId>,
    projected_nodes: SortedSet<Name>,
}

impl HostIndexes {
    pub fn index_node(&mut self, node: &Node, op: IndexOp) {
        if node.host.is_some_and(|host| host.is_projected) {
            set(&mut self.projected_nodes, node.profile.name.clone(), op);
        }
    }

    pub fn index_alloc(&mut self, alloc: &Alloc, op: IndexOp) {
        let Some(host) = &alloc.host else { return };
        set(&mut self.by_host_id, (host.id.clone(), alloc.id), op);
        if let Some(replaced) = &host.replaces {
            self.replacements.set(replaced, alloc.id, op);
        }
        if host.replaces.is_some() || !alloc.is_active() {
            self.in_transition.set(&alloc.job, alloc.id, op);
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
        self.listed_replacements(alloc)
            .filter(|other| other.is_active())
            .max_by_key(|other| self.readiness(other))
    }

    /// Every allocation that the host lists as started beside this one, even if it is lost or on its way out.
    pub(crate) fn listed_replacements<'s>(&'s self, alloc: &Alloc) -> impl Iterator<Item = &'s Arc<Alloc>> {
        let named = alloc.host.iter().flat_map(|host| self.derived.host.replacements.get(&host.id));
        let others = named.filter_map(|id| self.alloc(*id));
        others.filter(|other| other.is_replacement_of(alloc) && !self.replaces_itself(other))
    }

    /// How many of a service's allocations the host counts towards the group's size. A handover counts once.
    pub(crate) fn host_group_size(&self, job: &JobKey, group: &str) -> u32 {
        let in_transition = self.derived.host.in_transition.get(job).filter_map(|id| self.alloc(*id));
        let uncounted = in_transition.filter(|alloc| {
            self.is_ending(alloc) || self.host_predecessor(alloc).is_some_and(|old| !self.is_ending(old))
        });
        self.tally(job, group).open_count().saturating_sub(uncounted.count() as u32)
    }

    /// The allocation that this one was started beside, if it is still there.
    pub(crate) fn host_predecessor(&self, alloc: &Alloc) -> Option<&Arc<Alloc>> {
        self.named_predecessor(alloc).filter(|_| !self.replaces_itself(alloc))
    }

    /// Whether `replaces` leads from the allocation back to it. None in such a ring can be the newest, so none is
    /// trusted: stopping one for its "replacement" would leave the group short.
    fn replaces_itself(&self, alloc: &Alloc) -> bool {
        let predecessors = iter::successors(self.named_predecessor(alloc), |old| self.named_predecessor(old));
        predecessors.take(LONGEST_RING).any(|old| old.id == alloc.id)
    }

    /// The allocations that the host knows by this ID. There are two only while it changes nodes.
    pub fn host_allocs(&self, id: &Name) -> impl Iterator<Item = &Arc<Alloc>> + use<'_> {
        let named =
            self.derived.host.by_host_id.range((id.clone(), AllocId::MIN)..=(id.clone(), AllocId::MAX));
        named.filter_map(|(_, id)| self.alloc(*id))
    }

    fn named_predecessor(&self, alloc: &Alloc) -> Option<&Arc<Alloc>> {
        let replaced = alloc.host.as_ref()?.replaces.as_ref()?;
        self.host_allocs(replaced).find(|old| alloc.is_replacement_of(old))
    }

    /// Whether the allocation is lost, is stopping, or has been told to stop with no replacement to follow.
    fn is_ending(&self, alloc: &Alloc) -> bool {
        let removal = self.intent_for(alloc).and_then(|intent| intent.removal());
        alloc.has_ended()
            || alloc.is_stopping_on_host()
            || removal.is_some_and(|removal| removal.method == RemovalMethod::Stop)
    }

    /// A fence of the allocation's node or a release of its volume, which may take effect even if the node is back.
    pub fn intent_that_cuts_off(&self, alloc: &Alloc) -> Option<&Arc<Intent>> {
        let first = IntentKey { node: alloc.node, target: Target::Power };
        let end = IntentKey { node: alloc.node, target: Target::Alloc(AllocId::MIN) };
        let claims = |volume: &Name| {
            let volume = VolumeKey { namespace: alloc.job.namespace.clone(), id: volume.clone() };
            self.attachment(&volume, alloc.node)
                .is_some_and(|attachment| attachment.claims.contains_key(&alloc.id))
        };
        self.intents.range(first..end).map(|(_, intent)| intent).find(|intent| match &intent.kind {
            IntentKind::ReleaseClaim { volume } => claims(volume),
            _ => true,
        })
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
        let removal = intent.and_then(|intent| intent.removal());
        let may_be_stopped = removal.is_some_and(|removal| removal.stop_may_land_until.is_some());
        let may_be_cut_off = self.intent_that_cuts_off(alloc).is_some();
        if alloc.observed.healthy == Some(true) && (may_be_stopped || may_be_cut_off) {
            alloc.observed.healthy = None;
        }
        match removal.map(|removal| removal.method) {
            Some(RemovalMethod::Move | RemovalMethod::Stop) => alloc.vacate(StopReason::Drained),
            _ if host.phase == HostPhase::Stopping => alloc.vacate(StopReason::Operator),
            Some(RemovalMethod::StartReplacement) => alloc.desired.membership = Membership::Outgoing,
            None => {}
        }
    }
}

impl Alloc {
    pub(crate) fn is_stopping_on_host(&self) -> bool {
        self.host.as_ref().is_some_and(|host| host.phase == HostPhase::Stopping)
    }

    fn is_replacement_of(&self, other: &Self) -> bool {
        let (Some(new), Some(old)) = (&self.host, &other.host) else { return false };
        self.job == other.job && new.is_replacement_of(old)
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
            stop_may_land_until: None,
        }
    }
}

impl Txn<'_> {
    /// Stores a new intent, with a new ID. If it takes the place of one that may have begun, it may have begun too.
    pub(crate) fn start_intent(&mut self, node: &Node, kind: IntentKind) {
        let mut progress = Progress::UNSENT;
        let mut is_renewed = false;
        if let Some(earlier) = self.intent_at(node.id, kind.target()) {
            // A replacement that may have been started takes nothing from the allocation beside it.
            let only_starts =
                earlier.removal().is_some_and(|removal| removal.method == RemovalMethod::StartReplacement);
            let stop_may_land =
                earlier.removal().is_some_and(|removal| removal.stop_may_land_until.is_some());
            progress.past_call_may_have_begun = stop_may_land || (earlier.may_have_begun() && !only_starts);
            progress.last_sent_at = earlier.progress.last_sent_at;
            if progress.past_call_may_have_begun {
                progress.earlier_id_sent_at = earlier.progress.last_sent_at;
            }
            if earlier.kind == kind {
                // The same request once more, so its back-off and its reason carry on.
                progress.calls = earlier.progress.calls;
                progress.answer = earlier.progress.answer.clone();
                is_renewed = earlier.is_renewed || earlier.may_have_begun();
            }
        }
        let intent = Intent {
            id: self.ids.fresh(),
            node: node.id,
            node_name: node.profile.name.clone(),
            kind,
            term_checks: 0,
            created_at: self.now,
            is_renewed,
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

    /// Deletes an intent whose result is observed, or that is given up.
    ///
    /// A removal that has worked goes on as the release of its allocation's volumes, even if its drain is over by now.
    pub(crate) fn end_intent(&mut self, key: &IntentKey) {
        let may_have_begun = self.intent(key).is_some_and(|intent| intent.may_have_begun());
        self.delete_intent(key);
        if let Target::Alloc(id) = key.target
            && may_have_begun
            && self.alloc(id).is_none()
        {
            self.start_releases(key.node, id);
        }
    }

    fn start_releases(&mut self, node: NodeId, claimant: AllocId) {
        let Some(node) = self.node(node).filter(|node| node.standing() == Standing::Up).cloned() else {
            return;
        };
        let claimed = self.attachments_on(node.id).filter(|it| it.claims.contains_key(&claimant));
        let volumes: Vec<Name> = claimed.map(|it| it.volume.id.clone()).collect();
        for volume in volumes {
            if self.intent_at(node.id, Target::Volume(volume.clone())).is_none() {
                self.start_intent(&node, IntentKind::ReleaseClaim { volume });
            }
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
