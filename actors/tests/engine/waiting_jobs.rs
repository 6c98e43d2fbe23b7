//! Freed capacity wakes only some of the jobs that wait. None that could use it may be left out.

use std::time::Duration;

use unmoor_state::drain::DrainCommand;

use crate::test_engine::*;

const SETTLE: Duration = Duration::from_millis(100);

async fn register(engine: &mut TestEngine, job: &str, spec: JobSpec) {
    engine.run(JobCommand::Register(Submission::new(key(job), spec))).await;
}

fn running(engine: &TestEngine, jobs: &[&'static str]) -> Vec<&'static str> {
    jobs.iter().copied().filter(|job| !engine.active(job).is_empty()).collect()
}

#[test]
fn capacity_freed_on_several_nodes_at_once_goes_to_the_highest_priorities() {
    paused(async {
        let mut engine = TestEngine::new();
        for _ in 0..3 {
            engine.add_node(1).await;
        }
        engine.start("old", spec(Batch, 3)).await;
        for (job, priority) in [("a", 10), ("b", 90), ("c", 50), ("d", 70), ("e", 60)] {
            let mut spec = JobSpec { priority, ..spec(Batch, 1) };
            // This one waits in another queue.
            if job == "c" {
                spec.datacenters = vec!["dc1".into()];
            }
            register(&mut engine, job, spec).await;
        }
        let ends =
            engine.active("old").iter().map(|alloc| report(alloc, ClientStatus::Complete, None)).collect();
        engine.context.store.submit_all(ends).await.unwrap();
        advance(SETTLE).await;
        assert_eq!(running(&engine, &["a", "b", "c", "d", "e"]), ["b", "d", "e"]);
    });
}

#[test]
fn the_rest_of_a_queue_is_woken_only_if_its_head_leaves_capacity() {
    let mut cluster = Cluster::default();
    for job in ["a", "b", "c"] {
        cluster.register(job, spec(Batch, 1));
    }
    let node = cluster.ids.fresh();
    cluster.just_apply(&registration(node, profile("new", 1)));
    let waiting = cluster.state.waiting_jobs().clone();
    let mut draft = cluster.draft();
    assert_eq!(
        draft.offer_capacity(&waiting, |_, _| true, node),
        Offer { jobs: vec![key("a")], has_more: true }
    );
    assert_eq!(all_that_may_fit(&draft.state, &waiting, |_, _| true, node), ["a", "b", "c"].map(key));
    plan_job(&mut draft, &key("a")).unwrap();
    assert_eq!(all_that_may_fit(&draft.state, &waiting, |_, _| true, node), []);
}

#[test]
fn a_value_that_a_node_gives_up_wakes_the_job_that_waits_for_it() {
    paused(async {
        let mut engine = TestEngine::new();
        let in_rack = |node: &str, rack: &str| {
            let meta = [("rack".to_owned(), rack.to_owned())].into();
            registration(NodeId::named(node), Profile { meta, ..profile(node, 1) })
        };
        engine.run(in_rack("first", "r1")).await;
        let rule = Constraint::new("${meta.rack}", Operator::DistinctProperty, "");
        register(&mut engine, "web", service(2, |group| group.constraints.push(rule))).await;
        engine.run(in_rack("second", "r1")).await;
        assert_eq!(engine.active("web").len(), 1);
        engine.run(in_rack("first", "r2")).await;
        advance(SETTLE).await;
        assert_eq!(engine.active("web").len(), 2);
    });
}

#[test]
fn a_blocked_system_job_follows_the_nodes_that_it_waits_for() {
    paused(async {
        let mut engine = TestEngine::new();
        let full = engine.add_node(1).await;
        engine.start("old", spec(Batch, 1)).await;
        let small = engine.add_node(0).await;
        register(&mut engine, "logs", spec(System, 1)).await;
        let waits_for = |engine: &TestEngine| {
            let state = engine.state();
            let failure = &state.blocked_eval(&key("logs"))?.unplaced["main"];
            assert_eq!(failure.allocs as usize, failure.nodes.len());
            Some(failure.nodes.clone())
        };
        engine.add_node(1).await;
        advance(SETTLE).await;
        assert_eq!(waits_for(&engine), Some(vec![full.min(small), full.max(small)]));
        engine.run(report(&engine.active("old")[0], ClientStatus::Complete, None)).await;
        advance(SETTLE).await;
        assert_eq!((waits_for(&engine), engine.active("logs").len()), (Some(vec![small]), 2));
        engine.run(NodeCommand::SetEligibility { node: small, eligible: false }).await;
        advance(SETTLE).await;
        assert_eq!(waits_for(&engine), None);
    });
}

#[test]
fn a_system_job_that_its_own_old_allocations_shut_out_starts_once_they_have_ended() {
    paused(async {
        let mut engine = TestEngine::new();
        engine.add_node(9).await;
        engine.add_node(9).await;
        let mut job = spec(System, 1);
        job.constraints.push(Constraint::new("", Operator::DistinctHosts, ""));
        engine.start("logs", job.clone()).await;
        let old = engine.active("logs");
        engine.run(JobCommand::Stop { job: key("logs"), purge: false, skip_shutdown_delay: false }).await;
        register(&mut engine, "logs", job).await;
        assert_eq!(engine.active("logs").len(), 0);
        engine.run(report(&old[0], ClientStatus::Complete, None)).await;
        advance(SETTLE).await;
        assert_eq!(engine.active("logs").len(), 1);
    });
}

#[test]
fn a_job_whose_drain_was_cancelled_takes_no_offer_from_those_behind_it() {
    paused(async {
        let mut engine = TestEngine::new();
        let mut nodes = Vec::new();
        for (job, priority) in [("a", 90), ("b", 70), ("c", 10)] {
            nodes.push(engine.add_node(1).await);
            let mut spec = JobSpec { priority, ..spec(Service, 1) };
            if job == "c" {
                spec.datacenters = vec!["dc1".into()];
            }
            engine.start(job, spec).await;
        }
        for node in &nodes {
            engine.run(drain(*node, Deadline::Never)).await;
        }
        let cancel =
            DrainCommand::Cancel { node: nodes[0], mark_eligible: false, meta: Labels::new(), by: None };
        engine.run(cancel).await;
        let new = engine.add_node(1).await;
        advance(SETTLE).await;
        assert_eq!(engine.active("b")[0].node, new);
    });
}
