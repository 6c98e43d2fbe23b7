//! The way of the host's reports and listings to the engine.

use std::{sync::Arc, time::Duration};

use super::{Host, Step};
use crate::{
    api::{Error, attach::Observation},
    engine::Engine,
    sim::attached::{
        cluster::{Cluster, Fact},
        event::Event,
        scenario::FeedKind,
    },
};

/// The longest that a report takes if it is not late.
const LATENCY: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Feed {
    /// Changes are reported. Otherwise they are lost.
    is_connected: bool,
    /// Grows at each cut and each listing, and so makes void the steps of the connection before.
    connection: u64,
    /// When an ordered feed's last report arrives.
    last_arrival: Duration,
}

pub struct FeedStep {
    connection: u64,
    message: Message,
}

enum Message {
    Report { version: u64, fact: Fact },
    NoticeBreak { lasts: Duration },
    List,
    Sync { version: u64, listing: Arc<Cluster> },
}

impl Host {
    fn schedule_feed(&mut self, after: Duration, message: Message) {
        self.schedule(after, Step::Feed(FeedStep { connection: self.feed.connection, message }));
    }

    fn is_versioned(&self) -> bool {
        self.scenario.host.feed == FeedKind::Versioned
    }

    fn draw_report_delay(&mut self) -> Duration {
        let is_late = self.is_hit(self.scenario.host.faults.late_report);
        self.up_to(if is_late { self.scenario.host.report_delay } else { LATENCY })
    }

    pub(super) fn send_report(&mut self, fact: Fact) {
        if !self.feed.is_connected {
            return;
        }
        let version = self.version;
        let mut delay = self.draw_report_delay();
        if !self.is_versioned() {
            delay = delay.max(self.feed.last_arrival.saturating_sub(self.now()));
            self.feed.last_arrival = self.now() + delay;
        }
        if self.is_hit(self.scenario.host.faults.repeated_report) {
            let delay = self.up_to(self.scenario.host.report_delay);
            self.schedule_feed(delay, Message::Report { version, fact: fact.clone() });
        }
        self.schedule_feed(delay, Message::Report { version, fact });
    }

    pub fn disconnect_feed(&mut self) {
        self.feed.is_connected = false;
        self.feed.connection += 1;
    }

    /// The engine learns of a cut as late as it may learn of anything else.
    pub(super) fn break_feed(&mut self, lasts: Duration) {
        if self.feed.is_connected {
            self.disconnect_feed();
            let delay = self.draw_report_delay();
            self.schedule_feed(delay, Message::NoticeBreak { lasts });
        }
    }

    /// A listing although nothing is broken.
    pub(super) fn resync(&mut self) {
        if self.feed.is_connected {
            self.schedule_feed(Duration::ZERO, Message::List);
        }
    }

    pub fn connect_feed(&mut self) {
        let delay = self.draw_report_delay();
        self.schedule_feed(delay, Message::List);
    }

    pub fn deliver_feed(&mut self, engine: &Engine, step: FeedStep) {
        // A versioned report may outlive its connection, since the engine can tell that it is old.
        let is_versioned_report = self.is_versioned() && matches!(step.message, Message::Report { .. });
        if step.connection != self.feed.connection && !is_versioned_report {
            return;
        }
        if let Err(error) = self.deliver_message(engine, step.message) {
            self.record(Event::EngineFault(format!("it has refused the feed: {error}")));
        }
    }

    fn deliver_message(&mut self, engine: &Engine, message: Message) -> Result<(), Error> {
        match message {
            Message::Report { version, fact } => {
                let observation = fact.observation().version(self.version_to_tell(version));
                self.record(Event::Reported { version, fact });
                engine.observe(observation)?;
            }
            Message::NoticeBreak { lasts } => {
                self.record(Event::FeedBroken);
                let lasts = self.episode(lasts);
                self.schedule_feed(lasts, Message::List);
                engine.feed_broken()?;
            }
            Message::List => {
                self.feed =
                    Feed { is_connected: true, connection: self.feed.connection + 1, ..Feed::default() };
                let sync = Message::Sync { version: self.version, listing: Arc::new(self.cluster.clone()) };
                if !self.is_versioned() {
                    return self.deliver_message(engine, sync);
                }
                let delay = self.draw_report_delay();
                self.schedule_feed(delay, sync);
            }
            Message::Sync { version, listing } => {
                let mut everything: Vec<Observation> = listing.observations();
                everything.extend(self.groups.iter().map(|group| group.observation()));
                self.record(Event::Synced { version, listing });
                // A sync takes its place when it is called, so there is no need to wait for it.
                drop(engine.sync_at(self.version_to_tell(version), everything));
            }
        }
        Ok(())
    }

    fn version_to_tell(&self, version: u64) -> u64 {
        if self.is_versioned() { version } else { 0 }
    }
}
