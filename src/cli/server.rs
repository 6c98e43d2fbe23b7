//! `unmoor server`.

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
    path::{Path, PathBuf},
    pin::pin,
    thread,
};

use anyhow::Context;
use clap::Args;
use tokio::{
    net::{TcpListener, TcpSocket},
    sync::oneshot,
};

use super::{config::load_or_default, signals::on_hangup};
use super::{logging::Logging, signals::stop_signal};
use crate::{api::Error, config::Config, engine::Engine, server, store::restore};

/// A whole fleet may connect at once after a restart.
const BACKLOG: u32 = 4096;

#[derive(Args)]
pub struct ServerArgs {
    /// Address for the HTTP API
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:4646")]
    listen: String,
    /// Directory for the server's state; created if missing. A server that is attached to Nomad needs none
    #[arg(long, value_name = "DIR", required_unless_present = "config")]
    data_dir: Option<PathBuf>,
    /// TOML configuration file
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Allow a non-loopback address without ACLs. Anyone on the network can then run commands on every node
    #[arg(long)]
    insecure: bool,
    /// Restore this snapshot at startup if the store is empty, missing or damaged. Ignored on later starts
    #[arg(long, value_name = "FILE")]
    restore: Option<PathBuf>,
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

fn start_engine(config: Config, data_dir: &Path, snapshot: Option<&Path>) -> Result<Engine, Error> {
    if let Some(snapshot) = snapshot {
        restore::before_start(&config, data_dir, snapshot)?;
        return Engine::start(config, data_dir);
    }
    let store = config.store.clone();
    let engine = Engine::start(config, data_dir)?;
    restore::forget(&store, data_dir);
    Ok(engine)
}

/// Starts the engine on a thread of its own, so that a slow or hung disk cannot hold up SIGTERM.
async fn start_in_background(config: Config, args: &ServerArgs) -> anyhow::Result<Engine> {
    let data_dir =
        args.data_dir.clone().context("give the server a directory for its state, with --data-dir")?;
    let snapshot = args.restore.clone();
    let (sender, started) = oneshot::channel();
    thread::Builder::new()
        .name("unmoor-start".into())
        .spawn(move || drop(sender.send(start_engine(config, &data_dir, snapshot.as_deref()))))
        .context("cannot start a thread")?;
    Ok(started.await.context("the server panicked while it started")??)
}

pub async fn run(args: ServerArgs) -> anyhow::Result<()> {
    let read = || {
        let mut config = load_or_default(args.config.as_ref())?.insecure(args.insecure);
        config.http.allowed_hosts.extend(args.listen.rsplit_once(':').map(|(host, _)| host.to_owned()));
        anyhow::Ok(config)
    };
    let config = read()?;
    let logging = Logging::start(&config.log);
    let has_tls = !config.tls.cert_file.is_empty();
    let address = args.listen.to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    let address = address.with_context(|| {
        format!("--listen {:?} is not an address; give one like 127.0.0.1:4646", args.listen)
    })?;
    let is_attached = !config.settings.attach.nomad.is_empty();
    if !is_attached {
        server::check_address(address, &config)?;
    }
    super::raise_file_limit();

    super::signals::catch_file_size_limit()?;
    let mut stop = pin!(stop_signal()?);
    let listener = listen(address).map_err(|error| {
        anyhow::anyhow!("cannot listen on {address}: {error}; stop what uses it, or pass another --listen")
    })?;
    if is_attached {
        anyhow::ensure!(
            args.restore.is_none(),
            "an attached server's state is in Nomad's own snapshots; leave out --restore"
        );
        return super::attached_server::run(read, logging, listener, stop).await;
    }
    let bound = listener.local_addr()?;
    let advertised = |mut config: Config| {
        if config.store.advertise.is_empty() && !bound.ip().is_unspecified() {
            config.store.advertise = bound.to_string();
        }
        config
    };
    let engine = tokio::select! {
        started = start_in_background(advertised(config), &args) => started?,
        () = &mut stop => {
            // Every step of a start is safe against a crash.
            tracing::info!("stopped while starting");
            return Ok(());
        }
    };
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
