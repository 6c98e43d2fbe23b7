//! `unmoor brake`.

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
    /// Show the nodes that the brake is holding (default)
    #[command(after_help = "Example: unmoor brake status --json")]
    Status,
    /// Stop holding the disconnected nodes, so their allocations are replaced
    #[command(after_help = "Example: unmoor brake release --datacenter dc1")]
    Release {
        /// Release only the nodes in this datacenter
        #[arg(long)]
        datacenter: Option<String>,
    },
}

pub async fn run(args: BrakeArgs) -> anyhow::Result<()> {
    let client = args.connection.client()?;
    if let Some(BrakeAction::Release { datacenter }) = args.action {
        let reply: Value =
            client.put(&["unmoor", "brake", "release"], &json!({ "Datacenter": datacenter })).await?;
        args.connection.show(&reply, |reply| vec![format!("Nodes released: {}", reply["Released"])]);
        return Ok(());
    }
    let reply: Value = client.get(&["unmoor", "brake"]).await?;
    args.connection.show(&reply, status_lines);
    Ok(())
}

fn status_lines(reply: &Value) -> Vec<String> {
    if reply["Holding"] != true {
        let line =
            if reply["Enabled"] == true { "The brake holds no node." } else { "The brake is turned off." };
        return vec![line.into()];
    }
    let mut lines = Vec::new();
    for datacenter in list(&reply["Datacenters"]) {
        let name = text(&datacenter["Name"]);
        let nodes = list(&datacenter["Nodes"]);
        let members = &datacenter["Members"];
        let since = to_the_second(&datacenter["Since"]);
        let until = to_the_second(&datacenter["HoldUntil"]);
        lines.push(format!("{name}: the brake holds {} of {members} nodes since {since}", nodes.len()));
        lines.push(format!("  From {until} they are released one at a time, unless no node is connected."));
        lines.extend(nodes.iter().map(|node| format!("  {}", titled(node))));
    }
    lines.push("If these machines are really gone, run `unmoor brake release`.".into());
    lines
}

fn to_the_second(timestamp: &Value) -> String {
    format!("{}Z", crate::text::clipped(text(timestamp), 19))
}
