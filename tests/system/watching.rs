//! `unmoor status --watch`, and the demo that is there to be watched.

use std::{
    io::Read,
    os::unix::ffi::OsStrExt,
    process::{Command, Stdio},
};

use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};

use crate::{support::*, synthetic_node::SyntheticNode};

#[test]
fn a_pipe_gets_each_change_once_and_is_told_while_the_server_is_away() {
    let mut cluster = Cluster::start("");
    let mut watch = cluster.background("watch", &["status", "--watch"]);
    let until_printed = |cluster: &Cluster, text: &str, times: usize| {
        until(text, || cluster.log("watch").matches(text).count() >= times);
    };
    until_printed(&cluster, "All is well: 0 nodes, 0 jobs", 1);
    cluster.server = None;
    until_printed(&cluster, "STALE     since 2", 1);
    cluster.restart_server();
    until_printed(&cluster, "All is well", 2);
    // Long enough for another poll, which must print nothing.
    std::thread::sleep(Duration::from_millis(1500));
    watch.signal(Signal::INT);
    assert_eq!(watch.exit_code(), Some(130));
    let log = cluster.log("watch");
    assert!(log.lines().count() == 3 && !log.contains('\u{1b}'), "{log}");
}

#[test]
fn a_refused_token_ends_the_watch_at_once() {
    Cluster::start("[acl]\nenabled = true").expect(&["status", "--watch"], 1, "403");
}

#[test]
fn a_terminal_is_redrawn_in_place_and_given_back_at_ctrl_c() {
    let cluster = Cluster::start("");
    let _node = SyntheticNode::start(&cluster, "a", json!({}));
    cluster.run(sleeper("web", json!({})));
    cluster.until_healthy("web", 1);
    let controller = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    unlockpt(&controller).unwrap();
    let name = ptsname(&controller, Vec::new()).unwrap();
    let terminal =
        fs::File::options().write(true).open(std::ffi::OsStr::from_bytes(name.as_bytes())).unwrap();
    let mut command = cluster.command(&["status", "--watch"]);
    let mut watch =
        Daemon(command.env("TERM", "xterm").stdin(Stdio::null()).stdout(terminal).spawn().unwrap());
    drop(command);

    let mut controller = fs::File::from(controller);
    let mut shown = String::new();
    let mut read_until = |text: &str| {
        until(text, || {
            let mut buffer = [0; 4096];
            let length = controller.read(&mut buffer).unwrap();
            shown += &String::from_utf8_lossy(&buffer[..length]);
            shown.contains(text)
        });
    };
    read_until("All is well");
    cluster.put("/v1/node/a/drain", json!({ "DrainSpec": {} }));
    read_until("node a is draining");
    watch.signal(Signal::INT);
    read_until("\u{1b}[?1049l");
    assert_eq!(watch.exit_code(), Some(130));
    assert!(shown.starts_with("\u{1b}[?1049h\u{1b}[H") && shown.ends_with("\u{1b}[?1049l"), "{shown:?}");
}

#[test]
fn the_ui_demo_plays_every_scene_and_leaves_nothing_behind() {
    let scratch = tempfile::tempdir().unwrap();
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new(UNMOOR);
    command.args(["demo", "--ui", "--speed", "50"]).env("TMPDIR", scratch.path()).current_dir(&scratch);
    let mut demo = Daemon::spawn(&mut command, log.path());
    let text = || fs::read_to_string(log.path()).unwrap();
    until("the first scene", || text().contains("The roll is complete."));
    let address = text().lines().next().unwrap().replace("Open ", "").replace("/ui", "");
    assert!(address.starts_with("http://127.0.0.1:"), "{address}");
    let status = Command::new(UNMOOR).args(["status", "--address", &address]).output().unwrap();
    assert!(printed(&status).starts_with("40 nodes"), "{}", printed(&status));

    until("the story to begin again", || text().matches("A roll patches the web nodes").count() == 2);
    demo.signal(Signal::INT);
    assert_eq!(demo.exit_code(), Some(130), "{}", text());
    assert!(!text().contains("cut short") && text().ends_with("Nothing is left behind.\n"), "{}", text());
    assert_eq!(fs::read_dir(&scratch).unwrap().count(), 0);
}
