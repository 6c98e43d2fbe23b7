//! The engine's reasons, worded for an operator. They still have the engine's IDs.

use std::collections::BTreeMap;

use unmoor_state::explain::Waiter;

use super::attachment::Running;
use crate::api::{Error, HostView, Reason, wording::Audience};

impl Running {
    pub fn waits_of_node(&self, id: &str) -> Result<Vec<Reason>, Error> {
        self.engine.inspect(|context, state| {
            let Some(mut view) = HostView::new(context, state) else { return Ok(Vec::new()) };
            view.reader.audience = Audience::Operator;
            view.explain_node(id)
        })?
    }

    /// By node: what its automatic fence waits for.
    pub fn fence_waits(&self) -> BTreeMap<String, Reason> {
        let found = self.engine.inspect(|context, state| {
            let waits = context.maintenance_waits(state);
            let fences = state.silent_nodes().filter_map(|node| waits.of_fence(node.id));
            let reasons = fences.map(|fence| Reason::alone(state, &Waiter::Node(fence), Audience::Operator));
            reasons.map(|reason| (reason.id.clone(), reason)).collect()
        });
        found.unwrap_or_default()
    }
}
