//! Dry runs use the real planners, and never call the host.

use unmoor::{Config, Forecast, MaxNodes};

use crate::host::*;

/// Such as `db-a Moved, wave 1, after 0 s`.
fn moves(forecast: &Forecast) -> Vec<String> {
    let line = |it: &unmoor::Move| {
        assert_eq!(it.to, None);
        let wave = it.wave.map_or(String::new(), |wave| format!(", wave {wave}"));
        let outage = if it.is_outage { ", outage" } else { "" };
        let reason = it.reason.as_ref().map_or(String::new(), |reason| format!(": {reason}"));
        format!("{} {:?}{wave}, after {} s{outage}{reason}", it.name, it.outcome, it.after.as_secs())
    };
    let mut lines: Vec<String> = forecast.moves.iter().map(line).collect();
    lines.sort();
    lines
}

fn seconds(forecast: &Forecast) -> Option<u64> {
    forecast.takes.map(|takes| takes.as_secs())
}

#[tokio::test(start_paused = true)]
async fn a_forecast_keeps_the_budget_and_changes_nothing() {
    for max_nodes in [None, Some(MaxNodes::Count(1))] {
        let host = Host::with_database();
        host.put("disk", Attachment::new("disk", "a", "db-a"));
        host.run("", async |engine| {
            let before = engine.snapshot().unwrap();
            let mut drain = Drain::nodes(["a", "b", "c"]);
            drain.max_nodes = max_nodes;
            drain.has_step = max_nodes.is_some();
            let forecast = engine.forecast_async(&drain).await.unwrap();
            let waves: Vec<_> =
                forecast.moves.iter().map(|it| (it.wave.unwrap(), it.after.as_secs())).collect();
            assert_eq!(waves, [(1, 0), (2, 10), (3, 20)]);
            assert_eq!(forecast.nodes, ["a", "b", "c"]);
            assert_eq!((forecast.waves, seconds(&forecast), forecast.is_cut_short), (3, Some(20), false));
            assert_eq!(host.asked_after(600).await, NOTHING);
            assert_eq!(engine.snapshot().unwrap(), before);
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_forecast_follows_the_order_and_the_stages() {
    let host = Host::with_nodes();
    host.put("vm", Group::service("vm", 1).start_first());
    host.put("proxy", Group::service("proxy", 1).drain_order(1));
    host.put("logs", Group::system("logs"));
    for group in ["vm", "proxy", "logs"] {
        host.start(group, "a");
    }
    host.run("", async |engine| {
        let forecast = engine.forecast(&Drain::nodes(["a"])).unwrap();
        assert_eq!(
            moves(&forecast),
            [
                "logs-a Stopped, after 10 s",
                "proxy-a Moved, wave 1, after 10 s, outage",
                "vm-a Moved, wave 1, after 0 s"
            ]
        );
        assert_eq!(seconds(&forecast), Some(10));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn what_cannot_move_is_stuck_or_killed_with_its_reason() {
    let budget = "its group has 2 healthy and must keep 2; it moves once another allocation is healthy";
    let unknown = "no observation describes its group mystery, so its budget is unknown; observe the group";
    let host = Host::with_database();
    host.set_health("db", "b", Some(false));
    host.start("mystery", "a");
    host.run("", async |engine| {
        let stuck = engine.forecast(&Drain::nodes(["a"])).unwrap();
        assert_eq!(
            moves(&stuck),
            [format!("db-a Stuck, after 0 s: {budget}"), format!("mystery-a Stuck, after 0 s: {unknown}")]
        );
        assert_eq!(seconds(&stuck), None);
        let killed = engine.forecast(&within(60, "a")).unwrap();
        assert_eq!(
            moves(&killed),
            [
                format!("db-a Killed, after 60 s: {budget}"),
                format!("mystery-a Killed, after 60 s, outage: {unknown}")
            ]
        );
        assert_eq!(seconds(&killed), Some(60));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_forecast_lets_the_moves_that_are_under_way_finish_first() {
    let host = Host::with_database();
    host.run("", async |engine| {
        engine.drain(&Drain::nodes(["b"])).await.unwrap();
        pass(0).await;
        host.put("db-b", Allocation::new("db-b", "db", "b").phase(Phase::Stopping));
        let forecast = engine.forecast_async(&Drain::nodes(["a"])).await.unwrap();
        assert_eq!(moves(&forecast), ["db-a Moved, wave 1, after 10 s"]);
        let again = engine.forecast_async(&Drain::nodes(["b"])).await.unwrap();
        assert_eq!((moves(&again), seconds(&again)), (vec!["db-b Moved, wave 1, after 0 s".into()], Some(0)));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_forecast_fences_a_lost_node_and_replaces_its_work() {
    let host = Host::with_database();
    host.put("disk", Attachment::new("disk", "a", "db-a"));
    host.run("", async |engine| {
        host.put("a", Node::new("a").state(NodeState::Down));
        assert_eq!(host.asked_after(10).await, ["fence a"]);
        let forecast = engine.forecast(&Drain::nodes(["a", "b"])).unwrap();
        assert_eq!(moves(&forecast), ["db-a Moved, wave 1, after 0 s", "db-b Moved, wave 2, after 10 s"]);
    })
    .await;
}

/// On the engine's own threads, where the forecast reads the observations beside the writer.
#[tokio::test]
async fn a_forecast_of_a_rack_takes_as_many_waves_as_a_group_has_replicas_in_it() {
    let host = Host::default();
    let node = |number: usize| format!("node-{}", number % 60);
    for number in 0..60 {
        host.put(&node(number), Node::new(node(number)).label("rack", (number / 10).to_string()));
    }
    for shard in 0..600 {
        let group = format!("shard-{shard}");
        host.put(&group, Group::service(&group, 3));
        for replica in 0..3 {
            host.start(&group, &node(shard + replica));
        }
    }
    let builder = Engine::builder(Config::default()).store(MemoryStore::new());
    let engine = builder.attach(host.clone()).open().await.unwrap();
    engine.sync(host.everything()).await.unwrap();
    let mut drain = Drain::default();
    drain.selector = Some("meta.rack=1".into());
    let forecast = engine.forecast_async(&drain).await.unwrap();
    assert_eq!((forecast.moves.len(), forecast.waves, seconds(&forecast)), (300, 3, Some(20)));
    assert_eq!(host.take_actions(), []);
    engine.shutdown().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_forecast_needs_a_sync() {
    let host = Host::with_database();
    host.run_unsynced(Engine::builder(Config::default()), async |engine| {
        assert_eq!(
            engine.forecast(&Drain::nodes(["a"])).unwrap_err().to_string(),
            "the engine lacks a full sync, and so does not know the cluster; call `Engine::sync` first"
        );
    })
    .await;
}
