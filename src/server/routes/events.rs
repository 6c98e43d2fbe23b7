//! `/v1/event/stream`: one line of JSON for each commit.

use std::{convert::Infallible, time::Duration};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};
use tokio::time::Instant;
use unmoor_actors::Commit;
use unmoor_state::model::{Area, Index, Level};

use crate::{
    api::Error,
    server::{
        access::{Caller, Permission, READ_JOB, READ_VOLUME},
        limits::Permit,
        request::RequestContext,
    },
    text::{clipped, nearest},
    wire::{
        nomad::event::{EventHeader, TOPICS, event_header, payload},
        protocol::INDEX_HEADER,
    },
};

/// An empty object goes out this often, so that both sides notice a dead connection.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const MAX_TOPICS: usize = 64;

fn permission_for(topic: &str) -> Permission {
    match topic {
        "*" => Permission::TokenOrAnonymous,
        "Node" => Permission::Area(Area::Node, Level::Read),
        "CSIPlugin" => Permission::Area(Area::Plugin, Level::Read),
        "CSIVolume" => Permission::InQueryNamespace(READ_VOLUME),
        "Job" | "Allocation" | "Evaluation" | "Deployment" => Permission::InQueryNamespace(READ_JOB),
        _ => Permission::Management,
    }
}

/// One `topic` parameter. Either part may be `*`.
struct TopicFilter {
    topic: String,
    key: String,
}

impl TopicFilter {
    fn matches(&self, event: &EventHeader) -> bool {
        if self.topic != "*" && self.topic != event.topic {
            return false;
        }
        self.key == "*" || self.key == event.key || event.filter_keys.contains(&self.key)
    }
}

fn topic_filters(request: &RequestContext) -> Result<Vec<TopicFilter>, Error> {
    let mut filters = Vec::new();
    for asked in &request.query.texts("topic") {
        let (topic, key) = asked.split_once(':').unwrap_or((asked, "*"));
        if topic != "*" && !TOPICS.contains(&topic) {
            let guess = nearest(topic, TOPICS).unwrap_or_default();
            return Err(Error::invalid(format!(
                "unknown topic {:?}; did you mean {guess:?}?",
                clipped(topic, 64)
            )));
        }
        request.access.caller.check(permission_for(topic), request.query.namespace())?;
        filters.push(TopicFilter { topic: topic.into(), key: key.into() });
    }
    match filters.len() {
        0 => Ok(vec![TopicFilter { topic: "*".into(), key: "*".into() }]),
        1..=MAX_TOPICS => Ok(filters),
        count => Err(Error::invalid(format!("{count} topics is over the limit of {MAX_TOPICS}"))),
    }
}

struct Subscription {
    request: RequestContext,
    filters: Vec<TopicFilter>,
    /// The client has been sent everything up to this index.
    sent_index: Index,
    /// True at first for a client that gave an `index`, since the commits from there may be gone.
    may_skip_commits: bool,
    keepalive_at: Instant,
    _permit: Option<Permit>,
}

impl Subscription {
    fn wants(&self, caller: &Caller, event: &EventHeader) -> bool {
        let has_namespace = !event.namespace.is_empty();
        if has_namespace && !self.request.query.covers_namespace(&event.namespace) {
            return false;
        }
        if !self.filters.iter().any(|filter| filter.matches(event)) {
            return false;
        }
        caller.check(permission_for(event.topic), &event.namespace).is_ok()
    }

    fn frame(&self, caller: &Caller, commit: &Commit) -> Option<Value> {
        let state = self.request.state();
        let events = commit.changes.iter().filter_map(|(old, new)| {
            let event = event_header(old.as_ref(), new.as_ref()).filter(|event| self.wants(caller, event))?;
            Some(json!({
                "Topic": event.topic,
                "Type": event.kind,
                "Key": event.key,
                "Namespace": event.namespace,
                "FilterKeys": (!event.filter_keys.is_empty()).then_some(&event.filter_keys),
                "Index": commit.index,
                "Payload": payload(&state, old.as_ref(), new.as_ref())?,
            }))
        });
        let events: Vec<Value> = events.collect();
        if events.is_empty() {
            return None;
        }
        Some(json!({ "Index": commit.index, "Events": events }))
    }

    /// `None` ends the stream: the server stops, the token is no longer valid, or commits were missed.
    async fn next_frame(&mut self) -> Option<Value> {
        loop {
            let api = &self.request.api;
            let next_commit = self.request.context().store.commit_after(self.sent_index);
            let next = tokio::time::timeout_at(self.keepalive_at, next_commit);
            let outcome = api.endpoint.closing.run_until_cancelled(next).await?;
            let caller = api.authenticate(self.request.secret()).ok()?;
            let commit = match outcome {
                Ok(commit) if Instant::now() < self.keepalive_at => commit,
                _ => {
                    self.keepalive_at = Instant::now() + KEEPALIVE_INTERVAL;
                    return Some(json!({}));
                }
            };
            let has_missed_commits = commit.after > self.sent_index;
            if has_missed_commits && !self.may_skip_commits {
                return None;
            }
            self.may_skip_commits = false;
            self.sent_index = commit.index;
            match self.frame(&caller, &commit) {
                Some(frame) => return Some(frame),
                None => tokio::task::yield_now().await,
            }
        }
    }
}

/// With `index`, the stream starts there, or at the oldest commit still held. Without, it starts now.
pub async fn stream(request: RequestContext) -> Result<Response, Error> {
    let from = request.query.parsed::<Index>("index", "a whole number")?.filter(|index| *index > 0);
    let current = request.state().index();
    let filters = topic_filters(&request)?;
    let permit = request.blocking().acquire_permit()?;
    let operator_runtime = request.api.operator_runtime.clone();
    let mut subscription = Subscription {
        request,
        filters,
        sent_index: from.map_or(current, |index| index - 1),
        may_skip_commits: from.is_some(),
        keepalive_at: Instant::now(),
        _permit: permit,
    };
    // The lines are made on the operators' threads, and only copied on the connection's.
    let (sender, mut lines) = tokio::sync::mpsc::channel(1);
    operator_runtime.spawn(async move {
        let feed = async {
            while let Some(frame) = subscription.next_frame().await
                && sender.send(format!("{frame}\n")).await.is_ok()
            {}
        };
        tokio::select! { () = feed => {}, () = sender.closed() => {} }
    });
    let body = Body::from_stream(futures_util::stream::poll_fn(move |context| {
        lines.poll_recv(context).map(|line| line.map(Ok::<_, Infallible>))
    }));
    Ok(([("content-type", "application/json".into()), (INDEX_HEADER, current.to_string())], body)
        .into_response())
}
