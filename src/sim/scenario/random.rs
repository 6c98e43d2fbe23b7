//! Generates small, tight clusters with every kind of churn.
//!
//! The result is the text of a scenario file, so what is printed of a failure is exactly what was run.

use fastrand::Rng;

/// The CPU and the memory of most allocations.
const UNIT: u32 = 100;
const MAINTENANCE_SHARE: f64 = 0.5;

pub(super) struct Generator {
    pub rng: Rng,
    nodes: u32,
    /// Whether a detach cuts a lost node off from its disk.
    detach_fences: bool,
    pub has_volumes: bool,
    /// The capacity that the service and batch allocations take, in multiples of `UNIT`.
    units: u32,
}

/// The same seed gives the same text.
pub fn scenario_text(seed: u64) -> String {
    text_with(seed, MAINTENANCE_SHARE)
}

/// `maintenance_share` is the chance of a `[maintenance]` table. It changes nothing else of the seed's cluster.
pub fn text_with(seed: u64, maintenance_share: f64) -> String {
    // The run draws from the seed itself, and must not repeat these draws.
    let mut rng = Rng::with_seed(seed).fork();
    let nodes = rng.u32(3..=7);
    let detach_fences = rng.f64() < 0.7;
    let mut generator = Generator { rng, nodes, detach_fences, has_volumes: false, units: 0 };
    let jobs = generator.jobs();
    let timing = generator.timing();
    let fleet = generator.fleet();
    let mut churn = generator.churn();
    let mut tables = [generator.storage(), generator.engine()].concat();
    if generator.chance(maintenance_share) {
        tables.extend(generator.maintenance());
        churn.extend(generator.maintenance_churn());
    }
    let lines = [
        vec![format!("seed = {seed}")],
        timing,
        vec![fleet, list("jobs", &jobs), list("churn", &churn)],
        tables,
    ];
    lines.concat().join("\n") + "\n"
}

pub fn list(name: &str, tables: &[Vec<String>]) -> String {
    let rows: String = tables.iter().map(|keys| format!("    {{ {} }},\n", keys.join(", "))).collect();
    format!("{name} = [\n{rows}]")
}

impl Generator {
    pub fn chance(&mut self, share: f64) -> bool {
        self.rng.f64() < share
    }

    /// A key with one of these texts.
    pub fn text(&mut self, key: &str, values: &[&str]) -> String {
        format!("{key} = {:?}", values[self.rng.usize(..values.len())])
    }

    /// A key with one of these numbers.
    pub fn number(&mut self, key: &str, values: &[f64]) -> String {
        format!("{key} = {}", values[self.rng.usize(..values.len())])
    }

    fn timing(&mut self) -> Vec<String> {
        vec![
            self.text("duration", &["2m", "3m", "4m"]),
            self.text("settle", &["30m"]),
            self.text("latency", &["1ms", "50ms", "300ms"]),
            self.text("commit_time", &["1ms", "20ms", "450ms"]),
        ]
    }

    /// From no spare capacity to a few nodes' worth, and one more unit each for a system job.
    fn fleet(&mut self) -> String {
        let needed_nodes = (self.nodes - self.rng.u32(0..=2)).max(2);
        let units = self.units.div_ceil(needed_nodes).max(2) + self.rng.u32(0..=1);
        format!("fleet = [{{ count = {}, racks = 3, cpu = {1}, memory_mb = {1} }}]", self.nodes, units * UNIT)
    }

    fn jobs(&mut self) -> Vec<Vec<String>> {
        let mut jobs: Vec<Vec<String>> =
            (0..self.rng.u32(1..=3)).map(|number| self.service(number)).collect();
        if self.chance(0.3) {
            jobs.push(self.batch());
        }
        if self.chance(0.3) {
            let mut keys = vec![self.text("name", &["logs"]), self.text("type", &["system"])];
            if self.chance(0.5) {
                keys.push(self.text("lost_after", &["60s"]));
            }
            jobs.push(keys);
        }
        jobs
    }

    fn service(&mut self, number: u32) -> Vec<String> {
        let count = self.rng.u32(1..=5);
        let size = if self.chance(0.2) { 2 } else { 1 };
        self.units += count * size;
        let mut keys = vec![
            format!("name = \"web{number}\", count = {count}, cpu = {}", size * UNIT),
            self.number("max_parallel", &[1.0, 1.0, 2.0]),
            self.text("start_time", &["1s", "4s", "10s"]),
            self.text("stop_time", &["100ms", "1s", "4s"]),
        ];
        if self.chance(0.15) {
            keys.push(self.number("drain_order", &[1.0, 3.0]));
        }
        let has_volume = self.chance(0.35);
        if has_volume {
            self.has_volumes = true;
            keys.push("volume = true".into());
        } else if self.chance(0.35) {
            keys.push("start_first = true".into());
        }
        if has_volume && !self.detach_fences {
            // Nothing else would ever free the volume of a node that has died.
            keys.push(self.text("stop_on_client_after", &["20s", "45s"]));
        } else {
            keys.extend(self.disconnect_policy());
        }
        keys
    }

    fn batch(&mut self) -> Vec<String> {
        let count = self.rng.u32(1..=3);
        self.units += count;
        let mut keys = vec![
            format!("name = \"report\", type = \"batch\", count = {count}"),
            self.text("run_time", &["30s", "2m"]),
        ];
        keys.extend(self.disconnect_policy());
        keys
    }

    fn disconnect_policy(&mut self) -> Vec<String> {
        const WINNERS: [&str; 4] = ["best_score", "keep_original", "keep_replacement", "longest_running"];
        match self.rng.u32(0..10) {
            0 | 1 => vec![self.text("stop_on_client_after", &["20s", "45s"])],
            2 | 3 => vec![self.text("lost_after", &["30s", "90s"]), self.text("reconcile", &WINNERS)],
            4 => vec![self.text("lost_after", &["30s", "90s"]), "replace = false".into()],
            _ => Vec::new(),
        }
    }

    fn churn(&mut self) -> Vec<Vec<String>> {
        // Each kind, with the share of scenarios that have it.
        const KINDS: [(&str, f64); 22] = [
            ("drain", 0.5),
            ("rolling-replacement", 0.15),
            ("fleet-drain", 0.35),
            ("death", 0.25),
            ("spot-notice", 0.1),
            ("flap", 0.15),
            ("partition", 0.3),
            ("crash", 0.25),
            ("health-flap", 0.4),
            ("job-update", 0.3),
            ("scale", 0.35),
            ("late-reports", 0.35),
            ("slow-start", 0.1),
            ("unhealthy-start", 0.25),
            ("slow-stop", 0.15),
            ("watcher-panic", 0.15),
            ("server-restart", 0.15),
            ("disk-full", 0.1),
            ("hung-commit", 0.15),
            ("slow-placer", 0.2),
            ("clock-step", 0.25),
            ("clock-step", 0.15),
        ];
        const OF_STORAGE: [(&str, f64); 4] = [
            ("slow-storage", 0.2),
            ("failing-storage", 0.25),
            ("late-storage", 0.2),
            ("uncertain-attach", 0.3),
        ];
        let of_storage: &[_] = if self.has_volumes { &OF_STORAGE } else { &[] };
        let mut entries = Vec::new();
        for (kind, share) in KINDS.iter().chain(of_storage) {
            if self.chance(*share) {
                entries.push([vec![format!("kind = {kind:?}")], self.keys_of(kind)].concat());
            }
        }
        entries
    }

    fn keys_of(&mut self, kind: &str) -> Vec<String> {
        let often = self.text("every", &["8s", "20s", "45s"]);
        let seldom = self.text("every", &["40s", "70s", "100s"]);
        let once = self.text("at", &["0s", "20s", "60s"]);
        let few = self.number("nodes", &[1.0, 1.0, 2.0]);
        let share = self.number("share", &[0.3, 0.7, 1.0]);
        let parallel = self.number("parallel", &[1.0, 2.0]);
        let lasts = self.text("lasts", &["5s", "20s", "50s"]);
        let delay = self.text("delay", &["2s", "8s", "30s"]);
        let deadline = self.text("deadline", &["5s", "15s", "60s"]);
        let mut keys = match kind {
            "drain" => vec![self.text("every", &["20s", "45s"]), few, lasts],
            "rolling-replacement" => vec![once, share, parallel],
            "fleet-drain" => {
                let step = format!("step = {}", self.rng.bool());
                let overrides = format!("override_budgets = {}", self.chance(0.2));
                vec![once, share, parallel, self.text("lasts", &["3s", "25s"]), step, overrides]
            }
            "death" => vec![seldom, lasts, format!("fence = {}", self.chance(0.3))],
            "spot-notice" => vec![seldom, lasts, self.text("deadline", &["10s", "40s"])],
            "flap" => vec![seldom, self.text("lasts", &["5s", "20s"])],
            "partition" => {
                let affected = if self.chance(0.3) { share } else { few };
                vec![
                    self.text("every", &["15s", "45s", "90s"]),
                    affected,
                    self.text("lasts", &["15s", "40s", "150s"]),
                ]
            }
            "crash" | "scale" | "watcher-panic" => vec![often],
            "health-flap" => vec![often, few, lasts],
            "job-update" => vec![seldom],
            "late-reports" | "uncertain-attach" => vec![once, share, self.text("lasts", &["4m"]), delay],
            // In the second case every replacement is broken, as after a bad kernel.
            "unhealthy-start" if self.chance(0.5) => vec![seldom, share, lasts],
            "unhealthy-start" => vec![once, self.text("lasts", &["3m"])],
            "failing-storage" => vec![seldom, share, lasts],
            "server-restart" | "disk-full" => vec![seldom, self.text("lasts", &["1s", "10s", "30s"])],
            "hung-commit" => vec![once, self.text("lasts", &["5s", "20s", "45s"])],
            "slow-placer" => {
                vec![once, self.text("lasts", &["3m"]), self.text("delay", &["17ms", "500ms", "4s"])]
            }
            "clock-step" => {
                let direction = if self.rng.bool() { "forward" } else { "back" };
                vec![often, self.text(direction, &["10s", "60s", "2h"])]
            }
            _ => vec![seldom, share, lasts, delay],
        };
        if matches!(kind, "drain" | "rolling-replacement" | "fleet-drain") && self.chance(0.75) {
            keys.push(deadline);
        }
        keys
    }

    fn storage(&mut self) -> Vec<String> {
        if !self.has_volumes {
            return Vec::new();
        }
        vec![
            self.text("storage.call_time", &["50ms", "1s"]),
            format!("storage.locates = {}", self.rng.bool()),
            format!("storage.detach_fences = {}", self.detach_fences),
            format!("engine.volumes.lost.detach_fences = {}", self.detach_fences),
            self.text("engine.volumes.call_timeout", &["5s", "15s"]),
            self.number("engine.volumes.concurrency", &[1.0, 8.0]),
        ]
    }

    fn engine(&mut self) -> Vec<String> {
        let mut keys = vec![self.text("engine.supervisor.resync_interval", &["5s", "20s"])];
        if self.chance(0.4) {
            // Plans are cut short, and race with each other.
            keys.push(self.number("engine.limiter.keys_per_pass", &[1.0, 4.0]));
            keys.push(self.number("engine.limiter.changes_per_pass", &[1.0, 2.0, 4.0]));
        }
        if self.chance(0.15) {
            keys.push(self.text("engine.drain.when_no_room", &["stop"]));
        }
        if self.chance(0.3) {
            keys.push(self.number("engine.brake.min_nodes", &[2.0]));
        }
        if self.chance(0.4) {
            // Collection races with everything else.
            for kind in ["eval", "batch_eval", "deployment"] {
                keys.push(self.text(&format!("engine.gc.{kind}_threshold"), &["1s", "20s"]));
            }
            keys.push(self.text("engine.gc.node_threshold", &["30s", "2m"]));
            for kind in ["eval", "deployment", "node"] {
                keys.push(self.text(&format!("engine.gc.{kind}_interval"), &["10s"]));
            }
        }
        keys
    }
}
