//! The programs in `examples/`, which `cargo test` builds beside the binary.

use std::{path::Path, process::Command};

use crate::support::*;

fn example(name: &str) -> Command {
    let path = Path::new(UNMOOR).with_file_name("examples").join(name);
    assert!(path.exists(), "run `cargo build --examples` first, or `cargo test` with no --test");
    Command::new(path)
}

#[test]
fn the_axum_host_serves_its_own_route_and_ours() {
    let mut cluster = Cluster::prepare("");
    let mut host = Daemon::spawn(
        example("axum_host").arg(&cluster.address).arg(cluster.path("data")),
        &cluster.path("host.log"),
    );
    cluster.spawn_agent("a", "");
    until("the node's event", || cluster.log("host").contains("NodeReady"));
    cluster.run(sleeper("web", json!({})));
    cluster.until_healthy("web", 1);
    cluster.agent("b", "");
    assert_eq!(cluster.send(cluster.request("PUT", "/retire/a")), (200, "a is Drained\n".into()));
    assert_eq!(cluster.send(cluster.request("PUT", "/retire/nobody")).0, 400);
    until("the move", || cluster.nodes_running("web") == ["b"]);
    host.signal(Signal::INT);
    assert_eq!(host.exit_code(), Some(0));
}

#[test]
fn the_host_with_its_own_parts_moves_a_disk_to_the_node_that_its_placer_picks() {
    let output = example("own_parts").output().unwrap();
    let text = printed(&output);
    let order = [
        "ControllerPublish vol-1 on small",
        "NodeUnpublish vol-1",
        "ControllerUnpublish vol-1 on small",
        "ControllerPublish vol-1 on medium",
        "healthy on medium",
    ];
    assert!(output.status.success() && order.map(|line| text.find(line).expect(&text)).is_sorted(), "{text}");
}
