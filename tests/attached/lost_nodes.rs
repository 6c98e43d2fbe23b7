//! Fence, release the claims, replace the work.

use crate::host::*;

fn with_disk() -> Host {
    let host = Host::with_database();
    host.put("disk", Attachment::new("disk", "a", "db-a"));
    host
}

fn report(host: &Host, node: &str, state: NodeState) {
    host.put(node, Node::new(node).state(state));
}

#[tokio::test(start_paused = true)]
async fn each_step_waits_for_the_observation_of_the_one_before() {
    let host = with_disk();
    host.run("", async |_| {
        report(&host, "a", NodeState::Down);
        assert_eq!(host.asked_after(9).await, NOTHING);
        assert_eq!(host.asked_after(1).await, ["fence a"]);
        assert_eq!(host.asked_after(600).await, ["fence a"]);
        report(&host, "a", NodeState::Off);
        assert_eq!(host.asked_after(60).await, ["release disk"]);
        host.detach("disk", "a");
        assert_eq!(host.asked_after(60).await, ["move db-a!"]);
        host.end("db-a");
        assert_eq!(host.asked_after(600).await, NOTHING);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_release_policy_decides_what_comes_first() {
    let cases: [(&str, bool, &[&str]); 5] = [
        ("release = 'fenced'", true, &["fence a"]),
        ("release = 'fenced'", false, &["release disk"]),
        ("detach_fences = false", false, &["fence a"]),
        ("release = 'always'", true, &["release disk"]),
        ("after = '1h'", true, &[]),
    ];
    for (policy, needs_fence, expected) in cases {
        let host = with_disk();
        if !needs_fence {
            host.put("disk", Attachment::new("disk", "a", "db-a").needs_no_fence());
        }
        host.run(&format!("[volumes.lost]\n{policy}"), async |_| {
            report(&host, "a", NodeState::Down);
            assert_eq!(host.asked_after(600).await, expected, "{policy}");
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_manual_release_waits_for_an_operator_even_if_the_machine_is_off() {
    let host = with_disk();
    host.run("[volumes.lost]\nrelease = 'manual'", async |engine| {
        assert_eq!(engine.detach("disk", "a").await.unwrap_err().kind(), ErrorKind::Conflict);
        report(&host, "a", NodeState::Off);
        assert_eq!(host.asked_after(600).await, NOTHING);
        engine.detach("disk", "a").await.unwrap();
        assert_eq!(host.asked_after(0).await, ["release disk"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_operator_can_fence_what_the_host_cannot_until_the_feed_breaks() {
    let host = with_disk();
    host.answer("fence a", Answer::unsupported());
    host.run("", async |engine| {
        report(&host, "a", NodeState::Down);
        assert_eq!(host.asked_after(600).await, ["fence a"]);
        engine.fence("a", "unplugged").await.unwrap();
        assert_eq!(host.asked_after(0).await, ["release disk"]);
        engine.feed_broken().unwrap();
        engine.sync(host.everything()).await.unwrap();
        assert_eq!(host.asked_after(600).await, ["fence a"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_node_that_comes_back_is_left_alone() {
    for away_for in [5, 15] {
        let host = with_disk();
        host.run("", async |_| {
            report(&host, "a", NodeState::Down);
            host.asked_after(away_for).await;
            report(&host, "a", NodeState::Up);
            assert_eq!(host.asked_after(600).await, NOTHING);
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn work_on_a_node_that_is_reported_down_spends_the_budget_at_once() {
    let host = Host::with_database();
    host.run("", async |engine| {
        report(&host, "c", NodeState::Down);
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        assert_eq!(host.asked_after(5).await, ["cordon a"]);
        assert_eq!(host.asked_after(600).await, ["move db-c!"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_drain_of_a_lost_node_ends_only_when_the_host_has_given_up_its_work() {
    let host = Host::with_database();
    host.put("a", Node::new("a").state(NodeState::Off).schedulable(false));
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        assert_eq!(host.asked_after(600).await, ["move db-a!"]);
        assert_eq!(state(&engine, "a"), DrainState::Draining);
        host.end("db-a");
        assert_eq!(engine.drain_ended("a").await.unwrap().state, DrainState::Drained);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_brake_holds_a_mass_loss_and_lets_go_only_while_some_node_is_up() {
    for has_survivor in [true, false] {
        let host = with_disk();
        if has_survivor {
            host.put("f", Node::new("f"));
        }
        host.run("", async |engine| {
            for node in ["a", "b", "c", "d", "e"] {
                report(&host, node, NodeState::Down);
            }
            assert_eq!(host.asked_after(120).await, NOTHING);
            assert_eq!(engine.health().braked_nodes, 5);
            let expected: &[&str] = if has_survivor { &["fence a", "move db-b!", "move db-c!"] } else { &[] };
            assert_eq!(host.asked_after(600).await, expected);
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn heartbeats_can_decide_instead() {
    let host = Host::with_database();
    host.run("[attach]\nheartbeats = true\n[heartbeat]\nfailover_ttl = '20s'", async |engine| {
        report(&host, "b", NodeState::Down);
        for _ in 0..10 {
            for node in ["b", "c", "d", "e"] {
                engine.heartbeat(node).await.unwrap();
            }
            pass(5).await;
        }
        assert_eq!(host.asked_after(0).await, ["move db-a!"]);
        engine.heartbeat("a").await.unwrap();
        assert_eq!(host.asked_after(5).await, NOTHING);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_fence_or_a_release_that_may_still_land_spends_the_budget_of_a_node_that_is_back() {
    for (release, action) in [("fenced", "fence a"), ("always", "release disk")] {
        for (answer, spent_for) in [(Answer::not_yet("busy"), 0), (Answer::accepted(), 330)] {
            let host = with_disk();
            host.answer(action, answer);
            host.run(&format!("[volumes.lost]\nrelease = '{release}'"), async |engine| {
                report(&host, "a", NodeState::Down);
                assert_eq!(host.asked_after(10).await, [action]);
                report(&host, "a", NodeState::Up);
                engine.drain(&Drain::nodes(["b"])).await.unwrap();
                if spent_for > 0 {
                    assert_eq!(host.asked_after(spent_for - 1).await, ["cordon b"]);
                    assert_eq!(engine.drain_progress("b").unwrap().reason.unwrap().code, "action-unwanted");
                }
                assert!(host.asked_after(1).await.contains(&"move db-b".into()), "{action}");
            })
            .await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn what_is_left_on_a_node_that_is_gone_is_lost() {
    for is_draining in [false, true] {
        let host = with_disk();
        host.run("", async |engine| {
            if is_draining {
                engine.drain(&Drain::nodes(["a"])).await.unwrap();
                host.asked_after(0).await;
            }
            host.remove_silently("a");
            engine.purge_node("a").await.unwrap();
            assert_eq!(host.asked_after(9).await, NOTHING);
            assert_eq!(host.asked_after(1).await, ["fence a"]);
            engine.sync(host.everything()).await.unwrap();
            engine.fence("a", "it is terminated").await.unwrap();
            assert_eq!(host.asked_after(0).await, ["release disk"]);
            host.detach("disk", "a");
            assert_eq!(host.asked_after(0).await, ["move db-a!"]);
            host.end("db-a");
            assert_eq!(host.asked_after(600).await, NOTHING);
            assert_eq!(engine.drain_progress("a").unwrap_err().kind(), ErrorKind::NotFound);
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_sync_can_say_that_a_node_is_gone_and_the_brake_holds_for_such_nodes_too() {
    let host = Host::with_database();
    host.put("a", Observation::node_gone("a"));
    host.run("", async |_| assert_eq!(host.asked_after(10).await, ["move db-a!"])).await;

    let host = Host::with_database();
    host.start("db", "d");
    host.start("db", "e");
    host.run("", async |engine| {
        for node in ["a", "b", "c", "d", "e"] {
            host.put(node, Observation::node_gone(node));
        }
        assert_eq!(host.asked_after(600).await, NOTHING);
        assert_eq!(engine.health().braked_nodes, 5);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn work_that_may_share_a_volume_waits_for_the_fence_but_not_for_ever() {
    type Ending = fn(&Host);
    let cases: [(Ending, u64); 3] = [
        (|host| report(host, "a", NodeState::Off), 0),
        (|host| host.answer("fence a", Answer::unsupported()), 30),
        (|_| {}, 200),
    ];
    for (ending, seconds) in cases {
        let host = with_disk();
        host.put("web", Group::service("web", 1));
        host.start("web", "a");
        host.run("", async |engine| {
            report(&host, "a", NodeState::Down);
            assert_eq!(host.asked_after(110).await, ["fence a"]);
            assert_eq!(engine.explain_alloc("web-a").unwrap()[0].code, "awaiting-fence");
            ending(&host);
            let asked = host.asked_after(seconds).await;
            assert!(
                asked.contains(&"move web-a!".into()) && !asked.contains(&"move db-a!".into()),
                "{asked:?}"
            );
        })
        .await;
    }
}
