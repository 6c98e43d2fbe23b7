//! One request: its query, its body, and the reads and writes that it makes.

use std::{collections::BTreeMap, str::FromStr, sync::Arc, time::Duration};

use axum::{
    body::Bytes,
    extract::{FromRequest, Query, Request},
    http::{HeaderMap, StatusCode},
};
use futures_util::future::select_all;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::Instant;
use unmoor_actors::Hub;
use unmoor_state::{
    Changes, Command, DEFAULT_NAMESPACE, IdSource, Index, JobKey, Outcome, Stamp, State, Topic, VolumeKey,
    apply,
};

use super::{
    Api,
    reply::{Answer, Reply, json},
};
use crate::{
    Error, ErrorKind,
    protocol::TOKEN_HEADER,
    text::{clipped, decode},
};

pub(super) const MAX_BODY_BYTES: usize = 4 << 20;
const LONGEST_WAIT: Duration = Duration::from_secs(300);

pub(super) struct Call {
    pub api: Arc<Api>,
    query: BTreeMap<String, String>,
    headers: HeaderMap,
    body: Bytes,
}

impl FromRequest<Arc<Api>> for Call {
    type Rejection = Error;

    async fn from_request(request: Request, api: &Arc<Api>) -> Result<Self, Error> {
        let Query(query) =
            Query::try_from_uri(request.uri()).map_err(|error| Error::invalid(error.body_text()))?;
        let headers = request.headers().clone();
        let body = Bytes::from_request(request, api).await.map_err(|error| match error.status() {
            StatusCode::PAYLOAD_TOO_LARGE => {
                Error::new(ErrorKind::TooLarge, "the body is over the limit of 4 MiB")
            }
            _ => Error::invalid(error.body_text()),
        })?;
        let call = Self { api: api.clone(), query, headers, body };
        if call.text("filter").is_some() {
            return Err(Error::invalid(
                "`filter` is not supported; use `prefix`, or filter the JSON yourself",
            ));
        }
        check_region(call.text("region"))?;
        Ok(call)
    }
}

fn check_region(region: Option<&str>) -> Result<(), Error> {
    match region {
        None | Some("global") => Ok(()),
        Some(other) => Err(Error::invalid(format!(
            "Region {:?} does not exist; the only one is \"global\"",
            clipped(other, 128)
        ))),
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
    pub fn hub(&self) -> &Hub {
        &self.api.hub
    }

    pub fn state(&self) -> Arc<State> {
        self.hub().store.snapshot()
    }

    pub fn token(&self) -> Option<&str> {
        self.header(TOKEN_HEADER)
    }

    /// A query parameter, unless it is missing or empty.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str).filter(|text| !text.is_empty())
    }

    pub fn parsed<T: FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>, Error> {
        let parse = |text: &str| {
            text.parse().map_err(|_| {
                Error::invalid(format!("`{name}` must be {expected}, not {:?}", clipped(text, 64)))
            })
        };
        self.text(name).map(parse).transpose()
    }

    pub fn flag(&self, name: &str) -> Result<bool, Error> {
        match self.text(name) {
            Some("1") => Ok(true),
            Some("0") => Ok(false),
            _ => Ok(self.parsed(name, "true or false")?.unwrap_or(false)),
        }
    }

    pub fn prefix(&self) -> &str {
        self.text("prefix").unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        self.text("namespace").unwrap_or(DEFAULT_NAMESPACE)
    }

    /// Whether a listing should show what is in that namespace.
    pub fn lists(&self, namespace: &str) -> bool {
        self.namespace() == "*" || self.namespace() == namespace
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

    async fn before<T>(&self, limit: Instant, event: impl Future<Output = T>) -> Option<T> {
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
            topics.iter().map(|topic| Box::pin(self.hub().store.changed(topic, state.index_of(topic))));
        Instant::now() < limit && self.before(limit, select_all(changes)).await.is_some()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok().filter(|text| !text.is_empty())
    }

    /// Whether the command would be refused now, for a request that must first ask a plugin.
    pub fn rehearse(&self, command: &Command) -> Result<(), Error> {
        let stamp = Stamp { now: self.hub().clock.now(), ids: IdSource::new(0) };
        apply(&mut State::clone(&self.state()), command, stamp, &mut Changes::default())
            .map(drop)
            .map_err(Error::refused)
    }

    /// The caller, for the record. `claimed` is what it says of itself.
    pub fn who(&self, claimed: Option<&str>) -> String {
        claimed.map_or("anonymous".into(), |name| format!("{} (unverified)", clipped(name, 128)))
    }

    pub fn volume_key(&self, id: &str) -> VolumeKey {
        VolumeKey::new(self.namespace(), id)
    }

    /// The state to answer from and the topic's index in it. With `?index=N`, it first waits for a later one.
    pub async fn read(&self, topic: Topic) -> Result<(Arc<State>, Index), Error> {
        let index: Index = self.parsed("index", "a whole number")?.unwrap_or(0);
        self.at_most(self.hub().store.changed(&topic, index)).await?;
        let state = self.state();
        let index = state.index_of(&topic);
        Ok((state, index))
    }

    pub async fn write(&self, command: Command) -> Result<Outcome, Error> {
        self.hub().store.try_submit(command).await.map_err(Error::unsubmitted)
    }

    /// One page of a listing. `items` must begin at `next_token`, which `token` makes.
    pub fn page<T>(
        &self,
        index: Index,
        items: impl Iterator<Item = T>,
        token: impl Fn(&T) -> String,
        show: impl Fn(T) -> Value,
    ) -> Answer {
        let size = self.parsed("per_page", "a whole number")?.filter(|size| *size > 0).unwrap_or(usize::MAX);
        let mut items = items.fuse();
        // Each entry becomes text at once, since a tree of values takes many times the memory.
        let shown = items.by_ref().take(size).map(|item| serde_json::value::to_raw_value(&show(item)));
        let shown: Vec<_> = shown
            .collect::<Result<_, _>>()
            .map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?;
        Ok(Reply { next_token: items.next().as_ref().map(token), ..json(shown, index)? })
    }

    /// The IDs that a listing covers: those with the prefix, from the page's token on.
    pub fn id_range<Id: From<uuid::Uuid> + FromStr + Ord + Copy>(
        &self,
    ) -> Result<Option<std::ops::RangeInclusive<Id>>, Error> {
        let from: Option<Id> = self.parsed("next_token", "the token of an earlier page")?;
        let Some((first, last)) =
            unmoor_state::ids_starting_with::<Id>(self.prefix()).map(|ids| ids.into_inner())
        else {
            return Ok(None);
        };
        Ok(Some(from.map_or(first, |from| from.max(first))..=last).filter(|ids| !ids.is_empty()))
    }
}
