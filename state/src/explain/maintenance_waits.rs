//! What nodes wait for from their fleet drains, from the rules, and from the fencing hook.

use std::sync::Arc;

use super::{
    causes::{Chain, Waiter},
    host_causes::HostWaiting,
};
use crate::{
    drain::soak_end,
    maintenance::{
        Admission, FenceDecision, FenceRules, RuleStanding, decide_admission, decide_fence, node_to_admit,
        present_failures, rule_standing, rule_wait,
    },
    model::{
        FleetDrain, FleetDrainId, FleetDrainStatus, FleetPhase, HostWait, MaintenanceWait, Name, NamedNode,
        Node, NodeId, State, Timestamp,
    },
};

#[derive(Clone, Debug, PartialEq)]
pub struct NodeWaiting {
    pub node: NamedNode,
    pub fleet_drain: Option<FleetDrainId>,
    pub wait: MaintenanceWait,
    pub since: Timestamp,
}

pub struct MaintenanceWaits<'a> {
    pub state: &'a State,
    pub rules: FenceRules,
    pub now: Timestamp,
}

impl MaintenanceWaits<'_> {
    /// What the node waits for from its fleet drain, or else from the rules that it matches.
    pub fn of_node(&self, node: &Node) -> Vec<NodeWaiting> {
        match self.state.fleet_drain_holding(node) {
            Some(fleet_drain) => Vec::from_iter(self.of_member(fleet_drain, node)),
            None => self.rules.policy.rules.keys().filter_map(|rule| self.of_rule(rule, node)).collect(),
        }
    }

    /// What the node whose turn it is waits for, or else a node that is out.
    pub fn of_fleet_drain(&self, fleet_drain: &FleetDrain) -> Option<NodeWaiting> {
        let phases = [FleetPhase::Returning, FleetPhase::InStep, FleetPhase::Empty, FleetPhase::Soaking];
        let out = phases.into_iter().flat_map(|phase| self.state.nodes_in_phase(fleet_drain.id, phase));
        let next = node_to_admit(self.state, fleet_drain, self.now);
        next.into_iter().chain(out.map(Arc::as_ref)).find_map(|node| self.of_member(fleet_drain, node))
    }

    fn of_member(&self, fleet_drain: &FleetDrain, node: &Node) -> Option<NodeWaiting> {
        let member = node.fleet_member?;
        let has_yet_to_begin =
            matches!(member.phase, FleetPhase::Waiting | FleetPhase::Failed | FleetPhase::Empty);
        let wait = match (&fleet_drain.status, member.phase) {
            (FleetDrainStatus::Paused(why), _) if has_yet_to_begin => {
                MaintenanceWait::Paused { why: why.clone() }
            }
            (_, FleetPhase::Waiting | FleetPhase::Failed) => self.admission_wait(fleet_drain, node),
            (_, FleetPhase::Empty | FleetPhase::InStep) => self.step_wait(fleet_drain)?,
            (_, FleetPhase::Returning) if !node.status.is_connected() => MaintenanceWait::Return,
            (_, FleetPhase::Returning) if node.awaits_reboot() => MaintenanceWait::Reboot,
            (_, FleetPhase::Soaking) => MaintenanceWait::Soak { until: soak_end(fleet_drain, node)? },
            (_, FleetPhase::Draining | FleetPhase::Returning | FleetPhase::Done | FleetPhase::Skipped) => {
                return None;
            }
        };
        let since = match &wait {
            MaintenanceWait::GateClosed { failing, .. } => failing.since,
            MaintenanceWait::Paused { .. } => fleet_drain.modified_at,
            _ => member.since.max(fleet_drain.created_at),
        };
        Some(NodeWaiting {
            node: self.state.named_node(node.id),
            fleet_drain: Some(fleet_drain.id),
            wait,
            since,
        })
    }

    /// What holds the next node back holds back all that come after it.
    fn admission_wait(&self, fleet_drain: &FleetDrain, node: &Node) -> MaintenanceWait {
        let Some(next) = node_to_admit(self.state, fleet_drain, self.now) else {
            return MaintenanceWait::Turn;
        };
        match decide_admission(self.state, fleet_drain, next, &self.rules.policy, self.now) {
            Admission::Wait(wait) => wait,
            Admission::RunGate(gate) => match fleet_drain.closed_gate.clone() {
                Some(failing) => MaintenanceWait::GateClosed { gate, failing },
                None if next.id == node.id => MaintenanceWait::GateRunning { gate },
                None => MaintenanceWait::Turn,
            },
            Admission::Drop | Admission::Begin => MaintenanceWait::Turn,
        }
    }

    fn step_wait(&self, fleet_drain: &FleetDrain) -> Option<MaintenanceWait> {
        let hook = fleet_drain.options.hook.clone()?;
        if !self.rules.policy.hooks.contains_key(&hook) {
            return Some(MaintenanceWait::Undefined { section: "hooks", name: hook });
        }
        Some(MaintenanceWait::HookRunning { hook })
    }

    pub fn of_rule(&self, name: &Name, node: &Node) -> Option<NodeWaiting> {
        let policy = &self.rules.policy;
        let (wait, fleet_drain) = match rule_standing(self.state, name, policy.rules.get(name)?, node) {
            RuleStanding::Unwanted => return None,
            RuleStanding::Barred(wait) => (wait, None),
            RuleStanding::Wanted => rule_wait(self.state, name, policy, self.now)?,
        };
        // When a node began to match is not stored.
        let since = self.state.rule_mark(node.id, name).map_or(self.now, |mark| mark.ran_at);
        Some(NodeWaiting { node: self.state.named_node(node.id), fleet_drain, wait, since })
    }

    /// `None` unless the fencing hook is going to be run for the node.
    pub fn of_fence(&self, id: NodeId) -> Option<NodeWaiting> {
        let hook = self.rules.policy.fencing.as_ref()?.hook.clone();
        let node: &Arc<Node> = self.state.node(id)?;
        let wait = match decide_fence(self.state, id, &self.rules, self.now) {
            FenceDecision::Nothing { .. } | FenceDecision::Forget => return None,
            FenceDecision::Wait(wait) | FenceDecision::NoteMajority { wait, .. } => wait,
            FenceDecision::Run => match present_failures(self.state, node) {
                Some(failing) => MaintenanceWait::FenceFailed { hook, failing: failing.clone() },
                None => MaintenanceWait::FenceRunning { hook },
            },
        };
        Some(NodeWaiting {
            node: self.state.named_node(id),
            fleet_drain: None,
            wait,
            since: node.status_since,
        })
    }

    /// Adds the state of its node's fence to the causes of each claim.
    pub fn add_fences(&self, chains: &mut [Chain]) {
        for chain in chains {
            self.add_fences(&mut chain.because);
            let node = match &chain.waiter {
                Waiter::Claim(attachment, _) => attachment.site.node,
                Waiter::Host(HostWaiting { wait: HostWait::Fence(name), .. }) => NodeId::named(name),
                Waiter::Host(HostWaiting { wait: HostWait::ClaimRule(wait), .. }) => wait.at.node,
                _ => continue,
            };
            if let Some(fence) = self.of_fence(node) {
                chain.because.insert(0, fence.into());
            }
        }
    }
}

impl From<NodeWaiting> for Chain {
    fn from(waiting: NodeWaiting) -> Self {
        Self { waiter: Waiter::Node(waiting), because: Vec::new() }
    }
}
