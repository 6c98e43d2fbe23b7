//! What a watcher is: which changes wake it, and what it plans for one key.

use std::{sync::Arc, time::Duration};

use unmoor_state::{
    command::Command,
    model::{AttachmentKey, Intent, Refusal, State, Timestamp},
    scheduler::Draft,
    volume::ClaimRules,
};

use super::{
    actor::{ActorGroup, ActorName},
    change::Change,
    key::ReconcileKey,
};
use crate::{hooks::HookTask, settings::Settings};

/// `apply` decides on a later state, where it may find nothing due and write nothing, which wakes nobody.
pub(crate) const RECHECK: Duration = Duration::from_secs(1);

/// A watcher does no I/O, so the engine and a dry run can both run it. It holds nothing that it could not rebuild
/// by planning [`Self::all_keys`].
pub(crate) trait Watcher: Clone + Default + Unpin + 'static {
    const NAME: ActorName;
    const GROUP: ActorGroup;

    /// Whether the resync looks for wake-ups that it missed. A watcher that runs only on a timer can miss none.
    const NEEDS_RESYNC: bool = true;

    /// The keys that a change makes dirty. This runs on the writer's thread, so it must be quick.
    fn keys_woken_by(state: &State, change: Change<'_>) -> Vec<ReconcileKey>;

    /// Every key that may need attention, for a start, a reload or a resync.
    fn all_keys(state: &State) -> Vec<ReconcileKey>;

    /// Keys that join every pass, even if they have not been marked yet.
    fn urgent_keys(_state: &State, _now: Timestamp) -> Vec<ReconcileKey> {
        Vec::new()
    }

    fn plan(
        &mut self,
        draft: &mut Draft<'_>,
        key: &ReconcileKey,
        context: &PlanContext<'_>,
    ) -> Result<Planned, Refusal>;
}

/// What a watcher may read beside the draft, which has the state, the time and the placer.
pub(crate) struct PlanContext<'a> {
    pub settings: &'a Settings,
    /// By plugin.
    pub claim_rules: &'a dyn Fn(&str) -> ClaimRules,
    /// Whether that actor is skipping that key, after repeated failures.
    pub is_set_aside: &'a dyn Fn(ActorName, &ReconcileKey) -> bool,
    pub leader_since: Timestamp,
    /// A dry run must log nothing, since none of it happens.
    pub is_dry_run: bool,
}

/// What a watcher wants done about one key.
#[derive(Default)]
pub(crate) struct Planned {
    pub command: Option<Command>,
    /// Replaces the key's deadline.
    pub revisit_at: Option<Timestamp>,
    /// Keys for the next pass.
    pub follow_ups: Vec<ReconcileKey>,
    /// A call to a storage plugin is due for this attachment.
    pub csi_call: Option<AttachmentKey>,
    /// A call to the host is due for each of these.
    pub host_calls: Vec<Arc<Intent>>,
    pub hook_tasks: Vec<HookTask>,
}

impl Planned {
    pub fn nothing() -> Self {
        Self::default()
    }

    pub fn wait_until(revisit_at: Option<Timestamp>) -> Self {
        Self { revisit_at, ..Self::default() }
    }

    pub fn follow_up(keys: impl IntoIterator<Item = ReconcileKey>) -> Self {
        Self { follow_ups: keys.into_iter().collect(), ..Self::default() }
    }

    pub fn start(task: HookTask) -> Self {
        Self { hook_tasks: vec![task], ..Self::default() }
    }

    /// Submits the command, and looks at the key again after [`RECHECK`].
    pub fn submit_and_recheck(command: impl Into<Command>, now: Timestamp) -> Self {
        Self { command: Some(command.into()), revisit_at: Some(now + RECHECK), ..Self::default() }
    }
}
