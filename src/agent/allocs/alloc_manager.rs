//! Reconciles the allocations that run here with the server's list.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    io,
    sync::Arc,
};

use tokio::{sync::watch, task::JoinSet};
use tokio_util::sync::CancellationToken;
use unmoor_state::model::AllocId;

use super::{alloc_end::report_end, alloc_gc::AllocGc, alloc_runner::AllocRunner};
use crate::{
    agent::{
        context::Context,
        local_state::desired::DesiredAlloc,
        os::{blocking::run_blocking, disk},
        tasks::task_state::event_now,
    },
    config::files::create_private_dir,
    wire::protocol::{AllocReport, Assignment, ReportedStatus, TaskReport, TaskStatus},
};

struct Entry {
    desired: watch::Sender<DesiredAlloc>,
    /// Cancelled once the allocation's processes are gone.
    ended: CancellationToken,
    /// Cancelled once its mounts are gone too, and its end is in the outbox.
    reported: CancellationToken,
}

struct AllocManager {
    context: Arc<Context>,
    entries: BTreeMap<AllocId, Entry>,
    runners: JoinSet<()>,
    /// `None` until the server's first list has arrived.
    listed: Option<BTreeSet<AllocId>>,
    gc: AllocGc,
}

pub async fn run(
    context: Arc<Context>,
    saved: Vec<(AllocId, DesiredAlloc)>,
    mut assignments: watch::Receiver<Option<Vec<Assignment>>>,
) -> Infallible {
    let mut manager = AllocManager {
        context: context.clone(),
        entries: BTreeMap::new(),
        runners: JoinSet::new(),
        listed: None,
        gc: AllocGc::default(),
    };
    manager.start_all(saved, &[]);
    loop {
        tokio::select! {
            Ok(()) = assignments.changed() => {
                let list = assignments.borrow_and_update().clone();
                manager.reconcile(list.unwrap_or_default()).await;
            }
            Some(_) = manager.runners.join_next() => {}
            else => std::future::pending().await,
        }
        manager.remove_ended();
        manager.publish_unlisted();
    }
}

/// The report on an allocation that this node will not start.
fn setup_failure(id: AllocId, desired: &DesiredAlloc, reason: &str) -> AllocReport {
    let event = event_now("Setup Failure", reason.into());
    let state =
        TaskReport { state: TaskStatus::Dead, failed: true, events: vec![event], ..TaskReport::default() };
    let task_states = desired.spec.tasks.iter().map(|task| (task.name.clone(), state.clone())).collect();
    AllocReport {
        id,
        client_status: ReportedStatus::Failed,
        healthy: None,
        task_states: Some(task_states),
        sequence: None,
    }
}

/// A stop is final: a later assignment to run does not take it back.
fn updated(mut desired: DesiredAlloc, assignment: Assignment) -> DesiredAlloc {
    desired.is_confirmed = true;
    desired.no_shutdown_delay = assignment.no_shutdown_delay;
    match assignment.spec {
        Some(spec) if assignment.desired_status == "run" => desired.spec = spec,
        _ => desired.stop = true,
    }
    desired
}

impl AllocManager {
    /// All are entered before any starts, since one may have to wait for another.
    /// All wait for the `unlisted` ones: the server has forgotten those, and counts their capacity as free.
    fn start_all(&mut self, new: Vec<(AllocId, DesiredAlloc)>, unlisted: &[AllocId]) {
        for (id, desired) in &new {
            self.context.mounts.live.send_modify(|live| live.extend([*id]));
            self.entries.insert(
                *id,
                Entry {
                    desired: watch::Sender::new(desired.clone()),
                    ended: CancellationToken::new(),
                    reported: CancellationToken::new(),
                },
            );
        }
        for (id, desired) in new {
            let entry = &self.entries[&id];
            let previous = desired.spec.after.iter().chain(unlisted).filter_map(|id| self.entries.get(id));
            let previous = previous.chain(self.outgoing_plugins(&desired)).map(|entry| entry.ended.clone());
            let runner =
                AllocRunner::new(self.context.clone(), id, entry.desired.subscribe(), previous.collect());
            let context = self.context.clone();
            let ended = entry.ended.clone().drop_guard();
            let reported = entry.reported.clone().drop_guard();
            self.runners.spawn(async move {
                let last_report = runner.run().await;
                drop(ended);
                report_end(&context, last_report).await;
                drop(reported);
            });
        }
    }

    /// The allocations that run the same plugin and were told to stop, such as a lost one on a node that is back.
    /// Two instances of a plugin would work on the same state.
    fn outgoing_plugins(&self, desired: &DesiredAlloc) -> Vec<&Entry> {
        if desired.stop {
            return Vec::new();
        }
        let is_outgoing = |entry: &&Entry| {
            let other = entry.desired.borrow();
            other.stop && desired.shares_plugin_with(&other)
        };
        self.entries.values().filter(is_outgoing).collect()
    }

    async fn save(&self, id: AllocId, desired: &DesiredAlloc) -> io::Result<()> {
        if self.context.has_lost_directory() {
            return Err(io::Error::other("it was deleted"));
        }
        let layout = &self.context.layout;
        let desired = desired.clone();
        let dir = layout.alloc_state_dir(id);
        let path = layout.desired_file(id);
        run_blocking(move || create_private_dir(&dir).and_then(|()| disk::write(&path, &desired)))
            .await
            .inspect_err(|error| tracing::error!(alloc = %id, %error, "cannot write to the data directory"))
    }

    /// Saves the allocation's new desired state, if it differs, and adds it to `updates`.
    async fn update(&self, id: AllocId, desired: DesiredAlloc, updates: &mut Vec<(AllocId, DesiredAlloc)>) {
        if desired == *self.entries[&id].desired.borrow() {
            return;
        }
        // A stop must take effect even if it cannot be saved.
        let _ = self.save(id, &desired).await;
        updates.push((id, desired));
    }

    /// The whole list is saved before any of it takes effect: a plugin that is told to stop
    /// must see that its users were told so too.
    async fn reconcile(&mut self, list: Vec<Assignment>) {
        let listed: BTreeSet<AllocId> = list.iter().map(|assignment| assignment.id).collect();
        let mut new = Vec::new();
        let mut updates = Vec::new();
        for assignment in list {
            let id = assignment.id;
            if let Some(entry) = self.entries.get(&id) {
                let desired = updated(entry.desired.borrow().clone(), assignment);
                self.update(id, desired, &mut updates).await;
            } else if let Some(desired) = self.admit(assignment).await {
                new.push((id, desired));
            }
        }
        let unlisted: Vec<AllocId> = self.entries.keys().filter(|id| !listed.contains(id)).copied().collect();
        for id in &unlisted {
            let desired = DesiredAlloc { stop: true, ..self.entries[id].desired.borrow().clone() };
            self.update(*id, desired, &mut updates).await;
        }

        for (id, desired) in updates {
            self.entries[&id].desired.send_replace(desired);
        }
        self.start_all(new, &unlisted);
        for id in self.listed.iter().flatten() {
            if !listed.contains(id) && !self.entries.contains_key(id) {
                self.context.outbox.forget(*id);
            }
        }
        self.listed = Some(listed);
    }

    /// Saves an allocation that is new to this node. Returns `None` if it must not start.
    async fn admit(&self, assignment: Assignment) -> Option<DesiredAlloc> {
        let Assignment { id, job_id, desired_status, no_shutdown_delay, spec, volumes, .. } = assignment;
        let outbox = &self.context.outbox;
        // The allocation's end is already on its way to the server.
        if outbox.has_report(id) {
            return None;
        }
        let spec = match spec {
            Some(spec) if desired_status == "run" => spec,
            // What never started has nothing to stop.
            _ => {
                let client_status = ReportedStatus::Complete;
                outbox.put(AllocReport {
                    id,
                    client_status,
                    healthy: None,
                    task_states: None,
                    sequence: None,
                });
                return None;
            }
        };
        let desired =
            DesiredAlloc { job_id, spec, volumes, stop: false, no_shutdown_delay, is_confirmed: true };
        if !desired.has_safe_paths() {
            outbox.put(setup_failure(id, &desired, "It names a path outside of its directory"));
            return None;
        }
        // What cannot be recorded must not start.
        if let Err(error) = self.save(id, &desired).await {
            let reason = format!("Cannot write to the agent's data directory: {error}");
            outbox.put(setup_failure(id, &desired, &reason));
            return None;
        }
        Some(desired)
    }

    /// The server has no record of these that could hold up a drain, so the registration names them.
    fn publish_unlisted(&self) {
        let open = self.entries.iter().filter(|(_, entry)| !entry.reported.is_cancelled());
        let open: Vec<AllocId> = open.map(|(id, _)| *id).collect();
        self.context.open_allocs.send_replace(open.clone());
        let Some(listed) = &self.listed else { return };
        let unlisted: Vec<AllocId> = open.into_iter().filter(|id| !listed.contains(id)).collect();
        if *self.context.unlisted.borrow() != unlisted {
            self.context.unlisted.send_replace(unlisted);
        }
    }

    /// An ended allocation is remembered while the server lists it, or it would be started again.
    fn remove_ended(&mut self) {
        let Some(listed) = &self.listed else { return };
        let ended =
            self.entries.extract_if(.., |id, entry| entry.reported.is_cancelled() && !listed.contains(id));
        let ended: Vec<AllocId> = ended.map(|(id, _)| id).collect();
        if ended.is_empty() || self.context.has_lost_directory() {
            return;
        }
        for id in &ended {
            self.context.outbox.forget(*id);
        }
        self.gc.collect(&self.context, &ended, |id| self.entries.contains_key(&id));
    }
}
