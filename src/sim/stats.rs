//! Gathers the figures of a run from its events.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use unmoor_state::model::StopReason;

use super::{
    checker::Checker,
    event::{Event, JobNo, NodeNo},
    link::Vitals,
    report::{Failure, Report, Sample, Spread},
    scenario::Scenario,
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
    open_drains: BTreeMap<NodeNo, Duration>,
    drain_times: Vec<Duration>,
    drains_given_up: u64,
    short_since: BTreeMap<JobNo, Duration>,
    recoveries: Vec<Duration>,
    /// The lowest availability since the last sample.
    dip: Option<f64>,
    /// When a copy of each job last turned healthy.
    healthy_at: BTreeMap<JobNo, Duration>,
    steps: Vec<Duration>,
    died_at: BTreeMap<NodeNo, Duration>,
    releases: Vec<Duration>,
    /// The sums over the servers that were killed, and the latest account of the one that runs.
    retired: Vitals,
    latest: Vitals,
    /// The totals at the last sample: deaths, starts, moves and passes.
    sampled: [u64; 4],
    samples: Vec<Sample>,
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
            Event::Started(_) => self.started += 1,
            Event::Healthy(copy) => drop(self.healthy_at.insert(copy.job, now)),
            Event::Told { reason: StopReason::Drained, copy, .. } => {
                self.moved += 1;
                let since = self.open_drains.get(&copy.node).max(self.healthy_at.get(&copy.job));
                self.steps.extend(since.filter(|_| checker.is_within_budget(now, copy)).map(|at| now - *at));
            }
            Event::Told { reason: StopReason::Lost, .. } => self.given_up += 1,
            Event::Died(node) => drop(self.died_at.insert(node, now)),
            Event::Attached { is_late: true, .. } | Event::Detached { is_late: true, .. } => {
                self.late_calls += 1
            }
            Event::Attached { .. } => self.attached += 1,
            Event::Detached { node, .. } => self.releases.extend(self.died_at.get(&node).map(|at| now - *at)),
            Event::DrainAsked { node, .. } | Event::TurnCame { node, .. } => {
                self.open_drains.insert(node, now);
            }
            Event::DrainWithdrawn(node) | Event::Forgotten(node) => {
                self.open_drains.remove(&node);
            }
            Event::DrainEnded { node, is_complete } => {
                let asked_at = self.open_drains.remove(&node);
                self.drain_times.extend(asked_at.filter(|_| is_complete).map(|at| now - at));
                self.drains_given_up += u64::from(!is_complete);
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

    pub fn retire_server(&mut self, last: Vitals) {
        self.latest = last;
        (self.retired, self.latest) = (self.totals(), Vitals::default());
    }

    fn totals(&self) -> Vitals {
        Vitals {
            passes: self.retired.passes + self.latest.passes,
            actor_restarts: self.retired.actor_restarts + self.latest.actor_restarts,
            peak_queue: self.retired.peak_queue.max(self.latest.peak_queue),
            ..self.latest
        }
    }

    pub fn sample(&mut self, now: Duration, vitals: Option<Vitals>, checker: &Checker, jobs: usize) {
        self.latest = vitals.unwrap_or(self.latest);
        let services: Vec<(u32, u32)> = (0..jobs).filter_map(|job| checker.availability(job)).collect();
        let (healthy, wanted) = services
            .iter()
            .fold((0, 0), |(sum, all), (healthy, count)| (sum + healthy.min(count), all + count));
        let totals = [self.died_at.len() as u64, self.started, self.moved, self.totals().passes];
        let before = std::mem::replace(&mut self.sampled, totals);
        let [died, started, moved, passes] =
            [0, 1, 2, 3].map(|at| totals[at].saturating_sub(before[at]) as f64);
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
        if let Some(Vitals { records, braked, disconnected, .. }) = vitals {
            (sample.records, sample.braked) = (records as f64, braked as f64);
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
    ) -> Report {
        let lowest =
            self.samples.iter().map(|sample| sample.lowest_availability).chain(self.dip).fold(1.0, f64::min);
        let quarter = |number: usize| {
            &self.samples[self.samples.len() * number / 4..self.samples.len() * (number + 1) / 4]
        };
        let totals = self.totals();
        Report {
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
            copies_started: self.started,
            copies_moved: self.moved,
            copies_given_up: self.given_up,
            nodes_died: self.died_at.len() as u64,
            disks_attached: self.attached,
            late_storage_calls: self.late_calls,
            drains_complete: Spread::of(self.drain_times),
            drains_given_up: self.drains_given_up,
            drains_open: self.open_drains.len(),
            recoveries: Spread::of(self.recoveries),
            lowest_availability: (lowest * 1000.0).round() / 1000.0,
            actor_restarts: totals.actor_restarts,
            server_restarts: self.server_restarts,
            peak_queue: totals.peak_queue,
            samples: self.samples,
        }
    }
}
