//! What the server's configuration says of hooks, windows, rules, fencing and notifications, once it is checked.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use super::window::Window;
use crate::{
    drain::{NodeField, Selector},
    model::{DrainSpec, Failing, FleetOptions, Hidden, HookPurpose, Name, Timestamp},
};

#[derive(Clone, Debug, PartialEq)]
pub struct MaintenancePolicy {
    pub hooks: BTreeMap<Name, Arc<Hook>>,
    pub windows: BTreeMap<Name, Window>,
    pub rules: BTreeMap<Name, Rule>,
    /// How many nodes all rules together may have out.
    pub max_rule_nodes: u32,
    pub gate_retry: Backoff,
    pub fencing: Option<FencingPolicy>,
    pub notify: Option<NotifyPolicy>,
    /// Another process carries all this out. This engine only explains it, and runs, admits and sends nothing.
    pub is_run_elsewhere: bool,
}

impl Default for MaintenancePolicy {
    fn default() -> Self {
        Self {
            hooks: BTreeMap::new(),
            windows: BTreeMap::new(),
            rules: BTreeMap::new(),
            max_rule_nodes: 1,
            gate_retry: Backoff { max: Duration::from_secs(30) },
            fencing: None,
            notify: None,
            is_run_elsewhere: false,
        }
    }
}

impl MaintenancePolicy {
    pub const DEFAULT_STUCK_AFTER: Duration = Duration::from_secs(15 * 60);

    /// How long a wait may last before it counts as stuck.
    pub fn stuck_after(&self) -> Duration {
        self.notify.as_ref().map_or(Self::DEFAULT_STUCK_AFTER, |notify| notify.stuck_after)
    }

    /// Whether a server with this policy has work that no other process could do for it.
    pub fn is_in_use(&self) -> bool {
        !self.hooks.is_empty() || !self.windows.is_empty() || self.notify.is_some()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hook {
    /// The program and its arguments. Empty if the host supplies the hook.
    pub command: Hidden<Vec<String>>,
    pub timeout: Option<Duration>,
    /// A step whose outcome is unknown is run again, instead of pausing its fleet drain.
    pub is_safe_to_repeat: bool,
    /// The lines `key=value` of its standard input, which is how a fence agent takes its options.
    pub input: BTreeMap<String, InputValue>,
}

impl Hook {
    pub fn timeout_as(&self, purpose: HookPurpose) -> Duration {
        self.timeout.unwrap_or(match purpose {
            HookPurpose::Gate => Duration::from_secs(60),
            HookPurpose::Step => Duration::from_secs(3600),
            HookPurpose::Fence => Duration::from_secs(120),
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum InputValue {
    Template(Vec<InputPart>),
    /// It is read for each run, and is a secret.
    File(PathBuf),
}

#[derive(Clone, Debug, PartialEq)]
pub enum InputPart {
    Text(Hidden<String>),
    NodeId,
    /// With the key as it was written.
    Field(String, NodeField),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub selector: Selector,
    pub spec: DrainSpec,
    /// Of each fleet drain that the rule starts.
    pub options: FleetOptions,
    /// The least time between two runs of its hook for one node.
    pub cooldown: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct FencingPolicy {
    pub hook: Name,
    /// How long a node must have been down, beyond one heartbeat TTL.
    pub after: Duration,
    /// How many machines the hook may be run for in any hour.
    pub max_per_hour: u32,
    pub retry: Backoff,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NotifyPolicy {
    pub url: WebhookUrl,
    pub stuck_after: Duration,
}

/// Whoever knows a webhook's URL can post to it, so it is a secret.
#[derive(Clone, Debug, PartialEq)]
pub enum WebhookUrl {
    Given(Hidden<String>),
    /// It is read for each message.
    File(PathBuf),
}

/// A pause that doubles from one second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    pub max: Duration,
}

impl Backoff {
    pub(super) fn after_failure(self, earlier: Option<&Failing>, why: &str, now: Timestamp) -> Failing {
        let earlier_count = earlier.map_or(0, |earlier| earlier.count);
        let pause = Duration::from_secs(2u64.saturating_pow(earlier_count)).min(self.max);
        Failing {
            since: earlier.map_or(now, |earlier| earlier.since),
            count: earlier_count.saturating_add(1),
            why: why.into(),
            retry_at: now + pause,
        }
    }
}
