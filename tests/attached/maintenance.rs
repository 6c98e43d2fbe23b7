//! Fleet drains that the engine runs by itself: hooks, gates, windows, failure domains, soaks and standing rules.
//!
//! The clock starts on Tuesday, 1 January 2030, at 00:00 UTC.

use unmoor::{FleetDrain, FleetStatus, MaxNodes, Step};

use crate::{hooks::*, host::*};

const NIGHTS: &str = "[windows.nights]\nfrom = '00:05'\nto = '00:10'\ntime_zone = 'UTC'\n";
const RULE: &str = "[rules.patch]\nselector = 'meta.stale=true'\nhook = 'reboot'\ncooldown = '30m'\n";
const WINDOW_OPENS: u64 = 300;
const HOUR: u64 = 3600;
/// Long enough for every node's step.
const A_WHILE: u64 = 600;

/// Empty nodes, in the racks `r2`, `r1`, `r2`, `r1` and `r3`.
fn racked() -> Host {
    let host = Host::default();
    for (node, rack) in [("a", "r2"), ("b", "r1"), ("c", "r2"), ("d", "r1"), ("e", "r3")] {
        host.label(node, "rack", Some(rack));
    }
    host
}

fn roll(nodes: &str, change: impl FnOnce(&mut Drain)) -> Drain {
    let mut drain = Drain::nodes(nodes.split(' '));
    drain.hook = Some("reboot".into());
    change(&mut drain);
    drain
}

fn fleet(engine: &Engine) -> FleetDrain {
    engine.fleet_drains().unwrap().remove(0)
}

fn wait_of(engine: &Engine, node: &str) -> String {
    engine.explain_node(node).unwrap().pop().map(|reason| reason.code).unwrap_or_default()
}

#[tokio::test(start_paused = true)]
async fn one_rack_is_finished_before_the_next_and_each_node_soaks() {
    let hooks = Hooks::default();
    hooks
        .run(&racked(), "", async |engine| {
            let drain = roll("a b c d e", |drain| {
                drain.by = Some("meta.rack".into());
                drain.max_nodes = Some(MaxNodes::Count(3));
                drain.soak = Duration::from_secs(100);
            });
            engine.drain(&drain).await.unwrap();
            assert_eq!(hooks.begun_after(159).await, ["reboot b", "reboot d"]);
            assert_eq!((state(&engine, "b"), &*wait_of(&engine, "b")), (DrainState::Soaking, "soaking"));
            assert_eq!(fleet(&engine).domain.as_deref(), Some("meta.rack=r1"));
            assert_eq!(hooks.begun_after(2).await, ["reboot a", "reboot c"]);
            assert_eq!(hooks.begun_after(A_WHILE).await, ["reboot e"]);
            assert_eq!(fleet(&engine).status, FleetStatus::Complete);
            assert_eq!(engine.hook_runs().unwrap()[0].output, "done with e");
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_percentage_is_of_each_rack() {
    let hooks = Hooks::default();
    hooks
        .run(&racked(), "", async |engine| {
            let by_half = |drain: &mut Drain| {
                drain.by = Some("meta.rack".into());
                drain.max_nodes = Some(MaxNodes::Percent(50));
            };
            engine.drain(&roll("a b c d", by_half)).await.unwrap();
            assert_eq!(hooks.begun_after(59).await, ["reboot b"]);
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn no_node_begins_outside_the_window_and_the_dry_run_knows_the_nights() {
    let hooks = Hooks::default();
    let host = racked();
    hooks
        .run(&host, NIGHTS, async |engine| {
            let drain = roll("a b c d e", |drain| {
                drain.window = Some("nights".into());
                drain.by = Some("meta.rack".into());
                drain.soak = Duration::from_secs(100);
                drain.step_time = Some(HOOK_TIME);
            });
            let forecast = engine.forecast(&drain).unwrap();
            let starts: Vec<_> =
                forecast.starts.iter().map(|start| (&*start.node, start.window.unwrap())).collect();
            assert_eq!(starts, [("b", 1), ("d", 1), ("a", 2), ("c", 2), ("e", 3)]);
            assert_eq!(forecast.windows, 3);

            engine.drain(&drain).await.unwrap();
            assert_eq!(hooks.begun_after(WINDOW_OPENS - 1).await, NOTHING);
            assert_eq!(wait_of(&engine, "e"), "window-closed");
            assert_eq!(hooks.begun_after(HOUR / 4 + 1).await, ["reboot b", "reboot d"]);
            assert_eq!(fleet(&engine).done, 2, "a node that is under way at the close finishes");
        })
        .await;
    // Time passes much faster with no engine running.
    for expected in [&["reboot a", "reboot c"][..], &["reboot e"]] {
        pass(24 * HOUR - HOUR / 2).await;
        hooks.run(&host, NIGHTS, async |_| assert_eq!(hooks.begun_after(HOUR / 2).await, expected)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_gate_is_run_before_each_node_and_a_closed_one_is_a_reason() {
    let hooks = Hooks::default();
    let host = racked();
    hooks.set("check", Behaviour::Fail);
    hooks
        .run(&host, "", async |engine| {
            engine.drain(&roll("a b", |drain| drain.gate = Some("check".into()))).await.unwrap();
            assert_eq!(hooks.begun_after(7).await, ["check a"; 4], "at 0, 1, 3 and 7 s");
            assert_eq!(host.asked_after(A_WHILE).await, NOTHING);
            let reason = fleet(&engine).reason.unwrap();
            assert!(reason.code == "gate-closed" && reason.text.contains("an alert is firing"), "{reason:?}");
            hooks.begun_after(0).await;
            hooks.set("check", Behaviour::Succeed);
            assert_eq!(hooks.begun_after(A_WHILE).await, ["check a", "reboot a", "check b", "reboot b"]);
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_gate_that_opens_after_the_window_has_closed_begins_nothing() {
    let hooks = Hooks::default();
    let host = racked();
    hooks.set("check", Behaviour::SucceedAfter(Duration::from_secs(30)));
    hooks
        .run(&host, NIGHTS, async |engine| {
            pass(WINDOW_OPENS + 290).await;
            let drain = roll("a", |drain| {
                drain.gate = Some("check".into());
                drain.window = Some("nights".into());
            });
            engine.drain(&drain).await.unwrap();
            assert_eq!(hooks.begun_after(A_WHILE).await, ["check a"]);
            assert_eq!(host.asked_after(0).await, NOTHING);
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_goes_wrong_pauses_until_it_is_repeated_or_skipped() {
    let cases = [
        (Behaviour::Fail, "an alert is firing"),
        (Behaviour::Panic, "a bug"),
        (Behaviour::Hang, "timed out after 5m"),
    ];
    for (behaviour, why) in cases {
        let hooks = Hooks::default();
        hooks.set("reboot", behaviour);
        hooks
            .run(&racked(), "timeout = '5m'", async |engine| {
                engine.drain(&roll("a b", |_| {})).await.unwrap();
                assert_eq!(hooks.begun_after(A_WHILE).await, ["reboot a"]);
                let paused = fleet(&engine);
                assert!(paused.pause_reason.unwrap().contains(why), "{why}");
                assert_eq!(paused.failed_hooks[0].node_name, "a");
                engine.resume_fleet_drain(&paused.id).await.unwrap();
                assert_eq!(hooks.begun_after(A_WHILE).await, ["reboot a"]);
                hooks.set("reboot", Behaviour::Succeed);
                engine.resume_fleet_drain_skipping_failed(&paused.id).await.unwrap();
                assert_eq!(hooks.begun_after(A_WHILE).await, ["reboot b"]);
                assert!(engine.nodes().unwrap().iter().all(|node| node.is_eligible));
            })
            .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_step_cut_off_by_a_crash_is_repeated_only_if_that_is_safe() {
    let cases: [(&str, &[&str], FleetStatus); 2] = [
        ("", &[], FleetStatus::Paused),
        ("safe_to_repeat = true", &["reboot a", "reboot b"], FleetStatus::Complete),
    ];
    for (config, after_restart, status) in cases {
        let hooks = Hooks::default();
        let host = racked();
        hooks
            .run(&host, config, async |engine| {
                engine.drain(&roll("a b", |_| {})).await.unwrap();
                assert_eq!(hooks.begun_after(30).await, ["reboot a"]);
            })
            .await;
        hooks
            .run(&host, config, async |engine| {
                assert_eq!(hooks.begun_after(A_WHILE).await, after_restart);
                assert_eq!(fleet(&engine).status, status);
            })
            .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_is_back_only_with_a_new_boot_and_must_stay_up_while_it_soaks() {
    let hooks = Hooks::default();
    let host = racked();
    host.label("a", "boot_id", Some("first"));
    hooks
        .run(&host, "", async |engine| {
            let rebooting = |drain: &mut Drain| {
                drain.expect_reboot = true;
                drain.soak = Duration::from_secs(600);
            };
            let refusal = engine.drain(&roll("a b", rebooting)).await.unwrap_err().to_string();
            assert!(refusal.contains("node b: it reports no boot ID"), "{refusal}");
            engine.drain(&roll("a", rebooting)).await.unwrap();
            for boot in [Some("first"), None] {
                pass(A_WHILE).await;
                host.label("a", "boot_id", boot);
                pass(A_WHILE).await;
                assert_eq!(wait_of(&engine, "a"), "awaiting-reboot");
            }
            host.label("a", "boot_id", Some("second"));
            pass(60).await;
            assert_eq!(state(&engine, "a"), DrainState::Soaking);
            host.put("a", Node::new("a").state(NodeState::Down));
            pass(60).await;
            assert!(fleet(&engine).pause_reason.unwrap().contains("went silent"));
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_request_can_only_name_what_the_configuration_has() {
    type Change = fn(&mut Drain);
    let cases: [(Change, &str); 7] = [
        (|drain| drain.hook = Some("rebot".into()), "did you mean `reboot`?"),
        (|drain| drain.hook = Some(String::new()), "there is no hook \"\""),
        (|drain| drain.window = Some("days".into()), "there is no window \"days\""),
        (|drain| drain.gate = Some("reboot".into()), "hook reboot is a step"),
        (|drain| drain.by = Some("meta.rak".into()), "node a has no meta.rak"),
        (|drain| drain.has_step = true, "either a hook or a step"),
        (|drain| drain.reason = "x".repeat(2000), "the reason"),
    ];
    let hooks = Hooks::default();
    hooks
        .run(&racked(), "", async |engine| {
            for (change, expected) in cases {
                let error = engine.drain(&roll("a", change)).await.unwrap_err();
                assert!(
                    error.kind() == ErrorKind::Invalid && error.to_string().contains(expected),
                    "{error}"
                );
            }
            assert_eq!((engine.fleet_drains().unwrap().len(), engine.history().unwrap().len()), (0, 0));
            let id = engine.drain(&roll("a", |_| {})).await.unwrap().fleet_drain.unwrap();
            pass(1).await;
            assert_eq!(
                engine.fleet_step(&id, "a", Step::Done).await.unwrap_err().kind(),
                ErrorKind::Conflict
            );
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_rule_takes_a_node_again_only_after_it_has_stopped_matching_and_cooled_down() {
    let hooks = Hooks::default();
    let host = racked();
    host.label("a", "stale", Some("true"));
    hooks
        .run(&host, RULE, async |engine| {
            assert_eq!(hooks.begun_after(HOUR).await, ["reboot a"]);
            assert_eq!(wait_of(&engine, "a"), "rule-still-matches");
        })
        .await;
    hooks
        .run(&host, RULE, async |engine| {
            assert_eq!(hooks.begun_after(A_WHILE).await, NOTHING, "a restart forgets nothing");
            for (seconds, expected) in [(A_WHILE, &["reboot a"][..]), (A_WHILE, &[])] {
                host.label("a", "stale", None);
                pass(1).await;
                host.label("a", "stale", Some("true"));
                assert_eq!(hooks.begun_after(seconds).await, expected);
            }
            assert_eq!(wait_of(&engine, "a"), "rule-cooldown");
            assert_eq!(hooks.begun_after(A_WHILE + 10).await, ["reboot a"]);
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn rules_share_one_limit_and_leave_out_a_node_that_no_longer_matches() {
    let hooks = Hooks::default();
    let host = racked();
    let config = format!(
        "{NIGHTS}{RULE}window = 'nights'\n[rules.other]\nselector = 'meta.old=true'\nhook = 'reboot'"
    );
    for node in ["a", "b", "c"] {
        host.label(node, "stale", Some("true"));
    }
    hooks
        .run(&host, &config, async |engine| {
            assert_eq!(hooks.begun_after(WINDOW_OPENS + 10).await, ["reboot a"]);
            host.label("b", "stale", None);
            host.label("e", "old", Some("true"));
            assert_eq!(hooks.begun_after(49).await, NOTHING);
            assert_eq!(wait_of(&engine, "e"), "rule-limit");
            let mut rest = [hooks.begun_after(60).await, hooks.begun_after(60).await];
            rest.sort();
            assert_eq!(rest, [["reboot c"], ["reboot e"]]);
            assert_eq!(hooks.begun_after(A_WHILE).await, NOTHING);
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_has_failed_or_was_cancelled_waits_for_a_person() {
    let hooks = Hooks::default();
    let host = racked();
    hooks.set("reboot", Behaviour::Fail);
    host.label("a", "stale", Some("true"));
    hooks
        .run(&host, &format!("{RULE}[gc]\nnode_threshold = '1m'"), async |engine| {
            assert_eq!(hooks.begun_after(A_WHILE).await, ["reboot a"]);
            hooks.set("reboot", Behaviour::Succeed);
            host.label("b", "stale", Some("true"));
            assert_eq!(hooks.begun_after(A_WHILE).await, NOTHING);
            let id = fleet(&engine).id;
            engine.cancel_fleet_drain(&id).await.unwrap();
            assert_eq!(
                hooks.begun_after(A_WHILE).await,
                NOTHING,
                "it also outlasts the collection of ended ones"
            );
            engine.resume_fleet_drain(&id).await.unwrap();
            assert_eq!(hooks.begun_after(A_WHILE).await, ["reboot b"]);
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_fails_during_a_pause_is_announced() {
    let hooks = Hooks::default();
    let host = racked();
    hooks.set("reboot", Behaviour::Hang);
    hooks
        .run(&host, "timeout = '5m'", async |engine| {
            engine.drain(&roll("a b", |drain| drain.max_nodes = Some(MaxNodes::Count(2)))).await.unwrap();
            pass(10).await;
            engine.pause_fleet_drain(&fleet(&engine).id).await.unwrap();
            pass(A_WHILE).await;
            let reason = fleet(&engine).pause_reason.unwrap();
            assert!(reason.contains("node a: hook") && reason.contains("node b: hook"), "{reason}");
            let last = engine.history().unwrap().pop().unwrap();
            assert!(last.is_notable && last.text.ends_with(&reason), "{last:?}");
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_node_gets_no_work_while_its_hook_runs_or_its_reboot_is_awaited() {
    let hooks = Hooks::default();
    let host = racked();
    host.label("a", "boot_id", Some("1"));
    hooks
        .run(&host, "", async |engine| {
            engine.drain(&roll("a", |drain| drain.expect_reboot = true)).await.unwrap();
            for (seconds, expected) in [(10, DrainState::InStep), (A_WHILE, DrainState::Returning)] {
                pass(seconds).await;
                assert_eq!(state(&engine, "a"), expected);
                assert_eq!(engine.cancel_drain("a").await.unwrap_err().kind(), ErrorKind::Conflict);
            }
            engine.cancel_fleet_drain(&fleet(&engine).id).await.unwrap();
            engine.cancel_drain("a").await.unwrap();
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn the_limit_of_rules_counts_a_reboot_of_a_cancelled_one_and_no_node_that_is_in_service() {
    let config =
        format!("{RULE}expect_reboot = true\n[rules.other]\nselector = 'meta.old=true'\nhook = 'reboot'");
    let hooks = Hooks::default();
    let host = racked();
    host.label("a", "boot_id", Some("1"));
    host.label("a", "stale", Some("true"));
    hooks
        .run(&host, &config, async |engine| {
            assert_eq!(hooks.begun_after(A_WHILE).await, ["reboot a"]);
            engine.cancel_fleet_drain(&fleet(&engine).id).await.unwrap();
            host.label("e", "old", Some("true"));
            assert_eq!(hooks.begun_after(A_WHILE).await, NOTHING);
            host.label("a", "boot_id", Some("2"));
            assert_eq!(hooks.begun_after(A_WHILE).await, ["reboot e"]);
        })
        .await;

    let hooks = Hooks::default();
    let host = racked();
    host.label("a", "stale", Some("true"));
    hooks
        .run(&host, &config, async |engine| {
            assert_eq!(hooks.begun_after(A_WHILE).await, NOTHING);
            let paused = fleet(&engine);
            assert!(paused.pause_reason.unwrap().contains("no boot ID"));
            host.label("e", "old", Some("true"));
            assert_eq!(hooks.begun_after(A_WHILE).await, ["reboot e"]);
            host.label("a", "stale", None);
            host.label("a", "boot_id", Some("1"));
            pass(1).await;
            engine.resume_fleet_drain(&paused.id).await.unwrap();
            assert_eq!(hooks.begun_after(A_WHILE).await, NOTHING, "it no longer matches");
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_rule_takes_a_node_that_a_cancelled_fleet_drain_has_let_go() {
    let hooks = Hooks::default();
    let host = Host::with_database();
    host.label("a", "stale", None);
    hooks
        .run(&host, RULE, async |engine| {
            engine.drain(&roll("a", |_| {})).await.unwrap();
            pass(1).await;
            engine.cancel_drain("a").await.unwrap();
            host.label("a", "stale", Some("true"));
            pass(A_WHILE).await;
            engine.cancel_fleet_drain(&fleet(&engine).id).await.unwrap();
            pass(1).await;
            assert!(engine.fleet_drains().unwrap().iter().any(|fleet| fleet.rule.is_some()));
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn the_history_says_who_did_what_and_why() {
    let hooks = Hooks::default();
    hooks
        .run(&Host::with_database(), "", async |engine| {
            engine.drain(&roll("e", |drain| drain.reason = "new kernel".into())).await.unwrap();
            pass(100).await;
            let mut both = Drain::nodes(["a", "b"]);
            both.deadline = Some(Duration::ZERO);
            engine.acting_as("night shift", "smoke").drain(&both).await.unwrap();
            pass(1).await;
            engine.fence("d", "unplugged").await.unwrap();
            let history = engine.history().unwrap();
            let entries: Vec<_> = history.iter().map(|it| [&*it.code, &it.by, &it.reason]).collect();
            let expected = [
                ["fleet-started", "the host", "new kernel"],
                ["drain-started", "the host", "new kernel"],
                ["step-succeeded", "unmoor", ""],
                ["fleet-complete", "unmoor", ""],
                ["drain-forced", "night shift", "smoke"],
                ["budget-overridden", "unmoor", ""],
                ["node-fenced", "the host", "unplugged"],
            ];
            assert_eq!(entries, expected);
        })
        .await;
}
