//! How far a deployment has come, and whether it has ended.

use crate::model::{Deployment, DeploymentStatus, FailureCause, GroupProgress, Readiness, State, Timestamp};

/// The deployment as it stands now, and when time alone would change that.
pub fn review_deployment(state: &State, old: &Deployment, now: Timestamp) -> (Deployment, Option<Timestamp>) {
    let is_per_node = state.job(&old.job).is_some_and(|job| job.spec.kind.is_per_node());
    // A system job's size is known only once the scheduler has been over every node.
    let is_size_known = !is_per_node || state.pending_evals(&old.job).all(|eval| eval.wait_until.is_some());

    let mut new = old.clone();
    let mut is_done = true;
    let mut failure = None;
    let mut deadlines = Vec::new();
    for (group, progress) in new.groups.iter_mut() {
        if is_per_node {
            progress.desired = desired_per_node(state, old, group);
        }
        update_progress(progress, state, old, group, now);
        if is_size_known && progress.healthy >= progress.desired {
            continue;
        }
        is_done = false;
        deadlines.extend(progress.progress_by);
        match progress.progress_by {
            Some(at) if at <= now => failure = Some(FailureCause::ProgressDeadline),
            None if progress.unhealthy > 0 => failure = Some(FailureCause::Unhealthy),
            _ => {}
        }
    }
    new.status = match failure {
        Some(cause) => DeploymentStatus::Failed { cause, reverted_to: None },
        None if is_done => DeploymentStatus::Successful,
        None => DeploymentStatus::Running,
    };
    (new, deadlines.into_iter().min())
}

/// A system group wants the allocations that it has, and those that wait for capacity.
fn desired_per_node(state: &State, deployment: &Deployment, group: &str) -> u32 {
    let failure = state.blocked_eval(&deployment.job).and_then(|eval| eval.unplaced.get(group));
    state.tally(&deployment.job, group).filled() + failure.map_or(0, |failure| failure.allocs)
}

fn update_progress(
    progress: &mut GroupProgress,
    state: &State,
    deployment: &Deployment,
    group: &str,
    now: Timestamp,
) {
    let tally = state.tally(&deployment.job, group);
    let count =
        |wanted| tally.holders(|revision, readiness| revision == deployment.revision && readiness == wanted);
    progress.healthy = count(Readiness::Healthy);
    progress.unhealthy = count(Readiness::Unhealthy);
    progress.placed = progress.healthy + progress.unhealthy + count(Readiness::Unproven);
    if progress.healthy > progress.best {
        progress.best = progress.healthy;
        if let Some(deadline) = &mut progress.progress_by {
            *deadline = now + progress.progress_deadline;
        }
    }
}
