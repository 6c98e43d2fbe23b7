//! Adds hooks, a window, standing rules, fencing and a webhook to a random cluster.

use super::random::Generator;

impl Generator {
    /// The `[maintenance]` table, as dotted keys.
    pub(super) fn maintenance(&mut self) -> Vec<String> {
        let mut keys = vec![
            self.text("hook_time", &["100ms", "2s", "5s"]),
            self.text("hook_timeout", &["70s"]),
            self.text("reboot_time", &["2s", "10s", "30s"]),
            self.text("resume_after", &["1s", "15s"]),
            self.number("max_nodes", &[1.0, 2.0]),
            self.flag("safe_to_repeat", 0.4),
            self.flag("webhook", 0.7),
            self.window(),
        ];
        if self.has_volumes && self.chance(0.8) {
            keys.push(self.number("fencing.max_per_hour", &[1.0, 2.0, 5.0]));
        }
        let rules: Vec<String> = (0..self.rng.u32(1..=2)).map(|_| self.rule()).collect();
        keys.push(format!("rules = [{}]", rules.join(", ")));
        keys.iter().map(|key| format!("maintenance.{key}")).collect()
    }

    /// It is closed for only a few minutes, early in the run, so that every roll can end within `settle`.
    fn window(&mut self) -> String {
        let utc_offset = self.rng.i32(-12..=14);
        let hour = utc_offset.rem_euclid(24);
        let closes = self.rng.u32(0..=2);
        let opens = closes + self.rng.u32(1..=2);
        format!(
            "window = {{ from = \"{hour}:{opens:02}\", to = \"{hour}:{closes:02}\", utc_offset = {utc_offset} }}"
        )
    }

    fn rule(&mut self) -> String {
        let mut keys = self.roll_options();
        keys.push(self.text("deadline", &["15s", "60s"]));
        keys.push(self.text("cooldown", &["5s", "90s"]));
        format!("{{ {} }}", keys.join(", "))
    }

    fn roll_options(&mut self) -> Vec<String> {
        vec![
            self.flag("gate", 0.5),
            self.flag("window", 0.5),
            self.flag("by_rack", 0.5),
            self.flag("expect_reboot", 0.5),
            self.text("soak", &["0s", "5s", "20s"]),
        ]
    }

    pub(super) fn maintenance_churn(&mut self) -> Vec<Vec<String>> {
        // Each kind, with the share of these scenarios that have it.
        const KINDS: [(&str, f64); 9] = [
            ("fleet-drain", 0.6),
            ("label", 0.6),
            ("pause", 0.3),
            ("closed-gate", 0.5),
            ("failing-hooks", 0.5),
            ("hanging-hooks", 0.25),
            ("failing-webhook", 0.4),
            ("server-restart", 0.3),
            ("partition", 0.25),
        ];
        let mut entries = Vec::new();
        for (kind, share) in KINDS {
            if self.chance(share) {
                entries.push([vec![format!("kind = {kind:?}")], self.maintenance_keys_of(kind)].concat());
            }
        }
        entries
    }

    fn maintenance_keys_of(&mut self, kind: &str) -> Vec<String> {
        let every = self.text("every", &["20s", "45s", "70s"]);
        let share = self.number("share", &[0.3, 0.7, 1.0]);
        let lasts = self.text("lasts", &["5s", "20s", "50s"]);
        match kind {
            "fleet-drain" => {
                let mut keys = vec!["hook = true".into(), share, self.text("at", &["0s", "20s", "60s"])];
                keys.push(self.number("parallel", &[1.0, 2.0, 3.0]));
                keys.push(self.text("deadline", &["15s", "60s"]));
                [keys, self.roll_options()].concat()
            }
            "label" => {
                let mut keys = vec![every, self.number("nodes", &[1.0, 2.0, 3.0])];
                match self.rng.u32(0..4) {
                    0 => keys.push("sticks = true".into()),
                    1 => keys.push(lasts),
                    _ => {}
                }
                keys
            }
            "pause" => vec![every],
            "closed-gate" => vec![every, lasts],
            "server-restart" => vec![every, self.text("lasts", &["1s", "10s"])],
            // Long enough for a fence.
            "partition" => vec![self.text("at", &["10s", "60s"]), share, self.text("lasts", &["70s", "4m"])],
            _ => vec![every, share, lasts],
        }
    }

    fn flag(&mut self, key: &str, share: f64) -> String {
        format!("{key} = {}", self.chance(share))
    }
}
