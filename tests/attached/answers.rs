//! What each answer does to an intent and to the budget.

use crate::host::*;

/// Starts the drain of `a`, lets its move go out, and then starts that of `b`.
async fn drain_a_then_b(host: &Host, engine: &Engine) {
    engine.drain(&Drain::nodes(["a"])).await.unwrap();
    assert_eq!(host.asked_after(0).await, ["cordon a", "move db-a"]);
    engine.drain(&Drain::nodes(["b"])).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_sync_moves_nothing() {
    let host = Host::with_database();
    host.put("d", Node::new("d").schedulable(false));
    host.set_health("db", "c", Some(false));
    host.run("", async |_| assert_eq!(host.asked_after(3600).await, NOTHING)).await;
}

#[tokio::test(start_paused = true)]
async fn the_next_move_waits_until_the_replacement_is_healthy() {
    let host = Host::with_database();
    host.run("", async |engine| {
        drain_a_then_b(&host, &engine).await;
        host.end("db-a");
        host.set_health("db", "d", None);
        assert_eq!(host.asked_after(600).await, ["cordon b"]);
        assert_eq!([state(&engine, "a"), state(&engine, "b")], [DrainState::Drained, DrainState::Draining]);
        host.start("db", "d");
        assert_eq!(host.asked_after(0).await, ["move db-b"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn only_a_refusal_gives_the_budget_back() {
    let cases = [
        ("accepted", Reply::Say(Answer::accepted()), false),
        ("not yet", Reply::Say(Answer::not_yet("no room")), false),
        ("an error", Reply::Fail, false),
        ("a panic", Reply::Panic, false),
        ("no answer", Reply::Hang, false),
        ("refused", Reply::Say(Answer::refused("it is pinned")), true),
        ("unsupported", Reply::Say(Answer::unsupported()), true),
    ];
    for (name, reply, frees_budget) in cases {
        let host = Host::with_database();
        host.reply("move db-a", reply);
        host.run("", async |engine| {
            drain_a_then_b(&host, &engine).await;
            let asked = host.asked_after(3600).await;
            assert_eq!(asked.contains(&"move db-b".into()), frees_budget, "{name}");
            assert_eq!(asked.contains(&"move db-a".into()), !frees_budget, "{name}");
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_action_is_repeated_under_its_id_with_back_off_until_it_is_refused() {
    let host = Host::with_database();
    host.answer("move db-a", Answer::not_yet("no room"));
    host.run("", async |engine| {
        let move_ids = || -> Vec<String> {
            host.take_actions().into_iter().filter(|it| text(it) == "move db-a").map(|it| it.id).collect()
        };
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        pass(40).await;
        // After 0, 1, 3, 7, 15 and 31 s.
        let first = move_ids();
        assert_eq!(first, vec![first[0].clone(); 6]);
        host.answer("move db-a", Answer::refused("it is pinned"));
        pass(60).await;
        let later = move_ids();
        assert!(later.len() == 2 && later[0] == first[0] && later[1] != first[0], "{later:?}");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_host_says_when_to_ask_again() {
    let host = Host::with_database();
    host.answer("move db-a", Answer::retry_after(Duration::from_secs(100), "its leadership is moving"));
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        host.asked_after(0).await;
        assert_eq!(host.asked_after(99).await, NOTHING);
        assert_eq!(host.asked_after(1).await, ["move db-a"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_refusal_of_a_repeat_counts_only_if_the_first_call_has_had_no_effect() {
    for has_moved in [true, false] {
        let host = Host::with_database();
        host.run("", async |engine| {
            drain_a_then_b(&host, &engine).await;
            if has_moved {
                host.remove_silently("db-a");
            }
            host.answer("move db-a", Answer::refused("no such allocation"));
            assert_eq!(host.asked_after(600).await.contains(&"move db-b".into()), !has_moved);
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_move_is_not_repeated_while_another_allocation_is_broken() {
    for reply in [Reply::Say(Answer::not_yet("no room")), Reply::Fail] {
        let host = Host::with_database();
        host.reply("move db-a", reply);
        host.run("", async |engine| {
            engine.drain(&Drain::nodes(["a"])).await.unwrap();
            host.asked_after(0).await;
            host.set_health("db", "c", Some(false));
            assert_eq!(host.asked_after(600).await, NOTHING);
            host.start("db", "c");
            assert_eq!(host.asked_after(0).await, ["move db-a"]);
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_move_spends_its_budget_only_while_it_may_still_happen() {
    for (answer, spent_for) in [(Answer::not_yet("no room"), 0), (Answer::accepted(), 330)] {
        let host = Host::with_database();
        host.answer("move db-a", answer);
        host.run("", async |engine| {
            drain_a_then_b(&host, &engine).await;
            engine.cancel_drain("a").await.unwrap();
            if spent_for > 0 {
                assert_eq!(host.asked_after(spent_for - 1).await, ["cordon b", "uncordon a"]);
            }
            let asked = host.asked_after(1).await;
            assert!(asked.contains(&"move db-b".into()) && !asked.contains(&"move db-a".into()), "{asked:?}");
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_large_group_moves_as_many_at_once_as_its_budget_allows() {
    let host = Host::with_nodes();
    host.put("web", Group::service("web", 100).max_parallel(7));
    for index in 0..100 {
        let id = format!("web-{index}");
        host.put(&id, Allocation::new(&id, "web", ["a", "b"][index % 2]).healthy(true));
    }
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        assert_eq!(host.asked_after(60).await.len(), 1 + 7);
        host.put("web", Group::service("web", 100).max_parallel(9));
        assert_eq!(host.asked_after(60).await.len(), 9);
    })
    .await;
}
