//! The host that a dry run assumes: it has room for everything, and carries out each action at once.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    calls::Listing,
    inventory::Inventory,
    observation::{AllocView, Fact, NodeView, Observation},
    projection::{project_changes, project_observations},
};
use crate::model::{
    Changes, HostLiveness, HostPhase, Intent, IntentKind, JobKind, Key, Name, Profile, RemovalMethod, Stamp,
    State,
};

/// The node of every replacement. No ID of a real host's has a control character.
const ELSEWHERE: &str = "\0elsewhere";

pub struct AssumedHost {
    inventory: Inventory,
    /// The allocations that are yet to be given a time at which they turn healthy.
    starting: Vec<Name>,
    replacements: u64,
}

impl AssumedHost {
    /// Copies these nodes, all that is on them, and the groups of that.
    pub fn new<'n>(real: &Inventory, nodes: impl IntoIterator<Item = &'n Name>) -> Self {
        let mut host =
            Self { inventory: Inventory::new(real.uses_heartbeats), starting: Vec::new(), replacements: 0 };
        host.inventory.is_synced = true;
        let mut groups = BTreeSet::new();
        for node in nodes {
            for fact in facts_on(real, node) {
                if let Fact::Alloc { view: Some(view), .. } = &fact {
                    groups.insert(view.group.clone());
                }
                host.observe(fact);
            }
        }
        for group in groups {
            host.copy_group(real, group);
        }
        host.inventory.inherit_arrivals(real);
        // The state has all of that already, or gets it when a drain begins.
        host.inventory.take_dirty();

        let profile = Arc::new(Profile { name: ELSEWHERE.into(), ..Profile::default() });
        let view = NodeView {
            profile,
            liveness: HostLiveness::Up,
            is_schedulable: true,
            silent_since: None,
            replaces_lost_work: false,
        };
        host.observe(Fact::Node { id: ELSEWHERE.into(), view: Some(view) });
        host.finish_work_in_progress();
        host
    }

    fn copy_group(&mut self, real: &Inventory, id: Name) {
        let view = real.group(&id);
        if view.is_some_and(|view| view.kind == JobKind::Service) {
            for alloc in real.allocs_in(&id) {
                self.observe(Fact::Alloc { id: alloc.clone(), view: real.alloc(alloc).cloned() });
            }
        }
        self.observe(Fact::Group { id, view });
    }

    /// What is stopping ends, and what has no verdict yet will turn healthy.
    fn finish_work_in_progress(&mut self) {
        let inventory = &self.inventory;
        let allocs: Vec<Name> =
            inventory.node_ids().flat_map(|node| inventory.allocs_on(node)).cloned().collect();
        for id in allocs {
            let Some(view) = self.inventory.alloc(&id) else { continue };
            if view.phase == HostPhase::Stopping {
                self.move_away(&id);
            } else if view.phase == HostPhase::Starting || view.healthy.is_none() {
                self.starting.push(id);
            }
        }
    }

    fn observe(&mut self, fact: Fact) {
        // Only a full inventory refuses, and the dry run then reports what is left as stuck.
        let _ = self.inventory.observe(Observation { version: 0, fact });
    }

    pub fn perform(&mut self, intent: &Intent) {
        let node = &intent.node_name;
        match &intent.kind {
            IntentKind::Cordon => self.edit_node(node, |view| view.is_schedulable = false),
            IntentKind::Uncordon => self.edit_node(node, |view| view.is_schedulable = true),
            IntentKind::Fence => self.edit_node(node, |view| view.liveness = HostLiveness::Off),
            IntentKind::ReleaseClaim { volume } => {
                self.observe(Fact::Attachment { volume: volume.clone(), node: node.clone(), view: None })
            }
            IntentKind::Remove(removal) => {
                let id = &removal.allocation;
                match removal.method {
                    RemovalMethod::Move => self.move_away(id),
                    RemovalMethod::Stop => self.observe(Fact::Alloc { id: id.clone(), view: None }),
                    RemovalMethod::StartReplacement => self.start_beside(id),
                }
            }
            IntentKind::ConfirmEmpty => {}
        }
    }

    pub fn inspect(&self, node: &Name) -> Listing {
        Listing::of(node, facts_on(&self.inventory, node).map(|fact| Observation { version: 0, fact }))
    }

    fn edit_node(&mut self, id: &Name, change: impl FnOnce(&mut NodeView)) {
        let Some(mut view) = self.inventory.node(id).cloned() else { return };
        change(&mut view);
        self.observe(Fact::Node { id: id.clone(), view: Some(view) });
    }

    fn move_away(&mut self, id: &Name) {
        let Some(group) = self.inventory.alloc(id).map(|view| view.group.clone()) else { return };
        self.observe(Fact::Alloc { id: id.clone(), view: None });
        // The real host may have started the replacement already.
        let count = self.inventory.group(&group).map_or(0, |group| group.count);
        if self.inventory.group_size(&group) < count as usize {
            self.start(group, None);
        }
    }

    fn start_beside(&mut self, id: &Name) {
        if let Some(view) = self.inventory.alloc(id) {
            self.start(view.group.clone(), Some(id.clone()));
        }
    }

    fn start(&mut self, group: Name, replaces: Option<Name>) {
        self.replacements += 1;
        // The ID may appear in a reason. No ID of a real host's should look like this.
        let id: Name = format!("(new allocation {} of the dry run)", self.replacements).into();
        let view =
            AllocView { group, node: ELSEWHERE.into(), phase: HostPhase::Starting, healthy: None, replaces };
        self.observe(Fact::Alloc { id: id.clone(), view: Some(view) });
        self.starting.push(id);
    }

    /// The allocations that have begun to start since the last call.
    pub fn take_starting(&mut self) -> Vec<Name> {
        std::mem::take(&mut self.starting)
    }

    pub fn make_healthy(&mut self, id: &Name) {
        let Some(view) = self.inventory.alloc(id).cloned() else { return };
        let view = AllocView { phase: HostPhase::Running, healthy: Some(true), ..view };
        self.observe(Fact::Alloc { id: id.clone(), view: Some(view) });
    }

    /// Brings the state in line with what the host has done.
    pub fn project_observations(&mut self, state: &mut State, stamp: Stamp, changes: &mut Changes) {
        let dirty = self.inventory.take_dirty();
        project_observations(state, &self.inventory, &dirty, stamp, changes);
    }

    /// Follows up on a command that has written `written`.
    pub fn project_changes(
        &self,
        state: &mut State,
        written: &BTreeSet<Key>,
        stamp: Stamp,
        changes: &mut Changes,
    ) {
        project_changes(state, &self.inventory, written, stamp, changes);
    }
}

/// The node itself, and all that is on it.
fn facts_on<'a>(inventory: &'a Inventory, node: &'a Name) -> impl Iterator<Item = Fact> + 'a {
    let own = inventory.node(node).map(|view| Fact::Node { id: node.clone(), view: Some(view.clone()) });
    let allocs = inventory
        .allocs_on(node)
        .map(|id| Fact::Alloc { id: id.clone(), view: inventory.alloc(id).cloned() });
    let attachments = inventory.attachments_on(node).map(|(volume, view)| Fact::Attachment {
        volume: volume.clone(),
        node: node.clone(),
        view: Some(view.clone()),
    });
    own.into_iter().chain(allocs).chain(attachments)
}
