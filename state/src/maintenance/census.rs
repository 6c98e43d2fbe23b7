//! How much of a lost node's datacenter is silent. If most of it is, the likely cause is the network.

use std::time::Duration;

use crate::model::{HostLiveness, Node, NodeEventKind, NodeStatus, State, Timestamp};

/// A node that went silent this long before another was not cut off together with it.
const UNRELATED_AFTER: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Census {
    pub heard: usize,
    /// For no known reason.
    pub silent: usize,
    /// With those whose silence has a reason.
    pub size: usize,
}

impl Census {
    pub fn around(state: &State, node: &Node) -> Self {
        let datacenter = &node.profile.datacenter;
        let mut census = Self { heard: state.members_of(datacenter), silent: 0, size: 0 };
        for other in state.silent_nodes().filter(|other| other.profile.datacenter == *datacenter) {
            if other.status == NodeStatus::Disconnected {
                census.heard = census.heard.saturating_sub(1);
            }
            let has_left = is_off(other) || was_drained_before_its_silence(state, other);
            let is_long_gone = silent_since(state, other) + UNRELATED_AFTER < silent_since(state, node);
            if other.id == node.id || !(has_left || is_long_gone) {
                census.silent += 1;
            }
            census.size += 1;
        }
        census.size += census.heard;
        // A node that has been collected since the majority went silent has not been heard either.
        let earlier_size = state.fence_attempt(node.id).map_or(0, |attempt| attempt.datacenter_size);
        census.silent += earlier_size.saturating_sub(census.size);
        census
    }

    pub fn is_mostly_silent(self) -> bool {
        self.silent > self.heard
    }
}

pub(super) fn is_off(node: &Node) -> bool {
    node.fenced || node.host.is_some_and(|host| host.liveness == HostLiveness::Off)
}

/// When the node's present silence began. Its status may have changed since, when a brake or a `lost_after` let go of it.
///
/// A host may know of a silence from before this engine began. Its clock is not ours, so no delay rests on this.
pub(super) fn silent_since(state: &State, node: &Node) -> Timestamp {
    let missed =
        node.events.iter().rfind(|event| matches!(event.what, NodeEventKind::HeartbeatMissed { .. }));
    let noticed_at = missed.map_or(node.status_since, |event| event.at);
    match node.host.and_then(|host| host.silent_since) {
        Some(since) => state.clock_offset().timestamp(since).min(noticed_at),
        None => noticed_at,
    }
}

/// A drain explains only a silence that came after it. A node that was cut off and then drained is still cut off.
fn was_drained_before_its_silence(state: &State, node: &Node) -> bool {
    let Some(last_drain) = &node.last_drain else { return false };
    if !node.is_drained() || last_drain.ended_in_silence {
        return false;
    }
    last_drain.updated_at <= silent_since(state, node)
}
