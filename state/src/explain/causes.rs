//! Follows a wait to the waits behind it, down to the root.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    allocs::{Waiting, explain_alloc, explain_node},
    claims::{ClaimReport, RulesFor, explain_attachment},
};
use crate::{
    model::{
        Alloc, AllocId, Attachment, AttachmentKey, ClaimBlocker, Eval, JobKey, Membership, Name, NodeId,
        PlacementFailure, Readiness, State, Timestamp, VolumeKey, Wait,
    },
    scheduler::Placer,
};

/// How many causes of one wait are followed.
const BRANCHES: usize = 3;
const DEPTH: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub enum Waiter {
    Alloc(Waiting),
    Claim(Arc<Attachment>, ClaimReport),
    /// Copies that exist only as a blocked evaluation.
    Unplaced {
        job: JobKey,
        group: Name,
        shortfall: PlacementFailure,
        since: Timestamp,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    pub waiter: Waiter,
    pub because: Vec<Chain>,
}

/// It follows each cause once, so copies that wait for the same thing do not repeat it.
pub struct Causes<'a> {
    state: &'a State,
    placer: &'a dyn Placer,
    rules: RulesFor<'a>,
    now: Timestamp,
    allocs: BTreeSet<AllocId>,
    groups: BTreeSet<(JobKey, Name)>,
}

impl<'a> Causes<'a> {
    pub fn new(state: &'a State, placer: &'a dyn Placer, rules: RulesFor<'a>, now: Timestamp) -> Self {
        Self { state, placer, rules, now, allocs: BTreeSet::new(), groups: BTreeSet::new() }
    }

    /// Its allocations' waits, then those of its claims that are not simply in use.
    pub fn of_node(&mut self, id: NodeId) -> Vec<Chain> {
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
        let claims = self.claims(self.state.attachments_of(volume), |_| true);
        self.follow_all(claims, 0)
    }

    /// Why it has too few healthy copies.
    pub fn of_group(&mut self, job: &JobKey, group: &Name) -> Vec<Chain> {
        let lacking = self.lacking_in_group(job, group);
        self.follow_all(lacking, 0)
    }

    /// Its own wait, and once it has ended, those of its claims.
    pub fn of_alloc(&mut self, alloc: &Alloc) -> Vec<Chain> {
        let is_its_own = |report: &ClaimReport| {
            alloc.has_ended() && report.claim.as_ref().is_some_and(|(id, _)| *id == alloc.id)
        };
        let claims = self.claims(self.state.attachments_on(alloc.node), is_its_own);
        let own = self.alloc(alloc.id);
        self.follow_all(own.into_iter().chain(claims), 0)
    }

    fn claims(
        &self,
        attachments: impl Iterator<Item = &'a Arc<Attachment>>,
        pick: impl Fn(&ClaimReport) -> bool,
    ) -> Vec<Waiter> {
        let reports = attachments.flat_map(|it| {
            explain_attachment(self.state, it, self.rules, self.now)
                .into_iter()
                .map(move |report| (it, report))
        });
        reports
            .filter(|(_, report)| pick(report))
            .map(|(it, report)| Waiter::Claim(it.clone(), report))
            .collect()
    }

    fn claims_at(&self, at: &AttachmentKey, pick: impl Fn(&ClaimReport) -> bool) -> Vec<Waiter> {
        self.claims(self.state.attachment(&at.volume, at.node).into_iter(), pick)
    }

    fn alloc(&mut self, id: AllocId) -> Option<Waiter> {
        let alloc = self.state.alloc(id).filter(|_| self.allocs.insert(id))?;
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
                (ClaimBlocker::OwedElsewhere(other), _) => self.claims_at(other, |_| true),
                (
                    ClaimBlocker::InUse | ClaimBlocker::Stopping | ClaimBlocker::Disconnected,
                    Some((id, _)),
                ) => self.alloc(*id).into_iter().collect(),
                _ => Vec::new(),
            },
            Waiter::Unplaced { .. } => Vec::new(),
        }
    }

    /// The group's copies that should be healthy and are not.
    fn lacking_in_group(&mut self, job: &JobKey, name: &Name) -> Vec<Waiter> {
        let (state, tally) = (self.state, self.state.tally(job, name));
        if !self.groups.insert((job.clone(), name.clone())) {
            return Vec::new();
        }
        let unready = tally.holder_classes().filter(|class| class.readiness != Readiness::Healthy);
        let ids = tally.unsettled().chain(unready.flat_map(|class| tally.settled(class)));
        let ids = ids.filter(|id| {
            state
                .alloc(*id)
                .is_some_and(|it| matches!(it.desired.membership, Membership::Holds | Membership::Vacated))
        });
        let mut waiters: Vec<Waiter> = ids.filter_map(|id| self.alloc(id)).take(BRANCHES).collect();
        let blocked = state.blocked_eval(job).filter(|_| waiters.is_empty());
        waiters.extend(blocked.and_then(|eval| {
            Waiter::unplaced(eval).find(|it| matches!(it, Waiter::Unplaced { group, .. } if group == name))
        }));
        waiters
    }
}

impl Waiter {
    /// One for each group of a blocked evaluation.
    pub fn unplaced(eval: &Eval) -> impl Iterator<Item = Self> {
        eval.unplaced.iter().map(|(group, shortfall)| Self::Unplaced {
            job: eval.job.clone(),
            group: group.clone(),
            shortfall: shortfall.clone(),
            since: eval.created_at,
        })
    }

    pub fn namespace(&self) -> &str {
        match self {
            Self::Alloc(waiting) => &waiting.alloc.job.namespace,
            Self::Claim(attachment, _) => &attachment.volume.namespace,
            Self::Unplaced { job, .. } => &job.namespace,
        }
    }
}
