//! The engine's metrics as plain values. Gauges are read from the state each time, so none can drift.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use unmoor_actors::EngineContext;
use unmoor_state::{
    explain::{explain_attachment, explain_node},
    model::{ClaimBlocker, Deadline, DrainStatus, Node, NodeStatus, State, Timestamp},
};

use super::{
    ActorStatus, MaintenanceMetrics, ServiceMetrics,
    labels::{claim_state, node_status},
};

/// How many there are with each label.
type Counts = BTreeMap<&'static str, usize>;

/// What `/v1/metrics` shows of the engine. The keys of the maps are its label values.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metrics {
    /// `initializing`, `ready`, `disconnected` and `down`.
    pub nodes_by_status: Counts,
    /// The nodes that the brake holds.
    pub braked_nodes: usize,
    /// Drains, and what they wait for.
    pub drains: DrainMetrics,
    /// Volume claims, and what they wait for.
    pub claims: ClaimMetrics,
    /// Each actor, in the order in which they start.
    pub actors: Vec<ActorStatus>,
    /// Writes are being refused.
    pub is_store_failing: bool,
    /// How long commits to the store have taken, in real time.
    pub commit_times: Histogram,
    /// The records of each kind.
    pub records_by_kind: Counts,
    /// The jobs with allocations that fit on no node.
    pub blocked_evaluations: usize,
    /// The durations of `[heartbeat]`, by key.
    pub heartbeat_settings: BTreeMap<&'static str, Duration>,
    /// The health of services. It is out of date while `awaits_sync` is set.
    pub services: ServiceMetrics,
    /// Fleet drains, rules, hooks, automatic fences and the webhook.
    pub maintenance: MaintenanceMetrics,
    /// A commit hangs, or the engine has given up. `is_store_failing` is set too.
    pub is_store_stalled: bool,
    /// The threads that were left behind in an endless loop.
    pub abandoned_threads: u32,
    /// The engine is attached, and takes no action until its next sync.
    pub awaits_sync: bool,
}

/// The drains in progress, and the ended ones whose node is still ready and ineligible.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DrainMetrics {
    /// `draining`, `overdue`, `complete` and `canceled`.
    pub by_state: Counts,
    /// By reason code. A drain counts once for each reason that it waits for.
    pub waiting_by_reason: Counts,
    /// The age of the oldest drain in progress.
    pub oldest_age: Duration,
}

/// Volume claims, and pending detaches.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClaimMetrics {
    /// Such as `attaching`, `taken` and `detach-owed`.
    pub by_state: Counts,
    /// The claims that are being attached or released, by reason code.
    pub waiting_by_reason: Counts,
    /// How long the oldest waiting claim has waited.
    pub oldest_wait: Duration,
}

/// Durations since the engine started.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Histogram {
    /// How many were at most each bound.
    pub buckets: BTreeMap<Duration, u64>,
    /// How many there were.
    pub count: u64,
    /// Their total.
    pub sum: Duration,
}

impl Metrics {
    /// Names only the jobs whose namespace passes `may_read`.
    pub(crate) fn gather(context: &EngineContext, state: &State, may_read: &dyn Fn(&str) -> bool) -> Self {
        let now = context.clock.now();
        let health = context.health();
        let heartbeat = &context.settings().heartbeat;
        let times = context.store.commit_times();
        Self {
            nodes_by_status: nodes_by_status(state),
            braked_nodes: state.braked_nodes().count(),
            drains: drain_metrics(context, state, now),
            claims: claim_metrics(context, state, now),
            actors: ActorStatus::all(context, state, &health),
            heartbeat_settings: BTreeMap::from([
                ("min_ttl", heartbeat.min_ttl),
                ("ttl_per_node", heartbeat.ttl_per_node),
                ("grace", heartbeat.grace),
                ("failover_ttl", heartbeat.failover_ttl),
            ]),
            is_store_failing: health.store_fault.is_some(),
            commit_times: Histogram { buckets: times.buckets.into(), count: times.count, sum: times.sum },
            records_by_kind: state.counts().into_iter().collect(),
            blocked_evaluations: state.blocked_evals().count(),
            services: ServiceMetrics::gather(context, state, may_read),
            maintenance: MaintenanceMetrics::gather(context, state),
            is_store_stalled: context.store.is_unresponsive(),
            abandoned_threads: health.abandoned_threads,
            awaits_sync: state.awaits_sync(),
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
    let mut counts = zeroed(&statuses.map(node_status));
    for node in state.nodes(..) {
        increment(&mut counts, node_status(node.status));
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
            increment(&mut by_state, claim_state(attachment, &report));
            if report.wait.blocker != ClaimBlocker::InUse {
                increment(&mut waiting_by_reason, report.wait.blocker.code());
                oldest_wait = oldest_wait.max(now.since(report.since(state, attachment)));
            }
        }
    }
    ClaimMetrics { by_state, waiting_by_reason, oldest_wait }
}
