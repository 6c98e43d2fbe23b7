//! Claims on nodes that stay in touch.

use crate::prelude::*;

#[test]
fn a_release_waits_for_the_nodes_report_and_takes_its_steps_in_order() {
    let Db { mut cluster, old, spare, writer, .. } = db(&[Attach], |_| {});
    assert_eq!((cluster.due(), cluster.blocker_on(old)), (None, Some(ClaimBlocker::InUse)));
    cluster.run(drain(old, Deadline::Never));
    let next = cluster.active("db").remove(0);
    assert_eq!((cluster.due(), cluster.blocker_on(old)), (None, Some(ClaimBlocker::Stopping)));
    assert!(
        cluster
            .try_apply(&claim(&next, "data"))
            .unwrap_err()
            .to_string()
            .contains("volume max claims reached")
    );
    assert_eq!(cluster.wait_of(&next).unwrap().code(), "claim-stopping");

    cluster.finish_stopping();
    assert_eq!(cluster.call(Code::Ok), (Unmount(writer.id), old));
    assert_eq!(
        (cluster.holders("data"), last_drain(&cluster, old)),
        (vec![writer.id], DrainStatus::Draining)
    );
    assert_eq!(cluster.call(Code::Ok), (Unpublish, old));
    assert_eq!((cluster.state.attachments().count(), last_drain(&cluster, old)), (0, DrainStatus::Complete));
    cluster.run(claim(&next, "data"));
    assert_eq!(
        (cluster.admission(&next, "data"), cluster.serve_calls()),
        (Admission::Reserved, vec![(Publish, spare)])
    );
    assert!(cluster.admission(&next, "data") == Admission::Granted && cluster.state.indexes_are_sound());
}

#[test]
fn a_release_goes_on_from_the_stored_records_after_each_step() {
    let Db { mut cluster, old, writer, .. } = db(&[Attach], |_| {});
    cluster.report(&writer, Failed, None);
    for kind in [Unmount(writer.id), Unpublish] {
        cluster.issue();
        cluster.state = State::load(cluster.state.index(), cluster.state.records());
        assert_eq!(cluster.call(Code::Ok), (kind, old), "the unanswered call is repeated at once");
    }
    assert_eq!(cluster.holders("data"), []);
}

#[test]
fn a_claim_needs_neither_its_allocation_nor_its_node_to_be_released() {
    let Db { mut cluster, old, writer, .. } = db(&[Attach], |_| {});
    cluster.run(silent(old));
    let kept = cluster
        .state
        .records()
        .filter(|record| ![Key::Alloc(writer.id), Key::Node(old)].contains(&record.key()));
    cluster.state = State::load(cluster.state.index(), kept.collect::<Vec<_>>());
    assert_eq!(cluster.state.attachment(&volume("data"), old).unwrap().site.external_id, "ext-node-1");
    assert_eq!((cluster.serve_calls(), cluster.holders("data")), (vec![(Unpublish, old)], vec![]));
}

#[test]
fn access_modes_decide_who_may_join() {
    use Access::*;
    // The mode, whether the first and the second only read, and whether the second may join from the same node and another.
    let cases = [
        (SingleNodeWriter, false, false, [false, false]),
        (SingleNodeWriter, false, true, [false, false]),
        (SingleNodeWriter, true, true, [false, false]),
        (SingleNodeWriter, true, false, [false, false]),
        (SingleNodeReader, true, true, [false, false]),
        (MultiNodeReader, true, true, [true, true]),
        (MultiNodeSingleWriter, false, false, [false, false]),
        (MultiNodeSingleWriter, false, true, [true, true]),
        (MultiNodeSingleWriter, true, false, [true, true]),
        (MultiNodeMultiWriter, false, false, [true, true]),
    ];
    for (access, first_reads, second_reads, expected) in cases {
        let joins = ["node-1", "node-2"].map(|node| {
            let mut cluster = Cluster::default();
            cluster.add_controller(&[Attach]);
            cluster.add_storage_node(4);
            cluster.add_storage_node(4);
            cluster.run(register_volume("data", disk("data")));
            for (job, reads, node) in [("first", first_reads, "node-1"), ("second", second_reads, node)] {
                let mut spec = if reads { database(reads_as(access)) } else { database(writes_as(access)) };
                spec.constraints.push(Constraint::new("${node.unique.name}", Operator::Equal, node));
                cluster.register(job, spec);
            }
            cluster.mount(&cluster.active("first")[0], "data");
            cluster.run(claim(&cluster.active("first")[0], "data"));
            assert_eq!(cluster.holders("data").len(), 1, "a repeated claim adds nothing");
            cluster.try_apply(&claim(&cluster.active("second")[0], "data")).is_ok()
        });
        assert_eq!(joins, expected, "{access:?}, {first_reads}, {second_reads}");
    }
}

#[test]
fn the_first_claim_fixes_the_modes_until_the_last_is_freed() {
    let Db { mut cluster, writer, .. } = db(&[Attach], writes_as(Access::MultiNodeMultiWriter));
    cluster.register("other", database(reads_as(Access::MultiNodeReader)));
    assert!(cluster.active("other").is_empty());
    cluster.run(stop_job("db"));
    cluster.report(&writer, Complete, None);
    cluster.serve_calls();
    cluster.mount(&cluster.active("other")[0], "data");
}

#[test]
fn only_the_last_user_on_a_node_detaches() {
    let Db { mut cluster, old, spare, writer, .. } = db(&[Attach], writes_as(Access::MultiNodeMultiWriter));
    cluster.run(NodeCommand::SetEligibility { node: spare, eligible: false });
    cluster.register("other", database(writes_as(Access::MultiNodeMultiWriter)));
    let other = cluster.active("other").remove(0);
    cluster.run(claim(&other, "data"));
    assert_eq!((cluster.due(), cluster.admission(&other, "data")), (None, Admission::Granted));
    cluster.report(&writer, Failed, None);
    assert_eq!(
        (cluster.serve_calls(), cluster.holders("data")),
        (vec![(Unmount(writer.id), old)], vec![other.id])
    );
    cluster.report(&other, Failed, None);
    assert_eq!(cluster.serve_calls(), [(Unmount(other.id), old), (Unpublish, old)]);
}

#[test]
fn a_live_node_that_cannot_unmount_keeps_its_claim_whatever_the_policy() {
    let Db { mut cluster, old, writer, .. } = db(&[Attach], |_| {});
    cluster.rules.release = Release::Always;
    cluster.run(stop_job("db"));
    cluster.finish_stopping();
    for pause in [1, 2, 4, 8, 16, 30, 30] {
        assert_eq!(cluster.call(Code::Internal), (Unmount(writer.id), old));
        cluster.pass(secs(pause) - NANO);
        assert_eq!(cluster.due(), None);
        cluster.pass(NANO);
    }
    cluster.pass(HOUR);
    cluster.call(Code::Internal);
    cluster.run(VolumeCommand::RetryCalls);
    assert_eq!(cluster.serve_calls(), [(Unmount(writer.id), old), (Unpublish, old)]);
}

#[test]
fn each_code_means_what_csi_says_for_that_call() {
    use Code::*;
    let after = |unmount, detach| {
        let Db { mut cluster, writer, .. } = db(&[Attach], |_| {});
        cluster.run(stop_job("db"));
        cluster.report(&writer, Complete, None);
        cluster.call(unmount);
        if cluster.due().is_some() {
            cluster.call(detach);
        }
        cluster.pass(HOUR);
        (cluster.holders("data").len(), cluster.due().map(|(_, kind, _)| kind == Unpublish))
    };
    assert_eq!(after(NotFound, Ok), (0, None), "a mount that is gone is unmounted");
    assert_eq!(after(Aborted, Ok), (1, Some(false)));
    for retried in [NotFound, Aborted, Unavailable, Internal, DeadlineExceeded] {
        assert_eq!(after(Ok, retried), (1, Some(true)), "{retried}");
    }
    for last in [InvalidArgument, PermissionDenied, Unauthenticated, Unimplemented] {
        assert_eq!(after(Ok, last), (1, None), "{last}");
    }
}

#[test]
fn a_final_error_is_tried_again_once_something_has_changed() {
    let new_secrets =
        register_volume("data", VolumeSpec { secrets: Hidden(labels(&[("key", "new")])), ..disk("data") });
    let detach =
        |node| Command::Volume(VolumeCommand::Detach { at: data_on(node), audit: AuditInfo::default() });
    for change in 0..4 {
        let Db { mut cluster, old, .. } = db(&[Attach], |_| {});
        cluster.run(silent(old));
        cluster.call(Code::PermissionDenied);
        assert!(matches!(
            cluster.blocker_on(old),
            Some(ClaimBlocker::Failed { retry: Retry::OnRequest, .. })
        ));
        match change {
            0 => drop(cluster.run(new_secrets.clone())),
            1 => drop(cluster.run(VolumeCommand::RetryCalls)),
            2 => drop(cluster.run(detach(old))),
            _ => assert_ne!(cluster.add_controller(&[Attach]), old),
        }
        assert_eq!(cluster.serve_calls(), [(Unpublish, old)], "change {change}");
    }
}

#[test]
fn a_failure_stays_the_reason_through_every_retry_until_a_call_succeeds() {
    for capabilities in [&[Attach][..], &[Attach, Capability::Locate]] {
        let Db { mut cluster, old, .. } = db(capabilities, |_| {});
        cluster.run(silent(old));
        let shown = |cluster: &Cluster| match cluster.blocker_on(old) {
            Some(ClaimBlocker::Failed { failure, retry }) => (failure.kind, failure.code, retry),
            other => panic!("{capabilities:?}: {other:?}"),
        };
        cluster.call(Code::Internal);
        for _ in 0..4 {
            cluster.pass(HOUR);
            assert_eq!(shown(&cluster), (Unpublish, Code::Internal, Retry::At(cluster.now)));
            let (at, call) = cluster.issue();
            assert_eq!(shown(&cluster), (Unpublish, Code::Internal, Retry::Out { until: call.expires }));
            cluster.answer((at, call), Answer::failed(Code::Internal, ""));
        }
        cluster.pass(HOUR);
        cluster.serve_calls();
        assert_eq!(cluster.blocker_on(old), None);
    }
}

#[test]
fn after_a_failure_the_next_healthy_controller_is_asked() {
    let Db { mut cluster, old, controller, .. } = db(&[Attach], |_| {});
    let mut healthy = [controller, cluster.add_controller(&[Attach])];
    let down = cluster.add_controller(&[Attach]);
    cluster.run(silent(down));
    cluster.run(silent(old));
    healthy.sort();
    for expected in [healthy[0], healthy[1], healthy[0]] {
        assert_eq!(cluster.due().unwrap().2, Some(expected));
        cluster.call(Code::Unavailable);
        cluster.pass(secs(30));
    }
    for node in healthy {
        cluster.run(silent(node));
    }
    assert_eq!(cluster.blocker_on(old), Some(ClaimBlocker::NoController { plugin: PLUGIN.into() }));
}

#[test]
fn a_publish_that_lands_late_is_waited_out_and_then_undone() {
    let Db { mut cluster, old, spare, .. } = db(&[Attach], |_| {});
    cluster.run(drain(old, Deadline::Never));
    cluster.finish_stopping();
    cluster.serve_calls();
    let unlucky = cluster.active("db").remove(0);
    cluster.run(claim(&unlucky, "data"));
    let publish = cluster.issue();
    cluster.answer(publish.clone(), Answer::failed(Code::DeadlineExceeded, ""));
    cluster.run(cancel(old));
    cluster.run(fence(spare));
    cluster.pass(cluster.rules.call_timeout - NANO);
    assert_eq!(
        (cluster.due(), cluster.holders("data")),
        (None, vec![unlucky.id]),
        "not even a fence frees it"
    );
    cluster.pass(NANO);
    assert_eq!((cluster.serve_calls(), cluster.holders("data")), (vec![(Unpublish, spare)], vec![]));
    cluster.answer(publish, Answer::default());
    assert_eq!(cluster.state.attachments().count(), 0, "an answer after the expiry changes nothing");

    // The plugin has carried it out after all, so the provider refuses the next node.
    let next = cluster.active("db").remove(0);
    cluster.run(claim(&next, "data"));
    assert_eq!(cluster.call(Code::FailedPrecondition), (Publish, old));
    cluster.pass(secs(1));
    assert_eq!(cluster.serve_calls(), [(Unpublish, spare), (Publish, old)]);
}

#[test]
fn a_node_is_not_attached_again_while_its_detach_may_still_land() {
    let Db { mut cluster, old, spare, writer, .. } = db(&[Attach], |_| {});
    cluster.run(NodeCommand::SetEligibility { node: spare, eligible: false });
    cluster.run(JobCommand::StopAlloc { alloc: writer.id, skip_shutdown_delay: false });
    cluster.finish_stopping();
    cluster.call(Code::Ok);
    let (_, unanswered) = cluster.issue();
    cluster.call(Code::Ok);
    cluster.run(claim(&cluster.active("db")[0], "data"));
    assert_eq!(
        cluster.blocker_on(old),
        Some(ClaimBlocker::Unanswered { kind: Unpublish, until: unanswered.expires })
    );
    cluster.pass(cluster.rules.call_timeout);
    assert_eq!(cluster.serve_calls(), [(Publish, old)]);
}

#[test]
fn apply_refuses_a_call_that_is_not_due_and_a_claim_that_is_not_the_nodes() {
    let Db { mut cluster, old, spare, controller, writer } = db(&[Attach], |_| {});
    let call = PendingCall::new(CallId::MIN, Unpublish, Some(controller), HOUR, cluster.now);
    let refusals = [
        (
            Command::Volume(VolumeCommand::IssueCall { at: data_on(old), call, rules: cluster.rules }),
            "no detach",
        ),
        (
            Command::Volume(VolumeCommand::Claim { node: spare, alloc: writer.id, volume: "data".into() }),
            "alloc not found",
        ),
        (claim(&writer, "other"), "does not ask for that volume"),
    ];
    for (command, expected) in refusals {
        assert!(cluster.try_apply(&command).unwrap_err().to_string().contains(expected), "{expected}");
    }
    cluster.run(stop_job("db"));
    assert!(
        cluster
            .try_apply(&claim(&writer, "data"))
            .unwrap_err()
            .to_string()
            .contains("no longer meant to run")
    );
}
