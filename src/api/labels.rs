//! The names of states, which the metrics and the HTTP API share.

use unmoor_state::{
    explain::ClaimReport,
    model::{Attachment, ClaimPhase, NodeStatus, PublishState},
};

pub fn node_status(status: NodeStatus) -> &'static str {
    match status {
        NodeStatus::Initializing => "initializing",
        NodeStatus::Ready => "ready",
        NodeStatus::Disconnected => "disconnected",
        NodeStatus::Down => "down",
    }
}

pub fn claim_state(attachment: &Attachment, report: &ClaimReport) -> &'static str {
    match report.claim.as_ref().map(|(_, claim)| claim.phase) {
        None => "detach-owed",
        Some(_) if attachment.publish_state == PublishState::Attaching => "attaching",
        Some(ClaimPhase::Reserved) => "reserved",
        Some(_) if attachment.publish_state == PublishState::Detached => "controller-detached",
        Some(ClaimPhase::Taken) => "taken",
        Some(ClaimPhase::NodeDetached) => "node-detached",
    }
}
