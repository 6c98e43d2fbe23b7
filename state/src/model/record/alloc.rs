//! An allocation: one instance of a job's group on one node.

use std::{num::NonZeroU64, ops::Deref, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use thin_vec::ThinVec;

use super::stored_alloc::StoredAlloc;
use crate::model::{
    AllocId, EvalId, HostAlloc, Index, JobKey, JobKind, Name, NameMap, NodeId, Resources, Stage, TimeOfDay,
    Timestamp,
};

/// Allocations are most of a state's memory, so they share a template, and the fields that few of them use are boxed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredAlloc", into = "StoredAlloc")]
pub struct Alloc {
    pub id: AllocId,
    /// Its fields can be read as the allocation's own: `alloc.job`.
    pub template: Arc<AllocTemplate>,
    /// The number in its name, which its replacements inherit.
    pub index: u32,
    pub node: NodeId,
    pub node_name: Name,
    pub eval: EvalId,
    /// The placer's opinion of the node; higher is better.
    pub score: i32,
    pub desired: Desired,
    pub observed: Observed,
    /// Set in attached mode, where allocations are not stored.
    pub host: Option<Arc<HostAlloc>>,
    pub previous: Option<Box<AllocId>>,
    pub next: Option<Box<AllocId>>,
    /// The delayed evaluation that will replace it.
    pub followup: Option<Box<EvalId>>,
    /// The reschedules that led to it, oldest first.
    pub attempts: ThinVec<Attempt>,
    pub created_at: Timestamp,
    pub modified_at: Timestamp,
    pub create_index: Index,
    pub modify_index: Index,
}

/// What most allocations of one version of a group have in common.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AllocTemplate {
    pub job: JobKey,
    /// The [`Job::revision`](crate::model::Job::revision) that it runs.
    pub revision: Index,
    pub kind: JobKind,
    pub group: Name,
    /// The capacity that it holds on its node, less any that it has handed to a replacement there.
    pub resources: Resources,
    /// It was placed for a new job version, so the `update` block says when it is healthy.
    pub rollout: bool,
    /// It runs a storage plugin.
    pub is_plugin: bool,
    /// Its group's [`Group::drain_order`](crate::model::Group::drain_order).
    pub tier: u8,
}

impl Deref for Alloc {
    type Target = AllocTemplate;

    fn deref(&self) -> &AllocTemplate {
        &self.template
    }
}

/// What the server wants of an allocation. Planners and operators write this.
#[derive(Clone, Debug, PartialEq)]
pub struct Desired {
    pub membership: Membership,
    /// Why it was told to stop. `None` means that it should run.
    pub stop: Option<StopReason>,
    pub skip_shutdown_delay: bool,
    /// What must happen before a lost allocation may be replaced.
    pub hold: Option<Box<ReplacementHold>>,
    /// An operator asked for it to be replaced whatever its reschedule policy says.
    pub force_reschedule: bool,
}

impl Desired {
    /// It should run, and counts towards its group.
    pub const RUNNING: Self = Self {
        membership: Membership::Current,
        stop: None,
        skip_shutdown_delay: false,
        hold: None,
        force_reschedule: false,
    };
}

/// What is known of an allocation, from its node's reports or from that node's silence.
#[derive(Clone, Debug, PartialEq)]
pub struct Observed {
    pub status: ClientStatus,
    /// The verdict in the node's latest report.
    pub healthy: Option<bool>,
    /// The sequence number of that report, if it had one.
    pub report_sequence: Option<NonZeroU64>,
    /// The node itself said that it ended. Being `lost` is only the server's guess.
    pub end_confirmed: bool,
    pub unknown: Option<Box<Unknown>>,
    pub tasks: Option<Arc<TaskStates>>,
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
}

impl Observed {
    /// Its node has not reported on it yet.
    pub const PENDING: Self = Self {
        status: ClientStatus::Pending,
        healthy: None,
        report_sequence: None,
        end_confirmed: false,
        unknown: None,
        tasks: None,
        started_at: None,
        ended_at: None,
    };
}

impl Alloc {
    /// Such as `web.frontend[2]`, or the host's own ID for it.
    pub fn name(&self) -> String {
        if let Some(host) = &self.host {
            return host.id.to_string();
        }
        format!("{}.{}[{}]", self.job.id, self.group, self.index)
    }

    /// The allocation that it took over from.
    pub fn previous(&self) -> Option<AllocId> {
        self.previous.as_deref().copied()
    }

    /// The allocation that took over from it.
    pub fn next(&self) -> Option<AllocId> {
        self.next.as_deref().copied()
    }

    pub fn has_ended(&self) -> bool {
        self.observed.status.is_final()
    }

    /// It should run, and as far as anyone knows it does or will.
    pub fn is_active(&self) -> bool {
        self.desired.stop.is_none() && !self.has_ended()
    }

    /// Whether this is batch work that ran to its end.
    pub fn has_finished(&self) -> bool {
        self.kind.runs_to_completion() && self.observed.status == ClientStatus::Complete
    }

    /// Whether the allocation has left its group for good.
    pub fn is_retired(&self) -> bool {
        self.desired.membership == Membership::Retired
    }

    /// When an unknown allocation becomes lost, if it ever does.
    pub fn lost_at(&self) -> Option<Timestamp> {
        self.observed.unknown.as_ref()?.expires
    }

    /// The drain stage in which it leaves its node.
    pub fn stage(&self) -> Stage {
        if self.is_plugin { Stage::Plugins } else { self.kind.stage() }
    }
}

/// How an allocation counts towards its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Membership {
    /// It is one of the group's `count`. Failed and finished allocations keep their index until replaced.
    #[serde(rename = "Holds")]
    Current,
    /// It was stopped or lost, and its index awaits a replacement.
    Vacated,
    /// Its node is silent and a replacement holds its index. It may come back and contest that.
    #[serde(rename = "Covered")]
    ReplacedWhileUnknown,
    /// It moves start-first: a replacement holds its index, and it serves until that is healthy.
    Outgoing,
    /// It no longer counts towards its group, and is kept only as a record.
    #[serde(rename = "Released")]
    Retired,
}

impl Membership {
    pub fn fills_index(self) -> bool {
        matches!(self, Self::Current | Self::Vacated)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StopReason {
    Drained,
    Operator,
    Lost,
    Updated,
    Rescheduled,
    NotNeeded,
    JobStopped,
    /// An allocation came back from a disconnect, and this one lost the contest.
    Reconnected,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ClientStatus {
    Pending,
    Running,
    Unknown,
    Complete,
    Failed,
    Lost,
}

impl ClientStatus {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Complete | Self::Failed | Self::Lost)
    }
}

/// Set while the status is [`ClientStatus::Unknown`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unknown {
    pub since: Timestamp,
    /// When it becomes lost. `None` under the brake, or when it must never be replaced unasked.
    pub expires: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReplacementHold {
    /// By then the node has surely stopped the allocation on its own.
    Until(Timestamp),
    /// Only the node's report, a fence or a purge ends the wait.
    UntilConfirmed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub at: Timestamp,
    pub delay: Duration,
    pub alloc: AllocId,
    pub node: NodeId,
}

pub type TaskStates = NameMap<TaskState>;

/// A node's account of one task. Its times are by that node's clock.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskState {
    pub phase: TaskPhase,
    pub failed: bool,
    pub restarts: u32,
    pub started_at: Option<TimeOfDay>,
    pub finished_at: Option<TimeOfDay>,
    pub events: Vec<TaskEvent>,
}

impl TaskState {
    /// How the task last ended by itself, or failed to start, in its node's words.
    pub fn last_exit(&self) -> Option<&str> {
        let exit =
            self.events.iter().rfind(|event| matches!(&*event.kind, "Terminated" | "Driver Failure"))?;
        Some(&exit.message)
    }

    /// Why the node cannot confirm that the task has ended, if that is its latest report.
    pub fn unverified_stop(&self) -> Option<&str> {
        let latest = self.events.last()?;
        (latest.kind == "Stop Unverified").then_some(&latest.message)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TaskPhase {
    Pending,
    Running,
    Dead,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskEvent {
    pub at: TimeOfDay,
    pub kind: String,
    pub message: String,
}

impl Alloc {
    /// Tells it to stop, and leaves its index to be filled again.
    pub(crate) fn vacate(&mut self, reason: StopReason) {
        if self.desired.stop.is_none() {
            let is_replaced = self.desired.membership == Membership::Current && !self.kind.is_per_node();
            self.desired.stop = Some(reason);
            self.desired.membership = if is_replaced { Membership::Vacated } else { Membership::Retired };
        }
    }

    /// Tells it to stop, unless it has ended, and takes it out of its group.
    pub(crate) fn release(&mut self, reason: StopReason) {
        if self.desired.stop.is_none() && (!self.has_ended() || reason == StopReason::Rescheduled) {
            self.desired.stop = Some(reason);
        }
        self.desired.membership = Membership::Retired;
    }
}

#[cfg(test)]
mod tests {
    /// With the two counts of its `Arc`, it then takes a block of 224 bytes. The allocator's next size is 256.
    #[test]
    fn an_allocation_takes_at_most_208_bytes() {
        assert!(size_of::<super::Alloc>() <= 208, "{}", size_of::<super::Alloc>());
    }
}
