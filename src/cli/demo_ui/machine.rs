//! A simulated machine, which pretends to run whatever it is assigned, and storage that does whatever it is asked.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{Speed, layout::PLUGIN};
use crate::{
    api::{Assignment, Controller, Error, Node, Nodes, PendingAnswer, Report, StorageAnswer, StorageCall},
    engine::Engine,
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// After a longer silence, as when the demo was suspended, the engine may be waiting for a report.
const LONG_SILENCE: Duration = Duration::from_secs(2);

/// Dropping it cuts its power.
pub struct Machine {
    _running: AbortOnDropHandle<()>,
}

#[derive(Clone)]
struct Worker {
    engine: Engine,
    node: String,
    speed: Speed,
}

/// What is being done about one allocation.
struct Task {
    should_run: bool,
    _work: AbortOnDropHandle<Result<(), Error>>,
}

impl Machine {
    pub async fn power_on(engine: &Engine, node: Node, speed: Speed) -> Result<Self, Error> {
        let worker = Worker { engine: engine.clone(), node: node.name.clone(), speed };
        engine.register_node(node).await?;
        engine.report(&worker.node, &[]).await?;
        let running = async move {
            // Either ends only when the engine has stopped, or someone has purged the node.
            let _ = tokio::try_join!(worker.send_heartbeats(), worker.follow_assignments());
        };
        Ok(Self { _running: AbortOnDropHandle::new(tokio::spawn(running)) })
    }
}

impl Worker {
    async fn send_heartbeats(&self) -> Result<(), Error> {
        loop {
            let last_heard = Instant::now();
            sleep(HEARTBEAT_INTERVAL).await;
            self.engine.heartbeat(&self.node).await?;
            if last_heard.elapsed() > LONG_SILENCE {
                self.engine.report(&self.node, &[]).await?;
            }
        }
    }

    async fn follow_assignments(&self) -> Result<(), Error> {
        let mut tasks: BTreeMap<String, Task> = BTreeMap::new();
        let mut index = 0;
        loop {
            let (assignments, next_index) = self.engine.assignments(&self.node, index).await?;
            index = next_index;
            let mut old_tasks = std::mem::take(&mut tasks);
            for assignment in assignments {
                let id = assignment.id.clone();
                let unchanged = old_tasks.remove(&id).filter(|task| task.should_run == assignment.should_run);
                tasks.insert(id, unchanged.unwrap_or_else(|| self.begin(assignment)));
            }
        }
    }

    fn begin(&self, assignment: Assignment) -> Task {
        let should_run = assignment.should_run;
        let worker = self.clone();
        let work = async move {
            if should_run { worker.start(&assignment).await } else { worker.stop(&assignment).await }
        };
        Task { should_run, _work: AbortOnDropHandle::new(tokio::spawn(work)) }
    }

    async fn start(&self, assignment: &Assignment) -> Result<(), Error> {
        for volume in &assignment.volumes {
            self.engine.claim(&self.node, &assignment.id, volume).await?;
        }
        self.engine.report(&self.node, &[(&assignment.id, Report::Running)]).await?;
        self.speed.wait(2).await;
        self.engine.report(&self.node, &[(&assignment.id, Report::Healthy)]).await
    }

    async fn stop(&self, assignment: &Assignment) -> Result<(), Error> {
        self.speed.wait(1).await;
        self.engine.report(&self.node, &[(&assignment.id, Report::Complete)]).await
    }
}

pub struct Disks;

impl Nodes for Disks {
    fn controllers(&self) -> Vec<Controller> {
        vec![Controller {
            plugin_id: PLUGIN.into(),
            provider: "disks.example.com".into(),
            version: "1.0".into(),
            capabilities: vec!["attach".into()],
        }]
    }

    fn call(&self, _: StorageCall) -> Option<PendingAnswer> {
        Some(Box::pin(async { StorageAnswer::new("OK", "") }))
    }
}
