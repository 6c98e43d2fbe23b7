//! A controller that the host calls by itself.

use tokio::time::Instant;
use unmoor_state::model::PluginKind;

use super::Client;
use crate::api::{CallKind, Controller, Error, Nodes, PendingAnswer, StorageCall};

/// Carries one plugin's controller calls straight to its socket, so that no node has to run the controller.
///
/// ```no_run
/// # async fn host() -> Result<(), unmoor::Error> {
/// let disks = unmoor::DirectController::connect("disks", "/run/csi/disks.sock").await?;
/// let engine = unmoor::Engine::builder(unmoor::Config::default()).nodes(disks).start("data")?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct DirectController {
    client: Client,
    controller: Controller,
}

impl DirectController {
    /// Asks the plugin what it can do. The connection is served by the tokio runtime that runs this.
    pub async fn connect(plugin_id: &str, socket: impl AsRef<std::path::Path>) -> Result<Self, Error> {
        let socket = socket.as_ref().to_string_lossy();
        let client = Client::new(&socket)?;
        let found = client.describe(plugin_id, PluginKind::Controller).await;
        if !found.healthy {
            return Err(Error::unavailable(format!(
                "no healthy controller answers at {socket}: {}",
                found.description
            )));
        }
        let capabilities = found.capabilities.iter().map(|capability| capability.spelling().into()).collect();
        Ok(Self {
            client,
            controller: Controller {
                plugin_id: plugin_id.into(),
                provider: found.provider,
                version: found.version,
                capabilities,
            },
        })
    }
}

impl Nodes for DirectController {
    fn controllers(&self) -> Vec<Controller> {
        vec![self.controller.clone()]
    }

    fn call(&self, call: StorageCall) -> Option<PendingAnswer> {
        if call.plugin_id != self.controller.plugin_id || call.kind == CallKind::NodeUnpublish {
            return None;
        }
        let client = self.client.clone();
        let deadline = Instant::now() + call.timeout;
        Some(Box::pin(async move { client.control(&call, deadline).await }))
    }
}
