//! `unmoor status`.

use std::process::ExitCode;

use clap::Args;

use super::findings::{has_no_errors, show};
use super::{
    connection::Connection,
    exit,
    output::{count, print, print_json, print_line},
    watch,
};
use crate::wire::finding::Overview;

/// With a line for each one's fix, that fills a screen.
const ON_ONE_SCREEN: usize = 10;

#[derive(Args)]
pub struct StatusArgs {
    /// Show up to 1,000 findings instead of the ten most severe
    #[arg(long)]
    all: bool,
    /// Keep the status on the screen until Ctrl-C. In a pipe, print it whenever it changes
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    connection: Connection,
}

/// Such as `3 nodes (1 draining, 2 ready), 4 jobs`.
pub fn summary(Overview { nodes, jobs, .. }: &Overview) -> String {
    let states: Vec<String> = nodes.iter().map(|(state, number)| format!("{number} {state}")).collect();
    let states = if states.is_empty() { String::new() } else { format!(" ({})", states.join(", ")) };
    format!("{}{states}, {}", count(nodes.values().sum(), "node"), count(*jobs, "job"))
}

pub async fn run(args: StatusArgs) -> anyhow::Result<ExitCode> {
    if args.watch {
        let max_findings = if args.all { usize::MAX } else { ON_ONE_SCREEN };
        let format = args.connection.format();
        return args
            .connection
            .with_client(async |client| watch::run(client, format, max_findings).await)
            .await;
    }
    let overview: Overview =
        args.connection.with_client(async |client| Ok(client.get(&["unmoor", "status"]).await?)).await?;
    let Overview { findings, more_findings, .. } = &overview;
    if args.connection.json {
        print_json(&overview);
    } else {
        print_line(summary(&overview));
        let shown = if args.all { findings.len() } else { findings.len().min(ON_ONE_SCREEN) };
        show(&findings[..shown]);
        if let more @ 1.. = findings.len() - shown + more_findings {
            print(format!("{more} more, none more severe{}", if args.all { "." } else { "; see --all." }));
        }
    }
    Ok(exit::verdict(has_no_errors(findings)))
}
