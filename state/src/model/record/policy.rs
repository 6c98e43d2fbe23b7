//! The policies of a job's group: how it moves, restarts and rides out a silent node.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::JobKind;

const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(86_400);

/// How many allocations may be away at once, and when a new one counts as back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pace {
    pub max_parallel: u32,
    pub min_healthy_time: Duration,
    pub healthy_deadline: Duration,
}

impl Default for Pace {
    fn default() -> Self {
        Self { max_parallel: 1, min_healthy_time: Duration::from_secs(10), healthy_deadline: 5 * MINUTE }
    }
}

/// How a node restarts a task in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restart {
    pub attempts: u32,
    pub interval: Duration,
    pub delay: Duration,
    /// With its attempts spent, the task fails. Otherwise it waits for the interval to end.
    pub fail_when_spent: bool,
}

impl Restart {
    pub fn default_for(kind: JobKind) -> Self {
        let (attempts, interval) = if kind.runs_to_completion() { (3, DAY) } else { (2, 30 * MINUTE) };
        Self { attempts, interval, delay: Duration::from_secs(15), fail_when_spent: true }
    }
}

/// How a failed allocation is replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reschedule {
    pub unlimited: bool,
    pub attempts: u32,
    pub interval: Duration,
    pub delay: Duration,
    pub growth: DelayFunction,
    pub max_delay: Duration,
}

impl Reschedule {
    pub fn default_for(kind: JobKind) -> Self {
        let never = Self {
            unlimited: false,
            attempts: 0,
            interval: Duration::ZERO,
            delay: Duration::ZERO,
            growth: DelayFunction::Constant,
            max_delay: Duration::ZERO,
        };
        match kind {
            JobKind::Service => Self {
                unlimited: true,
                delay: Duration::from_secs(30),
                growth: DelayFunction::Exponential,
                max_delay: HOUR,
                ..never
            },
            JobKind::Batch => Self { attempts: 1, interval: DAY, delay: Duration::from_secs(5), ..never },
            JobKind::System | JobKind::Sysbatch => never,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DelayFunction {
    Constant,
    Exponential,
    Fibonacci,
}

/// What happens to an allocation whose node falls silent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disconnect {
    /// How long the allocation is `unknown` before it is `lost`.
    pub lost_after: Option<Duration>,
    /// Whether an `unknown` allocation gets a replacement.
    pub replace: bool,
    pub reconcile: Reconcile,
    /// How long the node lets the allocation run with no contact.
    pub stop_on_client_after: Option<Duration>,
}

impl Default for Disconnect {
    fn default() -> Self {
        Self { lost_after: None, replace: true, reconcile: Reconcile::BestScore, stop_on_client_after: None }
    }
}

/// Who stays when an allocation returns and finds a replacement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reconcile {
    BestScore,
    KeepOriginal,
    KeepReplacement,
    LongestRunning,
}
