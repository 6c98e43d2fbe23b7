//! A listing as a JSON array. A large one is encoded as the client reads it, so its text is never in memory whole.

use std::{
    io,
    sync::{Arc, LazyLock},
};

use axum::body::{Body, Bytes};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};
use tokio_util::task::AbortOnDropHandle;
use unmoor_state::model::{Index, State};

use super::reply::{ApiResult, raw};
use crate::api::{Error, ErrorKind};

/// A reply up to this size states its length, and a server that forwards it can turn a break into a 503.
const UNSTREAMED_BYTES: usize = 1 << 20;
const CHUNK_BYTES: usize = 64 << 10;

/// The rest of each large listing is encoded on one thread of low priority, so that deadlines and nodes come first.
static ENCODING_RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(1).thread_name("unmoor-listing");
    // Elsewhere it would lower the priority of the whole process. If it fails, the thread only competes as others do.
    #[cfg(target_os = "linux")]
    builder.on_thread_start(|| {
        let _ = rustix::process::nice(10);
    });
    builder.build()
});

/// The entries that are still to be encoded.
struct Encoder {
    entries: Box<dyn Iterator<Item = Value> + Send>,
    has_begun: bool,
    has_ended: bool,
}

impl Encoder {
    /// Whole entries, until they reach that size or the array ends.
    fn next_chunk(&mut self, size: usize) -> io::Result<Bytes> {
        let mut chunk = Vec::new();
        while chunk.len() < size && !self.has_ended {
            let entry = self.entries.next();
            if !self.has_begun {
                chunk.push(b'[');
            } else if entry.is_some() {
                chunk.push(b',');
            }
            self.has_begun = true;
            match entry {
                Some(entry) => serde_json::to_writer(&mut chunk, &entry)?,
                None => {
                    chunk.push(b']');
                    self.has_ended = true;
                }
            }
        }
        Ok(chunk.into())
    }

    fn into_body(mut self) -> io::Result<Body> {
        let first = self.next_chunk(UNSTREAMED_BYTES)?;
        if self.has_ended {
            return Ok(first.into());
        }
        let runtime = ENCODING_RUNTIME.as_ref().map_err(|error| io::Error::other(error.to_string()))?;
        let rest = stream::try_unfold(self, move |mut encoder| {
            let task = AbortOnDropHandle::new(runtime.spawn(async move {
                if encoder.has_ended {
                    return Ok(None);
                }
                encoder.next_chunk(CHUNK_BYTES).map(|chunk| Some((chunk, encoder)))
            }));
            async { task.await? }
        });
        Ok(Body::from_stream(stream::iter([Ok(first)]).chain(rest)))
    }
}

/// The records in that order, each as `show` gives it in that state.
pub fn listing<'s, T: Send + Sync + 'static>(
    state: &Arc<State>,
    index: Index,
    records: impl IntoIterator<Item = &'s Arc<T>>,
    show: impl Fn(&State, &T) -> Value + Send + 'static,
) -> ApiResult {
    let state = state.clone();
    let records: Vec<Arc<T>> = records.into_iter().cloned().collect();
    let entries = Box::new(records.into_iter().map(move |record| show(&state, &record)));
    let body = Encoder { entries, has_begun: false, has_ended: false }.into_body();
    let body = body.map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?;
    Ok(raw("application/json", body, index))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use axum::body::HttpBody;

    use super::*;

    #[tokio::test]
    async fn a_large_listing_is_encoded_only_as_it_is_read() {
        const ENTRY_BYTES: usize = 1000;
        let state = Arc::new(State::default());
        for count in [0, 1, 5000] {
            let records: Vec<Arc<String>> =
                (0..count).map(|number| format!("{number:ENTRY_BYTES$}").into()).collect();
            let encoded = Arc::new(AtomicUsize::new(0));
            let counter = encoded.clone();
            let show = move |_: &State, text: &String| {
                counter.fetch_add(ENTRY_BYTES, SeqCst);
                Value::from(text.as_str())
            };
            let body = listing(&state, 1, &records, show).unwrap().body;
            assert_eq!(body.size_hint().exact().is_some(), count < 5000);
            let mut text = Vec::new();
            let mut chunks = body.into_data_stream();
            assert!(encoded.load(SeqCst) <= UNSTREAMED_BYTES + ENTRY_BYTES);
            while let Some(chunk) = chunks.next().await {
                text.extend(chunk.unwrap());
                assert!(encoded.load(SeqCst) <= text.len());
            }
            assert_eq!(serde_json::from_slice::<Vec<Arc<String>>>(&text).unwrap(), records);
        }
    }
}
