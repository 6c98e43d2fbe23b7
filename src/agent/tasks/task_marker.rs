//! How a task's processes are found once their keeper is gone.
//!
//! A process can leave its group and its session, and a daemon may clear or overwrite its environment.
//! So each task also inherits a number as its soft `RLIMIT_LOCKS`, a limit that Linux does not enforce.

use std::{io, path::PathBuf};

use sha2::{Digest, Sha256};
use unmoor_state::model::Labels;

use crate::agent::os::procfs::{self, ProcessInfo};

pub const ALLOC_DIR_VARIABLE: &str = "NOMAD_ALLOC_DIR";
pub const TASK_NAME_VARIABLE: &str = "NOMAD_TASK_NAME";

#[derive(Clone)]
pub struct TaskMarker {
    /// Names the data directory and the allocation.
    pub alloc_dir: PathBuf,
    pub task: String,
}

impl TaskMarker {
    pub fn in_env(env: &Labels) -> Option<Self> {
        Some(Self {
            alloc_dir: env.get(ALLOC_DIR_VARIABLE)?.into(),
            task: env.get(TASK_NAME_VARIABLE)?.clone(),
        })
    }

    /// Too large to be a real limit, and small enough for a signed number.
    pub fn number(&self) -> u64 {
        let dir = self.alloc_dir.as_os_str().as_encoded_bytes();
        let hash = Sha256::new().chain_update(dir).chain_update([0]).chain_update(&self.task).finalize();
        hash[..7].iter().fold(1, |number, byte| number << 8 | u64::from(*byte))
    }

    /// The task's live processes. `keeper` is the ID that its keeper had, which names the task's session.
    pub fn find(&self, keeper: Option<i32>) -> io::Result<Vec<ProcessInfo>> {
        let all = procfs::list()?;
        let number = self.number();
        let mut found = Vec::new();
        for process in &all {
            let has_limit = process.file_lock_limit()? == Some(number);
            if has_limit || self.is_in_environment_of(process)? {
                found.push(*process);
            }
        }
        // The session's number may have been given out again, so a member must first be seen to carry the marker.
        let in_session = |process: &ProcessInfo| Some(process.session) == keeper;
        if found.iter().any(in_session) {
            found.retain(|process| !in_session(process));
            found.extend(
                all.iter().copied().filter(in_session).filter(|process| Some(process.id()) != keeper),
            );
        }
        Ok(procfs::with_descendants(found, &all))
    }

    fn is_in_environment_of(&self, process: &ProcessInfo) -> io::Result<bool> {
        let environment = process.environment()?;
        let has_dir =
            environment.get(ALLOC_DIR_VARIABLE).is_some_and(|dir| self.alloc_dir.as_os_str() == dir);
        Ok(has_dir && environment.get(TASK_NAME_VARIABLE) == Some(&self.task))
    }
}
