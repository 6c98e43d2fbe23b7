//! Whether the engine was entitled to an action, given what it had been told.

use super::{Checker, Verdict, Violation, knowledge::Knowledge};
use crate::{
    api::attach::{ActionKind, NodeState, Phase},
    sim::{
        attached::{
            cluster::{Alloc, Mount},
            event::Call,
            scenario::VolumeKind,
        },
        scenario::Kind,
    },
};

impl Checker {
    pub(super) fn check_action(&self, call: &Call, told: &Knowledge) -> Verdict {
        let review = Review { checker: self, call, told };
        review.require(told.is_synced, "sync-first", "it came before a sync")?;
        match &call.action.kind {
            // One that may have begun is seen through, even once the operator wants the opposite.
            ActionKind::Cordon { .. } | ActionKind::Uncordon { .. } => Ok(()),
            ActionKind::Fence { node } => review.check_fence(node),
            ActionKind::ReleaseClaim { volume, node } => {
                review.check_release(&Mount { volume: volume.as_str().into(), node: node.as_str().into() })
            }
            ActionKind::Move { allocation, node }
            | ActionKind::Stop { allocation, node }
            | ActionKind::StartReplacement { allocation, node } => {
                match told.cluster.alloc_on(allocation, node) {
                    Some(alloc) => review.check_removal(alloc),
                    None => review.fail("unasked", "the reports show no such allocation there"),
                }
            }
        }
    }
}

struct Review<'a> {
    checker: &'a Checker,
    call: &'a Call,
    told: &'a Knowledge,
}

impl Review<'_> {
    fn fail(&self, promise: &'static str, what: impl ToString) -> Verdict {
        Err(Violation::new(promise, self.call, what))
    }

    fn require(&self, holds: bool, promise: &'static str, otherwise: &str) -> Verdict {
        if holds { Ok(()) } else { self.fail(promise, otherwise) }
    }

    fn check_fence(&self, node: &str) -> Verdict {
        let cluster = &self.told.cluster;
        self.require(cluster.state_of(node) == Some(NodeState::Down), "unasked", "the node is not down")?;
        let needs_fence = cluster.attachments_on(node).any(|(_, it)| it.kind == VolumeKind::NeedsFence);
        self.require(needs_fence, "unasked", "the node has no volume that needs a fence")
    }

    fn check_release(&self, mount: &Mount) -> Verdict {
        let Some(attachment) = self.told.cluster.attachments.get(mount) else {
            return self.fail("unasked", "the reports show no such attachment");
        };
        match self.told.cluster.state_of(&mount.node) {
            Some(NodeState::Off) => Ok(()),
            Some(NodeState::Down) if attachment.kind == VolumeKind::DetachFences => Ok(()),
            _ => {
                // The truth, since the engine can inspect the node.
                let truth = self.checker.truth.allocs.get(&attachment.alloc);
                let has_ended = truth.is_none_or(|alloc| alloc.life != attachment.life);
                self.require(
                    has_ended,
                    "one-writer",
                    "its allocation has not ended, and its node is not off",
                )?;
                self.require(
                    self.told.cluster.is_up(&mount.node),
                    "one-writer",
                    "its node is lost and not off",
                )
            }
        }
    }

    fn is_stop(&self) -> bool {
        matches!(self.call.action.kind, ActionKind::Stop { .. })
    }

    fn check_removal(&self, alloc: &Alloc) -> Verdict {
        let is_replaced = self.checker.replaced.contains(&alloc.id);
        if self.is_stop() && alloc.group.kind == Kind::Service {
            self.require(is_replaced, "lost-move", "it stops a service that has no replacement")?;
        }
        if !self.told.cluster.is_up(&alloc.node) {
            return self.check_removal_from_lost_node(alloc);
        }
        let order = self.told.orders.get(&alloc.node);
        if self.call.action.is_forced {
            let overdue = order.filter(|order| order.force_from.is_some_and(|at| at <= self.checker.now));
            let Some(order) = overdue else { return self.fail("budget", "no deadline has passed") };
            return if order.keeps_budgets { self.check_budget(alloc) } else { Ok(()) };
        }
        // A handover that has begun is finished, even if its drain was cancelled.
        let ends_handover = self.is_stop() && is_replaced;
        self.require(order.is_some() || ends_handover, "unasked", "nobody drains the node")?;
        self.require(alloc.group.kind != Kind::Batch, "order", "batch work may run until the deadline")?;
        let is_ignored = alloc.is_system() && order.is_some_and(|order| order.ignores_system);
        self.require(!is_ignored, "unasked", "the drain is to leave system work alone")?;
        // Otherwise the replacement could land on the same node.
        let is_cordoned = self.told.cluster.is_cordoned(&alloc.node);
        self.require(is_cordoned || self.is_stop(), "order", "the node is not cordoned")?;
        // Later calls only repeat or continue what the first has begun.
        if !self.checker.asked_for.contains(&alloc.life) {
            self.check_turn(alloc)?;
        }
        if matches!(self.call.action.kind, ActionKind::StartReplacement { .. }) {
            return Ok(());
        }
        if alloc.group.start_first && !self.checker.asked_to_leave.contains(&alloc.life) {
            self.check_handover(alloc)?;
        }
        self.check_budget(alloc)
    }

    fn check_removal_from_lost_node(&self, alloc: &Alloc) -> Verdict {
        self.require(self.call.action.is_forced, "order", "the node cannot be reached, and is not given up")?;
        let holds_volume = self.told.cluster.attachments_on(&alloc.node).any(|(_, it)| it.alloc == alloc.id);
        self.require(!holds_volume, "order", "its claim on the lost node is not released")
    }

    fn check_turn(&self, alloc: &Alloc) -> Verdict {
        let cluster = &self.told.cluster;
        let rank = |alloc: &Alloc| (alloc.is_system(), alloc.group.drain_order);
        if let Some(earlier) = cluster.allocs_on(&alloc.node).find(|other| rank(other) < rank(alloc)) {
            return self.fail("order", format!("{} must leave first", earlier.id));
        }
        let has_claims = cluster.attachments_on(&alloc.node).next().is_some();
        self.require(!(alloc.is_system() && has_claims), "order", "the node's volumes must be detached first")
    }

    fn check_handover(&self, alloc: &Alloc) -> Verdict {
        let cluster = &self.told.cluster;
        let has_successor = cluster.replacements_of(&alloc.id).any(|new| cluster.is_serving(new));
        self.require(has_successor || !cluster.is_serving(alloc), "order", "no replacement is healthy yet")
    }

    fn check_budget(&self, alloc: &Alloc) -> Verdict {
        if alloc.group.kind != Kind::Service {
            return Ok(());
        }
        // Its removal costs nothing if it serves nobody.
        if alloc.healthy == Some(false) || alloc.phase == Phase::Stopping {
            return Ok(());
        }
        let cluster = &self.told.cluster;
        let others = cluster.allocs_of(&alloc.group).filter(|other| other.id != alloc.id);
        let left =
            others.filter(|other| cluster.is_serving(other) && !self.checker.is_outdated(other.life)).count();
        let floor = alloc.group.count.saturating_sub(alloc.group.max_parallel) as usize;
        if left < floor {
            return self.fail("budget", format!("it leaves {left} healthy, and the floor is {floor}"));
        }
        Ok(())
    }
}
