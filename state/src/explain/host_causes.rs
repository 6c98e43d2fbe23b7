//! Follows a wait of attached mode to the waits behind it.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    causes::{BRANCHES, Chain, DEPTH, Waiter},
    host_waits::HostWaits,
};
use crate::{
    attached::group_key,
    model::{
        Alloc, AllocId, Attachment, AttachmentKey, ClaimBlocker, HostWait, Name, Node, NodeId, Readiness,
        Target, Timestamp, Upcoming, UpcomingEvent, VolumeKey, Wait,
    },
};

/// What waits, by the host's own IDs. The state may have no record of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HostSubject {
    Node(Name),
    Alloc(Name),
    Claim { volume: Name, allocation: Name },
    Volume(Name),
    Group(Name),
}

#[derive(Clone, Debug, PartialEq)]
pub struct HostWaiting {
    pub subject: HostSubject,
    pub wait: HostWait,
    pub since: Timestamp,
    pub next: Option<Upcoming>,
}

impl HostWaiting {
    fn new(subject: HostSubject, wait: HostWait, since: Timestamp) -> Self {
        Self { subject, next: wait.next(), wait, since }
    }

    fn because(self, because: Vec<Chain>) -> Chain {
        Chain { waiter: Waiter::Host(self), because }
    }
}

/// Follows each cause once, so allocations that wait for the same thing do not repeat it.
pub struct HostCauses<'a> {
    waits: HostWaits<'a>,
    allocs: BTreeSet<AllocId>,
    groups: BTreeSet<Name>,
    claims: BTreeSet<AttachmentKey>,
    actions: BTreeSet<(NodeId, Target)>,
}

impl<'a> HostCauses<'a> {
    pub fn new(waits: HostWaits<'a>) -> Self {
        Self {
            waits,
            allocs: BTreeSet::new(),
            groups: BTreeSet::new(),
            claims: BTreeSet::new(),
            actions: BTreeSet::new(),
        }
    }

    /// Without a sync, that is all that anything waits for.
    pub fn of_feed(&self, subject: HostSubject) -> Option<Chain> {
        if !self.waits.state.awaits_sync() {
            return None;
        }
        let gap = self.waits.rules.feed_gap;
        let wait = if gap.follows_a_sync { HostWait::FeedBroken } else { HostWait::NotSynced };
        Some(HostWaiting::new(subject, wait, gap.since).because(Vec::new()))
    }

    /// For a node that only other observations name, or for something on such a node.
    pub fn of_unknown_node(&self, subject: HostSubject, node: &Name) -> Chain {
        HostWaiting::new(subject, HostWait::UnknownNode(node.clone()), self.waits.now).because(Vec::new())
    }

    /// The node's own waits, those of its allocations and of its claims that are not simply in use, and its deadline.
    ///
    /// They are in the drain's own order, so that the first leads to what holds the drain up now.
    pub fn of_node(&mut self, id: NodeId) -> Vec<Chain> {
        let state = self.waits.state;
        let Some(node) = state.node(id) else { return Vec::new() };
        if let Some(chain) = self.of_feed(HostSubject::Node(node.profile.name.clone())) {
            return vec![chain];
        }
        let mut chains = Vec::new();
        for wait in self.waits.of_node(node) {
            chains.push(self.node_chain(node, wait));
        }
        let mut allocs: Vec<&Arc<Alloc>> = state.assigned_to(id).collect();
        // An allocation with an intent may be what holds up the others of its group.
        allocs.sort_by_cached_key(|alloc| (alloc.tier, state.intent_for(alloc).is_none(), alloc.name()));
        self.allocs.extend(allocs.iter().map(|alloc| alloc.id));
        let mut by_stage = Vec::new();
        for alloc in allocs {
            by_stage.extend(self.alloc_chain(alloc, 0).map(|chain| (alloc.stage(), chain)));
        }
        for (attachment, _, claim) in state.claims_on(id) {
            let wait = self.waits.of_claim(attachment);
            if !matches!(&wait, HostWait::ClaimRule(wait) if wait.blocker == ClaimBlocker::InUse) {
                by_stage.extend(self.claim_chain(attachment, wait, 0).map(|chain| (claim.stage, chain)));
            }
        }
        by_stage.sort_by_key(|(stage, _)| *stage);
        chains.extend(by_stage.into_iter().map(|(_, chain)| chain));
        chains.extend(self.waits.of_deadline(node).map(|wait| self.node_chain(node, wait)));
        chains
    }

    pub fn of_volume(&mut self, volume: &VolumeKey) -> Vec<Chain> {
        let attachments = self.waits.state.attachments_of(volume);
        attachments.filter_map(|it| self.claim_chain(it, self.waits.of_claim(it), 0)).collect()
    }

    pub fn of_alloc(&mut self, alloc: &Alloc) -> Vec<Chain> {
        if let Some(chain) = self.of_feed(HostSubject::Alloc(alloc.name().into())) {
            return vec![chain];
        }
        Vec::from_iter(self.other_alloc(alloc.id, 0))
    }

    fn node_chain(&mut self, node: &Node, wait: HostWait) -> Chain {
        let action = match wait {
            HostWait::Cordon | HostWait::Uncordon => self.action(node.id, Target::Eligibility),
            HostWait::Inspection => self.action(node.id, Target::Emptiness),
            _ => None,
        };
        let last_drain = node.last_drain.as_ref().map(|last| last.updated_at);
        let drain_step = node.drain.map(|drain| drain.stage_since).or(last_drain);
        let since = drain_step.map_or(node.status_since, |at| at.max(node.status_since));
        HostWaiting::new(HostSubject::Node(node.profile.name.clone()), wait, since)
            .because(Vec::from_iter(action))
    }

    /// The state of an action on the node itself.
    fn action(&mut self, node: NodeId, target: Target) -> Option<Chain> {
        let intent = self.waits.state.intent_at(node, target.clone())?;
        let is_first_visit = self.actions.insert((node, target));
        if !is_first_visit {
            return None;
        }
        let wait = self.waits.action_wait(self.waits.state.node(node)?, intent);
        let subject = HostSubject::Node(intent.node_name.clone());
        Some(HostWaiting::new(subject, wait, intent.created_at).because(Vec::new()))
    }

    fn other_alloc(&mut self, id: AllocId, depth: usize) -> Option<Chain> {
        let is_first_visit = self.allocs.insert(id);
        if !is_first_visit || depth > DEPTH {
            return None;
        }
        self.alloc_chain(self.waits.state.alloc(id)?, depth)
    }

    fn alloc_chain(&mut self, alloc: &Alloc, depth: usize) -> Option<Chain> {
        let state = self.waits.state;
        let wait = self.waits.of_alloc(alloc)?;
        let because = match &wait {
            HostWait::Cordon => Vec::from_iter(self.action(alloc.node, Target::Eligibility)),
            HostWait::Release => self.claims_of(alloc, depth + 1),
            HostWait::FenceFirst { .. } => Vec::from_iter(self.action(alloc.node, Target::Power)),
            HostWait::Rule(Wait::TooFewHealthy { .. }) => self.lacking_in_group(&alloc.group, depth + 1),
            HostWait::Rule(Wait::HandingOver { to: other } | Wait::EarlierTier { first: other }) => {
                Vec::from_iter(self.other_alloc(*other, depth + 1))
            }
            _ => Vec::new(),
        };
        let drain = state.node(alloc.node).and_then(|node| node.drain);
        let since = drain.map_or(alloc.modified_at, |drain| drain.started_at.max(alloc.modified_at));
        let mut waiting = HostWaiting::new(HostSubject::Alloc(alloc.name().into()), wait, since);
        let deadline = drain.filter(|drain| alloc.stage() == drain.stage).and_then(|drain| drain.force_at);
        if let Some(at) = deadline.filter(|at| self.waits.now < *at) {
            waiting.next.get_or_insert(UpcomingEvent::DrainDeadline.at(at));
        }
        Some(waiting.because(because))
    }

    fn claims_of(&mut self, alloc: &Alloc, depth: usize) -> Vec<Chain> {
        let claims = self.waits.state.claims_on(alloc.node).filter(|(_, claimant, _)| *claimant == alloc.id);
        claims.filter_map(|(it, ..)| self.claim_chain(it, self.waits.of_claim(it), depth)).collect()
    }

    fn claim_chain(&mut self, attachment: &Attachment, wait: HostWait, depth: usize) -> Option<Chain> {
        let (alloc, claim) = attachment.claims.first_key_value()?;
        let is_first_visit = self.claims.insert(attachment.key());
        if !is_first_visit {
            return None;
        }
        let cause = match &wait {
            HostWait::Fence(_) => self.action(attachment.site.node, Target::Power),
            HostWait::ClaimRule(wait)
                if matches!(wait.blocker, ClaimBlocker::InUse | ClaimBlocker::Stopping) =>
            {
                self.other_alloc(*alloc, depth + 1)
            }
            _ => None,
        };
        let subject =
            HostSubject::Claim { volume: attachment.volume.id.clone(), allocation: claim.name().into() };
        let since = attachment.lost.map_or(claim.since, |loss| loss.since);
        Some(HostWaiting::new(subject, wait, since).because(Vec::from_iter(cause)))
    }

    /// The group's allocations that should be healthy and are not, or else that some are missing.
    pub(super) fn lacking_in_group(&mut self, group: &Name, depth: usize) -> Vec<Chain> {
        let is_first_visit = self.groups.insert(group.clone());
        if !is_first_visit {
            return Vec::new();
        }
        let state = self.waits.state;
        let key = group_key(group);
        let is_lacking = |alloc: &&Arc<Alloc>| {
            state.readiness(alloc) != Readiness::Healthy || state.intent_for(alloc).is_some()
        };
        let mut lacking: Vec<&Arc<Alloc>> = state.allocs_of(&key).filter(is_lacking).collect();
        lacking.sort_by_cached_key(|alloc| alloc.name());
        let mut chains: Vec<Chain> =
            lacking.iter().filter_map(|alloc| self.other_alloc(alloc.id, depth)).take(BRANCHES).collect();

        let listed = state.allocs_of(&key).count();
        let count = state.job(&key).and_then(|job| job.wanted_group(group)).map_or(0, |group| group.count);
        if listed < count as usize {
            let wait = HostWait::TooFewListed { listed, count };
            chains.push(
                HostWaiting::new(HostSubject::Group(group.clone()), wait, self.waits.now).because(Vec::new()),
            );
        }
        chains
    }
}
