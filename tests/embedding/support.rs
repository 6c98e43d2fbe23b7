//! A small fleet for the tests, and a store that fails on request.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::sync::{Mutex, watch};
use unmoor::{
    Builder, Config, Engine, Error, Event, Events, Group, Job, JobKind, Node, Report,
    attach::{MemoryStore, Store, StoreError},
};

pub type Values = BTreeMap<String, Vec<u8>>;
pub type Writes = BTreeMap<String, Option<Vec<u8>>>;

pub const MINUTE: Duration = Duration::from_secs(60);

pub fn builder() -> Builder {
    Engine::builder(Config::default())
}

pub fn in_memory() -> Builder {
    Engine::builder("[store]\nkind = 'memory'".parse().unwrap())
}

pub fn node(name: &str) -> Node {
    Node::new(name, 4000, 8192)
}

pub fn node_names(engine: &Engine) -> Vec<String> {
    let mut names: Vec<String> = engine.nodes().unwrap().into_iter().map(|node| node.name).collect();
    names.sort();
    names
}

pub fn job(id: &str, kind: JobKind, count: u32) -> Job {
    Job::new(id, kind, [Group::new("main", count, ["serve"])])
}

/// Registers a node that heartbeats, stops work at once, and takes `start_time` to make new work healthy.
pub async fn start_machine(engine: &Engine, name: &'static str, start_time: Duration) {
    engine.register_node(node(name)).await.unwrap();
    tokio::spawn(send_heartbeats(engine.clone(), name));
    tokio::spawn(follow_assignments(engine.clone(), name, start_time));
}

async fn send_heartbeats(engine: Engine, name: &str) -> Result<(), Error> {
    loop {
        tokio::time::sleep(engine.heartbeat(name).await? / 2).await;
    }
}

async fn follow_assignments(engine: Engine, name: &str, start_time: Duration) -> Result<(), Error> {
    let mut index = 0;
    let mut started = Vec::new();
    loop {
        let assignments;
        (assignments, index) = engine.assignments(name, index).await?;
        for alloc in assignments {
            if !alloc.should_run {
                engine.report(name, &[(&alloc.id, Report::Complete)]).await?;
            } else if !started.contains(&alloc.id) {
                tokio::time::sleep(start_time).await;
                engine.report(name, &[(&alloc.id, Report::Healthy)]).await?;
                started.push(alloc.id);
            }
        }
    }
}

pub async fn until_healthy(events: &mut Events, count: usize) {
    for _ in 0..count {
        while !matches!(events.next().await.unwrap(), Event::Healthy { .. }) {}
    }
}

/// The events that can be read without waiting.
pub async fn ready_events(events: &mut Events) -> Vec<Event> {
    let mut ready = Vec::new();
    loop {
        tokio::select! {
            biased;
            Some(event) = events.next() => ready.push(event),
            () = std::future::ready(()) => return ready,
        }
    }
}

pub async fn eventually(mut condition: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(MINUTE, wait).await.expect("the condition should come to hold");
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    /// Each call waits for the runtime's timer.
    Sleeps,
    Fails,
    Panics,
    /// A commit is stored, and its answer is an error.
    LosesAnswer,
    /// Each call waits until the fault is changed.
    Hangs,
}

#[derive(Default)]
pub struct FaultyStore {
    inner: Mutex<MemoryStore>,
    fault: watch::Sender<Fault>,
}

impl FaultyStore {
    pub fn new(fault: Fault) -> Arc<Self> {
        Arc::new(Self { fault: watch::Sender::new(fault), ..Self::default() })
    }

    pub fn set(&self, fault: Fault) {
        self.fault.send_replace(fault);
    }

    pub fn is_hanging(&self) -> bool {
        *self.fault.borrow() == Fault::Hangs && self.fault.receiver_count() > 0
    }

    async fn misbehave(&self) -> Result<Fault, StoreError> {
        let fault = *self.fault.subscribe().wait_for(|fault| *fault != Fault::Hangs).await.unwrap();
        match fault {
            Fault::Sleeps => tokio::time::sleep(Duration::from_millis(1)).await,
            Fault::Fails => return Err(StoreError::failed("the database is down")),
            Fault::Panics => std::panic::resume_unwind(Box::new("a bug in the host")),
            Fault::None | Fault::LosesAnswer | Fault::Hangs => tokio::task::yield_now().await,
        }
        Ok(fault)
    }
}

impl Store for FaultyStore {
    async fn load(&self, term: u64) -> Result<Values, StoreError> {
        self.misbehave().await?;
        self.inner.lock().await.load(term).await
    }

    async fn commit(&self, term: u64, writes: Writes) -> Result<(), StoreError> {
        let fault = self.misbehave().await?;
        self.inner.lock().await.commit(term, writes).await?;
        if fault == Fault::LosesAnswer {
            return Err(StoreError::failed("the connection was reset"));
        }
        Ok(())
    }
}
