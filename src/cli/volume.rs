//! `unmoor volume`.

use std::process::ExitCode;

use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};

use super::{
    connection::{Connection, list, text, titled},
    output::print_line,
};

#[derive(Subcommand)]
pub enum VolumeSubcommand {
    /// Release a claim without waiting for the CSI plugin. Without --force, only show the risk
    #[command(
        after_help = "A forced release can leave a volume with two writers. Try `nomad volume detach` or `unmoor fence` first.\n\n\
        Example: unmoor volume release db-data --force --reason 'detached by hand in the console'"
    )]
    Release(ReleaseArgs),
}

#[derive(Args)]
pub struct ReleaseArgs {
    /// The volume's ID
    volume: String,
    /// Release the claims on this node. Required if several nodes have claims
    #[arg(long)]
    node: Option<String>,
    /// Release only this allocation's claim
    #[arg(long, value_name = "ID")]
    alloc: Option<String>,
    /// Accept the risk and release the claim
    #[arg(long, requires = "reason")]
    force: bool,
    /// Reason to record with the release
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
    let preview = send(json!({ "Node": args.node, "AllocID": args.alloc })).await?;
    if !args.connection.json {
        for claim in list(&preview["Claims"]) {
            print_line(format!("{}: {}", titled(claim), text(&claim["Reason"])));
        }
        print_line(format!("Risk: {}", text(&preview["Risk"])));
    }
    if !args.force {
        let hint = "Nothing was released. To accept the risk, add --force --reason TEXT.";
        args.connection.show(&preview, |_| vec![hint.into()]);
        return Ok(ExitCode::FAILURE);
    }
    // Naming the node just shown leaves the claim alone if it has moved to another node meanwhile.
    let body = json!({
        "Node": preview["NodeID"],
        "AllocID": args.alloc,
        "Force": true,
        "Reason": args.reason,
        "By": std::env::var("USER").ok(),
    });
    let released = "Released. Any pending detach is retried; see `unmoor explain volume`.";
    args.connection.show(&send(body).await?, |_| vec![released.into()]);
    Ok(ExitCode::SUCCESS)
}
