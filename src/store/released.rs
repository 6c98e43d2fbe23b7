//! What earlier releases stored. Every version must open it whole, so a fixture is never regenerated.
//!
//! A fixture is the index, then a line for each record: its key and its value, in hexadecimal. The files around
//! them are built here, apart from the code under test.

use data_encoding::HEXLOWER;
use redb::{Database, TableDefinition};
use rmpv::Value;
use sha2::{Digest, Sha256};
use unmoor_actors::Backend;
use unmoor_state::{Index, Record, State};

use super::{codec, redb::Redb, snapshot};

type Row = (Vec<u8>, Vec<u8>);

pub fn format_1() -> (Index, Vec<Row>) {
    let mut lines = include_str!("format-1.hex").lines();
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

#[test]
fn a_store_in_format_1_opens_whole() {
    let (dir, (index, rows)) = (tempfile::tempdir().unwrap(), format_1());
    let database = Database::create(dir.path().join("state.redb")).unwrap();
    let write = database.begin_write().unwrap();
    for (name, value) in [("format", 1), ("index", index)] {
        write.open_table(TableDefinition::<&str, u64>::new("meta")).unwrap().insert(name, value).unwrap();
    }
    for (key, value) in &rows {
        let mut table = write.open_table(TableDefinition::<&[u8], &[u8]>::new("records")).unwrap();
        table.insert(&key[..], &value[..]).unwrap();
    }
    write.commit().unwrap();
    drop(database);
    assert_whole(Redb::claim(dir.path(), 1 << 20).unwrap().load().unwrap(), (index, rows));
}

#[test]
fn a_snapshot_in_format_1_opens_whole() {
    let (index, rows) = format_1();
    let mut file = [&b"unmoor snapshot\n"[..], &1u64.to_be_bytes(), &index.to_be_bytes()].concat();
    for (_, value) in &rows {
        file.extend([&(value.len() as u64).to_be_bytes()[..], value].concat());
    }
    file.extend([0; 8]);
    file.extend(Sha256::digest(&file));
    assert_whole(snapshot::decode(&file).unwrap(), (index, rows));
}
