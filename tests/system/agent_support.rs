//! What the tests of an agent under faults share.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use crate::support::*;

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn edit_json(path: &Path, change: impl FnOnce(&mut Value)) {
    let mut value = read_json(path);
    change(&mut value);
    let draft = path.with_extension("edited");
    fs::write(&draft, value.to_string()).unwrap();
    fs::rename(draft, path).unwrap();
}

pub fn is_running(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn has_event(alloc: &Value, kind: &str, text: &str) -> bool {
    let mut events = alloc["TaskStates"]["main"]["Events"].as_array().into_iter().flatten();
    events.any(|event| event["Type"] == kind && event["DisplayMessage"].as_str().unwrap().contains(text))
}

impl Cluster {
    /// The state directory of the job's task `main` on node `a`, once that runs.
    pub fn task_state(&self, job: &str) -> PathBuf {
        let alloc = self.alloc_where(job, |alloc| alloc["ClientStatus"] == "running");
        self.path(&format!("a/state/{}/main.d", alloc["ID"].as_str().unwrap()))
    }

    pub fn keeper(&self, job: &str) -> u32 {
        read_json(&self.task_state(job).join("started.json"))["keeper"].as_u64().unwrap() as u32
    }

    pub fn stop_job(&self, job: &str) {
        self.ok(self.request("DELETE", &format!("/v1/job/{job}")));
    }

    pub fn until_logged(&self, name: &str, text: &str) {
        until(text, || self.log(name).contains(text));
    }

    /// Starts an agent through `launcher`, a command that runs the arguments that it is given.
    pub fn spawn_agent_with(&mut self, name: &str, mut launcher: Command, config: &str, flags: &[&str]) {
        self.agents.remove(name);
        let file = self.path(&format!("{name}.toml"));
        fs::write(&file, format!("[agent]\ncpu = 40000\nmemory_mb = 40000\n{config}")).unwrap();
        launcher.args([UNMOOR, "agent", "--server", &self.url(), "--name", name]).args(flags);
        launcher.arg("--data-dir").arg(self.path(name)).arg("--config").arg(file);
        self.agents.insert(name.into(), Daemon::spawn(&mut launcher, &self.path(&format!("{name}.log"))));
    }
}

/// A private mount namespace, in which a test can mount without being root.
pub struct MountNamespace(Daemon);

impl MountNamespace {
    /// `None` where the kernel allows no such namespace.
    pub fn new(cluster: &Cluster) -> Option<Self> {
        if !Command::new("unshare").args(["-rm", "true"]).status().is_ok_and(|status| status.success()) {
            eprintln!("skipped: `unshare -rm` does not work here");
            return None;
        }
        let mut holder = Command::new("unshare");
        holder.args(["-rm", "sh", "-c", "echo ready; exec sleep 600"]);
        let holder = Daemon::spawn(&mut holder, &cluster.path("namespace.log"));
        cluster.until_logged("namespace", "ready");
        Some(Self(holder))
    }

    pub fn launcher(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--user", "--mount", "--preserve-credentials", "--target", &self.0.0.id().to_string()]);
        command
    }

    /// Runs a script, which gets `path` as `$0`. Returns whether it succeeded.
    pub fn sh(&self, script: &str, path: &Path) -> bool {
        self.launcher().args(["sh", "-c", script]).arg(path).output().unwrap().status.success()
    }
}
