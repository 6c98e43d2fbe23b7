//! The cluster in a few figures, and its findings, worst first.

use std::collections::BTreeMap;

use super::{
    Call,
    attachment::Running,
    drains::described,
    explain::{blocked_evals, waits_of_group},
    wording::Wording,
};
use crate::{
    api::{DrainState, Error, FleetDrain, FleetStatus, NodeDrain, Reason, links::NodeLink},
    nomad::{
        cluster::{Described, Kind, View},
        seen,
    },
    server::{ApiResult, json, maintenance_findings},
    text::clipped,
    wire::finding::{Finding, Overview, Severity},
};

fn of_drain(node: &NodeDrain, running: &Running) -> Option<Finding> {
    let NodeDrain { name, state, reason, .. } = node;
    let id = clipped(&node.id, 8);
    let what = format!("node {name} is draining");
    let finding = match (state, reason) {
        (DrainState::Draining, _) if running.is_unattended() => {
            let text = format!("{what}, but nothing moves: no unmoor command or server is running");
            Finding::new(Severity::Stuck, "drain-unattended", text).fixed_by(format!("unmoor drain {id}"))
        }
        (DrainState::Draining, Some(root)) => {
            Finding::waiting("drain", &format!("{what}, and waits for "), root)
        }
        (DrainState::Draining, None) => Finding::new(Severity::Busy, "drain", what),
        (DrainState::Failed, _) if node.allocs + node.claims > 0 => {
            let text = format!("the drain of node {name} ran out of time before the node was empty");
            Finding::new(Severity::Stuck, "drain-gave-up", text).shown_by(format!("unmoor explain node {id}"))
        }
        _ => return None,
    };
    Some(finding.about_node(NodeLink { id: node.id.clone(), name: name.clone() }))
}

/// For a fleet drain that any command could carry on. The engine's own findings cover the rest.
fn of_unattended_fleet_drain(fleet: &FleetDrain) -> Option<Finding> {
    if fleet.status != FleetStatus::Running {
        return None;
    }
    let id = clipped(&fleet.id, 8);
    let text = format!(
        "fleet drain {id} has done {} of {} nodes, and no unmoor command or server is running",
        fleet.done, fleet.nodes
    );
    let finding = |text| Finding::new(Severity::Stuck, "drain-unattended", text).about_fleet_drain(&fleet.id);
    let lacks_its_server = fleet.reason.as_ref().is_some_and(|reason| reason.code == "not-configured");
    let next_step = if fleet.hook.is_some() || lacks_its_server {
        "start the attached server that has its hooks and windows".into()
    } else if fleet.has_step {
        format!("run `unmoor fleet resume {id}` with its --exec")
    } else {
        return Some(finding(text).fixed_by(format!("unmoor fleet resume {id}")));
    };
    Some(finding(format!("{text}; to go on, {next_step}")).shown_by(format!("unmoor fleet status {id}")))
}

/// Of fleet drains, rules, automatic fences and the webhook.
fn of_maintenance(call: &Call, running: &Running, fleets: &[FleetDrain]) -> Result<Vec<Finding>, Error> {
    let engines = running.engine.inspect(maintenance_findings)?;
    let mut findings: Vec<Finding> = call.worded(running, |wording| {
        let unreleased = wording.unreleased.keys().filter_map(|node| wording.unreleased(node));
        let unreleased = unreleased.map(|reason| Finding::waiting("fence", "node ", &reason));
        engines.into_iter().map(|finding| wording.finding(finding)).chain(unreleased).collect()
    });
    if running.is_unattended() {
        findings.retain(|finding| !matches!(&*finding.code, "fleet" | "fleet-step"));
        findings.extend(fleets.iter().filter_map(of_unattended_fleet_drain));
    }
    Ok(findings)
}

fn of_services(call: &Call, running: &Running, blocked: &[seen::Eval]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let jobs = call.cluster().read(|view| view.jobs.clone());
    for (key, job) in jobs.iter().filter(|(_, job)| job.kind() == Kind::Service && !job.seen.stop) {
        for group in job.groups() {
            let (healthy, count) = call
                .cluster()
                .read(|view| (view.healthy_count(key, &group.name), view.own_count(key, group)));
            if healthy >= count {
                continue;
            }
            let what = format!("{key}.{} has {healthy} of {count} allocations healthy", group.name);
            let mut finding = match Reason::root_of(&waits_of_group(call, running, job, &group.name, blocked))
            {
                Some(root) => Finding::waiting("job", &format!("{what}; "), root),
                None => Finding::new(Severity::Busy, "job", what),
            };
            if healthy == 0 && finding.severity == Severity::Stuck {
                finding.severity = Severity::Critical;
            }
            findings.push(finding.about_job(key));
        }
    }
    findings
}

fn of_nomads_own(wording: &Wording<'_>) -> Vec<Finding> {
    let view = wording.view;
    let claims = wording.claims(|_| true).into_iter().filter(|it| it.code != "claim-in-use");
    let mut findings: Vec<Finding> = claims.map(|reason| Finding::waiting("claim", "", &reason)).collect();
    for node in view.nodes.values() {
        let finding = |code, text| {
            let link = NodeLink { id: node.id.clone(), name: node.name.clone() };
            Finding::new(Severity::Busy, code, text).about_node(link)
        };
        if node.has_own_drain() {
            let text = format!("node {} is draining by Nomad's own drainer", node.name);
            findings.push(finding("drain", text).shown_by("unmoor doctor".into()));
        }
        if node.is_disconnected() && !wording.fences.contains_key(&node.id) {
            let text = format!("node {} is silent, and its work is given time to come back", node.name);
            findings.push(finding("node-silent", text));
        }
    }
    findings
}

fn count_nodes(view: &View, drains: &[NodeDrain]) -> BTreeMap<String, usize> {
    let states: BTreeMap<&str, DrainState> = drains.iter().map(|node| (&*node.id, node.state)).collect();
    let mut counts = BTreeMap::new();
    for node in view.nodes.values() {
        let label = match states.get(&*node.id) {
            _ if !node.is_ready() => &node.status,
            Some(DrainState::Draining) => "draining",
            _ if node.has_own_drain() => "draining",
            Some(DrainState::Drained | DrainState::InStep) => "drained",
            _ if node.is_cordoned() => "ineligible",
            _ => "ready",
        };
        *counts.entry(label.to_owned()).or_default() += 1;
    }
    counts
}

pub async fn show(call: Call) -> ApiResult {
    let running = call.attachment.reader().await?;
    call.describe_for_rules(&running, Described::All).await?;
    let snapshot = running.engine.snapshot()?;
    let drains = described(&call, &running, snapshot.drains).await;

    let mut findings: Vec<Finding> = drains.iter().filter_map(|node| of_drain(node, &running)).collect();
    findings.extend(of_maintenance(&call, &running, &snapshot.fleet_drains)?);
    let blocked = if call.cluster().outage().is_some() { Vec::new() } else { blocked_evals(&call).await? };
    findings.extend(of_services(&call, &running, &blocked));
    findings.extend(call.worded(&running, of_nomads_own));
    let mut problems = running.engine.health().problems;
    if let Some(outage) = call.cluster().outage() {
        problems = vec![format!("Nomad cannot be followed, so all this may be out of date: {}", outage.why)];
    }
    findings.extend(problems.into_iter().map(|text| Finding::new(Severity::Critical, "server", text)));

    let (nodes, jobs) = call
        .cluster()
        .read(|view| (count_nodes(view, &drains), view.jobs.values().filter(|job| !job.seen.stop).count()));
    json(Overview::new(nodes, jobs, findings, drains), 1)
}
