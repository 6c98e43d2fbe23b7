//! What attached mode writes to disk: drains, fleet drains and intents, and never an observation.

use std::{collections::BTreeSet, sync::Arc};

use crate::model::{
    HostFeed, HostNode, Intent, IntentKind, Key, Node, NodeEventKind, NodeStatus, Profile, Progress, Record,
    State, Timestamp,
};

/// The writes that take the store from `before` to `after`, of which only `changed` differ.
pub fn stored_writes(before: &State, after: &State, changed: &BTreeSet<Key>) -> Vec<(Key, Option<Record>)> {
    let mut writes = Vec::new();
    for key in changed {
        let stored = |state: &State| state.record(key).and_then(stored_form);
        let new = stored(after);
        if stored(before) != new {
            writes.push((key.clone(), new));
        }
    }
    writes
}

/// The part of a record that must outlast a restart, if any does.
pub fn stored_form(record: Record) -> Option<Record> {
    match record {
        Record::Alloc(_) | Record::Job(_) | Record::Attachment(_) => None,
        Record::HostFeed(_) => Some(Record::HostFeed(HostFeed::default())),
        Record::Node(node) => Some(Record::Node(Arc::new(stored_node(&node)?))),
        Record::Intent(intent) => Some(Record::Intent(Arc::new(stored_intent(&intent)?))),
        other => Some(other),
    }
}

fn stored_node(node: &Node) -> Option<Node> {
    let is_eligibility_pending = node.host.is_some_and(|host| host.is_eligibility_pending);
    let drain_covers_system = node.host.is_some_and(|host| host.drain_covers_system);
    let last_drain = node.last_drain.as_ref().filter(|last| !last.is_outdated);
    let is_eligibility_ours = is_eligibility_pending || last_drain.is_some();
    if !is_eligibility_ours && node.fleet_member.is_none() {
        return None;
    }
    // The last event of a drain says what it left behind, and its time bounds a clock that is set back.
    let drain_event = node.events.iter().rfind(|event| {
        matches!(
            event.what,
            NodeEventKind::DrainSet | NodeEventKind::DrainUpdated | NodeEventKind::DrainGaveUp { .. }
        )
    });
    Some(Node {
        id: node.id,
        secret: node.secret,
        session: None,
        profile: Arc::new(Profile {
            name: node.profile.name.clone(),
            alias: node.profile.alias.clone(),
            ..Profile::default()
        }),
        status: NodeStatus::Initializing,
        status_since: Timestamp::EPOCH,
        braked_at: None,
        // The machine may be started again while no engine is watching.
        fenced: false,
        eligible: node.eligible || !is_eligibility_ours,
        drain: node.drain,
        last_drain: last_drain.cloned(),
        fleet_member: node.fleet_member,
        host: Some(HostNode { is_eligibility_pending, drain_covers_system, ..HostNode::default() }),
        events: drain_event.into_iter().cloned().collect(),
        create_index: 0,
        modify_index: 0,
    })
}

fn stored_intent(intent: &Intent) -> Option<Intent> {
    if intent.kind == IntentKind::ConfirmEmpty || intent.is_withdrawn() {
        return None;
    }
    Some(Intent { progress: Progress::after_restart(), ..intent.clone() })
}
