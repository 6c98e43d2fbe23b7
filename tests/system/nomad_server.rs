//! A real Nomad server on loopback, never a client, with nodes that only the test speaks for.

use std::{io::Write, net::TcpStream};

use crate::{nomad_cli::Nomad, support::*};

const CONFIG: &str = r#"
bind_addr = "HOST"
disable_update_check = true
log_level = "warn"
advertise {
  http = "HOST"
  rpc = "HOST"
  serf = "HOST"
}
consul {
  address = "HOST:1"
  auto_advertise = false
  server_auto_join = false
  client_auto_join = false
}
acl {
  enabled = true
}
limits {
  rpc_max_conns_per_client = 0
}
server {
  enabled = true
  bootstrap_expect = 1
  min_heartbeat_ttl = "1h"
}
"#;

pub fn node_id(number: u8) -> String {
    format!("{number:08}-0000-4000-8000-000000000000")
}

fn secret(node: &str) -> String {
    node.replace("-8000-", "-9000-")
}

/// One call of Nomad's RPC as that node: a byte that picks it, then a head and a body in MessagePack.
pub fn try_rpc(host: &str, node: &str, method: &str, changes: Value) -> Result<(), String> {
    let mut body =
        json!({ "Region": "global", "Namespace": "default", "AuthToken": secret(node), "NodeID": node });
    merge(&mut body, changes);
    let [head, body] =
        [json!({ "ServiceMethod": method, "Seq": 1 }), body].map(|it| rmp_serde::to_vec(&it).unwrap());
    let mut stream = TcpStream::connect((host, 4647)).map_err(|error| error.to_string())?;
    stream.write_all(&[&[1], &head[..], &body].concat()).map_err(|error| error.to_string())?;
    let head = rmpv::decode::read_value(&mut stream).map_err(|error| error.to_string())?;
    // Nomad logs an error if its reply is left unread.
    rmpv::decode::read_value(&mut stream).map_err(|error| error.to_string())?;
    match head["Error"].as_str().unwrap_or_default() {
        "" => Ok(()),
        error => Err(error.into()),
    }
}

impl Cluster {
    /// The cluster's own requests and commands get a management token.
    pub fn start_nomad() -> Option<Self> {
        let mut cluster = Self::prepare("");
        Nomad::find(&cluster)?;
        fs::write(cluster.path("server.hcl"), CONFIG.replace("HOST", cluster.host())).unwrap();
        cluster.restart_nomad();
        let root = eventually("Nomad", || {
            cluster.request("PUT", "/v1/acl/bootstrap").send().ok()?.json::<Value>().ok()
        });
        cluster.use_token(root["SecretID"].as_str().unwrap());
        Some(cluster)
    }

    /// Kills the server if it runs, and starts it on the same data.
    pub fn restart_nomad(&mut self) {
        self.server = None;
        let config = self.path("server.hcl");
        let data = self.path("nomad");
        let arguments = format!("agent -config {} -data-dir {}", config.display(), data.display());
        let mut server = Nomad::find(self).unwrap().command(&arguments);
        self.server = Some(Daemon::spawn(&mut server, &self.path("server.log")));
    }

    pub fn host(&self) -> &str {
        self.address.split(':').next().unwrap()
    }

    pub fn use_token(&mut self, secret: &str) {
        let headers = [("x-nomad-token".parse().unwrap(), secret.parse().unwrap())].into_iter().collect();
        self.http = reqwest::blocking::Client::builder().no_proxy().default_headers(headers).build().unwrap();
        self.env = vec![("NOMAD_TOKEN", secret.into())];
    }

    /// The call is repeated while Nomad starts.
    pub fn rpc(&self, node: &str, method: &str, changes: Value) {
        until(method, || match try_rpc(self.host(), node, method, changes.clone()) {
            Ok(()) => true,
            Err(error) if error.contains("keyring") => false,
            Err(error) => panic!("{method}: {error}"),
        });
    }

    /// It has the plugin `disks`.
    pub fn nomad_node(&self, id: &str, name: &str, max_allocs: u64) {
        self.nomad_node_with(id, name, max_allocs, json!({}));
    }

    /// Registers the node, or registers it again, as a client does after `nomad node meta apply`.
    pub fn nomad_node_with(&self, id: &str, name: &str, max_allocs: u64, meta: Value) {
        let node = json!({
            "ID": id, "SecretID": secret(id), "Name": name, "Datacenter": "dc1", "Status": "ready", "Meta": meta,
            "Attributes": { "kernel.name": "linux", "nomad.version": "1.11.3", "driver.raw_exec": "1" },
            "Drivers": { "raw_exec": { "Detected": true, "Healthy": true } },
            "CSINodePlugins": { "disks": { "PluginID": "disks", "AllocID": id, "Healthy": true, "NodeInfo": { "ID": name, "MaxVolumes": 9 } } },
            "NodeResources": {
                "Cpu": { "CpuShares": max_allocs * 100, "TotalCpuCores": 1 }, "Memory": { "MemoryMB": max_allocs * 100 }, "Disk": { "DiskMB": 99_999 },
                "Networks": [{ "Mode": "host", "Device": "lo", "IP": "127.0.0.1" }],
            },
            "ReservedResources": {},
        });
        self.rpc(id, "Node.Register", json!({ "AuthToken": "", "Node": node }));
        self.rpc(id, "Node.UpdateStatus", json!({ "Status": "ready" }));
    }

    pub fn nomad_report(&self, alloc: &Value, status: &str) {
        let update = json!({ "ID": alloc["ID"], "NodeID": alloc["NodeID"], "ClientStatus": status, "DeploymentStatus": { "Healthy": true } });
        self.rpc(alloc["NodeID"].as_str().unwrap(), "Node.UpdateAlloc", json!({ "Alloc": [update] }));
    }
}
