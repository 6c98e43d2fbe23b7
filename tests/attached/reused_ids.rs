//! A host that gives a new allocation the ID of an old one.

use crate::host::*;

fn with_logs() -> Host {
    let host = Host::with_nodes();
    host.put("logs", Group::system("logs"));
    host.start("logs", "a");
    host
}

#[tokio::test(start_paused = true)]
async fn an_allocation_does_not_replace_a_later_one() {
    let host = Host::with_nodes();
    host.put("vm", Group::service("vm", 2).start_first());
    let stale = Allocation::new("vm-b", "vm", "b").replaces("vm-a").healthy(true);
    host.put("vm-b", stale.clone());
    host.run("", async |engine| {
        host.start("vm", "a");
        host.put("vm-b", stale);
        engine.sync(host.everything()).await.unwrap();
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        assert_eq!(host.asked_after(60).await, ["cordon a", "replace vm-a"]);
        engine.drain(&within(0, "a")).await.unwrap();
        assert_eq!(host.asked_after(0).await, ["move vm-a!"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_id_that_was_seen_to_go_gets_a_new_action() {
    let host = with_logs();
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        pass(0).await;
        let first = host.take_ids("stop logs-a");
        host.end("logs-a");
        host.start("logs", "a");
        pass(5).await;
        let second = host.take_ids("stop logs-a");
        assert!(first.len() == 1 && second.len() == 1 && first != second, "{first:?} {second:?}");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_stop_but_no_move_that_shows_no_effect_gets_a_new_id_after_the_settle_time() {
    for (action, phase, ids) in [
        ("stop logs-a", Phase::Running, 2),
        ("stop logs-a", Phase::Stopping, 1),
        ("move db-b", Phase::Running, 1),
    ] {
        let host = with_logs();
        host.put("db", Group::service("db", 1));
        host.start("db", "b");
        host.run("", async |engine| {
            engine.drain(&Drain::nodes(["a", "b"])).await.unwrap();
            pass(0).await;
            host.put("logs-a", Allocation::new("logs-a", "logs", "a").phase(phase));
            pass(400).await;
            assert_eq!(host.take_ids(action).len(), ids, "{action} {phase:?}");
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_forced_move_or_a_replacement_that_shows_no_effect_gets_a_new_id() {
    for (drain, action) in [(within(0, "a"), "move vm-a!"), (Drain::nodes(["a"]), "replace vm-a")] {
        let host = Host::with_nodes();
        host.put("vm", Group::service("vm", 1).start_first());
        host.start("vm", "a");
        host.run("", async |engine| {
            engine.drain(&drain).await.unwrap();
            pass(400).await;
            assert_eq!(host.take_ids(action).len(), 2, "{action}");
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_move_from_an_earlier_drain_gets_one_new_id() {
    let host = Host::with_database();
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        pass(0).await;
        engine.cancel_drain("a").await.unwrap();
        pass(10).await;
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        pass(1000).await;
        assert_eq!(host.take_ids("move db-a").len(), 2);
    })
    .await;
}
