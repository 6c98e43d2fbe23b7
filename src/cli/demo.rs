//! `unmoor demo`: a server and agents in this process, running real processes, driven over HTTP.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinSet};

use super::{exit::INTERRUPTED, output::print, signals::stop_signal};
use crate::{
    agent::{self, Agent, Options},
    client::Client,
    config::{AgentConfig, Config, PluginConfig, PluginType},
    csi::dir_plugin,
    engine::Engine,
};

const NODES: [&str; 3] = ["node-1", "node-2", "node-3"];
const COUNT: usize = 6;
const MAX_PARALLEL: usize = 1;
const STEP_TIMEOUT: Duration = Duration::from_secs(20);
const CONFIG: &str = "[heartbeat]\nmin_ttl = \"1s\"\ngrace = \"1s\"";

pub async fn run() -> anyhow::Result<ExitCode> {
    let stop = stop_signal()?;
    let dir = tempfile::Builder::new().prefix("unmoor-demo-").tempdir()?;
    let engine = Engine::start(CONFIG.parse::<Config>()?, dir.path().join("server"))?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = format!("http://{}", listener.local_addr()?);
    let mut demo = Demo {
        client: Client::new(&address, None, &Default::default())?,
        dir: dir.path().into(),
        agents: BTreeMap::new(),
        began: Instant::now(),
        shown: BTreeMap::new(),
        lowest: 0,
    };
    let outcome = tokio::select! {
        played = demo.play(&address) => played.map(|()| ExitCode::SUCCESS),
        served = engine.serve(listener, std::future::pending()) => served.map(|()| ExitCode::FAILURE).map_err(Into::into),
        () = stop => Ok(ExitCode::from(INTERRUPTED)),
    };
    for node in NODES {
        demo.power_off(node).await;
    }
    drop(engine);
    dir.close().context("cannot remove the demo's directory")?;
    print("\nStopped every process and removed every file.");
    outcome
}

struct Demo {
    client: Client,
    dir: PathBuf,
    /// Each node's agent and storage plugin.
    agents: BTreeMap<&'static str, JoinSet<()>>,
    began: Instant,
    /// The last thing said of each allocation.
    shown: BTreeMap<String, String>,
    /// The fewest healthy allocations seen since this was last reset.
    lowest: usize,
}

fn job() -> Value {
    let pace = json!({ "MaxParallel": MAX_PARALLEL, "MinHealthyTime": 700_000_000 });
    // The sleep is bounded, so that even `kill -9` of the demo leaves nothing running for long.
    let config = json!({ "command": "/bin/sh", "args": ["-c", "echo $$ > pid; exec sleep 120"] });
    let task = json!({ "Name": "app", "Driver": "raw_exec", "Config": config, "Resources": { "CPU": 100, "MemoryMB": 32 } });
    json!({ "Job": { "ID": "web", "TaskGroups": [{ "Name": "app", "Count": COUNT, "Migrate": pace, "Update": pace, "Tasks": [task] }] } })
}

fn modes() -> Value {
    json!({ "AccessMode": "single-node-writer", "AttachmentMode": "file-system" })
}

fn database() -> Value {
    let mut volume = modes();
    volume["Type"] = "csi".into();
    volume["Source"] = "data".into();
    let script = "echo ${node.unique.name} >> $NOMAD_VOLUME_data/journal; echo $$ > pid; exec sleep 120";
    let task = json!({ "Name": "app", "Driver": "raw_exec", "Config": { "command": "/bin/sh", "args": ["-c", script] } });
    let group = json!({ "Name": "main", "Migrate": { "MinHealthyTime": 0 }, "Update": { "MinHealthyTime": 0 }, "Volumes": { "data": volume }, "Tasks": [task] });
    json!({ "Job": { "ID": "db", "TaskGroups": [group] } })
}

impl Demo {
    async fn play(&mut self, address: &str) -> anyhow::Result<()> {
        print(format!(
            "A server on {address} and {} agents run a service of {COUNT} real processes.",
            NODES.len()
        ));
        let mut ids = Vec::new();
        for name in NODES {
            ids.push(self.power_on(name).await?);
        }
        self.until("the agents to register", &["nodes"], |nodes, _| {
            nodes.as_array().is_some_and(|all| all.len() == NODES.len())
        })
        .await?;
        self.client.put::<Value>(&["jobs"], &job()).await?;
        self.until("the service to start", &["nodes"], |_, healthy| healthy == COUNT).await?;

        let floor = COUNT - MAX_PARALLEL;
        self.begin(&format!(
            "Draining {}. The job allows {MAX_PARALLEL} allocation to migrate at a time.",
            NODES[0]
        ));
        self.client.put::<Value>(&["node", &ids[0], "drain"], &json!({ "DrainSpec": {} })).await?;
        let is_drained =
            |node: &Value, healthy| node["LastDrain"]["Status"] == "complete" && healthy == COUNT;
        self.until("the drain to finish", &["node", &ids[0]], is_drained).await?;
        print(format!(
            "Drained in {:.1?}. Lowest healthy count: {} of {COUNT} (the budget allows {floor}).",
            self.began.elapsed(),
            self.lowest
        ));
        ensure!(self.lowest >= floor, "the drain broke the job's budget");

        self.begin("Starting a database, which logs each node it runs on to its volume.");
        let disk = json!({ "ID": "data", "PluginID": "disks", "RequestedCapabilities": [modes()] });
        self.client.put::<Value>(&["volume", "csi", "data", "create"], &json!({ "Volumes": [disk] })).await?;
        self.client.put::<Value>(&["jobs"], &database()).await?;
        let journal = self.dir.join("disks/volumes/data/journal");
        let entries =
            || fs::read_to_string(&journal).unwrap_or_default().lines().map(String::from).collect::<Vec<_>>();
        self.until("the database to start", &["nodes"], |_, _| entries().len() == 1).await?;
        let victim = NODES
            .iter()
            .position(|node| entries().contains(&node.to_string()))
            .context("the journal names no node")?;

        self.begin(&format!(
            "Killing {}, which has the database, with no warning. In this demo a node is lost after 2 s without a heartbeat.",
            NODES[victim]
        ));
        self.power_off(NODES[victim]).await;
        self.until("the work to return", &["node", &ids[victim]], |node, healthy| {
            node["Status"] == "down" && healthy == COUNT && entries().len() == 2
        })
        .await?;
        print(format!("All {COUNT} allocations are healthy again after {:.1?}.", self.began.elapsed()));
        print(format!("The volume followed the database. Its journal reads: {}.", entries().join(", then ")));
        Ok(())
    }

    /// Starts a node's storage plugin and its agent, and returns the node's ID.
    async fn power_on(&mut self, name: &'static str) -> anyhow::Result<String> {
        let endpoint = self.dir.join(format!("{name}.sock")).to_string_lossy().into_owned();
        let root = self.dir.join("disks");
        let node_id = name.into();
        let plugin = dir_plugin::Options {
            endpoint: endpoint.clone(),
            root,
            node_id,
            strict: true,
            list: false,
            max_volumes: 0,
        };
        let plugin = dir_plugin::bind(plugin)
            .await
            .context("cannot start the storage plugin; try a shorter TMPDIR")?;
        let csi_plugins = vec![PluginConfig { id: "disks".into(), kind: PluginType::Monolith, endpoint }];
        let config = AgentConfig { cpu: 1000, memory_mb: 1000, csi_plugins, ..AgentConfig::default() };
        let agent = Agent::open(Options {
            server: self.client.clone(),
            join_token: None,
            data_dir: self.dir.join(name),
            name: Some(name.into()),
            config,
        })?;
        let id = agent.id().to_string();
        let tasks = self.agents.entry(name).or_default();
        tasks.spawn(async { drop(plugin.await) });
        tasks.spawn(async { drop(agent.run().await) });
        Ok(id)
    }

    fn begin(&mut self, title: &str) {
        print(format!("\n{title}"));
        self.began = Instant::now();
        self.lowest = COUNT;
    }

    async fn power_off(&mut self, node: &str) {
        if let Some(mut tasks) = self.agents.remove(node) {
            tasks.shutdown().await;
            agent::kill_tasks(&self.dir.join(node)).await;
        }
    }

    /// Shows progress until `is_done`, which is given the reply from `path` and the healthy count.
    async fn until(
        &mut self,
        what: &str,
        path: &[&str],
        is_done: impl Fn(&Value, usize) -> bool,
    ) -> anyhow::Result<()> {
        let limit = Instant::now() + STEP_TIMEOUT;
        loop {
            let reply = self.client.get(path).await?;
            if is_done(&reply, self.observe().await?) {
                return Ok(());
            }
            if Instant::now() > limit {
                bail!("gave up after {STEP_TIMEOUT:?} of waiting for {what}");
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// The allocation's process, if the machine's own process table has it.
    fn process_of(&self, alloc: &Value) -> Option<u32> {
        let file = self
            .dir
            .join(alloc["NodeName"].as_str()?)
            .join("alloc")
            .join(alloc["ID"].as_str()?)
            .join("app/pid");
        fs::read_to_string(file)
            .ok()?
            .trim()
            .parse()
            .ok()
            .filter(|pid: &u32| Path::new("/proc").join(pid.to_string()).exists())
    }

    /// Prints what has changed. Returns how many allocations of `web` are reported healthy and really have a process.
    async fn observe(&mut self) -> anyhow::Result<usize> {
        let allocs: Vec<Value> = self.client.get(&["allocations"]).await?;
        let mut healthy = 0;
        let mut rows = Vec::new();
        for alloc in &allocs {
            let text = |key: &str| alloc[key].as_str().unwrap_or_default();
            let state = match (text("ClientStatus"), text("DesiredStatus"), self.process_of(alloc)) {
                ("lost", ..) => "lost".into(),
                (_, "stop", _) => "stopped".into(),
                (.., Some(pid)) if alloc["DeploymentStatus"]["Healthy"] == true => {
                    healthy += usize::from(text("JobID") == "web");
                    format!("healthy, process {pid}")
                }
                _ if alloc["DeploymentStatus"]["Healthy"] == true => "its process is gone".into(),
                _ => "starting".to_owned(),
            };
            if self.shown.insert(text("ID").into(), state.clone()).as_ref() != Some(&state) {
                rows.push((text("Name"), alloc["CreateIndex"].as_u64(), text("NodeName"), state));
            }
        }
        rows.sort();
        for (name, _, node, state) in rows {
            print(format!(
                "  {:4.1}s  {healthy}/{COUNT} healthy  {name} on {node}: {state}",
                self.began.elapsed().as_secs_f64()
            ));
        }
        self.lowest = self.lowest.min(healthy);
        Ok(healthy)
    }
}
