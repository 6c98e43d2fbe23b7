//! `unmoor agent`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Context;
use clap::Args;
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

use super::{
    daemons::{load, on_hangup},
    exit::verdict,
    logging::Logging,
    stop_signal, token_from_env,
};
use crate::{
    agent::{self, Agent, Options},
    client::Client,
    config::files::read_text,
    tls::ClientTls,
};

#[derive(Args)]
pub struct AgentArgs {
    /// The server's address, or those of several with commas between
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:4646")]
    server: String,
    /// Where the node's identity, its tasks' files and their logs are kept; created if missing
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// The node's name [default: the host name]
    #[arg(long)]
    name: Option<String>,
    /// A file with the node token, which joining takes if the server has access control [default: $NOMAD_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// A TOML file, whose `agent` section gives the datacenter, class and meta
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// On SIGTERM, drain the node with this deadline before exiting [default: the configuration's]
    #[arg(long, value_name = "TIME")]
    drain_on_shutdown: Option<humantime::Duration>,
    /// Stop this data directory's tasks, and join as a new node; give it once, not at every start
    #[arg(long)]
    new_identity: bool,
}

pub async fn run(args: AgentArgs) -> anyhow::Result<ExitCode> {
    let (config, stop) = (load(args.config.as_ref())?, stop_signal()?);
    let (logging, client) =
        (Logging::start(&config.log), Client::new(&args.server, None, &ClientTls::from_env(&config.tls))?);
    let join_token = match &args.token_file {
        Some(path) => super::checked_token(&read_text(path)?)
            .with_context(|| format!("{} must hold one token", path.display()))?,
        None => token_from_env()?,
    };
    let reloads = on_hangup(|| {
        let config = load(args.config.as_ref())?;
        Ok(client.reload(&ClientTls::from_env(&config.tls)).map(|()| logging.reload(&config.log))?)
    })?;
    let deadline = args.drain_on_shutdown.map_or(config.agent.drain_on_shutdown, Into::into);
    anyhow::ensure!(deadline.as_secs() <= 86_400, "--drain-on-shutdown must be at most 24h");
    // A limit on the size of files must fail a write, as a full disk does, and not end the agent.
    drop(signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?);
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
            tracing::info!("stopped; running tasks go on, and are taken back at the next start");
            return anyhow::Ok(ExitCode::SUCCESS);
        }
        let again = stop_signal()?;
        tracing::info!("draining this node before stopping; a second signal stops the agent at once");
        let is_empty =
            tokio::select! { is_empty = self_drain.run(deadline) => is_empty, () = again => false };
        if is_empty {
            tracing::info!("stopped; the node is empty");
        } else {
            tracing::warn!("stopped before the node was empty; running tasks go on");
        }
        Ok(verdict(is_empty))
    };
    tokio::select! {
        () = reloads => Ok(ExitCode::SUCCESS),
        ended = agent.run() => match ended? {},
        code = shutdown => code,
    }
}
