//! Reads a request's body within limits on size and time, and parses it as JSON.

use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    api::{Error, ErrorKind},
    server::{
        Api,
        access::Authorization,
        limits::{Permit, too_many},
    },
    text::{clipped, decode},
};

const MAX_BODY_BYTES: usize = 4 << 20;
/// For the open requests of all operators together.
const MAX_TOTAL_BODY_BYTES: usize = 256 << 20;

pub struct RequestBody {
    bytes: Bytes,
    _permit: Option<Permit>,
}

impl RequestBody {
    pub(super) async fn read(api: &Api, access: &Authorization, body: Body) -> Result<Self, Error> {
        let is_from_node = access.node.is_some();
        let permit = if is_from_node { None } else { Some(reserve_memory(api, &body)?) };
        let timeout = api.endpoint.settings.load().config.http.read_timeout;
        let bytes = read_body(body, MAX_BODY_BYTES, timeout).await?;
        Ok(Self { bytes, _permit: permit })
    }

    /// Ignores the content type. An empty body is an empty object.
    pub fn json(&self) -> Result<Value, Error> {
        let text =
            decode(&self.bytes).map_err(|cause| Error::invalid(format!("cannot read the body: {cause}")))?;
        let text = if text.trim().is_empty() { "{}" } else { &text };
        let mut value = serde_json::from_str(text)
            .map_err(|error| Error::invalid(format!("the body is not valid JSON: {error}")))?;
        drop_nulls(&mut value);
        Ok(value)
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_path_to_error::deserialize(self.json()?).map_err(|error| {
            let cause = error.inner().to_string();
            Error::invalid(format!("the body is invalid at `{}`: {}", error.path(), clipped(&cause, 256)))
        })
    }
}

/// A body of unknown length counts as the largest allowed.
fn reserve_memory(api: &Api, body: &Body) -> Result<Permit, Error> {
    let stated = body.size_hint().upper().unwrap_or(u64::MAX);
    let size = stated.min(MAX_BODY_BYTES as u64) as usize;
    api.endpoint
        .usage
        .body_bytes
        .try_acquire(size, MAX_TOTAL_BODY_BYTES)
        .ok_or_else(|| too_many("large requests at once"))
}

/// Reads a body of at most `limit` bytes, if it comes within `timeout`.
pub async fn read_body(body: Body, limit: usize, timeout: Duration) -> Result<Bytes, Error> {
    let too_large =
        || Error::new(ErrorKind::TooLarge, format!("the body is over the limit of {} MiB", limit >> 20));
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    let read = async {
        let mut chunks = body.into_data_stream();
        let mut bytes = Vec::new();
        while let Some(chunk) = chunks.next().await {
            bytes.extend(chunk.map_err(|error| Error::invalid(format!("cannot read the body: {error}")))?);
            if bytes.len() > limit {
                return Err(too_large());
            }
        }
        Ok(bytes.into())
    };
    tokio::time::timeout(timeout, read)
        .await
        .map_err(|_| Error::invalid(format!("the body did not arrive within {timeout:?}")))?
}

/// Go clients send `null` for what they leave unset.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            for field in fields.values_mut() {
                drop_nulls(field);
            }
        }
        Value::Array(items) => {
            for item in items {
                drop_nulls(item);
            }
        }
        _ => {}
    }
}
