//! The host's own scheduler, and the lives of its allocations, volumes and nodes.

use std::{sync::Arc, time::Duration};

use super::{Host, HostStep};
use crate::{
    api::attach::{NodeState, Phase},
    sim::{
        attached::{
            cluster::{Alloc, Attachment, Fact, Id, Life, Mount, Node},
            event::Event,
            scenario::{GroupSpec, VolumeKind},
        },
        scenario::Kind,
    },
};

/// From a placement to the start of the process.
const LAUNCH_TIME: Duration = Duration::from_secs(1);
/// How soon the host tries again what needs a node that is away, or a volume that is taken.
const RETRY: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
pub enum AllocStep {
    Launch,
    TurnHealthy,
    End,
}

impl Host {
    /// Makes the fleet that the engine adopts, with all its work running.
    pub(super) fn start_fleet(&mut self) {
        for _ in 0..self.scenario.nodes {
            self.add_node();
        }
        self.place_missing();
        for step in [AllocStep::Launch, AllocStep::TurnHealthy] {
            for alloc in self.cluster.allocs.clone().into_values() {
                self.advance_alloc(alloc.id, alloc.life, step);
            }
        }
    }

    pub(super) fn add_node(&mut self) {
        let id = format!("node-{}", self.cluster.nodes.len() + 1);
        self.change(Fact::Node(id.into(), Node { state: NodeState::Up, is_schedulable: true }));
    }

    fn open_nodes(&self) -> impl Iterator<Item = &Id> {
        let nodes = self.cluster.nodes.iter();
        nodes.filter(|(_, node)| node.state == NodeState::Up && node.is_schedulable).map(|(id, _)| id)
    }

    pub(super) fn node_with_room(&mut self) -> Option<Id> {
        let load = |node: &Id| self.cluster.allocs_on(node).filter(|alloc| !alloc.is_system()).count();
        let capacity = self.scenario.capacity as usize;
        let nodes: Vec<Id> = self.open_nodes().filter(|node| load(node) < capacity).cloned().collect();
        self.rng.choice(nodes)
    }

    /// Starts whatever a group lacks, as far as there is room.
    pub(super) fn place_missing(&mut self) {
        for group in self.groups.clone() {
            match group.kind {
                Kind::System => self.place_on_each_node(&group),
                Kind::Batch if self.is_calm() => {}
                Kind::Service | Kind::Batch => self.fill_indexes(&group),
            }
        }
    }

    fn place_on_each_node(&mut self, group: &Arc<GroupSpec>) {
        let lacks_one = |node: &&Id| self.cluster.allocs_of(group).all(|alloc| alloc.node != **node);
        for node in self.open_nodes().filter(lacks_one).cloned().collect::<Vec<_>>() {
            self.place(group, 0, node, None);
        }
    }

    fn fill_indexes(&mut self, group: &Arc<GroupSpec>) {
        for index in 0..group.count {
            // Two allocations cannot have one ID at once.
            let holds_index = |alloc: &Alloc| alloc.phase != Phase::Stopping || group.keeps_ids;
            if self.cluster.allocs_of(group).any(|alloc| alloc.index == index && holds_index(alloc)) {
                continue;
            }
            let Some(node) = self.node_with_room() else { return };
            self.place(group, index, node, None);
        }
    }

    pub(super) fn place(&mut self, group: &Arc<GroupSpec>, index: u32, node: Id, replaces: Option<Id>) {
        self.lives += 1;
        let life = self.lives;
        let id = format!("{}/{}", group.name, if group.keeps_ids { index } else { life }).into();
        let alloc = Alloc {
            id,
            life,
            group: group.clone(),
            index,
            node,
            phase: Phase::Starting,
            healthy: None,
            replaces,
        };
        self.schedule_alloc(LAUNCH_TIME, &alloc, AllocStep::Launch);
        self.put_alloc(alloc);
    }

    pub(super) fn put_alloc(&mut self, alloc: Alloc) {
        self.change(Fact::Alloc(alloc.id.clone(), Some(alloc)));
    }

    fn schedule_alloc(&mut self, mean: Duration, alloc: &Alloc, step: AllocStep) {
        let after = self.around(mean);
        self.schedule_own(after, HostStep::Alloc { id: alloc.id.clone(), life: alloc.life, step });
    }

    pub(super) fn advance_alloc(&mut self, id: Id, life: Life, step: AllocStep) {
        let Some(alloc) = self.cluster.allocs.get(&id).filter(|alloc| alloc.life == life).cloned() else {
            return;
        };
        if !self.cluster.is_up(&alloc.node) {
            return self.schedule_alloc(RETRY, &alloc, step);
        }
        match step {
            AllocStep::Launch if alloc.phase == Phase::Starting => self.launch(alloc),
            AllocStep::TurnHealthy if alloc.phase == Phase::Running && alloc.healthy != Some(true) => {
                self.put_alloc(Alloc { healthy: Some(true), ..alloc })
            }
            AllocStep::End => self.end_alloc(&alloc),
            AllocStep::Launch | AllocStep::TurnHealthy => {}
        }
    }

    /// The host trusts its records: a volume that is attached nowhere is free.
    fn launch(&mut self, alloc: Alloc) {
        if let Some((volume, kind)) = alloc.volume().zip(alloc.group.volume) {
            if self.cluster.attachments.keys().any(|mount| mount.volume == volume) {
                return self.schedule_alloc(RETRY, &alloc, AllocStep::Launch);
            }
            let mount = Mount { volume, node: alloc.node.clone() };
            let attachment = Attachment { alloc: alloc.id.clone(), life: alloc.life, kind };
            self.change(Fact::Attachment(mount.clone(), Some(attachment)));
            self.writers.insert(mount.clone(), alloc.life);
            self.record(Event::BeganWriting(mount));
        }
        self.schedule_alloc(self.scenario.host.start_time, &alloc, AllocStep::TurnHealthy);
        if alloc.group.kind == Kind::Batch {
            self.schedule_alloc(self.scenario.host.run_time, &alloc, AllocStep::End);
        }
        self.put_alloc(Alloc { phase: Phase::Running, ..alloc });
    }

    /// It ends after its stop time, once its node can be reached.
    pub(super) fn stop_alloc(&mut self, alloc: Alloc) {
        if alloc.phase != Phase::Stopping {
            self.schedule_alloc(self.scenario.host.stop_time, &alloc, AllocStep::End);
            self.put_alloc(Alloc { phase: Phase::Stopping, ..alloc });
        }
    }

    /// Takes it off the records. On a node that is cut off, its process runs on.
    pub(super) fn end_alloc(&mut self, alloc: &Alloc) {
        if self.cluster.is_up(&alloc.node) {
            self.stop_writers(|_, life| life == alloc.life);
        }
        self.change(Fact::Alloc(alloc.id.clone(), None));
        if let Some(volume) = alloc.volume() {
            let after = self.around(self.scenario.host.detach_time);
            let mount = Mount { volume, node: alloc.node.clone() };
            self.schedule_own(after, HostStep::Detach { mount, life: alloc.life });
        }
    }

    /// By itself, the host detaches only from a node that it can reach.
    pub(super) fn detach_unused(&mut self, mount: Mount, life: Life) {
        if self.cluster.attachments.get(&mount).is_none_or(|attachment| attachment.life != life) {
            return;
        }
        if !self.cluster.is_up(&mount.node) {
            return self.schedule_own(RETRY, HostStep::Detach { mount, life });
        }
        self.detach(mount);
    }

    pub(super) fn detach(&mut self, mount: Mount) {
        let Some(attachment) = self.cluster.attachments.get(&mount) else { return };
        if attachment.kind == VolumeKind::DetachFences {
            self.stop_writers(|writer, _| *writer == mount);
        }
        self.change(Fact::Attachment(mount, None));
    }

    pub(super) fn stop_writers(&mut self, must_stop: impl Fn(&Mount, Life) -> bool) {
        let stopped: Vec<_> = self.writers.extract_if(.., |mount, life| must_stop(mount, *life)).collect();
        for (mount, _) in stopped {
            self.record(Event::StoppedWriting(mount));
        }
    }

    pub(super) fn edit_node(&mut self, id: &str, edit: impl FnOnce(&mut Node)) {
        let Some(old) = self.cluster.nodes.get(id).copied() else { return };
        let mut node = old;
        edit(&mut node);
        if node != old {
            self.change(Fact::Node(id.into(), node));
        }
    }

    pub(super) fn power_off(&mut self, node: &str) {
        self.stop_writers(|mount, _| *mount.node == *node);
        self.edit_node(node, |node| node.state = NodeState::Off);
    }

    /// The host ends what was given up meanwhile, and learns what has not survived.
    pub(super) fn return_node(&mut self, node: &Id) {
        let was_off = self.cluster.state_of(node) == Some(NodeState::Off);
        let has_lost_its_volume = |alloc: &Alloc| {
            let is_writing = self.writers.values().any(|life| *life == alloc.life);
            alloc.group.volume.is_some() && alloc.phase != Phase::Starting && !is_writing
        };
        let ended = self.cluster.allocs_on(node).filter(|alloc| was_off || has_lost_its_volume(alloc));
        for alloc in ended.cloned().collect::<Vec<_>>() {
            self.end_alloc(&alloc);
        }
        let lives: Vec<Life> = self.cluster.allocs_on(node).map(|alloc| alloc.life).collect();
        self.stop_writers(|mount, life| mount.node == *node && !lives.contains(&life));
        if was_off {
            // Until its last late report and action have arrived, no engine can know that it is no longer off.
            let lateness = self.scenario.host.report_delay + self.scenario.host.action_delay;
            self.spared_until.insert(node.clone(), self.now() + lateness);
        }
        self.edit_node(node, |node| node.state = NodeState::Up);
    }
}
