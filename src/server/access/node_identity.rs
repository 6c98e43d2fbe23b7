//! Decides whether a request of the node protocol comes from the node that its path names.

use axum::http::HeaderMap;
use unmoor_state::model::{Node, NodeId, SecretHash, SessionId};

use super::{Permission, denied, header_text, secret_in};
use crate::{
    api::Error,
    server::Api,
    text::clipped,
    wire::protocol::{JOIN_HEADER, SESSION_HEADER},
};

impl Api {
    /// Returns the node's ID, if the request carries that node's secret or may register the node.
    pub(in crate::server) fn authenticate_node(
        &self,
        path_id: &str,
        headers: &HeaderMap,
        permission: Permission,
    ) -> Result<NodeId, Error> {
        let Ok(id) = path_id.parse::<NodeId>() else {
            return Err(Error::invalid(format!(
                "a node's ID must be a UUID, not {:?}",
                clipped(path_id, 64)
            )));
        };
        let state = self.leader_state.context().store.snapshot();
        let node = state.node(id);
        if permission == Permission::NodeJoin {
            let is_known_node = node.is_some_and(|node| has_secret_of(node, headers));
            if !is_known_node {
                self.check_join_token(headers)?;
            }
            return Ok(id);
        }
        let Some(node) = node else {
            return Err(Error::not_found(format!("node not found: {id}; register it first")));
        };
        if !has_secret_of(node, headers) {
            return Err(denied("send the node's own secret in X-Nomad-Token"));
        }
        check_session(node, headers)?;
        Ok(id)
    }

    fn check_join_token(&self, headers: &HeaderMap) -> Result<(), Error> {
        let secret = header_text(headers, JOIN_HEADER).or_else(|| secret_in(headers));
        let caller = self
            .authenticate(secret)
            .map_err(|error| Error::new(error.kind(), format!("{error}; joining requires a node token")))?;
        caller.check(Permission::NodeJoin, "")
    }
}

fn has_secret_of(node: &Node, headers: &HeaderMap) -> bool {
    secret_in(headers).map(SecretHash::of) == Some(node.secret)
}

/// Sends every agent but the node's current one back to registration, which decides between them.
fn check_session(node: &Node, headers: &HeaderMap) -> Result<(), Error> {
    let given: Option<SessionId> = header_text(headers, SESSION_HEADER).and_then(|text| text.parse().ok());
    let current = node.session.as_ref().map(|session| session.id);
    if given != current {
        return Err(Error::not_found(format!("session not found on node {}; register again", node.id)));
    }
    Ok(())
}
