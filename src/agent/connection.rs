//! The agent's side of the node protocol. Each loop rides out any outage by trying again.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use reqwest::{Method, RequestBuilder, StatusCode};
use serde::de::IgnoredAny;
use tokio::sync::watch;

use super::{
    Context, Standing,
    clock::{Uptime, sleep},
};
use crate::{
    client::ClientError,
    wire::protocol::{Assignment, ContactReply, IdentityRefusal, JOIN_HEADER, Registration},
};

pub const RETRY: Duration = Duration::from_millis(250);
/// How often an agent that was refused as its node asks again.
const REFUSED_RETRY: Duration = Duration::from_secs(2);
const DUPLICATE_RETRY: Duration = Duration::from_secs(10);
/// Names the first few allocations that the server does not list, but that have not ended.
const UNLISTED_ATTRIBUTE: &str = "unique.unmoor.unlisted";
const SHORTEST_BEAT: Duration = Duration::from_millis(20);
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(1);
/// How long one blocking query lasts, and so the longest that a dead connection goes unnoticed.
pub const POLL: Duration = Duration::from_secs(60);

pub struct Link {
    context: Arc<Context>,
    join_token: Option<String>,
    /// Counts the times that contact was made or regained. Open connections may be dead by then.
    pub contacts: watch::Sender<u64>,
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

impl Link {
    /// Acts on the server's refusal of a registration. Returns how long to wait before the next one.
    async fn take_refusal(&self, refusal: IdentityRefusal, error: &ClientError) -> Duration {
        if *self.context.standing.borrow() != Standing::Refused(refusal) {
            if refusal == IdentityRefusal::DuplicateAgent {
                self.context.identity.update(|identity| identity.note_duplicate());
                // The watcher of the data directory tries again.
                let _ = self.context.identity.save().await;
            }
            tracing::warn!("{}; the server says: {error}", advice(refusal));
            self.context.standing.send_replace(Standing::Refused(refusal));
        }
        match refusal {
            IdentityRefusal::OtherCluster => REFUSED_RETRY,
            IdentityRefusal::DuplicateAgent => DUPLICATE_RETRY,
            IdentityRefusal::SessionPending => RETRY * 2,
        }
    }

    fn take_acceptance(&self, reply: &ContactReply, sent_at: Uptime) {
        // The path may hold the lease of a new node by now.
        if !self.context.has_lost_identity() {
            self.context.lease.renew(sent_at);
        }
        self.context.identity.update(|identity| identity.note_accepted(&reply.cluster_id));
        self.context.standing.send_if_modified(|standing| {
            std::mem::replace(standing, Standing::Accepted) != Standing::Accepted
        });
    }

    pub fn new(context: Arc<Context>, join_token: Option<String>) -> Self {
        Self { context, join_token, contacts: watch::Sender::new(0) }
    }

    fn registration(&self) -> RequestBuilder {
        let profile = &self.context.profile;
        let identity = self.context.identity.get();
        let mut attributes = profile.attributes.clone();
        let unlisted: Vec<String> =
            self.context.unlisted.borrow().iter().take(8).map(|id| id.short()).collect();
        if !unlisted.is_empty() {
            attributes.insert(UNLISTED_ATTRIBUTE.into(), unlisted.join(", "));
        }
        let request = self.context.request(Method::PUT, &[]);
        self.join_token.iter().fold(request, |request, token| request.header(JOIN_HEADER, token)).json(
            &Registration {
                name: profile.name.to_string(),
                datacenter: profile.datacenter.to_string(),
                secret: identity.secret,
                node_class: profile.class.clone(),
                attributes,
                meta: profile.meta.clone(),
                cpu: profile.capacity.cpu,
                memory_mb: profile.capacity.memory_mb,
                plugins: self.context.plugins.reports(),
                cluster_id: identity.cluster_id,
                session: identity.session,
                problem: self.context.problem.borrow().clone(),
            },
        )
    }

    /// Registers and sends heartbeats. Returns only with a refusal that trying again cannot cure.
    pub async fn keep_in_touch(&self) -> ClientError {
        let (mut is_registered, mut is_in_touch, mut has_warned) = (false, false, false);
        let (mut spans, mut ttl) = (self.context.lease.spans.subscribe(), Duration::from_secs(10));
        let (mut plugins, mut turn) = (self.context.plugins.known.subscribe(), 0);
        let mut unlisted = self.context.unlisted.subscribe();
        let mut problem = self.context.problem.subscribe();
        loop {
            is_registered &= !plugins.has_changed().unwrap_or(false);
            is_registered &= !problem.has_changed().unwrap_or(false);
            problem.mark_unchanged();
            is_registered &= !unlisted.has_changed().unwrap_or(false);
            unlisted.mark_unchanged();
            plugins.mark_unchanged();
            let shortest_lease =
                spans.borrow_and_update().values().min().map_or(Duration::MAX, |span| *span / 3);
            let period = |ttl: Duration| (ttl / 2).min(shortest_lease).max(SHORTEST_BEAT);
            let request = if is_registered {
                self.context.request(Method::PUT, &["heartbeat"])
            } else {
                self.registration()
            };
            let sent_at = Uptime::now();
            let pause = match self
                .context
                .client
                .send::<ContactReply>(request.timeout(period(ttl).max(SHORTEST_TIMEOUT)))
                .await
            {
                Ok((reply, _)) => {
                    self.take_acceptance(&reply, sent_at);
                    // With another leader or another server, the open polls may wait on one that is frozen.
                    let (old_term, new_turn) =
                        (self.context.term.swap(reply.term, Ordering::SeqCst), self.context.client.turn());
                    is_in_touch &=
                        (old_term, std::mem::replace(&mut turn, new_turn)) == (reply.term, new_turn);

                    if !is_in_touch {
                        tracing::info!(node = %self.context.id, name = &*self.context.profile.name, "in touch with the server");
                        self.contacts.send_modify(|count| *count += 1);
                    }
                    if !is_in_touch || reply.status == "initializing" {
                        self.context.outbox.resend_all();
                    }
                    (is_registered, is_in_touch, has_warned, ttl) =
                        (true, true, false, reply.heartbeat_ttl.get());
                    period(ttl).saturating_sub(Uptime::now().since(sent_at))
                }
                // Only a registration shows the earlier sessions, which a server that was restored may need.
                Err(error)
                    if is_registered
                        && matches!(error.status(), Some(StatusCode::NOT_FOUND | StatusCode::CONFLICT)) =>
                {
                    (is_registered, is_in_touch) = (false, false);
                    Duration::ZERO
                }
                Err(error) if let Some(refusal) = identity_refusal(&error) => {
                    is_in_touch = false;
                    self.take_refusal(refusal, &error).await
                }
                // With access control on, another cluster turns down the node token before it looks at the cluster ID.
                Err(error)
                    if error.status() == Some(StatusCode::FORBIDDEN)
                        && !self.context.identity.get().cluster_id.is_empty() =>
                {
                    is_in_touch = false;
                    self.take_refusal(IdentityRefusal::OtherCluster, &error).await
                }
                Err(error)
                    if matches!(error.status(), Some(StatusCode::BAD_REQUEST | StatusCode::FORBIDDEN)) =>
                {
                    return error;
                }
                Err(error) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("{error}; tasks keep running while the agent tries again");
                    }
                    is_in_touch = false;
                    // Jitter keeps a fleet from returning in step.
                    RETRY.min(period(ttl) / 2).mul_f64(0.5 + fastrand::f64())
                }
            };
            tokio::select! {
                () = sleep(pause) => {}
                _ = spans.changed() => {}
                _ = plugins.changed() => is_registered = false,
                _ = unlisted.changed() => is_registered = false,
                _ = problem.changed() => is_registered = false,
            }
        }
    }

    /// Publishes each new list of what this node should run.
    pub async fn follow(&self, lists: &watch::Sender<Option<Vec<Assignment>>>) -> Infallible {
        let (mut contacts, mut index) = (self.contacts.subscribe(), 0);
        loop {
            let query = [("index", index.to_string()), ("wait", format!("{}s", POLL.as_secs()))];
            let poll = self.context.client.send_for_large(
                self.context.request(Method::GET, &["allocations"]).query(&query).timeout(POLL + POLL / 4),
            );
            // After any break the server may be another one, whose indexes mean something else.
            index = tokio::select! {
                _ = contacts.changed() => 0,
                reply = poll => match reply {
                    Ok((list, index)) => {
                        lists.send_replace(Some(list));
                        index
                    }
                    Err(error) => {
                        tracing::debug!(%error, "cannot read the node's allocations");
                        tokio::select! { () = sleep(RETRY) => 0, _ = contacts.changed() => 0 }
                    }
                },
            };
        }
    }

    /// Sends what is in the outbox, one request at a time so that reports arrive in order.
    pub async fn report(&self) -> Infallible {
        let mut contacts = self.contacts.subscribe();
        loop {
            let batch = self.context.outbox.next_batch().await;
            contacts.mark_unchanged();
            tokio::select! {
                // New contact puts everything into the outbox again.
                _ = contacts.changed() => {}
                reply = self.context.client.send::<IgnoredAny>(self.context.request(Method::PUT, &["allocations"]).json(&batch)) => {
                    if let Err(error) = reply {
                        tracing::debug!(%error, "cannot report");
                        sleep(RETRY).await;
                        self.context.outbox.resend_all();
                    }
                }
            }
        }
    }
}
