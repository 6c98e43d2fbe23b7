//! The findings of `unmoor status` about fleet drains, rules, automatic fences and the webhook.

use std::collections::BTreeMap;

use unmoor_actors::EngineContext;
use unmoor_state::{
    explain::{MaintenanceWaits, NodeWaiting, Waiter},
    model::{FleetDrain, FleetDrainStatus, FleetPhase, MaintenanceWait, Name, Node, State},
};

use crate::{
    api::{
        Reason,
        links::NodeLink,
        system_time,
        wording::{
            Audience,
            ids::{IdLength, shown_id},
        },
    },
    wire::finding::{Finding, Severity},
};

pub fn maintenance_findings(context: &EngineContext, state: &State) -> Vec<Finding> {
    let waits = context.maintenance_waits(state);
    let mut findings: Vec<Finding> =
        state.fleet_drains(..).filter_map(|it| of_fleet_drain(&waits, it)).collect();
    for fence in state.silent_nodes().filter_map(|node| waits.of_fence(node.id)) {
        findings.push(Finding::waiting("fence", "node ", &reason(state, fence)));
    }
    findings.extend(state.fleet_drains(..).filter_map(|it| of_nodes_left_out(state, it)));
    findings.extend(of_rules(&waits));
    findings.extend(of_webhook(&waits));
    findings
}

fn reason(state: &State, waiting: NodeWaiting) -> Reason {
    Reason::alone(state, &Waiter::Node(waiting), Audience::Operator)
}

fn of_fleet_drain(waits: &MaintenanceWaits<'_>, fleet_drain: &FleetDrain) -> Option<Finding> {
    let state = waits.state;
    let id = fleet_drain.id.short();
    let done = state.count_in_phase(fleet_drain.id, FleetPhase::Done);
    let what = format!("fleet drain {id} has done {done} of {} nodes", fleet_drain.size);
    let finding = match &fleet_drain.status {
        FleetDrainStatus::Canceled if fleet_drain.holds_rule => {
            let text = format!("{} is paused, since its fleet drain {id} was cancelled", fleet_drain.title);
            needs_resume(fleet_drain, "rule-paused", text)
        }
        FleetDrainStatus::Complete | FleetDrainStatus::Canceled => return None,
        FleetDrainStatus::Running => of_running_fleet_drain(waits, fleet_drain, what),
        FleetDrainStatus::Paused(why) => {
            let mut text = format!("{what}, and is paused: {why}");
            if state.is_held_by_budget(fleet_drain.id) {
                text += "; fix the service first, or add --override-budgets";
            }
            let finding = needs_resume(fleet_drain, "fleet-paused", text);
            match state.nodes_in_phase(fleet_drain.id, FleetPhase::Failed).next() {
                Some(failed) => finding.about_node(NodeLink::of(state, failed)),
                None => finding,
            }
        }
    };
    let since = finding.since.or(Some(system_time(state, fleet_drain.modified_at)));
    Some(Finding { since, ..finding }.about_fleet_drain(fleet_drain.id))
}

fn of_running_fleet_drain(waits: &MaintenanceWaits<'_>, fleet_drain: &FleetDrain, what: String) -> Finding {
    let state = waits.state;
    let has_hook = fleet_drain.options.hook.is_some();
    if !has_hook && state.count_in_phase(fleet_drain.id, FleetPhase::Empty) > 0 {
        return needs_resume(fleet_drain, "fleet-step", format!("{what}, and nobody is running its step"));
    }
    let mut returning = state.nodes_in_phase(fleet_drain.id, FleetPhase::Returning);
    // A node that is expected to reboot is away for a while, and nothing is wrong with that.
    let patience = waits.rules.policy.stuck_after();
    let is_overdue = |since| !fleet_drain.options.expects_reboot || since + patience <= waits.now;
    let is_away = |node: &Node| {
        !node.status.is_connected() && node.fleet_member.is_some_and(|member| is_overdue(member.since))
    };
    if let Some(node) = returning.find(|node| is_away(node)) {
        let name = &node.profile.name;
        let text = format!("{what}, and waits for node {name} to come back; fence it if it is gone for good");
        return Finding::new(Severity::Stuck, "fleet-node-away", text)
            .fixed_by(format!("unmoor fence {}", shown_id(state, node.id, IdLength::Short)))
            .about_node(NodeLink::of(state, node));
    }
    if let Some(waiting) = waits.of_fleet_drain(fleet_drain) {
        let can_hang = matches!(waiting.wait, MaintenanceWait::GateClosed { .. } | MaintenanceWait::Reboot);
        let is_stuck = can_hang && waiting.since + patience <= waits.now;
        let finding = Finding::waiting("fleet", &format!("{what}; node "), &reason(state, waiting));
        if !is_stuck {
            return finding;
        }
        let status = format!("unmoor fleet status {}", fleet_drain.id.short());
        return Finding { severity: Severity::Stuck, ..finding }.shown_by(status);
    }
    let text = match fleet_drain.steps.len() {
        0 => what,
        1 => format!("{what}; 1 step has not reported a result"),
        count => format!("{what}; {count} steps have not reported a result"),
    };
    Finding::new(Severity::Busy, "fleet", text)
}

fn needs_resume(fleet_drain: &FleetDrain, code: &str, text: String) -> Finding {
    let id = fleet_drain.id.short();
    if !fleet_drain.has_step || fleet_drain.options.hook.is_some() {
        return Finding::new(Severity::Stuck, code, text).fixed_by(format!("unmoor fleet resume {id}"));
    }
    // The server does not store the step, so it cannot give a whole command.
    let text = format!("{text}; to go on, run `unmoor fleet resume {id}` with its --exec");
    Finding::new(Severity::Stuck, code, text).shown_by(format!("unmoor fleet status {id}"))
}

/// A rule goes on to other nodes once it is resumed, and nothing would bring these back.
fn of_nodes_left_out(state: &State, fleet_drain: &FleetDrain) -> Option<Finding> {
    let rule = fleet_drain.options.rule.as_ref().filter(|_| !fleet_drain.status.is_open())?;
    let phases = [FleetPhase::Failed, FleetPhase::Empty].into_iter();
    let members = phases.flat_map(|phase| state.nodes_in_phase(fleet_drain.id, phase));
    let left_out: Vec<_> = members.filter(|node| !node.eligible).collect();
    let first = left_out.first()?;
    let others = if left_out.len() > 1 { format!(" and {} more", left_out.len() - 1) } else { String::new() };
    let text = format!(
        "a cancelled fleet drain of rule {rule} has left node {}{others} out of service",
        first.profile.name
    );
    let fix = format!("unmoor drain --cancel {}", shown_id(state, first.id, IdLength::Short));
    let finding = Finding::new(Severity::Warning, "rule-left-nodes", text).fixed_by(fix);
    Some(finding.about_node(NodeLink::of(state, first)).about_fleet_drain(fleet_drain.id))
}

/// One finding for all the nodes that wait for the same thing from one rule.
fn of_rules(waits: &MaintenanceWaits<'_>) -> Vec<Finding> {
    let mut findings = Vec::new();
    for rule in waits.rules.policy.rules.keys() {
        let mut by_code: BTreeMap<&str, (NodeWaiting, usize)> = BTreeMap::new();
        for waiting in waits.state.nodes(..).filter_map(|node| waits.of_rule(rule, node)) {
            by_code.entry(waiting.wait.code()).or_insert((waiting, 0)).1 += 1;
        }
        findings.extend(by_code.into_values().map(|(first, count)| of_rule(waits.state, rule, first, count)));
    }
    findings
}

fn of_rule(state: &State, rule: &Name, first: NodeWaiting, count: usize) -> Finding {
    let what = if count == 1 {
        format!("rule {rule} has node ")
    } else {
        format!("rule {rule} has {count} nodes, such as ")
    };
    Finding::waiting("rule", &what, &reason(state, first))
}

fn of_webhook(waits: &MaintenanceWaits<'_>) -> Option<Finding> {
    waits.rules.policy.notify.as_ref()?;
    let failing = waits.state.outbox()?.failing.as_ref()?;
    let text = format!("the webhook fails, so nobody is being told: {}", failing.why);
    let since = Some(system_time(waits.state, failing.since));
    Some(
        Finding { since, ..Finding::new(Severity::Warning, "webhook-failing", text) }
            .shown_by("unmoor history".into()),
    )
}
