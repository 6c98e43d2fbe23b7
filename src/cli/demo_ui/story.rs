//! The demo's scenes. Each leaves the cluster healthy, so that they can repeat.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use tokio::time::sleep;

use super::{
    Speed,
    hooks::{Hooks, PATCH},
    layout::{self, DATABASE, SEARCH, SPARE},
    machine::Machine,
};
use crate::{
    api::{Drain, DrainState, FleetStatus, MaxNodes},
    cli::output::print,
    engine::Engine,
};

const LOOK_INTERVAL: Duration = Duration::from_millis(50);
const STEP_TIMEOUT: Duration = Duration::from_secs(180);
/// How long trouble lasts, so that there is time to click through its causes.
const TROUBLE_SECONDS: u64 = 25;
const CALM_SECONDS: u64 = 6;
const NODE_WITH_FULL_DISK: &str = "worker-b1";

#[derive(Clone, Copy)]
enum Scene {
    Roll,
    NoRoom,
    DeadNode,
    FailedHook,
}

pub struct Story {
    engine: Engine,
    hooks: Arc<Hooks>,
    speed: Speed,
    /// Those that have power, by name.
    machines: BTreeMap<String, Machine>,
    /// The empty node that is kept out of service until a drain is stuck without it.
    spare: String,
}

impl Story {
    pub fn new(engine: Engine, hooks: Arc<Hooks>, speed: Speed) -> Self {
        Self { engine, hooks, speed, machines: BTreeMap::new(), spare: SPARE.into() }
    }

    /// Returns only with an error.
    pub async fn play(mut self) -> Result<()> {
        self.set_the_stage().await?;
        for scene in [Scene::Roll, Scene::NoRoom, Scene::DeadNode, Scene::FailedHook].into_iter().cycle() {
            self.speed.wait(CALM_SECONDS).await;
            // The server takes commands, so a viewer may have changed the plot.
            if let Err(error) = self.play_scene(scene).await {
                print(format!("  The scene was cut short: {error:#}."));
                self.tidy_up().await?;
            }
        }
        Ok(())
    }

    async fn set_the_stage(&mut self) -> Result<()> {
        self.power_on_all().await?;
        self.engine.set_eligible(&self.spare, false).await?;
        self.engine.register_volume(layout::volume()).await?;
        for job in layout::jobs() {
            self.engine.run_job(job).await?;
        }
        self.until_healthy().await?;
        print(format!("{} nodes in four racks run six services and a database.", self.machines.len()));
        Ok(())
    }

    async fn play_scene(&mut self, scene: Scene) -> Result<()> {
        match scene {
            Scene::Roll => self.roll().await?,
            Scene::NoRoom => self.no_room().await?,
            Scene::DeadNode => self.dead_node().await?,
            Scene::FailedHook => self.failed_hook().await?,
        }
        self.until_healthy().await?;
        print("  Every service is healthy.");
        Ok(())
    }

    async fn roll(&self) -> Result<()> {
        print("\nA roll patches the web nodes, rack by rack and three at a time.");
        let roll = self.start_roll("web", 3).await?;
        self.until_roll_is(&roll, FleetStatus::Complete).await?;
        print("  The roll is complete.");
        Ok(())
    }

    async fn no_room(&mut self) -> Result<()> {
        let node = self.node_of(SEARCH)?;
        print(format!("\nThe drain of {node} is stuck: no other node has room for its part of {SEARCH}."));
        let drain = Drain {
            deadline: Some(Duration::from_secs(1800)),
            reason: "a fan has failed".into(),
            ..Drain::nodes([&node])
        };
        self.operator().drain(&drain).await?;
        self.speed.wait(TROUBLE_SECONDS).await;
        print(format!("  The operator puts the spare {} into service.", self.spare));
        self.operator().set_eligible(&self.spare, true).await?;
        until("the drain", || Ok(self.engine.drain_progress(&node)?.state != DrainState::Draining)).await?;
        ensure!(self.engine.drain_progress(&node)?.state == DrainState::Drained, "the drain was cancelled");
        print(format!("  {node} is drained, and is the spare from now on."));
        self.spare = node;
        Ok(())
    }

    async fn dead_node(&mut self) -> Result<()> {
        let node = self.node_of(DATABASE)?;
        print(format!(
            "\n{node} dies with the database's volume. Nothing may write to that until the node is fenced."
        ));
        self.machines.remove(&node);
        until("the database to move", || Ok(self.node_of(DATABASE).is_ok_and(|now| now != node))).await?;
        print(format!(
            "  A hook has powered {node} off, and the volume is now on {}.",
            self.node_of(DATABASE)?
        ));
        self.speed.wait(CALM_SECONDS).await;
        self.power_on_all().await?;
        print(format!("  {node} is repaired."));
        Ok(())
    }

    async fn failed_hook(&self) -> Result<()> {
        print("\nA roll patches the workers.");
        self.hooks.set_full_disk(Some(NODE_WITH_FULL_DISK));
        let roll = self.start_roll("worker", 1).await?;
        self.until_roll_is(&roll, FleetStatus::Paused).await?;
        print(format!("  The hook has failed on {NODE_WITH_FULL_DISK}, which pauses the roll."));
        self.speed.wait(TROUBLE_SECONDS).await;
        print("  The operator frees its disk, and resumes the roll.");
        self.hooks.set_full_disk(None);
        if self.status_of(&roll)? == FleetStatus::Paused {
            self.operator().resume_fleet_drain(&roll).await?;
        }
        self.until_roll_is(&roll, FleetStatus::Complete).await
    }

    /// Undoes whatever a scene has left half done.
    async fn tidy_up(&mut self) -> Result<()> {
        self.hooks.set_full_disk(None);
        self.power_on_all().await?;
        // Each of these is refused if it is not needed, or no longer is.
        for roll in self.engine.fleet_drains()? {
            let _ = self.operator().cancel_fleet_drain(&roll.id).await;
        }
        for node in self.engine.nodes()? {
            if node.is_draining {
                let _ = self.operator().cancel_drain(&node.name).await;
            }
            if !node.is_eligible {
                let _ = self.operator().set_eligible(&node.name, true).await;
            }
        }
        let in_use = self.engine.allocations(SEARCH)?;
        let is_free = |name: &&String| !in_use.iter().any(|alloc| alloc.should_run && alloc.node == **name);
        if let Some(spare) = self.machines.keys().filter(|name| name.starts_with(SEARCH)).find(is_free) {
            self.spare = spare.clone();
            let _ = self.operator().set_eligible(spare, false).await;
        }
        Ok(())
    }

    fn operator(&self) -> Engine {
        self.engine.acting_as("demo", "")
    }

    async fn power_on_all(&mut self) -> Result<()> {
        for node in layout::nodes() {
            if !self.machines.contains_key(&node.name) {
                let name = node.name.clone();
                self.machines.insert(name, Machine::power_on(&self.engine, node, self.speed).await?);
            }
        }
        Ok(())
    }

    async fn start_roll(&self, class: &str, max_nodes: u32) -> Result<String> {
        let drain = Drain {
            selector: Some(format!("class={class}")),
            by: Some("meta.rack".into()),
            max_nodes: Some(MaxNodes::Count(max_nodes)),
            hook: Some(PATCH.into()),
            deadline: Some(Duration::from_secs(600)),
            reason: "kernel update".into(),
            ..Drain::default()
        };
        self.operator().drain(&drain).await?.fleet_drain.context("no roll has begun")
    }

    fn status_of(&self, roll: &str) -> Result<FleetStatus> {
        let rolls = self.engine.fleet_drains()?;
        Ok(rolls.iter().find(|other| other.id == roll).context("the roll is gone")?.status)
    }

    async fn until_roll_is(&self, roll: &str, wanted: FleetStatus) -> Result<()> {
        until("the roll", || match self.status_of(roll)? {
            status if status == wanted => Ok(true),
            FleetStatus::Canceled | FleetStatus::Complete => bail!("the roll has ended"),
            _ => Ok(false),
        })
        .await
    }

    /// A node on which the job is healthy.
    fn node_of(&self, job: &str) -> Result<String> {
        let allocs = self.engine.allocations(job)?;
        let healthy = allocs.into_iter().find(|alloc| alloc.should_run && alloc.healthy == Some(true));
        Ok(healthy.with_context(|| format!("{job} has no healthy allocation"))?.node)
    }

    async fn until_healthy(&self) -> Result<()> {
        until("every service to be healthy", || Ok(self.engine.metrics().services.short_groups.is_empty()))
            .await
    }
}

async fn until(what: &str, is_done: impl Fn() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !is_done()? {
        ensure!(began.elapsed() < STEP_TIMEOUT, "gave up waiting for {what}");
        sleep(LOOK_INTERVAL).await;
    }
    Ok(())
}
