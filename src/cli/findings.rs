//! Prints the findings of `unmoor status` and `unmoor doctor`.

use super::output::{age, print, print_labelled, print_line};
use crate::wire::finding::{Finding, Severity};
use clap::builder::styling::{AnsiColor, Style};
use std::collections::BTreeSet;

/// A cause that several findings share is spelled out once.
pub fn show(findings: &[Finding]) {
    let mut causes = BTreeSet::new();
    for finding in findings {
        let repeated = finding.cause.as_ref().filter(|cause| !causes.insert((&cause.id, &cause.name)));
        if repeated.is_some_and(|cause| finding.text.starts_with(&cause.name)) {
            continue;
        }
        let start = repeated.and_then(|cause| finding.text.strip_suffix(&cause.text));
        let text = start.map_or(finding.text.clone(), |start| format!("{start}as above"));
        let (label, style) = match finding.severity {
            Severity::Critical => ("CRITICAL  ", AnsiColor::Red.on_default().bold()),
            Severity::Stuck => ("STUCK     ", AnsiColor::Yellow.on_default().bold()),
            Severity::Warning => ("warning   ", AnsiColor::Yellow.on_default()),
            Severity::Busy => ("busy      ", Style::new().dimmed()),
        };
        let since = finding.since.map(|since| format!(" [{}]", age(since))).unwrap_or_default();
        print_labelled(label, style, &format!("{text}{since}"));
        if start.is_none() {
            if let Some(fix) = &finding.fix {
                print_line(format!("          fix: {fix}"));
            }
            if let Some(see) = &finding.see {
                print_line(format!("          see: {see}"));
            }
        }
    }
    if findings.is_empty() {
        print("Nothing is stuck.");
    }
}

pub fn has_no_errors(findings: &[Finding]) -> bool {
    findings.iter().all(|finding| finding.severity >= Severity::Warning)
}
