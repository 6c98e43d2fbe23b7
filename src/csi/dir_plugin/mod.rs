//! A CSI plugin whose volumes are directories, for the demo and for tests. `docs/volumes.md` describes it.
//!
//! Instances on one machine that share a root act as one provider.

mod arguments;
mod processes;
mod provider;
#[cfg(test)]
mod tests;

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use axum::{
    Router,
    extract::Request,
    response::{IntoResponse, Response},
};
use prost::Message;
use provider::Provider;
use tokio::net::{UnixListener, UnixStream};
use tonic::{Status, server::Grpc};
use tonic_prost::ProstCodec;
use unmoor_actors::{DIR_PLUGIN, STRICT_DIR_PLUGIN};
use unmoor_state::model::Code;

use super::{
    code_of,
    messages::{capability_types::*, *},
};

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// The socket to serve on
    #[arg(long, env = "CSI_ENDPOINT", value_name = "PATH")]
    pub endpoint: String,
    /// Where the volumes are; each directory in DIR/volumes is one
    #[arg(long, value_name = "DIR")]
    pub root: PathBuf,
    /// The provider's name for this node
    #[arg(long, value_name = "ID")]
    pub node_id: String,
    /// Make a detach a fence: refuse it while the node has the volume mounted and its plugin or a user of it runs
    #[arg(long)]
    pub strict: bool,
    /// Offer ListVolumes in place of ControllerGetVolume
    #[arg(long)]
    pub list: bool,
    /// The most volumes on this node; 0 means no limit
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub max_volumes: u32,
}

/// Takes the socket, and returns the future that serves it.
pub async fn bind(options: Options) -> io::Result<impl Future<Output = io::Result<()>>> {
    let socket = PathBuf::from(options.endpoint.trim_start_matches("unix://"));
    if UnixStream::connect(&socket).await.is_ok() {
        return Err(io::Error::other("another process serves that socket"));
    }
    if fs::symlink_metadata(&socket)
        .is_ok_and(|found| std::os::unix::fs::FileTypeExt::is_socket(&found.file_type()))
    {
        fs::remove_file(&socket)?;
    }
    let provider = Arc::new(Provider::open(options)?);
    let router = Router::new().fallback(move |request| route(provider.clone(), request));
    Ok(axum::serve(UnixListener::bind(socket)?, router).into_future())
}

fn offer(numbers: &[i32]) -> Result<CapabilitiesResponse, Status> {
    Ok(CapabilitiesResponse {
        all: numbers
            .iter()
            .map(|number| ServiceCapability { kind: Some(EnumValue { number: *number }) })
            .collect(),
    })
}

async fn route(provider: Arc<Provider>, request: Request) -> Response {
    let method = request.uri().path().rsplit('/').next().unwrap_or_default().to_owned();
    let call = RpcCall { provider, method: method.clone(), request };
    match &*method {
        "Probe" => call.serve(|_, Empty {}| Ok(ProbeResponse { ready: Some(true) })).await,
        "GetPluginInfo" => {
            call.serve(|provider, Empty {}| {
                let name = if provider.options.strict { STRICT_DIR_PLUGIN } else { DIR_PLUGIN };
                Ok(PluginInfo { name: name.into(), version: env!("CARGO_PKG_VERSION").into() })
            })
            .await
        }
        "GetPluginCapabilities" => call.serve(|_, Empty {}| offer(&[CONTROLLER_SERVICE])).await,
        "ControllerGetCapabilities" => {
            let finder = if call.provider.options.list { LIST_VOLUMES } else { GET_VOLUME };
            call.serve(move |_, Empty {}| offer(&[CREATE_DELETE, PUBLISH_UNPUBLISH, PUBLISHED_NODES, finder]))
                .await
        }
        "NodeGetCapabilities" => call.serve(|_, Empty {}| offer(&[STAGE_UNSTAGE])).await,
        "NodeGetInfo" => {
            call.serve(|provider, Empty {}| {
                Ok(NodeInfo {
                    node_id: provider.options.node_id.clone(),
                    max_volumes: provider.options.max_volumes.into(),
                    topology: None,
                })
            })
            .await
        }
        "CreateVolume" => call.serve(Provider::create).await,
        "DeleteVolume" => call.serve(Provider::delete).await,
        "ValidateVolumeCapabilities" => call.serve(Provider::validate).await,
        "ControllerPublishVolume" => call.serve(Provider::attach).await,
        "ControllerUnpublishVolume" => call.serve(Provider::detach).await,
        "ControllerGetVolume" => call.serve(|provider, IdMessage { id }| provider.entry(&id)).await,
        "ListVolumes" => call.serve(Provider::list).await,
        "NodeStageVolume" => call.serve(Provider::stage).await,
        "NodeUnstageVolume" => call.serve(Provider::unstage).await,
        "NodePublishVolume" => call.serve(Provider::publish).await,
        "NodeUnpublishVolume" => call.serve(Provider::unpublish).await,
        _ => Status::unimplemented("this plugin has no such call").into_http::<axum::body::Body>(),
    }
}

struct RpcCall {
    provider: Arc<Provider>,
    method: String,
    request: Request,
}

impl RpcCall {
    async fn serve<In, Out>(
        self,
        act: impl Fn(&Provider, In) -> Result<Out, Status> + Copy + Send + Sync + 'static,
    ) -> Response
    where
        In: Message + Default + 'static,
        Out: Message + 'static,
    {
        let Self { provider, method, request } = self;
        let service = tower::service_fn(move |request: tonic::Request<In>| {
            let provider = provider.clone();
            let method = method.clone();
            // A task of its own goes on after the caller has given up, as a real provider's work does.
            let work = tokio::spawn(async move {
                let root = &provider.options.root;
                let outcome = with_fault(root, &method, || act(&provider, request.into_inner())).await;
                if method.contains("Volume") {
                    let code = outcome.as_ref().map_or_else(code_of, |_| Code::Ok);
                    let log = fs::File::options().create(true).append(true).open(root.join("calls.log"));
                    log?.write_all(format!("{} {method} {code}\n", provider.options.node_id).as_bytes())?;
                }
                outcome
            });
            async {
                work.await.map_err(|error| Status::internal(error.to_string()))?.map(tonic::Response::new)
            }
        });
        Grpc::new(ProstCodec::default()).unary(service, request).await.into_response()
    }
}

/// The file `faults/METHOD` holds a delay, or a status and its message, or `then` and a status to act and still fail.
async fn with_fault<T>(
    root: &Path,
    method: &str,
    act: impl FnOnce() -> Result<T, Status>,
) -> Result<T, Status> {
    let text = fs::read_to_string(root.join("faults").join(method)).unwrap_or_default();
    let text = text.trim();
    let acts_first = text.starts_with("then ");
    let text = text.strip_prefix("then ").unwrap_or(text);
    let (status_name, message) = text.split_once(' ').unwrap_or((text, "the plugin was told to fail"));
    match (Code::named(status_name), humantime::parse_duration(text)) {
        (Some(code), _) if code != Code::Ok => {
            if acts_first {
                act()?;
            }
            return Err(Status::new(tonic::Code::from_i32(code as i32), message));
        }
        (_, Ok(delay)) => tokio::time::sleep(delay).await,
        _ if text.is_empty() => {}
        _ => {
            return Err(Status::internal(format!("faults/{method} holds neither a gRPC status nor a delay")));
        }
    }
    act()
}
