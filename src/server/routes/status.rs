//! `/v1/unmoor/status`: the cluster in a few figures, and its troubles, worst first.

use std::collections::BTreeMap;

use unmoor_state::{
    explain::{Waiter, explain_attachment},
    model::{
        Area, ClaimBlocker, FleetDrainStatus, FleetPhase, JobKind, JobStatus, Level, NodeEventKind,
        NodeStatus, State,
    },
};

use crate::api::wording::refusal::identity_step;
use crate::{
    api::{DrainState, NodeDrain, Reason, system_time},
    server::{
        reply::{ApiResult, json},
        request::RequestContext,
    },
    wire::{
        finding::{Finding, Overview, Severity},
        nomad,
    },
};

const MOST_SHOWN: usize = 1000;

fn of_server(request: &RequestContext, state: &State, troubles: &mut Vec<Finding>) {
    let health = request.context().health();
    let set_aside = health.actors.values().flat_map(|actor| &actor.set_aside);
    let faults = set_aside.map(|(subject, entry)| format!("{subject} is set aside: {}", entry.error));
    if request.access.caller.has_level(Area::Agent, Level::Read) && request.api.post.is_current(&request.seat)
    {
        troubles.extend(
            health
                .outages()
                .into_iter()
                .chain(faults)
                .map(|text| Finding::new(Severity::Critical, "server", text)),
        );
    }
    if let Some(first) = state.braked_nodes().next() {
        let text = format!(
            "the brake holds {} silent nodes; look at the network first",
            state.braked_nodes().count()
        );
        let since = first.braked_at.map(|at| system_time(state, at));
        troubles.push(
            Finding { since, ..Finding::new(Severity::Critical, "brake", text) }
                .shown_by("unmoor brake".into()),
        );
    }
}

fn of_refused_agents(request: &RequestContext, state: &State, troubles: &mut Vec<Finding>) {
    for agent in request.context().refused_agents() {
        let refusal = agent.refusal;
        let text = format!(
            "agent {} is refused as node {}: {refusal}; {}",
            agent.name,
            agent.node.short(),
            identity_step(refusal)
        );
        let since = Some(system_time(state, agent.since));
        troubles.push(Finding { since, ..Finding::new(Severity::Stuck, refusal.code(), text) });
    }
}

fn of_nodes(request: &RequestContext, state: &State, troubles: &mut Vec<Finding>) {
    for node in state.nodes(..) {
        let (name, id) = (&node.profile.name, node.id.short());
        if node.status == NodeStatus::Disconnected && node.braked_at.is_none() {
            let text = format!("node {name} is silent, and its work is given time to come back");
            troubles.push(Finding {
                since: Some(system_time(state, node.status_since)),
                ..Finding::new(Severity::Busy, "node-silent", text)
            });
        }
        if node.status.is_connected() && !node.profile.problem.is_empty() {
            let text = format!("node {name} takes no new work: {}", node.profile.problem);
            troubles.push(Finding::new(Severity::Stuck, "node-problem", text));
        }
        if let Some(ids) = node.unlisted_work() {
            let text = format!(
                "node {name} is still stopping work that the server has forgotten ({ids}); see its agent's log"
            );
            troubles.push(Finding::new(Severity::Busy, "node-unlisted-work", text));
        }
        let gave_up =
            matches!(node.events.last().map(|event| &event.what), Some(NodeEventKind::DrainGaveUp { .. }));
        if node.drain.is_none() && !gave_up {
            continue;
        }
        let progress =
            NodeDrain::of(request.context(), state, node, Some(&|waiter| request.access.can_see(waiter)));
        let since = node.last_drain.as_ref().map(|last| system_time(state, last.started_at));
        let what = format!("node {name} is draining");
        troubles.push(Finding {
            since,
            ..match (progress.state, &progress.reason) {
                (DrainState::Draining, Some(root)) => {
                    Finding::waiting("drain", &format!("{what}, and waits for "), root)
                }
                (DrainState::Draining, None) => Finding::new(Severity::Busy, "drain", what),
                _ => Finding::new(
                    Severity::Stuck,
                    "drain-gave-up",
                    format!("the drain of node {name} ran out of time with something left"),
                )
                .shown_by(format!("unmoor explain node {id}")),
            }
        });
    }
}

fn of_fleet_drains(state: &State, troubles: &mut Vec<Finding>) {
    for fleet_drain in state.fleet_drains(..) {
        let (id, count) = (fleet_drain.id.short(), |phase| state.count_in_phase(fleet_drain.id, phase));
        let what =
            format!("fleet drain {id} has done {} of {} nodes", count(FleetPhase::Done), fleet_drain.size);
        let resumable = |code: &str, text: String| {
            if !fleet_drain.has_step {
                return Finding::new(Severity::Stuck, code, text)
                    .fixed_by(format!("unmoor fleet resume {id}"));
            }
            // The server does not store the step, so it cannot give a whole command.
            let text = format!("{text}; to go on, run `unmoor fleet resume {id}` with its --exec");
            Finding::new(Severity::Stuck, code, text).shown_by(format!("unmoor fleet status {id}"))
        };
        let trouble = match &fleet_drain.status {
            FleetDrainStatus::Paused(why) if state.is_held_by_budget(fleet_drain.id) => {
                let text = format!(
                    "{what}, and is paused: {why}; mend the service first, or add --override-budgets"
                );
                resumable("fleet-paused", text)
            }
            FleetDrainStatus::Paused(why) => {
                resumable("fleet-paused", format!("{what}, and is paused: {why}"))
            }
            FleetDrainStatus::Running if count(FleetPhase::Empty) > 0 => {
                resumable("fleet-step", format!("{what}, and nobody is running its step"))
            }
            FleetDrainStatus::Running => {
                match state
                    .nodes_in_phase(fleet_drain.id, FleetPhase::Returning)
                    .find(|node| !node.status.is_connected())
                {
                    Some(node) => {
                        let text = format!(
                            "{what}, and waits for node {} to come back; fence it if it is gone for good",
                            node.profile.name
                        );
                        Finding::new(Severity::Stuck, "fleet-node-away", text)
                            .fixed_by(format!("unmoor fence {}", node.id.short()))
                    }
                    None if fleet_drain.steps.is_empty() => Finding::new(Severity::Busy, "fleet", what),
                    None => Finding::new(
                        Severity::Busy,
                        "fleet",
                        format!("{what}, and awaits the word on {} of its steps", fleet_drain.steps.len()),
                    ),
                }
            }
            FleetDrainStatus::Complete | FleetDrainStatus::Canceled => continue,
        };
        troubles.push(Finding { since: Some(system_time(state, fleet_drain.modified_at)), ..trouble });
    }
}

fn of_jobs(request: &RequestContext, state: &State, troubles: &mut Vec<Finding>) {
    for job in state
        .known_jobs()
        .filter(|key| request.access.allows(&key.namespace))
        .filter_map(|key| state.job(key))
        .filter(|job| !job.stopped)
    {
        let blocked = state.blocked_eval(&job.key).filter(|_| job.spec.kind != JobKind::Service);
        troubles.extend(
            blocked
                .into_iter()
                .flat_map(|eval| Waiter::unplaced(eval))
                .map(|it| Finding::waiting("job", "", &Reason::alone(state, &it))),
        );
        for group in job.spec.groups.iter().filter(|_| job.spec.kind == JobKind::Service) {
            let serving = state.serving(&job.key, &group.name);
            if serving >= group.count {
                continue;
            }
            let chains =
                Reason::chains(request.context(), state, |causes| causes.of_group(&job.key, &group.name));
            let reasons = Reason::all(state, &chains, &|waiter| request.access.can_see(waiter));
            let what = format!("{}.{} has {serving} of {} copies healthy", job.key, group.name, group.count);
            let trouble = match Reason::root_of(&reasons) {
                Some(root) => Finding::waiting("job", &format!("{what}; "), root),
                None => Finding::new(Severity::Busy, "job", what),
            };
            let is_down = serving == 0 && trouble.severity == Severity::Stuck;
            troubles.push(Finding {
                severity: if is_down { Severity::Critical } else { trouble.severity },
                ..trouble
            });
        }
    }
}

fn of_claims(request: &RequestContext, state: &State, troubles: &mut Vec<Finding>) {
    let (context, now) = (request.context(), request.context().clock.now());
    for attachment in state.attachments() {
        let reports = explain_attachment(state, attachment, &|plugin| context.claim_rules(plugin), now);
        let waiters = reports
            .into_iter()
            .filter(|it| it.wait.blocker != ClaimBlocker::InUse)
            .map(|it| Waiter::Claim(attachment.clone(), it));
        troubles.extend(
            waiters
                .filter(|it| request.access.can_see(it))
                .map(|it| Finding::waiting("claim", "", &Reason::alone(state, &it))),
        );
    }
}

pub async fn show(request: RequestContext) -> ApiResult {
    let (state, mut troubles) = (request.state(), Vec::new());
    of_server(&request, &state, &mut troubles);
    of_refused_agents(&request, &state, &mut troubles);
    of_nodes(&request, &state, &mut troubles);
    of_fleet_drains(&state, &mut troubles);
    of_jobs(&request, &state, &mut troubles);
    of_claims(&request, &state, &mut troubles);
    troubles.extend(super::fencing::troubles(&request, &state));
    Finding::sort(&mut troubles);
    let mut nodes: BTreeMap<String, usize> = BTreeMap::new();
    for node in state.nodes(..) {
        let word = match node.status {
            NodeStatus::Ready if node.drain.is_some() => "draining",
            NodeStatus::Ready if node.is_drained() => "drained",
            NodeStatus::Ready if !node.eligible => "ineligible",
            status => nomad::node_status(status),
        };
        *nodes.entry(word.into()).or_default() += 1;
    }
    let jobs = state
        .known_jobs()
        .filter(|key| request.access.allows(&key.namespace))
        .filter_map(|key| state.job(key));
    let jobs = jobs.filter(|job| state.job_status(job) != JobStatus::Dead).count();
    let more_troubles = troubles.len().saturating_sub(MOST_SHOWN);
    troubles.truncate(MOST_SHOWN);
    json(Overview { nodes, jobs, troubles, more_troubles }, state.index())
}
