//! One writer, and the order in which a disk leaves a node.

use std::{collections::BTreeMap, time::Duration};

use unmoor_state::model::AllocId;

use super::{Checker, Verdict, require};
use crate::sim::event::{Disk, Event, NodeNo};

#[derive(Default)]
pub(super) struct StorageView {
    /// Whether a detach cuts a running copy off from its disk.
    pub fences: bool,
    /// The node, and whether a call that had timed out put the disk there.
    attached: BTreeMap<Disk, (NodeNo, bool)>,
    /// With the time of each mount.
    mounts: BTreeMap<(NodeNo, Disk, AllocId), Duration>,
}

impl StorageView {
    pub fn new(fences: bool) -> Self {
        Self { fences, ..Self::default() }
    }

    fn mounts_on(&self, node: NodeNo) -> impl Iterator<Item = (Disk, Duration)> {
        let from = self.mounts.range((node, (0, 0), AllocId::MIN)..);
        from.take_while(move |((other, ..), _)| *other == node).map(|((_, disk, _), since)| (*disk, *since))
    }
}

impl Checker {
    pub(super) fn take_storage(&mut self, now: Duration, event: Event) -> Verdict {
        match event {
            Event::Attached { disk, node, is_late } => {
                self.storage.attached.insert(disk, (node, is_late));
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
            Event::Mounted(copy) => {
                self.storage.mounts.insert((copy.node, copy.disk(), copy.id), now);
                Ok(())
            }
            Event::Unmounted(copy) => {
                self.storage.mounts.remove(&(copy.node, copy.disk(), copy.id));
                require(!self.copies.contains_key(&copy.id), "order", || {
                    "a disk was unmounted under a running copy".into()
                })
            }
            _ => Ok(()),
        }
    }

    pub(super) fn check_writers(&self, disk @ (job, slot): Disk) -> Verdict {
        let running = self.jobs[job].running.range((slot, AllocId::MIN)..=(slot, AllocId::MAX));
        let reaches = |node| {
            !self.storage.fences
                || self.storage.attached.get(&disk).is_some_and(|(holder, _)| *holder == node)
        };
        let writers = running.filter(|(_, id)| reaches(self.copies[id].copy.node)).count();
        require(!self.jobs[job].spec.volume || writers <= 1, "one-writer", || {
            format!("{writers} copies can write to the volume of slot {slot}")
        })
    }

    /// A node that was once lost may still be owed a detach for a claim that was freed then.
    pub(super) fn check_no_disks(&self, node: NodeNo) -> Verdict {
        let has_disk = self.storage.mounts_on(node).next().is_some()
            || self.storage.attached.values().any(|at| *at == (node, false));
        require(
            !has_disk || self.nodes[node].may_have_been_lost(Duration::ZERO),
            "complete-means-empty",
            || "a drain was complete while the node had a disk".into(),
        )
    }

    /// A disk that is attached where nothing uses it.
    pub(super) fn stuck_disk(&self) -> Option<(Disk, NodeNo)> {
        let is_used = |disk: &Disk, node| self.running_on(node).any(|view| view.copy.disk() == *disk);
        let stuck =
            self.storage.attached.iter().find(|(disk, (node, is_late))| !is_late && !is_used(disk, *node));
        stuck.map(|(disk, (node, _))| (*disk, *node))
    }
}
