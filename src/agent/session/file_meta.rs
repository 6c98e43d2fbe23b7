//! Node meta that is set while a file exists: `[agent.meta_if_exists]`.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::sync::watch;
use unmoor_state::model::Labels;

use crate::agent::os::{blocking::run_blocking, clock};

const VALUE: &str = "true";
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub struct FileMeta {
    files: BTreeMap<String, PathBuf>,
    /// The keys whose files exist, each with its value.
    pub current: watch::Sender<Labels>,
}

/// What one look at all the files found.
#[derive(Clone, Default)]
struct Survey {
    meta: Labels,
    /// The keys whose files could not be looked at.
    unknown: BTreeSet<String>,
}

impl FileMeta {
    /// Looks at the files at once, so that the first registration is right.
    pub fn new(files: BTreeMap<String, PathBuf>) -> Self {
        let current = watch::Sender::new(survey(&files, Survey::default()).meta);
        Self { files, current }
    }

    pub async fn watch(&self) -> Infallible {
        if self.files.is_empty() {
            return std::future::pending().await;
        }
        let mut last = Survey { meta: self.current.borrow().clone(), unknown: BTreeSet::new() };
        loop {
            clock::sleep(POLL_INTERVAL).await;
            let files = self.files.clone();
            let before = last.clone();
            // A file may be on a mount that hangs.
            let Ok(found) = run_blocking(move || Ok(survey(&files, before))).await else { continue };
            if found.meta != last.meta {
                tracing::info!(set = ?Vec::from_iter(found.meta.keys()), "the meta of meta_if_exists changed");
                self.current.send_replace(found.meta.clone());
            }
            last = found;
        }
    }
}

/// A key whose file cannot be looked at stays as it was.
fn survey(files: &BTreeMap<String, PathBuf>, last: Survey) -> Survey {
    let mut found = Survey::default();
    for (key, path) in files {
        let is_set = exists(path).unwrap_or_else(|error| {
            if !last.unknown.contains(key) {
                tracing::warn!(%error, "cannot tell whether {} exists, so {key} stays as it is", path.display());
            }
            found.unknown.insert(key.clone());
            last.meta.contains_key(key)
        });
        if is_set {
            found.meta.insert(key.clone(), VALUE.into());
        }
    }
    found
}

fn exists(path: &Path) -> io::Result<bool> {
    match fs::exists(path) {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => Ok(false),
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_follows_its_file_and_stays_while_that_cannot_be_seen() {
        let dir = tempfile::tempdir().unwrap();
        let path = |name: &str| dir.path().join(name);
        fs::write(path("there"), "").unwrap();
        std::os::unix::fs::symlink("loop", path("loop")).unwrap();
        let cases = [
            ("there", false, true),
            ("missing", true, false),
            ("there/below", true, false),
            ("loop", true, true),
            ("loop", false, false),
        ];
        for (name, was_set, is_set) in cases {
            let mut last = Survey::default();
            if was_set {
                last.meta.insert("key".into(), VALUE.into());
            }
            let found = survey(&[("key".into(), path(name))].into(), last);
            assert_eq!(found.meta.contains_key("key"), is_set, "{name}");
        }
    }
}
