//! The changes that a commit announces. Each watcher picks those that wake it.

use unmoor_state::model::{
    AttachmentKey, Changes, Eval, EvalStatus, FleetDrainId, IntentKey, JobKey, Key, Name, NodeId, State,
    Topic,
};

use super::key::ReconcileKey;

pub(crate) type KeysWokenBy = fn(&State, Change<'_>) -> Vec<ReconcileKey>;

#[derive(Clone, Copy)]
pub(crate) enum Change<'a> {
    /// The node's own record has changed.
    Node(NodeId),
    /// An allocation on the node has changed.
    NodeAllocs(NodeId),
    /// Something of the job has changed, such as one of its allocations.
    Job(&'a JobKey),
    /// The job has an evaluation that waits for the scheduler.
    EvalPending(&'a JobKey),
    /// Work that did not fit on the node before might fit now.
    CapacityFreed(NodeId),
    /// The job uses some value of a `distinct_property` less, so it might now fit on any node.
    ValueFreed(&'a JobKey),
    /// Work that needs a volume might now be placed.
    StorageFreed,
    /// The job's own record has changed.
    JobRecord(&'a JobKey),
    /// The evaluation was written, whatever its status.
    Eval(&'a Eval),
    /// The node has stopped taking work, or being ready.
    NodeClosed(NodeId),
    /// The fleet drain has changed, or one of its nodes has.
    FleetDrain(FleetDrainId),
    /// Some plugin instance may no longer be needed.
    PluginDemand,
    /// The plugin's controllers have changed.
    Controllers(&'a Name),
    /// The node or an allocation on it has changed, which may affect any claim there.
    Claimants(NodeId),
    Attachment(&'a AttachmentKey),
    /// An attachment on the node has changed.
    NodeAttachments(NodeId),
    Intent(&'a IntentKey),
    /// A rule's mark on the node has changed.
    RuleMark(NodeId),
    /// The history has a new entry, or the outbox has changed.
    History,
    /// The time of day has jumped, or the cluster has got its ID.
    TimeOfDay,
}

impl<'a> Change<'a> {
    /// What a commit has changed. The order decides which watcher wakes first, and which key it plans first.
    pub fn list(state: &'a State, changes: &'a Changes) -> Vec<Self> {
        let mut list = Vec::new();
        for topic in &changes.topics {
            match topic {
                Topic::Node(node) => list.push(Self::Node(*node)),
                Topic::NodeAllocs(node) => list.push(Self::NodeAllocs(*node)),
                Topic::Job(job) => list.push(Self::Job(job)),
                _ => {}
            }
        }
        Self::add_scheduling_changes(&mut list, state, changes);
        list.extend(changes.fleet_drains.iter().copied().map(Self::FleetDrain));
        Self::add_storage_changes(&mut list, changes);
        for key in &changes.records {
            match key {
                Key::RuleMark(node, _) => list.push(Self::RuleMark(*node)),
                Key::History(_) | Key::Outbox => list.push(Self::History),
                Key::Cluster => list.push(Self::TimeOfDay),
                _ => {}
            }
        }
        list
    }

    fn add_scheduling_changes(list: &mut Vec<Self>, state: &'a State, changes: &'a Changes) {
        let mut written = Vec::new();
        for key in &changes.records {
            match key {
                Key::Job(job) => written.push(Self::JobRecord(job)),
                Key::Eval(id) => {
                    let Some(eval) = state.eval(*id) else { continue };
                    if eval.status == EvalStatus::Pending {
                        list.push(Self::EvalPending(&eval.job));
                    }
                    written.push(Self::Eval(eval));
                }
                _ => {}
            }
        }
        list.extend(changes.room.iter().copied().map(Self::CapacityFreed));
        list.extend(changes.freed_values.iter().map(Self::ValueFreed));
        if changes.frees_storage {
            list.push(Self::StorageFreed);
        }
        list.append(&mut written);
        list.extend(changes.closed.iter().copied().map(Self::NodeClosed));
    }

    fn add_storage_changes(list: &mut Vec<Self>, changes: &'a Changes) {
        if changes.frees_storage || changes.topics.contains(&Topic::Nodes) {
            list.push(Self::PluginDemand);
        }
        list.extend(changes.controllers.iter().map(Self::Controllers));
        for topic in &changes.topics {
            if let Topic::Node(node) | Topic::NodeAllocs(node) = topic {
                list.push(Self::Claimants(*node));
            }
        }
        for key in &changes.records {
            match key {
                Key::Attachment(at) => list.extend([Self::Attachment(at), Self::NodeAttachments(at.node)]),
                Key::Intent(key) => list.push(Self::Intent(key)),
                _ => {}
            }
        }
    }
}
