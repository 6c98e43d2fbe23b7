//! The reply of `/v1/unmoor/history`.

use serde::{Deserialize, Serialize};

use crate::api::{HistoryEntry, HookRun};

/// The name by which a command's user is known on their own machine. It is recorded if the request has no token.
pub const USER_HEADER: &str = "x-unmoor-user";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct History {
    /// Oldest first.
    pub entries: Vec<HistoryEntry>,
    /// Newest first.
    pub hook_runs: Vec<HookRun>,
}
