//! Calls that show how the engine is doing. They work on a follower too, and after the engine has ended.

use super::Engine;
use crate::{
    api::{Health, Metrics},
    leader::health,
};

impl Engine {
    /// Whether the engine works, and each actor's status.
    pub fn health(&self) -> Health {
        let role_context = self.leader_state.role_context();
        let report = health::report(&self.leader_state, &role_context);
        match self.check_alive(&role_context.context) {
            Ok(()) => report,
            Err(error) => report.ended(error.to_string()),
        }
    }

    /// The values of `/v1/metrics`. They are read from the state, in time that grows with the nodes, groups and claims,
    /// and in attached mode with the allocations too.
    pub fn metrics(&self) -> Metrics {
        let context = self.leader_state.context();
        Metrics::gather(&context, &context.store.snapshot(), &|_| true)
    }
}
