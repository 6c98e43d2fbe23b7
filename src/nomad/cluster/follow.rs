//! Keeps the view current: a listing, then events, and a listing again after any break and once a minute.
//!
//! A purge or a collection sends no event, and older versions of Nomad send none for volumes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use reqwest::Method;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep, sleep_until},
};
use unmoor_state::model::JobKey;

use super::{
    Cluster, Job, View,
    events::{Event, EventStream},
};
use crate::{
    client::ClientError,
    nomad::{api::ALL_NAMESPACES, seen},
};

const LISTING_INTERVAL: Duration = Duration::from_secs(60);
const MIN_RETRY: Duration = Duration::from_millis(250);
const MAX_RETRY: Duration = Duration::from_secs(5);

/// Asks for a listing that begins after this request.
pub type ListingRequest = oneshot::Sender<Result<(), ClientError>>;

/// The indexes of the last listing. It already holds the events up to these.
struct Listed {
    nodes: u64,
    allocs: u64,
}

#[derive(PartialEq, Eq)]
enum Next {
    GoOn,
    ListAgain,
}

pub struct Follower {
    pub cluster: Arc<Cluster>,
    pub requests: mpsc::UnboundedReceiver<ListingRequest>,
    pub waiting: Option<ListingRequest>,
}

impl Follower {
    pub async fn run(mut self) {
        let mut pause = MIN_RETRY;
        loop {
            let began = Instant::now();
            let Err(error) = self.follow().await;
            self.cluster.mark_broken(&error);
            if let Some(request) = self.waiting.take() {
                let _ = request.send(Err(error));
            }
            pause = if began.elapsed() > MAX_RETRY { MIN_RETRY } else { MAX_RETRY.min(pause * 2) };
            tokio::select! {
                () = sleep(pause) => {}
                Some(request) = self.requests.recv() => self.waiting = Some(request),
            }
        }
    }

    async fn follow(&mut self) -> Result<std::convert::Infallible, ClientError> {
        let cluster = self.cluster.clone();
        // The stream is opened first, so that nothing can happen unseen between the listing and the first event.
        let mut stream = EventStream::open(&cluster.nomad).await?;
        tokio::select! {
            outcome = self.follow_events(&mut stream) => outcome,
            outcome = follow_volumes(&cluster) => outcome,
        }
    }

    async fn follow_events(
        &mut self,
        stream: &mut EventStream,
    ) -> Result<std::convert::Infallible, ClientError> {
        loop {
            let listed = list(&self.cluster).await?;
            if let Some(request) = self.waiting.take() {
                let _ = request.send(Ok(()));
            }
            let next_listing = Instant::now() + LISTING_INTERVAL;
            while self.waiting.is_none() {
                tokio::select! {
                    events = stream.next() => {
                        if apply(&self.cluster, &listed, events?).await? == Next::ListAgain {
                            break;
                        }
                    }
                    Some(request) = self.requests.recv() => self.waiting = Some(request),
                    () = sleep_until(next_listing) => break,
                }
            }
        }
    }
}

async fn follow_volumes(cluster: &Cluster) -> Result<std::convert::Infallible, ClientError> {
    loop {
        let index = cluster.read_volumes().await?;
        let query = [("type", "csi"), ("per_page", "1")];
        let request = cluster.nomad.request(Method::GET, ALL_NAMESPACES, &["volumes"]).query(&query);
        cluster.nomad.wait_for_change(request, index).await?;
    }
}

async fn list(cluster: &Cluster) -> Result<Listed, ClientError> {
    let nomad = &cluster.nomad;
    let ((nodes, node_index), (allocs, alloc_index), _) = tokio::try_join!(
        nomad.list::<seen::Node>("nodes", &[]),
        nomad.list::<seen::Alloc>("allocations", &[]),
        cluster.read_volumes(),
    )?;
    // The jobs are read last, so that none is older than one of its allocations.
    let jobs = read_jobs(cluster, &allocs).await?;
    let mut view = View::default();
    view.nodes = nodes.into_iter().map(|node| (node.id.clone(), node)).collect();
    jobs.into_iter().for_each(|job| view.put_job(job));
    allocs.into_iter().for_each(|alloc| view.put_alloc(alloc));
    cluster.replace(view).await?;
    Ok(Listed { nodes: node_index, allocs: alloc_index })
}

/// Only the jobs that have changed are read again.
async fn read_jobs(cluster: &Cluster, allocs: &[seen::Alloc]) -> Result<Vec<Arc<Job>>, ClientError> {
    let with_work: BTreeSet<JobKey> =
        allocs.iter().filter(|it| !it.has_ended()).map(seen::Alloc::job_key).collect();
    let known: BTreeMap<JobKey, Arc<Job>> = cluster.read(|view| view.jobs.clone());
    let mut jobs = Vec::new();
    let mut changed = Vec::new();
    for stub in cluster.nomad.list::<seen::JobStub>("jobs", &[]).await?.0 {
        if !stub.is_wanted_service() && !with_work.contains(&stub.key()) {
            continue;
        }
        match known.get(&stub.key()) {
            Some(job) if job.seen.job_modify_index == stub.job_modify_index => jobs.push(job.clone()),
            _ => changed.push(stub.key()),
        }
    }
    for json in cluster.nomad.find_jobs(changed).await? {
        jobs.push(Arc::new(Job::parse(json)?));
    }
    Ok(jobs)
}

async fn apply(cluster: &Cluster, listed: &Listed, events: Vec<Event>) -> Result<Next, ClientError> {
    let mut next = Next::GoOn;
    let mut allocs = Vec::new();
    for Event { index, kind, payload } in events {
        if let Some(stub) = payload.job
            && cluster.read(|view| has_changed(view, &stub, &kind))
        {
            let is_purged = cluster.read_job(&stub.key()).await?.is_none();
            // Its allocations are deleted with no event of their own.
            if is_purged && cluster.read(|view| holds_up_a_drain(view, &stub.key())) {
                next = Next::ListAgain;
            }
        }
        if let Some(node) = payload.node
            && index > listed.nodes
        {
            if kind == "NodeDeregistration" { cluster.remove_node(&node.id) } else { cluster.put_node(node) }
        }
        if let Some(alloc) = payload.allocation
            && index > listed.allocs
        {
            if !alloc.has_ended() && cluster.read(|view| view.job_of(&alloc).is_none()) {
                cluster.read_job(&alloc.job_key()).await?;
            }
            allocs.push(alloc);
        }
    }
    cluster.put_allocs(allocs);
    Ok(next)
}

fn holds_up_a_drain(view: &View, job: &JobKey) -> bool {
    view.allocs_of(job).any(|alloc| view.nodes.get(&alloc.node).is_some_and(seen::Node::is_cordoned))
}

fn has_changed(view: &View, stub: &seen::JobStub, event_kind: &str) -> bool {
    match view.jobs.get(&stub.key()) {
        Some(job) => stub.job_modify_index > job.seen.job_modify_index || event_kind.contains("Deregistered"),
        None => stub.is_wanted_service(),
    }
}
