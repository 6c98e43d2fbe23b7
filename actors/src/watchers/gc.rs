//! The garbage collector: deletes the records of what is over, a small batch at a time.
//!
//! - **Woken by:** only the deadline notifier, at the intervals of the `[gc]` section.
//! - **Sends:** `Command::Collect` to the store.

use std::time::Duration;

use unmoor_state::{
    command::Command,
    gc::{GcKind, GcThresholds, garbage},
    model::{Key, Refusal, State},
    scheduler::Draft,
    volume::VolumeCommand,
};

use crate::{
    runtime::{ActorGroup, ActorName, Change, EngineContext, PlanContext, Planned, ReconcileKey, Watcher},
    settings::GcSettings,
    store::SubmitError,
};

pub const NAME: ActorName = ActorName("collector");

/// Leaves the writer and the actors' thread to everyone else.
const PAUSE_BETWEEN_BATCHES: Duration = Duration::from_millis(5);

#[derive(Clone, Default)]
pub(crate) struct GarbageCollector;

impl Watcher for GarbageCollector {
    const NAME: ActorName = NAME;
    const GROUP: ActorGroup = ActorGroup::Planning;
    const NEEDS_RESYNC: bool = false;

    fn keys_woken_by(_: &State, _: Change<'_>) -> Vec<ReconcileKey> {
        Vec::new()
    }

    fn all_keys(_: &State) -> Vec<ReconcileKey> {
        GcKind::ALL.map(ReconcileKey::Garbage).into()
    }

    fn plan(
        &mut self,
        draft: &mut Draft<'_>,
        key: &ReconcileKey,
        context: &PlanContext<'_>,
    ) -> Result<Planned, Refusal> {
        let ReconcileKey::Garbage(kind) = *key else { return Ok(Planned::nothing()) };
        let settings = &context.settings.gc;
        let command = next_batch(&draft.state, kind, settings.thresholds(draft.now), settings);
        let pause = if command.is_some() { PAUSE_BETWEEN_BATCHES } else { settings.interval(kind) };
        Ok(Planned { command, ..Planned::wait_until(Some(draft.now + pause)) })
    }
}

fn next_batch(
    state: &State,
    kind: GcKind,
    thresholds: GcThresholds,
    settings: &GcSettings,
) -> Option<Command> {
    let keys: Vec<Key> = garbage(state, kind, &thresholds).take(settings.batch_size.get() as usize).collect();
    if keys.is_empty() {
        return None;
    }
    Some(Command::Collect { keys, thresholds })
}

/// Retries every failed storage call, and deletes all that is over by now, however young.
pub async fn collect_now(context: &EngineContext) -> Result<(), SubmitError> {
    let thresholds = GcThresholds { now: context.clock.now(), ..GcThresholds::default() };
    let settings = context.settings();
    context.store.submit(VolumeCommand::RetryCalls).await?;
    // Deleting one record can free another, so this repeats until a round finds nothing.
    loop {
        let mut has_found = false;
        for kind in GcKind::ALL {
            while let Some(command) = next_batch(&context.store.snapshot(), kind, thresholds, &settings.gc) {
                has_found = true;
                context.store.submit(command).await?;
            }
        }
        if !has_found {
            return Ok(());
        }
    }
}
