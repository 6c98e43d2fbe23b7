//! Gathers the figures of a run from its events.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use unmoor_state::model::StopReason;

use super::{
    checker::Checker,
    event::{Event, JobNo, NodeNo},
    maintenance_event::{HookEnd, MaintenanceEvent},
    report::{Failure, MaintenanceCounts, Report, Sample, Spread},
    scenario::Scenario,
    server_api::ServerMetrics,
    verdict::Verdict,
};

#[derive(Default)]
pub struct Stats {
    pub server_restarts: u64,
    /// When the churn began. What comes before is only the set-up.
    began: Option<Duration>,
    events: u64,
    started: u64,
    moved: u64,
    given_up: u64,
    attached: u64,
    late_calls: u64,
    maintenance: MaintenanceCounts,
    open_drains: BTreeMap<NodeNo, Duration>,
    drain_times: Vec<Duration>,
    drains_given_up: u64,
    short_since: BTreeMap<JobNo, Duration>,
    recoveries: Vec<Duration>,
    /// The lowest availability since the last sample.
    dip: Option<f64>,
    /// When an allocation of each job last turned healthy.
    healthy_at: BTreeMap<JobNo, Duration>,
    steps: Vec<Duration>,
    died_at: BTreeMap<NodeNo, Duration>,
    releases: Vec<Duration>,
    /// The sums over the servers that were killed, and the latest account of the one that runs.
    retired: ServerMetrics,
    latest: ServerMetrics,
    /// The totals at the last sample.
    sampled: Counters,
    samples: Vec<Sample>,
}

#[derive(Clone, Copy, Default)]
struct Counters {
    died: u64,
    started: u64,
    moved: u64,
    passes: u64,
}

fn share((healthy, count): (u32, u32)) -> f64 {
    f64::from(healthy.min(count)) / f64::from(count)
}

impl Stats {
    pub fn begin(&mut self, now: Duration) {
        self.began = Some(now);
    }

    /// `jobs` are those that the event touched; the checker has seen it already.
    pub fn observe(&mut self, now: Duration, event: Event, jobs: &BTreeSet<JobNo>, checker: &Checker) {
        self.events += 1;
        if self.began.is_none() {
            return;
        }
        match event {
            Event::Maintenance(event) => self.count_maintenance(event),
            Event::Started(_) => self.started += 1,
            Event::Healthy(alloc) => drop(self.healthy_at.insert(alloc.job, now)),
            Event::StopReceived { reason: StopReason::Drained, alloc, .. } => {
                self.moved += 1;
                let since = self.open_drains.get(&alloc.node).max(self.healthy_at.get(&alloc.job));
                if let Some(since) = since
                    && checker.is_within_budget(now, alloc)
                {
                    self.steps.push(now - *since);
                }
            }
            Event::StopReceived { reason: StopReason::Lost, .. } => self.given_up += 1,
            Event::Died(node) => drop(self.died_at.insert(node, now)),
            Event::Attached { is_late: true, .. } | Event::Detached { is_late: true, .. } => {
                self.late_calls += 1
            }
            Event::Attached { .. } => self.attached += 1,
            Event::Detached { node, .. } => self.releases.extend(self.died_at.get(&node).map(|at| now - *at)),
            Event::DrainAsked { node, .. } | Event::FleetMemberDraining { node, .. } => {
                self.open_drains.insert(node, now);
            }
            Event::DrainWithdrawn(node) | Event::Forgotten(node) => {
                self.open_drains.remove(&node);
            }
            Event::DrainEnded { node, is_complete } => {
                let asked_at = self.open_drains.remove(&node);
                if !is_complete {
                    self.drains_given_up += 1;
                } else if let Some(asked_at) = asked_at {
                    self.drain_times.push(now - asked_at);
                }
            }
            _ => {}
        }
        for (job, available) in jobs.iter().filter_map(|job| Some((*job, share(checker.availability(*job)?))))
        {
            self.dip = Some(self.dip.map_or(available, |dip| dip.min(available)));
            if available >= 1.0 {
                self.recoveries.extend(self.short_since.remove(&job).map(|since| now - since));
            } else if matches!(event, Event::Died(_)) {
                self.short_since.entry(job).or_insert(now);
            }
        }
    }

    fn count_maintenance(&mut self, event: MaintenanceEvent) {
        let counts = &mut self.maintenance;
        match event {
            MaintenanceEvent::RollComplete(_) => counts.rolls_complete += 1,
            MaintenanceEvent::RollPaused(_) => counts.pauses += 1,
            MaintenanceEvent::HookBegan { .. } => counts.hooks_run += 1,
            MaintenanceEvent::HookEnded { how, .. } if how != HookEnd::Succeeded => counts.hooks_failed += 1,
            MaintenanceEvent::Rebooted(_) => counts.reboots += 1,
            MaintenanceEvent::DeclaredOffByHook(_) => counts.nodes_fenced += 1,
            MaintenanceEvent::Notified { .. } => counts.notifications += 1,
            _ => {}
        }
    }

    pub fn retire_server(&mut self, last: ServerMetrics) {
        self.latest = last;
        self.retired = self.totals();
        self.latest = ServerMetrics::default();
    }

    fn totals(&self) -> ServerMetrics {
        ServerMetrics {
            passes: self.retired.passes + self.latest.passes,
            actor_restarts: self.retired.actor_restarts + self.latest.actor_restarts,
            peak_queue: self.retired.peak_queue.max(self.latest.peak_queue),
            ..self.latest
        }
    }

    pub fn sample(
        &mut self,
        now: Duration,
        server_metrics: Option<ServerMetrics>,
        checker: &Checker,
        jobs: usize,
    ) {
        self.latest = server_metrics.unwrap_or(self.latest);
        let services: Vec<(u32, u32)> = (0..jobs).filter_map(|job| checker.availability(job)).collect();
        let (healthy, wanted) = services
            .iter()
            .fold((0, 0), |(sum, all), (healthy, count)| (sum + healthy.min(count), all + count));
        let totals = Counters {
            died: self.died_at.len() as u64,
            started: self.started,
            moved: self.moved,
            passes: self.totals().passes,
        };
        let before = std::mem::replace(&mut self.sampled, totals);
        let died = totals.died.saturating_sub(before.died) as f64;
        let started = totals.started.saturating_sub(before.started) as f64;
        let moved = totals.moved.saturating_sub(before.moved) as f64;
        let passes = totals.passes.saturating_sub(before.passes) as f64;
        // While the server is down, its last view of the nodes stands.
        let mut sample = Sample {
            minute: now.saturating_sub(self.began.unwrap_or_default()).as_secs_f64() / 60.0,
            availability: if wanted == 0 { 1.0 } else { share((healthy, wanted)) },
            lowest_availability: services.into_iter().map(share).chain(self.dip.take()).fold(1.0, f64::min),
            draining: self.open_drains.len() as f64,
            died,
            started,
            moved,
            passes: if self.samples.is_empty() { 0.0 } else { passes },
            ..self.samples.last().copied().unwrap_or_default()
        };
        if let Some(ServerMetrics { records, braked, disconnected, .. }) = server_metrics {
            sample.records = records as f64;
            sample.braked = braked as f64;
            sample.disconnected = disconnected.saturating_sub(braked) as f64;
        }
        self.samples.push(sample);
    }

    pub fn into_report(
        self,
        seed: u64,
        now: Duration,
        scenario: &Scenario,
        violation: Option<Failure>,
        verdict: Verdict,
    ) -> Report {
        let lowest =
            self.samples.iter().map(|sample| sample.lowest_availability).chain(self.dip).fold(1.0, f64::min);
        let quarter = |number: usize| {
            &self.samples[self.samples.len() * number / 4..self.samples.len() * (number + 1) / 4]
        };
        let totals = self.totals();
        Report {
            verdict,
            clock: "virtual",
            drain_steps: Spread::of(self.steps),
            releases: Spread::of(self.releases),
            records: [0, 1, 2, 3]
                .map(|number| quarter(number).iter().map(|sample| sample.records as u64).max().unwrap_or(0)),
            seed,
            violations: usize::from(violation.is_some()),
            violation,
            virtual_seconds: now.as_millis() as f64 / 1000.0,
            nodes: scenario.nodes(),
            jobs: scenario.jobs.iter().map(|jobs| u64::from(jobs.instances)).sum(),
            events: self.events,
            allocs_started: self.started,
            allocs_moved: self.moved,
            allocs_given_up: self.given_up,
            nodes_died: self.died_at.len() as u64,
            disks_attached: self.attached,
            late_storage_calls: self.late_calls,
            drains_complete: Spread::of(self.drain_times),
            drains_given_up: self.drains_given_up,
            drains_open: self.open_drains.len(),
            recoveries: Spread::of(self.recoveries),
            lowest_availability: (lowest * 1000.0).round() / 1000.0,
            maintenance: self.maintenance,
            actor_restarts: totals.actor_restarts,
            server_restarts: self.server_restarts,
            peak_queue: totals.peak_queue,
            samples: self.samples,
        }
    }
}
