//! A snapshot file, which any store can load.
//!
//! After the magic line come the format and the index, then each record after its length, then a length of
//! zero, then the SHA-256 of all that. Numbers are eight bytes, big-endian. Records are as in the stores.

use std::collections::BTreeSet;

use sha2::{Digest, Sha256};
use unmoor_state::model::{Index, Interner, Record, State};

use super::codec;
use crate::api::{Error, ErrorKind};

const MAGIC: &[u8] = b"unmoor snapshot\n";
/// Far below the largest index, so that counting on from a restored one cannot overflow.
const INDEX_LIMIT: Index = 1 << 62;

pub fn encode(state: &State) -> Result<Vec<u8>, Error> {
    let mut bytes =
        [MAGIC, &codec::format_of(state.records()).to_be_bytes(), &state.index().to_be_bytes()].concat();
    for record in state.records() {
        let encoded =
            codec::encode(&record).map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?;
        bytes.extend((encoded.len() as u64).to_be_bytes());
        bytes.extend(encoded);
    }
    bytes.extend(0u64.to_be_bytes());
    bytes.extend(Sha256::digest(&bytes));
    Ok(bytes)
}

pub fn decode(bytes: &[u8]) -> Result<(Index, Vec<Record>), Error> {
    read(bytes)
        .map_err(|cause| Error::invalid(format!("the snapshot is refused, and nothing was changed: {cause}")))
}

fn read(bytes: &[u8]) -> Result<(Index, Vec<Record>), String> {
    let damaged = || "it is truncated or damaged; use another copy".to_owned();
    if !bytes.starts_with(MAGIC) {
        return Err("it is not a file that `unmoor snapshot save` wrote".into());
    }
    let (whole, sum) = bytes.split_last_chunk::<32>().ok_or_else(damaged)?;
    if Sha256::digest(whole)[..] != sum[..] {
        return Err(damaged());
    }
    let mut rest = whole.get(MAGIC.len()..).ok_or_else(damaged)?;
    let number = |rest: &mut &[u8]| {
        let (number, after) = rest.split_first_chunk().ok_or_else(damaged)?;
        *rest = after;
        Ok::<_, String>(u64::from_be_bytes(*number))
    };
    codec::check_format(number(&mut rest)?)?;
    let index = number(&mut rest)?;
    if index >= INDEX_LIMIT {
        return Err(damaged());
    }
    let mut records = Vec::new();
    let mut interner = Interner::default();
    let mut keys = BTreeSet::new();
    while let length @ 1.. = number(&mut rest)? {
        let length: usize = length.try_into().map_err(|_| damaged())?;
        let record = codec::decode(rest.split_off(..length).ok_or_else(damaged)?)?;
        if !keys.insert(record.key()) {
            return Err(damaged());
        }
        records.push(interner.intern(record));
    }
    if !rest.is_empty() {
        return Err(damaged());
    }
    Ok((index, records))
}
