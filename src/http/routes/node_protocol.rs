//! `/v1/unmoor/node/{id}`: what agents call.

use std::sync::Arc;

use axum::extract::Path;
use serde_json::json;
use unmoor_actors::Contact;
use unmoor_state::{NodeId, Profile, Refusal, Resources, SecretHash, Topic, limits};

use crate::{
    Error, ErrorKind,
    http::{
        assignment::{alloc_update, assignment},
        call::Call,
        nomad,
        reply::{Answer, json},
    },
    protocol::{AllocReport, ContactReply, Nanos, PluginReport, Registration},
    text::clipped,
};

fn node_id(typed: &str) -> Result<NodeId, Error> {
    typed
        .parse()
        .map_err(|_| Error::invalid(format!("a node's ID must be a UUID, not {:?}", clipped(typed, 64))))
}

/// The node, if the request carries its secret.
pub(super) fn caller(call: &Call, typed: &str) -> Result<NodeId, Error> {
    let id = node_id(typed)?;
    let secret = call.state().node(id).map(|node| node.secret);
    let secret =
        secret.ok_or_else(|| Error::not_found(format!("node not found: {id}; register it first")))?;
    if call.token().map(SecretHash::of) != Some(secret) {
        return Err(Error::new(
            ErrorKind::Denied,
            "Permission denied: send the node's own secret in X-Nomad-Token",
        ));
    }
    Ok(id)
}

fn contact(call: &Call, contact: Contact) -> Answer {
    json(
        ContactReply {
            heartbeat_ttl: Nanos::of(contact.ttl),
            status: nomad::node_status(contact.status).into(),
            term: call.hub().term,
        },
        call.state().index(),
    )
}

pub async fn register(Path(id): Path<String>, call: Call) -> Answer {
    let (id, body) = (node_id(&id)?, call.typed_body::<Registration>()?);
    let secret =
        Some(body.secret.as_str()).filter(|secret| !secret.is_empty()).or(call.token()).unwrap_or_default();
    // It has to fit into a header from now on.
    if secret.is_empty()
        || secret.len() > limits::NAME_BYTES
        || !secret.bytes().all(|byte| byte.is_ascii_graphic())
    {
        return Err(Error::invalid(
            "SecretID must be 1 to 128 printable ASCII characters; a random UUID will do",
        ));
    }
    let or = |text: &str, default: String| Arc::from(if text.is_empty() { default } else { text.to_owned() });
    let plugins = body.plugins.into_iter().map(PluginReport::instance).collect::<Option<_>>();
    let profile = Profile {
        plugins: plugins
            .ok_or_else(|| Error::invalid("each of CSIPlugins needs a Type: controller, node or monolith"))?,
        name: or(&body.name, id.short()),
        datacenter: or(&body.datacenter, "dc1".into()),
        class: body.node_class,
        attributes: body.attributes,
        meta: body.meta,
        capacity: Resources { cpu: body.cpu, memory_mb: body.memory_mb },
    };
    contact(
        &call,
        call.hub().register(id, SecretHash::of(secret), profile).await.map_err(Error::unsubmitted)?,
    )
}

pub async fn heartbeat(Path(id): Path<String>, call: Call) -> Answer {
    contact(&call, call.hub().heartbeat(caller(&call, &id)?).await.map_err(Error::unsubmitted)?)
}

pub async fn assignments(Path(id): Path<String>, call: Call) -> Answer {
    let node = caller(&call, &id)?;
    let (state, index) = call.read(Topic::Assignments(node)).await?;
    // The node may have been purged during the wait, and its ID taken by another.
    state.node(node).ok_or(Refusal::NoSuchNode(node)).map_err(Error::refused)?;
    caller(&call, &id)?;
    json(state.assigned_to(node).map(|alloc| assignment(&state, alloc)).collect::<Vec<_>>(), index)
}

pub async fn report(Path(id): Path<String>, call: Call) -> Answer {
    let node = caller(&call, &id)?;
    let updates = call
        .typed_body::<Vec<AllocReport>>()?
        .into_iter()
        .map(alloc_update)
        .collect::<Result<Vec<_>, Error>>()?;
    let state = call.state();
    let is_own = |id| state.alloc(id).is_some_and(|alloc| alloc.node == node);
    let ignored: Vec<_> = updates.iter().map(|update| update.id).filter(|id| !is_own(*id)).collect();
    let index = call.hub().report(node, updates).await.map_err(Error::unsubmitted)?.index;
    json(json!({ "Index": index, "Ignored": ignored }), index)
}
