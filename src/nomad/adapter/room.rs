//! Asks Nomad's own scheduler whether a replacement would be placed.
//!
//! A plan reserves nothing. So one is made only when every earlier move has been placed, and it asks for several waiting
//! allocations of one shape at once. Its answer is then used up move by move, until anything else takes room.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::trial_job::{TRIAL_JOB, Trial, reason_for_real_job};
use crate::{
    client::ClientError,
    nomad::{
        cluster::{Cluster, Job, View},
        seen,
    },
};

/// A plan asks for twice as many as the last one was used for, within these limits.
const PLAN_SIZES: RangeInclusive<u32> = 12..=128;
/// If Nomad places no replacement for this long, those that are missing no longer hold up the next plan.
const TIME_TO_PLACE: Duration = Duration::from_secs(3);
const ROOM_LASTS: Duration = Duration::from_secs(10);
/// Nothing tells of room that has appeared, so a refusal is reused only briefly.
const NO_ROOM_LASTS: Duration = Duration::from_millis(400);

/// How many allocations Nomad would place, and why no more.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fit {
    pub count: u32,
    /// `None` if all that were asked for fit.
    pub why_no_more: Option<String>,
}

pub enum Verdict {
    SetAside,
    NoRoom(String),
}

/// What is left of the last plan's answer.
struct Planned {
    shape: Value,
    fit: Fit,
    used: u32,
    room_epoch: u64,
    at: Instant,
}

pub struct Room {
    cluster: Arc<Cluster>,
    last: tokio::sync::Mutex<Option<Planned>>,
}

impl Room {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self { cluster, last: tokio::sync::Mutex::default() }
    }

    /// Sets room aside for `needed` allocations, or says why there is none.
    ///
    /// Once room is set aside, the next plan waits for this allocation's replacement, or for [`Self::give_back`].
    pub async fn take(&self, trial: &Trial<'_>, needed: u32) -> Result<Verdict, ClientError> {
        let shape = trial.shape();
        let mut last = self.last.lock().await;
        let room_epoch = self.cluster.read(|view| view.room_epoch);
        let used = last.as_ref().filter(|last| last.shape == shape).map_or(0, |last| last.used);
        let most = (used * 2).clamp(*PLAN_SIZES.start(), *PLAN_SIZES.end());
        let planned = match last.take().filter(|last| last.answers(&shape, needed, room_epoch)) {
            Some(planned) => last.insert(planned),
            None => last.insert(self.plan_anew(trial, shape, needed..=most).await?),
        };
        if planned.fit.count < needed {
            return Ok(Verdict::NoRoom(planned.fit.why_no_more.clone().unwrap_or_default()));
        }
        planned.fit.count -= needed;
        planned.used += needed;
        self.cluster.edit_unplaced(|unplaced| {
            unplaced.insert(trial.alloc.id.clone());
        });
        Ok(Verdict::SetAside)
    }

    pub fn give_back(&self, alloc: &str) {
        self.cluster.edit_unplaced(|unplaced| {
            unplaced.remove(alloc);
        });
    }

    async fn plan_anew(
        &self,
        trial: &Trial<'_>,
        shape: Value,
        size: RangeInclusive<u32>,
    ) -> Result<Planned, ClientError> {
        while let unplaced @ 1.. = self.cluster.read(|view| view.unplaced.len()) {
            if !self.cluster.wait_until(TIME_TO_PLACE, |view| view.unplaced.len() < unplaced).await {
                self.cluster.edit_unplaced(|unplaced| unplaced.clear());
            }
        }
        let (room_epoch, waiting) =
            self.cluster.read(|view| (view.room_epoch, count_waiting(view, &shape, *size.end())));
        let fit = ask(&self.cluster, trial, waiting.max(*size.start())).await?;
        Ok(Planned { shape, fit, used: 0, room_epoch, at: Instant::now() })
    }
}

impl Planned {
    fn answers(&self, shape: &Value, needed: u32, room_epoch: u64) -> bool {
        if self.shape != *shape || self.room_epoch != room_epoch {
            return false;
        }
        if self.fit.count >= needed {
            return self.at.elapsed() < ROOM_LASTS;
        }
        // The moves that used the room up may have freed other room since.
        self.used == 0 && self.fit.why_no_more.is_some() && self.at.elapsed() < NO_ROOM_LASTS
    }
}

/// How many allocations of this shape are on cordoned nodes, up to `most`.
fn count_waiting(view: &View, shape: &Value, most: u32) -> u32 {
    let mut has_shape: BTreeMap<(&str, &str, &str), bool> = BTreeMap::new();
    let is_waiting = |alloc: &&seen::Alloc| {
        !alloc.is_stopping() && view.nodes.get(&alloc.node).is_some_and(seen::Node::is_cordoned)
    };
    let shape_of = |alloc: &seen::Alloc| {
        let job = view.job_of(alloc)?;
        let trial = Trial { job, group: job.group(&alloc.task_group)?, alloc, excluded: &BTreeSet::new() };
        (!trial.is_particular()).then(|| trial.shape())
    };
    let alike = view.allocs.values().filter(is_waiting).filter(|alloc| {
        let group = (&*alloc.namespace, &*alloc.job, &*alloc.task_group);
        *has_shape.entry(group).or_insert_with(|| shape_of(alloc).as_ref() == Some(shape))
    });
    alike.take(most as usize).count() as u32
}

/// The version of the job that the allocation's replacement would run.
///
/// Until a group's canaries are promoted, Nomad replaces its other allocations at their old version.
pub async fn job_of_replacement(
    cluster: &Cluster,
    latest: &Arc<Job>,
    alloc: &seen::Alloc,
) -> Result<Arc<Job>, ClientError> {
    let has_canaries = latest.group(&alloc.task_group).is_some_and(|group| latest.has_canaries(group));
    if !has_canaries || alloc.is_canary() {
        return Ok(latest.clone());
    }
    let deployment = cluster.nomad.latest_deployment(&latest.key()).await?;
    if deployment.is_some_and(|deployment| deployment.has_promoted(&alloc.task_group)) {
        return Ok(latest.clone());
    }
    match cluster.nomad.find::<seen::AllocWithJob>(&alloc.namespace, &["allocation", &alloc.id]).await? {
        Some(own) => Ok(Arc::new(Job::parse(own.job)?)),
        None => Ok(latest.clone()),
    }
}

/// How many of `count` replacements Nomad would place now, without evicting anything.
pub async fn ask(cluster: &Cluster, trial: &Trial<'_>, mut count: u32) -> Result<Fit, ClientError> {
    if trial.is_particular() {
        cluster.read_details(|_| true).await?;
        cluster.read_volumes().await?;
    }
    let mut why_no_more = None;
    while count > 0 {
        let body = json!({ "Job": cluster.read(|view| trial.job(view, count)) });
        let plan: seen::Plan =
            cluster.nomad.write(&trial.alloc.namespace, &["job", TRIAL_JOB, "plan"], &body).await?;
        let preempted = plan.annotations.and_then(|it| it.preempted_allocs).unwrap_or_default();
        if !preempted.is_empty() {
            why_no_more = Some("it would evict other work".into());
            count /= 2;
            continue;
        }
        if let Some(failure) = plan.unplaced.iter().flat_map(BTreeMap::values).next() {
            count = count.saturating_sub(failure.coalesced_failures.saturating_add(1));
            why_no_more = Some(describe(failure));
        }
        break;
    }
    Ok(Fit { count, why_no_more })
}

/// Such as "memory exhausted on 3 nodes".
pub fn describe(failure: &seen::Failure) -> String {
    let mut nodes_by_reason: BTreeMap<String, u32> = BTreeMap::new();
    for (dimension, nodes) in failure.dimension_exhausted.iter().flatten() {
        nodes_by_reason.insert(format!("{dimension} exhausted"), *nodes);
    }
    for (rule, nodes) in failure.constraint_filtered.iter().flatten() {
        *nodes_by_reason.entry(reason_for_real_job(rule).into()).or_default() += nodes;
    }
    if nodes_by_reason.is_empty() {
        return "no node is ready and eligible in its datacenters and pool".into();
    }
    let parts = nodes_by_reason.into_iter().map(|(reason, nodes)| match nodes {
        1 => format!("1 node: {reason}"),
        _ => format!("{nodes} nodes: {reason}"),
    });
    parts.collect::<Vec<_>>().join("; ")
}
