//! Renders metrics in Prometheus's text format.

use std::fmt::Display;

use unmoor_state::model::Index;

use super::reply::{ApiResult, raw};
use crate::api::{ActorStatus, GroupHealth, Histogram, MaintenanceMetrics, Metrics, ServiceMetrics};

const CONTENT_TYPE: &str = "text/plain; version=0.0.4";
const VIEW_CURRENT: &str = "1 while what this server says of the cluster is up to date.";
const FEED_LOST: &str = "1 while an attached server cannot follow its scheduler.";

/// What the server knows and its engine does not.
pub struct ServerMetrics {
    pub is_leader: bool,
    pub knows_a_leader: bool,
    /// Whether alerts may go by what this server says of the cluster.
    pub is_view_current: bool,
    pub is_feed_lost: bool,
    pub http: Option<HttpMetrics>,
}

pub struct HttpMetrics {
    pub connections: usize,
    pub blocking_queries: usize,
}

pub fn reply(page: String, index: Index) -> ApiResult {
    Ok(raw(CONTENT_TYPE, page.into_bytes(), index))
}

/// For a server that can say nothing else.
#[cfg(feature = "cli")]
pub fn render_lost_feed() -> String {
    let mut page = Page::default();
    page.gauge("view_current", VIEW_CURRENT, 0);
    page.gauge("feed_lost", FEED_LOST, 1);
    page.0
}

pub fn render(metrics: &Metrics, server: &ServerMetrics) -> String {
    let mut page = Page::default();
    render_services(&mut page, &metrics.services);
    render_nodes(&mut page, metrics);
    render_claims(&mut page, metrics);
    render_maintenance(&mut page, &metrics.maintenance);
    render_actors(&mut page, metrics);
    render_server(&mut page, server);
    let heartbeat = metrics.heartbeat_settings.iter().map(|(key, duration)| (key, duration.as_secs_f64()));
    page.labelled("heartbeat_seconds", "setting", "The settings of [heartbeat].", heartbeat);
    page.gauge("store_failing", "1 while writes are refused.", u8::from(metrics.is_store_failing));
    page.gauge(
        "store_stalled",
        "1 while a commit hangs, or once the engine has given up.",
        u8::from(metrics.is_store_stalled),
    );
    page.histogram("commit_seconds", "How long a commit to the store takes.", &metrics.commit_times);
    page.labelled("records", "kind", "Stored records.", &metrics.records_by_kind);
    page.gauge(
        "blocked_evaluations",
        "Jobs with allocations that fit on no node.",
        metrics.blocked_evaluations,
    );
    page.0
}

fn render_server(page: &mut Page, server: &ServerMetrics) {
    page.gauge("leader", "1 on the server that leads.", u8::from(server.is_leader));
    page.gauge(
        "has_leader",
        "1 while this server leads, or knows who does.",
        u8::from(server.knows_a_leader),
    );
    page.gauge("view_current", VIEW_CURRENT, u8::from(server.is_view_current));
    page.gauge("feed_lost", FEED_LOST, u8::from(server.is_feed_lost));
    if let Some(http) = &server.http {
        page.gauge("http_connections", "Open connections, not counting those of nodes.", http.connections);
        page.gauge("http_blocking_queries", "Blocking queries and event streams.", http.blocking_queries);
    }
}

fn render_services(page: &mut Page, services: &ServiceMetrics) {
    page.labelled("service_groups", "state", "The groups of all services.", &services.groups_by_state);
    let mut by_group = |name: &str, help: &str, value: fn(&GroupHealth) -> u32| {
        page.header(name, "gauge", help);
        for group in &services.short_groups {
            // Not `job`, which Prometheus keeps for the scrape's own name.
            let labels =
                [("namespace", &*group.namespace), ("job_id", &group.job), ("task_group", &group.group)];
            page.series(name, &labels, value(group));
        }
    };
    by_group("group_healthy", "Healthy allocations of a group that is short of them.", |group| group.healthy);
    by_group("group_desired", "The count of a group that is short of it.", |group| group.count);
    by_group("group_floor", "The floor of a group that is short of its count.", |group| group.floor);
}

fn render_maintenance(page: &mut Page, maintenance: &MaintenanceMetrics) {
    page.labelled(
        "fleet_drains",
        "state",
        "Fleet drains that have not ended.",
        &maintenance.fleet_drains_by_state,
    );
    let paused = maintenance.paused_fleet_drains.iter().map(|id| (id, 1));
    page.labelled("fleet_drain_paused", "fleet_drain", "1 for each paused fleet drain.", paused);
    let held = maintenance.held_rules.iter().map(|rule| (rule, 1));
    page.labelled("rule_held", "rule", "1 for each rule that a cancelled fleet drain holds.", held);
    page.header("hook_failing", "gauge", "The nodes that a failure of the hook holds up.");
    let by_purpose = [
        ("step", &maintenance.failing_steps),
        ("gate", &maintenance.failing_gates),
        ("fence", &maintenance.failing_fences),
    ];
    for (purpose, hooks) in by_purpose {
        for (hook, nodes) in hooks {
            page.series("hook_failing", &[("hook", hook), ("purpose", purpose)], nodes);
        }
    }
    page.labelled(
        "fences_waiting",
        "reason",
        "Lost nodes that are yet to be fenced.",
        &maintenance.fences_by_reason,
    );
    page.gauge(
        "webhook_failing",
        "1 while the webhook does not take its messages.",
        u8::from(maintenance.is_webhook_failing),
    );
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
    page.gauge(
        "abandoned_threads",
        "Threads that were left behind in an endless loop.",
        metrics.abandoned_threads,
    );
    let mut by_actor = |name: &str, help: &str, value: fn(&ActorStatus) -> u64| {
        page.labelled(name, "actor", help, metrics.actors.iter().map(|actor| (&actor.name, value(actor))));
    };
    by_actor("actor_running", "1 while the actor runs. Followers run none.", |actor| actor.is_running.into());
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

/// The format has these three escapes, and refuses any other.
fn escaped(label_value: &str) -> String {
    label_value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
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

    fn series(&mut self, name: &str, labels: &[(&str, &str)], value: impl Display) {
        let labels: Vec<String> =
            labels.iter().map(|(label, text)| format!("{label}=\"{}\"", escaped(text))).collect();
        self.0 += &format!("unmoor_{name}{{{}}} {value}\n", labels.join(","));
    }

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
            self.series(name, &[(label, &key.to_string())], value);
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
