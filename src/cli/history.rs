//! `unmoor history`.

use clap::Args;
use reqwest::Method;

use super::{
    connection::Connection,
    output::{table, time},
};
use crate::{
    api::{HistoryEntry, HookRun},
    client::Client,
    wire::history::History,
};

#[derive(Args)]
pub struct HistoryArgs {
    /// Show only this node, with the output of its hooks. A name, an ID or an 8-character ID prefix
    #[arg(long, value_name = "NODE")]
    node: Option<String>,
    /// Show only this fleet drain, with the output of its hooks
    #[arg(long, value_name = "ID")]
    fleet: Option<String>,
    /// Show this many of the newest entries
    #[arg(long, value_name = "N", default_value_t = 50)]
    limit: usize,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: HistoryArgs) -> anyhow::Result<()> {
    let ask = async |client: &Client| {
        let request = client.request(Method::GET, &["unmoor", "history"]);
        let request =
            request.query(&[("node", &args.node), ("fleet", &args.fleet)]).query(&[("limit", args.limit)]);
        Ok(client.send::<History>(request).await?.0)
    };
    args.connection.show(&args.connection.with_client(ask).await?, lines);
    Ok(())
}

fn lines(history: &History) -> Vec<String> {
    let row =
        |entry: &HistoryEntry| [time(entry.at), entry.by.clone(), entry.text.clone(), entry.reason.clone()];
    let header = ["When", "Who", "What", "Why"].map(String::from);
    let mut lines = match &history.entries[..] {
        [] => vec!["Nothing is on record.".into()],
        entries => table([header].into_iter().chain(entries.iter().map(row))),
    };
    for run in history.hook_runs.iter().rev() {
        lines.push(String::new());
        lines.extend(hook_run_lines(run));
    }
    lines
}

pub fn hook_run_lines(run: &HookRun) -> Vec<String> {
    let outcome = run.failure.as_ref().map_or("succeeded".into(), |why| format!("failed ({why})"));
    let title = format!("Hook {} for {} {outcome} at {}.", run.hook, run.node_name, time(run.ended_at));
    [title]
        .into_iter()
        .chain(run.output.lines().map(|line| format!("  | {}", line.replace('\t', " "))))
        .collect()
}
