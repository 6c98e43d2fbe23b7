//! The sentence for each wait of attached mode. It names only the host's own IDs, and what a host can do.

use std::sync::Arc;

use unmoor_state::model::{
    ActionState, ActionWait, ClaimBlocker, Contradiction, HostCallKind, HostWait, Intent, IntentKind,
    RemovalMethod, Wait,
};

use super::{Audience, Wording};

const UNTIL_SYNC: &str = "so it takes no action and calls no node drained; call `Engine::sync`";

impl Wording<'_> {
    pub(crate) fn host_wait(self, wait: &HostWait) -> String {
        match wait {
            HostWait::NotSynced => format!("the engine has had no sync since its start, {UNTIL_SYNC}"),
            HostWait::FeedBroken => format!("the engine may have missed observations, {UNTIL_SYNC}"),
            HostWait::UnknownNode(node) => {
                format!(
                    "no observation describes node {node}; observe the node, or that it and all on it are gone"
                )
            }
            HostWait::NodeGone(node) => {
                format!(
                    "node {node} is gone, so what the host still lists on it counts as lost after `[heartbeat] grace`"
                )
            }
            HostWait::UnknownGroup(group) => {
                format!(
                    "no observation describes its group {group}, so its budget is unknown; observe the group"
                )
            }
            HostWait::TooFewListed { listed, count } => {
                format!(
                    "the host lists {listed} of its {count} allocations; start the others, or lower the count"
                )
            }
            HostWait::Cordon => {
                "the node is not yet observed to be unschedulable, and nothing moves before that".into()
            }
            HostWait::Uncordon => "the node is not yet observed to be schedulable again".into(),
            HostWait::Inspection => {
                "it looks empty, and `Orchestrator::inspect` has yet to confirm that".into()
            }
            HostWait::Fence(node) => {
                format!("{node} is lost, and may write to it until that node is observed to be off")
            }
            HostWait::FenceFirst { until } => format!(
                "its node is lost and it may share a volume there, so it is replaced after the fence, or at {}",
                self.time(*until)
            ),
            HostWait::Release => "its node is lost, and it is replaced once its volumes are released".into(),
            HostWait::LostWithNode => "its node is lost, and nothing replaces a system allocation".into(),
            HostWait::TakingOver { from } => format!("it moves once {from}, which it replaces, is gone"),
            HostWait::UnusedClaim => {
                "its allocation is gone, and no drain needs it, so detaching it is left to the host".into()
            }
            HostWait::StageGrace { until } => {
                format!(
                    "its deadline has passed, and the drain waits for the host until {}",
                    self.time(*until)
                )
            }
            HostWait::GaveUp { left, count } => {
                let unnamed = count.saturating_sub(left.len());
                let more = if unnamed > 0 { format!(", and {unnamed} more") } else { String::new() };
                format!(
                    "its drain ran out of time, with this left: {}{more}; drain it again",
                    left.join(", ")
                )
            }
            HostWait::Action(action) => self.action_wait(action),
            HostWait::Rule(wait) => self.rule_wait(wait),
            HostWait::ClaimRule(wait) if wait.blocker == ClaimBlocker::Stopping => {
                format!("the host still lists the allocation that uses it on {}", wait.node_name)
            }
            HostWait::ClaimRule(wait) => self.for_host().claim_wait(wait),
        }
    }

    /// A host is an embedder, even if it reads the reason over HTTP.
    pub(crate) fn for_host(self) -> Self {
        Self { audience: Audience::Embedder, ..self }
    }

    /// The sentences of standalone mode, but for those that speak of job files or of agents.
    fn rule_wait(self, wait: &Wait) -> String {
        match wait {
            Wait::MayNotMigrate => {
                "its group has max_parallel = 0; raise that, or give the drain a deadline".into()
            }
            Wait::EarlierTier { first } => {
                format!("it moves after {}, whose group has a lower drain_order", self.id(*first))
            }
            Wait::Stopping => "the host is stopping it, and has not reported it gone yet".into(),
            Wait::NotYetHealthy => "the host has not reported it running and healthy yet".into(),
            Wait::Unhealthy => "the host reports it unhealthy".into(),
            Wait::Brake { node } => format!(
                "node {} went silent along with most of its datacenter, so the brake holds its work; {}",
                self.id(*node),
                self.for_host().past_the_brake(*node)
            ),
            Wait::NodeSilent { node, .. } => format!(
                "node {} is reported down, and counts as lost after `[heartbeat] grace`; {}",
                self.id(*node),
                self.for_host().fence_if_off(*node)
            ),
            other => self.for_host().wait(other),
        }
    }

    fn action_wait(self, wait: &ActionWait) -> String {
        let action = action_name(&wait.kind, &wait.node_name);
        let node = &wait.node_name;
        let text = match &wait.state {
            ActionState::Due => format!("{action} is about to be sent to the host"),
            ActionState::Unanswered => {
                format!("{action} has been sent to the host, which has not answered yet")
            }
            ActionState::Accepted => {
                format!("the host has accepted {action}, and its result is not observed yet")
            }
            ActionState::NotYet(reason) => format!("the host has put off {action}: {reason}"),
            ActionState::Refused(reason) => format!("the host has refused {action}: {reason}"),
            ActionState::Unsupported => format!("the host does not support {action}"),
            ActionState::Failed(error) => {
                format!("the call for {action} failed, and may have taken effect: {error}")
            }
            ActionState::TimedOut => format!("the call for {action} timed out, and may still take effect"),
            ActionState::Disputed => {
                format!(
                    "the host has refused {action} after a call that may have begun it, so {node} is being inspected"
                )
            }
            ActionState::Unwanted => {
                format!("{action} is no longer wanted but may have begun, so it still spends the budget")
            }
            ActionState::InspectionUnanswered => format!("`Orchestrator::inspect` has not listed {node} yet"),
            ActionState::InspectionFailed(Some(error)) => {
                format!("`Orchestrator::inspect` failed for {node}: {error}")
            }
            ActionState::InspectionFailed(None) => format!("`Orchestrator::inspect` timed out for {node}"),
            ActionState::InspectionDisagrees(contradiction) => contradiction_text(contradiction, node),
        };
        if wait.is_failing_fence() {
            return format!("{text}; {}", self.for_host().fence_if_off(wait.node));
        }
        text
    }
}

/// `None` if no call is blocked.
pub(crate) fn blocked_calls_text(oldest_first: &[Arc<Intent>]) -> Option<String> {
    let oldest = oldest_first.first()?;
    let is_inspection = oldest.progress.in_flight.is_some_and(|call| call.kind == HostCallKind::Inspect);
    let kind = if is_inspection { &IntentKind::ConfirmEmpty } else { &oldest.kind };
    Some(format!(
        "calls to the host that still block after their time-out: {}; the oldest is {}",
        oldest_first.len(),
        action_name(kind, &oldest.node_name)
    ))
}

fn action_name(kind: &IntentKind, node: &str) -> String {
    match kind {
        IntentKind::Cordon => format!("the cordon of {node}"),
        IntentKind::Uncordon => format!("the uncordon of {node}"),
        IntentKind::Fence => format!("the fence of {node}"),
        IntentKind::ConfirmEmpty => format!("the inspection of {node}"),
        IntentKind::ReleaseClaim { volume } => format!("the release of {volume} from {node}"),
        IntentKind::Remove(removal) => {
            let forced = if removal.cause.is_forced() { "forced " } else { "" };
            let allocation = &removal.allocation;
            match removal.method {
                RemovalMethod::Move => format!("the {forced}move of {allocation}"),
                RemovalMethod::Stop => format!("the {forced}stop of {allocation}"),
                RemovalMethod::StartReplacement => format!("the start of a replacement for {allocation}"),
            }
        }
    }
}

fn contradiction_text(contradiction: &Contradiction, node: &str) -> String {
    match contradiction {
        Contradiction::NodeNotListed => {
            format!("`Orchestrator::inspect` leaves out {node} itself; it must list the node too")
        }
        Contradiction::NodeSchedulable => format!("`Orchestrator::inspect` lists {node} as schedulable"),
        Contradiction::NodeNotUp => format!("`Orchestrator::inspect` does not list {node} as up"),
        Contradiction::AllocListed(id) => {
            format!("`Orchestrator::inspect` still lists allocation {id} on {node}")
        }
        Contradiction::VolumeListed(id) => {
            format!("`Orchestrator::inspect` still lists volume {id} on {node}")
        }
    }
}
