//! A cluster of child processes in a directory of its own.

pub use std::{fs, time::Duration};
use std::{
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    sync::atomic::{AtomicU8, Ordering},
};

use reqwest::blocking::RequestBuilder;
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
pub use serde_json::{Value, json};

pub use crate::polling::{eventually, until};

pub const UNMOOR: &str = env!("CARGO_BIN_EXE_unmoor");
pub const SECOND: u64 = 1_000_000_000;
pub const QUICK_HEARTBEATS: &str = "[heartbeat]\nmin_ttl = \"1s\"\ngrace = \"1s\"\n";

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// Standard output and error, together.
pub fn printed(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr[..]].concat()).into_owned()
}

/// A child that is killed when the test ends.
pub struct Daemon(pub Child);

impl Daemon {
    pub fn spawn(command: &mut Command, log: &Path) -> Self {
        let log = fs::File::options().create(true).append(true).open(log).unwrap();
        Self(command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap())
    }

    pub fn signal(&self, which: Signal) {
        signal(self.0.id(), which);
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        eventually("a process to exit", || self.0.try_wait().unwrap()).code()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A process of a task, as the machine's process table shows it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Process {
    pub node: String,
    pub job: String,
    pub pid: u32,
}

/// The processes of all tasks whose agents keep their data in `dir`.
pub fn processes_under(dir: &Path) -> Vec<Process> {
    let process = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let environment = String::from_utf8(fs::read(entry.path().join("environ")).ok()?).ok()?;
        let value =
            |name: &str| environment.split('\0').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        let node =
            Path::new(value("NOMAD_ALLOC_DIR")?).strip_prefix(dir).ok()?.iter().next()?.to_str()?.into();
        Some(Process { node, job: value("NOMAD_JOB_ID")?.into(), pid })
    };
    let mut found: Vec<Process> = fs::read_dir("/proc").unwrap().flatten().filter_map(process).collect();
    found.sort();
    found
}

pub struct Cluster {
    pub address: String,
    pub server: Option<Daemon>,
    pub agents: std::collections::BTreeMap<String, Daemon>,
    pub http: reqwest::blocking::Client,
    pub scheme: &'static str,
    /// The addresses that agents get, if there are several servers.
    pub servers: Option<String>,
    /// For the operator's commands and for agents.
    pub env: Vec<(&'static str, String)>,
    dir: tempfile::TempDir,
}

impl Cluster {
    pub fn start(config: &str) -> Self {
        let mut cluster = Self::prepare(config);
        cluster.restart_server();
        cluster
    }

    /// With no server yet.
    pub fn prepare(config: &str) -> Self {
        // An address of its own lets a server restart on its port with no race for it.
        static COUNT: AtomicU8 = AtomicU8::new(1);
        let [.., high, low] = std::process::id().to_be_bytes();
        let address = format!("127.{}.{low}.{}:4646", high.max(1), COUNT.fetch_add(1, Ordering::Relaxed));
        let http =
            reqwest::blocking::Client::builder().no_proxy().timeout(Duration::from_secs(60)).build().unwrap();
        let cluster = Self {
            scheme: "http",
            servers: None,
            env: Vec::new(),
            address,
            server: None,
            agents: Default::default(),
            http,
            dir: tempfile::tempdir().unwrap(),
        };
        fs::write(cluster.path("server.toml"), config).unwrap();
        cluster
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn url(&self) -> String {
        format!("{}://{}", self.scheme, self.address)
    }

    /// Kills the server if it runs, and starts it on the same data.
    pub fn restart_server(&mut self) {
        self.server = None;
        let mut command = Command::new(UNMOOR);
        command.args([
            "server",
            "--listen",
            &self.address,
            "--data-dir",
            "server",
            "--config",
            "server.toml",
        ]);
        self.server = Some(Daemon::spawn(command.current_dir(&self.dir), &self.path("server.log")));
        until("the server", || {
            self.request("GET", "/v1/agent/health").send().is_ok_and(|reply| reply.status() == 200)
        });
    }

    /// Starts an agent, or kills and restarts it. Returns its node's ID once that is ready.
    pub fn agent(&mut self, name: &str, config: &str) -> String {
        self.spawn_agent(name, config);
        eventually("the node to be ready", || {
            let nodes = self.get("/v1/nodes");
            let node =
                nodes.as_array()?.iter().find(|node| node["Name"] == name && node["Status"] == "ready")?;
            node["ID"].as_str().map(String::from)
        })
    }

    pub fn spawn_agent(&mut self, name: &str, config: &str) {
        self.agents.remove(name);
        let file = self.path(&format!("{name}.toml"));
        fs::write(&file, format!("[agent]\ncpu = 4000\nmemory_mb = 4000\n{config}")).unwrap();
        let mut command = Command::new(UNMOOR);
        command
            .args([
                "agent",
                "--server",
                &self.servers.clone().unwrap_or(self.url()),
                "--data-dir",
                name,
                "--name",
                name,
                "--config",
            ])
            .arg(file);
        command.current_dir(&self.dir).env("NOMAD_TOKEN", "the-agents-own").envs(self.env.clone());
        self.agents.insert(name.into(), Daemon::spawn(&mut command, &self.path(&format!("{name}.log"))));
    }

    /// Kills an agent and all its tasks at once.
    pub fn power_off(&mut self, name: &str) {
        self.agents.remove(name);
        self.agents.remove(&format!("{name}-plugin"));
        self.kill_tasks(|process| process.node == name);
    }

    fn kill_tasks(&self, pick: impl Fn(&Process) -> bool) {
        for process in processes_under(self.dir.path()).iter().filter(|process| pick(process)) {
            let _ = kill_process(Pid::from_raw(process.pid as i32).unwrap(), Signal::KILL);
        }
    }

    pub fn processes(&self, job: &str) -> Vec<Process> {
        processes_under(self.dir.path()).into_iter().filter(|process| process.job == job).collect()
    }

    pub fn nodes_running(&self, job: &str) -> Vec<String> {
        self.processes(job).into_iter().map(|process| process.node).collect()
    }

    pub fn request(&self, method: &str, path: &str) -> RequestBuilder {
        self.http.request(method.parse().unwrap(), format!("{}{path}", self.url()))
    }

    /// The status and the text of the reply.
    pub fn send(&self, request: RequestBuilder) -> (u16, String) {
        let reply = request.send().unwrap();
        (reply.status().as_u16(), reply.text().unwrap())
    }

    #[track_caller]
    pub fn ok(&self, request: RequestBuilder) -> Value {
        let (status, text) = self.send(request);
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.ok(self.request("GET", path))
    }

    #[track_caller]
    pub fn put(&self, path: &str, body: Value) -> Value {
        self.ok(self.request("PUT", path).json(&body))
    }

    pub fn index_of(&self, path: &str) -> u64 {
        self.request("GET", path).send().unwrap().headers()["x-nomad-index"]
            .to_str()
            .unwrap()
            .parse()
            .unwrap()
    }

    /// Registers a node that only this test speaks for. Its secret is `secret`.
    pub fn fake_node(&self, id: &str, name: &str) {
        self.put(
            &format!("/v1/unmoor/node/{id}"),
            json!({ "Name": name, "SecretID": "secret", "CPU": 1000, "MemoryMB": 1000 }),
        );
    }

    pub fn as_node(&self, method: &str, id: &str, action: &str) -> RequestBuilder {
        self.request(method, &format!("/v1/unmoor/node/{id}/{action}")).header("X-Nomad-Token", "secret")
    }

    pub fn run(&self, job: Value) {
        self.put("/v1/jobs", job);
    }

    /// Newest first.
    pub fn allocs(&self, job: &str) -> Vec<Value> {
        self.get(&format!("/v1/job/{job}/allocations")).as_array().unwrap().clone()
    }

    /// Waits for an allocation that passes the test.
    #[track_caller]
    pub fn alloc_where(&self, job: &str, test: impl Fn(&Value) -> bool) -> Value {
        eventually("an allocation", || self.allocs(job).into_iter().find(&test))
    }

    #[track_caller]
    pub fn until_healthy(&self, job: &str, count: usize) {
        let serves =
            |alloc: &&Value| alloc["DesiredStatus"] == "run" && alloc["DeploymentStatus"]["Healthy"] == true;
        until("healthy allocations", || self.allocs(job).iter().filter(serves).count() == count);
    }

    #[track_caller]
    pub fn until_status(&self, node: &str, status: &str) {
        until(status, || self.get(&format!("/v1/node/{node}"))["Status"] == status);
    }

    pub fn log(&self, name: &str) -> String {
        fs::read_to_string(self.path(&format!("{name}.log"))).unwrap()
    }

    /// Gives the server a new file and SIGHUP. Returns what it logs of that.
    pub fn reload(&self, config: &str) -> String {
        let before = self.log("server").len();
        fs::write(self.path("server.toml"), config).unwrap();
        self.server.as_ref().unwrap().signal(Signal::HUP);
        eventually("the reload", || {
            Some(self.log("server")[before..].to_owned()).filter(|logged| logged.contains("configuration"))
        })
    }

    /// Runs one of the operator's commands against this cluster.
    pub fn unmoor(&self, args: &[&str]) -> Output {
        self.command(args).output().unwrap()
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(UNMOOR);
        command.args(args).env("NOMAD_ADDR", self.url()).envs(self.env.clone()).current_dir(&self.dir);
        command
    }

    /// Starts a command that logs to `name`.
    pub fn background(&self, name: &str, args: &[&str]) -> Daemon {
        Daemon::spawn(&mut self.command(args), &self.path(&format!("{name}.log")))
    }

    /// Runs a command, which must exit with `code` and print `expected`.
    #[track_caller]
    pub fn expect(&self, args: &[&str], code: i32, expected: &str) -> String {
        let output = self.unmoor(args);
        let text = printed(&output);
        assert!(
            output.status.code() == Some(code) && text.contains(expected),
            "{args:?}: {}\n{text}",
            output.status
        );
        text
    }

    /// What a command prints with `--json`, whatever its status.
    #[track_caller]
    pub fn json(&self, args: &[&str]) -> Value {
        let output = self.unmoor(&[args, &["--json"]].concat());
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{args:?}: {}", printed(&output)))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.agents.clear();
        self.server = None;
        self.kill_tasks(|_| true);
        if std::thread::panicking() {
            for log in fs::read_dir(&self.dir)
                .unwrap()
                .flatten()
                .filter(|entry| entry.path().extension().is_some_and(|e| e == "log"))
            {
                eprintln!(
                    "--- {:?}\n{}",
                    log.file_name(),
                    fs::read_to_string(log.path()).unwrap_or_default()
                );
            }
        }
    }
}

/// Lays `changes` over `base`, object by object.
pub fn merge(base: &mut Value, changes: Value) {
    match changes {
        Value::Object(fields) if base.is_object() => {
            for (key, value) in fields {
                merge(&mut base[key], value);
            }
        }
        value => *base = value,
    }
}

pub fn task(name: &str, script: &str, changes: Value) -> Value {
    let mut task = json!({
        "Name": name,
        "Driver": "raw_exec",
        "Config": { "command": "sh", "args": ["-c", script] },
        "Resources": { "CPU": 100, "MemoryMB": 100 },
    });
    merge(&mut task, changes);
    task
}

/// A job with one group, which is healthy as soon as it runs.
pub fn job(id: &str, kind: &str, tasks: Vec<Value>, group_changes: Value) -> Value {
    let mut group = json!({ "Name": "main", "Tasks": tasks });
    if kind == "service" {
        merge(&mut group, json!({ "Migrate": { "MinHealthyTime": 0 }, "Update": { "MinHealthyTime": 0 } }));
    }
    merge(&mut group, group_changes);
    json!({ "Job": { "ID": id, "Type": kind, "TaskGroups": [group] } })
}

/// A service whose allocations are one process each.
pub fn sleeper(id: &str, group_changes: Value) -> Value {
    job(id, "service", vec![task("main", "exec sleep 600", json!({}))], group_changes)
}
