//! `unmoor snapshot`.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};

use super::connection::Connection;
use crate::store::snapshot;

const TRANSFER_TIME: Duration = Duration::from_secs(3600);
const MAX_BYTES: usize = 1 << 35;

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// Write all of a running server's records to a file, which holds the volumes' secrets
    #[command(after_help = "Example: unmoor snapshot save backup.snap")]
    Save(SnapshotArgs),
    /// Replace all of a running server's records with those of a file
    #[command(
        after_help = "Work that was started since the snapshot is stopped.\n\nExample: unmoor snapshot restore backup.snap"
    )]
    Restore(SnapshotArgs),
}

#[derive(Args)]
pub struct SnapshotArgs {
    /// The snapshot
    file: PathBuf,
    #[command(flatten)]
    connection: Connection,
}

/// An older file of that name is replaced only by a whole new one.
pub(super) fn write_whole(path: &Path, bytes: &[u8]) -> anyhow::Result<()> {
    let path = std::path::absolute(path)?;
    let dir = path.parent().context("it is not a file")?;
    anyhow::ensure!(!path.exists() || path.is_file(), "it is not a file");
    let mut draft = tempfile::NamedTempFile::new_in(dir)?;
    draft.write_all(bytes)?;
    draft.as_file().sync_all()?;
    draft.persist(&path)?;
    Ok(fs::File::open(dir)?.sync_all()?)
}

pub async fn run(command: SnapshotCommand) -> anyhow::Result<()> {
    let (SnapshotCommand::Save(args) | SnapshotCommand::Restore(args)) = &command;
    let (client, name) = (args.connection.client()?, args.file.display());
    let request = |method| client.request(method, &["unmoor", "snapshot"]).timeout(TRANSFER_TIME);
    if let SnapshotCommand::Save(_) = command {
        let (bytes, _) = client.fetch(request(Method::GET), MAX_BYTES).await?;
        let (index, records) = snapshot::decode(&bytes)?;
        write_whole(&args.file, &bytes).with_context(|| format!("cannot write {name}"))?;
        let saved = json!({ "Records": records.len(), "Index": index });
        args.connection.show(&saved, |_| {
            vec![format!("Saved {} records, as of index {index}, to {name}.", records.len())]
        });
    } else {
        let is_sane =
            fs::metadata(&args.file).map(|found| found.is_file() && found.len() <= MAX_BYTES as u64);
        anyhow::ensure!(
            is_sane.with_context(|| format!("cannot read {name}"))?,
            "{name} is not a file of at most 32 GiB"
        );
        let bytes = fs::read(&args.file).with_context(|| format!("cannot read {name}"))?;
        let (reply, _) = client.send::<Value>(request(Method::PUT).body(bytes)).await?;
        args.connection
            .show(&reply, |reply| vec![format!("Restored {} records from {name}.", reply["Records"])]);
    }
    Ok(())
}
