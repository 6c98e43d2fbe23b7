//! `unmoor server`, `unmoor agent` and `unmoor dir-plugin`.

use std::{
    io::{self, IsTerminal},
    net::{SocketAddr, ToSocketAddrs},
    path::PathBuf,
};

use anyhow::Context;
use clap::Args;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use tokio::{
    net::{TcpListener, TcpSocket},
    signal::unix::{SignalKind, signal},
};
use tracing::Level;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use super::stop_signal;
use crate::{
    Config, Engine,
    agent::{Agent, Options},
    config::LogLevel,
    csi::dir_plugin,
    http,
};

/// A whole fleet may connect at once after a restart.
const BACKLOG: u32 = 4096;

#[derive(Args)]
pub struct ServerArgs {
    /// The address to serve the API on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:4646")]
    listen: String,
    /// Where state is kept; created if missing
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// A TOML file of tunables
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Serve beyond loopback with no access control, so that anyone on the network can run commands on every node
    #[arg(long)]
    insecure: bool,
}

#[derive(Args)]
pub struct AgentArgs {
    /// The server's address
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:4646")]
    server: String,
    /// Where the node's identity, its tasks' files and their logs are kept; created if missing
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// The node's name [default: the host name]
    #[arg(long)]
    name: Option<String>,
    /// A TOML file, whose `agent` section gives the datacenter, class and meta
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

/// Reads the configuration, and starts logging as it says.
fn configure(path: Option<PathBuf>) -> anyhow::Result<Config> {
    let config = path.map(Config::load).transpose()?.unwrap_or_default();
    let level = match config.log.level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let has_colour =
        io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let format = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(has_colour)
        .with_target(false)
        .log_internal_errors(false);
    tracing_subscriber::registry()
        .with(format)
        .with(Targets::new().with_target("unmoor", level).with_default(Level::WARN))
        .init();
    Ok(config)
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

pub async fn server(args: ServerArgs) -> anyhow::Result<()> {
    let mut config = configure(args.config)?.insecure(args.insecure);
    config.http.allowed_hosts.extend(args.listen.rsplit_once(':').map(|(host, _)| host.to_owned()));
    let address = args.listen.to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    let address = address.with_context(|| {
        format!("--listen {:?} is not an address; give one like 127.0.0.1:4646", args.listen)
    })?;
    http::check_address(address, &config)?;
    // Each node holds connections open. If the limit cannot be raised, fewer nodes fit.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

    // Caught, a limit on file size is a failed commit like a full disk, and not the end of the process.
    drop(signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?);
    let stop = stop_signal()?;
    let listener = listen(address).map_err(|error| {
        anyhow::anyhow!("cannot listen on {address}: {error}; stop what uses it, or pass another --listen")
    })?;
    let engine = Engine::start(config, &args.data_dir)?;
    tracing::info!("listening on http://{}", listener.local_addr()?);
    engine.serve(listener, stop).await?;
    drop(engine);
    tracing::info!("stopped");
    Ok(())
}

pub async fn agent(args: AgentArgs) -> anyhow::Result<()> {
    let (config, stop) = (configure(args.config)?.agent, stop_signal()?);
    let agent =
        Agent::open(Options { server: args.server, data_dir: args.data_dir, name: args.name, config })?;
    tokio::select! {
        ended = agent.run() => match ended? {},
        () = stop => tracing::info!("stopped; running tasks go on, and are taken back at the next start"),
    }
    Ok(())
}

pub async fn dir_plugin(options: dir_plugin::Options) -> anyhow::Result<()> {
    let (stop, failed) =
        (stop_signal()?, format!("cannot serve {} from {}", options.endpoint, options.root.display()));
    let server = dir_plugin::bind(options).await.context(failed)?;
    tokio::select! { served = server => Ok(served?), () = stop => Ok(()) }
}
