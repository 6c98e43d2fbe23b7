//! Each change wakes the actor that must act on it, with no polling.

use crate::rig::*;

#[test]
fn a_drain_runs_to_its_end_and_then_everything_sleeps() {
    paused(async {
        let mut rig = Rig::new();
        let old = rig.add_node(9).await;
        rig.start("web", spec(Service, 4)).await;
        rig.start("logs", spec(System, 1)).await;
        rig.run(drain(old, Deadline::Never)).await;
        assert_eq!(
            rig.state().allocs(..).filter(|alloc| alloc.desired.stop.is_some()).count(),
            0,
            "there is no room yet"
        );
        let new = rig.add_node(9).await;
        rig.obey().await;
        assert_eq!(rig.state().node(old).unwrap().last_drain.as_ref().unwrap().status, DrainStatus::Complete);
        assert_eq!(rig.state().assigned_to(new).count(), 5);
        let passes = || {
            [ActorKind::DrainWatcher, ActorKind::JobWatcher, ActorKind::Scheduler]
                .map(|role| rig.actor(role).passes)
        };
        let before = passes();
        pass(HOUR).await;
        assert_eq!(passes(), before);
    });
}

#[test]
fn a_deadline_acts_on_time_even_across_a_restart() {
    paused(async {
        let mut rig = Rig::new();
        let node = rig.add_node(1).await;
        rig.start("report", spec(Batch, 1)).await;
        rig.run(drain(node, Deadline::After(secs(60)))).await;
        pass(secs(30)).await;
        let rig = rig.restart();
        pass(secs(30) - 2 * MS).await;
        assert_eq!(rig.active("report").len(), 1);
        pass(2 * MS).await;
        assert_eq!(rig.active("report").len(), 0);
    });
}

#[test]
fn a_reschedule_delay_ends_by_itself() {
    paused(async {
        let mut rig = Rig::new();
        rig.add_node(1).await;
        rig.start("web", spec(Service, 1)).await;
        rig.run(report(&rig.active("web")[0], ClientStatus::Failed, None)).await;
        pass(secs(30) - 2 * MS).await;
        assert_eq!(rig.active("web").len(), 0);
        pass(2 * MS).await;
        assert_eq!(rig.active("web").len(), 1);
    });
}

#[test]
fn new_room_goes_to_the_blocked_job_of_highest_priority() {
    paused(async {
        let mut rig = Rig::new();
        for (job, priority) in [("a", 10), ("b", 90), ("c", 50)] {
            rig.register(job, JobSpec { priority, ..spec(Service, 1) }).await;
        }
        rig.add_node(1).await;
        assert_eq!(["a", "b", "c"].map(|job| rig.active(job).len()), [0, 1, 0]);
    });
}

#[test]
fn the_limiter_turns_a_storm_into_batches() {
    paused(async {
        let mut settings = Rig::patient();
        (settings.limiter.passes_per_second, settings.limiter.burst) =
            (2.try_into().unwrap(), 1.try_into().unwrap());
        let mut rig = Rig::with(settings, Arc::new(Spread));
        rig.add_node(200).await;
        pass(secs(1)).await;
        let before = rig.actor(ActorKind::Scheduler).passes;
        for job in 0..200 {
            rig.register(&format!("job-{job}"), spec(Service, 1)).await;
        }
        assert_eq!(rig.state().allocs(..).count(), 1, "an idle engine acts at once");
        pass(secs(1)).await;
        assert_eq!(
            (rig.state().allocs(..).count(), rig.actor(ActorKind::Scheduler).passes - before),
            (200, 2)
        );
    });
}

#[test]
fn a_job_larger_than_a_pass_is_placed_over_several() {
    paused(async {
        let mut settings = Rig::patient();
        settings.limiter.changes_per_pass = 7.try_into().unwrap();
        let mut rig = Rig::with(settings, Arc::new(Spread));
        rig.add_node(50).await;
        rig.register("web", spec(Service, 50)).await;
        let commits: std::collections::BTreeSet<Index> =
            rig.active("web").iter().map(|alloc| alloc.create_index).collect();
        assert_eq!((rig.active("web").len(), commits.len()), (50, 8));
        assert_eq!(rig.state().pending_evals(&key("web")).count(), 0);
    });
}

#[test]
fn the_collector_works_at_its_interval_in_batches_and_a_reload_retunes_it() {
    paused(async {
        let mut settings = Rig::patient();
        settings.gc.batch_size = 2.try_into().unwrap();
        let mut rig = Rig::with(settings.clone(), Arc::new(Spread));
        rig.add_node(9).await;
        rig.start("web", spec(Service, 5)).await;
        rig.start("web", spec(Service, 0)).await;
        pass(HOUR - secs(1)).await;
        let before = (rig.state().records().count(), rig.disk.commits.load(SeqCst));
        assert_eq!(rig.state().allocs(..).count(), 5);
        pass(secs(302)).await;
        // Five allocations, two evaluations and the older deployment.
        assert_eq!(before.0 - rig.state().records().count(), 8);
        assert!(rig.disk.commits.load(SeqCst) - before.1 >= 4, "seven records of one kind, two at a time");

        rig.run(JobCommand::Stop { job: key("web"), purge: false, skip_shutdown_delay: false }).await;
        (settings.gc.job_threshold, settings.gc.job_interval) = (secs(10), secs(1));
        rig.context.retune(settings);
        pass(secs(11)).await;
        assert!(rig.state().job(&key("web")).is_none());
    });
}

#[test]
fn a_deployment_fails_on_time_even_across_a_restart() {
    paused(async {
        let rig = Rig::new();
        rig.register("web", spec(Service, 1)).await;
        let rig = rig.restart();
        for (time, is_running) in [(secs(599), true), (secs(1), false)] {
            pass(time).await;
            assert_eq!(rig.state().running_deployment(&key("web")).is_some(), is_running);
        }
    });
}

#[test]
fn waking_an_actor_as_its_timer_rings_leaves_one_timer() {
    paused(async {
        let rig = Rig::new();
        let idle_passes = async || {
            let before = rig.actor(ActorKind::Liveness).passes;
            pass(secs(100)).await;
            rig.actor(ActorKind::Liveness).passes - before
        };
        let at_first = idle_passes().await;
        for _ in 0..50 {
            tokio::time::sleep(secs(1)).await;
            rig.context.retune(Settings::clone(&rig.context.settings()));
        }
        assert!(idle_passes().await <= at_first + 2);
    });
}

#[test]
fn a_system_job_stops_waiting_for_room_on_a_node_that_takes_no_more_work() {
    paused(async {
        let mut rig = Rig::new();
        let full = rig.add_node(1).await;
        rig.start("web", spec(Service, 1)).await;
        rig.start("logs", spec(System, 1)).await;
        assert!(rig.state().blocked_eval(&key("logs")).is_some());
        rig.run(NodeCommand::SetEligibility { node: full, eligible: false }).await;
        assert_eq!(rig.state().blocked_eval(&key("logs")), None);
    });
}

#[test]
fn an_update_stops_waiting_for_room_once_its_rollout_has_failed() {
    paused(async {
        let mut rig = Rig::new();
        rig.add_node(1).await;
        rig.start("web", spec(Service, 1)).await;
        rig.register("web", service(1, |group| group.tasks[0].resources = SLOT.plus(SLOT))).await;
        assert!(rig.state().blocked_eval(&key("web")).is_some());
        let deployment = rig.state().running_deployment(&key("web")).unwrap().id;
        rig.run(JobCommand::FailDeployment { deployment }).await;
        assert_eq!(rig.state().blocked_eval(&key("web")), None);
    });
}

#[test]
fn an_update_stops_waiting_for_room_once_it_has_lost_its_budget() {
    for is_braked in [false, true] {
        paused(async {
            let mut rig = Rig::new();
            let small = rig.add_node(1).await;
            rig.start("web", spec(Service, 1)).await;
            let other = rig.add_node(if is_braked { 1 } else { 2 }).await;
            rig.start("web", spec(Service, 2)).await;
            // The copy on the small node finds no room. Then the other one is updated, or its node is braked.
            rig.register("web", service(2, |group| group.tasks[0].resources = SLOT.plus(SLOT))).await;
            if is_braked {
                assert!(rig.state().blocked_eval(&key("web")).is_some());
                rig.run(NodeCommand::MissedHeartbeat { node: other, brake: true }).await;
            }
            assert_eq!(rig.state().assigned_to(small).count(), 1);
            assert_eq!(rig.state().blocked_eval(&key("web")), None, "braked: {is_braked}");
        });
    }
}
