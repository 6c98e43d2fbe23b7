//! Gathers the verdict of a standalone run: dips from its events, and drains' reasons from the server.

use std::{collections::BTreeSet, rc::Rc, time::Duration};

use tokio::time::sleep;
use unmoor_state::model::StopReason;

use super::{
    dips::{Dips, Level, Loss},
    event::{End, Event, JobNo, NodeNo},
    slow_drains::SlowDrains,
    verdict::{DrainOutcome, Verdict},
    world::World,
};
use crate::api::{NodeDrain, Reader};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct VerdictWatch {
    churn_began: Duration,
    /// Each job's healthy allocations after its last event.
    healthy: Vec<u32>,
    dips: Dips,
    drains: SlowDrains,
}

fn name_of(node: NodeNo) -> String {
    format!("node-{node}")
}

impl VerdictWatch {
    pub fn begin(&mut self, now: Duration) {
        self.churn_began = now;
    }

    /// `jobs` are those that the event touched; the checker has seen it already.
    pub fn observe(&mut self, world: &World, event: Event, jobs: &BTreeSet<JobNo>) {
        let now = world.now().saturating_sub(self.churn_began);
        match event {
            Event::DrainAsked { node, .. } | Event::FleetMemberDraining { node, .. } => {
                self.drains.begin(now, &name_of(node));
            }
            Event::DrainEnded { node, is_complete } => {
                let outcome = if is_complete { DrainOutcome::Complete } else { DrainOutcome::GivenUp };
                self.drains.end(now, &name_of(node), outcome);
            }
            Event::DrainWithdrawn(node) | Event::Forgotten(node) => {
                self.drains.end(now, &name_of(node), DrainOutcome::Canceled);
            }
            _ => {}
        }
        self.healthy.resize(world.jobs.len(), 0);
        for &job in jobs {
            let Some((healthy, count)) = world.checker.borrow().availability(job) else { continue };
            let lost = std::mem::replace(&mut self.healthy[job], healthy).saturating_sub(healthy);
            if lost == 0 {
                continue;
            }
            let (key, spec) = &world.jobs[job];
            let level = Level { healthy, count, floor: count.saturating_sub(spec.max_parallel) };
            let loss =
                Loss { how: how_lost(world, event), node: event.node().map(name_of).unwrap_or_default() };
            self.dips.note(now, &key.id, level, lost, loss);
        }
    }

    pub fn into_verdict(self, now: Duration, promises_held: bool) -> Verdict {
        let slowest_drain = self.drains.into_slowest(now.saturating_sub(self.churn_began));
        Verdict { promises_held, worst_dip: self.dips.into_worst(), slowest_drain }
    }

    fn look_at_drains(&mut self, world: &World) {
        let now = world.now().saturating_sub(self.churn_began);
        let server = world.server.borrow();
        for name in self.drains.due_for_a_look(now) {
            let Some(server) = &*server else {
                self.drains.note_server_down(now, &name);
                continue;
            };
            let state = server.context.store.snapshot();
            let Some(node) = world.node_named(&name).and_then(|node| state.node(node.id)) else { continue };
            let progress = NodeDrain::of(&server.context, &state, node, Some(Reader::operator(&|_| true)));
            self.drains.note_reason(now, &name, progress.reason.as_ref());
        }
    }
}

/// Asks the simulated server what its drains wait for. It never returns.
pub async fn watch_reasons(world: Rc<World>) {
    loop {
        sleep(LOOK_INTERVAL).await;
        // A reason may take a placement, and a slow one would cost the server time and so change the run.
        if !world.placer.is_slow() {
            world.verdict.borrow_mut().look_at_drains(&world);
        }
    }
}

fn how_lost(world: &World, event: Event) -> &'static str {
    match event {
        Event::Died(_) => "died with",
        Event::Unhealthy(_) => "turned unhealthy on",
        Event::Ended { how: End::SelfFenced, .. } => "self-fenced on",
        Event::Ended { how: End::Crashed, .. } => "crashed on",
        Event::StopReceived { reason: StopReason::Drained, alloc, .. } => {
            let is_within_budget = world.checker.borrow().is_within_budget(world.now(), alloc);
            if is_within_budget { "drained from" } else { "drained past the deadline from" }
        }
        Event::StopReceived { reason: StopReason::Lost, .. } => "given up as lost on",
        Event::StopReceived { reason: StopReason::Updated, .. } => "stopped for an update on",
        Event::StopReceived { reason: StopReason::NotNeeded, .. } => "no longer needed on",
        _ => "stopped on",
    }
}
