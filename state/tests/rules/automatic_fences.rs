//! When the fencing hook is run in standalone mode, and what the history keeps.

use std::sync::Arc;

use unmoor_state::maintenance::*;

use crate::prelude::*;

const TTL: Duration = Duration::from_secs(10);
const FAILOVER_TTL: Duration = Duration::from_secs(60);

fn rules(leader_since: Timestamp) -> FenceRules {
    let retry = Backoff { max: secs(60) };
    let fencing = Some(FencingPolicy { hook: "ipmi".into(), after: Duration::ZERO, max_per_hour: 3, retry });
    let policy = Arc::new(MaintenancePolicy { fencing, ..MaintenancePolicy::default() });
    FenceRules { policy, heartbeat_ttl: TTL, leader_since, failover_ttl: FAILOVER_TTL }
}

/// The database's node has just gone down, and its plugin has no detach.
fn lost_db(change: impl FnOnce(&mut Group)) -> Db {
    let mut db = db(&[], change);
    db.cluster.run(NodeCommand::SetClockOffset(ClockOffset::ZERO));
    db.cluster.run(silent(db.old));
    db
}

fn decision(Db { cluster, old, .. }: &Db, leader_since: Timestamp) -> FenceDecision {
    decide_fence(&cluster.state, *old, &rules(leader_since), cluster.now)
}

#[test]
fn only_a_claim_that_shuts_others_out_calls_for_a_fence() {
    type Change<'a> = &'a dyn Fn(&mut Group);
    let cases: [(Change<'_>, bool); 4] = [
        (&writes_as(Access::SingleNodeWriter), true),
        (&writes_as(Access::MultiNodeSingleWriter), true),
        (&reads_as(Access::MultiNodeSingleWriter), false),
        (&writes_as(Access::MultiNodeMultiWriter), false),
    ];
    for (number, (change, expected)) in cases.into_iter().enumerate() {
        let mut db = lost_db(change);
        db.cluster.pass(TTL);
        assert_eq!(decision(&db, Timestamp::EPOCH) == FenceDecision::Run, expected, "case {number}");
    }
}

#[test]
fn a_new_leader_first_gives_the_nodes_time_to_find_it() {
    let mut db = lost_db(|_| {});
    db.cluster.pass(HOUR);
    let leader_since = db.cluster.now;
    db.cluster.pass(FAILOVER_TTL + TTL - NANO);
    assert!(matches!(decision(&db, leader_since), FenceDecision::Wait(MaintenanceWait::FenceDelay { .. })));
    db.cluster.pass(NANO);
    assert_eq!(decision(&db, leader_since), FenceDecision::Run);
}

#[test]
fn the_brake_on_another_node_holds_the_fence_and_apply_guards_that() {
    let mut db = lost_db(|_| {});
    db.cluster.add_nodes(5, 1);
    db.cluster.pass(TTL);
    db.cluster.run(NodeCommand::MissedHeartbeat { node: db.spare, brake: true });
    assert_eq!(decision(&db, Timestamp::EPOCH), FenceDecision::Wait(MaintenanceWait::FenceBrake));
    let begin = MaintenanceCommand::BeginFence { node: db.old, rules: rules(Timestamp::EPOCH) };
    assert!(db.cluster.try_apply(&begin.into()).is_err());
}

#[test]
fn nodes_that_were_cut_off_together_count_together_however_long_one_is_given_to_come_back() {
    let mut db = lost_db(|group| group.disconnect.lost_after = Some(2 * HOUR));
    for node in db.cluster.add_nodes(3, 1) {
        db.cluster.run(silent(node));
    }
    db.cluster.pass(2 * HOUR);
    db.cluster.pass(TTL);
    let FenceDecision::NoteMajority { wait, .. } = decision(&db, Timestamp::EPOCH) else {
        panic!("{:?}", decision(&db, Timestamp::EPOCH));
    };
    assert!(matches!(wait, MaintenanceWait::FenceMajority { silent: 4, .. }), "{wait:?}");
}

#[test]
fn what_a_failing_webhook_lacks_outlasts_newer_entries() {
    let Db { mut cluster, old, spare, .. } = lost_db(|_| {});
    cluster.run(MaintenanceCommand::OpenOutbox);
    cluster.run(NodeCommand::Fence { node: old, reason: String::new() });
    cluster.run(MaintenanceCommand::EndNotification { through: 1, failure: Some("refused".into()) });
    let start = drain(spare, Deadline::Never);
    for _ in 0..10_002 {
        cluster.try_apply(&start).unwrap();
    }
    assert_eq!(cluster.state.history().count(), 10_000);
    assert_eq!(cluster.state.history().next().unwrap().event, HistoryEvent::Fenced);
}

#[test]
fn a_result_counts_once_and_only_for_the_run_that_was_stored() {
    let Db { mut cluster, old, writer, .. } = lost_db(|_| {});
    cluster.pass(TTL);
    let rules = rules(Timestamp::EPOCH);
    let fencing = rules.policy.fencing.clone().unwrap();
    let success = |began_at| {
        let outcome = HookOutcome::default();
        Command::from(MaintenanceCommand::EndFence { node: old, began_at, outcome, fencing: fencing.clone() })
    };
    assert!(cluster.try_apply(&success(cluster.now)).is_err());
    cluster.run(MaintenanceCommand::BeginFence { node: old, rules });
    assert!(cluster.try_apply(&success(cluster.now - NANO)).is_err());
    assert_eq!(cluster.holders("data"), [writer.id]);
    cluster.run(success(cluster.now));
    assert_eq!(cluster.holders("data"), []);
    assert!(cluster.try_apply(&success(cluster.now)).is_err());
}

#[test]
fn the_history_begins_once_no_older_server_is_left_and_keeps_the_newest_entries() {
    let mut cluster = Cluster::default();
    let node = cluster.add_node(1);
    let start = drain(node, Deadline::Never);
    cluster.run(start.clone());
    assert_eq!(cluster.state.history().count(), 0);
    cluster.run(NodeCommand::SetClockOffset(ClockOffset::ZERO));
    for _ in 0..10_002 {
        cluster.try_apply(&start).unwrap();
    }
    assert!(cluster.state.history().map(|entry| entry.sequence).eq(3..=10_002));
    assert!(cluster.state.indexes_are_sound());
}
