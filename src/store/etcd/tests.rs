//! The back end against a real etcd.

#[cfg(feature = "cli")]
mod connection;
#[path = "../../../tests/system/polling.rs"]
mod polling;
#[path = "../../../tests/system/etcd_process.rs"]
mod process;

use std::{sync::Arc, time::Instant};

use tokio::runtime::Runtime;
use tokio_util::sync::CancellationToken;
use unmoor_actors::Backend;
use unmoor_state::model::{Index, Key, Namespace, Record, State};

use super::{
    client::Client,
    layout::{KeyRange, Keyspace, PART_BYTES, View, json},
    messages::{Ignored, LeaseId, Op, Txn},
    write::{EtcdBackend, FencedWriter},
    *,
};
use crate::leader::{
    etcd::{Membership, join},
    state::{LeaderState, Role},
};

const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Bench {
    keyspace: Arc<Keyspace>,
    runtime: Runtime,
    etcd: process::Etcd,
}

impl Bench {
    pub fn new() -> Self {
        let etcd = process::Etcd::start(1, &[]);
        let runtime = Runtime::new().unwrap();
        let config = StoreConfig { endpoints: vec![etcd.url(0)], ..StoreConfig::default() };
        let client = runtime.block_on(async { Client::new(&config) }).unwrap();
        Self { keyspace: Arc::new(Keyspace::new(client, config.prefix)), runtime, etcd }
    }

    fn call(&self, method: &'static str, message: impl prost::Message + 'static) {
        let Ignored {} = self.runtime.block_on(self.keyspace.client.call(method, message, TIMEOUT)).unwrap();
    }

    fn write(&self, op: Op) {
        self.call("KV/Txn", Txn { when: Vec::new(), then: vec![op] });
    }

    fn view(&self) -> View {
        self.runtime.block_on(self.keyspace.view(TIMEOUT)).unwrap()
    }

    /// Deposes the leader, and gives the next.
    fn elect(&self) -> FencedWriter {
        let key = self.keyspace.key("now/leader");
        let member = Member { address: "a:1".into(), version: "1".into() };
        self.write(Op::delete(key.clone(), Vec::new()));
        self.write(Op::put(key, json(&member).unwrap(), 0));
        FencedWriter {
            keyspace: self.keyspace.clone(),
            term: self.view().leader.unwrap().term,
            term_ended: CancellationToken::new(),
        }
    }

    fn log(&self, fenced_writer: &FencedWriter) -> EtcdBackend {
        EtcdBackend::new(fenced_writer.clone(), self.runtime.handle().clone(), &self.view())
    }

    pub fn open(&self) -> Box<dyn Backend> {
        Box::new(self.log(&self.elect()))
    }

    fn join(&self) -> Result<(Arc<LeaderState>, Membership), Error> {
        let text = format!("[store]\nkind = 'etcd'\nadvertise = 'b:1'\nendpoints = [{:?}]", self.etcd.url(0));
        join(&text.parse().unwrap(), Default::default())
    }
}

fn record(name: &str, bytes: usize) -> Record {
    let name = name.into();
    let description = "x".repeat(bytes);
    Record::Namespace(
        Namespace { name, description, meta: Default::default(), create_index: 1, modify_index: 1 }.into(),
    )
}

fn puts(records: &[Record]) -> Vec<(Key, Option<Record>)> {
    records.iter().map(|record| (record.key(), Some(record.clone()))).collect()
}

fn loaded(bench: &Bench) -> (Index, Vec<Record>) {
    bench.open().load().unwrap()
}

#[test]
fn a_commit_beyond_etcds_limits_is_stored_whole() {
    let bench = Bench::new();
    let mut records: Vec<Record> = (0..1000).map(|at| record(&format!("n{at:04}"), 2000)).collect();
    records.push(record("z", 4 << 20));
    bench.open().commit(2, &puts(&records)).unwrap();
    assert!(loaded(&bench) == (2, records));
}

#[test]
fn parts_of_a_commit_that_was_cut_short_count_for_nothing() {
    let bench = Bench::new();
    for (index, part) in [(2, 0), (3, 0), (3, 1), (3, 2), (3, 7), (9, 0)] {
        bench.write(Op::put(bench.keyspace.part(KeyRange::Log, index, &format!("{part:08}")), vec![0xc1], 0));
    }
    assert_eq!(loaded(&bench), (0, Vec::new()));
    let records = [record("a", PART_BYTES)];
    bench.open().commit(3, &puts(&records)).unwrap();
    assert!(loaded(&bench) == (3, records.into()));
}

#[test]
fn a_missing_part_is_reported_and_not_skipped() {
    let bench = Bench::new();
    bench.open().commit(3, &puts(&[record("a", PART_BYTES)])).unwrap();
    bench.write(Op::delete(bench.keyspace.part(KeyRange::Log, 3, "00000000"), Vec::new()));
    assert!(bench.open().load().unwrap_err().0.contains("index 3 lacks a part"));
}

#[test]
fn a_former_leader_writes_nothing() {
    let bench = Bench::new();
    let fenced_writer = bench.elect();
    let mut old = bench.log(&fenced_writer);
    bench.elect();
    let revision = bench.view().revision;
    for bytes in [1, 2 * PART_BYTES] {
        assert!(old.commit(2, &puts(&[record("a", bytes)])).unwrap_err().0.contains("no longer leads"));
        let _ = bench
            .runtime
            .block_on(fenced_writer.checkpoint(&bench.view(), &State::load(2, [record("a", bytes)])));
    }
    assert_eq!(bench.view().revision, revision);
}

#[test]
fn a_commit_that_arrives_after_its_writer_has_recovered_is_void() {
    let bench = Bench::new();
    let fenced_writer = bench.elect();
    let mut late = bench.log(&fenced_writer);
    let mut recovered = bench.log(&fenced_writer);
    let (index, _) = recovered.load().unwrap();
    recovered.commit(index, &[]).unwrap();
    assert!(late.commit(2, &puts(&[record("a", 1)])).is_err());
    assert_eq!(loaded(&bench), (0, Vec::new()));
}

#[test]
fn a_follower_gets_past_a_checkpoint_and_a_compaction() {
    let bench = Bench::new();
    let fenced_writer = bench.elect();
    let mut log = bench.log(&fenced_writer);
    log.commit(2, &puts(&[record("gone", 1)])).unwrap();
    let (leader_state, _membership) = bench.join().unwrap();
    let records: Vec<Record> = (3..200).map(|index| record(&format!("n{index:03}"), 9000)).collect();
    for (index, one) in (3..).zip(records.chunks(1)) {
        log.commit(index, &puts(one)).unwrap();
    }
    log.commit(200, &[(record("gone", 1).key(), None)]).unwrap();
    assert!(log.load().unwrap() == (200, records.clone()), "over several pages");

    bench.runtime.block_on(fenced_writer.checkpoint(&bench.view(), &State::load(200, records))).unwrap();
    // A compaction's request has the same shape: one number, the revision.
    bench.call("KV/Compact", LeaseId { id: bench.view().revision });
    log.commit(201, &puts(&[record("z", 1)])).unwrap();
    let old = bench
        .runtime
        .block_on(bench.keyspace.read(KeyRange::Log, 1..=200, 0, |_, _| panic!("it should be gone")));
    assert!(old.is_err());
    let (index, stored) = log.load().unwrap();
    assert_eq!((index, stored.len()), (201, 199));
    for leader_state in [leader_state, bench.join().unwrap().0] {
        polling::until("the server", || leader_state.context().store.snapshot().index() == 201);
        assert!(leader_state.context().store.snapshot().records().eq(stored.clone()));
    }
}

#[test]
fn a_newer_format_is_refused_and_nothing_is_written() {
    let bench = Bench::new();
    bench.write(Op::put(bench.keyspace.key("now/head"), br#"{"format":99,"other":[]}"#.into(), 0));
    let revision = || {
        bench.runtime.block_on(async {
            let range = messages::Range { from: b"x".into(), ..Default::default() };
            bench
                .keyspace
                .client
                .call::<messages::RangeResponse>("KV/Range", range, TIMEOUT)
                .await
                .unwrap()
                .header
                .revision
        })
    };
    let before = revision();
    assert!(bench.join().err().unwrap().to_string().contains("run the newer version"));
    assert_eq!(revision(), before);
}

#[test]
fn a_feature_is_refused_by_name_while_an_older_server_lives() {
    use unmoor_state::testing::{disk, register_volume};
    let bench = Bench::new();
    let key = bench.keyspace.key("now/member/1");
    let old = Member { address: "old:1".into(), version: "0.0.9".into() };
    bench.write(Op::put(key.clone(), json(&old).unwrap(), 0));
    let (leader_state, _membership) = bench.join().unwrap();
    let is_refused = |text: &str| {
        let outcome = bench
            .runtime
            .block_on(leader_state.context().store.submit(register_volume("data", disk("data"))));
        outcome.is_err_and(|error| error.to_string().contains(text))
    };
    polling::until("the server", || {
        is_refused("using volumes takes version 0.1.0 on every server, and old:1 runs 0.0.9")
    });
    bench.write(Op::delete(key, Vec::new()));
    polling::until("the server", || !is_refused("takes version"));
}

#[test]
fn a_prefix_in_every_format_opens_whole() {
    for format in crate::store::released::FORMATS {
        opens_whole(format);
    }
}

#[test]
fn a_prefix_takes_a_newer_format_only_with_a_record_that_needs_it_and_then_keeps_it() {
    let bench = Bench::new();
    for (index, given, expected) in [(2, 1, 1), (3, 2, 2), (4, 1, 2), (5, 3, 3), (6, 2, 3)] {
        let rows = crate::store::released::fixture(given).1;
        let records: Vec<Record> =
            rows.iter().map(|(_, value)| crate::store::codec::decode(value).unwrap()).collect();
        bench.open().commit(index, &puts(&records)).unwrap();
        assert_eq!(bench.view().head.format, expected);
    }
}

#[test]
fn a_prefix_of_an_older_format_gets_a_lasting_cluster_id_once_no_older_server_lives() {
    for format in [1, 2] {
        let bench = prefix_of(format);
        let key = bench.keyspace.key("now/member/1");
        let old = Member { address: "old:1".into(), version: "0.2.0".into() };
        bench.write(Op::put(key.clone(), json(&old).unwrap(), 0));
        let (leader_state, membership) = bench.join().unwrap();
        polling::until("a leader", || leader_state.role_context().role == Role::Leader);
        assert_eq!(leader_state.context().store.snapshot().cluster_id(), None);
        assert_eq!(bench.view().head.format, format);

        bench.write(Op::delete(key, Vec::new()));
        let id = polling::eventually("an ID", || leader_state.context().store.snapshot().cluster_id());
        assert_eq!(bench.view().head.format, 3);
        drop(membership);
        let (leader_state, _membership) = bench.join().unwrap();
        polling::until("a leader", || leader_state.role_context().role == Role::Leader);
        assert_eq!(leader_state.context().store.snapshot().cluster_id(), Some(id));
    }
}

/// The fixture as a checkpoint in two parts, then a commit that deletes the namespace `team`.
fn prefix_of(format: u64) -> Bench {
    let bench = Bench::new();
    let (index, rows) = crate::store::released::fixture(format);
    let checkpoint: Vec<u8> =
        rows.iter().flat_map(|(_, value)| [&b"\x81\xa3Put"[..], value].concat()).collect();
    let (first, rest) = checkpoint.split_at(999);
    let keys = [
        (
            "now/head".into(),
            format!(r#"{{"format":{format},"index":{},"nonce":7,"logged":9}}"#, index + 1).into_bytes(),
        ),
        ("now/base".into(), format!(r#"{{"index":{index},"bytes":9,"logged":0}}"#).into_bytes()),
        (format!("base/{index:020}/00000000"), first.into()),
        (format!("base/{index:020}/end-1"), rest.into()),
        (format!("log/{:020}/end-0", index + 1), b"\x81\xa6Delete\x81\xa9Namespace\xa4team".into()),
    ];
    for (name, value) in keys {
        bench.write(Op::put(bench.keyspace.key(&name), value, 0));
    }
    bench
}

fn opens_whole(format: u64) {
    let bench = prefix_of(format);
    let (index, rows) = crate::store::released::fixture(format);
    let left = rows.into_iter().filter(|(key, _)| key != b"steam").collect();
    crate::store::released::assert_whole(loaded(&bench), (index + 1, left));
}

#[test]
fn a_copy_is_not_mixed_with_the_history_of_an_emptied_etcd() {
    let bench = Bench::new();
    bench.open().commit(5, &puts(&[record("old", 1)])).unwrap();
    let (leader_state, _membership) = bench.join().unwrap();
    bench.write(Op::delete(bench.keyspace.key("log/"), bench.keyspace.key("now/i")));
    polling::until("the server", || leader_state.no_leader().contains("gone back in time"));
    bench.open().commit(6, &puts(&[record("new", 1)])).unwrap();

    for count in [2, 3] {
        // Each shows that it has looked again.
        let member = Member { address: format!("c:{count}"), version: "1".into() };
        bench.write(Op::put(bench.keyspace.key("now/leader"), json(&member).unwrap(), 0));
        polling::until("the server", || {
            leader_state.role_context().role == Role::Follower(Some(format!("c:{count}")))
        });
    }
    assert_eq!(leader_state.context().store.snapshot().index(), 5);
}
