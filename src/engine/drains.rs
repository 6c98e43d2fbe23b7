//! Calls that start, cancel, follow and forecast drains.

use std::sync::Arc;

use unmoor_actors::EngineContext;
use unmoor_state::{
    drain::DrainCommand,
    model::{Labels, Topic},
};

use super::Engine;
#[cfg(doc)]
use crate::api::DrainState;
use crate::{
    api::{
        Drain, Error, ErrorKind, Execution, Forecast, NodeDrain, Reader, Started, lookup, wording::Audience,
    },
    operator,
};

impl Engine {
    /// Starts the drains, or changes those that are under way. Nothing starts if any part of it is refused.
    pub async fn drain(&self, drain: &Drain) -> Result<Started, Error> {
        operator::start_drain(&*self.leading()?, drain, None, self.audit(&drain.reason)).await
    }

    /// Ends a node's drain and makes the node eligible. What has moved stays where it is.
    pub async fn cancel_drain(&self, node: &str) -> Result<(), Error> {
        self.submit(DrainCommand::Cancel {
            node: self.observed_node_id(node).await?,
            mark_eligible: true,
            meta: Labels::new(),
            by: None,
        })
        .await
    }

    /// How far the node's drain has come.
    pub fn drain_progress(&self, node: &str) -> Result<NodeDrain, Error> {
        let context = self.leading()?;
        let state = context.store.snapshot();
        let node = lookup::node(&state, node, lookup::CAREFUL_PREFIX)?;
        Ok(NodeDrain::of(&context, &state, &node, Some(Reader::embedder())))
    }

    /// Waits until the node is no longer draining. Only [`DrainState::Drained`] means that it may be powered off.
    pub async fn drain_ended(&self, node: &str) -> Result<NodeDrain, Error> {
        let id = self.observed_node_id(node).await?;
        let mut index = 0;
        loop {
            let state = self.changed(Topic::Node(id), index).await?;
            if state.node(id).is_none_or(|node| node.drain.is_none()) {
                if !state.is_attached() {
                    return self.drain_progress(&id.to_string());
                }
                if !state.awaits_sync() {
                    return self.drain_progress(node);
                }
                // Only the sync shows whether a node that was drained is still empty.
                self.changed(Topic::HostFeed, state.index_of(&Topic::HostFeed)).await?;
                continue;
            }
            index = state.index_of(&Topic::Node(id));
        }
    }

    /// What [`Self::drain`] would do. It changes nothing, and blocks for about a millisecond for each move.
    pub fn forecast(&self, drain: &Drain) -> Result<Forecast, Error> {
        Forecast::of(&*self.leading()?, drain, Audience::Embedder)
    }

    /// As [`Self::forecast`], but on tokio's blocking pool, so that it does not hold up the caller's runtime.
    pub async fn forecast_async(&self, drain: &Drain) -> Result<Forecast, Error> {
        self.observed_state().await?;
        if matches!(self.shared.execution, Execution::Inline) {
            return self.forecast(drain);
        }
        let drain = drain.clone();
        let run = |context: Arc<EngineContext>| async move {
            tokio::task::spawn_blocking(move || Forecast::of(&context, &drain, Audience::Embedder)).await
        };
        self.while_leading(run).await?.map_err(|error| {
            Error::new(ErrorKind::Internal, format!("the forecast did not finish: {error}"))
        })?
    }
}
