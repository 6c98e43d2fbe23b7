//! Every wait has a code, a sentence and, where there is one, a fix.

use unmoor::{Config, Reason};

use crate::host::*;

const MANUAL: &str = include_str!("../../docs/attached-reasons.md");

/// Such as `db-a too-few-healthy (db-b unhealthy)`.
fn outline(reasons: &[Reason]) -> String {
    let one = |reason: &Reason| {
        assert!(MANUAL.contains(&format!("`{}`", reason.code)), "the manual lacks {}", reason.code);
        let head = format!("{} {}", reason.name, reason.code);
        if reason.because.is_empty() { head } else { format!("{head} ({})", outline(&reason.because)) }
    };
    reasons.iter().map(one).collect::<Vec<_>>().join(", ")
}

fn waits(engine: &Engine, node: &str) -> String {
    outline(&engine.explain_node(node).unwrap())
}

fn root(engine: &Engine, node: &str) -> Reason {
    engine.drain_progress(node).unwrap().reason.unwrap()
}

async fn drain(engine: &Engine, node: &str) {
    engine.drain(&Drain::nodes([node])).await.unwrap();
    pass(0).await;
}

#[tokio::test(start_paused = true)]
async fn without_a_sync_everything_waits_for_one_and_no_node_is_drained() {
    let store = MemoryStore::new();
    let builder = || Engine::builder(Config::default()).store(store.clone());
    let host = Host::with_database();
    host.run_unsynced(builder(), async |engine| {
        assert_eq!(waits(&engine, "e"), "e not-synced");
        assert_eq!(outline(&engine.explain_alloc("db-a").unwrap()), "db-a not-synced");
        assert_eq!(outline(&engine.explain_volume("disk").unwrap()), "disk not-synced");
        assert_eq!(engine.drain_progress("e").unwrap_err().kind(), ErrorKind::Unavailable);
        engine.sync(host.everything()).await.unwrap();
        drain(&engine, "e").await;
        assert_eq!(state(&engine, "e"), DrainState::Drained);

        engine.feed_broken().unwrap();
        pass(0).await;
        let broken = root(&engine, "e");
        assert_eq!(state(&engine, "e"), DrainState::Draining);
        assert_eq!(outline(std::slice::from_ref(&broken)), "e feed-broken");
        assert_eq!(broken.fix.as_deref(), Some("Engine::sync(everything)"));
        pass(60).await;
        assert_eq!(root(&engine, "a").since, broken.since);
    })
    .await;
    host.run_unsynced(builder(), async |engine| {
        assert_eq!((state(&engine, "e"), &*root(&engine, "e").code), (DrainState::Draining, "not-synced"));
        engine.sync(host.everything()).await.unwrap();
        assert_eq!((state(&engine, "e"), &*waits(&engine, "e")), (DrainState::Drained, ""));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn each_answer_to_a_move_is_the_reason_of_the_drain() {
    let cases = [
        (
            Reply::Say(Answer::accepted()),
            "action-accepted",
            "the host has accepted the move of db-a, and its result is not observed yet",
        ),
        (
            Reply::Say(Answer::not_yet("no room")),
            "action-not-yet",
            "the host has put off the move of db-a: no room",
        ),
        (
            Reply::Say(Answer::refused("pinned")),
            "action-refused",
            "the host has refused the move of db-a: pinned",
        ),
        (
            Reply::Say(Answer::unsupported()),
            "action-unsupported",
            "the host does not support the move of db-a",
        ),
        (
            Reply::Fail,
            "action-failed",
            "the call for the move of db-a failed, and may have taken effect: the database is away",
        ),
        (
            Reply::Hang,
            "action-timed-out",
            "the call for the move of db-a timed out, and may still take effect",
        ),
    ];
    for (reply, code, text) in cases {
        let host = Host::with_database();
        host.reply("move db-a", reply);
        host.run("", async |engine| {
            drain(&engine, "a").await;
            // The reason holds through the repeats and the pauses between them.
            pass(30).await;
            for _ in 0..20 {
                let reason = root(&engine, "a");
                assert_eq!((&*reason.kind, &*reason.id, &*reason.text), ("alloc", "db-a", text));
                assert_eq!(waits(&engine, "a"), format!("db-a {code}"));
                pass(7).await;
            }
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_action_says_when_it_is_next_looked_at() {
    let cases = [
        (Reply::Hang, "action-unanswered", "the call times out", 30),
        (
            Reply::Say(Answer::retry_after(Duration::from_secs(90), "busy")),
            "action-not-yet",
            "the call is tried again",
            90,
        ),
    ];
    for (reply, code, what, seconds) in cases {
        let host = Host::with_database();
        host.reply("move db-a", reply);
        host.run("", async |engine| {
            drain(&engine, "a").await;
            let reason = root(&engine, "a");
            assert_eq!(waits(&engine, "a"), format!("db-a {code}"));
            let next = reason.next.unwrap();
            assert_eq!(
                (&*next.what, next.at.duration_since(reason.since).unwrap().as_secs()),
                (what, seconds)
            );
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_action_that_waits_for_the_rate_limit_is_due() {
    let host = Host::with_database();
    host.run("[attach]\ncalls_per_second = 1", async |engine| {
        drain(&engine, "a").await;
        assert_eq!(waits(&engine, "a"), "db-a action-due");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_hosts_text_is_kept_as_one_bounded_line() {
    let host = Host::with_database();
    host.answer("move db-a", Answer::not_yet(format!("a\n\u{1b}b\u{202e}{}", "é".repeat(2000))));
    host.run("", async |engine| {
        drain(&engine, "a").await;
        assert_eq!(
            root(&engine, "a").text,
            format!("the host has put off the move of db-a: a  b {}", "é".repeat(508))
        );
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_cordon_comes_first_and_the_uncordon_last() {
    let host = Host::with_database();
    host.answer("cordon a", Answer::not_yet("the placer is busy"));
    host.answer("uncordon a", Answer::refused("it is in repair"));
    host.run("", async |engine| {
        drain(&engine, "a").await;
        assert_eq!(waits(&engine, "a"), "a awaiting-cordon (a action-not-yet), db-a awaiting-cordon");
        assert_eq!(
            outline(&engine.explain_alloc("db-a").unwrap()),
            "db-a awaiting-cordon (a action-not-yet)"
        );
        assert_eq!(root(&engine, "a").text, "the host has put off the cordon of a: the placer is busy");
        host.put("a", Node::new("a").schedulable(false));
        pass(0).await;
        engine.cancel_drain("a").await.unwrap();
        pass(0).await;
        assert_eq!(waits(&engine, "a"), "a awaiting-uncordon (a action-refused), db-a action-unwanted");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_node_that_only_looks_empty_names_what_the_inspection_found() {
    let host = Host::with_database();
    host.run("", async |engine| {
        host.put_silently("late", Allocation::new("late", "db", "e"));
        drain(&engine, "e").await;
        assert_eq!(waits(&engine, "e"), "e awaiting-inspection (e inspection-disagrees)");
        assert_eq!(root(&engine, "e").text, "`Orchestrator::inspect` still lists allocation late on e");
    })
    .await;
}

/// It accepts each action but the second, and its inspections fail or hang.
struct BadInspector(Reply, std::sync::atomic::AtomicU32);

impl Orchestrator for BadInspector {
    async fn perform(&self, _: Action) -> Result<Answer, BoxError> {
        let is_second = self.1.fetch_add(1, std::sync::atomic::Ordering::SeqCst) == 1;
        Ok(if is_second { Answer::refused("no such replica") } else { Answer::accepted() })
    }

    async fn inspect(&self, _: &str) -> Result<Vec<Observation>, BoxError> {
        if matches!(self.0, Reply::Hang) { std::future::pending().await } else { Err("no quorum".into()) }
    }
}

#[tokio::test(start_paused = true)]
async fn an_inspection_that_fails_or_hangs_is_the_reason() {
    let cases = [
        (
            Reply::Fail,
            5,
            "inspection-failed",
            "inspection-failed",
            "`Orchestrator::inspect` failed for e: no quorum",
        ),
        (
            Reply::Hang,
            5,
            "inspection-unanswered",
            "action-disputed",
            "`Orchestrator::inspect` has not listed e yet",
        ),
        (
            Reply::Hang,
            40,
            "inspection-failed",
            "inspection-failed",
            "`Orchestrator::inspect` timed out for e",
        ),
    ];
    for (reply, seconds, of_node, of_move, text) in cases {
        let host = Host::with_database();
        for node in ["a", "e"] {
            host.put(node, Node::new(node).schedulable(false));
        }
        let run = async |engine: Engine| {
            engine.sync(host.everything()).await.unwrap();
            engine.drain(&Drain::nodes(["a", "e"])).await.unwrap();
            pass(seconds).await;
            assert_eq!(waits(&engine, "e"), format!("e awaiting-inspection (e {of_node})"));
            assert_eq!(root(&engine, "e").text, text);
            assert_eq!(waits(&engine, "a"), format!("db-a {of_move}"));
        };
        Engine::builder(Config::default()).attach(BadInspector(reply, 0.into())).test(1, run).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_spent_budget_leads_to_what_has_spent_it() {
    type Change = fn(&Host);
    let cases: [(Change, &str); 5] = [
        (|host| host.set_health("db", "b", Some(false)), "db-b unhealthy"),
        (|host| host.set_health("db", "b", None), "db-b not-yet-healthy"),
        (|host| host.end("db-b"), "db too-few-listed"),
        (|host| host.put("db-b", Allocation::new("db-b", "db", "b").phase(Phase::Stopping)), "db-b stopping"),
        (|host| host.put("db-b", Allocation::new("db-b", "db", "x").healthy(true)), "db-b unknown-node"),
    ];
    for (change, cause) in cases {
        let host = Host::with_database();
        change(&host);
        host.run("", async |engine| {
            drain(&engine, "a").await;
            assert_eq!(waits(&engine, "a"), format!("db-a too-few-healthy ({cause})"));
        })
        .await;
    }
    let host = Host::with_database();
    host.answer("move db-b", Answer::not_yet("its leadership is moving"));
    host.run("", async |engine| {
        drain(&engine, "b").await;
        drain(&engine, "a").await;
        assert_eq!(waits(&engine, "a"), "db-a too-few-healthy (db-b action-not-yet)");
        assert_eq!(
            root(&engine, "a").text,
            "the host has put off the move of db-b: its leadership is moving"
        );
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_drains_order_and_its_other_rules_keep_their_codes() {
    let host = Host::with_database();
    host.put("proxy", Group::service("proxy", 1).drain_order(1));
    host.put("logs", Group::system("logs"));
    host.put("report", Group::batch("report"));
    host.put("pinned", Group::service("pinned", 1).max_parallel(0));
    for group in ["proxy", "logs", "report", "pinned"] {
        host.start(group, "a");
    }
    host.put("disk", Attachment::new("disk", "a", "db-a"));
    host.run("", async |engine| {
        drain(&engine, "a").await;
        assert_eq!(
            waits(&engine, "a"),
            "db-a action-accepted, pinned-a may-not-migrate, report-a batch-running, proxy-a earlier-tier, \
             claim of db-a on disk claim-stopping, logs-a earlier-stage"
        );
        // `Engine::stop_alloc`, the fix of standalone mode, would be refused.
        assert!(engine.explain_node("a").unwrap().iter().all(|reason| reason.fix.is_none()));
        for allocation in ["db-a", "pinned-a"] {
            host.end(allocation);
        }
        pass(0).await;
        let proxy = engine.explain_alloc("proxy-a").unwrap();
        assert_eq!(outline(&proxy), "proxy-a earlier-tier (report-a batch-running)");
        assert_eq!(proxy[0].text, "it moves after report-a, whose group has a lower drain_order");
        assert_eq!(outline(&engine.explain_volume("disk").unwrap()), "claim of db-a on disk action-accepted");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_reason_of_a_drain_is_what_holds_it_up_now() {
    let host = Host::with_nodes();
    host.put("web", Group::service("web", 2));
    host.put("logs", Group::system("logs"));
    host.start("logs", "a");
    host.put("web-1", Allocation::new("web-1", "web", "a").healthy(true));
    host.put("web-2", Allocation::new("web-2", "web", "a").healthy(false));
    host.put("disk", Attachment::new("disk", "a", "web-1"));
    host.answer("move web-2", Answer::not_yet("no room"));
    host.answer("release disk", Answer::refused("it is busy"));
    host.run("", async |engine| {
        drain(&engine, "a").await;
        assert_eq!(root(&engine, "a").text, "the host has put off the move of web-2: no room");
        host.end("web-1");
        host.end("web-2");
        pass(0).await;
        assert_eq!(root(&engine, "a").text, "the host has refused the release of disk from a: it is busy");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_handover_names_the_replacement() {
    let host = Host::with_nodes();
    host.put("vm", Group::service("vm", 1).start_first());
    host.start("vm", "a");
    host.run("", async |engine| {
        drain(&engine, "a").await;
        host.put("vm-b", Allocation::new("vm-b", "vm", "b").replaces("vm-a"));
        pass(0).await;
        let reasons = engine.explain_node("a").unwrap();
        assert_eq!(outline(&reasons), "vm-a handing-over (vm-b not-yet-healthy)");
        assert_eq!(reasons[0].text, "it keeps running until its replacement vm-b is healthy");
        host.put("vm-b", Allocation::new("vm-b", "vm", "b").replaces("vm-a").healthy(true));
        drain(&engine, "b").await;
        assert_eq!(waits(&engine, "b"), "vm-b taking-over");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_deadline_gives_its_grace_and_then_what_was_left() {
    let host = Host::with_database();
    host.set_health("db", "b", Some(false));
    host.run("", async |engine| {
        engine.drain(&within(60, "a")).await.unwrap();
        pass(0).await;
        let waiting = engine.explain_node("a").unwrap().remove(0);
        let next = waiting.next.unwrap();
        assert_eq!(
            (&*next.what, next.at),
            ("the deadline stops it", waiting.since + Duration::from_secs(60))
        );
        pass(60).await;
        assert_eq!(waits(&engine, "a"), "db-a action-accepted, a stage-grace");
        assert_eq!(
            engine.drain_progress("a").unwrap().overridden_budgets,
            ["db to 1 healthy, below its floor of 2"]
        );
        assert_eq!(engine.drain_ended("a").await.unwrap().state, DrainState::Failed);
        let reasons = engine.explain_node("a").unwrap();
        assert_eq!(outline(&reasons), "db-a action-accepted, a drain-gave-up");
        assert_eq!(reasons[1].text, "its drain ran out of time, with this left: db-a; drain it again");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn what_names_an_unknown_group_or_node_says_so_and_keeps_the_drain_open() {
    let host = Host::with_nodes();
    host.start("mystery", "a");
    host.start("mystery", "x");
    host.put("disk", Attachment::new("disk", "x", "mystery-x"));
    host.run("", async |engine| {
        drain(&engine, "a").await;
        pass(600).await;
        assert_eq!(
            (state(&engine, "a"), &*waits(&engine, "a")),
            (DrainState::Draining, "mystery-a unknown-group")
        );
        assert_eq!(waits(&engine, "x"), "x unknown-node");
        assert_eq!(outline(&engine.explain_alloc("mystery-x").unwrap()), "mystery-x unknown-node");
        assert_eq!(outline(&engine.explain_volume("disk").unwrap()), "disk unknown-node");
        assert_eq!(engine.drain_progress("x").unwrap_err().kind(), ErrorKind::NotFound);

        engine.observe(Observation::node_gone("a")).unwrap();
        pass(0).await;
        assert_eq!(
            (state(&engine, "a"), &*waits(&engine, "a")),
            (DrainState::Draining, "a node-gone, mystery-a node-gone")
        );
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn what_no_rule_reads_can_be_explained_and_counted() {
    let host = Host::with_database();
    host.set_health("db", "b", Some(false));
    host.put("disk", Attachment::new("disk", "b", "db-b"));
    host.put("spare", Attachment::new("spare", "c", "ended"));
    host.run("", async |engine| {
        assert_eq!([waits(&engine, "a"), waits(&engine, "b")], ["", "db-b unhealthy"]);
        assert_eq!(engine.explain_alloc("db-a").unwrap(), []);
        assert_eq!(
            outline(&engine.explain_volume("disk").unwrap()),
            "claim of db-b on disk claim-in-use (db-b unhealthy)"
        );
        assert_eq!(waits(&engine, "c"), "claim of ended on spare claim-unused");
        let progress = engine.drain_progress("b").unwrap();
        assert_eq!((progress.state, progress.allocs, progress.claims), (DrainState::InService, 1, 1));
        assert_eq!(host.asked_after(600).await, NOTHING);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_lost_node_is_explained_step_by_step() {
    let host = Host::with_database();
    host.put("logs", Group::system("logs"));
    host.start("logs", "a");
    host.put("disk", Attachment::new("disk", "a", "db-a"));
    host.answer("fence a", Answer::unsupported());
    host.run("[volumes.lost]\nafter = '1m'", async |engine| {
        let db = || outline(&engine.explain_alloc("db-a").unwrap());
        host.put("a", Node::new("a").state(NodeState::Down));
        pass(0).await;
        assert_eq!(waits(&engine, "a"), "a node-silent, db-a node-silent, logs-a node-silent");
        pass(10).await;
        assert_eq!(db(), "db-a awaiting-release (claim of db-a on disk claim-delay)");
        pass(60).await;
        assert_eq!(
            waits(&engine, "a"),
            "db-a awaiting-release (claim of db-a on disk awaiting-fence (a action-unsupported)), logs-a lost-with-node"
        );
        let reasons = engine.explain_alloc("db-a").unwrap();
        assert_eq!(reasons[0].root().fix.as_deref(), Some(r#"Engine::fence("a", "the machine is off")"#));
        engine.fence("a", "the machine is off").await.unwrap();
        pass(0).await;
        assert_eq!(db(), "db-a awaiting-release (claim of db-a on disk action-accepted)");
        host.detach("disk", "a");
        pass(0).await;
        let moving = engine.explain_alloc("db-a").unwrap().remove(0);
        assert_eq!(moving.text, "the host has accepted the forced move of db-a, and its result is not observed yet");
        assert_eq!(engine.drain_progress("a").unwrap().allocs, 2);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_brake_and_a_manual_release_each_name_the_call_that_ends_them() {
    let host = Host::with_database();
    host.put("disk", Attachment::new("disk", "a", "db-a"));
    host.run("[volumes.lost]\nrelease = 'manual'", async |engine| {
        for node in ["a", "b", "c", "d", "e"] {
            host.put(node, Node::new(node).state(NodeState::Down));
        }
        pass(20).await;
        let reasons = engine.explain_node("a").unwrap();
        assert_eq!(outline(&reasons), "a brake, db-a brake, claim of db-a on disk claim-brake");
        assert_eq!(reasons[0].fix.as_deref(), Some("Engine::release_brake()"));
        assert_eq!(engine.release_brake().await.unwrap(), 5);
        let reasons = engine.explain_volume("disk").unwrap();
        assert_eq!(outline(&reasons), "claim of db-a on disk claim-manual");
        assert_eq!(reasons[0].fix.as_deref(), Some(r#"Engine::detach("disk", "a")"#));
        engine.detach("disk", "a").await.unwrap();
        pass(0).await;
        assert_eq!(outline(&engine.explain_volume("disk").unwrap()), "claim of db-a on disk action-accepted");
    })
    .await;
}
