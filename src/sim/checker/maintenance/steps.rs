//! When a step hook may run, and what must have happened before its node is back.

use std::time::Duration;

use unmoor_state::model::FleetDrainId;

use super::{MaintenanceView, rolls::RollView};
use crate::sim::{
    checker::{Checker, Verdict, require},
    event::NodeNo,
    maintenance_event::HookEnd,
    scenario::Kind,
};

/// One node's step in one roll.
#[derive(Default)]
pub(super) struct StepView {
    /// The hook has begun since the node was last in service.
    has_begun: bool,
    /// Of the hook's last run, once that is over.
    pub end: Option<HookEnd>,
    /// The hook has begun since the last resume, and no restart excuses a repeat.
    pub needs_resume: bool,
    pub is_stored_as_done: bool,
    pub is_skipped: bool,
    has_rebooted: bool,
}

impl StepView {
    pub fn begin_again(&mut self) {
        self.is_stored_as_done = false;
        self.is_skipped = false;
    }

    pub fn forget_reboot(&mut self) {
        self.has_begun = false;
        self.has_rebooted = false;
    }
}

impl MaintenanceView {
    pub(super) fn edit_step(&mut self, roll: FleetDrainId, node: NodeNo, edit: impl FnOnce(&mut StepView)) {
        self.edit_roll(roll, |roll| edit(roll.steps.entry(node).or_default()));
    }

    /// The outcome of any step may have been lost with the last server.
    pub(super) fn note_restart(&mut self) {
        if !self.settings.safe_to_repeat {
            return;
        }
        for step in self.rolls.values_mut().flat_map(|roll| roll.steps.values_mut()) {
            step.needs_resume = false;
        }
    }

    pub(super) fn note_reboot(&mut self, node: NodeNo) {
        for step in self.rolls.values_mut().filter_map(|roll| roll.steps.get_mut(&node)) {
            step.has_rebooted = true;
        }
    }
}

impl Checker {
    pub(super) fn step_began(&mut self, now: Duration, id: Option<FleetDrainId>, node: NodeNo) -> Verdict {
        let roll = id.and_then(|id| self.maintenance.rolls.get(&id)).filter(|roll| roll.out.contains(&node));
        let Some((id, roll)) = id.zip(roll) else {
            return require(false, "step", || "its step ran while no roll had it out of service".into());
        };
        require(self.is_empty_as_known(now, node), "step", || "its step ran while it had work".into())?;
        // A step whose start was stored just before the pause goes ahead.
        let is_paused = roll.paused_at.is_some_and(|at| !self.is_recent(now, at));
        require(!is_paused, "pause", || "its step began while its roll was paused".into())?;
        if let Some(step) = roll.steps.get(&node) {
            let is_running = step.has_begun && step.end.is_none();
            require(!is_running, "step", || "its step ran twice at once".into())?;
            require(!step.is_stored_as_done, "step", || "its step ran again after a success".into())?;
            require(!step.needs_resume, "step", || "its step ran again without a resume".into())?;
        }
        if let Some(rule) = roll.terms.rule {
            let server_time = self.maintenance.server_time(now);
            self.maintenance.rules.note_step(node, rule, server_time);
        }
        self.maintenance.edit_step(id, node, |step| {
            step.has_begun = true;
            step.end = None;
            step.needs_resume = true;
        });
        Ok(())
    }

    /// The server cannot know what a lost node still runs.
    fn is_empty_as_known(&self, now: Duration, node: NodeNo) -> bool {
        if self.draining_nodes.contains(&node) {
            return false;
        }
        if self.nodes[node].may_have_been_lost(now.saturating_sub(self.timing.delivery)) {
            return true;
        }
        self.jobs_on(node).iter().all(|job| self.jobs[*job].spec.kind == Kind::System)
    }

    pub(super) fn check_step_before_return(&self, roll: &RollView, node: NodeNo) -> Verdict {
        let Some(step) = roll.steps.get(&node).filter(|step| !step.is_skipped) else { return Ok(()) };
        let has_succeeded = step.has_begun && step.end == Some(HookEnd::Succeeded);
        require(has_succeeded, "step", || "it was back although its step had not succeeded".into())?;
        if !roll.terms.expects_reboot || self.nodes[node].is_dead {
            return Ok(());
        }
        require(step.has_rebooted, "reboot", || "it was back before its new boot".into())
    }
}
