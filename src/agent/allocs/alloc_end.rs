//! The last step of an allocation: its end is reported only once its volumes are unmounted.

use std::time::Duration;

use crate::{
    agent::{
        context::Context,
        os::clock,
        tasks::{task_runner::STOP_UNVERIFIED, task_state::event_now},
    },
    wire::protocol::{AllocReport, ReportedStatus},
};

const MOUNT_CHECK: Duration = Duration::from_millis(100);
/// Once an unmount has failed, the wait is likely to be long.
const MOUNT_CHECK_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// Reports the end of an allocation whose processes are gone, once the kernel shows none of its mounts.
///
/// The server's claim alone would not do: it may have been freed while the node was lost.
pub async fn report_end(context: &Context, report: AllocReport) {
    let pending = AllocReport { client_status: ReportedStatus::Pending, ..report.clone() };
    let mut last_failure = None;
    loop {
        let failure = match context.has_live_mount(report.id) {
            Ok(false) => break,
            Ok(true) => context.mounts.failure_of(report.id),
            Err(error) => Some(format!("Cannot verify that the volumes are unmounted: {error}")),
        };
        if let Some(message) = failure
            && last_failure.as_ref() != Some(&message)
        {
            context.outbox.put(with_unverified_event(pending.clone(), &message));
            last_failure = Some(message);
        }
        if last_failure.is_some() {
            clock::sleep(MOUNT_CHECK_AFTER_FAILURE).await;
        } else {
            context.outbox.put(pending.clone());
            clock::sleep(MOUNT_CHECK).await;
        }
    }
    context.outbox.put(report);
}

fn with_unverified_event(mut report: AllocReport, reason: &str) -> AllocReport {
    let event = event_now(STOP_UNVERIFIED, reason.into());
    for task in report.task_states.iter_mut().flat_map(|tasks| tasks.values_mut()) {
        task.events.push(event.clone());
    }
    report
}
