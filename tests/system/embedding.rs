//! The engine inside a host, and plugins that we did not write.

use unmoor::{Config, DirectController, Engine};

use crate::{disks::*, support::*};

#[test]
fn a_host_calls_the_controller_itself_while_agents_only_mount() {
    let mut cluster = Cluster::prepare("");
    cluster.spawn_plugin("host", &[]);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let disks = eventually("the controller", || {
        runtime.block_on(DirectController::connect("disks", cluster.path("host.sock"))).ok()
    });
    let config: Config = "[store]\nkind = 'memory'".parse().unwrap();
    let engine = std::sync::Arc::new(Engine::builder(config).nodes(disks).start("unused").unwrap());
    let listener = runtime.block_on(tokio::net::TcpListener::bind(&cluster.address)).unwrap();
    let serving = engine.clone();
    runtime.spawn(async move { serving.serve(listener, std::future::pending()).await });

    cluster.create_volume("data", "single-node-writer", json!({}));
    cluster.run(writer("db", "single-node-writer", json!({})));
    for name in ["a", "b"] {
        cluster.spawn_plugin(name, &[]);
        cluster.agent(name, &cluster.plugin_config(name, "node"));
        until("the writer", || cluster.journal("data").last().is_some_and(|last| last == name));
        cluster.power_off(name);
        runtime.block_on(engine.fence(name, "terminated")).unwrap();
    }
    let calls = cluster.calls();
    assert!(calls.iter().all(|call| call.starts_with("host ") != call.contains(" Node")), "{calls:?}");
    assert!(runtime.block_on(DirectController::connect("disks", cluster.path("nothing.sock"))).is_err());
}

/// It creates and deletes a volume, and mounts it on this machine.
#[test]
#[ignore = "needs a plugin with both services at the socket in UNMOOR_CSI_SOCKET"]
fn another_plugin_takes_a_volume_through_its_whole_life() {
    let socket = std::env::var("UNMOOR_CSI_SOCKET").expect("UNMOOR_CSI_SOCKET must name the plugin's socket");
    let mut cluster = Cluster::start("");
    cluster
        .agent("a", &format!("csi_plugins = [{{ id = 'disks', type = 'monolith', endpoint = {socket:?} }}]"));
    until("the plugin", || cluster.get("/v1/plugins")[0]["NodesHealthy"] == 1);
    let changes =
        json!({ "Name": format!("unmoor-test-{}", std::process::id()), "RequestedCapacityMin": 1 << 20 });
    let created = cluster.create_volume("data", "single-node-writer", changes);
    cluster.put("/v1/volume/csi/data", json!({ "Volumes": created["Volumes"] }));
    cluster.run(writer("db", "single-node-writer", json!({})));
    cluster.until_healthy("db", 1);
    cluster.ok(cluster.request("DELETE", "/v1/job/db"));
    until("the claim to be free", || cluster.get("/v1/volume/csi/data")["Claims"] == json!([]));
    cluster.ok(cluster.request("DELETE", "/v1/volume/csi/data/delete"));
    assert_eq!((cluster.mounts_on("a"), cluster.get("/v1/volumes")), (0, json!([])));
}
