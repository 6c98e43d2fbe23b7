//! Requests to a Nomad server, a few at a time.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Semaphore;
use unmoor_state::model::JobKey;

use super::seen;
use crate::{
    api::{Error, ErrorKind},
    client::{Client, ClientError},
};

/// Far below the 100 connections that Nomad allows one address, which several commands may share.
const CONCURRENT_REQUESTS: usize = 12;
/// How long a blocking query waits. The client's time-out is longer.
const BLOCKING_WAIT: &str = "20s";
/// A stream ends by itself only after this long.
const STREAM_LIFETIME: Duration = Duration::from_secs(24 * 3600);

const PAUSES_WHEN_BUSY: [Duration; 3] =
    [Duration::from_millis(100), Duration::from_millis(400), Duration::from_secs(1)];

pub const ALL_NAMESPACES: &str = "*";

#[derive(Clone)]
pub struct Nomad {
    client: Client,
    permits: Arc<Semaphore>,
}

impl Nomad {
    pub fn new(client: &Client) -> Self {
        Self { client: client.for_nomad(), permits: Arc::new(Semaphore::new(CONCURRENT_REQUESTS)) }
    }

    /// The same server with a caller's token, or with none.
    pub fn as_caller(&self, token: Option<&str>) -> Self {
        Self { client: self.client.with_optional_token(token.map(String::from)), ..self.clone() }
    }

    pub fn request(&self, method: Method, namespace: &str, path: &[&str]) -> RequestBuilder {
        self.client.request(method, path).query(&[("namespace", namespace)])
    }

    /// Returns the reply and its index.
    pub async fn send<T>(&self, request: RequestBuilder) -> Result<(T, u64), ClientError>
    where
        T: DeserializeOwned,
    {
        self.limited(request, |request| self.client.send(request)).await
    }

    /// Nomad has not acted on a request that it answers with 429, so that is repeated for a while.
    async fn limited<T, F>(
        &self,
        mut request: RequestBuilder,
        send: impl Fn(RequestBuilder) -> F,
    ) -> Result<T, ClientError>
    where
        F: Future<Output = Result<T, ClientError>>,
    {
        let _permit = self.permits.acquire().await;
        for pause in PAUSES_WHEN_BUSY {
            let Some(again) = request.try_clone() else { break };
            match send(request).await {
                Err(error) if error.status() == Some(StatusCode::TOO_MANY_REQUESTS) => {}
                outcome => return outcome,
            }
            tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
            request = again;
        }
        send(request).await
    }

    /// `None` if there is no such object.
    pub async fn find<T>(&self, namespace: &str, path: &[&str]) -> Result<Option<T>, ClientError>
    where
        T: DeserializeOwned,
    {
        match self.send::<Option<T>>(self.request(Method::GET, namespace, path)).await {
            Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => Ok(None),
            reply => reply.map(|(found, _)| found),
        }
    }

    /// The objects with these namespaces and IDs under `path`, less any that have gone meanwhile.
    pub async fn find_each<T>(
        &self,
        path: &[&str],
        keys: Vec<(String, String)>,
    ) -> Result<Vec<T>, ClientError>
    where
        T: DeserializeOwned,
    {
        let find = |(namespace, id): (String, String)| async move {
            self.find::<T>(&namespace, &[path, &[id.as_str()]].concat()).await
        };
        let found: Vec<Option<T>> =
            stream::iter(keys).map(find).buffer_unordered(CONCURRENT_REQUESTS).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    /// The job as JSON. `None` if there is no such job.
    pub async fn find_job(&self, key: &JobKey) -> Result<Option<Value>, ClientError> {
        if !key.id.contains('/') {
            return self.find(&key.namespace, &["job", &key.id]).await;
        }
        // Nomad would take the end of an ID such as `ops/plan` for a route, even if the slash is escaped.
        let found = self.find::<seen::JobVersions>(&key.namespace, &["job", &key.id, "versions"]).await?;
        Ok(found.and_then(|found| found.versions?.into_iter().next()))
    }

    /// Less any that have gone meanwhile.
    pub async fn find_jobs(&self, keys: Vec<JobKey>) -> Result<Vec<Value>, ClientError> {
        let find = |key: JobKey| async move { self.find_job(&key).await };
        let found: Vec<Option<Value>> =
            stream::iter(keys).map(find).buffer_unordered(CONCURRENT_REQUESTS).try_collect().await?;
        Ok(found.into_iter().flatten().collect())
    }

    pub async fn latest_deployment(&self, job: &JobKey) -> Result<Option<seen::Deployment>, ClientError> {
        self.find(&job.namespace, &["job", &job.id, "deployment"]).await
    }

    /// A listing of all namespaces, and its index. It is not paged: pages are not one instant, and some versions of
    /// Nomad repeat them for ever.
    pub async fn list<T>(&self, what: &str, query: &[(&str, &str)]) -> Result<(Vec<T>, u64), ClientError>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let request = self.request(Method::GET, ALL_NAMESPACES, &[what]).query(query);
        let (entries, index) =
            self.limited(request, |request| self.client.send_for_large::<Option<Vec<T>>>(request)).await?;
        Ok((entries.unwrap_or_default(), index))
    }

    /// Waits until what the request reads has changed since `index`, or for 20 s.
    pub async fn wait_for_change(&self, request: RequestBuilder, index: u64) -> Result<(), ClientError> {
        let request = request.query(&[("index", &*index.max(1).to_string()), ("wait", BLOCKING_WAIT)]);
        self.client.send::<serde::de::IgnoredAny>(request).await.map(drop)
    }

    pub async fn write<T>(&self, namespace: &str, path: &[&str], body: &Value) -> Result<T, ClientError>
    where
        T: DeserializeOwned,
    {
        Ok(self.send(self.request(Method::PUT, namespace, path).json(body)).await?.0)
    }

    /// Nomad answers some writes with no body.
    pub async fn send_ignoring_reply(&self, request: RequestBuilder) -> Result<(), ClientError> {
        self.limited(request, |request| self.client.send_ignoring_reply(request)).await
    }

    pub async fn open_stream(&self, request: RequestBuilder) -> Result<Response, ClientError> {
        self.limited(request.timeout(STREAM_LIFETIME), |request| self.client.open_stream(request)).await
    }
}

impl From<ClientError> for Error {
    fn from(error: ClientError) -> Self {
        let kind = match error.status() {
            Some(StatusCode::FORBIDDEN) => ErrorKind::Denied,
            _ => ErrorKind::Unavailable,
        };
        Self::new(kind, format!("Nomad: {error}"))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use axum::{Router, routing::get};

    use super::*;
    use crate::tls::ClientTls;

    #[tokio::test]
    async fn a_request_is_repeated_while_nomad_is_busy() {
        static REQUESTS: AtomicUsize = AtomicUsize::new(0);
        let busy_at_first = async || match REQUESTS.fetch_add(1, SeqCst) {
            0 | 1 => (StatusCode::TOO_MANY_REQUESTS, "too many connections"),
            _ => (StatusCode::OK, "[7]"),
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        tokio::spawn(
            axum::serve(listener, Router::new().route("/v1/nodes", get(busy_at_first))).into_future(),
        );
        let nomad = Nomad::new(&Client::new(&address, None, &ClientTls::default()).unwrap());
        assert_eq!(nomad.list::<u8>("nodes", &[]).await.unwrap().0, [7]);
        assert_eq!(REQUESTS.load(SeqCst), 3);
    }
}
