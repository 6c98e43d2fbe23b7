//! The shell of a watcher: wait for the limiter, take the dirty keys, plan, commit, re-arm.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, WrapFuture};
use unmoor_state::{Command, IdSource, Outcome, State, plan::Draft};

use super::{Planned, Watcher};
use crate::{Crew, Subject, SubmitError, crew::Probe, inbox::Wake, limiter::Limiter};

/// How long keys wait after a commit that failed. A store that recovers wakes them sooner.
const STORE_RETRY: Duration = Duration::from_secs(1);

pub(crate) struct Worker<W> {
    crew: Arc<Crew>,
    watcher: W,
    limiter: Limiter,
}

impl<W: Watcher> Worker<W> {
    pub fn new(crew: Arc<Crew>) -> Self {
        let rate = &crew.hub.settings().limiter;
        let limiter = Limiter::new(rate.period(), rate.burst);
        Self { crew, watcher: W::default(), limiter }
    }

    fn pass(&mut self, ctx: &mut Context<Self>) {
        let hub = self.crew.hub.clone();
        if self.crew.is_dismissed() {
            return;
        }
        let rate = &hub.settings().limiter;
        if let Err(wait) = self.limiter.retune(rate.period(), rate.burst).admit() {
            hub.board.with(W::ROLE, |status| status.limited += 1);
            ctx.run_later(wait, Self::pass);
            return;
        }
        let (subjects, commands): (Vec<Subject>, Vec<Command>) = self.plan_dirty().into_iter().unzip();
        let commit = async move {
            if commands.is_empty() {
                tokio::task::yield_now().await;
                return Ok(Vec::new());
            }
            let outcomes = tokio::time::timeout(
                hub.settings().supervisor.commit_timeout(),
                hub.store.submit_all(commands),
            );
            outcomes
                .await
                .unwrap_or_else(|_| Err(SubmitError::Unavailable("a commit is taking too long".into())))
        };
        // Not `spawn`: the next plan must see this write, or it spends the budget twice.
        ctx.wait(commit.into_actor(self).map(move |outcomes, this, _| {
            let outcomes = outcomes.unwrap_or_else(|error| vec![Err(error); subjects.len()]);
            subjects
                .into_iter()
                .zip(outcomes)
                .for_each(|(subject, outcome)| this.follow_up(subject, outcome));
            this.crew.inbox(W::ROLE).finish_pass();
        }));
    }

    fn plan_dirty(&mut self) -> Vec<(Subject, Command)> {
        let crew = self.crew.clone();
        let (hub, inbox) = (&crew.hub, crew.inbox(W::ROLE));
        if inbox.take_rescan() {
            inbox.mark(W::share(&hub.store.snapshot()));
        }
        let queued = inbox.len();
        hub.board.with(W::ROLE, |status| {
            (status.passes, status.peak_queue) = (status.passes + 1, status.peak_queue.max(queued))
        });
        let mut subjects = inbox.take(hub.settings().limiter.keys_per_pass.get() as usize);
        let state = State::clone(&hub.store.snapshot());
        // Jobs of higher priority get the room first.
        subjects.sort_by_cached_key(|subject| match subject {
            Subject::Job(job) => Reverse(state.job(job).map(|job| job.spec.priority)),
            _ => Reverse(None),
        });

        let mut ids: IdSource = hub.ids.lock().fork();
        let max_steps = hub.settings().limiter.changes_per_pass.get() as usize;
        let mut draft = Draft::new(state, hub.clock.now(), &mut ids, &*hub.placer, max_steps);
        let (mut commands, mut later) = (Vec::new(), Vec::new());
        for subject in subjects {
            if draft.is_full() {
                inbox.mark([subject]);
            } else if let Some(Planned { command, revisit_at, follow_ups, courier }) =
                self.plan_one(&mut draft, &subject)
            {
                crew.set_alarm(W::ROLE, &subject, revisit_at);
                later.extend(follow_ups);
                courier.into_iter().for_each(|at| crew.send_courier(at));
                match command {
                    Some(command) => commands.push((subject, command)),
                    None => hub.board.with(W::ROLE, |status| status.acquit(&subject)),
                }
            }
        }
        // After the keys that got no turn, so that one huge job cannot hold up the others.
        inbox.mark(later);
        commands
    }

    fn plan_one(&mut self, draft: &mut Draft<'_>, subject: &Subject) -> Option<Planned> {
        let hub = &self.crew.hub;
        let skip_until = hub.board.with(W::ROLE, |status| {
            let set_aside = status.set_aside.get(subject).map(|entry| entry.retry_at);
            let skip_until = set_aside.filter(|retry_at| retry_at.is_none_or(|at| draft.now < at));
            status.current = skip_until.is_none().then(|| subject.clone());
            skip_until
        });
        if let Some(retry_at) = skip_until {
            self.crew.set_alarm(W::ROLE, subject, retry_at);
            return None;
        }
        let planned = subject.span(W::ROLE).in_scope(|| self.watcher.plan(draft, subject, hub));
        if self.crew.is_dismissed() {
            return None;
        }
        hub.board.with(W::ROLE, |status| status.current = None);
        planned.inspect_err(|refusal| self.blame(subject, &refusal.to_string())).ok()
    }

    fn follow_up(&self, subject: Subject, outcome: Result<Outcome, SubmitError>) {
        let hub = &self.crew.hub;
        match outcome {
            Ok(Outcome { stale_steps: 0, .. }) => hub.board.with(W::ROLE, |status| status.acquit(&subject)),
            Ok(_) | Err(SubmitError::Refused(_)) => self.crew.inbox(W::ROLE).mark([subject]),
            Err(SubmitError::Panicked(error)) => self.blame(&subject, &error),
            Err(SubmitError::Busy | SubmitError::Unavailable(_)) => {
                self.crew.set_alarm(W::ROLE, &subject, Some(hub.clock.now() + STORE_RETRY));
            }
        }
    }

    fn blame(&self, subject: &Subject, error: &str) {
        let (hub, now) = (&self.crew.hub, self.crew.hub.clock.now());
        tracing::warn!(actor = %W::ROLE, %subject, error, "planning failed");
        let pause =
            hub.board.with(W::ROLE, |status| status.blame(subject, error, &hub.settings().supervisor, now));
        self.crew.set_alarm(W::ROLE, subject, Some(now + pause));
    }
}

impl<W: Watcher> Actor for Worker<W> {
    type Context = Context<Self>;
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
