//! Follows a Nomad cluster, and tells the engine of each change.

mod details;
mod events;
mod follow;
mod job;
mod observations;
#[cfg(test)]
mod tests;
mod view;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime},
};

pub use details::Described;
use follow::{Follower, ListingRequest};
pub use job::{Job, Kind, volume_id};
pub use observations::{node as observe_node, unfinished_move};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::task::AbortOnDropHandle;
use unmoor_state::model::{JobKey, VolumeKey};
pub use view::{Claim, View};

use super::{api::Nomad, seen, variables::Handover};
use crate::{
    api::{Error, attach::Observation},
    client::ClientError,
    engine::Engine,
};

pub struct Cluster {
    pub nomad: Nomad,
    shared: Mutex<Shared>,
    /// Signalled after each change of the view.
    changed: watch::Sender<()>,
    listing_requests: mpsc::UnboundedSender<ListingRequest>,
    /// One reading of the volumes at a time, so that an older one cannot replace a newer one.
    reading_volumes: tokio::sync::Mutex<()>,
    /// Held while details are read, so that no listing undoes that.
    described: tokio::sync::Mutex<Described>,
}

/// The view and the engine are under one lock, so that observations reach the engine in order.
#[derive(Default)]
struct Shared {
    view: View,
    engine: Option<Engine>,
    outage: Option<Outage>,
    /// Grows with each change in Nomad. Reading something again that has not changed leaves it alone.
    revision: u64,
}

/// Nomad cannot be followed, so the view may be out of date.
#[derive(Clone)]
pub struct Outage {
    pub why: String,
    pub since: SystemTime,
}

impl Shared {
    fn tell(&self, observations: impl IntoIterator<Item = Observation>) {
        let Some(engine) = &self.engine else { return };
        for observation in observations {
            // The engine has ended, or waits for the next listing, and says so itself.
            let _ = engine.observe(observation);
        }
    }

    fn tell_of_job(&self, job: &JobKey) {
        self.tell(self.view.observe_groups(job));
        self.tell(self.view.allocs_of(job).map(|alloc| self.view.observe_alloc(&alloc.id)));
    }

    /// The engine keeps the drain of a node that a listing merely lacks, so it is told of each one that has been purged.
    fn listing_for(&self, engine: &Engine) -> Vec<Observation> {
        let mut listing = self.view.everything();
        let known = engine.nodes().unwrap_or_default();
        let purged = known.iter().filter(|node| !self.view.nodes.contains_key(&node.id));
        listing.extend(purged.map(|node| Observation::node_gone(&node.id)));
        listing
    }

    /// The listing takes its place among the observations now, and the future waits until the engine has it.
    fn sync(&self) -> impl Future<Output = Result<(), Error>> + use<> {
        let syncing = self.engine.as_ref().map(|engine| engine.sync(self.listing_for(engine)));
        async move {
            match syncing {
                Some(syncing) => syncing.await,
                None => Ok(()),
            }
        }
    }
}

impl Cluster {
    /// Returns once the cluster has been listed. It is followed until the handle is dropped.
    pub async fn follow(nomad: Nomad) -> Result<(Arc<Self>, AbortOnDropHandle<()>), Error> {
        let (listing_requests, requests) = mpsc::unbounded_channel();
        let cluster = Arc::new(Self {
            nomad,
            shared: Mutex::default(),
            changed: watch::Sender::new(()),
            listing_requests,
            reading_volumes: tokio::sync::Mutex::default(),
            described: tokio::sync::Mutex::default(),
        });
        let (request, listed) = oneshot::channel();
        let follower = Follower { cluster: cluster.clone(), requests, waiting: Some(request) };
        let following = AbortOnDropHandle::new(tokio::spawn(follower.run()));
        listed.await.map_err(|_| no_longer_followed())??;
        Ok((cluster, following))
    }

    /// Returns once the view holds all that Nomad had stored before this call.
    pub async fn list_again(&self) -> Result<(), Error> {
        let (request, listed) = oneshot::channel();
        self.listing_requests.send(request).map_err(|_| no_longer_followed())?;
        Ok(listed.await.map_err(|_| no_longer_followed())??)
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn read<T>(&self, read: impl FnOnce(&View) -> T) -> T {
        read(&self.lock().view)
    }

    fn change<T>(&self, change: impl FnOnce(&mut Shared) -> T) -> T {
        let result = change(&mut self.lock());
        self.changed.send_replace(());
        result
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// Returns whether the condition came true in time.
    pub async fn wait_until(&self, limit: Duration, condition: impl Fn(&View) -> bool) -> bool {
        let mut changes = self.changes();
        let wait = async {
            while !self.read(&condition) {
                // The sender is in `self`, so this cannot fail.
                let _ = changes.changed().await;
            }
        };
        tokio::time::timeout(limit, wait).await.is_ok()
    }

    pub fn revision(&self) -> u64 {
        self.lock().revision
    }

    pub fn outage(&self) -> Option<Outage> {
        self.lock().outage.clone()
    }

    /// From now on, this engine gets the observations. While Nomad is away, it gets its sync later.
    pub async fn feed(&self, engine: &Engine, handovers: Vec<Handover>) -> Result<(), Error> {
        let syncing = self.change(|shared| {
            shared.engine = Some(engine.clone());
            shared.view.handovers = handovers;
            shared.outage.is_none().then(|| shared.sync())
        });
        match syncing {
            Some(syncing) => syncing.await,
            None => Ok(()),
        }
    }

    pub fn stop_feeding(&self) {
        let engine = self.lock().engine.take();
        drop(engine);
    }

    fn mark_broken(&self, error: &ClientError) {
        let mut shared = self.lock();
        let since = shared.outage.as_ref().map_or_else(SystemTime::now, |outage| outage.since);
        if shared.outage.replace(Outage { why: error.to_string(), since }).is_none() {
            shared.revision += 1;
            tracing::warn!("nothing moves until Nomad can be followed again: {error}");
        }
        if let Some(engine) = &shared.engine {
            // An engine that has ended needs no feed.
            let _ = engine.feed_broken();
        }
    }

    /// Puts a listing of nodes, jobs and allocations in place of the view.
    async fn replace(&self, mut listing: View) -> Result<(), ClientError> {
        let described = self.described.lock().await;
        self.complete(&mut listing.nodes, &described).await?;
        let syncing = self.change(|shared| {
            let old = mem::take(&mut shared.view);
            for (id, node) in &mut listing.nodes {
                if let Some(old) = old.nodes.get(id) {
                    node.follow_on(old);
                }
            }
            listing.volumes = old.volumes;
            listing.handovers = old.handovers;
            listing.unplaced = old.unplaced;
            listing.room_epoch = old.room_epoch + 1;
            shared.view = listing;
            shared.outage = None;
            shared.revision += 1;
            shared.sync()
        });
        drop(described);
        if let Err(error) = syncing.await {
            tracing::debug!("the engine did not take a listing: {error}");
        }
        Ok(())
    }

    fn put_node(&self, mut node: seen::Node) {
        self.change(|shared| {
            let old = shared.view.nodes.get(&node.id);
            if old.is_some_and(|old| old.modify_index >= node.modify_index) {
                return;
            }
            if let Some(old) = old {
                node.follow_on(old);
            }
            let has_new_status = old.is_some_and(|old| old.status != node.status);
            if old.is_some_and(seen::Node::takes_work) {
                shared.view.room_epoch += 1;
            }
            let id = node.id.clone();
            shared.tell([observe_node(&node)]);
            shared.view.nodes.insert(id.clone(), node);
            shared.revision += 1;
            if has_new_status {
                shared.tell(shared.view.allocs_on(&id).map(|alloc| shared.view.observe_alloc(&alloc.id)));
            }
        });
    }

    pub fn remove_node(&self, id: &str) {
        self.change(|shared| {
            shared.view.nodes.remove(id);
            shared.revision += 1;
            shared.view.room_epoch += 1;
            shared.tell(shared.view.allocs_on(id).map(|alloc| shared.view.observe_alloc(&alloc.id)));
            shared.tell([Observation::node_gone(id)]);
        });
    }

    fn put_allocs(&self, mut allocs: Vec<seen::Alloc>) {
        // Nomad made these changes in one step, and the engine must never see the good news of it alone.
        allocs.sort_by_key(|alloc| alloc.health() == Some(true) && !alloc.is_stopping());
        self.change(|shared| {
            for alloc in allocs {
                let id = alloc.id.clone();
                shared.view.put_alloc(alloc);
                shared.revision += 1;
                shared.tell([shared.view.observe_alloc(&id)]);
            }
        });
    }

    /// Reads the job as it is now. `None` if it has been purged.
    pub async fn read_job(&self, key: &JobKey) -> Result<Option<Arc<Job>>, ClientError> {
        let json = self.nomad.find_job(key).await?;
        let job = json.map(Job::parse).transpose()?.map(Arc::new);
        self.change(|shared| {
            let known = shared.view.jobs.get(key).map_or(0, |known| known.seen.job_modify_index);
            if job.as_ref().is_some_and(|job| job.seen.job_modify_index > known) {
                shared.revision += 1;
            }
            match &job {
                Some(job) if job.seen.job_modify_index < known => return,
                Some(job) => shared.view.put_job(job.clone()),
                None => drop(shared.view.jobs.remove(key)),
            }
            shared.tell_of_job(key);
        });
        Ok(job)
    }

    /// Reads the volumes as they are now, and returns their index.
    pub async fn read_volumes(&self) -> Result<u64, ClientError> {
        let _reading = self.reading_volumes.lock().await;
        let (stubs, index) = self.nomad.list::<seen::Volume>("volumes", &[("type", "csi")]).await?;
        let listed: BTreeSet<VolumeKey> = stubs.iter().map(seen::Volume::key).collect();
        // Whether a volume is schedulable follows its plugin's health, with no change of its own index.
        let is_known = |stub: &seen::Volume, view: &View| {
            let known = view.volumes.get(&stub.key());
            known.is_some_and(|known| {
                known.modify_index == stub.modify_index && known.schedulable == stub.schedulable
            })
        };
        let (claimed, mut changed): (Vec<_>, Vec<_>) = self.read(|view| {
            stubs.into_iter().filter(|stub| !is_known(stub, view)).partition(seen::Volume::is_claimed)
        });
        let keys = claimed.into_iter().map(|stub| (stub.namespace, stub.id)).collect();
        changed.extend(self.nomad.find_each::<seen::Volume>(&["volume", "csi"], keys).await?);

        let mut updates: BTreeMap<VolumeKey, Option<seen::Volume>> =
            changed.into_iter().map(|volume| (volume.key(), Some(volume))).collect();
        self.change(|shared| {
            updates.extend(
                shared.view.volumes.keys().filter(|key| !listed.contains(key)).map(|key| (key.clone(), None)),
            );
            for (key, volume) in updates {
                put_volume(shared, key, volume);
            }
        });
        Ok(index)
    }

    pub fn set_handovers(&self, handovers: Vec<Handover>) {
        self.change(|shared| {
            let old = mem::replace(&mut shared.view.handovers, handovers);
            for handover in old.iter().chain(&shared.view.handovers) {
                shared.tell_of_job(&handover.job);
                shared.tell([shared.view.observe_alloc(&handover.alloc)]);
            }
        });
    }

    /// Changes which moves are waiting for Nomad to place a replacement.
    pub fn edit_unplaced(&self, edit: impl FnOnce(&mut BTreeSet<String>)) {
        self.change(|shared| edit(&mut shared.view.unplaced));
    }
}

fn put_volume(shared: &mut Shared, key: VolumeKey, volume: Option<seen::Volume>) {
    shared.revision += 1;
    let before = shared.view.observe_attachments(&key);
    match volume {
        Some(volume) => shared.view.volumes.insert(key.clone(), volume),
        None => shared.view.volumes.remove(&key),
    };
    let after = shared.view.observe_attachments(&key);
    let detached = before.into_keys().filter(|node| !after.contains_key(node));
    shared.tell(detached.map(|node| Observation::attachment_gone(volume_id(&key), node)));
    shared.tell(after.into_values());
}

fn no_longer_followed() -> Error {
    Error::unavailable("the cluster is no longer being followed")
}
