//! A group that has more allocations than its count.

use crate::host::*;

#[tokio::test(start_paused = true)]
async fn what_the_host_is_about_to_stop_is_not_spent_on_moves() {
    let host = Host::with_database();
    host.put("db", Group::service("db", 5));
    host.start("db", "d");
    host.start("db", "e");
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        pass(0).await;
        engine.drain(&Drain::nodes(["b", "c"])).await.unwrap();
        host.asked_after(0).await;
        host.put("db", Group::service("db", 3));
        assert_eq!(host.asked_after(600).await, ["move db-a"]);
        // The host chooses two that were to leave anyway.
        for node in ["a", "b"] {
            let id = format!("db-{node}");
            host.put(&id, Allocation::new(&id, "db", node).phase(Phase::Stopping));
        }
        assert_eq!(host.asked_after(0).await, ["move db-c"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_move_is_repeated_while_its_own_replacement_starts() {
    let host = Host::with_database();
    host.reply("move db-a", Reply::Fail);
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        host.asked_after(0).await;
        host.set_health("db", "d", None);
        assert_eq!(host.asked_after(60).await, ["move db-a"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_allocation_that_lingers_after_its_handover_holds_up_no_other() {
    let host = Host::with_database();
    host.put("db", Group::service("db", 3).start_first());
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        pass(0).await;
        engine.drain(&Drain::nodes(["b"])).await.unwrap();
        host.asked_after(0).await;
        host.put("db-d", Allocation::new("db-d", "db", "d").replaces("db-a").healthy(true));
        assert_eq!(host.asked_after(0).await, ["replace db-b", "stop db-a"]);
        host.put("db-e", Allocation::new("db-e", "db", "e").replaces("db-b").healthy(true));
        assert_eq!(host.asked_after(0).await, ["stop db-b"]);
    })
    .await;
}
