//! Calls that ask why something waits.

use unmoor_state::{
    explain::{Causes, Chain},
    model::{Refusal, State},
};

use super::Engine;
use crate::api::{
    Error, Reader, Reason,
    lookup::{self, alloc_id, volume_key},
};

impl Engine {
    fn explain(
        &self,
        ask: impl FnOnce(&State, &mut Causes<'_>) -> Result<Vec<Chain>, Error>,
    ) -> Result<Vec<Reason>, Error> {
        let context = self.leading()?;
        let state = context.store.snapshot();
        let rules = |plugin: &str| context.claim_rules(plugin);
        let chains = ask(&state, &mut Causes::new(&state, &*context.placer, &rules, context.clock.now()))?;
        Ok(Reason::all(&state, &chains, Reader::embedder()))
    }

    /// What the node's allocations and claims wait for. For a draining node, that is all that keeps its drain open.
    pub fn explain_node(&self, node: &str) -> Result<Vec<Reason>, Error> {
        self.explain(|state, causes| {
            Ok(causes.of_node(lookup::machine(state, node, lookup::CAREFUL_PREFIX)?.0))
        })
    }

    /// Who holds the volume, and what each claim waits for.
    pub fn explain_volume(&self, id: &str) -> Result<Vec<Reason>, Error> {
        let key = volume_key(id);
        let missing = || Error::refused(Refusal::NoSuchVolume(key.clone()));
        self.explain(|state, causes| state.volume(&key).map(|_| causes.of_volume(&key)).ok_or_else(missing))
    }

    /// What the allocation waits for. Nothing, if it is as it should be.
    pub fn explain_alloc(&self, id: &str) -> Result<Vec<Reason>, Error> {
        let id = alloc_id(id)?;
        let missing = || Error::refused(Refusal::NoSuchAlloc(id));
        self.explain(|state, causes| state.alloc(id).map(|alloc| causes.of_alloc(alloc)).ok_or_else(missing))
    }
}
