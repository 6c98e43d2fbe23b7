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
use unmoor_state::model::State;

use super::{
    START_TIME, STOP_TIME, TICK,
    client::{Client, Failure},
    layout::{Base, Change, Head, Shelf, Space, json},
    messages::{Compare, Found, Grant, Granted, Ignored, LeaseId, Op, Range, Txn, Verdict},
    new_runtime, own_member,
    write::Pen,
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
const CALL_TIME: Duration = Duration::from_secs(2);

struct Restore<'a> {
    space: Arc<Space>,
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
    let space = Arc::new(Space::new(client, config.prefix.clone()));
    let mut restore = Restore { space, member, ttl: config.lease_ttl, source, state: None };
    let outcome = runtime.block_on(restore.run());
    runtime.shutdown_timeout(STOP_TIME);
    outcome.map_err(|failure| Error::unavailable(failure.to_string()))
}

async fn keep_alive(space: Arc<Space>, id: i64, ttl: Duration) -> Infallible {
    loop {
        sleep(ttl / 8).await;
        // If the lease is lost, the next write is refused and says so.
        let _ = space.client.call::<Granted>("Lease/LeaseKeepAlive", LeaseId { id }, ttl / 3).await;
    }
}

impl Restore<'_> {
    async fn run(&mut self) -> Result<Outcome, Failure> {
        // Long enough for the lease of a restore that crashed to end.
        let deadline = Instant::now() + START_TIME + self.ttl * 2;
        loop {
            match self.attempt().await {
                Err(failure) if failure.is_passing && Instant::now() < deadline => sleep(TICK).await,
                outcome => return outcome,
            }
        }
    }

    async fn attempt(&mut self) -> Result<Outcome, Failure> {
        let view = self.space.view(CALL_TIME).await?;
        if view.head_revision != 0 {
            return self.check_receipt().await;
        }
        if let Some(leader) = view.leader {
            return Err(Failure::passing(format!(
                "the server at {:?} leads under the prefix {:?}, so nothing was restored; if it is restoring, \
                 start this one when it is done, and otherwise stop it",
                leader.member.address, self.space.prefix
            )));
        }
        let state = match &self.state {
            Some(state) => state.clone(),
            None => self.source.read().map_err(|error| Failure::lasting(error.to_string()))?,
        };
        self.state = Some(state.clone());

        let client = &self.space.client;
        let grant = Grant { seconds: self.ttl.as_secs() as i64 };
        let Granted { id, .. } = client.call("Lease/LeaseGrant", grant, CALL_TIME).await?;
        let renewals = AbortOnDropHandle::new(tokio::spawn(keep_alive(self.space.clone(), id, self.ttl)));
        let written = self.write_as_leader(id, &state).await;
        drop(renewals);
        // If this fails, the lease ends by itself.
        let _ = client.call::<Ignored>("Lease/LeaseRevoke", LeaseId { id }, CALL_TIME).await;
        written.map(|()| Outcome::Restored)
    }

    async fn check_receipt(&self) -> Result<Outcome, Failure> {
        let range = Range { from: self.space.key(RECEIPT), ..Range::default() };
        let found: Found = self.space.client.call("KV/Range", range, CALL_TIME).await?;
        if found.entries.iter().any(|entry| entry.value == self.source.receipt()) {
            return Ok(Outcome::AlreadyRestored);
        }
        Err(Failure::lasting(format!(
            "the prefix {:?} in etcd already holds a cluster, so nothing was restored; to keep that cluster, \
             start without --restore; to roll it back, do that and run `unmoor snapshot restore FILE`; to \
             replace it, give every server another [store] prefix",
            self.space.prefix
        )))
    }

    /// Stores the state as a checkpoint. The head and the receipt appear in one transaction with its last part.
    async fn write_as_leader(&self, lease: i64, state: &State) -> Result<(), Failure> {
        let space = &self.space;
        let overtaken =
            || Failure::passing("another server has taken the prefix during the restore; stop it");
        let is_empty = Compare::modified_at(space.key("now/head"), 0);
        let campaign = Txn {
            when: vec![Compare::created_at(space.key("now/leader"), 0), is_empty.clone()],
            then: vec![Op::put(space.key("now/leader"), json(&self.member)?, lease)],
        };
        let verdict: Verdict = space.client.call("KV/Txn", campaign, CALL_TIME).await?;
        if !verdict.succeeded {
            return Err(overtaken());
        }
        let pen = Pen { space: space.clone(), term: verdict.header.revision, over: CancellationToken::new() };

        let index = state.index();
        let (end, bytes) =
            pen.stage(&is_empty, (Shelf::Base, index), state.records().map(Change::Put)).await?;
        let head = Head { format: codec::format_of(state.records()), index, nonce: 0, logged: 0 };
        let writes = vec![
            end,
            Op::put(space.key("now/base"), json(&Base { index, bytes, logged: 0 })?, 0),
            Op::put(space.key("now/head"), json(&head)?, 0),
            Op::put(space.key(RECEIPT), self.source.receipt().into(), 0),
        ];
        pen.run(&is_empty, writes).await?.map(drop).ok_or_else(overtaken)
    }
}
