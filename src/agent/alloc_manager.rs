//! Matches the allocations that run here to the server's list, and clears away those that are over.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    fs, io,
    path::PathBuf,
    sync::Arc,
};

use tokio::{sync::watch, task::JoinSet};
use tokio_util::sync::CancellationToken;
use unmoor_state::model::AllocId;

use super::{
    Context,
    alloc::{Orders, Runner, report_end},
    aside,
    clock::TimeOfDay,
    disk,
};
use crate::{
    config::files::create_private_dir,
    wire::protocol::{AllocReport, Assignment, EventReport, ReportedStatus, TaskReport, TaskStatus},
};

struct Entry {
    orders: watch::Sender<Orders>,
    /// Its processes are gone.
    ended: CancellationToken,
    /// Its mounts are gone too, and its end is in the outbox.
    reported: CancellationToken,
}

struct Roster {
    context: Arc<Context>,
    entries: BTreeMap<AllocId, Entry>,
    runners: JoinSet<()>,
    /// `None` until the server has been heard.
    listed: Option<BTreeSet<AllocId>>,
    /// Directories that are being removed. That changes their times, so they would pass for the newest.
    removing: BTreeSet<PathBuf>,
}

pub fn saved_orders(layout: &disk::Layout) -> io::Result<Vec<(AllocId, Orders)>> {
    let mut saved = Vec::new();
    for id in layout.saved_allocs()? {
        saved.extend(disk::try_read(&layout.orders(id))?.map(|orders| (id, orders)));
    }
    Ok(saved)
}

pub async fn run(
    context: Arc<Context>,
    saved: Vec<(AllocId, Orders)>,
    mut lists: watch::Receiver<Option<Vec<Assignment>>>,
) -> Infallible {
    let mut roster = Roster {
        context: context.clone(),
        entries: BTreeMap::new(),
        runners: JoinSet::new(),
        listed: None,
        removing: BTreeSet::new(),
    };
    roster.start_all(saved, &[]);
    loop {
        tokio::select! {
            Ok(()) = lists.changed() => {
                let list = lists.borrow_and_update().clone();
                roster.obey(list.unwrap_or_default()).await;
            }
            Some(_) = roster.runners.join_next() => {}
            else => std::future::pending().await,
        }
        roster.retire();
        roster.publish_unlisted();
    }
}

/// The report on an allocation that this node will not start.
fn refusal(id: AllocId, orders: &Orders, reason: &str) -> AllocReport {
    let event = EventReport {
        r#type: "Setup Failure".into(),
        time: TimeOfDay::now().for_report(),
        display_message: reason.into(),
    };
    let state =
        TaskReport { state: TaskStatus::Dead, failed: true, events: vec![event], ..TaskReport::default() };
    let task_states = orders.spec.tasks.iter().map(|task| (task.name.clone(), state.clone())).collect();
    AllocReport {
        id,
        client_status: ReportedStatus::Failed,
        healthy: None,
        task_states: Some(task_states),
        sequence: None,
    }
}

impl Roster {
    /// All are entered before any starts, since one may have to wait for another.
    /// All wait for the `strays`: the server has forgotten those, and counts their room as free.
    fn start_all(&mut self, new: Vec<(AllocId, Orders)>, strays: &[AllocId]) {
        for (id, orders) in &new {
            self.context.mounts.live.send_modify(|live| live.extend([*id]));
            self.entries.insert(
                *id,
                Entry {
                    orders: watch::Sender::new(orders.clone()),
                    ended: CancellationToken::new(),
                    reported: CancellationToken::new(),
                },
            );
        }
        for (id, orders) in new {
            let entry = &self.entries[&id];
            let previous = orders.spec.after.iter().chain(strays).filter_map(|id| self.entries.get(id));
            let previous = previous.chain(self.outgoing_plugins(&orders)).map(|entry| entry.ended.clone());
            let runner = Runner::new(self.context.clone(), id, entry.orders.subscribe(), previous.collect());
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
    fn outgoing_plugins(&self, orders: &Orders) -> Vec<&Entry> {
        if orders.stop {
            return Vec::new();
        }
        let is_outgoing = |entry: &&Entry| {
            let other = entry.orders.borrow();
            other.stop && orders.shares_plugin_with(&other)
        };
        self.entries.values().filter(is_outgoing).collect()
    }

    async fn save(&self, id: AllocId, orders: &Orders) -> io::Result<()> {
        if self.context.has_lost_directory() {
            return Err(io::Error::other("it was deleted"));
        }
        let (layout, orders) = (&self.context.layout, orders.clone());
        let (dir, path) = (layout.alloc_state(id), layout.orders(id));
        aside(move || create_private_dir(&dir).and_then(|()| disk::write(&path, &orders)))
            .await
            .inspect_err(|error| tracing::error!(alloc = %id, %error, "cannot write to the data directory"))
    }

    /// The allocation's orders after that change, saved. `None` if they stay as they are.
    async fn revise(&self, id: AllocId, change: impl FnOnce(&mut Orders)) -> Option<(AllocId, Orders)> {
        let current = &self.entries[&id].orders;
        let mut orders = current.borrow().clone();
        change(&mut orders);
        if orders == *current.borrow() {
            return None;
        }
        // A stop must take effect even if it cannot be saved.
        let _ = self.save(id, &orders).await;
        Some((id, orders))
    }

    /// The whole list is saved before any of it takes effect: a plugin that is told to stop
    /// must see that its users were told so too.
    async fn obey(&mut self, list: Vec<Assignment>) {
        let listed: BTreeSet<AllocId> = list.iter().map(|assignment| assignment.id).collect();
        let (mut new, mut revised) = (Vec::new(), Vec::new());
        for Assignment { id, job_id, desired_status, no_shutdown_delay, spec, volumes, .. } in list {
            let spec = spec.filter(|_| desired_status == "run");
            if self.entries.contains_key(&id) {
                let change = |orders: &mut Orders| {
                    (orders.is_confirmed, orders.no_shutdown_delay) = (true, no_shutdown_delay);
                    match spec {
                        Some(spec) => orders.spec = spec,
                        None => orders.stop = true,
                    }
                };
                revised.extend(self.revise(id, change).await);
                continue;
            }
            // Its end is on its way to the server, so it must not start after all.
            if self.context.outbox.has_report_on(id) {
                continue;
            }
            // What never started has nothing to stop.
            let Some(spec) = spec else {
                let client_status = ReportedStatus::Complete;
                self.context.outbox.put(AllocReport {
                    id,
                    client_status,
                    healthy: None,
                    task_states: None,
                    sequence: None,
                });
                continue;
            };
            let orders = Orders { job_id, spec, volumes, stop: false, no_shutdown_delay, is_confirmed: true };
            if !orders.is_safe() {
                self.context.outbox.put(refusal(id, &orders, "It names a path outside of its directory"));
                continue;
            }
            // What cannot be recorded must not start.
            match self.save(id, &orders).await {
                Ok(()) => new.push((id, orders)),
                Err(error) => {
                    let reason = format!("Cannot write to the agent's data directory: {error}");
                    self.context.outbox.put(refusal(id, &orders, &reason));
                }
            }
        }
        let strays: Vec<AllocId> = self.entries.keys().filter(|id| !listed.contains(id)).copied().collect();
        for id in &strays {
            revised.extend(self.revise(*id, |orders| orders.stop = true).await);
        }
        for (id, orders) in revised {
            self.entries[&id].orders.send_replace(orders);
        }
        self.start_all(new, &strays);
        let dropped =
            self.listed.iter().flatten().filter(|id| !listed.contains(id) && !self.entries.contains_key(id));
        dropped.for_each(|id| self.context.outbox.forget(*id));
        self.listed = Some(listed);
    }

    /// The server has no record of these that could hold up a drain, so the registration names them.
    fn publish_unlisted(&self) {
        let Some(listed) = &self.listed else { return };
        let open = self.entries.iter().filter(|(_, entry)| !entry.reported.is_cancelled());
        let unlisted: Vec<AllocId> = open.map(|(id, _)| *id).filter(|id| !listed.contains(id)).collect();
        if *self.context.unlisted.borrow() != unlisted {
            self.context.unlisted.send_replace(unlisted);
        }
    }

    /// An ended allocation is remembered while the server lists it, or it would be started again.
    fn retire(&mut self) {
        let Some(listed) = &self.listed else { return };
        let over =
            self.entries.extract_if(.., |id, entry| entry.reported.is_cancelled() && !listed.contains(id));
        let over: Vec<AllocId> = over.map(|(id, _)| id).collect();
        if over.is_empty() || self.context.has_lost_directory() {
            return;
        }
        let layout = &self.context.layout;
        let mut doomed = Vec::new();
        for id in over {
            self.context.outbox.forget(id);
            doomed.push(layout.alloc_state(id));
            // Marks when it ended. Without that, it is merely removed out of turn.
            let _ = fs::File::open(layout.alloc(id))
                .and_then(|dir| dir.set_modified(std::time::SystemTime::now()));
        }
        let mut ended = disk::try_entries(&layout.allocs()).unwrap_or_default();
        self.removing.retain(|dir| dir.exists());
        ended.retain(|dir| !self.removing.contains(dir));
        ended.retain(|dir| disk::alloc_named_by(dir).is_some_and(|id| !self.entries.contains_key(&id)));
        ended.sort_by_cached_key(|dir| {
            std::cmp::Reverse(dir.metadata().and_then(|metadata| metadata.modified()).ok())
        });
        doomed.extend(ended.into_iter().skip(self.context.config.keep_ended_allocs));
        self.removing.extend(doomed.iter().cloned());
        tokio::task::spawn_blocking(move || {
            for dir in doomed.iter().filter(|dir| dir.exists()) {
                let _ = fs::remove_dir_all(dir)
                    .inspect_err(|error| tracing::warn!(%error, "cannot remove {}", dir.display()));
            }
        });
    }
}
