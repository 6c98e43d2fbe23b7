//! Synthetic nodes. They run nothing, and keep their own record of it, so that a server is judged from outside.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::{Context, Error, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    link::{Assignment, Link},
    server::Server,
};

const PATIENCE: Duration = Duration::from_secs(1800);
const REGISTRATIONS_AT_ONCE: usize = 100;

/// What the nodes have seen.
#[derive(Default)]
pub struct Ledger {
    /// How long a new allocation takes to get healthy.
    pub healthy_after: Duration,
    healthy: HashSet<String>,
    healthy_by_job: HashMap<String, usize>,
    running_by_node: HashMap<String, usize>,
    /// The lowest healthy count that a stop has left any job with.
    pub fewest_healthy: Option<usize>,
    /// By node, when it was last told to stop an allocation.
    pub stopped_at: HashMap<String, Instant>,
    failure: Option<Error>,
}

impl Ledger {
    pub fn healthy(&self) -> usize {
        self.healthy.len()
    }

    pub fn is_empty(&self, node: &Link) -> bool {
        self.running_by_node.get(&node.id).is_none_or(|count| *count == 0)
    }

    fn note_start(&mut self, node: &Link) {
        *self.running_by_node.entry(node.id.clone()).or_default() += 1;
    }

    fn note_healthy(&mut self, alloc: &Assignment) {
        self.healthy.insert(alloc.id.clone());
        *self.healthy_by_job.entry(alloc.job.clone()).or_default() += 1;
    }

    fn note_stop(&mut self, node: &Link, alloc: &Assignment) {
        self.running_by_node.entry(node.id.clone()).and_modify(|count| *count -= 1);
        self.stopped_at.insert(node.id.clone(), Instant::now());
        if self.healthy.remove(&alloc.id) {
            let healthy = self.healthy_by_job.entry(alloc.job.clone()).or_default();
            *healthy -= 1;
            self.fewest_healthy = Some(self.fewest_healthy.map_or(*healthy, |fewest| fewest.min(*healthy)));
        }
    }
}

/// Registers nodes that then stay silent. `describe` gives the capacity in allocations and the meta of each number.
pub async fn register(
    server: &Server,
    numbers: std::ops::Range<usize>,
    describe: impl Fn(usize) -> (u64, Value),
) -> Result<Vec<Rc<Link>>> {
    let register_one = async |number| {
        let link = Link::new(server, format!("node-{number}"));
        let (max_allocs, meta) = describe(number);
        link.register(max_allocs, meta).await?;
        Ok(Rc::new(link))
    };
    stream::iter(numbers).map(register_one).buffered(REGISTRATIONS_AT_ONCE).try_collect().await
}

#[derive(Default)]
struct Shared {
    ledger: RefCell<Ledger>,
    changed: Notify,
    tasks: RefCell<JoinSet<()>>,
}

/// Nodes that send heartbeats and do as they are told. They fall silent when this is dropped.
#[derive(Default)]
pub struct Fleet {
    shared: Rc<Shared>,
    size: usize,
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.shared.tasks.borrow_mut().abort_all();
    }
}

impl Fleet {
    pub fn ledger(&self) -> &RefCell<Ledger> {
        &self.shared.ledger
    }

    pub async fn add(&mut self, server: &Server, count: usize, max_allocs: u64) -> Result<Vec<Rc<Link>>> {
        let mut nodes = Vec::new();
        // In small groups, so that the first ones send heartbeats while the others register.
        while nodes.len() < count {
            let more = REGISTRATIONS_AT_ONCE.min(count - nodes.len());
            for node in register(server, self.size..self.size + more, |_| (max_allocs, json!({}))).await? {
                self.connect(&node).await?;
                nodes.push(node);
            }
        }
        Ok(nodes)
    }

    pub async fn connect(&mut self, node: &Rc<Link>) -> Result<()> {
        self.size += 1;
        let ttl = node.heartbeat().await?;
        self.shared.spawn(send_heartbeats(node.clone(), ttl));
        self.shared.spawn(follow_assignments(self.shared.clone(), node.clone()));
        Ok(())
    }

    pub async fn until(&self, what: &str, holds: impl Fn(&Ledger) -> bool) -> Result<()> {
        let wait = async {
            loop {
                if let Some(failure) = self.ledger().borrow_mut().failure.take() {
                    return Err(failure.context("a node has failed"));
                }
                if holds(&self.ledger().borrow()) {
                    return Ok(());
                }
                self.shared.changed.notified().await;
            }
        };
        timeout(PATIENCE, wait).await.with_context(|| format!("waited in vain for {what}"))?
    }
}

impl Shared {
    fn spawn(self: &Rc<Self>, task: impl Future<Output = Result<()>> + 'static) {
        let shared = self.clone();
        self.tasks.borrow_mut().spawn_local(async move {
            if let Err(error) = task.await {
                shared.record(|ledger| ledger.failure = Some(error));
            }
        });
    }

    fn record(&self, change: impl FnOnce(&mut Ledger)) {
        change(&mut self.ledger.borrow_mut());
        self.changed.notify_one();
    }
}

async fn send_heartbeats(node: Rc<Link>, mut ttl: Duration) -> Result<()> {
    loop {
        sleep(ttl / 2).await;
        ttl = node.heartbeat().await?;
    }
}

async fn follow_assignments(shared: Rc<Shared>, node: Rc<Link>) -> Result<()> {
    let mut started = HashSet::new();
    let stopped = Rc::new(RefCell::new(HashSet::new()));
    let mut index = 0;
    loop {
        let assignments;
        (assignments, index) = node.assignments(index).await?;
        for alloc in assignments {
            if alloc.desired_status == "run" {
                if started.insert(alloc.id.clone()) {
                    shared.record(|ledger| ledger.note_start(&node));
                    shared.spawn(get_healthy(shared.clone(), node.clone(), alloc, stopped.clone()));
                }
            } else if stopped.borrow_mut().insert(alloc.id.clone()) {
                if started.contains(&alloc.id) {
                    shared.record(|ledger| ledger.note_stop(&node, &alloc));
                }
                let node = node.clone();
                shared.spawn(async move { node.report(&alloc.id, "complete", None).await });
            }
        }
    }
}

async fn get_healthy(
    shared: Rc<Shared>,
    node: Rc<Link>,
    alloc: Assignment,
    stopped: Rc<RefCell<HashSet<String>>>,
) -> Result<()> {
    let healthy_after = shared.ledger.borrow().healthy_after;
    if !healthy_after.is_zero() {
        sleep(healthy_after).await;
    }
    if stopped.borrow().contains(&alloc.id) {
        return Ok(());
    }
    shared.record(|ledger| ledger.note_healthy(&alloc));
    node.report(&alloc.id, "running", Some(true)).await
}
