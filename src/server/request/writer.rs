//! Submits a request's commands to the store.

use unmoor_actors::EngineContext;
use unmoor_state::{
    command::{Command, apply},
    model::{Changes, IdSource, Outcome, Stamp, State},
};

use crate::api::Error;

#[derive(Clone, Copy)]
pub struct CommandWriter<'a> {
    context: &'a EngineContext,
}

impl<'a> CommandWriter<'a> {
    pub(super) fn new(context: &'a EngineContext) -> Self {
        Self { context }
    }

    /// Fails at once if the store's queue is full.
    pub async fn try_submit(self, command: Command) -> Result<Outcome, Error> {
        self.context.store.try_submit(command).await.map_err(Error::unsubmitted)
    }

    /// Waits if the store's queue is full. For a node's write, or one that follows a call to a plugin.
    pub async fn submit(self, command: impl Into<Command>) -> Result<Outcome, Error> {
        self.context.store.submit(command.into()).await.map_err(Error::unsubmitted)
    }

    /// Checks whether the command would be refused now, and stores nothing.
    pub fn dry_run(self, command: &Command) -> Result<(), Error> {
        let stamp = Stamp { now: self.context.clock.now(), ids: IdSource::new(0) };
        let mut state = State::clone(&self.context.store.snapshot());
        apply(&mut state, command, stamp, &mut Changes::default()).map_err(Error::refused)?;
        Ok(())
    }
}
