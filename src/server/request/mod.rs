//! One request: its query, its body, and the reads and writes that it makes.

use std::{collections::BTreeMap, str::FromStr, sync::Arc, time::Duration};

use axum::{
    body::{Body, Bytes, HttpBody},
    extract::{FromRequest, Query, Request},
    http::{HeaderMap, Uri, request::Parts},
};
use futures_util::{StreamExt, future::select_all};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::Instant;
use unmoor_actors::EngineContext;
use unmoor_state::{
    command::{Command, apply},
    explain::Waiter,
    model::{
        Changes, DEFAULT_NAMESPACE, IdSource, Index, JobKey, NodeId, Outcome, Stamp, State, TokenId, Topic,
        VolumeKey,
    },
};

use super::{
    Api,
    access::{Caller, Need, READ_JOB, READ_VOLUME, denied, secret_in},
    gate::{Pass, busy},
    throttle::Share,
    unsupported,
};
use crate::{
    api::{Error, ErrorKind, lookup},
    leader::state::Seat,
    text::{clipped, decode},
};

const MAX_BODY_BYTES: usize = 4 << 20;
/// Of all operators together.
const BODY_BYTES_AT_ONCE: usize = 256 << 20;
const LONGEST_WAIT: Duration = Duration::from_secs(300);

pub(super) struct Call {
    pub api: Arc<Api>,
    pub caller: Caller,
    pub seat: Arc<Seat>,
    uri: Uri,
    need: Need,
    node: Option<NodeId>,
    query: BTreeMap<String, String>,
    headers: HeaderMap,
    body: Bytes,
    _room: Option<Share>,
}

/// Reads a body of at most `limit` bytes, if it comes within `patience`.
pub(super) async fn read_body(body: Body, limit: usize, patience: Duration) -> Result<Bytes, Error> {
    let too_large =
        || Error::new(ErrorKind::TooLarge, format!("the body is over the limit of {} MiB", limit >> 20));
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    let read = async {
        let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
        while let Some(chunk) = chunks.next().await {
            bytes.extend(chunk.map_err(|error| Error::invalid(format!("cannot read the body: {error}")))?);
            if bytes.len() > limit {
                return Err(too_large());
            }
        }
        Ok(bytes.into())
    };
    tokio::time::timeout(patience, read)
        .await
        .map_err(|_| Error::invalid(format!("the body did not arrive within {patience:?}")))?
}

impl FromRequest<Arc<Api>> for Call {
    type Rejection = Error;

    async fn from_request(request: Request, api: &Arc<Api>) -> Result<Self, Error> {
        let AnyRegion(call) = AnyRegion::from_request(request, api).await?;
        call.check_region()?;
        Ok(call)
    }
}

/// A request whose `region` its handler has yet to check.
pub(super) struct AnyRegion(pub Call);

impl FromRequest<Arc<Api>> for AnyRegion {
    type Rejection = Error;

    async fn from_request(request: Request, api: &Arc<Api>) -> Result<Self, Error> {
        let (Parts { uri, headers, mut extensions, .. }, body) = request.into_parts();
        let Pass { caller, need, node, query } =
            extensions.remove().ok_or_else(|| denied("this route declares no need"))?;
        let size =
            body.size_hint().upper().map_or(MAX_BODY_BYTES, |size| size.min(MAX_BODY_BYTES as u64) as usize);
        let room = match node {
            None => Some(
                api.tallies
                    .body_bytes
                    .take(size, BODY_BYTES_AT_ONCE)
                    .ok_or_else(|| busy("large requests at once"))?,
            ),
            Some(_) => None,
        };
        let patience = api.tuning.load().config.http.read_timeout;
        let body = read_body(body, MAX_BODY_BYTES, patience).await?;
        let seat = extensions.remove().ok_or_else(|| denied("this route declares no need"))?;
        let call =
            Call { seat, api: api.clone(), caller, uri, need, node, query, headers, body, _room: room };
        if let Some(expression) = call.text("filter") {
            return Err(unsupported::filter(expression));
        }
        Ok(Self(call))
    }
}

/// A truth value in a query, in any spelling that Nomad takes.
pub(super) fn boolean(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

/// Go clients send `null` for what they leave unset.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

impl Call {
    pub fn context(&self) -> &EngineContext {
        &self.seat.context
    }

    pub fn state(&self) -> Arc<State> {
        self.context().store.snapshot()
    }

    pub fn path(&self) -> &str {
        self.uri.path()
    }

    pub fn check_region(&self) -> Result<(), Error> {
        match self.text("region") {
            None | Some("global") => Ok(()),
            Some(other) => Err(Error::invalid(format!(
                "Region {:?} does not exist; the only one is \"global\"",
                clipped(other, 128)
            ))),
        }
    }

    /// Whether the `nomad` CLI may have sent this. It has the default user agent of every Go program.
    pub fn may_be_from_nomad_cli(&self) -> bool {
        self.header("user-agent").is_some_and(|agent| agent.starts_with("Go-http-client/"))
    }

    pub fn token(&self) -> Option<&str> {
        secret_in(&self.headers)
    }

    pub fn accessor(&self) -> Option<TokenId> {
        self.caller.token.as_ref().map(|token| token.accessor)
    }

    /// The node whose own request this is. Ask again after a wait: it may have been purged, and its ID taken by another.
    pub fn node(&self) -> Result<NodeId, Error> {
        let id = self.node.ok_or_else(|| denied("this is not a node's route"))?;
        self.api.node_calling(&id.to_string(), &self.headers, self.need)
    }

    fn wanted(&self) -> &'static [&'static str] {
        match self.need {
            Need::InQuery(wanted) | Need::InRecord(wanted) | Need::Both(&Need::InRecord(wanted), _) => wanted,
            _ => READ_JOB,
        }
    }

    /// Whether the caller has this route's capability there. For a route that names none, that is `read-job`.
    pub fn may(&self, namespace: &str) -> bool {
        self.caller.may(namespace, self.wanted())
    }

    pub fn require(&self, namespace: &str) -> Result<(), Error> {
        self.caller.require(namespace, self.wanted())
    }

    /// A place among the blocking queries. Those of nodes need none.
    pub fn place_to_wait(&self) -> Result<Option<Share>, Error> {
        let limit = self.api.tuning.load().config.http.max_blocking_queries.get() as usize;
        self.node.map_or_else(
            || self.api.tallies.blocking.take(1, limit).map(Some).ok_or_else(|| busy("blocking queries")),
            |_| Ok(None),
        )
    }

    /// The record whose ID is or starts with `typed`, among those that the caller may reach.
    pub fn find<'s, Id: From<uuid::Uuid>, T: 's, Found: Iterator<Item = &'s T>>(
        &self,
        kind: &str,
        typed: &str,
        within: impl Fn(std::ops::RangeInclusive<Id>) -> Found,
        describe: impl Fn(&T) -> (&str, String),
    ) -> Result<&'s T, Error> {
        let is_whole = typed.parse::<uuid::Uuid>().is_ok();
        let matches = unmoor_state::model::ids_starting_with(typed).into_iter().flat_map(within);
        let found =
            lookup::only(kind, typed, matches.filter(|it| is_whole || self.may(describe(it).0)), |it| {
                describe(it).1
            })?;
        self.require(describe(found).0).map(|()| found)
    }

    /// A query parameter, unless it is missing or empty.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str).filter(|text| !text.is_empty())
    }

    /// Every value of a query parameter that may be repeated.
    pub fn texts(&self, name: &str) -> Vec<String> {
        let pairs = Query::<Vec<(String, String)>>::try_from_uri(&self.uri)
            .map(|Query(pairs)| pairs)
            .unwrap_or_default();
        pairs.into_iter().filter(|(key, _)| key == name).map(|(_, value)| value).collect()
    }

    /// Whether the caller may see this wait.
    pub fn shows(&self, waiter: &Waiter) -> bool {
        let wanted = if matches!(waiter, Waiter::Claim(..)) { READ_VOLUME } else { READ_JOB };
        self.caller.may(waiter.namespace(), wanted)
    }

    pub fn parsed<T: FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>, Error> {
        let parse = |text: &str| {
            text.parse().map_err(|_| {
                Error::invalid(format!("`{name}` must be {expected}, not {:?}", clipped(text, 64)))
            })
        };
        self.text(name).map(parse).transpose()
    }

    /// A truth value that is false unless it is given.
    pub fn flag(&self, name: &str) -> Result<bool, Error> {
        Ok(self.optional_flag(name)?.unwrap_or(false))
    }

    pub fn optional_flag(&self, name: &str) -> Result<Option<bool>, Error> {
        let parse = |text: &str| {
            boolean(text).ok_or_else(|| {
                Error::invalid(format!("`{name}` must be true or false, not {:?}", clipped(text, 64)))
            })
        };
        self.text(name).map(parse).transpose()
    }

    /// Refuses any other query parameter, where a misspelled one would do harm.
    pub fn take_only(&self, known: &[&str]) -> Result<(), Error> {
        let is_known = |name: &str| {
            known.contains(&name) || ["namespace", "region", "index", "wait", "stale"].contains(&name)
        };
        self.query.keys().find(|name| !is_known(name)).map_or(Ok(()), |name| {
            Err(Error::invalid(format!(
                "{:?} is not a parameter here; these are: {}",
                clipped(name, 64),
                known.join(", ")
            )))
        })
    }

    pub fn prefix(&self) -> &str {
        self.text("prefix").unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        self.text("namespace").unwrap_or(DEFAULT_NAMESPACE)
    }

    /// Whether a listing should show what is in that namespace.
    pub fn lists(&self, namespace: &str) -> bool {
        (self.namespace() == "*" || self.namespace() == namespace) && self.may(namespace)
    }

    pub fn job_key(&self, id: &str) -> JobKey {
        JobKey::new(self.namespace(), id)
    }

    /// The body, whatever its content type says. An empty one is an empty object.
    pub fn body(&self) -> Result<Value, Error> {
        let text =
            decode(&self.body).map_err(|cause| Error::invalid(format!("cannot read the body: {cause}")))?;
        let text = if text.trim().is_empty() { "{}" } else { &text };
        let mut value = serde_json::from_str(text)
            .map_err(|error| Error::invalid(format!("the body is not valid JSON: {error}")))?;
        drop_nulls(&mut value);
        Ok(value)
    }

    pub fn typed_body<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_path_to_error::deserialize(self.body()?).map_err(|error| {
            Error::invalid(format!(
                "the body is wrong at `{}`: {}",
                error.path(),
                clipped(&error.inner().to_string(), 256)
            ))
        })
    }

    pub fn wait(&self) -> Result<Option<Duration>, Error> {
        let wait = self.parsed::<humantime::Duration>("wait", "a duration such as 30s")?.map(Duration::from);
        Ok(wait.filter(|wait| !wait.is_zero()).map(|wait| wait.min(LONGEST_WAIT)))
    }

    pub async fn before<T>(&self, limit: Instant, event: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
        biased;
        value = event => Some(value),
        () = self.api.closing.cancelled() => None,
        () = tokio::time::sleep_until(limit) => None,
        }
    }

    /// Waits for the event for as long as the request's `wait` allows.
    pub async fn at_most<T>(&self, event: impl Future<Output = T>) -> Result<Option<T>, Error> {
        Ok(self.before(Instant::now() + self.wait()?.unwrap_or(LONGEST_WAIT), event).await)
    }

    /// Waits for one of the topics to change from what it is in `state`. Returns whether one did by `limit`.
    pub async fn any_change(&self, state: &State, topics: &[Topic], limit: Instant) -> bool {
        let changes =
            topics.iter().map(|topic| Box::pin(self.context().store.changed(topic, state.index_of(topic))));
        Instant::now() < limit && self.before(limit, select_all(changes)).await.is_some()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok().filter(|text| !text.is_empty())
    }

    /// Whether the command would be refused now, for a request that must first ask a plugin.
    pub fn rehearse(&self, command: &Command) -> Result<(), Error> {
        let stamp = Stamp { now: self.context().clock.now(), ids: IdSource::new(0) };
        apply(&mut State::clone(&self.state()), command, stamp, &mut Changes::default())
            .map(drop)
            .map_err(Error::refused)
    }

    pub fn volume_key(&self, id: &str) -> VolumeKey {
        VolumeKey::new(self.namespace(), id)
    }

    /// The state to answer from and the topic's index in it. With `?index=N`, it first waits for a later one.
    pub async fn read(&self, topic: Topic) -> Result<(Arc<State>, Index), Error> {
        let index: Index = self.parsed("index", "a whole number")?.unwrap_or(0);
        let _place = (self.state().index_of(&topic) <= index).then(|| self.place_to_wait()).transpose()?;
        self.at_most(self.context().store.changed(&topic, index)).await?;
        let state = self.state();
        let index = state.index_of(&topic);
        Ok((state, index))
    }

    pub async fn write(&self, command: Command) -> Result<Outcome, Error> {
        self.context().store.try_submit(command).await.map_err(Error::unsubmitted)
    }
}
