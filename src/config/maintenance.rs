//! `[hooks]`, `[windows]`, `[rules]`, `[maintenance]`, `[fencing]` and `[notify]`, and the policy that they make.

use std::{collections::BTreeMap, num::NonZeroU32, path::Path, sync::Arc, time::Duration};

use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use unmoor_state::{
    drain::NodeField,
    maintenance::{
        Backoff, FencingPolicy, MaintenancePolicy, NotifyPolicy, Rule, WebhookUrl, Window, WindowSpec,
    },
    model::{Deadline, DrainSpec, FleetOptions, Hidden, Name},
};

use super::{
    hooks::{HookSection, check_as_fence},
    problem::{Problem, require, require_span},
    sections::count,
};
use crate::api::maintenance_names::{check_gate, check_hook, check_window};

const MAX_TABLES: usize = 256;
const MAX_NAME_BYTES: usize = 64;
const MAX_FENCES_PER_HOUR: u32 = 1000;
const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(24 * 3600);
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct WindowSection {
    days: Option<Vec<String>>,
    from: String,
    to: String,
    /// It has no default, since a wrong guess would reboot machines by day.
    time_zone: String,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RuleSection {
    selector: String,
    hook: String,
    gate: Option<String>,
    window: Option<String>,
    by: Option<String>,
    #[serde(default, with = "humantime_serde")]
    soak: Duration,
    #[serde(default)]
    expect_reboot: bool,
    #[serde(default, with = "humantime_serde")]
    deadline: Option<Duration>,
    #[serde(default)]
    ignore_system_jobs: bool,
    #[serde(default, with = "humantime_serde")]
    cooldown: Option<Duration>,
}

#[derive(Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct MaintenanceSection {
    max_nodes: NonZeroU32,
    #[serde(with = "humantime_serde")]
    max_gate_retry: Duration,
}

impl Default for MaintenanceSection {
    fn default() -> Self {
        let policy = MaintenancePolicy::default();
        Self { max_nodes: count(policy.max_rule_nodes), max_gate_retry: policy.gate_retry.max }
    }
}

#[derive(Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct FencingSection {
    hook: String,
    #[serde(with = "humantime_serde")]
    after: Duration,
    max_per_hour: NonZeroU32,
    #[serde(with = "humantime_serde")]
    max_retry: Duration,
}

impl Default for FencingSection {
    fn default() -> Self {
        Self { hook: String::new(), after: Duration::ZERO, max_per_hour: count(3), max_retry: 60 * SECOND }
    }
}

#[derive(Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct NotifySection {
    url: String,
    url_file: String,
    #[serde(with = "humantime_serde")]
    stuck_after: Duration,
}

impl Default for NotifySection {
    fn default() -> Self {
        Self {
            url: String::new(),
            url_file: String::new(),
            stuck_after: MaintenancePolicy::DEFAULT_STUCK_AFTER,
        }
    }
}

pub(super) struct MaintenanceSections {
    pub hooks: BTreeMap<String, HookSection>,
    pub windows: BTreeMap<String, WindowSection>,
    pub rules: BTreeMap<String, RuleSection>,
    pub maintenance: MaintenanceSection,
    pub fencing: FencingSection,
    pub notify: NotifySection,
}

/// The sections without what may be secret: each hook is an empty table, and the webhook has a stand-in URL.
#[derive(Serialize)]
struct Outline<'a> {
    hooks: BTreeMap<&'a str, toml::Table>,
    windows: &'a BTreeMap<String, WindowSection>,
    rules: &'a BTreeMap<String, RuleSection>,
    maintenance: &'a MaintenanceSection,
    fencing: &'a FencingSection,
    notify: NotifySection,
}

impl MaintenanceSections {
    /// TOML from which another process can explain what this policy waits for.
    pub fn outline(&self) -> String {
        let has_webhook = !self.notify.url.trim().is_empty() || !self.notify.url_file.is_empty();
        let url = if has_webhook { "withheld" } else { "" };
        let outline = Outline {
            hooks: self.hooks.keys().map(|name| (name.as_str(), toml::Table::new())).collect(),
            windows: &self.windows,
            rules: &self.rules,
            maintenance: &self.maintenance,
            fencing: &self.fencing,
            notify: NotifySection {
                url: url.into(),
                url_file: String::new(),
                stuck_after: self.notify.stuck_after,
            },
        };
        toml::to_string(&outline).unwrap_or_default()
    }

    pub fn into_policy(self) -> Result<MaintenancePolicy, Problem> {
        require_span(self.maintenance.max_gate_retry, SECOND / 10, HOUR, "maintenance.max_gate_retry")?;
        let mut policy = MaintenancePolicy {
            hooks: each_named("hooks", self.hooks, |_, hook| hook.checked().map(Arc::new))?,
            windows: each_named("windows", self.windows, |_, window| window.checked())?,
            max_rule_nodes: self.maintenance.max_nodes.get(),
            gate_retry: Backoff { max: self.maintenance.max_gate_retry },
            notify: self.notify.checked()?,
            ..MaintenancePolicy::default()
        };
        policy.fencing = self.fencing.checked(&policy)?;
        policy.rules = each_named("rules", self.rules, |name, rule| rule.checked(name, &policy))?;
        for (name, rule) in &policy.rules {
            check_gate(&rule.options, &policy)
                .map_err(|why| Problem::of(format!("rules.{name}.gate"), why))?;
        }
        Ok(policy)
    }
}

/// Checks each table of a section such as `[hooks.NAME]`.
fn each_named<Table, Checked>(
    section: &str,
    tables: BTreeMap<String, Table>,
    check: impl Fn(&Name, Table) -> Result<Checked, Problem>,
) -> Result<BTreeMap<Name, Checked>, Problem> {
    require(tables.len() <= MAX_TABLES, section, format!("has more than {MAX_TABLES} tables"))?;
    let mut checked = BTreeMap::new();
    for (name, table) in tables {
        let is_plain = name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.len() <= MAX_NAME_BYTES
            && name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_'));
        let rule = format!("a letter and then letters, digits, - or _, up to {MAX_NAME_BYTES} in all");
        require(is_plain, section, format!("has the name {name:?}; a name is {rule}"))?;
        let name = Name::from(name);
        let value = check(&name, table).map_err(|problem| problem.within(&format!("{section}.{name}")))?;
        checked.insert(name, value);
    }
    Ok(checked)
}

impl WindowSection {
    fn checked(self) -> Result<Window, Problem> {
        let time_zone = TimeZone::get(self.time_zone.trim()).ok().filter(|zone| !zone.is_unknown());
        let time_zone = time_zone.ok_or_else(|| {
            let problem = format!(
                "is {:?}, which this machine does not know; give a name such as \"Europe/Berlin\" or \"UTC\", and check \
                 that tzdata is installed",
                self.time_zone
            );
            Problem::new("time_zone", problem)
        })?;
        let spec = WindowSpec { days: self.days.as_deref(), from: &self.from, to: &self.to, time_zone };
        Window::new(spec).map_err(|(key, problem)| Problem::new(key, problem))
    }
}

impl RuleSection {
    fn checked(self, name: &Name, policy: &MaintenancePolicy) -> Result<Rule, Problem> {
        let selector = self.selector.parse().map_err(|why: String| Problem::of("selector", why))?;
        check_hook(&self.hook, policy).map_err(|why| Problem::of("hook", why))?;
        if let Some(window) = &self.window {
            check_window(window, policy).map_err(|why| Problem::of("window", why))?;
        }
        if let Some(key) = &self.by {
            key.parse::<NodeField>().map_err(|why| Problem::of("by", why))?;
        }
        let deadline = self.deadline.unwrap_or(HOUR);
        let cooldown = self.cooldown.unwrap_or(12 * HOUR);
        require_span(deadline, SECOND, YEAR, "deadline")?;
        require_span(cooldown, SECOND, YEAR, "cooldown")?;
        require_span(self.soak, Duration::ZERO, YEAR, "soak")?;
        let options = FleetOptions {
            hook: Some(self.hook.into()),
            gate: self.gate.map(Name::from),
            window: self.window.map(Name::from),
            rule: Some(name.clone()),
            by: self.by,
            max_percent: None,
            soak: self.soak,
            expects_reboot: self.expect_reboot,
        };
        let spec =
            DrainSpec { deadline: Deadline::After(deadline), ignore_system_jobs: self.ignore_system_jobs };
        Ok(Rule { selector, spec, options, cooldown })
    }
}

impl FencingSection {
    fn checked(self, policy: &MaintenancePolicy) -> Result<Option<FencingPolicy>, Problem> {
        let max_per_hour = self.max_per_hour.get();
        let limit = format!("must be at most {MAX_FENCES_PER_HOUR}");
        require(max_per_hour <= MAX_FENCES_PER_HOUR, "fencing.max_per_hour", limit)?;
        require_span(self.after, Duration::ZERO, DAY, "fencing.after")?;
        require_span(self.max_retry, SECOND / 10, HOUR, "fencing.max_retry")?;
        if self.hook.is_empty() {
            return Ok(None);
        }
        let hook = check_hook(&self.hook, policy).map_err(|why| Problem::of("fencing.hook", why))?;
        check_as_fence(hook).map_err(|problem| problem.within(&format!("hooks.{}", self.hook)))?;
        let retry = Backoff { max: self.max_retry };
        Ok(Some(FencingPolicy { hook: self.hook.into(), after: self.after, max_per_hour, retry }))
    }
}

impl NotifySection {
    fn checked(self) -> Result<Option<NotifyPolicy>, Problem> {
        require_span(self.stuck_after, SECOND, 7 * DAY, "notify.stuck_after")?;
        let url = match (self.url.trim(), &*self.url_file) {
            ("", "") => return Ok(None),
            (url, "") => WebhookUrl::Given(Hidden(url.into())),
            ("", file) => {
                require(Path::new(file).is_absolute(), "notify.url_file", "must be an absolute path")?;
                WebhookUrl::File(file.into())
            }
            _ => return Err(Problem::new("notify.url_file", "is set, and so is `url`; keep one of them")),
        };
        Ok(Some(NotifyPolicy { url, stuck_after: self.stuck_after }))
    }
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    const HOOKS: &str = "[hooks.reboot]\ncommand = ['true']\n[hooks.ipmi]\ncommand = ['fence_ipmilan']\n";
    const WINDOW: &str = "[windows.w]\nfrom = '22:00'\nto = '05:00'\n";
    const RULE: &str = "[rules.r]\nselector = 'class=a'\nhook = 'reboot'\n";

    #[test]
    fn a_mistake_is_refused_by_name_and_line() {
        let cases = [
            (
                format!("{WINDOW}time_zone = 'Europe/Berln'"),
                "config:8: `windows.w.time_zone` is \"Europe/Berln\"",
            ),
            (
                format!("{WINDOW}time_zone = 'UTC'\ndays = []"),
                "config:9: `windows.w.days` is empty, so the window never",
            ),
            (WINDOW.into(), "missing field `time_zone`"),
            (
                format!("{RULE}window = 'nights'"),
                "config:8: `rules.r.window` is wrong: there is no window \"nights\"",
            ),
            (
                format!("{RULE}gate = 'rebot'"),
                "no hook \"rebot\" in the server's configuration; did you mean `reboot`?",
            ),
            (format!("{RULE}gate = 'reboot'"), "`rules.r.gate` is wrong: hook reboot is a step"),
            (
                format!("input = {{ ip = '${{name}}' }}\n{RULE}gate = 'ipmi'\n[fencing]\nhook = 'ipmi'"),
                "hook ipmi is the fencing hook",
            ),
            (format!("{RULE}by = 'rack'"), "config:8: `rules.r.by` is wrong: \"rack\" is not a node's key"),
            (format!("{RULE}cooldown = '0s'"), "`rules.r.cooldown` must be from 1s"),
            (format!("{RULE}sok = '1m'"), "unknown key `sok`; did you mean `soak`?"),
            ("[rules.r]\nselector = ''\nhook = 'reboot'".into(), "config:6: `rules.r.selector` is wrong"),
            ("[fencing]\nhook = 'ipni'".into(), "config:6: `fencing.hook` is wrong: there is no hook"),
            ("[hooks.'a b']\ncommand = ['true']".into(), "`hooks` has the name \"a b\""),
            (
                "[hooks.a]\ncommand = ['./reboot']".into(),
                "config:6: `hooks.a.command` must start with an absolute path",
            ),
            ("[hooks.a]\ncommand = ['true']\ntimeout = '0s'".into(), "`hooks.a.timeout` must be from"),
            (
                "input = { ip = '${bmc}' }".into(),
                "config:5: `hooks.ipmi.input.ip` is wrong: \"bmc\" is not a node's key",
            ),
            ("input = { ip = \"a\\nb\" }".into(), "`hooks.ipmi.input.ip` must be one line"),
            ("input = { 'a=b' = 'c' }".into(), "`hooks.ipmi.input` has the key \"a=b\""),
            ("input = { action = 'status' }\n[fencing]\nhook = 'ipmi'".into(), "has the action \"status\""),
            (
                "[hooks.a]\ncommand = ['fence_x', '-o', 'monitor']\n[fencing]\nhook = 'a'".into(),
                "nothing tells it which machine is lost",
            ),
            (
                "input = { ip = '10.0.0.7', zone = '${datacenter}' }\n[fencing]\nhook = 'ipmi'".into(),
                "nothing tells it which machine",
            ),
            ("[hooks.a]\ncommand = ['fence_x', '-v']\ninput = { ip = 'a' }".into(), "ignores its input"),
            ("[notify]\nurl = 'https://a'\nurl_file = '/b'".into(), "keep one of them"),
        ];
        for (text, expected) in cases {
            let error = format!("{HOOKS}{text}").parse::<Config>().unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn the_outline_keeps_what_explains_a_wait_and_no_secret() {
        let secrets = "[hooks.a]\ncommand = ['a', 'hunter2']\ninput = { password = 'hunter2' }\n[notify]\nurl = 'https://hunter2'";
        let text = format!(
            "{HOOKS}input = {{ ip = '${{name}}' }}\n{WINDOW}time_zone = 'UTC'\n{RULE}soak = '1m'\n[fencing]\nhook = 'ipmi'\n{secrets}"
        );
        let config: Config = text.parse().unwrap();
        assert!(!config.maintenance_outline.contains("hunter2"));
        let own = config.settings.maintenance;
        let outlined = config.maintenance_outline.parse::<Config>().unwrap().settings.maintenance;
        assert_eq!(
            (&outlined.windows, &outlined.rules, &outlined.fencing),
            (&own.windows, &own.rules, &own.fencing)
        );
        assert!(outlined.hooks.keys().eq(own.hooks.keys()) && outlined.notify.is_some());
    }

    #[test]
    fn neither_an_error_nor_the_debug_form_shows_a_secret() {
        let good = "[hooks.a]\ncommand = ['a', 'hunter2']\ninput = { password = 'hunter2' }\n[notify]\nurl = 'https://hunter2'";
        assert!(!format!("{:?}", good.parse::<Config>().unwrap()).contains("hunter2"));
        for bad in
            ["[notify]\nurl = 'https://hunter2", "[hooks.a]\ninput = { password = 'hunter2', ip = '${x}' }"]
        {
            let error = bad.parse::<Config>().unwrap_err().to_string();
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}
