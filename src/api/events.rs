//! What has happened, as a host hears of it.

use std::{collections::VecDeque, fmt};

use tokio::sync::watch;
use unmoor_actors::Store;
use unmoor_state::model::{Alloc, Attachment, DrainStatus, Index, Node, NodeStatus, Record};

use crate::engine::Engine;

/// Something that has been stored. Nodes are given by name, and the rest by ID.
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
    /// A copy has been given a node.
    #[non_exhaustive]
    Placed {
        /// The allocation.
        alloc: String,
        /// Its job.
        job: String,
        /// Its node.
        node: String,
    },
    /// A copy has been told to stop.
    #[non_exhaustive]
    Stopping {
        /// The allocation.
        alloc: String,
        /// Its job.
        job: String,
        /// Its node.
        node: String,
    },
    /// A copy has turned healthy.
    #[non_exhaustive]
    Healthy {
        /// The allocation.
        alloc: String,
        /// Its job.
        job: String,
        /// Its node.
        node: String,
    },
    /// A copy has ended, or counts as lost.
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
    /// The reader fell more than 4,096 changes behind, or the state was read anew. Ask again for what you need.
    Missed,
}

fn of_node(old: Option<&Node>, new: Option<&Node>, events: &mut VecDeque<Event>) {
    let Some(node) = new.or(old).map(|node| node.profile.name.to_string()) else { return };
    let status = |node: Option<&Node>| node.map_or(NodeStatus::Down, |node| node.status);
    events.extend(match status(new) {
        same if same == status(old) => None,
        NodeStatus::Initializing => None,
        NodeStatus::Ready => Some(Event::NodeReady { node: node.clone() }),
        lost => Some(Event::NodeLost { node: node.clone(), is_down: lost == NodeStatus::Down }),
    });
    // One commit may hold both a drain's start and its end.
    let [was, is] = [old, new].map(|node| {
        node.and_then(|node| node.last_drain.as_ref()).map(|last| (last.started_at, last.status))
    });
    if let Some((started_at, status)) = is.filter(|_| was != is) {
        events.extend(
            was.is_none_or(|(at, _)| at != started_at).then(|| Event::DrainStarted { node: node.clone() }),
        );
        let is_complete = status == DrainStatus::Complete;
        events.extend((status != DrainStatus::Draining).then_some(Event::DrainEnded { node, is_complete }));
    }
    let [was, is] = [old, new].map(|node| node.and_then(|node| node.turn));
    events.extend(
        is.or(was)
            .filter(|_| was != is)
            .map(|turn| Event::FleetDrainChanged { id: turn.fleet_drain.to_string() }),
    );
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

fn of_attachment(old: &Attachment, new: Option<&Attachment>, events: &mut VecDeque<Event>) {
    let freed = old.claims.keys().filter(|id| new.is_none_or(|new| !new.claims.contains_key(id)));
    events.extend(
        freed.map(|_| Event::ClaimFreed {
            volume: old.volume.id.to_string(),
            node: old.site.name.to_string(),
        }),
    );
}

fn of_change(change: &(Option<Record>, Option<Record>), events: &mut VecDeque<Event>) {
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

/// The events from some moment on, in the order of their commits. A slow reader holds nothing up.
pub struct Events {
    store: Store,
    /// Closed when the engine is dropped.
    alive: watch::Receiver<()>,
    at: Index,
    ready: VecDeque<Event>,
}

impl Events {
    /// Waits for the next one, or gives `None` once the engine has stopped or given up. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Option<Event> {
        while self.ready.is_empty() {
            let commit = tokio::select! {
                biased;
                commit = self.store.commit_after(self.at) => commit,
                _ = self.alive.changed() => return None,
                _ = self.store.failed() => return None,
            };
            self.ready.extend((commit.after > self.at).then_some(Event::Missed));
            commit.changes.iter().for_each(|change| of_change(change, &mut self.ready));
            self.at = commit.index;
        }
        self.ready.pop_front()
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").field("at", &self.at).finish_non_exhaustive()
    }
}

impl Engine {
    /// Everything that happens from now on. It works on a follower too.
    pub fn events(&self) -> Events {
        let store = self.post.context().store.clone();
        Events { at: store.snapshot().index(), store, alive: self.alive.subscribe(), ready: VecDeque::new() }
    }
}
