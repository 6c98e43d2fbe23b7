//! The events of an attached engine: its decisions and their results, and none for what the host has merely observed.

use std::collections::VecDeque;

use unmoor_state::model::{AllocId, AttachmentKey, IntentKey, Key, NodeId, RemovalMethod, State, Target};

use super::events::{Event, of_attachment, of_change};

pub(super) fn of_host_change(old: &State, new: &State, key: &Key, events: &mut VecDeque<Event>) {
    match key {
        Key::Intent(key) => events.extend(removal_stored(old, new, key)),
        Key::Alloc(id) => events.extend(removal_observed(old, new, *id)),
        Key::Attachment(at) => release_observed(old, new, at, events),
        Key::Node(id) => {
            events.extend(draining_node_gone(old, new, *id));
            of_change(&(old.record(key), new.record(key)), events);
        }
        _ => of_change(&(old.record(key), new.record(key)), events),
    }
}

/// A removal that is asked for again, after a refusal or by force, is no new decision.
fn removal_stored(old: &State, new: &State, key: &IntentKey) -> Option<Event> {
    let intent = new.intent(key)?;
    let removal = intent.removal()?;
    let earlier = old.intent(key).and_then(|intent| intent.removal());
    if earlier.is_some_and(|earlier| earlier.method == removal.method) {
        return None;
    }
    let alloc = removal.allocation.to_string();
    let job = removal.job.id.to_string();
    let node = intent.node_name.to_string();
    Some(match removal.method {
        RemovalMethod::Move | RemovalMethod::StartReplacement => Event::Moving { alloc, job, node },
        RemovalMethod::Stop => Event::Stopping { alloc, job, node },
    })
}

fn removal_observed(old: &State, new: &State, id: AllocId) -> Option<Event> {
    let alloc = old.alloc(id)?;
    if new.alloc(id).is_some() || old.intent_for(alloc).is_none() {
        return None;
    }
    Some(Event::Ended {
        alloc: alloc.name(),
        job: alloc.job.id.to_string(),
        node: alloc.node_name.to_string(),
    })
}

fn release_observed(old: &State, new: &State, at: &AttachmentKey, events: &mut VecDeque<Event>) {
    let Some(attachment) = old.attachment(&at.volume, at.node) else { return };
    let was_asked_for = old.intent_at(at.node, Target::Volume(at.volume.id.clone())).is_some();
    if was_asked_for && new.attachment(&at.volume, at.node).is_none() {
        of_attachment(attachment, None, events);
    }
}

/// The drain goes with its node, and nothing has confirmed that the machine is empty.
fn draining_node_gone(old: &State, new: &State, id: NodeId) -> Option<Event> {
    let node = old.node(id)?;
    if node.drain.is_none() || new.node(id).is_some() {
        return None;
    }
    Some(Event::DrainEnded { node: node.profile.name.to_string(), is_complete: false })
}
