//! Generates small, tight clusters with a badly behaved host.
//!
//! The result is the text of a scenario file, so what is printed of a failure is exactly what was run.

use fastrand::Rng;

use super::Faults;
use crate::sim::scenario::random::list;

struct Generator {
    rng: Rng,
    nodes: u32,
    /// The service and batch allocations so far.
    allocs: u32,
}

/// The same seed gives the same text.
pub fn scenario_text(seed: u64) -> String {
    // The run draws from the seed itself, and must not repeat these draws.
    let mut rng = Rng::with_seed(seed).fork();
    let nodes = rng.u32(3..=6);
    let mut generator = Generator { rng, nodes, allocs: 0 };
    let groups = generator.groups();
    let capacity = generator.allocs.div_ceil(nodes) + generator.rng.u32(0..=3);
    let lines = [
        vec![
            "mode = \"attached\"".into(),
            format!("seed = {seed}"),
            generator.text("duration", &["2m", "3m", "5m"]),
            format!("nodes = {nodes}"),
            format!("capacity = {capacity}"),
            list("groups", &groups),
            list("churn", &generator.churn()),
        ],
        generator.host_and_engine(),
    ];
    lines.concat().join("\n") + "\n"
}

impl Generator {
    fn chance(&mut self, share: f64) -> bool {
        self.rng.f64() < share
    }

    fn pick<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.rng.usize(..values.len())]
    }

    /// A key with one of these texts.
    fn text(&mut self, key: &str, values: &[&str]) -> String {
        format!("{key} = {:?}", self.pick(values))
    }

    fn groups(&mut self) -> Vec<Vec<String>> {
        let mut groups: Vec<_> = (1..=self.rng.u32(1..=3)).map(|number| self.service(number)).collect();
        if self.chance(0.25) {
            self.allocs += 1;
            groups.push(vec!["name = \"report\"".into(), "type = \"batch\"".into()]);
        }
        for name in ["logs", "proxy"] {
            if self.chance(0.25) {
                groups.push(vec![format!("name = {name:?}"), "type = \"system\"".into()]);
            }
        }
        for group in &mut groups {
            if self.chance(0.25) {
                group.push(format!("drain_order = {}", self.rng.u8(1..=2)));
            }
        }
        groups
    }

    fn service(&mut self, number: u32) -> Vec<String> {
        let count = self.rng.u32(1..=4);
        self.allocs += count;
        let mut keys = vec![format!("name = \"shard{number}\""), format!("count = {count}")];
        if self.chance(0.2) {
            keys.push("max_parallel = 2".into());
        }
        if self.chance(0.3) {
            keys.push("start_first = true".into());
            return keys;
        }
        if self.chance(0.5) {
            keys.push(self.text("volume", &["needs-fence", "needs-fence", "detach-fences"]));
        }
        if self.chance(0.3) {
            keys.push("keeps_ids = true".into());
        }
        keys
    }

    fn entry(&mut self, kind: &str, intervals: &[&str]) -> Vec<String> {
        vec![format!("kind = {kind:?}"), self.text("every", intervals)]
    }

    fn drain(&mut self, kind: &str) -> Vec<String> {
        let mut keys = self.entry(kind, &["20s", "45s", "90s"]);
        if self.chance(0.5) {
            keys.push(self.text("lasts", &["3s", "20s", "1m", "2m"]));
        }
        if self.chance(0.45) {
            keys.push(self.text("deadline", &["5s", "20s", "1m"]));
        }
        if self.chance(0.2) {
            keys.push("ignore_system = true".into());
        }
        keys
    }

    fn fleet_drain(&mut self) -> Vec<String> {
        let mut keys = self.drain("fleet-drain");
        keys.push(format!("nodes = {}", self.rng.u32(2..=self.nodes)));
        keys.push(format!("parallel = {}", self.rng.u32(1..=2)));
        if self.chance(0.5) {
            keys.push("step = true".into());
        }
        if self.chance(0.2) {
            keys.push("override_budgets = true".into());
        }
        keys
    }

    fn churn(&mut self) -> Vec<Vec<String>> {
        let mut churn = Vec::new();
        if self.chance(0.35) {
            churn.push(self.fleet_drain());
        }
        for _ in 0..self.rng.usize(1..=2) - churn.len() {
            churn.push(self.drain("drain"));
        }
        for kind in ["cancel", "force", "crash", "host-move", "give-up", "resync"] {
            if self.chance(0.25) {
                churn.push(self.entry(kind, &["20s", "1m"]));
            }
        }
        for kind in ["death", "partition", "health-flap", "feed-break", "restart", "restart-in-call"] {
            if self.chance(0.35) {
                let mut keys = self.entry(kind, &["20s", "45s", "90s"]);
                let is_for_good = kind == "death" && self.chance(0.4);
                if !is_for_good {
                    keys.push(self.text("lasts", &["1s", "12s", "40s"]));
                }
                churn.push(keys);
            }
        }
        churn
    }

    fn host_and_engine(&mut self) -> Vec<String> {
        let feed = self.pick(&["ordered", "versioned", "versioned"]);
        let report_delay = self.pick(&[1, 10, 40]);
        let action_delay = self.pick(&[2, 15, 45]);
        let mut lines = vec![
            "[host]".into(),
            format!("feed = {feed:?}"),
            self.text("start_time", &["1s", "10s", "25s"]),
            self.text("stop_time", &["0s", "2s", "15s"]),
            self.text("detach_time", &["1s", "1m"]),
            format!("report_delay = \"{report_delay}s\""),
            format!("action_delay = \"{action_delay}s\""),
            "[host.faults]".into(),
        ];
        for (fault, _) in Faults::default().shares() {
            if fault == "repeated_report" && feed == "ordered" {
                continue;
            }
            if fault == "late_report" || self.chance(0.35) {
                lines.push(format!("{fault} = {}", self.pick(&[0.05, 0.15, 0.4])));
            }
        }
        lines.extend([
            "[engine.attach]".into(),
            self.text("call_timeout", &["5s", "30s"]),
            self.text("max_retry", &["5s", "30s"]),
            // As short as this host allows.
            format!("settle_time = \"{}s\"", report_delay + action_delay + 1),
            "[engine.supervisor]".into(),
            self.text("resync_interval", &["7s", "20s"]),
        ]);
        lines
    }
}
