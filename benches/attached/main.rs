//! Measures an attached engine on redb, through the public API. It reads `/proc`, so it needs Linux.
//!
//! `cargo run --release -p unmoor-benches --bin attached`

mod fleet;
mod measure;

use std::time::{Duration, Instant};

use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use unmoor::{
    Drain, Engine,
    attach::{Action, ActionKind, Answer, BoxError, Node, Observation, Orchestrator},
};

use fleet::{ALLOCATIONS, NODES};
use measure::{Stopwatch, fsync_times, peak_memory_mib, quantiles};

/// No action is repeated, since a repeat is a write, and none waits for the rate limiter.
const CONFIG: &str = "[attach]\nmin_retry = '1h'\nmax_retry = '1h'\ncalls_per_second = 100000";
/// Observations between two waits for the engine, whose queue is bounded.
const BATCH: usize = 250_000;
const PATIENCE: Duration = Duration::from_secs(120);

struct Received {
    at: Instant,
    kind: ActionKind,
}

/// Accepts every action and finishes no move, so that drains stay under way.
struct Host(mpsc::UnboundedSender<Received>);

impl Orchestrator for Host {
    async fn perform(&self, action: Action) -> Result<Answer, BoxError> {
        self.0.send(Received { at: Instant::now(), kind: action.kind })?;
        Ok(Answer::accepted())
    }

    async fn inspect(&self, _node: &str) -> Result<Vec<Observation>, BoxError> {
        Err("no node is ever empty here".into())
    }
}

struct Bench {
    engine: Engine,
    actions: mpsc::UnboundedReceiver<Received>,
    markers: usize,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    // The system's temporary directory may be in memory.
    let data_dir = tempfile::tempdir_in(".")?;
    let (sender, actions) = mpsc::unbounded_channel();
    let engine = Engine::builder(CONFIG.parse()?).data_dir(&data_dir).attach(Host(sender)).open().await?;
    let mut bench = Bench { engine, actions, markers: 0 };

    println!("{ALLOCATIONS} allocations on {NODES} nodes");
    bench.measure_sync("sync").await?;
    bench.measure_observations().await?;
    bench.measure_reaction().await?;
    println!("fsync of 4 KiB: {}", quantiles(fsync_times(data_dir.path())?));
    bench.measure_sync("second sync").await?;
    Ok(bench.engine.shutdown().await?)
}

impl Bench {
    async fn measure_sync(&self, label: &str) -> Result<(), BoxError> {
        let stopwatch = Stopwatch::start()?;
        self.engine.sync(fleet::listing()).await?;
        println!("{label}: {}, peak memory {} MiB", stopwatch.stop()?, peak_memory_mib()?);
        Ok(())
    }

    /// Every allocation loses its health and gets it back, in a scattered order, while 1% of the nodes drain.
    async fn measure_observations(&mut self) -> Result<(), BoxError> {
        let draining: Vec<usize> = (0..NODES).step_by(100).collect();
        self.drain(&draining).await?;
        for _ in draining.iter().flat_map(|node| fleet::allocations_on(*node)) {
            self.next_action().await?;
        }
        self.settle().await;

        let commits_before = self.commits();
        let stopwatch = Stopwatch::start()?;
        for health in [None, Some(true)] {
            for (sent, number) in fleet::scattered_allocations().enumerate() {
                self.engine.observe(fleet::allocation(number).healthy(health))?;
                if (sent + 1) % BATCH == 0 {
                    self.wait_until_taken_in().await?;
                }
            }
        }
        self.wait_until_taken_in().await?;
        let cost = stopwatch.stop()?;
        let count = 2 * ALLOCATIONS;
        let rate = count as f64 / cost.elapsed.as_secs_f64();
        self.settle().await;
        let commits = self.commits() - commits_before;
        println!("{count} observations: {cost}, {rate:.0} a second, {commits} commits");
        Ok(())
    }

    /// Each allocation on 100 more draining nodes waits for another of its group, which then turns healthy.
    async fn measure_reaction(&mut self) -> Result<(), BoxError> {
        let draining: Vec<usize> = (50..NODES).step_by(1000).collect();
        let held: Vec<usize> = draining.iter().flat_map(|node| fleet::allocations_on(*node)).collect();
        for number in &held {
            self.engine.observe(fleet::allocation(fleet::sibling(*number)).healthy(None))?;
        }
        self.drain(&draining).await?;
        self.settle().await;

        let commits_before = self.commits();
        let mut times = Vec::new();
        for number in held {
            let observation = fleet::allocation(fleet::sibling(number)).healthy(true);
            let observed_at = Instant::now();
            self.engine.observe(observation)?;
            let Received { at, kind } = self.next_action().await?;
            if !matches!(&kind, ActionKind::Move { allocation, .. } if *allocation == fleet::allocation_id(number))
            {
                return Err(format!("expected the move of allocation {number}, and got {kind:?}").into());
            }
            times.push(at - observed_at);
            sleep(Duration::from_millis(5)).await;
        }
        let commits = self.commits() - commits_before;
        println!("observation to action, {} moves: {}, {commits} commits", times.len(), quantiles(times));
        Ok(())
    }

    /// Starts the drains, and answers their cordons once all have been asked for.
    async fn drain(&mut self, nodes: &[usize]) -> Result<(), BoxError> {
        self.engine.drain(&Drain::nodes(nodes.iter().copied().map(fleet::node_id))).await?;
        for _ in nodes {
            self.next_action().await?;
        }
        for node in nodes {
            self.engine.observe(fleet::node(*node).schedulable(false))?;
        }
        Ok(())
    }

    async fn next_action(&mut self) -> Result<Received, BoxError> {
        Ok(timeout(PATIENCE, self.actions.recv()).await?.ok_or("the engine has stopped")?)
    }

    /// Observations are taken in order, so once a new node shows, all before it have reached the state.
    async fn wait_until_taken_in(&mut self) -> Result<(), BoxError> {
        self.markers += 1;
        let marker = format!("marker-{}", self.markers);
        self.engine.observe(Node::new(&marker))?;
        let shown = async {
            while self.engine.drain_progress(&marker).is_err() {
                sleep(Duration::from_millis(2)).await;
            }
        };
        Ok(timeout(PATIENCE, shown).await?)
    }

    /// Waits until nothing has been written for a second.
    async fn settle(&self) {
        loop {
            let commits = self.commits();
            sleep(Duration::from_secs(1)).await;
            if self.commits() == commits {
                return;
            }
        }
    }

    fn commits(&self) -> u64 {
        self.engine.metrics().commit_times.count
    }
}
