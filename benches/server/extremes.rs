//! Deadlines while the server is at its busiest, and servers with a million allocations.

use std::{
    process::Stdio,
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use serde_json::json;
use tokio::{process::Command, time::sleep_until};

use crate::{
    Options,
    api::{constrained, job},
    fleet::{Fleet, Ledger, register},
    growth::NO_HEARTBEATS,
    link::Link,
    median, print_head, print_row,
    server::{Server, directory_on_disk},
    show_time,
};

/// Requests in flight while a cluster is being filled.
const AT_ONCE: usize = 200;
const LATENESS: &str = "Lateness of a deadline while a job of 50,000 is placed and listed";
const START_UP: &str = "Start-up with 1,000,000 allocations on 100,000 nodes";
const MOVE_COST: &str = "The server's CPU time for a move";
const FLEET_SCENARIO: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../config/scenarios/fleet.toml");

pub async fn print_table(options: &Options) -> Result<()> {
    print_head(&["Case", "Result"]);
    if options.wants(LATENESS) {
        let mut times = Vec::new();
        for _ in 0..options.runs {
            times.extend(lateness_under_load(options).await?);
        }
        times.sort();
        let [middle, p99] = [50, 99].map(|percent| show_time(times[times.len() * percent / 100]));
        let result = format!("{middle} at the median and {p99} at p99, of {} deadlines", times.len());
        print_row(&[LATENESS, &result]);
    }
    if options.wants(MOVE_COST) {
        print_move_cost(options).await?;
    }
    if options.wants(START_UP) {
        print_start_up(options).await?;
    }
    Ok(())
}

/// The lateness of each deadline that falls due while the server is busy, as the node sees it.
async fn lateness_under_load(options: &Options) -> Result<Vec<Duration>> {
    const DEADLINES: u32 = 500;
    const APART: Duration = Duration::from_millis(10);
    let server = Server::unmoor(options, NO_HEARTBEATS, &[]).await?;
    let mut fleet = Fleet::default();
    let draining = register(&server, 0..DEADLINES as usize, |_| (1, json!({}))).await?;
    for node in &draining {
        fleet.connect(node).await?;
    }
    server.api.place(&job("report", "batch", draining.len())).await?;
    fleet.until("the batch work", |ledger| ledger.healthy() == draining.len()).await?;
    register(&server, draining.len()..draining.len() + 5000, |_| (20, json!({ "pool": "web" }))).await?;

    let busy_from = Instant::now() + Duration::from_secs(3);
    let deadlines: Vec<Instant> = (0..DEADLINES).map(|number| busy_from + APART * number).collect();
    for (node, deadline) in draining.iter().zip(&deadlines) {
        let left = deadline.checked_duration_since(Instant::now()).context("the drains start too slowly")?;
        server.api.drain(&node.id, left).await?;
    }
    sleep_until(busy_from.into()).await;
    let large = constrained(job("web", "service", 50_000), &[["${meta.pool}", "=", "web"]]);
    let list_all_along = async {
        loop {
            server.api.download("allocations").await?;
        }
    };
    tokio::select! { placed = server.api.place(&large) => placed?, failed = list_all_along => return failed }
    server.api.download("job/web/allocations").await?;
    let busy_until = Instant::now();

    fleet.until("the forced stops", |ledger| ledger.healthy() == 0).await?;
    let ledger = fleet.ledger().borrow();
    let while_busy = draining.iter().zip(deadlines).filter(|(_, deadline)| *deadline <= busy_until);
    while_busy
        .map(|(node, deadline)| {
            ledger.stopped_at[&node.id].checked_duration_since(deadline).context("a stop came early")
        })
        .collect()
}

/// A server whose nodes each run ten healthy allocations, in jobs of 20. The nodes are silent until they drain.
struct FullCluster {
    fleet: Fleet,
    undrained: Vec<Rc<Link>>,
    server: Server,
}

impl FullCluster {
    async fn start(options: &Options, nodes: usize) -> Result<Self> {
        let config =
            format!("{NO_HEARTBEATS}\n[http]\nrequests_per_second = 1000000\nmax_connections = 200000");
        let server = Server::unmoor(options, &config, &[]).await?;
        let undrained = register(&server, 0..nodes, |_| (10, json!({}))).await?;
        let place = async |number| {
            let mut job = job(&format!("job-{number}"), "service", 20);
            job["TaskGroups"][0]["Migrate"]["MaxParallel"] = 2.into();
            server.api.submit(&job).await.map(drop)
        };
        stream::iter(0..nodes / 2).map(place).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        server.cpu_time_at_rest().await?;
        let reports = stream::iter(&undrained).map(|node| node.report_all_healthy());
        reports.buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        Ok(Self { fleet: Fleet::default(), undrained, server })
    }

    /// Drains 100 more nodes onto as many new ones.
    async fn cpu_time_for_a_move(&mut self) -> Result<Duration> {
        const DRAINS: usize = 100;
        const MOVES: usize = DRAINS * 10;
        let first =
            self.undrained.len().checked_sub(DRAINS).context("no nodes are left; use fewer --runs")?;
        let draining = self.undrained.split_off(first);
        let whole = self.fleet.ledger().borrow().healthy() + MOVES;
        for node in &draining {
            self.fleet.connect(node).await?;
        }
        self.fleet.add(&self.server, DRAINS, 10).await?;
        self.fleet.until("the nodes' work", |ledger| ledger.healthy() == whole).await?;
        let before = self.server.cpu_time_at_rest().await?;
        try_join_all(draining.iter().map(|node| self.server.api.drain(&node.id, Duration::from_secs(3600))))
            .await?;
        let is_done =
            |ledger: &Ledger| ledger.healthy() == whole && draining.iter().all(|node| ledger.is_empty(node));
        self.fleet.until("the moves", is_done).await?;
        Ok(self.server.cpu_time_at_rest().await?.saturating_sub(before) / MOVES as u32)
    }
}

async fn print_move_cost(options: &Options) -> Result<()> {
    let mut clusters =
        [FullCluster::start(options, 1000).await?, FullCluster::start(options, 100_000).await?];
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..options.runs {
        for (cluster, times) in clusters.iter_mut().zip(&mut times) {
            times.push(cluster.cpu_time_for_a_move().await?);
        }
    }
    let [small, large] = times.map(median);
    let ratio = large.div_duration_f64(small);
    let result =
        format!("{} at 1,000 nodes and {} at 100,000: {ratio:.1}×", show_time(small), show_time(large));
    print_row(&[MOVE_COST, &result]);
    Ok(())
}

async fn print_start_up(options: &Options) -> Result<()> {
    let dir = directory_on_disk()?;
    let snapshot = dir.path().join("fleet.snapshot").display().to_string();
    let mut simulate = Command::new(&options.unmoor);
    simulate.args(["simulate", FLEET_SCENARIO, "--cost", "--snapshot", &snapshot]).stdout(Stdio::null());
    ensure!(simulate.status().await?.success(), "the simulation has failed");

    let mut server = Server::unmoor(options, NO_HEARTBEATS, &["--restore", &snapshot]).await?;
    let mut times = Vec::new();
    let mut peaks = Vec::new();
    for _ in 0..options.runs {
        times.push(server.restart(options).await?);
        server.cpu_time_at_rest().await?;
        peaks.push(server.peak_mib()?);
    }
    let result = format!("Serving after {}, with a peak of {} MiB", show_time(median(times)), median(peaks));
    print_row(&[START_UP, &result]);

    let peak_before = server.peak_mib()?;
    let began = Instant::now();
    let megabytes = server.api.download("allocations").await? / 1_000_000;
    let time = show_time(began.elapsed());
    let growth = server.peak_mib()? - peak_before;
    print_row(&[
        "Listing them all",
        &format!("{megabytes} MB in {time}, which raises the peak by {growth} MiB"),
    ]);
    Ok(())
}
