//! What runs on a node, in a fleet drain, in a job or on a volume, and what has moved.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    time::SystemTime,
};

use unmoor_state::model::{DEFAULT_NAMESPACE, FleetPhase, JobKey, State};

use super::{Call, lookup, wording::system_time};
use crate::{
    api::{self, Error, find_fleet_drain, links::NodeLink},
    nomad::{
        cluster::{Kind, View},
        seen,
    },
    server::{ApiResult, WorkSubject, json},
    wire::work::{AllocRow, GroupHealth, MoveRow, Work, WorkStatus},
};

/// Nomad is asked for what has ended on each node, so a fleet drain shows the moves of only this many.
const MAX_NODES_WITH_MOVES: usize = 10;

/// The allocations of one subject.
struct Selection {
    present: Vec<seen::Alloc>,
    /// Those that may have moved, ended ones included.
    past: Vec<seen::Alloc>,
    /// Earlier moves belong to something else.
    moves_since: SystemTime,
}

pub async fn show(call: Call) -> ApiResult {
    let subject = WorkSubject::from_query(&call.query)?;
    let selection = select(&call, &subject).await?;
    json(call.cluster().read(|view| work(view, &subject, &selection)), 1)
}

async fn select(call: &Call, subject: &WorkSubject) -> Result<Selection, Error> {
    let cluster = call.cluster();
    let engine = &call.attachment.reader().await?.engine;
    match subject {
        WorkSubject::Node(typed) => {
            let (id, _) = cluster.read(|view| lookup::machine(view, typed, api::lookup::SHORT_PREFIX))?;
            let drain_began = engine.drain_progress(&id).ok().and_then(|drain| drain.started_at);
            Ok(Selection {
                present: cluster.read(|view| view.allocs_on(&id).cloned().collect()),
                past: list_allocs(call, DEFAULT_NAMESPACE, "node", &id).await?,
                moves_since: drain_began.unwrap_or(SystemTime::UNIX_EPOCH),
            })
        }
        WorkSubject::FleetDrain(typed) => {
            let nodes = engine.inspect(|_, state| FleetNodes::of(state, typed))??;
            let mut past = Vec::new();
            for node in &nodes.latest {
                past.extend(list_allocs(call, DEFAULT_NAMESPACE, "node", node).await?);
            }
            let is_left = |alloc: &&seen::Alloc| nodes.draining.contains(&alloc.node);
            let present = cluster.read(|view| view.allocs.values().filter(is_left).cloned().collect());
            Ok(Selection { present, past, moves_since: nodes.since })
        }
        WorkSubject::Job(key) => Ok(Selection {
            present: cluster.read(|view| view.allocs_of(key).cloned().collect()),
            past: list_allocs(call, &key.namespace, "job", &key.id).await?,
            moves_since: SystemTime::UNIX_EPOCH,
        }),
        WorkSubject::Volume(key) => {
            let past: Vec<seen::Alloc> = cluster.read(|view| {
                let holders = view.claims().filter(|claim| claim.volume == key);
                holders.map(|claim| view.allocs.get(&claim.alloc.id).unwrap_or(claim.alloc).clone()).collect()
            });
            let present = past.iter().filter(|alloc| !alloc.has_ended()).cloned().collect();
            Ok(Selection { present, past, moves_since: SystemTime::UNIX_EPOCH })
        }
    }
}

/// Of a node or a job. While Nomad is away there are none, and the first screen says why.
async fn list_allocs(call: &Call, namespace: &str, kind: &str, id: &str) -> Result<Vec<seen::Alloc>, Error> {
    if call.cluster().outage().is_some() {
        return Ok(Vec::new());
    }
    let path = [kind, id, "allocations"];
    Ok(call.attachment.nomad().find(namespace, &path).await?.unwrap_or_default())
}

/// By Nomad's IDs.
struct FleetNodes {
    draining: BTreeSet<String>,
    /// Those whose drains began last.
    latest: Vec<String>,
    since: SystemTime,
}

impl FleetNodes {
    fn of(state: &State, typed: &str) -> Result<Self, Error> {
        let fleet_drain = find_fleet_drain(state, typed)?;
        let in_phase = |phase| state.nodes_in_phase(fleet_drain.id, phase);
        let mut begun: Vec<_> = FleetPhase::BEGUN.into_iter().flat_map(in_phase).collect();
        begun.sort_by_key(|node| Reverse(node.last_drain.as_ref().map(|last| last.started_at)));
        Ok(Self {
            draining: in_phase(FleetPhase::Draining).map(|node| node.profile.name.to_string()).collect(),
            latest: begun
                .iter()
                .take(MAX_NODES_WITH_MOVES)
                .map(|node| node.profile.name.to_string())
                .collect(),
            since: api::system_time(state, fleet_drain.created_at),
        })
    }
}

fn work(view: &View, subject: &WorkSubject, selection: &Selection) -> Work {
    let past: HashMap<&str, &seen::Alloc> = selection.past.iter().map(|alloc| (&*alloc.id, alloc)).collect();
    let mut groups: BTreeSet<(JobKey, &str)> =
        selection.present.iter().map(|alloc| (alloc.job_key(), &*alloc.task_group)).collect();
    let mut moves = Vec::new();
    for alloc in &selection.past {
        let next = &*alloc.next_allocation;
        let replacement = view.allocs.get(next).or(past.get(next).copied());
        let Some(row) = move_row(view, alloc, replacement) else { continue };
        if row.started_at >= selection.moves_since {
            groups.insert((alloc.job_key(), &alloc.task_group));
            moves.push(row);
        }
    }
    if let WorkSubject::Job(key) = subject
        && let Some(job) = view.jobs.get(key)
    {
        groups.extend(job.groups().map(|group| (key.clone(), &*group.name)));
    }
    Work::new(
        groups.iter().filter_map(|(job, group)| group_health(view, job, group)).collect(),
        selection.present.iter().map(|alloc| alloc_row(view, alloc)).collect(),
        moves,
    )
}

fn group_health(view: &View, key: &JobKey, name: &str) -> Option<GroupHealth> {
    let job = view.jobs.get(key).filter(|job| job.kind() == Kind::Service && !job.seen.stop)?;
    let group = job.group(name)?;
    let count = view.own_count(key, group);
    Some(GroupHealth {
        job: key.into(),
        group: name.into(),
        count,
        healthy: view.healthy_count(key, name),
        floor: count.saturating_sub(group.max_parallel()),
    })
}

fn status(view: &View, alloc: &seen::Alloc) -> WorkStatus {
    match &*alloc.client_status {
        "complete" => WorkStatus::Ended,
        "failed" => WorkStatus::Failed,
        "lost" => WorkStatus::Lost,
        "pending" | "running" if alloc.is_stopping() => WorkStatus::Stopping,
        "pending" => WorkStatus::Starting,
        "running" => WorkStatus::of_running(view.health(alloc)),
        _ => WorkStatus::Unknown,
    }
}

pub fn node_of(alloc: &seen::Alloc) -> NodeLink {
    NodeLink { id: alloc.node.clone(), name: alloc.node_name.clone() }
}

fn alloc_row(view: &View, alloc: &seen::Alloc) -> AllocRow {
    AllocRow {
        id: alloc.id.clone(),
        name: alloc.name.clone(),
        job: (&alloc.job_key()).into(),
        node: node_of(alloc),
        status: status(view, alloc),
        since: Some(system_time(alloc.modify_time)),
    }
}

/// `None` unless the allocation was migrated or lost. One whose replacement has ended since is no longer known.
fn move_row(view: &View, alloc: &seen::Alloc, replacement: Option<&seen::Alloc>) -> Option<MoveRow> {
    let was_migrated = alloc.desired_transition.migrate == Some(true);
    let was_lost = matches!(&*alloc.client_status, "lost" | "unknown");
    let has_moved = match replacement {
        Some(_) => was_migrated || was_lost,
        None => view.unplaced.contains(&alloc.id),
    };
    if !has_moved {
        return None;
    }
    let started_at = replacement.map_or(alloc.modify_time, |it| it.create_time.min(alloc.modify_time));
    Some(MoveRow {
        name: alloc.name.clone(),
        job: (&alloc.job_key()).into(),
        from: node_of(alloc),
        to: replacement.map(node_of),
        started_at: system_time(started_at),
        stopped_at: alloc.has_ended().then(|| system_time(alloc.modify_time)),
        running_at: replacement.and_then(seen::Alloc::started_at),
        status: replacement.map_or(WorkStatus::Unplaced, |it| status(view, it)),
    })
}
