//! The node's side of the typed API, for a host that reaches its machines in its own way.

use std::{collections::BTreeMap, time::Duration};

use unmoor_state::{
    liveness::{AllocUpdate, NodeCommand},
    model::{
        Alloc, AllocId, ClientStatus, NodeId, PluginInstance, PluginKind, Profile, PublishState, Resources,
        SecretHash, State, Topic, VolumeKey,
    },
};

use crate::{
    api::{Error, ErrorKind},
    engine::Engine,
    text::clipped,
};

/// No header can hold it, so nobody can speak for a host's node over HTTP.
const HOSTS_SECRET: &str = "\n";

/// A machine, for [`Engine::register_node`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Node {
    /// The same name is the same node, also after a restart.
    pub name: String,
    /// `dc1` at first.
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
}

/// One copy of a job's group on a node, which the node has not yet reported ended.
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
    /// An allocation on this node that must end first, since this one has its room.
    pub after: Option<String>,
    /// Stop it, and report [`Report::Lost`], once the last good heartbeat was sent this long ago.
    pub stop_on_client_after: Option<Duration>,
}

impl Assignment {
    fn of(state: &State, alloc: &Alloc) -> Self {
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
                .iter()
                .flat_map(|task| [&task.command].into_iter().chain(&task.args))
                .cloned()
                .collect(),
            env: task.map(|task| task.env.clone()).unwrap_or_default(),
            volumes,
            after: state.room_giver(alloc).map(|id| id.to_string()),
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

/// What mounting a granted volume takes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grant {
    /// The controller's answer to the attach.
    pub publish_context: BTreeMap<String, String>,
    /// A mount of the volume that was granted in another epoch is stale, and must be undone first.
    pub epoch: u64,
}

pub(super) fn alloc_id(text: &str) -> Result<AllocId, Error> {
    text.parse()
        .map_err(|_| Error::invalid(format!("{:?} is not the full ID of an allocation", clipped(text, 64))))
}

impl Engine {
    /// Adds a node, or changes or revives the one of that name. Returns its TTL, as [`Self::heartbeat`] does.
    pub async fn register_node(&self, node: Node) -> Result<Duration, Error> {
        let plugin = |(id, external): (&String, &String)| PluginInstance::new(id, PluginKind::Node, external);
        let profile = Profile {
            name: node.name.as_str().into(),
            datacenter: node.datacenter.into(),
            class: node.class,
            meta: node.meta,
            capacity: Resources { cpu: node.cpu, memory_mb: node.memory_mb },
            plugins: node.plugins.iter().map(plugin).collect(),
            ..Profile::default()
        };
        let (id, secret) = (NodeId::named(&node.name), SecretHash::of(HOSTS_SECRET));
        let contact =
            self.while_leading(|context| async move { context.register(id, secret, profile).await }).await?;
        Ok(contact.map_err(Error::unsubmitted)?.ttl)
    }

    /// Says that the node is alive, and returns its TTL. Call it again after half of that.
    ///
    /// After a silence, [report](Self::report) on all of the node's allocations; it takes no work until then.
    pub async fn heartbeat(&self, node: &str) -> Result<Duration, Error> {
        let id = self.node_id(node)?;
        let contact = self.while_leading(|context| async move { context.heartbeat(id).await }).await?;
        Ok(contact.map_err(Error::unsubmitted)?.ttl)
    }

    /// Waits until the node's list has changed after `index`, and returns it with the next index. Begin with 0.
    ///
    /// Stop whatever is not listed at all, and let it end before starting anything new.
    pub async fn assignments(&self, node: &str, index: u64) -> Result<(Vec<Assignment>, u64), Error> {
        let id = self.node_id(node)?;
        let state = self.changed(Topic::Assignments(id), index).await?;
        Ok((
            state.assigned_to(id).map(|alloc| Assignment::of(&state, alloc)).collect(),
            state.index_of(&Topic::Assignments(id)),
        ))
    }

    /// Stores what the node says of these allocations, each named by its ID.
    pub async fn report(&self, node: &str, reports: &[(&str, Report)]) -> Result<(), Error> {
        let update = |(id, report): &(&str, Report)| {
            let (status, healthy) = match report {
                Report::Running => (ClientStatus::Running, None),
                Report::Healthy => (ClientStatus::Running, Some(true)),
                Report::Unhealthy => (ClientStatus::Running, Some(false)),
                Report::Complete => (ClientStatus::Complete, None),
                Report::Failed => (ClientStatus::Failed, Some(false)),
                Report::Lost => (ClientStatus::Lost, None),
            };
            Ok(AllocUpdate { id: alloc_id(id)?, status, healthy, tasks: None, sequence: None })
        };
        let (id, updates) = (self.node_id(node)?, reports.iter().map(update).collect::<Result<_, Error>>()?);
        self.leading()?.report(id, updates).await.map(drop).map_err(Error::unsubmitted)
    }

    /// Claims a volume for an allocation, and waits until any other holder has let go and it is attached to the node.
    ///
    /// It fails with [`ErrorKind::Conflict`] once the allocation is no longer meant to run.
    pub async fn claim(&self, node: &str, alloc: &str, volume: &str) -> Result<Grant, Error> {
        let (node, alloc) = (self.node_id(node)?, alloc_id(alloc)?);
        let state = self
            .while_leading(|context| async move { context.claim(node, alloc, volume, true).await })
            .await?;
        let grant = state.map_err(Error::unsubmitted)?.and_then(|state| {
            let key = VolumeKey::new(&state.alloc(alloc)?.job.namespace, volume);
            let attachment = state.attachment(&key, node)?;
            let context = if let PublishState::Attached { context } = &attachment.link {
                context.clone()
            } else {
                BTreeMap::new()
            };
            Some(Grant { publish_context: context, epoch: attachment.epoch })
        });
        grant.ok_or_else(|| {
            Error::new(ErrorKind::Internal, "a granted volume has no attachment; please report this")
        })
    }

    /// Whether the node takes new work. A drained node does not until this says so.
    pub async fn set_eligible(&self, node: &str, eligible: bool) -> Result<(), Error> {
        self.submit(NodeCommand::SetEligibility { node: self.node_id(node)?, eligible }).await
    }

    /// Forgets a node. That says nothing of the machine; see [`Self::fence`].
    pub async fn purge_node(&self, node: &str) -> Result<(), Error> {
        self.submit(NodeCommand::Purge { node: self.node_id(node)? }).await
    }

    /// Gives up on the nodes that the brake holds, so that their work is replaced. Returns how many.
    pub async fn release_brake(&self) -> Result<usize, Error> {
        self.leading()?.release_brake(None).await.map_err(Error::unsubmitted)
    }
}
