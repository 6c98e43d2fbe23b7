//! Keeps this server's lease alive, and its view of etcd fresh. Nothing else may hold this up.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    sync::{Notify, watch},
    time::{self, sleep},
};

use crate::{
    leader::state::{LeaderState, Lease, MonotonicTime},
    store::{
        Member,
        etcd::{
            client::EtcdError,
            layout::{Keyspace, View, json},
            messages::{Grant, Granted, Ignored, LeaseId, Put},
        },
    },
};

/// The shortest pause between reads, in which changes pile up. A leader has no need to hear of its own.
const READ_PAUSE: Duration = Duration::from_millis(5);
const LEADER_READ_PAUSE: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_millis(50);
/// A watch that has been silent this long may be on a frozen member.
const WATCH_SILENCE: Duration = Duration::from_secs(5);

/// One read of etcd.
#[derive(Clone, Debug)]
pub struct Observation {
    pub view: View,
    /// When the read was sent.
    pub at: Instant,
    /// The ID of this server's lease.
    pub lease: i64,
}

pub struct LeaseKeeper {
    pub keyspace: Arc<Keyspace>,
    pub member: Member,
    pub ttl: Duration,
    pub leader_state: Arc<LeaderState>,
    pub observations: watch::Sender<Option<Observation>>,
}

#[derive(Default)]
struct OwnLease {
    /// With the time at which its last renewal was sent.
    lease: Option<(i64, MonotonicTime)>,
    is_announced: bool,
}

impl LeaseKeeper {
    pub async fn run(self) -> Infallible {
        let changed = Notify::new();
        tokio::select! { never = self.keep_alive(&changed) => never, never = self.watch(&changed) => never }
    }

    fn renewal_interval(&self) -> Duration {
        self.ttl / 8
    }

    fn timeout(&self) -> Duration {
        self.ttl / 3
    }

    /// The watch only says when to read, so nothing is missed if it breaks or its history is compacted.
    async fn watch(&self, changed: &Notify) -> Infallible {
        loop {
            if let Ok(mut events) = self.keyspace.client.watch(self.keyspace.now(), self.timeout()).await {
                while let Ok(Some(Ignored {})) = time::timeout(WATCH_SILENCE, events.next()).await {
                    changed.notify_one();
                }
            }
            sleep(RETRY * 4).await;
        }
    }

    async fn keep_alive(&self, changed: &Notify) -> Infallible {
        let mut own_lease = OwnLease::default();
        loop {
            match self.renew_and_read(&mut own_lease).await {
                Ok(is_leading) => {
                    let pause = if is_leading { LEADER_READ_PAUSE } else { READ_PAUSE };
                    sleep(pause).await;
                    let _ = time::timeout(self.renewal_interval().saturating_sub(pause), changed.notified())
                        .await;
                }
                Err(failure) => {
                    self.leader_state.set_error(Some(failure.to_string()));
                    sleep(if failure.is_transient { RETRY } else { self.renewal_interval() }).await;
                }
            }
        }
    }

    async fn renew(&self, own_lease: &mut OwnLease) -> Result<(i64, MonotonicTime), EtcdError> {
        let client = &self.keyspace.client;
        let timeout = self.timeout();
        if let Some((id, _)) =
            own_lease.lease.filter(|(_, renewed)| renewed.elapsed() >= self.renewal_interval())
        {
            let sent = MonotonicTime::now();
            let reply: Granted = client.call("Lease/LeaseKeepAlive", LeaseId { id }, timeout).await?;
            own_lease.lease = (reply.seconds > 0).then_some((id, sent));
        }
        let (id, renewed) = match own_lease.lease {
            Some(lease) => lease,
            None => {
                // Nothing may be written under a newer format.
                self.keyspace.view(timeout).await?;
                let sent = MonotonicTime::now();
                let seconds = self.ttl.as_secs() as i64;
                let reply: Granted = client.call("Lease/LeaseGrant", Grant { seconds }, timeout).await?;
                *own_lease = OwnLease { lease: Some((reply.id, sent)), is_announced: false };
                (reply.id, sent)
            }
        };
        if !own_lease.is_announced {
            let put = Put {
                key: self.keyspace.key(&format!("now/member/{id:x}")),
                value: json(&self.member)?,
                lease: id,
            };
            let Ignored {} = client.call("KV/Put", put, timeout).await?;
            own_lease.is_announced = true;
        }
        Ok((id, renewed))
    }

    /// Returns whether the leader's key is this server's.
    ///
    /// A renewal counts only once a later read has reached a majority, since an etcd leader that is cut off
    /// still grants renewals for a moment. A fifth of the TTL is left for clocks that run apart.
    async fn renew_and_read(&self, own_lease: &mut OwnLease) -> Result<bool, EtcdError> {
        let (lease, renewed) = self.renew(own_lease).await?;
        let at = Instant::now();
        let view = self.keyspace.view(self.timeout()).await?;
        let own =
            view.leader.as_ref().filter(|leader| leader.lease == lease).map(|leader| leader.term as u64);
        self.leader_state.election.send_modify(|election| {
            election.lease = own.map(|term| Lease { term, renewed, valid_for: self.ttl * 4 / 5 });
            election.members.clone_from(&view.members);
        });
        self.observations.send_replace(Some(Observation { view, at, lease }));
        Ok(own.is_some())
    }
}
