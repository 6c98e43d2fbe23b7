//! A private clone of the state, on which a planner tries its steps.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::Duration,
};

use super::{
    evaluate::plan_job,
    failed_placements::FailedPlacements,
    feasibility::{Choice, PlacementRequest, Placer},
    guard::take_step,
    plan::{Cause, Placement, Plan, Step},
};
use crate::model::{
    Changes, Demand, EvalId, IdSource, JobKey, PlacementFailure, Refusal, State, Timestamp, Txn,
};

/// Each step passes the same guard as in `apply` and takes effect here, so later decisions, for
/// this job or the next, see the budget and the capacity that it used.
pub struct Draft<'a> {
    pub state: State,
    pub now: Timestamp,
    /// The caller may carry these from one draft to the next.
    pub failed_placements: FailedPlacements,
    /// How many jobs at the head of each queue have been offered capacity.
    pub(super) offered: BTreeMap<Demand, usize>,
    ids: &'a mut IdSource,
    placer: &'a dyn Placer,
    steps_left: usize,
    steps: Vec<Step>,
    time_limit: Option<TimeLimit<'a>>,
    reserved: BTreeSet<JobKey>,
}

struct TimeLimit<'a> {
    /// The time since the draft was made.
    elapsed: &'a dyn Fn() -> Duration,
    limit: Duration,
    plan_began: Duration,
    /// Set once the current plan has done something that the next one need not repeat.
    plan_ends: Option<Duration>,
    /// Until then the current plan may go past the limit on steps, since it has not yet worked as long as it searched.
    search_repaid_at: Duration,
}

/// What a planner made of one job.
pub(super) struct Drafted {
    pub plan: Plan,
    /// The planner looked at all of the job.
    pub is_whole: bool,
    /// The job should be planned again at once.
    pub cut_short: bool,
}

impl<'a> Draft<'a> {
    /// A draft that is full after `max_steps` steps.
    pub fn new(
        state: State,
        now: Timestamp,
        ids: &'a mut IdSource,
        placer: &'a dyn Placer,
        max_steps: usize,
    ) -> Self {
        Self {
            state,
            now,
            failed_placements: FailedPlacements::default(),
            offered: BTreeMap::new(),
            ids,
            placer,
            steps_left: max_steps,
            steps: Vec::new(),
            time_limit: None,
            reserved: BTreeSet::new(),
        }
    }

    /// Makes the draft count as full after about `limit`. `elapsed` gives the time since this call.
    pub fn with_time_limit(self, limit: Duration, elapsed: &'a dyn Fn() -> Duration) -> Self {
        let time_limit = TimeLimit {
            elapsed,
            limit,
            plan_began: Duration::ZERO,
            plan_ends: None,
            search_repaid_at: Duration::ZERO,
        };
        Self { time_limit: Some(time_limit), ..self }
    }

    pub fn is_full(&self) -> bool {
        self.steps_left == 0 || self.time_limit.as_ref().is_some_and(|time| (time.elapsed)() >= time.limit)
    }

    /// Makes the draft count as full.
    pub fn close(&mut self) {
        self.steps_left = 0;
    }

    /// How many more steps the draft accepts.
    pub fn steps_left(&self) -> usize {
        self.steps_left
    }

    /// Plans a system job only to take its capacity in this draft. Returns whether there was time for all of it.
    pub fn reserve_room_for(&mut self, job: &JobKey) -> bool {
        if self.reserved.contains(job) {
            return true;
        }
        // The steps are not committed, so they do not count.
        let steps_left = mem::replace(&mut self.steps_left, usize::MAX);
        // The scheduler reports a job that cannot be planned.
        let is_cut_short = plan_job(self, job).is_ok_and(|scheduled| scheduled.cut_short);
        self.steps_left = steps_left;
        if !is_cut_short {
            self.reserved.insert(job.clone());
        }
        !is_cut_short
    }

    /// Runs a planner, and returns the steps that it took as a plan.
    pub(super) fn plan(
        &mut self,
        job: &JobKey,
        planner: impl FnOnce(&mut Self) -> Result<(), Halt>,
    ) -> Result<Drafted, Refusal> {
        self.steps.clear();
        if let Some(time) = &mut self.time_limit {
            time.plan_began = (time.elapsed)();
            time.plan_ends = None;
        }
        let is_whole = match planner(self) {
            Ok(()) => true,
            Err(Halt::PassIsFull) => false,
            Err(Halt::Refused(refusal)) => return Err(refusal),
        };
        let cut_short = !is_whole || self.failed_placements.finish(job);
        let revision = self.state.job(job).map(|job| job.revision);
        let plan =
            Plan { job: job.clone(), revision, eval: self.ids.fresh(), steps: mem::take(&mut self.steps) };
        Ok(Drafted { plan, is_whole, cut_short })
    }

    /// Call this before work that gets the job further. The first such work in a plan is always allowed.
    fn check_time(&mut self) -> Result<(), Halt> {
        let Some(time) = &mut self.time_limit else { return Ok(()) };
        let now = (time.elapsed)();
        match time.plan_ends {
            Some(end) if now >= end => return Err(Halt::PassIsFull),
            Some(_) => {}
            None => {
                // The next plan repeats the search for where to go on, so this one works for at least as long as that took.
                let search_time = now.saturating_sub(time.plan_began);
                time.search_repaid_at = now + search_time;
                time.plan_ends = Some(time.limit.max(time.search_repaid_at));
            }
        }
        Ok(())
    }

    /// Small plans that each begin with a pass over a large job would make its cost grow with the square of its size.
    fn has_repaid_search(&self) -> bool {
        self.time_limit.as_ref().is_none_or(|time| (time.elapsed)() >= time.search_repaid_at)
    }

    pub(super) fn take(&mut self, job: &JobKey, step: Step) -> Result<(), Halt> {
        self.check_time()?;
        self.add_step(job, step)
    }

    fn add_step(&mut self, job: &JobKey, step: Step) -> Result<(), Halt> {
        if self.steps_left == 0 && self.has_repaid_search() {
            return Err(Halt::PassIsFull);
        }
        self.steps_left = self.steps_left.saturating_sub(1);
        let mut changes = Changes::default();
        let mut txn = Txn::new(&mut self.state, &mut changes, self.ids, self.now);
        take_step(&mut txn, job, EvalId::MIN, &step).map_err(Halt::Refused)?;
        self.steps.push(step);
        Ok(())
    }

    /// Places an allocation where the placer says, or returns why it found no node.
    pub(super) fn place(
        &mut self,
        request: &PlacementRequest<'_>,
        cause: Option<Cause>,
    ) -> Result<Option<PlacementFailure>, Halt> {
        if let Some(failure) = self.failed_placements.get(request) {
            return Ok(Some(failure.clone()));
        }
        self.check_time()?;
        match self.placer.place(&self.state, request) {
            Ok(choice) => {
                let step = self.placement(request, cause, choice);
                self.add_step(&request.job.key, step)?;
                Ok(None)
            }
            Err(failure) => {
                self.failed_placements.insert(request, failure.clone());
                Ok(Some(failure))
            }
        }
    }

    pub(super) fn place_on(
        &mut self,
        request: &PlacementRequest<'_>,
        cause: Option<Cause>,
        choice: Choice,
    ) -> Result<(), Halt> {
        let step = self.placement(request, cause, choice);
        self.take(&request.job.key, step)
    }

    fn placement(&mut self, request: &PlacementRequest<'_>, cause: Option<Cause>, choice: Choice) -> Step {
        Step::Place(Placement {
            id: self.ids.fresh(),
            group: request.group.name.clone(),
            index: request.index,
            node: choice.node,
            score: choice.score,
            returns_before: self.state.node(choice.node).and_then(|node| self.state.returns_before(node)),
            replaces: request.replacing.map(|old| old.id).zip(cause),
        })
    }
}

/// Why a planner stopped early.
pub(super) enum Halt {
    PassIsFull,
    /// The guard turned down a step that was planned on the same state: a fault in the planner or placer.
    Refused(Refusal),
}
