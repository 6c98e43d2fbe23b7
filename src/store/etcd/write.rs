//! A leader's writes: commits and checkpoints. Each transaction is fenced on the leader's key.

use std::{sync::Arc, time::Duration};

use tokio::{runtime::Handle, time::sleep};
use tokio_util::sync::CancellationToken;
use unmoor_actors::{Backend, BackendError};
use unmoor_state::model::{Index, Key, Record, State};
use uuid::Uuid;

use super::{
    client::Failure,
    layout::{Base, Change, Head, PART_BYTES, Shelf, Space, View, json},
    messages::{Compare, Op, Txn, Verdict},
};
use crate::store::codec;

/// After this long without an answer, the same transaction goes to the next member.
const TXN_TIME: Duration = Duration::from_secs(2);
const TRIES: usize = 20;
const RETRY: Duration = Duration::from_millis(50);
/// What a commit costs etcd besides its bytes.
const COMMIT_WEIGHT: u64 = 512;
/// A log lighter than this, or than its checkpoint, is not worth a new one.
const LIGHT_LOG: u64 = 4 << 20;

pub fn needs_checkpoint(view: &View) -> bool {
    view.head.logged.saturating_sub(view.base.logged) > view.base.bytes.max(LIGHT_LOG)
}

/// The right to write in one term.
#[derive(Clone)]
pub struct Pen {
    pub space: Arc<Space>,
    pub term: i64,
    /// Cancelled once the term is over, which ends any wait for etcd.
    pub over: CancellationToken,
}

fn deposed() -> Failure {
    Failure::lasting("this server no longer leads; try again")
}

impl Pen {
    async fn insist<T>(&self, call: impl AsyncFn() -> Result<T, Failure>) -> Result<T, Failure> {
        let tries = async {
            for _ in 1..TRIES {
                match call().await {
                    Err(failure) if failure.is_passing => sleep(RETRY).await,
                    outcome => return outcome,
                }
            }
            call().await
        };
        self.over.run_until_cancelled(tries).await.unwrap_or_else(|| Err(deposed()))
    }

    async fn view(&self) -> Result<View, Failure> {
        self.insist(async || self.space.view(TXN_TIME).await).await
    }

    /// Gives the revision, or `None` if the term is over or `guard` no longer holds.
    pub async fn run(&self, guard: &Compare, then: Vec<Op>) -> Result<Option<i64>, Failure> {
        let txn = Txn {
            when: vec![Compare::created_at(self.space.key("now/leader"), self.term), guard.clone()],
            then,
        };
        let verdict: Verdict =
            self.insist(async || self.space.client.call("KV/Txn", txn.clone(), TXN_TIME).await).await?;
        self.space.note_revision(verdict.header.revision);
        Ok(verdict.succeeded.then_some(verdict.header.revision))
    }

    /// Stores all parts but the last. Gives the write of that one, and the size of them all.
    pub async fn stage(
        &self,
        guard: &Compare,
        (shelf, index): (Shelf, Index),
        changes: impl Iterator<Item = Change>,
    ) -> Result<(Op, u64), Failure> {
        let (mut bytes, mut count) = (Vec::new(), 0);
        for change in changes {
            rmp_serde::encode::write_named(&mut bytes, &change)
                .map_err(|error| Failure::lasting(error.to_string()))?;
            while bytes.len() > PART_BYTES {
                let (key, rest) =
                    (self.space.part(shelf, index, &format!("{count:08}")), bytes.split_off(PART_BYTES));
                let put = Op::put(key, std::mem::replace(&mut bytes, rest), 0);
                self.run(guard, vec![put]).await?.ok_or_else(deposed)?;
                count += 1;
            }
        }
        let size = (count * PART_BYTES + bytes.len()) as u64;
        Ok((Op::put(self.space.part(shelf, index, &format!("end-{count}")), bytes, 0), size))
    }

    /// Stores `state` whole, and deletes the commits that led to it. Commits go on meanwhile.
    pub async fn checkpoint(&self, view: &View, state: &State) -> Result<(), Failure> {
        let (space, index) = (&self.space, state.index());
        if index <= view.base.index {
            return Ok(());
        }
        let guard = Compare::modified_at(space.key("now/base"), view.base_revision);
        let (end, bytes) = self.stage(&guard, (Shelf::Base, index), state.records().map(Change::Put)).await?;
        let ops = vec![
            end,
            Op::put(space.key("now/base"), json(&Base { index, bytes, logged: view.head.logged })?, 0),
            Op::delete(space.part(Shelf::Base, 0, ""), space.part(Shelf::Base, index, "")),
            Op::delete(space.part(Shelf::Log, 0, ""), space.part(Shelf::Log, index, "~")),
        ];
        self.run(&guard, ops).await.map(drop)
    }
}

/// The back end of one term.
///
/// Each commit moves the head, and holds only if nothing else has. So a transaction can be repeated until it
/// is answered, and one that is still on its way after a failure is void once the next has landed.
pub struct Log {
    pen: Pen,
    runtime: Handle,
    head: (Head, i64),
}

impl Log {
    pub fn new(pen: Pen, runtime: Handle, view: &View) -> Self {
        Self { pen, runtime, head: (view.head.clone(), view.head_revision) }
    }

    async fn append(&self, index: Index, writes: &[(Key, Option<Record>)]) -> Result<(Head, i64), Failure> {
        let (pen, (old, old_revision)) = (&self.pen, &self.head);
        let guard = Compare::modified_at(pen.space.key("now/head"), *old_revision);
        let format =
            old.format.max(codec::format_of(writes.iter().filter_map(|(_, record)| record.as_ref())));
        let mut head = Head { format, index, nonce: Uuid::new_v4().as_u64_pair().1, logged: old.logged };
        let mut ops = Vec::new();
        if index > old.index {
            let changes = writes
                .iter()
                .map(|(key, record)| record.clone().map_or_else(|| Change::Delete(key.clone()), Change::Put));
            let (end, bytes) = pen.stage(&guard, (Shelf::Log, index), changes).await?;
            head.logged += bytes + COMMIT_WEIGHT;
            ops.push(end);
        } else if index < old.index || !writes.is_empty() {
            return Err(Failure::lasting(format!("index {index} does not follow {}", old.index)));
        }
        ops.push(Op::put(pen.space.key("now/head"), json(&head)?, 0));
        if let Some(revision) = pen.run(&guard, ops).await? {
            return Ok((head, revision));
        }
        let view = pen.view().await?;
        (view.head == head).then_some((head, view.head_revision)).ok_or_else(deposed)
    }
}

fn failed(failure: Failure) -> BackendError {
    BackendError(failure.to_string())
}

impl Backend for Log {
    fn load(&mut self) -> Result<(Index, Vec<Record>), BackendError> {
        let read = async {
            let view = self.pen.view().await?;
            let records = self.pen.insist(async || self.pen.space.records(&view).await).await?;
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
