//! `unmoor dir-plugin`.

use anyhow::Context;

use super::signals::stop_signal;
use crate::csi::dir_plugin;

pub async fn run(options: dir_plugin::Options) -> anyhow::Result<()> {
    let stop = stop_signal()?;
    let failed = format!("cannot serve {} from {}", options.endpoint, options.root.display());
    let server = dir_plugin::bind(options).await.context(failed)?;
    tokio::select! { served = server => Ok(served?), () = stop => Ok(()) }
}
