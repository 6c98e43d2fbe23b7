//! What a reason or a finding is about, so that the page can link to it.

use serde::{Deserialize, Serialize};
use unmoor_state::{
    explain::{HostSubject, Waiter},
    model::{DEFAULT_NAMESPACE, JobKey, Name, NodeId, State, VolumeKey},
};

use super::wording::ids::{IdLength, shown_id, shown_node_id};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct Links {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<NodeLink>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<NamespacedLink>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub volume: Option<NamespacedLink>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fleet_drain: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct NodeLink {
    #[serde(rename = "ID")]
    pub id: String,
    pub name: String,
}

/// A job or a volume. In attached mode, a job is one of the host's groups.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct NamespacedLink {
    pub namespace: String,
    #[serde(rename = "ID")]
    pub id: String,
}

impl NodeLink {
    /// The node may have been purged, so the caller gives its name.
    pub fn new(state: &State, id: NodeId, name: &str) -> Self {
        let id = if state.is_attached() { name.into() } else { shown_id(state, id, IdLength::Full) };
        Self { id, name: name.into() }
    }

    #[cfg(feature = "server")]
    pub fn of(state: &State, node: &unmoor_state::model::Node) -> Self {
        let name = node.profile.alias.as_ref().unwrap_or(&node.profile.name);
        Self { id: shown_id(state, node.id, IdLength::Full), name: name.to_string() }
    }
}

impl NamespacedLink {
    fn of_the_host(id: &str) -> Self {
        Self { namespace: DEFAULT_NAMESPACE.into(), id: id.into() }
    }
}

impl From<&JobKey> for NamespacedLink {
    fn from(key: &JobKey) -> Self {
        Self { namespace: key.namespace.to_string(), id: key.id.to_string() }
    }
}

impl From<&VolumeKey> for NamespacedLink {
    fn from(key: &VolumeKey) -> Self {
        Self { namespace: key.namespace.to_string(), id: key.id.to_string() }
    }
}

impl Links {
    pub fn of(state: &State, waiter: &Waiter) -> Self {
        match waiter {
            Waiter::Alloc(waiting) => Self {
                node: Some(NodeLink::new(state, waiting.alloc.node, &waiting.alloc.node_name)),
                job: Some((&waiting.alloc.job).into()),
                ..Self::default()
            },
            Waiter::Claim(attachment, report) => Self {
                node: Some(NodeLink::new(state, attachment.site.node, &attachment.site.name)),
                job: report.claim.as_ref().map(|(_, claim)| (&claim.job).into()),
                volume: Some((&attachment.volume).into()),
                fleet_drain: None,
            },
            Waiter::Unplaced { job, .. } => Self { job: Some(job.into()), ..Self::default() },
            Waiter::Node(waiting) => Self {
                node: Some(NodeLink {
                    id: shown_node_id(state, &waiting.node),
                    name: waiting.node.shown_name().to_string(),
                }),
                fleet_drain: waiting.fleet_drain.map(|id| id.to_string()),
                ..Self::default()
            },
            Waiter::Host(waiting) => Self::of_host_subject(state, &waiting.subject),
        }
    }

    fn of_host_subject(state: &State, subject: &HostSubject) -> Self {
        match subject {
            HostSubject::Node(id) => {
                Self { node: Some(NodeLink::new(state, NodeId::named(id), id)), ..Self::default() }
            }
            HostSubject::Alloc(id) => Self::of_host_alloc(state, id),
            HostSubject::Claim { volume, allocation } => Self {
                volume: Some(NamespacedLink::of_the_host(volume)),
                ..Self::of_host_alloc(state, allocation)
            },
            HostSubject::Volume(id) => {
                Self { volume: Some(NamespacedLink::of_the_host(id)), ..Self::default() }
            }
            HostSubject::Group(id) => Self { job: Some(NamespacedLink::of_the_host(id)), ..Self::default() },
        }
    }

    fn of_host_alloc(state: &State, id: &Name) -> Self {
        let Some(alloc) = state.host_allocs(id).next() else { return Self::default() };
        Self {
            node: Some(NodeLink::new(state, alloc.node, &alloc.node_name)),
            job: Some((&alloc.job).into()),
            ..Self::default()
        }
    }
}
