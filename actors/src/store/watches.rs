//! Who waits on which topic, so that a commit wakes only those who care.

use std::{pin::pin, sync::Arc};

use dashmap::DashMap;
use tokio::sync::Notify;
use unmoor_state::model::Topic;

#[derive(Default)]
pub(super) struct Watches {
    by_topic: DashMap<Topic, Arc<Notify>>,
}

/// Removes a topic's entry when its last waiter leaves, even one that is cancelled.
struct Cleanup<'a> {
    watches: &'a Watches,
    topic: &'a Topic,
}

impl Drop for Cleanup<'_> {
    fn drop(&mut self) {
        self.watches.by_topic.remove_if(self.topic, |_, notify| Arc::strong_count(notify) == 1);
    }
}

impl Watches {
    pub async fn until(&self, topic: &Topic, is_done: impl Fn() -> bool) {
        if is_done() {
            return;
        }
        // Declared before `notify`, so that it runs after `notify` is dropped.
        let _cleanup = Cleanup { watches: self, topic };
        let notify = Arc::clone(&self.by_topic.entry(topic.clone()).or_default());
        loop {
            let mut notified = pin!(notify.notified());
            notified.as_mut().enable();
            if is_done() {
                return;
            }
            notified.await;
        }
    }

    pub fn wake(&self, topic: &Topic) {
        if let Some(notify) = self.by_topic.get(topic) {
            notify.notify_waiters();
        }
    }

    pub fn wake_all(&self) {
        // In order, so that a simulation repeats exactly.
        let mut topics: Vec<Topic> = self.by_topic.iter().map(|entry| entry.key().clone()).collect();
        topics.sort();
        for topic in &topics {
            self.wake(topic);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, time::Duration};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_waiter_is_woken_only_by_its_topic_and_leaves_nothing_behind() {
        let watches = Watches::default();
        let checks = Cell::new(0);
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
        assert!(watches.by_topic.is_empty());
    }
}
