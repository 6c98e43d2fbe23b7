//! Writes a snapshot into an empty prefix, before any server leads there.
//!
//! It holds the leader's key meanwhile, so no other server can start a new cluster or restore at the same time.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::time::sleep;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use unmoor_state::model::{RecordChange, State};

use super::{
    START_TIMEOUT, STOP_TIMEOUT, TICK,
    client::{Client, EtcdError},
    layout::{Checkpoint, Head, KeyRange, Keyspace, json},
    messages::{Compare, Grant, Granted, Ignored, LeaseId, Op, Range, RangeResponse, Txn, TxnResponse},
    new_runtime, own_member,
    write::FencedWriter,
};
use crate::{
    api::Error,
    config::StoreConfig,
    store::{
        Member, codec,
        restore::{Outcome, Source},
    },
};

const RECEIPT: &str = "restored-from";
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

struct Restore<'a> {
    keyspace: Arc<Keyspace>,
    member: Member,
    ttl: Duration,
    source: &'a Source,
    /// The snapshot, once it has been needed.
    state: Option<State>,
}

/// Blocks, and must be called outside a runtime.
pub fn into_empty_prefix(config: &StoreConfig, source: &Source) -> Result<Outcome, Error> {
    let member = own_member(config)?;
    let runtime = new_runtime()?;
    let client = runtime.block_on(async { Client::new(config) })?;
    let keyspace = Arc::new(Keyspace::new(client, config.prefix.clone()));
    let mut restore = Restore { keyspace, member, ttl: config.lease_ttl, source, state: None };
    let outcome = runtime.block_on(restore.run());
    runtime.shutdown_timeout(STOP_TIMEOUT);
    outcome.map_err(|failure| Error::unavailable(failure.to_string()))
}

async fn keep_alive(keyspace: Arc<Keyspace>, id: i64, ttl: Duration) -> Infallible {
    loop {
        sleep(ttl / 8).await;
        // If the lease is lost, the next write is refused and says so.
        let _ = keyspace.client.call::<Granted>("Lease/LeaseKeepAlive", LeaseId { id }, ttl / 3).await;
    }
}

impl Restore<'_> {
    async fn run(&mut self) -> Result<Outcome, EtcdError> {
        // Long enough for the lease of a restore that crashed to end.
        let deadline = Instant::now() + START_TIMEOUT + self.ttl * 2;
        loop {
            match self.attempt().await {
                Err(failure) if failure.is_transient && Instant::now() < deadline => sleep(TICK).await,
                outcome => return outcome,
            }
        }
    }

    async fn attempt(&mut self) -> Result<Outcome, EtcdError> {
        let view = self.keyspace.view(CALL_TIMEOUT).await?;
        if view.head_revision != 0 {
            return self.check_receipt().await;
        }
        if let Some(leader) = view.leader {
            return Err(EtcdError::transient(format!(
                "the server at {:?} leads under the prefix {:?}, so nothing was restored; if it is restoring, \
                 start this one when it is done, and otherwise stop it",
                leader.member.address, self.keyspace.prefix
            )));
        }
        let state = match &self.state {
            Some(state) => state.clone(),
            None => self.source.read().map_err(|error| EtcdError::permanent(error.to_string()))?,
        };
        self.state = Some(state.clone());

        let client = &self.keyspace.client;
        let grant = Grant { seconds: self.ttl.as_secs() as i64 };
        let Granted { id, .. } = client.call("Lease/LeaseGrant", grant, CALL_TIMEOUT).await?;
        let renewals = AbortOnDropHandle::new(tokio::spawn(keep_alive(self.keyspace.clone(), id, self.ttl)));
        let written = self.write_as_leader(id, &state).await;
        drop(renewals);
        // If this fails, the lease ends by itself.
        let _ = client.call::<Ignored>("Lease/LeaseRevoke", LeaseId { id }, CALL_TIMEOUT).await;
        written.map(|()| Outcome::Restored)
    }

    async fn check_receipt(&self) -> Result<Outcome, EtcdError> {
        let range = Range { from: self.keyspace.key(RECEIPT), ..Range::default() };
        let found: RangeResponse = self.keyspace.client.call("KV/Range", range, CALL_TIMEOUT).await?;
        if found.entries.iter().any(|entry| entry.value == self.source.receipt()) {
            return Ok(Outcome::AlreadyRestored);
        }
        Err(EtcdError::permanent(format!(
            "the prefix {:?} in etcd already holds a cluster, so nothing was restored; to keep that cluster, \
             start without --restore; to roll it back, do that and run `unmoor snapshot restore FILE`; to \
             replace it, give every server another [store] prefix",
            self.keyspace.prefix
        )))
    }

    /// Stores the state as a checkpoint. The head and the receipt appear in one transaction with its last part.
    async fn write_as_leader(&self, lease: i64, state: &State) -> Result<(), EtcdError> {
        let keyspace = &self.keyspace;
        let overtaken =
            || EtcdError::transient("another server has taken the prefix during the restore; stop it");
        let is_empty = Compare::modified_at(keyspace.key("now/head"), 0);
        let campaign = Txn {
            when: vec![Compare::created_at(keyspace.key("now/leader"), 0), is_empty.clone()],
            then: vec![Op::put(keyspace.key("now/leader"), json(&self.member)?, lease)],
        };
        let response: TxnResponse = keyspace.client.call("KV/Txn", campaign, CALL_TIMEOUT).await?;
        if !response.succeeded {
            return Err(overtaken());
        }
        let fenced_writer = FencedWriter {
            keyspace: keyspace.clone(),
            term: response.header.revision,
            term_ended: CancellationToken::new(),
        };

        let index = state.index();
        let (end, bytes) = fenced_writer
            .stage(&is_empty, KeyRange::Checkpoint, index, state.records().map(RecordChange::Put))
            .await?;
        let head = Head { format: codec::format_of(state.records()), index, nonce: 0, logged: 0 };
        let writes = vec![
            end,
            Op::put(keyspace.key("now/base"), json(&Checkpoint { index, bytes, logged: 0 })?, 0),
            Op::put(keyspace.key("now/head"), json(&head)?, 0),
            Op::put(keyspace.key(RECEIPT), self.source.receipt().into(), 0),
        ];
        fenced_writer.run(&is_empty, writes).await?.map(drop).ok_or_else(overtaken)
    }
}
