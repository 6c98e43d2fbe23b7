//! What a node, an allocation, a job or a volume waits for.

use axum::extract::Path;
use serde_json::json;
use unmoor_state::model::{JobKey, VolumeKey};

use super::{
    Call,
    attachment::Running,
    lookup,
    wording::{Wording, job_status_command, new_reason, system_time},
};
use crate::{
    api::{self, DrainState, Error, Reason, links::Links},
    nomad::{
        adapter::room,
        cluster::{Described, Job, Kind},
        seen,
    },
    server::{ApiResult, json},
    text::clipped,
};

/// How many allocations' waits one answer holds.
const MAX_ALLOCS: usize = 50;

fn reply(kind: &str, id: &str, name: &str, summary: &str, waits: &[Reason]) -> ApiResult {
    json(json!({ "Kind": kind, "ID": id, "Name": name, "Summary": summary, "Waits": waits }), 1)
}

pub async fn node(Path(typed): Path<String>, call: Call) -> ApiResult {
    let (id, name) = call.cluster().read(|view| lookup::machine(view, &typed, api::lookup::SHORT_PREFIX))?;
    let running = call.attachment.reader().await?;
    let Some(node) = call.cluster().read(|view| view.nodes.get(&id).cloned()) else {
        let claims = call.worded(&running, |wording| wording.claims(|claim| claim.alloc.node == id));
        return reply("node", &id, &name, "purged", &claims);
    };
    call.describe_for_rules(&running, Described::Only([id.clone()].into())).await?;
    let reasons = running.waits_of_node(&id)?;
    let state = running.engine.drain_progress(&id).map(|progress| progress.state);
    let drain = match state {
        Ok(DrainState::Draining) if running.is_unattended() => {
            "draining, but no unmoor command or server is running"
        }
        Ok(DrainState::Draining) => "draining",
        Ok(DrainState::Drained | DrainState::InStep) => "ineligible; its last drain is complete",
        Ok(DrainState::Failed) => "ineligible; its last drain did not complete",
        _ if node.has_own_drain() => "draining by Nomad's own drainer; see `unmoor doctor`",
        _ => &node.scheduling_eligibility,
    };
    let waits = call.worded(&running, |wording| match state {
        Ok(DrainState::Draining) => wording.reasons_of_drain(&id, reasons),
        _ => wording.reasons(reasons),
    });
    reply("node", &id, &name, &format!("{}, {drain}", node.status), &waits)
}

/// The volumes that the allocation needs, and that an ended or lost one still holds.
fn claims_in_the_way(wording: &Wording<'_>, job: &JobKey, group: &str) -> Vec<Reason> {
    let view = wording.view;
    let requests =
        || view.jobs.get(job).and_then(|job| job.group(group)).into_iter().flat_map(seen::Group::volumes);
    let is_needed = |volume: &VolumeKey| {
        let source = volume.id.split_once('[').map_or(&*volume.id, |(source, _)| source);
        volume.namespace == job.namespace && requests().any(|it| it.is_csi() && it.source == source)
    };
    let reasons = wording.claims(|claim| is_needed(claim.volume)).into_iter();
    reasons.filter(|reason| reason.code != "claim-in-use").collect()
}

fn waits_of_allocs(call: &Call, running: &Running, allocs: &[seen::Alloc]) -> Vec<Reason> {
    let waiting = allocs.iter().filter_map(|alloc| running.engine.explain_alloc(&alloc.id).ok());
    let reasons = waiting.filter(|reasons| !reasons.is_empty()).take(MAX_ALLOCS).flatten().collect();
    call.worded(running, |wording| wording.reasons(reasons))
}

pub async fn alloc(Path(typed): Path<String>, call: Call) -> ApiResult {
    let allocs: Vec<seen::Alloc> = call.cluster().read(|view| {
        Ok::<_, Error>(lookup::allocs(view, call.query.namespace(), &typed)?.into_iter().cloned().collect())
    })?;
    let Some(newest) = allocs.iter().max_by_key(|alloc| alloc.create_time) else {
        return Err(Error::not_found("alloc not found"));
    };
    let running = call.attachment.reader().await?;
    let mut waits = waits_of_allocs(&call, &running, &allocs);
    if newest.client_status == "pending" {
        waits.extend(
            call.worded(&running, |wording| {
                claims_in_the_way(wording, &newest.job_key(), &newest.task_group)
            }),
        );
    }
    let stopping = if newest.is_stopping() { "; it is being stopped" } else { "" };
    let summary = format!("{} on {}{stopping}", newest.client_status, newest.node_name);
    reply("alloc", &newest.id, &newest.name, &summary, &waits)
}

pub async fn blocked_evals(call: &Call) -> Result<Vec<seen::Eval>, Error> {
    Ok(call.attachment.nomad().list("evaluations", &[("status", "blocked")]).await?.0)
}

/// Why the group has fewer healthy allocations than it should, and why those that it has cannot move.
pub fn waits_of_group(
    call: &Call,
    running: &Running,
    job: &Job,
    group: &str,
    blocked: &[seen::Eval],
) -> Vec<Reason> {
    let key = job.key();
    let mut waits = call.worded(running, |wording| claims_in_the_way(wording, &key, group));
    for eval in blocked.iter().filter(|eval| JobKey::new(&eval.namespace, &eval.job) == key) {
        let Some(failure) = eval.unplaced.as_ref().and_then(|unplaced| unplaced.get(group)) else { continue };
        let count = failure.coalesced_failures.saturating_add(1);
        let text = format!("Nomad has no node for {count} of its allocations ({})", room::describe(failure));
        let reason = new_reason(
            "group",
            &key.id,
            format!("{key}.{group}"),
            "no-room",
            text,
            system_time(eval.create_time),
        );
        let links = Links { job: Some((&key).into()), ..Links::default() };
        waits.push(Reason { see: Some(job_status_command(&key)), links, ..reason });
    }
    let allocs: Vec<seen::Alloc> = call.cluster().read(|view| view.allocs_in(&key, group).cloned().collect());
    waits.extend(waits_of_allocs(call, running, &allocs));
    waits
}

pub async fn job(Path(typed): Path<String>, call: Call) -> ApiResult {
    let mut job = call.cluster().read_job(&call.query.job_key(&typed)).await?;
    // A job outside the default namespace is printed as `NAMESPACE/ID`.
    if job.is_none()
        && let Some((namespace, id)) = typed.split_once('/')
    {
        job = call.cluster().read_job(&JobKey::new(namespace, id)).await?;
    }
    let job = job.ok_or_else(|| Error::not_found(format!("job not found: {:?}", clipped(&typed, 128))))?;
    let running = call.attachment.reader().await?;
    let blocked = blocked_evals(&call).await?;
    let mut summary = vec![job.json["Status"].as_str().unwrap_or_default().to_owned()];
    let mut waits = Vec::new();
    for group in job.groups() {
        let is_running = |alloc: &&seen::Alloc| alloc.client_status == "running";
        let count =
            call.cluster().read(|view| view.allocs_in(&job.key(), &group.name).filter(is_running).count());
        let has_count = !job.seen.stop && job.kind() != Kind::System;
        let wanted = if has_count { format!(" of {}", group.count) } else { String::new() };
        summary.push(format!("{} has {count}{wanted} running", group.name));
        waits.extend(waits_of_group(&call, &running, &job, &group.name, &blocked));
    }
    reply("job", &job.seen.id, &job.seen.id, &summary.join("; "), &waits)
}

pub async fn volume(Path(id): Path<String>, call: Call) -> ApiResult {
    let key = call.query.volume_key(&id);
    let running = call.attachment.reader().await?;
    call.worded(&running, |wording| {
        let missing = || Error::not_found(format!("volume not found: {:?}", clipped(&id, 128)));
        let volume = wording.view.volumes.get(&key).ok_or_else(missing)?;
        let waits = wording.claims(|claim| *claim.volume == key);
        let usage = if waits.is_empty() { "free" } else { &volume.access_mode };
        reply("volume", &id, &id, &format!("on plugin {}, {usage}", volume.plugin), &waits)
    })
}
