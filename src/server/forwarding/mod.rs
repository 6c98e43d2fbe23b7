//! Which of several servers answers a request.

#[cfg(feature = "etcd")]
pub mod proxy;

use std::{
    sync::Arc,
    task::{Poll, ready},
    time::Duration,
};

use axum::{
    body::{Body, HttpBody},
    extract::Request,
    http::HeaderValue,
    response::Response,
};
use futures_util::{StreamExt, stream};

use super::{Api, reply::Finite, request::QueryParams};
use crate::{
    api::Error,
    leader::state::{Role, RoleContext},
};

/// Marks a request that has been forwarded. No request is forwarded twice.
const FORWARDED_HEADER: &str = "x-unmoor-forwarded";
/// How long a request waits for an election, which hides a clean handover.
const ELECTION_WAIT: Duration = Duration::from_millis(500);
/// A replica that is further behind may hold tokens that were revoked long ago.
const MAX_TOKEN_STALENESS: Duration = Duration::from_secs(60);

/// Which server may answer a route.
#[derive(Clone, Copy, PartialEq)]
pub enum ServedBy {
    /// The server that is asked, since the reply describes that server.
    ThisServer,
    /// Any server if the query has `stale`, and otherwise the leader.
    LeaderUnlessStale,
    Leader,
}

/// Where one request is answered.
#[derive(PartialEq)]
pub enum Destination {
    /// Here, from state that is current.
    Local,
    /// Here, from this server's replica, however old.
    LocalStale,
    /// By the leader at that address.
    Leader(String),
}

fn leader_changed() -> Error {
    Error::unavailable(
        "the leader changed or is shutting down; try again. A write may or may not have been stored",
    )
}

impl Api {
    fn allows_stale(&self, request: &Request, served_by: ServedBy) -> bool {
        match served_by {
            ServedBy::ThisServer => true,
            ServedBy::Leader => false,
            ServedBy::LeaderUnlessStale => {
                let asks_for_stale =
                    QueryParams::parse(request.uri()).is_ok_and(|query| query.asks_for_stale());
                asks_for_stale && self.can_check_tokens()
            }
        }
    }

    fn can_check_tokens(&self) -> bool {
        if !self.endpoint.is_acl_enabled() {
            return true;
        }
        self.leader_state.election.borrow().caught_up.is_some_and(|at| at.elapsed() < MAX_TOKEN_STALENESS)
    }

    /// Waits briefly for an election if there is no leader.
    ///
    /// Not an `async fn`: a request is not `Sync`, so the future must not borrow it.
    pub(super) fn find_destination<'a>(
        &'a self,
        request: &Request,
        served_by: ServedBy,
    ) -> impl Future<Output = Result<(Arc<RoleContext>, Destination), Error>> + use<'a> {
        let allows_stale = self.allows_stale(request, served_by);
        let was_forwarded = request.headers().contains_key(FORWARDED_HEADER);
        let find = async move {
            loop {
                let role_context = self.leader_state.role_context();
                if role_context.role == Role::Alone {
                    return (role_context, Destination::Local);
                }
                if allows_stale {
                    return (role_context, Destination::LocalStale);
                }
                if self.leader_state.is_current(&role_context) {
                    return (role_context, Destination::Local);
                }
                if let Role::Follower(Some(leader)) = &role_context.role
                    && !was_forwarded
                {
                    let destination = Destination::Leader(leader.clone());
                    return (role_context, destination);
                }
                self.leader_state.role_changed(&role_context).await;
            }
        };
        async move {
            let found = tokio::time::timeout(ELECTION_WAIT, find).await;
            found.map_err(|_| Error::unavailable(self.leader_state.no_leader()))
        }
    }

    /// Returns the handler's response only if this server was certainly the leader until the handler ended.
    pub(super) async fn run_as_leader(
        self: &Arc<Self>,
        role_context: Arc<RoleContext>,
        handler: impl Future<Output = Result<Response, Error>>,
    ) -> Result<Response, Error> {
        let response = tokio::select! {
            response = handler => response,
            () = self.leader_state.role_changed(&role_context) => Err(leader_changed()),
        };
        if !self.leader_state.is_current(&role_context) {
            return Err(leader_changed());
        }
        Ok(self.end_on_role_change(role_context, response?))
    }

    #[cfg(feature = "etcd")]
    pub(super) async fn forward(
        self: &Arc<Self>,
        role_context: Arc<RoleContext>,
        leader: &str,
        request: Request,
    ) -> Result<Response, Error> {
        let settings = self.endpoint.settings.load_full();
        let proxy = settings.proxy.as_ref().ok_or_else(leader_changed)?;
        let is_read = request.method() == axum::http::Method::GET;
        tokio::select! {
            biased;
            response = proxy.send(leader, request) => Ok(self.end_on_role_change(role_context, response?)),
            () = self.leader_state.role_changed(&role_context) => Err(leader_changed()),
            () = self.endpoint.closing.cancelled(), if is_read => Err(leader_changed()),
        }
    }

    #[cfg(not(feature = "etcd"))]
    pub(super) async fn forward(&self, _: Arc<RoleContext>, _: &str, _: Request) -> Result<Response, Error> {
        Err(leader_changed())
    }

    /// Ends a streamed response when this server's role changes, so that the client asks the next leader.
    fn end_on_role_change(self: &Arc<Self>, role_context: Arc<RoleContext>, response: Response) -> Response {
        let is_streamed = response.body().size_hint().exact().is_none();
        if !is_streamed || response.extensions().get::<Finite>().is_some() {
            return response;
        }
        let api = self.clone();
        let end = async move {
            api.endpoint.closing.run_until_cancelled(api.leader_state.role_changed(&role_context)).await
        };
        response.map(|body| cut_off_at(body, end))
    }

    /// Adds the headers that say how far behind this server's replica is.
    pub(super) fn mark_stale(
        self: &Arc<Self>,
        role_context: Arc<RoleContext>,
        mut response: Response,
    ) -> Response {
        if !self.leader_state.is_current(&role_context) {
            let age =
                self.leader_state.election.borrow().caught_up.map_or(0, |at| at.elapsed().as_millis() as u64);
            let known = if self.leader_state.knows_a_leader(&role_context) { "true" } else { "false" };
            response.headers_mut().insert("x-nomad-lastcontact", age.into());
            response.headers_mut().insert("x-nomad-knownleader", HeaderValue::from_static(known));
        }
        self.end_on_role_change(role_context, response)
    }
}

/// A body that `end` cuts off within a line ends in an error, so that no client takes half a listing for a whole one.
fn cut_off_at(body: Body, end: impl Future<Output = Option<()>> + Send + 'static) -> Body {
    let mut chunks = body.into_data_stream().take_until(Box::pin(end));
    let mut is_within_line = true;
    Body::from_stream(stream::poll_fn(move |context| {
        let chunk = ready!(chunks.poll_next_unpin(context));
        if let Some(Ok(bytes)) = &chunk {
            is_within_line = !bytes.ends_with(b"\n");
        }
        let was_cut_off = chunk.is_none() && chunks.take_result().is_some();
        if was_cut_off && is_within_line {
            return Poll::Ready(Some(Err(axum::Error::new(leader_changed()))));
        }
        Poll::Ready(chunk)
    }))
}

#[cfg(test)]
mod tests {
    use axum::body::{Bytes, to_bytes};
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn a_body_that_is_cut_off_within_a_line_is_an_error() {
        for (sent, is_cut_off, is_whole) in
            [("{}\n", true, true), ("[1,", true, false), ("", true, false), ("[1]", false, true)]
        {
            let (cut, end) = oneshot::channel();
            let mut cut = Some(cut);
            let rest = stream::poll_fn(move |_| {
                if !is_cut_off {
                    return Poll::Ready(None);
                }
                cut.take().map(|cut| cut.send(()));
                Poll::Pending
            });
            let body = Body::from_stream(
                stream::iter((!sent.is_empty()).then_some(Ok::<_, Error>(Bytes::from(sent)))).chain(rest),
            );
            let read = to_bytes(cut_off_at(body, async { end.await.ok() }), 99).await;
            assert_eq!(read.is_ok(), is_whole, "{sent}");
        }
    }
}
