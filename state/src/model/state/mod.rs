//! All records, with their indexes. Cloning costs the same at any size, so a clone is a snapshot.

mod access;
mod changes;
mod cluster;
mod deployments;
mod evals;
mod filled_indexes;
mod fleet_drains;
mod gc_index;
mod history;
mod holders;
mod intents;
mod load;
mod maintenance;
mod multi;
mod node_classes;
mod node_variables;
mod nodes;
mod property_counts;
mod restore;
mod storage;
mod tally;
mod topic_indexes;
mod txn;
mod visits;
mod waiting_jobs;
mod write;

use std::{
    ops::{RangeBounds, RangeFrom},
    sync::Arc,
};

pub use changes::{Changes, Topic};
pub use gc_index::GcCategory;
use gc_index::GcIndex;
use history::History;
pub(crate) use holders::holder_of;
use intents::HostIndexes;
use maintenance::MaintenanceTables;
use multi::MultiMap;
pub(crate) use node_classes::ClassHash;
pub use node_classes::NodeClassIndex;
use node_classes::NodeClasses;
use property_counts::PropertyCounts;
use storage::StorageIndexes;
pub use storage::{PluginTally, VolumeTally};
use tally::{AssignedKey, JobTally, NodeTally, PendingKey};
pub use tally::{GroupTally, Readiness};
use topic_indexes::TopicIndexes;
pub(crate) use txn::Txn;
use visits::visit;
#[cfg(feature = "testing")]
pub use visits::visits;
pub(crate) use waiting_jobs::Demand;
pub use waiting_jobs::WaitingJobs;

use crate::model::{
    Alloc, AllocId, AllocTemplate, Attachment, AttachmentKey, ClusterInfo, Deployment, DeploymentId, Eval,
    EvalId, FailureDomain, FleetDrain, FleetDrainId, FleetPhase, Group, HostFeed, Index, Intent, IntentKey,
    Job, JobKey, JobKind, Key, Name, Namespace, Node, NodeId, Plugin, Policy, Record, Resources, SortedMap,
    SortedSet, Stage, Timestamp, Token, TokenId, Volume, VolumeKey, collections::Table,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    index: Index,
    namespaces: SortedMap<Name, Arc<Namespace>>,
    nodes: Table<NodeId, Arc<Node>>,
    jobs: Table<JobKey, Arc<Job>>,
    job_versions: SortedMap<(JobKey, Index), Arc<Job>>,
    allocs: Table<AllocId, Arc<Alloc>>,
    evals: Table<EvalId, Arc<Eval>>,
    plugins: SortedMap<Name, Arc<Plugin>>,
    volumes: SortedMap<VolumeKey, Arc<Volume>>,
    attachments: SortedMap<AttachmentKey, Arc<Attachment>>,
    deployments: Table<DeploymentId, Arc<Deployment>>,
    policies: SortedMap<Name, Arc<Policy>>,
    tokens: SortedMap<TokenId, Arc<Token>>,
    fleet_drains: SortedMap<FleetDrainId, Arc<FleetDrain>>,
    bootstrapped_at: Option<Index>,
    cluster: Option<ClusterInfo>,
    host_feed: Option<HostFeed>,
    intents: SortedMap<IntentKey, Arc<Intent>>,
    history: History,
    maintenance: MaintenanceTables,
    /// The index and the time of the latest write that a record tells of.
    last_write: Option<(Index, Timestamp)>,
    derived: Derived,
    touched: TopicIndexes,
    /// A record may have gone back to an older one when the state was loaded, but its index must not.
    loaded_at: Index,
}

/// What loading rebuilds from the records.
#[derive(Clone, Debug, Default, PartialEq)]
struct Derived {
    by_node: Table<NodeId, Arc<NodeTally>>,
    by_job: Table<JobKey, Arc<JobTally>>,
    job_keys: SortedSet<JobKey>,
    property_counts: PropertyCounts,
    node_classes: NodeClasses,
    nodes_by_name: SortedSet<(Name, NodeId)>,
    /// How many nodes are not down, by datacenter.
    members: SortedMap<Name, u32>,
    draining: SortedSet<NodeId>,
    disconnected: SortedSet<NodeId>,
    /// Nodes that are disconnected or down.
    silent: SortedSet<NodeId>,
    /// In the order in which a fleet drain takes its nodes.
    fleet_members: MultiMap<(FleetDrainId, FleetPhase), (Option<FailureDomain>, Name, NodeId)>,
    braked: SortedSet<(Timestamp, NodeId)>,
    system_jobs: SortedSet<JobKey>,
    blocked: SortedMap<JobKey, EvalId>,
    /// The jobs in `blocked` that are not purged.
    waiting: WaitingJobs,
    storage: StorageIndexes,
    gc: GcIndex,
    host: HostIndexes,
    tokens_by_secret: MultiMap<[u8; 4], TokenId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobStatus {
    Pending,
    Running,
    Dead,
}

impl State {
    pub fn index(&self) -> Index {
        self.index
    }

    pub fn record(&self, key: &Key) -> Option<Record> {
        match key {
            Key::Namespace(name) => self.namespaces.get(name).cloned().map(Record::Namespace),
            Key::Node(id) => self.nodes.get(id).cloned().map(Record::Node),
            Key::Job(key) => self.jobs.get(key).cloned().map(Record::Job),
            Key::JobVersion(key, revision) => {
                self.job_versions.get(&(key.clone(), *revision)).cloned().map(Record::JobVersion)
            }
            Key::Alloc(id) => self.allocs.get(id).cloned().map(Record::Alloc),
            Key::Eval(id) => self.evals.get(id).cloned().map(Record::Eval),
            Key::Plugin(id) => self.plugins.get(id).cloned().map(Record::Plugin),
            Key::Volume(key) => self.volumes.get(key).cloned().map(Record::Volume),
            Key::Attachment(key) => self.attachments.get(key).cloned().map(Record::Attachment),
            Key::Deployment(id) => self.deployments.get(id).cloned().map(Record::Deployment),
            Key::Policy(name) => self.policies.get(name).cloned().map(Record::Policy),
            Key::Token(id) => self.tokens.get(id).cloned().map(Record::Token),
            Key::FleetDrain(id) => self.fleet_drains.get(id).cloned().map(Record::FleetDrain),
            Key::Bootstrap => self.bootstrapped_at.map(Record::Bootstrap),
            Key::Cluster => self.cluster.map(Record::Cluster),
            Key::HostFeed => self.host_feed.map(Record::HostFeed),
            Key::Intent(key) => self.intents.get(key).cloned().map(Record::Intent),
            Key::History(sequence) => self.history.entries.get(sequence).cloned().map(Record::History),
            Key::Outbox => self.outbox().cloned().map(Record::Outbox),
            Key::HookRun(node, purpose) => self.hook_run(*node, *purpose).cloned().map(Record::HookRun),
            Key::FenceAttempt(node) => self.fence_attempt(*node).cloned().map(Record::FenceAttempt),
            Key::RuleMark(node, rule) => self.rule_mark(*node, rule).cloned().map(Record::RuleMark),
        }
    }

    pub fn records(&self) -> impl Iterator<Item = Record> {
        (self.namespaces.values().cloned().map(Record::Namespace))
            .chain(self.nodes.values().cloned().map(Record::Node))
            .chain(self.jobs(JobKey::new("", "")..).cloned().map(Record::Job))
            .chain(self.job_versions.values().cloned().map(Record::JobVersion))
            .chain(self.allocs.values().cloned().map(Record::Alloc))
            .chain(self.evals.values().cloned().map(Record::Eval))
            .chain(self.plugins.values().cloned().map(Record::Plugin))
            .chain(self.volumes.values().cloned().map(Record::Volume))
            .chain(self.attachments.values().cloned().map(Record::Attachment))
            .chain(self.deployments.values().cloned().map(Record::Deployment))
            .chain(self.policies.values().cloned().map(Record::Policy))
            .chain(self.tokens.values().cloned().map(Record::Token))
            .chain(self.fleet_drains.values().cloned().map(Record::FleetDrain))
            .chain(self.bootstrapped_at.map(Record::Bootstrap))
            .chain(self.cluster.map(Record::Cluster))
            .chain(self.host_feed.map(Record::HostFeed))
            .chain(self.intents.values().cloned().map(Record::Intent))
            .chain(self.history().cloned().map(Record::History))
            .chain(self.outbox().cloned().map(Record::Outbox))
            .chain(self.hook_runs().cloned().map(Record::HookRun))
            .chain(self.fence_attempts().cloned().map(Record::FenceAttempt))
            .chain(self.rule_marks().cloned().map(Record::RuleMark))
    }

    /// How many records there are of each kind.
    pub fn counts(&self) -> [(&'static str, usize); 13] {
        [
            ("namespace", self.namespaces.len()),
            ("node", self.nodes.len()),
            ("job", self.jobs.len()),
            ("job_version", self.job_versions.len()),
            ("allocation", self.allocs.len()),
            ("evaluation", self.evals.len()),
            ("deployment", self.deployments.len()),
            ("plugin", self.plugins.len()),
            ("volume", self.volumes.len()),
            ("attachment", self.attachments.len()),
            ("policy", self.policies.len()),
            ("token", self.tokens.len()),
            ("fleet_drain", self.fleet_drains.len()),
        ]
    }

    /// Whether the indexes equal what a restart would rebuild. This costs a full load.
    pub fn indexes_are_sound(&self) -> bool {
        Self::load(self.index, self.records()).derived == self.derived
    }

    pub fn namespace(&self, name: &str) -> Option<&Arc<Namespace>> {
        self.namespaces.get(name)
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &Arc<Namespace>> {
        self.namespaces.values()
    }

    pub fn node(&self, id: NodeId) -> Option<&Arc<Node>> {
        visit(self.nodes.get(&id))
    }

    pub fn nodes(&self, range: impl RangeBounds<NodeId>) -> impl Iterator<Item = &Arc<Node>> {
        self.nodes.range(range).map(|(_, node)| visit(node))
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn nodes_named(&self, name: &str) -> impl Iterator<Item = &Arc<Node>> {
        let named = self.derived.nodes_by_name.range((name.into(), NodeId::MIN)..=(name.into(), NodeId::MAX));
        named.filter_map(|(_, id)| self.node(*id))
    }

    /// How many nodes of a datacenter are not down.
    pub fn members_of(&self, datacenter: &str) -> usize {
        self.derived.members.get(datacenter).map_or(0, |count| *count as usize)
    }

    /// How many nodes are not down.
    pub fn member_count(&self) -> usize {
        self.derived.members.values().sum::<u32>() as usize
    }

    pub fn draining_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.derived.draining.iter().copied()
    }

    pub fn disconnected_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.derived.disconnected.iter().copied()
    }

    /// The nodes that are disconnected or down.
    pub fn silent_nodes(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.derived.silent.iter().filter_map(|id| self.node(*id))
    }

    /// Every node that has an allocation, purged ones too.
    pub fn nodes_with_allocs(&self) -> impl Iterator<Item = NodeId> {
        self.derived.by_node.keys().copied()
    }

    pub fn disconnected_count(&self) -> usize {
        self.derived.disconnected.len()
    }

    /// Nodes that the brake holds, longest held first.
    pub fn braked_nodes(&self) -> impl Iterator<Item = &Arc<Node>> {
        self.derived.braked.iter().filter_map(|(_, id)| self.node(*id))
    }

    /// What a node's allocations hold. A stopping one counts until the node reports its end.
    pub fn used_on(&self, node: NodeId) -> Resources {
        self.derived.by_node.get(&node).map(|tally| tally.used).unwrap_or_default()
    }

    pub fn job(&self, key: &JobKey) -> Option<&Arc<Job>> {
        visit(self.jobs.get(key))
    }

    pub fn jobs(&self, range: RangeFrom<JobKey>) -> impl Iterator<Item = &Arc<Job>> {
        self.derived.job_keys.range(range).filter_map(|key| self.job(key))
    }

    pub fn jobs_in(&self, namespace: &str) -> impl Iterator<Item = &Arc<Job>> {
        self.jobs(JobKey::new(namespace, "")..).take_while(move |job| &*job.key.namespace == namespace)
    }

    pub fn job_at(&self, key: &JobKey, revision: Index) -> Option<&Arc<Job>> {
        self.job(key)
            .filter(|job| job.revision == revision)
            .or_else(|| self.job_versions.get(&(key.clone(), revision)))
    }

    /// Every version that is kept, newest first. Some may be from before a purge.
    pub fn job_history(&self, key: &JobKey) -> impl Iterator<Item = &Arc<Job>> {
        let older = self.job_versions.range((key.clone(), 0)..=(key.clone(), Index::MAX));
        self.job(key).into_iter().chain(older.rev().map(|(_, job)| job))
    }

    /// The system jobs that are not stopped.
    pub fn system_jobs(&self) -> impl Iterator<Item = &Arc<Job>> {
        self.derived.system_jobs.iter().filter_map(|key| self.job(key))
    }

    /// Every job that has an allocation, an evaluation or a deployment, purged ones too.
    pub fn known_jobs(&self) -> impl Iterator<Item = &JobKey> {
        let mut keys: Vec<&JobKey> = self.derived.by_job.keys().map(visit).collect();
        keys.sort_unstable();
        keys.into_iter()
    }

    pub fn job_status(&self, job: &Job) -> JobStatus {
        if job.stopped {
            return JobStatus::Dead;
        }
        if job.spec.kind == JobKind::System {
            return JobStatus::Running;
        }
        let has_live_allocs = self.groups_of(&job.key).any(|(_, tally)| tally.nodes().next().is_some());
        if has_live_allocs {
            return JobStatus::Running;
        }
        if self.pending_evals(&job.key).next().is_some() || self.blocked_eval(&job.key).is_some() {
            return JobStatus::Pending;
        }
        JobStatus::Dead
    }

    pub fn groups_of(&self, job: &JobKey) -> impl Iterator<Item = (&Name, &GroupTally)> + use<'_> {
        self.derived
            .by_job
            .get(job)
            .into_iter()
            .flat_map(|tally| tally.groups.iter())
            .map(|(name, tally)| (name, &**tally))
    }

    pub fn tally(&self, job: &JobKey, group: &str) -> &GroupTally {
        self.derived
            .by_job
            .get(job)
            .and_then(|tally| tally.groups.get(group))
            .map_or(GroupTally::empty(), Arc::as_ref)
    }

    /// The group's healthy allocations, with those that serve until their replacement does.
    pub fn serving(&self, job: &JobKey, group: &str) -> u32 {
        self.tally(job, group).serving()
    }

    /// Whether an allocation that holds an index runs an older version of the job.
    pub fn has_outdated_allocs(&self, job: &Job) -> bool {
        self.groups_of(&job.key).any(|(_, tally)| tally.holders(|revision, _| revision != job.revision) > 0)
    }

    /// Whether a drain is waiting to move one of this job's allocations.
    pub fn has_allocs_to_move(&self, job: &JobKey) -> bool {
        self.groups_of(job).any(|(_, tally)| tally.leaving().next().is_some())
    }

    pub fn alloc(&self, id: AllocId) -> Option<&Arc<Alloc>> {
        visit(self.allocs.get(&id))
    }

    pub fn allocs(&self, range: impl RangeBounds<AllocId>) -> impl Iterator<Item = &Arc<Alloc>> {
        self.allocs.range(range).map(|(_, alloc)| visit(alloc))
    }

    /// The group as it was in the job version that this allocation runs.
    pub fn group_of(&self, alloc: &Alloc) -> Option<&Group> {
        self.job_at(&alloc.job, alloc.revision)?.spec.group(&alloc.group)
    }

    /// The allocation that must end before this one starts, since this one has its capacity.
    pub fn must_start_after(&self, alloc: &Alloc) -> Option<AllocId> {
        alloc.previous().filter(|id| {
            self.alloc(*id).is_some_and(|old| old.node == alloc.node && !old.observed.end_confirmed)
        })
    }

    /// In the order of their IDs.
    fn sorted_allocs(&self, mut ids: Vec<AllocId>) -> impl Iterator<Item = &Arc<Alloc>> {
        ids.sort_unstable();
        ids.into_iter().filter_map(|id| self.alloc(id))
    }

    pub fn allocs_of(&self, job: &JobKey) -> impl Iterator<Item = &Arc<Alloc>> + use<'_> {
        self.sorted_allocs(self.groups_of(job).flat_map(|(_, tally)| tally.all()).collect())
    }

    pub fn allocs_on(&self, node: NodeId) -> impl Iterator<Item = &Arc<Alloc>> {
        let mut ids = Vec::new();
        if let Some(tally) = self.derived.by_node.get(&node) {
            ids.extend(tally.assigned.iter().map(|key| key.id));
            ids.extend(tally.ended.iter());
        }
        self.sorted_allocs(ids)
    }

    /// The template behind a pointer: another allocation's, if one of the group that is easy to find has the same.
    pub(crate) fn shared_template(&self, template: AllocTemplate) -> Arc<AllocTemplate> {
        let tally = self.tally(&template.job, &template.group);
        let classes = tally.holder_classes().filter(|class| class.revision == template.revision);
        let mut samples = classes.filter_map(|class| self.alloc(tally.settled(class).next()?));
        match samples.find(|other| *other.template == template) {
            Some(other) => other.template.clone(),
            None => Arc::new(template),
        }
    }

    /// The allocations that a node has not itself reported ended, lost ones included.
    pub fn assigned_to(&self, node: NodeId) -> impl Iterator<Item = &Arc<Alloc>> {
        let assigned = self.derived.by_node.get(&node).into_iter().flat_map(|tally| tally.assigned.iter());
        assigned.filter_map(|key| self.alloc(key.id))
    }

    /// Those of [`Self::assigned_to`] that leave in one stage of a drain, lowest tier first.
    pub fn assigned_in(&self, node: NodeId, stage: Stage) -> impl Iterator<Item = &Arc<Alloc>> {
        self.assigned_from(node, stage, 0)
    }

    /// The jobs that a draining node holds back for a lower tier, and which a change there may set moving.
    pub fn jobs_in_later_tiers(&self, node: NodeId) -> impl Iterator<Item = &JobKey> {
        let drain = self.node(node).and_then(|node| node.drain);
        // A stage that has run out of time leaves its work behind, and that still goes tier by tier.
        let reached = drain
            .into_iter()
            .flat_map(|drain| drain.stages().iter().copied().filter(move |stage| *stage <= drain.stage));
        reached.flat_map(move |stage| self.assigned_from(node, stage, 1)).map(|alloc| &alloc.job)
    }

    fn assigned_from(&self, node: NodeId, stage: Stage, tier: u8) -> impl Iterator<Item = &Arc<Alloc>> {
        let first = AssignedKey { stage, tier, id: AllocId::MIN };
        let last = AssignedKey { stage, tier: u8::MAX, id: AllocId::MAX };
        let tally = self.derived.by_node.get(&node).into_iter();
        tally.flat_map(move |tally| tally.assigned.range(first..=last)).filter_map(|key| self.alloc(key.id))
    }

    pub fn eval(&self, id: EvalId) -> Option<&Arc<Eval>> {
        visit(self.evals.get(&id))
    }

    pub fn evals(&self, range: impl RangeBounds<EvalId>) -> impl Iterator<Item = &Arc<Eval>> {
        self.evals.range(range).map(|(_, eval)| visit(eval))
    }

    pub fn evals_of(&self, job: &JobKey) -> impl Iterator<Item = &Arc<Eval>> + use<'_> {
        self.derived
            .by_job
            .get(job)
            .into_iter()
            .flat_map(|tally| tally.evals.iter())
            .filter_map(|id| self.eval(*id))
    }

    /// A job's pending evaluations: those with no delay, then the others by their time.
    pub fn pending_evals(&self, job: &JobKey) -> impl Iterator<Item = &Arc<Eval>> + use<'_> {
        self.pending_evals_from(job, None)
    }

    pub(crate) fn pending_evals_from(
        &self,
        job: &JobKey,
        from: Option<Timestamp>,
    ) -> impl Iterator<Item = &Arc<Eval>> + use<'_> {
        let tally = self.derived.by_job.get(job).into_iter();
        tally
            .flat_map(move |tally| tally.pending.range(PendingKey { wait_until: from, id: EvalId::MIN }..))
            .filter_map(|key| self.eval(key.id))
    }

    pub fn blocked_eval(&self, job: &JobKey) -> Option<&Arc<Eval>> {
        self.eval(*self.derived.blocked.get(job)?)
    }

    /// The jobs that have a blocked evaluation.
    pub fn waiting_jobs(&self) -> &WaitingJobs {
        &self.derived.waiting
    }

    pub fn blocked_evals(&self) -> impl Iterator<Item = &Arc<Eval>> {
        self.derived.blocked.values().filter_map(|id| self.eval(*id))
    }
}
