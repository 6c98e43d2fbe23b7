//! Flags and helpers shared by the commands that call a running server.

use std::{env, sync::Arc};

use clap::Args;
use serde::Serialize;
use serde_json::Value;

use super::output::{Format, eprint, print_json, print_line};
use crate::{client::Client, nomad::commands::Serverless, tls::ClientTls};

pub(super) const NOTHING_MOVES: &str = "Nothing moves while no unmoor command or attached server is running.";
const DEFAULT_ADDRESS: &str = "http://127.0.0.1:4646";

#[derive(Args)]
pub struct Connection {
    /// Address of an unmoor or Nomad server, or a comma-separated list [env: UNMOOR_ADDR, then NOMAD_ADDR] [default: http://127.0.0.1:4646]
    #[arg(long, global = true, value_name = "URL")]
    address: Option<String>,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub(super) json: bool,
}

impl Connection {
    pub(super) fn format(&self) -> Format {
        Format::from_json_flag(self.json)
    }

    /// The flag, or else the first of the variables that is set.
    fn address(&self, variables: &[&str]) -> String {
        let from_env =
            || variables.iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()));
        self.address.clone().or_else(from_env).unwrap_or(DEFAULT_ADDRESS.into())
    }

    pub(super) fn client(&self) -> anyhow::Result<Client> {
        Ok(Self::to(&self.address(&["UNMOOR_ADDR", "NOMAD_ADDR"]))?.for_local_user())
    }

    /// For a command that reads the scheduler itself, and not a server that is attached to it.
    pub(super) fn scheduler_client(&self) -> anyhow::Result<Client> {
        Self::to(&self.address(&["NOMAD_ADDR", "UNMOOR_ADDR"]))
    }

    /// Runs a command that works on Nomad too. If the address is Nomad's, this process does a server's work meanwhile.
    pub(super) async fn with_client<T>(
        &self,
        command: impl AsyncFnOnce(&Client) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let client = self.client()?;
        let serverless = Arc::new(Serverless::new(&client));
        let outcome = command(&client.with_stand_in(serverless.clone())).await;
        for warning in serverless.close().await {
            eprint(warning);
        }
        outcome
    }

    pub(super) fn to(address: &str) -> anyhow::Result<Client> {
        Ok(Client::new(address, super::token::token_from_env()?, &ClientTls::from_env(&Default::default()))?)
    }

    pub(super) fn show<T: Serialize>(&self, reply: &T, in_words: impl FnOnce(&T) -> Vec<String>) {
        if self.json {
            return print_json(reply);
        }
        for line in in_words(reply) {
            print_line(line);
        }
    }
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A name with the start of its ID.
pub(super) fn titled(value: &Value) -> String {
    with_id(text(&value["Name"]), text(&value["ID"]))
}

pub(super) fn with_id(name: &str, id: &str) -> String {
    if name == id { name.to_owned() } else { format!("{name} ({})", crate::text::clipped(id, 8)) }
}
