//! An attached scenario file. `docs/simulator.md` describes every key.

mod check;
pub mod random;

use std::time::Duration;

use serde::Deserialize;
use unmoor_actors::Settings;

use crate::sim::{mode::Mode, scenario::Kind};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scenario {
    mode: Mode,
    /// For a run that is given no other.
    pub seed: u64,
    /// How long the churn and the host's faults go on.
    #[serde(with = "humantime_serde")]
    pub(super) duration: Duration,
    /// How long the cluster then has to come to rest.
    #[serde(with = "humantime_serde")]
    pub(super) settle: Duration,
    pub(super) nodes: u32,
    /// How many service and batch allocations fit on a node.
    pub(super) capacity: u32,
    pub(super) groups: Vec<GroupSpec>,
    pub(super) churn: Vec<Churn>,
    pub(super) host: HostSpec,
    pub(super) engine: Settings,
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            mode: Mode::Attached,
            seed: 1,
            duration: Duration::from_secs(600),
            settle: Duration::from_secs(3600),
            nodes: 5,
            capacity: 4,
            groups: Vec::new(),
            churn: Vec::new(),
            host: HostSpec::default(),
            engine: Settings::default(),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GroupSpec {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: Kind,
    pub count: u32,
    pub max_parallel: u32,
    pub start_first: bool,
    pub drain_order: u8,
    /// Each allocation writes to a volume of its own.
    pub volume: Option<VolumeKind>,
    /// A replacement has the ID of the allocation that it replaces.
    pub keeps_ids: bool,
}

impl Default for GroupSpec {
    fn default() -> Self {
        Self {
            name: "group".into(),
            kind: Kind::Service,
            count: 1,
            max_parallel: 1,
            start_first: false,
            drain_order: 0,
            volume: None,
            keeps_ids: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum VolumeKind {
    /// A node that is cut off writes on after a detach, until it is powered off.
    NeedsFence,
    DetachFences,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FeedKind {
    /// Reports have no version, and arrive in order and once.
    Ordered,
    /// Reports have a version, and may overtake each other, a listing, or their own repeats.
    Versioned,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HostSpec {
    pub feed: FeedKind,
    #[serde(with = "humantime_serde")]
    pub start_time: Duration,
    #[serde(with = "humantime_serde")]
    pub stop_time: Duration,
    /// From an allocation's end until the host detaches its volume unasked.
    #[serde(with = "humantime_serde")]
    pub detach_time: Duration,
    /// Of batch work.
    #[serde(with = "humantime_serde")]
    pub run_time: Duration,
    /// The longest that a late report takes.
    #[serde(with = "humantime_serde")]
    pub report_delay: Duration,
    /// The longest that a slow or queued action takes.
    #[serde(with = "humantime_serde")]
    pub action_delay: Duration,
    pub faults: Faults,
}

impl Default for HostSpec {
    fn default() -> Self {
        Self {
            feed: FeedKind::Versioned,
            start_time: Duration::from_secs(10),
            stop_time: Duration::from_secs(2),
            detach_time: Duration::from_secs(2),
            run_time: Duration::from_secs(60),
            report_delay: Duration::from_secs(20),
            action_delay: Duration::from_secs(45),
            faults: Faults::default(),
        }
    }
}

/// The share of reports or of calls that each fault hits.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Faults {
    pub late_report: f64,
    pub repeated_report: f64,
    pub slow: f64,
    pub queued: f64,
    pub not_yet: f64,
    pub refusal: f64,
    pub error: f64,
    pub panic: f64,
    pub hang: f64,
    pub lost_action: f64,
    pub lost_answer: f64,
    pub repeated_action: f64,
}

impl Faults {
    fn shares(&self) -> [(&'static str, f64); 12] {
        [
            ("late_report", self.late_report),
            ("repeated_report", self.repeated_report),
            ("slow", self.slow),
            ("queued", self.queued),
            ("not_yet", self.not_yet),
            ("refusal", self.refusal),
            ("error", self.error),
            ("panic", self.panic),
            ("hang", self.hang),
            ("lost_action", self.lost_action),
            ("lost_answer", self.lost_answer),
            ("repeated_action", self.repeated_action),
        ]
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Churn {
    pub kind: ChurnKind,
    /// When it first fires.
    #[serde(default, with = "humantime_serde")]
    pub at: Option<Duration>,
    /// The mean time between firings. Without it, it fires once.
    #[serde(default, with = "humantime_serde")]
    pub every: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    pub lasts: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    pub deadline: Option<Duration>,
    pub ignore_system: Option<bool>,
    pub nodes: Option<u32>,
    pub parallel: Option<u32>,
    pub step: Option<bool>,
    pub override_budgets: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ChurnKind {
    Drain,
    Cancel,
    Force,
    FleetDrain,
    Death,
    Partition,
    Crash,
    HealthFlap,
    HostMove,
    GiveUp,
    FeedBreak,
    Resync,
    Restart,
    RestartInCall,
}
