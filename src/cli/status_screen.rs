//! What `unmoor status --watch` shows, and how it is fitted to a terminal.

use std::time::SystemTime;

use clap::builder::styling::AnsiColor;
use console::measure_text_width;

use super::{
    findings::{Ages, Line, paragraphs},
    output::{age, time},
    status::summary,
};
use crate::wire::finding::{Finding, Overview, Severity};

/// In a narrower terminal, a label leaves too little room to indent the lines after it.
const NARROWEST_INDENTED: usize = 40;

#[derive(Default)]
pub struct Known {
    /// The last reply, and when it came.
    pub latest: Option<(Overview, SystemTime)>,
    /// Why there is no newer one.
    pub problem: Option<String>,
}

#[derive(Default, PartialEq)]
pub struct Screen {
    stale_notice: Option<Line>,
    summary: Option<Line>,
    /// The lines of each finding.
    findings: Vec<Vec<Line>>,
    /// The findings that the server has left out.
    unlisted: usize,
}

impl Screen {
    pub fn of(known: &Known, ages: Ages) -> Self {
        let stale_notice = known.problem.as_ref().map(|problem| stale_notice(known, problem, ages));
        let Some((overview, _)) = &known.latest else { return Self { stale_notice, ..Self::default() } };
        let mut findings = overview.findings.clone();
        findings.sort_by_key(|finding| (rank(finding), finding.severity));
        let summary = if findings.is_empty() && stale_notice.is_none() {
            Line::new("All is well: ", AnsiColor::Green.on_default(), &summary(overview))
        } else {
            Line::unlabelled(&summary(overview))
        };
        Self {
            stale_notice,
            summary: Some(summary),
            findings: paragraphs(&findings, ages),
            unlisted: overview.more_findings,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.heading().next().is_none()
    }

    pub fn is_stale(&self) -> bool {
        self.stale_notice.is_some()
    }

    pub fn headline(&self) -> Line {
        self.heading().next().cloned().unwrap_or_else(|| Line::unlabelled("Asking for the status..."))
    }

    fn heading(&self) -> impl Iterator<Item = &Line> {
        self.stale_notice.iter().chain(&self.summary)
    }

    /// The screen with no more findings than that.
    pub fn first(&self, findings: usize) -> Vec<Line> {
        let shown = self.findings.iter().take(findings).flatten();
        self.heading().chain(shown).cloned().chain(self.rest_after(findings)).collect()
    }

    fn rest_after(&self, shown: usize) -> Option<Line> {
        let rest = self.findings.len().saturating_sub(shown) + self.unlisted;
        (rest > 0).then(|| Line::unlabelled(&format!("{rest} more; see `unmoor status --all`.")))
    }

    /// Wraps long lines, and leaves out whole findings, so that no fix is cut short unless the first alone is too long.
    pub fn fitted(&self, width: usize, height: usize) -> Vec<Line> {
        let wrap = |line: &Line| wrapped(line, width);
        let mut rows = wrap(&self.headline());
        rows.extend(self.heading().skip(1).flat_map(wrap));
        let mut shown = 0;
        for finding in &self.findings {
            let finding: Vec<Line> = finding.iter().flat_map(wrap).collect();
            let footer_rows = self.rest_after(shown + 1).map_or(0, |line| wrap(&line).len());
            if shown > 0 && rows.len() + finding.len() + footer_rows > height {
                break;
            }
            rows.extend(finding);
            shown += 1;
        }
        rows.extend(self.rest_after(shown).iter().flat_map(wrap));
        rows.truncate(height);
        rows
    }
}

/// What needs someone comes first, and then the drains under way.
fn rank(finding: &Finding) -> u8 {
    if finding.severity <= Severity::Stuck {
        return 0;
    }
    if matches!(&*finding.code, "drain" | "fleet") {
        return 1;
    }
    2
}

fn stale_notice(known: &Known, problem: &str, ages: Ages) -> Line {
    let text = match (&known.latest, ages) {
        (None, _) => format!("no status yet: {problem}"),
        (Some((_, at)), Ages::Shown) => format!("since {}, {} ago: {problem}", time(*at), age(*at)),
        (Some((_, at)), Ages::Omitted) => format!("since {}: {problem}", time(*at)),
    };
    Line::new("STALE     ", AnsiColor::Red.on_default().bold().invert(), &text)
}

fn wrapped(line: &Line, width: usize) -> Vec<Line> {
    if width < NARROWEST_INDENTED {
        return rows_of(&line.plain(), width).into_iter().map(Line::unlabelled).collect();
    }
    let indent = " ".repeat(line.label.len());
    let mut rows = Vec::new();
    for text in rows_of(&line.text, width.saturating_sub(indent.len())) {
        let row = if rows.is_empty() {
            Line::new(&line.label, line.style, text)
        } else {
            Line::new(&indent, Default::default(), text)
        };
        rows.push(row);
    }
    rows
}

/// Breaks at spaces where it can.
fn rows_of(mut text: &str, width: usize) -> Vec<&str> {
    let mut rows = Vec::new();
    while let Some(limit) = overflow_at(text, width) {
        let (fitting, beyond) = text.split_at(limit);
        let last_space = fitting.rfind(' ').filter(|at| *at > 0);
        let end = if beyond.starts_with(' ') { limit } else { last_space.unwrap_or(limit) };
        let (row, rest) = text.split_at(end);
        rows.push(row);
        text = rest.trim_start();
    }
    if !text.is_empty() {
        rows.push(text);
    }
    rows
}

/// Where the first character that does not fit begins. The very first always fits.
fn overflow_at(text: &str, width: usize) -> Option<usize> {
    let mut used = 0;
    for (at, character) in text.char_indices() {
        used += measure_text_width(character.encode_utf8(&mut [0; 4]));
        if used > width && at > 0 {
            return Some(at);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn known(findings: &[Finding]) -> Known {
        let overview = json!({ "Nodes": { "ready": 3 }, "Jobs": 1, "Troubles": findings, "MoreTroubles": 0 });
        let overview = serde_json::from_value(overview).expect("an overview");
        Known { latest: Some((overview, SystemTime::UNIX_EPOCH)), problem: None }
    }

    fn drawn(known: &Known, width: usize, height: usize) -> Vec<String> {
        Screen::of(known, Ages::Omitted).fitted(width, height).iter().map(Line::plain).collect()
    }

    fn busy_cluster() -> Known {
        known(&[
            Finding::new(Severity::Stuck, "fleet-paused", "a roll is paused".into())
                .fixed_by("resume".into()),
            Finding::new(Severity::Warning, "webhook-failing", "名前名前 \u{1b}[2J is down ".repeat(9)),
            Finding::new(Severity::Busy, "drain", "node a is draining".into()),
        ])
    }

    #[test]
    fn a_healthy_cluster_takes_one_line_and_a_stale_one_is_not_called_well() {
        let mut known = known(&[]);
        assert_eq!(drawn(&known, 80, 24), ["All is well: 3 nodes (3 ready), 1 job"]);
        known.problem = Some("away".into());
        assert_eq!(
            drawn(&known, 80, 24),
            ["STALE     since 1970-01-01T00:00:00Z: away", "3 nodes (3 ready), 1 job"]
        );
    }

    #[test]
    fn what_is_stuck_comes_before_drains_and_the_rest_is_counted() {
        let expected = [
            "3 nodes (3 ready), 1 job",
            "STUCK     a roll is paused",
            "          fix: resume",
            "busy      node a is draining",
            "1 more; see `unmoor status --all`.",
        ];
        assert_eq!(drawn(&busy_cluster(), 60, 6), expected);
    }

    #[test]
    fn the_screen_fits_any_terminal_and_holds_no_control_character() {
        let known = busy_cluster();
        for (width, height) in [(0, 0), (2, 1), (2, 500), (39, 50), (40, 3), (41, 50), (200, 50)] {
            let rows = drawn(&known, width, height);
            assert!(rows.len() <= height, "{rows:?}");
            assert!(rows.iter().all(|row| measure_text_width(row) <= width), "{rows:?}");
            assert!(!rows.concat().contains('\u{1b}'), "{rows:?}");
        }
    }
}
