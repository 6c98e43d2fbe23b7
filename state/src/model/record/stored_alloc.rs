//! An allocation as it is stored: one flat map. `#[serde(flatten)]` would buffer every record while loading.

use std::{num::NonZeroU64, sync::Arc};

use serde::{Deserialize, Serialize};
use thin_vec::ThinVec;

use super::{
    Resources,
    alloc::{
        Alloc, AllocTemplate, Attempt, ClientStatus, Desired, Membership, Observed, ReplacementHold,
        StopReason, TaskStates, Unknown,
    },
    job::JobKind,
};
use crate::model::{AllocId, EvalId, Index, JobKey, Name, NodeId, Timestamp};

#[derive(Serialize, Deserialize)]
pub(super) struct StoredAlloc {
    id: AllocId,
    job: JobKey,
    revision: Index,
    kind: JobKind,
    group: Name,
    slot: u32,
    node: NodeId,
    node_name: Name,
    eval: EvalId,
    resources: Resources,
    score: i32,
    rollout: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_plugin: bool,
    #[serde(default, skip_serializing_if = "is_zero")]
    tier: u8,
    standing: Membership,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stop: Option<StopReason>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    skip_shutdown_delay: bool,
    status: ClientStatus,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    healthy: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    report_sequence: Option<NonZeroU64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    end_confirmed: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    unknown: Option<Box<Unknown>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    hold: Option<Box<ReplacementHold>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    previous: Option<Box<AllocId>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    next: Option<Box<AllocId>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    followup: Option<Box<EvalId>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    force_reschedule: bool,
    #[serde(default, skip_serializing_if = "ThinVec::is_empty")]
    attempts: ThinVec<Attempt>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    tasks: Option<Arc<TaskStates>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    started_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    ended_at: Option<Timestamp>,
    created_at: Timestamp,
    modified_at: Timestamp,
    create_index: Index,
    modify_index: Index,
}

fn is_zero(tier: &u8) -> bool {
    *tier == 0
}

impl From<StoredAlloc> for Alloc {
    fn from(stored: StoredAlloc) -> Self {
        Self {
            id: stored.id,
            template: Arc::new(AllocTemplate {
                job: stored.job,
                revision: stored.revision,
                kind: stored.kind,
                group: stored.group,
                resources: stored.resources,
                rollout: stored.rollout,
                is_plugin: stored.is_plugin,
                tier: stored.tier,
            }),
            index: stored.slot,
            node: stored.node,
            node_name: stored.node_name,
            eval: stored.eval,
            score: stored.score,
            previous: stored.previous,
            next: stored.next,
            followup: stored.followup,
            attempts: stored.attempts,
            created_at: stored.created_at,
            modified_at: stored.modified_at,
            create_index: stored.create_index,
            modify_index: stored.modify_index,
            host: None,
            desired: Desired {
                membership: stored.standing,
                stop: stored.stop,
                skip_shutdown_delay: stored.skip_shutdown_delay,
                hold: stored.hold,
                force_reschedule: stored.force_reschedule,
            },
            observed: Observed {
                status: stored.status,
                healthy: stored.healthy,
                report_sequence: stored.report_sequence,
                end_confirmed: stored.end_confirmed,
                unknown: stored.unknown,
                tasks: stored.tasks,
                started_at: stored.started_at,
                ended_at: stored.ended_at,
            },
        }
    }
}

impl From<Alloc> for StoredAlloc {
    fn from(alloc: Alloc) -> Self {
        Self {
            id: alloc.id,
            job: alloc.template.job.clone(),
            revision: alloc.template.revision,
            kind: alloc.template.kind,
            group: alloc.template.group.clone(),
            slot: alloc.index,
            node: alloc.node,
            node_name: alloc.node_name,
            eval: alloc.eval,
            resources: alloc.template.resources,
            score: alloc.score,
            rollout: alloc.template.rollout,
            is_plugin: alloc.template.is_plugin,
            tier: alloc.template.tier,
            standing: alloc.desired.membership,
            stop: alloc.desired.stop,
            skip_shutdown_delay: alloc.desired.skip_shutdown_delay,
            status: alloc.observed.status,
            healthy: alloc.observed.healthy,
            report_sequence: alloc.observed.report_sequence,
            end_confirmed: alloc.observed.end_confirmed,
            unknown: alloc.observed.unknown,
            hold: alloc.desired.hold,
            previous: alloc.previous,
            next: alloc.next,
            followup: alloc.followup,
            force_reschedule: alloc.desired.force_reschedule,
            attempts: alloc.attempts,
            tasks: alloc.observed.tasks,
            started_at: alloc.observed.started_at,
            ended_at: alloc.observed.ended_at,
            created_at: alloc.created_at,
            modified_at: alloc.modified_at,
            create_index: alloc.create_index,
            modify_index: alloc.modify_index,
        }
    }
}
