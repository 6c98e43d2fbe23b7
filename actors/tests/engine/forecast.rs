//! Forecasts, against the drains that they predict.

use unmoor_actors::dry_run::{DryRunRules, Forecast, ForecastOutcome, forecast};
use unmoor_state::model::ClientStatus::Pending;

use crate::test_engine::*;

fn forecast_drain(cluster: &Cluster, node: NodeId, deadline: Deadline) -> Forecast {
    let rules = DryRunRules {
        placer: &Spread,
        drain: cluster.policy,
        claims: &|_| cluster.rules,
        maintenance: Default::default(),
    };
    forecast(&cluster.state, &drain(node, deadline), &[node].into(), &rules, cluster.now).unwrap()
}

#[test]
fn it_has_the_waves_and_the_time_of_the_real_drain() {
    for (count, max_parallel, starts_first) in
        [(1, 1, false), (1, 1, true), (5, 2, false), (5, 2, true), (6, 6, false), (7, 1, false)]
    {
        let mut cluster = Cluster::default();
        let node = cluster.add_node(9);
        cluster.start(
            "web",
            service(count, |group| {
                group.migrate.max_parallel = max_parallel;
                if starts_first {
                    group.meta.insert(Group::MIGRATE.into(), Group::START_FIRST.into());
                }
            }),
        );
        cluster.add_nodes(3, 3);
        let made = forecast_drain(&cluster, node, Deadline::Never);
        let began = cluster.now;

        let mut waves = 1;
        cluster.run(drain(node, Deadline::Never));
        cluster.finish_stopping();
        while !cluster.node(node).is_drained() {
            cluster.pass(Pace::default().min_healthy_time);
            cluster.start_pending();
            waves += u32::from(cluster.active("web").iter().any(|alloc| alloc.observed.status == Pending));
            cluster.finish_stopping();
        }
        let case = format!("{count} by {max_parallel}, start-first {starts_first}");
        assert_eq!(made.takes, Some(cluster.now.since(began)), "{case}");
        let predicted = made.entries.iter().map(|it| {
            if let ForecastOutcome::Moved { to: Some(to), wave } = &it.outcome {
                (to.clone(), *wave)
            } else {
                panic!("{it:?}")
            }
        });
        let (mut targets, predicted_waves): (Vec<Name>, Vec<u32>) = predicted.unzip();
        let mut real: Vec<Name> = cluster.active("web").iter().map(|alloc| alloc.node_name.clone()).collect();
        targets.sort();
        real.sort();
        assert_eq!((targets, predicted_waves.last()), (real, Some(&waves)), "{case}");
        assert_eq!(
            made.entries.iter().any(|it| it.is_outage),
            count <= max_parallel && !starts_first,
            "{case}"
        );
    }
}

#[test]
fn what_cannot_move_is_stuck_with_no_deadline_and_killed_with_one() {
    for (job, code) in [(service(1, |_| {}), "no-room"), (spec(Batch, 1), "batch-running")] {
        let mut cluster = Cluster::default();
        let node = cluster.add_node(1);
        cluster.start("job", job);
        let never = forecast_drain(&cluster, node, Deadline::Never);
        let timed = forecast_drain(&cluster, node, Deadline::After(HOUR));
        assert!(
            matches!(&never.entries[0].outcome, ForecastOutcome::Stuck(wait) if wait.code() == code),
            "{never:?}"
        );
        assert!(
            matches!(&timed.entries[0].outcome, ForecastOutcome::Killed { despite: Some(wait), .. } if wait.code() == code),
            "{timed:?}"
        );
        assert_eq!((never.takes, timed.takes), (None, Some(HOUR)));
    }
}

#[test]
fn a_volume_moves_with_its_writer_unless_its_detach_is_failing() {
    let mut cluster = Cluster::default();
    cluster.add_controller(&[Capability::Attach]);
    let old = cluster.add_storage_node(4);
    cluster.run(register_volume("data", disk("data")));
    cluster.register("db", database(|_| {}));
    cluster.mount(&cluster.active("db")[0], "data");
    cluster.add_storage_node(4);

    assert_eq!(forecast_drain(&cluster, old, Deadline::Never).takes, Some(Duration::ZERO));
    cluster.run(drain(old, Deadline::Never));
    cluster.finish_stopping();
    cluster.call(Code::Ok);
    cluster.call(Code::FailedPrecondition);
    assert_eq!(forecast_drain(&cluster, old, Deadline::Never).takes, None);
}
