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

const TRANSFER_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_BYTES: usize = 1 << 35;

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// Save the server's state to a file. The file contains volume secrets
    #[command(after_help = "Example: unmoor snapshot save backup.snap")]
    Save(SnapshotArgs),
    /// Replace the server's state with a snapshot
    #[command(
        after_help = "Allocations started after the snapshot was taken are stopped.\n\nExample: unmoor snapshot restore backup.snap"
    )]
    Restore(SnapshotArgs),
}

#[derive(Args)]
pub struct SnapshotArgs {
    /// Snapshot file
    file: PathBuf,
    #[command(flatten)]
    connection: Connection,
}

/// An existing file is replaced only once the new one is complete.
pub(super) fn write_atomically(path: &Path, bytes: &[u8]) -> anyhow::Result<()> {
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
    match command {
        SnapshotCommand::Save(args) => save(args).await,
        SnapshotCommand::Restore(args) => restore(args).await,
    }
}

async fn save(args: SnapshotArgs) -> anyhow::Result<()> {
    let client = args.connection.client()?;
    let name = args.file.display();
    let request = client.request(Method::GET, &["unmoor", "snapshot"]).timeout(TRANSFER_TIMEOUT);
    let (bytes, _) = client.fetch(request, MAX_BYTES).await?;
    let (index, records) = snapshot::decode(&bytes)?;
    write_atomically(&args.file, &bytes).with_context(|| format!("cannot write {name}"))?;
    let saved = json!({ "Records": records.len(), "Index": index });
    args.connection
        .show(&saved, |_| vec![format!("Saved {} records, as of index {index}, to {name}.", records.len())]);
    Ok(())
}

async fn restore(args: SnapshotArgs) -> anyhow::Result<()> {
    let client = args.connection.client()?;
    let name = args.file.display();
    let file = fs::metadata(&args.file).with_context(|| format!("cannot read {name}"))?;
    anyhow::ensure!(
        file.is_file() && file.len() <= MAX_BYTES as u64,
        "{name} is not a file of at most 32 GiB"
    );
    let bytes = fs::read(&args.file).with_context(|| format!("cannot read {name}"))?;
    let request = client.request(Method::PUT, &["unmoor", "snapshot"]).timeout(TRANSFER_TIMEOUT);
    let (reply, _) = client.send::<Value>(request.body(bytes)).await?;
    args.connection.show(&reply, |reply| vec![format!("Restored {} records from {name}.", reply["Records"])]);
    Ok(())
}
