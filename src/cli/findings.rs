//! Prints the findings of `unmoor status` and `unmoor doctor`.

use std::collections::BTreeSet;

use clap::builder::styling::{AnsiColor, Style};

use super::output::{age, print, print_labelled};
use crate::{
    text::one_line,
    wire::finding::{Finding, Severity},
};

const INDENT: &str = "          ";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ages {
    Shown,
    /// For output that must stay the same while nothing changes.
    Omitted,
}

/// A label in a style, and then text that cannot drive the terminal.
#[derive(Clone, PartialEq)]
pub struct Line {
    pub label: String,
    pub style: Style,
    pub text: String,
}

impl Line {
    pub fn new(label: &str, style: Style, text: &str) -> Self {
        Self { label: label.into(), style, text: one_line(text) }
    }

    pub fn unlabelled(text: &str) -> Self {
        Self::new("", Style::new(), text)
    }

    pub fn plain(&self) -> String {
        self.styled(false)
    }

    pub fn styled(&self, has_colour: bool) -> String {
        let style = if has_colour { self.style } else { Style::new() };
        format!("{style}{}{style:#}{}", self.label, self.text)
    }
}

/// The lines of each finding. A cause that several findings share is spelled out once.
pub fn paragraphs(findings: &[Finding], ages: Ages) -> Vec<Vec<Line>> {
    let mut causes = BTreeSet::new();
    let mut paragraphs = Vec::new();
    for finding in findings {
        let repeated = finding.cause.as_ref().filter(|cause| !causes.insert((&cause.id, &cause.name)));
        if repeated.is_some_and(|cause| finding.text.starts_with(&cause.name)) {
            continue;
        }
        let start = repeated.and_then(|cause| finding.text.strip_suffix(&cause.text));
        let mut text = start.map_or(finding.text.clone(), |start| format!("{start}as above"));
        if let Some(since) = finding.since
            && ages == Ages::Shown
        {
            text += &format!(" [{}]", age(since));
        }
        let (label, style) = match finding.severity {
            Severity::Critical => ("CRITICAL  ", AnsiColor::Red.on_default().bold()),
            Severity::Stuck => ("STUCK     ", AnsiColor::Yellow.on_default().bold()),
            Severity::Warning => ("warning   ", AnsiColor::Yellow.on_default()),
            Severity::Busy => ("busy      ", Style::new().dimmed()),
        };
        let mut lines = vec![Line::new(label, style, &text)];
        if start.is_none() {
            if let Some(fix) = &finding.fix {
                lines.push(Line::new(INDENT, Style::new(), &format!("fix: {fix}")));
            }
            if let Some(see) = &finding.see {
                lines.push(Line::new(INDENT, Style::new(), &format!("see: {see}")));
            }
        }
        paragraphs.push(lines);
    }
    paragraphs
}

pub fn show(findings: &[Finding]) {
    for line in paragraphs(findings, Ages::Shown).iter().flatten() {
        print_labelled(&line.label, line.style, &line.text);
    }
    if findings.is_empty() {
        print("Nothing is stuck.");
    }
}

pub fn has_no_errors(findings: &[Finding]) -> bool {
    findings.iter().all(|finding| finding.severity >= Severity::Warning)
}
