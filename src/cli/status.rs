//! `unmoor status`.

use std::process::ExitCode;

use clap::Args;

use super::findings::{has_no_errors, show};
use super::{
    connection::Connection,
    exit,
    output::{count, print, print_json, print_line},
};
use crate::wire::finding::Overview;

/// With a line for each one's fix, that fills a screen.
const ON_ONE_SCREEN: usize = 10;

#[derive(Args)]
pub struct StatusArgs {
    /// Show up to 1,000 findings instead of the ten most severe
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: StatusArgs) -> anyhow::Result<ExitCode> {
    let overview: Overview =
        args.connection.with_client(async |client| Ok(client.get(&["unmoor", "status"]).await?)).await?;
    let Overview { nodes, jobs, findings, more_findings, .. } = &overview;
    if args.connection.json {
        print_json(&overview);
    } else {
        let states: Vec<String> = nodes.iter().map(|(state, number)| format!("{number} {state}")).collect();
        let states = if states.is_empty() { String::new() } else { format!(" ({})", states.join(", ")) };
        print_line(format!("{}{states}, {}", count(nodes.values().sum(), "node"), count(*jobs, "job")));
        let shown = if args.all { findings.len() } else { findings.len().min(ON_ONE_SCREEN) };
        show(&findings[..shown]);
        if let more @ 1.. = findings.len() - shown + more_findings {
            print(format!("{more} more, none more severe{}", if args.all { "." } else { "; see --all." }));
        }
    }
    Ok(exit::verdict(has_no_errors(findings)))
}
