//! Follows a wait to the waits behind it, down to the root.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    allocs::{Waiting, explain_alloc, explain_node},
    claims::{ClaimReport, RulesFor, explain_attachment},
    host_causes::{HostCauses, HostSubject, HostWaiting},
    host_waits::{HostRules, HostWaits},
    maintenance_waits::NodeWaiting,
};
use crate::{
    model::{
        Alloc, AllocId, Attachment, AttachmentKey, ClaimBlocker, DEFAULT_NAMESPACE, Eval, JobKey, Membership,
        Name, NodeId, PlacementFailure, Readiness, State, Timestamp, VolumeKey, Wait,
    },
    scheduler::Placer,
};

/// How many causes of one wait are followed.
pub(super) const BRANCHES: usize = 3;
/// How long a chain may be.
pub(super) const DEPTH: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub enum Waiter {
    Alloc(Waiting),
    Claim(Arc<Attachment>, ClaimReport),
    /// Allocations that exist only as a blocked evaluation.
    Unplaced {
        job: JobKey,
        group: Name,
        failure: PlacementFailure,
        since: Timestamp,
    },
    /// Anything, in attached mode.
    Host(HostWaiting),
    /// A node waits for its maintenance or its fence, in either mode.
    Node(NodeWaiting),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    pub waiter: Waiter,
    pub because: Vec<Chain>,
}

/// Follows each cause once, so allocations that wait for the same thing do not repeat it.
pub struct Causes<'a> {
    state: &'a State,
    placer: &'a dyn Placer,
    rules: RulesFor<'a>,
    now: Timestamp,
    allocs: BTreeSet<AllocId>,
    groups: BTreeSet<(JobKey, Name)>,
    host: Option<HostCauses<'a>>,
}

impl<'a> Causes<'a> {
    pub fn new(state: &'a State, placer: &'a dyn Placer, rules: RulesFor<'a>, now: Timestamp) -> Self {
        Self { state, placer, rules, now, allocs: BTreeSet::new(), groups: BTreeSet::new(), host: None }
    }

    /// For an attached engine, whose nodes, allocations and volumes wait for other reasons.
    pub fn attached(self, rules: HostRules) -> Self {
        let waits = HostWaits { state: self.state, rules, now: self.now };
        Self { host: Some(HostCauses::new(waits)), ..self }
    }

    /// The waits of the node's allocations, then those of its claims that are not simply in use.
    pub fn of_node(&mut self, id: NodeId) -> Vec<Chain> {
        if let Some(host) = &mut self.host {
            return host.of_node(id);
        }
        let node = self.state.node(id);
        let allocs = node
            .map(|node| explain_node(self.state, self.placer, self.rules, node, self.now))
            .unwrap_or_default();
        self.allocs.extend(allocs.iter().map(|waiting| waiting.alloc.id));
        let claims =
            self.claims(self.state.attachments_on(id), |report| report.wait.blocker != ClaimBlocker::InUse);
        self.follow_all(allocs.into_iter().map(Waiter::Alloc).chain(claims), 0)
    }

    pub fn of_volume(&mut self, volume: &VolumeKey) -> Vec<Chain> {
        if let Some(host) = &mut self.host {
            return host.of_volume(volume);
        }
        let claims = self.claims(self.state.attachments_of(volume), |_| true);
        self.follow_all(claims, 0)
    }

    /// Why the group has too few healthy allocations.
    pub fn of_group(&mut self, job: &JobKey, group: &Name) -> Vec<Chain> {
        if let Some(host) = &mut self.host {
            return host.lacking_in_group(group, 0);
        }
        let lacking = self.lacking_in_group(job, group);
        self.follow_all(lacking, 0)
    }

    /// The allocation's own wait, and once it has ended, those of its claims.
    pub fn of_alloc(&mut self, alloc: &Alloc) -> Vec<Chain> {
        if let Some(host) = &mut self.host {
            return host.of_alloc(alloc);
        }
        let is_its_own = |report: &ClaimReport| alloc.has_ended() && report.alloc() == Some(alloc.id);
        let claims = self.claims(self.state.attachments_on(alloc.node), is_its_own);
        let own = self.alloc(alloc.id);
        self.follow_all(own.into_iter().chain(claims), 0)
    }

    fn claims(
        &self,
        attachments: impl Iterator<Item = &'a Arc<Attachment>>,
        pick: impl Fn(&ClaimReport) -> bool,
    ) -> Vec<Waiter> {
        let mut waiters = Vec::new();
        for attachment in attachments {
            for report in explain_attachment(self.state, attachment, self.rules, self.now) {
                if pick(&report) {
                    waiters.push(Waiter::Claim(attachment.clone(), report));
                }
            }
        }
        waiters
    }

    fn claims_at(&self, at: &AttachmentKey, pick: impl Fn(&ClaimReport) -> bool) -> Vec<Waiter> {
        self.claims(self.state.attachment(&at.volume, at.node).into_iter(), pick)
    }

    fn alloc(&mut self, id: AllocId) -> Option<Waiter> {
        let alloc = self.state.alloc(id)?;
        let is_first_visit = self.allocs.insert(id);
        if !is_first_visit {
            return None;
        }
        let wait = explain_alloc(self.state, self.placer, self.rules, alloc, self.now)?;
        Some(Waiter::Alloc(Waiting { alloc: alloc.clone(), wait }))
    }

    fn follow_all(&mut self, waiters: impl IntoIterator<Item = Waiter>, depth: usize) -> Vec<Chain> {
        let mut chains = Vec::new();
        for waiter in waiters {
            let mut behind = if depth < DEPTH { self.behind(&waiter) } else { Vec::new() };
            behind.truncate(BRANCHES);
            chains.push(Chain { because: self.follow_all(behind, depth + 1), waiter });
        }
        chains
    }

    fn behind(&mut self, waiter: &Waiter) -> Vec<Waiter> {
        match waiter {
            Waiter::Alloc(Waiting { alloc, wait }) => match wait {
                Wait::TooFewHealthy { .. } | Wait::RolloutInFlight { .. } => {
                    self.lacking_in_group(&alloc.job, &alloc.group)
                }
                Wait::HandingOver { to: other } | Wait::EarlierTier { first: other } => {
                    self.alloc(*other).into_iter().collect()
                }
                Wait::Volume { cause, .. } => self.claims_at(&cause.at, |report| report.wait == **cause),
                Wait::NeededByClaim => self.claims(self.state.attachments_on(alloc.node), |_| true),
                _ => Vec::new(),
            },
            Waiter::Claim(_, ClaimReport { claim, wait }) => match (&wait.blocker, claim) {
                (ClaimBlocker::DetachPendingElsewhere(other), _) => self.claims_at(other, |_| true),
                (
                    ClaimBlocker::InUse | ClaimBlocker::Stopping | ClaimBlocker::Disconnected,
                    Some((id, _)),
                ) => self.alloc(*id).into_iter().collect(),
                _ => Vec::new(),
            },
            Waiter::Unplaced { .. } | Waiter::Host(_) | Waiter::Node(_) => Vec::new(),
        }
    }

    /// The group's allocations that should be healthy and are not.
    fn lacking_in_group(&mut self, job: &JobKey, name: &Name) -> Vec<Waiter> {
        let is_first_visit = self.groups.insert((job.clone(), name.clone()));
        if !is_first_visit {
            return Vec::new();
        }
        let state = self.state;
        let tally = state.tally(job, name);
        let unready = tally
            .holder_classes()
            .filter(|class| class.readiness != Readiness::Healthy)
            .flat_map(|class| tally.settled(class));
        let is_wanted = |id: &AllocId| {
            let membership = state.alloc(*id).map(|alloc| alloc.desired.membership);
            matches!(membership, Some(Membership::Current | Membership::Vacated))
        };
        let lacking = tally.unsettled().chain(unready).filter(is_wanted);
        let waiters: Vec<Waiter> = lacking.filter_map(|id| self.alloc(id)).take(BRANCHES).collect();
        if !waiters.is_empty() {
            return waiters;
        }
        let Some(blocked) = state.blocked_eval(job) else { return Vec::new() };
        Waiter::unplaced(blocked)
            .filter(|waiter| matches!(waiter, Waiter::Unplaced { group, .. } if group == name))
            .collect()
    }
}

impl Waiter {
    /// One for each group of a blocked evaluation.
    pub fn unplaced(eval: &Eval) -> impl Iterator<Item = Self> {
        eval.unplaced.iter().map(|(group, failure)| Self::Unplaced {
            job: eval.job.clone(),
            group: group.clone(),
            failure: failure.clone(),
            since: eval.created_at,
        })
    }

    pub fn is_about_a_volume(&self) -> bool {
        match self {
            Self::Claim(..) => true,
            Self::Host(waiting) => {
                matches!(waiting.subject, HostSubject::Claim { .. } | HostSubject::Volume(_))
            }
            Self::Alloc(_) | Self::Unplaced { .. } | Self::Node(_) => false,
        }
    }

    pub fn namespace(&self) -> &str {
        match self {
            Self::Alloc(waiting) => &waiting.alloc.job.namespace,
            Self::Claim(attachment, _) => &attachment.volume.namespace,
            Self::Unplaced { job, .. } => &job.namespace,
            Self::Host(_) | Self::Node(_) => DEFAULT_NAMESPACE,
        }
    }
}
