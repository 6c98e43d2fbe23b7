//! `/v1/metrics` of an attached server, with Nomad's names for the services.

use std::time::Duration;

use axum::extract::{FromRequest, Request, State};
use tokio::time::timeout;

use super::{
    Call, Service,
    attachment::{Role, Running},
};
use crate::{
    api::{Error, ErrorKind, GroupHealth, ServiceMetrics},
    nomad::{
        cluster::{Kind, View},
        variables::Lead,
    },
    server::{
        ApiResult,
        prometheus::{self, ServerMetrics},
    },
};

/// Well within the 10 s that Prometheus waits by default.
const PATIENCE_IN_OUTAGE: Duration = Duration::from_secs(3);

/// Only Nomad can check a token. While it is away, the reply says just that, as `/v1/agent/health` does with no token.
pub async fn show(State(service): State<Service>, request: Request) -> ApiResult {
    let page = full_page(&service, request);
    if service.attachment.cluster.outage().is_none() {
        return prometheus::reply(page.await?, 1);
    }
    let page = match timeout(PATIENCE_IN_OUTAGE, page).await {
        Ok(Ok(page)) => page,
        Ok(Err(error)) if error.kind() == ErrorKind::Denied => return Err(error),
        Ok(Err(_)) | Err(_) => prometheus::render_lost_feed(),
    };
    prometheus::reply(page, 1)
}

async fn full_page(service: &Service, request: Request) -> Result<String, Error> {
    // This refuses a caller who may not read every namespace, so all names may be shown.
    let call = Call::from_request(request, service).await?;
    let running = call.attachment.reader().await?;
    let mut metrics = running.engine.metrics();
    metrics.services = ServiceMetrics::of(call.cluster().read(service_groups), &|_| true);
    let is_feed_lost = metrics.awaits_sync || call.cluster().outage().is_some();
    let server = ServerMetrics {
        is_leader: matches!(running.role, Role::Leader(_)),
        knows_a_leader: knows_a_leader(&running),
        // Every server follows Nomad itself, and a command may hold the lead for hours.
        is_view_current: !is_feed_lost,
        is_feed_lost,
        http: None,
    };
    Ok(prometheus::render(&metrics, &server))
}

/// An idle leader writes nothing, and is replaced as soon as there is something to do.
fn knows_a_leader(running: &Running) -> bool {
    match &running.role {
        Role::Leader(_) => true,
        Role::Reader(stored) => stored.lead() == Lead::Idle || !stored.is_unattended(),
    }
}

fn service_groups(view: &View) -> Vec<GroupHealth> {
    let mut groups = Vec::new();
    for (key, job) in &view.jobs {
        if job.kind() != Kind::Service || job.seen.stop {
            continue;
        }
        for group in job.groups() {
            let count = view.own_count(key, group);
            groups.push(GroupHealth {
                namespace: key.namespace.to_string(),
                job: key.id.to_string(),
                group: group.name.clone(),
                healthy: view.healthy_count(key, &group.name),
                count,
                floor: count.saturating_sub(group.max_parallel()),
            });
        }
    }
    groups
}
