//! What a new leader, or one that has restored a snapshot, may not take on trust.

use crate::prelude::*;

fn self_fencing(group: &mut Group) {
    group.disconnect.stop_on_client_after = Some(secs(55));
}

/// A new leader, whose time of day says that `gap` has passed.
fn take_over(cluster: &mut Cluster, gap: Duration) {
    cluster.now = cluster.now + gap;
    cluster.try_apply(&Command::Node(NodeCommand::RestartSafetyWaits { call_timeout: secs(60) })).unwrap();
    cluster.run(NodeCommand::ExtendDisconnectWindows { at_least: secs(60) });
}

#[test]
fn a_self_fencing_countdown_must_pass_on_the_new_leaders_own_clock() {
    let Db { mut cluster, old, writer, .. } = db(&[], self_fencing);
    cluster.run(silent(old));
    take_over(&mut cluster, HOUR);
    cluster.pass(secs(60) - NANO);
    assert_eq!((cluster.holders("data"), cluster.active("db").len()), (vec![writer.id], 0));
    cluster.pass(NANO);
    assert_eq!((cluster.holders("data"), cluster.active("db").len()), (vec![], 1));
}

#[test]
fn a_call_must_expire_on_the_new_leaders_own_clock() {
    let Db { mut cluster, old, spare, .. } = db(&[Attach], |_| {});
    cluster.run(drain(old, Deadline::Never));
    cluster.finish_stopping();
    cluster.serve_calls();
    cluster.run(claim(&cluster.active("db")[0], "data"));
    cluster.rules.call_timeout = secs(300);
    cluster.issue();
    cluster.run(stop_job("db"));
    take_over(&mut cluster, HOUR);
    cluster.pass(secs(300) - NANO);
    assert_eq!(cluster.due(), None);
    cluster.pass(NANO);
    assert_eq!(cluster.serve_calls(), [(Unpublish, spare)]);
}

#[test]
fn a_window_that_ended_while_the_server_was_away_lasts_for_the_failover_ttl() {
    let mut cluster = Cluster::default();
    let node = cluster.add_node(1);
    cluster.start("web", service(1, |group| group.disconnect.lost_after = Some(secs(5))));
    cluster.run(silent(node));
    take_over(&mut cluster, secs(6));
    cluster.pass(secs(60) - NANO);
    cluster.run(silent(node));
    assert_eq!(cluster.allocs("web")[0].observed.status, ClientStatus::Unknown);
    cluster.pass(NANO);
    assert_eq!(
        (cluster.allocs("web")[0].observed.status, cluster.node(node).status),
        (Lost, NodeStatus::Down)
    );
}

#[test]
fn no_loss_from_before_a_restore_shortens_a_later_countdown() {
    let Db { mut cluster, old, writer, .. } = db(&[], self_fencing);
    let saved = cluster.state.clone();
    cluster.run(silent(old));
    cluster.state = cluster.state.restored(saved.index(), saved.records());
    take_over(&mut cluster, Duration::ZERO);
    cluster.pass(HOUR);
    cluster.run(silent(old));
    cluster.pass(secs(60) - NANO);
    assert_eq!(cluster.holders("data"), [writer.id]);
    cluster.pass(NANO);
    assert_eq!(cluster.holders("data"), []);
}

#[test]
fn a_node_that_was_down_in_the_snapshot_gets_time_to_reconnect() {
    let Db { mut cluster, old, .. } = db(&[Attach], |_| {});
    cluster.run(silent(old));
    cluster.state = State::load(0, []).restored(cluster.state.index(), cluster.state.records());
    take_over(&mut cluster, HOUR);
    cluster.pass(cluster.rules.purge_wait - NANO);
    assert_eq!(cluster.due(), None);
    cluster.pass(NANO);
    assert_eq!(cluster.serve_calls(), [(Unpublish, old)]);
}

#[test]
fn the_time_goes_on_from_the_offset_and_never_goes_back_past_the_last_write() {
    let mut cluster = Cluster::default();
    let shown = |at: Timestamp| ClockOffset::ZERO.time_of_day(at + 2 * HOUR);
    cluster.run(NodeCommand::SetClockOffset(ClockOffset::between(cluster.now, shown(cluster.now))));
    let id = cluster.state.cluster_id();
    cluster.add_node(1);
    let loaded = State::load(cluster.state.index(), cluster.state.records());
    assert_eq!(loaded.time_at(shown(cluster.now + secs(9))), cluster.now + secs(9));
    assert_eq!(loaded.time_at(shown(cluster.now - HOUR)), cluster.now);
    cluster.run(NodeCommand::SetClockOffset(ClockOffset::ZERO));
    assert!(id.is_some() && cluster.state.cluster_id() == id);
}
