//! A connection to one plugin, and what the plugin says of itself.

use std::time::Duration;

use prost::Message;
use tokio::time::{Instant, timeout_at};
use tonic::{Request, Status, client::Grpc, transport::Channel, transport::Endpoint};
use tonic_prost::ProstCodec;
use unmoor_state::model::{Capability, Code, PluginInstance, PluginKind, limits};

use super::messages::{CapabilitiesResponse, Empty, NodeInfo, PluginInfo, ProbeResponse, capability_types};
use crate::{api::Error, text::flattened};

const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct Client(Channel);

pub fn code_of(status: &Status) -> Code {
    Code::SPELLINGS.get(status.code() as usize).map_or(Code::Unknown, |(_, code)| *code)
}

impl Client {
    /// It connects at the first call, and again whenever the connection breaks.
    pub fn new(socket: &str) -> Result<Self, Error> {
        let address = format!("unix://{}", socket.trim_start_matches("unix://"));
        let endpoint = Endpoint::from_shared(address)
            .map_err(|error| Error::invalid(format!("{socket:?} is not a socket's path: {error}")))?;
        Ok(Self(endpoint.connect_lazy()))
    }

    /// `method` is a service and a call, such as `Identity/Probe`.
    pub(super) async fn call<Reply: Message + Default + 'static>(
        &self,
        method: &str,
        message: impl Message + 'static,
        deadline: Instant,
    ) -> Result<Reply, Status> {
        let mut grpc = Grpc::new(self.0.clone());
        let mut request = Request::new(message);
        let left = deadline.saturating_duration_since(Instant::now());
        let timed_out = || Status::deadline_exceeded("the plugin gave no answer in time");
        if left.is_zero() {
            return Err(timed_out());
        }
        request.set_timeout(left);
        let path = format!("/csi.v1.{method}").parse().map_err(|_| Status::internal("no such method"))?;
        let exchange = async {
            grpc.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
            grpc.unary(request, path, ProstCodec::default()).await
        };
        timeout_at(deadline, exchange).await.map_err(|_| timed_out())?.map(tonic::Response::into_inner)
    }

    /// Probes the plugin. One that fails, hangs or talks nonsense comes back unhealthy, with the cause.
    pub async fn describe(&self, id: &str, kind: PluginKind) -> PluginInstance {
        let unhealthy = |cause: &str| PluginInstance {
            healthy: false,
            description: flattened(cause, limits::TEXT_BYTES),
            ..PluginInstance::new(id, kind, "")
        };
        match self.probe(id, kind).await {
            Ok(instance) => instance.problems().first().map_or(instance, |problem| unhealthy(problem)),
            Err(status) => unhealthy(&format!("{}: {}", code_of(&status), status.message())),
        }
    }

    async fn probe(&self, id: &str, kind: PluginKind) -> Result<PluginInstance, Status> {
        let deadline = Instant::now() + PROBE_TIMEOUT;
        if self.call::<ProbeResponse>("Identity/Probe", Empty {}, deadline).await?.ready == Some(false) {
            return Err(Status::unavailable("the plugin is not ready yet"));
        }
        let info: PluginInfo = self.call("Identity/GetPluginInfo", Empty {}, deadline).await?;
        let services: CapabilitiesResponse =
            self.call("Identity/GetPluginCapabilities", Empty {}, deadline).await?;
        let has_controller = services.has(capability_types::CONTROLLER_SERVICE);
        let kind = match kind {
            PluginKind::Controller if !has_controller => {
                return Err(Status::unimplemented("the plugin has no controller"));
            }
            PluginKind::Monolith if !has_controller => PluginKind::Node,
            kind => kind,
        };
        let mut instance = PluginInstance {
            provider: info.name,
            version: info.version,
            controller_required: has_controller,
            ..PluginInstance::new(id, kind, "")
        };
        if kind.controls() {
            let offered: CapabilitiesResponse =
                self.call("Controller/ControllerGetCapabilities", Empty {}, deadline).await?;
            instance.capabilities.extend(controller_capabilities(&offered));
        }
        if kind.mounts() {
            let offered: CapabilitiesResponse =
                self.call("Node/NodeGetCapabilities", Empty {}, deadline).await?;
            if offered.has(capability_types::STAGE_UNSTAGE) {
                instance.capabilities.extend([Capability::Stage]);
            }
            let node = match self.call::<NodeInfo>("Node/NodeGetInfo", Empty {}, deadline).await {
                // Only a plugin that attaches has to know the node.
                Err(status) if status.code() == tonic::Code::Unimplemented => NodeInfo::default(),
                node => node?,
            };
            instance.external_node = node.node_id;
            instance.max_volumes = node.max_volumes.try_into().unwrap_or(0);
            instance.topology = node.topology.unwrap_or_default().map;
        }
        Ok(instance)
    }
}

fn controller_capabilities(offered: &CapabilitiesResponse) -> Vec<Capability> {
    let mut capabilities = Vec::new();
    if offered.has(capability_types::PUBLISH_UNPUBLISH) {
        capabilities.push(Capability::Attach);
    }
    if offered.has(capability_types::PUBLISH_READONLY) {
        capabilities.push(Capability::AttachReadOnly);
    }
    if offered.has(capability_types::CREATE_DELETE) {
        capabilities.push(Capability::Create);
    }
    let can_look_up =
        offered.has(capability_types::GET_VOLUME) || offered.has(capability_types::LIST_VOLUMES);
    if can_look_up && offered.has(capability_types::PUBLISHED_NODES) {
        capabilities.push(Capability::Locate);
    }
    capabilities
}
