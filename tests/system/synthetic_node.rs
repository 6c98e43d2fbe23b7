//! A node that a test speaks for. It sends heartbeats, reports all its work healthy, and answers storage calls.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
};

use reqwest::blocking::Client;

use crate::support::*;

/// It falls silent when it is dropped.
pub struct SyntheticNode {
    pub id: String,
    /// Whether it answers a detach with an error.
    pub fails_to_detach: Arc<AtomicBool>,
    /// Whether it reports new work unhealthy.
    pub is_broken: Arc<AtomicBool>,
    is_stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

/// The node's side of the protocol. Any request may fail, as while the server restarts.
struct Protocol {
    http: Client,
    url: String,
}

impl Protocol {
    fn send(&self, method: &str, path: &str, body: Value) -> Option<Value> {
        let request = self.http.request(method.parse().unwrap(), format!("{}/{path}", self.url));
        request.header("X-Nomad-Token", "secret").json(&body).send().ok()?.json().ok()
    }

    fn list(&self, path: &str) -> Vec<Value> {
        self.send("GET", path, json!({})).and_then(|list| list.as_array().cloned()).unwrap_or_default()
    }

    fn has_volumes(&self, alloc: &Value) -> bool {
        alloc["Volumes"].as_array().unwrap().iter().all(|volume| {
            let claim = json!({ "AllocID": alloc["ID"], "VolumeID": volume["ID"] });
            self.send("PUT", "claims?wait=20ms", claim).is_some()
        })
    }

    fn report(&self, alloc: &Value, status: &str, healthy: Option<bool>) -> bool {
        let report = json!([{ "ID": alloc["ID"], "ClientStatus": status, "Healthy": healthy }]);
        self.send("PUT", "allocations", report).is_some()
    }
}

impl SyntheticNode {
    /// `changes` are laid over its registration.
    pub fn start(cluster: &Cluster, name: &str, changes: Value) -> Self {
        let id = uuid::Uuid::new_v4().to_string();
        let mut registration = json!({ "Name": name, "SecretID": "secret", "CPU": 1000, "MemoryMB": 1000 });
        merge(&mut registration, changes);
        cluster.put(&format!("/v1/unmoor/node/{id}"), registration);

        let protocol =
            Protocol { http: cluster.http.clone(), url: format!("{}/v1/unmoor/node/{id}", cluster.url()) };
        let flags: [Arc<AtomicBool>; 3] = Default::default();
        let [fails_to_detach, is_broken, is_stopped] = flags.clone();
        let thread = thread::spawn(move || {
            let mut started = Vec::new();
            while !is_stopped.load(SeqCst) {
                protocol.send("PUT", "heartbeat", json!({}));
                for alloc in protocol.list("allocations") {
                    if alloc["DesiredStatus"] != "run" {
                        protocol.report(&alloc, "complete", None);
                    } else if !started.contains(&alloc["ID"])
                        && protocol.has_volumes(&alloc)
                        && protocol.report(&alloc, "running", Some(!is_broken.load(SeqCst)))
                    {
                        started.push(alloc["ID"].clone());
                    }
                }
                for call in protocol.list("calls?wait=50ms") {
                    let fails = call["Kind"] == "ControllerUnpublish" && fails_to_detach.load(SeqCst);
                    let answer = json!({ "Code": if fails { "UNAVAILABLE" } else { "OK" } });
                    protocol.send("PUT", &format!("calls/{}", call["ID"].as_str().unwrap()), answer);
                }
            }
        });
        let [fails_to_detach, is_broken, is_stopped] = flags;
        Self { id, fails_to_detach, is_broken, is_stopped, thread: Some(thread) }
    }

    /// One that runs the node plugin `disks`, on the machine that the provider calls `machine`.
    pub fn with_disks(cluster: &Cluster, name: &str, machine: &str) -> Self {
        let plugin = json!({ "ID": "disks", "Type": "node", "Healthy": true, "ExternalNodeID": machine });
        Self::start(cluster, name, json!({ "CSIPlugins": [plugin] }))
    }

    /// One with no capacity that runs the controller of `disks`. It also registers the volume `data`.
    pub fn controller(cluster: &Cluster) -> Self {
        let plugin =
            json!({ "ID": "disks", "Type": "controller", "Healthy": true, "Capabilities": ["attach"] });
        let node = Self::start(cluster, "controller", json!({ "CPU": 0, "CSIPlugins": [plugin] }));
        let volume = json!({ "ID": "data", "ExternalID": "data", "PluginID": "disks", "RequestedCapabilities": [writer_modes()] });
        cluster.put("/v1/volume/csi/data", json!({ "Volumes": [volume] }));
        node
    }
}

impl Drop for SyntheticNode {
    fn drop(&mut self) {
        self.is_stopped.store(true, SeqCst);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn writer_modes() -> Value {
    json!({ "AccessMode": "single-node-writer", "AttachmentMode": "file-system" })
}

/// The service `db`, which writes to the volume `data`.
pub fn writer_job(mut group_changes: Value) -> Value {
    let mut request = json!({ "Name": "data", "Type": "csi", "Source": "data" });
    merge(&mut request, writer_modes());
    group_changes["Volumes"] = json!({ "data": request });
    sleeper("db", group_changes)
}
