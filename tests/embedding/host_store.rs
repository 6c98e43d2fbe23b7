//! An engine on the host's own store, and terms.

use unmoor::{
    ErrorKind, Event,
    attach::{MemoryStore, Store},
};

use crate::support::{
    Fault, FaultyStore, Values, Writes, builder, eventually, node, node_names, ready_events,
};

#[tokio::test]
async fn a_deposed_engine_gives_up_for_good() {
    let store = MemoryStore::new();
    let old = builder().store(store.clone()).term(1).open().await.unwrap();
    old.register_node(node("a")).await.unwrap();
    let mut events = old.events();
    let new = builder().store(store.clone()).term(2).open().await.unwrap();

    let (waited, written) = tokio::join!(old.assignments("a", u64::MAX), old.register_node(node("late")));
    for error in [waited.unwrap_err(), written.unwrap_err(), old.nodes().unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains("was deposed"), "{error}");
    }
    assert_eq!(events.next().await, None);
    let health = old.health();
    assert!(health.has_ended && !health.is_ok && !health.is_leader, "{health:?}");
    assert!(health.problems[0].contains("was deposed"), "{health:?}");
    eventually(async || old.metrics().actors.iter().all(|actor| !actor.is_running)).await;
    old.shutdown().await.unwrap();

    new.register_node(node("b")).await.unwrap();
    new.shutdown().await.unwrap();
    assert_eq!(builder().store(store.clone()).term(1).open().await.unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(node_names(&builder().store(store).term(2).open().await.unwrap()), ["a", "b"]);
}

#[tokio::test(start_paused = true)]
async fn a_test_can_depose_its_engine() {
    let store = MemoryStore::new();
    let run = builder().store(store.clone()).term(1).test(1, async |engine| {
        store.load(2).await.unwrap();
        let error = engine.register_node(node("a")).await.unwrap_err();
        eventually(async || engine.metrics().actors.iter().all(|actor| !actor.is_running)).await;
        engine.shutdown().await.unwrap();
        error.to_string()
    });
    assert!(run.await.unwrap().contains("was deposed"));
}

#[tokio::test]
async fn redb_refuses_a_lower_term() {
    let dir = tempfile::tempdir().unwrap();
    for (term, refusal) in [(5, None), (4, Some(ErrorKind::Conflict)), (5, None), (6, None)] {
        let opened = builder().data_dir(&dir).term(term).open().await;
        assert_eq!(opened.err().map(|error| error.kind()), refusal, "term {term}");
    }
    builder().data_dir(&dir).open().await.expect("without a term, nothing is checked");
}

#[tokio::test]
async fn writes_go_on_after_the_store_fails_or_panics() {
    let cases = [
        (Fault::Fails, "the database is down", vec!["after"]),
        (Fault::Panics, "panicked: a bug in the host", vec!["after"]),
        (Fault::LosesAnswer, "the connection was reset", vec!["after", "during"]),
    ];
    for (fault, cause, stored) in cases {
        let store = FaultyStore::new(Fault::None);
        let engine = builder().store(store.clone()).open().await.unwrap();
        // The engine's own first write must not be the one that fails.
        eventually(async || engine.metrics().commit_times.count > 0).await;
        let mut events = engine.events();
        store.set(fault);
        let error = engine.register_node(node("during")).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        let health = engine.health();
        assert!(!health.is_ok && !health.has_ended, "{health:?}");

        store.set(Fault::None);
        eventually(async || engine.register_node(node("after")).await.is_ok()).await;
        assert_eq!(node_names(&engine), stored);
        assert_eq!(ready_events(&mut events).await.contains(&Event::Missed), fault == Fault::LosesAnswer);
        engine.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn a_store_that_fails_or_panics_at_the_start_gives_an_error() {
    for (fault, cause) in [(Fault::Fails, "failed: the database is down"), (Fault::Panics, "panicked: a bug")]
    {
        let error = builder().store(FaultyStore::new(fault)).open().await.unwrap_err();
        assert!(error.to_string().contains(&format!("`Store::load` {cause}")), "{error}");
    }
}

async fn stored_values() -> Values {
    let store = MemoryStore::new();
    let name = "Größe".repeat(18);
    let run = builder().store(store.clone()).test(1, async |engine| engine.register_node(node(&name)).await);
    run.await.unwrap().unwrap();
    store.load(0).await.unwrap()
}

#[tokio::test]
async fn keys_are_short_and_plain_whatever_the_names() {
    let values = stored_values().await;
    assert!(values.len() > 1);
    for key in values.keys() {
        assert!(key.len() <= 64, "{key}");
        assert!(key.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-')), "{key}");
    }
}

#[tokio::test]
async fn a_newer_or_damaged_store_is_refused_and_left_untouched() {
    let values = stored_values().await;
    let (key, value) = values.last_key_value().unwrap();
    let mut flipped = value.clone();
    *flipped.last_mut().unwrap() ^= 1;
    let cases = [
        ("meta", Some(b"999 and a new layout".to_vec()), "run the newer version"),
        ("meta", Some(b"\xff".to_vec()), "has no format and index"),
        ("meta", None, "\"meta\" is missing"),
        (key, Some(flipped), "wrong checksum"),
        (key, Some(Vec::new()), "wrong checksum"),
        ("users", Some(value.clone()), "\"users\" has another key's value"),
    ];
    for (key, value, expected) in cases {
        let mut writes: Writes =
            values.iter().map(|(key, value)| (key.clone(), Some(value.clone()))).collect();
        writes.insert(key.into(), value);
        let store = MemoryStore::new();
        store.commit(0, writes).await.unwrap();
        let before = store.load(0).await.unwrap();
        let error = builder().store(store.clone()).open().await.unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
        assert_eq!(store.load(0).await.unwrap(), before);
    }
}
