//! `unmoor fence`.

use std::{process::ExitCode, time::Duration};

use clap::Args;
use reqwest::Method;
use serde_json::{Value, json};

use super::{
    connection::{Connection, titled},
    exit,
    output::eprint,
    signals::stop_signal,
};
use crate::client::Client;

/// On Nomad, a fence waits until Nomad has missed the node's heartbeat.
const TIMEOUT: Duration = Duration::from_secs(150);
const SAY_WHY_AFTER: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct FenceArgs {
    /// Node name, ID or 8-character ID prefix
    node: String,
    /// Why, for `unmoor history` and the node's events
    #[arg(long)]
    reason: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: FenceArgs) -> anyhow::Result<ExitCode> {
    let fence = async |client: &Client| {
        let request = client.request(Method::PUT, &["unmoor", "fence", &args.node]).timeout(TIMEOUT);
        let mut reply = std::pin::pin!(client.send::<Value>(request.json(&json!({ "Reason": args.reason }))));
        if let Ok(reply) = tokio::time::timeout(SAY_WHY_AFTER, &mut reply).await {
            return Ok(reply?.0);
        }
        if client.is_serverless() {
            eprint("Waiting for Nomad to mark the node down, and to free its claims.");
        }
        Ok(reply.await?.0)
    };
    // A signal must not end the process while it has a scratch volume registered.
    let stop = stop_signal()?;
    let until_stopped = async |client: &Client| {
        tokio::select! {
            reply = fence(client) => reply.map(Some),
            () = stop => anyhow::Ok(None),
        }
    };
    let Some(reply) = args.connection.with_client(until_stopped).await? else {
        eprint("\nThe fence may not be complete. Run it again.");
        return Ok(exit::INTERRUPTED.into());
    };
    if let Some(warning) = reply["Warning"].as_str() {
        eprint(warning);
    }
    args.connection.show(&reply, |node| {
        vec![format!(
            "Node {} is down and its allocations are being replaced. The fence is cleared if the node heartbeats again.",
            titled(node)
        )]
    });
    Ok(ExitCode::SUCCESS)
}
