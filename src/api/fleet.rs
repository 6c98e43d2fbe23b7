//! Fleet drains, which take their nodes a few at a time.

use std::{sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};
use unmoor_actors::Hub;
use unmoor_state::{
    Command, NodeId, Roll, RollId, RollStatus, State, Steer, StepNews, TurnPhase, ids_starting_with, limits,
    plan::Waiter,
};

use super::{DrainState, NodeDrain, system_time};
use crate::{Engine, Error, lookup, text::flattened};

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
    /// How many nodes may be out at once.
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

/// News of the step, such as a reboot, that a fleet drain leaves an empty node out for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Step {
    /// Say this first, and run the step only if it is accepted.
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
        roll: &str,
        node: &str,
        runner: u64,
    ) -> Result<Command, Error> {
        let news = match self {
            Self::Begun => StepNews::Begun { runner },
            Self::Done => StepNews::Done,
            Self::Failed(why) => StepNews::Failed(flattened(&why, limits::TEXT_BYTES)),
        };
        // The step may have purged the node.
        let node: NodeId = node
            .parse()
            .or_else(|_| lookup::node(state, node, lookup::CAREFUL_PREFIX).map(|node| node.id))?;
        Ok(Command::RollStep { roll: find(state, roll)?.id, node, news })
    }
}

pub(crate) fn find<'s>(state: &'s State, typed: &str) -> Result<&'s Arc<Roll>, Error> {
    let ids = ids_starting_with::<RollId>(typed).filter(|_| typed.contains(|c| c != '-'));
    lookup::only("fleet drain", typed, ids.into_iter().flat_map(|ids| state.rolls(ids)), |roll| {
        roll.id.to_string()
    })
}

impl FleetDrain {
    /// How many of the nodes that are out get a reason.
    pub(crate) const EXPLAINED: usize = 50;

    pub(crate) fn of(hub: &Hub, state: &State, roll: &Roll, shows: Option<&dyn Fn(&Waiter) -> bool>) -> Self {
        let (status, pause_reason) = match &roll.status {
            RollStatus::Running => (FleetStatus::Running, None),
            RollStatus::Paused(why) => (FleetStatus::Paused, Some(why.clone())),
            RollStatus::Complete => (FleetStatus::Complete, None),
            RollStatus::Canceled => (FleetStatus::Canceled, None),
        };
        let phases = [
            TurnPhase::Failed,
            TurnPhase::Returning,
            TurnPhase::InStep,
            TurnPhase::Empty,
            TurnPhase::Draining,
        ];
        let nodes = phases
            .into_iter()
            .flat_map(|phase| state.nodes_in_turn(roll.id, phase).map(move |node| (phase, node)));
        let out: Vec<NodeDrain> = nodes
            .enumerate()
            .map(|(at, (phase, node))| {
                let node = NodeDrain::of(hub, state, node, shows.filter(|_| at < Self::EXPLAINED));
                // Until the roll has seen the drain's end, the node does not await its step.
                if phase == TurnPhase::Draining {
                    NodeDrain { state: DrainState::Draining, ..node }
                } else {
                    node
                }
            })
            .collect();
        let waiting = state.count_in_turn(roll.id, TurnPhase::Waiting)
            + state.count_in_turn(roll.id, TurnPhase::Skipped);
        let finished =
            state.nodes_in_turn(roll.id, TurnPhase::Done).take_while(|_| status == FleetStatus::Complete);
        Self {
            id: roll.id.to_string(),
            title: roll.title.clone(),
            status,
            pause_reason,
            started_at: system_time(state, roll.created_at),
            max_nodes: roll.max_nodes,
            has_step: roll.has_step,
            nodes: roll.size as usize,
            waiting,
            steps: roll.steps.len(),
            done: (roll.size as usize).saturating_sub(waiting + out.len()),
            drained: finished
                .filter(|node| state.is_emptied(node) && state.claims_on(node.id).next().is_none())
                .count(),
            out,
            is_held_by_budget: state.is_held_by_budget(roll.id),
            overridden_budgets: roll.overridden_budgets.iter().map(ToString::to_string).collect(),
        }
    }

    /// Newest first.
    pub(crate) fn all(hub: &Hub, state: &State) -> Vec<Self> {
        let mut all: Vec<Self> = state.rolls(..).map(|roll| Self::of(hub, state, roll, None)).collect();
        all.sort_by_key(|it| std::cmp::Reverse(it.started_at));
        all
    }
}

impl Engine {
    /// Every fleet drain, newest first. Those that have ended are kept for `[gc] node_threshold`.
    pub fn fleet_drains(&self) -> Result<Vec<FleetDrain>, Error> {
        let hub = self.leading()?;
        Ok(FleetDrain::all(&hub, &hub.store.snapshot()))
    }

    async fn steer(&self, id: &str, steer: Steer) -> Result<(), Error> {
        let roll = find(&*self.state()?, id)?.id;
        self.submit(Command::SteerRoll { roll, steer }).await
    }

    /// Lets no further drain or step begin.
    pub async fn pause_fleet_drain(&self, id: &str) -> Result<(), Error> {
        self.steer(id, Steer::Pause).await
    }

    /// Goes on, first with the nodes that have failed. A drain whose deadline was held back gets a new one.
    pub async fn resume_fleet_drain(&self, id: &str) -> Result<(), Error> {
        self.steer(id, Steer::Resume).await
    }

    /// Goes on, and from now on lets deadlines take services below their floor. One that was held back strikes at once.
    pub async fn resume_fleet_drain_overriding_budgets(&self, id: &str) -> Result<(), Error> {
        self.steer(id, Steer::ResumeAndOverrideBudgets).await
    }

    /// Ends it and the drains that are under way. Nodes that are empty stay out of service.
    pub async fn cancel_fleet_drain(&self, id: &str) -> Result<(), Error> {
        self.steer(id, Steer::Cancel).await
    }

    /// Tells a fleet drain about the step for one of its nodes.
    pub async fn fleet_step(&self, id: &str, node: &str, step: Step) -> Result<(), Error> {
        let command = step.command(&*self.state()?, id, node, 0)?;
        self.submit(command).await
    }
}
