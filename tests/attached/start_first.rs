//! Start-first moves.

use crate::host::*;

fn replacement(healthy: Option<bool>) -> Allocation {
    Allocation::new("new", "vm", "b").replaces("vm-a").healthy(healthy)
}

async fn after_a_replacement_is_asked_for(body: impl AsyncFnOnce(&Host, Engine)) {
    let host = Host::with_nodes();
    host.put("vm", Group::service("vm", 1).start_first());
    host.start("vm", "a");
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        assert_eq!(host.asked_after(0).await, ["cordon a", "replace vm-a"]);
        body(&host, engine).await;
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_old_allocation_is_stopped_once_its_replacement_is_healthy() {
    after_a_replacement_is_asked_for(async |host, engine| {
        assert_eq!(host.asked_after(60).await, ["replace vm-a"]);
        for healthy in [None, Some(false)] {
            host.put("new", replacement(healthy));
            assert_eq!(host.asked_after(600).await, NOTHING);
        }
        host.put("new", replacement(Some(true)));
        assert_eq!(host.asked_after(0).await, ["stop vm-a"]);
        host.end("vm-a");
        assert_eq!(engine.drain_ended("a").await.unwrap().state, DrainState::Drained);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_replacement_that_goes_away_is_asked_for_again() {
    after_a_replacement_is_asked_for(async |host, _| {
        host.put("new", replacement(None));
        pass(0).await;
        host.end("new");
        assert_eq!(host.asked_after(0).await, ["replace vm-a"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_stop_is_not_repeated_once_the_replacement_has_failed() {
    after_a_replacement_is_asked_for(async |host, _| {
        host.answer("stop vm-a", Answer::not_yet("it has open connections"));
        host.put("new", replacement(Some(true)));
        assert_eq!(host.asked_after(0).await, ["stop vm-a"]);
        host.put("new", replacement(Some(false)));
        assert_eq!(host.asked_after(600).await, NOTHING);
        host.end("new");
        assert_eq!(host.asked_after(0).await, ["replace vm-a"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_stop_that_is_in_doubt_is_not_repeated_without_a_replacement() {
    after_a_replacement_is_asked_for(async |host, _| {
        host.reply("stop vm-a", Reply::Fail);
        host.put("new", replacement(Some(true)));
        assert_eq!(host.asked_after(0).await, ["stop vm-a"]);
        host.end("new");
        assert_eq!(host.asked_after(600).await, ["replace vm-a"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_handover_is_finished_even_if_the_drain_is_cancelled() {
    after_a_replacement_is_asked_for(async |host, engine| {
        engine.cancel_drain("a").await.unwrap();
        assert_eq!(host.asked_after(10).await, ["uncordon a"]);
        host.put("new", replacement(Some(true)));
        assert_eq!(host.asked_after(0).await, ["stop vm-a"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_deadline_stops_the_old_allocation_and_starts_no_second_replacement() {
    after_a_replacement_is_asked_for(async |host, engine| {
        host.put("new", replacement(None));
        engine.drain(&within(0, "a")).await.unwrap();
        assert_eq!(host.asked_after(0).await, ["stop vm-a!"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_allocation_whose_stop_may_still_land_does_not_count_as_serving_again() {
    let host = Host::with_database();
    host.put("db", Group::service("db", 3).start_first());
    let replacement = |id, old| Allocation::new(id, "db", "e").replaces(old).healthy(true);
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        pass(0).await;
        host.put("new-a", replacement("new-a", "db-a"));
        engine.drain(&Drain::nodes(["b"])).await.unwrap();
        assert!(host.asked_after(0).await.ends_with(&["replace db-b".into(), "stop db-a".into()]));
        host.end("new-a");
        host.set_health("db", "c", Some(false));
        host.put("new-b", replacement("new-b", "db-b"));
        assert_eq!(host.asked_after(329).await, ["replace db-a"]);
        assert!(host.asked_after(1).await.contains(&"stop db-b".into()));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_forced_stop_becomes_a_move_once_its_replacement_is_gone() {
    after_a_replacement_is_asked_for(async |host, engine| {
        host.put("new", replacement(None));
        engine.drain(&within(0, "a")).await.unwrap();
        assert_eq!(host.asked_after(0).await, ["stop vm-a!"]);
        host.end("new");
        assert_eq!(host.asked_after(600).await, ["move vm-a!"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn allocations_that_name_each_other_replace_nothing() {
    let rings: [&[&str]; 2] = [&["a", "b"], &["a", "b", "c"]];
    for ring in rings {
        let host = Host::with_database();
        host.put("db", Group::service("db", 3).start_first());
        for (node, next) in ring.iter().zip(ring.iter().cycle().skip(1)) {
            let id = format!("db-{node}");
            host.put(&id, Allocation::new(&id, "db", node).replaces(format!("db-{next}")).healthy(true));
        }
        host.run("", async |engine| {
            engine.drain(&Drain::nodes(["a"])).await.unwrap();
            assert_eq!(host.asked_after(60).await, ["cordon a", "replace db-a"]);
            engine.drain(&within(0, "a")).await.unwrap();
            assert_eq!(host.asked_after(0).await, ["move db-a!"]);
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_replacement_on_the_draining_node_is_moved_in_its_turn() {
    after_a_replacement_is_asked_for(async |host, engine| {
        host.put("new", Allocation::new("new", "vm", "a").replaces("vm-a").healthy(true));
        assert_eq!(host.asked_after(60).await, ["stop vm-a"]);
        host.end("vm-a");
        assert_eq!(host.asked_after(60).await, ["replace new"]);
        assert_eq!(state(&engine, "a"), DrainState::Draining);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn no_second_replacement_is_started_while_a_lost_one_may_come_back() {
    after_a_replacement_is_asked_for(async |host, _| {
        host.answer("stop vm-a", Answer::not_yet("it has open connections"));
        host.put("new", replacement(Some(true)));
        assert_eq!(host.asked_after(0).await, ["stop vm-a"]);
        host.put("b", Node::new("b").state(NodeState::Off));
        assert_eq!(host.asked_after(600).await, ["move new!"]);
        host.end("new");
        assert_eq!(host.asked_after(0).await, ["replace vm-a"]);
    })
    .await;
}
