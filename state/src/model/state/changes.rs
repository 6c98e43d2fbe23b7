//! What a write touched, in the terms that readers wait on.

use std::collections::BTreeSet;

use super::tally::NodeCondition;
use crate::model::{
    Alloc, AllocId, Attachment, DeploymentId, EvalId, FleetDrainId, Index, JobKey, Key, Name, Node, NodeId,
    NodeStatus, PluginInstance, Record, State, VolumeKey,
};

/// Something that a blocking query or an actor can wait on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Topic {
    Namespaces,
    Nodes,
    Jobs,
    Allocs,
    Evals,
    Deployments,
    Plugins,
    Volumes,
    /// Every fleet drain, and where its nodes stand.
    FleetDrains,
    /// The history, the runs of hooks, the attempts to fence and the marks of rules.
    Maintenance,
    /// Tokens and policies.
    Access,
    /// Whether an attached engine has had its sync.
    HostFeed,
    Node(NodeId),
    /// Any change to an allocation on the node.
    NodeAllocs(NodeId),
    /// A change to what the node is asked to run. Its own reports of health are none.
    Assignments(NodeId),
    /// The job, its allocations, its evaluations and its deployments.
    Job(JobKey),
    Alloc(AllocId),
    Eval(EvalId),
    Deployment(DeploymentId),
    /// The volume and its attachments.
    Volume(VolumeKey),
}

#[derive(Debug, Default)]
pub struct Changes {
    /// Records to write, or to delete if the state no longer has them.
    pub records: BTreeSet<Key>,
    pub topics: BTreeSet<Topic>,
    /// Nodes where work might now fit that did not before.
    pub room: BTreeSet<NodeId>,
    /// Jobs under `distinct_property` that might now fit on any node, since they use some value less.
    pub freed_values: BTreeSet<JobKey>,
    /// Nodes that have stopped taking work, or being ready. That can end a wait for capacity.
    pub closed: BTreeSet<NodeId>,
    /// Plugins whose controllers have changed.
    pub controllers: BTreeSet<Name>,
    /// Work that needs a volume might now be placed.
    pub frees_storage: bool,
    /// Fleet drains that have changed, or one of whose nodes has.
    pub fleet_drains: BTreeSet<FleetDrainId>,
}

impl Changes {
    pub fn extend(&mut self, other: Self) {
        let Self { records, topics, room, freed_values, closed, controllers, frees_storage, fleet_drains } =
            other;
        self.records.extend(records);
        self.topics.extend(topics);
        self.room.extend(room);
        self.freed_values.extend(freed_values);
        self.closed.extend(closed);
        self.controllers.extend(controllers);
        self.frees_storage |= frees_storage;
        self.fleet_drains.extend(fleet_drains);
    }
}

impl State {
    /// The index of a topic's last change. It may overstate, and never goes back.
    pub fn index_of(&self, topic: &Topic) -> Index {
        let (own, table) = match topic {
            Topic::Node(id) => (self.node(*id).map(|node| node.modify_index), &Topic::Nodes),
            Topic::Alloc(id) => (self.alloc(*id).map(|alloc| alloc.modify_index), &Topic::Allocs),
            Topic::Eval(id) => (self.eval(*id).map(|eval| eval.modify_index), &Topic::Evals),
            Topic::Deployment(id) => (self.deployment(*id).map(|it| it.modify_index), &Topic::Deployments),
            other => (None, other),
        };
        own.unwrap_or_else(|| self.touched.get(table)).max(self.loaded_at)
    }

    /// Marks every topic as changed now, so that none is behind what another server has said of it.
    pub fn touch_all(&mut self) {
        self.loaded_at = self.index;
    }

    /// Sets or deletes a record as of `index`, and notes in `changes` whom that concerns.
    pub fn write(&mut self, index: Index, key: Key, new: Option<Record>, changes: &mut Changes) {
        let old = self.record(&key);
        self.set(&key, new.clone());
        self.index = index;
        macro_rules! both {
            ($kind:ident) => {
                [&old, &new]
                    .map(|record| if let Some(Record::$kind(it)) = record { Some(&**it) } else { None })
            };
        }
        let topics = match new.as_ref().or(old.as_ref()) {
            None | Some(Record::JobVersion(_) | Record::Cluster(_)) => Vec::new(),
            Some(Record::Intent(intent)) => {
                Vec::from_iter(intent.removal().map(|removal| Topic::Job(removal.job.clone())))
            }
            Some(
                Record::History(_)
                | Record::Outbox(_)
                | Record::HookRun(_)
                | Record::FenceAttempt(_)
                | Record::RuleMark(_),
            ) => vec![Topic::Maintenance],
            Some(Record::HostFeed(_)) => vec![Topic::HostFeed],
            Some(Record::Namespace(_)) => vec![Topic::Namespaces],
            Some(Record::Policy(_) | Record::Token(_) | Record::Bootstrap(_)) => vec![Topic::Access],
            Some(Record::FleetDrain(fleet_drain)) => {
                changes.fleet_drains.insert(fleet_drain.id);
                vec![Topic::FleetDrains]
            }
            Some(Record::Node(node)) => self.node_changed(node.id, both!(Node), changes),
            Some(Record::Job(job)) => vec![Topic::Jobs, Topic::Job(job.key.clone())],
            Some(Record::Alloc(alloc)) => self.alloc_changed(alloc, both!(Alloc), changes),
            Some(Record::Eval(eval)) => {
                vec![Topic::Evals, Topic::Eval(eval.id), Topic::Jobs, Topic::Job(eval.job.clone())]
            }
            Some(Record::Deployment(it)) => {
                vec![Topic::Deployments, Topic::Deployment(it.id), Topic::Job(it.job.clone())]
            }
            Some(Record::Plugin(plugin)) => {
                changes.controllers.insert(plugin.id.clone());
                changes.frees_storage = true;
                vec![Topic::Plugins, Topic::Volumes]
            }
            Some(Record::Volume(volume)) => {
                changes.frees_storage = true;
                vec![Topic::Volumes, Topic::Volume(volume.key.clone())]
            }
            Some(Record::Attachment(attachment)) => {
                let claim_count = |attachment: Option<&Attachment>| attachment.map(|it| it.claims.len());
                let [claims_before, claims_after] = both!(Attachment).map(claim_count);
                if claims_after < claims_before {
                    changes.frees_storage = true;
                    changes.room.insert(attachment.site.node);
                }
                vec![Topic::Volumes, Topic::Volume(attachment.volume.clone())]
            }
        };
        changes.records.insert(key);
        for topic in topics {
            self.touch(&topic);
            changes.topics.insert(topic);
        }
    }

    fn node_changed(&self, id: NodeId, [old, new]: [Option<&Node>; 2], changes: &mut Changes) -> Vec<Topic> {
        fn plugins(node: Option<&Node>) -> Option<(NodeStatus, &[PluginInstance])> {
            node.filter(|node| !node.profile.plugins.is_empty())
                .map(|node| (node.status, &node.profile.plugins[..]))
        }
        let mut topics = vec![Topic::Nodes, Topic::Node(id)];
        let old_member = old.and_then(|node| node.fleet_member);
        let new_member = new.and_then(|node| node.fleet_member);
        for member in old_member.iter().chain(&new_member) {
            changes.fleet_drains.insert(member.fleet_drain);
        }
        if old_member != new_member {
            topics.push(Topic::FleetDrains);
        }
        let offer =
            |node: Option<&Node>| node.filter(|node| node.takes_work()).map(|node| node.profile.clone());
        if offer(new).is_some() && offer(new) != offer(old) {
            changes.room.insert(id);
        }
        let is_ready = |node: Option<&Node>| node.is_some_and(|node| node.status == NodeStatus::Ready);
        let has_stopped_taking_work = offer(old).is_some() && offer(new).is_none();
        if has_stopped_taking_work || (is_ready(old) && !is_ready(new)) {
            changes.closed.insert(id);
        }
        if old.is_some_and(|old| new.is_none_or(|new| new.profile != old.profile)) {
            let jobs = self.assigned_to(id).map(|alloc| &alloc.job);
            changes.freed_values.extend(jobs.filter(|job| self.has_distinct_property(job)).cloned());
        }
        changes.frees_storage |= new.is_none_or(|node| node.fenced);
        if new.is_none() {
            topics.extend([Topic::NodeAllocs(id), Topic::Assignments(id)]);
        }
        // Budgets depend on the node, so the jobs on it have changed too.
        if NodeCondition::of(old) != NodeCondition::of(new) {
            topics.extend(self.assigned_to(id).map(|alloc| Topic::Job(alloc.job.clone())));
        }
        if plugins(old) != plugins(new) {
            topics.extend([Topic::Plugins, Topic::Volumes]);
            let instances = old.iter().chain(&new).flat_map(|node| &node.profile.plugins);
            for instance in instances.filter(|instance| instance.kind.controls()) {
                changes.controllers.insert(instance.id.clone());
                changes.frees_storage = true;
            }
        }
        topics
    }

    fn alloc_changed(
        &self,
        alloc: &Alloc,
        [old, new]: [Option<&Alloc>; 2],
        changes: &mut Changes,
    ) -> Vec<Topic> {
        if Footprint::of(new) < Footprint::of(old) {
            changes.room.insert(alloc.node);
            if self.has_distinct_property(&alloc.job) {
                changes.freed_values.insert(alloc.job.clone());
            }
        }
        let mut topics = vec![
            Topic::Allocs,
            Topic::Alloc(alloc.id),
            Topic::NodeAllocs(alloc.node),
            Topic::Jobs,
            Topic::Job(alloc.job.clone()),
        ];
        if old.and_then(Assignment::of) != new.and_then(Assignment::of) {
            topics.push(Topic::Assignments(alloc.node));
        }
        topics
    }

    fn touch(&mut self, topic: &Topic) {
        let is_tracked = match topic {
            Topic::Node(_) | Topic::Alloc(_) | Topic::Eval(_) | Topic::Deployment(_) => return,
            Topic::NodeAllocs(id) | Topic::Assignments(id) => self.nodes.contains_key(id),
            Topic::Job(key) => self.jobs.contains_key(key),
            Topic::Volume(key) => self.volumes.contains_key(key),
            _ => true,
        };
        if is_tracked {
            self.touched.set(topic, self.index);
        } else {
            self.touched.forget(topic, self.index);
        }
    }
}

/// What a node is told about one allocation.
#[derive(PartialEq)]
struct Assignment {
    must_stop: bool,
    revision: Index,
    skip_shutdown_delay: bool,
}

impl Assignment {
    fn of(alloc: &Alloc) -> Option<Self> {
        if alloc.observed.end_confirmed {
            return None;
        }
        Some(Self {
            must_stop: alloc.desired.stop.is_some(),
            revision: alloc.revision,
            skip_shutdown_delay: alloc.desired.skip_shutdown_delay,
        })
    }
}

/// What an allocation takes up on its node. When this falls, other work may fit there.
#[derive(Default, PartialEq, PartialOrd)]
struct Footprint {
    counts_for_distinct_rules: bool,
    holds_capacity: bool,
}

impl Footprint {
    fn of(alloc: Option<&Alloc>) -> Self {
        let Some(alloc) = alloc else { return Self::default() };
        Self { counts_for_distinct_rules: !alloc.has_ended(), holds_capacity: !alloc.observed.end_confirmed }
    }
}
