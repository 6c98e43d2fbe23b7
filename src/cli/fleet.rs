//! `unmoor fleet`.

use std::process::ExitCode;

use anyhow::{Context, ensure};
use clap::{Args, Subcommand};
use reqwest::Method;

use super::{
    board::Board,
    connection::Connection,
    exit,
    output::{age, count, note, table},
    roller::Roller,
    step::StepArgs,
    stop_signal,
};
use crate::{
    api::{DrainState, FleetDrain, FleetStatus},
    client::Client,
    text::clipped,
};

#[derive(Args)]
pub struct FleetArgs {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Args)]
struct Which {
    /// The fleet drain's ID, or the start of it
    id: String,
}

#[derive(Subcommand)]
enum Action {
    /// List the fleet drains, newest first (the default)
    #[command(after_help = "Example: unmoor fleet list")]
    List,
    /// Show one, with the nodes that are out
    #[command(after_help = "Example: unmoor fleet status 3f2a9c1e")]
    Status(Which),
    /// Let no further drain or step begin
    #[command(after_help = "Example: unmoor fleet pause 3f2a9c1e")]
    Pause(Which),
    /// Go on, first with the nodes that have failed, and follow it as `unmoor drain` does
    #[command(after_help = "Example: unmoor fleet resume 3f2a9c1e --exec './reboot \"$UNMOOR_NODE_NAME\"'")]
    Resume {
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        step: StepArgs,
        /// Run again the steps that were begun and never reported, as after `kill -9`
        #[arg(long, requires = "exec")]
        repeat_steps: bool,
        /// Let deadlines take services below their floor, beginning with any that was held back
        #[arg(long, conflicts_with = "repeat_steps")]
        override_budgets: bool,
        /// Resume it and exit
        #[arg(long, conflicts_with = "exec")]
        detach: bool,
    },
    /// End it and the drains that are under way; nodes that are empty stay out of service
    #[command(after_help = "Example: unmoor fleet cancel 3f2a9c1e")]
    Cancel(Which),
}

fn status(fleet: &FleetDrain) -> &'static str {
    match fleet.status {
        FleetStatus::Running => "running",
        FleetStatus::Paused => "paused",
        FleetStatus::Complete => "complete",
        FleetStatus::Canceled => "canceled",
    }
}

fn way_to_resume(id: &str, has_step: bool) -> String {
    format!("unmoor fleet resume {}{}", clipped(id, 8), if has_step { " --exec COMMAND" } else { "" })
}

fn listing(all: &[FleetDrain]) -> Vec<String> {
    let row = |it: &FleetDrain| {
        let (done, out) = (format!("{}/{}", it.done, it.nodes), format!("{}/{}", it.out.len(), it.max_nodes));
        [clipped(&it.id, 8).into(), status(it).into(), done, out, age(it.started_at), it.title.clone()]
    };
    let header = ["ID", "Status", "Done", "Out", "Age", "Selection"].map(String::from);
    if all.is_empty() {
        vec!["There is no fleet drain.".into()]
    } else {
        table([header].into_iter().chain(all.iter().map(row)))
    }
}

fn details(fleet: &FleetDrain) -> Vec<String> {
    let (id, nodes) = (clipped(&fleet.id, 8), count(fleet.nodes, "node"));
    let why = fleet.pause_reason.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
    let mut lines =
        vec![format!("Fleet drain {id} is {}{why}: {} of {nodes} done.", status(fleet), fleet.done)];
    for node in &fleet.out {
        let state = match (node.state, &node.reason) {
            (DrainState::Draining, Some(root)) => format!("draining; {}: {}", root.name, root.text),
            (DrainState::Draining, None) => "draining".into(),
            (DrainState::Drained, _) => "empty, and awaits its step".into(),
            (DrainState::InStep, _) => "its step has begun".into(),
            (DrainState::Returning, _) => "its step is done, and it is not back yet".into(),
            (DrainState::Failed | DrainState::InService, _) => "failed".into(),
        };
        lines.push(format!("  {}: {state}", node.name));
    }
    lines.extend(fleet.overridden_budgets.iter().map(|breach| format!("A deadline took {breach}.")));
    if fleet.is_held_by_budget {
        lines.push(
            "Its drains go on within the budgets. Mend the service, or resume with --override-budgets."
                .into(),
        );
    }
    lines.extend(match fleet.status {
        FleetStatus::Paused => Some(format!("To go on: {}", way_to_resume(&fleet.id, fleet.has_step))),
        FleetStatus::Complete if fleet.has_step => None,
        FleetStatus::Complete if fleet.drained == fleet.nodes => Some("It is safe to power them off.".into()),
        FleetStatus::Complete => Some(format!(
            "Only {} are drained and free of claims now; do NOT power off the others.",
            fleet.drained
        )),
        FleetStatus::Running | FleetStatus::Canceled => None,
    });
    lines
}

/// Follows it and runs its steps, until it ends or pauses, or until `stop`.
pub async fn follow(
    connection: &Connection,
    client: &Client,
    id: &str,
    step: &StepArgs,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<ExitCode> {
    let board = Board::new(connection.json);
    board.tell(&format!("following fleet drain {}", clipped(id, 8)));
    let outcome = Roller::new(client, id, step, board).run(stop).await;
    if !matches!(outcome, Ok(Some(_))) {
        let goes_on = if step.exec.is_some() { "waits for its steps" } else { "goes on" };
        let resume = way_to_resume(id, step.exec.is_some());
        note(format!(
            "\nThe fleet drain {goes_on}. To follow it again: {resume}\nTo cancel it: unmoor fleet cancel {}",
            clipped(id, 8)
        ));
    }
    let Some(fleet) = outcome.context("cannot follow the fleet drain")? else {
        return Ok(exit::INTERRUPTED.into());
    };
    connection.show(&fleet, details);
    Ok(exit::verdict(
        fleet.status == FleetStatus::Complete && (fleet.has_step || fleet.drained == fleet.nodes),
    ))
}

pub async fn run(FleetArgs { action, connection }: FleetArgs) -> anyhow::Result<ExitCode> {
    let client = connection.client()?;
    let steer = async |id: &str, how: &str, options: &[(&str, bool)]| {
        let request = client.request(Method::PUT, &["unmoor", "fleet", id, how]).query(options);
        client.send::<FleetDrain>(request).await.map(|(fleet, _)| fleet)
    };
    match action.unwrap_or(Action::List) {
        Action::List => {
            connection.show(&client.get::<Vec<FleetDrain>>(&["unmoor", "fleet"]).await?, |all| listing(all))
        }
        Action::Status(Which { id }) => {
            connection.show(&client.get(&["unmoor", "fleet", &id]).await?, details)
        }
        Action::Pause(Which { id }) => connection.show(&steer(&id, "pause", &[]).await?, details),
        Action::Cancel(Which { id }) => connection.show(&steer(&id, "cancel", &[]).await?, details),
        Action::Resume { which, override_budgets, detach: true, .. } => connection
            .show(&steer(&which.id, "resume", &[("override_budgets", override_budgets)]).await?, details),
        Action::Resume { which, step, repeat_steps, override_budgets, .. } => {
            let (stop, fleet) =
                (stop_signal()?, client.get::<FleetDrain>(&["unmoor", "fleet", &which.id]).await?);
            ensure!(
                step.is_given()? || !fleet.has_step,
                "this fleet drain has a step, which the server does not store; give it again with --exec"
            );
            ensure!(
                !step.is_given()? || fleet.has_step,
                "this fleet drain was started with no step; leave out --exec, or cancel it and start another"
            );
            steer(
                &fleet.id,
                "resume",
                &[("repeat_steps", repeat_steps), ("override_budgets", override_budgets)],
            )
            .await?;
            return follow(&connection, &client, &fleet.id, &step, stop).await;
        }
    }
    Ok(ExitCode::SUCCESS)
}
