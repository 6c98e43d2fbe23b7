//! Renders metrics in Prometheus's text format.

use std::fmt::Display;

use crate::api::{ActorStatus, Histogram, Metrics};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4";

/// What the HTTP server knows and the engine does not.
pub struct ServerMetrics {
    pub is_leader: bool,
    pub connections: usize,
    pub blocking_queries: usize,
}

pub fn render(metrics: &Metrics, server: &ServerMetrics) -> String {
    let mut page = Page::default();
    render_nodes(&mut page, metrics);
    render_claims(&mut page, metrics);
    render_actors(&mut page, metrics);
    let heartbeat = metrics.heartbeat_settings.iter().map(|(key, duration)| (key, duration.as_secs_f64()));
    page.labelled("heartbeat_seconds", "setting", "The settings of [heartbeat].", heartbeat);
    page.gauge("store_failing", "1 while writes are refused.", u8::from(metrics.is_store_failing));
    page.histogram("commit_seconds", "How long a commit to the store takes.", &metrics.commit_times);
    page.gauge("leader", "1 on the server that leads.", u8::from(server.is_leader));
    page.labelled("records", "kind", "Stored records.", &metrics.records_by_kind);
    page.gauge(
        "blocked_evaluations",
        "Jobs with allocations that fit on no node.",
        metrics.blocked_evaluations,
    );
    page.gauge("http_connections", "Open connections, not counting those of nodes.", server.connections);
    page.gauge("http_blocking_queries", "Blocking queries and event streams.", server.blocking_queries);
    page.0
}

fn render_nodes(page: &mut Page, metrics: &Metrics) {
    page.labelled(
        "nodes",
        "status",
        "Nodes. Those that are down or disconnected are lost.",
        &metrics.nodes_by_status,
    );
    page.gauge("braked_nodes", "Nodes that the brake holds.", metrics.braked_nodes);
    let drains = &metrics.drains;
    page.labelled(
        "drains",
        "state",
        "Drains in progress, and ended ones whose node is still ready and ineligible.",
        &drains.by_state,
    );
    page.labelled(
        "drains_waiting",
        "reason",
        "Drains that wait for that reason, among others.",
        &drains.waiting_by_reason,
    );
    page.gauge(
        "oldest_drain_seconds",
        "The age of the oldest drain in progress.",
        drains.oldest_age.as_secs_f64(),
    );
}

fn render_claims(page: &mut Page, metrics: &Metrics) {
    let claims = &metrics.claims;
    page.labelled("claims", "state", "Volume claims, and pending detaches.", &claims.by_state);
    page.labelled(
        "claims_waiting",
        "reason",
        "Claims that are being attached or released.",
        &claims.waiting_by_reason,
    );
    page.gauge(
        "oldest_claim_wait_seconds",
        "How long the oldest waiting claim has waited.",
        claims.oldest_wait.as_secs_f64(),
    );
}

fn render_actors(page: &mut Page, metrics: &Metrics) {
    let mut by_actor = |name: &str, help: &str, value: fn(&ActorStatus) -> u64| {
        page.labelled(name, "actor", help, metrics.actors.iter().map(|actor| (&actor.name, value(actor))));
    };
    by_actor("actor_restarts_total", "Restarts after a panic, an exit or a missed ping.", |actor| {
        actor.restarts
    });
    by_actor("actor_passes_total", "Passes over dirty keys.", |actor| actor.passes);
    by_actor("limiter_waits_total", "Passes that the limiter held back.", |actor| actor.limiter_waits);
    by_actor("resync_found_total", "Missed wake-ups that the resync found.", |actor| actor.resync_found);
    by_actor("keys_set_aside", "Keys that keep failing.", |actor| actor.set_aside.len() as u64);
    by_actor("dirty_keys", "Keys that wait for a pass.", |actor| actor.dirty_keys as u64);
    by_actor("peak_dirty_keys", "The most keys that have waited at once.", |actor| {
        actor.peak_dirty_keys as u64
    });
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn header(&mut self, name: &str, kind: &str, help: &str) {
        self.0 += &format!("# HELP unmoor_{name} {help}\n# TYPE unmoor_{name} {kind}\n");
    }

    fn gauge(&mut self, name: &str, help: &str, value: impl Display) {
        self.header(name, "gauge", help);
        self.0 += &format!("unmoor_{name} {value}\n");
    }

    /// Label values never come from a user, so they need no escaping.
    fn labelled(
        &mut self,
        name: &str,
        label: &str,
        help: &str,
        values: impl IntoIterator<Item = (impl Display, impl Display)>,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.header(name, kind, help);
        for (key, value) in values {
            self.0 += &format!("unmoor_{name}{{{label}=\"{key}\"}} {value}\n");
        }
    }

    fn histogram(&mut self, name: &str, help: &str, histogram: &Histogram) {
        self.header(name, "histogram", help);
        for (limit, count) in &histogram.buckets {
            self.0 += &format!("unmoor_{name}_bucket{{le=\"{}\"}} {count}\n", limit.as_secs_f64());
        }
        self.0 += &format!("unmoor_{name}_bucket{{le=\"+Inf\"}} {}\n", histogram.count);
        self.0 += &format!("unmoor_{name}_sum {}\n", histogram.sum.as_secs_f64());
        self.0 += &format!("unmoor_{name}_count {}\n", histogram.count);
    }
}
