//! `/v1/unmoor/drain`, and a node's drain of itself.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::json;
use unmoor_actors::SubmitError;
use unmoor_state::{
    command::Command,
    drain::DrainCommand,
    model::{Labels, Node, NodeId, Refusal, State, Topic},
};

use crate::{
    api::{Drain, Error, ErrorKind, FleetDrain, Forecast, NodeDrain, Reader, lookup, wording::Audience},
    operator,
    server::{
        reply::{ApiResult, json, written_at},
        request::{QueryParams, RequestContext},
    },
    wire::protocol::Nanos,
};

/// A forecast can take seconds of one of the operators' threads.
const MAX_CONCURRENT_FORECASTS: usize = 2;

pub fn drain_from_query(query: &QueryParams) -> Result<Drain, Error> {
    query.allow_only(&[
        "node",
        "selector",
        "whole_datacenter",
        "deadline",
        "ignore_system_jobs",
        "max_nodes",
        "step",
        "override_budgets",
        "hook",
        "gate",
        "window",
        "by",
        "soak",
        "expect_reboot",
        "reason",
        "step_time",
    ])?;
    // An empty name, as from a variable that is not set, is refused like any unknown one.
    let name = |key| query.texts(key).pop();
    let span = |key| {
        Ok::<_, Error>(query.parsed::<humantime::Duration>(key, "a duration such as 1h")?.map(Into::into))
    };
    Ok(Drain {
        nodes: query.texts("node"),
        selector: query.texts("selector").into_iter().reduce(|all, more| format!("{all},{more}")),
        whole_datacenter: query.flag("whole_datacenter")?,
        deadline: span("deadline")?,
        ignore_system_jobs: query.flag("ignore_system_jobs")?,
        max_nodes: query.parsed("max_nodes", "a number from 1, or a percentage from 1% to 100%")?,
        has_step: query.flag("step")?,
        override_budgets: query.flag("override_budgets")?,
        hook: name("hook"),
        gate: name("gate"),
        window: name("window"),
        by: name("by"),
        soak: span("soak")?.unwrap_or_default(),
        expect_reboot: query.flag("expect_reboot")?,
        reason: query.text("reason").unwrap_or_default().into(),
        step_time: span("step_time")?,
    })
}

pub async fn start(request: RequestContext) -> ApiResult {
    if request.body.json()? != json!({}) {
        return Err(Error::invalid("this route takes its arguments in the query, and no body"));
    }
    let drain = drain_from_query(&request.query)?;
    let audit = request.audit(Some(&drain.reason));
    let started =
        operator::start_drain(request.context(), &drain, request.access.caller.accessor(), audit).await?;
    json(started, request.state().index())
}

fn is_out_of_service_by_drain(node: &Node) -> bool {
    !node.eligible && node.last_drain.as_ref().is_some_and(|last| !last.is_outdated)
}

/// Puts the nodes that a drain took out of service back. A node that was only marked ineligible stays so.
pub async fn cancel(request: RequestContext) -> ApiResult {
    let state = request.state();
    let drain = Drain { whole_datacenter: true, ..drain_from_query(&request.query)? };
    let nodes = drain.node_ids(&state)?.into_iter().filter_map(|id| state.node(id));
    let drained: Vec<_> = nodes.filter(|node| is_out_of_service_by_drain(node)).collect();
    let audit = request.audit(Some(&drain.reason));
    audit.check().map_err(Error::refused)?;
    let commands = drained.iter().map(|node| {
        Command::Drain(DrainCommand::Cancel {
            node: node.id,
            mark_eligible: true,
            meta: Labels::new(),
            by: request.access.caller.accessor(),
        })
        .audited(audit.clone())
    });
    let outcomes =
        request.context().store.submit_all(commands.collect()).await.map_err(Error::unsubmitted)?;
    let mut names = Vec::new();
    for (node, outcome) in drained.iter().zip(outcomes) {
        match outcome {
            Ok(_) => names.push(&node.profile.name),
            Err(SubmitError::Refused(Refusal::NoSuchNode(_))) => {}
            Err(error) => return Err(Error::unsubmitted(error)),
        }
    }
    json(json!({ "Canceled": names }), request.state().index())
}

/// `None` for the full ID of a node that is gone.
fn find_node(state: &State, typed: &str) -> Result<Option<Arc<Node>>, Error> {
    let is_full_id = state.is_attached() || typed.parse::<NodeId>().is_ok();
    match lookup::node(state, typed, lookup::SHORT_PREFIX) {
        Ok(node) => Ok(Some(node)),
        Err(_) if is_full_id => Ok(None),
        Err(error) => Err(error),
    }
}

/// Nodes that have been purged are left out.
pub async fn progress(request: RequestContext) -> ApiResult {
    let state = request.state();
    let shows = |waiter: &_| request.access.can_see(waiter);
    let mut explained = 0;
    let mut nodes = Vec::new();
    for id in request.query.texts("node") {
        let Some(node) = find_node(&state, &id)? else { continue };
        explained += usize::from(!node.is_drained());
        nodes.push(NodeDrain::of(
            request.context(),
            &state,
            &node,
            (explained <= FleetDrain::EXPLAINED).then_some(Reader::operator(&shows)),
        ));
    }
    json(nodes, state.index())
}

pub async fn forecast(request: RequestContext) -> ApiResult {
    let drain = drain_from_query(&request.query)?;
    let context = request.role_context.context.clone();
    let Some(permit) = request.api.endpoint.usage.forecasts.try_acquire(1, MAX_CONCURRENT_FORECASTS) else {
        return Err(Error::new(ErrorKind::Busy, "other forecasts are being made; try again in a moment"));
    };
    let task = tokio::task::spawn_blocking(move || {
        // The task outlives a request that is cancelled, so the task holds the permit.
        let _permit = permit;
        Forecast::of(&context, &drain, Audience::Operator)
    });
    let mut forecast = task
        .await
        .map_err(|_| Error::new(ErrorKind::Internal, "the forecast hit a bug; please report this"))??;
    for hidden in forecast.moves.iter_mut().filter(|it| !request.access.allows(&it.namespace)) {
        hidden.name = "(a job that this token cannot read)".into();
        hidden.job = Default::default();
        hidden.namespace = Default::default();
        hidden.reason = Default::default();
    }
    json(forecast, request.state().index())
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct OwnDrain {
    deadline: Nanos,
}

pub async fn start_own(request: RequestContext) -> ApiResult {
    let command = Command::Drain(DrainCommand::StartOwn {
        node: request.verify_node()?,
        within: request.body.parse::<OwnDrain>()?.deadline.get(),
    });
    let index = request.writer().submit(command).await?.index;
    written_at(index)
}

pub async fn own_progress(request: RequestContext) -> ApiResult {
    let (state, index) = request.blocking().read(Topic::Node(request.verify_node()?)).await?;
    let id = request.verify_node()?;
    json(
        NodeDrain::of(
            request.context(),
            &state,
            state.node(id).ok_or(Error::refused(Refusal::NoSuchNode(id)))?,
            None,
        ),
        index,
    )
}

pub async fn undo_own(request: RequestContext) -> ApiResult {
    let index = request.writer().submit(DrainCommand::UndoOwn { node: request.verify_node()? }).await?.index;
    written_at(index)
}
