//! `/v1/unmoor/node/{id}`: what agents call.

use serde_json::json;
use unmoor_actors::{Contact, SubmitError};
use unmoor_state::model::{AgentSession, Name, Profile, Refusal, Resources, SecretHash, Topic, limits};

use crate::{
    api::Error,
    server::{
        assignment::{alloc_update, assignment, sanitized},
        reply::{ApiResult, json},
        request::RequestContext,
    },
    wire::{
        nomad,
        protocol::{
            AllocReport, HeartbeatReply, IdentityRefusal, Nanos, PluginReport, Registration, Session,
        },
    },
};

const MAX_PREVIOUS_SESSIONS: usize = 32;

fn heartbeat_reply(request: &RequestContext, contact: Contact) -> ApiResult {
    json(
        HeartbeatReply {
            heartbeat_ttl: Nanos::of(contact.ttl),
            status: nomad::node_status(contact.status).into(),
            term: request.context().term,
            cluster_id: request.state().cluster_id().map(|id| id.to_string()).unwrap_or_default(),
        },
        request.state().index(),
    )
}

pub async fn register(request: RequestContext) -> ApiResult {
    let id = request.verify_node()?;
    let body: Registration = request.body.parse()?;
    let secret = if body.secret.is_empty() { request.secret().unwrap_or_default() } else { &body.secret };
    check_secret(secret)?;
    let or_default =
        |text: &str, default: String| Name::from(if text.is_empty() { default } else { text.to_owned() });
    let plugins = body.plugins.into_iter().map(PluginReport::instance).collect::<Option<_>>();
    let profile = Profile {
        plugins: plugins
            .ok_or_else(|| Error::invalid("each of CSIPlugins needs a Type: controller, node or monolith"))?,
        name: or_default(&body.name, id.short()),
        datacenter: or_default(&body.datacenter, "dc1".into()),
        class: body.node_class,
        attributes: body.attributes,
        meta: body.meta,
        capacity: Resources { cpu: body.cpu, memory_mb: body.memory_mb },
        alias: None,
        problem: sanitized(&body.problem, limits::TEXT_BYTES),
    };
    let has_session = body.session.is_some();
    let registration = unmoor_actors::Registration {
        node: id,
        secret: SecretHash::of(secret),
        profile,
        session: body.session.as_ref().map(agent_session).transpose()?,
        previous_sessions: body
            .session
            .iter()
            .flat_map(|session| &session.previous)
            .map(|id| (*id).into())
            .collect(),
        cluster: Some(body.cluster_id).filter(|cluster| !cluster.is_empty()),
    };
    match request.context().nodes.register_agent(registration).await {
        Ok(reply) => heartbeat_reply(&request, reply),
        // An agent that knows nothing of sessions tries again only after a 503.
        Err(SubmitError::Refused(refusal @ Refusal::Identity(IdentityRefusal::SessionPending)))
            if !has_session =>
        {
            Err(Error::unavailable(refusal.to_string()))
        }
        Err(error) => Err(Error::unsubmitted(error)),
    }
}

/// The node sends its secret in a header from now on, so the secret must be valid there.
fn check_secret(secret: &str) -> Result<(), Error> {
    let has_valid_length = (1..=limits::NAME_BYTES).contains(&secret.len());
    let is_printable = secret.bytes().all(|byte| byte.is_ascii_graphic());
    if has_valid_length && is_printable {
        return Ok(());
    }
    Err(Error::invalid("SecretID must be 1 to 128 printable ASCII characters; a random UUID will do"))
}

fn agent_session(session: &Session) -> Result<AgentSession, Error> {
    if session.previous.len() > MAX_PREVIOUS_SESSIONS {
        return Err(Error::invalid(format!(
            "Session.Previous is over the limit of {MAX_PREVIOUS_SESSIONS} IDs; keep the newest"
        )));
    }
    if session.instance.len() > limits::NAME_BYTES {
        return Err(Error::invalid(format!(
            "Session.Instance is over the limit of {} bytes",
            limits::NAME_BYTES
        )));
    }
    Ok(AgentSession { id: session.id.into(), instance: session.instance.clone(), is_restored: false })
}

pub async fn heartbeat(request: RequestContext) -> ApiResult {
    heartbeat_reply(
        &request,
        request.context().nodes.heartbeat(request.verify_node()?).await.map_err(Error::unsubmitted)?,
    )
}

pub async fn assignments(request: RequestContext) -> ApiResult {
    let node = request.verify_node()?;
    let (state, index) = request.blocking().read(Topic::Assignments(node)).await?;
    request.verify_node()?;
    json(state.assigned_to(node).map(|alloc| assignment(&state, alloc)).collect::<Vec<_>>(), index)
}

pub async fn report(request: RequestContext) -> ApiResult {
    let node = request.verify_node()?;
    let updates = request
        .body
        .parse::<Vec<AllocReport>>()?
        .into_iter()
        .map(alloc_update)
        .collect::<Result<Vec<_>, Error>>()?;
    let state = request.state();
    let is_own = |id| state.alloc(id).is_some_and(|alloc| alloc.node == node);
    let ignored: Vec<_> = updates.iter().map(|update| update.id).filter(|id| !is_own(*id)).collect();
    let index = request.context().nodes.report(node, updates).await.map_err(Error::unsubmitted)?.index;
    json(json!({ "Index": index, "Ignored": ignored }), index)
}
