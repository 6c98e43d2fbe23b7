//! `unmoor brake` and `unmoor fence`.

use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::connection::{Connection, list, text, titled};

#[derive(Args)]
pub struct BrakeArgs {
    #[command(subcommand)]
    action: Option<BrakeAction>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum BrakeAction {
    /// Show which nodes the brake holds (the default)
    #[command(after_help = "Example: unmoor brake status --json")]
    Status,
    /// Give up on the held nodes now, so that their work is replaced
    #[command(after_help = "Example: unmoor brake release --datacenter dc1")]
    Release {
        /// Only the nodes of this datacenter
        #[arg(long)]
        datacenter: Option<String>,
    },
}

pub async fn brake(args: BrakeArgs) -> anyhow::Result<()> {
    let client = args.connection.client()?;
    if let Some(BrakeAction::Release { datacenter }) = args.action {
        let reply: Value =
            client.put(&["unmoor", "brake", "release"], &json!({ "Datacenter": datacenter })).await?;
        args.connection.show(&reply, |reply| vec![format!("Nodes released: {}", reply["Released"])]);
        return Ok(());
    }
    args.connection.show(&client.get::<Value>(&["unmoor", "brake"]).await?, |reply| {
        if reply["Holding"] != true {
            return vec![
                if reply["Enabled"] == true {
                    "The brake holds no node."
                } else {
                    "The brake is turned off."
                }
                .into(),
            ];
        }
        let mut lines = Vec::new();
        for datacenter in list(&reply["Datacenters"]) {
            let (nodes, second) = (list(&datacenter["Nodes"]), |key| {
                format!("{}Z", crate::text::clipped(text(&datacenter[key]), 19))
            });
            let (name, members) = (text(&datacenter["Name"]), &datacenter["Members"]);
            lines.push(format!(
                "{name}: the brake holds {} of {members} nodes since {}",
                nodes.len(),
                second("Since")
            ));
            lines.push(format!(
                "  From {} they are given up on one by one, unless no node is heard at all.",
                second("HoldUntil")
            ));
            lines.extend(nodes.iter().map(|node| format!("  {}", titled(node))));
        }
        lines.push("If these machines are really gone, run `unmoor brake release`.".into());
        lines
    });
    Ok(())
}

#[derive(Args)]
pub struct FenceArgs {
    /// The node's name, its ID, or the first eight digits of that
    node: String,
    /// Why, for the node's events
    #[arg(long)]
    reason: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn fence(args: FenceArgs) -> anyhow::Result<()> {
    let reply = args
        .connection
        .client()?
        .put(&["unmoor", "fence", &args.node], &json!({ "Reason": args.reason }))
        .await?;
    args.connection.show(&reply, |node| {
        vec![format!(
            "Node {} is down and its work is being replaced. A heartbeat from it would clear the fence.",
            titled(node)
        )]
    });
    Ok(())
}
