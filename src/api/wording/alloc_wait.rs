//! The sentence for each wait of an allocation. It follows the allocation's name, which "it" refers to.

use unmoor_state::model::{Alloc, ClaimConflict, Crash, PlacementFailure, Wait};

use super::Wording;

const ADD_CAPACITY: &str = "add a node, or free capacity on one";

impl Wording<'_> {
    /// The wait, with the crash that led to it if the node has reported one.
    pub(crate) fn wait_of(self, alloc: &Alloc, wait: &Wait) -> String {
        let text = self.wait(wait) + &alloc.probe_failure().map(|why| format!(". {why}")).unwrap_or_default();
        let follows_a_failure =
            matches!(wait, Wait::Unhealthy | Wait::RescheduleDelay { .. } | Wait::NoAttemptsLeft);
        match Crash::of(alloc) {
            Some(crash) if follows_a_failure => format!("{text}; {}", crash_text(&crash)),
            _ => text,
        }
    }

    pub(crate) fn wait(self, wait: &Wait) -> String {
        match wait {
            Wait::TooFewHealthy { healthy, floor } => format!(
                "its group has {healthy} healthy and must keep {floor}; it moves once another allocation is healthy"
            ),
            Wait::MayNotMigrate => "its group has migrate.max_parallel = 0; raise that, or give the drain a deadline".into(),
            Wait::NoRoom(failure) => format!("no node can take its replacement ({failure}); {ADD_CAPACITY}"),
            Wait::BatchRunning => "batch work is left to finish, until the drain's deadline".into(),
            Wait::EarlierStage(stage) => format!("it is stopped once the node has no {stage} left"),
            Wait::EarlierTier { .. } => "it moves after the allocations with a lower unmoor.drain_order".into(),
            Wait::HandingOver { to } => format!("it keeps running until its replacement {} is healthy", self.id(*to)),
            Wait::Stopping => "it was told to stop, and its node has not reported it stopped yet".into(),
            Wait::StopUnverified(why) => format!("it was told to stop, and its node cannot confirm that it has: {why}"),
            Wait::Unblocked => "nothing blocks it; it is about to be handled".into(),
            Wait::RolloutInFlight { unready } => {
                format!("it is updated once the new allocations before it are healthy; {unready} to go")
            }
            Wait::RolloutFailed => {
                "it keeps its old version, because the deployment of the new one failed; fix the job and run it again".into()
            }
            Wait::NotYetHealthy => "its node has not reported it healthy yet".into(),
            Wait::CrashLoop(crash) => format!("it is in a crash loop: {}", crash_text(crash)),
            Wait::Unhealthy => {
                let step = self.audience.pick("; `nomad alloc status` shows its tasks", "");
                format!("its node reports it unhealthy{step}")
            }
            Wait::RescheduleDelay { until } => format!("its reschedule policy replaces it at {}", self.time(*until)),
            Wait::NoAttemptsLeft => {
                let step = self.audience.pick("; `nomad job eval -force-reschedule` tries again", "");
                format!("it failed, and has no reschedule attempts left{step}")
            }
            Wait::Brake { node } => format!(
                "its node disconnected along with most of its datacenter, so the brake stops its replacement; {}",
                self.past_the_brake(*node)
            ),
            Wait::NodeSilent { node, lost_at: Some(at) } => format!(
                "its node is disconnected, and it will be marked lost at {}; {}",
                self.time(*at),
                self.fence_if_off(*node)
            ),
            Wait::NodeSilent { node, lost_at: None } => format!(
                "its node is disconnected, and its group has disconnect.replace = false; {}",
                self.fence_if_off(*node)
            ),
            Wait::Unreported => "its node has reconnected, but has not reported its status yet".into(),
            Wait::SelfFencing { node, until } => format!(
                "it is replaced at {}, by when its node must have stopped it; {}",
                self.time(*until),
                self.fence_if_off(*node)
            ),
            Wait::EndUnconfirmed { node } => format!(
                "it may still be running, so it is not replaced until its node reports it stopped; {}",
                self.fence_if_off(*node)
            ),
            // These two end with the claim's own sentence, so that the CLI can leave out the repetition.
            Wait::Volume { holder: Some(holder), cause } => {
                format!("it waits for volume {}, which {holder} holds: {}", cause.at.volume, self.claim_wait(cause))
            }
            Wait::Volume { holder: None, cause } => {
                format!("it waits for volume {}: {}", cause.at.volume, self.claim_wait(cause))
            }
            Wait::VolumeConflict { volume, conflict } => format!("it waits for volume {volume}: {}", self.conflict(conflict)),
            Wait::NeededByClaim => "it keeps running while a claim on a draining node needs this plugin".into(),
        }
    }

    /// Why some allocations of a group have not been placed.
    pub(crate) fn unplaced(self, failure: &PlacementFailure) -> String {
        format!("no node can take {} of its allocations ({failure}); {ADD_CAPACITY}", failure.allocs)
    }

    fn conflict(self, conflict: &ClaimConflict) -> String {
        match conflict {
            ClaimConflict::Held { alloc, .. } => {
                format!("volume max claims reached: allocation {} holds it", self.id(*alloc))
            }
            ClaimConflict::StaleAlloc(alloc) => {
                format!("the lost allocation {} may still be running on this node", self.id(*alloc))
            }
            ClaimConflict::StaleIdentity(node) => format!(
                "this machine was node {}, whose lost allocation may still be running here; \
                 once you are sure that it is not, {}",
                self.id(*node),
                self.fence(*node)
            ),
            ClaimConflict::AttachedOtherwise | ClaimConflict::Unusable(_) => conflict.to_string(),
        }
    }
}

fn crash_text(Crash { task, restarts, last_exit }: &Crash) -> String {
    let noun = if *restarts == 1 { "restart" } else { "restarts" };
    format!("task {task} has had {restarts} {noun}, and last exited with: {last_exit}")
}
