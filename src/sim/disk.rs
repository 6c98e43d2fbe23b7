//! The simulated server's disk.

use super::{Scenario, maintenance::Ports, scenario::ChurnKind};
use std::{
    cell::Cell,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};
use tokio::time::{Instant, sleep, sleep_until};
use unmoor_actors::{Backend, BackendError, Memory};
use unmoor_state::model::{Index, Key, Record};

/// Outlives the server. It refuses commits while it is full, and holds them up while it hangs.
pub struct Disk {
    /// `None` in a run in which nothing is ever read back.
    memory: Option<Memory>,
    pub outages: Arc<AtomicU32>,
    hangs_until: Rc<Cell<Instant>>,
}

impl Disk {
    pub fn new(scenario: &Scenario) -> Self {
        let is_read_back = scenario.has(ChurnKind::ServerRestart) || scenario.has(ChurnKind::DiskFull);
        Self {
            memory: is_read_back.then(Memory::default),
            outages: Arc::default(),
            hangs_until: Rc::new(Cell::new(Instant::now())),
        }
    }

    pub fn hang_until(&self, until: Instant) {
        self.hangs_until.update(|earlier| earlier.max(until));
    }

    /// `ports` are told of each commit that lands.
    pub fn open(&self, ports: Option<Ports>) -> Box<dyn Backend> {
        Box::new(OpenDisk { memory: self.memory.clone(), outages: self.outages.clone(), ports })
    }

    /// The wait of one commit.
    pub fn delay(&self, commit_time: Duration) -> impl AsyncFnMut() + use<> {
        let hangs_until = self.hangs_until.clone();
        async move || {
            if !commit_time.is_zero() {
                sleep(commit_time).await;
            }
            while Instant::now() < hangs_until.get() {
                sleep_until(hangs_until.get()).await;
            }
        }
    }
}

struct OpenDisk {
    memory: Option<Memory>,
    outages: Arc<AtomicU32>,
    ports: Option<Ports>,
}

impl Backend for OpenDisk {
    fn load(&mut self) -> Result<(Index, Vec<Record>), BackendError> {
        self.memory.as_mut().map_or(Ok((0, Vec::new())), Memory::load)
    }

    fn commit(&mut self, index: Index, writes: &[(Key, Option<Record>)]) -> Result<(), BackendError> {
        let is_full = self.outages.load(Ordering::Relaxed) > 0;
        // Some failed commits land all the same, as real ones may.
        let lands = !is_full || index.is_multiple_of(2);
        if lands && let Some(memory) = &mut self.memory {
            memory.commit(index, writes)?;
        }
        if lands && let Some(ports) = &self.ports {
            ports.note_commit(writes);
        }
        if is_full { Err(BackendError("the disk is full".into())) } else { Ok(()) }
    }
}
