//! The shell of a watcher: wait for the limiter, take the dirty keys, plan, commit, re-arm.

use std::{cmp::Reverse, collections::BTreeSet, mem, sync::Arc, time::Duration};

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, WrapFuture};
use unmoor_state::{
    command::Command,
    model::{IdSource, JobKind, Outcome, State},
    scheduler::{Draft, FailedPlacements},
};

use super::{
    Planned, Watcher,
    resync::{CONFIRM_AFTER, Resync},
};
use crate::{
    ActorSet, EngineContext, ReconcileKey, SubmitError, crew::Probe, inbox::Wake, limiter::Limiter,
    timer::Timer,
};

/// How long keys wait after a commit that failed. A store that recovers wakes them sooner.
const STORE_RETRY: Duration = Duration::from_secs(1);

pub(crate) struct Worker<W> {
    crew: Arc<ActorSet>,
    watcher: W,
    limiter: Limiter,
    failed_placements: FailedPlacements,
    resync: Resync,
    resync_timer: Timer,
}

#[derive(Default)]
struct Pass {
    keys: Vec<PlannedKey>,
    commands: Vec<Command>,
    follow_ups: Vec<ReconcileKey>,
}

/// A key that was planned in a pass.
struct PlannedKey {
    subject: ReconcileKey,
    has_command: bool,
    /// It took steps in the draft, which the later keys of the pass have counted on.
    took_steps: bool,
}

/// Runs `plan` on a draft of the latest state, with the limits of one pass.
fn with_draft<T>(
    context: &EngineContext,
    failed: &mut FailedPlacements,
    plan: impl FnOnce(&mut Draft<'_>) -> T,
) -> T {
    let limits = &context.settings().limiter;
    let began = context.clock.source.monotonic();
    let elapsed = || context.clock.source.monotonic().saturating_sub(began);
    let mut ids: IdSource = context.ids.lock().fork();
    let state = State::clone(&context.store.snapshot());
    let max_steps = limits.changes_per_pass.get() as usize;
    let mut draft = Draft::new(state, context.clock.now(), &mut ids, &*context.placer, max_steps)
        .with_time_limit(limits.pass_time, &elapsed);
    draft.failed_placements = mem::take(failed);
    let result = plan(&mut draft);
    *failed = draft.failed_placements;
    result
}

/// System jobs get the room first, then the other jobs by priority.
fn sort_by_precedence(subjects: &mut [ReconcileKey], state: &State) {
    subjects.sort_by_cached_key(|subject| {
        let job = if let ReconcileKey::Job(job) = subject { state.job(job) } else { None };
        Reverse(job.map(|job| (job.spec.kind == JobKind::System, job.spec.priority)))
    });
}

impl<W: Watcher> Worker<W> {
    pub fn new(crew: Arc<ActorSet>) -> Self {
        let rate = &crew.context.settings().limiter;
        Self {
            limiter: Limiter::new(rate.period(), rate.burst),
            crew,
            watcher: W::default(),
            failed_placements: FailedPlacements::default(),
            resync: Resync::default(),
            resync_timer: Timer::default(),
        }
    }

    fn pass(&mut self, ctx: &mut Context<Self>) {
        let context = self.crew.context.clone();
        if self.crew.is_dismissed() {
            return;
        }
        let rate = &context.settings().limiter;
        if let Err(wait) = self.limiter.retune(rate.period(), rate.burst).admit() {
            context.board.with(W::ROLE, |status| status.limited += 1);
            ctx.run_later(wait, Self::pass);
            return;
        }
        let Pass { keys, commands, .. } = if self.crew.inbox(W::ROLE).is_idle() {
            self.continue_resync(ctx);
            Pass::default()
        } else {
            self.plan_dirty()
        };
        let commit = async move {
            if commands.is_empty() {
                tokio::task::yield_now().await;
                return Vec::new();
            }
            let count = commands.len();
            let timeout = context.settings().supervisor.commit_timeout();
            tokio::time::timeout(timeout, context.store.submit_all(commands))
                .await
                .unwrap_or_else(|_| Err(SubmitError::Unavailable("a commit is taking too long".into())))
                .unwrap_or_else(|error| vec![Err(error); count])
        };
        // Not `spawn`: the next plan must see this write, or it spends the budget twice.
        ctx.wait(commit.into_actor(self).map(move |outcomes, this, _| {
            this.follow_up_all(keys, outcomes);
            let inbox = this.crew.inbox(W::ROLE);
            inbox.finish_pass();
            if this.resync.has_unchecked_keys() {
                inbox.wake();
            }
        }));
    }

    fn plan_dirty(&mut self) -> Pass {
        let crew = self.crew.clone();
        let context = &crew.context;
        let inbox = crew.inbox(W::ROLE);
        if inbox.take_rescan() {
            self.failed_placements = FailedPlacements::default();
            inbox.mark(W::share(&context.store.snapshot()));
        }
        let queued = inbox.len();
        context.board.with(W::ROLE, |status| {
            status.passes += 1;
            status.peak_queue = status.peak_queue.max(queued);
        });
        let dirty = inbox.take(context.settings().limiter.keys_per_pass.get() as usize);
        let mut failed_placements = mem::take(&mut self.failed_placements);
        let planned = with_draft(context, &mut failed_placements, |draft| self.plan_keys(draft, dirty));
        self.failed_placements = failed_placements;
        planned
    }

    fn plan_keys(&mut self, draft: &mut Draft<'_>, dirty: Vec<ReconcileKey>) -> Pass {
        let mut pass = Pass::default();
        // These only name the keys that new room may help, which then compete for it in this same pass.
        let (hints, mut subjects): (Vec<ReconcileKey>, Vec<ReconcileKey>) = dirty
            .into_iter()
            .partition(|subject| matches!(subject, ReconcileKey::Room(_) | ReconcileKey::Storage));
        if !hints.is_empty() {
            draft.failed_placements.room_may_have_appeared();
        }
        self.plan_while_there_is_time(draft, hints, &mut pass);
        subjects.append(&mut pass.follow_ups);
        subjects.extend(W::urgent_keys(&draft.state, draft.now));
        let mut seen = BTreeSet::new();
        subjects.retain(|subject| seen.insert(subject.clone()));
        sort_by_precedence(&mut subjects, &draft.state);
        self.plan_while_there_is_time(draft, subjects, &mut pass);
        // After the keys that got no turn, so that one huge job cannot hold up the others of its priority.
        self.crew.inbox(W::ROLE).mark(mem::take(&mut pass.follow_ups));
        pass
    }

    /// The first key always gets its turn, however short a pass is. Those that get none stay dirty.
    fn plan_while_there_is_time(
        &mut self,
        draft: &mut Draft<'_>,
        subjects: Vec<ReconcileKey>,
        pass: &mut Pass,
    ) {
        let crew = self.crew.clone();
        for (position, subject) in subjects.into_iter().enumerate() {
            if position > 0 && draft.is_full() {
                crew.inbox(W::ROLE).mark([subject]);
                continue;
            }
            self.resync.was_planned(&subject);
            let steps_left = draft.steps_left();
            let planned = self.plan_one(draft, &subject);
            let took_steps = draft.steps_left() < steps_left;
            let Some(planned) = planned else {
                if took_steps {
                    // The draft holds steps that will never be committed.
                    draft.close();
                }
                continue;
            };
            crew.set_alarm(W::ROLE, &subject, planned.revisit_at);
            pass.follow_ups.extend(planned.follow_ups);
            if let Some(at) = planned.courier {
                crew.send_courier(at);
            } else if planned.command.is_none() {
                crew.context.board.with(W::ROLE, |status| status.acquit(&subject));
            }
            pass.keys.push(PlannedKey { subject, has_command: planned.command.is_some(), took_steps });
            pass.commands.extend(planned.command);
        }
    }

    fn plan_one(&mut self, draft: &mut Draft<'_>, subject: &ReconcileKey) -> Option<Planned> {
        let context = &self.crew.context;
        let skip_until = context.board.with(W::ROLE, |status| {
            let set_aside = status.set_aside.get(subject).map(|entry| entry.retry_at);
            let skip_until = set_aside.filter(|retry_at| retry_at.is_none_or(|at| draft.now < at));
            status.current = skip_until.is_none().then(|| subject.clone());
            skip_until
        });
        if let Some(retry_at) = skip_until {
            self.crew.set_alarm(W::ROLE, subject, retry_at);
            return None;
        }
        let planned = subject.span(W::ROLE).in_scope(|| self.watcher.plan(draft, subject, context));
        if self.crew.is_dismissed() {
            return None;
        }
        context.board.with(W::ROLE, |status| status.current = None);
        planned.inspect_err(|refusal| self.blame(subject, &refusal.to_string())).ok()
    }

    fn follow_up_all(&mut self, keys: Vec<PlannedKey>, outcomes: Vec<Result<Outcome, SubmitError>>) {
        let mut outcomes = outcomes.into_iter();
        // Once steps of the draft are not stored, every later key was planned on a state that never came about.
        let mut is_draft_void = false;
        for key in keys {
            if is_draft_void {
                self.crew.inbox(W::ROLE).mark([key.subject.clone()]);
            }
            if key.has_command
                && let Some(outcome) = outcomes.next()
            {
                let is_stored = matches!(outcome, Ok(Outcome { stale_steps: 0, .. }));
                is_draft_void |= key.took_steps && !is_stored;
                self.follow_up(key.subject, outcome);
            }
        }
        if is_draft_void {
            self.failed_placements.room_may_have_appeared();
        }
    }

    fn follow_up(&self, subject: ReconcileKey, outcome: Result<Outcome, SubmitError>) {
        let context = &self.crew.context;
        match outcome {
            Ok(Outcome { stale_steps: 0, .. }) => {
                context.board.with(W::ROLE, |status| status.acquit(&subject))
            }
            Ok(_) | Err(SubmitError::Refused(_)) => self.crew.inbox(W::ROLE).mark([subject]),
            Err(SubmitError::Panicked(error)) => self.blame(&subject, &error),
            Err(SubmitError::Busy | SubmitError::Unavailable(_)) => {
                self.crew.set_alarm(W::ROLE, &subject, Some(context.clock.now() + STORE_RETRY));
            }
        }
    }

    fn blame(&self, subject: &ReconcileKey, error: &str) {
        let (context, now) = (&self.crew.context, self.crew.context.clock.now());
        tracing::warn!(actor = %W::ROLE, %subject, error, "planning failed");
        let pause = context
            .board
            .with(W::ROLE, |status| status.blame(subject, error, &context.settings().supervisor, now));
        self.crew.set_alarm(W::ROLE, subject, Some(now + pause));
    }
}

impl<W: Watcher> Worker<W> {
    fn schedule_resync(&mut self, ctx: &mut Context<Self>) {
        let interval = self.crew.context.settings().supervisor.resync_interval;
        self.resync_timer.set(ctx, Some(interval), |this, ctx| {
            this.resync.begin(W::share(&this.crew.context.store.snapshot()));
            this.wake_for_resync(ctx);
        });
    }

    fn wake_for_resync(&mut self, ctx: &mut Context<Self>) {
        if self.resync.has_unchecked_keys() {
            self.crew.inbox(W::ROLE).wake();
        } else {
            self.schedule_resync(ctx);
        }
    }

    /// Checks as many keys as fit into a pass.
    fn continue_resync(&mut self, ctx: &mut Context<Self>) {
        if !self.resync.has_unchecked_keys() {
            return;
        }
        let context = self.crew.context.clone();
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
        let crew = self.crew.clone();
        // The plans are thrown away, so the watcher must not remember them.
        let watcher = self.watcher.clone();
        while let Some(subject) = self.resync.next_key() {
            let steps_left = draft.steps_left();
            if self.has_unnoticed_work(draft, &subject) && self.resync.needs_work(&subject) {
                tracing::error!(actor = %W::ROLE, %subject, "the resync found a missed wake-up; please report this");
                crew.context.board.with(W::ROLE, |status| status.resync_found += 1);
                crew.inbox(W::ROLE).mark([subject]);
            }
            if draft.is_full() || draft.steps_left() < steps_left {
                break;
            }
        }
        self.watcher = watcher;
    }

    fn has_unnoticed_work(&mut self, draft: &mut Draft<'_>, subject: &ReconcileKey) -> bool {
        let crew = self.crew.clone();
        let soon = draft.now + CONFIRM_AFTER;
        if crew.context.store.fault().is_some() || crew.alarms.is_due(W::ROLE, subject, soon) {
            return false;
        }
        let Some(planned) = self.plan_one(draft, subject) else { return false };
        planned.command.is_some() || planned.courier.is_some_and(|at| !crew.couriers.is_out(&at))
    }
}

impl<W: Watcher> Actor for Worker<W> {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        if W::IS_WOKEN_BY_CHANGES {
            self.schedule_resync(ctx);
        }
    }
}

impl<W: Watcher> Handler<Wake> for Worker<W> {
    type Result = ();

    fn handle(&mut self, _: Wake, ctx: &mut Context<Self>) {
        self.pass(ctx);
    }
}

impl<W: Watcher> Handler<Probe> for Worker<W> {
    type Result = ();

    fn handle(&mut self, probe: Probe, ctx: &mut Context<Self>) {
        probe.answer(ctx);
    }
}
