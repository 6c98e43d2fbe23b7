//! A server whose disk stops answering: `fsync` and `fdatasync` do not return.

use std::process::Command;

use crate::support::*;

/// Preloaded into one server. While the file `hang` is in its working directory, a sync waits.
const HANGING_SYNC: &str = r#"
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>

static int sync_once_released(long call, int descriptor) {
    while (access("hang", F_OK) == 0) {
        usleep(10000);
    }
    return syscall(call, descriptor);
}

int fsync(int descriptor) { return sync_once_released(SYS_fsync, descriptor); }
int fdatasync(int descriptor) { return sync_once_released(SYS_fdatasync, descriptor); }
"#;

fn prepare() -> Cluster {
    let cluster = Cluster::prepare("[supervisor]\nping_interval = '1s'\nping_timeout = '4s'");
    fs::write(cluster.path("hang.c"), HANGING_SYNC).unwrap();
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", "-o", "hang.so", "hang.c"]).current_dir(cluster.path(""));
    let output = compile.output().expect("this test needs a C compiler, as the build does");
    assert!(output.status.success(), "{}", printed(&output));
    cluster
}

fn spawn_server(cluster: &mut Cluster) {
    let args = ["server", "--listen", &cluster.address, "--data-dir", "server", "--config", "server.toml"];
    let mut command = cluster.command(&args);
    command.env("LD_PRELOAD", cluster.path("hang.so"));
    cluster.server = Some(Daemon::spawn(&mut command, &cluster.path("server.log")));
}

fn health(cluster: &Cluster) -> Option<u16> {
    Some(cluster.request("GET", "/v1/agent/health").send().ok()?.status().as_u16())
}

fn write(cluster: &Cluster, name: &str) -> u16 {
    cluster.send(cluster.request("PUT", &format!("/v1/namespace/{name}"))).0
}

/// A server that has stored the namespace `before`, and whose disk has then hung.
fn start_and_hang() -> Cluster {
    let mut cluster = prepare();
    spawn_server(&mut cluster);
    until("the server", || health(&cluster) == Some(200));
    assert_eq!(write(&cluster, "before"), 200);
    fs::write(cluster.path("hang"), "").unwrap();
    cluster
}

fn terminate(cluster: &mut Cluster) {
    let server = cluster.server.as_mut().unwrap();
    server.signal(Signal::TERM);
    assert!(server.exit_code().is_some());
}

#[test]
fn a_hung_disk_fails_health_and_writes_until_it_answers_again() {
    let cluster = start_and_hang();
    assert_eq!(write(&cluster, "in-flight"), 503);
    until("health to fail", || health(&cluster) == Some(503));
    assert_eq!(write(&cluster, "refused"), 503);
    assert_eq!(cluster.get("/v1/namespace/before")["Name"], "before");

    fs::remove_file(cluster.path("hang")).unwrap();
    until("health to return", || health(&cluster) == Some(200));
    assert_eq!(write(&cluster, "after"), 200);
}

#[test]
fn sigterm_ends_a_server_in_a_hung_commit_and_loses_nothing() {
    let mut cluster = start_and_hang();
    assert_eq!(write(&cluster, "in-flight"), 503);
    terminate(&mut cluster);
    cluster.restart_server();
    assert_eq!(cluster.get("/v1/namespace/before")["Name"], "before");
}

#[test]
fn sigterm_ends_an_idle_server_that_hangs_in_closing_its_store() {
    let mut cluster = start_and_hang();
    terminate(&mut cluster);
    cluster.restart_server();
    assert_eq!(cluster.get("/v1/namespace/before")["Name"], "before");
}

#[test]
fn sigterm_ends_a_first_start_that_hangs_and_the_next_start_works() {
    let mut cluster = prepare();
    fs::write(cluster.path("hang"), "").unwrap();
    spawn_server(&mut cluster);
    until("the start", || cluster.path("server").exists());
    terminate(&mut cluster);
    cluster.restart_server();
    assert_eq!(write(&cluster, "after"), 200);
}
