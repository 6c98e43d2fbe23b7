//! `unmoor agent`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Context;
use clap::Args;

use super::{
    config::load_or_default, exit::verdict, logging::Logging, signals::on_hangup, signals::stop_signal,
    token::token_from_env,
};
use crate::{
    agent::{self, Agent, Options},
    client::Client,
    config::files::read_text,
    tls::ClientTls,
};

#[derive(Args)]
pub struct AgentArgs {
    /// Server address, or a comma-separated list
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:4646")]
    server: String,
    /// Directory for the node's identity, task files and logs; created if missing
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// The node's name [default: the host name]
    #[arg(long)]
    name: Option<String>,
    /// File with the node token, required to join a server that has ACLs enabled [default: $NOMAD_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// TOML configuration file. Its `agent` section sets the datacenter, class and meta
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// On SIGTERM, drain the node with this deadline before exiting [default: from --config]
    #[arg(long, value_name = "TIME")]
    drain_on_shutdown: Option<humantime::Duration>,
    /// Stop the tasks in the data directory and join as a new node. Use once, not on every start
    #[arg(long)]
    new_identity: bool,
}

pub async fn run(args: AgentArgs) -> anyhow::Result<ExitCode> {
    let config = load_or_default(args.config.as_ref())?;
    let stop = stop_signal()?;
    let logging = Logging::start(&config.log);
    let client = Client::new(&args.server, None, &ClientTls::from_env(&config.tls))?;
    let join_token = match &args.token_file {
        Some(path) => super::token::checked_token(&read_text(path)?)
            .with_context(|| format!("{} must hold one token", path.display()))?,
        None => token_from_env()?,
    };
    let reloads = on_hangup(|| {
        let config = load_or_default(args.config.as_ref())?;
        Ok(client.reload(&ClientTls::from_env(&config.tls)).map(|()| logging.reload(&config.log))?)
    })?;
    let deadline = args.drain_on_shutdown.map_or(config.agent.drain_on_shutdown, Into::into);
    anyhow::ensure!(deadline.as_secs() <= 86_400, "--drain-on-shutdown must be at most 24h");
    super::signals::catch_file_size_limit()?;
    let mut stop = std::pin::pin!(stop);
    let options = Options {
        server: client.clone(),
        join_token,
        data_dir: args.data_dir,
        name: args.name,
        config: config.agent,
    };
    if args.new_identity || agent::has_work_without_identity(&options.data_dir) {
        tokio::select! {
            discarded = agent::discard_identity(options.clone()) => discarded.context("cannot discard the old identity")?,
            () = &mut stop => anyhow::bail!("stopped before the tasks of the old identity had ended"),
        }
    }
    let agent = Agent::open(options)?;
    let self_drain = agent.self_drain();
    let shutdown = async {
        let come_back = async {
            if !deadline.is_zero() {
                self_drain.cancel().await;
            }
            std::future::pending().await
        };
        tokio::select! { () = stop => {}, () = come_back => {} }
        if deadline.is_zero() {
            tracing::info!("stopped; tasks keep running, and the agent reattaches to them at its next start");
            return anyhow::Ok(ExitCode::SUCCESS);
        }
        let again = stop_signal()?;
        tracing::info!("draining this node before stopping; a second signal stops the agent at once");
        let is_empty =
            tokio::select! { is_empty = self_drain.run(deadline) => is_empty, () = again => false };
        if is_empty {
            tracing::info!("stopped; the node is empty");
        } else {
            tracing::warn!("stopped before the node was empty; tasks keep running");
        }
        Ok(verdict(is_empty))
    };
    tokio::select! {
        () = reloads => Ok(ExitCode::SUCCESS),
        ended = agent.run() => match ended? {},
        code = shutdown => code,
    }
}
