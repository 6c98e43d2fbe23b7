//! How the store is laid out in variables, each of which holds 64 KiB of text.
//!
//! The head has the items `format`, which is 1, and `head`, which is [`Head`] as JSON. The engine's values are a base,
//! which is cut into chunks, and the writes since. Both are MessagePack, deflated, in base64.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::SystemTime,
};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use unmoor_state::model::JobKey;
use uuid::Uuid;

use super::raw::Items;
use crate::api::{Error, ErrorKind};

const FORMAT: &str = "1";
const CHUNK_BYTES: usize = 60_000;
/// This leaves half of the head to its notes and its list of chunks.
const MAX_RECENT_BYTES: usize = 32_000;
const MAX_INFLATED_BYTES: usize = 256 << 20;
const FASTEST_COMPRESSION: u8 = 1;

pub type Values = BTreeMap<String, Vec<u8>>;
type Writes = BTreeMap<String, Option<Vec<u8>>>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Lead {
    /// Nobody leads.
    #[default]
    Released,
    /// The holder has yet to make the change for which it took the lead, so others wait a little.
    Starting,
    /// The holder writes every few seconds while a drain is open, or while it is the maintainer.
    Active,
    /// The holder has no drain to carry on.
    Idle,
}

/// What the adapter must remember beside the engine's own records.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Notes {
    /// The first 8 digits of the draining nodes that have been seen ineligible. If a new leader finds one of them
    /// eligible, someone has put it back into service while nobody led.
    pub cordoned: BTreeSet<String>,
    pub handovers: Vec<Handover>,
    pub maintainer: Option<Maintainer>,
    /// By node: why its claims are still held, although the fencing hook has powered it off.
    pub unreleased: BTreeMap<String, String>,
}

/// The one server that runs hooks, rules, fences and the webhook. It stays that while another process borrows the lead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Maintainer {
    pub process: Uuid,
    /// By its own clock. It changes every few seconds.
    pub alive_at: SystemTime,
}

/// A start-first move, for which a group's count is raised by one. It is stored before the count changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handover {
    pub job: JobKey,
    pub group: String,
    /// The allocation that moves, and its node.
    pub alloc: String,
    pub node: String,
    /// The name that Nomad will give to the extra allocation.
    pub extra_name: String,
    pub original_count: u32,
    /// The job's `JobModifyIndex` before the count was raised.
    pub job_index: u64,
    /// Its `Version` then.
    pub job_version: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub term: u64,
    pub holder: Uuid,
    pub lead: Lead,
    pub notes: Notes,
    /// The paths of the variables that hold the base, in order.
    pub chunks: Vec<String>,
    pub recent: String,
}

impl Head {
    pub fn encode(&self) -> Result<Items, Error> {
        let head = serde_json::to_string(self).map_err(cannot_encode)?;
        Ok(Items::from([("format".into(), FORMAT.into()), ("head".into(), head)]))
    }

    pub fn decode(items: &Items) -> Result<Self, String> {
        let format = items.get("format").ok_or_else(|| damaged("it has no format"))?;
        if format != FORMAT {
            format.parse::<u32>().map_err(damaged)?;
            return Err("a newer unmoor has written it; use the newer unmoor".into());
        }
        serde_json::from_str(items.get("head").map_or("", String::as_str)).map_err(damaged)
    }

    pub fn is_too_large(&self) -> bool {
        self.recent.len() > MAX_RECENT_BYTES
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Contents {
    base: Arc<Values>,
    recent: Writes,
}

impl Contents {
    pub fn decode(base: &str, recent: &str) -> Result<Self, String> {
        Ok(Self { base: Arc::new(unpack(base)?), recent: unpack(recent)? })
    }

    pub fn encode_recent(&self) -> Result<String, Error> {
        pack(&self.recent)
    }

    /// The text of each chunk.
    pub fn encode_base(&self) -> Result<Vec<String>, Error> {
        let text = pack(&*self.base)?;
        Ok(text
            .as_bytes()
            .chunks(CHUNK_BYTES)
            .map(|chunk| String::from_utf8_lossy(chunk).into_owned())
            .collect())
    }

    pub fn values(&self) -> Values {
        let mut values = Values::clone(&self.base);
        for (key, value) in &self.recent {
            match value {
                Some(value) => values.insert(key.clone(), value.clone()),
                None => values.remove(key),
            };
        }
        values
    }

    pub fn with(&self, writes: Writes) -> Self {
        let mut recent = self.recent.clone();
        recent.extend(writes);
        recent.retain(|key, value| value.is_some() || self.base.contains_key(key));
        Self { base: self.base.clone(), recent }
    }

    pub fn is_mostly_deleted(&self) -> bool {
        self.recent.values().filter(|value| value.is_none()).count() * 2 > self.base.len()
    }

    pub fn compacted(&self) -> Self {
        Self { base: Arc::new(self.values()), recent: Writes::new() }
    }
}

fn pack(value: &impl Serialize) -> Result<String, Error> {
    let bytes = rmp_serde::to_vec(value).map_err(cannot_encode)?;
    Ok(BASE64_STANDARD.encode(miniz_oxide::deflate::compress_to_vec_zlib(&bytes, FASTEST_COMPRESSION)))
}

fn unpack<T: DeserializeOwned + Default>(text: &str) -> Result<T, String> {
    if text.is_empty() {
        return Ok(T::default());
    }
    let deflated = BASE64_STANDARD.decode(text).map_err(damaged)?;
    let bytes = miniz_oxide::inflate::decompress_to_vec_zlib_with_limit(&deflated, MAX_INFLATED_BYTES)
        .map_err(damaged)?;
    rmp_serde::from_slice(&bytes).map_err(damaged)
}

fn cannot_encode(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Internal, format!("cannot encode the state: {error}"))
}

fn damaged(error: impl std::fmt::Display) -> String {
    format!("it is damaged ({error}); to forget every drain, run `nomad var purge unmoor/state`")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_survive_chunks_and_later_writes() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut random = |key: u32| (key.to_string(), Some((0..1000).map(|_| rng.u8(..)).collect()));
        let base = Contents::default().with((0..100).map(&mut random).collect()).compacted();
        let contents =
            base.with([("0".into(), None), ("absent".into(), None), random(1), random(100)].into());
        let chunks = contents.encode_base().unwrap();
        assert_eq!(chunks.len(), 3);
        let decoded = Contents::decode(&chunks.concat(), &contents.encode_recent().unwrap()).unwrap();
        assert_eq!(decoded, contents);
        assert_eq!(decoded.values().len(), 100);
        assert_ne!(decoded.values()["1"], base.values()["1"]);
        assert!(Contents::decode(&chunks[..2].concat(), "").unwrap_err().contains("damaged"));
    }

    #[test]
    fn a_newer_format_is_refused() {
        let mut items = Head::default().encode().unwrap();
        assert_eq!(Head::decode(&items), Ok(Head::default()));
        items.insert("format".into(), "2".into());
        assert!(Head::decode(&items).unwrap_err().contains("newer unmoor"));
        items.remove("format");
        assert!(Head::decode(&items).unwrap_err().contains("nomad var purge"));
    }
}
