//! One writer, and the order in which a disk leaves a node.

use std::{collections::BTreeMap, time::Duration};

use unmoor_state::model::AllocId;

use super::{Checker, Verdict, require};
use crate::sim::event::{Disk, Event, NodeNo};

/// What a detach does to an allocation that is still running.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DetachEffect {
    Fences,
    LeavesWritable,
}

struct Attachment {
    node: NodeNo,
    /// The attach took effect after its call had timed out.
    is_late: bool,
}

pub(super) struct StorageView {
    detach: DetachEffect,
    attached: BTreeMap<Disk, Attachment>,
    /// With the time of each mount.
    mounts: BTreeMap<(NodeNo, Disk, AllocId), Duration>,
}

impl StorageView {
    pub fn new(detach: DetachEffect) -> Self {
        Self { detach, attached: BTreeMap::new(), mounts: BTreeMap::new() }
    }

    fn can_write(&self, node: NodeNo, disk: Disk) -> bool {
        match self.detach {
            DetachEffect::LeavesWritable => true,
            DetachEffect::Fences => {
                self.attached.get(&disk).is_some_and(|attachment| attachment.node == node)
            }
        }
    }

    /// Leaves out late attaches, which the server cannot know of.
    fn known_attachments(&self) -> impl Iterator<Item = (Disk, NodeNo)> {
        let in_time = self.attached.iter().filter(|(_, attachment)| !attachment.is_late);
        in_time.map(|(disk, attachment)| (*disk, attachment.node))
    }

    fn mounts_on(&self, node: NodeNo) -> impl Iterator<Item = (Disk, Duration)> {
        let from = self.mounts.range((node, (0, 0), AllocId::MIN)..);
        from.take_while(move |((other, ..), _)| *other == node).map(|((_, disk, _), since)| (*disk, *since))
    }
}

impl Checker {
    pub(super) fn apply_storage(&mut self, now: Duration, event: Event) -> Verdict {
        match event {
            Event::Attached { disk, node, is_late } => {
                self.storage.attached.insert(disk, Attachment { node, is_late });
                self.check_writers(disk)
            }
            Event::Detached { disk, node, is_late } => {
                self.storage.attached.remove(&disk);
                let mut mounts = self.storage.mounts_on(node).filter(|(other, _)| *other == disk);
                let is_in_use = mounts.any(|(_, since)| !self.nodes[node].may_have_been_lost(since));
                require(is_late || !is_in_use, "order", || {
                    "a disk was detached from a node that stayed in touch and had it mounted".into()
                })
            }
            Event::Mounted(alloc) => {
                self.storage.mounts.insert((alloc.node, alloc.disk(), alloc.id), now);
                Ok(())
            }
            Event::Unmounted(alloc) => {
                self.storage.mounts.remove(&(alloc.node, alloc.disk(), alloc.id));
                require(!self.allocs.contains_key(&alloc.id), "order", || {
                    "a disk was unmounted under a running allocation".into()
                })
            }
            _ => Ok(()),
        }
    }

    pub(super) fn check_writers(&self, disk: Disk) -> Verdict {
        let (job, index) = disk;
        let job = &self.jobs[job];
        if !job.spec.volume {
            return Ok(());
        }
        let nodes = job.running_at(index).map(|id| self.allocs[id].alloc.node);
        let writers = nodes.filter(|node| self.storage.can_write(*node, disk)).count();
        require(writers <= 1, "one-writer", || {
            format!("{writers} allocations can write to the volume of index {index}")
        })
    }

    /// A node that was once lost may still have a pending detach for a claim that was freed then.
    pub(super) fn check_no_disks(&self, node: NodeNo) -> Verdict {
        if self.nodes[node].may_have_been_lost(Duration::ZERO) {
            return Ok(());
        }
        let has_mount = self.storage.mounts_on(node).next().is_some();
        let has_attachment = self.storage.known_attachments().any(|(_, holder)| holder == node);
        require(!has_mount && !has_attachment, "complete-means-empty", || {
            "a drain was complete while the node had a disk".into()
        })
    }

    /// A disk that is attached where nothing uses it.
    pub(super) fn stuck_disk(&self) -> Option<(Disk, NodeNo)> {
        let is_used = |disk, node| self.running_on(node).any(|view| view.alloc.disk() == disk);
        self.storage.known_attachments().find(|(disk, node)| !is_used(*disk, *node))
    }
}
