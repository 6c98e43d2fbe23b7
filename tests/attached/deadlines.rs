//! What a deadline does.

use unmoor::{FleetStatus, MaxNodes};

use crate::host::*;

#[tokio::test(start_paused = true)]
async fn at_the_deadline_all_that_is_left_is_forced_and_a_move_gets_a_new_id() {
    let host = Host::with_database();
    host.put("report", Group::batch("report"));
    host.start("report", "a");
    host.put("db-a2", Allocation::new("db-a2", "db", "a").healthy(None));
    host.put("slow", Allocation::new("slow", "db", "a").phase(Phase::Stopping));
    host.reply("move db-a", Reply::Hang);
    host.run("", async |engine| {
        engine.drain(&within(10, "a")).await.unwrap();
        pass(9).await;
        let before = host.take_actions();
        assert!(before.iter().all(|action| !action.is_forced));
        pass(1).await;
        let after = host.take_actions();
        let mut asked: Vec<String> = after.iter().map(text).collect();
        asked.sort();
        assert_eq!(asked, ["move db-a!", "move db-a2!", "move slow!", "stop report-a!"]);
        assert!(after.iter().all(|forced| before.iter().all(|earlier| earlier.id != forced.id)));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_drain_whose_work_never_leaves_fails_and_goes_on_asking_until_the_node_is_put_back() {
    let host = Host::with_database();
    host.run("", async |engine| {
        engine.drain(&within(0, "a")).await.unwrap();
        assert_eq!(engine.drain_ended("a").await.unwrap().state, DrainState::Failed);
        assert_eq!(host.asked_after(0).await, ["cordon a", "move db-a!"]);
        assert_eq!(host.asked_after(60).await, ["move db-a!"]);
        engine.cancel_drain("a").await.unwrap();
        assert_eq!(host.asked_after(600).await, ["uncordon a"]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_deadline_holds_without_a_cordon_but_the_drain_is_not_complete() {
    let host = Host::with_database();
    host.answer("cordon a", Answer::refused("no"));
    host.run("[drain]\nstage_grace = '20s'", async |engine| {
        engine.drain(&within(10, "a")).await.unwrap();
        assert_eq!(host.asked_after(29).await, ["cordon a"]);
        assert!(host.asked_after(1).await.contains(&"move db-a!".into()));
        host.end("db-a");
        assert_eq!(engine.drain_ended("a").await.unwrap().state, DrainState::Failed);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_fleet_drain_pauses_where_its_deadline_would_break_a_budget() {
    let host = Host::with_database();
    host.answer("move db-a", Answer::not_yet("no room"));
    host.run("", async |engine| {
        let mut drain = within(60, "a");
        drain.max_nodes = Some(MaxNodes::Count(1));
        engine.drain(&drain).await.unwrap();
        host.asked_after(10).await;
        host.set_health("db", "c", Some(false));
        assert_eq!(host.asked_after(600).await, NOTHING);
        assert_eq!(engine.fleet_drains().unwrap()[0].status, FleetStatus::Paused);
    })
    .await;
}
