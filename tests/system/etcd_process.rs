//! Real etcd members as child processes. The library's own tests use this too.
#![allow(dead_code)]

use std::{
    fs,
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU16, Ordering},
};

pub struct Etcd {
    pub host: String,
    pub members: Vec<Option<Child>>,
    port: u16,
    pub flags: Vec<String>,
    dir: tempfile::TempDir,
}

impl Etcd {
    /// With no member running yet.
    pub fn prepare(size: usize, flags: &[&str]) -> Self {
        static PORT: AtomicU16 = AtomicU16::new(20_000);
        let [.., high, low] = std::process::id().to_be_bytes();
        Self {
            host: format!("127.{}.{low}.254", high.max(1)),
            members: (0..size).map(|_| None).collect(),
            port: PORT.fetch_add(10, Ordering::Relaxed),
            flags: flags.iter().map(|flag| flag.to_string()).collect(),
            dir: tempfile::tempdir().unwrap(),
        }
    }

    pub fn start(size: usize, flags: &[&str]) -> Self {
        let mut etcd = Self::prepare(size, flags);
        for at in 0..size {
            etcd.revive(at);
        }
        etcd.wait();
        etcd
    }

    pub fn address(&self, at: usize) -> String {
        format!("{}:{}", self.host, self.port + at as u16)
    }

    pub fn url(&self, at: usize) -> String {
        let has_tls = self.flags.iter().any(|flag| flag.starts_with("--cert-file"));
        format!("{}://{}", if has_tls { "https" } else { "http" }, self.address(at))
    }

    pub fn revive(&mut self, at: usize) {
        let peer = |at: usize| format!("http://{}:{}", self.host, self.port + 5 + at as u16);
        let all: Vec<String> = (0..self.members.len()).map(|at| format!("m{at}={}", peer(at))).collect();
        let log =
            fs::File::options().create(true).append(true).open(self.dir.path().join(format!("m{at}.log")));
        let child = Command::new(std::env::var_os("ETCD_BIN").unwrap_or("etcd".into()))
            .args(["--name", &format!("m{at}"), "--initial-cluster", &all.join(",")])
            .args(["--listen-client-urls", &self.url(at), "--advertise-client-urls", &self.url(at)])
            .args(["--listen-peer-urls", &peer(at), "--initial-advertise-peer-urls", &peer(at)])
            .args(&self.flags)
            .env_clear()
            .envs(std::env::var("PATH").map(|path| ("PATH", path)))
            .current_dir(&self.dir)
            .stdout(Stdio::null())
            .stderr(log.unwrap())
            .spawn();
        let advice = "this test needs etcd; put it on the PATH or in ETCD_BIN, or run scripts/test";
        self.members[at] = Some(child.expect(advice));
    }

    pub fn wait(&self) {
        let is_ready = || {
            fs::read_to_string(self.dir.path().join("m0.log"))
                .unwrap()
                .contains("ready to serve client requests")
        };
        super::polling::until("etcd to start", is_ready);
    }

    pub fn kill(&mut self, at: usize) {
        if let Some(mut child) = self.members[at].take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        for at in 0..self.members.len() {
            self.kill(at);
        }
    }
}
