//! Matches the allocations that run here to the server's list, and clears away those that are over.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    fs,
    path::PathBuf,
    sync::Arc,
};

use tokio::{sync::watch, task::JoinSet};
use tokio_util::sync::CancellationToken;
use unmoor_state::AllocId;

use super::{
    Context,
    alloc::{Orders, Runner},
    aside, disk,
};
use crate::{
    files::create_private_dir,
    protocol::{AllocReport, Assignment, ReportedStatus},
};

struct Entry {
    orders: watch::Sender<Orders>,
    ended: CancellationToken,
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

pub async fn run(context: Arc<Context>, mut lists: watch::Receiver<Option<Vec<Assignment>>>) -> Infallible {
    let mut roster = Roster {
        context: context.clone(),
        entries: BTreeMap::new(),
        runners: JoinSet::new(),
        listed: None,
        removing: BTreeSet::new(),
    };
    let saved = context.layout.saved_allocs().into_iter();
    roster
        .start_all(saved.filter_map(|id| Some((id, disk::read(&context.layout.orders(id))?))).collect(), &[]);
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
                Entry { orders: watch::Sender::new(orders.clone()), ended: CancellationToken::new() },
            );
        }
        for (id, orders) in new {
            let (entry, previous) = (
                &self.entries[&id],
                orders.spec.after.iter().chain(strays).filter_map(|id| self.entries.get(id)),
            );
            let runner = Runner::new(
                self.context.clone(),
                id,
                entry.orders.subscribe(),
                previous.map(|entry| entry.ended.clone()).collect(),
            );
            let ended = entry.ended.clone().drop_guard();
            self.runners.spawn(async move {
                runner.run().await;
                drop(ended);
            });
        }
    }

    async fn save(&self, id: AllocId, orders: &Orders) -> bool {
        let (layout, orders) = (&self.context.layout, orders.clone());
        let (dir, path) = (layout.alloc_state(id), layout.orders(id));
        aside(move || create_private_dir(&dir).and_then(|()| disk::write(&path, &orders)))
            .await
            .inspect_err(|error| tracing::error!(alloc = %id, %error, "cannot write to the data directory"))
            .is_ok()
    }

    /// The allocation's orders after that change, saved. `None` if they stay as they are.
    async fn revise(&self, id: AllocId, change: impl FnOnce(&mut Orders)) -> Option<(AllocId, Orders)> {
        let current = &self.entries[&id].orders;
        let mut orders = current.borrow().clone();
        change(&mut orders);
        if orders == *current.borrow() {
            return None;
        }
        self.save(id, &orders).await;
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
            // What never started has nothing to stop, and what cannot be recorded must not start.
            let client_status = match spec.map(|spec| Orders {
                job_id,
                spec,
                volumes,
                stop: false,
                no_shutdown_delay,
                is_confirmed: true,
            }) {
                None => ReportedStatus::Complete,
                Some(orders) if orders.is_safe() && self.save(id, &orders).await => {
                    new.push((id, orders));
                    continue;
                }
                Some(_) => ReportedStatus::Failed,
            };
            self.context.outbox.put(AllocReport {
                id,
                client_status,
                healthy: None,
                task_states: None,
                sequence: None,
            });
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

    /// An ended allocation is remembered while the server lists it, or it would be started again.
    fn retire(&mut self) {
        let Some(listed) = &self.listed else { return };
        let over =
            self.entries.extract_if(.., |id, entry| entry.ended.is_cancelled() && !listed.contains(id));
        let over: Vec<AllocId> = over.map(|(id, _)| id).collect();
        if over.is_empty() {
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
        let mut ended = disk::entries(&layout.allocs());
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
