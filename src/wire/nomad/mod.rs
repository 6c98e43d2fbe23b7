//! Nomad's JSON shapes and spellings. Nothing outside this module knows them.

mod access;
mod alloc;
mod deployment;
mod eval;
pub(crate) mod event;
mod fields;
mod job;
mod job_file;
mod node;
mod read_job;
mod read_policy;
mod read_volume;
mod volume;

pub(crate) use crate::api::labels::node_status;
pub(crate) use access::{TOKEN_KINDS, policy, policy_stub, token};
pub(crate) use alloc::{alloc, alloc_stub, allocated_resources, client_status, stop_description};
pub(crate) use deployment::deployment;
pub(crate) use eval::{eval, eval_status};
pub(crate) use fields::Fields;
#[cfg(feature = "cli")]
pub(crate) use job::job_spec;
pub(crate) use job::{job, job_status, job_stub, job_summary};
pub(crate) use node::{node, node_os, node_resources, node_stub};
pub(crate) use read_job::{JobRequest, read_job};
pub(crate) use read_volume::read_volumes;
use serde_json::Value;
use unmoor_state::model::{DelayFunction, JobKind, Reconcile, State, TimeOfDay, Timestamp};
pub(crate) use volume::{claim, claims, plugin, plugin_stub, volume, volume_events, volume_stub};

pub(crate) const KINDS: [(&str, JobKind); 4] = [
    ("service", JobKind::Service),
    ("batch", JobKind::Batch),
    ("system", JobKind::System),
    ("sysbatch", JobKind::Sysbatch),
];
const GROWTHS: [(&str, DelayFunction); 3] = [
    ("constant", DelayFunction::Constant),
    ("exponential", DelayFunction::Exponential),
    ("fibonacci", DelayFunction::Fibonacci),
];
const RECONCILES: [(&str, Reconcile); 4] = [
    ("best_score", Reconcile::BestScore),
    ("keep_original", Reconcile::KeepOriginal),
    ("keep_replacement", Reconcile::KeepReplacement),
    ("longest_running", Reconcile::LongestRunning),
];
const RESTART_MODES: [(&str, bool); 2] = [("fail", true), ("delay", false)];

fn spelled<T: PartialEq>(spellings: &[(&'static str, T)], value: T) -> &'static str {
    spellings.iter().find(|(_, known)| *known == value).map_or("", |(text, _)| text)
}

/// RFC 3339 with nanoseconds.
pub(crate) fn time(state: &State, at: Timestamp) -> String {
    rfc3339(state.time_of_day(at))
}

pub(crate) fn rfc3339(time: TimeOfDay) -> String {
    format!("{time:#}")
}

/// Adds the fields of one object to another.
pub(crate) fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}
