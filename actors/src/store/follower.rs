//! The port for one reader that must see every change of the state, and so cannot wait for the journal.

use std::sync::Arc;

use unmoor_state::model::{Changes, State};

/// Called for each published state in order, on the writer's thread, before anyone is woken for it.
///
/// The state that was current when it began to follow may come once more.
pub trait Follower: Send + Sync {
    fn committed(&self, state: &Arc<State>, changes: &Changes);

    /// The state was read anew, so anything may have changed.
    fn reloaded(&self, state: &Arc<State>);
}
