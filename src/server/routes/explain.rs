//! `/v1/unmoor/explain`: what something is waiting for.

use std::{cmp::Reverse, sync::Arc};

use axum::extract::Path;
use serde_json::{Value, json};
use unmoor_state::{
    explain::{Causes, Chain, Waiter},
    model::{Alloc, ClientStatus, DrainStatus, JobKey, Node, NodeStatus, State, Topic},
};

use super::{
    allocs,
    explain_host::{self, Subject},
    jobs, volumes,
};
use crate::{
    api::{Error, Reader, Reason, lookup},
    server::{
        reply::{ApiResult, json},
        request::RequestContext,
    },
    text::clipped,
    wire::nomad::{self, merged, time},
};

/// How many allocations' waits one answer holds.
const MAX_ALLOCS: usize = 50;
const MAX_JOB_ID_BYTES: usize = 128;

fn waits(
    request: &RequestContext,
    state: &State,
    ask: impl FnOnce(&mut Causes<'_>) -> Vec<Chain>,
) -> Vec<Value> {
    worded(request, state, &Reason::chains(request.context(), state, ask))
}

fn worded(request: &RequestContext, state: &State, chains: &[Chain]) -> Vec<Value> {
    let shown = |chain: &Chain| {
        let details = match &chain.waiter {
            Waiter::Claim(attachment, report) => nomad::claim(state, attachment, report),
            Waiter::Alloc(waiting) => {
                json!({ "Until": waiting.wait.next().map(|next| time(state, next.at)) })
            }
            Waiter::Unplaced { .. } | Waiter::Host(_) | Waiter::Node(_) => json!({}),
        };
        merged(
            json!(Reason::of(state, chain, Reader::operator(&|waiter| request.access.can_see(waiter)))),
            details,
        )
    };
    chains.iter().filter(|chain| request.access.can_see(&chain.waiter)).map(shown).collect()
}

fn status_summary(node: &Node) -> &'static str {
    match node.status {
        NodeStatus::Down if node.fenced => "down, declared powered off",
        NodeStatus::Disconnected if node.braked_at.is_some() => "disconnected, held by the brake",
        status => nomad::node_status(status),
    }
}

fn drain_summary(state: &State, node: &Node) -> String {
    if let Some(drain) = node.drain {
        let deadline = match drain.force_at {
            Some(at) => format!("deadline {}", state.time_of_day(at)),
            None if drain.is_deadline_suspended() => "deadline suspended to keep a budget".into(),
            None => "no deadline".into(),
        };
        return format!("draining {} since {}, {deadline}", drain.stage, state.time_of_day(drain.started_at));
    }
    if node.is_to_be_drained() {
        return "waiting for its turn in a fleet drain".into();
    }
    if node.eligible {
        return "eligible".into();
    }
    match &node.last_drain {
        None => "ineligible".into(),
        Some(last) if last.is_outdated => "ineligible".into(),
        Some(last) if last.status == DrainStatus::Complete => "ineligible; its last drain is complete".into(),
        Some(_) => "ineligible; its last drain did not complete".into(),
    }
}

pub(super) fn node_summary(state: &State, node: &Node) -> String {
    let mut summary = format!("{}, {}", status_summary(node), drain_summary(state, node));
    if let Some(ids) = node.unlisted_work() {
        summary += &format!("; it is still stopping work that the server has forgotten ({ids})");
    }
    if !node.profile.problem.is_empty() {
        summary += &format!("; it takes no new work: {}", node.profile.problem);
    }
    summary
}

pub async fn node(Path(typed): Path<String>, request: RequestContext) -> ApiResult {
    if let Some(answer) = explain_host::answer(&request, Subject::Node, &typed) {
        return answer;
    }
    let (state, index) = request.blocking().read(Topic::Allocs).await?;
    let (id, name) = lookup::machine(&state, &typed, lookup::SHORT_PREFIX)?;
    let waits = worded(&request, &state, &Reason::node_chains(request.context(), &state, id));
    let summary = state.node(id).map_or("purged".into(), |node| node_summary(&state, node));
    json(json!({ "Kind": "node", "ID": id, "Name": name, "Summary": summary, "Waits": waits }), index)
}

pub async fn volume(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    if let Some(answer) = explain_host::answer(&request, Subject::Volume, &id) {
        return answer;
    }
    let key = request.query.volume_key(&id);
    let (state, index) = request.blocking().read(Topic::Volume(key.clone())).await?;
    let volume = volumes::find(&state, &key)?;
    let tally = state.volume_tally(&key);
    let waits = waits(&request, &state, |causes| causes.of_volume(&key));
    let usage = tally.modes().map_or("free".into(), |modes| {
        format!("{modes}; writers: {}, readers: {}", tally.writers.len(), tally.readers.len())
    });
    let summary = format!("on plugin {}, {usage}", volume.spec.plugin);
    json(
        json!({ "Kind": "volume", "ID": id, "Name": id, "Summary": summary, "Waits": waits, "Events": nomad::volume_events(&state, volume) }),
        index,
    )
}

fn waits_of_allocs<'s>(causes: &mut Causes<'_>, allocs: impl Iterator<Item = &'s Arc<Alloc>>) -> Vec<Chain> {
    let waiting = allocs.map(|alloc| causes.of_alloc(alloc)).filter(|chains| !chains.is_empty());
    waiting.take(MAX_ALLOCS).flatten().collect()
}

/// The allocations of that name. A job's ID and a group's name may both hold dots, so each dot is tried.
fn named_in<'s>(state: &'s State, namespace: &str, name: &str) -> Vec<&'s Arc<Alloc>> {
    let dots = name.match_indices('.').map(|(at, _)| at).take_while(|at| *at <= MAX_JOB_ID_BYTES);
    dots.flat_map(|at| state.allocs_of(&JobKey::new(namespace, &name[..at])))
        .filter(|alloc| alloc.name() == name)
        .collect()
}

/// The allocations with a name such as `web.app[0]`, newest first. A name is printed without its
/// namespace, so if the request's has none of that name, any other that the caller may read will do.
fn find_by_name<'s>(
    request: &RequestContext,
    state: &'s State,
    name: &str,
) -> Result<Vec<&'s Arc<Alloc>>, Error> {
    let readable = state.namespaces().filter(|namespace| request.access.allows(&namespace.name));
    let mut by_namespace: Vec<_> = readable
        .map(|namespace| (&*namespace.name, named_in(state, &namespace.name, name)))
        .filter(|(_, allocs)| !allocs.is_empty())
        .collect();
    if by_namespace.iter().any(|(namespace, _)| *namespace == request.query.namespace()) {
        by_namespace.retain(|(namespace, _)| *namespace == request.query.namespace());
    }
    if let [(one, _), (other, _), ..] = by_namespace[..] {
        return Err(Error::invalid(format!(
            "{name:?} is in several namespaces, such as {one:?} and {other:?}; name one with --namespace"
        )));
    }
    let mut allocs = by_namespace.pop().map(|(_, allocs)| allocs).unwrap_or_default();
    allocs.sort_by_key(|alloc| Reverse(alloc.create_index));
    Ok(allocs)
}

/// Replacements inherit a name, and a system job has one name on every node. So a name gets the waits of all.
pub async fn alloc(Path(typed): Path<String>, request: RequestContext) -> ApiResult {
    if let Some(answer) = explain_host::answer(&request, Subject::Alloc, &typed) {
        return answer;
    }
    let (state, index) = request.blocking().read(Topic::Allocs).await?;
    let is_name = typed.ends_with(']');
    let found = if is_name {
        find_by_name(&request, &state, &typed)?
    } else {
        vec![allocs::find(&request, &state, &typed)?]
    };
    let Some(alloc) = found.first() else {
        return Err(Error::not_found(format!(
            "alloc not found: {:?}; `unmoor explain job` says why a job lacks one",
            clipped(&typed, 128)
        )));
    };
    let waits = waits(&request, &state, |causes| waits_of_allocs(causes, found.iter().copied()));
    let mut summary = vec![format!("{} on {}", nomad::client_status(alloc.observed.status), alloc.node_name)];
    summary.extend(nomad::stop_description(alloc).map(String::from));
    summary.extend(alloc.next().map(|next| format!("replaced by {}", next.short())));
    if found.len() > 1 {
        summary.push(format!("the newest of {} with this name", found.len()));
    }
    let summary = summary.join("; ");
    json(
        json!({ "Kind": "alloc", "ID": alloc.id, "Name": alloc.name(), "Summary": summary, "Waits": waits }),
        index,
    )
}

/// A job by its ID, or as `NAMESPACE/ID`, which is how one outside the default namespace is printed.
fn job_key(request: &RequestContext, state: &State, typed: &str) -> JobKey {
    let key = request.query.job_key(typed);
    match typed.split_once('/') {
        Some((namespace, id)) if state.job(&key).is_none() && request.access.allows(namespace) => {
            JobKey::new(namespace, id)
        }
        _ => key,
    }
}

pub async fn job(Path(typed): Path<String>, request: RequestContext) -> ApiResult {
    if let Some(answer) = explain_host::answer(&request, Subject::Job, &typed) {
        return answer;
    }
    let (state, index) =
        request.blocking().read(Topic::Job(job_key(&request, &request.state(), &typed))).await?;
    let key = job_key(&request, &state, &typed);
    request.access.require(&key.namespace)?;
    let job = jobs::find(&state, &key)?;
    let waits = waits(&request, &state, |causes| {
        let mut chains = waits_of_allocs(causes, state.allocs_of(&key));
        for group in &job.spec.groups {
            chains.extend(causes.of_group(&key, &group.name));
        }
        chains
    });
    let mut summary = vec![if job.stopped { "stopped" } else { nomad::job_status(&state, job) }.to_owned()];
    for group in &job.spec.groups {
        let running = state.tally(&key, &group.name).with_status(ClientStatus::Running);
        let has_count = !job.stopped && !job.spec.kind.is_per_node();
        let wanted = if has_count { format!(" of {}", group.count) } else { String::new() };
        summary.push(format!("{} has {running}{wanted} running", group.name));
    }
    let summary = summary.join("; ");
    json(json!({ "Kind": "job", "ID": key.id, "Name": key.id, "Summary": summary, "Waits": waits }), index)
}
