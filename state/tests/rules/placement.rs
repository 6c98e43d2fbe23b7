//! Where allocations go.

use crate::prelude::*;

#[test]
fn a_node_that_is_kept_for_a_namespace_takes_no_other_work() {
    for (namespace, placed) in [("default", 1), ("other", 0)] {
        let mut cluster = Cluster::default();
        cluster
            .add_node_with(4, |profile| profile.attributes = labels(&[(Profile::ONLY_NAMESPACE, namespace)]));
        cluster.start("web", spec(Service, 1));
        cluster.start("logs", spec(System, 1));
        assert_eq!([cluster.active("web").len(), cluster.active("logs").len()], [placed; 2]);
    }
}

fn allocs_on(cluster: &Cluster, nodes: &[NodeId]) -> Vec<usize> {
    nodes.iter().map(|node| cluster.active_on(*node)).collect()
}

#[test]
fn allocs_spread_before_any_node_gets_a_second() {
    let mut cluster = Cluster::default();
    let nodes = [cluster.add_node(100), cluster.add_node(2), cluster.add_node(3)];
    cluster.start("web", spec(Service, 6));
    assert_eq!(allocs_on(&cluster, &nodes), [2, 2, 2]);
}

#[test]
fn a_node_needs_both_the_cpu_and_the_memory() {
    let mut cluster = Cluster::default();
    let nodes = [(50, 9000), (9000, 50), (100, 100)].map(|(cpu, memory_mb)| {
        cluster.add_node_with(0, |node| node.capacity = Resources { cpu, memory_mb })
    });
    cluster.start("web", spec(Service, 2));
    assert_eq!(allocs_on(&cluster, &nodes), [0, 0, 1]);
    let placement_failure = &cluster.state.blocked_eval(&key("web")).unwrap().unplaced["main"];
    assert_eq!((placement_failure.allocs, placement_failure.exhausted.values().sum::<u32>()), (1, 3));
}

#[test]
fn datacenters_class_and_constraints_at_every_level_apply() {
    let mut cluster = Cluster::default();
    let nodes =
        [("dc1", "", "r1"), ("dc2", "", "r2"), ("eu", "", "r1"), ("dc1", "spot", "r1"), ("dc1", "", "x")]
            .map(|(datacenter, class, rack)| {
                cluster.add_node_with(9, |node| {
                    node.datacenter = datacenter.into();
                    node.class = class.into();
                    node.meta = labels(&[("rack", rack)]);
                })
            });
    let mut job = service(3, |group| {
        group.constraints.push(Constraint::new("${meta.rack}", Operator::Regexp, "^r[0-9]+$"));
        group.tasks[0].constraints.push(Constraint::new("${node.class}", Operator::NotEqual, "spot"));
    });
    job.datacenters = vec!["dc*".into()];
    job.constraints.push(Constraint::new("", Operator::DistinctHosts, ""));
    cluster.start("web", job);
    assert_eq!(allocs_on(&cluster, &nodes), [1, 1, 0, 0, 0]);
    let filtered = &cluster.state.blocked_eval(&key("web")).unwrap().unplaced["main"].filtered;
    assert_eq!((filtered["distinct_hosts"], filtered["${node.class} != spot"], filtered.len()), (2, 1, 3));
}

#[test]
fn a_unique_value_tells_like_nodes_apart() {
    let mut cluster = Cluster::default();
    let nodes = ["a", "b", "c"]
        .map(|host| cluster.add_node_with(9, |node| node.attributes = labels(&[("unique.hostname", host)])));
    let rule = Constraint::new("${attr.unique.hostname}", Operator::Equal, "b");
    cluster.start("web", service(2, |group| group.constraints.push(rule)));
    assert_eq!(allocs_on(&cluster, &nodes), [0, 2, 0]);
}

#[test]
fn an_alloc_may_move_within_its_own_distinct_property() {
    let mut cluster = Cluster::default();
    let mut add = |rack: &str| cluster.add_node_with(9, |node| node.meta = labels(&[("rack", rack)]));
    let first = add("r1");
    let second = add("r2");
    let rule = Constraint::new("${meta.rack}", Operator::DistinctProperty, "");
    cluster.start("web", service(2, |group| group.constraints.push(rule)));
    let spare = cluster.add_node_with(9, |node| node.meta = labels(&[("rack", "r2")]));
    cluster.run(drain(first, Deadline::Never));
    cluster.run(drain(second, Deadline::Never));
    cluster.run_nodes();
    assert_eq!(allocs_on(&cluster, &[first, second, spare]), [1, 0, 1]);
}

#[test]
fn a_stopping_alloc_holds_its_capacity_until_it_has_ended() {
    let mut cluster = Cluster::default();
    cluster.add_node(1);
    cluster.start("old", spec(Service, 1));
    cluster.register("new", spec(Service, 1));
    cluster.run(stop_job("old"));
    assert_eq!(cluster.active("new").len(), 0);
    cluster.finish_stopping();
    assert_eq!(cluster.active("new").len(), 1);
    assert!(cluster.state.blocked_eval(&key("new")).is_none());
}
