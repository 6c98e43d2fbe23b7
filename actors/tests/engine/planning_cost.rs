//! The cost of an event does not grow with the cluster. It is counted in records visited, at two sizes ten times apart.

use unmoor_actors::dry_run::{self, DryRunRules};
use unmoor_state::{
    gc::{GcKind, GcThresholds, garbage},
    model::ClientStatus::{Complete, Failed, Pending, Running},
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
    assert_flat_at([40, 400], prepare);
}

#[track_caller]
fn assert_flat_at(sizes: [usize; 2], prepare: impl Fn(usize) -> (Cluster, Command)) {
    let [small, large] = sizes.map(|nodes| {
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

fn fleet_with_meta(nodes: usize, meta: impl Fn(usize) -> Vec<(&'static str, String)>) -> Cluster {
    let mut cluster = Cluster::default();
    for number in 0..nodes {
        let mut profile = profile(&format!("node-{number}"), 20);
        profile.meta = meta(number).into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        let node = cluster.ids.fresh();
        cluster.just_apply(&registration(node, profile));
    }
    cluster
}

fn register(job: &str, spec: JobSpec) -> Command {
    Command::Job(JobCommand::Register(Submission::new(key(job), spec)))
}

fn constrained(count: usize, left: &str, operator: Operator, right: &str) -> JobSpec {
    service(count as u32, |group| group.constraints.push(Constraint::new(left, operator, right)))
}

/// Both sizes are past those up to which the placer compares all nodes.
const LARGE_SIZES: [usize; 2] = [200, 2000];

#[test]
fn placing_costs_the_same_however_the_nodes_differ() {
    let rules = [
        ("${meta.unset}", Operator::IsNotSet, ""),
        ("${meta.gpu}", Operator::IsSet, ""),
        ("${meta.host}", Operator::Equal, "app-7"),
        ("${meta.host}", Operator::Regexp, "^db-"),
        ("${meta.host}", Operator::DistinctProperty, ""),
    ];
    for (left, operator, right) in rules {
        assert_flat_at(LARGE_SIZES, |nodes| {
            let mut cluster = fleet_with_meta(nodes, |number| {
                let role = if number % 5 == 0 { "db" } else { "app" };
                let mut meta =
                    vec![("host", format!("{role}-{number}")), ("rack", format!("r{}", number / 4))];
                meta.extend((number % 9 == 0).then(|| ("gpu", "true".into())));
                meta
            });
            // A job that reads the host name must not make placing slow for the others.
            cluster.launch("pinned", constrained(1, "${meta.host}", Operator::Equal, "app-1"));
            (cluster, register("web", constrained(20, left, operator, right)))
        });
    }
}

#[test]
fn distinct_property_costs_no_pass_over_the_job_or_the_nodes() {
    // With a value for each node, for each two, and for a fifth of them.
    for values_of in [|nodes| nodes, |nodes| nodes / 2, |_| 5] {
        let half_used = |nodes: usize, more: usize| {
            let values: usize = values_of(nodes);
            let limit = (nodes / 4).div_ceil(values) * if values == 5 { 2 } else { 1 };
            constrained(nodes / 4 + more, "${meta.rack}", Operator::DistinctProperty, &limit.to_string())
        };
        assert_flat_at(LARGE_SIZES, |nodes| {
            let mut cluster =
                fleet_with_meta(nodes, |number| vec![("rack", format!("r{}", number % values_of(nodes)))]);
            cluster.launch("web", half_used(nodes, 0));
            let stops: Vec<Arc<Alloc>> = cluster.active("web").into_iter().take(10).collect();
            for alloc in &stops[1..] {
                cluster.just_apply(&report(alloc, Complete, None));
            }
            (cluster, report(&stops[0], Complete, None))
        });
    }
}

#[test]
fn a_move_finds_the_only_value_left_without_a_search() {
    assert_flat_at(LARGE_SIZES, |nodes| {
        let mut cluster = fleet_with_meta(nodes, |number| vec![("rack", format!("r{}", number / 2))]);
        cluster.launch("web", constrained(nodes / 2, "${meta.rack}", Operator::DistinctProperty, ""));
        assert_eq!(cluster.active("web").len(), nodes / 2);
        let node = cluster.active("web")[0].node;
        (cluster, drain(node, Deadline::Never))
    });
}

#[test]
fn a_blocked_system_job_costs_other_events_no_pass_over_the_nodes() {
    let too_large_for_one_node = |cluster: &mut Cluster| {
        cluster.add_node(0);
        spec(System, 1)
    };
    let suits_no_node = |_: &mut Cluster| {
        let mut job = spec(System, 1);
        job.constraints.push(Constraint::new("${meta.gpu}", Operator::IsSet, ""));
        job
    };
    let events: [fn(&mut Cluster) -> Command; 3] = [
        |cluster| report(&cluster.active("job-0")[0], Complete, None),
        |cluster| registration(cluster.ids.fresh(), profile("new", 4)),
        |cluster| drain(cluster.active("job-0")[0].node, Deadline::Never),
    ];
    for blocked_job in [too_large_for_one_node, suits_no_node] {
        for event in events {
            let [small, large] = [40, 400].map(|nodes| {
                let mut cluster = Cluster::fleet(nodes, 20);
                let job = blocked_job(&mut cluster);
                cluster.launch("logs", job);
                let event = event(&mut cluster);
                let before = visits();
                react(&mut cluster, &event);
                let cost = visits() - before;
                assert!(cluster.state.blocked_eval(&key("logs")).is_some());
                cost
            });
            assert!(large <= small * 3 / 2, "{small} visits, and {large} in ten times the size");
        }
    }
}

#[test]
fn freed_capacity_costs_no_pass_over_the_jobs_that_wait() {
    // They wait for capacity of this size, for more than any node has, or for a node that does not exist.
    let kinds: [fn(&mut JobSpec); 3] = [
        |_| {},
        |job| job.groups[0].tasks[0].resources.memory_mb = 9000,
        |job| job.constraints.push(Constraint::new("${meta.gpu}", Operator::IsSet, "")),
    ];
    for change in kinds {
        assert_flat(|jobs| {
            let mut cluster = Cluster::default();
            cluster.add_node(1);
            cluster.launch("running", spec(Batch, 1));
            cluster.launch("next", spec(Batch, 1));
            for number in 0..jobs {
                let mut job = spec(Batch, 1);
                change(&mut job);
                cluster.launch(&format!("waiting-{number}"), job);
            }
            let end = report(&cluster.active("running")[0], Complete, None);
            (cluster, end)
        });
    }
}

#[test]
fn a_job_that_lacks_allocations_costs_no_pass_over_those_that_it_has() {
    assert_flat(|size| {
        let mut cluster = Cluster::default();
        cluster.add_node(size as u64);
        cluster.launch("web", spec(Service, size as u32 * 2));
        let node = cluster.ids.fresh();
        (cluster, registration(node, profile("new", 4)))
    });
}

#[test]
fn small_passes_do_not_make_each_allocation_of_a_system_job_cost_a_pass_over_the_nodes() {
    let [small, large] = [40, 400].map(|nodes| {
        let mut cluster = Cluster::fleet(nodes, usize::MAX);
        cluster.max_steps = 2;
        cluster.just_apply(&register("logs", spec(System, 1)));
        let before = visits();
        loop {
            // Time passes as records are visited.
            let began = visits();
            let elapsed = || std::time::Duration::from_micros(visits() - began);
            let mut draft = cluster.draft().with_time_limit(HOUR, &elapsed);
            let Some(command) = plan_job(&mut draft, &key("logs")).unwrap().command else { break };
            cluster.just_apply(&command.into());
        }
        assert_eq!(cluster.active("logs").len(), nodes);
        (visits() - before) / nodes as u64
    });
    assert!(large <= small * 3 / 2, "{small} visits for each, and {large} in ten times the size");
}
