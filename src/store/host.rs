//! The back end over a host's own store.

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::{Pin, pin},
    sync::{Arc, OnceLock},
    task::{Context, Poll, Waker},
};

use unmoor_actors::{Backend, BackendError, panics::panic_text};
use unmoor_state::model::{Index, Key, Record};

use super::{
    Loaded, codec,
    host_format::{self, Meta},
    loaded::Contents,
    stale_term,
};
use crate::api::{
    Error, Execution,
    attach::{Store, StoreError},
};

/// How often an inline engine polls a call before it gives up. A call that only yields needs more than one.
const MOST_POLLS: usize = 10_000;

type Call<'a, T> = Pin<Box<dyn Future<Output = Result<T, StoreError>> + 'a>>;

/// [`Store`] as a trait object.
pub trait DynStore: Send + Sync {
    fn load(&self, term: u64) -> Call<'_, BTreeMap<String, Vec<u8>>>;
    fn commit(&self, term: u64, writes: BTreeMap<String, Option<Vec<u8>>>) -> Call<'_, ()>;
}

// The host's function is called inside the future, and so inside its runtime.
impl<S: Store> DynStore for S {
    fn load(&self, term: u64) -> Call<'_, BTreeMap<String, Vec<u8>>> {
        Box::pin(async move { Store::load(self, term).await })
    }

    fn commit(&self, term: u64, writes: BTreeMap<String, Option<Vec<u8>>>) -> Call<'_, ()> {
        Box::pin(async move { Store::commit(self, term, writes).await })
    }
}

/// The engine's store, which the back end fails if it is deposed. It is set once the writer exists.
pub type EngineStore = Arc<OnceLock<unmoor_actors::Store>>;

pub struct HostBackend {
    store: Box<dyn DynStore>,
    term: u64,
    execution: Execution,
    engine_store: EngineStore,
    /// The format that the store is marked with.
    format: u64,
    is_deposed: bool,
}

impl HostBackend {
    /// Takes the term, and reads the store.
    pub fn open(
        store: Box<dyn DynStore>,
        term: u64,
        execution: Execution,
        engine_store: EngineStore,
    ) -> Result<Loaded, Error> {
        let mut backend = Self { store, term, execution, engine_store, format: 0, is_deposed: false };
        match backend.load() {
            Ok(contents) => Ok(Loaded::new(backend, contents)),
            Err(_) if backend.is_deposed => Err(stale_term(term)),
            Err(error) => Err(Error::unavailable(error.0)),
        }
    }

    fn call<T>(
        &mut self,
        name: &str,
        call: impl FnOnce(&dyn DynStore) -> Call<'_, T>,
    ) -> Result<T, BackendError> {
        if self.is_deposed {
            return Err(BackendError(self.deposed_text()));
        }
        match catch_unwind(AssertUnwindSafe(|| wait_for(&self.execution, call(&*self.store)))) {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(StoreError::Deposed)) => Err(self.give_up()),
            Ok(Err(error)) => Err(BackendError(format!("the host's `Store::{name}` failed: {error}"))),
            Err(payload) => Err(BackendError(format!("the host's `Store::{name}` {}", panic_text(payload)))),
        }
    }

    fn give_up(&mut self) -> BackendError {
        self.is_deposed = true;
        if let Some(store) = self.engine_store.get() {
            store.give_up(self.deposed_text());
            store.close();
        }
        BackendError(self.deposed_text())
    }

    fn deposed_text(&self) -> String {
        format!(
            "this engine was deposed, since a term above its own ({}) has opened the store; \
             shut it down, and ask the current leader",
            self.term
        )
    }
}

fn wait_for<T>(execution: &Execution, call: Call<'_, T>) -> Result<T, StoreError> {
    match execution {
        Execution::Threads { host_runtime: Some(runtime) } => runtime.block_on(call),
        Execution::Threads { host_runtime: None } => {
            Err(StoreError::failed("it has no runtime to run on; use `Builder::open`, not `Builder::start`"))
        }
        Execution::Inline => poll_in_place(call),
    }
}

fn poll_in_place<T>(call: Call<'_, T>) -> Result<T, StoreError> {
    // Otherwise even a free `tokio::sync` lock is not ready once the task has used up its budget.
    let mut call = pin!(tokio::task::coop::unconstrained(call));
    for _ in 0..MOST_POLLS {
        if let Poll::Ready(outcome) = call.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return outcome;
        }
    }
    Err(StoreError::failed(
        "it waits for a timer, I/O or another task, which a store cannot do under `Builder::test`; \
         use `attach::MemoryStore`, or `Builder::open`",
    ))
}

impl Backend for HostBackend {
    fn load(&mut self) -> Result<Contents, BackendError> {
        let term = self.term;
        let values = self.call("load", |store| store.load(term))?;
        let (meta, records) = host_format::decode(values)
            .map_err(|problem| BackendError(format!("cannot read the host's store: {problem}")))?;
        self.format = meta.format;
        Ok((meta.index, records))
    }

    fn commit(&mut self, index: Index, writes: &[(Key, Option<Record>)]) -> Result<(), BackendError> {
        let term = self.term;
        let needed = codec::format_of(writes.iter().filter_map(|(_, record)| record.as_ref()));
        self.format = self.format.max(needed);
        let values =
            host_format::encode(Meta { format: self.format, index }, writes).map_err(BackendError)?;
        self.call("commit", |store| store.commit(term, values))
    }
}
