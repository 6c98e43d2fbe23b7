//! Who waits on which topic, so that a commit wakes only those who care.

use std::{pin::pin, sync::Arc};

use dashmap::DashMap;
use tokio::sync::Notify;
use unmoor_state::model::Topic;

#[derive(Default)]
pub(super) struct Watches {
    bells: DashMap<Topic, Arc<Notify>>,
}

/// Removes a topic's entry when its last waiter leaves, even one that is cancelled.
struct Cleanup<'a>(&'a Watches, &'a Topic);

impl Drop for Cleanup<'_> {
    fn drop(&mut self) {
        self.0.bells.remove_if(self.1, |_, bell| Arc::strong_count(bell) == 1);
    }
}

impl Watches {
    pub async fn until(&self, topic: &Topic, is_done: impl Fn() -> bool) {
        if is_done() {
            return;
        }
        // Declared before the bell, so that it runs after the bell is dropped.
        let _cleanup = Cleanup(self, topic);
        let bell = Arc::clone(&self.bells.entry(topic.clone()).or_default());
        loop {
            let mut rung = pin!(bell.notified());
            rung.as_mut().enable();
            if is_done() {
                return;
            }
            rung.await;
        }
    }

    pub fn wake(&self, topic: &Topic) {
        if let Some(bell) = self.bells.get(topic) {
            bell.notify_waiters();
        }
    }

    pub fn wake_all(&self) {
        // In order, so that a simulation repeats exactly.
        let mut topics: Vec<Topic> = self.bells.iter().map(|entry| entry.key().clone()).collect();
        topics.sort();
        topics.iter().for_each(|topic| self.wake(topic));
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, time::Duration};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_waiter_is_woken_only_by_its_topic_and_leaves_nothing_behind() {
        let (watches, checks) = (Watches::default(), Cell::new(0));
        let wait = watches.until(&Topic::Nodes, || checks.replace(checks.get() + 1) > 9);
        let wake = async {
            let before = checks.get();
            for (topic, expected) in [(Topic::Jobs, 0), (Topic::Nodes, 1)] {
                watches.wake(&topic);
                tokio::time::sleep(Duration::from_millis(1)).await;
                assert_eq!(checks.get() - before, expected);
            }
        };
        tokio::select! { biased; () = wait => unreachable!(), () = wake => {} }
        assert!(watches.bells.is_empty());
    }
}
