//! Everything that can be asked of the state. Each subject defines and applies its own commands.

mod upgrade;

pub use upgrade::Peer;

use crate::{
    acl::AclCommand,
    attached::HostCommand,
    drain::DrainCommand,
    gc::{GcThresholds, collect},
    liveness::NodeCommand,
    model::{Changes, Key, Outcome, Refusal, Stamp, State, Txn},
    scheduler::JobCommand,
    volume::VolumeCommand,
};

#[derive(Clone, Debug)]
pub enum Command {
    Acl(AclCommand),
    Job(JobCommand),
    Node(NodeCommand),
    Drain(DrainCommand),
    Volume(VolumeCommand),
    Host(HostCommand),
    /// Forgets those of these records that are still garbage.
    Collect {
        keys: Vec<Key>,
        thresholds: GcThresholds,
    },
}

impl From<AclCommand> for Command {
    fn from(command: AclCommand) -> Self {
        Self::Acl(command)
    }
}

impl From<JobCommand> for Command {
    fn from(command: JobCommand) -> Self {
        Self::Job(command)
    }
}

impl From<NodeCommand> for Command {
    fn from(command: NodeCommand) -> Self {
        Self::Node(command)
    }
}

impl From<DrainCommand> for Command {
    fn from(command: DrainCommand) -> Self {
        Self::Drain(command)
    }
}

impl From<VolumeCommand> for Command {
    fn from(command: VolumeCommand) -> Self {
        Self::Volume(command)
    }
}

impl From<HostCommand> for Command {
    fn from(command: HostCommand) -> Self {
        Self::Host(command)
    }
}

impl Command {
    /// Refuses a command that belongs to the other mode.
    fn check_mode(&self, state: &State) -> Result<(), Refusal> {
        let is_standalone_only = match self {
            Self::Job(_) => true,
            Self::Node(command) => {
                matches!(
                    command,
                    NodeCommand::Register { .. } | NodeCommand::Report { .. } | NodeCommand::Purge { .. }
                )
            }
            Self::Volume(VolumeCommand::HostControllers(controllers)) => !controllers.is_empty(),
            Self::Volume(command) => !matches!(command, VolumeCommand::RetryCalls),
            Self::Acl(_) | Self::Drain(_) | Self::Host(_) | Self::Collect { .. } => false,
        };
        if is_standalone_only && state.is_attached() {
            return Err(Refusal::Conflict(
                "this engine is attached, so its host owns the jobs, nodes and volumes; change them there"
                    .into(),
            ));
        }
        Ok(())
    }
}

/// Applies one command, and adds what it touched to `changes`.
///
/// If the command is refused after it has written something, the caller must drop the state.
pub fn apply(
    state: &mut State,
    command: &Command,
    mut stamp: Stamp,
    changes: &mut Changes,
) -> Result<Outcome, Refusal> {
    command.check_mode(state)?;
    let txn = &mut Txn::new(state, changes, &mut stamp.ids, stamp.now);
    let mut stale_steps = 0;
    let evals = match command {
        Command::Acl(command) => command.apply(txn),
        Command::Job(command) => command.apply(txn, &mut stale_steps),
        Command::Node(command) => command.apply(txn),
        Command::Drain(command) => command.apply(txn),
        Command::Volume(command) => command.apply(txn),
        Command::Host(command) => command.apply(txn),
        Command::Collect { keys, thresholds } => collect(txn, keys, thresholds),
    }?;
    Ok(Outcome { index: state.index(), evals, stale_steps })
}
