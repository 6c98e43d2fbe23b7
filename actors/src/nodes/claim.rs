//! A node's request for a volume.

use std::sync::Arc;

use unmoor_state::{
    model::{AllocId, NodeId, Refusal, State, Topic},
    volume::{Admission, VolumeCommand, admission, claimant},
};

use crate::{EngineContext, SubmitError};

impl EngineContext {
    /// Claims the volume, and waits until it is attached to the node. Gives the state in which it is, or with
    /// `waits_for_others` off, `None` if something bars the claim.
    pub async fn claim(
        &self,
        node: NodeId,
        alloc: AllocId,
        volume: &str,
        waits_for_others: bool,
    ) -> Result<Option<Arc<State>>, SubmitError> {
        loop {
            let state = self.store.snapshot();
            let (own, key, request) = claimant(&state, node, alloc, volume)?;
            match admission(&state, own, &key, request, self.clock.now()) {
                Admission::Granted => return Ok(Some(state)),
                Admission::Barred(_) if !waits_for_others => return Ok(None),
                Admission::Open => {
                    match self.store.submit(VolumeCommand::Claim { node, alloc, volume: key.id }).await {
                        Ok(_) | Err(SubmitError::Refused(Refusal::Conflict(_))) => {}
                        Err(error) => return Err(error),
                    }
                }
                Admission::Reserved | Admission::Barred(_) => {
                    let (topics, index) = (
                        [Topic::Volume(key), Topic::Assignments(node), Topic::Node(node), Topic::Plugins],
                        state.index(),
                    );
                    drop(state);
                    let [a, b, c, d] = topics.each_ref().map(|topic| self.store.changed(topic, index));
                    tokio::select! { biased; _ = a => {}, _ = b => {}, _ = c => {}, _ = d => {} }
                }
            }
        }
    }
}
