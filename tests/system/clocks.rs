//! A server whose time of day jumps. Only that one process sees the jump.

use std::{
    process::Command,
    sync::atomic::Ordering::SeqCst,
    time::{SystemTime, UNIX_EPOCH},
};

use crate::{support::*, synthetic_node::SyntheticNode};

/// Adds the size of the file `$STEP_FILE`, less a day, to the time of day, in seconds.
const SHIM: &str = r#"
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>

static int (*real)(clockid_t, struct timespec *);

int clock_gettime(clockid_t clock, struct timespec *time) {
    if (!real) real = dlsym(RTLD_NEXT, "clock_gettime");
    int result = real(clock, time);
    struct stat file;
    if (clock == CLOCK_REALTIME && stat(getenv("STEP_FILE"), &file) == 0) time->tv_sec += file.st_size - 86400;
    return result;
}
"#;

fn set_clock(cluster: &Cluster, seconds_ahead: i64) {
    let file = fs::File::options().create(true).append(true).open(cluster.path("step")).unwrap();
    file.set_len((86_400 + seconds_ahead).try_into().unwrap()).unwrap();
}

fn restart_with_shim(cluster: &mut Cluster) {
    cluster.server = None;
    let mut command = Command::new(UNMOOR);
    command.args(["server", "--listen", &cluster.address, "--data-dir"]).arg(cluster.path("server"));
    command.env("LD_PRELOAD", cluster.path("shim.so")).env("STEP_FILE", cluster.path("step"));
    cluster.server = Some(Daemon::spawn(&mut command, &cluster.path("server.log")));
    until("the server", || {
        cluster.request("GET", "/v1/agent/health").send().is_ok_and(|it| it.status() == 200)
    });
}

/// Four allocations on `old`, and a spare node on which their replacements are unhealthy.
fn cluster_with_a_stuck_budget() -> (Cluster, SyntheticNode, SyntheticNode) {
    let mut cluster = Cluster::prepare("");
    fs::write(cluster.path("shim.c"), SHIM).unwrap();
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", "-o"]).arg(cluster.path("shim.so")).arg(cluster.path("shim.c"));
    assert!(compile.status().unwrap().success());
    set_clock(&cluster, 0);
    restart_with_shim(&mut cluster);
    let old = SyntheticNode::start(&cluster, "old", json!({}));
    cluster.run(sleeper("web", json!({ "Count": 4 })));
    cluster.until_healthy("web", 4);
    let spare = SyntheticNode::start(&cluster, "spare", json!({}));
    spare.is_broken.store(true, SeqCst);
    (cluster, old, spare)
}

/// How many seconds from the true time of day the server says that the node's deadline is.
fn seconds_to_deadline(cluster: &Cluster, node: &str) -> u64 {
    let node = cluster.get(&format!("/v1/node/{node}"));
    let deadline =
        humantime::parse_rfc3339(node["DrainStrategy"]["ForceDeadline"].as_str().unwrap()).unwrap();
    let seconds = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap().as_secs();
    seconds(deadline) - seconds(SystemTime::now())
}

#[test]
fn a_step_ahead_brings_no_deadline_nearer_even_over_a_restart() {
    let (mut cluster, old, _spare) = cluster_with_a_stuck_budget();
    cluster.expect(&["drain", "old", "--deadline", "1h", "--detach"], 0, "Draining");
    set_clock(&cluster, 7200);
    until("the deadline to be shown by the new clock", || seconds_to_deadline(&cluster, &old.id) > 7200);
    restart_with_shim(&mut cluster);
    assert!((10_500..=10_801).contains(&seconds_to_deadline(&cluster, &old.id)));
    cluster.expect(&["explain", "node", "old"], 0, "must keep 3");
    assert_eq!(cluster.allocs("web").iter().filter(|alloc| alloc["DesiredStatus"] == "stop").count(), 1);
}

#[test]
fn a_step_back_postpones_no_deadline_even_while_the_server_is_down() {
    for restarts in [false, true] {
        let (mut cluster, old, _spare) = cluster_with_a_stuck_budget();
        cluster.expect(&["drain", "old", "--deadline", "2s", "--detach"], 0, "Draining");
        if restarts {
            cluster.server = None;
        }
        set_clock(&cluster, -7200);
        if restarts {
            restart_with_shim(&mut cluster);
        }
        until("the deadline", || {
            cluster.get(&format!("/v1/node/{}", old.id))["LastDrain"]["Status"] == "complete"
        });
    }
}
