//! Everything that can be asked of the state. Each subject defines and applies its own commands.

mod upgrade;

pub use upgrade::Peer;

use crate::{
    acl::AclCommand,
    attached::HostCommand,
    drain::DrainCommand,
    gc::{GcThresholds, collect},
    liveness::NodeCommand,
    maintenance::MaintenanceCommand,
    model::{Applied, AuditInfo, Changes, Key, Outcome, Refusal, Stamp, State, Txn},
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
    Maintenance(MaintenanceCommand),
    /// What the command does goes into the history under this name and reason.
    Audited(AuditInfo, Box<Command>),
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

impl From<MaintenanceCommand> for Command {
    fn from(command: MaintenanceCommand) -> Self {
        Self::Maintenance(command)
    }
}

impl Command {
    #[must_use]
    pub fn audited(self, audit: AuditInfo) -> Self {
        Self::Audited(audit, Box::new(self))
    }

    fn apply(&self, txn: &mut Txn<'_>, stale_steps: &mut usize) -> Applied {
        match self {
            Self::Acl(command) => command.apply(txn),
            Self::Job(command) => command.apply(txn, stale_steps),
            Self::Node(command) => command.apply(txn),
            Self::Drain(command) => command.apply(txn),
            Self::Volume(command) => command.apply(txn),
            Self::Host(command) => command.apply(txn),
            Self::Maintenance(command) => command.apply(txn),
            Self::Audited(audit, command) => {
                audit.check()?;
                txn.audit = Some(audit.clone());
                command.apply(txn, stale_steps)
            }
            Self::Collect { keys, thresholds } => collect(txn, keys, thresholds),
        }
    }

    /// Refuses a command that belongs to the other mode.
    fn check_mode(&self, state: &State) -> Result<(), Refusal> {
        let is_standalone_only = match self {
            Self::Audited(_, command) => return command.check_mode(state),
            Self::Job(_) => true,
            Self::Node(command) => {
                matches!(
                    command,
                    NodeCommand::Register { .. } | NodeCommand::Report { .. } | NodeCommand::Purge { .. }
                )
            }
            Self::Volume(VolumeCommand::HostControllers(controllers)) => !controllers.is_empty(),
            Self::Volume(command) => !matches!(command, VolumeCommand::RetryCalls),
            Self::Acl(_) | Self::Drain(_) | Self::Host(_) | Self::Maintenance(_) | Self::Collect { .. } => {
                false
            }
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
    let evals = command.apply(txn, &mut stale_steps)?;
    Ok(Outcome { index: state.index(), evals, stale_steps })
}
