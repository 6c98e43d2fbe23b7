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

use super::{
    census::{Census, is_off, silent_since},
    policy::{FencingPolicy, MaintenancePolicy},
};
use crate::{
    liveness::lost_nodes,
    model::{
        Applied, AuditInfo, Failing, FenceAttempt, FleetPhase, HistoryEvent, HookOutcome, HookPurpose,
        HookRun, HostLiveness, Key, MaintenanceWait, Node, NodeId, NodeStatus, OperatorOverride, Record,
        Refusal, State, Timestamp, Txn,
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
    /// The fence waits, and the datacenter's size must be stored before its silent nodes are collected.
    NoteMajority {
        wait: MaintenanceWait,
        datacenter_size: usize,
    },
    Wait(MaintenanceWait),
    Run,
}

pub fn decide_fence(state: &State, id: NodeId, rules: &FenceRules, now: Timestamp) -> FenceDecision {
    if let Some(fencing) = &rules.policy.fencing
        && let Some(node) = state.node(id).filter(|node| needs_fence(state, node))
    {
        let census = Census::around(state, node);
        let Some(wait) = why_not_yet(state, node, census, fencing, rules, now) else {
            return FenceDecision::Run;
        };
        let noted_size = state.fence_attempt(id).map_or(0, |attempt| attempt.datacenter_size);
        if census.is_mostly_silent() && noted_size < census.size {
            return FenceDecision::NoteMajority { wait, datacenter_size: census.size };
        }
        return FenceDecision::Wait(wait);
    }
    if is_about_to_be_lost_again(state, id) {
        return FenceDecision::Nothing { counts_until: None };
    }
    match state.fence_attempt(id).map(|attempt| attempt.began_at + HOUR) {
        Some(counts_until) if counts_until <= now => FenceDecision::Forget,
        counts_until => FenceDecision::Nothing { counts_until },
    }
}

/// An attached engine that has just started has yet to mark a host's dead node down.
fn is_about_to_be_lost_again(state: &State, id: NodeId) -> bool {
    let is_reported_down = |node: &Node| node.host.is_some_and(|host| host.liveness == HostLiveness::Down);
    state.awaits_sync()
        || state.node(id).is_some_and(|node| node.status != NodeStatus::Down && is_reported_down(node))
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

/// Whether the node has a claim that keeps a volume from other nodes, and that no fence covers yet.
pub fn holds_exclusive_claim(state: &State, node: NodeId) -> bool {
    state.claims_on(node).any(|(attachment, _, claim)| {
        let is_covered = claim.operator_override == Some(OperatorOverride::Off);
        let is_shared = claim.host.as_ref().is_some_and(|host| host.is_shared);
        attachment.modes.access.excludes(claim.writes) && !is_shared && !is_covered
    })
}

fn why_not_yet(
    state: &State,
    node: &Node,
    census: Census,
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
    let until = earliest_fence(state, node, fencing, rules);
    if now < until {
        return Some(MaintenanceWait::FenceDelay { until });
    }
    if census.is_mostly_silent() {
        return Some(MaintenanceWait::FenceMajority { silent: census.silent, heard: census.heard });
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

fn earliest_fence(state: &State, node: &Node, fencing: &FencingPolicy, rules: &FenceRules) -> Timestamp {
    if rules.policy.is_run_elsewhere {
        // This is only shown, as an estimate of when the other process acts.
        return silent_since(state, node) + fencing.after + rules.heartbeat_ttl;
    }
    // A new leader has yet to learn whether this node is back, and which others are silent.
    let known_since = if node.status_since < rules.leader_since {
        rules.leader_since + rules.failover_ttl
    } else {
        node.status_since
    };
    known_since.max(node.status_since + fencing.after) + rules.heartbeat_ttl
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
    let since = silent_since(state, node);
    state.fence_attempt(node.id).filter(|attempt| since <= attempt.began_at)?.failing.as_ref()
}

/// Stores the attempt, and so counts it, before the hook runs.
pub(super) fn begin(txn: &mut Txn<'_>, id: NodeId, rules: &FenceRules) -> Applied {
    if decide_fence(txn, id, rules, txn.now) != FenceDecision::Run {
        return Err(Refusal::Stale("no fence is due".into()));
    }
    let failing = present_failures(txn, &txn.node_to_edit(id)?).cloned();
    txn.put(Record::FenceAttempt(
        FenceAttempt { node: id, began_at: txn.now, is_running: true, failing, datacenter_size: 0 }.into(),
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
    txn.put(Record::FenceAttempt(
        FenceAttempt { node: id, began_at, is_running: false, failing, ..*attempt }.into(),
    ));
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

/// Carries out the decisions that run no hook.
pub(super) fn advance(txn: &mut Txn<'_>, id: NodeId, rules: &FenceRules) -> Applied {
    match decide_fence(txn, id, rules, txn.now) {
        FenceDecision::Forget => txn.delete(&Key::FenceAttempt(id)),
        FenceDecision::NoteMajority { datacenter_size, .. } => {
            let none = FenceAttempt {
                node: id,
                began_at: Timestamp::EPOCH,
                is_running: false,
                failing: None,
                datacenter_size,
            };
            let last = txn.fence_attempt(id).map_or(none, |attempt| FenceAttempt::clone(attempt));
            txn.put(Record::FenceAttempt(FenceAttempt { datacenter_size, ..last }.into()));
        }
        FenceDecision::Nothing { .. } | FenceDecision::Wait(_) | FenceDecision::Run => {}
    }
    Ok(Vec::new())
}
