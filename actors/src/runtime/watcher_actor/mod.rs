//! The actor around a watcher: wait for the rate limiter, take the dirty keys, plan, commit, set deadlines.

mod resync_passes;

use std::{cmp::Reverse, collections::BTreeSet, mem, sync::Arc, time::Duration};

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, WrapFuture};
use unmoor_state::{
    command::Command,
    model::{IdSource, JobKind, Outcome, State},
    scheduler::{Draft, FailedPlacements},
};

use super::{
    actor::{ActorGroup, ActorName, Probe, Wake},
    actor_set::ActorSet,
    actor_spec::SupervisedActor,
    change::Change,
    context::EngineContext,
    csi_tasks::start_csi_call,
    hook_tasks::start_hook_task,
    host_tasks::start_host_call,
    key::ReconcileKey,
    resync::Resync,
    status::SetAside,
    watcher::{PlanContext, Planned, Watcher},
};
use crate::{
    store::SubmitError,
    time::{RateLimiter, Timer},
};

/// How long keys wait after a commit that failed. A store that recovers wakes them sooner.
const STORE_RETRY: Duration = Duration::from_secs(1);

pub(crate) struct WatcherActor<W> {
    actors: Arc<ActorSet>,
    watcher: W,
    limiter: RateLimiter,
    failed_placements: FailedPlacements,
    resync: Resync,
    resync_timer: Timer,
}

#[derive(Default)]
struct Pass {
    planned: Vec<PlannedKey>,
    commands: Vec<Command>,
    follow_ups: Vec<ReconcileKey>,
}

/// A key that was planned in a pass.
struct PlannedKey {
    key: ReconcileKey,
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

/// Returns one outcome for each command.
async fn commit(context: Arc<EngineContext>, commands: Vec<Command>) -> Vec<Result<Outcome, SubmitError>> {
    if commands.is_empty() {
        tokio::task::yield_now().await;
        return Vec::new();
    }
    let count = commands.len();
    let timeout = context.settings().supervisor.commit_timeout();
    let error = match tokio::time::timeout(timeout, context.store.submit_all(commands)).await {
        Ok(Ok(outcomes)) => return outcomes,
        Ok(Err(error)) => error,
        Err(_) => SubmitError::Unavailable("a commit is taking too long".into()),
    };
    vec![Err(error); count]
}

/// System jobs get capacity first, then the other jobs by priority.
fn sort_by_precedence(keys: &mut [ReconcileKey], state: &State) {
    keys.sort_by_cached_key(|key| {
        let job = if let ReconcileKey::Job(job) = key { state.job(job) } else { None };
        Reverse(job.map(|job| (job.spec.kind == JobKind::System, job.spec.priority)))
    });
}

impl<W: Watcher> SupervisedActor for WatcherActor<W> {
    const NAME: ActorName = W::NAME;
    const GROUP: ActorGroup = W::GROUP;

    fn keys_woken_by(state: &State, change: Change<'_>) -> Vec<ReconcileKey> {
        W::keys_woken_by(state, change)
    }

    fn new(actors: Arc<ActorSet>) -> Self {
        let rate = &actors.context.settings().limiter;
        Self {
            limiter: RateLimiter::new(rate.period(), rate.burst),
            actors,
            watcher: W::default(),
            failed_placements: FailedPlacements::default(),
            resync: Resync::default(),
            resync_timer: Timer::default(),
        }
    }
}

impl<W: Watcher> WatcherActor<W> {
    fn pass(&mut self, ctx: &mut Context<Self>) {
        let context = self.actors.context.clone();
        if self.actors.is_retired() {
            return;
        }
        let rate = &context.settings().limiter;
        self.limiter.set_rate(rate.period(), rate.burst);
        if let Err(wait) = self.limiter.admit() {
            context.statuses.update(W::NAME, |status| status.limited += 1);
            ctx.run_later(wait, Self::pass);
            return;
        }
        let Pass { planned, commands, .. } = if self.actors.queue(W::NAME).is_idle() {
            self.continue_resync(ctx);
            Pass::default()
        } else {
            self.plan_dirty()
        };
        // Not `spawn`: the next plan must see this write, or it spends the budget twice.
        ctx.wait(commit(context, commands).into_actor(self).map(move |outcomes, this, _| {
            this.handle_outcomes(planned, outcomes);
            let queue = this.actors.queue(W::NAME);
            queue.finish_pass();
            if this.resync.has_unchecked_keys() {
                queue.wake();
            }
        }));
    }

    fn plan_dirty(&mut self) -> Pass {
        let actors = self.actors.clone();
        let context = &actors.context;
        let queue = actors.queue(W::NAME);
        if queue.take_rescan() {
            self.failed_placements = FailedPlacements::default();
            queue.mark(W::all_keys(&context.store.snapshot()));
        }
        let queued = queue.len();
        context.statuses.update(W::NAME, |status| {
            status.passes += 1;
            status.peak_queue = status.peak_queue.max(queued);
        });
        let dirty = queue.take(context.settings().limiter.keys_per_pass.get() as usize);
        let mut failed_placements = mem::take(&mut self.failed_placements);
        let planned = with_draft(context, &mut failed_placements, |draft| self.plan_keys(draft, dirty));
        self.failed_placements = failed_placements;
        planned
    }

    fn plan_keys(&mut self, draft: &mut Draft<'_>, dirty: Vec<ReconcileKey>) -> Pass {
        let mut pass = Pass::default();
        // Hints only name the keys that new capacity may help, which then compete for it in this same pass.
        let (hints, mut keys): (Vec<ReconcileKey>, Vec<ReconcileKey>) =
            dirty.into_iter().partition(|key| key.is_hint());
        if !hints.is_empty() {
            draft.failed_placements.room_may_have_appeared();
        }
        self.plan_while_there_is_time(draft, hints, &mut pass);
        keys.append(&mut pass.follow_ups);
        keys.extend(W::urgent_keys(&draft.state, draft.now));
        let mut seen = BTreeSet::new();
        keys.retain(|key| seen.insert(key.clone()));
        sort_by_precedence(&mut keys, &draft.state);
        self.plan_while_there_is_time(draft, keys, &mut pass);
        // After the keys that got no turn, so that one huge job cannot hold up the others of its priority.
        self.actors.queue(W::NAME).mark(mem::take(&mut pass.follow_ups));
        pass
    }

    /// The first key always gets its turn, however short a pass is. Those that get none stay dirty.
    fn plan_while_there_is_time(&mut self, draft: &mut Draft<'_>, keys: Vec<ReconcileKey>, pass: &mut Pass) {
        let actors = self.actors.clone();
        for (position, key) in keys.into_iter().enumerate() {
            if position > 0 && draft.is_full() {
                actors.queue(W::NAME).mark([key]);
                continue;
            }
            self.resync.was_planned(&key);
            let steps_left = draft.steps_left();
            let planned = self.plan_one(draft, &key);
            let took_steps = draft.steps_left() < steps_left;
            let Some(planned) = planned else {
                if took_steps {
                    // The draft holds steps that will never be committed.
                    draft.close();
                }
                continue;
            };
            actors.set_deadline(W::NAME, &key, planned.revisit_at);
            pass.follow_ups.extend(planned.follow_ups);
            for intent in planned.host_calls {
                start_host_call(&actors, W::NAME, intent);
            }
            for task in planned.hook_tasks {
                start_hook_task(&actors, W::NAME, &key, task);
            }
            if let Some(at) = planned.csi_call {
                start_csi_call(&actors, W::NAME, at);
            } else if planned.command.is_none() {
                actors.context.statuses.clear_failures(W::NAME, &key);
            }
            pass.planned.push(PlannedKey { key, has_command: planned.command.is_some(), took_steps });
            pass.commands.extend(planned.command);
        }
    }

    fn plan_one(&mut self, draft: &mut Draft<'_>, key: &ReconcileKey) -> Option<Planned> {
        let context = &self.actors.context;
        let skipped = context.statuses.update(W::NAME, |status| {
            let set_aside = status.set_aside.get(key);
            let skipped = set_aside.filter(|entry| entry.retry_at.is_none_or(|at| draft.now < at)).cloned();
            status.current_key = if skipped.is_some() { None } else { Some(key.clone()) };
            skipped
        });
        if let Some(SetAside { retry_at, .. }) = skipped {
            self.actors.set_deadline(W::NAME, key, retry_at);
            return None;
        }
        let plan_context = PlanContext {
            settings: &context.settings(),
            claim_rules: &|plugin| context.claim_rules(plugin),
            is_set_aside: &|actor, key| context.statuses.is_set_aside(actor, key),
            leader_since: context.hooks.leader_since(),
            is_dry_run: false,
        };
        let planned = key.span(W::NAME).in_scope(|| self.watcher.plan(draft, key, &plan_context));
        if self.actors.is_retired() {
            return None;
        }
        context.statuses.update(W::NAME, |status| status.current_key = None);
        match planned {
            Ok(planned) => Some(planned),
            Err(refusal) => {
                self.record_failure(key, &refusal.to_string());
                None
            }
        }
    }

    fn handle_outcomes(
        &mut self,
        planned_keys: Vec<PlannedKey>,
        outcomes: Vec<Result<Outcome, SubmitError>>,
    ) {
        let mut outcomes = outcomes.into_iter();
        // Once steps of the draft are not stored, every later key was planned on a state that never came about.
        let mut is_draft_void = false;
        for planned in planned_keys {
            if is_draft_void {
                self.actors.queue(W::NAME).mark([planned.key.clone()]);
            }
            if planned.has_command
                && let Some(outcome) = outcomes.next()
            {
                let is_stored = matches!(outcome, Ok(Outcome { stale_steps: 0, .. }));
                is_draft_void |= planned.took_steps && !is_stored;
                self.handle_outcome(planned.key, outcome);
            }
        }
        if is_draft_void {
            self.failed_placements.room_may_have_appeared();
        }
    }

    fn handle_outcome(&self, key: ReconcileKey, outcome: Result<Outcome, SubmitError>) {
        let context = &self.actors.context;
        match outcome {
            Ok(Outcome { stale_steps: 0, .. }) => context.statuses.clear_failures(W::NAME, &key),
            Ok(_) | Err(SubmitError::Refused(_)) => self.actors.queue(W::NAME).mark([key]),
            Err(SubmitError::Panicked(error)) => self.record_failure(&key, &error),
            Err(SubmitError::Busy | SubmitError::Unavailable(_)) => {
                self.actors.set_deadline(W::NAME, &key, Some(context.clock.now() + STORE_RETRY));
            }
        }
    }

    fn record_failure(&self, key: &ReconcileKey, error: &str) {
        let context = &self.actors.context;
        let now = context.clock.now();
        tracing::warn!(actor = %W::NAME, subject = %key, error, "planning failed");
        let pause = context
            .statuses
            .update(W::NAME, |status| status.record_failure(key, error, &context.settings().supervisor, now));
        self.actors.set_deadline(W::NAME, key, Some(now + pause));
    }
}

impl<W: Watcher> Actor for WatcherActor<W> {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        if W::NEEDS_RESYNC {
            self.schedule_resync(ctx);
        }
    }
}

impl<W: Watcher> Handler<Wake> for WatcherActor<W> {
    type Result = ();

    fn handle(&mut self, _: Wake, ctx: &mut Context<Self>) {
        self.pass(ctx);
    }
}

impl<W: Watcher> Handler<Probe> for WatcherActor<W> {
    type Result = ();

    fn handle(&mut self, probe: Probe, ctx: &mut Context<Self>) {
        probe.answer(ctx);
    }
}
