//! The node's side of the typed API, for a host that reaches its machines in its own way.

use std::{collections::BTreeMap, time::Duration};

use unmoor_state::{
    liveness::AllocUpdate,
    model::{
        Alloc, Attachment, ClientStatus, PluginInstance, PluginKind, Profile, PublishState, Resources, State,
    },
};

use super::{Error, lookup::alloc_id};
#[cfg(doc)]
use crate::engine::Engine;

/// A machine, for [`Engine::register_node`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Node {
    /// The same name is the same node, also after a restart.
    pub name: String,
    /// Default: `dc1`.
    pub datacenter: String,
    /// For constraints and selectors.
    pub class: String,
    /// For constraints and selectors.
    pub meta: BTreeMap<String, String>,
    /// In MHz.
    pub cpu: u64,
    /// In MiB.
    pub memory_mb: u64,
    /// The storage plugins whose volumes it can mount, each with the provider's ID of this machine.
    pub plugins: BTreeMap<String, String>,
}

impl Node {
    /// A node with that much CPU, in MHz, and memory, in MiB.
    pub fn new(name: impl Into<String>, cpu: u64, memory_mb: u64) -> Self {
        Self {
            name: name.into(),
            datacenter: "dc1".into(),
            class: String::new(),
            meta: BTreeMap::new(),
            cpu,
            memory_mb,
            plugins: BTreeMap::new(),
        }
    }

    pub(crate) fn into_profile(self) -> Profile {
        let plugin =
            |(id, external_id): (&String, &String)| PluginInstance::new(id, PluginKind::Node, external_id);
        Profile {
            name: self.name.as_str().into(),
            datacenter: self.datacenter.into(),
            class: self.class,
            meta: self.meta,
            capacity: Resources { cpu: self.cpu, memory_mb: self.memory_mb },
            plugins: self.plugins.iter().map(plugin).collect(),
            ..Profile::default()
        }
    }
}

/// One allocation of a job on a node, which the node has not yet reported ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Assignment {
    /// The allocation's ID.
    pub id: String,
    /// The job's ID.
    pub job: String,
    /// The group's name.
    pub group: String,
    /// Its number in the group, which its replacements inherit.
    pub index: u32,
    /// Otherwise stop it, and report [`Report::Complete`].
    pub should_run: bool,
    /// The program and its arguments.
    pub command: Vec<String>,
    /// Its environment.
    pub env: BTreeMap<String, String>,
    /// [Claim](Engine::claim) these, in this order, before starting it.
    pub volumes: Vec<String>,
    /// An allocation on this node that must end first, since this one takes over its capacity.
    pub after: Option<String>,
    /// Stop it, and report [`Report::Lost`], once the last good heartbeat was sent this long ago.
    pub stop_on_client_after: Option<Duration>,
}

impl Assignment {
    pub(crate) fn of(state: &State, alloc: &Alloc) -> Self {
        let group = state.group_of(alloc);
        let task = group.and_then(|group| group.tasks.first());
        let mut volumes: Vec<String> = state.volumes_of(alloc).map(|(key, _)| key.id.to_string()).collect();
        volumes.sort();
        Self {
            id: alloc.id.to_string(),
            job: alloc.job.id.to_string(),
            group: alloc.group.to_string(),
            index: alloc.index,
            should_run: alloc.desired.stop.is_none(),
            command: task
                .map(|task| [&task.command].into_iter().chain(&task.args).cloned().collect())
                .unwrap_or_default(),
            env: task.map(|task| task.env.clone()).unwrap_or_default(),
            volumes,
            after: state.must_start_after(alloc).map(|id| id.to_string()),
            stop_on_client_after: group.and_then(|group| group.disconnect.stop_on_client_after),
        }
    }
}

/// What a node says of one allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Report {
    /// It runs, with no verdict yet.
    Running,
    /// It serves, and so counts towards its group's budget.
    Healthy,
    /// It runs, but does not serve.
    Unhealthy,
    /// It has finished its work, or was stopped as asked.
    Complete,
    /// It has failed, and is rescheduled.
    Failed,
    /// The node has stopped it for being out of contact.
    Lost,
}

impl Report {
    pub(crate) fn into_update(self, alloc: &str) -> Result<AllocUpdate, Error> {
        let (status, healthy) = match self {
            Self::Running => (ClientStatus::Running, None),
            Self::Healthy => (ClientStatus::Running, Some(true)),
            Self::Unhealthy => (ClientStatus::Running, Some(false)),
            Self::Complete => (ClientStatus::Complete, None),
            Self::Failed => (ClientStatus::Failed, Some(false)),
            Self::Lost => (ClientStatus::Lost, None),
        };
        Ok(AllocUpdate { id: alloc_id(alloc)?, status, healthy, tasks: None, sequence: None })
    }
}

/// What mounting a granted volume takes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grant {
    /// The controller's answer to the attach.
    pub publish_context: BTreeMap<String, String>,
    /// A mount of the volume that was granted in another epoch is stale, and must be undone first.
    pub epoch: u64,
}

impl Grant {
    pub(crate) fn of(attachment: &Attachment) -> Self {
        let publish_context = match &attachment.publish_state {
            PublishState::Attached { context } => context.clone(),
            _ => BTreeMap::new(),
        };
        Self { publish_context, epoch: attachment.epoch }
    }
}
