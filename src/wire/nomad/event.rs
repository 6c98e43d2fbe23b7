//! A change to a record, as an event of Nomad's stream.

use serde_json::{Value, json};
use unmoor_state::model::{Node, Record, State};

use super::{alloc::id_or_empty, *};

pub const TOPICS: [&str; 9] = [
    "Node",
    "Job",
    "Allocation",
    "Evaluation",
    "Deployment",
    "CSIVolume",
    "CSIPlugin",
    "ACLToken",
    "ACLPolicy",
];

/// All that decides who gets an event.
pub struct Heading {
    pub topic: &'static str,
    pub kind: &'static str,
    pub key: String,
    pub namespace: String,
    pub filter_keys: Vec<String>,
}

fn node_change(old: &Node, new: &Node) -> &'static str {
    match () {
        () if (old.drain, &old.last_drain) != (new.drain, &new.last_drain) => "NodeDrain",
        () if old.eligible != new.eligible => "NodeEligibility",
        () if (old.status, &old.profile) != (new.status, &new.profile) => "NodeRegistration",
        () => "NodeStreamEvent",
    }
}

/// `None` for records that have no topic, and for the collection of what had ended.
pub fn heading(old: Option<&Record>, new: Option<&Record>) -> Option<Heading> {
    let either = |kept, gone| if new.is_some() { kept } else { gone };
    let (topic, kind, key, namespace, filter_keys) = match (new.or(old)?, old) {
        (Record::Node(node), Some(Record::Node(old))) if new.is_some() => {
            ("Node", node_change(old, node), node.id.to_string(), "", vec![])
        }
        (Record::Node(node), _) => {
            ("Node", either("NodeRegistration", "NodeDeregistration"), node.id.to_string(), "", vec![])
        }
        (Record::Job(job), _) => {
            let kind = if job.stopped || new.is_none() { "JobDeregistered" } else { "JobRegistered" };
            ("Job", kind, job.key.id.to_string(), &*job.key.namespace, vec![])
        }
        (Record::Alloc(_) | Record::Eval(_) | Record::Deployment(_), _) if new.is_none() => return None,
        (Record::Alloc(alloc), _) => {
            let kind = match old {
                Some(Record::Alloc(old)) if old.desired.stop != alloc.desired.stop => {
                    "AllocationUpdateDesiredStatus"
                }
                Some(_) => "AllocationUpdated",
                None => "PlanResult",
            };
            ("Allocation", kind, alloc.id.to_string(), &*alloc.job.namespace, vec![alloc.job.id.to_string()])
        }
        (Record::Eval(eval), _) => (
            "Evaluation",
            "EvaluationUpdated",
            eval.id.to_string(),
            &*eval.job.namespace,
            vec![eval.job.id.to_string(), id_or_empty(eval.deployment)],
        ),
        (Record::Deployment(it), _) => (
            "Deployment",
            "DeploymentStatusUpdate",
            it.id.to_string(),
            &*it.job.namespace,
            vec![it.job.id.to_string()],
        ),
        (Record::Volume(it), _) => {
            let kind = either("CSIVolumeRegistered", "CSIVolumeDeregistered");
            ("CSIVolume", kind, it.key.id.to_string(), &*it.key.namespace, vec![it.spec.plugin.to_string()])
        }
        (Record::Attachment(it), _) => (
            "CSIVolume",
            "CSIVolumeClaim",
            it.volume.id.to_string(),
            &*it.volume.namespace,
            vec![it.plugin.to_string()],
        ),
        (Record::Plugin(it), _) => {
            ("CSIPlugin", either("CSIPluginUpdated", "CSIPluginDeleted"), it.id.to_string(), "", vec![])
        }
        (Record::Token(it), _) => {
            ("ACLToken", either("ACLTokenUpserted", "ACLTokenDeleted"), it.accessor.to_string(), "", vec![])
        }
        (Record::Policy(it), _) => {
            ("ACLPolicy", either("ACLPolicyUpserted", "ACLPolicyDeleted"), it.name.to_string(), "", vec![])
        }
        (
            Record::Namespace(_)
            | Record::JobVersion(_)
            | Record::FleetDrain(_)
            | Record::Bootstrap(_)
            | Record::Cluster(_),
            _,
        ) => {
            return None;
        }
    };
    Some(Heading { topic, kind, key, namespace: namespace.into(), filter_keys })
}

/// The record is as it was then. What is derived from others, such as a job's status, is as `state` has it now.
pub fn payload(state: &State, record: &Record, is_gone: bool) -> Value {
    match record {
        Record::Node(it) => json!({ "Node": node(state, it) }),
        Record::Job(it) => json!({ "Job": job(state, it), "Deleted": is_gone }),
        Record::Alloc(it) => json!({ "Allocation": alloc_stub(state, it) }),
        Record::Eval(it) => json!({ "Evaluation": eval(state, it) }),
        Record::Deployment(it) => json!({ "Deployment": deployment(state, it) }),
        Record::Volume(it) => {
            json!({ "Volume": merged(volume_stub(state, it), json!({ "Events": volume_events(state, it) })) })
        }
        Record::Attachment(it) => json!({
            "Volume": state.volume(&it.volume).map(|volume| volume_stub(state, volume)),
            "NodeID": it.site.node,
            "AllocIDs": it.claims.keys().filter(|_| !is_gone).collect::<Vec<_>>(),
        }),
        Record::Plugin(it) => json!({ "Plugin": plugin_stub(state, it) }),
        Record::Token(it) => json!({ "ACLToken": token(state, it, "") }),
        Record::Policy(it) => json!({ "ACLPolicy": policy(it, true) }),
        Record::Namespace(_)
        | Record::JobVersion(_)
        | Record::FleetDrain(_)
        | Record::Bootstrap(_)
        | Record::Cluster(_) => Value::Null,
    }
}
