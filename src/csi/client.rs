//! A connection to one plugin, and what the plugin says of itself.

use std::time::Duration;

use prost::Message;
use tokio::time::{Instant, timeout_at};
use tonic::{Request, Status, client::Grpc, transport::Channel, transport::Endpoint};
use tonic_prost::ProstCodec;
use unmoor_state::model::{Capability, Code, PluginInstance, PluginKind, limits};

use super::messages::{Empty, NodeInfo, Offers, PluginInfo, Probed, offers};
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
        let (mut grpc, mut request) = (Grpc::new(self.0.clone()), Request::new(message));
        let left = deadline.saturating_duration_since(Instant::now());
        let late = || Status::deadline_exceeded("the plugin gave no answer in time");
        if left.is_zero() {
            return Err(late());
        }
        request.set_timeout(left);
        let path = format!("/csi.v1.{method}").parse().map_err(|_| Status::internal("no such method"))?;
        let exchange = async {
            grpc.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
            grpc.unary(request, path, ProstCodec::default()).await
        };
        timeout_at(deadline, exchange).await.map_err(|_| late())?.map(tonic::Response::into_inner)
    }

    /// Probes the plugin. One that fails, hangs or talks nonsense comes back unhealthy, with the cause.
    pub async fn describe(&self, id: &str, kind: PluginKind) -> PluginInstance {
        let unhealthy = |cause: &str| PluginInstance {
            healthy: false,
            description: flattened(cause, limits::TEXT_BYTES),
            ..PluginInstance::new(id, kind, "")
        };
        match self.ask_about(id, kind).await {
            Ok(instance) => instance.problems().first().map_or(instance, |problem| unhealthy(problem)),
            Err(status) => unhealthy(&format!("{}: {}", code_of(&status), status.message())),
        }
    }

    async fn ask_about(&self, id: &str, kind: PluginKind) -> Result<PluginInstance, Status> {
        let deadline = Instant::now() + PROBE_TIMEOUT;
        if self.call::<Probed>("Identity/Probe", Empty {}, deadline).await?.ready == Some(false) {
            return Err(Status::unavailable("the plugin is not ready yet"));
        }
        let info: PluginInfo = self.call("Identity/GetPluginInfo", Empty {}, deadline).await?;
        let services: Offers = self.call("Identity/GetPluginCapabilities", Empty {}, deadline).await?;
        let has_controller = services.has(offers::CONTROLLER_SERVICE);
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
            let it: Offers = self.call("Controller/ControllerGetCapabilities", Empty {}, deadline).await?;
            let capabilities = [
                (Capability::Attach, it.has(offers::PUBLISH_UNPUBLISH)),
                (Capability::AttachReadOnly, it.has(offers::PUBLISH_READONLY)),
                (Capability::Create, it.has(offers::CREATE_DELETE)),
                (
                    Capability::Locate,
                    it.has(offers::PUBLISHED_NODES)
                        && (it.has(offers::GET_VOLUME) || it.has(offers::LIST_VOLUMES)),
                ),
            ];
            instance
                .capabilities
                .extend(capabilities.into_iter().filter_map(|(capability, has)| has.then_some(capability)));
        }
        if kind.mounts() {
            let it: Offers = self.call("Node/NodeGetCapabilities", Empty {}, deadline).await?;
            instance.capabilities.extend(it.has(offers::STAGE_UNSTAGE).then_some(Capability::Stage));
            let node = match self.call::<NodeInfo>("Node/NodeGetInfo", Empty {}, deadline).await {
                // Only a plugin that attaches has to know the node.
                Err(status) if status.code() == tonic::Code::Unimplemented => NodeInfo::default(),
                node => node?,
            };
            (instance.external_node, instance.max_volumes) =
                (node.node_id, node.max_volumes.try_into().unwrap_or(0));
            instance.topology = node.topology.unwrap_or_default().map;
        }
        Ok(instance)
    }
}
