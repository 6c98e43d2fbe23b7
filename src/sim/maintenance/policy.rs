//! The server's configuration for a scenario's `[maintenance]`.

use std::{sync::Arc, time::Duration};

use jiff::tz::{TimeZone, offset};
use unmoor_state::{
    maintenance::{
        Backoff, FencingPolicy, Hook, MaintenancePolicy, NotifyPolicy, Rule, WebhookUrl, Window, WindowSpec,
    },
    model::{Deadline, DrainSpec, FleetOptions, Hidden, Name},
};

use crate::sim::scenario::{self, Maintenance, RollTerms, RuleNo};

const STEP: &str = "step";
const GATE: &str = "gate";
const FENCE: &str = "fence";
const WINDOW: &str = "window";
const FENCE_RETRY: Backoff = Backoff { max: Duration::from_secs(60) };
const STUCK_AFTER: Duration = Duration::from_secs(120);

pub fn engine_policy(maintenance: &Maintenance) -> MaintenancePolicy {
    let hook = |name: &str| {
        let hook = Hook {
            timeout: Some(maintenance.hook_timeout),
            is_safe_to_repeat: maintenance.safe_to_repeat,
            ..Hook::default()
        };
        (Name::from(name), Arc::new(hook))
    };
    let window = maintenance.window.as_ref().and_then(|window| engine_window(window).ok());
    let fencing = maintenance.fencing.as_ref().map(|fencing| FencingPolicy {
        hook: FENCE.into(),
        after: Duration::ZERO,
        max_per_hour: fencing.max_per_hour,
        retry: FENCE_RETRY,
    });
    let notify = NotifyPolicy { url: WebhookUrl::Given(Hidden(String::new())), stuck_after: STUCK_AFTER };
    MaintenancePolicy {
        hooks: [STEP, GATE, FENCE].map(hook).into(),
        windows: window.into_iter().map(|window| (WINDOW.into(), window)).collect(),
        rules: (0..maintenance.rules.len()).filter_map(|number| engine_rule(maintenance, number)).collect(),
        max_rule_nodes: maintenance.max_nodes,
        fencing,
        notify: maintenance.webhook.then_some(notify),
        ..MaintenancePolicy::default()
    }
}

/// An error has the key that is wrong, and what is wrong with it.
pub fn engine_window(window: &scenario::Window) -> Result<Window, (&'static str, String)> {
    if !(-12..=14).contains(&window.utc_offset) {
        return Err(("utc_offset", "must be from -12 to 14".into()));
    }
    Window::new(WindowSpec {
        days: window.days.as_deref(),
        from: &window.from,
        to: &window.to,
        time_zone: TimeZone::fixed(offset(window.utc_offset)),
    })
}

fn engine_rule(maintenance: &Maintenance, number: RuleNo) -> Option<(Name, Rule)> {
    let written = maintenance.rules.get(number)?;
    let rule = Rule {
        selector: format!("meta.{}=true", label_key(number)).parse().ok()?,
        spec: DrainSpec { deadline: Deadline::After(written.deadline), ignore_system_jobs: false },
        options: fleet_options(maintenance.terms_of_rule(number)?),
        cooldown: written.cooldown,
    };
    Some((rule_name(number), rule))
}

pub fn fleet_options(terms: RollTerms) -> FleetOptions {
    FleetOptions {
        hook: Some(STEP.into()),
        gate: terms.has_gate.then(|| GATE.into()),
        window: terms.has_window.then(|| WINDOW.into()),
        rule: terms.rule.map(rule_name),
        by: terms.is_by_rack.then(|| "meta.rack".into()),
        max_percent: None,
        soak: terms.soak,
        expects_reboot: terms.expects_reboot,
    }
}

/// The meta key that the rule's selector asks for.
pub fn label_key(rule: RuleNo) -> String {
    format!("needs_{rule}")
}

fn rule_name(rule: RuleNo) -> Name {
    format!("r{rule}").into()
}

/// The rule that the history names as the author of an entry.
pub(super) fn rule_of_author(author: &str) -> Option<RuleNo> {
    author.strip_prefix("rule r")?.parse().ok()
}
