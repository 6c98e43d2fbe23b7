//! `unmoor doctor`.

use super::findings::{has_no_errors, show};
use super::{
    connection::Connection,
    exit, forecast,
    output::{eprint, print, print_json, print_line},
};
use crate::{
    client::Client,
    nomad::doctor::{self, Repair},
    text::one_line,
};
use clap::Args;
use std::{
    io::{self, BufRead, Read},
    process::ExitCode,
};

const MAX_ANSWER_BYTES: u64 = 1024;

#[derive(Args)]
pub struct DoctorArgs {
    /// Also predict what draining this node would break. Can be repeated
    #[arg(long, value_name = "NODE")]
    node: Vec<String>,
    /// Offer to make each repair that needs no judgement. This never declares a machine off
    #[arg(long)]
    fix: bool,
    /// With --fix, do not ask
    #[arg(long, requires = "fix")]
    yes: bool,
    #[command(flatten)]
    connection: Connection,
}

/// Asks on standard error, so that standard output holds only the result.
fn is_confirmed(repair: &Repair) -> anyhow::Result<bool> {
    eprint(one_line(&format!("Repair: {repair}? [y/N]")));
    let mut answer = String::new();
    let read = io::stdin().lock().take(MAX_ANSWER_BYTES).read_line(&mut answer)?;
    anyhow::ensure!(read > 0, "nobody answered; run this in a terminal, or add --yes");
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}

async fn repair(args: &DoctorArgs, client: &Client, repairs: &[Repair]) -> anyhow::Result<()> {
    if repairs.is_empty() {
        eprint("There is nothing that --fix can repair.");
    }
    for repair in repairs {
        if args.yes {
            eprint(one_line(&format!("Repair: {repair}.")));
        } else if !is_confirmed(repair)? {
            continue;
        }
        match repair.make(client).await {
            Ok(()) => eprint("  It worked."),
            Err(error) => eprint(one_line(&format!("  It did NOT work: {error:#}"))),
        }
    }
    Ok(())
}

pub async fn run(args: DoctorArgs) -> anyhow::Result<ExitCode> {
    let client = args.connection.scheduler_client()?;
    let mut found = doctor::examine(&client, &args.node).await?;
    if args.fix {
        repair(&args, &client, &found.repairs).await?;
        found = doctor::examine(&client, &args.node).await?;
    }
    if args.connection.json {
        print_json(&found);
    } else {
        show(&found.findings);
        if let Some(made) = &found.forecast {
            print_line(forecast::summary(made));
        }
        if found.forecast.is_some() && found.server == "nomad" {
            print("The forecast assumes a deadline of 1h, and ignores ports, disk or devices.");
        }
        for what in &found.unseen {
            print_line(format!("The token could not see {what}."));
        }
    }
    if !has_no_errors(&found.findings) {
        return Ok(exit::CHECK_FAILED.into());
    }
    if !found.unseen.is_empty() {
        return Ok(exit::INCOMPLETE.into());
    }
    Ok(ExitCode::SUCCESS)
}
