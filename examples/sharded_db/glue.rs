//! All that ties the database to unmoor.

use unmoor::attach::{Action, ActionKind, Answer, BoxError, Orchestrator};
use unmoor::attach::{Allocation, Group, Node, NodeState, Observation};
use unmoor::{DrainState::Drained, DrainState::InStep, Engine, Error, ErrorKind, FleetStatus, Step};

use crate::database::{Database, HANDOVER_TIME, REPLICAS, Record, Watch};

impl Orchestrator for Database {
    async fn perform(&self, action: Action) -> Result<Answer, BoxError> {
        match action.kind {
            ActionKind::Cordon { node } => self.close(&node),
            ActionKind::Uncordon { node } => self.open(&node),
            ActionKind::Move { allocation, .. } if self.is_leader(&allocation) => {
                self.transfer_leadership(&allocation);
                return Ok(Answer::retry_after(HANDOVER_TIME, "its leadership is moving"));
            }
            ActionKind::Move { allocation, .. } => {
                if self.relocate(&allocation).is_err() {
                    return Ok(Answer::not_yet("no server in a free rack has room"));
                }
            }
            _ => return Ok(Answer::unsupported()),
        }
        Ok(Answer::accepted())
    }

    async fn inspect(&self, _node: &str) -> Result<Vec<Observation>, BoxError> {
        Ok(self.records().into_iter().map(observation).collect())
    }
}

fn observation(record: Record) -> Observation {
    match record {
        Record::Server(server) => {
            let state = if server.is_reachable { NodeState::Up } else { NodeState::Down };
            Node::new(server.name).label("rack", server.rack).state(state).schedulable(server.is_open).into()
        }
        Record::Shard(name) => Group::service(name, REPLICAS).max_parallel(1).into(),
        Record::Replica(replica) => {
            let health = if replica.is_in_sync { Some(true) } else { None };
            Allocation::new(replica.id, replica.shard, replica.server).healthy(health).into()
        }
        Record::ReplicaDropped(id) => Observation::allocation_gone(id),
    }
}

/// Tells the engine what there is, and from then on of each change.
/// If it refuses one, it takes no action until this is called again, and gives that as its reason.
pub async fn adopt(engine: Engine, mut watch: Watch) -> Result<(), Error> {
    engine.sync(watch.records.into_iter().map(observation)).await?;
    tokio::spawn(async move {
        while let Some(change) = watch.changes.recv().await {
            engine.observe(observation(change))?;
        }
        engine.feed_broken()
    });
    Ok(())
}

/// Upgrades each server that a fleet drain has emptied. A step that a restart has cut short runs again.
pub async fn run_upgrades(engine: &Engine, database: &Database) -> Result<(), Error> {
    let mut events = engine.events();
    while let Some(roll) = engine.fleet_drains()?.into_iter().find(|it| it.status == FleetStatus::Running) {
        for node in roll.out.iter().filter(|it| matches!(it.state, Drained | InStep)) {
            if node.state == Drained {
                match engine.fleet_step(&roll.id, &node.name, Step::Begun).await {
                    // A pause or a break in the feed has come between. An event follows when it ends.
                    Err(error) if error.kind() == ErrorKind::Conflict => continue,
                    begun => begun?,
                }
            }
            database.upgrade(&node.name).await;
            engine.fleet_step(&roll.id, &node.name, Step::Done).await?;
        }
        events.next().await;
    }
    Ok(())
}
