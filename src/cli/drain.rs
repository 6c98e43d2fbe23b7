//! `unmoor drain`.

use std::{process::ExitCode, time::Duration};

use anyhow::Context;
use clap::Args;
use reqwest::Method;
use serde_json::{Value, json};

use super::retry::{send_with_retry, start_with_retry};
use super::{
    connection::{Connection, NOTHING_MOVES, list, text},
    exit, fleet, forecast,
    output::{count, eprint},
    progress::ProgressDisplay,
    signals::stop_signal,
    step::StepArgs,
    unattended::UnattendedArgs,
};
use crate::{
    api::wording::shell::shell_word,
    api::{Drain, DrainState, MaxNodes, NodeDrain, Started},
    client::{Client, ClientError},
    text::clipped,
};

/// This many IDs fill a third of the server's limit on request headers.
const NODES_PER_REQUEST: usize = 500;
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Args)]
pub struct DrainArgs {
    /// Node names, IDs or 8-character ID prefixes
    #[arg(value_name = "NODE", required_unless_present = "selector")]
    nodes: Vec<String>,
    /// Drain the nodes that match all terms, such as 'class=gpu,meta.rack!=r1*'. Keys: name, datacenter, class, meta.NAME, attr.NAME
    #[arg(long, value_name = "TERMS")]
    selector: Option<String>,
    /// Allow the selector to match every node in a datacenter
    #[arg(long, requires = "selector")]
    whole_datacenter: bool,
    /// Stop remaining allocations this long after a node's drain starts, ignoring availability budgets
    #[arg(long, value_name = "TIME", default_value = "1h")]
    deadline: humantime::Duration,
    /// Wait indefinitely, and never ignore availability budgets
    #[arg(long, conflicts_with_all = ["deadline", "force"])]
    no_deadline: bool,
    /// Stop all work now, ignoring availability budgets
    #[arg(long, conflicts_with = "deadline")]
    force: bool,
    /// Leave system jobs and CSI plugins running
    #[arg(long)]
    ignore_system: bool,
    /// Start a fleet drain, with at most this many nodes out of service at a time
    #[arg(long, value_name = "N|P%")]
    max_nodes: Option<MaxNodes>,
    /// In a fleet drain, ignore availability budgets at the deadline instead of pausing
    #[arg(long, conflicts_with_all = ["no_deadline", "cancel"])]
    override_budgets: bool,
    #[command(flatten)]
    step: StepArgs,
    /// Show which allocations would move, get stuck or be killed, without changing anything
    #[arg(long)]
    dry_run: bool,
    /// Start the drain and exit. Exit status 0 then does not mean that the nodes are empty
    #[arg(long, conflicts_with_all = ["exec", "dry_run"])]
    detach: bool,
    /// Cancel the drain of these nodes and make them eligible again
    #[arg(long, conflicts_with_all = ["deadline", "no_deadline", "force", "ignore_system", "max_nodes", "exec", "dry_run", "detach"])]
    cancel: bool,
    /// Why, for `unmoor history`
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    unattended: UnattendedArgs,
}

impl DrainArgs {
    fn drain(&self) -> anyhow::Result<Drain> {
        anyhow::ensure!(
            !self.deadline.is_zero(),
            "--deadline must be above zero; use --force or --no-deadline"
        );
        Ok(self.unattended.add_to(Drain {
            reason: self.reason.clone().unwrap_or_default(),
            selector: self.selector.clone(),
            whole_datacenter: self.whole_datacenter,
            deadline: self.deadline(),
            ignore_system_jobs: self.ignore_system,
            max_nodes: self.max_nodes,
            has_step: self.step.is_given()?,
            override_budgets: self.override_budgets,
            ..Drain::nodes(&self.nodes)
        }))
    }

    fn deadline(&self) -> Option<Duration> {
        if self.no_deadline {
            return None;
        }
        if self.force {
            return Some(Duration::ZERO);
        }
        Some(*self.deadline)
    }

    fn cancel_hint(&self) -> String {
        let mut words = Vec::new();
        if let Some(terms) = &self.selector {
            words.push(format!("--selector {}", shell_word(terms)));
        }
        if self.nodes.iter().any(|node| node.starts_with('-')) {
            words.push("--".into());
        }
        words.extend(self.nodes.iter().map(|node| shell_word(node)));
        format!("To cancel it: unmoor drain --cancel {}", words.join(" "))
    }

    /// Whether the machine can be powered off.
    fn is_safe(&self, node: &NodeDrain) -> bool {
        if node.state != DrainState::Drained {
            return false;
        }
        // A remaining claim would get stuck once the machine is off.
        if node.claims > 0 {
            return false;
        }
        node.allocs == 0 || self.ignore_system
    }
}

async fn poll_nodes(
    client: &Client,
    display: &mut ProgressDisplay,
    ids: &[String],
) -> Result<Vec<NodeDrain>, ClientError> {
    let mut nodes = Vec::new();
    for ids in ids.chunks(NODES_PER_REQUEST) {
        let query: Vec<_> = ids.iter().map(|id| ("node", id)).collect();
        let request = || client.request(Method::GET, &["unmoor", "drain"]).query(&query);
        let (page, _) = send_with_retry::<Vec<NodeDrain>>(client, display, request).await?;
        nodes.extend(page);
    }
    for node in &nodes {
        display.show(node);
    }
    Ok(nodes)
}

/// Waits until no node is draining, and returns the nodes. Purged nodes are missing from the result.
async fn follow(
    client: &Client,
    ids: &[String],
    mut display: ProgressDisplay,
) -> Result<Vec<NodeDrain>, ClientError> {
    let mut draining = ids.to_vec();
    let mut interval = MIN_POLL_INTERVAL;
    loop {
        let polled_all = draining.len() == ids.len();
        let nodes = poll_nodes(client, &mut display, &draining).await?;
        draining = nodes
            .iter()
            .filter(|node| node.state == DrainState::Draining)
            .map(|node| node.id.clone())
            .collect();
        display.set_total(ids.len() - draining.len(), ids.len());
        if !draining.is_empty() {
            tokio::time::sleep(interval).await;
        } else if polled_all {
            return Ok(nodes);
        } else {
            // A node that drained early may have been put back into service since.
            draining = ids.to_vec();
        }
        interval = MAX_POLL_INTERVAL.min(interval * 2);
    }
}

fn warnings(args: &DrainArgs, requested: usize, nodes: &[NodeDrain]) -> Vec<String> {
    let mut lines = Vec::new();
    for node in nodes {
        for breach in &node.overridden_budgets {
            lines.push(format!("The deadline of {} took {breach}.", node.name));
        }
    }
    for node in nodes.iter().filter(|node| node.unconfirmed > 0) {
        let allocations = count(node.unconfirmed, "allocation");
        lines.push(format!(
            "{} is down and has not confirmed the end of {allocations}, which may still run there.",
            node.name
        ));
    }
    for node in nodes {
        let Some(id) = &node.fleet_drain else { continue };
        let id = clipped(id, 8);
        lines.push(format!(
            "{} is also part of fleet drain {id}, which may still run its step and put the node back into service; \
             see `unmoor fleet status {id}`.",
            node.name
        ));
    }
    for node in nodes.iter().filter(|node| !args.is_safe(node)) {
        lines.push(format!("Do NOT power off {}; see `unmoor explain node {}`.", node.name, node.id));
    }
    if nodes.len() < requested {
        lines.push(format!(
            "State unknown for {} purged during the drain.",
            count(requested - nodes.len(), "node")
        ));
    }
    lines
}

fn print_result(args: &DrainArgs, requested: usize, nodes: &[NodeDrain]) -> ExitCode {
    let is_safe = nodes.len() == requested && nodes.iter().all(|node| args.is_safe(node));
    args.connection.show(&json!({ "Safe": is_safe, "Nodes": nodes }), |_| {
        let mut lines = warnings(args, requested, nodes);
        if is_safe {
            lines.push(match nodes {
                [node] => format!("It is safe to power off {}.", node.name),
                _ => format!("It is safe to power off all {requested} nodes."),
            });
        }
        lines
    });
    exit::verdict(is_safe)
}

pub async fn run(args: DrainArgs) -> anyhow::Result<ExitCode> {
    args.connection.with_client(async |client| run_with(&args, client).await).await
}

async fn run_with(args: &DrainArgs, client: &Client) -> anyhow::Result<ExitCode> {
    let drain = args.drain()?;
    if args.dry_run {
        let made = client.forecast(&drain).await?;
        args.connection.show(&made, forecast::lines);
        return Ok(exit::verdict(forecast::is_clean(&made)));
    }
    if args.cancel {
        let (reply, _) =
            client.send::<Value>(client.drain_request(Method::DELETE, &["unmoor", "drain"], &drain)).await?;
        args.connection.show(&reply, |reply| match list(&reply["Canceled"]) {
            [] => vec!["No drain has taken any of these nodes out of service.".into()],
            names => names.iter().map(|name| format!("{} is back in service.", text(name))).collect(),
        });
        return Ok(ExitCode::SUCCESS);
    }
    let mut stop = Box::pin(stop_signal()?);
    let start = start_with_retry::<Started>(client, || {
        client.drain_request(Method::PUT, &["unmoor", "drain"], &drain)
    });
    let (started, _) = tokio::select! {
        started = start => started?,
        () = &mut stop => {
            eprint(format!("\nThe drain may have begun. {}", args.cancel_hint()));
            return Ok(exit::INTERRUPTED.into());
        }
    };
    if args.detach {
        let nodes = count(started.nodes.len(), "node");
        args.connection.show(&started, |started| match &started.fleet_drain {
            Some(id) => vec![
                format!("Fleet drain {id} has begun, with {nodes}."),
                format!("To see how it is going: unmoor fleet status {}", clipped(id, 8)),
            ],
            None => vec![format!("Draining {nodes}. {}", args.cancel_hint())],
        });
        if client.is_serverless() {
            let resume = started
                .fleet_drain
                .map_or("this command without --detach".into(), |id| format!("`unmoor fleet resume {id}`"));
            eprint(format!("{NOTHING_MOVES} To carry it on here, run {resume}."));
        }
        return Ok(ExitCode::SUCCESS);
    }
    if let Some(id) = &started.fleet_drain {
        return fleet::follow(&args.connection, client, id, &args.step, stop).await;
    }
    let continues = if client.is_serverless() {
        format!(
            "{NOTHING_MOVES} To resume the drain, run this command again, on any machine. {}",
            args.cancel_hint()
        )
    } else {
        format!("The drain continues. {}", args.cancel_hint())
    };
    let display = ProgressDisplay::new(args.connection.format());
    let followed = tokio::select! {
        followed = follow(client, &started.nodes, display) => followed,
        () = stop => {
            eprint(format!("\n{continues}"));
            return Ok(exit::INTERRUPTED.into());
        }
    };
    if followed.is_err() {
        eprint(continues);
    }
    let nodes = followed.context("cannot follow the drain")?;
    Ok(print_result(args, started.nodes.len(), &nodes))
}
