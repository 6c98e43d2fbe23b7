//! `unmoor volume`.

use std::process::ExitCode;

use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};

use super::{
    connection::{Connection, list, text, titled},
    output::say_line,
};

#[derive(Subcommand)]
pub enum VolumeSubcommand {
    /// Free a claim whatever its plugin says; without --force, only show what that would risk
    #[command(
        after_help = "Try `nomad volume detach` or `unmoor fence` first: they cannot give a disk two writers unasked.\n\n\
        Example: unmoor volume release db-data --force --reason 'detached by hand in the console'"
    )]
    Release(ReleaseArgs),
}

#[derive(Args)]
pub struct ReleaseArgs {
    /// The volume's ID
    volume: String,
    /// The claims on this node, if several nodes have one
    #[arg(long)]
    node: Option<String>,
    /// Only this allocation's claim
    #[arg(long, value_name = "ID")]
    alloc: Option<String>,
    /// Accept the risk, and free the claim
    #[arg(long, requires = "reason")]
    force: bool,
    /// Why, for the record
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// The volume's namespace
    #[arg(long, env = "NOMAD_NAMESPACE", default_value = "default")]
    namespace: String,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(VolumeSubcommand::Release(args): VolumeSubcommand) -> anyhow::Result<ExitCode> {
    let client = args.connection.client()?;
    let send = async |body: Value| {
        let request = client.request(Method::PUT, &["unmoor", "volume", &args.volume, "release"]);
        client
            .send::<Value>(request.query(&[("namespace", &args.namespace)]).json(&body))
            .await
            .map(|(reply, _)| reply)
    };
    let mut reply = send(json!({ "Node": args.node, "AllocID": args.alloc })).await?;
    if !args.connection.json {
        list(&reply["Claims"])
            .iter()
            .for_each(|claim| say_line(format!("{}: {}", titled(claim), text(&claim["Reason"]))));
        say_line(format!("Risk: {}", text(&reply["Risk"])));
    }
    if args.force {
        // The node is the one just shown, so a claim that has moved on meanwhile is left alone.
        let by = std::env::var("USER").ok();
        reply = send(json!({ "Node": reply["NodeID"], "AllocID": args.alloc, "Force": true, "Reason": args.reason, "By": by })).await?;
    }
    args.connection.show(&reply, |_| match args.force {
        true => vec![
            "Released. Any detach that is still owed is retried; `unmoor explain volume` shows it.".into(),
        ],
        false => vec!["Nothing was released. To accept the risk, add --force --reason TEXT.".into()],
    });
    Ok(if args.force { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
