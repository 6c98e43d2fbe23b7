//! `apply` turns down what was planned on an old snapshot, or comes from the wrong place.

use crate::prelude::*;

fn pending_plan(cluster: &mut Cluster, job: &str, spec: JobSpec) -> Command {
    cluster.try_apply(&Command::Job(JobCommand::Register(Submission::new(key(job), spec)))).unwrap();
    plan_job(&mut cluster.draft(), &key(job)).unwrap().command.map(Command::Job).unwrap()
}

#[test]
fn a_move_is_refused_once_its_budget_is_gone() {
    let mut cluster = Cluster::default();
    let nodes = cluster.add_nodes(2, 2);
    cluster.start("web", spec(Service, 2));
    cluster.try_apply(&drain(nodes[0], Deadline::Never)).unwrap();
    let stale = cluster.moves(&key("web")).command.map(Command::Job).unwrap();
    let other = cluster.state.assigned_to(nodes[1]).next().unwrap().clone();
    cluster.try_apply(&report(&other, Running, None)).unwrap();
    assert_eq!(cluster.try_apply(&stale).unwrap().stale_steps, 1);
    assert_eq!(cluster.stopped("web"), 0);
}

#[test]
fn a_move_is_refused_after_a_cancel_and_is_not_made_twice() {
    for (between, stopped) in [(true, 0), (false, 1)] {
        let mut cluster = Cluster::default();
        let old = cluster.add_node(1);
        cluster.start("web", spec(Service, 1));
        cluster.add_node(2);
        cluster.try_apply(&drain(old, Deadline::Never)).unwrap();
        let plan = cluster.moves(&key("web")).command.map(Command::Job).unwrap();
        cluster.try_apply(&if between { cancel(old) } else { plan.clone() }).unwrap();
        assert_eq!(cluster.try_apply(&plan).unwrap().stale_steps, 1);
        assert_eq!((cluster.stopped("web"), cluster.active("web").len()), (stopped, 1));
    }
}

#[test]
fn two_plans_cannot_take_the_same_capacity() {
    let mut cluster = Cluster::default();
    cluster.add_node(1);
    let first = pending_plan(&mut cluster, "a", spec(Service, 1));
    let second = pending_plan(&mut cluster, "b", spec(Service, 1));
    assert_eq!(cluster.try_apply(&first).unwrap().stale_steps, 0);
    assert_eq!(cluster.try_apply(&second).unwrap().stale_steps, 1);
    assert_eq!(cluster.state.pending_evals(&key("b")).count(), 1, "the loser must be planned again");
}

#[test]
fn a_plan_for_an_older_version_is_refused() {
    let mut cluster = Cluster::default();
    cluster.add_node(5);
    let stale = pending_plan(&mut cluster, "web", spec(Service, 3));
    pending_plan(&mut cluster, "web", spec(Service, 1));
    assert!(matches!(cluster.try_apply(&stale), Err(Refusal::Stale(_))));
}

#[test]
fn a_foreign_late_or_repeated_report_changes_nothing() {
    let mut cluster = Cluster::default();
    let nodes = cluster.add_nodes(2, 1);
    cluster.start("report", spec(Batch, 2));
    let done = cluster.active("report")[0].clone();
    let running = cluster.active("report")[1].clone();
    cluster.report(&done, Complete, None);
    let elsewhere =
        Alloc { node: *nodes.iter().find(|node| **node != running.node).unwrap(), ..Alloc::clone(&running) };
    let unknown = Alloc { id: AllocId::MAX, ..Alloc::clone(&running) };
    let before = cluster.state.clone();
    cluster.report(&elsewhere, Failed, None);
    cluster.report(&unknown, Running, None);
    cluster.report(&done, Running, Some(true));
    cluster.report(&done, Failed, None);
    cluster.report(&running, Running, Some(true));
    assert_eq!(cluster.state, before);
}

#[test]
fn a_known_node_needs_its_secret() {
    let mut cluster = Cluster::default();
    let node = cluster.add_node(1);
    let intruder = Command::Node(NodeCommand::Register {
        node,
        secret: SecretHash::of("other"),
        profile: profile("x", 1).into(),
        session: SessionChange::default(),
    });
    assert_eq!(cluster.try_apply(&intruder), Err(Refusal::WrongSecret(node)));
}

#[test]
fn a_job_is_refused_by_what_is_wrong_with_it() {
    let cases = [
        (service(1, |group| group.tasks.clear()), "at least one task"),
        (service(100_001, |_| {}), "over the limit of 100000"),
        (service(1, |group| group.tasks[0].name = "../x".into()), "must not contain a slash"),
        (service(1, |group| group.name = "a\u{1b}[2J".into()), "control character"),
        (service(1, |group| group.tasks[0].kill_signal = "SIGNOPE".into()), "kill_signal"),
        (service(1, |group| group.migrate.min_healthy_time = HOUR), "migrate: min_healthy_time"),
        (service(1, |group| group.reschedule.attempts = 2), "set unlimited = false"),
        (spec(System, 2), "count must be 0 or 1"),
        (
            service(1, |group| {
                group.disconnect.lost_after = Some(HOUR);
                group.disconnect.stop_on_client_after = Some(HOUR);
            }),
            "exclude each other",
        ),
    ];
    for (job, expected) in cases {
        let refusal = Cluster::default()
            .try_apply(&Command::Job(JobCommand::Register(Submission::new(key("web"), job))))
            .unwrap_err();
        assert!(refusal.to_string().contains(expected), "{refusal}");
    }
}

#[test]
fn a_namespace_is_deleted_only_once_its_jobs_are_dead() {
    let mut cluster = Cluster::default();
    let job = JobKey::new("team", "web");
    let register = Command::Job(JobCommand::Register(Submission::new(job.clone(), spec(Service, 1))));
    let delete = Command::Acl(AclCommand::DeleteNamespace { name: "team".into() });
    assert_eq!(cluster.try_apply(&register), Err(Refusal::NoSuchNamespace("team".into())));
    cluster.run(AclCommand::PutNamespace {
        name: "team".into(),
        description: String::new(),
        meta: Labels::new(),
    });
    cluster.run(register);
    assert!(matches!(cluster.try_apply(&delete), Err(Refusal::Conflict(_))));
    cluster.run(JobCommand::Stop { job, purge: false, skip_shutdown_delay: false });
    cluster.run(delete);
    assert!(
        cluster.try_apply(&Command::Acl(AclCommand::DeleteNamespace { name: "default".into() })).is_err()
    );
}
