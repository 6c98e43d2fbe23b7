//! The port to where records are stored.

use unmoor_state::model::{Index, Key, Record};

/// Where records are kept. Only the writer calls it, and calls may block.
pub trait Backend: Send {
    /// Reads everything, with the index of the last commit, or 0. It is called again after a
    /// failed commit, and must then start afresh from what is really stored.
    fn load(&mut self) -> Result<(Index, Vec<Record>), BackendError>;

    /// Stores all of it or none of it, durably. A key comes once; `None` deletes it.
    fn commit(&mut self, index: Index, writes: &[(Key, Option<Record>)]) -> Result<(), BackendError>;
}

/// Says what went wrong, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct BackendError(pub String);
