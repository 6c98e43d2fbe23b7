//! Calls by which the host of an attached engine says what is.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread,
};

use tokio::sync::oneshot;
use unmoor_actors::{Feed, FeedError, MAX_QUEUED_OBSERVATIONS, SyncTicket, panics::panic_text};
use unmoor_state::attached::{Inventory, InventoryError};

use super::Engine;
use crate::{
    api::{Error, ErrorKind, Execution, attach::Observation},
    store::no_thread,
};

const UNTIL_NEXT_SYNC: &str = "the engine takes no action until the next `Engine::sync`";

impl Engine {
    /// Tells an attached engine all that there is. Until then it takes no action. A sync by itself moves nothing.
    ///
    /// It takes its place among the observations when it is called, not when it is awaited: it replaces those before, and
    /// those after apply on top of it. So list and call under one lock, or use [`Self::sync_at`]. The listing is read on
    /// another thread. If it repeats an ID or passes a limit, the sync fails and the feed counts as broken.
    pub fn sync<I>(&self, everything: I) -> impl Future<Output = Result<(), Error>> + Send + use<I>
    where
        I: IntoIterator<Item = Observation> + Send + 'static,
    {
        self.sync_at(0, everything)
    }

    /// As [`Self::sync`], for a host whose [versions](Observation::version) all come from one counter, such as a Raft index.
    ///
    /// The listing holds every change up to `version`. Observations with a higher one are kept even if they came before
    /// this call, and the others are dropped even if they come after it.
    ///
    /// A `version` below that of the last sync fails with [`ErrorKind::Conflict`] and changes nothing, unless the feed
    /// has broken in between.
    pub fn sync_at<I>(
        &self,
        version: u64,
        everything: I,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<I>
    where
        I: IntoIterator<Item = Observation> + Send + 'static,
    {
        let reading = self.begin_sync(version, everything);
        let engine = self.clone();
        async move {
            let lost = |_| Error::new(ErrorKind::Internal, "the thread that reads the listing has ended");
            reading?.await.map_err(lost)??;
            engine.leading()?.store.flush_feed().await.map_err(Error::unsubmitted)
        }
    }

    /// Tells an attached engine of one change. It only queues the observation, so it is cheap and never waits.
    ///
    /// After an error the feed counts as broken, since the host has something that the engine cannot see.
    pub fn observe(&self, observation: impl Into<Observation>) -> Result<(), Error> {
        let feed = self.feed()?;
        let observation = observation.into().0;
        if let Err(problem) = observation.check() {
            feed.break_feed();
            return Err(Error::invalid(format!("{problem}; {UNTIL_NEXT_SYNC}")));
        }
        feed.observe(observation).map_err(feed_error)
    }

    /// Says that observations may have been lost, as when a watch is cut off. No action goes out until the next sync.
    pub fn feed_broken(&self) -> Result<(), Error> {
        self.feed()?.break_feed();
        Ok(())
    }

    fn feed(&self) -> Result<Arc<Feed>, Error> {
        let standalone = || {
            let message =
                "this engine is standalone and takes no observations; open it with `Builder::attach`";
            Error::new(ErrorKind::Conflict, message)
        };
        self.leading()?.store.feed().cloned().ok_or_else(standalone)
    }

    fn begin_sync(
        &self,
        version: u64,
        everything: impl IntoIterator<Item = Observation> + Send + 'static,
    ) -> Result<oneshot::Receiver<Result<(), Error>>, Error> {
        let feed = self.feed()?;
        let ticket = feed.begin_sync(version).map_err(feed_error)?;
        let (sender, outcome) = oneshot::channel();
        let read = {
            let feed = feed.clone();
            // The sync goes on even if its caller has stopped waiting.
            move || drop(sender.send(read_listing(&feed, ticket, version, everything)))
        };
        if matches!(self.shared.execution, Execution::Inline) {
            read();
        } else if let Err(error) = thread::Builder::new().name("unmoor-sync".into()).spawn(read) {
            feed.fail_sync(ticket);
            return Err(no_thread(error));
        }
        Ok(outcome)
    }
}

fn read_listing(
    feed: &Feed,
    ticket: SyncTicket,
    version: u64,
    everything: impl IntoIterator<Item = Observation>,
) -> Result<(), Error> {
    let read = || Inventory::from_listing(version, everything.into_iter().map(|observation| observation.0));
    let (kind, problem) = match catch_unwind(AssertUnwindSafe(read)) {
        Ok(Ok(listing)) => return feed.finish_sync(ticket, listing).map_err(feed_error),
        Ok(Err(error @ InventoryError::TooLarge)) => (ErrorKind::TooLarge, error.to_string()),
        Ok(Err(error)) => (ErrorKind::Invalid, error.to_string()),
        Err(payload) => (ErrorKind::Invalid, format!("the listing's iterator {}", panic_text(payload))),
    };
    feed.fail_sync(ticket);
    Err(Error::new(kind, format!("{problem}; {UNTIL_NEXT_SYNC}")))
}

fn feed_error(error: FeedError) -> Error {
    match error {
        FeedError::Overflow => Error::new(
            ErrorKind::Busy,
            format!("{MAX_QUEUED_OBSERVATIONS} observations are waiting already; {UNTIL_NEXT_SYNC}"),
        ),
        FeedError::OlderThan(latest) => Error::new(
            ErrorKind::Conflict,
            format!(
                "the listing is older than the last sync, of version {latest}, and is ignored; if your versions have started over, call `Engine::feed_broken` first"
            ),
        ),
        FeedError::Superseded => Error::new(
            ErrorKind::Conflict,
            "another sync began, or the feed broke, while this listing was being read; sync again if the feed broke",
        ),
    }
}
