//! A node's drain of itself, when its agent is told to stop.

use std::{sync::Arc, time::Duration};

use reqwest::Method;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{
    Context,
    clock::{Uptime, sleep, timeout_at},
    link::{POLL, RETRY},
};
use crate::{
    api::{DrainState, NodeDrain},
    wire::protocol::Nanos,
};

/// After the deadline the server's stages take their time. This only bounds the wait for a server that is gone.
const OVERTIME: Duration = Duration::from_secs(120);

pub struct Door(pub(super) Arc<Context>);

impl Door {
    /// Puts the node back into service, if it took itself out.
    pub async fn come_back(&self) {
        while self.0.client.send::<IgnoredAny>(self.0.request(Method::DELETE, &["drain"])).await.is_err() {
            sleep(RETRY * 4).await;
        }
    }

    /// Returns whether the node is empty. The agent must go on running meanwhile.
    pub async fn leave(&self, deadline: Duration) -> bool {
        let (context, began) = (&self.0, Uptime::now());
        let drain = async {
            let body =
                || json!({ "Deadline": Nanos::of(deadline.saturating_sub(Uptime::now().since(began))) });
            while let Err(error) = context
                .client
                .send::<IgnoredAny>(context.request(Method::PUT, &["drain"]).json(&body()))
                .await
            {
                tracing::warn!("cannot start the drain: {error}");
                sleep(RETRY * 4).await;
            }
            let mut index = 0;
            loop {
                let query = [("index", index.to_string()), ("wait", "10s".into())];
                match context
                    .client
                    .send::<NodeDrain>(
                        context.request(Method::GET, &["drain"]).query(&query).timeout(POLL / 4),
                    )
                    .await
                {
                    Ok((node, next)) if node.state == DrainState::Draining => index = next,
                    Ok((node, _)) => return node.allocs + node.claims == 0,
                    Err(_) => (index, ()) = (0, sleep(RETRY).await),
                }
            }
        };
        timeout_at(began + deadline + OVERTIME, drain).await.unwrap_or(false)
    }
}
