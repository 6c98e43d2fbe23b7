//! All records, with their indexes. Cloning costs the same at any size, so a clone is a snapshot.

mod access;
mod changes;
mod cluster;
mod deployments;
mod evals;
mod fleet_drains;
mod gc_index;
mod history;
mod holders;
mod intents;
mod load;
mod maintenance;
mod multi;
mod node_classes;
mod nodes;
mod restore;
mod storage;
mod tally;
mod txn;
mod visits;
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
use imbl::{OrdMap, OrdSet};
use intents::HostIndexes;
use maintenance::MaintenanceTables;
use multi::MultiMap;
pub use node_classes::NodeClassIndex;
use node_classes::NodeClasses;
use storage::StorageIndexes;
pub use storage::{PluginTally, VolumeTally};
use tally::{AssignedKey, JobTally, NodeTally, PendingKey};
pub use tally::{GroupTally, Readiness};
pub(crate) use txn::Txn;
use visits::visit;
#[cfg(feature = "testing")]
pub use visits::visits;

use crate::model::{
    Alloc, AllocId, Attachment, AttachmentKey, ClusterInfo, Deployment, DeploymentId, Eval, EvalId,
    FailureDomain, FleetDrain, FleetDrainId, FleetPhase, Group, HostFeed, Index, Intent, IntentKey, Job,
    JobKey, JobKind, Key, Name, Namespace, Node, NodeId, Plugin, Policy, Record, Resources, Stage, Timestamp,
    Token, TokenId, Volume, VolumeKey,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    index: Index,
    namespaces: OrdMap<Name, Arc<Namespace>>,
    nodes: OrdMap<NodeId, Arc<Node>>,
    jobs: OrdMap<JobKey, Arc<Job>>,
    job_versions: OrdMap<(JobKey, Index), Arc<Job>>,
    allocs: OrdMap<AllocId, Arc<Alloc>>,
    evals: OrdMap<EvalId, Arc<Eval>>,
    plugins: OrdMap<Name, Arc<Plugin>>,
    volumes: OrdMap<VolumeKey, Arc<Volume>>,
    attachments: OrdMap<AttachmentKey, Arc<Attachment>>,
    deployments: OrdMap<DeploymentId, Arc<Deployment>>,
    policies: OrdMap<Name, Arc<Policy>>,
    tokens: OrdMap<TokenId, Arc<Token>>,
    fleet_drains: OrdMap<FleetDrainId, Arc<FleetDrain>>,
    bootstrapped_at: Option<Index>,
    cluster: Option<ClusterInfo>,
    host_feed: Option<HostFeed>,
    intents: OrdMap<IntentKey, Arc<Intent>>,
    history: History,
    maintenance: MaintenanceTables,
    /// The index and the time of the latest write that a record tells of.
    last_write: Option<(Index, Timestamp)>,
    derived: Derived,
    /// The last change of each topic that has no single record to carry it.
    touched: OrdMap<Topic, Index>,
    /// Stands in for topics missing from `touched`: no earlier than their last change.
    touched_floor: Index,
    /// A record may have gone back to an older one when the state was loaded, but its index must not.
    loaded_at: Index,
}

/// What loading rebuilds from the records.
#[derive(Clone, Debug, Default, PartialEq)]
struct Derived {
    by_node: OrdMap<NodeId, NodeTally>,
    by_job: OrdMap<JobKey, JobTally>,
    node_classes: NodeClasses,
    nodes_by_name: OrdSet<(Name, NodeId)>,
    /// Nodes that are not down, by datacenter.
    members: MultiMap<Name, NodeId>,
    draining: OrdSet<NodeId>,
    disconnected: OrdSet<NodeId>,
    /// Nodes that are disconnected or down.
    silent: OrdSet<NodeId>,
    /// In the order in which a fleet drain takes its nodes.
    fleet_members: MultiMap<(FleetDrainId, FleetPhase), (Option<FailureDomain>, Name, NodeId)>,
    braked: OrdSet<(Timestamp, NodeId)>,
    system_jobs: OrdSet<JobKey>,
    blocked: OrdMap<JobKey, EvalId>,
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
            .chain(self.jobs.values().cloned().map(Record::Job))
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
        self.derived.members.count(datacenter)
    }

    /// How many nodes are not down.
    pub fn member_count(&self) -> usize {
        self.derived.members.total()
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

    /// The nodes that take work, in classes of nodes that are alike.
    pub fn node_classes(&self) -> impl Iterator<Item = &NodeClassIndex> {
        self.derived.node_classes.iter()
    }

    /// What a node's allocations hold. A stopping one counts until the node reports its end.
    pub fn used_on(&self, node: NodeId) -> Resources {
        self.derived.by_node.get(&node).map(|tally| tally.used).unwrap_or_default()
    }

    pub fn job(&self, key: &JobKey) -> Option<&Arc<Job>> {
        visit(self.jobs.get(key))
    }

    pub fn jobs(&self, range: RangeFrom<JobKey>) -> impl Iterator<Item = &Arc<Job>> {
        self.jobs.range(range).map(|(_, job)| visit(job))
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
        self.derived.by_job.keys().map(visit)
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
            .flat_map(|tally| &tally.groups)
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
        alloc.previous.filter(|id| {
            self.alloc(*id).is_some_and(|old| old.node == alloc.node && !old.observed.end_confirmed)
        })
    }

    pub fn allocs_of(&self, job: &JobKey) -> impl Iterator<Item = &Arc<Alloc>> + use<'_> {
        self.derived
            .by_job
            .get(job)
            .into_iter()
            .flat_map(|tally| &tally.allocs)
            .filter_map(|id| self.alloc(*id))
    }

    pub fn allocs_on(&self, node: NodeId) -> impl Iterator<Item = &Arc<Alloc>> {
        self.derived
            .by_node
            .get(&node)
            .into_iter()
            .flat_map(|tally| &tally.allocs)
            .filter_map(|id| self.alloc(*id))
    }

    /// The allocations that a node has not itself reported ended, lost ones included.
    pub fn assigned_to(&self, node: NodeId) -> impl Iterator<Item = &Arc<Alloc>> {
        let assigned = self.derived.by_node.get(&node).into_iter().flat_map(|tally| &tally.assigned);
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
            .flat_map(|tally| &tally.evals)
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

    pub fn blocked_evals(&self) -> impl Iterator<Item = &Arc<Eval>> {
        self.derived.blocked.values().filter_map(|id| self.eval(*id))
    }
}
