//! Notes each call to the host before it goes out, and what its answer means for the intent.
//!
//! | The answer | The budget | Next |
//! |---|---|---|
//! | accepted | stays spent | the same action again, until its result is observed |
//! | not yet | stays spent | the same action again, when the host says |
//! | an error, a panic or a time-out | stays spent | the same action again |
//! | refused or unsupported | is free again | a new intent, after the back-off |
//! | refused, after a call that may have begun | stays spent | an inspection, to see which is true |

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    intents::{IntentDecision, IntentRules, decide_intent},
    observation::{Fact, Observation},
    projection::volume_key,
};
use crate::model::{
    AllocId, Applied, Contradiction, HostAnswer, HostCall, HostCallKind, HostLiveness, HostPhase, Intent,
    IntentId, IntentKey, IntentKind, IntentStatus, Name, Refusal, Stage, State, Timestamp, Txn,
};

/// The limits on the pause that a host may ask for.
const SHORTEST_RETRY: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_secs(3600);

/// For this long after an intent is stored, that write shows well enough that this engine still leads.
const FRESH_WRITE: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq)]
pub enum CallResult {
    Answered(HostAnswer),
    Listed(Listing),
}

/// What an inspection has found on one node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listing {
    /// `None` if the node itself was not listed, so that the rest cannot be trusted.
    is_schedulable: Option<bool>,
    is_up: bool,
    allocs: BTreeMap<Name, HostPhase>,
    /// The allocations that each attached volume is listed for.
    claimants: BTreeMap<Name, BTreeSet<Name>>,
}

impl Listing {
    /// Observations of anything else are ignored.
    pub fn of(node: &str, observations: impl IntoIterator<Item = Observation>) -> Self {
        let mut listing = Self::default();
        for observation in observations {
            match observation.fact {
                Fact::Node { id, view: Some(view) } if *id == *node => {
                    // If the node is listed twice, the worse of the two counts.
                    let is_first = listing.is_schedulable.is_none();
                    listing.is_up = view.liveness == HostLiveness::Up && (is_first || listing.is_up);
                    listing.is_schedulable =
                        Some(view.is_schedulable || listing.is_schedulable == Some(true));
                }
                Fact::Alloc { id, view: Some(view) } if *view.node == *node => {
                    listing.allocs.insert(id, view.phase);
                }
                Fact::Attachment { volume, node: on, view: Some(view) } if *on == *node => {
                    listing.claimants.entry(volume).or_default().insert(view.allocation);
                }
                _ => {}
            }
        }
        listing
    }
}

/// The guard before each call: it is refused unless the rules call for it on the latest state.
pub(super) fn begin(txn: &mut Txn<'_>, key: &IntentKey, id: IntentId, rules: &IntentRules) -> Applied {
    let not_due = || Refusal::Stale("the call is no longer due".into());
    let mut intent =
        txn.intent(key).filter(|intent| intent.id == id).map(|it| Intent::clone(it)).ok_or_else(not_due)?;
    let node = txn.node(key.node).ok_or_else(not_due)?;
    let IntentDecision::Call(kind) = decide_intent(txn, node, &key.target, rules, txn.now) else {
        return Err(not_due());
    };
    // The end of an earlier call may never have been noted.
    intent.progress.past_call_may_have_begun = intent.may_have_begun();
    intent.progress.in_flight = Some(HostCall { kind, expires: txn.now + rules.call_timeout });
    intent.progress.last_call = Some(kind);
    intent.progress.calls = intent.progress.calls.saturating_add(1);
    if kind == HostCallKind::Perform {
        // Only a write tells an engine that it is deposed, so each action follows one. An action that goes out as
        // soon as it is stored has just had its write, and a second would double the time to react.
        let follows_its_write = !intent.progress.was_sent && txn.now < intent.created_at + FRESH_WRITE;
        if !follows_its_write {
            intent.term_checks = intent.term_checks.wrapping_add(1);
        }
        intent.progress.was_sent = true;
        intent.progress.last_sent_at = Some(txn.now);
        // Before a repeat, the node may have been back in service, and the volume may have a new user.
        intent.progress.is_inspected = false;
    }
    txn.put_intent(intent);
    Ok(Vec::new())
}

/// `sent` is the intent as it was when the call began.
pub(super) fn end(txn: &mut Txn<'_>, sent: &Intent, result: &CallResult, rules: &IntentRules) -> Applied {
    let is_same_call =
        |intent: &Intent| intent.id == sent.id && intent.progress.in_flight == sent.progress.in_flight;
    let Some(mut intent) = txn.intent(&sent.key()).map(|it| Intent::clone(it)).filter(is_same_call) else {
        return Ok(Vec::new());
    };
    let Some(call) = intent.progress.in_flight.take() else { return Ok(Vec::new()) };
    intent.progress.next_call_at = txn.now + rules.backoff(intent.progress.calls);
    match (call.kind, result) {
        (HostCallKind::Perform, CallResult::Answered(answer)) => take_answer(&mut intent, answer, txn.now),
        (HostCallKind::Inspect, CallResult::Answered(failure)) => {
            intent.progress.answer = Some(failure.clone())
        }
        (_, CallResult::Listed(listing)) => take_listing(txn, &mut intent, listing, rules, txn.now),
    }
    txn.put_intent(intent);
    Ok(Vec::new())
}

fn take_answer(intent: &mut Intent, answer: &HostAnswer, now: Timestamp) {
    let spends_budget = intent.removal().is_some();
    let cuts_off = matches!(intent.kind, IntentKind::Fence | IntentKind::ReleaseClaim { .. });
    let progress = &mut intent.progress;
    progress.answer = Some(answer.clone());
    if *answer == HostAnswer::Accepted {
        progress.accepted_at.get_or_insert(now);
    }
    match answer {
        HostAnswer::Accepted
        | HostAnswer::Failed { .. }
        | HostAnswer::TimedOut
        | HostAnswer::Contradicted(_) => {
            progress.past_call_may_have_begun = true;
        }
        HostAnswer::NotYet { retry_after, .. } => {
            if let Some(pause) = retry_after {
                progress.next_call_at = now + (*pause).clamp(SHORTEST_RETRY, LONGEST_RETRY);
            }
        }
        // A host may refuse a repeat for the very reason that the first call has worked.
        HostAnswer::Refused { .. } if progress.past_call_may_have_begun && spends_budget => {
            progress.status = IntentStatus::Disputed;
            progress.next_call_at = now;
        }
        // No inspection shows whether an earlier call for one of these is still on its way.
        HostAnswer::Refused { .. } if cuts_off => progress.status = IntentStatus::Refused,
        HostAnswer::Refused { .. } | HostAnswer::Unsupported => {
            progress.status = IntentStatus::Refused;
            progress.past_call_may_have_begun = false;
        }
    }
}

fn take_listing(state: &State, intent: &mut Intent, listing: &Listing, rules: &IntentRules, now: Timestamp) {
    if let Err(contradiction) = check_listing(state, intent, listing) {
        intent.progress.answer = Some(HostAnswer::Contradicted(contradiction));
        return;
    }
    let progress = &mut intent.progress;
    match &intent.kind {
        IntentKind::ConfirmEmpty => progress.status = IntentStatus::Confirmed,
        IntentKind::Remove(removal) => {
            let phase = listing.allocs.get(&removal.allocation);
            let is_untouched = phase.is_some_and(|phase| *phase != HostPhase::Stopping);
            let may_land = |sent_at: Timestamp| now < sent_at + rules.call_timeout + rules.settle_time;
            if is_untouched && progress.earlier_id_sent_at.is_some_and(may_land) {
                // The dispute stays open, and the node is inspected again.
                return;
            }
            if is_untouched {
                progress.status = IntentStatus::Refused;
                progress.past_call_may_have_begun = false;
            } else {
                progress.status = IntentStatus::Open;
                progress.answer = Some(HostAnswer::Accepted);
                progress.accepted_at.get_or_insert(now);
            }
        }
        _ => {
            progress.is_inspected = true;
            progress.answer = None;
            if progress.last_sent_at.is_none() {
                progress.calls = 0;
            }
            progress.next_call_at = now;
        }
    }
}

fn check_listing(state: &State, intent: &Intent, listing: &Listing) -> Result<(), Contradiction> {
    let is_schedulable = listing.is_schedulable.ok_or(Contradiction::NodeNotListed)?;
    match &intent.kind {
        IntentKind::ConfirmEmpty if is_schedulable => Err(Contradiction::NodeSchedulable),
        IntentKind::ConfirmEmpty => check_empty(state, intent, listing),
        IntentKind::ReleaseClaim { volume } => check_unused(state, intent, volume, listing),
        _ => Ok(()),
    }
}

/// The volume's users must be gone, from a node that can say so: both the observed one and any that is listed.
fn check_unused(
    state: &State,
    intent: &Intent,
    volume: &Name,
    listing: &Listing,
) -> Result<(), Contradiction> {
    if !listing.is_up {
        return Err(Contradiction::NodeNotUp);
    }
    let attachment = state.attachment(&volume_key(volume), intent.node);
    let claims = attachment.into_iter().flat_map(|attachment| attachment.claims.values());
    let observed = claims.filter_map(|claim| claim.host.as_ref()).map(|host| &host.allocation);
    let listed = listing.claimants.get(volume).into_iter().flatten();
    match observed.chain(listed).find(|id| listing.allocs.contains_key(*id)) {
        Some(id) => Err(Contradiction::AllocListed(id.clone())),
        None => Ok(()),
    }
}

/// Only what the drain is known to leave alone may be listed.
fn check_empty(state: &State, intent: &Intent, listing: &Listing) -> Result<(), Contradiction> {
    let drain = state.node(intent.node).and_then(|node| node.drain);
    let may_stay = |stage: Stage| drain.is_some_and(|drain| !drain.stages().contains(&stage));
    for id in listing.allocs.keys() {
        let alloc = state.alloc(AllocId::of_host(id, &intent.node_name));
        if !alloc.is_some_and(|alloc| may_stay(alloc.stage())) {
            return Err(Contradiction::AllocListed(id.clone()));
        }
    }
    for (volume, claimants) in &listing.claimants {
        let attachment = state.attachment(&volume_key(volume), intent.node);
        let stage_of = |claimant: &Name| {
            let id = AllocId::of_host(claimant, &intent.node_name);
            let claim = attachment.and_then(|attachment| attachment.claims.get(&id));
            claim.map(|claim| claim.stage).or(state.alloc(id).map(|alloc| alloc.stage().of_claims()))
        };
        if !claimants.iter().all(|claimant| stage_of(claimant).is_some_and(may_stay)) {
            return Err(Contradiction::VolumeListed(volume.clone()));
        }
    }
    Ok(())
}
