//! Placements that found no node, remembered while a job is planned over several passes.
//!
//! A pass ends when its time is up. With a slow placer, each pass would otherwise spend all its time on the same
//! failures, and never reach the allocations behind them.

use std::collections::BTreeMap;

use super::feasibility::PlacementRequest;
use crate::model::{AllocId, Index, JobKey, Name, PlacementFailure};

#[derive(Debug, Default)]
pub struct FailedPlacements(BTreeMap<JobKey, OfJob>);

#[derive(Debug, Default)]
struct OfJob {
    failures: BTreeMap<RequestKey, PlacementFailure>,
    /// Capacity may have appeared since the first of them.
    is_outdated: bool,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct RequestKey {
    revision: Index,
    group: Name,
    index: u32,
    replacing: Option<AllocId>,
}

impl RequestKey {
    fn of(request: &PlacementRequest<'_>) -> Self {
        Self {
            revision: request.job.revision,
            group: request.group.name.clone(),
            index: request.index,
            replacing: request.replacing.map(|old| old.id),
        }
    }
}

impl FailedPlacements {
    /// Has each job that is partly planned be planned once more when it is through.
    pub fn room_may_have_appeared(&mut self) {
        for job in self.0.values_mut() {
            job.is_outdated = true;
        }
    }

    pub(super) fn get(&self, request: &PlacementRequest<'_>) -> Option<&PlacementFailure> {
        self.0.get(&request.job.key)?.failures.get(&RequestKey::of(request))
    }

    pub(super) fn insert(&mut self, request: &PlacementRequest<'_>, failure: PlacementFailure) {
        self.0.entry(request.job.key.clone()).or_default().failures.insert(RequestKey::of(request), failure);
    }

    /// Forgets the job's failures. Returns whether they were outdated.
    pub(super) fn finish(&mut self, job: &JobKey) -> bool {
        self.0.remove(job).is_some_and(|job| job.is_outdated)
    }
}
