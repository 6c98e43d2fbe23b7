//! Blocking queries: reads that wait for a change, for a limited time.

use std::sync::Arc;

use futures_util::future::select_all;
use tokio::time::Instant;
use unmoor_state::model::{Index, State, Topic};

use super::{RequestContext, query::MAX_WAIT};
use crate::{
    api::Error,
    server::limits::{Permit, too_many},
};

#[derive(Clone, Copy)]
pub struct BlockingQuery<'a> {
    request: &'a RequestContext,
}

impl<'a> BlockingQuery<'a> {
    pub(super) fn new(request: &'a RequestContext) -> Self {
        Self { request }
    }

    /// The state to answer from, and the topic's index in it. With `?index=N`, first waits for a later index.
    pub async fn read(self, topic: Topic) -> Result<(Arc<State>, Index), Error> {
        let seen: Index = self.request.query.parsed("index", "a whole number")?.unwrap_or(0);
        let will_wait = self.request.state().index_of(&topic) <= seen;
        let _permit = if will_wait { self.acquire_permit()? } else { None };
        self.wait_for(self.request.context().store.changed(&topic, seen)).await?;
        let state = self.request.state();
        let index = state.index_of(&topic);
        Ok((state, index))
    }

    /// Counts the request against `max_blocking_queries`. Nodes are exempt, and get no permit.
    pub fn acquire_permit(self) -> Result<Option<Permit>, Error> {
        if self.request.access.node.is_some() {
            return Ok(None);
        }
        let api = &self.request.api;
        let limit = api.endpoint.settings.load().config.http.max_blocking_queries.get() as usize;
        let permit = api
            .endpoint
            .usage
            .blocking_queries
            .try_acquire(1, limit)
            .ok_or_else(|| too_many("blocking queries"))?;
        Ok(Some(permit))
    }

    /// Waits for the event for as long as the request's `wait` allows.
    pub async fn wait_for<T>(self, event: impl Future<Output = T>) -> Result<Option<T>, Error> {
        let wait = self.request.query.wait()?.unwrap_or(MAX_WAIT);
        Ok(self.wait_until(Instant::now() + wait, event).await)
    }

    /// `None` if the deadline passes or the server shuts down before the event.
    pub async fn wait_until<T>(self, deadline: Instant, event: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            value = event => Some(value),
            () = self.request.api.endpoint.closing.cancelled() => None,
            () = tokio::time::sleep_until(deadline) => None,
        }
    }

    /// Waits for one of the topics to change from what it is in `state`. Returns whether one did in time.
    pub async fn any_change(self, state: &State, topics: &[Topic], deadline: Instant) -> bool {
        if Instant::now() >= deadline {
            return false;
        }
        let store = &self.request.context().store;
        let changes = topics.iter().map(|topic| Box::pin(store.changed(topic, state.index_of(topic))));
        self.wait_until(deadline, select_all(changes)).await.is_some()
    }
}
