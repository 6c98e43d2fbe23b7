//! Several servers on etcd. One leads by a lease, and the others keep a replica.

mod election;
mod lease_keeper;

use std::{
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::Instant,
};

use election::Election;
use lease_keeper::LeaseKeeper;
use tokio::{runtime, sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;
use unmoor_actors::Replica;

use crate::{
    api::Error,
    config::Config,
    leader::{
        state::{LeaderState, Role},
        term::HostPorts,
    },
    store::{
        etcd::{
            START_TIMEOUT, STOP_TIMEOUT, TICK,
            client::{Client, EtcdError},
            layout::Keyspace,
            new_runtime, own_member,
        },
        no_thread,
    },
};

/// Dropping it finishes the queued writes, and hands the lead over.
pub struct Membership {
    stop: CancellationToken,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.stop.cancel();
        if self.thread.take().is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("the thread that spoke to etcd had panicked");
        }
    }
}

/// Blocks until the stored records are read. After an error, nothing has been written.
pub fn join(config: &Config, ports: HostPorts) -> Result<(Arc<LeaderState>, Membership), Error> {
    let (started, outcome) = mpsc::channel();
    let stop = CancellationToken::new();
    let stopped = stop.clone();
    let config = config.clone();
    // The caller may be in a runtime, which must not be blocked on.
    let thread = thread::Builder::new().name("unmoor-election".into()).spawn(move || {
        match open(&config, ports, stopped) {
            Ok((runtime, election)) => {
                let _ = started.send(Ok(election.leader_state.clone()));
                run(election);
                runtime.shutdown_timeout(STOP_TIMEOUT);
            }
            Err(error) => drop(started.send(Err(error))),
        }
    });
    let membership = Membership { stop, thread: Some(thread.map_err(no_thread)?) };
    let leader_state =
        outcome.recv().map_err(|_| Error::unavailable("the thread that speaks to etcd has panicked"))??;
    Ok((leader_state, membership))
}

fn open(
    config: &Config,
    ports: HostPorts,
    stop: CancellationToken,
) -> Result<(runtime::Runtime, Election), Error> {
    let store = &config.store;
    let member = own_member(store)?;
    let runtime = new_runtime()?;
    let replica = Replica::default();
    let client = runtime.block_on(async { Client::new(store) })?;
    let mut election = Election {
        keyspace: Arc::new(Keyspace::new(client, store.prefix.clone())),
        runtime: runtime.handle().clone(),
        leader_state: LeaderState::new(
            Role::Follower(None),
            election::context(0, replica.follow(), config.settings.clone(), &ports),
        ),
        replica,
        member,
        ports,
        queue_size: store.queue_size.get() as usize,
        ttl: store.lease_ttl,
        term: None,
        last_term: 0,
        revision: 0,
        fatal_error: None,
        stop,
    };
    let began = Instant::now();
    for tries in 1.. {
        let at = Instant::now();
        let view = runtime.block_on(election.keyspace.view(election.ttl / 2));
        match view.and_then(|view| election.catch_up(&view, at)) {
            Ok(()) => break,
            Err(EtcdError { is_transient: true, .. })
                if tries < store.endpoints.len() || began.elapsed() < START_TIMEOUT =>
            {
                thread::sleep(TICK);
            }
            Err(failure) => return Err(Error::unavailable(failure.to_string())),
        }
    }
    Ok((runtime, election))
}

/// Takes part in the election until told to stop, and then gives up the lease.
fn run(mut election: Election) {
    let stop = election.stop.clone();
    let runtime = election.runtime.clone();
    let (observations, mut latest) = watch::channel(None);
    let lease_keeper = LeaseKeeper {
        keyspace: election.keyspace.clone(),
        member: election.member.clone(),
        ttl: election.ttl,
        leader_state: election.leader_state.clone(),
        observations,
    };
    // However this thread ends, the lease must not be kept alive without it.
    let lease_keeper = tokio_util::task::AbortOnDropHandle::new(runtime.spawn(lease_keeper.run()));
    while let Some(wake) =
        runtime.block_on(stop.run_until_cancelled(async { timeout(TICK, latest.changed()).await }))
    {
        let observation = latest.borrow().clone();
        match (wake, observation) {
            // The lease keeper has panicked. Without it, this server can only step down.
            (Ok(Err(_)), _) => break,
            (_, None) => {}
            (Ok(Ok(())), Some(observation)) => election.observe(&observation),
            (Err(_timed_out), Some(observation)) => election.check(&observation),
        }
    }
    election.end_term();
    lease_keeper.abort();
    // Once the lease keeper has ended, nothing can make the lease count again.
    let _ = runtime.block_on(lease_keeper);
    election.leader_state.election.send_modify(|status| status.lease = None);
    let lease = latest.borrow().as_ref().map(|observation| observation.lease);
    if let Some(Err(failure)) = lease.map(|lease| election.revoke(lease)) {
        tracing::warn!("the others must wait for this server's lease to end: {failure}");
    }
}
