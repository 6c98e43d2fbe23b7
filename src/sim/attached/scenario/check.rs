//! Reading an attached scenario, and refusing one that cannot work.

use std::{collections::BTreeSet, time::Duration};

use unmoor_state::drain::WhenNoRoom;

use super::{Churn, ChurnKind, FeedKind, GroupSpec, Scenario};
use crate::{
    api::Error,
    config::TomlFile,
    sim::{
        mode::Mode,
        scenario::{Check, Kind},
    },
};

// The host and the checker search their lists, so a run's cost grows with the square of these.
const MAX_NODES: u32 = 100;
const MAX_ALLOCS: u64 = 500;
const MAX_FIRINGS: u32 = 10_000;
const MAX_NAME_BYTES: usize = 64;
const SHORTEST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(86_400);

impl Scenario {
    pub(crate) fn from_file(file: &TomlFile) -> Result<Self, Error> {
        let scenario = file.parse::<Self>()?;
        let check = Check::new(file);
        check.require(
            scenario.mode == Mode::Attached,
            "mode",
            "must be \"attached\" in this form of scenario",
        )?;
        scenario.check_engine(&check)?;
        scenario.check_host(&check)?;
        for (key, span) in [("duration", scenario.duration), ("settle", scenario.settle)] {
            check.require((SHORTEST..=LONGEST).contains(&span), key, "must be from 1s to 24h")?;
        }
        check.require((1..=MAX_NODES).contains(&scenario.nodes), "nodes", "must be from 1 to 100")?;
        check.require(scenario.capacity > 0, "capacity", "must be at least 1")?;
        scenario.check_groups(&check)?;
        check.each("churn", &scenario.churn, |check, churn| scenario.check_churn(check, churn))?;
        Ok(scenario)
    }

    fn check_engine(&self, check: &Check<'_>) -> Result<(), Error> {
        if let Some((key, problem)) = self.engine.problem() {
            return Err(check.error(&format!("engine.{key}"), problem));
        }
        check.require(
            self.engine.drain.when_no_room == WhenNoRoom::Hold,
            "engine.drain.when_no_room",
            "has no effect in attached mode; remove it",
        )?;
        check.require(
            !self.engine.attach.heartbeats,
            "engine.attach.heartbeats",
            "cannot be simulated, since the simulated host sends none; remove it",
        )
    }

    fn check_host(&self, check: &Check<'_>) -> Result<(), Error> {
        let host = &self.host;
        let spans = [
            ("host.start_time", host.start_time),
            ("host.stop_time", host.stop_time),
            ("host.detach_time", host.detach_time),
            ("host.run_time", host.run_time),
            ("host.report_delay", host.report_delay),
            ("host.action_delay", host.action_delay),
        ];
        for (key, span) in spans {
            check.require(span <= LONGEST, key, "must be at most 24h")?;
        }
        for (key, share) in host.faults.shares() {
            check.require(
                (0.0..=1.0).contains(&share),
                &format!("host.faults.{key}"),
                "must be from 0 to 1",
            )?;
        }
        check.require(
            host.feed == FeedKind::Versioned || host.faults.repeated_report == 0.0,
            "host.faults.repeated_report",
            "needs `feed = \"versioned\"`, or the engine cannot tell an old report from a new one",
        )
    }

    fn check_groups(&self, check: &Check<'_>) -> Result<(), Error> {
        check.require(!self.groups.is_empty(), "groups", "is missing; add a [[groups]] table")?;
        let room = u64::from(self.nodes) * u64::from(self.capacity);
        let mut names = BTreeSet::new();
        let mut placed = 0;
        let mut per_node = 0;
        check.each("groups", &self.groups, |check, group| {
            check_group(check, group)?;
            check.require(
                names.insert(group.name.clone()),
                "name",
                "is used twice; give each group its own",
            )?;
            match group.kind {
                Kind::System => per_node += u64::from(self.nodes),
                Kind::Service | Kind::Batch => placed += u64::from(group.count),
            }
            check.require(placed + per_node <= MAX_ALLOCS, "count", "takes the run over 500 allocations")?;
            check.require(placed <= room, "count", "does not fit; raise `nodes` or `capacity`")
        })
    }

    fn check_churn(&self, check: &Check<'_>, churn: &Churn) -> Result<(), Error> {
        let spans = [("every", churn.every), ("lasts", churn.lasts), ("deadline", churn.deadline)];
        for (key, span) in spans {
            check.require(span.is_none_or(|span| span <= LONGEST), key, "must be at most 24h")?;
        }
        check.require(churn.at.is_none_or(|at| at < self.duration), "at", "must be less than `duration`")?;
        check.require(
            churn.every.is_none_or(|every| self.duration <= every * MAX_FIRINGS),
            "every",
            "is over the limit of 10,000 firings; make it longer",
        )?;
        for (key, count) in [("nodes", churn.nodes), ("parallel", churn.parallel)] {
            let fits = count.is_none_or(|count| (1..=self.nodes).contains(&count));
            check.require(fits, key, "must be from 1 to the number of nodes")?;
        }
        let given = [
            ("lasts", churn.lasts.is_some()),
            ("deadline", churn.deadline.is_some()),
            ("ignore_system", churn.ignore_system.is_some()),
            ("nodes", churn.nodes.is_some()),
            ("parallel", churn.parallel.is_some()),
            ("step", churn.step.is_some()),
            ("override_budgets", churn.override_budgets.is_some()),
        ];
        for (key, is_given) in given {
            let is_meant = !is_given || keys_of(churn.kind).contains(&key);
            check.require(is_meant, key, "means nothing for this kind; remove it")?;
        }
        Ok(())
    }
}

fn keys_of(kind: ChurnKind) -> &'static [&'static str] {
    use ChurnKind::*;
    match kind {
        Drain => &["lasts", "deadline", "ignore_system"],
        FleetDrain => {
            &["lasts", "deadline", "ignore_system", "nodes", "parallel", "step", "override_budgets"]
        }
        Death | Partition | HealthFlap | FeedBreak | Restart | RestartInCall => &["lasts"],
        Cancel | Force | Crash | HostMove | GiveUp | Resync => &[],
    }
}

fn check_group(check: &Check<'_>, group: &GroupSpec) -> Result<(), Error> {
    check.require(
        (1..=MAX_NAME_BYTES).contains(&group.name.len()) && !group.name.contains(char::is_control),
        "name",
        "must have 1 to 64 bytes, and no control character",
    )?;
    check.require(group.count > 0, "count", "must be at least 1")?;
    check.require(group.max_parallel > 0, "max_parallel", "must be at least 1, or no drain could end")?;
    check.require(
        group.kind != Kind::System || group.count == 1,
        "count",
        "means nothing for system work",
    )?;
    let for_services = [
        ("max_parallel", group.max_parallel != 1),
        ("start_first", group.start_first),
        ("volume", group.volume.is_some()),
        ("keeps_ids", group.keeps_ids),
    ];
    for (key, is_set) in for_services {
        check.require(!is_set || group.kind == Kind::Service, key, "is only for a service; remove it")?;
    }
    check.require(
        !group.start_first || (group.volume.is_none() && !group.keeps_ids),
        "start_first",
        "runs two allocations at once, so it excludes `volume` and `keeps_ids`",
    )
}
