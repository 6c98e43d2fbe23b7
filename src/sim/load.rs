//! A scenario played in real time against a real server, which is left as it was found.

use std::{rc::Rc, time::Duration};

use anyhow::{Context, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::{Method, StatusCode};
use rustix::process::{Resource, getrlimit};
use serde_json::{Value, json};
use tokio::time::sleep;
use uuid::Uuid;

use super::{
    Report, Scenario,
    metrics::Metrics,
    remote::{Remote, SHORT_REQUESTS},
    world::{RETRY_INTERVAL, World},
};
use crate::client::{Client, ClientError};

/// In the meta of a run's namespace.
const MARK: &str = "unmoor.load";
const REMOVALS_AT_ONCE: usize = 128;
const REMOVAL_TRIES: u32 = 20;

/// Whether to run against a cluster that has real nodes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RealNodes {
    Allow,
    Refuse,
}

pub struct Load {
    remote: Rc<Remote>,
    scenario: Scenario,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

/// The namespaces of runs that are under way, or were killed before they could clean up.
pub async fn other_runs(client: &Client) -> Result<Vec<String>, ClientError> {
    let namespaces = client.list::<Value>(&["namespaces"], &[]).await?;
    Ok(namespaces
        .iter()
        .filter(|namespace| namespace["Meta"][MARK] == "true")
        .map(|namespace| text(&namespace["Name"]))
        .collect())
}

fn check_files(scenario: &Scenario) -> anyhow::Result<()> {
    let polls = if scenario.jobs.iter().any(|jobs| jobs.volume) { 2 } else { 1 };
    let needed = scenario.nodes() * polls + 2 * SHORT_REQUESTS as u64;
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    ensure!(
        needed <= limit,
        "this fleet takes {needed} connections, and only {limit} files may be open; raise `ulimit -n`, or use fewer nodes"
    );
    Ok(())
}

impl Load {
    /// Looks at the cluster, and changes nothing.
    pub async fn prepare(
        mut scenario: Scenario,
        client: Client,
        token: Option<String>,
        real_nodes: RealNodes,
    ) -> anyhow::Result<Self> {
        check_files(&scenario)?;
        scenario.engine.heartbeat = Metrics::fetch(&client).await?.heartbeat().context(
            "that server does not show its heartbeat settings; it must be unmoor, of this version or later",
        )?;
        let runs = other_runs(&client).await?;
        let nodes = client.list::<Value>(&["nodes"], &[]).await?;
        let real: Vec<&Value> =
            nodes.iter().filter(|node| !runs.contains(&text(&node["NodeClass"]))).collect();
        if real_nodes == RealNodes::Refuse
            && let Some(first) = real.first()
        {
            bail!(
                "the cluster has real nodes, such as {:?} ({} in all), and the load would slow its server down; \
                 use a server of its own, or pass --allow-real-nodes",
                text(&first["Name"]),
                real.len()
            );
        }
        let namespace = format!("load-{}", &Uuid::new_v4().to_string()[..8]);
        Ok(Self { remote: Rc::new(Remote::new(client, namespace, token)), scenario })
    }

    pub fn namespace(&self) -> &str {
        &self.remote.namespace
    }

    /// `None` if `stop` came first. It needs a `LocalSet`, and must be followed by [`clean_up`].
    pub async fn run(
        &self,
        seed: u64,
        progress: impl Fn(f64),
        stop: impl Future<Output = ()>,
    ) -> anyhow::Result<Option<Report>> {
        let remote = &self.remote;
        let body = json!({ "Name": remote.namespace, "Description": "Made by `unmoor load`", "Meta": { MARK: "true" } });
        remote.operator.put::<Value>(&["namespace"], &body).await?;
        let world = World::new(self.scenario.clone(), seed, Some(remote.clone()));
        let ran_to_end = tokio::select! {
            biased;
            () = stop => false,
            () = remote.is_aborted.cancelled() => false,
            () = sleep(self.scenario.longest_run()) => {
                remote.abort("the run's time is up, and the server has not kept pace; raise `settle`".into());
                false
            }
            () = world.has_failed.cancelled() => true,
            () = super::play(&world, progress) => true,
        };
        let report = world.finish(seed);
        match remote.abort_reason.take() {
            Some(why) => bail!(why),
            None => Ok(ran_to_end.then_some(report)),
        }
    }
}

/// Waits out a server that is busy, or that has yet to stop what stands in the way.
async fn remove(
    client: &Client,
    method: Method,
    path: &[&str],
    query: &[(&str, &str)],
) -> Result<(), ClientError> {
    let mut tries = 1;
    loop {
        match client.send::<Value>(client.request(method.clone(), path).query(query)).await {
            Err(error) if error.status() == Some(StatusCode::NOT_FOUND) => return Ok(()),
            Err(error) if tries < REMOVAL_TRIES && error.status() != Some(StatusCode::FORBIDDEN) => {
                tries += 1
            }
            outcome => return outcome.map(drop),
        }
        sleep(RETRY_INTERVAL).await;
    }
}

async fn remove_each(
    records: impl IntoIterator<Item = &Value>,
    remove: impl AsyncFn(String) -> Result<(), ClientError>,
) -> Result<(), ClientError> {
    let ids = stream::iter(records).map(|record| Ok(text(&record["ID"])));
    ids.try_for_each_concurrent(REMOVALS_AT_ONCE, |id| remove(id)).await
}

/// Removes a run's jobs, fleet drains, nodes, volumes, plugin and namespace. Its ended allocations are left to the collector.
pub async fn clean_up(client: &Client, namespace: &str) -> Result<(), ClientError> {
    let within = ("namespace", namespace);
    let jobs = client.list::<Value>(&["jobs"], &[within]).await?;
    remove_each(&jobs, async |id| {
        remove(client, Method::DELETE, &["job", &id], &[within, ("purge", "true")]).await
    })
    .await?;
    // A registration that was on its way when the run ended gets time to land.
    sleep(Duration::from_millis(200)).await;
    let nodes = client.list::<Value>(&["nodes"], &[]).await?;
    let own_nodes: Vec<&Value> = nodes.iter().filter(|node| node["NodeClass"] == namespace).collect();
    // The title of a run's fleet drain starts with the ID of its first node.
    let is_own =
        |fleet: &&Value| own_nodes.iter().any(|node| text(&fleet["Title"]).starts_with(&text(&node["ID"])));
    let is_open = |fleet: &&Value| fleet["Status"] == "running" || fleet["Status"] == "paused";
    let fleet_drains = client.list::<Value>(&["unmoor", "fleet"], &[]).await?;
    remove_each(fleet_drains.iter().filter(is_open).filter(is_own), async |id| {
        match client.put::<Value>(&["unmoor", "fleet", &id, "cancel"], &json!({})).await {
            // It has ended by itself meanwhile.
            Err(error) if error.status() == Some(StatusCode::CONFLICT) => Ok(()),
            outcome => outcome.map(drop),
        }
    })
    .await?;
    remove_each(own_nodes, async |id| remove(client, Method::PUT, &["node", &id, "purge"], &[]).await)
        .await?;
    let volumes = client.list::<Value>(&["volumes"], &[within, ("type", "csi")]).await?;
    remove_each(&volumes, async |id| {
        remove(client, Method::DELETE, &["volume", "csi", &id], &[within, ("force", "true")]).await
    })
    .await?;
    remove(client, Method::DELETE, &["plugin", "csi", namespace], &[]).await?;
    remove(client, Method::DELETE, &["namespace", namespace], &[]).await
}
