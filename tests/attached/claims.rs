//! When a volume is released from a node that is not lost.

use crate::host::*;

/// `disk` is attached to the cordoned node `e`, for an allocation that has ended.
fn with_unused_disk() -> Host {
    let host = Host::with_nodes();
    host.put("e", node_e(NodeState::Up));
    host.put("disk", Attachment::new("disk", "e", "x"));
    host
}

fn node_e(state: NodeState) -> Node {
    Node::new("e").schedulable(false).state(state)
}

#[tokio::test(start_paused = true)]
async fn an_allocation_that_is_given_up_on_a_down_node_has_not_unmounted() {
    let cases: [(&str, &[&str]); 2] = [("fenced", &["fence e"]), ("manual", &[])];
    for (release, once_lost) in cases {
        let host = with_unused_disk();
        host.put("e", node_e(NodeState::Down));
        host.run(&format!("[volumes.lost]\nrelease = '{release}'"), async |engine| {
            engine.drain(&Drain::nodes(["e"])).await.unwrap();
            assert_eq!(host.asked_after(9).await, NOTHING);
            assert_eq!(host.asked_after(600).await, once_lost);
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_release_needs_an_inspection_that_lists_the_node_as_up() {
    let host = with_unused_disk();
    host.run("", async |engine| {
        host.put_silently("e", node_e(NodeState::Down));
        engine.drain(&Drain::nodes(["e"])).await.unwrap();
        assert_eq!(host.asked_after(600).await, NOTHING);
        let reason = engine.drain_progress("e").unwrap().reason.unwrap();
        assert_eq!(reason.text, "`Orchestrator::inspect` does not list e as up");
        host.put("e", node_e(NodeState::Up));
        assert_eq!(host.asked_after(30).await, ["release disk"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_shared_volume_is_not_released_under_the_allocation_that_the_inspection_names() {
    let host = with_unused_disk();
    host.put("logs", Group::system("logs"));
    host.start("logs", "e");
    host.run("", async |engine| {
        host.put_silently("disk", Attachment::new("disk", "e", "logs-e"));
        engine.drain(&Drain::nodes(["e"])).await.unwrap();
        assert_eq!(host.asked_after(600).await, NOTHING);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_inspection_does_not_cover_a_later_claimant() {
    let host = with_unused_disk();
    host.answer("release disk", Answer::not_yet("busy"));
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["e"])).await.unwrap();
        assert_eq!(host.asked_after(0).await, ["release disk"]);
        host.put_silently("y", Allocation::new("y", "db", "e"));
        host.put("disk", Attachment::new("disk", "e", "y"));
        assert_eq!(host.asked_after(600).await, NOTHING);
    })
    .await;
}

/// The host has accepted the move of `db-a`, which has `disk`, and then the drain was cancelled.
async fn cancel_during_a_move(host: &Host, engine: &Engine) {
    host.put("disk", Attachment::new("disk", "a", "db-a"));
    engine.drain(&Drain::nodes(["a"])).await.unwrap();
    assert_eq!(host.asked_after(0).await, ["cordon a", "move db-a"]);
    engine.cancel_drain("a").await.unwrap();
    assert_eq!(host.asked_after(10).await, ["uncordon a"]);
}

#[tokio::test(start_paused = true)]
async fn a_move_that_outlasts_its_drain_has_its_volume_released_until_the_host_refuses() {
    let host = Host::with_database();
    host.run("", async |engine| {
        cancel_during_a_move(&host, &engine).await;
        host.end("db-a");
        assert_eq!(host.asked_after(29).await, NOTHING);
        assert_eq!(host.asked_after(1).await, ["release disk"]);
        host.answer("release disk", Answer::refused("it stays for the next allocation"));
        assert_eq!(host.asked_after(60).await, ["release disk"]);
        assert_eq!(host.asked_after(600).await, NOTHING);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_volume_is_not_released_under_a_replacement_on_the_same_node() {
    let host = Host::with_database();
    host.run("", async |engine| {
        cancel_during_a_move(&host, &engine).await;
        host.end("db-a");
        pass(10).await;
        host.put_silently("new", Allocation::new("new", "db", "a"));
        host.put_silently("disk", Attachment::new("disk", "a", "new"));
        assert_eq!(host.asked_after(600).await, NOTHING);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_move_that_ends_during_a_restart_has_its_volume_released() {
    let host = Host::with_database();
    let store = MemoryStore::new();
    let builder = || Engine::builder(Default::default()).store(store.clone());
    host.run_unsynced(builder(), async |engine| {
        engine.sync(host.everything()).await.unwrap();
        cancel_during_a_move(&host, &engine).await;
    })
    .await;
    host.end("db-a");
    host.run_unsynced(builder(), async |engine| {
        engine.sync(host.everything()).await.unwrap();
        assert_eq!(host.asked_after(31).await, ["release disk"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn each_repeat_of_a_release_that_outlasts_its_drain_follows_an_inspection() {
    let host = with_unused_disk();
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["e"])).await.unwrap();
        assert_eq!(host.asked_after(40).await, ["release disk"]);
        engine.cancel_drain("e").await.unwrap();
        host.put_silently("x", Allocation::new("x", "db", "e"));
        assert_eq!(host.asked_after(600).await, ["uncordon e"]);
    })
    .await;
}
