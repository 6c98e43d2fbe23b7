//! `unmoor config`.

use std::path::PathBuf;

use clap::Subcommand;
use serde_json::json;

use super::output::{print_json, print_line};
use crate::{config::Config, hooks, server::ServerSettings};

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Validate a configuration file, its TLS certificates and its hooks' programs, without starting anything
    #[command(
        after_help = "Exits with 1 if the file is invalid.\n\nExample: unmoor config check /etc/unmoor/unmoor.toml"
    )]
    Check {
        /// TOML configuration file
        file: PathBuf,
        /// Print the result as JSON
        #[arg(long)]
        json: bool,
    },
}

pub fn run(ConfigCommand::Check { file, json }: ConfigCommand) -> anyhow::Result<()> {
    let checked = Config::load(&file).and_then(|config| {
        ServerSettings::new(&config)?;
        hooks::check(&config.settings.maintenance, &[])
    });
    if json {
        print_json(
            &json!({ "Valid": checked.is_ok(), "Error": checked.as_ref().err().map(ToString::to_string) }),
        );
    } else if checked.is_ok() {
        print_line(format!("{} is valid.", file.display()));
    }
    Ok(checked?)
}

pub fn load_or_default(path: Option<&PathBuf>) -> anyhow::Result<Config> {
    Ok(path.map(Config::load).transpose()?.unwrap_or_default())
}
