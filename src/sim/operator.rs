//! The operator who drains single nodes and changes jobs.

use std::{rc::Rc, time::Duration};

use tokio::time::sleep;
use unmoor_state::model::DrainStatus;

use super::{
    event::{Event, JobNo},
    node::SimNode,
    scenario::{Jobs, Kind},
    server_api::{Request, RequestError},
    world::{RETRY_INTERVAL, World},
};

/// How often the operator looks at a node that is past its deadline, and for how many times.
const LOOK_INTERVAL: Duration = Duration::from_secs(5);
const LOOKS: u32 = 20;

/// What the operator last asked of a job.
#[derive(Clone, Copy)]
pub struct Submitted {
    count: u32,
    version: u64,
    /// The server has yet to answer, and a second request could overtake this one.
    is_unanswered: bool,
}

impl Submitted {
    pub fn first(jobs: &Jobs) -> Self {
        Self { count: jobs.count, version: 0, is_unanswered: false }
    }
}

/// Drains a node and follows the drain to its end.
pub async fn drain(world: &World, node: &SimNode, deadline: Option<Duration>) {
    world.record(Event::DrainAsked { node: node.number, deadline });
    if world.submit(Request::Drain(node.id, deadline)).await.is_err() {
        return world.record(Event::Forgotten(node.number));
    }
    let watch = async {
        if let Some(deadline) = deadline {
            watch_deadline(world, node, deadline).await;
        }
        std::future::pending().await
    };
    let end = tokio::select! { biased; end = watch => end, end = await_end(world, node) => end };
    world.record(end);
}

async fn watch_deadline(world: &World, node: &SimNode, deadline: Duration) {
    world.record(Event::DrainAccepted { node: node.number, deadline });
    sleep(deadline + world.timing.deadline_slack + RETRY_INTERVAL).await;
    for _ in 0..LOOKS {
        world.record(Event::PastDeadline(node.number));
        sleep(LOOK_INTERVAL).await;
    }
}

async fn await_end(world: &World, node: &SimNode) -> Event {
    let mut index = 0;
    loop {
        let (api, killed) = world.reach_server().await;
        match killed.run_until_cancelled(api.drain_status(node.id, index)).await {
            Some(Ok((Some(DrainStatus::Draining), next))) => index = next,
            Some(Ok((Some(status), _))) => {
                return Event::DrainEnded { node: node.number, is_complete: status == DrainStatus::Complete };
            }
            // A node that has no drain on record was collected, and may have registered anew.
            Some(Ok((None, _)) | Err(RequestError::Refused)) => return Event::Forgotten(node.number),
            Some(Err(RequestError::Unanswered)) => sleep(world.jitter(RETRY_INTERVAL)).await,
            None => {}
        }
    }
}

fn pick_job(world: &World, kinds: &[Kind]) -> Option<JobNo> {
    let submitted = world.submitted.borrow();
    let is_free = |job: &JobNo| kinds.contains(&world.jobs[*job].1.kind) && !submitted[*job].is_unanswered;
    let free: Vec<JobNo> = (0..world.jobs.len()).filter(is_free).collect();
    world.rng.borrow_mut().choice(free)
}

async fn resubmit(world: &World, job: JobNo, wanted: Submitted) {
    let (key, jobs) = &world.jobs[job];
    let spec = Jobs { count: wanted.count, ..Jobs::clone(jobs) }.spec(key, wanted.version);
    world.submitted.borrow_mut()[job].is_unanswered = true;
    world.submit_ignoring_refusal(Request::RunJob(key.clone(), spec)).await;
    world.submitted.borrow_mut()[job] = wanted;
}

pub async fn update_a_job(world: Rc<World>) {
    let Some(job) = pick_job(&world, &[Kind::Service, Kind::System]) else { return };
    let before = world.submitted.borrow()[job];
    world.record(Event::JobUpdated(job));
    resubmit(&world, job, Submitted { version: before.version + 1, ..before }).await;
}

pub async fn scale_a_job(world: Rc<World>) {
    let Some(job) = pick_job(&world, &[Kind::Service]) else { return };
    let before = world.submitted.borrow()[job];
    let count = world.rng.borrow_mut().u32(1..=world.scenario.max_count(&world.jobs[job].1));
    world.record(Event::ScaleAsked { job, count });
    resubmit(&world, job, Submitted { count, ..before }).await;
    world.record(Event::ScaleAccepted(job));
}
