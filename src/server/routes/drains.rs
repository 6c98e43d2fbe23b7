//! `/v1/unmoor/drain`, and a node's drain of itself.

use serde::Deserialize;
use serde_json::json;
use unmoor_state::{
    command::Command,
    drain::DrainCommand,
    model::{Labels, Refusal, Topic},
};

use crate::{
    api::{Drain, Error, ErrorKind, FleetDrain, Forecast, NodeDrain},
    operator,
    server::{
        call::Call,
        reply::{Answer, json},
    },
    wire::protocol::Nanos,
};

/// A forecast can take seconds of one of the operators' threads.
const FORECASTS_AT_ONCE: usize = 2;

fn asked(call: &Call) -> Result<Drain, Error> {
    call.take_only(&[
        "node",
        "selector",
        "whole_datacenter",
        "deadline",
        "ignore_system_jobs",
        "max_nodes",
        "step",
        "override_budgets",
    ])?;
    Ok(Drain {
        nodes: call.texts("node"),
        selector: call.texts("selector").into_iter().reduce(|all, more| format!("{all},{more}")),
        whole_datacenter: call.flag("whole_datacenter")?,
        deadline: call.parsed::<humantime::Duration>("deadline", "a duration such as 1h")?.map(Into::into),
        ignore_system_jobs: call.flag("ignore_system_jobs")?,
        max_nodes: call.parsed("max_nodes", "a number from 1, or a share from 1% to 100%")?,
        has_step: call.flag("step")?,
        override_budgets: call.flag("override_budgets")?,
    })
}

pub async fn start(call: Call) -> Answer {
    if call.body()? != json!({}) {
        return Err(Error::invalid("this route takes its arguments in the query, and no body"));
    }
    json(operator::start_drain(call.context(), &asked(&call)?, call.accessor()).await?, call.state().index())
}

/// Puts back into service those of the nodes that a drain has taken out of it. One that is only ineligible stays so.
pub async fn cancel(call: Call) -> Answer {
    let (state, drain) = (call.state(), Drain { whole_datacenter: true, ..asked(&call)? });
    let nodes = drain.node_ids(&state)?.into_iter().filter_map(|id| state.node(id));
    let drained: Vec<_> = nodes
        .filter(|node| !node.eligible && node.last_drain.as_ref().is_some_and(|last| !last.is_spent))
        .collect();
    let commands = drained.iter().map(|node| {
        Command::Drain(DrainCommand::Cancel {
            node: node.id,
            mark_eligible: true,
            meta: Labels::new(),
            by: call.accessor(),
        })
    });
    let outcomes = call.context().store.submit_all(commands.collect()).await.map_err(Error::unsubmitted)?;
    // Only a node that has just been purged is refused.
    let canceled = drained.iter().zip(outcomes).filter(|(_, outcome)| outcome.is_ok());
    let names: Vec<_> = canceled.map(|(node, _)| &node.profile.name).collect();
    json(json!({ "Canceled": names }), call.state().index())
}

/// Nodes that have been purged are left out.
pub async fn progress(call: Call) -> Answer {
    let (state, shows, mut explained) = (call.state(), |waiter: &_| call.shows(waiter), 0);
    let mut nodes = Vec::new();
    for id in call.texts("node") {
        let id = id.parse().map_err(|_| Error::invalid("each `node` must be a node's full ID"))?;
        let Some(node) = state.node(id) else { continue };
        explained += usize::from(!node.is_drained());
        nodes.push(NodeDrain::of(
            call.context(),
            &state,
            node,
            (explained <= FleetDrain::EXPLAINED).then_some(&shows),
        ));
    }
    json(nodes, state.index())
}

pub async fn forecast(call: Call) -> Answer {
    let (drain, context, busy) =
        (asked(&call)?, call.seat.context.clone(), "other forecasts are being made; try again in a moment");
    let turn = call
        .api
        .tallies
        .forecasts
        .take(1, FORECASTS_AT_ONCE)
        .ok_or_else(|| Error::new(ErrorKind::Busy, busy))?;
    let made = tokio::task::spawn_blocking(move || (Forecast::of(&context, &drain), turn).0).await;
    let mut forecast =
        made.map_err(|_| Error::new(ErrorKind::Internal, "the forecast hit a fault; please report this"))??;
    for hidden in forecast.moves.iter_mut().filter(|it| !call.may(&it.namespace)) {
        hidden.name = "(a job that this token cannot read)".into();
        (hidden.job, hidden.namespace, hidden.reason) = Default::default();
    }
    json(forecast, call.state().index())
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct OwnDrain {
    deadline: Nanos,
}

pub async fn start_own(call: Call) -> Answer {
    let command = Command::Drain(DrainCommand::StartOwn {
        node: call.node()?,
        within: call.typed_body::<OwnDrain>()?.deadline.get(),
    });
    let index = call.context().store.submit(command).await.map_err(Error::unsubmitted)?.index;
    json(json!({ "Index": index }), index)
}

pub async fn own_progress(call: Call) -> Answer {
    let (state, index) = call.read(Topic::Node(call.node()?)).await?;
    let id = call.node()?;
    json(
        NodeDrain::of(
            call.context(),
            &state,
            state.node(id).ok_or(Error::refused(Refusal::NoSuchNode(id)))?,
            None,
        ),
        index,
    )
}

pub async fn undo_own(call: Call) -> Answer {
    let index = call
        .context()
        .store
        .submit(DrainCommand::UndoOwn { node: call.node()? })
        .await
        .map_err(Error::unsubmitted)?
        .index;
    json(json!({ "Index": index }), index)
}
