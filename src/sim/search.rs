//! Runs many random scenarios, on every core.

use std::{
    num::NonZeroUsize,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicU64, Ordering},
    thread,
};

use serde::Serialize;

use super::{Mode, Scenario, attached, report::Failure, scenario::random::scenario_text};
use crate::config::TomlFile;

/// A random scenario that failed.
#[derive(Debug, PartialEq, Serialize)]
pub struct FailedScenario {
    pub seed: u64,
    pub mode: Mode,
    pub violation: Failure,
    /// A scenario file that fails in the same way, with the failure in a comment at its top.
    pub scenario: String,
}

/// Runs the scenario of each seed in each of the modes, and returns those that failed, in the order of their seeds.
pub fn search(seeds: Range<u64>, modes: &[Mode], after_each: impl Fn() + Sync) -> Vec<FailedScenario> {
    let next = AtomicU64::new(seeds.start);
    let work = || {
        let mut findings = Vec::new();
        loop {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= seeds.end {
                return findings;
            }
            findings.extend(modes.iter().filter_map(|mode| try_seed(seed, *mode)));
            after_each();
        }
    };
    let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let mut findings: Vec<FailedScenario> = thread::scope(|scope| {
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        let ended = workers.into_iter().map(|worker| worker.join());
        ended.flat_map(|found| found.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    });
    findings.sort_by_key(|finding| (finding.seed, finding.mode));
    findings
}

fn try_seed(seed: u64, mode: Mode) -> Option<FailedScenario> {
    let text = match mode {
        Mode::Standalone => scenario_text(seed),
        Mode::Attached => attached::scenario_text(seed),
    };
    try_text(seed, mode, &text)
}

pub(super) fn try_text(seed: u64, mode: Mode, text: &str) -> Option<FailedScenario> {
    let outcome = catch_unwind(AssertUnwindSafe(|| violation_in(mode, text)));
    let violation = match outcome {
        Ok(Ok(violation)) => violation?,
        Ok(Err(error)) => unfinished(format!("{error:#}")),
        Err(_) => unfinished("the simulator panicked".into()),
    };
    let summary = violation.summary(seed).replace('\n', " ");
    Some(FailedScenario { seed, mode, violation, scenario: format!("# {summary}\n{text}") })
}

fn violation_in(mode: Mode, text: &str) -> anyhow::Result<Option<Failure>> {
    let file = TomlFile::new("random.toml", text);
    match mode {
        Mode::Standalone => {
            let scenario = Scenario::from_file(&file)?;
            Ok(super::run(&scenario, scenario.seed, |_| {})?.0.violation)
        }
        Mode::Attached => {
            let scenario = attached::Scenario::from_file(&file)?;
            Ok(attached::run(&scenario, scenario.seed)?.violation)
        }
    }
}

/// A run that could not be judged has failed too.
fn unfinished(what: String) -> Failure {
    Failure { promise: "progress", subject: "the run".into(), what, at_seconds: 0.0, last_events: Vec::new() }
}
