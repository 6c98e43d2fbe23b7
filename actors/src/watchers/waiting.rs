//! How the scheduler and the job watcher wake their waiting jobs when capacity or a volume is freed.

use unmoor_state::{
    model::WaitingJobs,
    scheduler::{Draft, StillWaits, all_that_may_fit},
};

use crate::runtime::{Planned, ReconcileKey};

/// For the keys `Capacity`, `SpareCapacity` and `Storage`.
pub(super) fn wake_waiting(
    draft: &mut Draft<'_>,
    waiting: &WaitingJobs,
    still_waits: StillWaits,
    key: &ReconcileKey,
) -> Planned {
    match *key {
        ReconcileKey::Capacity(node) => {
            let offer = draft.offer_capacity(waiting, still_waits, node);
            // A pass plans this key after every job.
            let spare = offer.has_more.then_some(ReconcileKey::SpareCapacity(node));
            Planned::follow_up(offer.jobs.into_iter().map(ReconcileKey::Job).chain(spare))
        }
        ReconcileKey::SpareCapacity(node) => Planned::follow_up(
            all_that_may_fit(&draft.state, waiting, still_waits, node).into_iter().map(ReconcileKey::Job),
        ),
        ReconcileKey::Storage => Planned::follow_up(waiting.with_volumes().cloned().map(ReconcileKey::Job)),
        _ => Planned::nothing(),
    }
}
