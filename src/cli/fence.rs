//! `unmoor fence`.

use super::connection::{Connection, titled};
use clap::Args;
use serde_json::json;

#[derive(Args)]
pub struct FenceArgs {
    /// Node name, ID or 8-character ID prefix
    node: String,
    /// Reason to record in the node's events
    #[arg(long)]
    reason: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(args: FenceArgs) -> anyhow::Result<()> {
    let reply = args
        .connection
        .client()?
        .put(&["unmoor", "fence", &args.node], &json!({ "Reason": args.reason }))
        .await?;
    args.connection.show(&reply, |node| {
        vec![format!(
            "Node {} is down and its allocations are being replaced. The fence is cleared if the node heartbeats again.",
            titled(node)
        )]
    });
    Ok(())
}
