//! Volumes and plugins as Nomad shows them, with the claims that Nomad would hide.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::{Map, Value, json};
use unmoor_state::{
    explain::{ClaimReport, RulesFor, Waiter, explain_attachment},
    model::{
        AllocId, Attachment, Capability, Claim, Labels, Modes, MountOptions, NodeId, NodeStatus, Plugin,
        PluginInstance, Profile, State, Timestamp, Topic, Volume,
    },
};

use super::{alloc::id_or_empty, alloc_stub, merged, time};
use crate::api::{Reason, labels::claim_state, wording::Audience};

pub(super) const REDACTED: &str = "[REDACTED]";

pub(super) fn modes(modes: Option<Modes>) -> Value {
    json!({
        "AccessMode": modes.map_or("", |modes| modes.access.spelling()),
        "AttachmentMode": modes.map_or("", |modes| modes.medium.spelling()),
    })
}

fn topologies(topologies: &[Labels]) -> Value {
    topologies.iter().map(|segments| json!({ "Segments": segments })).collect()
}

fn health(state: &State, plugin: &Plugin) -> Value {
    let tally = state.plugin_tally(&plugin.id);
    let hosted = usize::from(plugin.hosted);
    json!({
        "Provider": plugin.provider,
        "ControllerRequired": plugin.controller_required,
        "ControllersHealthy": tally.healthy_controllers.len() + hosted,
        "ControllersExpected": tally.controllers.len() + hosted,
        "NodesHealthy": tally.healthy_nodes.len(),
        "NodesExpected": tally.nodes.len(),
    })
}

fn has_healthy_instances(state: &State, plugin: &Plugin) -> bool {
    if state.plugin_tally(&plugin.id).healthy_nodes.is_empty() {
        return false;
    }
    !plugin.controller_required || state.has_controller(plugin)
}

pub fn volume_stub(state: &State, volume: &Volume) -> Value {
    let spec = &volume.spec;
    let tally = state.volume_tally(&volume.key);
    let plugin = state.plugin(&volume.spec.plugin);
    let is_schedulable = plugin.is_some_and(|plugin| has_healthy_instances(state, plugin));
    let own = json!({
        "ID": volume.key.id,
        "Namespace": volume.key.namespace,
        "Name": spec.name,
        "ExternalID": spec.external_id,
        "PluginID": spec.plugin,
        "Topologies": topologies(&spec.topologies),
        "CurrentReaders": tally.readers.len(),
        "CurrentWriters": tally.writers.len(),
        "Schedulable": is_schedulable,
        "CreateTime": state.time_of_day(volume.created_at),
        "ModifyTime": state.time_of_day(volume.modified_at),
        "CreateIndex": volume.create_index,
        "ModifyIndex": state.index_of(&Topic::Volume(volume.key.clone())),
    });
    merged(merged(own, modes(tally.modes())), plugin.map_or(Value::Null, |plugin| health(state, plugin)))
}

/// The CLI shows claims as allocations, so one whose allocation is gone gets a stand-in.
fn holder(state: &State, attachment: &Attachment, id: AllocId, claim: &Claim) -> Value {
    state.alloc(id).map(|alloc| alloc_stub(state, alloc)).unwrap_or_else(|| {
        json!({
            "ID": id,
            "Name": claim.name(),
            "Namespace": claim.job.namespace,
            "JobID": claim.job.id,
            "TaskGroup": claim.group,
            "NodeID": attachment.site.node,
            "NodeName": attachment.site.name,
            "DesiredStatus": "stop",
            "ClientStatus": "lost",
            "ClientDescription": "only its claim is left",
            "CreateTime": claim.since,
            "ModifyTime": state.time_of_day(attachment.modified_at),
        })
    })
}

/// A claim or a pending detach, with what it waits for.
pub fn claim(state: &State, attachment: &Arc<Attachment>, report: &ClaimReport) -> Value {
    let (id, claim) = report.claim.as_ref().map(|(id, claim)| (*id, claim)).unzip();
    let last_error = attachment.failure.as_ref().map(|failure| {
        json!({ "Call": failure.kind.to_string(), "Code": failure.code.to_string(), "Message": failure.message, "Count": failure.count, "At": time(state, failure.at) })
    });
    let reason = Reason::alone(state, &Waiter::Claim(attachment.clone(), report.clone()), Audience::Operator);
    json!({
        "Kind": reason.kind,
        "ID": reason.id,
        "Name": reason.name,
        "AllocID": id_or_empty(id),
        "VolumeID": attachment.volume.id,
        "NodeID": attachment.site.node,
        "NodeName": attachment.site.name,
        "ExternalNodeID": attachment.site.external_id,
        "Mode": claim.map(|claim| if claim.writes { "write" } else { "read" }),
        "State": claim_state(attachment, report),
        "NodeLost": attachment.lost.is_some(),
        "Code": reason.code,
        "Reason": reason.text,
        "Since": time(state, report.since(state, attachment)),
        "Until": report.wait.blocker.until().map(|at| time(state, at)),
        "LastError": last_error,
    })
}

pub fn claims<'a>(
    state: &State,
    attachments: impl Iterator<Item = &'a Arc<Attachment>>,
    rules: RulesFor<'_>,
    now: Timestamp,
) -> Vec<Value> {
    let of = |it: &Arc<Attachment>| {
        explain_attachment(state, it, rules, now)
            .iter()
            .map(|report| claim(state, it, report))
            .collect::<Vec<_>>()
    };
    attachments.flat_map(of).collect()
}

pub fn volume_events(state: &State, volume: &Volume) -> Value {
    let events = volume.events.iter();
    events.map(|it| json!({ "Message": it.what, "By": it.by, "Reason": it.reason, "Timestamp": time(state, it.at), "CreateIndex": it.index })).collect()
}

pub fn volume(state: &State, volume: &Volume, rules: RulesFor<'_>, now: Timestamp) -> Value {
    let spec = &volume.spec;
    let tally = state.volume_tally(&volume.key);
    let MountOptions { fs_type, flags } = &spec.mount;
    let ids = |claims: &mut dyn Iterator<Item = &(NodeId, AllocId)>| {
        claims.map(|(_, id)| (id.to_string(), Value::Null)).collect::<Map<_, _>>()
    };
    let holders = state
        .attachments_of(&volume.key)
        .flat_map(|it| it.claims.iter().map(move |(id, claim)| holder(state, it, *id, claim)));
    let more = json!({
        "RequestedCapabilities": spec.capabilities.iter().map(|each| modes(Some(*each))).collect::<Value>(),
        "RequestedTopologies": { "Required": topologies(&spec.request.required), "Preferred": topologies(&spec.request.preferred) },
        "RequestedCapacityMin": spec.request.min_bytes,
        "RequestedCapacityMax": spec.request.max_bytes,
        "Capacity": spec.capacity_bytes,
        "SnapshotID": spec.request.snapshot_id,
        "CloneID": spec.request.clone_id,
        "MountOptions": { "FSType": fs_type, "MountFlags": (!flags.0.is_empty()).then_some([REDACTED]) },
        "Secrets": null,
        "Parameters": spec.parameters,
        "Context": spec.context,
        "ProviderVersion": state.plugin(&spec.plugin).map(|plugin| &plugin.version),
        "ReadAllocs": ids(&mut tally.readers.iter()),
        "WriteAllocs": ids(&mut tally.writers.iter()),
        "Allocations": holders.collect::<Value>(),
        "Claims": claims(state, state.attachments_of(&volume.key), rules, now),
        "Events": volume_events(state, volume),
    });
    merged(volume_stub(state, volume), more)
}

pub(super) fn instance(instance: &PluginInstance, node_status: NodeStatus) -> Value {
    let is_ready = node_status == NodeStatus::Ready;
    let can = |capability| instance.capabilities.contains(&capability);
    let description = if !is_ready {
        "its node is not ready"
    } else if instance.healthy {
        "healthy"
    } else {
        &instance.description
    };
    json!({
        "PluginID": instance.id,
        "AllocID": id_or_empty(instance.alloc),
        "Healthy": instance.healthy && is_ready,
        "HealthDescription": description,
        "Provider": instance.provider,
        "ProviderVersion": instance.version,
        "RequiresControllerPlugin": instance.controller_required,
        "RequiresTopologies": !instance.topology.is_empty(),
        "ControllerInfo": instance.kind.controls().then(|| json!({
            "SupportsAttachDetach": can(Capability::Attach),
            "SupportsReadOnlyAttach": can(Capability::AttachReadOnly),
            "SupportsCreateDelete": can(Capability::Create),
            "SupportsListVolumesAttachedNodes": can(Capability::Locate),
        })),
        "NodeInfo": instance.kind.mounts().then(|| json!({
            "ID": instance.external_node,
            "MaxVolumes": instance.max_volumes.min(i64::MAX as u64),
            "RequiresNodeStageVolume": can(Capability::Stage),
            "AccessibleTopology": (!instance.topology.is_empty()).then(|| json!({ "Segments": instance.topology })),
        })),
    })
}

pub fn plugin_stub(state: &State, plugin: &Plugin) -> Value {
    let own = json!({
        "ID": plugin.id,
        "CreateTime": state.time_of_day(plugin.created_at),
        "ModifyTime": state.time_of_day(plugin.modified_at),
        "CreateIndex": plugin.create_index,
        "ModifyIndex": plugin.modify_index,
    });
    merged(own, health(state, plugin))
}

/// `shows` says in which namespaces its allocations may be listed.
pub fn plugin(state: &State, plugin: &Plugin, shows: impl Fn(&str) -> bool) -> Value {
    let tally = state.plugin_tally(&plugin.id);
    let mut allocs = BTreeSet::new();
    let mut instances_on =
        |nodes: Vec<NodeId>, instance_of: for<'p> fn(&'p Profile, &str) -> Option<&'p PluginInstance>| {
            let mut instances = Map::new();
            for node in nodes.into_iter().filter_map(|id| state.node(id)) {
                let Some(found) = instance_of(&node.profile, &plugin.id) else { continue };
                if let Some(alloc) = found.alloc.and_then(|id| state.alloc(id))
                    && alloc.node == node.id
                {
                    allocs.insert(alloc.id);
                }
                instances.insert(node.id.to_string(), instance(found, node.status));
            }
            instances
        };
    let controllers = instances_on(tally.controllers.iter().copied().collect(), Profile::controller);
    let nodes = instances_on(tally.nodes.iter().copied().collect(), Profile::node_plugin);
    let allocs =
        allocs.into_iter().filter_map(|id| state.alloc(id)).filter(|alloc| shows(&alloc.job.namespace));
    let more = json!({
        "Version": plugin.version,
        "Controllers": controllers,
        "Nodes": nodes,
        "Allocations": allocs.map(|alloc| alloc_stub(state, alloc)).collect::<Value>(),
    });
    merged(plugin_stub(state, plugin), more)
}
