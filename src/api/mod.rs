//! The typed API: what a host calls, and what unmoor's own routes and commands exchange.

mod cluster;
mod drain;
mod error;
mod events;
mod fleet;
mod forecast;
mod listing;
pub(crate) mod lookup;
pub(crate) mod nodes;
mod placer;
mod reason;
pub(crate) mod wording;
mod work;

pub use cluster::{Assignment, Grant, Node, Report};
pub use drain::{Drain, DrainState, MaxNodes, NodeDrain, Started};
pub use error::{Error, ErrorKind};
pub use events::{Event, Events};
pub use fleet::{FleetDrain, FleetStatus, Step};
pub use forecast::{Forecast, Move, Outcome};
pub use listing::{Allocation, Liveness, NodeSummary};
pub use nodes::{
    CallKind, Controller, NewVolume, Nodes, PendingAnswer, StorageAnswer, StorageCall, VolumeMode,
};
pub(crate) use placer::HostPlacer;
pub use placer::{Candidate, Placement, Placer};
pub use reason::{Next, Reason};
pub use work::{Group, Job, JobKind, Volume};

#[cfg(feature = "server")]
pub(crate) use fleet::find as find_fleet_drain;

use std::{sync::Arc, time::SystemTime};

use unmoor_actors::EngineContext;
use unmoor_state::{
    command::Command,
    model::{NodeId, State, Timestamp, Topic},
};

use crate::engine::Engine;

pub(crate) fn system_time(state: &State, at: Timestamp) -> SystemTime {
    state.time_of_day(at).into()
}

impl Engine {
    /// The hub, if what it knows is surely the latest.
    fn leading(&self) -> Result<Arc<EngineContext>, Error> {
        let seat = self.post.seat();
        if let Some(cause) = seat.context.store.failure() {
            return Err(Error::unavailable(cause));
        }
        let follows = || Error::unavailable("this server does not lead; ask the one that does, or try again");
        self.post.is_current(&seat).then(|| seat.context.clone()).ok_or_else(follows)
    }

    fn state(&self) -> Result<Arc<State>, Error> {
        Ok(self.leading()?.store.snapshot())
    }

    fn node_id(&self, node: &str) -> Result<NodeId, Error> {
        Ok(lookup::node(&*self.state()?, node, lookup::CAREFUL_PREFIX)?.id)
    }

    async fn submit(&self, command: impl Into<Command>) -> Result<(), Error> {
        self.leading()?.store.submit(command).await.map(drop).map_err(Error::unsubmitted)
    }

    /// Waits for `work` with the hub, and fails unless this server has led throughout.
    async fn while_leading<T, F: Future<Output = T>>(
        &self,
        work: impl FnOnce(Arc<EngineContext>) -> F,
    ) -> Result<T, Error> {
        let seat = self.post.seat();
        let outcome = tokio::select! {
            biased;
            cause = seat.context.store.failed() => return Err(Error::unavailable(cause)),
            () = self.post.left(&seat) => None,
            outcome = work(self.leading()?) => Some(outcome),
        };
        outcome
            .filter(|_| self.post.is_current(&seat))
            .ok_or_else(|| Error::unavailable("the leader has changed; try again"))
    }

    async fn changed(&self, topic: Topic, index: u64) -> Result<Arc<State>, Error> {
        self.while_leading(|context| async move { context.store.changed(&topic, index).await }).await
    }
}
