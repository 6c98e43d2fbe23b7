//! A node as Nomad shows it.

use serde_json::{Map, Value, json};
use unmoor_state::model::{
    Deadline, Drain, DrainStatus, LastDrain, Node, NodeEvent, NodeEventKind, PluginKind, State, nanos,
};

use super::{merged, time};
use crate::api::labels::node_status;

pub fn node_stub(state: &State, node: &Node) -> Value {
    let description = if node.fenced {
        "declared powered off"
    } else if node.braked_at.is_some() {
        "held by the brake"
    } else {
        &node.profile.problem
    };
    json!({
        "ID": node.id,
        "Name": node.profile.name,
        "Datacenter": node.profile.datacenter,
        "NodeClass": node.profile.class,
        "NodePool": "default",
        "Version": node.profile.attributes.get("unmoor.version").map_or("", String::as_str),
        "Drivers": { "raw_exec": { "Detected": true, "Healthy": true } },
        "Status": node_status(node.status),
        "StatusDescription": description,
        "SchedulingEligibility": if node.eligible { "eligible" } else { "ineligible" },
        "Drain": node.drain.is_some(),
        "LastDrain": node.last_drain.as_ref().map(|last| last_drain(state, last)),
        "CreateIndex": node.create_index,
        "ModifyIndex": node.modify_index,
    })
}

/// The fields that a listing adds for `resources=true`.
pub fn node_resources(node: &Node) -> Value {
    let resources = |cpu: u64, memory: u64| json!({ "Cpu": { "CpuShares": cpu }, "Memory": { "MemoryMB": memory }, "Disk": { "DiskMB": 0 } });
    json!({
        "NodeResources": resources(node.profile.capacity.cpu, node.profile.capacity.memory_mb),
        "ReservedResources": resources(0, 0),
    })
}

/// The field that a listing adds for `os=true`.
pub fn node_os(node: &Node) -> Value {
    json!({ "Attributes": { "os.name": node.profile.attributes.get("os.name").map_or("", String::as_str) } })
}

pub fn node(state: &State, node: &Node) -> Value {
    let plugins = |pick: fn(PluginKind) -> bool| {
        let picked = node.profile.plugins.iter().filter(|plugin| pick(plugin.kind));
        picked
            .map(|plugin| (plugin.id.to_string(), super::volume::instance(plugin, node.status)))
            .collect::<Map<_, _>>()
    };
    let more = json!({
        "CSIControllerPlugins": plugins(PluginKind::controls),
        "CSINodePlugins": plugins(PluginKind::mounts),
        "Attributes": node.profile.attributes,
        "Meta": node.profile.meta,
        "DrainStrategy": node.drain.as_ref().map(|drain| strategy(state, drain)),
        "Events": node.events.iter().map(|it| event(state, it)).collect::<Value>(),
        "StatusUpdatedAt": state.time_of_day(node.status_since).0 / 1_000_000_000,
    });
    merged(merged(node_stub(state, node), node_resources(node)), more)
}

fn strategy(state: &State, drain: &Drain) -> Value {
    json!({
        "Deadline": match drain.spec.deadline {
            Deadline::Never => 0,
            Deadline::After(span) => nanos(span),
            Deadline::Now => -1_000_000_000,
        },
        "IgnoreSystemJobs": drain.spec.ignore_system_jobs,
        "ForceDeadline": drain.force_at.map(|at| time(state, at)),
        "StartedAt": time(state, drain.started_at),
    })
}

fn last_drain(state: &State, last: &LastDrain) -> Value {
    json!({
        "Status": match last.status {
            DrainStatus::Draining => "draining",
            DrainStatus::Complete => "complete",
            DrainStatus::Canceled => "canceled",
        },
        "StartedAt": state.time_of_day(last.started_at).to_string(),
        "UpdatedAt": state.time_of_day(last.updated_at).to_string(),
        "AccessorID": super::alloc::id_or_empty(last.by),
        "OverriddenBudgets": last.overridden_budgets.iter().map(ToString::to_string).collect::<Value>(),
        "Meta": (!last.meta.is_empty()).then_some(&last.meta),
    })
}

fn event(state: &State, event: &NodeEvent) -> Value {
    let plain = |subsystem, message: &str| (subsystem, message.to_owned(), Value::Null);
    let (subsystem, message, details) = match &event.what {
        NodeEventKind::Registered => plain("Cluster", "Node registered"),
        NodeEventKind::Reregistered => plain("Cluster", "Node re-registered"),
        NodeEventKind::MarkedEligible => plain("Cluster", "Node marked as eligible for scheduling"),
        NodeEventKind::MarkedIneligible => plain("Cluster", "Node marked as ineligible for scheduling"),
        NodeEventKind::HeartbeatMissed { braked: false } => plain("Cluster", "Node heartbeat missed"),
        NodeEventKind::HeartbeatMissed { braked: true } => {
            ("Cluster", "Node heartbeat missed".into(), json!({ "brake": "true" }))
        }
        NodeEventKind::BrakeLifted => plain("Cluster", "Node released by the brake"),
        NodeEventKind::Reconnected => plain("Cluster", "Node reregistered by heartbeat"),
        NodeEventKind::Fenced { reason } => {
            ("Cluster", "Node declared powered off".into(), json!({ "reason": reason }))
        }
        NodeEventKind::ClaimOverridden { what, by, reason } => {
            ("Storage", what.clone(), json!({ "by": by, "reason": reason }))
        }
        NodeEventKind::DrainSet => plain("Drain", "Node drain strategy set"),
        NodeEventKind::DrainUpdated => plain("Drain", "Node drain strategy updated"),
        NodeEventKind::DrainDisabled => plain("Drain", "Node drain disabled"),
        NodeEventKind::DrainComplete { deadline_reached } => (
            "Drain",
            "Node drain complete".into(),
            json!(deadline_reached.then(|| json!({ "deadline_reached": "true" }))),
        ),
        NodeEventKind::DrainGaveUp { left, count } => (
            "Drain",
            format!("Node drain gave up with {count} left: {}", left.join(", ")),
            json!({ "deadline_reached": "true", "left": left.join(", ") }),
        ),
    };
    json!({ "Subsystem": subsystem, "Message": message, "Details": details, "Timestamp": time(state, event.at), "CreateIndex": event.index })
}
