//! The record of a rollout, and what its end means for the job.

use crate::prelude::*;

const DEADLINE: Duration = Duration::from_secs(600);

fn latest(cluster: &Cluster, job: &str) -> (DeploymentStatus, [u32; 4]) {
    let deployment = cluster.state.deployments_of(&key(job)).next().unwrap();
    let group = deployment.groups.get("main").unwrap();
    (deployment.status, [group.desired, group.placed, group.healthy, group.unhealthy])
}

fn draining_fleet(change: impl Fn(&mut Group)) -> Cluster {
    let mut cluster = Cluster::default();
    cluster.add_nodes(3, 4);
    cluster.start("web", service(3, &change));
    cluster.register("web", changed(service(3, &change), "v1"));
    cluster.finish_stopping();
    cluster
}

#[test]
fn a_rollout_succeeds_with_its_last_healthy_alloc_and_each_one_renews_the_deadline() {
    let mut cluster = draining_fleet(|_| {});
    for healthy in 0..3 {
        cluster.pass(DEADLINE - NANO);
        assert_eq!(latest(&cluster, "web"), (DeploymentStatus::Running, [3, healthy + 1, healthy, 0]));
        cluster.start_pending();
    }
    assert_eq!(latest(&cluster, "web"), (DeploymentStatus::Successful, [3, 3, 3, 0]));
    assert_eq!(cluster.state.stable_version(&key("web")).unwrap().version, 1);
}

#[test]
fn a_failed_rollout_stays_halted_even_once_its_record_is_gone() {
    let mut cluster = draining_fleet(|_| {});
    cluster.pass(DEADLINE);
    assert_eq!(
        latest(&cluster, "web").0,
        DeploymentStatus::Failed { cause: FailureCause::ProgressDeadline, reverted_to: None }
    );
    let kept = cluster.state.records().filter(|record| !matches!(record, Record::Deployment(_)));
    cluster.state = State::load(cluster.state.index(), kept.collect::<Vec<_>>());
    cluster.run_nodes();
    let old: Vec<_> = cluster.active("web").into_iter().filter(|alloc| alloc.previous.is_none()).collect();
    assert_eq!((old.len(), cluster.wait_of(&old[0])), (2, Some(Wait::RolloutFailed)));
}

#[test]
fn an_alloc_that_flaps_is_no_progress() {
    let mut cluster = draining_fleet(|group| group.update.max_parallel = 3);
    let flapper = cluster.active("web").remove(0);
    for healthy in [Some(true), None, Some(true)] {
        cluster.report(&flapper, Running, healthy);
        cluster.pass(DEADLINE / 3);
    }
    assert!(matches!(latest(&cluster, "web").0, DeploymentStatus::Failed { .. }));
}

#[test]
fn auto_revert_goes_back_to_the_last_stable_version_once() {
    let mut cluster = draining_fleet(|group| {
        group.auto_revert = true;
        group.progress_deadline = Duration::ZERO;
    });
    let fail_newest = |cluster: &mut Cluster| {
        let newest = cluster.active("web").into_iter().max_by_key(|alloc| alloc.create_index).unwrap();
        cluster.report(&newest, Running, Some(false));
    };
    fail_newest(&mut cluster);
    let statuses =
        |cluster: &Cluster| cluster.state.deployments_of(&key("web")).map(|it| it.status).collect::<Vec<_>>();
    assert_eq!(
        statuses(&cluster)[..2],
        [
            DeploymentStatus::Running,
            DeploymentStatus::Failed { cause: FailureCause::Unhealthy, reverted_to: Some(0) }
        ]
    );
    assert_eq!(cluster.stopped("web"), 2, "the two old allocations never stopped");
    fail_newest(&mut cluster);
    assert_eq!(
        statuses(&cluster)[0],
        DeploymentStatus::Failed { cause: FailureCause::Unhealthy, reverted_to: None }
    );
    assert_eq!(cluster.state.job(&key("web")).unwrap().version, 2);
}

#[test]
fn a_newer_version_or_a_stop_cancels_a_rollout() {
    let mut cluster = draining_fleet(|_| {});
    let outcome = cluster.register("web", changed(spec(Service, 3), "v2"));
    assert_eq!(
        cluster.state.eval(outcome.evals[0]).unwrap().deployment,
        cluster.state.running_deployment(&key("web")).map(|it| it.id)
    );
    cluster.run(purge_job("web"));
    let statuses: Vec<_> = cluster.state.deployments_of(&key("web")).map(|it| it.status).collect();
    assert_eq!(statuses[..2], [true, false].map(|job_stopped| DeploymentStatus::Cancelled { job_stopped }));
}

#[test]
fn a_system_job_has_one_for_its_nodes_and_batch_work_has_none() {
    let mut cluster = Cluster::default();
    cluster.add_nodes(2, 4);
    cluster.register("logs", spec(System, 1));
    cluster.register("report", spec(Batch, 1));
    assert_eq!(
        (latest(&cluster, "logs"), cluster.state.deployments(..).count()),
        ((DeploymentStatus::Running, [2, 2, 0, 0]), 1)
    );
    cluster.start_pending();
    assert_eq!(latest(&cluster, "logs").0, DeploymentStatus::Successful);
}
