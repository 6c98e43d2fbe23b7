//! Each change wakes the actor that must act on it, with no polling.

use crate::test_engine::*;

#[test]
fn a_drain_runs_to_its_end_and_then_everything_sleeps() {
    paused(async {
        let mut engine = TestEngine::new();
        let old = engine.add_node(9).await;
        engine.start("web", spec(Service, 4)).await;
        engine.start("logs", spec(System, 1)).await;
        engine.run(drain(old, Deadline::Never)).await;
        assert_eq!(
            engine.state().allocs(..).filter(|alloc| alloc.desired.stop.is_some()).count(),
            0,
            "there is no capacity yet"
        );
        let new = engine.add_node(9).await;
        engine.sync_nodes().await;
        assert_eq!(
            engine.state().node(old).unwrap().last_drain.as_ref().unwrap().status,
            DrainStatus::Complete
        );
        assert_eq!(engine.state().assigned_to(new).count(), 5);
        let passes = || {
            [watchers::node_drain::NAME, watchers::job::NAME, watchers::scheduler::NAME]
                .map(|actor| engine.actor(actor).passes)
        };
        let before = passes();
        advance(HOUR).await;
        assert_eq!(passes(), before);
    });
}

#[test]
fn a_deadline_acts_on_time_even_across_a_restart() {
    paused(async {
        let mut engine = TestEngine::new();
        let node = engine.add_node(1).await;
        engine.start("report", spec(Batch, 1)).await;
        engine.run(drain(node, Deadline::After(secs(60)))).await;
        advance(secs(30)).await;
        let engine = engine.restart();
        advance(secs(30) - 2 * MS).await;
        assert_eq!(engine.active("report").len(), 1);
        advance(2 * MS).await;
        assert_eq!(engine.active("report").len(), 0);
    });
}

#[test]
fn a_reschedule_delay_ends_by_itself() {
    paused(async {
        let mut engine = TestEngine::new();
        engine.add_node(1).await;
        engine.start("web", spec(Service, 1)).await;
        engine.run(report(&engine.active("web")[0], ClientStatus::Failed, None)).await;
        advance(secs(30) - 2 * MS).await;
        assert_eq!(engine.active("web").len(), 0);
        advance(2 * MS).await;
        assert_eq!(engine.active("web").len(), 1);
    });
}

#[test]
fn new_capacity_goes_to_the_blocked_job_of_highest_priority() {
    paused(async {
        let mut engine = TestEngine::new();
        for (job, priority) in [("a", 10), ("b", 90), ("c", 50)] {
            engine.register(job, JobSpec { priority, ..spec(Service, 1) }).await;
        }
        engine.add_node(1).await;
        assert_eq!(["a", "b", "c"].map(|job| engine.active(job).len()), [0, 1, 0]);
    });
}

#[test]
fn the_limiter_turns_a_storm_into_batches() {
    paused(async {
        let mut settings = TestEngine::without_heartbeats();
        settings.limiter.passes_per_second = 2.try_into().unwrap();
        settings.limiter.changes_per_pass = 200.try_into().unwrap();
        settings.limiter.burst = 1.try_into().unwrap();
        let mut engine = TestEngine::with(settings, Arc::new(Spread));
        engine.add_node(200).await;
        advance(secs(1)).await;
        let before = engine.actor(watchers::scheduler::NAME).passes;
        for job in 0..200 {
            engine.register(&format!("job-{job}"), spec(Service, 1)).await;
        }
        assert_eq!(engine.state().allocs(..).count(), 1, "an idle engine acts at once");
        advance(secs(1)).await;
        assert_eq!(
            (engine.state().allocs(..).count(), engine.actor(watchers::scheduler::NAME).passes - before),
            (200, 2)
        );
    });
}

#[test]
fn a_job_larger_than_a_pass_is_placed_over_several() {
    paused(async {
        let mut settings = TestEngine::without_heartbeats();
        settings.limiter.changes_per_pass = 7.try_into().unwrap();
        let mut engine = TestEngine::with(settings, Arc::new(Spread));
        engine.add_node(50).await;
        engine.register("web", spec(Service, 50)).await;
        let commits: std::collections::BTreeSet<Index> =
            engine.active("web").iter().map(|alloc| alloc.create_index).collect();
        assert_eq!((engine.active("web").len(), commits.len()), (50, 8));
        assert_eq!(engine.state().pending_evals(&key("web")).count(), 0);
    });
}

#[test]
fn the_collector_works_at_its_interval_in_batches_and_a_reload_retunes_it() {
    paused(async {
        let mut settings = TestEngine::without_heartbeats();
        settings.gc.batch_size = 2.try_into().unwrap();
        let mut engine = TestEngine::with(settings.clone(), Arc::new(Spread));
        engine.add_node(9).await;
        engine.start("web", spec(Service, 5)).await;
        engine.start("web", spec(Service, 0)).await;
        advance(HOUR - secs(1)).await;
        let before = (engine.state().records().count(), engine.disk.commits.load(SeqCst));
        assert_eq!(engine.state().allocs(..).count(), 5);
        advance(secs(302)).await;
        // Five allocations, two evaluations and the older deployment.
        assert_eq!(before.0 - engine.state().records().count(), 8);
        assert!(engine.disk.commits.load(SeqCst) - before.1 >= 4, "seven records of one kind, two at a time");

        engine.run(JobCommand::Stop { job: key("web"), purge: false, skip_shutdown_delay: false }).await;
        settings.gc.job_threshold = secs(10);
        settings.gc.job_interval = secs(1);
        engine.context.apply_settings(settings);
        advance(secs(11)).await;
        assert!(engine.state().job(&key("web")).is_none());
    });
}

#[test]
fn a_deployment_fails_on_time_even_across_a_restart() {
    paused(async {
        let engine = TestEngine::new();
        engine.register("web", spec(Service, 1)).await;
        let engine = engine.restart();
        for (time, is_running) in [(secs(599), true), (secs(1), false)] {
            advance(time).await;
            assert_eq!(engine.state().running_deployment(&key("web")).is_some(), is_running);
        }
    });
}

#[test]
fn waking_an_actor_as_its_timer_fires_leaves_one_timer() {
    paused(async {
        let engine = TestEngine::new();
        let idle_passes = async || {
            let before = engine.actor(watchers::liveness::NAME).passes;
            advance(secs(100)).await;
            engine.actor(watchers::liveness::NAME).passes - before
        };
        let at_first = idle_passes().await;
        for _ in 0..50 {
            tokio::time::sleep(secs(1)).await;
            engine.context.apply_settings(Settings::clone(&engine.context.settings()));
        }
        assert!(idle_passes().await <= at_first + 2);
    });
}

#[test]
fn a_system_job_stops_waiting_for_capacity_on_a_node_that_takes_no_more_work() {
    paused(async {
        let mut engine = TestEngine::new();
        let full = engine.add_node(1).await;
        engine.start("web", spec(Service, 1)).await;
        engine.start("logs", spec(System, 1)).await;
        assert!(engine.state().blocked_eval(&key("logs")).is_some());
        engine.run(NodeCommand::SetEligibility { node: full, eligible: false }).await;
        assert_eq!(engine.state().blocked_eval(&key("logs")), None);
    });
}

#[test]
fn an_update_stops_waiting_for_capacity_once_its_rollout_has_failed() {
    paused(async {
        let mut engine = TestEngine::new();
        engine.add_node(1).await;
        engine.start("web", spec(Service, 1)).await;
        engine
            .register(
                "web",
                service(1, |group| group.tasks[0].resources = ALLOC_RESOURCES.plus(ALLOC_RESOURCES)),
            )
            .await;
        assert!(engine.state().blocked_eval(&key("web")).is_some());
        let deployment = engine.state().running_deployment(&key("web")).unwrap().id;
        engine.run(JobCommand::FailDeployment { deployment }).await;
        assert_eq!(engine.state().blocked_eval(&key("web")), None);
    });
}

#[test]
fn an_update_stops_waiting_for_capacity_once_it_has_lost_its_budget() {
    for is_braked in [false, true] {
        paused(async {
            let mut engine = TestEngine::new();
            let small = engine.add_node(1).await;
            engine.start("web", spec(Service, 1)).await;
            let other = engine.add_node(if is_braked { 1 } else { 2 }).await;
            engine.start("web", spec(Service, 2)).await;
            // The allocation on the small node finds no capacity. Then the other one is updated, or its node is braked.
            engine
                .register(
                    "web",
                    service(2, |group| group.tasks[0].resources = ALLOC_RESOURCES.plus(ALLOC_RESOURCES)),
                )
                .await;
            if is_braked {
                assert!(engine.state().blocked_eval(&key("web")).is_some());
                engine.run(NodeCommand::MissedHeartbeat { node: other, brake: true }).await;
            }
            assert_eq!(engine.state().assigned_to(small).count(), 1);
            assert_eq!(engine.state().blocked_eval(&key("web")), None, "braked: {is_braked}");
        });
    }
}
