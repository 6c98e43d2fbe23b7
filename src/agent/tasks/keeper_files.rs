//! The files through which the agent and a keeper talk, in the task's state directory.
//!
//! A keeper outlives an upgrade of the agent, so the names of these files and their fields never change.

use std::{fmt, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};
use unmoor_state::model::{Labels, NodeId};

use crate::{
    agent::os::clock::{TimeOfDay, Uptime},
    wire::protocol::LogRule,
};

pub const LOCK: &str = "lock";
pub const LAUNCH: &str = "launch.json";
pub const KILL: &str = "kill.json";
pub const STARTED: &str = "started.json";
pub const EXIT: &str = "exit.json";

#[derive(Serialize, Deserialize)]
pub struct LaunchSpec {
    pub command: PathBuf,
    pub args: Vec<String>,
    pub env: Labels,
    pub work_dir: PathBuf,
    /// The start of the log files' paths.
    pub logs: Option<(PathBuf, LogRule)>,
    pub kill: KillPolicy,
    pub self_fence: Option<SelfFence>,
    /// Missing if release 0.2.0 wrote the file.
    #[serde(default)]
    pub owner: Option<Owner>,
    /// The task's soft limit on open files.
    #[serde(default)]
    pub open_files: Option<u64>,
}

/// What must stay in place for the task to go on.
#[derive(Serialize, Deserialize)]
pub struct Owner {
    pub node: NodeId,
    pub identity: PathBuf,
    pub task_dir: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub struct SelfFence {
    pub lease: PathBuf,
    pub after: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct KillPolicy {
    pub signal: String,
    pub timeout: Duration,
}

#[derive(Serialize, Deserialize)]
pub struct Started {
    pub keeper: i32,
    /// Also the number of the task's process group.
    pub pid: i32,
    pub boot_id: String,
    pub at: TimeOfDay,
    /// Missing if a keeper of release 0.2.0 wrote the file.
    #[serde(default)]
    pub uptime: Option<Uptime>,
}

#[derive(Serialize, Deserialize)]
pub struct Exit {
    pub ending: ExitStatus,
    pub was_stopped: bool,
    pub is_fenced: bool,
    /// The task was stopped because its directory or its node's identity was gone.
    #[serde(default)]
    pub is_abandoned: bool,
}

impl Exit {
    pub fn of(ending: ExitStatus) -> Self {
        Self { ending, was_stopped: false, is_fenced: false, is_abandoned: false }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ExitStatus {
    Code(i32),
    Signal(i32),
    NotStarted(String),
    /// The keeper was killed, or the machine restarted.
    Vanished,
}

impl fmt::Display for ExitStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => write!(f, "Exit code {code}"),
            Self::Signal(signal) => write!(f, "Ended by signal {signal}"),
            Self::NotStarted(cause) => f.write_str(cause),
            Self::Vanished => f.write_str("Gone with no exit status, as after a restart of the machine"),
        }
    }
}
