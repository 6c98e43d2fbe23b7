//! Which of several servers answers a request.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use axum::{
    body::{Body, HttpBody},
    extract::{Query, Request},
    http::HeaderValue,
    response::Response,
};
use futures_util::StreamExt;

use super::Api;
use crate::{
    api::Error,
    leader::state::{Role, Seat},
};

/// Marks a request that has made its one hop.
pub const FORWARDED_HEADER: &str = "x-unmoor-forwarded";
/// How long a request waits for an election, which hides a clean handover.
const ELECTION_WAIT: Duration = Duration::from_millis(500);
/// An older copy may hold tokens that were revoked long ago.
const OLDEST_TOKENS: Duration = Duration::from_secs(60);

/// How a route is served.
#[derive(Clone, Copy, PartialEq)]
pub enum Service {
    /// By the server that is asked, which it describes.
    Here,
    /// From any server's copy if the query has `stale`, and otherwise by the leader.
    StaleIfAsked,
    Leader,
    /// By the leader, and at any rate.
    Heartbeat,
}

pub enum Way {
    /// From this server's copy, however old.
    Stale,
    Here,
    To(String),
}

fn changed_leader() -> Error {
    Error::unavailable(
        "the leader changed or is shutting down; try again. A write may or may not have been stored",
    )
}

impl Api {
    fn takes_stale(&self, request: &Request, service: Service) -> bool {
        let is_asked = || {
            let query = Query::<BTreeMap<String, String>>::try_from_uri(request.uri());
            query.is_ok_and(|query| {
                query
                    .get("stale")
                    .is_some_and(|value| value.is_empty() || super::call::boolean(value) == Some(true))
            })
        };
        let knows_tokens = || {
            !self.tuning.load().config.acl.enabled
                || self.post.news.borrow().caught_up.is_some_and(|at| at.elapsed() < OLDEST_TOKENS)
        };
        service == Service::Here || (service == Service::StaleIfAsked && is_asked() && knows_tokens())
    }

    pub(super) fn way<'a>(
        &'a self,
        request: &Request,
        service: Service,
    ) -> impl Future<Output = Result<(Arc<Seat>, Way), Error>> + use<'a> {
        let (is_stale, has_hopped) =
            (self.takes_stale(request, service), request.headers().contains_key(FORWARDED_HEADER));
        let find = async move {
            loop {
                let seat = self.post.seat();
                match seat.role.clone() {
                    _ if self.post.is_current(&seat) && (!is_stale || seat.role == Role::Alone) => {
                        return (seat, Way::Here);
                    }
                    _ if is_stale => return (seat, Way::Stale),
                    Role::Follower(Some(leader)) if !has_hopped => return (seat, Way::To(leader)),
                    _ => self.post.left(&seat).await,
                }
            }
        };
        async move {
            tokio::time::timeout(ELECTION_WAIT, find)
                .await
                .map_err(|_| Error::unavailable(self.post.no_leader()))
        }
    }

    /// Lets nothing out that `work` has made, unless this server has surely led until then.
    pub(super) async fn as_leader(
        self: &Arc<Self>,
        seat: Arc<Seat>,
        work: impl Future<Output = Result<Response, Error>>,
    ) -> Result<Response, Error> {
        let response = tokio::select! { response = work => response, () = self.post.left(&seat) => Err(changed_leader()) };
        if self.post.is_current(&seat) {
            response.map(|it| self.while_in(seat, it))
        } else {
            Err(changed_leader())
        }
    }

    #[cfg(feature = "etcd")]
    pub(super) async fn forward(
        self: &Arc<Self>,
        seat: Arc<Seat>,
        leader: &str,
        request: Request,
    ) -> Result<Response, Error> {
        let tuning = self.tuning.load_full();
        let (forwarder, is_read) = (
            tuning.forwarder.as_ref().ok_or_else(changed_leader)?,
            request.method() == axum::http::Method::GET,
        );
        tokio::select! {
            biased;
            response = forwarder.send(leader, request) => Ok(self.while_in(seat, response?)),
            () = self.post.left(&seat) => Err(changed_leader()),
            () = self.closing.cancelled(), if is_read => Err(changed_leader()),
        }
    }

    #[cfg(not(feature = "etcd"))]
    pub(super) async fn forward(&self, _: Arc<Seat>, _: &str, _: Request) -> Result<Response, Error> {
        Err(changed_leader())
    }

    /// Ends an endless reply with the seat, so that its reader asks the next leader.
    fn while_in(self: &Arc<Self>, seat: Arc<Seat>, response: Response) -> Response {
        if response.body().size_hint().exact().is_some() {
            return response;
        }
        let api = self.clone();
        let end = async move { api.closing.run_until_cancelled(api.post.left(&seat)).await };
        response.map(|body| Body::from_stream(body.into_data_stream().take_until(end)))
    }

    /// Says how old the copy is that the reply came from.
    pub(super) fn mark_stale(self: &Arc<Self>, seat: Arc<Seat>, mut response: Response) -> Response {
        if !self.post.is_current(&seat) {
            let age = self.post.news.borrow().caught_up.map_or(0, |at| at.elapsed().as_millis() as u64);
            let known = if self.post.knows_a_leader(&seat) { "true" } else { "false" };
            response.headers_mut().insert("x-nomad-lastcontact", age.into());
            response.headers_mut().insert("x-nomad-knownleader", HeaderValue::from_static(known));
        }
        self.while_in(seat, response)
    }
}
