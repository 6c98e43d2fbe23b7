//! A fresh server on a loopback address of its own, and what the kernel knows of its process.

use std::{
    fs::{self, File},
    path::Path,
    process::{Child, Command},
    sync::atomic::{AtomicU8, Ordering},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::time::sleep;

use crate::{Options, api::Api, nomad_rpc};

const START_TIMEOUT: Duration = Duration::from_secs(120);
/// Nomad makes its signing keys just after its election.
const NOMAD_KEYS_WAIT: Duration = Duration::from_secs(2);
const ETCD_MEMBERS: u16 = 3;

/// It is killed when it is dropped.
struct Process(Child);

impl Process {
    fn spawn(command: &mut Command, log: &Path) -> Result<Self> {
        let log = File::options().create(true).append(true).open(log)?;
        let program = command.get_program().display().to_string();
        let child = command.stdout(log.try_clone()?).stderr(log).spawn().with_context(|| {
            format!("cannot start {program}; put it on the PATH, or leave its columns out with --setups")
        })?;
        Ok(Self(child))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Nomad,
    Unmoor,
}

pub struct Server {
    pub kind: Kind,
    pub api: Api,
    process: Process,
    _etcd: Vec<Process>,
    dir: TempDir,
}

fn fresh_host() -> String {
    static SERVERS: AtomicU8 = AtomicU8::new(0);
    let [.., high, low] = std::process::id().to_be_bytes();
    format!("127.{}.{low}.{}", high.max(1), SERVERS.fetch_add(1, Ordering::Relaxed) % 250 + 1)
}

/// The system's temporary directory may be in memory, where a sync costs nothing.
pub fn directory_on_disk() -> Result<TempDir> {
    Ok(tempfile::Builder::new().prefix(".bench").tempdir_in(".")?)
}

fn spawn_unmoor(options: &Options, host: &str, dir: &Path, flags: &[&str]) -> Result<Process> {
    let mut command = Command::new(&options.unmoor);
    command.args(["server", "--listen", &format!("{host}:4646")]).args(flags);
    command.arg("--data-dir").arg(dir.join("data")).arg("--config").arg(dir.join("server.toml"));
    Process::spawn(&mut command, &dir.join("server.log"))
}

fn spawn_etcd(options: &Options, host: &str, dir: &Path, member: u16) -> Result<Process> {
    let peer_url = |member: u16| format!("http://{host}:{}", 2390 + member);
    let peers: Vec<String> = (0..ETCD_MEMBERS).map(|peer| format!("m{peer}={}", peer_url(peer))).collect();
    let client_url = etcd_url(host, member);
    let mut command = Command::new(&options.etcd);
    command.args(["--name", &format!("m{member}"), "--initial-cluster", &peers.join(",")]);
    command.args(["--listen-client-urls", &client_url, "--advertise-client-urls", &client_url]);
    command.args(["--listen-peer-urls", &peer_url(member)]);
    command.args(["--initial-advertise-peer-urls", &peer_url(member)]);
    command.arg("--data-dir").arg(dir.join(format!("etcd-{member}")));
    Process::spawn(&mut command, &dir.join("etcd.log"))
}

fn etcd_url(host: &str, member: u16) -> String {
    format!("http://{host}:{}", 2380 + member)
}

impl Server {
    pub async fn nomad(options: &Options) -> Result<Self> {
        let host = fresh_host();
        let dir = directory_on_disk()?;
        let config = dir.path().join("server.hcl");
        fs::write(&config, nomad_rpc::server_config(&host))?;
        let mut command = Command::new(&options.nomad);
        command.args(["agent", "-config"]).arg(config);
        command.arg("-data-dir").arg(dir.path().canonicalize()?.join("data"));
        let process = Process::spawn(&mut command, &dir.path().join("server.log"))?;
        let mut server = Self { kind: Kind::Nomad, api: Api::new(host)?, process, _etcd: Vec::new(), dir };
        server.until_serving().await?;
        sleep(NOMAD_KEYS_WAIT).await;
        Ok(server)
    }

    pub async fn unmoor(options: &Options, config: &str, flags: &[&str]) -> Result<Self> {
        let host = fresh_host();
        let dir = directory_on_disk()?;
        fs::write(dir.path().join("server.toml"), config)?;
        let process = spawn_unmoor(options, &host, dir.path(), flags)?;
        let mut server = Self { kind: Kind::Unmoor, api: Api::new(host)?, process, _etcd: Vec::new(), dir };
        server.until_serving().await?;
        Ok(server)
    }

    pub async fn unmoor_on_etcd(options: &Options) -> Result<Self> {
        let host = fresh_host();
        let dir = directory_on_disk()?;
        let members = (0..ETCD_MEMBERS).map(|member| spawn_etcd(options, &host, dir.path(), member));
        let _etcd = members.collect::<Result<_>>()?;
        let endpoints: Vec<String> = (0..ETCD_MEMBERS).map(|member| etcd_url(&host, member)).collect();
        fs::write(
            dir.path().join("server.toml"),
            format!("[store]\nkind = 'etcd'\nendpoints = {endpoints:?}"),
        )?;
        let process = spawn_unmoor(options, &host, dir.path(), &[])?;
        let mut server = Self { kind: Kind::Unmoor, api: Api::new(host)?, process, _etcd, dir };
        server.until_serving().await?;
        Ok(server)
    }

    /// Stops an unmoor server as systemd would, and starts it again. Returns how long the start took.
    pub async fn restart(&mut self, options: &Options) -> Result<Duration> {
        kill_process(Pid::from_child(&self.process.0), Signal::TERM)?;
        self.process.0.wait()?;
        let began = Instant::now();
        self.process = spawn_unmoor(options, &self.api.host, self.dir.path(), &[])?;
        self.until_serving().await?;
        Ok(began.elapsed())
    }

    async fn until_serving(&mut self) -> Result<()> {
        let began = Instant::now();
        while self.api.get("jobs?per_page=1").await.is_err() {
            if self.process.0.try_wait()?.is_some() || began.elapsed() > START_TIMEOUT {
                bail!(
                    "the server does not serve:\n{}",
                    fs::read_to_string(self.dir.path().join("server.log"))?
                );
            }
            sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    /// Of all threads that it has now, to the nanosecond.
    pub fn cpu_time(&self) -> Result<Duration> {
        let mut total = Duration::ZERO;
        for thread in fs::read_dir(format!("/proc/{}/task", self.process.0.id()))? {
            // A thread may end at any time.
            let Ok(times) = fs::read_to_string(thread?.path().join("schedstat")) else { continue };
            total += Duration::from_nanos(times.split(' ').next().unwrap_or_default().parse()?);
        }
        Ok(total)
    }

    /// Waits until the server has all but stopped working, and returns its CPU time then.
    pub async fn cpu_time_at_rest(&self) -> Result<Duration> {
        loop {
            let before = self.cpu_time()?;
            sleep(Duration::from_millis(100)).await;
            let after = self.cpu_time()?;
            if after.saturating_sub(before) < Duration::from_millis(1) {
                return Ok(after);
            }
        }
    }

    pub fn peak_mib(&self) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.0.id()))?;
        let peak =
            status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM in /proc")?;
        Ok(peak.trim_end_matches("kB").trim().parse::<u64>()? / 1024)
    }
}
