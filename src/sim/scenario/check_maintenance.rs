//! Refuses hooks, windows, rules and rolls that cannot work.

use std::time::Duration;

use super::{Check, Churn, ChurnKind, DAYS, Maintenance, Rule, Scenario, Window};
use crate::{api::Error, sim::maintenance::engine_window};

const SECOND: Duration = Duration::from_secs(1);
const DAY: Duration = Duration::from_secs(86_400);
const NEEDS_WINDOW: &str = "needs a [maintenance.window] table";

impl Scenario {
    pub(super) fn check_maintenance(&self, check: &Check<'_>) -> Result<(), Error> {
        let Some(maintenance) = &self.maintenance else { return Ok(()) };
        let times = [
            ("maintenance.hook_time", maintenance.hook_time),
            ("maintenance.reboot_time", maintenance.reboot_time),
            ("maintenance.resume_after", maintenance.resume_after),
        ];
        for (key, time) in times {
            check.require(time <= DAY, key, "must be at most 24h")?;
        }
        let shortest_timeout = SECOND.max((maintenance.hook_time + maintenance.reboot_time) * 2);
        check.require(
            (shortest_timeout..=DAY).contains(&maintenance.hook_timeout),
            "maintenance.hook_timeout",
            "must be from 1s to 24h, and at least twice the sum of `hook_time` and `reboot_time`",
        )?;
        check.require(maintenance.max_nodes > 0, "maintenance.max_nodes", "must be at least 1")?;
        if let Some(fencing) = &maintenance.fencing {
            check.require(
                (1..=1000).contains(&fencing.max_per_hour),
                "maintenance.fencing.max_per_hour",
                "must be from 1 to 1000",
            )?;
        }
        if let Some(window) = &maintenance.window {
            check_window(check, window)?;
        }
        check.each("maintenance.rules", &maintenance.rules, |check, rule| {
            self.check_rule(check, maintenance, rule)
        })
    }

    fn check_rule(&self, check: &Check<'_>, maintenance: &Maintenance, rule: &Rule) -> Result<(), Error> {
        check.require(!rule.window || maintenance.window.is_some(), "window", NEEDS_WINDOW)?;
        check.require(rule.soak < self.settle, "soak", "must be below `settle`")?;
        for (key, span) in [("deadline", rule.deadline), ("cooldown", rule.cooldown)] {
            let fits = (SECOND..self.settle).contains(&span);
            check.require(fits, key, "must be at least 1s, and below `settle`")?;
        }
        Ok(())
    }

    pub(super) fn check_maintenance_churn(&self, check: &Check<'_>, churn: &Churn) -> Result<(), Error> {
        let has_hook = churn.hook == Some(true);
        let of_a_roll = [
            ("gate", churn.gate.is_some()),
            ("window", churn.window.is_some()),
            ("by_rack", churn.by_rack.is_some()),
            ("soak", churn.soak.is_some()),
            ("expect_reboot", churn.expect_reboot.is_some()),
        ];
        for (key, is_given) in of_a_roll {
            check.require(has_hook || !is_given, key, "needs `hook = true`")?;
        }
        let of_an_operators_step = [
            ("step", churn.step.is_some()),
            ("lasts", churn.lasts.is_some()),
            ("override_budgets", churn.override_budgets.is_some()),
        ];
        for (key, is_given) in of_an_operators_step {
            check.require(!has_hook || !is_given, key, "and `hook` exclude each other")?;
        }
        let Some(maintenance) = &self.maintenance else {
            check.require(!has_hook, "hook", "needs a [maintenance] table")?;
            return check.require(!churn.kind.needs_maintenance(), "kind", "needs a [maintenance] table");
        };
        check.require(churn.window != Some(true) || maintenance.window.is_some(), "window", NEEDS_WINDOW)?;
        check.require(churn.soak.is_none_or(|soak| soak < self.settle), "soak", "must be below `settle`")?;
        check.require(
            churn.kind != ChurnKind::Label || !maintenance.rules.is_empty(),
            "kind",
            "is a label, which needs a [[maintenance.rules]] table",
        )?;
        check.require(
            churn.sticks != Some(true) || churn.lasts.is_none(),
            "sticks",
            "and `lasts` exclude each other",
        )
    }
}

fn check_window(check: &Check<'_>, window: &Window) -> Result<(), Error> {
    check.require(
        window.days.iter().flatten().all(|day| DAYS.contains(&day.as_str())),
        "maintenance.window.days",
        &format!("may hold only these: {}", DAYS.join(", ")),
    )?;
    match engine_window(window) {
        Ok(_) => Ok(()),
        Err((key, problem)) => Err(check.error(&format!("maintenance.window.{key}"), &problem)),
    }
}
