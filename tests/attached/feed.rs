//! Syncs, versions, breaks, and observations that make no sense.

use crate::host::*;

fn db_c(healthy: bool, version: u64) -> Observation {
    Observation::from(Allocation::new("db-c", "db", "c").healthy(healthy)).version(version)
}

/// Whether the engine takes `db` for fully healthy.
async fn may_move(host: &Host, engine: &Engine) -> bool {
    engine.drain(&Drain::nodes(["a"])).await.unwrap();
    host.asked_after(60).await.contains(&"move db-a".into())
}

#[tokio::test(start_paused = true)]
async fn an_older_version_is_dropped() {
    let gone = |version| Observation::allocation_gone("db-c").version(version);
    let cases = [
        ([db_c(false, 2), db_c(true, 1)], false),
        ([db_c(true, 2), db_c(false, 1)], true),
        ([gone(2), db_c(true, 1)], false),
        ([gone(2), db_c(true, 2)], false),
        ([gone(2), db_c(true, 3)], true),
        ([db_c(true, 2), gone(1)], true),
        ([db_c(true, 2), gone(2)], false),
    ];
    for (observations, expected) in cases {
        let host = Host::with_database();
        host.run("", async |engine| {
            for observation in observations.clone() {
                engine.observe(observation).unwrap();
            }
            assert_eq!(may_move(&host, &engine).await, expected, "{observations:?}");
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_sync_keeps_what_is_newer_than_its_listing() {
    for (listed_at, expected) in [(4, false), (6, true)] {
        let host = Host::with_database();
        host.run("", async |engine| {
            engine.observe(db_c(false, 5)).unwrap();
            engine.sync_at(listed_at, host.everything()).await.unwrap();
            engine.observe(db_c(false, 3)).unwrap();
            assert_eq!(may_move(&host, &engine).await, expected, "{listed_at}");
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_sync_takes_its_place_when_it_is_called() {
    let host = Host::with_database();
    host.run("", async |engine| {
        let sync = engine.sync(host.everything());
        host.set_health("db", "c", Some(false));
        sync.await.unwrap();
        assert!(!may_move(&host, &engine).await);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn no_action_goes_out_between_a_break_and_the_next_sync_not_even_at_a_deadline() {
    let host = Host::with_database();
    host.run("", async |engine| {
        engine.drain(&within(60, "a")).await.unwrap();
        host.asked_after(0).await;
        engine.feed_broken().unwrap();
        assert_eq!(host.asked_after(600).await, NOTHING);
        assert!(engine.health().awaits_sync && !engine.health().is_ok);
        engine.sync(host.everything()).await.unwrap();
        assert_eq!(host.asked_after(0).await, ["move db-a!"]);
        assert_eq!(state(&engine, "a"), DrainState::Draining);
        assert!(engine.health().is_ok);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_bad_observation_is_named_and_breaks_the_feed() {
    let cases: [(Observation, &str); 4] = [
        (Allocation::new("x".repeat(513), "db", "e").into(), "longer than 512 bytes"),
        (Allocation::new("x", "", "e").into(), "allocation \"x\": the ID of its group is empty"),
        (Attachment::new("disk", "e\n", "x").into(), "control character"),
        (Node::new("e").label("key", "x".repeat(200_000)).into(), "over the limit"),
    ];
    for (observation, expected) in cases {
        let host = Host::with_database();
        host.run("", async |engine| {
            let error = engine.observe(observation.clone()).unwrap_err();
            assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(expected), "{error}");
            assert!(engine.sync([observation]).await.unwrap_err().to_string().contains(expected));
            engine.drain(&Drain::nodes(["e"])).await.unwrap();
            assert_eq!(host.asked_after(600).await, NOTHING);
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_sync_that_repeats_an_id_is_refused() {
    let host = Host::with_database();
    host.run("", async |engine| {
        host.put_silently("twin", Allocation::new("db-a", "db", "e"));
        let error = engine.sync(host.everything()).await.unwrap_err();
        assert!(error.to_string().contains("allocation \"db-a\" is listed twice"), "{error}");
        engine.drain(&Drain::nodes(["e"])).await.unwrap();
        assert_eq!(host.asked_after(600).await, NOTHING);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_allocation_of_an_unknown_group_keeps_its_node_and_waits_for_the_group() {
    let host = Host::with_nodes();
    host.start("mystery", "a");
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        assert_eq!(host.asked_after(600).await, ["cordon a"]);
        assert_eq!(state(&engine, "a"), DrainState::Draining);
        host.put("mystery", Group::service("mystery", 1));
        assert_eq!(host.asked_after(0).await, ["move mystery-a"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_allocation_on_an_unknown_node_is_not_healthy_until_the_node_is_known() {
    let host = Host::with_database();
    host.remove_silently("c");
    host.run("", async |engine| {
        assert!(!may_move(&host, &engine).await);
        host.put("c", Node::new("c"));
        assert_eq!(host.asked_after(0).await, ["move db-a"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_sync_that_leaves_out_a_draining_node_does_not_lose_or_end_its_drain() {
    let host = Host::with_database();
    host.run("", async |engine| {
        assert!(may_move(&host, &engine).await);
        engine.sync([]).await.unwrap();
        pass(600).await;
        assert_eq!(state(&engine, "a"), DrainState::Draining);
        engine.sync(host.everything()).await.unwrap();
        assert_eq!(host.asked_after(60).await, ["move db-a"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_sync_that_leaves_out_an_allocation_does_not_free_the_budget_of_its_move() {
    let host = Host::with_database();
    host.run("", async |engine| {
        assert!(may_move(&host, &engine).await);
        engine.drain(&Drain::nodes(["b"])).await.unwrap();
        host.remove_silently("db-a");
        engine.sync(host.everything()).await.unwrap();
        assert_eq!(host.asked_after(600).await, ["cordon b"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_allocation_may_keep_its_id_through_a_move() {
    let host = Host::with_database();
    host.run("", async |engine| {
        assert!(may_move(&host, &engine).await);
        host.put("db-a", Allocation::new("db-a", "db", "d").healthy(true));
        assert_eq!(engine.drain_ended("a").await.unwrap().state, DrainState::Drained);
        assert_eq!(host.asked_after(600).await, NOTHING);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn observations_cost_no_commit() {
    let host = Host::with_database();
    host.reply("move db-a", Reply::Say(Answer::retry_after(Duration::from_secs(3600), "no room")));
    host.run("", async |engine| {
        assert!(may_move(&host, &engine).await);
        let commits = engine.metrics().commit_times.count;
        for round in 0..20 {
            host.set_health("other", "a", Some(round % 2 == 0));
            host.set_health("db", "d", Some(round % 2 == 0));
            host.put("a", Node::new("a").schedulable(false).label("round", round.to_string()));
            host.put("e", Node::new("e").schedulable(round % 2 == 0).state(NodeState::Down));
            pass(round).await;
            host.put("e", Node::new("e"));
            engine.sync(host.everything()).await.unwrap();
        }
        assert_eq!(engine.metrics().commit_times.count, commits);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_older_listing_is_refused_unless_the_feed_has_broken() {
    for has_broken in [false, true] {
        let host = Host::with_database();
        host.run("", async |engine| {
            let older = host.everything();
            host.set_health("db", "c", Some(false));
            engine.sync_at(100, host.everything()).await.unwrap();
            if has_broken {
                engine.feed_broken().unwrap();
            }
            let refusal = engine.sync_at(90, older).await.err().map(|error| error.kind());
            assert_eq!(refusal, (!has_broken).then_some(ErrorKind::Conflict));
            assert!(!engine.health().awaits_sync);
            assert_eq!(may_move(&host, &engine).await, has_broken);
        })
        .await;
    }
}
