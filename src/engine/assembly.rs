//! Builds the writer and the context of an engine that holds no election of its own.

use std::sync::Arc;

use unmoor_actors::{Clock, EngineContext, Memory, Writer, watchers};
use unmoor_state::{attached::Inventory, model::IdSource};

use super::Builder;
use crate::{
    api::{Error, Execution, Mode},
    leader::term::connect_nodes,
    store::{
        self, Loaded,
        host::{EngineStore, HostBackend},
    },
};

/// An engine of which nothing runs yet.
pub(super) struct Parts {
    pub writer: Writer,
    pub context: Arc<EngineContext>,
}

/// Reads the store and makes the first commit, for `start`, `open` and `test` alike. It blocks.
pub(super) fn assemble(
    builder: Builder,
    execution: &Execution,
    clock: Arc<dyn Clock>,
    seed: u128,
) -> Result<Parts, Error> {
    let Builder { config, ports, data_dir, host_store, term, host } = builder;
    let mode = if host.is_some() { Mode::Attached } else { Mode::Standalone };
    config.check_for(mode)?;
    let engine_store = EngineStore::default();
    let backend = match (host_store, execution) {
        (Some(host_store), _) => {
            HostBackend::open(host_store, term.unwrap_or(0), execution.clone(), engine_store.clone())?
        }
        (None, Execution::Inline) => Loaded::read(Memory::default())?,
        (None, Execution::Threads { .. }) => store::open(&config.store, data_dir.as_deref(), term)?,
    };
    let stored_index = backend.index();
    // A restart with the same seed must not draw the IDs that are stored already.
    let mut ids = IdSource::new(seed ^ (u128::from(stored_index) << 64));
    let queue_size = config.store.queue_size.get() as usize;
    let (mut writer, store) = Writer::open(Box::new(backend), clock.clone(), ids.fork(), queue_size)
        .map_err(|error| Error::unavailable(error.0))?;
    mode.check_stored(&store.snapshot())?;
    if mode == Mode::Attached {
        store.attach(Inventory::new(config.settings.attach.heartbeats));
    }
    engine_store.get_or_init(|| store.clone());
    let context = EngineContext::in_term(
        term.unwrap_or(stored_index),
        store.clone(),
        clock,
        ports.placer,
        config.settings,
        ids,
        if mode == Mode::Attached { watchers::ATTACHED } else { watchers::STANDALONE },
    );
    if let Some(make_host) = host {
        let runtime = match execution {
            Execution::Threads { host_runtime } => host_runtime.clone(),
            Execution::Inline => None,
        };
        context.host.set_host(make_host(runtime));
    }
    ports.hooks.connect(&context);
    connect_nodes(&mut writer, &context, &ports.nodes, move || store.why_given_up().is_none())?;
    Ok(Parts { writer, context })
}
