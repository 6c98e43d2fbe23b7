//! A change to a record, as an event of Nomad's stream.

use serde_json::{Value, json};
use unmoor_state::model::{JobKey, Node, Record, State};

use super::{
    alloc::id_or_empty, alloc_stub, deployment, eval, job, merged, node, plugin_stub, policy, token,
    volume_events, volume_stub,
};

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
pub struct EventHeader {
    pub topic: &'static str,
    pub kind: &'static str,
    pub key: String,
    /// Empty for a record that belongs to no namespace.
    pub namespace: String,
    pub filter_keys: Vec<String>,
}

impl EventHeader {
    fn new(topic: &'static str, kind: &'static str, key: &impl ToString) -> Self {
        Self { topic, kind, key: key.to_string(), namespace: String::new(), filter_keys: Vec::new() }
    }

    fn in_namespace(mut self, namespace: &str) -> Self {
        self.namespace = namespace.into();
        self
    }

    fn with_filter_key(mut self, key: &impl ToString) -> Self {
        self.filter_keys.push(key.to_string());
        self
    }

    fn of_job(self, job: &JobKey) -> Self {
        self.in_namespace(&job.namespace).with_filter_key(&job.id)
    }
}

fn node_change(old: &Node, new: &Node) -> &'static str {
    if old.drain != new.drain || old.last_drain != new.last_drain {
        return "NodeDrain";
    }
    if old.eligible != new.eligible {
        return "NodeEligibility";
    }
    if old.status != new.status || old.profile != new.profile {
        return "NodeRegistration";
    }
    "NodeStreamEvent"
}

/// `None` for a record that has no topic, and for the garbage collection of work that had ended.
pub fn event_header(old: Option<&Record>, new: Option<&Record>) -> Option<EventHeader> {
    let is_deleted = new.is_none();
    let header = match new.or(old)? {
        Record::Node(node) => {
            let kind = match old {
                _ if is_deleted => "NodeDeregistration",
                Some(Record::Node(old)) => node_change(old, node),
                _ => "NodeRegistration",
            };
            EventHeader::new("Node", kind, &node.id)
        }
        Record::Job(job) => {
            let kind = if job.stopped || is_deleted { "JobDeregistered" } else { "JobRegistered" };
            EventHeader::new("Job", kind, &job.key.id).in_namespace(&job.key.namespace)
        }
        Record::Alloc(_) | Record::Eval(_) | Record::Deployment(_) if is_deleted => return None,
        Record::Alloc(alloc) => {
            let kind = match old {
                Some(Record::Alloc(old)) if old.desired.stop != alloc.desired.stop => {
                    "AllocationUpdateDesiredStatus"
                }
                Some(_) => "AllocationUpdated",
                None => "PlanResult",
            };
            EventHeader::new("Allocation", kind, &alloc.id).of_job(&alloc.job)
        }
        Record::Eval(eval) => EventHeader::new("Evaluation", "EvaluationUpdated", &eval.id)
            .of_job(&eval.job)
            .with_filter_key(&id_or_empty(eval.deployment)),
        Record::Deployment(deployment) => {
            EventHeader::new("Deployment", "DeploymentStatusUpdate", &deployment.id).of_job(&deployment.job)
        }
        Record::Volume(volume) => {
            let kind = if is_deleted { "CSIVolumeDeregistered" } else { "CSIVolumeRegistered" };
            EventHeader::new("CSIVolume", kind, &volume.key.id)
                .in_namespace(&volume.key.namespace)
                .with_filter_key(&volume.spec.plugin)
        }
        Record::Attachment(attachment) => {
            EventHeader::new("CSIVolume", "CSIVolumeClaim", &attachment.volume.id)
                .in_namespace(&attachment.volume.namespace)
                .with_filter_key(&attachment.plugin)
        }
        Record::Plugin(plugin) => {
            let kind = if is_deleted { "CSIPluginDeleted" } else { "CSIPluginUpdated" };
            EventHeader::new("CSIPlugin", kind, &plugin.id)
        }
        Record::Token(token) => {
            let kind = if is_deleted { "ACLTokenDeleted" } else { "ACLTokenUpserted" };
            EventHeader::new("ACLToken", kind, &token.accessor)
        }
        Record::Policy(policy) => {
            let kind = if is_deleted { "ACLPolicyDeleted" } else { "ACLPolicyUpserted" };
            EventHeader::new("ACLPolicy", kind, &policy.name)
        }
        Record::Namespace(_)
        | Record::JobVersion(_)
        | Record::FleetDrain(_)
        | Record::Bootstrap(_)
        | Record::Cluster(_)
        | Record::HostFeed(_)
        | Record::Intent(_)
        | Record::History(_)
        | Record::Outbox(_)
        | Record::HookRun(_)
        | Record::FenceAttempt(_)
        | Record::RuleMark(_) => return None,
    };
    Some(header)
}

/// The record is as it was then. What is derived from others, such as a job's status, is as `state` has it now.
pub fn payload(state: &State, old: Option<&Record>, new: Option<&Record>) -> Option<Value> {
    let is_deleted = new.is_none();
    let payload = match new.or(old)? {
        Record::Node(it) => json!({ "Node": node(state, it) }),
        Record::Job(it) => json!({ "Job": job(state, it), "Deleted": is_deleted }),
        Record::Alloc(it) => json!({ "Allocation": alloc_stub(state, it) }),
        Record::Eval(it) => json!({ "Evaluation": eval(state, it) }),
        Record::Deployment(it) => json!({ "Deployment": deployment(state, it) }),
        Record::Volume(it) => {
            json!({ "Volume": merged(volume_stub(state, it), json!({ "Events": volume_events(state, it) })) })
        }
        Record::Attachment(it) => {
            let holders = if is_deleted { Vec::new() } else { it.claims.keys().collect() };
            json!({
                "Volume": state.volume(&it.volume).map(|volume| volume_stub(state, volume)),
                "NodeID": it.site.node,
                "AllocIDs": holders,
            })
        }
        Record::Plugin(it) => json!({ "Plugin": plugin_stub(state, it) }),
        Record::Token(it) => json!({ "ACLToken": token(state, it, "") }),
        Record::Policy(it) => json!({ "ACLPolicy": policy(it) }),
        Record::Namespace(_)
        | Record::JobVersion(_)
        | Record::FleetDrain(_)
        | Record::Bootstrap(_)
        | Record::Cluster(_)
        | Record::HostFeed(_)
        | Record::Intent(_)
        | Record::History(_)
        | Record::Outbox(_)
        | Record::HookRun(_)
        | Record::FenceAttempt(_)
        | Record::RuleMark(_) => Value::Null,
    };
    Some(payload)
}
