//! `unmoor server` and `unmoor dir-plugin`.

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
    path::PathBuf,
};

use anyhow::Context;
use clap::Args;
use rustix::process::Signal;
use tokio::{
    net::{TcpListener, TcpSocket},
    signal::unix::{SignalKind, signal},
};

use super::{logging::Logging, stop_signal};
use crate::{Config, Engine, csi::dir_plugin, http, text::printable};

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

pub fn load(path: Option<&PathBuf>) -> anyhow::Result<Config> {
    Ok(path.map(Config::load).transpose()?.unwrap_or_default())
}

/// Catches SIGHUP from now on, and calls `reload` at each.
pub fn on_hangup(reload: impl Fn() -> anyhow::Result<()>) -> io::Result<impl Future<Output = ()>> {
    let mut hangups = signal(SignalKind::hangup())?;
    Ok(async move {
        while hangups.recv().await.is_some() {
            match reload() {
                Ok(()) => tracing::info!("reloaded the configuration"),
                Err(error) => tracing::error!(
                    "the old configuration stays in force: {}",
                    printable(&format!("{error:#}"))
                ),
            }
        }
        std::future::pending().await
    })
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

pub async fn server(args: ServerArgs) -> anyhow::Result<()> {
    let read = || {
        let mut config = load(args.config.as_ref())?.insecure(args.insecure);
        config.http.allowed_hosts.extend(args.listen.rsplit_once(':').map(|(host, _)| host.to_owned()));
        anyhow::Ok(config)
    };
    let config = read()?;
    let (logging, has_tls) = (Logging::start(&config.log), !config.tls.cert_file.is_empty());
    let address = args.listen.to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    let address = address.with_context(|| {
        format!("--listen {:?} is not an address; give one like 127.0.0.1:4646", args.listen)
    })?;
    http::check_address(address, &config)?;
    super::raise_file_limit();

    // Caught, a limit on file size is a failed commit like a full disk, and not the end of the process.
    drop(signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?);
    let stop = stop_signal()?;
    let listener = listen(address).map_err(|error| {
        anyhow::anyhow!("cannot listen on {address}: {error}; stop what uses it, or pass another --listen")
    })?;
    let bound = listener.local_addr()?;
    let advertised = |mut config: Config| {
        if config.store.advertise.is_empty() && !bound.ip().is_unspecified() {
            config.store.advertise = bound.to_string();
        }
        config
    };
    let engine = Engine::start(advertised(config), &args.data_dir)?;
    let reloads = on_hangup(|| {
        let config = advertised(read()?);
        Ok(engine.reload(&config).map(|()| logging.reload(&config.log))?)
    })?;
    tracing::info!("listening on {}://{}", if has_tls { "https" } else { "http" }, listener.local_addr()?);
    if !has_tls && !address.ip().is_loopback() {
        tracing::warn!(
            "tokens and secrets cross the network in the clear; give the server a certificate in [tls]"
        );
    }
    tokio::select! { served = engine.serve(listener, stop) => served?, () = reloads => {} }
    drop(engine);
    tracing::info!("stopped");
    Ok(())
}

pub async fn dir_plugin(options: dir_plugin::Options) -> anyhow::Result<()> {
    let (stop, failed) =
        (stop_signal()?, format!("cannot serve {} from {}", options.endpoint, options.root.display()));
    let server = dir_plugin::bind(options).await.context(failed)?;
    tokio::select! { served = server => Ok(served?), () = stop => Ok(()) }
}
