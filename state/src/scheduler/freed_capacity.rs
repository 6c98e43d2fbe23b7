//! Which of the waiting jobs to plan again when capacity is freed on a node.

use super::{
    draft::Draft,
    feasibility::{PlacementRequest, replacement_request},
    system_jobs::alloc_on,
};
use crate::model::{Alloc, Demand, Group, Job, JobKey, Node, NodeId, Resources, State, WaitingJobs};

/// The jobs to plan again for one node's capacity.
#[derive(Debug, Default, PartialEq)]
pub struct Offer {
    pub jobs: Vec<JobKey>,
    /// More jobs would fit. Once these are planned, [`all_that_may_fit`] says whether any capacity is left for them.
    pub has_more: bool,
}

/// Whether a job that is in a queue has any use for capacity now.
pub type StillWaits = fn(&State, &JobKey) -> bool;

/// The head of a queue answers for the rest, so it must not be a job that has changed since it was queued.
fn current<'a>(
    state: &State,
    waiting: &WaitingJobs,
    still_waits: StillWaits,
    queue: impl Iterator<Item = &'a JobKey>,
) -> impl Iterator<Item = &'a JobKey> {
    queue.filter(move |key| {
        still_waits(state, key) && state.job(key).is_some_and(|job| waiting.has_version(job))
    })
}

impl Draft<'_> {
    /// From each queue that the node suits, as many jobs as could fit there. No job gets two offers from one draft.
    pub fn offer_capacity(&mut self, waiting: &WaitingJobs, still_waits: StillWaits, node: NodeId) -> Offer {
        let state = &self.state;
        let Some(node) = state.node(node).filter(|node| node.takes_work()) else { return Offer::default() };
        if waiting.count() == 0 {
            return Offer::default();
        }
        // An update needs less than its queue does if it inherits the capacity of the allocation that it replaces.
        let on_node = state.assigned_to(node.id).map(|alloc| &alloc.job);
        let heirs = on_node.filter(|job| waiting.contains(job) && may_inherit_capacity(state, job, node));
        let mut offer = Offer { jobs: heirs.cloned().collect(), has_more: false };

        let free = node.profile.capacity.minus(state.used_on(node.id));
        for (demand, queue) in waiting.queues_within(free.memory_mb) {
            let offered = self.offered.get(&demand).copied().unwrap_or(0);
            let mut queue = current(state, waiting, still_waits, queue).skip(offered).peekable();
            if !queue.peek().is_some_and(|job| may_use_free_capacity(state, job, node)) {
                continue;
            }
            let before = offer.jobs.len();
            offer.jobs.extend(queue.by_ref().take(how_many_fit(demand, free)).cloned());
            offer.has_more |= queue.peek().is_some();
            self.offered.insert(demand, offered + offer.jobs.len() - before);
        }
        offer
    }
}

/// Every waiting job that the node's free capacity suits.
pub fn all_that_may_fit(
    state: &State,
    waiting: &WaitingJobs,
    still_waits: StillWaits,
    node: NodeId,
) -> Vec<JobKey> {
    let Some(node) = state.node(node).filter(|node| node.takes_work()) else { return Vec::new() };
    let free = node.profile.capacity.minus(state.used_on(node.id));
    let mut jobs = Vec::new();
    for (_, queue) in waiting.queues_within(free.memory_mb) {
        let mut queue = current(state, waiting, still_waits, queue).peekable();
        if queue.peek().is_some_and(|job| may_use_free_capacity(state, job, node)) {
            jobs.extend(queue.cloned());
        }
    }
    jobs
}

fn how_many_fit(demand: Demand, free: Resources) -> usize {
    let by_memory = free.memory_mb.checked_div(demand.memory_mb).unwrap_or(u64::MAX);
    let by_cpu = free.cpu.checked_div(demand.cpu).unwrap_or(u64::MAX);
    by_memory.min(by_cpu).try_into().unwrap_or(usize::MAX)
}

fn may_need_replacement(job: &Job, alloc: &Alloc) -> bool {
    !alloc.is_retired() && (alloc.revision != job.revision || !alloc.is_active())
}

/// Whether a replacement for one of the job's allocations on the node would fit in its place.
fn may_inherit_capacity(state: &State, key: &JobKey, node: &Node) -> bool {
    let Some(job) = state.job(key) else { return false };
    state.assigned_to(node.id).filter(|alloc| alloc.job == *key && may_need_replacement(job, alloc)).any(
        |old| {
            let Some(group) = job.spec.group(&old.group) else { return false };
            let request = replacement_request(job, group, old);
            request.check_rules(node).is_ok() && request.check_capacity(state, node).is_ok()
        },
    )
}

/// Whether the job could place something in the node's free capacity. It may say yes in vain.
fn may_use_free_capacity(state: &State, key: &JobKey, node: &Node) -> bool {
    let Some(job) = state.job(key) else { return false };
    job.spec.groups.iter().any(|group| group_may_fit(state, job, group, node))
}

fn group_may_fit(state: &State, job: &Job, group: &Group, node: &Node) -> bool {
    let request = PlacementRequest { job, group, index: 0, replacing: None };
    if request.check_capacity(state, node).is_err() || request.check_rules(node).is_err() {
        return false;
    }
    if job.spec.kind.is_per_node() {
        return alloc_on(state, &job.key, &group.name, node.id)
            .is_none_or(|old| may_need_replacement(job, old));
    }
    if request.check_distinct(state, node).is_ok() {
        return true;
    }
    // A replacement may take the value that its predecessor gives up.
    request.depends_on_other_nodes() && may_replace_something(state, job, group)
}

fn may_replace_something(state: &State, job: &Job, group: &Group) -> bool {
    let tally = state.tally(&job.key, &group.name);
    tally.leaving().next().is_some()
        || tally.unsettled().next().is_some()
        || tally.holders(|revision, _| revision != job.revision) > 0
}
