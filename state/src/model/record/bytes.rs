//! Records as bytes: MessagePack with field names, so that a reader skips fields that it doesn't know.
//!
//! These functions are here, and not generic, so that they are compiled once and with this crate's optimisation.

use super::Record;

impl Record {
    pub fn to_bytes(&self) -> Result<Vec<u8>, rmp_serde::encode::Error> {
        rmp_serde::to_vec_named(self)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, rmp_serde::decode::Error> {
        rmp_serde::from_slice(bytes)
    }
}
