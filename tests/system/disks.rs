//! The directory plugin in a test's cluster.

use std::process::Command;

use crate::support::*;

pub fn modes(access: &str) -> Value {
    json!({ "AccessMode": access, "AttachmentMode": "file-system" })
}

/// A service with the volume `data`, which notes each start in the volume's journal.
pub fn writer(id: &str, access: &str, group_changes: Value) -> Value {
    let mut volume = modes(access);
    merge(&mut volume, json!({ "Type": "csi", "Source": "data" }));
    let mut group = json!({ "Volumes": { "data": volume } });
    merge(&mut group, group_changes);
    let script = "echo ${node.unique.name} >> $NOMAD_VOLUME_data/journal; exec sleep 600";
    job(id, "service", vec![task("main", script, json!({}))], group)
}

impl Cluster {
    pub fn spawn_plugin(&mut self, node: &str, flags: &[&str]) {
        let mut command = Command::new(UNMOOR);
        command.args(["dir-plugin", "--node-id", node, "--root"]).arg(self.path("disks")).args(flags);
        command.env("CSI_ENDPOINT", self.path(&format!("{node}.sock")));
        self.agents.insert(format!("{node}-plugin"), Daemon::spawn(&mut command, &self.path("plugins.log")));
    }

    pub fn plugin_config(&self, node: &str, kind: &str) -> String {
        format!(
            "csi_plugins = [{{ id = 'disks', type = '{kind}', endpoint = {:?} }}]",
            self.path(&format!("{node}.sock"))
        )
    }

    /// Starts an agent with a plugin beside it, and returns its node's ID once the server knows of both.
    pub fn storage_node(&mut self, name: &str, flags: &[&str]) -> String {
        self.spawn_plugin(name, flags);
        let id = self.agent(name, &self.plugin_config(name, "monolith"));
        until("the plugin", || {
            self.get(&format!("/v1/node/{id}"))["CSINodePlugins"]["disks"]["Healthy"] == true
        });
        id
    }

    pub fn create_volume(&self, id: &str, access: &str, changes: Value) -> Value {
        let mut volume = json!({ "ID": id, "PluginID": "disks", "RequestedCapabilities": [modes(access)] });
        merge(&mut volume, changes);
        self.put(&format!("/v1/volume/csi/{id}/create"), json!({ "Volumes": [volume] }))
    }

    pub fn fault(&self, method: &str, what: &str) {
        fs::write(self.path(&format!("disks/faults/{method}")), what).unwrap();
    }

    fn lines(&self, path: &str) -> Vec<String> {
        fs::read_to_string(self.path(path)).unwrap_or_default().lines().map(String::from).collect()
    }

    pub fn journal(&self, volume: &str) -> Vec<String> {
        self.lines(&format!("disks/volumes/{volume}/journal"))
    }

    /// What the plugins were asked, each as its node, its method and its status.
    pub fn calls(&self) -> Vec<String> {
        self.lines("disks/calls.log")
    }

    pub fn count_calls(&self, text: &str) -> usize {
        self.calls().iter().filter(|call| call.contains(text)).count()
    }

    /// What an agent has left in its directories for mounts.
    pub fn mounts_on(&self, node: &str) -> usize {
        ["records", "mounts", "staging"]
            .iter()
            .map(|dir| fs::read_dir(self.path(&format!("{node}/csi/{dir}"))).map_or(0, Iterator::count))
            .sum()
    }

    /// Waits until `unmoor explain` says so, and returns all that it says.
    #[track_caller]
    pub fn until_explained(&self, kind: &str, id: &str, expected: &str) -> String {
        eventually(expected, || {
            Some(printed(&self.unmoor(&["explain", kind, id]))).filter(|text| text.contains(expected))
        })
    }
}
