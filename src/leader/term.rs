//! What runs only while a server leads: the writer and the actors.

use std::{
    pin::Pin,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use unmoor_actors::{EngineContext, StorageCall, Watchdog, Writer};
use unmoor_state::{command::Command, model::Answer, scheduler, volume::VolumeCommand};

use crate::{
    api::{Controller, Error, Nodes, nodes::HostNodes},
    hooks::HookPorts,
    store::no_thread,
};

/// How long a shutdown waits for the writer, at most.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a shutdown looks at the writer.
const STOP_POLL: Duration = Duration::from_millis(1);

/// The ports that a host may implement itself. Every term uses the same ones.
pub struct HostPorts {
    pub nodes: Vec<Arc<dyn Nodes>>,
    pub placer: Arc<dyn scheduler::Placer>,
    pub hooks: HookPorts,
}

impl Default for HostPorts {
    fn default() -> Self {
        Self { nodes: Vec::new(), placer: Arc::new(scheduler::Spread), hooks: HookPorts::default() }
    }
}

/// Dropping it stops the actors and finishes the writes that are queued, unless a commit hangs.
pub struct Leadership {
    pub context: Arc<EngineContext>,
    actors: Option<Watchdog>,
    writer: Option<JoinHandle<()>>,
}

/// A leader that wakes from a freeze may hold a call that it had no time to make.
struct WhileCurrent<F> {
    nodes: HostNodes,
    is_current: F,
}

impl<F: Fn() -> bool + Send + Sync> unmoor_actors::Nodes for WhileCurrent<F> {
    fn deliver(&self, call: &StorageCall) -> Option<Pin<Box<dyn Future<Output = Answer> + Send>>> {
        if (self.is_current)() {
            return self.nodes.deliver(call);
        }
        Some(Box::pin(std::future::ready(Answer::not_sent("this server may no longer lead"))))
    }
}

/// Stores the host's controllers, and has its `Nodes` carry storage calls. Blocks for one commit.
pub fn connect_nodes(
    writer: &mut Writer,
    context: &EngineContext,
    nodes: &[Arc<dyn Nodes>],
    is_current: impl Fn() -> bool + Send + Sync + 'static,
) -> Result<(), Error> {
    let controllers = nodes.iter().flat_map(|nodes| nodes.controllers()).map(Controller::instance).collect();
    writer
        .apply_now(&Command::Volume(VolumeCommand::HostControllers(controllers)))
        .map_err(Error::unsubmitted)?;
    context.csi.set_nodes(Arc::new(WhileCurrent { nodes: HostNodes(nodes.to_vec()), is_current }));
    Ok(())
}

impl Leadership {
    /// Starts the threads. `context` must be over the store of `writer`.
    pub fn begin(writer: Writer, context: Arc<EngineContext>) -> Result<Self, Error> {
        let writer =
            thread::Builder::new().name("unmoor-writer".into()).spawn(|| writer.run()).map_err(no_thread)?;
        let mut leadership = Self { context, actors: None, writer: Some(writer) };
        leadership.actors = Some(Watchdog::start(leadership.context.clone()).map_err(no_thread)?);
        Ok(leadership)
    }

    /// Does what dropping it does. An error means that the store is still open.
    pub fn end(&mut self) -> Result<(), Error> {
        self.actors = None;
        self.context.release_ports();
        self.context.store.close();
        let Some(writer) = self.writer.take() else { return Ok(()) };
        let began = Instant::now();
        let timeout = self.context.settings().supervisor.commit_timeout().min(STOP_TIMEOUT);
        while !writer.is_finished() {
            if began.elapsed() > timeout {
                // Nothing was acknowledged that is not stored, so this loses no more than a crash would.
                let cause = "stopping without the store's writer, whose commit hangs";
                self.context.store.give_up(cause.into());
                return Err(Error::unavailable(format!(
                    "{cause}; the store stays open until that commit ends"
                )));
            }
            thread::sleep(STOP_POLL);
        }
        if writer.join().is_err() {
            tracing::error!("the store's writer had panicked");
        }
        Ok(())
    }

    /// Whether the writer has ended or hangs, or the watchdog has given up on the actors.
    #[cfg(feature = "etcd")]
    pub fn has_failed(&self) -> bool {
        self.writer.as_ref().is_none_or(JoinHandle::is_finished)
            || self.context.store.is_unresponsive()
            || self.actors.as_ref().is_none_or(Watchdog::has_ended)
    }
}

impl Drop for Leadership {
    fn drop(&mut self) {
        // The cause of an error has been logged.
        let _ = self.end();
    }
}

#[cfg(test)]
mod tests {
    use unmoor_actors::Nodes as _;
    use unmoor_state::{
        model::{CallId, CallKind, Code, Timestamp},
        testing::{disk, volume},
    };

    use super::*;

    #[tokio::test]
    async fn a_former_leader_makes_no_storage_call() {
        let call = StorageCall {
            id: CallId::MAX,
            kind: CallKind::Publish,
            via: None,
            volume: volume("data"),
            spec: disk("data").into(),
            attachment: None,
            term: 1,
            deadline: tokio::time::Instant::now(),
            expires: Timestamp::EPOCH,
        };
        assert!(
            WhileCurrent { nodes: HostNodes(Vec::new()), is_current: || true }.deliver(&call).is_none(),
            "it is left for its node"
        );
        let answer =
            WhileCurrent { nodes: HostNodes(Vec::new()), is_current: || false }.deliver(&call).unwrap().await;
        assert_eq!(answer.code, Code::Unavailable);
    }
}
