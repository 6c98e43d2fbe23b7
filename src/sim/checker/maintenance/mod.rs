//! The rules of unattended work: rolls, standing rules, automatic fences and the webhook.

mod fencing;
mod rolls;
mod rules;
mod steps;
#[cfg(test)]
mod tests;
mod window;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use fencing::FencingView;
use rolls::RollView;
use rules::RuleView;
use unmoor_state::model::{FleetDrainId, HookPurpose};
use window::WallClock;

use super::{Checker, Verdict, Violation};
use crate::sim::{
    event::{ClockStep, Event, NodeNo},
    maintenance_event::{HookEnd, MaintenanceEvent},
    scenario::Maintenance,
};

/// Older news need not be sent.
const NEWS_EXPIRE_AFTER: Duration = Duration::from_secs(24 * 3600);

#[derive(Default)]
pub(super) struct MaintenanceView {
    settings: Maintenance,
    places: BTreeMap<NodeNo, Place>,
    rolls: BTreeMap<FleetDrainId, RollView>,
    rules: RuleView,
    fencing: FencingView,
    wall_clock: WallClock,
    /// The forward steps of its clock that a restarted server may have taken for time that has passed.
    skipped_time: Duration,
    /// The entries that the webhook has yet to take.
    unsent: BTreeSet<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Place {
    datacenter: usize,
    rack: usize,
}

impl MaintenanceView {
    /// The most time that may have passed by the server's count.
    fn server_time(&self, now: Duration) -> Duration {
        now + self.skipped_time
    }

    pub fn allow_for(&mut self, step: ClockStep) {
        if let ClockStep::Forward(span) = step {
            self.skipped_time += span;
        }
    }
}

impl Checker {
    pub fn with_maintenance(mut self, settings: Option<Maintenance>) -> Self {
        self.maintenance.settings = settings.unwrap_or_default();
        self
    }

    /// Whether something that happened at `at` may still be on its way through the server.
    fn is_recent(&self, now: Duration, at: Duration) -> bool {
        now <= at.max(self.outage_until) + self.timing.delivery
    }

    /// Notes what the other events mean for these rules.
    pub(super) fn note_for_maintenance(&mut self, now: Duration, event: Event) {
        let view = &mut self.maintenance;
        match event {
            Event::ClockStepped(step) => view.wall_clock.step(now, step),
            Event::ServerStarted => view.note_restart(),
            Event::Disconnected(node) | Event::Died(node) => view.fencing.note_silence(node, now),
            Event::ReachedServer(node) => view.fencing.note_heard(node, now),
            Event::Reconnected { node, .. } => view.fencing.note_reconnected(node),
            _ => {}
        }
    }

    pub(super) fn apply_maintenance(&mut self, now: Duration, event: MaintenanceEvent) -> Verdict {
        use MaintenanceEvent::*;
        let view = &mut self.maintenance;
        match event {
            Racked { node, datacenter, rack } => drop(view.places.insert(node, Place { datacenter, rack })),
            LabelRaised { node, rule } => self.label_raised(now, node, rule),
            LabelCleared(node) => view.rules.note_cleared(node, now),
            Rebooted(node) => view.note_reboot(node),
            HookBegan { purpose: HookPurpose::Fence, node, .. } => return self.fence_began(now, node),
            HookBegan { purpose: HookPurpose::Step, roll, node } => return self.step_began(now, roll, node),
            HookBegan { purpose: HookPurpose::Gate, .. } => {}
            HookEnded { purpose, roll, node, how } => view.note_hook_end(now, purpose, roll, node, how),
            RollStarted { roll, terms } => drop(view.rolls.insert(roll, RollView::new(terms))),
            RollPaused(roll) => view.edit_roll(roll, |roll| roll.paused_at = Some(now)),
            RollResumed(roll) => view.edit_roll(roll, RollView::resume),
            RollComplete(roll) => return self.roll_completed(now, roll),
            NodeBegan { roll, node } => return self.node_began(now, roll, node),
            StepStored { roll, node } => view.edit_step(roll, node, |step| step.is_stored_as_done = true),
            StepSkipped { roll, node } => view.edit_step(roll, node, |step| step.is_skipped = true),
            NodeBack { roll, node } => return self.node_back(now, roll, node),
            DeclaredOffByHook(node) => return view.fencing.check_declaration(node),
            Braked { node, is_held: true } => view.fencing.note_brake(node),
            Braked { node, is_held: false } => view.fencing.note_brake_lifted(node, now),
            Collected(node) => {
                view.rules.note_collected(node);
                view.fencing.note_collected(node, now);
            }
            Notable { entry } if view.settings.webhook => drop(view.unsent.insert(entry)),
            Notable { .. } => {}
            Notified { entry } => drop(view.unsent.remove(&entry)),
        }
        Ok(())
    }

    pub(super) fn unfinished_maintenance(&self) -> Option<Violation> {
        let view = &self.maintenance;
        let violation = |promise, what, node| Some(Violation { promise, what, node, job: None });
        // Only time that the server has skipped can age an entry so much while its webhook works.
        let may_have_expired = view.skipped_time >= NEWS_EXPIRE_AFTER;
        if !may_have_expired && let Some(entry) = view.unsent.first() {
            return violation(
                "webhook",
                format!("the webhook never took entry {entry} of the history"),
                None,
            );
        }
        // Whether a drain may still go on is judged with all other drains.
        let blocked: BTreeSet<&FleetDrainId> =
            view.rolls.iter().filter(|(_, roll)| self.has_draining_node(roll)).map(|(id, _)| id).collect();
        let are_rules_blocked = blocked.iter().any(|id| view.rolls[*id].terms.rule.is_some());
        for (id, roll) in &view.rolls {
            let waits_for_rules = are_rules_blocked && roll.terms.rule.is_some();
            if !blocked.contains(id) && !waits_for_rules {
                let what = format!("roll {} has not ended, although none of its nodes drains", id.short());
                return violation("progress", what, roll.out.first().copied());
            }
        }
        if are_rules_blocked {
            return None;
        }
        let node = self.node_neglected_by_rule()?;
        violation("progress", "it matches a rule, which has not taken it".into(), Some(node))
    }

    fn has_draining_node(&self, roll: &RollView) -> bool {
        roll.out.iter().any(|node| self.draining_nodes.contains(node))
    }
}

impl MaintenanceView {
    fn edit_roll(&mut self, roll: FleetDrainId, edit: impl FnOnce(&mut RollView)) {
        if let Some(roll) = self.rolls.get_mut(&roll) {
            edit(roll);
        }
    }

    fn note_hook_end(
        &mut self,
        now: Duration,
        purpose: HookPurpose,
        roll: Option<FleetDrainId>,
        node: NodeNo,
        how: HookEnd,
    ) {
        let has_succeeded = how == HookEnd::Succeeded;
        match (purpose, roll) {
            (HookPurpose::Fence, _) => self.fencing.note_hook_end(node, how),
            (HookPurpose::Gate, Some(roll)) => {
                self.edit_roll(roll, |roll| roll.gate_success = has_succeeded.then_some((node, now)));
            }
            (HookPurpose::Step, Some(roll)) => self.edit_step(roll, node, |step| step.end = Some(how)),
            (_, None) => {}
        }
    }
}
