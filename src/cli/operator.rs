//! Commands that ask a running server.

use clap::{Args, Subcommand, ValueEnum};
use reqwest::Method;
use serde_json::{Value, json};

use super::say;
use crate::{client::Client, tls::ClientTls};

#[derive(Args)]
pub struct Connection {
    /// The server's address, or those of several with commas between
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "NOMAD_ADDR",
        default_value = "http://127.0.0.1:4646"
    )]
    address: String,
    /// Print the server's reply as JSON
    #[arg(long, global = true)]
    pub(super) json: bool,
}

impl Connection {
    pub(super) fn client(&self) -> anyhow::Result<Client> {
        Self::to(&self.address)
    }

    pub(super) fn to(address: &str) -> anyhow::Result<Client> {
        Ok(Client::new(address, super::token_from_env()?, &ClientTls::from_env(&Default::default()))?)
    }

    pub(super) fn show(&self, reply: &Value, in_words: impl FnOnce(&Value) -> Vec<String>) {
        if self.json { say(format!("{reply:#}")) } else { in_words(reply).iter().for_each(say) }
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
    let (name, id) = (text(&value["Name"]), text(&value["ID"]));
    if name == id { name.to_owned() } else { format!("{name} ({})", crate::text::clipped(id, 8)) }
}

#[derive(Args)]
pub struct ExplainArgs {
    kind: Kind,
    /// An ID, the start of one, or the name of a node or a volume
    id: String,
    #[arg(long, env = "NOMAD_NAMESPACE", default_value = "default")]
    namespace: String,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Node,
    Volume,
    Alloc,
}

pub async fn explain(args: ExplainArgs) -> anyhow::Result<()> {
    let kind = match args.kind {
        Kind::Node => "node",
        Kind::Volume => "volume",
        Kind::Alloc => "alloc",
    };
    let client = args.connection.client()?;
    let request = client
        .request(Method::GET, &["unmoor", "explain", kind, &args.id])
        .query(&[("namespace", &args.namespace)]);
    args.connection.show(&client.send(request).await?.0, |reply| {
        let mut lines = vec![format!("{kind} {}: {}", titled(reply), text(&reply["Summary"]))];
        lines.extend(
            list(&reply["Waits"]).iter().map(|wait| format!("  {}: {}", titled(wait), text(&wait["Reason"]))),
        );
        if lines.len() == 1 {
            lines.push("  Nothing is waiting.".into());
        }
        lines.extend(list(&reply["Events"]).iter().map(|event| {
            let at = crate::text::clipped(text(&event["Timestamp"]), 19);
            format!(
                "  {at}Z {}, by {}: {}",
                text(&event["Message"]),
                text(&event["By"]),
                text(&event["Reason"])
            )
        }));
        lines
    });
    Ok(())
}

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
    Status,
    /// Give up on the held nodes now, so that their work is replaced
    Release {
        /// Only the nodes of this datacenter
        #[arg(long)]
        datacenter: Option<String>,
    },
}

pub async fn brake(args: BrakeArgs) -> anyhow::Result<()> {
    let client = args.connection.client()?;
    if let Some(BrakeAction::Release { datacenter }) = args.action {
        let reply = client.put(&["unmoor", "brake", "release"], &json!({ "Datacenter": datacenter })).await?;
        args.connection.show(&reply, |reply| vec![format!("Nodes released: {}", reply["Released"])]);
        return Ok(());
    }
    args.connection.show(&client.get(&["unmoor", "brake"]).await?, |reply| {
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
