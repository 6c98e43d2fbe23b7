//! What can be forgotten. Nothing that the scheduler or a claim would miss ever can.

use std::time::Duration;

use crate::model::{
    Alloc, Code, GcCategory, Job, JobStatus, Key, Membership, Record, ReplacementHold, State, Timestamp,
};

/// The collectors, in the order in which a forced collection runs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GcKind {
    Jobs,
    /// With their allocations, and the versions of jobs that those ran.
    Evals,
    Deployments,
    Plugins,
    /// It deletes nothing: it has calls that failed for good tried again.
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
    fn cutoff(&self, heap: GcCategory) -> Timestamp {
        self.now
            - match heap {
                GcCategory::Jobs => self.job,
                GcCategory::Evals => self.eval,
                GcCategory::BatchEvals => self.batch_eval,
                GcCategory::Deployments => self.deployment,
                GcCategory::Nodes => self.node,
                GcCategory::Tokens => self.token,
            }
    }
}

/// What one collector may take now, oldest first.
pub fn garbage<'s>(
    state: &'s State,
    sweep: GcKind,
    ages: &'s GcThresholds,
) -> impl Iterator<Item = Key> + 's {
    let heap = move |heap| state.older_than(heap, ages.cutoff(heap)).cloned();
    let candidates: Box<dyn Iterator<Item = Key>> = match sweep {
        GcKind::Jobs => Box::new(heap(GcCategory::Jobs)),
        GcKind::Evals => {
            let of_job = move |job| {
                let is_purged = state.job(job).is_none();
                let allocs =
                    state.allocs_of(job).take_while(move |_| is_purged).map(|alloc| Key::Alloc(alloc.id));
                let evals = state.evals_of(job).take_while(move |_| is_purged).map(|eval| Key::Eval(eval.id));
                allocs.chain(evals).chain(
                    state.spare_versions(job).map(|old| Key::JobVersion(old.key.clone(), old.revision)),
                )
            };
            Box::new(
                heap(GcCategory::Evals)
                    .chain(heap(GcCategory::BatchEvals))
                    .chain(state.overgrown_jobs().flat_map(of_job)),
            )
        }
        GcKind::Deployments => Box::new(heap(GcCategory::Deployments)),
        GcKind::Plugins => Box::new(state.plugins().map(|plugin| Key::Plugin(plugin.id.clone()))),
        GcKind::Claims => {
            Box::new(state.failing_attachments().map(|attachment| Key::Attachment(attachment.key())))
        }
        GcKind::Tokens => Box::new(heap(GcCategory::Tokens)),
        GcKind::Nodes => Box::new(heap(GcCategory::Nodes)),
    };
    candidates.filter(move |key| is_garbage(state, key, ages))
}

/// Whether anything could still depend on the allocation having been there.
fn is_at_rest(state: &State, alloc: &Alloc) -> bool {
    // A lost copy may still run. If its node returns, it takes room, keeps its volumes and holds up
    // a drain until the node has stopped it. So it stays for as long as the node does.
    alloc.has_ended() && (alloc.observed.end_confirmed || state.node(alloc.node).is_none())
}

/// A lost copy's hold keeps its slot empty, even while its job is stopped.
fn is_held(alloc: &Alloc, now: Timestamp) -> bool {
    alloc.desired.membership != Membership::Released
        && alloc
            .desired
            .hold
            .as_deref()
            .is_some_and(|hold| !matches!(*hold, ReplacementHold::Until(at) if at <= now))
}

fn is_finished(state: &State, job: &Job, ages: &GcThresholds) -> bool {
    let cutoff = ages.cutoff(GcCategory::Jobs);
    state.job_status(job) == JobStatus::Dead
        && state.evals_of(&job.key).all(|eval| !eval.status.is_open() && eval.modified_at <= cutoff)
        && state
            .allocs_of(&job.key)
            .all(|alloc| is_at_rest(state, alloc) && !is_held(alloc, ages.now) && alloc.modified_at <= cutoff)
}

pub fn is_garbage(state: &State, key: &Key, ages: &GcThresholds) -> bool {
    let Some(record) = state.record(key) else { return false };
    let age = state.age_of(&record);
    let is_old = age.is_some_and(|(heap, since)| since <= ages.cutoff(heap));
    // What a purged job leaves is not worth the long threshold of batch work.
    let is_orphaned = |job, since| state.job(job).is_none() && since <= ages.cutoff(GcCategory::Evals);
    match &record {
        Record::Job(job) => is_old && is_finished(state, job, ages),
        Record::Alloc(alloc) => {
            // A copy that failed or finished keeps its slot. Without it, the scheduler would run it again.
            let is_history =
                alloc.desired.membership == Membership::Released || state.node(alloc.node).is_none();
            is_at_rest(state, alloc)
                && !is_held(alloc, ages.now)
                && ((is_old && is_history) || is_orphaned(&alloc.job, alloc.modified_at))
        }
        Record::Eval(eval) => is_old || (age.is_some() && is_orphaned(&eval.job, eval.modified_at)),
        Record::JobVersion(old) => {
            let is_spare = state.spare_versions(&old.key).any(|spare| spare.revision == old.revision);
            let is_fallback =
                state.stable_version(&old.key).is_some_and(|stable| stable.revision == old.revision);
            is_spare && !is_fallback && !state.has_allocs_at(&old.key, old.revision)
        }
        Record::Deployment(it) => {
            is_old
                && state
                    .groups_of(&it.job)
                    .all(|(_, tally)| tally.holders(|revision, _| revision == it.revision) == 0)
        }
        Record::Node(node) => {
            let has_work =
                state.assigned_to(node.id).any(|alloc| !alloc.has_ended() || is_held(alloc, ages.now));
            is_old
                && !has_work
                && state.fleet_drain_holding(node).is_none()
                && state.claims_on(node.id).next().is_none()
        }
        Record::Plugin(plugin) => {
            !plugin.hosted
                && plugin.modified_at <= ages.now - ages.plugin
                && state.plugin_tally(&plugin.id).is_empty()
        }
        Record::Attachment(attachment) => attachment.failure.as_ref().is_some_and(|failure| {
            failure.code.is_final()
                && failure.code != Code::Unimplemented
                && !failure.retry_now
                && failure.at <= ages.now - ages.claim
        }),
        Record::Token(_) | Record::FleetDrain(_) => is_old,
        Record::Namespace(_)
        | Record::Volume(_)
        | Record::Policy(_)
        | Record::Bootstrap(_)
        | Record::Cluster(_) => false,
    }
}
