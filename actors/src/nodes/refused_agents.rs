//! Remembers for a while which agents were refused, so that an operator can see them.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use unmoor_state::model::{IdentityRefusal, Name, NodeId, SessionId, Timestamp};

use super::heartbeats::Uptime;

/// A refused agent asks again every few seconds. One that has not for this long is gone.
const REMEMBERED_FOR: Duration = Duration::from_secs(30);
/// A machine that has rebooted waits for a heartbeat TTL at most.
const LONGEST_USUAL_WAIT: Duration = Duration::from_secs(60);
const MOST_REMEMBERED: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RefusedAgent {
    pub node: NodeId,
    /// The name that the agent gave.
    pub name: Name,
    pub refusal: IdentityRefusal,
    pub since: Timestamp,
    first_asked: Uptime,
    last_asked: Uptime,
}

impl RefusedAgent {
    fn is_recent(&self, now: Uptime) -> bool {
        now < self.last_asked + REMEMBERED_FOR
    }

    fn may_be_rebooting(&self, now: Uptime) -> bool {
        self.refusal == IdentityRefusal::SessionPending && now < self.first_asked + LONGEST_USUAL_WAIT
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct AgentKey {
    pub node: NodeId,
    pub session: Option<SessionId>,
}

#[derive(Default)]
pub(super) struct RefusedAgents(Mutex<BTreeMap<AgentKey, RefusedAgent>>);

impl RefusedAgents {
    pub fn first_asked(&self, key: AgentKey) -> Option<Uptime> {
        self.0.lock().get(&key).map(|agent| agent.first_asked)
    }

    pub fn forget(&self, key: AgentKey) {
        self.0.lock().remove(&key);
    }

    pub fn remember(
        &self,
        key: AgentKey,
        name: Name,
        refusal: IdentityRefusal,
        uptime: Uptime,
        now: Timestamp,
    ) {
        let mut refused = self.0.lock();
        refused.retain(|_, agent| agent.is_recent(uptime));
        let earlier = refused.remove(&key);
        if refused.len() >= MOST_REMEMBERED {
            return;
        }
        let is_new = earlier.as_ref().is_none_or(|earlier| earlier.refusal != refusal);
        if is_new && refusal != IdentityRefusal::SessionPending {
            tracing::warn!(node_id = %key.node, agent = &*name, "refusing an agent: {refusal}");
        }
        let since = earlier.as_ref().map_or(now, |earlier| earlier.since);
        let first_asked = earlier.map_or(uptime, |earlier| earlier.first_asked);
        refused.insert(
            key,
            RefusedAgent { node: key.node, name, refusal, since, first_asked, last_asked: uptime },
        );
    }

    pub fn needing_attention(&self, now: Uptime) -> Vec<RefusedAgent> {
        let refused = self.0.lock();
        refused
            .values()
            .filter(|agent| agent.is_recent(now))
            .filter(|agent| !agent.may_be_rebooting(now))
            .cloned()
            .collect()
    }
}
