//! The metrics of an attached engine, whose state holds only some of the host's groups.

use crate::host::*;

fn short_groups(engine: &Engine) -> Vec<String> {
    let groups = engine.metrics().services.short_groups;
    groups
        .iter()
        .map(|it| format!("{}: {} of {}, floor {}", it.job, it.healthy, it.count, it.floor))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn a_group_that_no_drain_touches_shows_its_health() {
    let host = Host::with_database();
    host.put("nightly", Group::batch("nightly"));
    host.run("", async |engine| {
        assert_eq!(engine.metrics().services.groups_by_state["healthy"], 1);
        assert_eq!(short_groups(&engine), NOTHING);

        host.set_health("db", "a", Some(false));
        host.put("b", Node::new("b").state(NodeState::Down));
        pass(1).await;
        assert_eq!(short_groups(&engine), ["db: 1 of 3, floor 2"]);
        assert_eq!(engine.metrics().services.groups_by_state["below-floor"], 1);

        host.end("db-c");
        pass(1).await;
        assert_eq!(engine.metrics().services.groups_by_state["down"], 1);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_broken_feed_shows_until_the_next_sync() {
    let host = Host::with_database();
    host.run("", async |engine| {
        engine.feed_broken().unwrap();
        pass(1).await;
        assert!(engine.metrics().awaits_sync);
        engine.sync(host.everything()).await.unwrap();
        assert!(!engine.metrics().awaits_sync);
    })
    .await;
}
