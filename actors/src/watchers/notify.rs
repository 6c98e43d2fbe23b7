//! The notifier: reports what is stuck, and sends the notable entries of the history to the webhook.
//!
//! - **Woken by:** `Change::History` and `TimeOfDay`; the end of a sending; and the deadline notifier, for a retry and for
//!   each look at what is stuck. It does nothing unless `[notify]` has a URL.
//! - **Sends:** `MaintenanceCommand::ReportStuck` and `MaintenanceCommand::OpenOutbox` to the store. It also starts the task
//!   that sends a message.

use std::{collections::BTreeMap, time::Duration};

use unmoor_state::{
    maintenance::{MaintenanceCommand, NotifyDecision, Stall, decide_notification, stalls},
    model::{Refusal, State, Timestamp},
    scheduler::Draft,
};

use crate::{
    hooks::HookTask,
    runtime::{ActorGroup, ActorName, Change, PlanContext, Planned, ReconcileKey, Watcher},
};

pub const NAME: ActorName = ActorName("notifier");

const LOOKS_PER_STUCK_AFTER: u32 = 20;

#[derive(Clone, Default)]
pub(crate) struct NotifyWatcher {
    /// Since when each has been seen as it is now. After a restart the count begins again, which only delays a report.
    unchanged_since: BTreeMap<Stall, Timestamp>,
}

impl Watcher for NotifyWatcher {
    const NAME: ActorName = NAME;
    const GROUP: ActorGroup = ActorGroup::Storage;
    /// Each look at what is stuck also looks at the outbox.
    const NEEDS_RESYNC: bool = false;

    fn keys_woken_by(state: &State, change: Change<'_>) -> Vec<ReconcileKey> {
        match change {
            Change::History => vec![ReconcileKey::Outbox],
            Change::TimeOfDay => Self::all_keys(state),
            _ => Vec::new(),
        }
    }

    fn all_keys(_: &State) -> Vec<ReconcileKey> {
        vec![ReconcileKey::Outbox, ReconcileKey::Stalls]
    }

    fn plan(
        &mut self,
        draft: &mut Draft<'_>,
        key: &ReconcileKey,
        context: &PlanContext<'_>,
    ) -> Result<Planned, Refusal> {
        if context.settings.maintenance.is_run_elsewhere {
            return Ok(Planned::nothing());
        }
        let Some(notify) = &context.settings.maintenance.notify else { return Ok(Planned::nothing()) };
        if draft.state.may_have_older_servers() {
            return Ok(Planned::nothing());
        }
        if *key == ReconcileKey::Stalls {
            let found = stalls(&draft.state, &context.settings.maintenance, draft.now);
            return Ok(self.plan_stalls(found, notify.stuck_after, draft.now));
        }
        Ok(match decide_notification(&draft.state, draft.now) {
            NotifyDecision::Wait { until } => Planned::wait_until(until),
            NotifyDecision::OpenOutbox => {
                Planned::submit_and_recheck(MaintenanceCommand::OpenOutbox, draft.now)
            }
            NotifyDecision::Send(_) => Planned::start(HookTask::Notify),
        })
    }
}

impl NotifyWatcher {
    fn plan_stalls(&mut self, found: Vec<Stall>, stuck_after: Duration, now: Timestamp) -> Planned {
        let with_its_time = |stall: Stall| (stall, self.unchanged_since.get(&stall).copied().unwrap_or(now));
        self.unchanged_since = found.into_iter().map(with_its_time).collect();
        let overdue = self.unchanged_since.iter().filter(|(_, since)| **since + stuck_after <= now);
        let stuck: Vec<Stall> = overdue.map(|(stall, _)| *stall).collect();
        Planned {
            command: (!stuck.is_empty()).then(|| MaintenanceCommand::ReportStuck(stuck).into()),
            follow_ups: vec![ReconcileKey::Outbox],
            ..Planned::wait_until(Some(now + stuck_after / LOOKS_PER_STUCK_AFTER))
        }
    }
}
