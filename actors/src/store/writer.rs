//! The single writer: applies what is waiting, commits it as one transaction, then publishes it.

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use crossbeam_channel::{Receiver, RecvTimeoutError};
use unmoor_state::{
    attached::stored_writes,
    command::{Command, apply},
    liveness::NodeCommand,
    model::{Changes, ClockOffset, IdSource, Index, Key, Outcome, Record, Refusal, Stamp, State, Timestamp},
};

use super::{
    Backend, BackendError, Feed, Message, Outcomes, Queued, Request, Shared, Store, SubmitError,
    writer_status::{Takeover, WriterStatus},
};
use crate::{panics::panic_text, time::Clock};

/// The most requests in one commit.
const MAX_GROUP_SIZE: usize = 4096;
/// How often a failed back end is tried again. Writes in between are refused at once.
const RECOVERY_INTERVAL: Duration = Duration::from_millis(250);

pub struct Writer {
    shared: Arc<Shared>,
    status: Arc<WriterStatus>,
    queue: Receiver<Queued>,
    backend: Box<dyn Backend>,
    clock: Arc<dyn Clock>,
    ids: IdSource,
}

impl Writer {
    /// Loads the back end. At most `queue_size` requests can wait for the writer.
    pub fn open(
        mut backend: Box<dyn Backend>,
        clock: Arc<dyn Clock>,
        ids: IdSource,
        queue_size: usize,
    ) -> Result<(Self, Store), BackendError> {
        let (index, records) = backend.load()?;
        Ok(Self::with_shared(Shared::new(State::load(index, records)), backend, clock, ids, queue_size))
    }

    pub(super) fn with_shared(
        shared: Arc<Shared>,
        backend: Box<dyn Backend>,
        clock: Arc<dyn Clock>,
        ids: IdSource,
        queue_size: usize,
    ) -> (Self, Store) {
        let (sender, queue) = crossbeam_channel::bounded(queue_size);
        let status = Arc::<WriterStatus>::default();
        let store = Store { shared: shared.clone(), queue: sender, writer: status.clone() };
        let writer = Self { shared, status, queue, backend, clock, ids };
        writer.set_clock(writer.shared.snapshot.load().time_at(writer.clock.time_of_day()));
        (writer, store)
    }

    fn set_clock(&self, now: Timestamp) {
        *self.status.clock_origin.lock() = Some(now - self.clock.monotonic());
    }

    fn now(&self) -> Timestamp {
        self.status.clock_origin.lock().unwrap_or_default() + self.clock.monotonic()
    }

    /// Applies and commits one command before the writer serves anyone else.
    pub fn apply_now(&mut self, command: &Command) -> Result<(), SubmitError> {
        self.step(&[command])?.into_iter().try_for_each(|outcome| outcome.map(drop))
    }

    /// Serves until the store is closed. It blocks, so it needs a thread of its own.
    pub fn run(mut self) {
        let mut retry_at = std::time::Instant::now();
        loop {
            let first = if self.is_faulty() {
                self.queue.recv_deadline(retry_at)
            } else {
                self.queue.recv().map_err(RecvTimeoutError::from)
            };
            self.status.begin_step();
            let now = std::time::Instant::now();
            if self.is_faulty() && retry_at <= now {
                self.recover();
                retry_at = now + RECOVERY_INTERVAL.max(now.elapsed() * 2);
            }
            let is_abandoned = matches!(first, Err(RecvTimeoutError::Disconnected));
            self.finish_step(first.ok());
            if is_abandoned || self.is_closed() {
                return;
            }
        }
    }

    /// The same as a task, for a paused clock, which would jump ahead while another thread works.
    /// `before_commit` stands for the time that a commit takes.
    pub async fn run_as_task(mut self, mut before_commit: impl AsyncFnMut()) {
        while !self.is_closed() {
            if self.is_faulty() {
                tokio::time::sleep(RECOVERY_INTERVAL).await;
                self.recover();
            } else if self.queue.is_empty() {
                self.shared.notify_writer.notified().await;
                continue;
            }
            self.status.begin_step();
            before_commit().await;
            self.finish_step(None);
        }
    }

    fn is_closed(&self) -> bool {
        self.status.is_closing.load(SeqCst) && self.queue.is_empty()
    }

    /// Serves what is waiting. A panic counts as a failed commit, after which the state is read again.
    fn finish_step(&mut self, first: Option<Queued>) {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| self.serve(first))) {
            let fault = format!("the writer {}", panic_text(payload));
            tracing::error!("{fault}; writes are refused until it has read the store again");
            self.status.requeue_takeover(Some(Takeover::NewLeader));
            self.shared.fault.store(Some(Arc::new(fault)));
        }
        if self.status.end_step() {
            tracing::info!("the store answers again");
            // The actors' commands were refused meanwhile.
            if let Some(listener) = self.shared.listener() {
                listener.reloaded();
            }
        }
    }

    fn is_faulty(&self) -> bool {
        self.shared.fault.load().is_some()
    }

    /// Takes all that is waiting as one group.
    fn serve(&mut self, first: Option<Queued>) {
        let mut requests = Vec::new();
        let mut restores = Vec::new();
        for Queued { message, stalls } in first.into_iter().chain(self.queue.try_iter()).take(MAX_GROUP_SIZE)
        {
            let was_refused = stalls != self.status.stalls.load(SeqCst);
            if was_refused {
                continue;
            }
            match message {
                Message::Write(request) => requests.push(request),
                Message::Restore(index, records, reply) => restores.push((index, records, reply)),
                Message::Wake => {}
            }
        }
        let commands: Vec<&Command> = requests.iter().flat_map(|request| &request.commands).collect();
        let mut outcomes = self.step(&commands).map(Vec::into_iter);
        for Request { commands, reply } in requests {
            let own = outcomes
                .as_mut()
                .map(|all| all.take(commands.len()).collect())
                .map_err(|error| error.clone());
            // A caller that has gone away needs no answer.
            let _ = reply.send(own);
        }
        for (index, records, reply) in restores {
            let _ = reply.send(self.restore(index, records));
        }
    }

    fn restore(&mut self, index: Index, records: Vec<Record>) -> Result<Index, SubmitError> {
        self.check_fault()?;
        let old = self.shared.snapshot.load_full();
        if old.is_attached() || records.iter().any(|record| matches!(record, Record::HostFeed(_))) {
            let why =
                "snapshots are for standalone mode, and this engine or that snapshot is of attached mode";
            return Err(Refusal::Conflict(why.into()).into());
        }
        let mut state = old.restored(index, records);
        if state.cluster_id().is_some() {
            Command::Node(NodeCommand::SetClockOffset(state.clock_offset()))
                .check_known_to(&self.shared.peers.load())?;
        }
        // The saved timestamps go with the saved clock offset.
        let now = state.time_at(self.clock.time_of_day());
        for command in self.takeover_commands(Takeover::NewLeader, &state, now) {
            if command.check_known_to(&self.shared.peers.load()).is_ok() {
                apply(&mut state, &command, Stamp { now, ids: self.ids.fork() }, &mut Changes::default())?;
            }
        }
        let began = self.clock.monotonic();
        let gone = old.records().map(|record| record.key()).filter(|key| state.record(key).is_none());
        let writes: Vec<_> = gone
            .map(|key| (key, None))
            .chain(state.records().map(|record| (record.key(), Some(record))))
            .collect();
        let index = state.index();
        self.commit(index, &writes)?;
        self.set_clock(now + self.clock.monotonic().saturating_sub(began));
        self.shared.publish_reloaded(state);
        Ok(index)
    }

    fn takeover_commands(&self, takeover: Takeover, state: &State, now: Timestamp) -> Vec<Command> {
        let mut commands = self.status.commands_of(takeover);
        if takeover == Takeover::NewLeader && state.cluster_id().is_none() {
            commands.push(Command::Node(NodeCommand::SetClockOffset(ClockOffset::between(
                now,
                self.clock.time_of_day(),
            ))));
        }
        commands
    }

    fn check_fault(&self) -> Result<(), SubmitError> {
        match self.shared.fault.load().as_deref() {
            Some(fault) => Err(SubmitError::Unavailable(fault.clone())),
            None => Ok(()),
        }
    }

    fn commit(&mut self, index: Index, writes: &[(Key, Option<Record>)]) -> Result<(), SubmitError> {
        let began = std::time::Instant::now();
        let outcome = catch_backend_panic(|| self.backend.commit(index, writes));
        self.shared.journal.time(began.elapsed());
        outcome.map_err(|error| {
            tracing::error!(%error, "a commit failed; writes are refused until the store recovers");
            self.shared.fault.store(Some(Arc::new(error.0.clone())));
            SubmitError::Unavailable(error.0)
        })
    }

    /// Applies the commands, commits their changes together, and only then lets anyone see them.
    fn step(&mut self, commands: &[&Command]) -> Result<Outcomes, SubmitError> {
        let feed = self.shared.feed.get().cloned();
        if let Some(feed) = &feed {
            if self.is_faulty() {
                // Nothing is projected until the store recovers, so the list of changes would only grow.
                feed.inventory().mark_everything_dirty();
            }
            feed.take_in();
        }
        self.check_fault()?;
        let before = self.shared.snapshot.load_full();
        let takeover = self.status.take_takeover(self.clock.monotonic());
        let first = match takeover {
            Some(takeover) => self.takeover_commands(takeover, &before, self.now()),
            None => Vec::new(),
        };
        let all: Vec<&Command> = first.iter().chain(commands.iter().copied()).collect();
        let (state, changes, mut outcomes) = match &feed {
            Some(feed) => self.apply_attached(&before, &all, feed),
            None => self.apply_all(&before, &all),
        };
        outcomes.drain(..first.len());
        if changes.records.is_empty() {
            return Ok(outcomes);
        }
        let writes: Vec<_> = match feed {
            Some(_) => stored_writes(&before, &state, &changes.records),
            None => changes.records.iter().map(|key| (key.clone(), state.record(key))).collect(),
        };
        if !writes.is_empty()
            && let Err(error) = self.commit(state.index(), &writes)
        {
            self.status.requeue_takeover(takeover);
            return Err(error);
        }
        self.shared.publish(state, &changes);
        Ok(outcomes)
    }

    fn stamp(&mut self) -> Stamp {
        Stamp { now: self.now(), ids: self.ids.fork() }
    }

    fn apply_all(&mut self, state: &State, commands: &[&Command]) -> (State, Changes, Outcomes) {
        let peers = self.shared.peers.load_full();
        apply_each_or_not_at_all(state, commands, |state, command, changes| {
            command.check_known_to(&peers)?;
            apply(state, command, self.stamp(), changes)
        })
    }

    /// The commands are judged on the latest observations, and the commit holds all that they make the rules read.
    fn apply_attached(
        &mut self,
        before: &State,
        commands: &[&Command],
        feed: &Feed,
    ) -> (State, Changes, Outcomes) {
        let mut observed = before.clone();
        let mut changes = Changes::default();
        feed.project_observations(&mut observed, self.stamp(), &mut changes);
        let (mut state, written, outcomes) = self.apply_all(&observed, commands);
        feed.project_changes(&mut state, &written.records, self.stamp(), &mut changes);
        changes.extend(written);
        (state, changes, outcomes)
    }

    /// A failed commit may have landed, so the state is read back. An empty commit proves that writes work.
    fn recover(&mut self) {
        let reloaded = catch_backend_panic(|| {
            let (index, records) = self.backend.load()?;
            self.backend.commit(index, &[])?;
            let Some(feed) = self.shared.feed.get() else { return Ok(State::load(index, records)) };
            feed.inventory().mark_everything_dirty();
            // Observations have taken the index past the stored one, and it must not go back.
            Ok(State::load(index.max(self.shared.snapshot.load().index() + 1), records))
        });
        match reloaded {
            Err(error) => self.shared.fault.store(Some(Arc::new(error.0))),
            Ok(state) => {
                tracing::info!(index = state.index(), "the store takes writes again");
                self.shared.publish_reloaded(state);
            }
        }
    }
}

/// Applies commands to a copy of `stored`, so that one that is refused or panics changes nothing.
///
/// If such a command has written something, the group starts over without it. A copy of the state for each command
/// would do the same, but would slow down every command for the sake of a rare one.
fn apply_each_or_not_at_all(
    stored: &State,
    commands: &[&Command],
    mut apply: impl FnMut(&mut State, &Command, &mut Changes) -> Result<Outcome, Refusal>,
) -> (State, Changes, Outcomes) {
    let mut rolled_back: BTreeMap<usize, SubmitError> = BTreeMap::new();
    'group: loop {
        let mut state = stored.clone();
        let mut changes = Changes::default();
        let mut outcomes = Vec::with_capacity(commands.len());
        for (position, command) in commands.iter().enumerate() {
            if let Some(error) = rolled_back.get(&position) {
                outcomes.push(Err(error.clone()));
                continue;
            }
            let index_before = state.index();
            match catch_unwind(AssertUnwindSafe(|| apply(&mut state, command, &mut changes))) {
                Ok(Ok(outcome)) => outcomes.push(Ok(outcome)),
                Ok(Err(refusal)) if state.index() == index_before => outcomes.push(Err(refusal.into())),
                Ok(Err(refusal)) => {
                    rolled_back.insert(position, refusal.into());
                    continue 'group;
                }
                Err(payload) => {
                    rolled_back.insert(position, SubmitError::Panicked(panic_text(payload)));
                    continue 'group;
                }
            }
        }
        return (state, changes, outcomes);
    }
}

/// A back end that panics has failed, like any other.
fn catch_backend_panic<T>(call: impl FnOnce() -> Result<T, BackendError>) -> Result<T, BackendError> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|payload| Err(BackendError(panic_text(payload))))
}

impl Drop for Writer {
    /// The channel keeps its messages while any handle lives, and their senders would wait for ever.
    fn drop(&mut self) {
        self.queue.try_iter().for_each(drop);
    }
}

#[cfg(test)]
mod tests {
    use unmoor_state::{acl::AclCommand, model::Labels, testing::Cluster};

    use super::*;

    #[test]
    fn a_command_that_is_refused_after_a_write_is_rolled_back_alone() {
        let commands = ["first", "refused", "last"].map(|name| {
            Command::Acl(AclCommand::PutNamespace {
                name: name.into(),
                description: String::new(),
                meta: Labels::new(),
            })
        });
        let refusal = Refusal::Conflict("too late".into());
        let write_then_refuse = |state: &mut State, command: &Command, changes: &mut Changes| {
            let outcome =
                apply(state, command, Stamp { now: Timestamp::EPOCH, ids: IdSource::new(0) }, changes);
            match command {
                Command::Acl(AclCommand::PutNamespace { name, .. }) if &**name == "refused" => {
                    Err(refusal.clone())
                }
                _ => outcome,
            }
        };
        let (state, changes, outcomes) =
            apply_each_or_not_at_all(&Cluster::default().state, &commands.each_ref(), write_then_refuse);
        assert_eq!(state.namespaces().map(|it| &*it.name).collect::<Vec<_>>(), ["default", "first", "last"]);
        assert_eq!(changes.records, ["first", "last"].map(|name| Key::Namespace(name.into())).into());
        assert_eq!(
            outcomes.into_iter().map(Result::err).collect::<Vec<_>>(),
            [None, Some(refusal.into()), None]
        );
    }
}
