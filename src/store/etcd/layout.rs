//! What is stored under the prefix. This is part of the stored format.
//!
//! | Key | Holds |
//! |---|---|
//! | `now/head` | The format, and the index of the last commit |
//! | `now/base` | The index of the newest checkpoint |
//! | `now/leader`, `now/member/LEASE` | A server's address and version, for as long as its lease lasts |
//! | `base/INDEX/…` | A checkpoint: every record |
//! | `log/INDEX/…` | A commit since then |
//! | `restored-from` | The snapshot that `--restore` has loaded here |
//!
//! A checkpoint or a commit is a run of MessagePack `RecordChange`s, cut into parts that etcd can take. The
//! parts are numbered, but the last is named `end-N`, after the number before it, and is written in one
//! transaction with the head or the base. Parts with no end are left over from a failure, and are ignored.

use std::{
    sync::atomic::{AtomicI64, Ordering::SeqCst},
    time::Duration,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use unmoor_state::model::Index;

use super::{
    client::{Client, EtcdError},
    messages::{Deleted, Entry, Range, RangeResponse, Span},
};
use crate::store::{Member, codec};

pub const PART_BYTES: usize = 512 << 10;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub format: u64,
    pub index: Index,
    /// Tells the writer whether a commit that got no answer is the one that landed.
    pub nonce: u64,
    /// The weight of all commits so far.
    pub logged: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub index: Index,
    pub bytes: u64,
    /// That of the head, when the checkpoint began.
    pub logged: u64,
}

#[derive(Clone, Debug)]
pub struct Leader {
    /// The revision at which its key was made.
    pub term: i64,
    pub lease: i64,
    pub member: Member,
}

/// All under `now/`, at one revision.
#[derive(Clone, Debug, Default)]
pub struct View {
    pub revision: i64,
    pub head: Head,
    pub head_revision: i64,
    pub checkpoint: Checkpoint,
    pub checkpoint_revision: i64,
    pub leader: Option<Leader>,
    pub members: Vec<Member>,
}

/// The keys under `base/`, or those under `log/`.
#[derive(Clone, Copy, Debug)]
pub enum KeyRange {
    Checkpoint,
    Log,
}

/// A client of etcd, and the prefix that holds this cluster's keys.
pub struct Keyspace {
    pub client: Client,
    pub prefix: String,
    /// The newest revision that this server has read or written.
    newest_revision: AtomicI64,
}

pub fn json(value: &impl Serialize) -> Result<Vec<u8>, EtcdError> {
    serde_json::to_vec(value).map_err(|error| EtcdError::permanent(error.to_string()))
}

impl Keyspace {
    pub fn new(client: Client, prefix: String) -> Self {
        Self { client, prefix, newest_revision: AtomicI64::new(0) }
    }

    pub fn note_revision(&self, revision: i64) {
        self.newest_revision.fetch_max(revision, SeqCst);
    }

    pub fn key(&self, name: &str) -> Vec<u8> {
        format!("{}{name}", self.prefix).into()
    }

    pub fn now(&self) -> Span {
        Span { from: self.key("now/"), to: self.key("now0") }
    }

    /// With an empty `part`, the key just before all of that index.
    pub fn part(&self, key_range: KeyRange, index: Index, part: &str) -> Vec<u8> {
        let key_range = match key_range {
            KeyRange::Checkpoint => "base",
            KeyRange::Log => "log",
        };
        self.key(&format!("{key_range}/{index:020}/{part}"))
    }

    pub fn damaged(&self, what: impl std::fmt::Display) -> EtcdError {
        EtcdError::permanent(format!(
            "what etcd holds under {:?} is damaged or not unmoor's ({what}); restore a snapshot under another prefix",
            self.prefix
        ))
    }

    fn parse<T: DeserializeOwned>(&self, entry: &Entry) -> Result<T, EtcdError> {
        serde_json::from_slice(&entry.value).map_err(|error| self.damaged(error))
    }

    /// Reads all under `now/`. The result is older than an earlier one only if etcd itself has gone back.
    ///
    /// Before 3.4.42, 3.5.28 and 3.6.9, a member that was paused can answer a linearizable read from old data.
    async fn read_current(&self, timeout: Duration) -> Result<RangeResponse, EtcdError> {
        let Span { from, to } = self.now();
        let range = Range { from, to, ..Range::default() };
        let known = self.newest_revision.load(SeqCst);
        let found: RangeResponse = self.client.call("KV/Range", range.clone(), timeout).await?;
        if found.header.revision >= known {
            self.note_revision(found.header.revision);
            return Ok(found);
        }
        // A write goes through etcd's log, so its revision is the true one. This one changes nothing.
        let nothing = Span { from: self.key("never-written"), to: Vec::new() };
        let barrier: Deleted = self.client.call("KV/DeleteRange", nothing, timeout).await?;
        if barrier.header.revision < known {
            self.newest_revision.store(barrier.header.revision, SeqCst);
        }
        let found: RangeResponse = self.client.call("KV/Range", range, timeout).await?;
        if found.header.revision < barrier.header.revision {
            return Err(EtcdError::transient(
                "etcd answers reads with old data; upgrade it to at least 3.4.42, 3.5.28 or 3.6.9",
            ));
        }
        self.note_revision(found.header.revision);
        Ok(found)
    }

    /// The latest that a majority of etcd has. Refuses a newer format.
    pub async fn view(&self, timeout: Duration) -> Result<View, EtcdError> {
        #[derive(Deserialize)]
        struct AnyHead {
            format: u64,
        }
        let found = self.read_current(timeout).await?;
        let named = |name| found.entries.iter().find(|entry| entry.key == self.key(name));
        let mut view = View { revision: found.header.revision, ..View::default() };
        if let Some(entry) = named("now/head") {
            codec::check_format(self.parse::<AnyHead>(entry)?.format).map_err(|problem| {
                EtcdError::permanent(format!("cannot use the prefix {:?} in etcd: {problem}", self.prefix))
            })?;
            view.head = self.parse(entry)?;
            view.head_revision = entry.modified;
        }
        if let Some(entry) = named("now/base") {
            view.checkpoint = self.parse(entry)?;
            view.checkpoint_revision = entry.modified;
        }
        if let Some(entry) = named("now/leader") {
            view.leader =
                Some(Leader { term: entry.created, lease: entry.lease, member: self.parse(entry)? });
        }
        for entry in found.entries.iter().filter(|entry| entry.key.starts_with(&self.key("now/member/"))) {
            view.members.push(self.parse(entry)?);
        }
        // A server that has restarted is there twice, until its old lease ends.
        view.members.sort_by(|a, b| a.address.cmp(&b.address));
        view.members.dedup();
        Ok(view)
    }
}
