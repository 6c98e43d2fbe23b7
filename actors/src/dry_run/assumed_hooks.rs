//! Plays the hooks and the operator's steps in a dry run. Each gate is open, and each step succeeds after a set time.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use unmoor_state::{
    command::Command,
    drain::{DrainCommand, StepStatus},
    maintenance::{MaintenanceCommand, MaintenancePolicy, node_to_admit},
    model::{FleetDrain, FleetDrainId, FleetPhase, HookOutcome, NodeId, State, Timestamp},
};

use crate::hooks::HookTask;

const RUN: u64 = 1;

/// What the server's configuration and the operator say of the maintenance in a dry run.
#[derive(Clone, Debug, Default)]
pub struct AssumedMaintenance {
    pub policy: Arc<MaintenancePolicy>,
    /// From the start of a step until its node is back.
    pub step_time: Duration,
}

pub(super) struct AssumedHooks {
    assumed: AssumedMaintenance,
    /// With the time at which each ends.
    running: BTreeSet<(Timestamp, FleetDrainId, NodeId)>,
}

impl AssumedHooks {
    pub fn new(assumed: &AssumedMaintenance) -> Self {
        Self { assumed: assumed.clone(), running: BTreeSet::new() }
    }

    pub fn pass_gates(&self, state: &State, tasks: &[HookTask], now: Timestamp) -> Vec<Command> {
        let pass = |task: &HookTask| match task {
            HookTask::Gate(id) => self.pass_gate(state, *id, now),
            _ => None,
        };
        tasks.iter().filter_map(pass).collect()
    }

    fn pass_gate(&self, state: &State, id: FleetDrainId, now: Timestamp) -> Option<Command> {
        let node = node_to_admit(state, state.fleet_drain(id)?, now)?.id;
        let policy = self.assumed.policy.clone();
        Some(
            MaintenanceCommand::EndGate { fleet_drain: id, node, outcome: HookOutcome::default(), policy }
                .into(),
        )
    }

    /// Begins the step of each of the fleet drain's empty nodes.
    pub fn begin_steps(&mut self, state: &State, id: FleetDrainId, now: Timestamp) -> Vec<Command> {
        let Some(fleet_drain) = state.fleet_drain(id) else { return Vec::new() };
        let mut commands = Vec::new();
        for node in state.nodes_in_phase(id, FleetPhase::Empty) {
            commands.push(begin_step(fleet_drain, node.id));
            if self.assumed.step_time.is_zero() {
                commands.push(end_step(fleet_drain, node.id));
            } else {
                self.running.insert((now + self.assumed.step_time, id, node.id));
            }
        }
        commands
    }

    pub fn next_end(&self) -> Option<Timestamp> {
        self.running.first().map(|(ends_at, ..)| *ends_at)
    }

    pub fn end_due_steps(&mut self, state: &State, now: Timestamp) -> Vec<Command> {
        let mut commands = Vec::new();
        while self.next_end().is_some_and(|ends_at| ends_at <= now)
            && let Some((_, id, node)) = self.running.pop_first()
        {
            commands.extend(state.fleet_drain(id).map(|fleet_drain| end_step(fleet_drain, node)));
        }
        commands
    }
}

fn begin_step(fleet_drain: &FleetDrain, node: NodeId) -> Command {
    let id = fleet_drain.id;
    if fleet_drain.options.hook.is_some() {
        return MaintenanceCommand::BeginStep { fleet_drain: id, node, run: RUN }.into();
    }
    DrainCommand::ReportStep { fleet_drain: id, node, status: StepStatus::Begun { runner: RUN } }.into()
}

fn end_step(fleet_drain: &FleetDrain, node: NodeId) -> Command {
    let id = fleet_drain.id;
    if fleet_drain.options.hook.is_some() {
        return MaintenanceCommand::EndStep {
            fleet_drain: id,
            node,
            run: RUN,
            outcome: HookOutcome::default(),
        }
        .into();
    }
    DrainCommand::ReportStep { fleet_drain: id, node, status: StepStatus::Done }.into()
}
