//! Reading a scenario, and refusing one that cannot work.

use std::{path::Path, time::Duration};

use unmoor_state::model::limits;

use super::{Churn, ChurnKind, Jobs, Kind, Scenario};
use crate::{api::Error, config::TomlFile, sim::Mode};

const MAX_NODES: u64 = 200_000;
const MAX_ALLOCS: u64 = 2_000_000;
const MAX_JOBS: u64 = 100_000;
const MAX_ENTRIES: usize = 100;
/// Of one churn entry: how often it fires, times the nodes that it affects.
const MAX_FAULTS: f64 = 1e6;
/// Heartbeats are most of the cost of a long run.
const MAX_HEARTBEATS: f64 = 2e9;
const LONGEST: Duration = Duration::from_secs(90 * 86_400);

/// Stops at the first value that cannot work.
pub struct Check<'a> {
    file: &'a TomlFile,
    table: String,
}

impl<'a> Check<'a> {
    pub fn new(file: &'a TomlFile) -> Self {
        Self { file, table: String::new() }
    }

    pub fn error(&self, key: &str, problem: &str) -> Error {
        self.file.error_for(&format!("{}{key}", self.table), problem)
    }

    pub fn require(&self, holds: bool, key: &str, problem: &str) -> Result<(), Error> {
        if holds { Ok(()) } else { Err(self.error(key, problem)) }
    }

    fn spans(&self, spans: &[(&str, Option<Duration>)]) -> Result<(), Error> {
        for (key, span) in spans {
            self.require(span.is_none_or(|span| span <= LONGEST), key, "must be at most 90 days")?;
        }
        Ok(())
    }

    pub fn each<T>(
        &self,
        name: &str,
        entries: &[T],
        mut check: impl FnMut(&Self, &T) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.require(entries.len() <= MAX_ENTRIES, name, "is over the limit of 100 entries")?;
        for (at, entry) in entries.iter().enumerate() {
            check(&Self { file: self.file, table: format!("{name}.{at}.") }, entry)?;
        }
        Ok(())
    }

    fn resources(&self, cpu: u64, memory_mb: u64) -> Result<(), Error> {
        let amounts = [("cpu", cpu), ("memory_mb", memory_mb)];
        for (key, amount) in &amounts {
            self.require((1..=limits::RESOURCE).contains(amount), key, "must be from 1 to 2^40")?;
        }
        Ok(())
    }
}

impl Scenario {
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::from_file(&TomlFile::read(path)?)
    }

    pub(crate) fn from_file(file: &TomlFile) -> Result<Self, Error> {
        let check = Check::new(file);
        check.require(
            Mode::of(file)? == Mode::Standalone,
            "mode",
            "is \"attached\", which only `unmoor simulate` can run",
        )?;
        let scenario = file.parse::<Self>()?;
        if let Some((key, problem)) = scenario.engine.problem() {
            return Err(check.error(&format!("engine.{key}"), problem));
        }
        check.require(
            (Duration::from_secs(1)..=LONGEST).contains(&scenario.duration),
            "duration",
            "must be from 1s to 90 days",
        )?;
        check.spans(&[("settle", Some(scenario.settle))])?;
        for (key, span) in [("latency", scenario.latency), ("commit_time", scenario.commit_time)] {
            check.require(
                span <= scenario.engine.heartbeat.min_ttl / 20,
                key,
                "must be at most a twentieth of the heartbeat TTL",
            )?;
        }
        check.require(
            scenario.storage.call_time <= scenario.engine.volumes.call_timeout / 2,
            "storage.call_time",
            "must be at most half of the engine's call_timeout",
        )?;
        let nodes = scenario.check_fleet(&check)?;
        scenario.check_jobs(&check, nodes)?;
        let leases = scenario.jobs.iter().filter_map(|jobs| jobs.stop_on_client_after).map(|span| span / 3);
        let heartbeat = leases.fold(scenario.engine.heartbeat.ttl(nodes as usize) / 2, Duration::min);
        let heartbeats = nodes as f64 * (scenario.duration + scenario.settle * 2).div_duration_f64(heartbeat);
        check.require(
            heartbeats <= MAX_HEARTBEATS,
            "duration",
            "with `settle` is over the limit of 2 billion heartbeats for this fleet",
        )?;
        scenario.check_maintenance(&check)?;
        check.each("churn", &scenario.churn, |check, churn| scenario.check_churn(check, churn, nodes))?;
        Ok(scenario)
    }

    fn check_fleet(&self, check: &Check<'_>) -> Result<u64, Error> {
        let mut nodes = 0;
        check.each("fleet", &self.fleet, |check, fleet| {
            nodes += u64::from(fleet.count);
            check.require(fleet.count > 0, "count", "must be at least 1")?;
            check.require(nodes <= MAX_NODES, "count", "takes the fleet over the limit of 200000 nodes")?;
            check.require((1..=1000).contains(&fleet.racks), "racks", "must be from 1 to 1000")?;
            let profile = unmoor_state::model::Profile {
                name: "node".into(),
                datacenter: fleet.datacenter.as_str().into(),
                ..Default::default()
            };
            if let Some(problem) = profile.problems().first() {
                return Err(check.error("datacenter", &format!("is wrong: {problem}")));
            }
            check.resources(fleet.cpu, fleet.memory_mb)
        })?;
        check.require(nodes > 0, "fleet", "is missing; add a [[fleet]] table with a `count`").map(|()| nodes)
    }

    fn check_jobs(&self, check: &Check<'_>, nodes: u64) -> Result<(), Error> {
        let mut allocs = 0;
        let mut names = std::collections::BTreeSet::new();
        check.require(!self.jobs.is_empty(), "jobs", "is missing; add a [[jobs]] table")?;
        check.each("jobs", &self.jobs, |check, jobs| {
            let instances = u64::from(jobs.instances);
            check.require(
                instances > 0 && names.len() as u64 + instances <= MAX_JOBS,
                "instances",
                "must be from 1 to 100000 in all",
            )?;
            check.require(jobs.keys().all(|key| names.insert(key)), "name", "is used twice")?;
            check.require(
                jobs.count > 0 && (jobs.kind != Kind::System || jobs.count == 1),
                "count",
                "must be at least 1, and 1 for a system job",
            )?;
            allocs += instances * if jobs.kind == Kind::System { nodes } else { jobs.count.into() };
            check.require(
                allocs <= MAX_ALLOCS,
                "count",
                "takes the jobs over the limit of 2000000 allocations",
            )?;
            check.require(jobs.max_parallel > 0, "max_parallel", "must be at least 1")?;
            check.resources(jobs.cpu, jobs.memory_mb)?;
            let fits =
                self.fleet.iter().any(|fleet| fleet.cpu >= jobs.cpu && fleet.memory_mb >= jobs.memory_mb);
            check.require(fits, "memory_mb", "and `cpu` fit on no node of the fleet")?;
            let times = [
                ("start_time", jobs.start_time),
                ("stop_time", jobs.stop_time),
                ("run_time", jobs.run_time),
                ("kill_timeout", jobs.kill_timeout),
            ];
            check.spans(&times.map(|(key, span)| (key, Some(span))))?;
            check.spans(&[("stop_on_client_after", jobs.stop_on_client_after)])?;
            check.require(
                jobs.lost_after.is_none_or(|span| !span.is_zero() && span < self.settle),
                "lost_after",
                "must be above 0 and below `settle`",
            )?;
            check.require(
                jobs.replace || jobs.lost_after.is_some(),
                "replace",
                "needs `lost_after`, or a dead node's work never returns",
            )?;
            let outlasts_a_beat =
                |span| span >= Duration::from_secs(1).max((self.latency + self.commit_time) * 20);
            check.require(
                jobs.stop_on_client_after.is_none_or(outlasts_a_beat),
                "stop_on_client_after",
                "must be at least 1s, and 20 times `latency`",
            )?;
            let largest = Jobs { count: self.max_count(jobs), ..jobs.clone() };
            let jobs = if jobs.kind == Kind::Service { &largest } else { jobs };
            let problem =
                jobs.keys().last().and_then(|key| jobs.spec(&key, 0).problems(&key).into_iter().next());
            match problem {
                Some(problem) => {
                    Err(check.error("name", &format!("is a job that the server refuses: {problem}")))
                }
                None => Ok(()),
            }
        })
    }

    fn check_churn(&self, check: &Check<'_>, churn: &Churn, nodes: u64) -> Result<(), Error> {
        let given = [
            ("nodes", churn.nodes.is_some()),
            ("share", churn.share.is_some()),
            ("datacenter", churn.datacenter.is_some()),
            ("lasts", churn.lasts.is_some()),
            ("deadline", churn.deadline.is_some()),
            ("delay", churn.delay.is_some()),
            ("parallel", churn.parallel.is_some()),
            ("fence", churn.fence.is_some()),
            ("step", churn.step.is_some()),
            ("override_budgets", churn.override_budgets.is_some()),
            ("hook", churn.hook.is_some()),
            ("gate", churn.gate.is_some()),
            ("window", churn.window.is_some()),
            ("by_rack", churn.by_rack.is_some()),
            ("soak", churn.soak.is_some()),
            ("expect_reboot", churn.expect_reboot.is_some()),
            ("sticks", churn.sticks.is_some()),
            ("forward", churn.forward.is_some()),
            ("back", churn.back.is_some()),
        ];
        let takes = format!(
            "means nothing for this kind, which takes: {}",
            [&["at", "every"], churn.kind.keys()].concat().join(", ")
        );
        for (key, is_given) in &given {
            check.require(!is_given || churn.kind.keys().contains(key), key, &takes)?;
        }
        self.check_maintenance_churn(check, churn)?;
        check.spans(&[
            ("every", churn.every),
            ("lasts", churn.lasts),
            ("deadline", churn.deadline),
            ("delay", churn.delay),
            ("forward", churn.forward),
            ("back", churn.back),
        ])?;
        check.require(
            churn.kind != ChurnKind::ClockStep || churn.forward.is_some() != churn.back.is_some(),
            "kind",
            "is a clock step, which needs either `forward` or `back`, such as forward = \"2h\"",
        )?;
        check.require(
            churn.kind != ChurnKind::FleetDrain || churn.deadline != Some(Duration::ZERO),
            "deadline",
            "of a fleet drain must be above 0; set `override_budgets` to have it ignore the budgets",
        )?;
        check.require(
            churn.at.is_none_or(|at| at < self.duration),
            "at",
            "must be before the end of `duration`",
        )?;
        check.require(
            churn.share.is_none_or(|share| share > 0.0 && share <= 1.0),
            "share",
            "must be above 0 and at most 1",
        )?;
        check.require(
            churn.nodes.is_none_or(|count| (1..=nodes).contains(&count.into())),
            "nodes",
            "must be from 1 to the size of the fleet",
        )?;
        check.require(
            churn.nodes.is_none() || churn.share.is_none(),
            "share",
            "and `nodes` exclude each other",
        )?;
        check.require(churn.parallel != Some(0), "parallel", "must be at least 1")?;
        let is_known = |name: &String| self.fleet.iter().any(|fleet| fleet.datacenter == *name);
        check.require(churn.datacenter.as_ref().is_none_or(is_known), "datacenter", "is not in the fleet")?;
        let affected =
            churn.nodes.map_or(churn.share.map_or(1.0, |share| share * nodes as f64), f64::from).max(1.0);
        let faults = churn.every.map_or(1.0, |every| self.duration.div_duration_f64(every)) * affected;
        check.require(
            faults <= MAX_FAULTS,
            "every",
            "is over the limit of 1000000 faults in one run; make it longer",
        )
    }
}
