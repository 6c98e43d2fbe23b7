//! A job's policy blocks. Each field that a block sets overrides what it inherits.

use std::time::Duration;

use unmoor_state::model::{Disconnect, Group, JobKind, Pace, Reschedule, Restart};

use super::{Fields, GROWTHS, KINDS, RECONCILES, RESTART_MODES, spelled};

/// What Nomad fills in, and so what a job read back from it carries without having asked.
const DEFAULT_STAGGER: Duration = Duration::from_secs(30);

/// The blocks that a job and a group can both have. They name the last one differently.
pub(super) fn blocks(
    fields: &mut Fields,
    reschedule_key: &'static str,
    kind: JobKind,
    group: &mut Group,
    warnings: &mut Vec<String>,
) {
    if let Some(mut migrate) = block_for(fields, "Migrate", kind, &[JobKind::Service]) {
        health_check(&mut migrate, "migrate", warnings);
        group.migrate = pace(&mut migrate, group.migrate);
    }
    if let Some(mut update) = block_for(fields, "Update", kind, &[JobKind::Service, JobKind::System]) {
        health_check(&mut update, "update", warnings);
        group.update = pace(&mut update, group.update);
        if update.positive_duration("Stagger").is_some_and(|stagger| stagger != DEFAULT_STAGGER) {
            warnings.push(
                "update.stagger has no effect; unmoor paces a rollout by health, so set min_healthy_time."
                    .into(),
            );
        }
        group.progress_deadline = update.duration("ProgressDeadline").unwrap_or(group.progress_deadline);
        group.auto_revert = update.flag("AutoRevert").unwrap_or(group.auto_revert);
    }
    if let Some(mut policy) = block_for(fields, reschedule_key, kind, &[JobKind::Service, JobKind::Batch]) {
        let inherited = group.reschedule;
        group.reschedule = Reschedule {
            unlimited: policy.flag("Unlimited").unwrap_or(inherited.unlimited),
            attempts: policy.count("Attempts").unwrap_or(inherited.attempts),
            interval: policy.duration("Interval").unwrap_or(inherited.interval),
            delay: policy.positive_duration("Delay").unwrap_or(inherited.delay),
            growth: policy.choice("DelayFunction", &GROWTHS).unwrap_or(inherited.growth),
            max_delay: policy.duration("MaxDelay").unwrap_or(inherited.max_delay),
        };
    }
}

/// A block that only some kinds of job may have. In any other job, the block is refused unless it is blank.
fn block_for(fields: &mut Fields, key: &'static str, kind: JobKind, allowed: &[JobKind]) -> Option<Fields> {
    let block = fields.object(key)?;
    if allowed.contains(&kind) {
        return Some(block);
    }
    if block.has_more() {
        let names: Vec<&str> = allowed.iter().map(|kind| spelled(&KINDS, *kind)).collect();
        block.refuse(&format!("is for {} jobs only; remove it", names.join(" and ")));
    }
    None
}

/// The CLI leaves it unset unless the file sets it, so Nomad's default of `checks` gives no warning.
fn health_check(fields: &mut Fields, block: &str, warnings: &mut Vec<String>) {
    let asks_for_checks = fields.choice("HealthCheck", &[("checks", true), ("task_states", false)]);
    if asks_for_checks != Some(true) {
        return;
    }
    let warning = format!(
        "{block}.health_check = \"checks\": unmoor runs no service checks, so only the process is checked, \
         unless the group's meta has unmoor.probe. Set it to \"task_states\", and give the group a probe."
    );
    if !warnings.contains(&warning) {
        warnings.push(warning);
    }
}

fn pace(fields: &mut Fields, inherited: Pace) -> Pace {
    Pace {
        max_parallel: fields.count("MaxParallel").unwrap_or(inherited.max_parallel),
        min_healthy_time: fields.duration("MinHealthyTime").unwrap_or(inherited.min_healthy_time),
        healthy_deadline: fields.positive_duration("HealthyDeadline").unwrap_or(inherited.healthy_deadline),
    }
}

pub(super) fn restart(fields: &mut Fields, inherited: Restart) -> Restart {
    let Some(mut policy) = fields.object("RestartPolicy") else { return inherited };
    Restart {
        attempts: policy.count("Attempts").unwrap_or(inherited.attempts),
        interval: policy.positive_duration("Interval").unwrap_or(inherited.interval),
        delay: policy.duration("Delay").unwrap_or(inherited.delay),
        fail_when_spent: policy.choice("Mode", &RESTART_MODES).unwrap_or(inherited.fail_when_spent),
    }
}

/// The `disconnect` block, and the group's three older fields that mean the same.
pub(super) fn disconnect(group: &mut Fields) -> Disconnect {
    fn either<T: PartialEq>(group: &Fields, old_key: &str, old: Option<T>, new: Option<T>) -> Option<T> {
        if old.is_some() && new.is_some() && old != new {
            group.problem(old_key, "contradicts the disconnect block; remove it");
        }
        new.or(old)
    }
    let defaults = Disconnect::default();
    let mut block = group.object("Disconnect");
    let mut span = |old_key, new_key| {
        let old = group.positive_duration(old_key);
        let new = block.as_mut().and_then(|block| block.positive_duration(new_key));
        either(group, old_key, old, new)
    };
    let lost_after = span("MaxClientDisconnect", "LostAfter");
    let stop_on_client_after = span("StopAfterClientDisconnect", "StopOnClientAfter");
    let prevents_reschedule = group.flag("PreventRescheduleOnLost").unwrap_or(false);
    let old_replace = prevents_reschedule.then_some(false);
    let replace = either(
        group,
        "PreventRescheduleOnLost",
        old_replace,
        block.as_mut().and_then(|block| block.flag("Replace")),
    );
    let reconcile = block.as_mut().and_then(|block| block.choice("Reconcile", &RECONCILES));
    Disconnect {
        lost_after,
        stop_on_client_after,
        replace: replace.unwrap_or(defaults.replace),
        reconcile: reconcile.unwrap_or(defaults.reconcile),
    }
}
