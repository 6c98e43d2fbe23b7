//! Calls that follow events. They work on a follower too.

use std::sync::Arc;

use super::Engine;
#[cfg(doc)]
use crate::api::Event;
use crate::api::{Cursor, Error, EventLog, Events, Snapshot};

impl Engine {
    /// The log begins at the first call, so that an engine with no reader spends nothing on it.
    fn event_log(&self) -> &Arc<EventLog> {
        self.shared.event_log.get_or_init(|| self.leader_state.context().store.follow(EventLog::new))
    }

    /// Everything that happens from now on. It works on a follower too.
    pub fn events(&self) -> Events {
        let (_, cursor) = self.event_log().now();
        self.events_after(cursor)
    }

    /// Everything that has happened since `cursor`, and all that follows.
    ///
    /// If the cursor is too old, or from another run or another server, the first event is [`Event::Missed`].
    pub fn events_after(&self, cursor: Cursor) -> Events {
        let store = self.leader_state.context().store.clone();
        Events::new(self.event_log().clone(), store, self.shared.lifecycle.outcome(), cursor)
    }

    /// The nodes, their drains and the fleet drains, all from one state, with a cursor to go on from.
    ///
    /// On a follower, that is the state which its events have reached.
    pub fn snapshot(&self) -> Result<Snapshot, Error> {
        let context = self.leader_state.context();
        self.check_alive(&context)?;
        let (state, cursor) = self.event_log().now();
        Ok(Snapshot::of(&context, &state, cursor))
    }
}
