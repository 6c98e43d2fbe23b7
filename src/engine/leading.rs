//! How the typed calls reach the store. Each fails unless this server leads.

use std::sync::Arc;

use unmoor_actors::EngineContext;
use unmoor_state::{
    command::Command,
    model::{NodeId, State, Topic},
};

use super::Engine;
use crate::api::{Error, ErrorKind, lookup};

impl Engine {
    /// Fails once the engine has been shut down, or has given up.
    pub(super) fn check_alive(&self, context: &EngineContext) -> Result<(), Error> {
        self.shared.lifecycle.check_running()?;
        match context.store.why_given_up() {
            Some(cause) => Err(Error::unavailable(cause)),
            None => Ok(()),
        }
    }

    /// The context, if this server leads and so has the latest state.
    pub(super) fn leading(&self) -> Result<Arc<EngineContext>, Error> {
        let role_context = self.leader_state.role_context();
        self.check_alive(&role_context.context)?;
        if !self.leader_state.is_current(&role_context) {
            return Err(Error::unavailable("this server does not lead; ask the one that does, or try again"));
        }
        Ok(role_context.context.clone())
    }

    pub(super) fn state(&self) -> Result<Arc<State>, Error> {
        Ok(self.leading()?.store.snapshot())
    }

    /// For replies that the typed calls do not give, such as those that are worded for an operator.
    #[cfg(feature = "cli")]
    pub(crate) fn inspect<T>(&self, read: impl FnOnce(&EngineContext, &State) -> T) -> Result<T, Error> {
        let context = self.leading()?;
        Ok(read(&context, &context.store.snapshot()))
    }

    pub(super) fn node_id(&self, node: &str) -> Result<NodeId, Error> {
        Ok(lookup::node(&*self.state()?, node, lookup::CAREFUL_PREFIX)?.id)
    }

    /// The state, once it has every observation that was made before this call.
    pub(crate) async fn observed_state(&self) -> Result<Arc<State>, Error> {
        self.leading()?.store.flush_feed().await.map_err(Error::unsubmitted)?;
        self.state()
    }

    pub(super) async fn observed_node_id(&self, node: &str) -> Result<NodeId, Error> {
        Ok(lookup::node(&*self.observed_state().await?, node, lookup::CAREFUL_PREFIX)?.id)
    }

    /// Refuses a call that only standalone mode has. `instead` says what the host of an attached engine does.
    pub(super) fn require_standalone(&self, call: &str, instead: &str) -> Result<(), Error> {
        if self.leading()?.store.feed().is_none() {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Conflict,
            format!("`Engine::{call}` is for standalone mode, and this engine is attached; {instead}"),
        ))
    }

    pub(super) async fn submit(&self, command: impl Into<Command>) -> Result<(), Error> {
        let context = self.leading()?;
        let state = context.store.snapshot();
        context
            .store
            .submit(command.into().audited(self.audit("")))
            .await
            .map(drop)
            .map_err(|error| Error::unsubmitted_in(&state, error))
    }

    /// Waits for `work`, and fails unless this server has led throughout.
    pub(super) async fn while_leading<T, F: Future<Output = T>>(
        &self,
        work: impl FnOnce(Arc<EngineContext>) -> F,
    ) -> Result<T, Error> {
        let leader_changed = || Error::unavailable("the leader has changed; try again");
        let role_context = self.leader_state.role_context();
        let outcome = tokio::select! {
            biased;
            error = self.shared.lifecycle.stopping() => return Err(error),
            cause = role_context.context.store.until_given_up() => return Err(Error::unavailable(cause)),
            () = self.leader_state.role_changed(&role_context) => return Err(leader_changed()),
            outcome = work(self.leading()?) => outcome,
        };
        if !self.leader_state.is_current(&role_context) {
            return Err(leader_changed());
        }
        Ok(outcome)
    }

    /// Waits until `topic` has changed after `index`.
    pub(super) async fn changed(&self, topic: Topic, index: u64) -> Result<Arc<State>, Error> {
        self.while_leading(|context| async move { context.store.changed(&topic, index).await }).await
    }
}
