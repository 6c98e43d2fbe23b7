//! A host with its own placement and its own way to its machines and disks, and no HTTP at all.
//!
//! ```sh
//! cargo run --example own_parts --no-default-features
//! ```

use unmoor::{
    Candidate, Controller, Drain, Engine, Error, Event, Events, Group, Job, JobKind, Node, Nodes,
    PendingAnswer, Placement, Placer, Report, StorageAnswer, StorageCall, Volume,
};

/// Fills the fullest node first, where unmoor would spread.
struct Pack;

impl Placer for Pack {
    fn place<'a>(&self, placement: &Placement<'a>) -> Option<Candidate<'a>> {
        placement.candidates().min_by_key(Candidate::free_memory_mb)
    }
}

/// Stands in for a cloud's disk API, and for unmounting on its machines.
struct Cloud;

impl Nodes for Cloud {
    fn controllers(&self) -> Vec<Controller> {
        let mut controller = Controller::default();
        controller.plugin_id = "cloud".into();
        controller.capabilities = vec!["attach".into()];
        vec![controller]
    }

    fn call(&self, call: StorageCall) -> Option<PendingAnswer> {
        Some(Box::pin(async move {
            println!("cloud: {:?} {} on {}", call.kind, call.external_id, call.external_node_id);
            StorageAnswer::new("OK", "")
        }))
    }
}

/// Stands in for a machine, which starts and stops things at once.
async fn machine(engine: Engine, name: &str) -> Result<(), Error> {
    let follow = async {
        let mut index = 0;
        loop {
            let (assignments, next_index) = engine.assignments(name, index).await?;
            index = next_index;
            for alloc in assignments {
                if alloc.should_run {
                    for volume in &alloc.volumes {
                        engine.claim(name, &alloc.id, volume).await?;
                    }
                }
                let report = if alloc.should_run { Report::Healthy } else { Report::Complete };
                engine.report(name, &[(&alloc.id, report)]).await?;
            }
        }
    };
    let beat = async {
        loop {
            tokio::time::sleep(engine.heartbeat(name).await? / 2).await;
        }
    };
    tokio::select! { failed = follow => failed, failed = beat => failed }
}

async fn until_healthy(events: &mut Events) {
    while let Some(event) = events.next().await {
        if let Event::Healthy { job, node, .. } = event {
            return println!("{job} is healthy on {node}");
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let builder = Engine::builder("[store]\nkind = 'memory'".parse()?);
    let engine = builder.placer(Pack).nodes(Cloud).open().await?;
    let mut events = engine.events();
    let mut machines = tokio::task::JoinSet::new();
    for (name, memory_mb) in [("small", 1024), ("medium", 4096), ("large", 16384)] {
        let mut node = Node::new(name, 4000, memory_mb);
        node.plugins.insert("cloud".into(), name.into());
        engine.register_node(node).await?;
        machines.spawn(machine(engine.clone(), name));
    }

    engine.register_volume(Volume::new("data", "cloud", "vol-1")).await?;
    let mut group = Group::new("main", 1, ["postgres"]);
    group.volumes.push("data".into());
    engine.run_job(Job::new("db", JobKind::Service, [group])).await?;
    until_healthy(&mut events).await;

    engine.drain(&Drain::nodes(["small"])).await?;
    println!("small is {:?}", engine.drain_ended("small").await?.state);
    until_healthy(&mut events).await;
    machines.shutdown().await;
    engine.shutdown().await
}
