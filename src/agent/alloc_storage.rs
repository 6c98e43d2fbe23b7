//! What storage means for one allocation: the volumes that it needs, and the plugins that it runs.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::{sync::watch, task::JoinSet};
use unmoor_state::model::{AllocId, PluginInstance};

use super::{
    Context,
    alloc::Orders,
    clock::{TimeOfDay, Uptime},
    plugins::Source,
    rules::Progress,
    volumes::{self, Setup},
};
use crate::{
    csi::Client,
    wire::protocol::{EventReport, TaskReport, TaskStatus, plugin_kind},
};

/// A plugin that is told to stop runs on for up to this long, to undo the mounts of work that is stopping too.
const LINGER: Duration = Duration::from_secs(120);
const LINGER_CHECK: Duration = Duration::from_millis(50);

struct PluginTask {
    /// Its place among the tasks.
    at: usize,
    id: String,
    socket: String,
    health_timeout: Duration,
    /// When it was first seen running, until it has been healthy.
    unproven_since: Option<Uptime>,
    was_healthy: bool,
}

pub struct Storage {
    context: Arc<Context>,
    setup: watch::Receiver<Setup>,
    plugins: Vec<PluginTask>,
    probes: watch::Receiver<BTreeMap<String, (PluginInstance, Client)>>,
    failure: Option<String>,
    /// What to show among the tasks' events.
    notice: Option<EventReport>,
    _work: JoinSet<()>,
}

impl Storage {
    pub fn start(context: &Arc<Context>, alloc: AllocId, orders: &Orders) -> Self {
        let (mut work, mut plugins) = (JoinSet::new(), Vec::new());
        let is_ready = volumes::are_mounted(context, alloc, orders);
        let (sender, setup) = watch::channel(if is_ready { Setup::Ready } else { Setup::Waiting(None) });
        if !is_ready {
            work.spawn(volumes::provide(context.clone(), alloc, orders.clone(), sender));
        }
        for (at, task) in orders.spec.tasks.iter().enumerate() {
            let Some((rule, kind)) =
                task.plugin.as_ref().and_then(|rule| Some((rule, plugin_kind(&rule.r#type)?)))
            else {
                continue;
            };
            let socket = context.layout.plugin_socket(alloc, &task.name).to_string_lossy().into_owned();
            let (context, source) = (
                context.clone(),
                Source { id: rule.id.clone(), kind, socket: socket.clone(), alloc: Some(alloc) },
            );
            work.spawn(async move { match context.plugins.watch(source).await {} });
            plugins.push(PluginTask {
                at,
                id: rule.id.clone(),
                socket,
                health_timeout: rule.health_timeout.get(),
                unproven_since: None,
                was_healthy: false,
            });
        }
        let probes = context.plugins.known.subscribe();
        Self { context: context.clone(), setup, plugins, probes, failure: None, notice: None, _work: work }
    }

    pub async fn changed(&mut self) {
        tokio::select! {
            Ok(()) = self.setup.changed() => {}
            Ok(()) = self.probes.changed(), if !self.plugins.is_empty() => {}
            else => std::future::pending().await,
        }
    }

    pub fn is_ready(&self) -> bool {
        *self.setup.borrow() == Setup::Ready
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn plugins_are_healthy(&self) -> bool {
        self.plugins.iter().all(|plugin| self.context.plugins.is_healthy(&plugin.socket))
    }

    /// When to ask again, if a stop that was asked for at `since` has to wait.
    pub fn lingers(&self, since: Uptime, now: Uptime) -> Option<Uptime> {
        (now < since + LINGER && self.plugins.iter().any(|plugin| self.context.owes_unmount(&plugin.id)))
            .then_some(now + LINGER_CHECK)
    }

    /// Takes in what has happened. Returns when a plugin's time to get healthy runs out.
    pub fn review(&mut self, tasks: &[Progress], now: Uptime) -> Option<Uptime> {
        let mut due = Vec::new();
        for plugin in &mut self.plugins {
            plugin.was_healthy |= self.context.plugins.is_healthy(&plugin.socket);
            let is_unproven = !plugin.was_healthy && tasks[plugin.at].is(TaskStatus::Running);
            plugin.unproven_since = is_unproven.then(|| plugin.unproven_since.unwrap_or(now));
            due.extend(plugin.unproven_since.map(|since| since + plugin.health_timeout));
        }
        if due.iter().any(|at| *at <= now) {
            self.failure.get_or_insert("the storage plugin did not get healthy within health_timeout; it must serve the socket in $CSI_ENDPOINT".into());
        }
        let waiting = match &*self.setup.borrow_and_update() {
            Setup::Failed(why) => Some(self.failure.get_or_insert(why.clone()).clone()),
            Setup::Waiting(why) => why.clone(),
            Setup::Ready => None,
        };
        let (kind, text) =
            if self.has_failed() { ("Setup Failure", self.failure.clone()) } else { ("Waiting", waiting) };
        if self.notice.as_ref().map(|event| (&*event.r#type, &event.display_message))
            != text.as_ref().map(|text| (kind, text))
        {
            self.notice = text.map(|display_message| EventReport {
                r#type: kind.into(),
                time: TimeOfDay::now().for_report(),
                display_message,
            });
        }
        due.into_iter().min()
    }

    pub fn annotate(&self, mut report: TaskReport) -> TaskReport {
        if let Some(notice) = &self.notice {
            // The events stay in the order in which they happened, even if the time of day has stepped back.
            let later = report.events.iter().rev().take_while(|event| event.time > notice.time).count();
            report.events.insert(report.events.len() - later, notice.clone());
        }
        report
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        // The agent may be stopping while the plugin runs on, so only a socket that nobody serves is removed.
        let dead = self
            .plugins
            .iter()
            .filter(|plugin| std::os::unix::net::UnixStream::connect(&plugin.socket).is_err());
        dead.for_each(|plugin| drop(std::fs::remove_file(&plugin.socket)));
    }
}
