//! The state that all parts of one agent share.

use std::{convert::Infallible, fs::File, sync::atomic::AtomicU64};

use reqwest::{Method, RequestBuilder};
use tokio::sync::watch;
use unmoor_state::model::{AllocId, NodeId, Profile};
use uuid::Uuid;

use super::{
    local_state::{identity::IdentityFile, layout::Layout},
    session::{file_meta::FileMeta, lease::Lease, outbox::Outbox},
    volumes::{
        mounts::Mounts,
        plugins::{PluginSource, Plugins},
    },
};
use crate::{
    client::Client,
    config::AgentConfig,
    wire::protocol::{IdentityRefusal, SESSION_HEADER},
};

/// Whether the server accepts this agent as its node. An outage does not change it.
#[derive(Clone, Copy, PartialEq)]
pub enum RegistrationState {
    Unknown,
    Accepted,
    Refused(IdentityRefusal),
}

pub struct Context {
    pub id: NodeId,
    pub session: Option<Uuid>,
    pub identity: IdentityFile,
    pub registration_state: watch::Sender<RegistrationState>,
    /// Why the node can take no new work; empty if it can.
    pub problem: watch::Sender<String>,
    /// Allocations that still have a process or a mount.
    pub open_allocs: watch::Sender<Vec<AllocId>>,
    /// Allocations that the server does not list, but that still have a process or a mount.
    pub unlisted: watch::Sender<Vec<AllocId>>,
    /// Keeps other agents out of the data directory.
    pub lock: File,
    /// Without the meta that `file_meta` adds.
    pub profile: Profile,
    pub file_meta: FileMeta,
    pub config: AgentConfig,
    pub layout: Layout,
    pub lease: Lease,
    pub outbox: Outbox,
    pub client: Client,
    /// The latest term that the server has reported.
    pub term: AtomicU64,
    pub plugins: Plugins,
    pub mounts: Mounts,
}

impl Context {
    pub fn request(&self, method: Method, action: &[&str]) -> RequestBuilder {
        let request =
            self.client.request(method, &[&["unmoor", "node", &self.id.to_string()], action].concat());
        match self.session {
            Some(session) => request.header(SESSION_HEADER, session.to_string()),
            None => request,
        }
    }

    /// The present value of `${attr.…}`, `${meta.…}` or `${node.…}`.
    pub fn node_variable(&self, name: &str) -> Option<String> {
        if let Some(value) = self.profile.variable(self.id, name) {
            return Some(value.into());
        }
        self.file_meta.current.borrow().get(name.strip_prefix("meta.")?).cloned()
    }

    pub async fn until_accepted(&self) {
        let mut state = self.registration_state.subscribe();
        let _ = state.wait_for(|state| *state == RegistrationState::Accepted).await;
    }

    pub async fn watch_configured_plugins(&self) -> Infallible {
        let sources = self.config.csi_plugins.iter().map(|plugin| PluginSource {
            id: plugin.id.clone(),
            kind: plugin.kind.kind(),
            socket: plugin.endpoint.clone(),
            alloc: None,
        });
        futures_util::future::join_all(sources.map(|source| self.plugins.watch(source))).await;
        std::future::pending().await
    }
}
