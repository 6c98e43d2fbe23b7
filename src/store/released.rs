//! What earlier releases stored. Every version must open it whole, so a fixture is never regenerated.
//!
//! A fixture is the index, then a line for each record: its key and its value, in hexadecimal. The files around
//! them are built here, apart from the code under test.

use data_encoding::HEXLOWER;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use rmpv::Value;
use sha2::{Digest, Sha256};
use unmoor_actors::Backend;
use unmoor_state::model::{Index, Record, State};

use super::{codec, redb::Redb, snapshot};
use crate::{config::Config, engine::Engine};

type Row = (Vec<u8>, Vec<u8>);

pub const FORMATS: [u64; 3] = [1, 2, 3];

pub fn fixture(format: u64) -> (Index, Vec<Row>) {
    let texts: [&str; codec::FORMAT as usize] =
        [include_str!("format-1.hex"), include_str!("format-2.hex"), include_str!("format-3.hex")];
    let mut lines = texts[format as usize - 1].lines();
    let index = lines.next().unwrap().parse().unwrap();
    let bytes = |hex: &str| HEXLOWER.decode(hex.as_bytes()).unwrap();
    (index, lines.map(|line| line.split_once(' ').unwrap()).map(|(k, v)| (bytes(k), bytes(v))).collect())
}

/// Whether `new` has all that `old` has. It may have more fields.
fn keeps(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Map(new), Value::Map(old)) => {
            old.iter().all(|(name, old)| new.iter().any(|(other, new)| other == name && keeps(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| keeps(new, old))
        }
        _ => new == old,
    }
}

pub fn assert_whole((index, records): (Index, Vec<Record>), (stored_index, rows): (Index, Vec<Row>)) {
    assert_eq!((index, records.len()), (stored_index, rows.len()));
    let value = |mut bytes: &[u8]| rmpv::decode::read_value(&mut bytes).unwrap();
    for (key, stored) in rows {
        let record = records.iter().find(|record| codec::encode_key(&record.key()) == key).unwrap();
        assert!(keeps(&value(&codec::encode(record).unwrap()), &value(&stored)), "{record:?}");
    }
    assert!(State::load(index, records).indexes_are_sound());
}

/// A data directory as the release of that format left it after a clean stop.
pub fn data_dir(format: u64) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    let (index, rows) = fixture(format);
    std::fs::write(dir.path().join("lock"), "").unwrap();
    let database = Database::create(dir.path().join("state.redb")).unwrap();
    let write = database.begin_write().unwrap();
    for (name, value) in [("format", format), ("index", index)] {
        write.open_table(TableDefinition::<&str, u64>::new("meta")).unwrap().insert(name, value).unwrap();
    }
    for (key, value) in &rows {
        let mut table = write.open_table(TableDefinition::<&[u8], &[u8]>::new("records")).unwrap();
        table.insert(&key[..], &value[..]).unwrap();
    }
    write.commit().unwrap();
    dir
}

fn a_store_opens_whole(format: u64) {
    let dir = data_dir(format);
    assert_whole(Redb::claim(dir.path(), 1 << 20).unwrap().load().unwrap(), fixture(format));
}

fn a_snapshot_opens_whole(format: u64) {
    let (index, rows) = fixture(format);
    let mut file = [&b"unmoor snapshot\n"[..], &format.to_be_bytes(), &index.to_be_bytes()].concat();
    for (_, value) in &rows {
        file.extend([&(value.len() as u64).to_be_bytes()[..], value].concat());
    }
    file.extend([0; 8]);
    file.extend(Sha256::digest(&file));
    assert_whole(snapshot::decode(&file).unwrap(), (index, rows));
}

#[test]
fn every_format_opens_whole_as_a_store_and_as_a_snapshot() {
    for format in FORMATS {
        a_store_opens_whole(format);
    }
    for format in FORMATS {
        a_snapshot_opens_whole(format);
    }
}

#[test]
fn a_store_of_an_older_format_gets_a_cluster_id_that_stays() {
    for format in [1, 2] {
        let dir = data_dir(format);
        let start =
            || Engine::start(Config::default(), dir.path()).unwrap().leader_state.context().store.snapshot();
        let first = start();
        assert!(first.cluster_id().is_some());
        assert_eq!(start().cluster_id(), first.cluster_id());
        let records = fixture(format).1.into_iter().map(|(_, value)| codec::decode(&value).unwrap());
        for record in records.filter(|record| matches!(record, Record::Node(_) | Record::Job(_))) {
            assert!(first.record(&record.key()).is_some(), "{record:?}");
        }
    }
}

#[test]
fn a_store_takes_a_newer_format_only_with_a_record_that_needs_it_and_then_keeps_it() {
    let dir = tempfile::tempdir().unwrap();
    for (given, expected) in [(1, 1), (2, 2), (1, 2), (3, 3), (2, 3)] {
        let records: Vec<Record> =
            fixture(given).1.iter().map(|(_, value)| codec::decode(value).unwrap()).collect();
        let mut backend = Redb::claim(dir.path(), 1 << 20).unwrap();
        backend.load().unwrap();
        backend
            .commit(1, &records.iter().map(|record| (record.key(), Some(record.clone()))).collect::<Vec<_>>())
            .unwrap();
        drop(backend);
        let database = Database::open(dir.path().join("state.redb")).unwrap();
        let meta =
            database.begin_read().unwrap().open_table(TableDefinition::<&str, u64>::new("meta")).unwrap();
        assert_eq!(meta.get("format").unwrap().unwrap().value(), expected);
        assert_eq!(snapshot::encode(&State::load(1, records)).unwrap()[16..24], given.to_be_bytes());
    }
}
