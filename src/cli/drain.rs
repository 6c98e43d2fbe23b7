//! `unmoor drain`.

use std::{process::ExitCode, time::Duration};

use anyhow::Context;
use clap::Args;
use reqwest::Method;
use serde_json::{Value, json};
use unmoor_state::model::shell_word;

use super::{
    board::Board,
    connection::{Connection, list, text},
    exit, fleet, forecast,
    output::{count, note},
    step::StepArgs,
    stop_signal,
};
use crate::{
    api::{Drain, DrainState, MaxNodes, NodeDrain, Started},
    client::{Client, ClientError},
};

/// Their IDs fill a third of the largest head that the server takes.
const NODES_IN_A_REQUEST: usize = 500;
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Args)]
pub struct DrainArgs {
    /// Names, IDs, or the first eight digits of IDs
    #[arg(value_name = "NODE", required_unless_present = "selector")]
    nodes: Vec<String>,
    /// The nodes that match every term, such as 'class=gpu,meta.rack!=r1*'. Keys: name, datacenter, class, meta.NAME, attr.NAME
    #[arg(long, value_name = "TERMS")]
    selector: Option<String>,
    /// Let the selector match every node of a datacenter
    #[arg(long, requires = "selector")]
    whole_datacenter: bool,
    /// When the budgets lapse and what is left is stopped, from the start of each node's drain
    #[arg(long, value_name = "TIME", default_value = "1h")]
    deadline: humantime::Duration,
    /// Keep the budgets however long it takes
    #[arg(long, conflicts_with_all = ["deadline", "force"])]
    no_deadline: bool,
    /// Let the budgets lapse at once
    #[arg(long, conflicts_with = "deadline")]
    force: bool,
    /// Leave system jobs and storage plugins running
    #[arg(long)]
    ignore_system: bool,
    /// Roll through the nodes with only this many out at once, as a fleet drain that the server keeps
    #[arg(long, value_name = "N|P%")]
    max_nodes: Option<MaxNodes>,
    /// In a fleet drain, let a deadline take a service below its floor. Without this, the fleet drain pauses there
    #[arg(long, conflicts_with_all = ["no_deadline", "cancel"])]
    override_budgets: bool,
    #[command(flatten)]
    step: StepArgs,
    /// Change nothing, and show what would move where, and what would be stuck or killed
    #[arg(long)]
    dry_run: bool,
    /// Start it and exit. The status then says nothing of whether the nodes are empty
    #[arg(long, conflicts_with_all = ["exec", "dry_run"])]
    detach: bool,
    /// End these nodes' drains, and put them back into service
    #[arg(long, conflicts_with_all = ["deadline", "no_deadline", "force", "ignore_system", "max_nodes", "exec", "dry_run", "detach"])]
    cancel: bool,
    #[command(flatten)]
    connection: Connection,
}

impl DrainArgs {
    fn drain(&self) -> anyhow::Result<Drain> {
        anyhow::ensure!(
            !self.deadline.is_zero(),
            "--deadline must be above zero; use --force or --no-deadline"
        );
        Ok(Drain {
            selector: self.selector.clone(),
            whole_datacenter: self.whole_datacenter,
            deadline: (!self.no_deadline).then(|| if self.force { Duration::ZERO } else { *self.deadline }),
            ignore_system_jobs: self.ignore_system,
            max_nodes: self.max_nodes,
            has_step: self.step.is_given()?,
            override_budgets: self.override_budgets,
            ..Drain::nodes(&self.nodes)
        })
    }

    fn way_to_cancel(&self) -> String {
        let selector = self.selector.iter().map(|terms| format!("--selector {}", shell_word(terms)));
        let dashes = self.nodes.iter().any(|node| node.starts_with('-')).then(|| "--".into());
        let words: Vec<String> =
            selector.chain(dashes).chain(self.nodes.iter().map(|node| shell_word(node))).collect();
        format!("To cancel it: unmoor drain --cancel {}", words.join(" "))
    }

    /// A claim that is left would stick if the machine went.
    fn is_safe(&self, node: &NodeDrain) -> bool {
        node.state == DrainState::Drained && node.claims == 0 && (node.allocs == 0 || self.ignore_system)
    }
}

async fn progress(client: &Client, board: &mut Board, ids: &[String]) -> Result<Vec<NodeDrain>, ClientError> {
    let mut nodes: Vec<NodeDrain> = Vec::new();
    for ids in ids.chunks(NODES_IN_A_REQUEST) {
        let query: Vec<_> = ids.iter().map(|id| ("node", id)).collect();
        nodes.append(
            &mut board
                .insist(client, || client.request(Method::GET, &["unmoor", "drain"]).query(&query))
                .await?
                .0,
        );
    }
    nodes.iter().for_each(|node| board.show(node));
    Ok(nodes)
}

/// Returns the nodes as they are once none drains. Those that were purged meanwhile are missing.
async fn follow(client: &Client, ids: &[String], mut board: Board) -> Result<Vec<NodeDrain>, ClientError> {
    let (mut open, mut pause) = (ids.to_vec(), FIRST_PAUSE);
    loop {
        let (nodes, is_everyone) = (progress(client, &mut board, &open).await?, open.len() == ids.len());
        open = nodes
            .iter()
            .filter(|node| node.state == DrainState::Draining)
            .map(|node| node.id.clone())
            .collect();
        board.count(ids.len() - open.len(), ids.len());
        match (open.is_empty(), is_everyone) {
            (true, true) => return Ok(nodes),
            // One that was drained early may have been put back into service since.
            (true, false) => open = ids.to_vec(),
            (false, _) => tokio::time::sleep(pause).await,
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

fn conclude(args: &DrainArgs, asked: usize, nodes: &[NodeDrain]) -> ExitCode {
    let unsafe_nodes: Vec<&NodeDrain> = nodes.iter().filter(|node| !args.is_safe(node)).collect();
    let is_safe = unsafe_nodes.is_empty() && nodes.len() == asked;
    args.connection.show(&json!({ "Safe": is_safe, "Nodes": nodes }), |_| {
        let advice = |node: &&NodeDrain| {
            format!("Do NOT power off {}; see `unmoor explain node {}`.", node.name, node.id)
        };
        let purged = (nodes.len() < asked).then(|| {
            format!("Nothing is known of {}, purged meanwhile.", count(asked - nodes.len(), "node"))
        });
        let safe = is_safe.then(|| {
            format!(
                "It is safe to power off {}.",
                if let [node] = nodes { node.name.clone() } else { format!("all {asked} nodes") }
            )
        });
        let overridden = nodes.iter().flat_map(|node| {
            node.overridden_budgets
                .iter()
                .map(|breach| format!("The deadline of {} took {breach}.", node.name))
        });
        let unconfirmed = nodes.iter().filter(|node| node.unconfirmed > 0).map(|node| {
            let allocations = count(node.unconfirmed, "allocation");
            format!(
                "{} is down and has not confirmed the end of {allocations}, which may still run there.",
                node.name
            )
        });
        overridden
            .chain(unconfirmed)
            .chain(unsafe_nodes.iter().map(advice))
            .chain(purged)
            .chain(safe)
            .collect()
    });
    exit::verdict(is_safe)
}

pub async fn run(args: DrainArgs) -> anyhow::Result<ExitCode> {
    let (client, drain) = (args.connection.client()?, args.drain()?);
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
    let stop = stop_signal()?;
    let (started, _) =
        client.send::<Started>(client.drain_request(Method::PUT, &["unmoor", "drain"], &drain)).await?;
    if args.detach {
        let nodes = count(started.nodes.len(), "node");
        args.connection.show(&started, |started| match &started.fleet_drain {
            Some(id) => vec![format!("Fleet drain {id} has begun, with {nodes}.")],
            None => vec![format!("Draining {nodes}. {}", args.way_to_cancel())],
        });
        return Ok(ExitCode::SUCCESS);
    }
    if let Some(id) = &started.fleet_drain {
        return fleet::follow(&args.connection, &client, id, &args.step, stop).await;
    }
    let goes_on = || format!("The drain goes on. {}", args.way_to_cancel());
    tokio::select! {
        nodes = follow(&client, &started.nodes, Board::new(args.connection.json)) => {
            Ok(conclude(&args, started.nodes.len(), &nodes.inspect_err(|_| note(goes_on())).context("cannot follow the drain")?))
        }
        () = stop => {
            note(format!("\n{}", goes_on()));
            Ok(exit::INTERRUPTED.into())
        }
    }
}
