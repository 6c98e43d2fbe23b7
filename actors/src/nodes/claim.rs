//! A node's request for a volume.

use std::sync::Arc;

use unmoor_state::{
    model::{AllocId, NodeId, Refusal, State, Topic},
    volume::{Admission, VolumeCommand, admission, claimant},
};

use super::registry::NodeRegistry;
use crate::store::SubmitError;

/// What a request does while another claim is in its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnConflict {
    Wait,
    GiveUp,
}

impl NodeRegistry {
    /// Claims the volume, and waits until it is attached to the node. Returns the state in which it is attached, or
    /// `None` after giving up.
    pub async fn claim(
        &self,
        node: NodeId,
        alloc: AllocId,
        volume: &str,
        on_conflict: OnConflict,
    ) -> Result<Option<Arc<State>>, SubmitError> {
        loop {
            let state = self.store.snapshot();
            let (claimant, key, request) = claimant(&state, node, alloc, volume)?;
            match admission(&state, claimant, &key, request, self.clock.now()) {
                Admission::Granted => return Ok(Some(state)),
                Admission::Denied(_) if on_conflict == OnConflict::GiveUp => return Ok(None),
                Admission::Open => {
                    match self.store.submit(VolumeCommand::Claim { node, alloc, volume: key.id }).await {
                        Ok(_) | Err(SubmitError::Refused(Refusal::Conflict(_))) => {}
                        Err(error) => return Err(error),
                    }
                }
                Admission::Reserved | Admission::Denied(_) => {
                    let topics =
                        [Topic::Volume(key), Topic::Assignments(node), Topic::Node(node), Topic::Plugins];
                    let index = state.index();
                    drop(state);
                    let [a, b, c, d] = topics.each_ref().map(|topic| self.store.changed(topic, index));
                    tokio::select! { biased; _ = a => {}, _ = b => {}, _ = c => {}, _ = d => {} }
                }
            }
        }
    }
}
