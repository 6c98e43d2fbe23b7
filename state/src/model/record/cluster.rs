//! What is stored of the cluster as a whole.

use serde::{Deserialize, Serialize};

use crate::model::{ClockOffset, ClusterId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterInfo {
    /// It lets an agent tell its own cluster from another one at the same address.
    pub id: ClusterId,
    /// It carries the stored timestamps across a restart.
    pub clock_offset: ClockOffset,
}
