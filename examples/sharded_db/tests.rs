//! Kills the engine at each point of a run in turn, restarts it, and has the database judge the outcome.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::{Notify, mpsc},
    time::{sleep, timeout},
};
use unmoor::{
    Config, Drain, Engine, Error, FleetStatus, MaxNodes,
    attach::{
        Action, ActionKind, Answer, BoxError, MemoryStore, Observation, Orchestrator, Store, StoreError,
    },
};

use crate::{
    database::{Database, Layout, Watch},
    glue,
};

/// `a1`, `b1` and `c1` hold the same two shards, so a drain of two of them is bound by the budget.
const LAYOUT: Layout = Layout { racks: &["a", "b", "c"], servers_per_rack: 2, shards: 4 };
const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Point {
    BeforeCommit,
    AfterCommit,
    BeforeAction,
    BeforeAnswer,
    BeforeObservation,
}

/// Kills an engine once it has passed a number of points. From then on, nothing gets in or out.
#[derive(Default)]
struct KillSwitch {
    /// `None` never kills.
    points_allowed: Option<usize>,
    points_reached: Mutex<Vec<Point>>,
    killed: Notify,
}

impl KillSwitch {
    fn after(points: usize) -> Arc<Self> {
        Arc::new(Self { points_allowed: Some(points), ..Self::default() })
    }

    fn survives(&self, point: Point) -> bool {
        self.points_reached.lock().unwrap().push(point);
        if self.killed_at().is_none() {
            return true;
        }
        self.killed.notify_one();
        false
    }

    async fn pass(&self, point: Point) {
        if !self.survives(point) {
            pending().await
        }
    }

    fn killed_at(&self) -> Option<Point> {
        self.points_reached.lock().unwrap().get(self.points_allowed?).copied()
    }
}

/// What outlasts an engine.
#[derive(Clone)]
struct World {
    database: Database,
    store: MemoryStore,
    /// The IDs of the actions that have asked to move each replica.
    move_ids: Arc<Mutex<BTreeMap<String, BTreeSet<String>>>>,
}

/// One engine's way to the world.
#[derive(Clone)]
struct Link {
    world: World,
    switch: Arc<KillSwitch>,
}

impl Store for Link {
    async fn load(&self, term: u64) -> Result<BTreeMap<String, Vec<u8>>, StoreError> {
        self.world.store.load(term).await
    }

    async fn commit(&self, term: u64, writes: BTreeMap<String, Option<Vec<u8>>>) -> Result<(), StoreError> {
        if !self.switch.survives(Point::BeforeCommit) {
            return Err(StoreError::failed("killed"));
        }
        self.world.store.commit(term, writes).await?;
        if !self.switch.survives(Point::AfterCommit) {
            return Err(StoreError::failed("killed"));
        }
        Ok(())
    }
}

impl Orchestrator for Link {
    async fn perform(&self, action: Action) -> Result<Answer, BoxError> {
        self.switch.pass(Point::BeforeAction).await;
        if let ActionKind::Move { allocation, .. } = &action.kind {
            let mut move_ids = self.world.move_ids.lock().unwrap();
            move_ids.entry(allocation.clone()).or_default().insert(action.id.clone());
        }
        let answer = self.world.database.perform(action).await;
        self.switch.pass(Point::BeforeAnswer).await;
        answer
    }

    async fn inspect(&self, node: &str) -> Result<Vec<Observation>, BoxError> {
        self.switch.pass(Point::BeforeAnswer).await;
        self.world.database.inspect(node).await
    }
}

impl Link {
    fn watch(&self) -> Watch {
        let mut watch = self.world.database.watch();
        let (sender, changes) = mpsc::unbounded_channel();
        let switch = self.switch.clone();
        tokio::spawn(async move {
            while let Some(change) = watch.changes.recv().await {
                if !switch.survives(Point::BeforeObservation) || sender.send(change).is_err() {
                    return;
                }
            }
        });
        Watch { records: watch.records, changes }
    }

    /// Runs an engine until the scenario is over, or the engine is killed.
    async fn run_engine(self, scenario: Scenario) {
        let builder = Engine::builder(Config::default()).store(self.clone()).attach(self.clone());
        let run = builder.test(1, async |engine| {
            glue::adopt(engine.clone(), self.watch()).await?;
            scenario.play(&engine, &self.world.database).await
        });
        let outcome = tokio::select! {
            biased;
            () = self.switch.killed.notified() => return,
            outcome = run => outcome.flatten(),
        };
        if self.switch.killed_at().is_none() {
            outcome.unwrap();
        }
    }
}

#[derive(Clone, Copy)]
enum Scenario {
    UpgradeTwoServers,
    LoseServer,
}

impl Scenario {
    fn servers(self) -> &'static [&'static str] {
        match self {
            Self::UpgradeTwoServers => &["a1", "b1"],
            Self::LoseServer => &["a1"],
        }
    }

    /// Carries on from wherever the last engine was killed.
    async fn play(self, engine: &Engine, database: &Database) -> Result<(), Error> {
        match self {
            Self::UpgradeTwoServers => upgrade(engine, database, self.servers()).await?,
            Self::LoseServer => database.crash(self.servers()[0]),
        }
        database.fully_replicated().await;
        Ok(())
    }
}

async fn upgrade(engine: &Engine, database: &Database, servers: &[&str]) -> Result<(), Error> {
    let has_begun = database.servers().iter().any(|server| !server.is_open || server.is_upgraded);
    if engine.fleet_drains()?.is_empty() {
        assert!(!has_begun, "the engine has acted on a drain that it had not stored");
        let mut drain = Drain::nodes(servers.iter().copied());
        drain.max_nodes = Some(MaxNodes::Count(2));
        drain.has_step = true;
        engine.drain(&drain).await?;
    }
    glue::run_upgrades(engine, database).await?;
    assert_eq!(engine.fleet_drains()?[0].status, FleetStatus::Complete);
    for server in database.servers() {
        assert!(server.is_open, "{server:?}");
        assert_eq!(server.is_upgraded, servers.contains(&&*server.name), "{server:?}");
    }
    Ok(())
}

/// Returns the point at which the first engine was killed, or `None` if the run has no more points than that.
async fn kill_and_restart(scenario: Scenario, points: usize, downtime: Duration) -> Option<Point> {
    let database = Database::new(&LAYOUT).unwrap();
    let leaving: Vec<_> = scenario.servers().iter().flat_map(|server| database.replicas_on(server)).collect();
    let world = World { database, store: MemoryStore::new(), move_ids: Arc::default() };
    let switch = KillSwitch::after(points);
    let run = async {
        Link { world: world.clone(), switch: switch.clone() }.run_engine(scenario).await;
        sleep(downtime).await;
        Link { world: world.clone(), switch: Arc::default() }.run_engine(scenario).await;
    };
    let has_finished = timeout(HOUR, run).await.is_ok();

    let case = format!("killed at point {points}, {:?}, for {downtime:?}", switch.killed_at());
    assert!(has_finished, "{case}: a move was lost");
    let audit = world.database.audit();
    assert_eq!(audit.violations, [""; 0], "{case}");
    assert_eq!(audit.relocations, leaving.len(), "{case}");
    let move_ids = world.move_ids.lock().unwrap();
    for replica in leaving {
        assert_eq!(move_ids[&replica.id].len(), 1, "{case}: the ID of the move of {} changed", replica.id);
    }
    switch.killed_at()
}

async fn kill_at_every_point(scenario: Scenario) {
    // The next engine finds the database's work still under way, or else finished.
    for downtime in [Duration::ZERO, Duration::from_secs(5)] {
        let mut kills = Vec::new();
        while let Some(point) = kill_and_restart(scenario, kills.len(), downtime).await {
            kills.push(point);
        }
        println!("killed at each of {} points, for {downtime:?}", kills.len());
        assert_eq!(BTreeSet::from_iter(kills).len(), 5, "a kind of point was never reached");
    }
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_keeps_the_budget_and_every_move_wherever_the_engine_is_killed() {
    kill_at_every_point(Scenario::UpgradeTwoServers).await;
}

#[tokio::test(start_paused = true)]
async fn a_lost_servers_replicas_are_replaced_once_wherever_the_engine_is_killed() {
    kill_at_every_point(Scenario::LoseServer).await;
}

#[tokio::test(start_paused = true)]
async fn the_database_notices_moves_that_no_engine_has_paced() {
    let database = Database::new(&LAYOUT).unwrap();
    for replica in [database.replicas_on("a1"), database.replicas_on("b1")].concat() {
        database.relocate(&replica.id).unwrap();
    }
    database.fully_replicated().await;
    let violations = database.audit().violations.join("\n");
    assert!(violations.contains("while it led its shard"), "{violations}");
    assert!(violations.contains("left its shard 1 healthy"), "{violations}");
}

/// On real threads, the real clock and redb.
#[test]
fn the_example_runs() {
    crate::main().unwrap();
}

#[test]
fn the_glue_is_under_80_lines_and_the_database_needs_none_of_it() {
    let lines = include_str!("glue.rs").lines().count();
    assert!(lines < 80, "{lines} lines");
    assert!(!include_str!("database.rs").contains("unmoor"));
}

#[test]
fn the_docs_quote_the_glue_as_it_is() {
    assert!(include_str!("../../docs/embedding.md").contains(include_str!("glue.rs")));
}
