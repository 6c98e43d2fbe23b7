//! Operator actions that the typed API and the HTTP API both offer, and that take more than one step.

use std::collections::BTreeSet;

use unmoor_actors::EngineContext;
use unmoor_state::{
    command::Command,
    drain::DrainCommand,
    liveness::NodeCommand,
    model::{AuditInfo, Name, NodeId, State, TokenId},
};

use crate::api::{
    Drain, Error, Started, lookup,
    wording::ids::{IdLength, shown_id},
};

/// Starts the drains, or the fleet drain, that `drain` describes.
pub async fn start_drain(
    context: &EngineContext,
    drain: &Drain,
    by: Option<TokenId>,
    audit: AuditInfo,
) -> Result<Started, Error> {
    context.store.flush_feed().await.map_err(Error::unsubmitted)?;
    let state = context.store.snapshot();
    let (command, nodes) =
        drain.command(&state, &context.settings().maintenance, by, || context.fork_ids().fresh())?;
    let fleet_drain = match &command {
        Command::Drain(DrainCommand::StartFleet(fleet_drain)) => Some(fleet_drain.id.to_string()),
        _ => None,
    };
    context
        .store
        .submit(command.audited(audit))
        .await
        .map_err(|error| Error::unsubmitted_in(&state, error))?;
    Ok(started(&state, &nodes, fleet_drain))
}

fn started(state: &State, nodes: &BTreeSet<NodeId>, fleet_drain: Option<String>) -> Started {
    let mut nodes: Vec<String> = nodes.iter().map(|id| shown_id(state, *id, IdLength::Full)).collect();
    nodes.sort();
    Started { nodes, fleet_drain }
}

/// The open fleet drain that has the nodes and the options of this request, if there is one.
#[cfg(feature = "cli")]
pub fn same_fleet_drain(context: &EngineContext, drain: &Drain) -> Result<Option<Started>, Error> {
    let state = &*context.store.snapshot();
    let (command, nodes) = drain
        .command(state, &context.settings().maintenance, None, || unmoor_state::model::FleetDrainId::MIN)?;
    let Command::Drain(DrainCommand::StartFleet(new)) = command else { return Ok(None) };
    Ok(new.same_as_open(state).map(|id| started(state, &nodes, Some(id.to_string()))))
}

/// Declares a node powered off. Returns the ID and name that `node` resolved to.
pub async fn fence(context: &EngineContext, node: &str, audit: AuditInfo) -> Result<(NodeId, Name), Error> {
    context.store.flush_feed().await.map_err(Error::unsubmitted)?;
    let state = context.store.snapshot();
    let (node, name) = lookup::machine(&state, node, lookup::CAREFUL_PREFIX)?;
    let reason = audit.reason.clone();
    let command = Command::Node(NodeCommand::Fence { node, reason: reason.clone() });
    context
        .store
        .submit(command.audited(audit))
        .await
        .map_err(|error| Error::unsubmitted_in(&state, error))?;
    tracing::warn!(node = &*name, reason, "a node was declared powered off");
    Ok((node, name))
}
