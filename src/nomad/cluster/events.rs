//! Reads Nomad's event stream.

use std::time::Duration;

use reqwest::{Method, Response};
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    client::ClientError,
    nomad::{
        api::{ALL_NAMESPACES, Nomad},
        seen,
    },
    text::{clipped, root_cause},
};

/// Nomad 1.11 sends an empty batch every 30 s. A server that hangs is noticed sooner, by a blocking query.
const SILENCE_LIMIT: Duration = Duration::from_secs(70);
const MAX_BATCH_BYTES: usize = 256 << 20;
/// Batches wait here while the cluster is being listed. Nomad itself keeps only 100.
const MAX_WAITING_BATCHES: usize = 10_000;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Batch {
    events: Option<Vec<Event>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Event {
    pub index: u64,
    #[serde(rename = "Type")]
    pub kind: String,
    pub payload: Payload,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Payload {
    pub node: Option<seen::Node>,
    pub allocation: Option<seen::Alloc>,
    pub job: Option<seen::JobStub>,
}

pub struct EventStream {
    batches: mpsc::Receiver<Result<Vec<Event>, ClientError>>,
    _reader: AbortOnDropHandle<()>,
}

impl EventStream {
    /// The stream may begin with old events.
    pub async fn open(nomad: &Nomad) -> Result<Self, ClientError> {
        let topics = [("topic", "Node"), ("topic", "Allocation"), ("topic", "Job")];
        let request = nomad.request(Method::GET, ALL_NAMESPACES, &["event", "stream"]).query(&topics);
        let response = nomad.open_stream(request).await?;
        let (sender, batches) = mpsc::channel(MAX_WAITING_BATCHES);
        let reader = tokio::spawn(async move {
            let error = read_batches(response, &sender).await;
            let _ = sender.send(Err(error)).await;
        });
        Ok(Self { batches, _reader: AbortOnDropHandle::new(reader) })
    }

    pub async fn next(&mut self) -> Result<Vec<Event>, ClientError> {
        self.batches.recv().await.unwrap_or_else(|| Err(ended("its reader has stopped")))
    }
}

fn ended(why: &str) -> ClientError {
    ClientError::InvalidReply(format!("the event stream has ended: {why}"))
}

/// Returns why the stream has ended.
async fn read_batches(
    mut response: Response,
    sender: &mpsc::Sender<Result<Vec<Event>, ClientError>>,
) -> ClientError {
    let mut line = Vec::new();
    loop {
        let chunk = match tokio::time::timeout(SILENCE_LIMIT, response.chunk()).await {
            Ok(Ok(Some(chunk))) => chunk,
            // Nomad ends the stream with the text of its error.
            Ok(Ok(None)) => {
                return ended(clipped(&format!("Nomad closed it {}", String::from_utf8_lossy(&line)), 256));
            }
            Ok(Err(error)) => return ended(&root_cause(&error.without_url())),
            Err(_) => return ended(&format!("it has been silent for {} s", SILENCE_LIMIT.as_secs())),
        };
        for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
            line.extend_from_slice(piece);
            if line.len() > MAX_BATCH_BYTES {
                return ended("a batch is over 256 MiB");
            }
            if !line.ends_with(b"\n") {
                continue;
            }
            let events = match serde_json::from_slice::<Batch>(&line) {
                Ok(batch) => batch.events.unwrap_or_default(),
                Err(error) => return ended(&error.to_string()),
            };
            line.clear();
            // This fails only once nobody reads any more.
            let _ = sender.send(Ok(events)).await;
        }
    }
}
