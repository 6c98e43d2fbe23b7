//! `unmoor status` and `unmoor doctor`, which both list troubles.

use std::{collections::BTreeSet, process::ExitCode};

use clap::{
    Args,
    builder::styling::{AnsiColor, Style},
};

use super::{
    connection::Connection,
    exit, forecast,
    output::{age, count, say, say_json, say_labelled, say_line},
};
use crate::{
    nomad::doctor,
    wire::finding::{Finding, Overview, Severity},
};

/// With a line for each one's fix, that fills a screen.
const ON_ONE_SCREEN: usize = 10;

#[derive(Args)]
pub struct StatusArgs {
    /// Show up to 1,000 troubles, and not only the worst ten
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Args)]
pub struct DoctorArgs {
    /// Also say what draining this node would break; may be repeated
    #[arg(long, value_name = "NODE")]
    node: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

/// A cause that several troubles share is spelled out once.
fn show(troubles: &[Finding]) {
    let mut causes = BTreeSet::new();
    for trouble in troubles {
        let repeated = trouble.cause.as_ref().filter(|cause| !causes.insert((&cause.id, &cause.name)));
        if repeated.is_some_and(|cause| trouble.text.starts_with(&cause.name)) {
            continue;
        }
        let start = repeated.and_then(|cause| trouble.text.strip_suffix(&cause.text));
        let text = start.map_or(trouble.text.clone(), |start| format!("{start}as above"));
        let (label, style) = match trouble.severity {
            Severity::Critical => ("CRITICAL  ", AnsiColor::Red.on_default().bold()),
            Severity::Stuck => ("STUCK     ", AnsiColor::Yellow.on_default().bold()),
            Severity::Warning => ("warning   ", AnsiColor::Yellow.on_default()),
            Severity::Busy => ("busy      ", Style::new().dimmed()),
        };
        let since = trouble.since.map(|since| format!(" [{}]", age(since))).unwrap_or_default();
        say_labelled(label, style, &format!("{text}{since}"));
        if start.is_none() {
            trouble.fix.iter().for_each(|fix| say_line(format!("          fix: {fix}")));
            trouble.see.iter().for_each(|see| say_line(format!("          see: {see}")));
        }
    }
    if troubles.is_empty() {
        say("Nothing is stuck.");
    }
}

fn is_well(troubles: &[Finding]) -> bool {
    troubles.iter().all(|trouble| trouble.severity >= Severity::Warning)
}

pub async fn status(args: StatusArgs) -> anyhow::Result<ExitCode> {
    let overview: Overview = args.connection.client()?.get(&["unmoor", "status"]).await?;
    let Overview { nodes, jobs, troubles, more_troubles } = &overview;
    if args.connection.json {
        say_json(&overview);
    } else {
        let states: Vec<String> = nodes.iter().map(|(state, number)| format!("{number} {state}")).collect();
        let states = if states.is_empty() { String::new() } else { format!(" ({})", states.join(", ")) };
        say_line(format!("{}{states}, {}", count(nodes.values().sum(), "node"), count(*jobs, "job")));
        let shown = if args.all { troubles.len() } else { troubles.len().min(ON_ONE_SCREEN) };
        show(&troubles[..shown]);
        if let more @ 1.. = troubles.len() - shown + more_troubles {
            say(format!("{more} more, none of them worse{}", if args.all { "." } else { "; see --all." }));
        }
    }
    Ok(exit::verdict(is_well(troubles)))
}

pub async fn doctor(args: DoctorArgs) -> anyhow::Result<ExitCode> {
    let found = doctor::examine(&args.connection.client()?, &args.node).await?;
    if args.connection.json {
        say_json(&found);
    } else {
        show(&found.troubles);
        if let Some(made) = &found.forecast {
            say_line(forecast::summary(made));
        }
        if found.forecast.is_some() && found.server == "nomad" {
            say("That forecast has a deadline of 1h, and does not count ports, disk or devices.");
        }
        found.unseen.iter().for_each(|what| say_line(format!("The token could not see {what}.")));
    }
    let is_well = is_well(&found.troubles);
    Ok(if is_well && !found.unseen.is_empty() { exit::PARTLY_SEEN.into() } else { exit::verdict(is_well) })
}
