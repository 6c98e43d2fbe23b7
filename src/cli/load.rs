//! `unmoor load`.

use super::report::{BAR_STEPS, check_output, progress_bar, publish};
use super::{
    connection::Connection,
    exit::INTERRUPTED,
    output::{Format, eprint, print},
    raise_file_limit,
    signals::stop_signal,
    token::token_from_env,
};
use crate::client::Client;
use crate::sim::{
    Scenario,
    load::{Load, RealNodes, clean_up, other_runs},
};
use anyhow::{Context, ensure};
use clap::Args;
use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

const LONGEST_LOAD: Duration = Duration::from_secs(86_400);

#[derive(Args)]
pub struct LoadArgs {
    /// TOML scenario file, as for `unmoor simulate`
    #[arg(required_unless_present = "clean")]
    scenario: Option<PathBuf>,
    /// Server address, or a comma-separated list. NOMAD_ADDR is ignored
    #[arg(long, value_name = "URL")]
    server: String,
    /// How long to inject drains and faults [default: the scenario's]
    #[arg(long, value_name = "TIME")]
    duration: Option<humantime::Duration>,
    /// Run even if the cluster has real nodes. Test jobs and real jobs never share a node
    #[arg(long)]
    allow_real_nodes: bool,
    /// Only remove the jobs, nodes and volumes of other load runs, for example after `kill -9`
    #[arg(long, conflicts_with_all = ["scenario", "report"])]
    clean: bool,
    /// Random seed for the faults. Timing still varies between runs [default: the scenario's, or 1]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also write an HTML report with charts
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

/// Loads a scenario, without the parts that a real server cannot run.
fn load_scenario(path: &Path, duration: Option<Duration>) -> anyhow::Result<Scenario> {
    let mut scenario = Scenario::load(path)?;
    scenario.duration = duration.unwrap_or(scenario.duration);
    ensure!(
        (Duration::from_secs(1)..=LONGEST_LOAD).contains(&scenario.duration)
            && scenario.settle <= LONGEST_LOAD,
        "a load runs in real time, so its duration must be from 1s to 24h, and `settle` at most 24h; pass --duration"
    );
    let left_out = Vec::from_iter(scenario.remove_in_process_faults());
    if !left_out.is_empty() {
        eprint(format!(
            "Left out, because these faults cannot be injected into a real server: {}. `unmoor simulate` runs them.",
            left_out.join(", ")
        ));
    }
    if scenario.engine != Default::default() {
        eprint("The scenario's [engine] section is ignored; the server uses its own settings.");
    }
    Ok(scenario)
}

async fn remove_other_runs(client: &Client, format: Format) -> anyhow::Result<ExitCode> {
    let runs = other_runs(client).await?;
    for namespace in &runs {
        clean_up(client, namespace).await?;
    }
    match format {
        Format::Json => print(serde_json::json!({ "Removed": runs }).to_string()),
        Format::Text => print(format!("Runs removed: {}", runs.len())),
    }
    Ok(ExitCode::SUCCESS)
}

/// Must run inside a `LocalSet`.
pub async fn run(args: LoadArgs) -> anyhow::Result<ExitCode> {
    let client = Connection::to(&args.server)?;
    let Some(path) = &args.scenario else {
        return remove_other_runs(&client, Format::from_json_flag(args.json)).await;
    };
    let scenario = load_scenario(path, args.duration.map(Into::into))?;
    check_output("--report", args.report.as_ref(), path)?;
    raise_file_limit();
    let seed = args.seed.unwrap_or(scenario.seed);
    let churn = humantime::format_duration(scenario.duration);
    let most = humantime::format_duration(scenario.longest_run());
    let real_nodes = if args.allow_real_nodes { RealNodes::Allow } else { RealNodes::Refuse };
    let load = Load::prepare(scenario, client.clone(), token_from_env()?, real_nodes).await?;
    eprint(format!(
        "Namespace {}: {churn} of churn, and at most {most} in all. Ctrl-C stops and cleans up.",
        load.namespace()
    ));
    let stop = stop_signal()?;
    let bar = progress_bar("loading")?;
    let outcome = load.run(seed, |share| bar.set_position((share * BAR_STEPS) as u64), stop).await;
    bar.finish_and_clear();
    let code = outcome.and_then(|report| {
        report.map_or(Ok(ExitCode::from(INTERRUPTED)), |report| {
            publish(&report, &report.summary(), path, Format::from_json_flag(args.json), args.report.as_ref())
        })
    });
    let cleaned = tokio::select! {
        cleaned = clean_up(&client, load.namespace()) => cleaned.map_err(anyhow::Error::from),
        () = stop_signal()? => Err(anyhow::anyhow!("interrupted")),
    };
    let advice =
        || format!("the run is not cleaned up, so run `unmoor load --clean --server {}`", args.server);
    match (code, cleaned) {
        (Err(error), Err(_)) => Err(error.context(advice())),
        (code, cleaned) => cleaned.with_context(advice).and(code),
    }
}
