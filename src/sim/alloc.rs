//! The life of one copy on a synthetic node.

use std::{cell::Cell, rc::Rc, time::Duration};

use tokio::time::sleep;
use unmoor_state::{liveness::AllocUpdate, model::ClientStatus};

use super::{
    event::{Copy, End, Event},
    node::SimNode,
    scenario::{Jobs, Kind},
    world::RETRY,
};

/// The node's hold on one allocation, kept for as long as the server lists it.
pub struct Handle {
    pub copy: Copy,
    pub is_told_to_stop: Cell<bool>,
    pub has_ended: Cell<bool>,
    must_crash: Cell<bool>,
    /// It is healthy and has no task, which is what lets a million copies fit in memory.
    is_parked: Cell<bool>,
    /// How often the node had been cut off when it started.
    cuts_before: Cell<u32>,
    status: Cell<Option<(ClientStatus, Option<bool>)>>,
    has_finished: Cell<bool>,
}

impl Handle {
    pub fn new(copy: Copy) -> Rc<Self> {
        Rc::new(Self {
            copy,
            is_told_to_stop: Cell::default(),
            has_ended: Cell::default(),
            must_crash: Cell::default(),
            is_parked: Cell::default(),
            cuts_before: Cell::default(),
            status: Cell::default(),
            has_finished: Cell::default(),
        })
    }

    /// What the node has to say of it, and what the server's acknowledgement of that would mean.
    pub fn news(&self, sequence: u64) -> Option<(AllocUpdate, Option<Event>)> {
        let (status, healthy) = self.status.get()?;
        let copy = self.copy;
        let on_ack = match (status, healthy) {
            _ if self.has_finished.get() => Some(Event::FinishAcknowledged(copy)),
            (ClientStatus::Lost, _) => Some(Event::HealthAcknowledged { copy, is_healthy: false }),
            (_, Some(is_healthy)) => Some(Event::HealthAcknowledged { copy, is_healthy }),
            (_, None) => None,
        };
        Some((AllocUpdate { id: copy.id, status, healthy, tasks: None, sequence: Some(sequence) }, on_ack))
    }

    /// The node's verdict, while the copy runs and is wanted.
    pub fn health(&self) -> Option<bool> {
        match self.status.get()? {
            (ClientStatus::Running, healthy) if !self.is_told_to_stop.get() => healthy,
            _ => None,
        }
    }
}

impl SimNode {
    fn raise(&self, flag: &Cell<bool>) {
        flag.set(true);
        self.flag_raised.notify_waiters();
    }

    async fn until(&self, flag: &Cell<bool>) {
        while !flag.get() {
            self.flag_raised.notified().await;
        }
    }

    pub(super) fn stop(self: &Rc<Self>, handle: &Rc<Handle>) {
        self.raise(&handle.is_told_to_stop);
        self.unpark(handle, End::Stopped);
    }

    pub(super) fn crash(self: &Rc<Self>, handle: &Rc<Handle>) {
        self.raise(&handle.must_crash);
        self.unpark(handle, End::Crashed);
    }

    fn unpark(self: &Rc<Self>, handle: &Rc<Handle>, how: End) {
        if handle.is_parked.take() {
            let (node, handle) = (self.clone(), handle.clone());
            self.tasks.spawn(async move { node.wind_down(&handle, how).await });
        }
    }

    fn tell(&self, handle: &Handle, status: ClientStatus, healthy: Option<bool>) {
        handle.status.set(Some((status, healthy)));
        self.report_on(handle.copy.id);
        if status.is_final() {
            self.raise(&handle.has_ended);
        }
    }

    /// Has a healthy copy fail its health check for that long.
    pub(super) async fn sicken(&self, handle: &Handle, span: Duration) {
        self.world.record(Event::Unhealthy(handle.copy));
        self.tell(handle, ClientStatus::Running, Some(false));
        sleep(span).await;
        if handle.health() == Some(false) && !self.is_dead.get() {
            self.world.record(Event::Healthy(handle.copy));
            self.tell(handle, ClientStatus::Running, Some(true));
        }
    }

    /// Resolves when a copy of this job must stop itself.
    async fn lapse(&self, job: &Jobs) {
        let Some(span) = job.stop_on_client_after else { return std::future::pending().await };
        while !self.lease_left(span).is_zero() {
            sleep(self.lease_left(span)).await;
        }
    }

    /// Waits for a lease, if the job needs one. Returns whether the copy is still wanted.
    async fn await_lease(&self, handle: &Handle, job: &Jobs) -> bool {
        if let Some(span) = job.stop_on_client_after {
            self.needs_beat.notify_one();
            while self.lease_left(span).is_zero() && !handle.is_told_to_stop.get() {
                sleep(RETRY).await;
            }
        }
        !handle.is_told_to_stop.get()
    }

    /// `previous` are the copies whose room it may take.
    pub(super) async fn run_copy(self: Rc<Self>, handle: Rc<Handle>, previous: Vec<Rc<Handle>>) {
        let (world, copy) = (&self.world, handle.copy);
        let job = &*world.jobs[copy.job].1;
        for previous in previous {
            self.until(&previous.has_ended).await;
        }
        if !self.await_lease(&handle, job).await {
            return self.tell(&handle, ClientStatus::Complete, None);
        }
        handle.cuts_before.set(self.cuts_so_far.get());
        if job.volume {
            let is_mounted = tokio::select! {
                biased;
                () = self.until(&handle.is_told_to_stop) => None,
                is_mounted = Box::pin(self.obtain_volume(copy)) => Some(is_mounted),
            };
            match is_mounted {
                Some(true) if self.await_lease(&handle, job).await => {}
                Some(false) => return self.tell(&handle, ClientStatus::Failed, Some(false)),
                _ => return self.tell(&handle, ClientStatus::Complete, None),
            }
        }
        world.record(Event::Started(copy));
        self.tell(&handle, ClientStatus::Running, None);
        let end = tokio::select! {
            biased;
            () = self.until(&handle.is_told_to_stop) => Some(End::Stopped),
            () = self.lapse(job) => Some(End::SelfFenced),
            () = self.until(&handle.must_crash) => Some(End::Crashed),
            end = self.work(&handle, job) => end,
        };
        match end {
            Some(how) => self.wind_down(&handle, how).await,
            None => handle.is_parked.set(true),
        }
    }

    /// What a copy does if it is left alone. `None` once it will do nothing more by itself.
    async fn work(&self, handle: &Handle, job: &Jobs) -> Option<End> {
        let world = &self.world;
        if job.kind == Kind::Batch {
            sleep(world.about(job.run_time)).await;
            return Some(End::Finished);
        }
        let is_doomed = job.kind == Kind::Service && world.starts_unhealthy();
        sleep(world.about(job.start_time) + world.start_delay()).await;
        self.tell(handle, ClientStatus::Running, Some(!is_doomed));
        if is_doomed {
            sleep(world.about(job.start_time)).await;
            return Some(End::Crashed);
        }
        world.record(Event::Healthy(handle.copy));
        job.stop_on_client_after?;
        std::future::pending().await
    }

    async fn wind_down(&self, handle: &Handle, how: End) {
        let (world, copy) = (&self.world, handle.copy);
        let job = &world.jobs[copy.job].1;
        // A slow stop stands for a process that outlives SIGKILL. Self-fencing assumes that none does.
        let stop_time = world.about(job.stop_time).min(job.kill_timeout);
        match how {
            End::Stopped if job.stop_on_client_after.is_none() => sleep(stop_time + world.stop_delay()).await,
            End::Stopped | End::SelfFenced => sleep(stop_time).await,
            End::Finished | End::Crashed => {}
        }
        world.record(Event::Ended { copy, how });
        self.sweep_mounts(|mounted| *mounted == copy && self.cuts_so_far.get() > handle.cuts_before.get());
        handle.has_finished.set(how == End::Finished);
        match how {
            End::Stopped | End::Finished => self.tell(handle, ClientStatus::Complete, None),
            End::Crashed => self.tell(handle, ClientStatus::Failed, Some(false)),
            End::SelfFenced => self.tell(handle, ClientStatus::Lost, None),
        }
    }
}
