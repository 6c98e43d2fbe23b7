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
        nomad::event::{Heading, TOPICS, heading, payload},
        protocol::INDEX_HEADER,
    },
};

/// An empty object goes out this often, so that both sides notice a dead connection.
const PULSE: Duration = Duration::from_secs(10);
const MOST_TOPICS: usize = 64;

fn need_for(topic: &str) -> Permission {
    match topic {
        "*" => Permission::TokenOrAnonymous,
        "Node" => Permission::Area(Area::Node, Level::Read),
        "CSIPlugin" => Permission::Area(Area::Plugin, Level::Read),
        "CSIVolume" => Permission::InQueryNamespace(READ_VOLUME),
        "Job" | "Allocation" | "Evaluation" | "Deployment" => Permission::InQueryNamespace(READ_JOB),
        _ => Permission::Management,
    }
}

struct Follower {
    request: RequestContext,
    /// Topics with their keys. Either may be `*`.
    topics: Vec<(String, String)>,
    /// The index that it has been told everything up to.
    at: Index,
    has_begun: bool,
    pulse_at: Instant,
    _place: Option<Permit>,
}

fn topics(request: &RequestContext) -> Result<Vec<(String, String)>, Error> {
    let mut topics = Vec::new();
    for asked in &request.query.texts("topic") {
        let (topic, key) = asked.split_once(':').unwrap_or((asked, "*"));
        if topic != "*" && !TOPICS.contains(&topic) {
            let guess = nearest(topic, TOPICS).unwrap_or_default();
            return Err(Error::invalid(format!(
                "unknown topic {:?}; did you mean {guess:?}?",
                clipped(topic, 64)
            )));
        }
        request.access.caller.check(need_for(topic), request.query.namespace())?;
        topics.push((topic.to_owned(), key.to_owned()));
    }
    match topics.len() {
        0 => Ok(vec![("*".into(), "*".into())]),
        1..=MOST_TOPICS => Ok(topics),
        count => Err(Error::invalid(format!("{count} topics is over the limit of {MOST_TOPICS}"))),
    }
}

impl Follower {
    fn wants(&self, caller: &Caller, event: &Heading) -> bool {
        let is_asked = |(topic, key): &(String, String)| {
            (topic == "*" || topic == event.topic)
                && (key == "*" || *key == event.key || event.filter_keys.contains(key))
        };
        let is_near =
            event.namespace.is_empty() || [&*event.namespace, "*"].contains(&self.request.query.namespace());
        is_near
            && self.topics.iter().any(is_asked)
            && caller.check(need_for(event.topic), &event.namespace).is_ok()
    }

    fn frame(&self, caller: &Caller, commit: &Commit) -> Option<Value> {
        let state = self.request.state();
        let events = commit.changes.iter().filter_map(|(old, new)| {
            let event = heading(old.as_ref(), new.as_ref()).filter(|event| self.wants(caller, event))?;
            Some(json!({
                "Topic": event.topic,
                "Type": event.kind,
                "Key": event.key,
                "Namespace": event.namespace,
                "FilterKeys": (!event.filter_keys.is_empty()).then_some(&event.filter_keys),
                "Index": commit.index,
                "Payload": payload(&state, new.as_ref().or(old.as_ref())?, new.is_none()),
            }))
        });
        Some(events.collect::<Vec<Value>>())
            .filter(|events| !events.is_empty())
            .map(|events| json!({ "Index": commit.index, "Events": events }))
    }

    /// `None` ends the stream: the server stops, the token is no longer good, or commits were missed.
    async fn next(&mut self) -> Option<Value> {
        loop {
            let api = &self.request.api;
            let next =
                tokio::time::timeout_at(self.pulse_at, self.request.context().store.commit_after(self.at));
            let commit = api.closing.run_until_cancelled(next).await?.ok();
            let caller = api.authenticate(self.request.secret()).ok()?;
            let Some(commit) = commit.filter(|_| Instant::now() < self.pulse_at) else {
                self.pulse_at = Instant::now() + PULSE;
                return Some(json!({}));
            };
            if std::mem::replace(&mut self.has_begun, true) && commit.after > self.at {
                return None;
            }
            self.at = commit.index;
            match self.frame(&caller, &commit) {
                Some(frame) => return Some(frame),
                None => tokio::task::yield_now().await,
            }
        }
    }
}

/// With `index`, it starts there, or at the oldest commit still held. Without, it starts now.
pub async fn stream(request: RequestContext) -> Result<Response, Error> {
    let (from, now) = (
        request.query.parsed::<Index>("index", "a whole number")?.filter(|index| *index > 0),
        request.state().index(),
    );
    let (topics, place, operator_runtime) =
        (topics(&request)?, request.blocking().acquire_permit()?, request.api.operator_runtime.clone());
    let mut follower = Follower {
        request,
        topics,
        at: from.map_or(now, |index| index - 1),
        has_begun: from.is_none(),
        pulse_at: Instant::now(),
        _place: place,
    };
    // The lines are made on the operators' threads, and only copied on the connection's.
    let (sender, mut lines) = tokio::sync::mpsc::channel(1);
    operator_runtime.spawn(async move {
        let feed = async {
            while let Some(frame) = follower.next().await
                && sender.send(format!("{frame}\n")).await.is_ok()
            {}
        };
        tokio::select! { () = feed => {}, () = sender.closed() => {} }
    });
    let body = Body::from_stream(futures_util::stream::poll_fn(move |context| {
        lines.poll_recv(context).map(|line| line.map(Ok::<_, Infallible>))
    }));
    Ok(([("content-type", "application/json".into()), (INDEX_HEADER, now.to_string())], body).into_response())
}
