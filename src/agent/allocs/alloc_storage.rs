//! What storage means for one allocation: the volumes that it needs, and the plugins that it runs.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::{sync::watch, task::JoinSet};
use unmoor_state::model::{AllocId, PluginInstance};

use crate::{
    agent::{
        context::Context,
        local_state::desired::DesiredAlloc,
        os::clock::Uptime,
        tasks::task_state::{TaskState, event_now, insert_event},
        volumes::{
            plugins::PluginSource,
            volume_setup::{self, VolumeSetup},
        },
    },
    csi::Client,
    wire::protocol::{EventReport, TaskReport, TaskStatus, plugin_kind},
};

/// A plugin that is told to stop runs on for up to this long, to undo the mounts of work that is stopping too.
const MAX_STOP_DELAY: Duration = Duration::from_secs(120);
const UNMOUNT_CHECK: Duration = Duration::from_millis(50);
const PLUGIN_NOT_HEALTHY: &str =
    "the storage plugin did not get healthy within health_timeout; it must serve the socket in $CSI_ENDPOINT";

struct PluginTask {
    /// Among the tasks of the allocation.
    index: usize,
    id: String,
    socket: String,
    health_timeout: Duration,
    /// When it was first seen running, until it has been healthy.
    unhealthy_since: Option<Uptime>,
    was_healthy: bool,
}

pub struct AllocStorage {
    context: Arc<Context>,
    setup: watch::Receiver<VolumeSetup>,
    plugins: Vec<PluginTask>,
    probes: watch::Receiver<BTreeMap<String, (PluginInstance, Client)>>,
    failure: Option<String>,
    /// What to show among the tasks' events.
    event: Option<EventReport>,
    _background: JoinSet<()>,
}

impl AllocStorage {
    pub fn start(context: &Arc<Context>, alloc: AllocId, desired: &DesiredAlloc) -> Self {
        let mut background = JoinSet::new();
        let mut plugins = Vec::new();
        let is_ready = volume_setup::are_mounted(context, alloc, desired);
        let (sender, setup) =
            watch::channel(if is_ready { VolumeSetup::Ready } else { VolumeSetup::Waiting(None) });
        if !is_ready {
            background.spawn(volume_setup::mount_all(context.clone(), alloc, desired.clone(), sender));
        }
        for (index, task) in desired.spec.tasks.iter().enumerate() {
            let Some(rule) = &task.plugin else { continue };
            let Some(kind) = plugin_kind(&rule.r#type) else { continue };
            let socket = context.layout.plugin_socket(alloc, &task.name).to_string_lossy().into_owned();
            let context = context.clone();
            let source =
                PluginSource { id: rule.id.clone(), kind, socket: socket.clone(), alloc: Some(alloc) };
            background.spawn(async move { match context.plugins.watch(source).await {} });
            plugins.push(PluginTask {
                index,
                id: rule.id.clone(),
                socket,
                health_timeout: rule.health_timeout.get(),
                unhealthy_since: None,
                was_healthy: false,
            });
        }
        let probes = context.plugins.known.subscribe();
        Self {
            context: context.clone(),
            setup,
            plugins,
            probes,
            failure: None,
            event: None,
            _background: background,
        }
    }

    pub async fn changed(&mut self) {
        tokio::select! {
            Ok(()) = self.setup.changed() => {}
            Ok(()) = self.probes.changed(), if !self.plugins.is_empty() => {}
            else => std::future::pending().await,
        }
    }

    pub fn is_ready(&self) -> bool {
        *self.setup.borrow() == VolumeSetup::Ready
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn plugins_are_healthy(&self) -> bool {
        self.plugins.iter().all(|plugin| self.context.plugins.is_healthy(&plugin.socket))
    }

    /// When to ask again, if a stop that was asked for at `since` has to wait.
    pub fn postpones_stop(&self, since: Uptime, now: Uptime) -> Option<Uptime> {
        if since + MAX_STOP_DELAY <= now {
            return None;
        }
        let is_needed = self.plugins.iter().any(|plugin| self.context.has_pending_unmount(&plugin.id));
        is_needed.then_some(now + UNMOUNT_CHECK)
    }

    /// Updates the failure and the event to show. Returns when a plugin's `health_timeout` next runs out.
    pub fn update(&mut self, tasks: &[TaskState], now: Uptime) -> Option<Uptime> {
        let deadline = self.plugin_health_deadline(tasks, now);
        if deadline.is_some_and(|at| at <= now) {
            self.failure.get_or_insert_with(|| PLUGIN_NOT_HEALTHY.into());
        }
        let setup = self.setup.borrow_and_update().clone();
        if let VolumeSetup::Failed(reason) = &setup {
            self.failure.get_or_insert_with(|| reason.clone());
        }
        if let Some(failure) = self.failure.clone() {
            self.show("Setup Failure", failure);
        } else if let VolumeSetup::Waiting(Some(reason)) = setup {
            self.show("Waiting", reason);
        } else {
            self.event = None;
        }
        deadline
    }

    fn plugin_health_deadline(&mut self, tasks: &[TaskState], now: Uptime) -> Option<Uptime> {
        let mut deadlines = Vec::new();
        for plugin in &mut self.plugins {
            plugin.was_healthy |= self.context.plugins.is_healthy(&plugin.socket);
            if plugin.was_healthy || !tasks[plugin.index].is(TaskStatus::Running) {
                plugin.unhealthy_since = None;
                continue;
            }
            deadlines.push(*plugin.unhealthy_since.get_or_insert(now) + plugin.health_timeout);
        }
        deadlines.into_iter().min()
    }

    /// An event that is already shown keeps its time.
    fn show(&mut self, kind: &str, message: String) {
        let is_shown =
            self.event.as_ref().is_some_and(|event| event.r#type == kind && event.display_message == message);
        if !is_shown {
            self.event = Some(event_now(kind, message));
        }
    }

    pub fn annotate(&self, mut report: TaskReport) -> TaskReport {
        if let Some(event) = &self.event {
            insert_event(&mut report, event.clone());
        }
        report
    }
}

impl Drop for AllocStorage {
    fn drop(&mut self) {
        // The agent may be stopping while the plugin runs on, so only a socket that nobody serves is removed.
        for plugin in &self.plugins {
            if std::os::unix::net::UnixStream::connect(&plugin.socket).is_err() {
                let _ = std::fs::remove_file(&plugin.socket);
            }
        }
    }
}
