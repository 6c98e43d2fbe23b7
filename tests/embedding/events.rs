//! Snapshots, and events from a cursor.

use unmoor::{Cursor, Drain, DrainState, Engine, ErrorKind, Event, JobKind, Node, attach::MemoryStore};

use crate::support::{builder, in_memory, job, node, ready_events};

const KEPT_EVENTS: usize = 4096;

/// Every snapshot that is taken while nodes join must fit the events after it exactly.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_snapshot_and_its_events_have_no_gap_and_no_overlap() {
    const NODES: usize = 200;
    let engine = in_memory().open().await.unwrap();
    let writer = engine.clone();
    let joining = tokio::spawn(async move {
        for number in 0..NODES {
            writer.register_node(node(&format!("node-{number}"))).await.unwrap();
        }
    });
    let mut snapshots = vec![engine.snapshot().unwrap()];
    while !joining.is_finished() {
        let snapshot = engine.snapshot().unwrap();
        if snapshots.last() != Some(&snapshot) {
            snapshots.push(snapshot);
        }
    }
    joining.await.unwrap();
    for snapshot in snapshots {
        let events = ready_events(&mut engine.events_after(snapshot.cursor)).await;
        let joined = events.iter().filter(|event| matches!(event, Event::NodeReady { .. })).count();
        assert_eq!(snapshot.nodes.len() + joined, NODES);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_resumes_from_its_cursor_even_within_a_commit() {
    let run = builder().test(1, async |engine| {
        for name in ["a", "b", "c"] {
            engine.register_node(node(name)).await.unwrap();
        }
        let mut whole = engine.events();
        let mut cursor = whole.cursor();
        engine.drain(&Drain::nodes(["a", "b"])).await.unwrap();
        engine.drain_ended("a").await.unwrap();
        engine.drain_ended("b").await.unwrap();

        let expected = ready_events(&mut whole).await;
        assert_eq!(expected.len(), 4);
        for event in expected {
            let mut events = engine.events_after(cursor.to_string().parse().unwrap());
            assert_eq!(events.next().await, Some(event));
            cursor = events.cursor();
        }
        let snapshot = engine.snapshot().unwrap();
        assert_eq!(snapshot.cursor, cursor);
        assert_eq!(snapshot.nodes.len(), 3);
        assert_eq!(snapshot.drains.iter().map(|it| it.state).collect::<Vec<_>>(), [DrainState::Drained; 2]);
    });
    run.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_cursor_from_another_run_is_missed_at_once() {
    let store = MemoryStore::new();
    let first = builder().store(store.clone()).test(1, async |engine| engine.snapshot().unwrap().cursor);
    let cursor = first.await.unwrap();
    let second = builder().store(store).test(1, async |engine| {
        let mut events = engine.events_after(cursor);
        assert_eq!(events.cursor(), cursor, "until it is read, the gap stays ahead of the cursor");
        assert_eq!(ready_events(&mut events).await, [Event::Missed]);
        engine.register_node(node("a")).await.unwrap();
        assert!(matches!(events.next().await, Some(Event::NodeReady { .. })));
    });
    second.await.unwrap();
}

#[test]
fn a_text_that_is_no_cursor_is_refused() {
    for text in ["", "7", "a.7", "00000000000000000000000000000000.-1"] {
        assert_eq!(text.parse::<Cursor>().unwrap_err().kind(), ErrorKind::Invalid, "{text}");
    }
}

async fn toggle_eligibility(engine: &Engine, times: usize) {
    for time in 0..times {
        engine.set_eligible("a", time % 2 == 1).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn only_events_make_a_cursor_too_old() {
    let run = builder().test(1, async |engine| {
        let cursor = engine.snapshot().unwrap().cursor;
        engine.register_node(node("a")).await.unwrap();
        toggle_eligibility(&engine, KEPT_EVENTS + 100).await;
        assert!(matches!(
            ready_events(&mut engine.events_after(cursor)).await[..],
            [Event::NodeReady { .. }]
        ));

        for _ in 0..KEPT_EVENTS / 2 + 1 {
            engine.drain(&Drain::nodes(["a"])).await.unwrap();
            engine.cancel_drain("a").await.unwrap();
        }
        assert_eq!(engine.events_after(cursor).next().await, Some(Event::Missed));
    });
    run.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_commit_with_very_many_events_is_not_missed() {
    let run = builder().test(1, async |engine| {
        let count = KEPT_EVENTS + 100;
        let names: Vec<String> = (0..count).map(|number| format!("node-{number}")).collect();
        for name in &names {
            engine.register_node(Node::new(name, 1, 1)).await.unwrap();
        }
        let mut events = engine.events();
        engine.register_node(node("before")).await.unwrap();
        engine.drain(&Drain::nodes(names)).await.unwrap();
        engine.run_job(job("after", JobKind::Service, 1)).await.unwrap();

        let seen = ready_events(&mut events).await;
        assert!(!seen.contains(&Event::Missed));
        assert_eq!(seen.iter().filter(|event| matches!(event, Event::DrainStarted { .. })).count(), count);
    });
    run.await.unwrap();
}
