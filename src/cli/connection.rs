//! Flags and helpers shared by the commands that call a running server.

use clap::Args;
use serde::Serialize;
use serde_json::Value;

use super::output::{Format, print_json, print_line};
use crate::{client::Client, tls::ClientTls};

#[derive(Args)]
pub struct Connection {
    /// Server address, or a comma-separated list
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "NOMAD_ADDR",
        default_value = "http://127.0.0.1:4646"
    )]
    address: String,
    /// Print the result as JSON
    #[arg(long, global = true)]
    pub(super) json: bool,
}

impl Connection {
    pub(super) fn format(&self) -> Format {
        Format::from_json_flag(self.json)
    }

    pub(super) fn client(&self) -> anyhow::Result<Client> {
        Self::to(&self.address)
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
