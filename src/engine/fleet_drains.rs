//! Calls about fleet drains that have been started.

use unmoor_state::drain::{DrainCommand, FleetControl};

use super::Engine;
use crate::api::{Error, FleetDrain, Step, find_fleet_drain, wording::Audience};

impl Engine {
    /// Every fleet drain, newest first. Those that have ended are kept for `[gc] node_threshold`.
    pub fn fleet_drains(&self) -> Result<Vec<FleetDrain>, Error> {
        let context = self.leading()?;
        Ok(FleetDrain::all(&context, &context.store.snapshot(), Audience::Embedder))
    }

    /// One fleet drain, by its ID or the start of that.
    #[cfg(feature = "cli")]
    pub(crate) fn fleet_drain(&self, id: &str) -> Result<FleetDrain, Error> {
        let context = self.leading()?;
        let state = context.store.snapshot();
        Ok(FleetDrain::of(&context, &state, find_fleet_drain(&state, id)?, Audience::Operator, None))
    }

    /// The open fleet drain that this same request has started, if there is one.
    #[cfg(feature = "cli")]
    pub(crate) fn same_fleet_drain(
        &self,
        drain: &crate::api::Drain,
    ) -> Result<Option<crate::api::Started>, Error> {
        crate::operator::same_fleet_drain(&*self.leading()?, drain)
    }

    pub(crate) async fn control_fleet_drain(&self, id: &str, control: FleetControl) -> Result<(), Error> {
        let fleet_drain = find_fleet_drain(&*self.state()?, id)?.id;
        self.submit(DrainCommand::ControlFleet { fleet_drain, control }).await
    }

    /// Lets no further drain or step begin.
    pub async fn pause_fleet_drain(&self, id: &str) -> Result<(), Error> {
        self.control_fleet_drain(id, FleetControl::Pause).await
    }

    /// Goes on, first with the nodes that have failed. A drain whose deadline was held back gets a new one.
    ///
    /// For a rule's fleet drain that was cancelled, this lets the rule start another.
    pub async fn resume_fleet_drain(&self, id: &str) -> Result<(), Error> {
        self.control_fleet_drain(id, FleetControl::Resume).await
    }

    /// Goes on, and from now on lets deadlines take services below their floor. One that was held back takes effect at once.
    pub async fn resume_fleet_drain_overriding_budgets(&self, id: &str) -> Result<(), Error> {
        self.control_fleet_drain(id, FleetControl::ResumeAndOverrideBudgets).await
    }

    /// Goes on, and counts as done the nodes that have failed, and those that have not been seen to reboot.
    pub async fn resume_fleet_drain_skipping_failed(&self, id: &str) -> Result<(), Error> {
        self.control_fleet_drain(id, FleetControl::ResumeAndSkipFailed).await
    }

    /// Ends it and the drains that are under way. Nodes that are empty stay out of service.
    pub async fn cancel_fleet_drain(&self, id: &str) -> Result<(), Error> {
        self.control_fleet_drain(id, FleetControl::Cancel).await
    }

    /// Tells a fleet drain about the step for one of its nodes.
    pub async fn fleet_step(&self, id: &str, node: &str, step: Step) -> Result<(), Error> {
        self.report_fleet_step(id, node, step, 0).await
    }

    /// Only one `runner` can begin a step. With 0, a repeat is refused too.
    pub(crate) async fn report_fleet_step(
        &self,
        id: &str,
        node: &str,
        step: Step,
        runner: u64,
    ) -> Result<(), Error> {
        let command = step.command(&*self.observed_state().await?, id, node, runner)?;
        self.submit(command).await
    }
}
