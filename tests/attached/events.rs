//! Events tell of the engine's decisions and their results, and not of what the host has merely observed.

use unmoor::{Config, Event, Events, Step};

use crate::host::*;

/// The events of the next `seconds`.
async fn heard(events: &mut Events, seconds: u64) -> Vec<String> {
    pass(seconds).await;
    let mut heard = Vec::new();
    while let Ok(Some(event)) = tokio::time::timeout(Duration::ZERO, events.next()).await {
        heard.push(match event {
            Event::NodeReady { node, .. } => format!("{node} ready"),
            Event::NodeLost { node, is_down, .. } => format!("{node} lost, down: {is_down}"),
            Event::DrainStarted { node, .. } => format!("{node} draining"),
            Event::DrainEnded { node, is_complete, .. } => format!("{node} ended, complete: {is_complete}"),
            Event::DrainedChanged { node, is_drained, .. } => format!("{node} drained: {is_drained}"),
            Event::Moving { alloc, job, node, .. } => format!("moving {alloc} of {job} from {node}"),
            Event::Stopping { alloc, job, node, .. } => format!("stopping {alloc} of {job} on {node}"),
            Event::Ended { alloc, job, node, .. } => format!("ended {alloc} of {job} on {node}"),
            Event::ClaimFreed { volume, node, .. } => format!("freed {volume} on {node}"),
            other => format!("{other:?}"),
        });
    }
    heard
}

#[tokio::test(start_paused = true)]
async fn observations_alone_make_no_event() {
    let host = Host::with_database();
    // More than the log holds.
    for number in 0..5000 {
        let node = format!("node-{number}");
        host.put(&node, Node::new(&node));
    }
    host.run_unsynced(Engine::builder(Config::default()), async |engine| {
        let mut events = engine.events();
        engine.sync(host.everything()).await.unwrap();
        host.start("db", "d");
        host.end("db-a");
        host.put("f", Node::new("f"));
        engine.observe(Observation::node_gone("e")).unwrap();
        engine.feed_broken().unwrap();
        engine.sync(host.everything()).await.unwrap();
        assert_eq!(heard(&mut events, 1).await, NOTHING);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_drain_tells_of_each_decision_once() {
    let host = Host::with_database();
    host.put("logs", Group::system("logs"));
    host.start("logs", "a");
    host.put("disk", Attachment::new("disk", "a", "db-a"));
    host.answer("move db-a", Answer::refused("not now"));
    host.run("", async |engine| {
        let mut events = engine.events_after(engine.snapshot().unwrap().cursor);
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        assert_eq!(heard(&mut events, 600).await, ["a draining", "moving db-a of db from a"]);
        host.forget_replies();
        assert_eq!(heard(&mut events, 60).await, NOTHING);
        host.start("db", "d");
        host.end("db-a");
        assert_eq!(heard(&mut events, 0).await, ["ended db-a of db on a"]);
        host.detach("disk", "a");
        assert_eq!(heard(&mut events, 0).await, ["freed disk on a", "stopping logs-a of logs on a"]);
        host.end("logs-a");
        assert_eq!(heard(&mut events, 0).await, ["ended logs-a of logs on a", "a ended, complete: true"]);
        engine.set_eligible("a", true).await.unwrap();
        assert_eq!(heard(&mut events, 60).await, ["a drained: false"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_node_is_lost_when_the_engine_gives_it_up() {
    let host = Host::with_database();
    host.run("", async |engine| {
        let mut events = engine.events();
        host.put("a", Node::new("a").state(NodeState::Down));
        assert_eq!(heard(&mut events, 9).await, NOTHING);
        assert_eq!(heard(&mut events, 1).await, ["a lost, down: true", "moving db-a of db from a"]);
        host.put("a", Node::new("a"));
        assert_eq!(heard(&mut events, 0).await, ["a ready"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_drain_ends_incomplete_when_its_node_is_gone() {
    let host = Host::with_nodes();
    host.answer("cordon a", Answer::not_yet("busy"));
    host.run("", async |engine| {
        let mut events = engine.events();
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        engine.observe(Observation::node_gone("a")).unwrap();
        assert_eq!(heard(&mut events, 0).await, ["a draining", "a ended, complete: false"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn each_way_out_of_being_drained_makes_an_event() {
    let host = Host::with_nodes();
    host.put("db", Group::service("db", 1));
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["a", "b", "c", "d"])).await.unwrap();
        pass(1).await;
        let mut events = engine.events();
        engine.cancel_drain("a").await.unwrap();
        assert_eq!(heard(&mut events, 1).await, ["a drained: false"]);
        host.put("b", Node::new("b"));
        assert_eq!(heard(&mut events, 1).await, ["b drained: false"]);
        host.start("db", "c");
        assert_eq!(heard(&mut events, 1).await, ["c drained: false"]);
        engine.observe(Observation::node_gone("d")).unwrap();
        assert_eq!(heard(&mut events, 1).await, ["d drained: false"]);
    })
    .await;
}

fn roll_of_a() -> Drain {
    let mut drain = Drain::nodes(["a"]);
    drain.has_step = true;
    drain
}

#[tokio::test(start_paused = true)]
async fn a_step_that_a_break_holds_up_is_announced_by_the_sync() {
    let host = Host::with_nodes();
    host.run("", async |engine| {
        let id = engine.drain(&roll_of_a()).await.unwrap().fleet_drain.unwrap();
        pass(1).await;
        let mut events = engine.events();
        engine.feed_broken().unwrap();
        assert_eq!(heard(&mut events, 1).await, ["a drained: false"]);
        assert_eq!(engine.fleet_step(&id, "a", Step::Begun).await.unwrap_err().kind(), ErrorKind::Conflict);
        engine.sync(host.everything()).await.unwrap();
        assert_eq!(heard(&mut events, 1).await, ["a drained: true"]);
        engine.fleet_step(&id, "a", Step::Begun).await.unwrap();
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_sync_after_a_restart_announces_the_nodes_that_are_still_drained() {
    let host = Host::with_nodes();
    let store = MemoryStore::new();
    let builder = || Engine::builder(Config::default()).store(store.clone());
    host.run_unsynced(builder(), async |engine| {
        engine.sync(host.everything()).await.unwrap();
        engine.drain(&roll_of_a()).await.unwrap();
        pass(1).await;
    })
    .await;
    host.run_unsynced(builder(), async |engine| {
        let mut events = engine.events();
        assert_eq!(heard(&mut events, 1).await, NOTHING);
        engine.sync(host.everything()).await.unwrap();
        assert_eq!(heard(&mut events, 1).await, ["a drained: true"]);
    })
    .await;
}
