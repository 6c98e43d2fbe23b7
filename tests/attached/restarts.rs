//! What is stored, and who may open it.

use std::collections::BTreeMap;

use data_encoding::HEXLOWER;
use unmoor::{Config, FleetStatus, attach::Store};

use crate::host::*;

fn on(store: &MemoryStore, term: u64) -> Builder {
    Engine::builder(Config::default()).store(store.clone()).term(term)
}

#[tokio::test(start_paused = true)]
async fn an_intent_outlasts_a_restart_with_its_id_and_its_budget() {
    let store = MemoryStore::new();
    let host = Host::with_database();
    let mut first = None;
    host.run_unsynced(on(&store, 1), async |engine| {
        engine.sync(host.everything()).await.unwrap();
        engine.drain(&Drain::nodes(["b"])).await.unwrap();
        pass(0).await;
        first = host.take_actions().pop();
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        host.asked_after(0).await;
    })
    .await;
    host.run_unsynced(on(&store, 2), async |engine| {
        assert_eq!(host.asked_after(600).await, NOTHING);
        engine.sync(host.everything()).await.unwrap();
        pass(0).await;
        let [again] = &host.take_actions()[..] else { panic!("one action was expected") };
        assert_eq!((text(again), &again.id, again.term), ("move db-b".into(), &first.unwrap().id, 2));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_is_cancelled_before_the_sync_is_uncordoned_after_it() {
    let store = MemoryStore::new();
    let host = Host::with_nodes();
    host.run_unsynced(on(&store, 1), async |engine| {
        engine.sync(host.everything()).await.unwrap();
        engine.drain(&Drain::nodes(["d", "e"])).await.unwrap();
        host.asked_after(1).await;
    })
    .await;
    host.run_unsynced(on(&store, 2), async |engine| {
        assert_ne!(state(&engine, "d"), DrainState::Drained);
        engine.cancel_drain("e").await.unwrap();
        engine.sync(host.everything()).await.unwrap();
        assert_eq!(host.asked_after(1).await, ["uncordon e"]);
        assert_eq!([state(&engine, "d"), state(&engine, "e")], [DrainState::Drained, DrainState::InService]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_deposed_engine_repeats_no_action() {
    let store = MemoryStore::new();
    let host = Host::with_database();
    host.run_unsynced(on(&store, 1), async |engine| {
        engine.sync(host.everything()).await.unwrap();
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        assert_eq!(host.asked_after(0).await, ["cordon a", "move db-a"]);
        store.load(2).await.unwrap();
        assert_eq!(host.asked_after(600).await, NOTHING);
        assert!(engine.health().has_ended);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_store_of_one_mode_is_refused_in_the_other() {
    let attached = MemoryStore::new();
    on(&attached, 1).attach(Host::default()).test(1, async |_| {}).await.unwrap();
    let error = on(&attached, 1).test(1, async |_| {}).await.unwrap_err();
    assert!(error.to_string().contains("made in attached mode, and cannot be opened in standalone mode"));

    let standalone = MemoryStore::new();
    on(&standalone, 1).test(1, async |_| {}).await.unwrap();
    let error = on(&standalone, 1).attach(Host::default()).test(1, async |_| {}).await.unwrap_err();
    assert!(error.to_string().contains("made in standalone mode, and cannot be opened in attached mode"));
}

/// The host as it was when `format-3.hex` was stored.
fn host_of_the_fixture() -> Host {
    let host = Host::with_database();
    host.put("vm", Group::service("vm", 1).start_first());
    host.start("vm", "b");
    host.put("new", Allocation::new("new", "vm", "c").replaces("vm-b"));
    host.put("f", Node::new("f").state(NodeState::Off));
    host.put("disk", Attachment::new("disk", "f", "db-f"));
    host.put("g", Node::new("g").state(NodeState::Down));
    host.put("other", Attachment::new("other", "g", "db-g"));
    for node in ["a", "b", "e"] {
        host.put(node, Node::new(node).schedulable(false));
    }
    host.answer("cordon d", Answer::not_yet("later"));
    host
}

/// What an engine of format 3 stored: a line for each key, with its value in hexadecimal. Never regenerate it.
#[tokio::test(start_paused = true)]
async fn a_store_of_format_3_opens_whole() {
    let mut values = BTreeMap::new();
    for (key, value) in include_str!("format-3.hex").lines().map(|line| line.split_once(' ').unwrap()) {
        values.insert(key.to_owned(), Some(HEXLOWER.decode(value.as_bytes()).unwrap()));
    }
    let store = MemoryStore::new();
    store.commit(0, values).await.unwrap();
    let host = host_of_the_fixture();
    host.run_unsynced(on(&store, 2), async |engine| {
        engine.sync(host.everything()).await.unwrap();
        assert_eq!(host.asked_after(10).await, ["cordon d", "fence g", "move db-a", "release disk"]);
        assert_eq!(state(&engine, "e"), DrainState::Drained);
        assert_eq!(engine.fleet_drains().unwrap()[0].status, FleetStatus::Running);
        engine.cancel_drain("b").await.unwrap();
        host.put("new", Allocation::new("new", "vm", "c").replaces("vm-b").healthy(true));
        assert!(host.asked_after(0).await.contains(&"stop vm-b".into()));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_deposed_engine_sends_no_first_attempt_that_has_had_to_wait() {
    let store = MemoryStore::new();
    let host = Host::with_database();
    let config = "[attach]\ncalls_per_second = 1".parse().unwrap();
    host.run_unsynced(Engine::builder(config).store(store.clone()).term(1), async |engine| {
        engine.sync(host.everything()).await.unwrap();
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        assert_eq!(host.asked_after(0).await, ["cordon a"]);
        store.load(2).await.unwrap();
        assert_eq!(host.asked_after(600).await, NOTHING);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_release_that_was_stored_for_a_lost_node_waits_out_the_grace_again() {
    let store = MemoryStore::new();
    let host = Host::with_nodes();
    host.put("e", Node::new("e").schedulable(false).state(NodeState::Down));
    host.put("disk", Attachment::new("disk", "e", "ended"));
    host.run_unsynced(on(&store, 1), async |engine| {
        engine.sync(host.everything()).await.unwrap();
        engine.drain(&Drain::nodes(["e"])).await.unwrap();
        engine.fence("e", "unplugged").await.unwrap();
        assert_eq!(host.asked_after(0).await, ["release disk"]);
    })
    .await;
    host.run_unsynced(on(&store, 2), async |engine| {
        engine.sync(host.everything()).await.unwrap();
        assert_eq!(host.asked_after(600).await, ["fence e"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_old_report_before_the_sync_does_not_undo_a_complete_drain() {
    let host = Host::with_nodes();
    let store = MemoryStore::new();
    let builder = || Engine::builder(Default::default()).store(store.clone());
    host.run_unsynced(builder(), async |engine| {
        engine.sync(host.everything()).await.unwrap();
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        pass(1).await;
    })
    .await;
    host.run_unsynced(builder(), async |engine| {
        engine.observe(Node::new("a")).unwrap();
        pass(1).await;
        engine.sync(host.everything()).await.unwrap();
        assert_eq!(state(&engine, "a"), DrainState::Drained);
    })
    .await;
}
