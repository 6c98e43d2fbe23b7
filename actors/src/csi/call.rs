//! A call to a storage plugin, and the port through which a host carries one out.

use std::{pin::Pin, sync::Arc};

use tokio::time::Instant;
use unmoor_state::model::{Answer, Attachment, CallId, CallKind, NodeId, Timestamp, VolumeKey, VolumeSpec};

/// One call to a plugin, with all that carrying it out takes.
#[derive(Clone, Debug)]
pub struct StorageCall {
    pub id: CallId,
    pub kind: CallKind,
    /// `None` for a controller that the host reaches.
    pub via: Option<NodeId>,
    pub volume: VolumeKey,
    pub spec: Arc<VolumeSpec>,
    /// Missing for a call about the volume as a whole.
    pub attachment: Option<Arc<Attachment>>,
    pub term: u64,
    pub deadline: Instant,
    /// The same moment in the cluster's time, which goes on while the machine is suspended.
    pub expires: Timestamp,
}

/// Carries calls to storage plugins.
pub trait Nodes: Send + Sync {
    /// `None` leaves the call for its node to fetch. The future is dropped at the call's deadline.
    fn deliver(&self, call: &StorageCall) -> Option<Pin<Box<dyn Future<Output = Answer> + Send>>>;
}
