//! The progress bar and the report that `unmoor simulate` and `unmoor load` share.

use super::{
    exit::CHECK_FAILED,
    output::{Format, eprint, print, print_json, table},
};
use crate::sim::{self, Summary};
use anyhow::{Context, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use std::{
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
};

pub const BAR_STEPS: f64 = 1000.0;

pub fn unwritable(path: &Path) -> String {
    format!("cannot write to {}", path.display())
}

/// Fails before a long run, not after it, if the output file cannot be written.
pub fn check_output(flag: &str, path: Option<&PathBuf>, scenario: &Path) -> anyhow::Result<()> {
    let Some(path) = path else { return Ok(()) };
    ensure!(
        fs::canonicalize(path).ok() != fs::canonicalize(scenario).ok(),
        "{flag} would overwrite the scenario"
    );
    fs::File::options().create(true).append(true).open(path).map(drop).with_context(|| unwritable(path))
}

/// The bar is drawn only on a terminal.
pub fn progress_bar(doing: &str) -> anyhow::Result<ProgressBar> {
    let style = ProgressStyle::with_template(&format!("{doing} {{wide_bar}} {{percent}}%"))?;
    let bar = ProgressBar::new(BAR_STEPS as u64).with_style(style);
    bar.tick();
    Ok(bar)
}

fn print_summary(summary: &Summary<'_>) {
    let verdict = summary.verdict.rows(summary.failure);
    let gap = [("", String::new())];
    let rows = verdict.iter().chain(&gap).chain(&summary.rows);
    for line in table(rows.map(|(label, value)| [label.to_string(), value.clone()])) {
        print(line);
    }
}

pub fn publish(
    report: &impl Serialize,
    summary: &Summary<'_>,
    scenario: &Path,
    format: Format,
    page: Option<&PathBuf>,
) -> anyhow::Result<ExitCode> {
    if format == Format::Json {
        print_json(report);
    } else {
        print_summary(summary);
    }
    if let Some(path) = page {
        let title = scenario.file_name().unwrap_or_default().to_string_lossy();
        fs::write(path, sim::page(&title, summary)?).with_context(|| unwritable(path))?;
    }
    let Some(failure) = summary.failure_text() else { return Ok(ExitCode::SUCCESS) };
    eprint(failure);
    Ok(CHECK_FAILED.into())
}
