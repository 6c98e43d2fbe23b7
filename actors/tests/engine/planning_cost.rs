//! The cost of an event does not grow with the cluster. It is counted in records visited, at two sizes ten times apart.

use unmoor_actors::dry_run::{self, DryRunRules};
use unmoor_state::{
    gc::{GcKind, GcThresholds, garbage},
    model::ClientStatus::{Failed, Pending, Running},
};

use crate::test_engine::*;

fn react(cluster: &mut Cluster, command: &Command) {
    let claim_rules = cluster.rules;
    let rules = DryRunRules {
        placer: &Spread,
        drain: cluster.policy,
        claims: &|_| claim_rules,
        maintenance: Default::default(),
    };
    let stamp = Stamp { now: cluster.now, ids: cluster.ids.fork() };
    dry_run::react(&mut cluster.state, command, stamp, &rules).unwrap();
}

/// `prepare` is given the number of nodes, and returns the event.
#[track_caller]
fn assert_flat(prepare: impl Fn(usize) -> (Cluster, Command)) {
    let [small, large] = [40, 400].map(|nodes| {
        let (mut cluster, event) = prepare(nodes);
        let before = visits();
        let index = cluster.state.index();
        react(&mut cluster, &event);
        assert!(cluster.state.index() > index + 1, "the event must have a consequence");
        visits() - before
    });
    assert!(large <= small * 3 / 2, "{small} visits, and {large} in ten times the size");
}

fn one_job(nodes: usize) -> Cluster {
    Cluster::fleet(nodes, nodes * ALLOCS_PER_NODE)
}

fn first_node(cluster: &Cluster) -> NodeId {
    cluster.state.nodes(..).next().unwrap().id
}

fn turns_healthy(cluster: Cluster, job: &str) -> (Cluster, Command) {
    let new: Vec<Arc<Alloc>> =
        cluster.active(job).into_iter().filter(|it| it.observed.status == Pending).collect();
    assert_eq!(new.len(), 1);
    (cluster, report(&new[0], Running, Some(true)))
}

#[test]
fn a_drain_starts_at_the_same_cost_in_any_fleet() {
    assert_flat(|nodes| {
        let cluster = Cluster::fleet(nodes, 20);
        let node = first_node(&cluster);
        (cluster, drain(node, Deadline::Never))
    });
}

#[test]
fn a_health_report_costs_no_pass_over_a_job_that_is_being_drained() {
    assert_flat(|nodes| {
        let mut cluster = one_job(nodes);
        for node in cluster.state.nodes(..).step_by(5).map(|node| node.id).collect::<Vec<_>>() {
            react(&mut cluster, &drain(node, Deadline::Never));
        }
        turns_healthy(cluster, "job-0")
    });
}

#[test]
fn a_health_report_costs_no_pass_over_a_job_that_is_being_updated() {
    for kind in [Service, System] {
        assert_flat(|nodes| {
            let mut cluster = Cluster::fleet(nodes, usize::MAX);
            let mut job = spec(kind, if kind == System { 1 } else { nodes as u32 });
            cluster.launch("web", job.clone());
            job.groups[0].tasks[0].args = vec!["v2".into()];
            react(&mut cluster, &Command::Job(JobCommand::Register(Submission::new(key("web"), job))));
            turns_healthy(cluster, "web")
        });
    }
}

#[test]
fn a_failure_or_a_lost_node_costs_no_pass_over_its_job() {
    assert_flat(|nodes| {
        let cluster = one_job(nodes);
        let failure = report(&cluster.active("job-0")[0], Failed, None);
        (cluster, failure)
    });
    assert_flat(|nodes| {
        let cluster = one_job(nodes);
        let node = first_node(&cluster);
        (cluster, NodeCommand::MissedHeartbeat { node, brake: false }.into())
    });
}

#[test]
fn a_new_node_costs_no_pass_over_a_system_job() {
    assert_flat(|nodes| {
        let mut cluster = Cluster::fleet(nodes, usize::MAX);
        cluster.launch("logs", spec(System, 1));
        let node = cluster.ids.fresh();
        (cluster, registration(node, profile("new", 4)))
    });
}

#[test]
fn a_collection_does_not_look_at_what_is_in_use() {
    let cluster = Cluster::fleet(40, 2);
    let thresholds = GcThresholds { now: cluster.now, ..GcThresholds::default() };
    let before = visits();
    assert_eq!(
        GcKind::ALL.into_iter().flat_map(|kind| garbage(&cluster.state, kind, &thresholds)).count(),
        0
    );
    assert_eq!(visits(), before);
}
