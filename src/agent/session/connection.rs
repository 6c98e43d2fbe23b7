//! The agent's requests in the node protocol. Each loop retries through any outage.

use std::{convert::Infallible, sync::Arc, time::Duration};

use reqwest::{Method, RequestBuilder};
use serde::de::IgnoredAny;
use tokio::sync::watch;

use crate::{
    agent::{context::Context, os::clock::sleep},
    wire::protocol::{Assignment, JOIN_HEADER, Registration},
};

pub const RETRY: Duration = Duration::from_millis(250);
/// Names the first few allocations that the server does not list, but that have not ended.
const UNLISTED_ATTRIBUTE: &str = "unique.unmoor.unlisted";
/// How long one blocking query lasts, and so the longest that a dead connection goes unnoticed.
pub const POLL: Duration = Duration::from_secs(60);

pub struct Connection {
    pub context: Arc<Context>,
    join_token: Option<String>,
    /// Counts the times that the agent has connected. Requests from before a reconnect may hang.
    pub reconnects: watch::Sender<u64>,
}

impl Connection {
    pub fn new(context: Arc<Context>, join_token: Option<String>) -> Self {
        Self { context, join_token, reconnects: watch::Sender::new(0) }
    }

    pub fn registration(&self) -> RequestBuilder {
        let profile = &self.context.profile;
        let identity = self.context.identity.get();
        let mut attributes = profile.attributes.clone();
        let unlisted: Vec<String> =
            self.context.unlisted.borrow().iter().take(8).map(|id| id.short()).collect();
        if !unlisted.is_empty() {
            attributes.insert(UNLISTED_ATTRIBUTE.into(), unlisted.join(", "));
        }
        let mut meta = profile.meta.clone();
        meta.extend(self.context.file_meta.current.borrow().clone());
        let mut request = self.context.request(Method::PUT, &[]);
        if let Some(token) = &self.join_token {
            request = request.header(JOIN_HEADER, token);
        }
        request.json(&Registration {
            name: profile.name.to_string(),
            datacenter: profile.datacenter.to_string(),
            secret: identity.secret,
            node_class: profile.class.clone(),
            attributes,
            meta,
            cpu: profile.capacity.cpu,
            memory_mb: profile.capacity.memory_mb,
            plugins: self.context.plugins.reports(),
            cluster_id: identity.cluster_id,
            session: identity.session,
            problem: self.context.problem.borrow().clone(),
        })
    }

    /// Publishes each new list of what this node should run.
    pub async fn watch_allocations(
        &self,
        assignments: &watch::Sender<Option<Vec<Assignment>>>,
    ) -> Infallible {
        let mut reconnects = self.reconnects.subscribe();
        let mut index = 0;
        loop {
            let query = [("index", index.to_string()), ("wait", format!("{}s", POLL.as_secs()))];
            let poll = self.context.client.send_for_large(
                self.context.request(Method::GET, &["allocations"]).query(&query).timeout(POLL + POLL / 4),
            );
            // After any break the server may be another one, whose indexes mean something else.
            index = tokio::select! {
                _ = reconnects.changed() => 0,
                reply = poll => match reply {
                    Ok((list, index)) => {
                        assignments.send_replace(Some(list));
                        index
                    }
                    Err(error) => {
                        tracing::debug!(%error, "cannot read the node's allocations");
                        tokio::select! { () = sleep(RETRY) => 0, _ = reconnects.changed() => 0 }
                    }
                },
            };
        }
    }

    /// Sends what is in the outbox, one request at a time so that reports arrive in order.
    pub async fn send_reports(&self) -> Infallible {
        let mut reconnects = self.reconnects.subscribe();
        loop {
            let batch = self.context.outbox.next_batch().await;
            reconnects.mark_unchanged();
            let request = self.context.request(Method::PUT, &["allocations"]).json(&batch);
            tokio::select! {
                // A reconnect puts everything into the outbox again.
                _ = reconnects.changed() => {}
                reply = self.context.client.send::<IgnoredAny>(request) => {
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
