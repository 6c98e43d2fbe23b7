//! The claims of nodes that are lost.

use crate::prelude::*;

fn self_fencing(group: &mut Group) {
    group.disconnect.stop_on_client_after = Some(secs(55));
}

#[test]
fn the_policy_decides_when_a_lost_nodes_claim_is_freed() {
    use Release::*;
    let detach =
        |node| Command::Volume(VolumeCommand::Detach { at: data_on(node), audit: AuditInfo::default() });
    // The policy, whether a detach fences, the plugin's answer if it attaches, and whether the claim is free:
    // by itself, after the operator's detach, after a fence.
    let cases = [
        (Fenced, true, Some(Code::Ok), [true, true, true]),
        (Fenced, true, Some(Code::NotFound), [false, false, true]),
        (Fenced, false, Some(Code::Ok), [false, true, true]),
        (Fenced, true, None, [false, true, true]),
        (Always, false, Some(Code::Internal), [true, true, true]),
        (Always, true, None, [true, true, true]),
        (Manual, true, Some(Code::Ok), [false, true, true]),
        (Manual, true, Some(Code::Internal), [false, false, true]),
    ];
    for (release, detach_fences, answer, expected) in cases {
        let Db { mut cluster, old, .. } = db(&[Attach][..usize::from(answer.is_some())], |_| {});
        cluster.rules.release = release;
        cluster.rules.detach_fences = detach_fences;
        let is_free = [silent(old), detach(old), fence(old)].map(|command| {
            cluster.run(command);
            cluster.pass(HOUR);
            if cluster.due().is_some() {
                assert_eq!(cluster.call(answer.unwrap()), (Unpublish, old));
            }
            cluster.holders("data").is_empty()
        });
        assert_eq!(is_free, expected, "{release:?}, {detach_fences}, {answer:?}");
    }
}

#[test]
fn nothing_is_detached_before_its_time() {
    let Db { mut cluster, old, .. } = db(&[Attach], |_| {});
    cluster.rules.after = secs(60);
    cluster.run(NodeCommand::MissedHeartbeat { node: old, brake: true });
    cluster.pass(HOUR);
    assert_eq!((cluster.due(), cluster.blocker_on(old)), (None, Some(ClaimBlocker::Brake)));
    cluster.run(NodeCommand::LiftBrake { node: old });
    cluster.pass(secs(60) - NANO);
    assert_eq!(
        (cluster.due(), cluster.blocker_on(old)),
        (None, Some(ClaimBlocker::ReleaseDelay { until: cluster.now + NANO }))
    );
    cluster.pass(NANO);
    assert_eq!(cluster.serve_calls(), [(Unpublish, old)]);
}

#[test]
fn an_alloc_that_is_not_given_up_keeps_its_volume() {
    for (lost_after, replace) in [(Some(HOUR), true), (None, false)] {
        let Db { mut cluster, old, .. } = db(&[Attach], |group| {
            group.disconnect.lost_after = lost_after;
            group.disconnect.replace = replace;
        });
        cluster.run(silent(old));
        cluster.pass(HOUR - NANO);
        assert_eq!((cluster.due(), cluster.blocker_on(old)), (None, Some(ClaimBlocker::Disconnected)));
        cluster.pass(NANO);
        assert_eq!(cluster.serve_calls().len(), usize::from(lost_after.is_some()));
    }
}

#[test]
fn a_node_that_is_purged_alive_has_time_to_register_again() {
    for returns in [true, false] {
        let Db { mut cluster, old, .. } = db(&[Attach], |_| {});
        let profile = Profile::clone(&cluster.node(old).profile);
        cluster.run(NodeCommand::Purge { node: old });
        cluster.pass(cluster.rules.purge_wait - NANO);
        assert_eq!(cluster.due(), None);
        returns.then(|| cluster.run(registration(old, profile)));
        cluster.pass(NANO);
        assert_eq!(cluster.serve_calls().len(), usize::from(!returns));
    }
}

#[test]
fn a_purged_node_can_still_be_declared_off() {
    let Db { mut cluster, old, .. } = db(&[], self_fencing);
    cluster.run(silent(old));
    cluster.run(NodeCommand::Purge { node: old });
    assert!(cluster.active("db").is_empty());
    cluster.run(fence(old));
    cluster.mount(&cluster.active("db")[0], "data");
}

#[test]
fn the_controller_may_confirm_a_detach_that_failed() {
    let cases = [
        (None, false),
        (Some(vec!["ext-node-1".to_owned()]), false),
        (Some(vec!["elsewhere".to_owned()]), true),
    ];
    for (published_on, is_freed) in cases {
        let Db { mut cluster, old, .. } = db(&[Attach, Capability::Locate], |_| {});
        cluster.run(silent(old));
        cluster.call(Code::NotFound);
        let locate = cluster.issue();
        assert_eq!(locate.1.kind, Locate);
        cluster.answer(locate, Answer { published_on, ..Answer::default() });
        assert_eq!((cluster.holders("data").is_empty(), cluster.due()), (is_freed, None));
    }
}

#[test]
fn self_fencing_frees_the_claim_but_the_next_node_waits_for_the_detach() {
    let Db { mut cluster, old, spare, .. } = db(&[Attach], self_fencing);
    cluster.run(silent(old));
    cluster.call(Code::Unavailable);
    cluster.pass(secs(60) - NANO);
    assert_eq!(cluster.holders("data").len(), 1);
    cluster.pass(NANO);
    let next = cluster.active("db").remove(0);
    cluster.run(claim(&next, "data"));
    assert_eq!(cluster.call(Code::Unavailable), (Unpublish, old));
    assert_eq!(
        (cluster.due(), cluster.blocker_on(spare)),
        (None, Some(ClaimBlocker::DetachPendingElsewhere(data_on(old))))
    );
    let wait = cluster.wait_of(&next).unwrap();
    let Wait::Volume { cause, .. } = &wait else { panic!("{wait:?}") };
    let ClaimBlocker::Failed { failure, .. } = &cause.blocker else { panic!("{wait:?}") };
    assert_eq!(&*cause.node_name, "node-1");
    assert_eq!((failure.kind, failure.count, failure.code), (Unpublish, 2, Code::Unavailable));
    cluster.pass(secs(2));
    assert_eq!(cluster.serve_calls(), [(Unpublish, old), (Publish, spare)]);
}

#[test]
fn a_node_that_returns_in_mid_release_must_unmount_after_all() {
    // The second time, the claim has been freed and only the detach is left.
    for away in [secs(1), secs(60)] {
        let Db { mut cluster, old, writer, .. } = db(&[Attach], self_fencing);
        cluster.run(silent(old));
        cluster.call(Code::Unavailable);
        cluster.pass(away);
        cluster.run(NodeCommand::Heartbeat { node: old });
        cluster.pass(HOUR);
        assert_eq!(
            (cluster.due(), cluster.blocker_on(old)),
            (None, Some(ClaimBlocker::Stopping)),
            "being lost is no report"
        );
        cluster.report(&writer, Complete, None);
        assert_eq!(cluster.serve_calls(), [(Unmount(writer.id), old), (Unpublish, old)]);
    }
}

#[test]
fn a_node_that_returns_gets_no_volume_back_while_its_lost_alloc_may_run() {
    let Db { mut cluster, old, spare, writer, .. } = db(&[Attach], |_| {});
    cluster.run(NodeCommand::SetEligibility { node: spare, eligible: false });
    cluster.run(silent(old));
    cluster.serve_calls();
    cluster.run(NodeCommand::Heartbeat { node: old });
    let next = cluster.active("db").remove(0);
    assert_eq!(cluster.admission(&next, "data"), Admission::Denied(ClaimConflict::StaleAlloc(writer.id)));
    cluster.report(&writer, Complete, None);
    cluster.mount(&next, "data");
}

#[test]
fn a_fence_does_not_outlast_the_machines_return() {
    let Db { mut cluster, old, spare, writer, .. } = db(&[], |_| {});
    cluster.run(NodeCommand::SetEligibility { node: spare, eligible: false });
    cluster.run(fence(old));
    assert_eq!(cluster.holders("data"), []);
    cluster.run(NodeCommand::Heartbeat { node: old });
    cluster.report(&writer, Complete, None);
    let second = cluster.active("db").remove(0);
    cluster.mount(&second, "data");
    cluster.run(silent(old));
    cluster.pass(HOUR);
    assert_eq!(
        (cluster.holders("data"), cluster.blocker_on(old)),
        (vec![second.id], Some(ClaimBlocker::Unfenced { until: None }))
    );
}

#[test]
fn a_forced_release_lets_the_next_node_in_and_leaves_the_detach_pending() {
    let Db { mut cluster, old, spare, .. } = db(&[Attach], |_| {});
    cluster.run(silent(old));
    cluster.call(Code::Internal);
    cluster.run(force(old));
    assert_eq!(cluster.call(Code::Internal), (Unpublish, old));
    cluster.mount(&cluster.active("db")[0], "data");
    assert!(matches!(
        cluster.blocker_on(old),
        Some(ClaimBlocker::Failed { failure: Failure { count: 2, .. }, .. })
    ));
    let event = &cluster.state.volume(&volume("data")).unwrap().events[0];
    assert!(
        event.what.contains("by force on node-1: db.main[0]")
            && (&*event.by, &*event.reason) == ("ops", "stuck")
    );
    assert!(matches!(cluster.events(old).last(), Some(NodeEventKind::ClaimOverridden { .. })));
    cluster.pass(secs(2));
    assert_eq!(cluster.serve_calls(), [(Unpublish, old)]);
    assert_eq!(
        cluster.state.attachments().map(|attachment| attachment.site.node).collect::<Vec<_>>(),
        [spare]
    );
}

#[test]
fn a_pending_detach_is_dropped_when_that_node_claims_the_volume_again() {
    let Db { mut cluster, old, spare, writer, .. } = db(&[Attach], |_| {});
    cluster.run(NodeCommand::SetEligibility { node: spare, eligible: false });
    cluster.run(force(old));
    assert!(cluster.current(&writer).desired.stop.is_some(), "a writer whose claim is taken must stop");
    cluster.call(Code::Internal);
    cluster.finish_stopping();
    cluster.run(claim(&cluster.active("db")[0], "data"));
    assert_eq!(cluster.serve_calls(), [(Publish, old)]);
    cluster.pass(HOUR);
    assert_eq!(cluster.due(), None);
}

/// The machine of `old` registers as a new node.
fn register_same_machine(cluster: &mut Cluster, old: NodeId, boot: &str) -> NodeId {
    let plugins = cluster.node(old).profile.plugins.clone();
    cluster.add_node_with(4, |profile| {
        profile.plugins = plugins;
        profile.attributes = labels(&[("unique.boot_id", boot)]);
    })
}

#[test]
fn a_machine_under_a_new_id_gets_its_disk_back_only_if_its_old_alloc_cannot_run() {
    for (boot, needs_fence) in [("first", true), ("second", false)] {
        let Db { mut cluster, old, spare, .. } = db(&[Attach], |_| {});
        let attributes = labels(&[("unique.boot_id", "first")]);
        cluster.run(registration(old, Profile { attributes, ..Profile::clone(&cluster.node(old).profile) }));
        cluster.run(NodeCommand::Purge { node: spare });
        let new = register_same_machine(&mut cluster, old, boot);
        cluster.run(silent(old));
        cluster.serve_calls();
        assert_eq!(cluster.active_on(new), usize::from(!needs_fence));
        cluster.run(fence(old));
        cluster.mount(&cluster.active("db")[0], "data");
    }
}

#[test]
fn a_detach_for_a_machines_old_id_never_takes_the_disk_from_its_new_one() {
    let Db { mut cluster, old, spare, writer, .. } = db(&[Attach], writes_as(Access::MultiNodeMultiWriter));
    cluster.run(NodeCommand::Purge { node: spare });
    let new = register_same_machine(&mut cluster, old, "second");
    cluster.run(silent(old));
    let next = cluster.active("db").remove(0);
    assert_eq!(
        cluster.admission(&next, "data"),
        Admission::Denied(ClaimConflict::Held { node: old, alloc: writer.id })
    );
    cluster.call(Code::Internal);
    cluster.run(force(old));
    cluster.run(claim(&next, "data"));
    cluster.pass(HOUR);
    assert_eq!(cluster.serve_calls(), [(Publish, new)]);
}
