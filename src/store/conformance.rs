//! What every back end must do. Each gets the same tests.

use unmoor_actors::{Backend, Memory};
use unmoor_state::{acl::*, liveness::*, model::*, testing::*};

use super::{codec, redb::Redb};

/// Opens the same storage again, as a restarted server would.
type Reopen<'a> = &'a dyn Fn() -> Box<dyn Backend>;

/// A state with every kind of record.
fn sample() -> State {
    let mut cluster = Cluster::default();
    cluster.run(AclCommand::PutNamespace {
        name: "team".into(),
        description: "größe".into(),
        meta: Labels::new(),
    });
    let nodes = cluster.add_nodes(3, 4);
    let rule = Constraint::new("${node.unique.name}", Operator::Regexp, "^node");
    cluster.start("web", service(3, |group| group.constraints.push(rule)));
    cluster.start("web", service(20, |group| group.disconnect.lost_after = Some(HOUR)));
    cluster.add_controller(&[Capability::Attach]);
    cluster.add_storage_node(99);
    cluster.run(register_volume(
        "data",
        VolumeSpec { secrets: Hidden([("key".into(), "value".into())].into()), ..disk("data") },
    ));
    cluster.register("db", database(|_| {}));
    cluster.run(claim(&cluster.active("db")[0], "data"));
    cluster.call(Code::DeadlineExceeded);
    cluster.report(&cluster.active("web")[0], ClientStatus::Failed, None);
    cluster.run(drain(nodes[0], Deadline::After(HOUR)));
    cluster.run(NodeCommand::MissedHeartbeat { node: nodes[1], brake: false });
    let grants = Grants {
        namespaces: [("*".into(), ["read-job".into()].into())].into(),
        areas: [(Area::Node, Level::Read)].into(),
        ..Grants::default()
    };
    let policy = Policy {
        name: "readers".into(),
        description: String::new(),
        source: "…".into(),
        grants,
        create_index: 0,
        modify_index: 0,
    };
    cluster.run(AclCommand::PutPolicy(policy.into()));
    let token = Token {
        accessor: TokenId::MAX,
        secret: SecretHash::of("root"),
        name: "root".into(),
        kind: TokenKind::Management,
        policies: Vec::new(),
        global: true,
        expires_at: Some(Timestamp::MAX),
        created_at: Timestamp::EPOCH,
        create_index: 0,
        modify_index: 0,
    };
    cluster.run(AclCommand::Bootstrap { token: token.into(), reset: 0 });
    cluster.state
}

fn puts(state: &State) -> Vec<(Key, Option<Record>)> {
    state.records().map(|record| (record.key(), Some(record))).collect()
}

fn loaded(backend: &mut dyn Backend) -> (Index, Vec<Record>) {
    let (index, mut records) = backend.load().unwrap();
    records.sort_by_key(Record::key);
    (index, records)
}

fn starts_empty(open: Reopen<'_>) {
    assert_eq!(loaded(&mut *open()), (0, Vec::new()));
    assert_eq!(loaded(&mut *open()), (0, Vec::new()));
}

fn gives_back_every_record_after_a_restart(open: Reopen<'_>) {
    let state = sample();
    let mut backend = open();
    backend.load().unwrap();
    backend.commit(state.index(), &puts(&state)).unwrap();
    drop(backend);
    assert_eq!(loaded(&mut *open()), (state.index(), state.records().collect()));
}

fn overwrites_and_deletes_and_goes_on_after_a_reload(open: Reopen<'_>) {
    let state = sample();
    let mut backend = open();
    backend.load().unwrap();
    backend.commit(5, &puts(&state)).unwrap();
    backend.load().unwrap();
    let node = Record::Node(
        Node { eligible: false, modify_index: 6, ..Node::clone(state.nodes(..).next().unwrap()) }.into(),
    );
    let mut writes: Vec<_> = state
        .records()
        .map(|record| record.key())
        .filter(|key| *key != node.key())
        .map(|key| (key, None))
        .collect();
    writes.extend([(node.key(), Some(node.clone())), (Key::Alloc(AllocId::MAX), None)]);
    backend.commit(6, &writes).unwrap();
    backend.commit(7, &[]).unwrap();
    assert_eq!(loaded(&mut *backend), (7, vec![node]));
}

fn keeps_apart_names_that_run_together(open: Reopen<'_>) {
    let job = sample().job(&key("web")).unwrap().clone();
    let mut backend = open();
    let records = [JobKey::new("a", "bc"), JobKey::new("ab", "c")]
        .map(|key| Record::Job(Job { key, ..Job::clone(&job) }.into()));
    backend.load().unwrap();
    backend.commit(1, &records.clone().map(|record| (record.key(), Some(record)))).unwrap();
    assert_eq!(loaded(&mut *backend).1, records);
}

macro_rules! for_each_backend {
    ($($test:ident),*) => {
        mod on_memory {
            use super::*;
            $(#[test]
            fn $test() {
                let memory = Memory::default();
                super::$test(&|| Box::new(memory.clone()));
            })*
        }

                #[cfg(feature = "etcd")]
        mod on_etcd {
            $(#[test]
            fn $test() {
                let bench = crate::store::etcd::tests::Bench::new();
                super::$test(&|| bench.open());
            })*
        }

        mod on_redb {
            use super::*;
            $(#[test]
            fn $test() {
                let dir = tempfile::tempdir().unwrap();
                super::$test(&|| Box::new(Redb::claim(dir.path(), 1 << 20).unwrap()));
            })*
        }
    };
}

for_each_backend!(
    starts_empty,
    gives_back_every_record_after_a_restart,
    overwrites_and_deletes_and_goes_on_after_a_reload,
    keeps_apart_names_that_run_together
);

#[test]
fn a_record_with_an_added_field_still_reads() {
    let record = sample().record(&Key::Namespace("team".into())).unwrap();
    let mut bytes = codec::encode(&record).unwrap();
    // The record's map follows its variant's name; give it one more entry, `"new": true`.
    bytes["Namespace".len() + 2] += 1;
    bytes.extend(b"\xa3new\xc3");
    assert_eq!(codec::decode(&bytes).unwrap(), record);
}
