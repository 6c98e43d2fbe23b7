//! Answers a command's requests in its own process, when its address turns out to be Nomad's.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use axum::{body::Body, response::IntoResponse};
use futures_util::future::BoxFuture;
use reqwest::StatusCode;
use tokio::sync::OnceCell;
use tower::ServiceExt;

use super::{Attachment, Callers, router};
use crate::{
    client::{Client, ClientError, StandIn},
    config::Config,
    nomad::api::Nomad,
    wire::history::USER_HEADER,
};

pub struct Serverless {
    nomad: Nomad,
    is_active: AtomicBool,
    attachment: OnceCell<Arc<Attachment>>,
}

impl Serverless {
    pub fn new(client: &Client) -> Self {
        Self { nomad: Nomad::new(client), is_active: AtomicBool::new(false), attachment: OnceCell::new() }
    }

    /// Returns what the user must know of the work that is left.
    pub async fn close(&self) -> Vec<String> {
        match self.attachment.get() {
            Some(attachment) => attachment.close().await,
            None => Vec::new(),
        }
    }

    async fn respond(&self, request: reqwest::Request) -> Result<(StatusCode, Vec<u8>), ClientError> {
        self.is_active.store(true, SeqCst);
        let url = request.url();
        // The address may have a path of its own, as behind a proxy.
        let route = url.path().find("/v1/unmoor/").map_or(url.path(), |start| &url.path()[start..]);
        let body = request.body().and_then(reqwest::Body::as_bytes).unwrap_or_default().to_vec();
        let mut builder = axum::http::Request::builder();
        if let Some(user) = request.headers().get(USER_HEADER) {
            builder = builder.header(USER_HEADER, user);
        }
        let request = builder
            .method(request.method())
            .uri(format!("{route}?{}", url.query().unwrap_or_default()))
            .body(Body::from(body))
            .map_err(|error| ClientError::Setup(error.to_string()))?;
        let open = || Attachment::open(self.nomad.clone(), Config::default());
        let response = match self.attachment.get_or_try_init(open).await {
            Ok(attachment) => {
                let Ok(response) = router(attachment.clone(), Callers::ThisProcess).oneshot(request).await;
                response
            }
            Err(error) => error.into_response(),
        };
        let status = response.status();
        let body = axum::body::to_bytes(response.into_body(), usize::MAX).await;
        Ok((status, body.map_err(|error| ClientError::InvalidReply(error.to_string()))?.to_vec()))
    }
}

impl StandIn for Serverless {
    fn is_active(&self) -> bool {
        self.is_active.load(SeqCst)
    }

    fn answer(&self, request: reqwest::Request) -> BoxFuture<'_, Result<(StatusCode, Vec<u8>), ClientError>> {
        Box::pin(self.respond(request))
    }
}
