//! `/v1/event/stream`: one line of JSON for each commit.

use std::{convert::Infallible, mem, sync::Arc, time::Duration};

use axum::{
    body::{Body, Bytes},
    response::{IntoResponse, Response},
};
use tokio::{
    sync::mpsc::Sender,
    time::{Instant, timeout, timeout_at},
};
use unmoor_actors::Commit;
use unmoor_state::model::{Area, Index, Level};

use crate::{
    api::Error,
    server::{
        access::{Caller, Permission, READ_JOB, READ_VOLUME},
        event_lines::line_for,
        limits::Permit,
        request::RequestContext,
    },
    text::{clipped, nearest},
    wire::{
        nomad::event::{EventHeader, TOPICS},
        protocol::INDEX_HEADER,
    },
};

/// An empty object goes out this often, so that both sides notice a dead connection.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const MAX_TOPICS: usize = 64;
/// After a write, a reader pauses this long for each other reader. What comes meanwhile goes out in one write, so
/// the writes of all readers together have a limit. The first event after a quiet time goes out at once.
const PAUSE_PER_READER: Duration = Duration::from_micros(250);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// Lines are joined into one write up to this size. A larger one is shared between the readers, and not copied.
const JOINED_BYTES: usize = 64 << 10;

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
    _permits: [Option<Permit>; 2],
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

    /// Sends lines until the server stops, the token is no longer valid, or commits were missed.
    async fn feed(mut self, sender: &Sender<Bytes>) -> Option<Infallible> {
        let api = self.request.api.clone();
        let role_context = self.request.role_context.clone();
        let store = &role_context.context.store;
        loop {
            // Before the commits are fetched, so that no reminder is missed.
            let journal_fills = store.until_journal_fills();
            let next = timeout_at(self.keepalive_at, store.commits_after(self.sent_index));
            let commits = api.endpoint.closing.run_until_cancelled(next).await?;
            let caller = api.authenticate(self.request.secret()).ok()?;
            if self.keepalive_at <= Instant::now() {
                self.keepalive_at = Instant::now() + KEEPALIVE_INTERVAL;
                sender.send(Bytes::from_static(b"{}\n")).await.ok()?;
            }
            if let Ok(commits) = commits {
                self.send_commits(&caller, &commits, sender).await?;
                let _ = timeout(self.pause(), journal_fills).await;
            }
        }
    }

    fn pause(&self) -> Duration {
        let others = self.request.api.endpoint.usage.event_streams.in_use().saturating_sub(1);
        PAUSE_PER_READER.saturating_mul(others as u32).min(LONGEST_PAUSE)
    }

    /// `None` ends the stream.
    async fn send_commits(
        &mut self,
        caller: &Caller,
        commits: &[Arc<Commit>],
        sender: &Sender<Bytes>,
    ) -> Option<()> {
        let state = self.request.state();
        let mut joined = Vec::new();
        let mut has_missed_commits = false;
        for commit in commits {
            has_missed_commits = commit.after > self.sent_index && !self.may_skip_commits;
            if has_missed_commits {
                break;
            }
            self.may_skip_commits = false;
            self.sent_index = commit.index;
            tokio::task::coop::consume_budget().await;
            let Some(line) = line_for(&state, commit, |event| self.wants(caller, event)) else { continue };
            if !joined.is_empty() && joined.len() + line.len() > JOINED_BYTES {
                sender.send(mem::take(&mut joined).into()).await.ok()?;
            }
            if line.len() > JOINED_BYTES {
                sender.send(line).await.ok()?;
            } else {
                joined.extend_from_slice(&line);
            }
        }
        if !joined.is_empty() {
            sender.send(joined.into()).await.ok()?;
        }
        (!has_missed_commits).then_some(())
    }
}

/// With `index`, the stream starts there, or at the oldest commit still held. Without, it starts now.
pub async fn stream(request: RequestContext) -> Result<Response, Error> {
    let from = request.query.parsed::<Index>("index", "a whole number")?.filter(|index| *index > 0);
    let current = request.state().index();
    let filters = topic_filters(&request)?;
    let permit = request.blocking().acquire_permit()?;
    let reader = request.api.endpoint.usage.event_streams.try_acquire(1, usize::MAX);
    let operator_runtime = request.api.operator_runtime.clone();
    let subscription = Subscription {
        request,
        filters,
        sent_index: from.map_or(current, |index| index - 1),
        may_skip_commits: from.is_some(),
        keepalive_at: Instant::now(),
        _permits: [permit, reader],
    };
    // The lines are made on the operators' threads, and only copied on the connection's.
    let (sender, mut lines) = tokio::sync::mpsc::channel(1);
    operator_runtime.spawn(async move {
        tokio::select! { _ = subscription.feed(&sender) => {}, () = sender.closed() => {} }
    });
    let body = Body::from_stream(futures_util::stream::poll_fn(move |context| {
        lines.poll_recv(context).map(|line| line.map(Ok::<_, Infallible>))
    }));
    Ok(([("content-type", "application/json".into()), (INDEX_HEADER, current.to_string())], body)
        .into_response())
}
