//! A real Nomad cluster as records, so that the planners can reason about it. Nothing made here is stored.
//!
//! Node pools, drivers and host volumes become constraints. Ports, disk, devices and claims are left out.

use std::{sync::Arc, time::Duration};

use unmoor_state::model::*;

use super::seen;
use crate::{
    text::named,
    wire::nomad::{KINDS, client_status, node_status},
};

const POOL: &str = "${attr.nomad.pool}";
/// Every record has this index, so that every allocation runs its job's present version.
const INDEX: Index = 1;

/// Go's zero time, in the year 1, is none.
fn timestamp(text: Option<&String>) -> Option<Timestamp> {
    let (clock, east) = match text?.strip_suffix('Z') {
        Some(clock) => (clock, 0),
        None => {
            let (clock, zone) = text?.split_at_checked(text?.len().checked_sub(6)?)?;
            let (hours, minutes) = zone.get(1..)?.split_once(':')?;
            let minutes = i64::from(hours.parse::<u8>().ok()?) * 60 + i64::from(minutes.parse::<u8>().ok()?);
            (clock, if zone.starts_with('-') { -minutes } else { minutes })
        }
    };
    let local = humantime::parse_rfc3339_weak(clock).ok()?.duration_since(std::time::UNIX_EPOCH).ok()?;
    Some(Timestamp::from_nanos(nanos(local).saturating_sub(east * 60_000_000_000)))
}

fn resources(room: &seen::Room) -> Resources {
    Resources { cpu: room.cpu.cpu_shares, memory_mb: room.memory.megabytes }
}

fn instances(all: &seen::Map<seen::Instance>, kind: PluginKind) -> impl Iterator<Item = PluginInstance> {
    all.iter().flatten().map(move |(id, instance)| {
        let info = instance.node_info.clone().unwrap_or_default();
        PluginInstance {
            healthy: instance.healthy,
            max_volumes: info.max_volumes,
            topology: info.accessible_topology.and_then(|it| it.segments).unwrap_or_default(),
            ..PluginInstance::new(id, kind, &info.id)
        }
    })
}

/// Nomad's own, and those that stand for the node's drivers, host volumes and pool.
pub fn attributes(node: &seen::Node) -> Labels {
    let mut attributes = node.attributes.clone().unwrap_or_default();
    let drivers = node.drivers.iter().flatten().filter(|(_, driver)| driver.healthy);
    attributes.extend(drivers.map(|(name, _)| (format!("nomad.driver.{name}"), "1".into())));
    attributes.extend(
        node.host_volumes.iter().flatten().map(|(name, _)| (format!("nomad.volume.{name}"), "1".into())),
    );
    attributes.insert("nomad.pool".into(), node.node_pool.clone());
    attributes
}

pub fn node(node: &seen::Node, now: Timestamp) -> Option<Record> {
    let room = |room: &Option<seen::Room>| room.as_ref().map(resources).unwrap_or_default();
    let profile = Profile {
        problem: String::new(),
        name: node.name.as_str().into(),
        alias: None,
        datacenter: node.datacenter.as_str().into(),
        class: node.node_class.clone(),
        attributes: attributes(node),
        meta: node.meta.clone().unwrap_or_default(),
        capacity: room(&node.node_resources).minus(room(&node.reserved_resources)),
        plugins: instances(&node.controllers, PluginKind::Controller)
            .chain(instances(&node.mounters, PluginKind::Node))
            .collect(),
    };
    let drain = node.drain_strategy.as_ref().map(|drain| {
        let started_at = timestamp(drain.started_at.as_ref()).unwrap_or(now);
        let deadline = match drain.deadline {
            0 => Deadline::Never,
            ..0 => Deadline::Now,
            span => Deadline::After(Duration::from_nanos(span.unsigned_abs())),
        };
        let spec = DrainSpec { deadline, ignore_system_jobs: drain.ignore_system_jobs };
        let force_at =
            timestamp(drain.force_deadline.as_ref()).or((deadline == Deadline::Now).then_some(started_at));
        Drain {
            spec,
            started_at,
            force_at,
            stage: Stage::Work,
            stage_since: started_at,
            keeps_budgets: false,
        }
    });
    Some(Record::Node(Arc::new(Node {
        id: node.id.parse().ok()?,
        secret: SecretHash::of(""),
        session: None,
        profile: Arc::new(profile),
        status: [NodeStatus::Ready, NodeStatus::Down, NodeStatus::Disconnected]
            .into_iter()
            .find(|status| node_status(*status) == node.status)
            .unwrap_or(NodeStatus::Initializing),
        status_since: now,
        braked_at: None,
        fenced: false,
        eligible: node.scheduling_eligibility == "eligible" && drain.is_none(),
        drain,
        last_drain: None,
        fleet_member: None,
        host: None,
        events: Vec::new(),
        create_index: INDEX,
        modify_index: INDEX,
    })))
}

fn constraints(rules: &seen::List<seen::Constraint>) -> Vec<Constraint> {
    let side = |text: &str| if text == "${node.pool}" { POOL.to_owned() } else { text.to_owned() };
    let rule = |rule: &seen::Constraint| {
        let operator = named(&Operator::SPELLINGS, &rule.operand)?;
        (operator != Operator::DistinctHosts || rule.right != "false")
            .then(|| Constraint::new(&side(&rule.left), operator, &side(&rule.right)))
    };
    rules.iter().flatten().filter_map(rule).collect()
}

fn needs(what: &str, name: &str) -> Constraint {
    Constraint::new(&format!("${{attr.nomad.{what}.{name}}}"), Operator::IsSet, "")
}

fn task(task: &seen::Task, kind: JobKind) -> Task {
    let asked = task.resources.clone().unwrap_or_default();
    Task {
        resources: Resources { cpu: asked.cpu, memory_mb: asked.memory },
        constraints: [constraints(&task.constraints), vec![needs("driver", &task.driver)]].concat(),
        shutdown_delay: Duration::from_nanos(task.shutdown_delay),
        plugin: task.plugin.as_ref().map(|plugin| PluginTask {
            id: plugin.id.as_str().into(),
            kind: named(&PluginKind::SPELLINGS, &plugin.kind).unwrap_or(PluginKind::Monolith),
            health_timeout: Duration::ZERO,
        }),
        ..Task::new(&task.name, kind, "")
    }
}

fn group(seen: &seen::Group, kind: JobKind) -> Group {
    let mut group =
        Group::new(&seen.name, kind, seen.tasks.iter().flatten().map(|it| task(it, kind)).collect());
    group.count = seen.count;
    group.constraints = constraints(&seen.constraints);
    group.shutdown_delay = Duration::from_nanos(seen.shutdown_delay.unwrap_or(0));
    if let Some(migrate) = &seen.migrate {
        group.migrate.max_parallel = migrate.max_parallel;
        group.migrate.min_healthy_time = Duration::from_nanos(migrate.min_healthy_time);
    }
    for (name, volume) in seen.volumes.iter().flatten() {
        let mut request = VolumeRequest {
            per_alloc: volume.per_alloc,
            read_only: volume.read_only,
            ..VolumeRequest::new(name, &volume.source)
        };
        request.modes.access = named(&Access::SPELLINGS, &volume.access_mode).unwrap_or(request.modes.access);
        match &*volume.kind {
            "csi" => group.volumes.push(request),
            _ => group.constraints.extend((!volume.per_alloc).then(|| needs("volume", &volume.source))),
        }
    }
    group
}

pub fn job(job: &seen::Job) -> Option<Arc<Job>> {
    let kind = named(&KINDS, &job.kind)?;
    let mut spec =
        JobSpec::new(&job.id, kind, job.task_groups.iter().flatten().map(|it| group(it, kind)).collect());
    spec.datacenters = job.datacenters.clone().unwrap_or(spec.datacenters);
    spec.constraints = constraints(&job.constraints);
    spec.constraints
        .extend((job.node_pool != "all").then(|| Constraint::new(POOL, Operator::Equal, &job.node_pool)));
    Some(Arc::new(Job {
        key: JobKey::new(&job.namespace, &job.id),
        revision: INDEX,
        version: 0,
        stopped: job.stop,
        spec: Arc::new(spec),
        source: None,
        submitted_at: Timestamp::EPOCH,
        create_index: INDEX,
        rollout: None,
    }))
}

/// `None` for one that has ended. Without its job, it only takes up room.
pub fn alloc(alloc: &seen::Alloc, job: Option<&Arc<Job>>) -> Option<Record> {
    let statuses = [ClientStatus::Pending, ClientStatus::Running, ClientStatus::Unknown];
    let status = statuses.into_iter().find(|status| client_status(*status) == alloc.client_status)?;
    let is_leaving = alloc.desired_status != "run" || alloc.desired_transition.migrate == Some(true);
    let tasks = alloc.allocated_resources.iter().flat_map(|all| all.tasks.iter().flatten());

    Some(Record::Alloc(Arc::new(Alloc {
        id: alloc.id.parse().ok()?,
        template: Arc::new(AllocTemplate {
            job: JobKey::new(&alloc.namespace, &alloc.job),
            revision: INDEX,
            kind: named(&KINDS, &alloc.job_type).or(job.map(|job| job.spec.kind)).unwrap_or(JobKind::Service),
            group: alloc.task_group.as_str().into(),
            resources: tasks.fold(Resources::default(), |sum, (_, room)| sum.plus(resources(room))),
            rollout: false,
            is_plugin: job.is_some_and(|job| job.spec.plugins().next().is_some()),
            tier: 0,
        }),
        index: alloc.index().unwrap_or(0),
        node: alloc.node.parse().ok()?,
        node_name: alloc.node_name.as_str().into(),
        eval: EvalId::MIN,
        score: 0,
        previous: None,
        next: None,
        followup: None,
        host: None,
        attempts: Default::default(),
        created_at: Timestamp::from_nanos(alloc.create_time),
        modified_at: Timestamp::from_nanos(alloc.modify_time),
        create_index: INDEX,
        modify_index: INDEX,
        desired: Desired {
            membership: if is_leaving || status == ClientStatus::Unknown {
                Membership::Retired
            } else {
                Membership::Current
            },
            stop: is_leaving.then_some(StopReason::Drained),
            skip_shutdown_delay: false,
            hold: None,
            force_reschedule: false,
        },
        observed: Observed {
            status,
            healthy: alloc.deployment_status.as_ref().and_then(|it| it.healthy).map(|_| true),
            report_sequence: None,
            end_confirmed: false,
            unknown: None,
            tasks: None,
            started_at: (status != ClientStatus::Pending).then_some(Timestamp::from_nanos(alloc.create_time)),
            ended_at: None,
        },
    })))
}

/// Imports a blocked evaluation, with Nomad's own reasons why its allocations fit nowhere.
pub fn blocked_eval(eval: &seen::Eval, job: &Job) -> Option<Record> {
    if eval.status != "blocked" {
        return None;
    }
    let placement_failure = |failure: &seen::Failure| PlacementFailure {
        allocs: failure.coalesced_failures.saturating_add(1),
        filtered: failure.constraint_filtered.clone().unwrap_or_default(),
        exhausted: failure.dimension_exhausted.clone().unwrap_or_default(),
        ..PlacementFailure::default()
    };
    Some(Record::Eval(Arc::new(Eval {
        id: eval.id.parse().ok()?,
        job: job.key.clone(),
        revision: INDEX,
        kind: job.spec.kind,
        priority: job.spec.priority,
        trigger: Trigger::QueuedAllocs,
        status: EvalStatus::Blocked,
        node: None,
        wait_until: None,
        previous: None,
        deployment: None,
        blocked: None,
        unplaced: eval
            .unplaced
            .iter()
            .flatten()
            .map(|(group, failure)| (group.as_str().into(), placement_failure(failure)))
            .collect(),
        created_at: Timestamp::from_nanos(eval.create_time),
        modified_at: Timestamp::from_nanos(eval.create_time),
        create_index: INDEX,
        modify_index: INDEX,
    })))
}

pub fn volume(volume: &seen::Volume) -> Record {
    let spec = VolumeSpec {
        external_id: volume.id.clone(),
        plugin: volume.plugin.as_str().into(),
        capabilities: Access::SPELLINGS
            .map(|(_, access)| Modes { access, medium: AttachmentMode::FileSystem })
            .into(),
        topologies: volume
            .topologies
            .iter()
            .flatten()
            .flatten()
            .filter_map(|it| it.segments.clone())
            .collect(),
        ..VolumeSpec::default()
    };
    Record::Volume(Arc::new(Volume {
        key: VolumeKey::new(&volume.namespace, &volume.id),
        spec: Arc::new(spec),
        deleting_until: None,
        suspects: Vec::new(),
        events: Vec::new(),
        created_at: Timestamp::EPOCH,
        modified_at: Timestamp::EPOCH,
        create_index: INDEX,
        modify_index: INDEX,
    }))
}

pub fn plugin(plugin: &seen::Plugin) -> Record {
    Record::Plugin(Arc::new(Plugin {
        id: plugin.id.as_str().into(),
        provider: String::new(),
        version: String::new(),
        controller_required: plugin.controller_required,
        capabilities: Default::default(),
        hosted: false,
        created_at: Timestamp::EPOCH,
        modified_at: Timestamp::EPOCH,
        create_index: INDEX,
        modify_index: INDEX,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_in_any_zone() {
        let hour = Some(Timestamp::EPOCH + Duration::from_secs(3600));
        let cases = [
            ("1970-01-01T01:00:00Z", hour),
            ("1970-01-01T06:30:00.000+05:30", hour),
            ("1970-01-01T00:00:00-01:00", hour),
            ("0001-01-01T00:00:00Z", None),
            ("ééé", None),
            ("", None),
        ];
        for (text, expected) in cases {
            assert_eq!(timestamp(Some(&text.into())), expected, "{text}");
        }
    }
}
