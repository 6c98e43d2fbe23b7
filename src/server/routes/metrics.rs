//! `/v1/metrics`, in Prometheus's text format. The gauges are read off the state at each request, so none can drift.

use std::collections::{BTreeMap, BTreeSet};

use unmoor_actors::{ActorStatus, EngineContext};
use unmoor_state::{
    explain::{explain_attachment, explain_node},
    model::{ClaimBlocker, Deadline, DrainStatus, NodeStatus, State, Timestamp},
};

use crate::{
    server::{
        reply::{ApiResult, raw},
        request::RequestContext,
    },
    wire::nomad,
};

#[derive(Default)]
struct Page(String);

impl Page {
    fn head(&mut self, name: &str, kind: &str, help: &str) {
        self.0 += &format!("# HELP unmoor_{name} {help}\n# TYPE unmoor_{name} {kind}\n");
    }

    fn one(&mut self, name: &str, help: &str, value: f64) {
        self.head(name, "gauge", help);
        self.0 += &format!("unmoor_{name} {value}\n");
    }

    /// The labels' values are our own words, so they need no escaping.
    fn by<K: ToString, V: std::fmt::Display>(
        &mut self,
        name: &str,
        label: &str,
        help: &str,
        values: impl IntoIterator<Item = (K, V)>,
    ) {
        self.head(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
        for (key, value) in values {
            self.0 += &format!("unmoor_{name}{{{label}=\"{}\"}} {value}\n", key.to_string());
        }
    }
}

/// Counts the words. Those in `always` show even at zero.
fn counted(
    always: &[&'static str],
    words: impl IntoIterator<Item = &'static str>,
) -> BTreeMap<&'static str, usize> {
    let mut counts: BTreeMap<_, _> = always.iter().map(|word| (*word, 0)).collect();
    words.into_iter().for_each(|word| *counts.entry(word).or_default() += 1);
    counts
}

fn oldest(times: impl IntoIterator<Item = Timestamp>, now: Timestamp) -> f64 {
    times.into_iter().min().map_or(0.0, |since| now.since(since).as_secs_f64())
}

fn nodes(page: &mut Page, context: &EngineContext, state: &State, now: Timestamp) {
    let statuses = [NodeStatus::Initializing, NodeStatus::Ready, NodeStatus::Disconnected, NodeStatus::Down]
        .map(nomad::node_status);
    page.by(
        "nodes",
        "status",
        "Nodes. Those that are down or disconnected are lost.",
        counted(&statuses, state.nodes(..).map(|node| nomad::node_status(node.status))),
    );
    page.one("braked_nodes", "Nodes that the brake holds.", state.braked_nodes().count() as f64);
    let states = state.nodes(..).filter_map(|node| match (node.drain, node.last_drain.as_ref()?.status) {
        (Some(drain), _) if drain.is_overdue(now) && drain.spec.deadline != Deadline::Now => Some("overdue"),
        (Some(_), _) => Some("draining"),
        _ if !matches!(node.status, NodeStatus::Ready) || node.eligible => None,
        (None, DrainStatus::Complete) => Some("complete"),
        (None, _) => Some("canceled"),
    });
    let help = "Drains under way, and ended ones whose node is still ready and ineligible.";
    page.by("drains", "state", help, counted(&["draining", "overdue", "complete", "canceled"], states));
    let (draining, rules) = (
        || state.draining_nodes().filter_map(|id| state.node(id)),
        |plugin: &str| context.claim_rules(plugin),
    );
    let reasons = draining().flat_map(|node| {
        let allocs = explain_node(state, &*context.placer, &rules, node, now)
            .into_iter()
            .map(|waiting| waiting.wait.code());
        let claims = state
            .attachments_on(node.id)
            .flat_map(|it| explain_attachment(state, it, &rules, now))
            .map(|it| it.wait.blocker.code());
        allocs.chain(claims).collect::<BTreeSet<_>>()
    });
    page.by(
        "drains_waiting",
        "reason",
        "Drains that wait for that reason, among others.",
        counted(&[], reasons),
    );
    page.one(
        "oldest_drain_seconds",
        "The age of the oldest drain under way.",
        oldest(draining().filter_map(|node| Some(node.drain?.started_at)), now),
    );
}

fn claims(page: &mut Page, context: &EngineContext, state: &State, now: Timestamp) {
    let (mut states, mut reasons, mut times) = (Vec::new(), Vec::new(), Vec::new());
    for attachment in state.attachments() {
        for report in explain_attachment(state, attachment, &|plugin| context.claim_rules(plugin), now) {
            states.push(nomad::claim_state(attachment, &report));
            if report.wait.blocker != ClaimBlocker::InUse {
                reasons.push(report.wait.blocker.code());
                times.push(report.since(state, attachment));
            }
        }
    }
    page.by(
        "claims",
        "state",
        "Volume claims, and detaches that are owed.",
        counted(&["attaching", "taken", "node-detached", "detach-owed"], states),
    );
    page.by("claims_waiting", "reason", "Those that are being attached or released.", counted(&[], reasons));
    page.one(
        "oldest_claim_wait_seconds",
        "How long the oldest of those has been waiting.",
        oldest(times, now),
    );
}

fn engine(page: &mut Page, context: &EngineContext) {
    let health = context.health();
    let each = |pick: fn(&ActorStatus) -> u64| {
        health.actors.iter().map(move |(role, status)| (role, pick(status) as usize))
    };
    page.by(
        "actor_restarts_total",
        "actor",
        "Restarts after a panic, an exit or a missed ping.",
        each(|it| it.restarts),
    );
    page.by("actor_passes_total", "actor", "Passes over dirty keys.", each(|it| it.passes));
    page.by("limiter_waits_total", "actor", "Passes that the limiter held back.", each(|it| it.limited));
    page.by(
        "resync_found_total",
        "actor",
        "Missed wake-ups that the resync found.",
        each(|it| it.resync_found),
    );
    page.by("keys_set_aside", "actor", "Keys that keep failing.", each(|it| it.set_aside.len() as u64));
    page.by(
        "dirty_keys",
        "actor",
        "Keys that wait for a pass.",
        health.actors.keys().map(|role| (role, context.dirty_keys(*role))),
    );
    page.by(
        "peak_dirty_keys",
        "actor",
        "The most keys that have waited at once.",
        each(|it| it.peak_queue as u64),
    );
    let beats = &context.settings().heartbeat;
    let settings = [
        ("min_ttl", beats.min_ttl),
        ("ttl_per_node", beats.ttl_per_node),
        ("grace", beats.grace),
        ("failover_ttl", beats.failover_ttl),
    ];
    page.by(
        "heartbeat_seconds",
        "setting",
        "The settings of [heartbeat].",
        settings.map(|(key, span)| (key, span.as_secs_f64())),
    );
    page.one("store_failing", "1 while writes are refused.", f64::from(health.store_fault.is_some()));
    let times = context.store.commit_times();
    page.head("commit_seconds", "histogram", "How long the store takes over a commit.");
    let buckets = times.buckets.iter().map(|(limit, count)| (limit.as_secs_f64().to_string(), *count));
    for (limit, count) in buckets.chain([("+Inf".into(), times.count)]) {
        page.0 += &format!("unmoor_commit_seconds_bucket{{le=\"{limit}\"}} {count}\n");
    }
    page.0 += &format!(
        "unmoor_commit_seconds_sum {}\nunmoor_commit_seconds_count {}\n",
        times.sum.as_secs_f64(),
        times.count
    );
}

pub async fn show(request: RequestContext) -> ApiResult {
    let (mut page, context, state, usage) =
        (Page::default(), request.context(), request.state(), &request.api.usage);
    nodes(&mut page, context, &state, context.clock.now());
    claims(&mut page, context, &state, context.clock.now());
    engine(&mut page, context);
    page.one("leader", "1 on the server that leads.", f64::from(request.api.post.is_current(&request.seat)));
    page.by("records", "kind", "Stored records.", state.counts());
    page.one(
        "blocked_evaluations",
        "Jobs with copies that fit nowhere.",
        state.blocked_evals().count() as f64,
    );
    page.one(
        "http_connections",
        "Open connections, not counting those of nodes.",
        usage.operator_connections.in_use() as f64,
    );
    page.one(
        "http_blocking_queries",
        "Blocking queries and event streams.",
        usage.blocking_queries.in_use() as f64,
    );
    Ok(raw("text/plain; version=0.0.4", page.0.into_bytes(), state.index()))
}
