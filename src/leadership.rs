//! What runs only while a server leads: the writer and the actors.

use std::{
    sync::Arc,
    thread::{self, JoinHandle},
};

use unmoor_actors::{Hub, Watchdog, Writer};
use unmoor_state::Command;

use crate::{Controller, Error, Nodes, nodes::Hosted};

/// Dropping it stops the actors and finishes the writes that are queued.
pub struct Leadership {
    pub hub: Arc<Hub>,
    actors: Option<Watchdog>,
    writer: Option<JoinHandle<()>>,
}

pub fn no_thread(error: std::io::Error) -> Error {
    Error::unavailable(format!("cannot start a thread: {error}"))
}

impl Leadership {
    /// `hub` must be over the store of `writer`. It blocks for one commit.
    pub fn begin(mut writer: Writer, hub: Arc<Hub>, nodes: &[Arc<dyn Nodes>]) -> Result<Self, Error> {
        let controllers =
            nodes.iter().flat_map(|nodes| nodes.controllers()).map(Controller::instance).collect();
        writer.apply_now(&Command::HostControllers(controllers)).map_err(Error::unsubmitted)?;
        let writer =
            thread::Builder::new().name("unmoor-writer".into()).spawn(|| writer.run()).map_err(no_thread)?;
        hub.set_nodes(Arc::new(Hosted(nodes.to_vec())));
        let mut leadership = Self { hub, actors: None, writer: Some(writer) };
        leadership.actors = Some(Watchdog::start(leadership.hub.clone()).map_err(no_thread)?);
        Ok(leadership)
    }
}

impl Drop for Leadership {
    fn drop(&mut self) {
        self.actors = None;
        self.hub.store.close();
        if self.writer.take().is_some_and(|writer| writer.join().is_err()) {
            tracing::error!("the store's writer had panicked");
        }
    }
}
