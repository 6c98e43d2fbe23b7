//! `/v1/unmoor/status`: the cluster in a few figures, and its findings, worst first.

use std::{collections::BTreeMap, sync::Arc};

use unmoor_state::{
    explain::{Waiter, explain_attachment},
    model::{
        Area, ClaimBlocker, Group, Job, JobKind, JobStatus, Level, Node, NodeEventKind, NodeStatus, State,
    },
};

use crate::{
    api::{
        DrainState, NodeDrain, Reader, Reason, system_time,
        wording::{Audience, refusal::identity_step},
    },
    server::{
        reply::{ApiResult, json},
        request::RequestContext,
    },
    wire::{
        finding::{Finding, Overview, Severity},
        nomad,
    },
};

const MAX_FINDINGS: usize = 1000;

fn of_server(request: &RequestContext, findings: &mut Vec<Finding>) {
    if !request.access.caller.has_level(Area::Agent, Level::Read) {
        return;
    }
    if !request.api.leader_state.is_current(&request.role_context) {
        return;
    }
    let health = request.context().health();
    for outage in health.outages() {
        findings.push(Finding::new(Severity::Critical, "server", outage));
    }
    for (key, entry) in health.actors.values().flat_map(|actor| &actor.set_aside) {
        findings.push(Finding::new(
            Severity::Critical,
            "server",
            format!("{key} is set aside: {}", entry.error),
        ));
    }
}

fn of_brake(state: &State) -> Option<Finding> {
    let first = state.braked_nodes().next()?;
    let text =
        format!("the brake holds {} silent nodes; look at the network first", state.braked_nodes().count());
    let since = first.braked_at.map(|at| system_time(state, at));
    Some(Finding { since, ..Finding::new(Severity::Critical, "brake", text) }.shown_by("unmoor brake".into()))
}

fn of_refused_agents(request: &RequestContext, state: &State, findings: &mut Vec<Finding>) {
    for agent in request.context().nodes.refused_agents() {
        let refusal = agent.refusal;
        let text = format!(
            "agent {} is refused as node {}: {refusal}; {}",
            agent.name,
            agent.node.short(),
            identity_step(refusal)
        );
        let since = Some(system_time(state, agent.since));
        findings.push(Finding { since, ..Finding::new(Severity::Stuck, refusal.code(), text) });
    }
}

fn of_nodes(request: &RequestContext, state: &State, findings: &mut Vec<Finding>) {
    for node in state.nodes(..) {
        let name = &node.profile.name;
        if node.status == NodeStatus::Disconnected && node.braked_at.is_none() {
            let text = format!("node {name} is silent, and its work is given time to come back");
            findings.push(Finding {
                since: Some(system_time(state, node.status_since)),
                ..Finding::new(Severity::Busy, "node-silent", text)
            });
        }
        if node.status.is_connected() && !node.profile.problem.is_empty() {
            let text = format!("node {name} takes no new work: {}", node.profile.problem);
            findings.push(Finding::new(Severity::Stuck, "node-problem", text));
        }
        if let Some(ids) = node.unlisted_work() {
            let text = format!(
                "node {name} is still stopping work that the server has forgotten ({ids}); see its agent's log"
            );
            findings.push(Finding::new(Severity::Busy, "node-unlisted-work", text));
        }
        findings.extend(of_drain(request, state, node));
    }
}

fn of_drain(request: &RequestContext, state: &State, node: &Node) -> Option<Finding> {
    let last_event = node.events.last().map(|event| &event.what);
    let gave_up = matches!(last_event, Some(NodeEventKind::DrainGaveUp { .. }));
    if node.drain.is_none() && !gave_up {
        return None;
    }
    let name = &node.profile.name;
    let progress = NodeDrain::of(
        request.context(),
        state,
        node,
        Some(Reader::operator(&|waiter| request.access.can_see(waiter))),
    );
    let what = format!("node {name} is draining");
    let finding = match (progress.state, &progress.reason) {
        (DrainState::Draining, Some(root)) => {
            Finding::waiting("drain", &format!("{what}, and waits for "), root)
        }
        (DrainState::Draining, None) => Finding::new(Severity::Busy, "drain", what),
        _ => {
            let text = format!("the drain of node {name} ran out of time before the node was empty");
            Finding::new(Severity::Stuck, "drain-gave-up", text)
                .shown_by(format!("unmoor explain node {}", node.id.short()))
        }
    };
    let since = node.last_drain.as_ref().map(|last| system_time(state, last.started_at));
    Some(Finding { since, ..finding })
}

fn visible_jobs<'a>(request: &RequestContext, state: &'a State) -> impl Iterator<Item = &'a Arc<Job>> {
    let keys = state.known_jobs().filter(|key| request.access.allows(&key.namespace));
    keys.filter_map(|key| state.job(key))
}

fn of_jobs(request: &RequestContext, state: &State, findings: &mut Vec<Finding>) {
    for job in visible_jobs(request, state).filter(|job| !job.stopped) {
        if job.spec.kind == JobKind::Service {
            for group in &job.spec.groups {
                findings.extend(of_service_group(request, state, job, group));
            }
        } else if let Some(eval) = state.blocked_eval(&job.key) {
            for waiter in Waiter::unplaced(eval) {
                findings.push(Finding::waiting(
                    "job",
                    "",
                    &Reason::alone(state, &waiter, Audience::Operator),
                ));
            }
        }
    }
}

fn of_service_group(request: &RequestContext, state: &State, job: &Job, group: &Group) -> Option<Finding> {
    let serving = state.serving(&job.key, &group.name);
    if serving >= group.count {
        return None;
    }
    let chains = Reason::chains(request.context(), state, |causes| causes.of_group(&job.key, &group.name));
    let reasons = Reason::all(state, &chains, Reader::operator(&|waiter| request.access.can_see(waiter)));
    let what = format!("{}.{} has {serving} of {} allocations healthy", job.key, group.name, group.count);
    let mut finding = match Reason::root_of(&reasons) {
        Some(root) => Finding::waiting("job", &format!("{what}; "), root),
        None => Finding::new(Severity::Busy, "job", what),
    };
    if serving == 0 && finding.severity == Severity::Stuck {
        finding.severity = Severity::Critical;
    }
    Some(finding)
}

fn of_claims(request: &RequestContext, state: &State, findings: &mut Vec<Finding>) {
    let context = request.context();
    let now = request.context().clock.now();
    for attachment in state.attachments() {
        let reports = explain_attachment(state, attachment, &|plugin| context.claim_rules(plugin), now);
        let waiters = reports
            .into_iter()
            .filter(|it| it.wait.blocker != ClaimBlocker::InUse)
            .map(|it| Waiter::Claim(attachment.clone(), it));
        findings.extend(
            waiters
                .filter(|it| request.access.can_see(it))
                .map(|it| Finding::waiting("claim", "", &Reason::alone(state, &it, Audience::Operator))),
        );
    }
}

fn count_nodes(state: &State) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for node in state.nodes(..) {
        let label = match node.status {
            NodeStatus::Ready if node.drain.is_some() => "draining",
            NodeStatus::Ready if node.is_drained() => "drained",
            NodeStatus::Ready if !node.eligible => "ineligible",
            status => nomad::node_status(status),
        };
        *counts.entry(label.into()).or_default() += 1;
    }
    counts
}

pub async fn show(request: RequestContext) -> ApiResult {
    let state = request.state();
    let mut findings = Vec::new();
    of_server(&request, &mut findings);
    findings.extend(of_brake(&state));
    of_refused_agents(&request, &state, &mut findings);
    of_nodes(&request, &state, &mut findings);
    findings.extend(super::maintenance_findings(request.context(), &state));
    of_jobs(&request, &state, &mut findings);
    of_claims(&request, &state, &mut findings);
    findings.extend(super::fencing::findings(&request, &state));
    Finding::sort(&mut findings);
    let more_findings = findings.len().saturating_sub(MAX_FINDINGS);
    findings.truncate(MAX_FINDINGS);

    let nodes = count_nodes(&state);
    let jobs = visible_jobs(&request, &state).filter(|job| state.job_status(job) != JobStatus::Dead).count();
    json(Overview { nodes, jobs, findings, more_findings }, state.index())
}
