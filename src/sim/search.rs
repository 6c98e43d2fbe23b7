//! Runs many random scenarios, on every core.

use std::{
    num::NonZeroUsize,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicU64, Ordering},
    thread,
};

use serde::Serialize;

use super::{Scenario, report::Failure, scenario::random::scenario_text};
use crate::config::TomlFile;

/// A random scenario that failed.
#[derive(Debug, PartialEq, Serialize)]
pub struct FailedScenario {
    pub seed: u64,
    pub violation: Failure,
    /// A scenario file that fails in the same way, with the failure in a comment at its top.
    pub scenario: String,
}

/// Runs the scenario of each seed, and returns those that failed, in the order of their seeds.
pub fn search(seeds: Range<u64>, after_each: impl Fn() + Sync) -> Vec<FailedScenario> {
    let next = AtomicU64::new(seeds.start);
    let work = || {
        let mut findings = Vec::new();
        loop {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= seeds.end {
                return findings;
            }
            findings.extend(try_seed(seed));
            after_each();
        }
    };
    let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let mut findings: Vec<FailedScenario> = thread::scope(|scope| {
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        let ended = workers.into_iter().map(|worker| worker.join());
        ended.flat_map(|found| found.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    });
    findings.sort_by_key(|finding| finding.seed);
    findings
}

fn try_seed(seed: u64) -> Option<FailedScenario> {
    try_text(seed, &scenario_text(seed))
}

pub(super) fn try_text(seed: u64, text: &str) -> Option<FailedScenario> {
    let outcome = catch_unwind(AssertUnwindSafe(|| violation_in(text)));
    let violation = match outcome {
        Ok(Ok(violation)) => violation?,
        Ok(Err(error)) => unfinished(format!("{error:#}")),
        Err(_) => unfinished("the simulator panicked".into()),
    };
    let summary = violation.summary(seed).replace('\n', " ");
    Some(FailedScenario { seed, violation, scenario: format!("# {summary}\n{text}") })
}

fn violation_in(text: &str) -> anyhow::Result<Option<Failure>> {
    let scenario = Scenario::from_file(&TomlFile::new("random.toml", text))?;
    Ok(super::run(&scenario, scenario.seed, |_| {})?.0.violation)
}

/// A run that could not be judged has failed too.
fn unfinished(what: String) -> Failure {
    Failure { promise: "progress", subject: "the run".into(), what, at_seconds: 0.0, last_events: Vec::new() }
}
