//! `/v1/unmoor/work`: what runs on a node, in a fleet drain, in a job or on a volume, and what has moved.

use std::{collections::BTreeSet, sync::Arc};

use unmoor_state::model::{
    Alloc, AllocId, Area, ClientStatus, FleetPhase, JobKey, JobKind, Level, Membership, State, StopReason,
    Timestamp, VolumeKey,
};

use super::volumes;
use crate::{
    api::{
        Error, HostView, find_fleet_drain,
        links::NodeLink,
        lookup, system_time,
        wording::ids::{IdLength, shown_id},
    },
    server::{
        access::READ_VOLUME,
        reply::{ApiResult, json},
        request::{QueryParams, RequestContext},
    },
    wire::work::{AllocRow, GroupHealth, MoveRow, Work, WorkStatus},
};

/// Whose work a request asks for. A node and a fleet drain are as they were typed.
pub enum WorkSubject {
    Node(String),
    FleetDrain(String),
    Job(JobKey),
    Volume(VolumeKey),
}

impl WorkSubject {
    pub fn from_query(query: &QueryParams) -> Result<Self, Error> {
        query.allow_only(&["node", "fleet", "job", "volume"])?;
        match ["node", "fleet", "job", "volume"].map(|name| query.text(name)) {
            [Some(node), None, None, None] => Ok(Self::Node(node.into())),
            [None, Some(fleet_drain), None, None] => Ok(Self::FleetDrain(fleet_drain.into())),
            [None, None, Some(job), None] => Ok(Self::Job(query.job_key(job))),
            [None, None, None, Some(volume)] => Ok(Self::Volume(query.volume_key(volume))),
            _ => Err(Error::invalid("give exactly one of `node`, `fleet`, `job` and `volume`")),
        }
    }
}

/// The allocations of one subject.
struct Selection<'s> {
    /// Those to list, unless they have ended.
    present: Vec<&'s Arc<Alloc>>,
    /// Those that may have moved.
    past: Vec<&'s Arc<Alloc>>,
    /// Earlier moves belong to something else.
    moves_since: Timestamp,
}

impl<'s> Selection<'s> {
    fn of(allocs: impl Iterator<Item = &'s Arc<Alloc>>) -> Self {
        let present: Vec<_> = allocs.collect();
        Self { past: present.clone(), present, moves_since: Timestamp::EPOCH }
    }
}

pub async fn show(request: RequestContext) -> ApiResult {
    let subject = WorkSubject::from_query(&request.query)?;
    check_access(&request, &subject)?;
    let snapshot = request.state();
    let projected = HostView::new(request.context(), &snapshot).map(|view| project(view, &subject));
    let state = projected.as_ref().unwrap_or(&snapshot);

    let mut selection = select(state, &subject)?;
    selection.present.retain(|alloc| is_present(alloc) && request.access.allows(&alloc.job.namespace));
    selection.past.retain(|alloc| request.access.allows(&alloc.job.namespace));
    let moves: Vec<(&Arc<Alloc>, MoveRow)> = selection
        .past
        .iter()
        .filter_map(|alloc| Some((*alloc, move_row(state, alloc, selection.moves_since)?)))
        .collect();

    let involved = selection.present.iter().chain(moves.iter().map(|(alloc, _)| alloc));
    let mut groups: BTreeSet<(&JobKey, &str)> = involved.map(|alloc| (&alloc.job, &*alloc.group)).collect();
    if let WorkSubject::Job(key) = &subject
        && let Some(job) = state.job(key)
    {
        groups.extend(job.spec.groups.iter().map(|group| (key, &*group.name)));
    }
    let work = Work::new(
        groups.into_iter().filter_map(|(job, group)| group_health(state, job, group)).collect(),
        selection.present.iter().map(|alloc| alloc_row(state, alloc)).collect(),
        moves.into_iter().map(|(_, row)| row).collect(),
    );
    json(work, snapshot.index())
}

fn check_access(request: &RequestContext, subject: &WorkSubject) -> Result<(), Error> {
    let caller = &request.access.caller;
    match subject {
        WorkSubject::Node(_) | WorkSubject::FleetDrain(_) => caller.require_level(Area::Node, Level::Read),
        WorkSubject::Job(key) => request.access.require(&key.namespace),
        WorkSubject::Volume(key) => caller.require_capability(&key.namespace, READ_VOLUME),
    }
}

/// A state of an attached engine that holds the subject's allocations. It has those of a draining node already.
fn project(mut view: HostView<'_>, subject: &WorkSubject) -> State {
    match subject {
        WorkSubject::Node(id) => drop(view.project(id)),
        WorkSubject::FleetDrain(_) => {}
        WorkSubject::Job(key) => drop(view.project_group(&key.id)),
        WorkSubject::Volume(key) => view.project_volume(&key.id),
    }
    view.state
}

fn select<'s>(state: &'s State, subject: &WorkSubject) -> Result<Selection<'s>, Error> {
    match subject {
        WorkSubject::Node(typed) => {
            let (id, _) = lookup::machine(state, typed, lookup::SHORT_PREFIX)?;
            let last_drain = state.node(id).and_then(|node| node.last_drain.as_ref());
            let moves_since = last_drain.map_or(Timestamp::EPOCH, |last| last.started_at);
            Ok(Selection { moves_since, ..Selection::of(state.allocs_on(id)) })
        }
        WorkSubject::FleetDrain(typed) => {
            let fleet_drain = find_fleet_drain(state, typed)?;
            let allocs_in =
                |phase| state.nodes_in_phase(fleet_drain.id, phase).flat_map(|node| state.allocs_on(node.id));
            Ok(Selection {
                present: allocs_in(FleetPhase::Draining).collect(),
                past: FleetPhase::BEGUN.into_iter().flat_map(allocs_in).collect(),
                moves_since: fleet_drain.created_at,
            })
        }
        WorkSubject::Job(key) => Ok(Selection::of(state.allocs_of(key))),
        WorkSubject::Volume(key) => {
            if !state.is_attached() {
                volumes::find(state, key)?;
            }
            let holders = state.attachments_of(key).flat_map(|attachment| attachment.claims.keys());
            // A replacement has no claim while it waits for the volume.
            let with_replacement =
                |id: &AllocId| [Some(*id), state.alloc(*id).and_then(|alloc| alloc.next())];
            let ids: BTreeSet<AllocId> = holders.flat_map(with_replacement).flatten().collect();
            Ok(Selection::of(ids.into_iter().filter_map(|id| state.alloc(id))))
        }
    }
}

/// A host lists only what is still there, even on a lost node.
fn is_present(alloc: &Alloc) -> bool {
    alloc.host.is_some() || !alloc.has_ended()
}

fn group_health(state: &State, key: &JobKey, name: &str) -> Option<GroupHealth> {
    let job = state.job(key).filter(|job| job.spec.kind == JobKind::Service)?;
    let group = job.wanted_group(name)?;
    Some(GroupHealth {
        job: key.into(),
        group: if state.is_attached() { String::new() } else { name.into() },
        count: group.count,
        healthy: state.serving(key, name),
        floor: group.floor(),
    })
}

fn status(alloc: &Alloc) -> WorkStatus {
    match alloc.observed.status {
        ClientStatus::Complete => WorkStatus::Ended,
        ClientStatus::Failed => WorkStatus::Failed,
        ClientStatus::Lost => WorkStatus::Lost,
        ClientStatus::Unknown => WorkStatus::Unknown,
        _ if alloc.desired.stop.is_some() => WorkStatus::Stopping,
        ClientStatus::Pending => WorkStatus::Starting,
        ClientStatus::Running => WorkStatus::of_running(alloc.observed.healthy),
    }
}

fn node_of(state: &State, alloc: &Alloc) -> NodeLink {
    NodeLink::new(state, alloc.node, &alloc.node_name)
}

fn alloc_row(state: &State, alloc: &Alloc) -> AllocRow {
    AllocRow {
        id: shown_id(state, alloc.id, IdLength::Full),
        name: alloc.name(),
        job: (&alloc.job).into(),
        node: node_of(state, alloc),
        status: status(alloc),
        since: alloc.host.is_none().then(|| system_time(state, alloc.modified_at)),
    }
}

/// When the allocation began to leave its node, and its replacement. A host's move is known only while it lasts.
fn departure<'s>(state: &'s State, alloc: &Alloc) -> Option<(Timestamp, Option<&'s Arc<Alloc>>)> {
    if alloc.kind.is_per_node() {
        return None;
    }
    if alloc.host.is_some() {
        return Some((state.intent_for(alloc)?.created_at, state.host_replacement(alloc)));
    }
    if matches!(alloc.desired.stop, Some(StopReason::Updated | StopReason::Rescheduled)) {
        return None;
    }
    match alloc.next() {
        Some(next) => state.alloc(next).map(|next| (next.created_at, Some(next))),
        None if alloc.desired.membership == Membership::Vacated => Some((alloc.modified_at, None)),
        None => None,
    }
}

fn move_row(state: &State, alloc: &Alloc, since: Timestamp) -> Option<MoveRow> {
    let (placed_at, replacement) = departure(state, alloc)?;
    let stopped_at = alloc.observed.ended_at;
    // A replacement that waited for room is younger than the end of what it replaces.
    let started_at = stopped_at.map_or(placed_at, |stopped_at| stopped_at.min(placed_at));
    if started_at < since {
        return None;
    }
    let running_at = replacement.and_then(|it| it.observed.started_at).filter(|_| alloc.host.is_none());
    Some(MoveRow {
        name: alloc.name(),
        job: (&alloc.job).into(),
        from: node_of(state, alloc),
        to: replacement.map(|it| node_of(state, it)),
        started_at: system_time(state, started_at),
        stopped_at: stopped_at.map(|at| system_time(state, at)),
        running_at: running_at.map(|at| system_time(state, at)),
        status: replacement.map_or(WorkStatus::Unplaced, |it| status(it)),
    })
}
