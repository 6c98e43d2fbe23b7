//! A node's drain: what was asked, its stage, and how the last one ended.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use crate::model::{JobKey, Labels, Name, Timestamp, TokenId};

/// What an operator asks of a drain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DrainSpec {
    pub deadline: Deadline,
    pub ignore_system_jobs: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Deadline {
    Never,
    After(Duration),
    /// Stop all work now, ignoring availability budgets.
    Now,
}

impl Deadline {
    pub fn reached_from(self, now: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Never => None,
            Self::After(span) => Some(now + span),
            Self::Now => Some(now),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drain {
    pub spec: DrainSpec,
    pub started_at: Timestamp,
    /// From when work is stopped whatever the budgets say.
    pub force_at: Option<Timestamp>,
    pub stage: Stage,
    /// When this stage began or last told work to stop.
    pub stage_since: Timestamp,
    /// It is part of a fleet drain, which pauses rather than let the deadline take a service below its floor.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_budgets: bool,
}

impl Drain {
    /// The deadline came and would have broken a budget, so the drain goes on without one.
    pub fn is_deadline_suspended(&self) -> bool {
        self.force_at.is_none() && self.spec.deadline != Deadline::Never
    }

    pub fn is_overdue(&self, now: Timestamp) -> bool {
        self.force_at.is_some_and(|at| at <= now)
    }

    /// Whether it goes as far as a drain with that spec would from `now`, and gets there no later.
    pub fn is_at_least_as_strict_as(&self, spec: DrainSpec, now: Timestamp) -> bool {
        let is_sooner =
            self.force_at.is_some_and(|at| spec.deadline.reached_from(now).is_none_or(|other| at <= other));
        is_sooner && (spec.ignore_system_jobs || !self.spec.ignore_system_jobs)
    }

    /// The stages that this drain goes through, in order.
    pub fn stages(&self) -> &'static [Stage] {
        const ALL: [Stage; 5] =
            [Stage::Work, Stage::WorkClaims, Stage::System, Stage::SystemClaims, Stage::Plugins];
        if self.spec.ignore_system_jobs { &ALL[..2] } else { &ALL }
    }
}

/// A drain empties a node in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    /// Service and batch jobs.
    Work,
    WorkClaims,
    /// System and sysbatch jobs.
    System,
    SystemClaims,
    /// Storage plugins, of any type of job.
    Plugins,
}

impl Stage {
    /// The stage that waits for the claims of this one's work.
    pub fn of_claims(self) -> Self {
        if self == Self::Work { Self::WorkClaims } else { Self::SystemClaims }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Work => "service and batch work",
            Self::System => "system jobs",
            Self::WorkClaims => "volume claims",
            Self::SystemClaims => "system jobs' volume claims",
            Self::Plugins => "storage plugins",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastDrain {
    pub status: DrainStatus,
    pub started_at: Timestamp,
    pub updated_at: Timestamp,
    pub meta: Labels,
    /// The token that last changed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<TokenId>,
    /// The node has been eligible since, so it may have work again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[serde(rename = "is_spent")]
    pub is_outdated: bool,
    /// The first few services that its deadline took below their floor.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overridden_budgets: Vec<BudgetBreach>,
    /// The host could not reach the node when the drain ended. An attached engine stores no other trace of that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ended_in_silence: bool,
}

/// A service that a deadline leaves with too few healthy allocations.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BudgetBreach {
    pub job: JobKey,
    /// Empty in attached mode, where the job stands for one of the host's groups.
    pub group: Name,
    pub healthy: u32,
    pub floor: u32,
}

impl BudgetBreach {
    const MOST_RECORDED: usize = 20;

    /// Adds it to a short list that keeps the lowest count of each group.
    pub(crate) fn record_in(&self, list: &mut Vec<Self>) {
        if let Some(same) = list.iter_mut().find(|it| it.job == self.job && it.group == self.group) {
            same.healthy = same.healthy.min(self.healthy);
        } else if list.len() < Self::MOST_RECORDED {
            list.push(self.clone());
        }
    }
}

impl fmt::Display for BudgetBreach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { job, group, healthy, floor } = self;
        let separator = if group.is_empty() { "" } else { "." };
        write!(f, "{job}{separator}{group} to {healthy} healthy, below its floor of {floor}")
    }
}

impl LastDrain {
    /// In the meta of a drain that a node in service began by itself.
    pub const OWN: &str = "self_drain";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DrainStatus {
    Draining,
    Complete,
    Canceled,
}
