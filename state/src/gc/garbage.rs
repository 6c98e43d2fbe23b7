//! What can be forgotten. Nothing that the scheduler or a claim would miss ever can.

use std::time::Duration;

use crate::model::{
    Alloc, Attachment, Code, Deployment, GcCategory, Job, JobKey, JobStatus, Key, Node, Record,
    ReplacementHold, State, Timestamp,
};

/// The collectors, in the order in which a forced collection runs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GcKind {
    Jobs,
    /// With their allocations, and the versions of jobs that those ran.
    Evals,
    Deployments,
    Plugins,
    /// Deletes nothing: it retries storage calls that failed for good.
    Claims,
    Tokens,
    Nodes,
}

impl GcKind {
    pub const ALL: [Self; 7] =
        [Self::Jobs, Self::Evals, Self::Deployments, Self::Plugins, Self::Claims, Self::Tokens, Self::Nodes];
}

/// How long ago something must have ended, as of `now`. All zero waives age, and only age.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GcThresholds {
    pub now: Timestamp,
    pub job: Duration,
    pub eval: Duration,
    pub batch_eval: Duration,
    pub deployment: Duration,
    pub plugin: Duration,
    pub claim: Duration,
    pub token: Duration,
    pub node: Duration,
}

impl GcThresholds {
    fn cutoff(&self, category: GcCategory) -> Timestamp {
        let threshold = match category {
            GcCategory::Jobs => self.job,
            GcCategory::Evals => self.eval,
            GcCategory::BatchEvals => self.batch_eval,
            GcCategory::Deployments => self.deployment,
            GcCategory::Nodes => self.node,
            GcCategory::Tokens => self.token,
        };
        self.now - threshold
    }
}

/// What one collector may take now, oldest first.
pub fn garbage<'s>(
    state: &'s State,
    kind: GcKind,
    thresholds: &'s GcThresholds,
) -> impl Iterator<Item = Key> + 's {
    let old = move |category| state.older_than(category, thresholds.cutoff(category)).cloned();
    let candidates: Box<dyn Iterator<Item = Key>> = match kind {
        GcKind::Jobs => Box::new(old(GcCategory::Jobs)),
        GcKind::Evals => {
            let leftovers = state.jobs_with_spare_versions().flat_map(move |job| leftovers_of(state, job));
            Box::new(old(GcCategory::Evals).chain(old(GcCategory::BatchEvals)).chain(leftovers))
        }
        GcKind::Deployments => Box::new(old(GcCategory::Deployments)),
        GcKind::Plugins => Box::new(state.plugins().map(|plugin| Key::Plugin(plugin.id.clone()))),
        GcKind::Claims => {
            Box::new(state.failing_attachments().map(|attachment| Key::Attachment(attachment.key())))
        }
        GcKind::Tokens => Box::new(old(GcCategory::Tokens)),
        GcKind::Nodes => Box::new(old(GcCategory::Nodes)),
    };
    candidates.filter(move |key| is_garbage(state, key, thresholds))
}

/// A job's spare versions, and before those its allocations and evaluations if the job is purged.
fn leftovers_of<'s>(state: &'s State, job: &'s JobKey) -> Box<dyn Iterator<Item = Key> + 's> {
    let versions = state.spare_versions(job).map(|old| Key::JobVersion(old.key.clone(), old.revision));
    if state.job(job).is_some() {
        return Box::new(versions);
    }
    let allocs = state.allocs_of(job).map(|alloc| Key::Alloc(alloc.id));
    let evals = state.evals_of(job).map(|eval| Key::Eval(eval.id));
    Box::new(allocs.chain(evals).chain(versions))
}

pub fn is_garbage(state: &State, key: &Key, thresholds: &GcThresholds) -> bool {
    let Some(record) = state.record(key) else { return false };
    // The host says when its own objects are gone.
    if state.is_attached() && !matches!(record, Record::FleetDrain(_) | Record::Token(_)) {
        return false;
    }
    let age = state.age_of(&record);
    let is_old = age.is_some_and(|age| age.since <= thresholds.cutoff(age.category));
    // What a purged job leaves is not worth the long threshold of batch work.
    let is_orphaned = |job, since| state.job(job).is_none() && since <= thresholds.cutoff(GcCategory::Evals);
    match &record {
        Record::Job(job) => is_old && is_job_finished(state, job, thresholds),
        Record::Alloc(alloc) => {
            if may_still_run(state, alloc) || holds_back_replacement(alloc, thresholds.now) {
                return false;
            }
            if is_orphaned(&alloc.job, alloc.modified_at) {
                return true;
            }
            // An allocation that failed or finished keeps its index. Without it, the scheduler would run it again.
            is_old && (alloc.is_retired() || state.node(alloc.node).is_none())
        }
        Record::Eval(eval) => is_old || (age.is_some() && is_orphaned(&eval.job, eval.modified_at)),
        Record::JobVersion(version) => is_version_unused(state, version),
        Record::Deployment(deployment) => is_old && !has_holders(state, deployment),
        Record::Node(node) => is_old && is_node_unused(state, node, thresholds.now),
        Record::Plugin(plugin) => {
            let is_old = plugin.modified_at <= thresholds.now - thresholds.plugin;
            is_old && !plugin.hosted && state.plugin_tally(&plugin.id).is_empty()
        }
        Record::Attachment(attachment) => is_due_another_try(attachment, thresholds),
        Record::Token(_) | Record::FleetDrain(_) => is_old,
        Record::Namespace(_)
        | Record::Volume(_)
        | Record::Policy(_)
        | Record::Bootstrap(_)
        | Record::Cluster(_)
        | Record::HostFeed(_)
        | Record::Intent(_)
        | Record::History(_)
        | Record::Outbox(_)
        | Record::HookRun(_)
        | Record::FenceAttempt(_)
        | Record::RuleMark(_) => false,
    }
}

/// A lost allocation may still run. If its node returns, it takes capacity, keeps its volumes and holds up a drain
/// until the node has stopped it. So its record stays for as long as the node's does.
fn may_still_run(state: &State, alloc: &Alloc) -> bool {
    if !alloc.has_ended() {
        return true;
    }
    !alloc.observed.end_confirmed && state.node(alloc.node).is_some()
}

/// A lost allocation's hold keeps its index empty, even while its job is stopped.
fn holds_back_replacement(alloc: &Alloc, now: Timestamp) -> bool {
    if alloc.is_retired() {
        return false;
    }
    match alloc.desired.hold.as_deref() {
        Some(ReplacementHold::UntilConfirmed) => true,
        Some(ReplacementHold::Until(at)) => now < *at,
        None => false,
    }
}

fn is_job_finished(state: &State, job: &Job, thresholds: &GcThresholds) -> bool {
    if state.job_status(job) != JobStatus::Dead {
        return false;
    }
    let cutoff = thresholds.cutoff(GcCategory::Jobs);
    if state.evals_of(&job.key).any(|eval| eval.status.is_open() || eval.modified_at > cutoff) {
        return false;
    }
    let is_needed =
        |alloc: &Alloc| may_still_run(state, alloc) || holds_back_replacement(alloc, thresholds.now);
    state.allocs_of(&job.key).all(|alloc| !is_needed(alloc) && alloc.modified_at <= cutoff)
}

fn is_version_unused(state: &State, version: &Job) -> bool {
    if !state.spare_versions(&version.key).any(|spare| spare.revision == version.revision) {
        return false;
    }
    // A failed deployment may revert to it.
    if state.stable_version(&version.key).is_some_and(|stable| stable.revision == version.revision) {
        return false;
    }
    !state.has_allocs_at(&version.key, version.revision)
}

/// Whether an allocation of the deployment's version still holds an index.
fn has_holders(state: &State, deployment: &Deployment) -> bool {
    state
        .groups_of(&deployment.job)
        .any(|(_, tally)| tally.holders(|revision, _| revision == deployment.revision) > 0)
}

fn is_node_unused(state: &State, node: &Node, now: Timestamp) -> bool {
    if state.assigned_to(node.id).any(|alloc| !alloc.has_ended() || holds_back_replacement(alloc, now)) {
        return false;
    }
    if state.fleet_drain_holding(node).is_some() {
        return false;
    }
    state.claims_on(node.id).next().is_none()
}

/// Whether a call that failed for good did so long enough ago that its cause may have been fixed.
fn is_due_another_try(attachment: &Attachment, thresholds: &GcThresholds) -> bool {
    let Some(failure) = &attachment.failure else { return false };
    if !failure.code.is_final() || failure.code == Code::Unimplemented {
        return false;
    }
    !failure.retry_now && failure.at <= thresholds.now - thresholds.claim
}
