//! A scenario's `[[churn]]` entries: the drains, job changes and faults to inject.

use std::time::Duration;

use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Churn {
    pub kind: ChurnKind,
    /// When it first fires.
    #[serde(default, with = "humantime_serde")]
    pub at: Option<Duration>,
    /// The mean time between faults. Without it, it fires once.
    #[serde(default, with = "humantime_serde")]
    pub every: Option<Duration>,
    pub nodes: Option<u32>,
    pub share: Option<f64>,
    pub datacenter: Option<String>,
    #[serde(default, with = "humantime_serde")]
    pub lasts: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    pub deadline: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    pub delay: Option<Duration>,
    pub parallel: Option<u32>,
    pub fence: Option<bool>,
    pub step: Option<bool>,
    pub override_budgets: Option<bool>,
    pub hook: Option<bool>,
    pub gate: Option<bool>,
    pub window: Option<bool>,
    pub by_rack: Option<bool>,
    #[serde(default, with = "humantime_serde")]
    pub soak: Option<Duration>,
    pub expect_reboot: Option<bool>,
    pub sticks: Option<bool>,
    #[serde(default, with = "humantime_serde")]
    pub forward: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    pub back: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ChurnKind {
    Drain,
    RollingReplacement,
    FleetDrain,
    Death,
    SpotNotice,
    Flap,
    Partition,
    Crash,
    HealthFlap,
    JobUpdate,
    Scale,
    LateReports,
    SlowStart,
    UnhealthyStart,
    SlowStop,
    SlowStorage,
    FailingStorage,
    LateStorage,
    UncertainAttach,
    WatcherPanic,
    ServerRestart,
    DiskFull,
    HungCommit,
    SlowPlacer,
    ClockStep,
    Label,
    Pause,
    ClosedGate,
    FailingHooks,
    HangingHooks,
    FailingWebhook,
}

impl ChurnKind {
    pub fn drains_nodes(self) -> bool {
        matches!(
            self,
            Self::Drain | Self::SpotNotice | Self::RollingReplacement | Self::FleetDrain | Self::Label
        )
    }

    pub(super) fn needs_maintenance(self) -> bool {
        matches!(
            self,
            Self::Label
                | Self::Pause
                | Self::ClosedGate
                | Self::FailingHooks
                | Self::HangingHooks
                | Self::FailingWebhook
        )
    }

    /// Its name, if it can be done only to a server in this process.
    pub(super) fn name_if_in_process(self) -> Option<&'static str> {
        match self {
            Self::WatcherPanic => Some("watcher-panic"),
            Self::ServerRestart => Some("server-restart"),
            Self::DiskFull => Some("disk-full"),
            Self::HungCommit => Some("hung-commit"),
            Self::SlowPlacer => Some("slow-placer"),
            Self::ClockStep => Some("clock-step"),
            _ => None,
        }
    }

    /// The keys that mean something for it, besides `at` and `every`.
    pub(super) fn keys(self) -> &'static [&'static str] {
        match self {
            Self::Drain | Self::SpotNotice => &["nodes", "share", "datacenter", "deadline", "lasts"],
            Self::RollingReplacement => &["nodes", "share", "datacenter", "deadline", "parallel"],
            Self::Death => &["nodes", "share", "datacenter", "lasts", "fence"],
            Self::FleetDrain => &[
                "nodes",
                "share",
                "datacenter",
                "deadline",
                "parallel",
                "lasts",
                "step",
                "override_budgets",
                "hook",
                "gate",
                "window",
                "by_rack",
                "soak",
                "expect_reboot",
            ],
            Self::Label => &["nodes", "share", "datacenter", "lasts", "sticks"],
            Self::FailingHooks | Self::HangingHooks | Self::FailingWebhook => &["share", "lasts"],
            Self::ClockStep => &["forward", "back"],
            Self::LateReports | Self::UncertainAttach | Self::SlowPlacer => &["share", "lasts", "delay"],
            Self::Flap | Self::Partition | Self::HealthFlap => &["nodes", "share", "datacenter", "lasts"],
            Self::Crash => &["nodes", "share", "datacenter"],
            Self::SlowStart | Self::SlowStop | Self::SlowStorage | Self::LateStorage => {
                &["share", "lasts", "delay"]
            }
            Self::UnhealthyStart | Self::FailingStorage => &["share", "lasts"],
            Self::ServerRestart | Self::DiskFull | Self::HungCommit | Self::ClosedGate => &["lasts"],
            Self::JobUpdate | Self::Scale | Self::WatcherPanic | Self::Pause => &[],
        }
    }
}
