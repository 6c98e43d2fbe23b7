//! While a watcher is idle, plans its keys again without committing, to find work for which nothing woke it.

use actix::Context;
use unmoor_state::scheduler::{Draft, FailedPlacements};

use super::{WatcherActor, with_draft};
use crate::runtime::{ReconcileKey, Watcher, resync::CONFIRM_AFTER};

impl<W: Watcher> WatcherActor<W> {
    pub(super) fn schedule_resync(&mut self, ctx: &mut Context<Self>) {
        let interval = self.actors.context.settings().supervisor.resync_interval;
        self.resync_timer.set(ctx, Some(interval), |this, ctx| {
            this.resync.begin(W::all_keys(&this.actors.context.store.snapshot()));
            this.wake_for_resync(ctx);
        });
    }

    fn wake_for_resync(&mut self, ctx: &mut Context<Self>) {
        if self.resync.has_unchecked_keys() {
            self.actors.queue(W::NAME).wake();
        } else {
            self.schedule_resync(ctx);
        }
    }

    /// Checks as many keys as fit into a pass.
    pub(super) fn continue_resync(&mut self, ctx: &mut Context<Self>) {
        if !self.resync.has_unchecked_keys() {
            return;
        }
        let context = self.actors.context.clone();
        let mut failed_placements = FailedPlacements::default();
        with_draft(&context, &mut failed_placements, |draft| self.check_keys(draft));
        if self.resync.has_unchecked_keys() {
            return;
        }
        if !self.resync.needs_second_look() {
            return self.schedule_resync(ctx);
        }
        self.resync_timer.set(ctx, Some(CONFIRM_AFTER), |this, ctx| {
            this.resync.confirm();
            this.wake_for_resync(ctx);
        });
    }

    fn check_keys(&mut self, draft: &mut Draft<'_>) {
        let actors = self.actors.clone();
        // The plans are thrown away, so the watcher must not remember them.
        let watcher = self.watcher.clone();
        while let Some(key) = self.resync.next_key() {
            let steps_left = draft.steps_left();
            if self.has_unnoticed_work(draft, &key) && self.resync.needs_work(&key) {
                tracing::error!(actor = %W::NAME, subject = %key, "the resync found a missed wake-up; please report this");
                actors.context.statuses.update(W::NAME, |status| status.resync_found += 1);
                actors.queue(W::NAME).mark([key]);
            }
            if draft.is_full() || draft.steps_left() < steps_left {
                break;
            }
        }
        self.watcher = watcher;
    }

    fn has_unnoticed_work(&mut self, draft: &mut Draft<'_>, key: &ReconcileKey) -> bool {
        let actors = self.actors.clone();
        let soon = draft.now + CONFIRM_AFTER;
        if actors.context.store.write_error().is_some() || actors.deadlines.is_due(W::NAME, key, soon) {
            return false;
        }
        let Some(planned) = self.plan_one(draft, key) else { return false };
        planned.command.is_some()
            || planned.csi_call.is_some_and(|at| !actors.csi_tasks.is_in_flight(&at))
            || planned.host_calls.iter().any(|intent| !actors.host_tasks.is_in_flight(intent))
            || planned.hook_tasks.iter().any(|task| !actors.hook_tasks.is_in_flight(*task))
    }
}
