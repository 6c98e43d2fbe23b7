//! `unmoor doctor`.

use super::findings::{has_no_errors, show};
use super::{
    connection::Connection,
    exit, forecast,
    output::{print, print_json, print_line},
};
use crate::nomad::doctor;
use clap::Args;
use std::process::ExitCode;

#[derive(Args)]
pub struct DoctorArgs {
    /// Also predict what draining this node would break. Can be repeated
    #[arg(long, value_name = "NODE")]
    node: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: DoctorArgs) -> anyhow::Result<ExitCode> {
    let found = doctor::examine(&args.connection.client()?, &args.node).await?;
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
