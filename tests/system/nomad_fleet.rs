//! Synthetic nodes for a real Nomad server. They keep their own record of what runs, so a test judges from outside.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard},
    thread::{self, JoinHandle},
};

use crate::{
    disks::modes,
    nomad_rpc,
    nomad_server::{node_id, try_rpc},
    support::*,
};

struct Work {
    node: String,
    job: String,
    is_healthy: bool,
}

/// What the nodes do, and what they have seen.
#[derive(Default)]
pub struct Machines {
    /// New allocations of these jobs run, and get no verdict until the job is taken out again.
    pub never_ready: BTreeSet<String>,
    /// Allocations of these jobs do not end when they are told to.
    pub never_stopping: BTreeSet<String>,
    pub never_unmounting: bool,
    /// Each job as its first allocation was told to stop.
    pub told_to_stop: Vec<String>,
    pub fewest_healthy: BTreeMap<String, usize>,
    pub started: usize,
    running: BTreeMap<String, Work>,
    /// By volume: the allocation, and its node.
    mounts: BTreeMap<String, (String, String)>,
    dead: BTreeSet<String>,
    is_over: bool,
}

impl Machines {
    pub fn healthy(&self, job: &str) -> usize {
        self.running.values().filter(|work| work.job == job && work.is_healthy).count()
    }

    /// The jobs that run on the node, once for each allocation.
    pub fn on(&self, node: &str) -> Vec<String> {
        let mut jobs: Vec<String> =
            self.running.values().filter(|it| it.node == node).map(|it| it.job.clone()).collect();
        jobs.sort();
        jobs
    }

    fn stop_serving(&mut self, id: &str, job: &str) {
        if let Some(work) = self.running.get_mut(id) {
            work.is_healthy = false;
        }
        let healthy = self.healthy(job);
        self.fewest_healthy
            .entry(job.into())
            .and_modify(|fewest| *fewest = healthy.min(*fewest))
            .or_insert(healthy);
        if !self.told_to_stop.iter().any(|told| told == job) {
            self.told_to_stop.push(job.into());
        }
    }

    /// One step for one allocation. A call that fails is made again at the next step.
    fn step(&mut self, host: &str, alloc: &Value) -> Result<(), String> {
        let [id, node, job, status] =
            ["ID", "NodeID", "JobID", "ClientStatus"].map(|key| alloc[key].as_str().unwrap());
        if self.dead.contains(node) {
            return Ok(());
        }
        let report = |status: &str, healthy: Option<bool>| {
            try_rpc(host, node, "Node.UpdateAlloc", nomad_rpc::report(node, id, status, healthy))
        };
        let mut claim = modes("single-node-writer");
        merge(&mut claim, json!({ "AllocationID": id, "NodeID": node }));
        if alloc["DesiredStatus"] == "run" {
            if alloc["DeploymentStatus"]["Healthy"] == true {
                return Ok(());
            }
            // A job whose name starts with `db` writes to the volume of that name.
            if job.starts_with("db") && !self.running.contains_key(id) {
                merge(&mut claim, json!({ "VolumeID": job, "Claim": 1 }));
                try_rpc(host, node, "CSIVolume.Claim", claim)?;
                let earlier = self.mounts.insert(job.into(), (id.into(), node.into()));
                assert!(earlier.is_none_or(|(other, _)| other == id), "{job} has two writers");
            }
            let is_healthy = !self.never_ready.contains(job);
            let work = Work { node: node.into(), job: job.into(), is_healthy };
            self.started += usize::from(self.running.insert(id.into(), work).is_none());
            if is_healthy || status == "pending" {
                report("running", is_healthy.then_some(true))?;
            }
            return Ok(());
        }
        if matches!(status, "pending" | "running") {
            self.stop_serving(id, job);
            if self.never_stopping.contains(job) {
                return Ok(());
            }
            self.running.remove(id);
            report("complete", None)?;
        }
        if self.mounts.get(job).is_some_and(|(holder, _)| holder == id) && !self.never_unmounting {
            merge(&mut claim, json!({ "Mode": 1, "State": 1 }));
            try_rpc(host, node, "CSIVolume.Unpublish", json!({ "VolumeID": job, "Claim": claim }))?;
            self.mounts.remove(job);
        }
        Ok(())
    }
}

/// A Nomad server with access control on, and its nodes.
pub struct Fleet {
    machines: Arc<Mutex<Machines>>,
    thread: Option<JoinHandle<()>>,
    node_count: u8,
    pub cluster: Cluster,
}

impl Fleet {
    pub fn start() -> Option<Self> {
        let cluster = Cluster::start_nomad()?;
        let machines = Arc::<Mutex<Machines>>::default();
        let shared = machines.clone();
        let host = cluster.host().to_owned();
        let listing = cluster.request("GET", "/v1/allocations");
        let thread = thread::spawn(move || {
            while !shared.lock().unwrap().is_over {
                let allocs =
                    listing.try_clone().unwrap().send().ok().and_then(|it| it.json::<Vec<Value>>().ok());
                // Stops come first, so that a dip is seen before its replacement hides it.
                let (wanted, unwanted): (Vec<_>, Vec<_>) =
                    allocs.iter().flatten().partition(|it| it["DesiredStatus"] == "run");
                for alloc in unwanted.into_iter().chain(wanted) {
                    let _ = shared.lock().unwrap().step(&host, alloc);
                }
                thread::sleep(Duration::from_millis(30));
            }
        });
        Some(Self { machines, thread: Some(thread), node_count: 0, cluster })
    }

    pub fn machines(&self) -> MutexGuard<'_, Machines> {
        self.machines.lock().unwrap()
    }

    /// Returns its ID.
    pub fn add_node(&mut self, name: &str, max_allocs: u64) -> String {
        self.add_node_with(name, max_allocs, json!({}))
    }

    pub fn add_node_with(&mut self, name: &str, max_allocs: u64, meta: Value) -> String {
        self.node_count += 1;
        let id = node_id(self.node_count);
        self.cluster.nomad_node_with(&id, name, max_allocs, meta);
        id
    }

    /// Runs a job with no deployments, and waits until Nomad knows that `count` allocations are healthy.
    pub fn run(&self, id: &str, kind: &str, count: usize, changes: Value) {
        let mut group = json!({ "Count": count });
        if kind == "service" {
            group["Update"] = json!({ "MaxParallel": 0 });
        }
        merge(&mut group, changes);
        self.cluster.run(job(id, kind, vec![task("main", "true", json!({}))], group));
        self.cluster.until_healthy(id, count);
    }

    /// Registers a volume, and runs its writer. `id` must start with `db`.
    pub fn run_database(&self, id: &str, mut changes: Value) {
        let capabilities = [modes("single-node-writer")];
        let volume = json!({ "ID": id, "Name": id, "ExternalID": id, "PluginID": "disks", "RequestedCapabilities": capabilities });
        self.cluster.put(&format!("/v1/volume/csi/{id}"), json!({ "Volumes": [volume] }));
        let mut request = modes("single-node-writer");
        merge(&mut request, json!({ "Name": "data", "Type": "csi", "Source": id }));
        changes["Volumes"] = json!({ "data": request });
        self.run(id, "service", 1, changes);
    }

    /// The machine dies, and Nomad gives it that status.
    pub fn power_off(&self, node: &str, status: &str) {
        let mut machines = self.machines();
        machines.dead.insert(node.into());
        machines.running.retain(|_, work| work.node != node);
        machines.mounts.retain(|_, (_, holder)| holder != node);
        drop(machines);
        self.cluster.rpc(node, "Node.UpdateStatus", json!({ "Status": status }));
    }

    pub fn node(&self, id: &str) -> Value {
        self.cluster.get(&format!("/v1/node/{id}"))
    }

    pub fn count_of(&self, job: &str) -> u64 {
        self.cluster.get(&format!("/v1/job/{job}"))["TaskGroups"][0]["Count"].as_u64().unwrap()
    }

    /// Waits until the command prints that.
    #[track_caller]
    pub fn until_said(&self, args: &[&str], expected: &str) -> String {
        eventually(expected, || {
            let text = printed(&self.cluster.unmoor(args));
            fs::write(self.cluster.path("last.log"), &text).unwrap();
            text.contains(expected).then_some(text)
        })
    }

    #[track_caller]
    pub fn until_logged(&self, name: &str, expected: &str) {
        until(expected, || self.cluster.log(name).contains(expected));
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        if let Ok(mut machines) = self.machines.lock() {
            machines.is_over = true;
        }
        let outcome = self.thread.take().unwrap().join();
        assert!(outcome.is_ok() || thread::panicking(), "the nodes saw a promise broken");
    }
}
