//! An attach that fails may land all the same.

use crate::prelude::*;

/// The database has left `old`, and its replacement has claimed the volume on `spare`.
fn about_to_attach() -> Db {
    let mut db = db(&[Attach], |_| {});
    db.cluster.run(drain(db.old, Deadline::Never));
    db.cluster.finish_stopping();
    db.cluster.serve_calls();
    db.cluster.run(claim(&db.cluster.active("db")[0], "data"));
    db
}

#[test]
fn only_a_refusal_ends_the_doubt_at_once() {
    use Code::*;
    let in_doubt = [Cancelled, Unknown, DeadlineExceeded, Aborted, Internal, Unavailable, DataLoss];
    for (_, code) in Code::SPELLINGS.into_iter().filter(|(_, code)| *code != Ok) {
        let Db { mut cluster, spare, .. } = about_to_attach();
        cluster.call(code);
        cluster.run(stop_job("db"));
        if in_doubt.contains(&code) {
            cluster.pass(cluster.rules.call_timeout - NANO);
            assert_eq!((cluster.due(), cluster.holders("data").len()), (None, 1), "{code}");
            cluster.pass(NANO);
        }
        assert_eq!(cluster.serve_calls(), [(Unpublish, spare)], "{code}");
    }
}

#[test]
fn a_later_success_and_a_call_that_was_never_sent_leave_no_doubt() {
    let Db { mut cluster, spare, .. } = about_to_attach();
    for _ in 0..20 {
        cluster.call(Code::Internal);
        cluster.run(VolumeCommand::RetryCalls);
    }
    assert_eq!(cluster.state.attachment(&volume("data"), spare).unwrap().calls.len(), 1);
    cluster.call(Code::Ok);
    cluster.run(stop_job("db"));
    cluster.finish_stopping();
    assert_eq!(cluster.serve_calls().last(), Some(&(Unpublish, spare)));

    let Db { mut cluster, spare, .. } = about_to_attach();
    let call = cluster.issue();
    cluster.answer(call, Answer::not_sent("nobody fetched it"));
    cluster.run(stop_job("db"));
    assert_eq!(cluster.serve_calls(), [(Unpublish, spare)]);
}

#[test]
fn an_attach_that_lands_after_its_detach_is_undone_when_the_next_node_gets_internal() {
    let Db { mut cluster, old, spare, .. } = about_to_attach();
    cluster.call(Code::Internal);
    cluster.run(cancel(old));
    cluster.run(drain(spare, Deadline::Now));
    cluster.finish_stopping();
    cluster.pass(cluster.rules.call_timeout);
    assert_eq!(cluster.serve_calls(), [(Unpublish, spare)]);

    cluster.run(claim(&cluster.active("db")[0], "data"));
    assert_eq!(cluster.call(Code::Internal), (Publish, old));
    cluster.run(VolumeCommand::RetryCalls);
    assert_eq!(cluster.serve_calls(), [(Unpublish, spare), (Publish, old)]);
}

#[test]
fn a_detach_that_is_refused_for_lack_of_a_controller_frees_nothing_later() {
    let Db { mut cluster, controller, old, writer, .. } = db(&[Attach], |_| {});
    cluster.rules.release = Release::Manual;
    cluster.run(silent(old));
    cluster.run(silent(controller));
    let refusal = cluster
        .try_apply(&Command::Volume(VolumeCommand::Detach { at: data_on(old), audit: AuditInfo::default() }));
    assert!(refusal.unwrap_err().to_string().contains("no healthy controller"));
    cluster.run(NodeCommand::Heartbeat { node: controller });
    assert_eq!((cluster.due(), cluster.holders("data")), (None, vec![writer.id]));
}
