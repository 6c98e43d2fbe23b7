//! What a server must do when it begins to lead, or comes back from a stall.
//!
//! The time between two leaders is known only from the time of day, which may have jumped. A deadline may rest on
//! that, but a wait that keeps two writers apart may not.

use std::{sync::Arc, time::Duration};

use crate::model::{
    Alloc, Applied, AttachmentKey, ClockOffset, ClusterInfo, NodeId, Record, ReplacementHold, Timestamp,
    Trigger, Txn, Unknown, VolumeKey,
};

pub(super) fn set_clock_offset(txn: &mut Txn<'_>, clock_offset: ClockOffset) -> Applied {
    let id = match txn.cluster_id() {
        Some(id) => id,
        None => txn.ids.fresh(),
    };
    txn.put(Record::Cluster(ClusterInfo { id, clock_offset }));
    Ok(Vec::new())
}

pub(super) fn restart_safety_waits(txn: &mut Txn<'_>, call_timeout: Duration) -> Applied {
    // Read before the first write below moves it.
    let last_written_at = txn.last_written_at().unwrap_or(Timestamp::EPOCH);
    restart_self_fencing(txn);
    restart_attachment_waits(txn, last_written_at, call_timeout);
    restart_volume_deletions(txn, call_timeout);
    Ok(Vec::new())
}

fn restart_attachment_waits(txn: &mut Txn<'_>, last_written_at: Timestamp, call_timeout: Duration) {
    let now = txn.now;
    let attachments: Vec<AttachmentKey> = txn.attachments().map(|attachment| attachment.key()).collect();
    for key in attachments {
        txn.edit_attachment(&key, |attachment| {
            if let Some(loss) = &mut attachment.lost {
                loss.since = now;
            }
            for call in &mut attachment.calls {
                // A call that had expired by the last write did so on the last leader's own clock.
                if call.kind.is_harmful_when_late() && call.expires > last_written_at {
                    call.expires = now + call.timeout.unwrap_or(call_timeout);
                }
            }
        });
    }
}

fn restart_volume_deletions(txn: &mut Txn<'_>, call_timeout: Duration) {
    let until = txn.now + call_timeout;
    let volumes = txn.volumes(VolumeKey::new("", "")..);
    let deleting: Vec<VolumeKey> =
        volumes.filter(|volume| volume.deleting_until.is_some()).map(|volume| volume.key.clone()).collect();
    for key in deleting {
        txn.edit_volume(&key, |volume| volume.deleting_until = Some(until));
    }
}

/// Restarts the countdown of each lost allocation that has not been replaced yet.
fn restart_self_fencing(txn: &mut Txn<'_>) {
    let is_silent = |node: &NodeId| txn.node(*node).is_none_or(|node| !node.status.is_connected());
    let silent_nodes = txn.nodes_with_allocs().filter(is_silent);
    let allocs: Vec<Arc<Alloc>> = silent_nodes.flat_map(|node| txn.assigned_to(node)).cloned().collect();
    for alloc in allocs {
        let is_counting_down = matches!(alloc.desired.hold.as_deref(), Some(ReplacementHold::Until(_)));
        if !is_counting_down || alloc.is_retired() {
            continue;
        }
        if let Some(span) = txn.group_of(&alloc).and_then(|group| group.self_fence_time()) {
            let until = txn.now + span;
            txn.edit_alloc(alloc.id, |alloc| {
                alloc.desired.hold = Some(Box::new(ReplacementHold::Until(until)))
            });
            // The old countdown may have ended, and then nothing else is due to look at the job again.
            txn.request_eval(&alloc.job, Trigger::NodeUpdate, Some(alloc.node));
        }
    }
}

pub(super) fn extend_disconnect_windows(txn: &mut Txn<'_>, at_least: Duration) -> Applied {
    let earliest_end = txn.now + at_least;
    let allocs: Vec<Arc<Alloc>> =
        txn.disconnected_nodes().flat_map(|node| txn.assigned_to(node)).cloned().collect();
    for alloc in allocs {
        let Some(&unknown) = alloc.observed.unknown.as_deref() else { continue };
        if unknown.expires.is_some_and(|end| end < earliest_end) {
            let extended = Unknown { expires: Some(earliest_end), ..unknown };
            txn.edit_alloc(alloc.id, |alloc| alloc.observed.unknown = Some(Box::new(extended)));
            txn.request_eval_at(&alloc.job, Trigger::DisconnectTimeout, earliest_end, earliest_end);
        }
    }
    Ok(Vec::new())
}
