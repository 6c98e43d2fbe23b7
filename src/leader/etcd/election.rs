//! Follows, campaigns, leads, and steps down.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use tokio::runtime::Handle;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use unmoor_actors::{EngineContext, Replica, Settings, Store, SystemClock, watchers};
use unmoor_state::{command::Peer, model::IdSource};
use uuid::Uuid;

use super::lease_keeper::Observation;
use crate::{
    leader::{
        state::{LeaderState, Role, RoleContext},
        term::{HostPorts, Leadership, connect_nodes},
    },
    store::{
        Member,
        etcd::{
            client::EtcdError,
            layout::{KeyRange, Keyspace, View, json},
            messages::{Compare, Ignored, LeaseId, Op, Txn},
            write::{EtcdBackend, FencedWriter, needs_checkpoint},
        },
    },
};

const CALL_TIMEOUT: Duration = Duration::from_secs(1);
/// After a checkpoint, until the observations show it.
const CHECKPOINT_PAUSE: Duration = Duration::from_secs(2);
/// After a checkpoint that has failed.
const CHECKPOINT_RETRY: Duration = Duration::from_secs(30);

fn fresh_ids() -> IdSource {
    IdSource::new(Uuid::new_v4().as_u128())
}

fn went_back() -> EtcdError {
    EtcdError::permanent(
        "etcd has gone back in time; if it was restored or emptied on purpose, restart this server",
    )
}

pub fn context(term: u64, store: Store, settings: Settings, ports: &HostPorts) -> Arc<EngineContext> {
    EngineContext::in_term(
        term,
        store,
        Arc::new(SystemClock),
        ports.placer.clone(),
        settings,
        fresh_ids(),
        watchers::STANDALONE,
    )
}

pub struct Term {
    fenced_writer: FencedWriter,
    leadership: Leadership,
    checkpoint: Option<thread::JoinHandle<()>>,
}

impl Term {
    fn is_stalled(&self) -> bool {
        let store = &self.leadership.context.store;
        store.is_unresponsive() && store.why_given_up().is_none()
    }
}

/// This server's part in the election. The methods block, so they run on a thread of their own.
pub struct Election {
    pub keyspace: Arc<Keyspace>,
    pub runtime: Handle,
    pub leader_state: Arc<LeaderState>,
    pub replica: Replica,
    pub member: Member,
    pub ports: HostPorts,
    pub queue_size: usize,
    pub ttl: Duration,
    pub term: Option<Term>,
    /// A term is served once: after stepping down, the replica may lack a commit that is still on its way.
    pub last_term: i64,
    /// The latest of etcd's revisions that this server has seen.
    pub revision: i64,
    /// Why this server may neither replicate nor lead until it is restarted.
    pub fatal_error: Option<EtcdError>,
    pub stop: CancellationToken,
}

impl Election {
    /// Steps down, or forgets the leader, if the latest observation is too old or the term has failed.
    pub fn check(&mut self, observation: &Observation) {
        self.check_term();
        if observation.view.revision < self.revision {
            self.fatal_error = Some(went_back());
        }
        self.revision = observation.view.revision;
        if let Some(term) = &self.term
            && !self.may_keep_leading(term)
        {
            tracing::warn!(term = self.last_term, "stepping down, since this server cannot be sure to lead");
            term.fenced_writer.term_ended.cancel();
            self.follow(None);
            self.end_term();
        }
        if self.term.is_none() && self.is_stale(observation) {
            self.follow(None);
        }
    }

    /// Acts on a new observation, and reports what stands in the way.
    pub fn observe(&mut self, observation: &Observation) {
        self.check(observation);
        if self.is_stale(observation) {
            return;
        }
        let peer = |member: &Member| Peer { name: member.address.clone(), version: member.version.clone() };
        self.replica.set_peers(observation.view.members.iter().map(peer).collect());
        let outcome = if self.term.is_some() {
            self.checkpoint_if_due(observation)
        } else {
            self.follow_or_campaign(observation)
        };
        self.leader_state.set_error(outcome.err().map(|failure| failure.to_string()));
    }

    fn is_stale(&self, observation: &Observation) -> bool {
        observation.at.elapsed() > self.ttl * 2 / 3
    }

    fn may_keep_leading(&self, term: &Term) -> bool {
        if self.fatal_error.is_some() {
            return false;
        }
        if term.fenced_writer.term_ended.is_cancelled() {
            return false;
        }
        self.leader_state.holds_lease(term.fenced_writer.term as u64)
    }

    /// Ends a term whose writer or actors have failed. After a commit that only stalled, the server may lead again.
    fn check_term(&mut self) {
        let Some(term) = &self.term else { return };
        let was_stalled = term.is_stalled();
        if !term.leadership.has_failed() {
            return;
        }
        // A stall may begin or end between these checks.
        let is_stall = was_stalled || term.is_stalled();
        term.fenced_writer.term_ended.cancel();
        if is_stall {
            return;
        }
        self.fatal_error = Some(EtcdError::permanent(
            "this server's writer or actors have ended; see its log, and restart it",
        ));
    }

    fn checkpoint_if_due(&mut self, Observation { view, at, .. }: &Observation) -> Result<(), EtcdError> {
        self.leader_state.election.send_modify(|status| status.caught_up = Some(*at));
        let Some(term) = &mut self.term else { return Ok(()) };
        let is_writing = term.checkpoint.as_ref().is_some_and(|thread| !thread.is_finished());
        if is_writing || !needs_checkpoint(view) {
            return Ok(());
        }
        let fenced_writer = term.fenced_writer.clone();
        let runtime = self.runtime.clone();
        let view = view.clone();
        let state = term.leadership.context.store.snapshot();
        let work = move || {
            let outcome = runtime.block_on(fenced_writer.checkpoint(&view, &state));
            drop(state);
            let pause = match outcome {
                Ok(()) => CHECKPOINT_PAUSE,
                Err(failure) => {
                    tracing::warn!("cannot write a checkpoint: {failure}");
                    CHECKPOINT_RETRY
                }
            };
            runtime.block_on(
                fenced_writer.term_ended.run_until_cancelled(async { tokio::time::sleep(pause).await }),
            );
        };
        let thread = thread::Builder::new().name("unmoor-checkpoint".into()).spawn(work);
        term.checkpoint = Some(thread.map_err(|error| EtcdError::permanent(error.to_string()))?);
        Ok(())
    }

    fn follow_or_campaign(&mut self, Observation { view, at, lease }: &Observation) -> Result<(), EtcdError> {
        match &view.leader {
            None => {
                self.follow(None);
                self.catch_up(view, *at)?;
                self.campaign(*lease)
            }
            Some(leader) if leader.lease == *lease => {
                self.follow(None);
                if leader.term <= self.last_term || self.fatal_error.is_some() {
                    return self.revoke(*lease);
                }
                self.catch_up(view, *at)?;
                self.lead(leader.term, view)
            }
            Some(leader) => {
                // A leader at this address is an earlier run of this server.
                let is_other_server = leader.member.address != self.member.address;
                self.follow(is_other_server.then(|| leader.member.address.clone()));
                self.catch_up(view, *at)
            }
        }
    }

    /// Brings the replica up to `view`.
    pub fn catch_up(&mut self, view: &View, at: Instant) -> Result<(), EtcdError> {
        let own = self.replica.index();
        let stored = view.head.index.max(1);
        if stored < own {
            // For good: another history will pass this index, and must not be laid over this one.
            self.fatal_error = Some(went_back());
        }
        if let Some(failure) = &self.fatal_error {
            return Err(failure.clone());
        }
        let is_behind_the_log = own < view.checkpoint.index;
        let is_first_read = own == 1 && stored > 1;
        let read = async {
            if is_behind_the_log || is_first_read {
                self.replica.replace(stored, self.keyspace.records(view).await?);
                return Ok(());
            }
            let repeat = |index, writes| self.replica.repeat(index, writes);
            self.keyspace.read(KeyRange::Log, own + 1..=stored, view.revision, repeat).await
        };
        let stopped = || Err(EtcdError::permanent("this server is shutting down"));
        self.runtime.block_on(self.stop.run_until_cancelled(read)).unwrap_or_else(stopped)?;
        self.replica.follow_leaders_clock(&SystemClock);
        self.leader_state.election.send_modify(|status| status.caught_up = Some(at));
        Ok(())
    }

    /// The next observation shows whether this server has won.
    fn campaign(&self, lease: i64) -> Result<(), EtcdError> {
        let key = self.keyspace.key("now/leader");
        let txn = Txn {
            when: vec![Compare::created_at(key.clone(), 0)],
            then: vec![Op::put(key, json(&self.member)?, lease)],
        };
        self.runtime.block_on(self.keyspace.client.call("KV/Txn", txn, CALL_TIMEOUT)).map(|Ignored {}| ())
    }

    pub fn revoke(&self, id: i64) -> Result<(), EtcdError> {
        let call = self.keyspace.client.call("Lease/LeaseRevoke", LeaseId { id }, CALL_TIMEOUT);
        self.runtime.block_on(call).map(|Ignored {}| ())
    }

    /// `view` is from within the term, so the replica holds all that any earlier leader has written.
    fn lead(&mut self, term: i64, view: &View) -> Result<(), EtcdError> {
        self.last_term = term;
        let fenced_writer =
            FencedWriter { keyspace: self.keyspace.clone(), term, term_ended: CancellationToken::new() };
        let log = Box::new(EtcdBackend::new(fenced_writer.clone(), self.runtime.clone(), view));
        let (mut writer, store) = self.replica.lead(log, Arc::new(SystemClock), fresh_ids(), self.queue_size);
        let context = context(
            term as u64,
            store,
            Settings::clone(&self.leader_state.context().settings()),
            &self.ports,
        );
        self.ports.hooks.connect(&context);
        let _limit = self.time_limit(&fenced_writer);
        let leader_state = Arc::downgrade(&self.leader_state);
        let is_current =
            move || leader_state.upgrade().is_some_and(|leader_state| leader_state.holds_lease(term as u64));
        let leadership = connect_nodes(&mut writer, &context, &self.ports.nodes, is_current)
            .and_then(|()| Leadership::begin(writer, context.clone()))
            .map_err(|error| EtcdError::permanent(error.to_string()))?;

        self.set_role(Role::Leader, context);
        self.term = Some(Term { fenced_writer, leadership, checkpoint: None });
        tracing::info!(term, index = self.replica.index(), "this server leads");
        Ok(())
    }

    fn follow(&self, leader: Option<String>) {
        let role = Role::Follower(leader.clone());
        if self.leader_state.role_context().role != role {
            if let Some(leader) = leader {
                tracing::info!(leader, "following");
            }
            self.set_role(role, context(0, self.replica.follow(), Settings::default(), &self.ports));
        }
    }

    fn set_role(&self, role: Role, context: Arc<EngineContext>) {
        self.leader_state.role_context.send_modify(|role_context| {
            // A reload may have come since the context was made.
            context.apply_settings(Settings::clone(&role_context.context.settings()));
            *role_context = Arc::new(RoleContext { role, context });
        });
    }

    /// Ends the term unless the returned guard is dropped soon, so that a silent etcd cannot hold up this thread.
    fn time_limit(&self, fenced_writer: &FencedWriter) -> AbortOnDropHandle<()> {
        let term_ended = fenced_writer.term_ended.clone();
        AbortOnDropHandle::new(self.runtime.spawn(async move {
            tokio::time::sleep(CALL_TIMEOUT * 2).await;
            term_ended.cancel();
        }))
    }

    /// Waits for the queued writes, unless the term is over already.
    pub fn end_term(&mut self) {
        let Some(Term { fenced_writer, leadership, checkpoint }) = self.term.take() else { return };
        let _limit = self.time_limit(&fenced_writer);
        let store = leadership.context.store.clone();
        drop(leadership);
        if let Some(cause) = store.why_given_up() {
            // The writer may still be running, and would write into the replica beside its successor.
            self.fatal_error = Some(EtcdError::permanent(cause.clone()));
            self.leader_state.context().store.give_up(cause);
        }
        fenced_writer.term_ended.cancel();
        // The checkpoint thread logs its own failure.
        let _ = checkpoint.map(thread::JoinHandle::join);
        self.leader_state.election.send_modify(|status| status.lease = None);
        self.replica.follow();
    }
}
