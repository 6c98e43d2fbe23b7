//! The engine's metrics as plain values. Gauges are read from the state each time, so none can drift.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use unmoor_actors::{ActorName, ActorStatus, EngineContext, Histogram};
use unmoor_state::{
    explain::{explain_attachment, explain_node},
    model::{ClaimBlocker, Deadline, DrainStatus, Node, NodeStatus, State, Timestamp},
};

use crate::wire::nomad;

/// How many there are with each label.
pub type Counts = BTreeMap<&'static str, usize>;

pub struct Metrics {
    pub nodes_by_status: Counts,
    pub braked_nodes: usize,
    pub drains: DrainMetrics,
    pub claims: ClaimMetrics,
    pub actors: Vec<(ActorName, ActorMetrics)>,
    /// The durations of `[heartbeat]`, by key.
    pub heartbeat_settings: Vec<(&'static str, Duration)>,
    pub is_store_failing: bool,
    pub commit_times: Histogram,
    pub records_by_kind: Vec<(&'static str, usize)>,
    pub blocked_evaluations: usize,
}

pub struct DrainMetrics {
    pub by_state: Counts,
    /// A drain counts once for each reason that it waits for.
    pub waiting_by_reason: Counts,
    pub oldest_age: Duration,
}

pub struct ClaimMetrics {
    pub by_state: Counts,
    pub waiting_by_reason: Counts,
    pub oldest_wait: Duration,
}

pub struct ActorMetrics {
    pub restarts: u64,
    pub passes: u64,
    pub limiter_waits: u64,
    pub resync_found: u64,
    pub keys_set_aside: u64,
    pub dirty_keys: u64,
    pub peak_dirty_keys: u64,
}

impl Metrics {
    pub fn gather(context: &EngineContext, state: &State) -> Self {
        let now = context.clock.now();
        let health = context.health();
        let actors =
            health.actors.iter().map(|(kind, status)| (*kind, actor_metrics(context, *kind, status)));
        let heartbeat = &context.settings().heartbeat;
        Self {
            nodes_by_status: nodes_by_status(state),
            braked_nodes: state.braked_nodes().count(),
            drains: drain_metrics(context, state, now),
            claims: claim_metrics(context, state, now),
            actors: actors.collect(),
            heartbeat_settings: vec![
                ("min_ttl", heartbeat.min_ttl),
                ("ttl_per_node", heartbeat.ttl_per_node),
                ("grace", heartbeat.grace),
                ("failover_ttl", heartbeat.failover_ttl),
            ],
            is_store_failing: health.store_fault.is_some(),
            commit_times: context.store.commit_times(),
            records_by_kind: state.counts().to_vec(),
            blocked_evaluations: state.blocked_evals().count(),
        }
    }
}

/// These labels are reported even when nothing has them.
fn zeroed(labels: &[&'static str]) -> Counts {
    labels.iter().map(|label| (*label, 0)).collect()
}

fn increment(counts: &mut Counts, label: &'static str) {
    *counts.entry(label).or_default() += 1;
}

fn nodes_by_status(state: &State) -> Counts {
    let statuses = [NodeStatus::Initializing, NodeStatus::Ready, NodeStatus::Disconnected, NodeStatus::Down];
    let mut counts = zeroed(&statuses.map(nomad::node_status));
    for node in state.nodes(..) {
        increment(&mut counts, nomad::node_status(node.status));
    }
    counts
}

/// A drain that has ended counts only while its node is ready and still ineligible.
fn drain_state(node: &Node, now: Timestamp) -> Option<&'static str> {
    let last_drain = node.last_drain.as_ref()?;
    if let Some(drain) = node.drain {
        let is_overdue = drain.is_overdue(now) && drain.spec.deadline != Deadline::Now;
        return Some(if is_overdue { "overdue" } else { "draining" });
    }
    if node.status != NodeStatus::Ready || node.eligible {
        return None;
    }
    Some(if last_drain.status == DrainStatus::Complete { "complete" } else { "canceled" })
}

fn drain_wait_reasons(
    context: &EngineContext,
    state: &State,
    node: &Node,
    now: Timestamp,
) -> BTreeSet<&'static str> {
    let rules = |plugin: &str| context.claim_rules(plugin);
    let mut reasons = BTreeSet::new();
    for waiting in explain_node(state, &*context.placer, &rules, node, now) {
        reasons.insert(waiting.wait.code());
    }
    for attachment in state.attachments_on(node.id) {
        for report in explain_attachment(state, attachment, &rules, now) {
            reasons.insert(report.wait.blocker.code());
        }
    }
    reasons
}

fn drain_metrics(context: &EngineContext, state: &State, now: Timestamp) -> DrainMetrics {
    let mut by_state = zeroed(&["draining", "overdue", "complete", "canceled"]);
    for label in state.nodes(..).filter_map(|node| drain_state(node, now)) {
        increment(&mut by_state, label);
    }
    let mut waiting_by_reason = Counts::new();
    let mut oldest_age = Duration::ZERO;
    for node in state.draining_nodes().filter_map(|id| state.node(id)) {
        for reason in drain_wait_reasons(context, state, node, now) {
            increment(&mut waiting_by_reason, reason);
        }
        if let Some(drain) = node.drain {
            oldest_age = oldest_age.max(now.since(drain.started_at));
        }
    }
    DrainMetrics { by_state, waiting_by_reason, oldest_age }
}

fn claim_metrics(context: &EngineContext, state: &State, now: Timestamp) -> ClaimMetrics {
    let mut by_state = zeroed(&["attaching", "taken", "node-detached", "detach-owed"]);
    let mut waiting_by_reason = Counts::new();
    let mut oldest_wait = Duration::ZERO;
    for attachment in state.attachments() {
        for report in explain_attachment(state, attachment, &|plugin| context.claim_rules(plugin), now) {
            increment(&mut by_state, nomad::claim_state(attachment, &report));
            if report.wait.blocker != ClaimBlocker::InUse {
                increment(&mut waiting_by_reason, report.wait.blocker.code());
                oldest_wait = oldest_wait.max(now.since(report.since(state, attachment)));
            }
        }
    }
    ClaimMetrics { by_state, waiting_by_reason, oldest_wait }
}

fn actor_metrics(context: &EngineContext, kind: ActorName, status: &ActorStatus) -> ActorMetrics {
    ActorMetrics {
        restarts: status.restarts,
        passes: status.passes,
        limiter_waits: status.limited,
        resync_found: status.resync_found,
        keys_set_aside: status.set_aside.len() as u64,
        dirty_keys: context.dirty_keys(kind) as u64,
        peak_dirty_keys: status.peak_queue as u64,
    }
}
