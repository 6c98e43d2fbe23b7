//! The single writer: applies what is waiting, commits it as one transaction, then publishes it.

use std::{
    collections::BTreeMap,
    iter,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use crossbeam_channel::{Receiver, RecvTimeoutError};
use unmoor_state::{Changes, Command, IdSource, Index, Key, Record, Stamp, State, apply};

use super::{Message, Outcomes, Request, Shared, Store, SubmitError};
use crate::{Backend, BackendError, Clock, supervisor::panic_text};

/// The most requests in one commit.
const GROUP: usize = 4096;
/// How often a failed back end is tried again. Writes in between are refused at once.
const RECOVERY_INTERVAL: Duration = Duration::from_millis(250);

pub struct Writer {
    shared: Arc<Shared>,
    queue: Receiver<Message>,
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
        Ok(Self::over(Shared::new(State::load(index, records)), backend, clock, ids, queue_size))
    }

    pub(super) fn over(
        shared: Arc<Shared>,
        backend: Box<dyn Backend>,
        clock: Arc<dyn Clock>,
        ids: IdSource,
        queue_size: usize,
    ) -> (Self, Store) {
        let (sender, queue) = crossbeam_channel::bounded(queue_size);
        (Self { shared: shared.clone(), queue, backend, clock, ids }, Store { shared, queue: sender })
    }

    /// Applies and commits one command before the writer serves anyone else.
    pub fn apply_now(&mut self, command: &Command) -> Result<(), SubmitError> {
        self.step(&[command])?.into_iter().try_for_each(|outcome| outcome.map(drop))
    }

    /// Serves until the store is closed. It blocks, so it needs a thread of its own.
    pub fn run(mut self) {
        let mut retry_at = std::time::Instant::now();
        loop {
            let first = match self.is_faulty() {
                false => self.queue.recv().map_err(RecvTimeoutError::from),
                true => self.queue.recv_deadline(retry_at),
            };
            let now = std::time::Instant::now();
            if self.is_faulty() && retry_at <= now {
                self.recover();
                retry_at = now + RECOVERY_INTERVAL.max(now.elapsed() * 2);
            }
            if matches!(first, Err(RecvTimeoutError::Disconnected)) || !self.serve(first.ok()) {
                return;
            }
        }
    }

    /// The same as a task, for a paused clock, which would jump ahead while another thread works.
    /// Each commit takes `latency`.
    pub async fn run_as_task(mut self, latency: Duration) {
        loop {
            if self.is_faulty() {
                tokio::time::sleep(RECOVERY_INTERVAL).await;
                self.recover();
            } else if self.queue.is_empty() {
                self.shared.bell.notified().await;
                continue;
            }
            if !latency.is_zero() {
                tokio::time::sleep(latency).await;
            }
            if !self.serve(None) {
                return;
            }
        }
    }

    fn is_faulty(&self) -> bool {
        self.shared.fault.load().is_some()
    }

    /// Takes all that is waiting as one group. Returns false once the store is closed.
    fn serve(&mut self, first: Option<Message>) -> bool {
        let (mut requests, mut restores, mut is_open) = (Vec::new(), Vec::new(), true);
        for message in first.into_iter().chain(self.queue.try_iter()).take(GROUP) {
            match message {
                Message::Write(request) => requests.push(request),
                Message::Restore(index, records, reply) => restores.push((index, records, reply)),
                Message::Close => is_open = false,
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
        is_open
    }

    fn restore(&mut self, index: Index, records: Vec<Record>) -> Result<Index, SubmitError> {
        self.check_fault()?;
        let old = self.shared.snapshot.load_full();
        let state = old.restored(index, records);
        let gone = old.records().map(|record| record.key()).filter(|key| state.record(key).is_none());
        let writes: Vec<_> = gone
            .map(|key| (key, None))
            .chain(state.records().map(|record| (record.key(), Some(record))))
            .collect();
        let index = state.index();
        self.commit(index, &writes)?;
        self.shared.publish_whole(state);
        Ok(index)
    }

    fn check_fault(&self) -> Result<(), SubmitError> {
        self.shared
            .fault
            .load()
            .as_deref()
            .map_or(Ok(()), |fault| Err(SubmitError::Unavailable(fault.clone())))
    }

    fn commit(&mut self, index: Index, writes: &[(Key, Option<Record>)]) -> Result<(), SubmitError> {
        let began = std::time::Instant::now();
        let outcome = guarded(|| self.backend.commit(index, writes));
        self.shared.journal.time(began.elapsed());
        outcome.map_err(|error| {
            tracing::error!(%error, "a commit failed; writes are refused until the store recovers");
            self.shared.fault.store(Some(Arc::new(error.0.clone())));
            SubmitError::Unavailable(error.0)
        })
    }

    /// Applies the commands, commits their changes together, and only then lets anyone see them.
    fn step(&mut self, commands: &[&Command]) -> Result<Outcomes, SubmitError> {
        self.check_fault()?;
        let (state, changes, outcomes) = self.apply_all(commands);
        if changes.records.is_empty() {
            return Ok(outcomes);
        }
        let writes: Vec<_> = changes.records.iter().map(|key| (key.clone(), state.record(key))).collect();
        self.commit(state.index(), &writes)?;
        self.shared.publish(state, &changes);
        Ok(outcomes)
    }

    /// A command that panics may leave the working state half changed, so the group starts over without it.
    fn apply_all(&mut self, commands: &[&Command]) -> (State, Changes, Outcomes) {
        let mut panics: BTreeMap<usize, String> = BTreeMap::new();
        let peers = self.shared.peers.load_full();
        'group: loop {
            let (mut state, mut changes) = (State::clone(&self.shared.snapshot.load()), Changes::default());
            let mut outcomes = Vec::with_capacity(commands.len());
            for (at, command) in iter::zip(0.., commands) {
                if let Some(text) = panics.get(&at) {
                    outcomes.push(Err(SubmitError::Panicked(text.clone())));
                    continue;
                }
                if let Err(refusal) = command.check_known_to(&peers) {
                    outcomes.push(Err(refusal.into()));
                    continue;
                }
                let attempt = catch_unwind(AssertUnwindSafe(|| {
                    apply(
                        &mut state,
                        command,
                        Stamp { now: self.clock.now(), ids: self.ids.fork() },
                        &mut changes,
                    )
                }));
                match attempt {
                    Ok(outcome) => outcomes.push(outcome.map_err(SubmitError::from)),
                    Err(payload) => {
                        panics.insert(at, panic_text(payload));
                        continue 'group;
                    }
                }
            }
            return (state, changes, outcomes);
        }
    }

    /// A failed commit may have landed, so the state is read back. An empty commit proves that writes work.
    fn recover(&mut self) {
        let reloaded = guarded(|| {
            let (index, records) = self.backend.load()?;
            self.backend.commit(index, &[])?;
            Ok(State::load(index, records))
        });
        match reloaded {
            Err(error) => self.shared.fault.store(Some(Arc::new(error.0))),
            Ok(state) => {
                tracing::info!(index = state.index(), "the store takes writes again");
                self.shared.publish_whole(state);
            }
        }
    }
}

/// A back end that panics has failed, like any other.
fn guarded<T>(call: impl FnOnce() -> Result<T, BackendError>) -> Result<T, BackendError> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|payload| Err(BackendError(panic_text(payload))))
}

impl Drop for Writer {
    /// The channel keeps its messages while any handle lives, and their senders would wait for ever.
    fn drop(&mut self) {
        self.queue.try_iter().for_each(drop);
    }
}
