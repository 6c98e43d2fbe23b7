//! How far a deployment has come, and whether it has ended.

use crate::model::{Deployment, DeploymentStatus, FailureCause, GroupProgress, Readiness, State, Timestamp};

/// The deployment as it stands now, and when time alone would change that.
pub fn review_deployment(state: &State, old: &Deployment, now: Timestamp) -> (Deployment, Option<Timestamp>) {
    let mut new = old.clone();
    // A system job's size is known only once the scheduler has been over every node.
    let is_planned = state.pending_evals(&old.job).all(|eval| eval.wait_until.is_some());
    let is_per_node = state.job(&old.job).is_some_and(|job| job.spec.kind.is_per_node());
    let (mut is_done, mut setback, mut times) = (true, None, Vec::new());
    for (name, progress) in &mut new.groups {
        let tally = state.tally(&old.job, name);
        let count = |readiness| tally.holders(|revision, it| revision == old.revision && it == readiness);
        let (healthy, unhealthy) = (count(Readiness::Healthy), count(Readiness::Unhealthy));
        let placed = healthy + unhealthy + count(Readiness::Unproven);
        let unplaced =
            state.blocked_eval(&old.job).and_then(|eval| eval.unplaced.get(name)).map_or(0, |it| it.copies);
        let desired = if is_per_node { tally.filled() + unplaced } else { progress.desired };
        let progress_by = progress
            .progress_by
            .map(|at| if healthy > progress.best { now + progress.progress_deadline } else { at });
        *progress = GroupProgress {
            desired,
            placed,
            healthy,
            unhealthy,
            best: progress.best.max(healthy),
            progress_by,
            ..*progress
        };
        if healthy >= desired && (is_planned || !is_per_node) {
            continue;
        }
        is_done = false;
        times.extend(progress_by);
        match progress_by {
            Some(at) if at <= now => setback = Some(FailureCause::ProgressDeadline),
            None if unhealthy > 0 => setback = Some(FailureCause::Unhealthy),
            _ => {}
        }
    }
    new.status = match setback {
        Some(cause) => DeploymentStatus::Failed { cause, reverted_to: None },
        None if is_done => DeploymentStatus::Successful,
        None => DeploymentStatus::Running,
    };
    (new, times.into_iter().min())
}
