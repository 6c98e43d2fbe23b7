//! The deadline notifier: one timer over every time at which an actor wants to look at a key again.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use actix::{Actor, Context, Handler};
use parking_lot::Mutex;
use unmoor_state::model::Timestamp;

use crate::{ActorKind, ActorSet, ReconcileKey, crew::Probe, inbox::Wake, timer::Timer};

/// Timers stand still while the machine is suspended and the cluster's time does not, so they are this short.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Queue {
    by_time: BTreeSet<(Timestamp, ReconcileKey)>,
    by_subject: BTreeMap<ReconcileKey, Timestamp>,
}

impl Queue {
    /// Times less than `window` after the first ring together, at the last of them.
    fn rings_at(&self, window: Duration) -> Option<Timestamp> {
        let (first, _) = self.by_time.first()?;
        self.by_time.iter().map(|(at, _)| *at).take_while(|at| *at < *first + window).last().or(Some(*first))
    }
}

/// At most one alarm for each owner and key. It outlives a restart of the notifier.
#[derive(Default)]
pub(crate) struct Alarms {
    queues: Mutex<BTreeMap<ActorKind, Queue>>,
}

impl Alarms {
    /// Sets, moves or clears an alarm. Returns whether that changed anything.
    fn set(&self, owner: ActorKind, subject: &ReconcileKey, at: Option<Timestamp>) -> bool {
        let mut queues = self.queues.lock();
        let queue = queues.entry(owner).or_default();
        let old = match at {
            Some(at) => queue.by_subject.insert(subject.clone(), at),
            None => queue.by_subject.remove(subject),
        };
        if let Some(old) = old {
            queue.by_time.remove(&(old, subject.clone()));
        }
        queue.by_time.extend(at.map(|at| (at, subject.clone())));
        old != at
    }

    /// Whether the owner is about to be told of this key.
    pub fn is_due(&self, owner: ActorKind, subject: &ReconcileKey, by: Timestamp) -> bool {
        let queues = self.queues.lock();
        queues.get(&owner).and_then(|queue| queue.by_subject.get(subject)).is_some_and(|at| *at <= by)
    }

    /// Removes the alarms that are due, and says when the next one is.
    fn take_due(
        &self,
        now: Timestamp,
        drain_window: Duration,
    ) -> (Vec<(ActorKind, ReconcileKey)>, Option<Timestamp>) {
        let (mut due, mut next) = (Vec::new(), Vec::new());
        for (owner, queue) in self.queues.lock().iter_mut() {
            let window = if *owner == ActorKind::DrainWatcher { drain_window } else { Duration::ZERO };
            if queue.rings_at(window).is_some_and(|at| at <= now) {
                while let Some((_, subject)) = queue.by_time.first().filter(|(at, _)| *at <= now).cloned() {
                    queue.by_time.pop_first();
                    queue.by_subject.remove(&subject);
                    due.push((*owner, subject));
                }
            }
            next.extend(queue.rings_at(window));
        }
        (due, next.into_iter().min())
    }
}

impl ActorSet {
    /// Has `owner` look at `subject` again at that time, or with `None` at no set time.
    pub(crate) fn set_alarm(&self, owner: ActorKind, subject: &ReconcileKey, at: Option<Timestamp>) {
        if self.alarms.set(owner, subject, at) {
            self.inbox(ActorKind::DeadlineNotifier).ask_rescan();
        }
    }
}

pub(crate) struct DeadlineNotifier {
    crew: Arc<ActorSet>,
    timer: Timer,
}

impl DeadlineNotifier {
    pub fn new(crew: Arc<ActorSet>) -> Self {
        Self { crew, timer: Timer::default() }
    }

    fn ring(&mut self, ctx: &mut Context<Self>) {
        let now = self.crew.context.clock.now();
        let (due, next) =
            self.crew.alarms.take_due(now, self.crew.context.settings().drain.deadline_coalescing);
        for (owner, subject) in due {
            self.crew.inbox(owner).mark([subject]);
        }
        self.crew.context.board.with(ActorKind::DeadlineNotifier, |status| status.passes += 1);
        self.timer.set(ctx, next.map(|at| at.since(now).min(LONGEST_SLEEP)), Self::ring);
    }
}

impl Actor for DeadlineNotifier {
    type Context = Context<Self>;
}

impl Handler<Wake> for DeadlineNotifier {
    type Result = ();

    fn handle(&mut self, _: Wake, ctx: &mut Context<Self>) {
        self.crew.inbox(ActorKind::DeadlineNotifier).take_rescan();

        self.ring(ctx);
        self.crew.inbox(ActorKind::DeadlineNotifier).finish_pass();
    }
}

impl Handler<Probe> for DeadlineNotifier {
    type Result = ();

    fn handle(&mut self, probe: Probe, ctx: &mut Context<Self>) {
        probe.answer(ctx);
    }
}

#[cfg(test)]
mod tests {
    use unmoor_state::model::IdSource;

    use super::*;

    /// When the alarms ring, in milliseconds, and how many ring then.
    fn batches(window_ms: u64, deadlines_ms: &[u64]) -> Vec<(u128, usize)> {
        let (window, alarms, mut ids) =
            (Duration::from_millis(window_ms), Alarms::default(), IdSource::new(0));
        for deadline in deadlines_ms {
            let node = ReconcileKey::Node(ids.fresh());
            alarms.set(ActorKind::DrainWatcher, &node, Some(Timestamp(1)));
            alarms.set(
                ActorKind::DrainWatcher,
                &node,
                Some(Timestamp::EPOCH + Duration::from_millis(*deadline)),
            );
        }
        let (mut rung, mut next) = (Vec::new(), alarms.take_due(Timestamp(1), window).1);
        while let Some(now) = next {
            let (due, later) = alarms.take_due(now, window);
            rung.push((now.since(Timestamp::EPOCH).as_millis(), due.len()));
            next = later;
        }
        rung
    }

    #[test]
    fn deadlines_ring_on_time_unless_asked_to_coalesce() {
        assert_eq!(batches(0, &[10, 5, 10]), [(5, 1), (10, 2)]);
        assert_eq!(batches(100, &[5, 10, 20, 100, 350, 360]), [(100, 4), (360, 2)]);
    }
}
