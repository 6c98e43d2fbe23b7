//! The call that subscribes to events.

use super::Engine;
use crate::api::Events;

impl Engine {
    /// Everything that happens from now on. It works on a follower too.
    pub fn events(&self) -> Events {
        let store = self.leader_state.context().store.clone();
        Events::new(store, self.shared.lifecycle.outcome())
    }
}
