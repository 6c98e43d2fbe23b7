//! Fleet drains, which take their nodes a few at a time.

use std::{sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};
use unmoor_actors::EngineContext;
use unmoor_state::{
    command::Command,
    drain::{DrainCommand, StepStatus},
    explain::Waiter,
    model::{
        FleetDrain as FleetDrainRecord, FleetDrainId, FleetDrainStatus, FleetPhase, HookPurpose, Node,
        NodeId, State, ids_starting_with, limits,
    },
};

use super::{DrainState, HookRun, NodeDrain, Reader, Reason, system_time, wording::Audience};
use crate::{
    api::{Error, lookup},
    text::flattened,
};

/// A stored drain of many nodes, a few at a time. It goes on after a restart or a failover.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct FleetDrain {
    /// Its ID. The start of one will do wherever one is asked for.
    #[serde(rename = "ID")]
    pub id: String,
    /// What was selected.
    pub title: String,
    /// Whether it goes on.
    pub status: FleetStatus,
    /// Why it is paused.
    pub pause_reason: Option<String>,
    /// When it began.
    #[serde(with = "humantime_serde")]
    pub started_at: SystemTime,
    /// How many nodes may be out at once. With failure domains, that is of the present one.
    pub max_nodes: u32,
    /// Whether each empty node waits for a step.
    pub has_step: bool,
    /// How many nodes it began with.
    pub nodes: usize,
    /// How many have yet to be drained.
    pub waiting: usize,
    /// How many it is done with, purged ones included.
    pub done: usize,
    /// How many steps have begun and are not reported, also of nodes that they have purged.
    pub steps: usize,
    /// Once it is complete, how many of its nodes are drained now, and hold no claim.
    pub drained: usize,
    /// The nodes that are out. One that is [`DrainState::Drained`] awaits its step.
    pub out: Vec<NodeDrain>,
    /// Whether a deadline has come and is held back, since it would take a service below its floor.
    #[serde(default)]
    pub is_held_by_budget: bool,
    /// For a person: each service that a deadline did take below its floor.
    #[serde(default)]
    pub overridden_budgets: Vec<String>,
    /// The hook that the engine runs as its step.
    #[serde(default)]
    pub hook: Option<String>,
    /// The standing rule that has started it.
    #[serde(default)]
    pub rule: Option<String>,
    /// It was cancelled, and its rule starts no other until it is resumed.
    #[serde(default)]
    pub holds_rule: bool,
    /// The failure domain that it is working on, such as `meta.rack=r2`.
    #[serde(default)]
    pub domain: Option<String>,
    /// What it waits for, other than a drain: a window, a gate, a hook, a reboot or a soak.
    #[serde(default)]
    pub reason: Option<Reason>,
    /// The runs of its hooks that hold it up, with their output. At most 10.
    #[serde(default)]
    pub failed_hooks: Vec<HookRun>,
}

/// Whether a fleet drain goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FleetStatus {
    /// It takes the next node whenever it may.
    Running,
    /// Drains and steps that are under way go on, and no other begins.
    Paused,
    /// It is done with every node.
    Complete,
    /// It was ended early.
    Canceled,
}

/// The status of the step, such as a reboot, that a fleet drain leaves an empty node out for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Step {
    /// Say this first, and run the step only if it is accepted. It is a conflict while the fleet drain is paused, or an
    /// attached engine awaits a sync: try again after the next event.
    Begun,
    /// The node goes back into service once it is ready.
    Done,
    /// The fleet drain pauses, for this reason.
    Failed(String),
}

impl Step {
    pub(crate) fn command(
        self,
        state: &State,
        fleet_drain: &str,
        node: &str,
        runner: u64,
    ) -> Result<Command, Error> {
        let status = match self {
            Self::Begun => StepStatus::Begun { runner },
            Self::Done => StepStatus::Done,
            Self::Failed(why) => StepStatus::Failed(flattened(&why, limits::TEXT_BYTES)),
        };
        let fleet_drain = find(state, fleet_drain)?;
        let node = match purged_in_step(state, fleet_drain, node) {
            Some(id) => id,
            None => lookup::node(state, node, lookup::CAREFUL_PREFIX)?.id,
        };
        Ok(Command::Drain(DrainCommand::ReportStep { fleet_drain: fleet_drain.id, node, status }))
    }
}

/// The ID of a node that need not exist, since its step may have purged it.
fn purged_in_step(state: &State, fleet_drain: &FleetDrainRecord, typed: &str) -> Option<NodeId> {
    if !state.is_attached() {
        return typed.parse().ok();
    }
    let id = NodeId::named(typed);
    fleet_drain.steps.contains_key(&id).then_some(id)
}

pub(crate) fn find<'s>(state: &'s State, typed: &str) -> Result<&'s Arc<FleetDrainRecord>, Error> {
    let has_digits = lookup::digits_in(typed) > 0;
    let ids = if has_digits { ids_starting_with::<FleetDrainId>(typed) } else { None };
    let matches = ids.into_iter().flat_map(|ids| state.fleet_drains(ids));
    lookup::only("fleet drain", typed, matches, |fleet_drain| fleet_drain.id.to_string())
}

fn failed_hooks(state: &State, fleet_drain: &FleetDrainRecord) -> Vec<HookRun> {
    const MOST: usize = 10;
    let phase_of = |node| state.node(node).and_then(|node| node.fleet_member).map(|member| member.phase);
    let mut runs = HookRun::all(state, |run| {
        let still_matters = match run.purpose {
            HookPurpose::Gate => fleet_drain.closed_gate.is_some(),
            _ => matches!(phase_of(run.node.id), None | Some(FleetPhase::Failed)),
        };
        run.fleet_drain == Some(fleet_drain.id) && run.outcome.failure.is_some() && still_matters
    });
    runs.truncate(MOST);
    runs
}

impl FleetDrain {
    /// How many of the nodes that are out get a reason.
    pub(crate) const EXPLAINED: usize = 50;

    pub(crate) fn of(
        context: &EngineContext,
        state: &State,
        fleet_drain: &FleetDrainRecord,
        audience: Audience,
        reader: Option<Reader<'_>>,
    ) -> Self {
        let (status, pause_reason) = match &fleet_drain.status {
            FleetDrainStatus::Running => (FleetStatus::Running, None),
            FleetDrainStatus::Paused(why) => (FleetStatus::Paused, Some(why.clone())),
            FleetDrainStatus::Complete => (FleetStatus::Complete, None),
            FleetDrainStatus::Canceled => (FleetStatus::Canceled, None),
        };
        let phases = [
            FleetPhase::Failed,
            FleetPhase::Soaking,
            FleetPhase::Returning,
            FleetPhase::InStep,
            FleetPhase::Empty,
            FleetPhase::Draining,
        ];
        let nodes = phases
            .into_iter()
            .flat_map(|phase| state.nodes_in_phase(fleet_drain.id, phase).map(move |node| (phase, node)));
        let out: Vec<NodeDrain> = nodes
            .enumerate()
            .map(|(at, (phase, node))| {
                let reader = if at < Self::EXPLAINED { reader } else { None };
                let node = NodeDrain::of(context, state, node, reader);
                // Until the fleet drain has seen the drain's end, the node does not await its step.
                if phase == FleetPhase::Draining {
                    NodeDrain { state: DrainState::Draining, ..node }
                } else {
                    node
                }
            })
            .collect();
        let waiting = state.count_in_phase(fleet_drain.id, FleetPhase::Waiting)
            + state.count_in_phase(fleet_drain.id, FleetPhase::Skipped);
        let drained = if status == FleetStatus::Complete {
            let is_drained =
                |node: &Node| state.is_emptied(node) && state.claims_on(node.id).next().is_none();
            state.nodes_in_phase(fleet_drain.id, FleetPhase::Done).filter(|node| is_drained(node)).count()
        } else {
            0
        };
        let options = &fleet_drain.options;
        let current_domain = fleet_drain.current_domain.as_ref();
        let next_wait = match status {
            FleetStatus::Running => context.maintenance_waits(state).of_fleet_drain(fleet_drain),
            _ => None,
        };
        Self {
            hook: options.hook.as_deref().map(String::from),
            rule: options.rule.as_deref().map(String::from),
            holds_rule: fleet_drain.holds_rule,
            domain: options
                .by
                .as_ref()
                .zip(current_domain)
                .map(|(key, current)| format!("{key}={}", current.value)),
            reason: next_wait.map(|waiting| Reason::alone(state, &Waiter::Node(waiting), audience)),
            failed_hooks: failed_hooks(state, fleet_drain),
            id: fleet_drain.id.to_string(),
            title: fleet_drain.title.clone(),
            status,
            pause_reason,
            started_at: system_time(state, fleet_drain.created_at),
            max_nodes: current_domain.map_or(fleet_drain.max_nodes, |current| current.domain.max_nodes),
            has_step: fleet_drain.has_step,
            nodes: fleet_drain.size as usize,
            waiting,
            steps: fleet_drain.steps.len(),
            done: (fleet_drain.size as usize).saturating_sub(waiting + out.len()),
            drained,
            out,
            is_held_by_budget: state.is_held_by_budget(fleet_drain.id),
            overridden_budgets: fleet_drain.overridden_budgets.iter().map(ToString::to_string).collect(),
        }
    }

    /// Newest first.
    pub(crate) fn all(context: &EngineContext, state: &State, audience: Audience) -> Vec<Self> {
        let mut all: Vec<Self> = state
            .fleet_drains(..)
            .map(|fleet_drain| Self::of(context, state, fleet_drain, audience, None))
            .collect();
        all.sort_by_key(|it| std::cmp::Reverse(it.started_at));
        all
    }
}
