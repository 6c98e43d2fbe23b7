//! `unmoor server` with `[attach] nomad`.

use std::{pin::pin, sync::Arc, time::Duration};

use anyhow::{bail, ensure};
use arc_swap::ArcSwap;
use tokio::net::TcpListener;

use super::{connection::Connection, logging::Logging, signals::on_hangup};
use crate::{
    api::ErrorKind,
    config::{Config, StoreKind},
    hooks,
    nomad::{
        api::Nomad,
        commands::{Attachment, Callers, router},
    },
    server::{self, ServerSettings},
};

const RETRY: Duration = Duration::from_secs(2);

/// Waits for a Nomad that is away, but not for a token that it refuses.
async fn attach(config: &Config) -> anyhow::Result<Arc<Attachment>> {
    let nomad = Nomad::new(&Connection::to(&config.settings.attach.nomad)?);
    loop {
        match Attachment::open(nomad.clone(), config.clone()).await {
            Err(error) if error.kind() == ErrorKind::Unavailable => tracing::warn!("{error}; trying again"),
            outcome => return Ok(outcome?),
        }
        tokio::time::sleep(RETRY).await;
    }
}

/// The server has no tokens of its own, so its access control is on exactly if Nomad's is.
fn with_nomads_access_control(mut config: Config, attachment: &Attachment) -> anyhow::Result<Config> {
    ensure!(
        attachment.has_access_control() || !config.acl.enabled,
        "an attached server checks each caller's Nomad token, and this Nomad has ACLs off; turn them on there, or \
         remove `acl.enabled`"
    );
    config.acl.enabled = attachment.has_access_control();
    Ok(config)
}

pub async fn run(
    read_config: impl Fn() -> anyhow::Result<Config>,
    logging: Logging,
    listener: TcpListener,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let mut stop = pin!(stop);
    let started_with = read_config()?;
    ensure!(
        started_with.store.kind == StoreKind::Redb,
        "an attached server keeps its state in Nomad's variables; remove `store.kind`"
    );
    // Before Nomad is waited for, so that a mistake shows at once.
    hooks::check(&started_with.settings.maintenance, &[])?;
    let attachment = tokio::select! {
        attached = attach(&started_with) => attached?,
        () = &mut stop => return Ok(()),
    };
    attachment.check_may_lead()?;
    attachment.check_config(&started_with)?;
    attachment.check_may_store().await?;
    let config = with_nomads_access_control(started_with.clone(), &attachment)?;
    let address = listener.local_addr()?;
    ensure!(
        server::check_address(address, &config).is_ok(),
        "{address} is not a loopback address and Nomad has ACLs off, so anyone could drain its nodes; turn them on, \
         listen on 127.0.0.1, or pass --insecure if the network is trusted"
    );
    let settings = Arc::new(ArcSwap::from_pointee(ServerSettings::new(&config)?));
    let reloads = on_hangup(|| {
        let config = read_config()?;
        ensure!(
            config.settings.attach.nomad == started_with.settings.attach.nomad,
            "attach.nomad cannot change while the server runs; undo that, or restart it"
        );
        if let Some(part) = started_with.fixed_difference(&config) {
            bail!("{part} cannot change while the server runs; undo that, or restart it");
        }
        attachment.check_config(&config)?;
        settings
            .store(Arc::new(ServerSettings::new(&with_nomads_access_control(config.clone(), &attachment)?)?));
        logging.reload(&config.log);
        attachment.reconfigure(config);
        Ok(())
    })?;
    attachment.lead_when_free().await;
    let scheme = if config.tls.cert_file.is_empty() { "http" } else { "https" };
    tracing::info!("listening on {scheme}://{address}, attached to Nomad");
    let routes = router(attachment.clone(), Callers::OverHttp);
    let served = tokio::select! {
        served = server::serve_routes(routes, settings.clone(), listener, stop) => served,
        () = reloads => Ok(()),
    };
    for warning in attachment.close().await {
        tracing::warn!("{warning}");
    }
    served?;
    tracing::info!("stopped");
    Ok(())
}
