//! Three servers on etcd, each behind a link that a test can cut.

use std::{process::Command, sync::Arc};

use crate::{
    etcd_process::Etcd,
    relay::{Cut, relay},
    support::*,
};

pub struct Several {
    pub servers: [Option<Daemon>; 3],
    pub addresses: [String; 3],
    pub cuts: [Arc<Cut>; 3],
    pub etcd: Etcd,
    pub cluster: Cluster,
}

impl Several {
    /// `config` carries on from within `[store]`.
    pub fn start(mut cluster: Cluster, etcd: Etcd, config: &str) -> Self {
        let addresses = [1, 2, 3].map(|at| cluster.address.replace(":4646", &format!(":465{at}")));
        cluster.servers = Some(addresses.clone().map(|it| format!("{}://{it}", cluster.scheme)).join(","));
        let mut all =
            Self { servers: Default::default(), cuts: Default::default(), addresses, etcd, cluster };
        for at in 0..3 {
            let etcd = &all.etcd;
            let size = all.etcd.members.len();
            let endpoint = |to| {
                etcd.url(to)
                    .replace(&etcd.address(to), &relay(&etcd.host, etcd.address(to), all.cuts[at].clone()))
            };
            let endpoints: Vec<String> = (0..size).map(|to| endpoint((at + to) % size)).collect();
            let text = format!("[store]\nkind = 'etcd'\nendpoints = {endpoints:?}\n{config}");
            fs::write(all.cluster.path(&format!("s{at}.toml")), text).unwrap();
            all.revive(at);
        }
        all.settle();
        all
    }

    pub fn revive(&mut self, at: usize) {
        self.servers[at] = None;
        let mut command = Command::new(UNMOOR);
        command.args(["server", "--listen", &self.addresses[at], "--data-dir", "unused", "--config"]);
        command.arg(format!("s{at}.toml")).current_dir(self.cluster.path(""));
        self.servers[at] = Some(Daemon::spawn(&mut command, &self.cluster.path(&format!("s{at}.log"))));
    }

    pub fn request(&self, at: usize, method: &str, path: &str) -> reqwest::blocking::RequestBuilder {
        let url = format!("{}://{}{path}", self.cluster.scheme, self.addresses[at]);
        self.cluster.http.request(method.parse().unwrap(), url)
    }

    /// The leader, as that server has it.
    pub fn leader_for(&self, at: usize) -> Option<usize> {
        let address: String = self.request(at, "GET", "/v1/status/leader").send().ok()?.json().ok()?;
        self.addresses.iter().position(|it| *it == address)
    }

    /// Waits until all agree on a leader, and returns it. The cluster's requests then go to a follower.
    pub fn settle(&mut self) -> usize {
        let leader = eventually("a leader", || {
            self.leader_for(0).filter(|leader| [1, 2].iter().all(|at| self.leader_for(*at) == Some(*leader)))
        });
        self.cluster.address.clone_from(&self.addresses[(leader + 1) % 3]);
        leader
    }

    /// Asks each server in turn until one answers 200.
    #[track_caller]
    pub fn retry_until_ok(&self, method: &str, path: &str, body: Value) -> Value {
        eventually(path, || {
            (0..3).find_map(|at| {
                let request = self.request(at, method, path).json(&body).timeout(Duration::from_secs(2));
                request.send().ok()?.error_for_status().ok()?.json().ok()
            })
        })
    }

    pub fn until_replaced(&self, leader: usize) {
        until("another leader", || self.leader_for((leader + 1) % 3).is_some_and(|new| new != leader));
    }

    /// Calls etcd's own JSON gateway.
    #[track_caller]
    pub fn administer(etcd: &Etcd, cluster: &Cluster, path: &str, body: Value) -> Value {
        cluster.ok(cluster.http.post(format!("{}/v3/{path}", etcd.url(0))).json(&body))
    }
}
