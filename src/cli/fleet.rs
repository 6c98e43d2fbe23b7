//! `unmoor fleet`.

use std::process::ExitCode;

use anyhow::{Context, bail};
use clap::{Args, Subcommand};
use reqwest::Method;

use super::{
    connection::{Connection, NOTHING_MOVES},
    exit,
    fleet_runner::FleetRunner,
    history::hook_run_lines,
    output::{age, count, eprint, table},
    progress::ProgressDisplay,
    signals::stop_signal,
    step::StepArgs,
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
struct FleetId {
    /// Fleet drain ID or ID prefix
    id: String,
}

#[derive(Args)]
struct Control {
    #[command(flatten)]
    which: FleetId,
    /// Why, for `unmoor history`
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

#[derive(Subcommand)]
enum Action {
    /// List fleet drains, newest first (default)
    #[command(after_help = "Example: unmoor fleet list")]
    List,
    /// Show a fleet drain and the nodes it has out of service
    #[command(after_help = "Example: unmoor fleet status 3f2a9c1e")]
    Status(FleetId),
    /// Pause a fleet drain: start no new node drains or steps
    #[command(after_help = "Example: unmoor fleet pause 3f2a9c1e")]
    Pause(Control),
    /// Resume a fleet drain, retrying failed nodes first, and show its progress
    #[command(after_help = "Example: unmoor fleet resume 3f2a9c1e --exec './reboot \"$UNMOOR_NODE_NAME\"'")]
    Resume {
        #[command(flatten)]
        control: Control,
        #[command(flatten)]
        step: StepArgs,
        /// Rerun steps that started but never reported a result, for example after `kill -9`
        #[arg(long, requires = "exec")]
        repeat_steps: bool,
        /// Ignore availability budgets at each deadline, including deadlines that have passed
        #[arg(long, conflicts_with = "repeat_steps")]
        override_budgets: bool,
        /// Count the failed nodes as done, and those that have not been seen to reboot, instead of draining them again
        #[arg(long, conflicts_with_all = ["repeat_steps", "override_budgets"])]
        skip_failed: bool,
        /// Resume the fleet drain and exit
        #[arg(long, conflicts_with = "exec")]
        detach: bool,
    },
    /// Cancel a fleet drain and its running node drains. Drained nodes stay ineligible
    #[command(after_help = "Example: unmoor fleet cancel 3f2a9c1e")]
    Cancel(Control),
}

fn status(fleet: &FleetDrain) -> &'static str {
    match fleet.status {
        FleetStatus::Running => "running",
        FleetStatus::Paused => "paused",
        FleetStatus::Complete => "complete",
        FleetStatus::Canceled => "canceled",
    }
}

fn resume_command(id: &str) -> String {
    format!("unmoor fleet resume {}", clipped(id, 8))
}

fn has_own_step(fleet: &FleetDrain) -> bool {
    fleet.has_step && fleet.hook.is_none()
}

/// The server does not store the step's command, so the user must give it again.
const EXEC_AGAIN: &str = " --exec COMMAND";

fn listing(all: &[FleetDrain]) -> Vec<String> {
    let row = |fleet: &FleetDrain| {
        let done = format!("{}/{}", fleet.done, fleet.nodes);
        let out = format!("{}/{}", fleet.out.len(), fleet.max_nodes);
        [
            clipped(&fleet.id, 8).into(),
            status(fleet).into(),
            done,
            out,
            age(fleet.started_at),
            fleet.title.clone(),
        ]
    };
    let header = ["ID", "Status", "Done", "Out", "Age", "Selection"].map(String::from);
    if all.is_empty() {
        vec!["No fleet drains.".into()]
    } else {
        table([header].into_iter().chain(all.iter().map(row)))
    }
}

fn details(fleet: &FleetDrain) -> Vec<String> {
    let id = clipped(&fleet.id, 8);
    let nodes = count(fleet.nodes, "node");
    let why = fleet.pause_reason.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
    let mut lines =
        vec![format!("Fleet drain {id} is {}{why}: {} of {nodes} done.", status(fleet), fleet.done)];
    if let Some(domain) = &fleet.domain
        && matches!(fleet.status, FleetStatus::Running | FleetStatus::Paused)
    {
        lines.push(format!("It has reached {domain}."));
    }
    for node in &fleet.out {
        let own_wait =
            fleet.reason.iter().chain(&node.reason).find(|it| it.kind == "node" && it.id == node.id);
        let state = match (node.state, &node.reason) {
            (state, _)
                if state != DrainState::Draining
                    && let Some(wait) = own_wait =>
            {
                wait.text.clone()
            }
            (DrainState::Soaking, _) => "soaking".into(),
            (DrainState::Draining, Some(root)) => format!("draining; {}: {}", root.name, root.text),
            (DrainState::Draining, None) => "draining".into(),
            (DrainState::Drained, _) => "drained; waiting for its step".into(),
            (DrainState::InStep, _) => "its step is running".into(),
            (DrainState::Returning, _) => "its step is done; waiting for the node to reconnect".into(),
            (DrainState::Failed | DrainState::InService, _) => "failed".into(),
        };
        lines.push(format!("  {}: {state}", node.name));
    }
    if let Some(wait) = fleet.reason.as_ref().filter(|wait| fleet.out.iter().all(|node| node.id != wait.id)) {
        lines.push(format!("  {} is next: {}", wait.name, wait.text));
    }
    lines.extend(fleet.failed_hooks.iter().flat_map(hook_run_lines));
    lines.extend(fleet.overridden_budgets.iter().map(|breach| format!("A deadline took {breach}.")));
    if fleet.is_held_by_budget {
        lines.push(
            "Running drains continue within their availability budgets. Fix the service, or resume with --override-budgets."
                .into(),
        );
    }
    lines.extend(match fleet.status {
        FleetStatus::Canceled if fleet.holds_rule => {
            Some(format!("Its rule starts no other until you run: {}", resume_command(&fleet.id)))
        }
        FleetStatus::Paused
            if fleet.hook.is_some() && fleet.out.iter().any(|it| it.state == DrainState::Failed) =>
        {
            let resume = resume_command(&fleet.id);
            Some(format!(
                "To run the hook again: {resume}. To count the failed nodes as done, add --skip-failed."
            ))
        }
        FleetStatus::Paused if has_own_step(fleet) => {
            Some(format!("To resume: {}{EXEC_AGAIN}", resume_command(&fleet.id)))
        }
        FleetStatus::Paused => Some(format!("To resume: {}", resume_command(&fleet.id))),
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

/// Follows a fleet drain and runs its steps, until the drain ends or pauses, or until `stop`.
pub async fn follow(
    connection: &Connection,
    client: &Client,
    id: &str,
    step: &StepArgs,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<ExitCode> {
    let display = ProgressDisplay::new(connection.format());
    display.log(&format!("following fleet drain {}", clipped(id, 8)));
    let outcome = FleetRunner::new(client, id, step, display).run(stop).await;
    if !matches!(outcome, Ok(Some(_))) {
        let mut resume = resume_command(id);
        let mut state = "continues";
        if step.exec.is_some() {
            resume.push_str(EXEC_AGAIN);
            state = "is waiting for its steps";
        }
        if client.is_serverless() {
            state = "is stored";
            eprint(format!("\n{NOTHING_MOVES}"));
        }
        eprint(format!(
            "\nThe fleet drain {state}. To follow it again: {resume}\nTo cancel it: unmoor fleet cancel {}",
            clipped(id, 8)
        ));
    }
    let Some(fleet) = outcome.context("cannot follow the fleet drain")? else {
        return Ok(exit::INTERRUPTED.into());
    };
    connection.show(&fleet, details);
    Ok(exit::verdict(has_succeeded(&fleet)))
}

fn has_succeeded(fleet: &FleetDrain) -> bool {
    if fleet.status != FleetStatus::Complete {
        return false;
    }
    // After a step the nodes are back in service. Without one they must still be empty.
    fleet.has_step || fleet.drained == fleet.nodes
}

pub async fn run(FleetArgs { action, connection }: FleetArgs) -> anyhow::Result<ExitCode> {
    connection.with_client(async |client| run_with(action, &connection, client).await).await
}

async fn run_with(
    action: Option<Action>,
    connection: &Connection,
    client: &Client,
) -> anyhow::Result<ExitCode> {
    let send = async |control: &Control, action: &str, options: &[(&str, bool)]| {
        let request = client.request(Method::PUT, &["unmoor", "fleet", &control.which.id, action]);
        let request = request.query(options).query(&[("reason", &control.reason)]);
        client.send::<FleetDrain>(request).await.map(|(fleet, _)| fleet)
    };
    match action.unwrap_or(Action::List) {
        Action::List => {
            connection.show(&client.get::<Vec<FleetDrain>>(&["unmoor", "fleet"]).await?, |all| listing(all))
        }
        Action::Status(FleetId { id }) => {
            connection.show(&client.get(&["unmoor", "fleet", &id]).await?, details)
        }
        Action::Pause(control) => connection.show(&send(&control, "pause", &[]).await?, details),
        Action::Cancel(control) => connection.show(&send(&control, "cancel", &[]).await?, details),
        Action::Resume { control, step, repeat_steps, override_budgets, skip_failed, detach } => {
            let options = [
                ("repeat_steps", repeat_steps),
                ("override_budgets", override_budgets),
                ("skip_failed", skip_failed),
            ];
            if detach {
                connection.show(&send(&control, "resume", &options).await?, details);
                return Ok(ExitCode::SUCCESS);
            }
            let stop = stop_signal()?;
            let fleet = client.get::<FleetDrain>(&["unmoor", "fleet", &control.which.id]).await?;
            check_step(&fleet, &step)?;
            let resumed = send(&control, "resume", &options).await?;
            if fleet.holds_rule
                && let Some(rule) = &fleet.rule
            {
                connection.show(&resumed, |_| vec![format!("Rule {rule} may start a fleet drain again.")]);
                return Ok(ExitCode::SUCCESS);
            }
            return follow(connection, client, &fleet.id, &step, stop).await;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn check_step(fleet: &FleetDrain, step: &StepArgs) -> anyhow::Result<()> {
    match (step.is_given()?, &fleet.hook) {
        (true, Some(hook)) => {
            bail!("the server runs hook {hook} as this fleet drain's step; leave out --exec")
        }
        (true, None) if !fleet.has_step => {
            bail!(
                "this fleet drain was started with no step; leave out --exec, or cancel it and start another"
            )
        }
        (false, None) if fleet.has_step => {
            bail!("this fleet drain has a step, which the server does not store; give it again with --exec")
        }
        _ => Ok(()),
    }
}
