//! Registers the node and sends its heartbeats. Each accepted one renews the lease.

use std::{sync::atomic::Ordering, time::Duration};

use reqwest::{Method, StatusCode};
use tokio::sync::watch;

use super::connection::{Connection, RETRY};
use crate::{
    agent::{
        context::{Context, RegistrationState},
        os::clock::{Uptime, sleep},
    },
    client::ClientError,
    wire::protocol::{HeartbeatReply, IdentityRefusal},
};

/// How often an agent that was refused as its node asks again.
const REFUSED_RETRY: Duration = Duration::from_secs(2);
const DUPLICATE_RETRY: Duration = Duration::from_secs(10);
const MIN_HEARTBEAT_PERIOD: Duration = Duration::from_millis(20);
const MIN_TIMEOUT: Duration = Duration::from_secs(1);
/// Assumed until the server has given its own.
const INITIAL_TTL: Duration = Duration::from_secs(10);

/// Returns only with a refusal that a retry cannot cure.
pub async fn run(connection: &Connection) -> ClientError {
    let context = &*connection.context;
    let mut heartbeat = Heartbeat {
        connection,
        context,
        is_registered: false,
        is_connected: false,
        has_warned: false,
        ttl: INITIAL_TTL,
        max_period: Duration::MAX,
        server_index: 0,
    };
    let mut lease_ttls = context.lease.ttls.subscribe();
    // These four are part of the registration, so a change in one means registering again.
    let mut plugins = context.plugins.known.subscribe();
    let mut unlisted = context.unlisted.subscribe();
    let mut problem = context.problem.subscribe();
    let mut file_meta = context.file_meta.current.subscribe();
    loop {
        let changes = [
            take_change(&mut plugins),
            take_change(&mut unlisted),
            take_change(&mut problem),
            take_change(&mut file_meta),
        ];
        if changes.contains(&true) {
            heartbeat.is_registered = false;
        }
        heartbeat.max_period =
            lease_ttls.borrow_and_update().values().min().map_or(Duration::MAX, |ttl| *ttl / 3);
        let pause = match heartbeat.send().await {
            Ok(pause) => pause,
            Err(refusal) => return refusal,
        };
        tokio::select! {
            () = sleep(pause) => {}
            _ = lease_ttls.changed() => {}
            _ = plugins.changed() => heartbeat.is_registered = false,
            _ = unlisted.changed() => heartbeat.is_registered = false,
            _ = problem.changed() => heartbeat.is_registered = false,
            _ = file_meta.changed() => heartbeat.is_registered = false,
        }
    }
}

fn take_change<T>(receiver: &mut watch::Receiver<T>) -> bool {
    let has_changed = receiver.has_changed().unwrap_or(false);
    receiver.mark_unchanged();
    has_changed
}

struct Heartbeat<'a> {
    connection: &'a Connection,
    context: &'a Context,
    is_registered: bool,
    is_connected: bool,
    /// The current outage has been logged.
    has_warned: bool,
    /// How long the server waits for a heartbeat.
    ttl: Duration,
    /// Heartbeats must outpace the shortest lease of any allocation.
    max_period: Duration,
    /// Which of the configured servers answered last.
    server_index: usize,
}

impl Heartbeat<'_> {
    fn period(&self) -> Duration {
        (self.ttl / 2).min(self.max_period).max(MIN_HEARTBEAT_PERIOD)
    }

    /// Sends one heartbeat or registration. Returns how long to wait before the next.
    async fn send(&mut self) -> Result<Duration, ClientError> {
        let request = if self.is_registered {
            self.context.request(Method::PUT, &["heartbeat"])
        } else {
            self.connection.registration()
        };
        let request = request.timeout(self.period().max(MIN_TIMEOUT));
        let sent_at = Uptime::now();
        match self.context.client.send::<HeartbeatReply>(request).await {
            Ok((reply, _)) => {
                self.on_accepted(&reply, sent_at);
                Ok(self.period().saturating_sub(Uptime::now().since(sent_at)))
            }
            Err(error) => self.on_error(error).await,
        }
    }

    fn on_accepted(&mut self, reply: &HeartbeatReply, sent_at: Uptime) {
        let context = self.context;
        // The path may hold the lease of a new node by now.
        if !context.has_lost_identity() {
            context.lease.renew(sent_at);
        }
        context.identity.update(|identity| identity.note_accepted(&reply.cluster_id));
        context.registration_state.send_if_modified(|state| {
            std::mem::replace(state, RegistrationState::Accepted) != RegistrationState::Accepted
        });

        // With another leader or another server, the open polls may wait on one that is frozen.
        let previous_term = context.term.swap(reply.term, Ordering::SeqCst);
        let server_index = context.client.server_index();
        if previous_term != reply.term || server_index != self.server_index {
            self.is_connected = false;
        }
        if !self.is_connected {
            tracing::info!(node = %context.id, name = &*context.profile.name, "connected to the server");
            self.connection.reconnects.send_modify(|count| *count += 1);
        }
        if !self.is_connected || reply.status == "initializing" {
            context.outbox.resend_all();
        }
        self.is_registered = true;
        self.is_connected = true;
        self.has_warned = false;
        self.ttl = reply.heartbeat_ttl.get();
        self.server_index = server_index;
    }

    /// Returns how long to wait before a retry, or the error if a retry cannot cure it.
    async fn on_error(&mut self, error: ClientError) -> Result<Duration, ClientError> {
        self.is_connected = false;
        let status = error.status();
        // The node must not look empty between its registration and its next list of allocations.
        if status == Some(StatusCode::NOT_FOUND) {
            self.context.unlisted.send_replace(self.context.open_allocs.borrow().clone());
        }
        // Only a registration shows the earlier sessions, which a server that was restored may need.
        if self.is_registered && matches!(status, Some(StatusCode::NOT_FOUND | StatusCode::CONFLICT)) {
            self.is_registered = false;
            return Ok(Duration::ZERO);
        }
        if let Some(refusal) = identity_refusal(&error) {
            return Ok(self.on_refused(refusal, &error).await);
        }
        // With access control on, another cluster rejects the node token before it looks at the cluster ID.
        let has_joined_a_cluster = !self.context.identity.get().cluster_id.is_empty();
        if status == Some(StatusCode::FORBIDDEN) && has_joined_a_cluster {
            return Ok(self.on_refused(IdentityRefusal::OtherCluster, &error).await);
        }
        if matches!(status, Some(StatusCode::BAD_REQUEST | StatusCode::FORBIDDEN)) {
            return Err(error);
        }
        if !self.has_warned {
            tracing::warn!("{error}; tasks keep running while the agent tries again");
            self.has_warned = true;
        }
        // Jitter keeps a fleet from reconnecting all at once.
        Ok(RETRY.min(self.period() / 2).mul_f64(0.5 + fastrand::f64()))
    }

    /// Acts on the server's refusal of a registration. Returns how long to wait before the next one.
    async fn on_refused(&self, refusal: IdentityRefusal, error: &ClientError) -> Duration {
        if *self.context.registration_state.borrow() != RegistrationState::Refused(refusal) {
            if refusal == IdentityRefusal::DuplicateAgent {
                self.context.identity.update(|identity| identity.note_duplicate());
                // `data_dir::watch` retries a failed save.
                let _ = self.context.identity.save().await;
            }
            tracing::warn!("{}; the server says: {error}", advice(refusal));
            self.context.registration_state.send_replace(RegistrationState::Refused(refusal));
        }
        match refusal {
            IdentityRefusal::OtherCluster => REFUSED_RETRY,
            IdentityRefusal::DuplicateAgent => DUPLICATE_RETRY,
            IdentityRefusal::SessionPending => RETRY * 2,
        }
    }
}

fn identity_refusal(error: &ClientError) -> Option<IdentityRefusal> {
    let ClientError::Refused { status: StatusCode::CONFLICT, text } = error else { return None };
    let (code, _) = text.split_once(':')?;
    [IdentityRefusal::OtherCluster, IdentityRefusal::DuplicateAgent, IdentityRefusal::SessionPending]
        .into_iter()
        .find(|refusal| refusal.code() == code)
}

fn advice(refusal: IdentityRefusal) -> &'static str {
    match refusal {
        IdentityRefusal::OtherCluster => {
            "this node belongs to another cluster. Its tasks keep running, and the agent keeps trying. If the server \
             lost its data, restore it with `unmoor server --restore FILE`. If it is the wrong server, correct \
             --server. To stop the tasks and join this cluster, start the agent once with --new-identity"
        }
        IdentityRefusal::DuplicateAgent => {
            "another agent is this node, so this one runs nothing. Its data directory is probably a copy, as from a \
             machine image. To join as a node of its own, start this agent once with --new-identity"
        }
        IdentityRefusal::SessionPending => "waiting until the node's last agent is known to be gone",
    }
}
