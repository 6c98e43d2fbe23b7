//! Keeps this server's lease alive, and its view of etcd fresh. Nothing else may hold this up.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use crate::{
    leader::state::{Lease, Moment, Post},
    store::{
        Member,
        etcd::{
            client::Failure,
            layout::{Space, View, json},
            messages::{Grant, Granted, Ignored, LeaseId, Put},
        },
    },
};

/// The shortest pause between looks, in which changes pile up. A leader has no need to hear of its own.
const PACE: Duration = Duration::from_millis(5);
const LEADERS_PACE: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_millis(50);
/// A watch that has been silent this long may be on a frozen member.
const WATCH_SILENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Sighting {
    pub view: View,
    /// When it was asked for.
    pub at: Instant,
    /// This server's.
    pub lease: i64,
}

pub struct Presence {
    pub space: Arc<Space>,
    pub member: Member,
    pub ttl: Duration,
    pub post: Arc<Post>,
    pub sightings: watch::Sender<Option<Sighting>>,
}

#[derive(Default)]
struct Held {
    /// With the time at which its last renewal was sent.
    lease: Option<(i64, Moment)>,
    is_announced: bool,
}

impl Presence {
    pub async fn run(self) -> Infallible {
        let changed = Notify::new();
        tokio::select! { never = self.keep(&changed) => never, never = self.watch(&changed) => never }
    }

    fn renewal(&self) -> Duration {
        self.ttl / 8
    }

    fn patience(&self) -> Duration {
        self.ttl / 3
    }

    /// The watch only says when to look, so nothing is missed if it breaks or its history is compacted.
    async fn watch(&self, changed: &Notify) -> Infallible {
        loop {
            if let Ok(mut events) = self.space.client.watch(self.space.now(), self.patience()).await {
                while let Ok(Some(Ignored {})) = timeout(WATCH_SILENCE, events.next()).await {
                    changed.notify_one();
                }
            }
            sleep(RETRY * 4).await;
        }
    }

    async fn keep(&self, changed: &Notify) -> Infallible {
        let mut held = Held::default();
        loop {
            match self.look(&mut held).await {
                Ok(is_leading) => {
                    let pace = if is_leading { LEADERS_PACE } else { PACE };
                    sleep(pace).await;
                    let _ = timeout(self.renewal().saturating_sub(pace), changed.notified()).await;
                }
                Err(failure) => {
                    self.post.set_trouble(Some(failure.to_string()));
                    sleep(if failure.is_passing { RETRY } else { self.renewal() }).await;
                }
            }
        }
    }

    async fn renew(&self, held: &mut Held) -> Result<(i64, Moment), Failure> {
        let (client, patience) = (&self.space.client, self.patience());
        if let Some((id, _)) = held.lease.filter(|(_, renewed)| renewed.elapsed() >= self.renewal()) {
            let sent = Moment::now();
            let reply: Granted = client.call("Lease/LeaseKeepAlive", LeaseId { id }, patience).await?;
            held.lease = (reply.seconds > 0).then_some((id, sent));
        }
        let (id, renewed) = match held.lease {
            Some(lease) => lease,
            None => {
                // Nothing may be written under a newer format.
                self.space.view(patience).await?;
                let (sent, seconds) = (Moment::now(), self.ttl.as_secs() as i64);
                let reply: Granted = client.call("Lease/LeaseGrant", Grant { seconds }, patience).await?;
                *held = Held { lease: Some((reply.id, sent)), is_announced: false };
                (reply.id, sent)
            }
        };
        if !held.is_announced {
            let put = Put {
                key: self.space.key(&format!("now/member/{id:x}")),
                value: json(&self.member)?,
                lease: id,
            };
            let Ignored {} = client.call("KV/Put", put, patience).await?;
            held.is_announced = true;
        }
        Ok((id, renewed))
    }

    /// Returns whether the leader's key is this server's.
    ///
    /// A renewal counts only once a later read has reached a majority, since an etcd leader that is cut off
    /// still grants renewals for a moment. A fifth of the TTL is left for clocks that run apart.
    async fn look(&self, held: &mut Held) -> Result<bool, Failure> {
        let ((lease, renewed), at) = (self.renew(held).await?, Instant::now());
        let view = self.space.view(self.patience()).await?;
        let own =
            view.leader.as_ref().filter(|leader| leader.lease == lease).map(|leader| leader.term as u64);
        self.post.news.send_modify(|news| {
            news.lease = own.map(|term| Lease { term, renewed, sure_for: self.ttl * 4 / 5 });
            news.members.clone_from(&view.members);
        });
        self.sightings.send_replace(Some(Sighting { view, at, lease }));
        Ok(own.is_some())
    }
}
