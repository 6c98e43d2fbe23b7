//! Records as bytes: MessagePack with field names, so that a reader skips fields that it doesn't know.
//!
//! These functions are here, and not generic, so that they are compiled once and with this crate's optimisation.

use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::{Key, Record};

impl Record {
    pub fn to_bytes(&self) -> Result<Vec<u8>, rmp_serde::encode::Error> {
        rmp_serde::to_vec_named(self)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, rmp_serde::decode::Error> {
        rmp_serde::from_slice(bytes)
    }
}

/// One write in a log of commits.
#[derive(Serialize, Deserialize)]
pub enum RecordChange {
    Put(Record),
    Delete(Key),
}

impl RecordChange {
    pub fn to_bytes(&self) -> Result<Vec<u8>, rmp_serde::encode::Error> {
        rmp_serde::to_vec_named(self)
    }

    /// Takes the first change off the bytes.
    pub fn take_from(bytes: &mut &[u8]) -> Result<Self, rmp_serde::decode::Error> {
        let all = *bytes;
        // Only the decoder for streams tells where a value ends. Using it for the record itself would compile all
        // the decoding a second time, which is a megabyte of code.
        rmp_serde::from_read::<_, IgnoredAny>(&mut *bytes)?;
        rmp_serde::from_slice(&all[..all.len() - bytes.len()])
    }
}
