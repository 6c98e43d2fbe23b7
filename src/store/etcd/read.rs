//! Reads checkpoints and commits, page by page at one revision.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use unmoor_state::model::{Index, Interner, Key, Record, RecordChange};

use super::{
    client::EtcdError,
    layout::{KeyRange, Keyspace, View},
    messages::{Range, RangeResponse},
};

const PAGE_KEYS: i64 = 64;
const PAGE_TIMEOUT: Duration = Duration::from_secs(10);

pub type Writes = Vec<(Key, Option<Record>)>;

fn decode(mut bytes: &[u8]) -> Result<Writes, rmp_serde::decode::Error> {
    let mut writes = Writes::new();
    let mut interner = Interner::default();
    while !bytes.is_empty() {
        writes.push(match RecordChange::take_from(&mut bytes)? {
            RecordChange::Put(record) => (record.key(), Some(interner.intern(record))),
            RecordChange::Delete(key) => (key, None),
        });
    }
    Ok(writes)
}

impl Keyspace {
    /// Hands over each whole checkpoint or commit within `indexes`, oldest first. The last one must be there.
    pub async fn read(
        &self,
        key_range: KeyRange,
        indexes: RangeInclusive<Index>,
        revision: i64,
        mut take: impl FnMut(Index, Writes),
    ) -> Result<(), EtcdError> {
        let mut from = self.part(key_range, *indexes.start(), "");
        let to = self.part(key_range, *indexes.end(), "~");
        let mut parts: Vec<Vec<u8>> = Vec::new();
        let mut index_of_parts = 0;
        let mut last = None;
        while !indexes.is_empty() {
            let range = Range { from, to: to.clone(), limit: PAGE_KEYS, revision };
            let page: RangeResponse = self.client.call("KV/Range", range, PAGE_TIMEOUT).await?;
            from = page.entries.last().map(|entry| [&entry.key[..], &[0]].concat()).unwrap_or_default();
            for entry in page.entries {
                let name = String::from_utf8_lossy(&entry.key);
                let mut words = name.rsplit('/');
                let (part, index) = words.next().zip(words.next()).unwrap_or_default();
                let index: Index = index.parse().map_err(|_| self.damaged("a key has no index"))?;
                if index != index_of_parts {
                    index_of_parts = index;
                    parts.clear();
                }
                let Some(count) = part.strip_prefix("end-") else {
                    // Leftovers of a longer try may follow a gap.
                    if part.parse() == Ok(parts.len()) {
                        parts.push(entry.value);
                    }
                    continue;
                };
                let count = count.parse().ok().filter(|count| *count <= parts.len());
                parts.truncate(count.ok_or_else(|| self.damaged(format!("index {index} lacks a part")))?);
                parts.push(entry.value);
                take(
                    index,
                    decode(&std::mem::take(&mut parts).concat()).map_err(|error| self.damaged(error))?,
                );
                last = Some(index);
            }
            if !page.more {
                if last != Some(*indexes.end()) {
                    return Err(self.damaged(format!("index {} is missing", indexes.end())));
                }
                break;
            }
        }
        Ok(())
    }

    /// Every record, as of the view.
    pub async fn records(&self, view: &View) -> Result<Vec<Record>, EtcdError> {
        let mut records = BTreeMap::new();
        let mut take = |_, writes: Writes| {
            for (key, record) in writes {
                match record {
                    Some(record) => records.insert(key, record),
                    None => records.remove(&key),
                };
            }
        };
        let checkpoint = view.checkpoint.index;
        self.read(KeyRange::Checkpoint, checkpoint.max(1)..=checkpoint, view.revision, &mut take).await?;
        self.read(KeyRange::Log, checkpoint.saturating_add(1)..=view.head.index, view.revision, &mut take)
            .await?;
        Ok(records.into_values().collect())
    }
}
