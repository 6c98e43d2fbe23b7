//! Removes the directories of ended allocations, except for the newest `keep_ended_allocs`.

use std::{cmp::Reverse, collections::BTreeSet, fs, path::PathBuf, time::SystemTime};

use unmoor_state::model::AllocId;

use crate::agent::{context::Context, local_state::layout::alloc_named_by, os::disk};

#[derive(Default)]
pub struct AllocGc {
    /// Directories that are being removed. That changes their times, so they would pass for the newest.
    removing: BTreeSet<PathBuf>,
}

impl AllocGc {
    /// Removes the state of the allocations that have just `ended`, and the oldest directories not in use.
    pub fn collect(&mut self, context: &Context, ended: &[AllocId], is_in_use: impl Fn(AllocId) -> bool) {
        let layout = &context.layout;
        let mut garbage = Vec::new();
        for id in ended {
            garbage.push(layout.alloc_state_dir(*id));
            // Records when the allocation ended. If this fails, the directory is merely removed out of turn.
            let _ = fs::File::open(layout.alloc(*id)).and_then(|dir| dir.set_modified(SystemTime::now()));
        }
        let mut unused = disk::subdirs(&layout.allocs()).unwrap_or_default();
        self.removing.retain(|dir| dir.exists());
        unused.retain(|dir| !self.removing.contains(dir));
        unused.retain(|dir| alloc_named_by(dir).is_some_and(|id| !is_in_use(id)));
        unused
            .sort_by_cached_key(|dir| Reverse(dir.metadata().and_then(|metadata| metadata.modified()).ok()));
        garbage.extend(unused.into_iter().skip(context.config.keep_ended_allocs));
        self.removing.extend(garbage.iter().cloned());
        tokio::task::spawn_blocking(move || {
            for dir in garbage.iter().filter(|dir| dir.exists()) {
                if let Err(error) = fs::remove_dir_all(dir) {
                    tracing::warn!(%error, "cannot remove {}", dir.display());
                }
            }
        });
    }
}
