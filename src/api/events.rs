//! What has happened, as a host hears of it.

use std::collections::{BTreeSet, VecDeque};

use unmoor_state::model::{Alloc, Attachment, DrainStatus, Key, Node, NodeId, NodeStatus, Record, State};

#[cfg(doc)]
use crate::engine::Engine;

/// Something that has been stored. Nodes are given by name, and the rest by ID.
///
/// An attached engine uses the host's IDs, with the group as `job`. It tells of its own decisions and their results, and
/// does not repeat what the host has merely observed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// It has joined, or is back.
    #[non_exhaustive]
    NodeReady {
        /// The node.
        node: String,
    },
    /// It has missed its heartbeat, or was declared off or purged.
    #[non_exhaustive]
    NodeLost {
        /// The node.
        node: String,
        /// Otherwise its work is still given time, by a disconnect window or the brake.
        is_down: bool,
    },
    /// A drain has begun.
    #[non_exhaustive]
    DrainStarted {
        /// The node.
        node: String,
    },
    /// A drain is over.
    #[non_exhaustive]
    DrainEnded {
        /// The node.
        node: String,
        /// The machine may be powered off.
        is_complete: bool,
    },
    /// A node whose drain was complete no longer counts as drained, or does so again.
    ///
    /// It stops counting when it is put back into service, gets work, is drained anew or is gone. For an attached engine
    /// it also stops at a break in the feed, and counts again when a sync shows that it is still empty.
    #[non_exhaustive]
    DrainedChanged {
        /// The node.
        node: String,
        /// The machine may be powered off.
        is_drained: bool,
    },
    /// An allocation has been given a node.
    #[non_exhaustive]
    Placed {
        /// The allocation.
        alloc: String,
        /// Its job.
        job: String,
        /// Its node.
        node: String,
    },
    /// An attached engine has decided to have its host move an allocation, or start a replacement beside it.
    #[non_exhaustive]
    Moving {
        /// The allocation.
        alloc: String,
        /// Its group.
        job: String,
        /// The node that it is to leave.
        node: String,
    },
    /// An allocation has been told to stop.
    #[non_exhaustive]
    Stopping {
        /// The allocation.
        alloc: String,
        /// Its job.
        job: String,
        /// Its node.
        node: String,
    },
    /// An allocation has turned healthy.
    #[non_exhaustive]
    Healthy {
        /// The allocation.
        alloc: String,
        /// Its job.
        job: String,
        /// Its node.
        node: String,
    },
    /// An allocation has ended, or counts as lost.
    #[non_exhaustive]
    Ended {
        /// The allocation.
        alloc: String,
        /// Its job.
        job: String,
        /// Its node.
        node: String,
    },
    /// A claim has been released.
    #[non_exhaustive]
    ClaimFreed {
        /// The volume.
        volume: String,
        /// The node that had it.
        node: String,
    },
    /// A fleet drain, or one of its nodes, has moved on. See [`Engine::fleet_drains`].
    #[non_exhaustive]
    FleetDrainChanged {
        /// The fleet drain.
        id: String,
    },
    /// The reader fell more than 4,096 events behind, its cursor is from another run, or the state was read anew. Take a
    /// new [`Engine::snapshot`].
    Missed,
}

fn of_node(old: Option<&Node>, new: Option<&Node>, events: &mut VecDeque<Event>) {
    let Some(name) = new.or(old).map(|node| &*node.profile.name) else { return };
    of_liveness(name, old, new, events);
    if let Some(new) = new {
        of_drain(name, old, new, events);
    }
    let old_member = old.and_then(|node| node.fleet_member);
    let new_member = new.and_then(|node| node.fleet_member);
    if old_member != new_member
        && let Some(member) = new_member.or(old_member)
    {
        events.push_back(Event::FleetDrainChanged { id: member.fleet_drain.to_string() });
    }
}

fn of_liveness(name: &str, old: Option<&Node>, new: Option<&Node>, events: &mut VecDeque<Event>) {
    if is_merely_observed(old, new) {
        return;
    }
    let status = |node: Option<&Node>| node.map_or(NodeStatus::Down, |node| node.status);
    if status(old) == status(new) {
        return;
    }
    let node = name.into();
    match status(new) {
        NodeStatus::Initializing => {}
        NodeStatus::Ready => events.push_back(Event::NodeReady { node }),
        NodeStatus::Disconnected => events.push_back(Event::NodeLost { node, is_down: false }),
        NodeStatus::Down => events.push_back(Event::NodeLost { node, is_down: true }),
    }
}

/// Whether a host's node has only joined, left or been listed again after a restart, which is no news to the host.
fn is_merely_observed(old: Option<&Node>, new: Option<&Node>) -> bool {
    if old.or(new).is_none_or(|node| node.host.is_none()) {
        return false;
    }
    let (Some(old), Some(new)) = (old, new) else { return true };
    old.status == NodeStatus::Initializing && new.status == NodeStatus::Ready
}

/// One commit may hold both a drain's start and its end.
fn of_drain(name: &str, old: Option<&Node>, new: &Node, events: &mut VecDeque<Event>) {
    let Some(drain) = &new.last_drain else { return };
    let before =
        old.and_then(|node| node.last_drain.as_ref()).filter(|old| old.started_at == drain.started_at);
    match before {
        None => events.push_back(Event::DrainStarted { node: name.into() }),
        Some(before) if before.status == drain.status => return,
        // On a paused clock, a second drain can start at the same time as the first.
        Some(_) if drain.status == DrainStatus::Draining => {
            events.push_back(Event::DrainStarted { node: name.into() })
        }
        Some(_) => {}
    }
    if drain.status != DrainStatus::Draining {
        let is_complete = drain.status == DrainStatus::Complete;
        events.push_back(Event::DrainEnded { node: name.into(), is_complete });
    }
}

/// Whether a node counts as drained depends on its allocations and on the host's feed, as well as on its own record.
pub(super) fn of_drained_nodes(
    old: &State,
    new: &State,
    changed: &BTreeSet<Key>,
    events: &mut VecDeque<Event>,
) {
    let mut nodes: BTreeSet<NodeId> = BTreeSet::new();
    for key in changed {
        match key {
            Key::Node(id) => nodes.extend([*id]),
            Key::Alloc(id) => nodes.extend(new.alloc(*id).or(old.alloc(*id)).map(|alloc| alloc.node)),
            Key::HostFeed => nodes.extend(new.projected_nodes().map(|node| node.id)),
            _ => {}
        }
    }
    for before in nodes.into_iter().filter_map(|id| old.node(id)) {
        // Otherwise only the end of a drain can make it count as drained, and that has its own event.
        if !before.is_drained() {
            continue;
        }
        let is_drained = new.node(before.id).is_some_and(|node| new.is_emptied(node));
        if is_drained != old.is_emptied(before) {
            events.push_back(Event::DrainedChanged { node: before.profile.name.to_string(), is_drained });
        }
    }
}

fn of_alloc(old: Option<&Alloc>, new: &Alloc, events: &mut VecDeque<Event>) {
    let mut on_change = |test: fn(&Alloc) -> bool, event: fn(String, String, String) -> Event| {
        if test(new) && !old.is_some_and(test) {
            events.push_back(event(new.id.to_string(), new.job.id.to_string(), new.node_name.to_string()));
        }
    };
    on_change(|_| true, |alloc, job, node| Event::Placed { alloc, job, node });
    on_change(|it| it.observed.healthy == Some(true), |alloc, job, node| Event::Healthy { alloc, job, node });
    on_change(|it| it.desired.stop.is_some(), |alloc, job, node| Event::Stopping { alloc, job, node });
    on_change(Alloc::has_ended, |alloc, job, node| Event::Ended { alloc, job, node });
}

pub(super) fn of_attachment(old: &Attachment, new: Option<&Attachment>, events: &mut VecDeque<Event>) {
    let freed = old.claims.keys().filter(|id| new.is_none_or(|new| !new.claims.contains_key(id)));
    events.extend(
        freed.map(|_| Event::ClaimFreed {
            volume: old.volume.id.to_string(),
            node: old.site.name.to_string(),
        }),
    );
}

pub(super) fn of_change(change: &(Option<Record>, Option<Record>), events: &mut VecDeque<Event>) {
    macro_rules! as_a {
        ($kind:ident, $record:expr) => {
            if let Some(Record::$kind(it)) = $record { Some(&**it) } else { None }
        };
    }
    match change {
        (old @ Some(Record::Node(_)), new) | (old, new @ Some(Record::Node(_))) => {
            of_node(as_a!(Node, old), as_a!(Node, new), events)
        }
        (old, Some(Record::Alloc(new))) => of_alloc(as_a!(Alloc, old), new, events),
        (Some(Record::Attachment(old)), new) => of_attachment(old, as_a!(Attachment, new), events),
        (_, Some(Record::FleetDrain(fleet_drain))) => {
            events.push_back(Event::FleetDrainChanged { id: fleet_drain.id.to_string() })
        }
        _ => {}
    }
}
