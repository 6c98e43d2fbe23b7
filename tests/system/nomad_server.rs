//! A real Nomad server on loopback, never a client, with nodes that only the test speaks for.

use std::{io::Write, net::TcpStream};

use crate::{nomad_cli::Nomad, nomad_rpc, support::*};

/// Access control is on, and the nodes need send no heartbeats.
const SETTINGS: &str = "acl {\n  enabled = true\n}\nserver {\n  min_heartbeat_ttl = \"1h\"\n}\n";

pub fn node_id(number: u8) -> String {
    format!("{number:08}-0000-4000-8000-000000000000")
}

/// One call of Nomad's RPC as that node.
pub fn try_rpc(host: &str, node: &str, method: &str, fields: Value) -> Result<(), String> {
    let call = nomad_rpc::call(node, method, fields).unwrap();
    let mut stream = TcpStream::connect((host, nomad_rpc::PORT)).map_err(|error| error.to_string())?;
    stream.write_all(&[&[nomad_rpc::PROTOCOL], &call[..]].concat()).map_err(|error| error.to_string())?;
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
        fs::write(cluster.path("server.hcl"), nomad_rpc::server_config(cluster.host())).unwrap();
        fs::write(cluster.path("settings.hcl"), SETTINGS).unwrap();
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
        let [config, settings, data] =
            ["server.hcl", "settings.hcl", "nomad"].map(|name| self.path(name).display().to_string());
        let arguments = format!("agent -config {config} -config {settings} -data-dir {data}");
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
        let plugin = json!({
            "PluginID": "disks", "AllocID": id, "Healthy": true, "NodeInfo": { "ID": name, "MaxVolumes": 9 },
        });
        let mut registration = nomad_rpc::registration(id, name, max_allocs);
        merge(&mut registration["Node"], json!({ "Meta": meta, "CSINodePlugins": { "disks": plugin } }));
        self.rpc(id, "Node.Register", registration);
        self.rpc(id, "Node.UpdateStatus", json!({ "Status": "ready" }));
    }

    pub fn nomad_report(&self, alloc: &Value, status: &str) {
        let [node, id] = ["NodeID", "ID"].map(|key| alloc[key].as_str().unwrap());
        self.rpc(node, "Node.UpdateAlloc", nomad_rpc::report(node, id, status, Some(true)));
    }
}
