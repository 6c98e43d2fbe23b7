//! Three servers on etcd, each behind a link that a test can cut.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
};

use crate::{etcd_process::Etcd, support::*};

/// While one is set, bytes in that direction are held back. They arrive late once it is cleared.
#[derive(Default)]
pub struct Cut {
    pub requests: AtomicBool,
    pub replies: AtomicBool,
}

fn pump(mut from: TcpStream, mut to: TcpStream, is_cut: impl Fn() -> bool + Send + 'static) {
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(size @ 1..) = from.read(&mut buffer) {
            while is_cut() {
                thread::sleep(Duration::from_millis(10));
            }
            if to.write_all(&buffer[..size]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    });
}

fn relay(host: &str, target: String, cut: Arc<Cut>) -> String {
    let listener = TcpListener::bind((host, 0)).unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(&target) else { continue };
            let (out, back) = (cut.clone(), cut.clone());
            pump(near.try_clone().unwrap(), far.try_clone().unwrap(), move || out.requests.load(SeqCst));
            pump(far, near, move || back.replies.load(SeqCst));
        }
    });
    address
}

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
            let (etcd, size) = (&all.etcd, all.etcd.members.len());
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
    pub fn insist(&self, method: &str, path: &str, body: Value) -> Value {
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
