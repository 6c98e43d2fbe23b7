//! What the servers do about a group's readiness probe.

use crate::prelude::*;

const URL: (&str, &str) = (Probe::URL, "http://127.0.0.1:8080/health");

fn with_meta(kind: JobKind, count: u32, meta: &[(&str, &str)]) -> JobSpec {
    let mut job = spec(kind, count);
    job.groups[0].meta = labels(meta);
    job
}

fn add_probing_node(cluster: &mut Cluster) -> NodeId {
    cluster.add_node_with(9, |profile| profile.attributes = labels(&[(Profile::RUNS_PROBES, "1")]))
}

#[test]
fn a_bad_probe_is_refused_by_name() {
    let cases: [(JobKind, &[_], &str); 10] = [
        (Service, &[URL, (Probe::INTERVAL, "100ms"), (Probe::TIMEOUT, "30s"), (Probe::FAILURES, "1")], ""),
        (System, &[(Probe::URL, "tcp://${attr.a}:${meta.b}${NOMAD_ALLOC_INDEX}")], ""),
        (Batch, &[URL], "unmoor.probe is for service and system jobs"),
        (Service, &[(Probe::URL, "https://localhost")], "unmoor.probe must start with http://"),
        (Service, &[(Probe::URL, "tcp://localhost:${NOMAD_PORT_http}")], "refers to \"NOMAD_PORT_http\""),
        (Service, &[(Probe::URL, "http://localhost/${node.clas}")], "refers to \"node.clas\""),
        (Service, &[URL, (Probe::INTERVAL, "99ms")], "probe_interval must be a duration from 100ms to 1m"),
        (Service, &[URL, (Probe::TIMEOUT, "5")], "probe_timeout must be a duration from 100ms to 30s"),
        (Service, &[URL, (Probe::FAILURES, "0")], "probe_failures must be a whole number from 1 to 100"),
        (Service, &[(Probe::FAILURES, "1")], "probe_failures has no effect without unmoor.probe"),
    ];
    for (kind, meta, expected) in cases {
        let problems = with_meta(kind, 1, meta).problems(&key("web")).join("\n");
        assert!(problems.contains(expected), "{problems}");
        assert_eq!(problems.is_empty(), expected.is_empty(), "{problems}");
    }
    let mut hasty = with_meta(Service, 1, &[URL, (Probe::INTERVAL, "1m")]);
    hasty.groups[0].migrate.healthy_deadline = secs(60);
    assert!(hasty.problems(&key("web"))[0].contains("shorter than healthy_deadline"));
}

#[test]
fn a_group_with_a_probe_waits_for_an_agent_that_runs_probes() {
    let mut cluster = Cluster::default();
    cluster.add_node(9);
    cluster.start("web", with_meta(Service, 2, &[URL]));
    cluster.start("logs", with_meta(System, 1, &[URL]));
    let failure = cluster.state.blocked_eval(&key("web")).unwrap().unplaced["main"].to_string();
    assert!(failure.contains("unmoor.probe needs an agent of 0.3.0 or later"), "{failure}");

    let probing = add_probing_node(&mut cluster);
    cluster.settle();
    assert_eq!(cluster.active("web").len() + cluster.active("logs").len(), 3);
    assert_eq!(cluster.active_on(probing), 3);
}

#[test]
fn an_agent_that_was_downgraded_cannot_call_a_probed_allocation_healthy() {
    let mut cluster = Cluster::default();
    let node = add_probing_node(&mut cluster);
    cluster.start("web", with_meta(Service, 1, &[URL]));
    let alloc = cluster.active("web").remove(0);
    assert_eq!(cluster.state.readiness(&alloc), Readiness::Healthy);

    cluster.run(registration(node, profile("old", 9)));
    cluster.report(&alloc, Running, Some(true));
    assert_eq!(cluster.state.readiness(&cluster.current(&alloc)), Readiness::Unproven);
}

#[test]
fn a_new_url_is_rolled_out_and_new_tuning_applies_in_place() {
    let old = with_meta(Service, 1, &[URL]);
    assert!(old.updates_in_place(&with_meta(Service, 1, &[URL, (Probe::FAILURES, "9")]), "main"));
    assert!(!old.updates_in_place(&with_meta(Service, 1, &[(Probe::URL, "tcp://localhost:1")]), "main"));
    assert!(!spec(Service, 1).updates_in_place(&old, "main"));
}

#[test]
fn release_0_2_0_is_never_handed_a_job_with_a_probe() {
    let job = with_meta(Service, 1, &[URL, (Group::DRAIN_ORDER, "1")]);
    let mut cluster = Cluster::default();
    cluster.register("web", job.clone());
    assert_eq!(Record::Job(cluster.state.job(&key("web")).unwrap().clone()).format(), 3);

    let submission =
        Submission { job: key("web"), spec: job.into(), source: None, stopped: false, expect_revision: None };
    let command = Command::Job(JobCommand::Register(submission));
    for (version, is_allowed) in [("0.2.0", false), ("0.3.0", true)] {
        let peer = Peer { name: "s".into(), version: version.into() };
        assert_eq!(command.check_known_to(&[peer]).is_ok(), is_allowed);
    }
}
