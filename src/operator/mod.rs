//! Operator actions that the typed API and the HTTP API both offer, and that take more than one step.

use unmoor_actors::EngineContext;
use unmoor_state::{
    command::Command,
    drain::DrainCommand,
    liveness::NodeCommand,
    model::{Name, NodeId, TokenId},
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
) -> Result<Started, Error> {
    context.store.flush_feed().await.map_err(Error::unsubmitted)?;
    let state = context.store.snapshot();
    let (command, nodes) = drain.command(&state, by, || context.fork_ids().fresh())?;
    let fleet_drain = match &command {
        Command::Drain(DrainCommand::StartFleet(fleet_drain)) => Some(fleet_drain.id.to_string()),
        _ => None,
    };
    context.store.submit(command).await.map_err(|error| Error::unsubmitted_in(&state, error))?;
    let mut nodes: Vec<String> = nodes.iter().map(|id| shown_id(&state, *id, IdLength::Full)).collect();
    nodes.sort();
    Ok(Started { nodes, fleet_drain })
}

/// Declares a node powered off. Returns the ID and name that `node` resolved to.
pub async fn fence(context: &EngineContext, node: &str, reason: &str) -> Result<(NodeId, Name), Error> {
    context.store.flush_feed().await.map_err(Error::unsubmitted)?;
    let state = context.store.snapshot();
    let (node, name) = lookup::machine(&state, node, lookup::CAREFUL_PREFIX)?;
    let command = NodeCommand::Fence { node, reason: reason.into() };
    context.store.submit(command).await.map_err(|error| Error::unsubmitted_in(&state, error))?;
    tracing::warn!(node = &*name, reason, "a node was declared powered off");
    Ok((node, name))
}
