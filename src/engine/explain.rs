//! Calls that ask why something waits.

use unmoor_state::model::Refusal;

use super::Engine;
use crate::api::{
    Error, HostView, Reader, Reason,
    lookup::{self, alloc_id, volume_key},
};

impl Engine {
    /// What the node's allocations and claims wait for. For a draining node, that is all that keeps its drain open.
    ///
    /// An attached engine also gives the waits of the node itself, such as for its cordon.
    pub fn explain_node(&self, node: &str) -> Result<Vec<Reason>, Error> {
        let context = self.leading()?;
        let state = context.store.snapshot();
        if let Some(view) = HostView::new(&context, &state) {
            return view.explain_node(node);
        }
        let (id, _) = lookup::machine(&state, node, lookup::CAREFUL_PREFIX)?;
        let chains = Reason::node_chains(&context, &state, id);
        Ok(Reason::all(&state, &chains, Reader::embedder()))
    }

    /// Who holds the volume, and what each claim waits for.
    pub fn explain_volume(&self, id: &str) -> Result<Vec<Reason>, Error> {
        let context = self.leading()?;
        let state = context.store.snapshot();
        if let Some(view) = HostView::new(&context, &state) {
            return view.explain_volume(id);
        }
        let key = volume_key(id);
        if state.volume(&key).is_none() {
            return Err(Error::refused(Refusal::NoSuchVolume(key)));
        }
        let chains = Reason::chains(&context, &state, |causes| causes.of_volume(&key));
        Ok(Reason::all(&state, &chains, Reader::embedder()))
    }

    /// What the allocation waits for. Nothing, if it is as it should be.
    pub fn explain_alloc(&self, id: &str) -> Result<Vec<Reason>, Error> {
        let context = self.leading()?;
        let state = context.store.snapshot();
        if let Some(view) = HostView::new(&context, &state) {
            return view.explain_alloc(id);
        }
        let id = alloc_id(id)?;
        let alloc = state.alloc(id).ok_or_else(|| Error::refused(Refusal::NoSuchAlloc(id)))?;
        let chains = Reason::chains(&context, &state, |causes| causes.of_alloc(alloc));
        Ok(Reason::all(&state, &chains, Reader::embedder()))
    }
}
