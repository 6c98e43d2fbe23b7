//! A sharded database that keeps its own placement, and has an attached engine decide when a replica may move.
//!
//! Run it with `cargo run --example sharded_db --no-default-features`. `database.rs` knows nothing of unmoor,
//! `glue.rs` ties the two together, and this file plays the operator.

mod database;
mod glue;
#[cfg(test)]
mod tests;

use std::{path::Path, time::Duration};

use tokio::time::{sleep, timeout};
use unmoor::{Drain, Engine, Event, Events, FleetStatus, attach::BoxError};

use database::{Database, Layout};

const LAYOUT: Layout = Layout { racks: &["a", "b", "c", "d"], servers_per_rack: 3, shards: 12 };
/// A server that is unreachable for this long is lost.
const CONFIG: &str = "heartbeat.grace = '500ms'";
const TIME_LIMIT: Duration = Duration::from_secs(120);

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let database = Database::new(&LAYOUT).map_err(|_| "the shards do not fit on the servers")?;
    let data_dir = tempfile::tempdir()?;
    timeout(TIME_LIMIT, operate(&database, data_dir.path())).await??;

    let audit = database.audit();
    if !audit.violations.is_empty() {
        return Err(audit.violations.join("; ").into());
    }
    println!("{} replicas moved, {} after handing over leadership.", audit.relocations, audit.handovers);
    println!("No move left a shard under two healthy replicas, and no leader was removed.");
    Ok(())
}

async fn operate(database: &Database, data_dir: &Path) -> Result<(), BoxError> {
    let engine = adopt_fleet(database, data_dir).await?;
    begin_upgrade(&engine, database).await?;

    println!("Restarting the engine in mid-drain.");
    engine.shutdown().await?;
    let engine = open_engine(database, data_dir).await?;
    tokio::spawn(narrate(engine.events(), database.clone()));
    glue::adopt(engine.clone(), database.watch()).await?;

    finish_upgrade(&engine, database).await?;
    lose_server(database).await;
    Ok(engine.shutdown().await?)
}

async fn open_engine(database: &Database, data_dir: &Path) -> Result<Engine, unmoor::Error> {
    Engine::builder(CONFIG.parse()?).data_dir(data_dir).attach(database.clone()).open().await
}

async fn adopt_fleet(database: &Database, data_dir: &Path) -> Result<Engine, BoxError> {
    let before = database.records();
    let engine = open_engine(database, data_dir).await?;
    glue::adopt(engine.clone(), database.watch()).await?;
    // The engine gets time in which it could act.
    sleep(Duration::from_millis(200)).await;
    if database.records() != before {
        return Err("adopting the fleet has changed it".into());
    }
    println!("Adopted {} servers and {} shards. Nothing moved.", engine.nodes()?.len(), LAYOUT.shards);
    Ok(engine)
}

/// Returns once the first replica is on its way.
async fn begin_upgrade(engine: &Engine, database: &Database) -> Result<(), BoxError> {
    println!("Upgrading rack a, one server at a time, while a follower of shard-1 lags.");
    database.lag("shard-1", "a1", Duration::from_secs(1));
    let mut drain = Drain::default();
    drain.selector = Some("meta.rack=a".into());
    drain.has_step = true;
    engine.drain(&drain).await?;

    let mut changes = database.watch().changes;
    while database.audit().relocations == 0 {
        changes.recv().await;
    }
    Ok(())
}

async fn finish_upgrade(engine: &Engine, database: &Database) -> Result<(), BoxError> {
    sleep(Duration::from_millis(300)).await;
    if let Some(reason) = engine.drain_progress("a1")?.reason {
        println!("  a1 waits for {}: {}", reason.name, reason.text);
    }
    glue::run_upgrades(engine, database).await?;
    if let Some(roll) = engine.fleet_drains()?.iter().find(|roll| roll.status != FleetStatus::Complete) {
        return Err(format!("the upgrade has stopped: {:?}", roll.pause_reason).into());
    }
    database.fully_replicated().await;
    let upgraded = database.servers().iter().filter(|server| server.is_upgraded && server.is_open).count();
    println!("{upgraded} servers are upgraded and back in service.");
    Ok(())
}

async fn lose_server(database: &Database) {
    println!("Server c2 dies with {} replicas.", database.replicas_on("c2").len());
    database.crash("c2");
    database.fully_replicated().await;
    println!("Every shard has three healthy replicas again.");
}

async fn narrate(mut events: Events, database: Database) {
    while let Some(event) = events.next().await {
        match event {
            Event::DrainEnded { node, is_complete: true, .. } => {
                println!("  {node} is drained, and holds {} replicas", database.replicas_on(&node).len());
            }
            Event::NodeLost { node, .. } => println!("  {node} is lost"),
            _ => {}
        }
    }
}
