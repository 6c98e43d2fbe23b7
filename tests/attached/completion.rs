//! The order of a drain, and when it is complete.

use unmoor::{FleetStatus, Step};

use crate::host::*;

#[tokio::test(start_paused = true)]
async fn a_node_empties_by_tier_then_claims_then_system_work() {
    let host = Host::with_nodes();
    host.put("app", Group::service("app", 1));
    host.put("proxy", Group::service("proxy", 1).drain_order(1));
    host.put("logs", Group::system("logs"));
    for group in ["app", "proxy", "logs"] {
        host.start(group, "a");
    }
    host.put("disk", Attachment::new("disk", "a", "proxy-a"));
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        assert_eq!(host.asked_after(60).await, ["cordon a", "move app-a"]);
        host.end("app-a");
        assert_eq!(host.asked_after(60).await, ["move proxy-a"]);
        host.end("proxy-a");
        assert_eq!(host.asked_after(60).await, ["release disk"]);
        host.detach("disk", "a");
        assert_eq!(host.asked_after(60).await, ["stop logs-a"]);
        assert_eq!(state(&engine, "a"), DrainState::Draining);
        host.end("logs-a");
        assert_eq!(engine.drain_ended("a").await.unwrap().state, DrainState::Drained);
        assert_eq!(host.asked_after(600).await, NOTHING);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn system_work_and_its_volumes_can_be_left_alone() {
    let host = Host::with_nodes();
    host.put("logs", Group::system("logs"));
    host.start("logs", "a");
    host.put("spool", Attachment::new("spool", "a", "logs-a"));
    host.run("", async |engine| {
        let mut drain = Drain::nodes(["a"]);
        drain.ignore_system_jobs = true;
        engine.drain(&drain).await.unwrap();
        assert_eq!(host.asked_after(60).await, ["cordon a"]);
        assert_eq!(state(&engine, "a"), DrainState::Drained);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn nothing_moves_and_no_drain_ends_before_the_cordon_is_observed() {
    let host = Host::with_database();
    host.answer("cordon a", Answer::accepted());
    host.answer("cordon e", Answer::unsupported());
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["a", "e"])).await.unwrap();
        assert_eq!(host.asked_after(600).await, ["cordon a", "cordon e"]);
        assert_eq!(state(&engine, "e"), DrainState::Draining);
        for node in ["a", "e"] {
            host.put(node, Node::new(node).schedulable(false));
        }
        assert_eq!(host.asked_after(0).await, ["move db-a"]);
        assert_eq!(state(&engine, "e"), DrainState::Drained);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn what_the_feed_has_not_shown_yet_keeps_a_drain_open() {
    let late: [Observation; 2] =
        [Allocation::new("late", "db", "e").into(), Attachment::new("late", "e", "x").into()];
    for object in late {
        let host = Host::with_database();
        host.run("", async |engine| {
            host.put_silently("late", object);
            engine.drain(&Drain::nodes(["e"])).await.unwrap();
            pass(600).await;
            assert_eq!(state(&engine, "e"), DrainState::Draining);
            host.remove_silently("late");
            assert_eq!(engine.drain_ended("e").await.unwrap().state, DrainState::Drained);
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_inspection_that_leaves_out_the_node_proves_nothing() {
    let host = Host::with_nodes();
    host.put("e", Node::new("e").schedulable(false));
    host.run("", async |engine| {
        host.remove_silently("e");
        engine.drain(&Drain::nodes(["e"])).await.unwrap();
        pass(600).await;
        assert_eq!(state(&engine, "e"), DrainState::Draining);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_volume_is_not_released_under_an_allocation_whose_observation_is_late() {
    let host = Host::with_database();
    host.run("", async |engine| {
        host.put("disk", Attachment::new("disk", "e", "db-e"));
        host.put_silently("db-e", Allocation::new("db-e", "db", "e"));
        engine.drain(&Drain::nodes(["e"])).await.unwrap();
        assert_eq!(host.asked_after(600).await, ["cordon e"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_drained_node_that_gets_work_or_is_uncordoned_is_drained_no_longer() {
    let changes: [fn(&Host); 2] = [|host| host.start("db", "e"), |host| host.put("e", Node::new("e"))];
    for change in changes {
        let host = Host::with_database();
        host.run("", async |engine| {
            engine.drain(&Drain::nodes(["e"])).await.unwrap();
            assert_eq!(engine.drain_ended("e").await.unwrap().state, DrainState::Drained);
            change(&host);
            assert_eq!(host.asked_after(60).await, ["cordon e"]);
            assert_eq!(state(&engine, "e"), DrainState::InService);
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_is_uncordoned_in_mid_drain_is_cordoned_again() {
    let host = Host::with_database();
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        host.asked_after(0).await;
        host.put("a", Node::new("a"));
        assert_eq!(host.asked_after(0).await, ["cordon a"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_uncordon_that_may_still_land_holds_up_the_next_drain() {
    let host = Host::with_nodes();
    host.answer("uncordon e", Answer::accepted());
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["e"])).await.unwrap();
        engine.drain_ended("e").await.unwrap();
        engine.set_eligible("e", true).await.unwrap();
        assert_eq!(host.asked_after(0).await, ["cordon e", "uncordon e"]);
        engine.drain(&Drain::nodes(["e"])).await.unwrap();
        pass(60).await;
        assert_eq!(state(&engine, "e"), DrainState::Draining);
        host.put("e", Node::new("e"));
        assert_eq!(engine.drain_ended("e").await.unwrap().state, DrainState::Drained);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_fleet_drain_takes_the_next_node_only_once_the_last_takes_work_again() {
    let host = Host::with_nodes();
    host.answer("uncordon d", Answer::not_yet("it is booting"));
    host.run("", async |engine| {
        let mut drain = Drain::nodes(["d", "e"]);
        drain.has_step = true;
        let id = engine.drain(&drain).await.unwrap().fleet_drain.unwrap();
        let run_step = async |node| {
            engine.drain_ended(node).await.unwrap();
            pass(0).await;
            engine.fleet_step(&id, node, Step::Begun).await.unwrap();
            engine.fleet_step(&id, node, Step::Done).await.unwrap();
        };
        run_step("d").await;
        assert_eq!(host.asked_after(600).await, ["cordon d", "uncordon d"]);
        host.forget_replies();
        assert_eq!(host.asked_after(30).await, ["cordon e", "uncordon d"]);
        run_step("e").await;
        pass(0).await;
        assert_eq!(engine.fleet_drains().unwrap()[0].status, FleetStatus::Complete);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn new_system_work_undoes_only_a_drain_that_covered_it() {
    for (ignore_system_jobs, expected) in [(false, DrainState::InService), (true, DrainState::Drained)] {
        let store = MemoryStore::new();
        let builder = || Engine::builder(Default::default()).store(store.clone());
        let host = Host::with_nodes();
        host.put("logs", Group::system("logs"));
        host.run_unsynced(builder(), async |engine| {
            engine.sync(host.everything()).await.unwrap();
            let mut drain = Drain::nodes(["e"]);
            drain.ignore_system_jobs = ignore_system_jobs;
            engine.drain(&drain).await.unwrap();
            assert_eq!(engine.drain_ended("e").await.unwrap().state, DrainState::Drained);
        })
        .await;
        host.run_unsynced(builder(), async |engine| {
            engine.sync(host.everything()).await.unwrap();
            host.start("logs", "e");
            pass(0).await;
            assert_eq!(state(&engine, "e"), expected);
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_a_sync_leaves_out_is_not_ready_for_its_step() {
    let host = Host::with_nodes();
    host.run("", async |engine| {
        let mut drain = Drain::nodes(["e"]);
        drain.has_step = true;
        let id = engine.drain(&drain).await.unwrap().fleet_drain.unwrap();
        pass(0).await;
        engine.sync([]).await.unwrap();
        let progress = engine.drain_progress("e").unwrap();
        assert_eq!((progress.state, &*progress.reason.unwrap().code), (DrainState::Draining, "unknown-node"));
        assert_eq!(engine.fleet_step(&id, "e", Step::Begun).await.unwrap_err().kind(), ErrorKind::Conflict);
        engine.sync(host.everything()).await.unwrap();
        assert_eq!(state(&engine, "e"), DrainState::Drained);
        engine.fleet_step(&id, "e", Step::Begun).await.unwrap();
    })
    .await;
}
