//! Follows, stands for election, leads, and steps down.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use tokio::runtime::Handle;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use unmoor_actors::{EngineContext, Replica, Settings, Store, SystemClock};
use unmoor_state::{command::Peer, model::IdSource};
use uuid::Uuid;

use super::presence::Sighting;
use crate::{
    leader::{
        state::{Post, Role, Seat},
        term::{HostPorts, Leadership},
    },
    store::{
        Member,
        etcd::{
            client::Failure,
            layout::{Shelf, Space, View, json},
            messages::{Compare, Ignored, LeaseId, Op, Txn},
            write::{Log, Pen, needs_checkpoint},
        },
    },
};

const CALL_TIME: Duration = Duration::from_secs(1);
/// After a checkpoint, until the sightings show it; and after one that has failed.
const CHECKPOINT_PAUSE: Duration = Duration::from_secs(2);
const CHECKPOINT_RETRY: Duration = Duration::from_secs(30);

fn fresh_ids() -> IdSource {
    IdSource::new(Uuid::new_v4().as_u128())
}

fn went_back() -> Failure {
    Failure::lasting(
        "etcd has gone back in time; if it was restored or emptied on purpose, restart this server",
    )
}

pub fn context(term: u64, store: Store, settings: Settings, ports: &HostPorts) -> Arc<EngineContext> {
    EngineContext::in_term(term, store, Arc::new(SystemClock), ports.placer.clone(), settings, fresh_ids())
}

pub struct Term {
    pen: Pen,
    leadership: Leadership,
    checkpoint: Option<thread::JoinHandle<()>>,
}

impl Term {
    fn is_stalled(&self) -> bool {
        let store = &self.leadership.context.store;
        store.is_unresponsive() && store.failure().is_none()
    }
}

/// Its methods block, on a thread of its own.
pub struct Server {
    pub space: Arc<Space>,
    pub runtime: Handle,
    pub post: Arc<Post>,
    pub replica: Replica,
    pub member: Member,
    pub ports: HostPorts,
    pub queue_size: usize,
    pub ttl: Duration,
    pub term: Option<Term>,
    /// A term is served once: after stepping down, the copy may lack a commit that is still on its way.
    pub last_term: i64,
    /// The latest of etcd's revisions that it has seen.
    pub revision: i64,
    /// Why it may neither copy nor lead until it is restarted.
    pub unfit: Option<Failure>,
    pub stop: CancellationToken,
}

impl Server {
    /// Acts on the latest sighting, or on its age, and reports what stands in the way.
    pub fn step(&mut self, sighting: &Sighting, is_new: bool) {
        self.check_term();
        if std::mem::replace(&mut self.revision, sighting.view.revision) > sighting.view.revision {
            self.unfit = Some(went_back());
        }
        if self.term.as_ref().is_some_and(|term| {
            self.unfit.is_some() || term.pen.over.is_cancelled() || !self.post.holds(term.pen.term as u64)
        }) {
            tracing::warn!(term = self.last_term, "stepping down, since this server cannot be sure to lead");

            self.term.as_ref().inspect(|term| term.pen.over.cancel());
            self.follow(None);

            self.end_term();
        }
        if sighting.at.elapsed() > self.ttl * 2 / 3 {
            return if self.term.is_none() {
                self.follow(None)
            };
        }
        if !is_new {
            return;
        }
        let peer = |it: &Member| Peer { name: it.address.clone(), version: it.version.clone() };
        self.replica.set_peers(sighting.view.members.iter().map(peer).collect());
        let outcome = if self.term.is_some() { self.keep_house(sighting) } else { self.attend(sighting) };
        self.post.set_trouble(outcome.err().map(|failure| failure.to_string()));
    }

    /// Ends a term whose writer or actors have failed. After a commit that only stalled, the server may lead again.
    fn check_term(&mut self) {
        let Some(term) = &self.term else { return };
        let was_stalled = term.is_stalled();
        if !term.leadership.has_failed() {
            return;
        }
        // A stall may begin or end between these looks.
        let is_stall = was_stalled || term.is_stalled();
        term.pen.over.cancel();
        if is_stall {
            return;
        }
        self.unfit =
            Some(Failure::lasting("this server's writer or actors have ended; see its log, and restart it"));
    }

    fn keep_house(&mut self, Sighting { view, at, .. }: &Sighting) -> Result<(), Failure> {
        self.post.news.send_modify(|news| news.caught_up = Some(*at));
        let is_idle = |term: &&mut Term| term.checkpoint.as_ref().is_none_or(thread::JoinHandle::is_finished);
        let Some(term) = self.term.as_mut().filter(is_idle).filter(|_| needs_checkpoint(view)) else {
            return Ok(());
        };
        let (pen, runtime, view) = (term.pen.clone(), self.runtime.clone(), view.clone());
        let state = term.leadership.context.store.snapshot();
        let work = move || {
            let outcome = runtime.block_on(pen.checkpoint(&view, &state));
            drop(state);
            let pause = outcome.map_or_else(
                |failure| {
                    tracing::warn!("cannot write a checkpoint: {failure}");
                    CHECKPOINT_RETRY
                },
                |()| CHECKPOINT_PAUSE,
            );
            runtime.block_on(pen.over.run_until_cancelled(async { tokio::time::sleep(pause).await }));
        };
        let thread = thread::Builder::new().name("unmoor-checkpoint".into()).spawn(work);
        term.checkpoint = Some(thread.map_err(|error| Failure::lasting(error.to_string()))?);
        Ok(())
    }

    fn attend(&mut self, Sighting { view, at, lease }: &Sighting) -> Result<(), Failure> {
        let other = view.leader.as_ref().filter(|leader| leader.lease != *lease);
        // A leader at this address is an earlier run of this server.
        self.follow(other.map(|it| it.member.address.clone()).filter(|it| *it != self.member.address));
        let own = view.leader.as_ref().filter(|_| other.is_none()).map(|leader| leader.term);
        if own.is_some_and(|term| term <= self.last_term || self.unfit.is_some()) {
            return self.revoke(*lease);
        }
        self.catch_up(view, *at)?;
        match own {
            Some(term) => self.lead(term, view),
            None if other.is_none() => self.stand(*lease),
            None => Ok(()),
        }
    }

    pub fn catch_up(&mut self, view: &View, at: Instant) -> Result<(), Failure> {
        let (own, stored) = (self.replica.index(), view.head.index.max(1));
        if stored < own {
            // For good: another history will pass this index, and must not be laid over this one.
            self.unfit = Some(went_back());
        }
        self.unfit.clone().map_or(Ok(()), Err)?;
        let read = async {
            match own < view.base.index || (own == 1 && stored > 1) {
                true => self.space.records(view).await.map(|records| self.replica.replace(stored, records)),
                false => {
                    let repeat = |index, writes| self.replica.repeat(index, writes);
                    self.space.read(Shelf::Log, own + 1..=stored, view.revision, repeat).await
                }
            }
        };
        let stopped = || Err(Failure::lasting("this server is shutting down"));
        self.runtime.block_on(self.stop.run_until_cancelled(read)).unwrap_or_else(stopped)?;
        self.replica.follow_leaders_clock(&SystemClock);
        self.post.news.send_modify(|news| news.caught_up = Some(at));
        Ok(())
    }

    /// Whether it has won shows in the next sighting.
    fn stand(&self, lease: i64) -> Result<(), Failure> {
        let key = self.space.key("now/leader");
        let txn = Txn {
            when: vec![Compare::created_at(key.clone(), 0)],
            then: vec![Op::put(key, json(&self.member)?, lease)],
        };
        self.runtime.block_on(self.space.client.call("KV/Txn", txn, CALL_TIME)).map(|Ignored {}| ())
    }

    pub fn revoke(&self, id: i64) -> Result<(), Failure> {
        let call = self.space.client.call("Lease/LeaseRevoke", LeaseId { id }, CALL_TIME);
        self.runtime.block_on(call).map(|Ignored {}| ())
    }

    /// `view` is from within the term, so the copy holds all that any earlier leader has written.
    fn lead(&mut self, term: i64, view: &View) -> Result<(), Failure> {
        self.last_term = term;
        let pen = Pen { space: self.space.clone(), term, over: CancellationToken::new() };
        let log = Box::new(Log::new(pen.clone(), self.runtime.clone(), view));
        let (writer, store) = self.replica.lead(log, Arc::new(SystemClock), fresh_ids(), self.queue_size);
        let context =
            context(term as u64, store, Settings::clone(&self.post.context().settings()), &self.ports);
        let (post, _limit) = (Arc::downgrade(&self.post), self.time_limit(&pen));
        let is_current = move || post.upgrade().is_some_and(|post| post.holds(term as u64));
        let leadership = Leadership::begin(writer, context.clone(), &self.ports.nodes, is_current)
            .map_err(|error| Failure::lasting(error.to_string()))?;

        self.sit(Role::Leader, context);
        self.term = Some(Term { pen, leadership, checkpoint: None });
        tracing::info!(term, index = self.replica.index(), "this server leads");
        Ok(())
    }

    fn follow(&self, leader: Option<String>) {
        let role = Role::Follower(leader.clone());
        if self.post.seat().role != role {
            leader.inspect(|leader| tracing::info!(leader, "following"));
            self.sit(role, context(0, self.replica.follow(), Settings::default(), &self.ports));
        }
    }

    fn sit(&self, role: Role, context: Arc<EngineContext>) {
        self.post.seat.send_modify(|seat| {
            // A reload may have come since the hub was made.
            context.retune(Settings::clone(&seat.context.settings()));
            *seat = Arc::new(Seat { role, context });
        });
    }

    /// Ends the term unless it is dropped soon, so that a silent etcd cannot hold up this thread.
    fn time_limit(&self, pen: &Pen) -> AbortOnDropHandle<()> {
        let over = pen.over.clone();
        AbortOnDropHandle::new(self.runtime.spawn(async move {
            tokio::time::sleep(CALL_TIME * 2).await;
            over.cancel();
        }))
    }

    /// Waits for the queued writes, unless the term is over already.
    pub fn end_term(&mut self) {
        let Some(Term { pen, leadership, checkpoint }) = self.term.take() else { return };
        let _limit = self.time_limit(&pen);
        let store = leadership.context.store.clone();
        drop(leadership);
        if let Some(cause) = store.failure() {
            // The writer may still be running, and would write into the copy beside its successor.
            self.unfit = Some(Failure::lasting(cause.clone()));
            self.post.context().store.fail(cause);
        }
        pen.over.cancel();
        // It has nothing to say but what it has logged.
        let _ = checkpoint.map(thread::JoinHandle::join);
        self.post.news.send_modify(|news| news.lease = None);
        self.replica.follow();
    }
}
