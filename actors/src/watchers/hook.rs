//! The hook watcher: lets a fleet drain's next node begin, past its window and its gate, and runs the hook for each
//! empty node.
//!
//! - **Woken by:** `Change::FleetDrain`; `NodeAllocs` of a node that awaits its step; `TimeOfDay`; the end of a hook; and
//!   the deadline notifier, when a window opens or a gate is due again.
//! - **Sends:** `MaintenanceCommand::Admit` to the store. It also starts the tasks that run gates and steps.

use unmoor_state::{
    maintenance::{Admission, MaintenanceCommand, decide_admission, node_to_admit, nodes_due_a_step},
    model::{FleetDrain, FleetDrainId, FleetPhase, Refusal, State},
    scheduler::Draft,
};

use crate::{
    hooks::HookTask,
    runtime::{ActorGroup, ActorName, Change, PlanContext, Planned, ReconcileKey, Watcher},
};

pub const NAME: ActorName = ActorName("hook-watcher");

#[derive(Clone, Default)]
pub(crate) struct HookWatcher;

impl Watcher for HookWatcher {
    const NAME: ActorName = NAME;
    const GROUP: ActorGroup = ActorGroup::Storage;

    fn keys_woken_by(state: &State, change: Change<'_>) -> Vec<ReconcileKey> {
        match change {
            Change::FleetDrain(id) => affected_by(state, id),
            Change::NodeAllocs(node) => {
                let member = state.node(node).and_then(|node| node.fleet_member);
                let awaiting_step = member.filter(|member| member.phase == FleetPhase::Empty);
                Vec::from_iter(awaiting_step.map(|member| ReconcileKey::FleetDrain(member.fleet_drain)))
            }
            Change::TimeOfDay => Self::all_keys(state),
            _ => Vec::new(),
        }
    }

    fn all_keys(state: &State) -> Vec<ReconcileKey> {
        keys_where(state, |fleet_drain| fleet_drain.options.needs_admission())
    }

    fn plan(
        &mut self,
        draft: &mut Draft<'_>,
        key: &ReconcileKey,
        context: &PlanContext<'_>,
    ) -> Result<Planned, Refusal> {
        if context.settings.maintenance.is_run_elsewhere {
            return Ok(Planned::nothing());
        }
        let ReconcileKey::FleetDrain(id) = *key else { return Ok(Planned::nothing()) };
        let Some(fleet_drain) = draft.state.fleet_drain(id) else { return Ok(Planned::nothing()) };
        let mut planned = plan_admission(draft, fleet_drain, context);
        let due = nodes_due_a_step(&draft.state, fleet_drain, &context.settings.maintenance);
        planned.hook_tasks.extend(due.into_iter().map(|node| HookTask::Step(id, node)));
        Ok(planned)
    }
}

/// The rules share one limit, so a change in one of their fleet drains may let another go on.
fn affected_by(state: &State, id: FleetDrainId) -> Vec<ReconcileKey> {
    match state.fleet_drain(id).map(|fleet_drain| &fleet_drain.options) {
        Some(options) if options.rule.is_some() => keys_where(state, |other| {
            other.id == id || (other.options.rule.is_some() && other.status.is_open())
        }),
        Some(options) if options.needs_admission() => vec![ReconcileKey::FleetDrain(id)],
        _ => Vec::new(),
    }
}

fn keys_where(state: &State, test: impl Fn(&FleetDrain) -> bool) -> Vec<ReconcileKey> {
    state.fleet_drains(..).filter(|it| test(it)).map(|it| ReconcileKey::FleetDrain(it.id)).collect()
}

fn plan_admission(draft: &Draft<'_>, fleet_drain: &FleetDrain, context: &PlanContext<'_>) -> Planned {
    let policy = &context.settings.maintenance;
    let Some(node) = node_to_admit(&draft.state, fleet_drain, draft.now) else { return Planned::nothing() };
    match decide_admission(&draft.state, fleet_drain, node, policy, draft.now) {
        Admission::Wait(wait) => Planned::wait_until(wait.next().map(|next| next.at)),
        Admission::RunGate(_) => Planned::start(HookTask::Gate(fleet_drain.id)),
        Admission::Begin | Admission::Drop => {
            let command = MaintenanceCommand::Admit { fleet_drain: fleet_drain.id, policy: policy.clone() };
            Planned::submit_and_recheck(command, draft.now)
        }
    }
}
