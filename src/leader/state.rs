//! Whether this server leads, as its requests and its host see it.
#![cfg_attr(not(feature = "etcd"), allow(dead_code, reason = "a server without etcd is always alone"))]

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::watch;
use unmoor_actors::{Clock, EngineContext, SystemClock};

use crate::{api::NO_LEADER, store::Member};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    /// The only server, with a store of its own.
    Alone,
    /// In the context's term, for as long as the lease is valid.
    Leader,
    /// With the leader's address, if there is one.
    Follower(Option<String>),
}

/// A role, and the context that goes with it. Each change of role makes a new one.
pub struct RoleContext {
    pub role: Role,
    pub context: Arc<EngineContext>,
}

/// A reading of the monotonic clock. Unlike `Instant`, it counts time in which the machine is suspended.
#[derive(Clone, Copy, Debug)]
pub struct MonotonicTime(Duration);

impl MonotonicTime {
    pub fn now() -> Self {
        Self(SystemClock.monotonic())
    }

    pub fn elapsed(&self) -> Duration {
        SystemClock.monotonic().saturating_sub(self.0)
    }
}

/// Nobody else can lead until `sure_for` after `renewed`.
#[derive(Clone, Copy, Debug)]
pub struct Lease {
    pub term: u64,
    pub renewed: MonotonicTime,
    pub valid_for: Duration,
}

/// What the election last learned from etcd.
#[derive(Clone, Debug, Default)]
pub struct ElectionStatus {
    pub lease: Option<Lease>,
    /// When the replica last held all that was stored.
    pub caught_up: Option<Instant>,
    pub members: Vec<Member>,
    /// Why etcd cannot be used.
    pub error: Option<String>,
}

/// Written by the election, and read by requests.
pub struct LeaderState {
    pub role_context: watch::Sender<Arc<RoleContext>>,
    pub election: watch::Sender<ElectionStatus>,
}

impl LeaderState {
    pub fn new(role: Role, context: Arc<EngineContext>) -> Arc<Self> {
        Arc::new(Self {
            role_context: watch::Sender::new(Arc::new(RoleContext { role, context })),
            election: Default::default(),
        })
    }

    pub fn role_context(&self) -> Arc<RoleContext> {
        self.role_context.borrow().clone()
    }

    pub fn context(&self) -> Arc<EngineContext> {
        self.role_context.borrow().context.clone()
    }

    /// Whether the state behind `role_context` is certain to be the latest.
    pub fn is_current(&self, role_context: &RoleContext) -> bool {
        match role_context.role {
            Role::Alone => true,
            Role::Leader => self.holds_lease(role_context.context.term),
            Role::Follower(_) => false,
        }
    }

    pub fn holds_lease(&self, term: u64) -> bool {
        self.election.borrow().lease.is_some_and(|it| it.term == term && it.renewed.elapsed() < it.valid_for)
    }

    pub fn knows_a_leader(&self, role_context: &RoleContext) -> bool {
        self.is_current(role_context) || matches!(role_context.role, Role::Follower(Some(_)))
    }

    /// Resolves once the server no longer has that role.
    pub async fn role_changed(&self, role_context: &Arc<RoleContext>) {
        // The sender is `self`'s, so the wait cannot fail.
        let _ = self.role_context.subscribe().wait_for(|now| !Arc::ptr_eq(now, role_context)).await;
    }

    /// Resolves once the engine has given up, with the cause.
    #[cfg(feature = "server")]
    pub async fn failed(&self) -> String {
        loop {
            let role_context = self.role_context();
            tokio::select! {
                biased;
                cause = role_context.context.store.until_given_up() => return cause,
                () = self.role_changed(&role_context) => {}
            }
        }
    }

    /// Of several errors in a row, only the first is logged.
    pub fn set_error(&self, error: Option<String>) {
        self.election.send_modify(|election| {
            if let Some(first) = &error
                && election.error.is_none()
            {
                tracing::warn!("{first}");
            }
            election.error = error;
        });
    }

    pub fn no_leader(&self) -> String {
        let cause = self.election.borrow().error.clone();
        format!("{NO_LEADER}: {}", cause.as_deref().unwrap_or("an election is under way; try again"))
    }
}
