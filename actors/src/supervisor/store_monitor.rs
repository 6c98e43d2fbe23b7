//! Supervises the store's writer, and keeps the stored clock offset up to date.

use std::time::Duration;

use tokio::time::sleep;
use unmoor_state::{command::Command, liveness::NodeCommand, model::ClockOffset};

use crate::runtime::EngineContext;

const LONGEST_INTERVAL: Duration = Duration::from_secs(1);

/// A smaller difference from the stored offset is not worth a write.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(500);

/// Runs until it is dropped.
pub(super) async fn monitor_store(context: &EngineContext) {
    tokio::join!(detect_stalls(context), track_clock(context));
}

/// It adds up its own intervals and reads no clock, so a frozen process is not taken for a hung disk.
async fn detect_stalls(context: &EngineContext) {
    let writer = &context.store.writer;
    let mut last_step = None;
    let mut stuck_for = Duration::ZERO;
    loop {
        let timeout = context.settings().supervisor.commit_timeout();
        let interval = LONGEST_INTERVAL.min(timeout / 4);
        sleep(interval).await;
        let step = writer.current_step();
        stuck_for = if step == last_step { stuck_for + interval } else { Duration::ZERO };
        last_step = step;
        if let Some(step) = step
            && stuck_for >= timeout
        {
            let cause = format!("a commit has not finished in {timeout:?}; check the disk, or etcd");
            writer.declare_stalled(step, cause);
        }
    }
}

/// Stores each step of the time of day. It also wakes the writer when a takeover is due, as after a freeze.
async fn track_clock(context: &EngineContext) {
    loop {
        if context.store.write_error().is_none() {
            let is_takeover_due = context.store.writer.note_available(context.clock.source.monotonic());
            let commands = Vec::from_iter(clock_correction(context));
            if is_takeover_due || !commands.is_empty() {
                // After a refusal, as while a server of 0.2 still runs, the next round tries again.
                let _ = context.store.submit_all(commands).await;
            }
        }
        sleep(LONGEST_INTERVAL).await;
    }
}

fn clock_correction(context: &EngineContext) -> Option<Command> {
    let state = context.store.snapshot();
    let offset = ClockOffset::between(context.clock.now(), context.clock.source.time_of_day());
    let step = offset.distance_from(state.clock_offset());
    if state.cluster_id().is_none() {
        return Some(Command::Node(NodeCommand::SetClockOffset(offset)));
    }
    if step <= CLOCK_TOLERANCE {
        return None;
    }
    tracing::warn!(?step, "the time of day has jumped; deadlines and safety waits are not affected");
    Some(Command::Node(NodeCommand::SetClockOffset(offset)))
}
