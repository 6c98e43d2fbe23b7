//! A real server, reached over the node protocol and the operator's API.
//!
//! A run has a namespace of its own. Its nodes, datacenters and plugin are named after that, its jobs
//! run only there, and its nodes take no other namespace's work.

use std::{cell::RefCell, time::Duration};

use reqwest::{Method, RequestBuilder, StatusCode};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::{Value, json};
use tokio::{sync::Semaphore, time::Instant};
use tokio_util::sync::CancellationToken;
use unmoor_actors::Contact;
use unmoor_state::{
    drain::FleetControl,
    liveness::AllocUpdate,
    model::{
        AllocId, Answer, CallId, CallKind, DrainStatus, FleetDrainId, Index, NodeId, NodeStatus, Profile,
        StopReason, VolumeKey, VolumeSpec, nanos,
    },
};
use uuid::Uuid;

use super::{
    metrics::Metrics,
    server_api::{
        Assignment, PluginCall, Reply, Request, RequestError, STEP_RUNNER, ServerApi, ServerMetrics,
    },
};
use crate::{
    api::{FleetDrain, Step, VolumeMode},
    client::{Client, ClientError},
    wire::{
        nomad,
        protocol::{ClaimRequest, DispatchedCall, HeartbeatReply, JOIN_HEADER, PluginReport, Registration},
    },
};

/// Requests that do not block share this many connections.
pub const SHORT_REQUESTS: usize = 256;
const OVERRIDE_BUDGETS: &str = "override_budgets";
const POLL_WAIT: &str = "4m";
const POLL_TIMEOUT: Duration = Duration::from_secs(270);

pub struct Remote {
    pub operator: Client,
    pub namespace: String,
    /// Why the run cannot go on, once `has_broken` is cancelled.
    pub abort_reason: RefCell<Option<String>>,
    pub is_aborted: CancellationToken,
    nodes: Client,
    secret: String,
    join_token: Option<String>,
    permits: Semaphore,
}

/// As much of an assignment as a simulated node needs.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedAlloc {
    #[serde(rename = "ID")]
    id: AllocId,
    #[serde(rename = "JobID")]
    job: String,
    stop_reason: Option<StopReason>,
    spec: Option<ListedSpec>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedSpec {
    index: u32,
    after: Option<AllocId>,
}

impl Remote {
    pub fn new(operator: Client, namespace: String, join_token: Option<String>) -> Self {
        let secret = Uuid::new_v4().to_string();
        Self {
            nodes: operator.with_token(secret.clone()),
            operator,
            namespace,
            abort_reason: RefCell::default(),
            is_aborted: CancellationToken::new(),
            secret,
            join_token,
            permits: Semaphore::new(SHORT_REQUESTS),
        }
    }

    pub fn abort(&self, why: String) {
        self.abort_reason.borrow_mut().get_or_insert(why);
        self.is_aborted.cancel();
    }

    fn prefixed(&self, name: &str) -> String {
        format!("{}-{name}", self.namespace)
    }

    fn of_node(&self, method: Method, node: NodeId, action: &[&str]) -> RequestBuilder {
        self.nodes.request(method, &[&["unmoor", "node", &node.to_string()], action].concat())
    }

    fn put(&self, path: &[&str], body: Value) -> RequestBuilder {
        self.operator.request(Method::PUT, path).query(&[("namespace", &self.namespace)]).json(&body)
    }

    async fn exchange<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
    ) -> Result<(T, Index), RequestError> {
        self.operator.send(request).await.map_err(|error| match (error.status(), &error) {
            (Some(StatusCode::NOT_FOUND | StatusCode::CONFLICT), _) => RequestError::Refused,
            (Some(StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE), _)
            | (_, ClientError::Unreachable { .. }) => RequestError::Unanswered,
            _ => {
                self.abort(error.to_string());
                RequestError::Unanswered
            }
        })
    }

    async fn send<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, RequestError> {
        let _permit = self.permits.acquire().await;
        Ok(self.exchange(request).await?.0)
    }

    async fn poll<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
        index: Index,
    ) -> Result<(T, Index), RequestError> {
        self.exchange(
            request.query(&[("index", &*index.to_string()), ("wait", POLL_WAIT)]).timeout(POLL_TIMEOUT),
        )
        .await
    }

    fn send_ignoring_reply(&self, request: RequestBuilder) -> Reply<'_, ()> {
        Box::pin(async move { self.send(request).await.map(|IgnoredAny| ()) })
    }

    fn contact(&self, request: RequestBuilder) -> Reply<'_, Contact> {
        Box::pin(async move {
            let reply: HeartbeatReply = self.send(request).await?;
            let must_report = reply.status == nomad::node_status(NodeStatus::Initializing);
            let status = if must_report { NodeStatus::Initializing } else { NodeStatus::Ready };
            Ok(Contact { ttl: reply.heartbeat_ttl.get(), status })
        })
    }

    fn step(&self, fleet_drain: FleetDrainId, node: NodeId, step: Step) -> RequestBuilder {
        let path = ["unmoor", "fleet", &fleet_drain.to_string(), "step", &node.to_string()];
        self.put(&path, json!({ "Step": step, "Runner": STEP_RUNNER }))
    }

    fn volume(&self, (key, spec): &(VolumeKey, VolumeSpec)) -> Value {
        let modes: Vec<VolumeMode> = spec.capabilities.iter().copied().map(VolumeMode::of).collect();
        json!({ "ID": key.id, "ExternalID": spec.external_id, "PluginID": self.namespace, "RequestedCapabilities": modes })
    }
}

fn call(handed: DispatchedCall) -> Option<PluginCall> {
    let kind = match handed.call.kind {
        crate::api::CallKind::ControllerPublish => CallKind::Publish,
        crate::api::CallKind::ControllerUnpublish => CallKind::Unpublish,
        crate::api::CallKind::ControllerLocate => CallKind::Locate,
        crate::api::CallKind::NodeUnpublish => CallKind::Unmount(handed.call.alloc_id.parse().ok()?),
        _ => CallKind::Validate,
    };
    Some(PluginCall {
        id: handed.id,
        kind,
        external_id: handed.call.external_id,
        external_node: handed.call.external_node_id,
        deadline: Instant::now().checked_add(handed.call.timeout)?,
    })
}

impl ServerApi for Remote {
    fn register(&self, node: NodeId, profile: Profile) -> Reply<'_, Contact> {
        let plugin = |instance| PluginReport { id: self.namespace.clone(), ..PluginReport::of(instance) };
        let body = Registration {
            name: self.prefixed(&profile.name),
            datacenter: self.prefixed(&profile.datacenter),
            secret: self.secret.clone(),
            node_class: self.namespace.clone(),
            attributes: [(Profile::ONLY_NAMESPACE.into(), self.namespace.clone())].into(),
            cpu: profile.capacity.cpu,
            memory_mb: profile.capacity.memory_mb,
            plugins: profile.plugins.iter().map(plugin).collect(),
            ..Registration::default()
        };
        let mut request = self.of_node(Method::PUT, node, &[]).json(&body);
        if let Some(token) = &self.join_token {
            request = request.header(JOIN_HEADER, token);
        }
        self.contact(request)
    }

    fn heartbeat(&self, node: NodeId) -> Reply<'_, Contact> {
        self.contact(self.of_node(Method::PUT, node, &["heartbeat"]))
    }

    fn report(&self, node: NodeId, updates: Vec<AllocUpdate>) -> Reply<'_, ()> {
        let report = |update: &AllocUpdate| json!({ "ID": update.id, "ClientStatus": nomad::client_status(update.status), "Healthy": update.healthy, "Sequence": update.sequence });
        self.send_ignoring_reply(
            self.of_node(Method::PUT, node, &["allocations"])
                .json(&updates.iter().map(report).collect::<Value>()),
        )
    }

    fn assignments(&self, node: NodeId, index: Index) -> Reply<'_, (Vec<Assignment>, Index)> {
        Box::pin(async move {
            let (list, index): (Vec<ListedAlloc>, _) =
                self.poll(self.of_node(Method::GET, node, &["allocations"]), index).await?;
            let assignments = list.into_iter().map(|ListedAlloc { id, job, stop_reason, spec }| Assignment {
                id,
                job: job.into(),
                // An allocation that is first seen stopped never takes its index.
                index: spec.map_or(u32::MAX, |spec| spec.index),
                stop: stop_reason,
                after: spec.and_then(|spec| spec.after),
            });
            Ok((assignments.collect(), index))
        })
    }

    fn claim(&self, node: NodeId, alloc: AllocId, volume: VolumeKey) -> Reply<'_, ()> {
        let body = ClaimRequest { alloc_id: alloc, volume_id: volume.id.to_string() };
        let request = self.of_node(Method::PUT, node, &["claims"]).query(&[("wait", "20s")]).json(&body);
        Box::pin(async move { self.exchange(request).await.map(|(IgnoredAny, _)| ()) })
    }

    fn calls(&self, node: NodeId) -> Reply<'_, Vec<PluginCall>> {
        Box::pin(async move {
            let (calls, _): (Vec<DispatchedCall>, _) =
                self.poll(self.of_node(Method::GET, node, &["calls"]), 0).await?;
            Ok(calls.into_iter().filter_map(call).collect())
        })
    }

    fn answer(&self, node: NodeId, call: CallId, answer: Answer) -> Reply<'_, ()> {
        let body = json!({ "Code": answer.code.to_string(), "Message": answer.message, "PublishedNodeIDs": answer.published_on });
        self.send_ignoring_reply(self.of_node(Method::PUT, node, &["calls", &call.to_string()]).json(&body))
    }

    fn submit(&self, request: Request) -> Reply<'_, ()> {
        let of_node = |node: NodeId, action, body| self.put(&["node", &node.to_string(), action], body);
        self.send_ignoring_reply(match request {
            Request::RunJob(key, mut spec) => {
                spec.datacenters = vec![self.prefixed("*")];
                self.put(&["jobs"], json!({ "Job": nomad::job_spec(&key.id, &spec) }))
            }
            Request::AddVolumes(volumes) => {
                let first = volumes.first().map_or("", |(key, _)| &key.id);
                let body =
                    json!({ "Volumes": volumes.iter().map(|volume| self.volume(volume)).collect::<Value>() });
                self.put(&["volume", "csi", first], body).timeout(POLL_TIMEOUT)
            }
            Request::Drain(node, deadline) => {
                let deadline = deadline.map_or(0, |span| nanos(span).max(1));
                of_node(node, "drain", json!({ "DrainSpec": { "Deadline": deadline } }))
            }
            Request::MakeEligible(node) => of_node(node, "eligibility", json!({ "Eligibility": "eligible" })),
            Request::Fence(node) => {
                self.put(&["unmoor", "fence", &node.to_string()], json!({ "Reason": "terminated" }))
            }
            Request::Purge(node) => of_node(node, "purge", json!({})),
            Request::StartFleetDrain(fleet) => {
                let mut query: Vec<_> = fleet.nodes.iter().map(|node| ("node", node.to_string())).collect();
                query.push(("max_nodes", fleet.max_nodes.to_string()));
                query.push(("step", fleet.has_step.to_string()));
                query.extend(fleet.deadline.map(|span| ("deadline", format!("{}ns", span.as_nanos()))));
                if fleet.overrides_budgets {
                    query.push((OVERRIDE_BUDGETS, "true".into()));
                }
                self.operator.request(Method::PUT, &["unmoor", "drain"]).query(&query)
            }
            Request::ControlFleetDrain(id, control) => {
                let of_fleet = |action| self.put(&["unmoor", "fleet", &id.to_string(), action], json!({}));
                match control {
                    FleetControl::Pause => of_fleet("pause"),
                    FleetControl::Cancel => of_fleet("cancel"),
                    FleetControl::Resume => of_fleet("resume"),
                    FleetControl::ResumeAndRepeatSteps => {
                        of_fleet("resume").query(&[("repeat_steps", "true")])
                    }
                    FleetControl::ResumeAndOverrideBudgets => {
                        of_fleet("resume").query(&[(OVERRIDE_BUDGETS, "true")])
                    }
                    FleetControl::ResumeAndSkipFailed => of_fleet("resume").query(&[("skip_failed", "true")]),
                }
            }
            Request::BeginStep(id, node) => self.step(id, node, Step::Begun),
            Request::FinishStep(id, node) => self.step(id, node, Step::Done),
        })
    }

    fn drain_status(&self, node: NodeId, index: Index) -> Reply<'_, (Option<DrainStatus>, Index)> {
        Box::pin(async move {
            let (node, index): (Value, _) =
                self.poll(self.operator.request(Method::GET, &["node", &node.to_string()]), index).await?;
            let status = node["LastDrain"]["Status"].as_str().map(|status| match status {
                "draining" => DrainStatus::Draining,
                "complete" => DrainStatus::Complete,
                _ => DrainStatus::Canceled,
            });
            Ok((status, index))
        })
    }

    fn fleet_drains(&self) -> Reply<'_, Vec<FleetDrain>> {
        Box::pin(self.send(self.operator.request(Method::GET, &["unmoor", "fleet"])))
    }

    fn server_metrics(&self) -> Reply<'_, ServerMetrics> {
        Box::pin(async {
            Ok(Metrics::fetch(&self.operator).await.or(Err(RequestError::Unanswered))?.server_metrics())
        })
    }
}
