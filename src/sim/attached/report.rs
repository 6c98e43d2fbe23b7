//! The figures of an attached run.

use serde::Serialize;

use super::event::{Event, Outcome};
use crate::{
    api::{DrainState, attach::ActionKind},
    sim::{
        report::{Failure, Summary},
        verdict::Verdict,
    },
};

#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Report {
    pub verdict: Verdict,
    pub seed: u64,
    /// A run ends at its first violation, so this is 0 or 1.
    pub violations: usize,
    pub violation: Option<Failure>,
    pub virtual_seconds: f64,
    pub events: u64,
    pub drains_complete: u64,
    pub drains_failed: u64,
    pub calls: u64,
    pub refusals: u64,
    pub inspections: u64,
    /// The moves and stops that the host has carried out.
    pub removals: u64,
    pub forced_removals: u64,
    pub fences: u64,
    pub releases: u64,
    pub observations: u64,
    pub syncs: u64,
    pub engine_restarts: u64,
}

impl Report {
    pub(super) fn count(&mut self, event: &Event) {
        self.events += 1;
        match event {
            Event::DrainSeen { state: DrainState::Drained, .. } => self.drains_complete += 1,
            Event::DrainSeen { state: DrainState::Failed, .. } => self.drains_failed += 1,
            Event::Asked(_) => self.calls += 1,
            Event::Inspected { .. } => self.inspections += 1,
            Event::Reported { .. } => self.observations += 1,
            Event::Synced { .. } => self.syncs += 1,
            Event::EngineKilled => self.engine_restarts += 1,
            Event::Handled(_, Outcome::Refused) => self.refusals += 1,
            Event::Handled(call, Outcome::CarriedOut) => match call.action.kind {
                ActionKind::Move { .. } | ActionKind::Stop { .. } => {
                    self.removals += 1;
                    self.forced_removals += u64::from(call.action.is_forced);
                }
                ActionKind::Fence { .. } => self.fences += 1,
                ActionKind::ReleaseClaim { .. } => self.releases += 1,
                _ => {}
            },
            _ => {}
        }
    }

    pub fn summary(&self) -> Summary<'_> {
        Summary {
            seed: self.seed,
            verdict: &self.verdict,
            failure: self.violation.as_ref(),
            rows: self.rows(),
            samples: &[],
        }
    }

    fn rows(&self) -> Vec<(&'static str, String)> {
        vec![
            ("Run", format!("seed {}, attached, {:.0} virtual seconds", self.seed, self.virtual_seconds)),
            ("Drains", format!("{} complete, {} failed", self.drains_complete, self.drains_failed)),
            (
                "Calls",
                format!(
                    "{} actions, {} refused; {} inspections",
                    self.calls, self.refusals, self.inspections
                ),
            ),
            ("Allocations", format!("{} moved or stopped, {} by force", self.removals, self.forced_removals)),
            ("Disks", format!("{} claims released, {} nodes fenced", self.releases, self.fences)),
            ("Feed", format!("{} observations, {} syncs", self.observations, self.syncs)),
            ("Restarts", format!("{} of the engine", self.engine_restarts)),
            ("Violations", format!("{} in {} events", self.violations, self.events)),
        ]
    }
}
