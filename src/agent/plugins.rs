//! The storage plugins on this machine, and their health.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use tokio::{sync::watch, time::sleep};
use unmoor_state::model::{AllocId, PluginInstance, PluginKind, limits};

use crate::{csi::Client, wire::protocol::PluginReport};

const PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// A plugin that is not healthy is probed after this long at first, and then ever more rarely.
const FIRST_RETRY: Duration = Duration::from_millis(20);
const LAST_RETRY: Duration = Duration::from_secs(1);

pub struct Source {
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

struct Listed<'a>(&'a Plugins, &'a str);

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.known.send_if_modified(|known| known.remove(self.1).is_some());
    }
}

impl Plugins {
    /// Probes a plugin, and lists it, until the future is dropped.
    pub async fn watch(&self, Source { id, kind, socket, alloc }: Source) -> Infallible {
        let Ok(client) = Client::new(&socket).inspect_err(|error| tracing::error!(plugin = id, "{error}"))
        else {
            return std::future::pending().await;
        };
        let (_listed, mut retry) = (Listed(self, &socket), FIRST_RETRY);
        loop {
            let instance = PluginInstance { alloc, ..client.describe(&id, kind).await };
            let (is_healthy, cause) = (instance.healthy, instance.description.clone());
            let is_news = self.known.send_if_modified(|known| {
                known
                    .insert(socket.clone(), (instance.clone(), client.clone()))
                    .is_none_or(|(old, _)| old != instance)
            });
            match (is_news, is_healthy) {
                (true, true) => tracing::info!(plugin = id, "a storage plugin is healthy"),
                (true, false) => {
                    tracing::info!(plugin = id, socket, "a storage plugin is not healthy: {cause}")
                }
                (false, _) => {}
            }
            sleep(if is_healthy { PROBE_INTERVAL } else { retry }).await;
            retry = if is_healthy { FIRST_RETRY } else { (retry * 2).min(LAST_RETRY) };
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
                serves(instance.kind) && !chosen.iter().any(|it| it.id == instance.id && serves(it.kind))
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
