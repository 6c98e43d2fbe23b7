//! All that the host and its operator do and see. The checker reads nothing else.

use std::{fmt, sync::Arc, time::Duration};

use super::cluster::{Cluster, Fact, Id, Mount};
use crate::api::{
    DrainState,
    attach::{Action, ActionKind},
};

/// One call of `Orchestrator::perform`.
#[derive(Clone, Debug)]
pub struct Call {
    pub number: u64,
    pub action: Action,
}

/// What has come of a call, whatever the engine was told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    CarriedOut,
    NoEffect,
    /// The host has dropped every call with this action's ID.
    Refused,
}

/// What the operator has asked for one node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DrainOrder {
    /// The earliest time at which its deadline can pass.
    pub force_from: Option<Duration>,
    /// It belongs to a fleet drain whose deadline must keep the budgets.
    pub keeps_budgets: bool,
    pub ignores_system: bool,
}

#[derive(Clone, Debug)]
pub enum Event {
    /// The truth has changed.
    Changed {
        version: u64,
        fact: Fact,
    },
    BeganWriting(Mount),
    StoppedWriting(Mount),
    EngineStarted {
        term: u64,
    },
    EngineKilled,
    /// The engine was told so.
    FeedBroken,
    /// The engine was given a listing of the truth at that version.
    Synced {
        version: u64,
        listing: Arc<Cluster>,
    },
    /// The engine was given an observation.
    Reported {
        version: u64,
        fact: Fact,
    },
    Asked(Call),
    Handled(Call, Outcome),
    /// How the engine's call has ended, if it was still waiting.
    Answered {
        call: u64,
        answer: &'static str,
    },
    Inspected {
        node: Id,
    },
    /// `None` puts the node back into service.
    Ordered {
        node: Id,
        order: Option<DrainOrder>,
    },
    /// What `Engine::drain_progress` says of a node that has an order.
    DrainSeen {
        node: Id,
        state: DrainState,
        reason: Option<String>,
    },
    /// From `Engine::health`, or the error of a call that must work.
    EngineFault(String),
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let forced = if self.action.is_forced { "by force, " } else { "" };
        write!(f, "call {} ({forced}", self.number)?;
        match &self.action.kind {
            ActionKind::Cordon { node } => write!(f, "cordon {node})"),
            ActionKind::Uncordon { node } => write!(f, "uncordon {node})"),
            ActionKind::Move { allocation, node } => write!(f, "move {allocation} off {node})"),
            ActionKind::StartReplacement { allocation, .. } => {
                write!(f, "start a replacement for {allocation})")
            }
            ActionKind::Stop { allocation, node } => write!(f, "stop {allocation} on {node})"),
            ActionKind::Fence { node } => write!(f, "fence {node})"),
            ActionKind::ReleaseClaim { volume, node } => write!(f, "release {volume} on {node})"),
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Changed { version, fact } => write!(f, "host: {fact} (version {version})"),
            Self::BeganWriting(mount) => write!(f, "host: writes to {mount} begin"),
            Self::StoppedWriting(mount) => write!(f, "host: writes to {mount} end"),
            Self::EngineStarted { term } => write!(f, "engine: starts in term {term}"),
            Self::EngineKilled => write!(f, "engine: is killed"),
            Self::FeedBroken => write!(f, "feed: broken"),
            Self::Synced { version, .. } => write!(f, "feed: sync at version {version}"),
            Self::Reported { version, fact } => write!(f, "feed: {fact} (version {version})"),
            Self::Asked(call) => write!(f, "engine: {call}, ID {}", call.action.id),
            Self::Handled(call, Outcome::CarriedOut) => write!(f, "host: carries out {call}"),
            Self::Handled(call, Outcome::NoEffect) => write!(f, "host: does nothing for {call}"),
            Self::Handled(call, Outcome::Refused) => write!(f, "host: refuses {call}"),
            Self::Answered { call, answer } => write!(f, "host: answer to call {call}: {answer}"),
            Self::Inspected { node } => write!(f, "engine: inspects {node}"),
            Self::Ordered { node, order: None } => write!(f, "operator: puts {node} into service"),
            Self::Ordered { node, order: Some(order) } => write!(f, "operator: drains {node}, {order:?}"),
            Self::DrainSeen { node, state, reason } => {
                write!(f, "engine: {node} is {state:?}")?;
                reason.as_ref().map_or(Ok(()), |reason| write!(f, ": {reason}"))
            }
            Self::EngineFault(fault) => write!(f, "engine: {fault}"),
        }
    }
}
