//! The deadline notifier: one timer over every time at which a watcher wants to look at a key again.
//!
//! - **Woken by:** its timer, and a watcher that sets, moves or clears a deadline through `Planned::revisit_at`.
//! - **Sends:** the key of each deadline that is due, with a `Wake`, to the watcher that set it. It writes nothing.

use std::{sync::Arc, time::Duration};

use actix::{Actor, Context, Handler};
use unmoor_state::model::State;

use super::node_drain;
use crate::{
    runtime::{
        ActorGroup, ActorName, ActorSet, Change, DEADLINE_NOTIFIER, Probe, ReconcileKey, SupervisedActor,
        Wake,
    },
    time::Timer,
};

pub const NAME: ActorName = DEADLINE_NOTIFIER;

/// Timers stand still while the machine is suspended and the cluster's time does not, so they are this short.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);

pub(crate) struct DeadlineNotifier {
    actors: Arc<ActorSet>,
    timer: Timer,
}

impl SupervisedActor for DeadlineNotifier {
    const NAME: ActorName = NAME;
    const GROUP: ActorGroup = ActorGroup::Timing;

    fn new(actors: Arc<ActorSet>) -> Self {
        Self { actors, timer: Timer::default() }
    }

    fn keys_woken_by(_: &State, _: Change<'_>) -> Vec<ReconcileKey> {
        Vec::new()
    }
}

impl DeadlineNotifier {
    fn fire(&mut self, ctx: &mut Context<Self>) {
        let context = &self.actors.context;
        let now = context.clock.now();
        let drain_window = context.settings().drain.deadline_coalescing;
        let window_of = |owner| if owner == node_drain::NAME { drain_window } else { Duration::ZERO };
        let fired = self.actors.deadlines.take_due(now, window_of);
        for (owner, key) in fired.keys {
            self.actors.queue(owner).mark([key]);
        }
        context.statuses.update(NAME, |status| status.passes += 1);
        let sleep = fired.next_at.map(|at| at.since(now).min(LONGEST_SLEEP));
        self.timer.set(ctx, sleep, Self::fire);
    }
}

impl Actor for DeadlineNotifier {
    type Context = Context<Self>;
}

impl Handler<Wake> for DeadlineNotifier {
    type Result = ();

    fn handle(&mut self, _: Wake, ctx: &mut Context<Self>) {
        self.actors.queue(NAME).take_rescan();
        self.fire(ctx);
        self.actors.queue(NAME).finish_pass();
    }
}

impl Handler<Probe> for DeadlineNotifier {
    type Result = ();

    fn handle(&mut self, probe: Probe, ctx: &mut Context<Self>) {
        probe.answer(ctx);
    }
}
