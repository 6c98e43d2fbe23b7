//! When the fencing hook is run, and when its success declares a machine off.
//!
//! The hook is run for a node that is down and holds a single-writer claim, unless:
//!
//! 1. a fleet drain's step has taken the node down;
//! 2. the brake holds any node of its datacenter;
//! 3. the node went down less than one heartbeat TTL ago, so that others cut off with it may not show yet;
//! 4. more nodes of its datacenter are silent than are heard, since then it is the server that is cut off;
//! 5. the hook has been run for `max_per_hour` other machines in the last hour, whatever came of that;
//! 6. its last run for this node failed a moment ago.

use std::{sync::Arc, time::Duration};

use super::policy::{FencingPolicy, MaintenancePolicy};
use crate::{
    liveness::lost_nodes,
    model::{
        Applied, AuditInfo, Failing, FenceAttempt, FleetPhase, HistoryEvent, HookOutcome, HookPurpose,
        HookRun, HostLiveness, Key, MaintenanceWait, Node, NodeEventKind, NodeId, NodeStatus,
        OperatorOverride, Record, Refusal, State, Timestamp, Txn,
    },
};

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug)]
pub struct FenceRules {
    pub policy: Arc<MaintenancePolicy>,
    pub heartbeat_ttl: Duration,
    /// When this server began to lead, and how long nodes have to find it.
    pub leader_since: Timestamp,
    pub failover_ttl: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FenceDecision {
    /// No fence is needed. The node's last attempt counts toward the limit until then.
    Nothing {
        counts_until: Option<Timestamp>,
    },
    /// The node's last attempt no longer counts.
    Forget,
    Wait(MaintenanceWait),
    Run,
}

pub fn decide_fence(state: &State, id: NodeId, rules: &FenceRules, now: Timestamp) -> FenceDecision {
    if let Some(fencing) = &rules.policy.fencing
        && let Some(node) = state.node(id).filter(|node| needs_fence(state, node))
    {
        return why_not_yet(state, node, fencing, rules, now).map_or(FenceDecision::Run, FenceDecision::Wait);
    }
    match state.fence_attempt(id).map(|attempt| attempt.began_at + HOUR) {
        Some(counts_until) if counts_until <= now => FenceDecision::Forget,
        counts_until => FenceDecision::Nothing { counts_until },
    }
}

fn needs_fence(state: &State, node: &Node) -> bool {
    if node.status != NodeStatus::Down || is_off(node) {
        return false;
    }
    if state.awaits_sync() || state.may_have_older_servers() {
        return false;
    }
    holds_exclusive_claim(state, node.id)
}

fn is_off(node: &Node) -> bool {
    node.fenced || node.host.is_some_and(|host| host.liveness == HostLiveness::Off)
}

/// Whether the node has a claim that keeps a volume from other nodes, and that no fence covers yet.
pub fn holds_exclusive_claim(state: &State, node: NodeId) -> bool {
    state.claims_on(node).any(|(attachment, _, claim)| {
        let is_covered = claim.operator_override == Some(OperatorOverride::Off);
        attachment.modes.access.excludes(claim.writes) && !is_covered
    })
}

fn why_not_yet(
    state: &State,
    node: &Node,
    fencing: &FencingPolicy,
    rules: &FenceRules,
    now: Timestamp,
) -> Option<MaintenanceWait> {
    if is_in_step(state, node) {
        return Some(MaintenanceWait::FenceInStep);
    }
    if state.braked_nodes().any(|braked| braked.profile.datacenter == node.profile.datacenter) {
        return Some(MaintenanceWait::FenceBrake);
    }
    let until = earliest_fence(node, fencing, rules);
    if now < until {
        return Some(MaintenanceWait::FenceDelay { until });
    }
    let (silent, heard) = count_datacenter(state, node);
    if silent > heard {
        return Some(MaintenanceWait::FenceMajority { silent, heard });
    }
    if let Some(until) = limit_reached_until(state, node.id, fencing, now) {
        return Some(MaintenanceWait::FenceLimit { limit: fencing.max_per_hour, until });
    }
    let failing = present_failures(state, node).filter(|failing| now < failing.retry_at)?;
    Some(MaintenanceWait::FenceFailed { hook: fencing.hook.clone(), failing: failing.clone() })
}

fn is_in_step(state: &State, node: &Node) -> bool {
    let phase = node.fleet_member.map(|member| member.phase);
    state.fleet_drain_holding(node).is_some()
        && matches!(phase, Some(FleetPhase::InStep | FleetPhase::Returning))
}

fn earliest_fence(node: &Node, fencing: &FencingPolicy, rules: &FenceRules) -> Timestamp {
    // A new leader has yet to learn whether this node is back, and which others are silent.
    let known_since = if node.status_since < rules.leader_since {
        rules.leader_since + rules.failover_ttl
    } else {
        node.status_since
    };
    known_since.max(node.status_since + fencing.after) + rules.heartbeat_ttl
}

/// How many nodes of the datacenter are silent for no known reason, and how many are heard.
fn count_datacenter(state: &State, node: &Node) -> (usize, usize) {
    let datacenter = &node.profile.datacenter;
    let mut silent = 0;
    let mut heard = state.members_of(datacenter);
    for other in state.silent_nodes().filter(|other| other.profile.datacenter == *datacenter) {
        if other.status == NodeStatus::Disconnected {
            heard = heard.saturating_sub(1);
        }
        let has_left = is_off(other) || was_drained_before_its_silence(other);
        let is_long_gone = other.status_since + HOUR < node.status_since;
        if other.id == node.id || !(has_left || is_long_gone) {
            silent += 1;
        }
    }
    (silent, heard)
}

/// A drain explains only a silence that came after it. A node that was cut off and then drained is still cut off.
fn was_drained_before_its_silence(node: &Node) -> bool {
    let Some(last_drain) = &node.last_drain else { return false };
    let missed =
        node.events.iter().rfind(|event| matches!(event.what, NodeEventKind::HeartbeatMissed { .. }));
    // Its status changes once more when the brake lets go of it.
    let silent_since = missed.map_or(node.status_since, |event| event.at);
    node.is_drained() && last_drain.updated_at <= silent_since
}

fn limit_reached_until(
    state: &State,
    node: NodeId,
    fencing: &FencingPolicy,
    now: Timestamp,
) -> Option<Timestamp> {
    let others = state.fence_attempts().filter(|attempt| attempt.node != node);
    let counting: Vec<Timestamp> =
        others.map(|attempt| attempt.began_at + HOUR).filter(|end| now < *end).collect();
    if counting.len() < fencing.max_per_hour as usize {
        return None;
    }
    counting.into_iter().min()
}

/// Failures from an earlier loss of the node do not count.
pub(crate) fn present_failures<'s>(state: &'s State, node: &Node) -> Option<&'s Failing> {
    state.fence_attempt(node.id).filter(|attempt| node.status_since <= attempt.began_at)?.failing.as_ref()
}

/// Stores the attempt, and so counts it, before the hook runs.
pub(super) fn begin(txn: &mut Txn<'_>, id: NodeId, rules: &FenceRules) -> Applied {
    if decide_fence(txn, id, rules, txn.now) != FenceDecision::Run {
        return Err(Refusal::Stale("no fence is due".into()));
    }
    let failing = present_failures(txn, &txn.node_to_edit(id)?).cloned();
    txn.put(Record::FenceAttempt(
        FenceAttempt { node: id, began_at: txn.now, is_running: true, failing }.into(),
    ));
    Ok(Vec::new())
}

pub(super) fn end(
    txn: &mut Txn<'_>,
    id: NodeId,
    began_at: Timestamp,
    outcome: &HookOutcome,
    fencing: &FencingPolicy,
) -> Applied {
    let is_this_run = |attempt: &&Arc<FenceAttempt>| attempt.is_running && attempt.began_at == began_at;
    let Some(attempt) = txn.fence_attempt(id).filter(is_this_run).cloned() else {
        return Err(Refusal::Stale("that run of the fencing hook is over".into()));
    };
    let hook = fencing.hook.clone();
    let failing = outcome
        .failure
        .as_ref()
        .map(|why| fencing.retry.after_failure(attempt.failing.as_ref(), why, txn.now));
    txn.put(Record::FenceAttempt(FenceAttempt { node: id, began_at, is_running: false, failing }.into()));
    txn.put_hook_run(HookRun {
        node: txn.named_node(id),
        purpose: HookPurpose::Fence,
        hook: hook.clone(),
        fleet_drain: None,
        ended_at: txn.now,
        outcome: outcome.clone(),
    });
    let reason = "it was lost, and held a single-writer claim";
    txn.audit = Some(AuditInfo { by: format!("hook {hook}"), reason: reason.into() });
    if let Some(why) = &outcome.failure {
        if attempt.failing.is_none() {
            txn.record_event(HistoryEvent::FenceFailed { hook, why: why.clone() }, &[id], None);
        }
        return Ok(Vec::new());
    }
    // A node that has been heard meanwhile may have started again, and taken new claims. If it is in fact off, it is
    // lost once more, and the hook runs once more.
    if !has_stayed_down(txn, id, began_at) {
        return Ok(Vec::new());
    }
    lost_nodes::fence(txn, id, &format!("hook {hook} has powered it off"))
}

fn has_stayed_down(state: &State, id: NodeId, since: Timestamp) -> bool {
    if let Some(feed) = state.host_feed()
        && feed.synced_at.is_none_or(|synced_at| since < synced_at)
    {
        return false;
    }
    state.node(id).is_some_and(|node| node.status == NodeStatus::Down && node.status_since <= since)
}

pub(super) fn forget(txn: &mut Txn<'_>, id: NodeId, rules: &FenceRules) -> Applied {
    if decide_fence(txn, id, rules, txn.now) == FenceDecision::Forget {
        txn.delete(&Key::FenceAttempt(id));
    }
    Ok(Vec::new())
}
