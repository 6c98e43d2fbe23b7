//! What a report opens with: whether the promises held, the worst dip, and the slowest drain.

use std::time::Duration;

use serde::Serialize;

use super::report::Failure;

const NO_DIP: &str =
    "No service lost a healthy allocation. One that is only cut off still counts as healthy.";

/// Times are counted from the start of the churn.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Verdict {
    pub promises_held: bool,
    pub worst_dip: Option<Dip>,
    pub slowest_drain: Option<SlowDrain>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Dip {
    pub group: String,
    pub healthy: u32,
    pub count: u32,
    pub floor: u32,
    pub at_seconds: f64,
    /// What became of the allocations that it lacked.
    pub why: String,
    /// The other groups that had no healthy allocation at some time. A floor of 0 would hide that.
    pub other_outages: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SlowDrain {
    pub node: String,
    pub began_at_seconds: f64,
    pub seconds: f64,
    pub outcome: DrainOutcome,
    /// `None` if it was never seen to wait, as against a real server.
    pub longest_wait: Option<LongestWait>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum DrainOutcome {
    Complete,
    GivenUp,
    Canceled,
    Open,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LongestWait {
    /// The reason's code, as in `unmoor explain`.
    pub code: String,
    /// All the time that the drain spent on that reason.
    pub seconds: f64,
    /// The reason's words, from its longest stretch.
    pub text: String,
}

pub fn seconds(time: Duration) -> f64 {
    time.as_millis() as f64 / 1000.0
}

/// Such as `4.5s` or `3m 20s`.
fn span(seconds: f64) -> String {
    if seconds < 60.0 {
        return format!("{seconds:.1}s");
    }
    humantime::format_duration(Duration::from_secs(seconds.round() as u64)).to_string()
}

impl Verdict {
    /// As labels and values. The first row is the headline.
    pub fn rows(&self, failure: Option<&Failure>) -> [(&'static str, String); 3] {
        let promises = match failure {
            None => "Every promise held.".into(),
            Some(failure) => {
                format!("The promise \"{}\" was broken: {}.", failure.promise, failure.finding())
            }
        };
        let dip = self.worst_dip.as_ref().map_or(NO_DIP.into(), Dip::in_words);
        let drain = self.slowest_drain.as_ref().map_or("No node was drained.".into(), SlowDrain::in_words);
        [("Verdict", promises), ("Worst dip", dip), ("Slowest drain", drain)]
    }
}

impl Dip {
    fn in_words(&self) -> String {
        let Self { group, healthy, count, floor, at_seconds, why, other_outages } = self;
        let against_floor = match healthy.cmp(floor) {
            std::cmp::Ordering::Less => format!("{} below", floor - healthy),
            std::cmp::Ordering::Equal => "at".into(),
            std::cmp::Ordering::Greater => format!("{} above", healthy - floor),
        };
        let mut text = format!(
            "{group} fell to {healthy} of {count} healthy, {against_floor} its floor of {floor}, {} into the churn: {why}.",
            span(*at_seconds)
        );
        match &other_outages[..] {
            [] => {}
            [only] => text += &format!(" {only} also had an outage."),
            [first, rest @ ..] => text += &format!(" {first} and {} more also had an outage.", rest.len()),
        }
        text
    }
}

impl SlowDrain {
    fn in_words(&self) -> String {
        let time = span(self.seconds);
        let outcome = match self.outcome {
            DrainOutcome::Complete => format!("took {time}"),
            DrainOutcome::GivenUp => format!("was given up after {time}"),
            DrainOutcome::Canceled => format!("was cancelled after {time}"),
            DrainOutcome::Open => format!("was still draining after {time}"),
        };
        let mut text =
            format!("{} {outcome}, from {} into the churn.", self.node, span(self.began_at_seconds));
        if let Some(wait) = &self.longest_wait {
            text += &format!(
                " Its longest wait, about {}, was {} ({}).",
                span(wait.seconds),
                wait.code,
                wait.text
            );
        }
        text
    }
}
