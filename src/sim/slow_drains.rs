//! Finds the drain that took longest, and what it spent the most time waiting for.

use std::{collections::BTreeMap, time::Duration};

use super::verdict::{DrainOutcome, LongestWait, SlowDrain, seconds};
use crate::api::Reason;

/// Reasons are costly, so a drain is looked at each time it has grown this much older: by a quarter.
const AGE_PER_LOOK: u32 = 4;

#[derive(Default)]
pub struct SlowDrains {
    /// By the node's name.
    open: BTreeMap<String, OpenDrain>,
    slowest: Option<SlowDrain>,
}

#[derive(Default)]
struct OpenDrain {
    began: Duration,
    looked_at: Duration,
    /// What it waited for at the last look. That is taken to hold until the next.
    current: Option<Seen>,
    /// By reason code.
    waits: BTreeMap<String, Wait>,
}

struct Seen {
    code: String,
    text: String,
}

#[derive(Default)]
struct Wait {
    total: Duration,
    longest_stretch: Duration,
    text: String,
}

impl OpenDrain {
    fn end_stretch(&mut self, now: Duration) {
        let stretch = now.saturating_sub(self.looked_at);
        self.looked_at = now;
        let Some(Seen { code, text }) = self.current.take() else { return };
        let wait = self.waits.entry(code).or_default();
        wait.total += stretch;
        if stretch >= wait.longest_stretch {
            wait.longest_stretch = stretch;
            wait.text = text;
        }
    }
}

impl SlowDrains {
    /// A change to a drain that is open does not begin it again.
    pub fn begin(&mut self, now: Duration, node: &str) {
        self.open.entry(node.into()).or_insert(OpenDrain {
            began: now,
            looked_at: now,
            ..OpenDrain::default()
        });
    }

    pub fn due_for_a_look(&self, now: Duration) -> Vec<String> {
        let is_due = |drain: &OpenDrain| {
            now.saturating_sub(drain.looked_at) * AGE_PER_LOOK >= now.saturating_sub(drain.began)
        };
        self.open.iter().filter(|(_, drain)| is_due(drain)).map(|(node, _)| node.clone()).collect()
    }

    pub fn note_reason(&mut self, now: Duration, node: &str, reason: Option<&Reason>) {
        self.note(
            now,
            node,
            reason.map(|it| Seen { code: it.code.clone(), text: format!("{}: {}", it.name, it.text) }),
        );
    }

    pub fn note_server_down(&mut self, now: Duration, node: &str) {
        self.note(now, node, Some(Seen { code: "server-down".into(), text: "no server was running".into() }));
    }

    fn note(&mut self, now: Duration, node: &str, seen: Option<Seen>) {
        if let Some(drain) = self.open.get_mut(node) {
            drain.end_stretch(now);
            drain.current = seen;
        }
    }

    pub fn end(&mut self, now: Duration, node: &str, outcome: DrainOutcome) {
        let Some(mut drain) = self.open.remove(node) else { return };
        let took = seconds(now.saturating_sub(drain.began));
        if self.slowest.as_ref().is_some_and(|slowest| slowest.seconds >= took) {
            return;
        }
        drain.end_stretch(now);
        let longest = drain.waits.into_iter().max_by_key(|(_, wait)| wait.total);
        self.slowest = Some(SlowDrain {
            node: node.into(),
            began_at_seconds: seconds(drain.began),
            seconds: took,
            outcome,
            longest_wait: longest.map(|(code, wait)| LongestWait {
                code,
                seconds: seconds(wait.total),
                text: wait.text,
            }),
        });
    }

    pub fn into_slowest(mut self, now: Duration) -> Option<SlowDrain> {
        for node in self.open.keys().cloned().collect::<Vec<_>>() {
            self.end(now, &node, DrainOutcome::Open);
        }
        self.slowest
    }
}
