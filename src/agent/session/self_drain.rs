//! Drains this node when its agent is told to stop (`drain_on_shutdown`).

use std::{sync::Arc, time::Duration};

use reqwest::Method;
use serde::de::IgnoredAny;
use serde_json::json;

use super::connection::{POLL, RETRY};
use crate::{
    agent::{
        context::Context,
        os::clock::{Uptime, sleep, timeout_at},
    },
    api::{DrainState, NodeDrain},
    wire::protocol::Nanos,
};

/// After the deadline the server's stages take their time. This only bounds the wait for a server that is gone.
const DEADLINE_GRACE: Duration = Duration::from_secs(120);

pub struct SelfDrain {
    context: Arc<Context>,
}

impl SelfDrain {
    pub(in crate::agent) fn new(context: Arc<Context>) -> Self {
        Self { context }
    }

    /// Puts the node back into service, if it drained itself at the last shutdown.
    pub async fn cancel(&self) {
        loop {
            let request = self.context.request(Method::DELETE, &["drain"]);
            if self.context.client.send::<IgnoredAny>(request).await.is_ok() {
                return;
            }
            sleep(RETRY * 4).await;
        }
    }

    /// Returns whether the node is empty. The agent must go on running meanwhile.
    pub async fn run(&self, deadline: Duration) -> bool {
        let deadline = Uptime::now() + deadline;
        let drain = async {
            self.start(deadline).await;
            let node = self.wait_for_end().await;
            node.allocs + node.claims == 0
        };
        timeout_at(deadline + DEADLINE_GRACE, drain).await.unwrap_or(false)
    }

    async fn start(&self, deadline: Uptime) {
        loop {
            let body = json!({ "Deadline": Nanos::of(deadline.since(Uptime::now())) });
            let request = self.context.request(Method::PUT, &["drain"]).json(&body);
            let Err(error) = self.context.client.send::<IgnoredAny>(request).await else { return };
            tracing::warn!("cannot start the drain: {error}");
            sleep(RETRY * 4).await;
        }
    }

    async fn wait_for_end(&self) -> NodeDrain {
        let mut index = 0;
        loop {
            let query = [("index", index.to_string()), ("wait", "10s".into())];
            let request = self.context.request(Method::GET, &["drain"]).query(&query).timeout(POLL / 4);
            match self.context.client.send::<NodeDrain>(request).await {
                Ok((node, next)) if node.state == DrainState::Draining => index = next,
                Ok((node, _)) => return node,
                Err(_) => {
                    index = 0;
                    sleep(RETRY).await;
                }
            }
        }
    }
}
