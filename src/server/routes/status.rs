//! `/v1/unmoor/status`: the cluster in a few figures, and its findings, worst first.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use unmoor_state::{
    explain::{Waiter, explain_attachment},
    model::{
        Area, ClaimBlocker, DEFAULT_NAMESPACE, Group, Job, JobKind, JobStatus, Level, Node, NodeEventKind,
        NodeStatus, State,
    },
};

use crate::{
    api::{
        DrainState, NodeDrain, Reader, Reason,
        links::NodeLink,
        lookup, system_time,
        wording::{Audience, refusal::identity_step, shell::shell_operand},
    },
    server::{
        reply::{ApiResult, json},
        request::RequestContext,
    },
    text::clipped,
    wire::{
        finding::{Finding, Overview, Severity},
        nomad,
    },
};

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

fn of_node(state: &State, node: &Node) -> Vec<Finding> {
    let name = &node.profile.name;
    let mut findings = Vec::new();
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
    findings.into_iter().map(|finding| finding.about_node(NodeLink::of(state, node))).collect()
}

/// The drains under way, and those that have just run out of time.
fn drains(request: &RequestContext, state: &State) -> Vec<NodeDrain> {
    let has_given_up = |node: &Node| {
        let last_event = node.events.last().map(|event| &event.what);
        matches!(last_event, Some(NodeEventKind::DrainGaveUp { .. }))
    };
    let may_see = |waiter: &_| request.access.can_see(waiter);
    let nodes = state.nodes(..).filter(|node| node.drain.is_some() || has_given_up(node));
    nodes
        .map(|node| NodeDrain::of(request.context(), state, node, Some(Reader::operator(&may_see))))
        .collect()
}

/// Whether the drain is stuck on something that the caller may not read.
fn has_hidden_obstacle(request: &RequestContext, state: &State, drain: &NodeDrain) -> bool {
    if request.access.caller.is_management() || drain.reason.as_ref().is_some_and(Reason::has_advice) {
        return false;
    }
    let Ok(node) = lookup::node(state, &drain.id, lookup::CAREFUL_PREFIX) else { return false };
    let whole = NodeDrain::of(request.context(), state, &node, Some(Reader::operator(&|_| true)));
    whole.reason.is_some_and(|root| Finding::waiting("drain", "", &root).severity == Severity::Stuck)
}

fn of_drain(request: &RequestContext, state: &State, drain: &NodeDrain) -> Finding {
    let NodeDrain { id, name, .. } = drain;
    let what = format!("node {name} is draining");
    let finding = match (drain.state, &drain.reason) {
        (DrainState::Draining, _) if has_hidden_obstacle(request, state, drain) => {
            let text = format!("{what}, and waits for something that this token cannot read");
            Finding::new(Severity::Stuck, "drain", text)
        }
        (DrainState::Draining, Some(root)) => {
            Finding::waiting("drain", &format!("{what}, and waits for "), root)
        }
        (DrainState::Draining, None) => Finding::new(Severity::Busy, "drain", what),
        _ => {
            let text = format!("the drain of node {name} ran out of time before the node was empty");
            let typed = if state.is_attached() { id } else { clipped(id, 8) };
            Finding::new(Severity::Stuck, "drain-gave-up", text)
                .shown_by(format!("unmoor explain node {}", shell_operand(typed)))
        }
    };
    Finding { since: drain.started_at, ..finding }.about_node(NodeLink { id: id.clone(), name: name.clone() })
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
    let name =
        if state.is_attached() { group.name.to_string() } else { format!("{}.{}", job.key, group.name) };
    let what = format!("{name} has {serving} of {} allocations healthy", group.count);
    let mut finding = match Reason::root_of(&reasons) {
        Some(root) => Finding::waiting("job", &format!("{what}; "), root),
        None => Finding::new(Severity::Busy, "job", what),
    };
    if serving == 0 && finding.severity == Severity::Stuck {
        finding.severity = Severity::Critical;
    }
    Some(finding.about_job(&job.key))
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

/// A draining node's claims are part of its own finding, so these are the claims of silent nodes.
fn of_a_hosts_claims(request: &RequestContext, state: &State, findings: &mut Vec<Finding>) {
    let attachments = state.silent_nodes().flat_map(|node| state.attachments_on(node.id));
    let volumes: BTreeSet<_> = attachments.map(|attachment| &attachment.volume).collect();
    let chains = Reason::chains(request.context(), state, |causes| {
        volumes.into_iter().flat_map(|volume| causes.of_volume(volume)).collect()
    });
    let reasons = Reason::all(state, &chains, Reader::operator(&|waiter| request.access.can_see(waiter)));
    for reason in reasons.iter().filter(|reason| reason.code != ClaimBlocker::InUse.code()) {
        findings.push(Finding::waiting("claim", "", reason));
    }
}

fn count_jobs(request: &RequestContext, state: &State) -> usize {
    match request.context().store.feed() {
        Some(feed) if request.access.allows(DEFAULT_NAMESPACE) => feed.inventory().group_count(),
        Some(_) => 0,
        None => visible_jobs(request, state).filter(|job| state.job_status(job) != JobStatus::Dead).count(),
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
    findings.extend(state.nodes(..).flat_map(|node| of_node(&state, node)));
    let drains = drains(&request, &state);
    findings.extend(drains.iter().map(|drain| of_drain(&request, &state, drain)));
    findings.extend(super::maintenance_findings(request.context(), &state));
    of_jobs(&request, &state, &mut findings);
    if state.is_attached() {
        of_a_hosts_claims(&request, &state, &mut findings);
    } else {
        of_claims(&request, &state, &mut findings);
        findings.extend(super::fencing::findings(&request, &state));
    }
    json(Overview::new(count_nodes(&state), count_jobs(&request, &state), findings, drains), state.index())
}
