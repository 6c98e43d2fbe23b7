//! `unmoor config`.

use std::path::PathBuf;

use clap::Subcommand;
use serde_json::json;

use super::output::{say_json, say_line};
use crate::{config::Config, server::ServerSettings};

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Read a file, and the certificates under `tls`, as a server or an agent would, and start nothing
    #[command(
        after_help = "Exits with 1 if it would be refused.\n\nExample: unmoor config check /etc/unmoor/unmoor.toml"
    )]
    Check {
        /// A TOML file of tunables
        file: PathBuf,
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn run(ConfigCommand::Check { file, json }: ConfigCommand) -> anyhow::Result<()> {
    let checked = Config::load(&file).and_then(|config| ServerSettings::new(&config)).map(drop);
    if json {
        say_json(
            &json!({ "Valid": checked.is_ok(), "Error": checked.as_ref().err().map(ToString::to_string) }),
        );
    } else if checked.is_ok() {
        say_line(format!("{} is valid.", file.display()));
    }
    Ok(checked?)
}
