//! Claims in a Nomad cluster that nobody is using.

use std::time::Duration;

use unmoor_state::model::{ClockOffset, JobKey, Timestamp, VolumeKey};

use super::{repairs::FIX_COMMAND, severity_by_age, survey::Survey};
use crate::{
    api::wording::shell::{nomad_volume, shell_word},
    nomad::seen,
    text::clipped,
    wire::finding::{Finding, Severity},
};

/// A node gets this long to release the claim of an allocation that has ended.
const RELEASE_TIME: Duration = Duration::from_secs(60);

fn of_holder(survey: &Survey, volume: &VolumeKey, alloc: &seen::Alloc, now: Timestamp) -> Option<Finding> {
    let node = survey.node(&alloc.node);
    let since = Timestamp::from_nanos(alloc.modify_time);
    let held = format!("volume {volume} is held by {} ({})", alloc.name, clipped(&alloc.id, 8));
    let name = &alloc.node_name;
    let if_off = "fence it only if that machine is off";
    let finding = match node {
        None if survey.nodes.is_some() => Finding::new(
            Severity::Stuck,
            "claim-node-missing",
            format!("{held}, whose node {name} no longer exists; {if_off}"),
        ),
        Some(node) if node.is_down() => Finding::new(
            Severity::Stuck,
            "claim-node-down",
            format!("{held}, whose node {name} is down; {if_off}"),
        ),
        _ if alloc.has_ended() => Finding::new(
            severity_by_age(since, RELEASE_TIME, now),
            "claim-alloc-ended",
            format!("{held}, which has ended on node {name}"),
        ),
        _ => return None,
    };
    let fix = match &*finding.code {
        "claim-alloc-ended" => FIX_COMMAND.into(),
        _ => format!("unmoor fence {}", shell_word(clipped(&alloc.node, 8))),
    };
    Some(Finding { since: Some(ClockOffset::ZERO.time_of_day(since).into()), ..finding }.fixed_by(fix))
}

/// The jobs whose volume Nomad gives to a second writer within minutes of losing the first, with no fence.
pub fn unfenced_writers(survey: &Survey) -> Vec<Finding> {
    let mut findings = Vec::new();
    for job in &survey.jobs {
        let key = JobKey::new(&job.namespace, &job.id);
        for group in job.task_groups.iter().flatten().filter(|group| !group.is_never_replaced_when_lost()) {
            let Some(volume) = group.volumes().find(|volume| volume.is_single_writer()) else { continue };
            let text = format!(
                "if its node is lost, Nomad frees volume {} of {key}.{} with no fence; to prevent two writers, give the \
                 group `disconnect {{ replace = false, lost_after = \"12h\" }}`",
                volume.source, group.name
            );
            findings.push(Finding::new(Severity::Warning, "unfenced-writer", text));
        }
    }
    findings
}

pub fn stale(survey: &Survey, now: Timestamp) -> Vec<(VolumeKey, Finding)> {
    let mut found = Vec::new();
    for volume in &survey.claimed {
        let key = VolumeKey::new(&volume.namespace, &volume.id);
        for (id, alloc) in volume.holders() {
            let finding = match alloc {
                Some(alloc) => of_holder(survey, &key, alloc, now),
                None => Some(of_missing_holder(&key, id)),
            };
            if let Some(finding) = finding {
                found.push((key.clone(), finding));
            }
        }
    }
    found
}

fn of_missing_holder(key: &VolumeKey, alloc_id: &str) -> Finding {
    let text = format!(
        "volume {key} is held by allocation {}, which no longer exists; if garbage collection does not free it, \
         detach the disk at the provider, run `nomad volume deregister -force {}` and register it again",
        clipped(alloc_id, 8),
        nomad_volume(key)
    );
    Finding::new(Severity::Stuck, "claim-alloc-missing", text).fixed_by("nomad system gc".into())
}
