//! The life of one allocation on a simulated node.

use std::{cell::Cell, rc::Rc, time::Duration};

use tokio::time::sleep;
use unmoor_state::{liveness::AllocUpdate, model::ClientStatus};

use super::{
    event::{End, Event, SimAlloc},
    node::SimNode,
    scenario::{Jobs, Kind},
    world::RETRY_INTERVAL,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Health {
    Unknown,
    Healthy,
    Unhealthy,
}

/// The node's record of one allocation, kept for as long as the server lists it.
pub struct AllocHandle {
    pub alloc: SimAlloc,
    pub is_told_to_stop: Cell<bool>,
    pub has_ended: Cell<bool>,
    must_crash: Cell<bool>,
    /// The allocation is healthy and has no Tokio task, which is what lets a million allocations fit in memory.
    is_parked: Cell<bool>,
    /// How often the node had been disconnected when the allocation started.
    disconnects_at_start: Cell<u32>,
    status: Cell<Option<(ClientStatus, Health)>>,
    has_finished: Cell<bool>,
}

impl AllocHandle {
    pub fn new(alloc: SimAlloc) -> Rc<Self> {
        Rc::new(Self {
            alloc,
            is_told_to_stop: Cell::default(),
            has_ended: Cell::default(),
            must_crash: Cell::default(),
            is_parked: Cell::default(),
            disconnects_at_start: Cell::default(),
            status: Cell::default(),
            has_finished: Cell::default(),
        })
    }

    /// The update to send for this allocation, and what the server's acknowledgement of that would mean.
    pub fn update(&self, sequence: u64) -> Option<(AllocUpdate, Option<Event>)> {
        let (status, health) = self.status.get()?;
        let healthy = match health {
            Health::Unknown => None,
            Health::Healthy => Some(true),
            Health::Unhealthy => Some(false),
        };
        let alloc = self.alloc;
        let on_ack = match (status, healthy) {
            _ if self.has_finished.get() => Some(Event::FinishAcknowledged(alloc)),
            (ClientStatus::Lost, _) => Some(Event::HealthAcknowledged { alloc, is_healthy: false }),
            (_, Some(is_healthy)) => Some(Event::HealthAcknowledged { alloc, is_healthy }),
            (_, None) => None,
        };
        Some((AllocUpdate { id: alloc.id, status, healthy, tasks: None, sequence: Some(sequence) }, on_ack))
    }

    /// `Unknown` unless the allocation is running and has not been told to stop.
    pub fn health(&self) -> Health {
        match self.status.get() {
            Some((ClientStatus::Running, health)) if !self.is_told_to_stop.get() => health,
            _ => Health::Unknown,
        }
    }
}

impl SimNode {
    fn set_flag(&self, flag: &Cell<bool>) {
        flag.set(true);
        self.flag_raised.notify_waiters();
    }

    async fn wait_for(&self, flag: &Cell<bool>) {
        while !flag.get() {
            self.flag_raised.notified().await;
        }
    }

    pub(super) fn stop(self: &Rc<Self>, handle: &Rc<AllocHandle>) {
        self.set_flag(&handle.is_told_to_stop);
        self.unpark(handle, End::Stopped);
    }

    pub(super) fn crash(self: &Rc<Self>, handle: &Rc<AllocHandle>) {
        self.set_flag(&handle.must_crash);
        self.unpark(handle, End::Crashed);
    }

    fn unpark(self: &Rc<Self>, handle: &Rc<AllocHandle>, how: End) {
        if handle.is_parked.take() {
            let node = self.clone();
            let handle = handle.clone();
            self.tasks.spawn(async move { node.shut_down(&handle, how).await });
        }
    }

    fn set_status(&self, handle: &AllocHandle, status: ClientStatus, health: Health) {
        handle.status.set(Some((status, health)));
        self.report_on(handle.alloc.id);
        if status.is_final() {
            self.set_flag(&handle.has_ended);
            if self.unlisted.borrow_mut().remove(&handle.alloc.id) {
                self.needs_heartbeat.notify_one();
            }
        }
    }

    /// Has a healthy allocation fail its health check for that long.
    pub(super) async fn fail_health_check(&self, handle: &AllocHandle, span: Duration) {
        self.world.record(Event::Unhealthy(handle.alloc));
        self.set_status(handle, ClientStatus::Running, Health::Unhealthy);
        sleep(span).await;
        if handle.health() == Health::Unhealthy && !self.is_dead.get() {
            self.world.record(Event::Healthy(handle.alloc));
            self.set_status(handle, ClientStatus::Running, Health::Healthy);
        }
    }

    /// Resolves when an allocation of this job must stop itself.
    async fn lease_expired(&self, job: &Jobs) {
        let Some(span) = job.stop_on_client_after else { return std::future::pending().await };
        while !self.lease_left(span).is_zero() {
            sleep(self.lease_left(span)).await;
        }
    }

    /// Waits for a lease, if the job needs one. Returns whether the allocation is still wanted.
    async fn await_lease(&self, handle: &AllocHandle, job: &Jobs) -> bool {
        if let Some(span) = job.stop_on_client_after {
            self.needs_heartbeat.notify_one();
            while self.lease_left(span).is_zero() && !handle.is_told_to_stop.get() {
                sleep(RETRY_INTERVAL).await;
            }
        }
        !handle.is_told_to_stop.get()
    }

    /// `previous` are the allocations whose capacity it may take.
    pub(super) async fn run_alloc(self: Rc<Self>, handle: Rc<AllocHandle>, previous: Vec<Rc<AllocHandle>>) {
        let world = &self.world;
        let alloc = handle.alloc;
        let job = &*world.jobs[alloc.job].1;
        for previous in previous {
            self.wait_for(&previous.has_ended).await;
        }
        if !self.await_lease(&handle, job).await {
            return self.set_status(&handle, ClientStatus::Complete, Health::Unknown);
        }
        handle.disconnects_at_start.set(self.disconnect_count.get());
        if job.volume {
            let is_mounted = tokio::select! {
                biased;
                () = self.wait_for(&handle.is_told_to_stop) => None,
                is_mounted = Box::pin(self.obtain_volume(alloc)) => Some(is_mounted),
            };
            let Some(is_mounted) = is_mounted else {
                return self.set_status(&handle, ClientStatus::Complete, Health::Unknown);
            };
            if !is_mounted {
                return self.set_status(&handle, ClientStatus::Failed, Health::Unhealthy);
            }
            if !self.await_lease(&handle, job).await {
                return self.set_status(&handle, ClientStatus::Complete, Health::Unknown);
            }
        }
        world.record(Event::Started(alloc));
        self.set_status(&handle, ClientStatus::Running, Health::Unknown);
        let end = tokio::select! {
            biased;
            () = self.wait_for(&handle.is_told_to_stop) => Some(End::Stopped),
            () = self.lease_expired(job) => Some(End::SelfFenced),
            () = self.wait_for(&handle.must_crash) => Some(End::Crashed),
            end = self.work(&handle, job) => end,
        };
        match end {
            Some(how) => self.shut_down(&handle, how).await,
            None => handle.is_parked.set(true),
        }
    }

    /// What an allocation does if it is left alone. `None` once it will do nothing more by itself.
    async fn work(&self, handle: &AllocHandle, job: &Jobs) -> Option<End> {
        let world = &self.world;
        if job.kind == Kind::Batch {
            sleep(world.jitter(job.run_time)).await;
            return Some(End::Finished);
        }
        let will_fail = job.kind == Kind::Service && world.starts_unhealthy();
        sleep(world.jitter(job.start_time) + world.start_delay()).await;
        let health = if will_fail { Health::Unhealthy } else { Health::Healthy };
        self.set_status(handle, ClientStatus::Running, health);
        if will_fail {
            sleep(world.jitter(job.start_time)).await;
            return Some(End::Crashed);
        }
        world.record(Event::Healthy(handle.alloc));
        // An allocation that may have to fence itself keeps its task. Any other is parked.
        job.stop_on_client_after?;
        std::future::pending().await
    }

    async fn shut_down(&self, handle: &AllocHandle, how: End) {
        let world = &self.world;
        let alloc = handle.alloc;
        let job = &world.jobs[alloc.job].1;
        // A slow stop stands for a process that outlives SIGKILL. Self-fencing assumes that none does.
        let stop_time = world.jitter(job.stop_time).min(job.kill_timeout);
        match how {
            End::Stopped if job.stop_on_client_after.is_none() => sleep(stop_time + world.stop_delay()).await,
            End::Stopped | End::SelfFenced => sleep(stop_time).await,
            End::Finished | End::Crashed => {}
        }
        world.record(Event::Ended { alloc, how });
        self.sweep_mounts(|mounted| {
            *mounted == alloc && self.disconnect_count.get() > handle.disconnects_at_start.get()
        });
        handle.has_finished.set(how == End::Finished);
        match how {
            End::Stopped | End::Finished => self.set_status(handle, ClientStatus::Complete, Health::Unknown),
            End::Crashed => self.set_status(handle, ClientStatus::Failed, Health::Unhealthy),
            End::SelfFenced => self.set_status(handle, ClientStatus::Lost, Health::Unknown),
        }
    }
}
