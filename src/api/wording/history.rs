//! The code and the sentence of each entry of the history.

use unmoor_state::model::{Deadline, HistoryEntry, HistoryEvent, NamedNode, StuckKind};

const NAMED_NODES: usize = 5;

pub(crate) fn code(event: &HistoryEvent) -> &'static str {
    match event {
        HistoryEvent::DrainStarted { deadline: Deadline::Now } => "drain-forced",
        HistoryEvent::DrainStarted { .. } => "drain-started",
        HistoryEvent::DrainCanceled => "drain-canceled",
        HistoryEvent::DrainGaveUp => "drain-gave-up",
        HistoryEvent::BudgetOverridden(_) => "budget-overridden",
        HistoryEvent::FleetStarted { .. } => "fleet-started",
        HistoryEvent::FleetPaused { .. } => "fleet-paused",
        HistoryEvent::FleetResumed { .. } => "fleet-resumed",
        HistoryEvent::FleetComplete { .. } => "fleet-complete",
        HistoryEvent::FleetCanceled => "fleet-canceled",
        HistoryEvent::StepSucceeded { .. } => "step-succeeded",
        HistoryEvent::StepFailed { .. } => "step-failed",
        HistoryEvent::StepSkipped => "step-skipped",
        HistoryEvent::Fenced => "node-fenced",
        HistoryEvent::FenceFailed { .. } => "fence-failed",
        HistoryEvent::Purged => "node-purged",
        HistoryEvent::BrakeReleased => "brake-released",
        HistoryEvent::ClaimOverridden { .. } => "claim-overridden",
        HistoryEvent::Stuck(_) => "stuck",
    }
}

pub(crate) fn text(entry: &HistoryEntry) -> String {
    let nodes = names(&entry.nodes);
    let fleet = format!("fleet drain {}", entry.fleet_drain.map(|id| id.short()).unwrap_or_default());
    match &entry.event {
        HistoryEvent::DrainStarted { deadline: Deadline::Now } => {
            format!("forced the drain of {nodes}, ignoring availability budgets")
        }
        HistoryEvent::DrainStarted { .. } if entry.fleet_drain.is_some() => {
            format!("{fleet} began to drain {nodes}")
        }
        HistoryEvent::DrainStarted { deadline: Deadline::After(span) } => {
            format!("began to drain {nodes}, with a deadline of {}", humantime::format_duration(*span))
        }
        HistoryEvent::DrainStarted { deadline: Deadline::Never } => {
            format!("began to drain {nodes}, with no deadline")
        }
        HistoryEvent::DrainCanceled => format!("cancelled the drain of {nodes}"),
        HistoryEvent::DrainGaveUp => {
            format!("the drain of {nodes} ran out of time before the node was empty")
        }
        HistoryEvent::BudgetOverridden(breach) => format!("the deadline of {nodes} took {breach}"),
        HistoryEvent::FleetStarted { size, hook: None } => format!("started {fleet}, of {}", counted(*size)),
        HistoryEvent::FleetStarted { size, hook: Some(hook) } => {
            format!("started {fleet}, of {}, with hook {hook}", counted(*size))
        }
        HistoryEvent::FleetPaused { why } => format!("{fleet} is paused: {why}"),
        HistoryEvent::FleetResumed { overrides_budgets: false } => format!("resumed {fleet}"),
        HistoryEvent::FleetResumed { overrides_budgets: true } => {
            format!("resumed {fleet}, whose deadlines ignore availability budgets")
        }
        HistoryEvent::FleetComplete { size } => format!("{fleet} is complete, with {} done", counted(*size)),
        HistoryEvent::FleetCanceled => format!("{fleet} is cancelled"),
        HistoryEvent::StepSucceeded { hook: None } => format!("the step for {nodes} succeeded"),
        HistoryEvent::StepSucceeded { hook: Some(hook) } => format!("hook {hook} succeeded for {nodes}"),
        HistoryEvent::StepFailed { why } => format!("{nodes}: {why}"),
        HistoryEvent::StepSkipped => format!("counted {nodes} as done, with no proof of a successful step"),
        HistoryEvent::Fenced => format!("fenced {nodes}"),
        HistoryEvent::FenceFailed { hook, why } => {
            format!("hook {hook} cannot fence {nodes}: {why}; it is tried again")
        }
        HistoryEvent::Purged => format!("purged {nodes}"),
        HistoryEvent::BrakeReleased => format!("released the brake on {nodes}"),
        HistoryEvent::ClaimOverridden { what, .. } => what.clone(),
        HistoryEvent::Stuck(StuckKind::Drain) => format!("the drain of {nodes} makes no progress"),
        HistoryEvent::Stuck(StuckKind::FleetDrain) => format!("a fleet drain makes no progress at {nodes}"),
        HistoryEvent::Stuck(StuckKind::Claims) => format!("volumes are still held by the lost {nodes}"),
        HistoryEvent::Stuck(StuckKind::Rule) => format!("a rule has run for {nodes}, and still matches"),
        HistoryEvent::Stuck(StuckKind::Brake) => {
            format!("the brake still holds {nodes}; look at the network first")
        }
    }
}

fn counted(nodes: u32) -> String {
    if nodes == 1 { "1 node".into() } else { format!("{nodes} nodes") }
}

fn names(nodes: &[NamedNode]) -> String {
    let named: Vec<&str> = nodes.iter().take(NAMED_NODES).map(|node| &**node.shown_name()).collect();
    let named = named.join(", ");
    match nodes.len() {
        0..=1 => format!("node {named}"),
        2..=NAMED_NODES => format!("nodes {named}"),
        count => format!("nodes {named} and {} more", count - NAMED_NODES),
    }
}
