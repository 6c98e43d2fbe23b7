//! What a synthetic node says to a real Nomad server. The tests and `benches/server` share this file.

use serde_json::{Value, json};

/// The first byte of a connection, which picks Nomad's own RPC.
pub const PROTOCOL: u8 = 1;
pub const PORT: u16 = 4647;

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
limits {
  rpc_max_conns_per_client = 0
  http_max_conns_per_client = 0
}
server {
  enabled = true
  bootstrap_expect = 1
}
"#;

/// The configuration of one server, never a client, that talks only to that loopback address.
pub fn server_config(host: &str) -> String {
    CONFIG.replace("HOST", host)
}

/// The node's ID must hold `-8000-`.
pub fn secret(node: &str) -> String {
    node.replace("-8000-", "-9000-")
}

/// One call as that node: a head and a body in MessagePack. The reply has the same two parts.
pub fn call(node: &str, method: &str, fields: Value) -> Result<Vec<u8>, rmp_serde::encode::Error> {
    let mut body =
        json!({ "Region": "global", "Namespace": "default", "AuthToken": secret(node), "NodeID": node });
    for (name, value) in fields.as_object().into_iter().flatten() {
        body[name] = value.clone();
    }
    let head = json!({ "ServiceMethod": method, "Seq": 1 });
    Ok([rmp_serde::to_vec(&head)?, rmp_serde::to_vec(&body)?].concat())
}

/// The fields of `Node.Register`. Each allocation is taken to need 100 MHz and 100 MiB.
pub fn registration(id: &str, name: &str, max_allocs: u64) -> Value {
    let node = json!({
        "ID": id, "SecretID": secret(id), "Name": name, "Datacenter": "dc1", "Status": "ready",
        "Attributes": { "kernel.name": "linux", "nomad.version": "1.11.3", "driver.raw_exec": "1" },
        "Drivers": { "raw_exec": { "Detected": true, "Healthy": true } },
        "NodeResources": {
            "Cpu": { "CpuShares": max_allocs * 100, "TotalCpuCores": 1 },
            "Memory": { "MemoryMB": max_allocs * 100 },
            "Disk": { "DiskMB": 99_999 },
            "Networks": [{ "Mode": "host", "Device": "lo", "IP": "127.0.0.1" }],
        },
        "ReservedResources": {},
    });
    json!({ "AuthToken": "", "Node": node })
}

/// The fields of `Node.UpdateAlloc`.
pub fn report(node: &str, alloc: &str, status: &str, healthy: Option<bool>) -> Value {
    let verdict = healthy.map(|healthy| json!({ "Healthy": healthy }));
    json!({ "Alloc": [{ "ID": alloc, "NodeID": node, "ClientStatus": status, "DeploymentStatus": verdict }] })
}
