//! Several servers on etcd. One leads by a lease, and the others keep a copy.

mod presence;
mod server;

use std::{
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::Instant,
};

use presence::Presence;
use server::Server;
use tokio::{runtime, sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;
use unmoor_actors::Replica;

use crate::{
    api::Error,
    config::Config,
    leader::{
        state::{Post, Role},
        term::HostPorts,
    },
    store::{
        etcd::{
            START_TIME, STOP_TIME, TICK,
            client::{Client, Failure},
            layout::Space,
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
pub fn join(config: &Config, ports: HostPorts) -> Result<(Arc<Post>, Membership), Error> {
    let (stop, (started, outcome)) = (CancellationToken::new(), mpsc::channel());
    let (config, stopped) = (config.clone(), stop.clone());
    // The caller may be in a runtime, which must not be blocked on.
    let thread = thread::Builder::new().name("unmoor-election".into()).spawn(move || {
        match open(&config, ports, stopped) {
            Ok((runtime, server)) => {
                let _ = started.send(Ok(server.post.clone()));
                serve(server);
                runtime.shutdown_timeout(STOP_TIME);
            }
            Err(error) => drop(started.send(Err(error))),
        }
    });
    let membership = Membership { stop, thread: Some(thread.map_err(no_thread)?) };
    let post =
        outcome.recv().map_err(|_| Error::unavailable("the thread that speaks to etcd has panicked"))??;
    Ok((post, membership))
}

fn open(
    config: &Config,
    ports: HostPorts,
    stop: CancellationToken,
) -> Result<(runtime::Runtime, Server), Error> {
    let store = &config.store;
    let member = own_member(store)?;
    let runtime = new_runtime()?;
    let replica = Replica::default();
    let client = runtime.block_on(async { Client::new(store) })?;
    let mut server = Server {
        space: Arc::new(Space::new(client, store.prefix.clone())),
        runtime: runtime.handle().clone(),
        post: Post::new(
            Role::Follower(None),
            server::context(0, replica.follow(), config.settings.clone(), &ports),
        ),
        replica,
        member,
        ports,
        queue_size: store.queue_size.get() as usize,
        ttl: store.lease_ttl,
        term: None,
        last_term: 0,
        revision: 0,
        unfit: None,
        stop,
    };
    let began = Instant::now();
    for tries in 1.. {
        let (at, view) = (Instant::now(), runtime.block_on(server.space.view(server.ttl / 2)));
        match view.and_then(|view| server.catch_up(&view, at)) {
            Ok(()) => break,
            Err(Failure { is_passing: true, .. })
                if tries < store.endpoints.len() || began.elapsed() < START_TIME =>
            {
                thread::sleep(TICK);
            }
            Err(failure) => return Err(Error::unavailable(failure.to_string())),
        }
    }
    Ok((runtime, server))
}

fn serve(mut server: Server) {
    let stop = server.stop.clone();
    let ((sightings, mut latest), runtime) = (watch::channel(None), server.runtime.clone());
    let (space, member, post) = (server.space.clone(), server.member.clone(), server.post.clone());
    let presence = runtime.spawn(Presence { space, member, ttl: server.ttl, post, sightings }.run());
    // However this thread ends, the lease must not be kept alive without it.
    let presence = tokio_util::task::AbortOnDropHandle::new(presence);
    while let Some(news) =
        runtime.block_on(stop.run_until_cancelled(async { timeout(TICK, latest.changed()).await }))
    {
        let sighting = latest.borrow().clone();
        match news {
            // The lease's keeper has panicked. Without it, this server can only step down.
            Ok(Err(_)) => break,
            news => sighting.inspect(|sighting| server.step(sighting, news.is_ok())),
        };
    }
    server.end_term();
    presence.abort();
    // Once it has ended, nothing can make the lease count again.
    let _ = runtime.block_on(presence);
    server.post.news.send_modify(|news| news.lease = None);
    let lease = latest.borrow().as_ref().map(|sighting| sighting.lease);
    if let Some(Err(failure)) = lease.map(|lease| server.revoke(lease)) {
        tracing::warn!("the others must wait for this server's lease to end: {failure}");
    }
}
