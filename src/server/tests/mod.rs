//! The whole API in this process: every route against every kind of caller, and mutated input.

mod access;
mod jobs;
mod listings;
mod mutations;

use std::sync::Arc;

use arc_swap::ArcSwap;
use axum::{Router, body::Body, extract::Request, http::Method};
use serde_json::{Value, json};
use tower::ServiceExt;

use super::{Api, Endpoint, ServerSettings, routes};
use crate::{config::Config, engine::Engine};

const NODE: &str = "11111111-0000-0000-0000-000000000000";

struct Server {
    router: Router,
    engine: Engine,
}

impl Server {
    fn start(config: &str) -> Self {
        let config: Config = format!("{config}\n[store]\nkind = 'memory'").parse().unwrap();
        let engine = Engine::start(config.clone(), "unused").unwrap();
        let settings = Arc::new(ArcSwap::from_pointee(ServerSettings::new(&config).unwrap()));
        let api = Api {
            endpoint: Endpoint::new("127.0.0.1:4646".parse().unwrap(), settings, Default::default()),
            leader_state: engine.leader_state.clone(),
            operator_runtime: tokio::runtime::Handle::current(),
        };
        Self { router: routes::router(&Arc::new(api), routes::UnknownPaths::Refuse), engine }
    }

    /// The status, and the first piece of the reply.
    async fn send(&self, method: &Method, path: &str, token: &str, body: impl Into<Body>) -> (u16, String) {
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header("x-nomad-token", token)
            .body(body.into())
            .unwrap();
        let reply = self.router.clone().oneshot(request).await.unwrap();
        let status = reply.status().as_u16();
        let piece = futures_util::StreamExt::next(&mut reply.into_body().into_data_stream()).await;
        (status, String::from_utf8_lossy(&piece.map(Result::unwrap).unwrap_or_default()).into_owned())
    }

    async fn ok(&self, method: Method, path: &str, token: &str, body: Value) -> Value {
        let (status, text) = self.send(&method, path, token, body.to_string()).await;
        assert_eq!(status, 200, "{path}: {text}");
        serde_json::from_str(&text).unwrap()
    }
}

fn registration(secret: &str) -> Value {
    let plugin = json!({ "ID": "disks", "Type": "node", "Healthy": true, "ExternalNodeID": secret, "MaxVolumes": 9, "Topology": { "zone": "a" } });
    json!({ "Name": secret, "SecretID": secret, "CPU": 9000, "MemoryMB": 9000, "Attributes": { "version": "1.2.3" }, "CSIPlugins": [plugin] })
}

fn volumes(id: &str) -> Value {
    let modes = json!({ "AccessMode": "single-node-writer", "AttachmentMode": "file-system" });
    json!({ "Volumes": [{ "ID": id, "PluginID": "disks", "RequestedCapabilities": [modes], "Secrets": { "key": "hunter2" } }] })
}

fn job(id: &str) -> Value {
    let task = json!({ "Name": "main", "Driver": "raw_exec", "Config": { "command": "true", "args": ["a"] }, "Resources": { "CPU": 1, "MemoryMB": 1 } });
    json!({ "Job": { "ID": id, "TaskGroups": [{ "Name": "main", "Count": 1, "Tasks": [task] }] } })
}
