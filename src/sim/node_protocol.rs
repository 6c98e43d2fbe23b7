//! A simulated node's side of the node protocol: heartbeats, reports and the list of allocations.

use super::node::SimNode;
use super::{
    alloc::AllocHandle,
    event::{Event, SimAlloc},
    server_api::{Assignment, RequestError, ServerApi},
    world::RETRY_INTERVAL,
};
use std::{collections::BTreeSet, rc::Rc, time::Duration};
use tokio::time::sleep;
use unmoor_actors::Contact;
use unmoor_state::{
    liveness::AllocUpdate,
    model::{NodeStatus, StopReason},
};

impl SimNode {
    pub(super) async fn stay_connected(self: Rc<Self>) {
        loop {
            let (api, killed) = self.world.reach_server().await;
            let cut = self.connection();
            if !self.is_disconnected() {
                tokio::select! { biased; () = cut.cancelled() => {}, () = killed.cancelled() => {}, _ = self.run_connection(&api) => {} }
            }
            self.unwatched_since.set(self.unwatched_since.get().or(Some(self.world.now())));
            sleep(self.world.jitter(RETRY_INTERVAL)).await;
        }
    }

    /// Runs the node protocol over one connection, until a request fails.
    async fn run_connection(self: &Rc<Self>, api: &Rc<dyn ServerApi>) -> Result<(), RequestError> {
        let contact = self.heartbeat(&**api).await?;
        self.sweep_mounts(|alloc| {
            self.handles.borrow().get(&alloc.id).is_none_or(|handle| handle.has_ended.get())
        });
        self.report_on_all();
        tokio::select! {
            biased;
            failed = self.keep_heartbeating(&**api, contact) => failed,
            failed = self.follow(&**api) => failed,
            () = self.report(&**api) => Ok(()),
            failed = self.serve_calls(api), if self.world.has_volumes => failed,
        }
    }

    async fn heartbeat(&self, api: &dyn ServerApi) -> Result<Contact, RequestError> {
        let sent_at = self.world.now();
        self.world.network_delay().await;
        if self.was_disconnected.get() {
            self.world.record(Event::ReachedServer(self.number));
        }
        let contact = self.contact(api).await?;
        self.world.network_delay().await;
        let previous = self.lease.replace(Some(sent_at));
        if self.was_disconnected.take() {
            let silent_for = self.world.now() - previous.unwrap_or_default();
            self.world.record(Event::Reconnected { node: self.number, silent_for });
        }
        Ok(contact)
    }

    /// Registers if the server lacks something that only a registration says, and otherwise sends a heartbeat.
    async fn contact(&self, api: &dyn ServerApi) -> Result<Contact, RequestError> {
        if self.lease.get().is_some() && !self.must_register_at_once() {
            match api.heartbeat(self.id).await {
                Err(RequestError::Refused) => self.mark_all_unlisted(),
                Ok(_) if self.has_registered_unlisted.get() && self.unlisted.borrow().is_empty() => {}
                Ok(_) if self.has_unregistered_change() => {}
                outcome => return outcome,
            }
        }
        let has_unlisted = !self.unlisted.borrow().is_empty();
        self.has_registered_unlisted.update(|before| before || has_unlisted);
        let changes = self.changes.get();
        let contact = api.register(self.id, self.profile()).await?;
        self.has_registered_unlisted.set(has_unlisted);
        self.registered_changes.set(changes);
        Ok(contact)
    }

    /// A node that has no work, as after a reboot, need not first learn whether the server has forgotten any.
    fn must_register_at_once(&self) -> bool {
        self.has_unregistered_change() && self.handles.borrow().values().all(|handle| handle.has_ended.get())
    }

    /// The server has forgotten the node, and so all of its work.
    fn mark_all_unlisted(&self) {
        let handles = self.handles.borrow();
        let open = handles.values().filter(|handle| !handle.has_ended.get());
        self.unlisted.replace(open.map(|handle| handle.alloc.id).collect());
    }

    async fn keep_heartbeating(&self, api: &dyn ServerApi, mut contact: Contact) -> Result<(), RequestError> {
        // Nodes that join together must not beat in step ever after.
        let mut share = self.world.rng.borrow_mut().f64();
        loop {
            if contact.status == NodeStatus::Initializing {
                self.report_on_all();
                self.has_updates.notify_one();
            }
            let lease_of =
                |handle: &Rc<AllocHandle>| self.world.jobs[handle.alloc.job].1.stop_on_client_after;
            let period = self
                .handles
                .borrow()
                .values()
                .filter_map(lease_of)
                .map(|span| span / 3)
                .fold(contact.ttl / 2, Duration::min);
            let _ = tokio::time::timeout(
                period.mul_f64(std::mem::replace(&mut share, 1.0)),
                self.needs_heartbeat.notified(),
            )
            .await;
            contact = self.heartbeat(api).await?;
        }
    }

    /// The unsent updates under a new sequence number, and what the server's acknowledgement of each would mean.
    fn next_report(&self) -> (Vec<AllocUpdate>, Vec<Option<Event>>) {
        self.sequence.update(|sequence| sequence + 1);
        let handles = self.handles.borrow();
        self.unsent.borrow().iter().filter_map(|id| handles.get(id)?.update(self.sequence.get())).unzip()
    }

    /// Leaves a report with the network, which delivers it whatever has become of the node by then.
    fn send_late(&self, updates: Vec<AllocUpdate>, delay: Duration) {
        let number = self.number;
        let id = self.id;
        self.world.spawn_episode(|world| async move {
            sleep(delay).await;
            let Some((api, killed)) = world.running_server() else { return };
            world.record(Event::ReachedServer(number));
            killed.run_until_cancelled(api.report(id, updates)).await;
        });
    }

    async fn report(&self, api: &dyn ServerApi) {
        loop {
            if let Some(delay) = self.world.report_delay() {
                self.send_late(self.next_report().0, delay);
                // Either the request times out and a newer report follows it, or the network repeats it.
                if self.world.chance(0.5) {
                    sleep(RETRY_INTERVAL).await;
                }
            }
            let (updates, on_ack) = self.next_report();
            self.unsent.take();
            self.world.network_delay().await;
            while api.report(self.id, updates.clone()).await.is_err() {
                sleep(self.world.jitter(RETRY_INTERVAL)).await;
            }
            drop(updates);
            self.tasks.reap();
            self.world.network_delay().await;
            for event in on_ack.into_iter().flatten() {
                self.world.record(event);
            }
            self.has_updates.notified().await;
        }
    }

    async fn follow(self: &Rc<Self>, api: &dyn ServerApi) -> Result<(), RequestError> {
        let mut index = 0;
        loop {
            self.world.network_delay().await;
            let (assignments, next) = api.assignments(self.id, index).await?;
            self.world.network_delay().await;
            let lag = self.unwatched_since.take().map_or(Duration::ZERO, |since| self.world.now() - since);
            self.reconcile(&assignments, lag);
            index = next;
        }
    }

    fn reconcile(self: &Rc<Self>, assignments: &[Assignment], lag: Duration) {
        let stop_once = |handle: &Rc<AllocHandle>, reason| {
            if !handle.is_told_to_stop.get() {
                self.world.record(Event::StopReceived { alloc: handle.alloc, reason, lag });
                self.stop(handle);
            }
        };
        let listed = assignments.iter().map(|assignment| assignment.id).collect::<BTreeSet<_>>();
        let mut handles = self.handles.borrow_mut();
        handles.retain(|id, handle| listed.contains(id) || !handle.has_ended.get());
        let dropped: Vec<Rc<AllocHandle>> =
            handles.values().filter(|handle| !listed.contains(&handle.alloc.id)).cloned().collect();
        for handle in &dropped {
            stop_once(handle, StopReason::Lost);
        }
        let mut new = Vec::new();
        for assignment in assignments {
            let Some(&job) = self.world.job_numbers.get(&assignment.job) else { continue };
            let handle = handles.entry(assignment.id).or_insert_with(|| {
                new.push(assignment);
                AllocHandle::new(SimAlloc {
                    id: assignment.id,
                    node: self.number,
                    job,
                    index: assignment.index,
                })
            });
            if let Some(reason) = assignment.stop {
                stop_once(handle, reason);
            }
        }
        for assignment in new {
            let previous = assignment.after.and_then(|id| handles.get(&id)).into_iter().chain(&dropped);
            self.tasks
                .spawn(self.clone().run_alloc(handles[&assignment.id].clone(), previous.cloned().collect()));
        }
    }
}
