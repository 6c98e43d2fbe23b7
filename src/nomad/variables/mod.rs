//! The engine's store, in Nomad's variables. Every process that attaches to the cluster shares it.
//!
//! One variable, the head, names the process that leads and holds the recent writes. Each commit replaces it by
//! check-and-set. Any process may take the lead at any time by raising the head's term, which makes the next commit of
//! the earlier leader fail.

mod format;
mod raw;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime},
};

use format::{Contents, Head, Values};
pub use format::{Handover, Lead, Maintainer, Notes};
pub use raw::{delete, list, put, read};
use uuid::Uuid;

use super::api::Nomad;
use crate::{
    api::{
        Error, ErrorKind,
        attach::{Store, StoreError},
    },
    client::ClientError,
};

/// A leader writes every few seconds while a drain is open. One that has not for this long has probably been killed.
pub const SILENT_LEADER: Duration = Duration::from_secs(10);
const HEAD: &str = "unmoor/state";
const CHUNKS: &str = "unmoor/chunks/";
/// A leader may delete the chunks of the head that was just read.
const READ_TRIES: usize = 3;

/// The head at one moment.
#[derive(Clone, Default)]
pub struct Stored {
    /// Nomad's index of the last write, or 0 if there is no head yet.
    pub index: u64,
    /// When that was, in nanoseconds since 1970 by Nomad's clock.
    written_at: i64,
    head: Head,
}

impl Stored {
    pub async fn read(nomad: &Nomad) -> Result<Self, Error> {
        let Some(variable) = read(nomad, HEAD).await? else { return Ok(Self::default()) };
        let head = Head::decode(&variable.items).map_err(unreadable)?;
        Ok(Self { index: variable.modify_index, written_at: variable.modify_time, head })
    }

    /// `None` unless the head exists and cannot be decoded.
    pub async fn why_unreadable(nomad: &Nomad) -> Option<String> {
        let variable = read(nomad, HEAD).await.ok()??;
        Some(unreadable(Head::decode(&variable.items).err()?).to_string())
    }

    pub fn lead(&self) -> Lead {
        self.head.lead
    }

    /// Whether no process leads. This compares Nomad's clock with ours, so no safety may rest on it.
    pub fn is_unattended(&self) -> bool {
        let written_at =
            SystemTime::UNIX_EPOCH + Duration::from_nanos(self.written_at.try_into().unwrap_or(0));
        if self.notes().has_live_maintainer() {
            return false;
        }
        self.head.lead == Lead::Released || written_at.elapsed().is_ok_and(|silence| silence > SILENT_LEADER)
    }

    pub fn notes(&self) -> &Notes {
        &self.head.notes
    }

    /// Waits until the head has changed, or for a while.
    pub async fn wait_for_change(&self, nomad: &Nomad) -> Result<(), ClientError> {
        raw::wait_for_change(nomad, HEAD, self.index).await
    }

    /// The latest head from this one on whose chunks could all be read, with its contents.
    async fn with_contents(mut self, nomad: &Nomad) -> Result<(Self, Contents), Error> {
        for _ in 0..READ_TRIES {
            if let Some(base) = read_chunks(nomad, &self.head.chunks).await? {
                let contents = Contents::decode(&base, &self.head.recent).map_err(unreadable)?;
                return Ok((self, contents));
            }
            self = Self::read(nomad).await?;
        }
        Err(unreadable(format!("a variable under {CHUNKS} is missing")))
    }

    /// A copy of what the engine has stored.
    pub async fn values(self, nomad: &Nomad) -> Result<(Self, Values), Error> {
        let (stored, contents) = self.with_contents(nomad).await?;
        Ok((stored, contents.values()))
    }
}

impl Notes {
    /// This compares another process's clock with ours, so no safety may rest on it.
    pub fn has_live_maintainer(&self) -> bool {
        self.maintainer.is_some_and(|it| it.alive_at.elapsed().unwrap_or_default() <= SILENT_LEADER)
    }
}

/// Refuses a token that could not keep the store.
pub async fn check_rights(nomad: &Nomad) -> Result<(), Error> {
    const PROBE: &str = "unmoor/probe";
    list(nomad, CHUNKS).await?;
    put(nomad, PROBE, BTreeMap::from([("probe".into(), "it may be deleted".into())])).await?;
    delete(nomad, PROBE).await
}

fn unreadable(problem: String) -> Error {
    Error::new(ErrorKind::Conflict, format!("cannot read Nomad's variable {HEAD}: {problem}"))
}

/// `None` if one is missing.
async fn read_chunks(nomad: &Nomad, paths: &[String]) -> Result<Option<String>, Error> {
    let mut text = String::new();
    for path in paths {
        let Some(chunk) = read(nomad, path).await? else { return Ok(None) };
        text.extend(chunk.items.into_values());
    }
    Ok(Some(text))
}

/// The store, for the process that leads.
pub struct Variables {
    nomad: Nomad,
    term: u64,
    holder: Uuid,
    written: tokio::sync::Mutex<Written>,
    /// They are stored with the next write.
    notes: Mutex<Notes>,
}

/// What this leader last wrote with success. Each write starts from this, and so undoes one that was in doubt.
struct Written {
    index: u64,
    head: Head,
    contents: Contents,
}

impl Variables {
    /// Takes the lead. Returns `None` if another process has written since `stored` was read.
    pub async fn take_over(
        nomad: &Nomad,
        stored: Stored,
        maintainer: Option<Maintainer>,
    ) -> Result<Option<Self>, Error> {
        let seen_index = stored.index;
        let (stored, contents) = stored.with_contents(nomad).await?;
        let term = stored.head.term.saturating_add(1);
        let holder = Uuid::new_v4();
        let notes = Notes { maintainer, ..stored.head.notes };
        let head = Head { term, holder, lead: Lead::Starting, notes, ..stored.head };
        let Some(index) = raw::put_if_unchanged(nomad, HEAD, seen_index, head.encode()?).await? else {
            return Ok(None);
        };
        let notes = Mutex::new(head.notes.clone());
        let written = tokio::sync::Mutex::new(Written { index, head, contents });
        Ok(Some(Self { nomad: nomad.clone(), term, holder, written, notes }))
    }

    pub fn term(&self) -> u64 {
        self.term
    }

    pub fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn lead(&self) -> Lead {
        self.written.lock().await.head.lead
    }

    /// Whether the head is no longer this process's. One that is missing or cannot be decoded is not.
    pub async fn is_deposed(&self) -> Result<bool, Error> {
        Ok(self.index_of_own_head().await?.is_none())
    }

    async fn index_of_own_head(&self) -> Result<Option<u64>, Error> {
        let Some(variable) = read(&self.nomad, HEAD).await? else { return Ok(None) };
        let is_own = Head::decode(&variable.items).is_ok_and(|head| head.holder == self.holder);
        Ok(is_own.then_some(variable.modify_index))
    }

    /// Stores the notes, and shows the other processes that this one is alive, or that it has ended.
    pub async fn save(&self, lead: Lead) -> Result<(), StoreError> {
        let mut written = self.written.lock().await;
        let head = Head { lead, ..written.head.clone() };
        self.write_head(&mut written, head).await
    }

    async fn write_head(&self, written: &mut Written, mut head: Head) -> Result<(), StoreError> {
        head.notes = self.notes().clone();
        let items = head.encode().map_err(StoreError::failed)?;
        loop {
            let outcome = raw::put_if_unchanged(&self.nomad, HEAD, written.index, items.clone()).await;
            if let Some(index) = outcome.map_err(StoreError::failed)? {
                written.index = index;
                written.head = head;
                return Ok(());
            }
            // A write of our own may have been stored although its reply was lost.
            let index = self.index_of_own_head().await.map_err(StoreError::failed)?;
            written.index = index.ok_or(StoreError::Deposed)?;
        }
    }

    /// Writes all the values as new chunks, and returns their paths.
    async fn write_chunks(&self, contents: &Contents) -> Result<Vec<String>, Error> {
        let batch = Uuid::new_v4().simple();
        let mut paths = Vec::new();
        for (number, text) in contents.encode_base()?.into_iter().enumerate() {
            let path = format!("{CHUNKS}{}-{batch}-{number}", self.term);
            put(&self.nomad, &path, BTreeMap::from([("data".into(), text)])).await?;
            paths.push(path);
        }
        Ok(paths)
    }

    /// A later term's chunks are left alone, since its head may be about to name them.
    async fn delete_chunks_except(&self, kept: &[String]) -> Result<(), Error> {
        let kept: BTreeSet<&String> = kept.iter().collect();
        for path in list(&self.nomad, CHUNKS).await? {
            let term =
                path.trim_start_matches(CHUNKS).split('-').next().and_then(|term| term.parse::<u64>().ok());
            if term.is_some_and(|term| term <= self.term) && !kept.contains(&path) {
                delete(&self.nomad, &path).await?;
            }
        }
        Ok(())
    }
}

/// The term was taken in [`Variables::take_over`], so these ignore their argument.
impl Store for Variables {
    async fn load(&self, _term: u64) -> Result<Values, StoreError> {
        Ok(self.written.lock().await.contents.values())
    }

    async fn commit(&self, _term: u64, writes: BTreeMap<String, Option<Vec<u8>>>) -> Result<(), StoreError> {
        let mut written = self.written.lock().await;
        let mut contents = written.contents.with(writes);
        let mut head = written.head.clone();
        // This commit may begin a drain.
        if head.lead == Lead::Idle {
            head.lead = Lead::Active;
        }
        head.recent = contents.encode_recent().map_err(StoreError::failed)?;
        let must_compact = head.is_too_large() || contents.is_mostly_deleted();
        if must_compact {
            contents = contents.compacted();
            head.chunks = self.write_chunks(&contents).await.map_err(StoreError::failed)?;
            head.recent = String::new();
        }
        self.write_head(&mut written, head).await?;
        written.contents = contents;
        if must_compact && let Err(error) = self.delete_chunks_except(&written.head.chunks).await {
            tracing::warn!("cannot delete unused variables, until the next try: {error}");
        }
        Ok(())
    }
}
