//! A leader's writes: commits and checkpoints. Each transaction is fenced on the leader's key.

use std::{sync::Arc, time::Duration};

use tokio::{runtime::Handle, time::sleep};
use tokio_util::sync::CancellationToken;
use unmoor_actors::{Backend, BackendError};
use unmoor_state::model::{Index, Key, Record, RecordChange, State};
use uuid::Uuid;

use super::{
    client::EtcdError,
    layout::{Checkpoint, Head, KeyRange, Keyspace, PART_BYTES, View, json},
    messages::{Compare, Op, Txn, TxnResponse},
};
use crate::store::codec;

/// After this long without an answer, the same transaction goes to the next member.
const TXN_TIMEOUT: Duration = Duration::from_secs(2);
const TRIES: usize = 20;
const RETRY: Duration = Duration::from_millis(50);
/// What a commit costs etcd besides its bytes.
const COMMIT_WEIGHT: u64 = 512;
/// A log lighter than this, or than its checkpoint, is not worth a new one.
const LIGHT_LOG: u64 = 4 << 20;

pub fn needs_checkpoint(view: &View) -> bool {
    view.head.logged.saturating_sub(view.checkpoint.logged) > view.checkpoint.bytes.max(LIGHT_LOG)
}

/// Writes to etcd, in transactions that succeed only while one term lasts.
#[derive(Clone)]
pub struct FencedWriter {
    pub keyspace: Arc<Keyspace>,
    pub term: i64,
    /// Cancelled once the term is over, which ends any wait for etcd.
    pub term_ended: CancellationToken,
}

fn not_leader() -> EtcdError {
    EtcdError::permanent("this server no longer leads; try again")
}

impl FencedWriter {
    async fn retry<T>(&self, call: impl AsyncFn() -> Result<T, EtcdError>) -> Result<T, EtcdError> {
        let tries = async {
            for _ in 1..TRIES {
                match call().await {
                    Err(failure) if failure.is_transient => sleep(RETRY).await,
                    outcome => return outcome,
                }
            }
            call().await
        };
        self.term_ended.run_until_cancelled(tries).await.unwrap_or_else(|| Err(not_leader()))
    }

    async fn view(&self) -> Result<View, EtcdError> {
        self.retry(async || self.keyspace.view(TXN_TIMEOUT).await).await
    }

    /// Gives the revision, or `None` if the term is over or `guard` no longer holds.
    pub async fn run(&self, guard: &Compare, then: Vec<Op>) -> Result<Option<i64>, EtcdError> {
        let txn = Txn {
            when: vec![Compare::created_at(self.keyspace.key("now/leader"), self.term), guard.clone()],
            then,
        };
        let response: TxnResponse =
            self.retry(async || self.keyspace.client.call("KV/Txn", txn.clone(), TXN_TIMEOUT).await).await?;
        self.keyspace.note_revision(response.header.revision);
        Ok(response.succeeded.then_some(response.header.revision))
    }

    /// Stores all parts but the last. Gives the write of that one, and the size of them all.
    pub async fn stage(
        &self,
        guard: &Compare,
        key_range: KeyRange,
        index: Index,
        changes: impl Iterator<Item = RecordChange>,
    ) -> Result<(Op, u64), EtcdError> {
        let mut bytes = Vec::new();
        let mut count = 0;
        for change in changes {
            bytes.extend(change.to_bytes().map_err(|error| EtcdError::permanent(error.to_string()))?);
            while bytes.len() > PART_BYTES {
                let key = self.keyspace.part(key_range, index, &format!("{count:08}"));
                let rest = bytes.split_off(PART_BYTES);
                let put = Op::put(key, std::mem::replace(&mut bytes, rest), 0);
                self.run(guard, vec![put]).await?.ok_or_else(not_leader)?;
                count += 1;
            }
        }
        let size = (count * PART_BYTES + bytes.len()) as u64;
        Ok((Op::put(self.keyspace.part(key_range, index, &format!("end-{count}")), bytes, 0), size))
    }

    /// Stores `state` whole, and deletes the commits that led to it. Commits go on meanwhile.
    pub async fn checkpoint(&self, view: &View, state: &State) -> Result<(), EtcdError> {
        let keyspace = &self.keyspace;
        let index = state.index();
        if index <= view.checkpoint.index {
            return Ok(());
        }
        let guard = Compare::modified_at(keyspace.key("now/base"), view.checkpoint_revision);
        let (end, bytes) =
            self.stage(&guard, KeyRange::Checkpoint, index, state.records().map(RecordChange::Put)).await?;
        let ops = vec![
            end,
            Op::put(
                keyspace.key("now/base"),
                json(&Checkpoint { index, bytes, logged: view.head.logged })?,
                0,
            ),
            Op::delete(
                keyspace.part(KeyRange::Checkpoint, 0, ""),
                keyspace.part(KeyRange::Checkpoint, index, ""),
            ),
            Op::delete(keyspace.part(KeyRange::Log, 0, ""), keyspace.part(KeyRange::Log, index, "~")),
        ];
        self.run(&guard, ops).await.map(drop)
    }
}

/// The back end of one term.
///
/// Each commit moves the head, and holds only if nothing else has. So a transaction can be repeated until it
/// is answered, and one that is still on its way after a failure is void once the next has landed.
pub struct EtcdBackend {
    fenced_writer: FencedWriter,
    runtime: Handle,
    head: (Head, i64),
}

impl EtcdBackend {
    pub fn new(fenced_writer: FencedWriter, runtime: Handle, view: &View) -> Self {
        Self { fenced_writer, runtime, head: (view.head.clone(), view.head_revision) }
    }

    async fn append(&self, index: Index, writes: &[(Key, Option<Record>)]) -> Result<(Head, i64), EtcdError> {
        let fenced_writer = &self.fenced_writer;
        let (old, old_revision) = &self.head;
        let guard = Compare::modified_at(fenced_writer.keyspace.key("now/head"), *old_revision);
        let format =
            old.format.max(codec::format_of(writes.iter().filter_map(|(_, record)| record.as_ref())));
        let mut head = Head { format, index, nonce: Uuid::new_v4().as_u64_pair().1, logged: old.logged };
        let mut ops = Vec::new();
        if index > old.index {
            let changes = writes.iter().map(|(key, record)| {
                record.clone().map_or_else(|| RecordChange::Delete(key.clone()), RecordChange::Put)
            });
            let (end, bytes) = fenced_writer.stage(&guard, KeyRange::Log, index, changes).await?;
            head.logged += bytes + COMMIT_WEIGHT;
            ops.push(end);
        } else if index < old.index || !writes.is_empty() {
            return Err(EtcdError::permanent(format!("index {index} does not follow {}", old.index)));
        }
        ops.push(Op::put(fenced_writer.keyspace.key("now/head"), json(&head)?, 0));
        if let Some(revision) = fenced_writer.run(&guard, ops).await? {
            return Ok((head, revision));
        }
        // An earlier try of this very transaction may have landed without an answer.
        let view = fenced_writer.view().await?;
        if view.head != head {
            return Err(not_leader());
        }
        Ok((head, view.head_revision))
    }
}

fn failed(failure: EtcdError) -> BackendError {
    BackendError(failure.to_string())
}

impl Backend for EtcdBackend {
    fn load(&mut self) -> Result<(Index, Vec<Record>), BackendError> {
        let read = async {
            let view = self.fenced_writer.view().await?;
            let records =
                self.fenced_writer.retry(async || self.fenced_writer.keyspace.records(&view).await).await?;
            Ok((view, records))
        };
        let (view, records) = self.runtime.block_on(read).map_err(failed)?;
        self.head = (view.head, view.head_revision);
        Ok((self.head.0.index, records))
    }

    fn commit(&mut self, index: Index, writes: &[(Key, Option<Record>)]) -> Result<(), BackendError> {
        self.head = self.runtime.block_on(self.append(index, writes)).map_err(failed)?;
        Ok(())
    }
}
