//! The storage plugins on this machine, and their health.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use tokio::{sync::watch, time::sleep};
use unmoor_state::model::{AllocId, PluginInstance, PluginKind, limits};

use crate::{csi::Client, wire::protocol::PluginReport};

const PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// A plugin that is not healthy is probed after this long at first, and then ever more rarely.
const FIRST_RETRY: Duration = Duration::from_millis(20);
const LAST_RETRY: Duration = Duration::from_secs(1);

pub struct PluginSource {
    pub id: String,
    pub kind: PluginKind,
    pub socket: String,
    pub alloc: Option<AllocId>,
}

#[derive(Default)]
pub struct Plugins {
    /// By socket.
    pub known: watch::Sender<BTreeMap<String, (PluginInstance, Client)>>,
}

/// Takes the plugin off the list when dropped.
struct Registered<'a> {
    plugins: &'a Plugins,
    socket: &'a str,
}

impl Drop for Registered<'_> {
    fn drop(&mut self) {
        self.plugins.known.send_if_modified(|known| known.remove(self.socket).is_some());
    }
}

impl Plugins {
    /// Probes a plugin, and lists it, until the future is dropped.
    pub async fn watch(&self, PluginSource { id, kind, socket, alloc }: PluginSource) -> Infallible {
        let client = match Client::new(&socket) {
            Ok(client) => client,
            Err(error) => {
                tracing::error!(plugin = id, "{error}");
                return std::future::pending().await;
            }
        };
        let _registered = Registered { plugins: self, socket: &socket };
        let mut retry = FIRST_RETRY;
        loop {
            let instance = PluginInstance { alloc, ..client.describe(&id, kind).await };
            let is_healthy = instance.healthy;
            let cause = instance.description.clone();
            let has_changed = self.known.send_if_modified(|known| {
                known
                    .insert(socket.clone(), (instance.clone(), client.clone()))
                    .is_none_or(|(old, _)| old != instance)
            });
            if is_healthy {
                if has_changed {
                    tracing::info!(plugin = id, "a storage plugin is healthy");
                }
                sleep(PROBE_INTERVAL).await;
                retry = FIRST_RETRY;
            } else {
                if has_changed {
                    tracing::info!(plugin = id, socket, "a storage plugin is not healthy: {cause}");
                }
                sleep(retry).await;
                retry = (retry * 2).min(LAST_RETRY);
            }
        }
    }

    /// Healthy ones first.
    fn ranked(&self) -> Vec<(PluginInstance, Client)> {
        let mut all: Vec<_> = self.known.borrow().values().cloned().collect();
        all.sort_by_key(|(instance, _)| !instance.healthy);
        all
    }

    /// An instance of the plugin that serves that side, healthy if one is.
    pub fn find(&self, id: &str, serves: fn(PluginKind) -> bool) -> Option<(PluginInstance, Client)> {
        self.ranked().into_iter().find(|(instance, _)| &*instance.id == id && serves(instance.kind))
    }

    pub fn is_healthy(&self, socket: &str) -> bool {
        self.known.borrow().get(socket).is_some_and(|(instance, _)| instance.healthy)
    }

    /// What to tell the server, which takes one controller and one node plugin for each ID.
    pub fn reports(&self) -> Vec<PluginReport> {
        let mut chosen: Vec<PluginInstance> = Vec::new();
        for (instance, _) in self.ranked() {
            let adds = |serves: fn(PluginKind) -> bool| {
                serves(instance.kind)
                    && !chosen.iter().any(|other| other.id == instance.id && serves(other.kind))
            };
            let kind = match (adds(PluginKind::controls), adds(PluginKind::mounts)) {
                (true, true) => PluginKind::Monolith,
                (true, false) => PluginKind::Controller,
                (false, true) => PluginKind::Node,
                (false, false) => continue,
            };
            chosen.push(PluginInstance { kind, ..instance });
        }
        chosen.iter().take(limits::PLUGINS).map(PluginReport::of).collect()
    }
}
