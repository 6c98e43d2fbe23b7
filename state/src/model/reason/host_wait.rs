//! Every reason for which something waits in attached mode, as a code and data.

use super::{
    advice::Advice,
    claim_wait::ClaimWait,
    upcoming::{Upcoming, UpcomingEvent},
    wait::Wait,
};
use crate::model::{Contradiction, IntentKind, Name, NodeId, Timestamp};

#[derive(Clone, Debug, PartialEq)]
pub enum HostWait {
    NotSynced,
    FeedBroken,
    /// No observation describes the node.
    UnknownNode(Name),
    /// The host has said that the node is gone, and still lists something on it.
    NodeGone(Name),
    UnknownGroup(Name),
    /// The host lists fewer allocations than the group should have.
    TooFewListed {
        listed: usize,
        count: u32,
    },
    Cordon,
    Uncordon,
    /// The node looks empty, and a fresh listing has yet to confirm that.
    Inspection,
    /// The claim's node is lost, and may write until it is powered off.
    Fence(Name),
    /// The allocation may share a volume of its lost node, and so waits for the fence, at most until then.
    FenceFirst {
        until: Timestamp,
    },
    /// The allocation's node is lost, and its claims come before its replacement.
    Release,
    /// The allocation belongs to a lost node, and so is not replaced.
    LostWithNode,
    /// The allocation was started beside this one, whose handover is not over.
    TakingOver {
        from: Name,
    },
    /// The volume's allocation is gone, and no drain needs the volume detached.
    UnusedClaim,
    /// The deadline has passed, and the drain waits for its present stage only until then.
    StageGrace {
        until: Timestamp,
    },
    /// The drain ran out of time. `left` names the first few of the `count` things that remained.
    GaveUp {
        left: Vec<String>,
        count: usize,
    },
    Action(Box<ActionWait>),
    /// A rule that standalone mode has too.
    Rule(Wait),
    ClaimRule(ClaimWait),
}

/// An intent, and how its calls have gone.
#[derive(Clone, Debug, PartialEq)]
pub struct ActionWait {
    pub node: NodeId,
    pub node_name: Name,
    pub kind: IntentKind,
    pub state: ActionState,
    pub next: Option<Upcoming>,
}

/// The latest answer stays the reason through every repeat, until another takes its place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ActionState {
    Due,
    Unanswered,
    Accepted,
    NotYet(String),
    Refused(String),
    Unsupported,
    Failed(String),
    TimedOut,
    /// The host refused an action that an earlier call may have begun.
    Disputed,
    /// It is no longer wanted, but may have begun.
    Unwanted,
    InspectionUnanswered,
    /// `None` for a time-out.
    InspectionFailed(Option<String>),
    InspectionDisagrees(Contradiction),
}

impl ActionState {
    fn code(&self) -> &'static str {
        match self {
            Self::Due => "action-due",
            Self::Unanswered => "action-unanswered",
            Self::Accepted => "action-accepted",
            Self::NotYet(_) => "action-not-yet",
            Self::Refused(_) => "action-refused",
            Self::Unsupported => "action-unsupported",
            Self::Failed(_) => "action-failed",
            Self::TimedOut => "action-timed-out",
            Self::Disputed => "action-disputed",
            Self::Unwanted => "action-unwanted",
            Self::InspectionUnanswered => "inspection-unanswered",
            Self::InspectionFailed(_) => "inspection-failed",
            Self::InspectionDisagrees(_) => "inspection-disagrees",
        }
    }
}

impl ActionWait {
    /// Whether this is a fence that the host does not get done, so that an operator may have to.
    pub fn is_failing_fence(&self) -> bool {
        let is_failing = matches!(
            self.state,
            ActionState::Refused(_)
                | ActionState::Unsupported
                | ActionState::Failed(_)
                | ActionState::TimedOut
        );
        self.kind == IntentKind::Fence && is_failing
    }
}

impl HostWait {
    /// A stable name for scripts.
    pub fn code(&self) -> &'static str {
        match self {
            Self::NotSynced => "not-synced",
            Self::FeedBroken => "feed-broken",
            Self::UnknownNode(_) => "unknown-node",
            Self::NodeGone(_) => "node-gone",
            Self::UnknownGroup(_) => "unknown-group",
            Self::TooFewListed { .. } => "too-few-listed",
            Self::Cordon => "awaiting-cordon",
            Self::Uncordon => "awaiting-uncordon",
            Self::Inspection => "awaiting-inspection",
            Self::Fence(_) | Self::FenceFirst { .. } => "awaiting-fence",
            Self::Release => "awaiting-release",
            Self::LostWithNode => "lost-with-node",
            Self::TakingOver { .. } => "taking-over",
            Self::UnusedClaim => "claim-unused",
            Self::StageGrace { .. } => "stage-grace",
            Self::GaveUp { .. } => "drain-gave-up",
            Self::Action(action) => action.state.code(),
            Self::Rule(wait) => wait.code(),
            Self::ClaimRule(wait) => wait.blocker.code(),
        }
    }

    /// What an operator can do about the wait. Most are for the host to end, in ways that only it knows.
    pub fn advice(&self) -> Option<Advice> {
        match self {
            Self::Action(action) if action.is_failing_fence() => Some(Advice::Fence { node: action.node }),
            Self::Rule(Wait::Brake { .. }) => Some(Advice::ReleaseBrake),
            Self::Rule(Wait::NodeSilent { node, .. }) => Some(Advice::Fence { node: *node }),
            Self::ClaimRule(wait) => wait.advice(),
            _ => None,
        }
    }

    /// What happens if nobody acts, and when.
    pub fn next(&self) -> Option<Upcoming> {
        match self {
            Self::StageGrace { until } => Some(UpcomingEvent::StageGivenUp.at(*until)),
            Self::Action(action) => action.next,
            Self::ClaimRule(wait) => wait.blocker.next(),
            _ => None,
        }
    }
}

/// A time in which an attached engine lacks a full sync.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FeedGap {
    pub since: Timestamp,
    /// Otherwise the engine has had no sync since its start.
    pub follows_a_sync: bool,
}
