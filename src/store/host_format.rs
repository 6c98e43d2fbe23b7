//! The keys and values in a host's store.
//!
//! | Key | Value |
//! |---|---|
//! | `meta` | The text `FORMAT INDEX`. Every later format also starts with its number |
//! | `record-` and 32 hex digits of a hash of the record's key | A checksum, then the record |

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};
use unmoor_state::model::{Index, Interner, Key, Record};

use super::codec;
use crate::text::clipped;

const META_KEY: &str = "meta";
const KEY_HASH_BYTES: usize = 16;
const CHECKSUM_BYTES: usize = 8;

#[derive(Clone, Copy, Default)]
pub struct Meta {
    pub format: u64,
    pub index: Index,
}

/// A hash keeps the key short and plain, whatever names it holds.
fn encode_key(key: &Key) -> String {
    let hash = Sha256::digest(codec::encode_key(key));
    let digits: String = hash[..KEY_HASH_BYTES].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("record-{digits}")
}

fn encode_record(record: &Record) -> Result<Vec<u8>, String> {
    let bytes = codec::encode(record).map_err(|error| format!("a record cannot be encoded: {error}"))?;
    Ok([&Sha256::digest(&bytes)[..CHECKSUM_BYTES], &bytes].concat())
}

pub fn encode(
    meta: Meta,
    writes: &[(Key, Option<Record>)],
) -> Result<BTreeMap<String, Option<Vec<u8>>>, String> {
    let mut values = BTreeMap::new();
    values.insert(META_KEY.into(), Some(format!("{} {}", meta.format, meta.index).into_bytes()));
    for (key, record) in writes {
        values.insert(encode_key(key), record.as_ref().map(encode_record).transpose()?);
    }
    Ok(values)
}

fn damaged(key: &str, problem: &str) -> String {
    format!(
        "it is damaged, since the key {:?} {problem}; restore it from a backup, and keep other data out of it",
        clipped(key, 128)
    )
}

fn decode_meta(value: &[u8]) -> Result<Meta, String> {
    let mut numbers = value.split(|byte| *byte == b' ').map(|word| str::from_utf8(word).ok()?.parse().ok());
    let mut next = || numbers.next().flatten().ok_or_else(|| damaged(META_KEY, "has no format and index"));
    let format = next()?;
    codec::check_format(format)?;
    Ok(Meta { format, index: next()? })
}

fn decode_record(key: &str, value: &[u8]) -> Result<Record, String> {
    let bytes = value
        .split_at_checked(CHECKSUM_BYTES)
        .filter(|(checksum, bytes)| Sha256::digest(bytes).starts_with(checksum))
        .map(|(_, bytes)| bytes)
        .ok_or_else(|| damaged(key, "has a value with a wrong checksum"))?;
    let record = codec::decode(bytes).map_err(|error| damaged(key, &format!("has a bad value ({error})")))?;
    if encode_key(&record.key()) != key {
        return Err(damaged(key, "has another key's value"));
    }
    Ok(record)
}

pub fn decode(mut values: BTreeMap<String, Vec<u8>>) -> Result<(Meta, Vec<Record>), String> {
    if values.is_empty() {
        return Ok((Meta::default(), Vec::new()));
    }
    let meta = decode_meta(&values.remove(META_KEY).ok_or_else(|| damaged(META_KEY, "is missing"))?)?;
    let mut interner = Interner::default();
    let records =
        values.into_iter().map(|(key, value)| decode_record(&key, &value).map(|it| interner.intern(it)));
    Ok((meta, records.collect::<Result<_, _>>()?))
}
