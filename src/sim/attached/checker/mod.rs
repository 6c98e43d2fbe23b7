//! Checks an attached run from the host's side, by its events alone. It shares no code with the planners.
//!
//! The engine cannot know of a change until it is reported, so an action is judged by what the engine had been told.
//! What the engine's own actions have done, or may yet do, is taken from the truth: of those it needs no report.

mod actions;
mod knowledge;
mod progress;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use knowledge::{Knowledge, Versions};

use super::{
    cluster::{Cluster, Fact, Id, Life, Mount},
    event::{Call, Event, Outcome},
    scenario::GroupSpec,
};
use crate::api::{DrainState, attach::ActionKind};

#[derive(Clone, Debug, PartialEq)]
pub struct Violation {
    pub promise: &'static str,
    pub subject: String,
    pub what: String,
}

impl Violation {
    pub fn new(promise: &'static str, subject: impl ToString, what: impl ToString) -> Self {
        Self { promise, subject: subject.to_string(), what: what.to_string() }
    }
}

type Verdict = Result<(), Violation>;

/// A move or a stop that has reached the host, and may yet be carried out.
struct PendingRemoval {
    action_id: String,
    life: Life,
}

#[derive(Default)]
pub struct Checker {
    groups: Vec<Arc<GroupSpec>>,
    now: Duration,
    truth: Cluster,
    writers: BTreeSet<Mount>,
    term: u64,
    told: Knowledge,
    /// What the engine had been told earlier in this instant. A call may have set out before the latest news.
    told_just_before: Vec<Knowledge>,
    versions: Versions,
    /// By the number of its call.
    pending_removals: BTreeMap<u64, PendingRemoval>,
    /// The allocations that the engine's actions have stopped.
    removed: BTreeSet<Life>,
    /// The allocations that an action has named.
    asked_for: BTreeSet<Life>,
    /// The allocations that a move or a stop has named.
    asked_to_leave: BTreeSet<Life>,
    /// The allocations that the host has started another beside.
    replaced: BTreeSet<Id>,
    /// What each action's ID has stood for.
    action_kinds: BTreeMap<String, ActionKind>,
    /// When a sync last ended a time without one.
    synced_at: Duration,
    last_call_at: Duration,
    /// What the engine last said of each drain.
    drains: BTreeMap<Id, progress::SeenDrain>,
}

impl Checker {
    pub fn new(groups: Vec<Arc<GroupSpec>>) -> Self {
        Self { groups, ..Self::default() }
    }

    pub fn is_synced(&self) -> bool {
        self.told.is_synced
    }

    pub fn check(&mut self, now: Duration, event: &Event) -> Verdict {
        if self.now < now {
            self.now = now;
            self.told_just_before.clear();
        }
        match event {
            Event::Changed { fact, .. } => self.take_change(fact),
            Event::BeganWriting(mount) => self.add_writer(mount)?,
            Event::StoppedWriting(mount) => drop(self.writers.remove(mount)),
            Event::EngineStarted { term } => {
                self.term = *term;
                self.forget_reports();
                self.told_just_before.clear();
            }
            Event::EngineKilled | Event::FeedBroken => self.forget_reports(),
            Event::Synced { version, listing } => {
                self.keep_knowledge();
                self.told.cluster = self.versions.sync(*version, listing);
                if !self.told.is_synced {
                    self.synced_at = now;
                }
                self.told.is_synced = true;
            }
            Event::Reported { version, fact } => {
                if self.versions.is_news(*version, fact) {
                    self.keep_knowledge();
                    self.told.cluster.apply(fact.clone());
                }
            }
            Event::Ordered { node, order } => {
                self.keep_knowledge();
                self.drains.remove(node);
                match order {
                    Some(order) => self.told.orders.insert(node.clone(), *order),
                    None => self.told.orders.remove(node),
                };
            }
            Event::Asked(call) => self.take_call(call)?,
            Event::Handled(call, outcome) => self.take_outcome(call, *outcome),
            Event::Inspected { node } => self.take_inspection(node)?,
            Event::DrainSeen { node, state, reason } => self.see_drain(node, *state, reason.clone()),
            Event::EngineFault(fault) => return Err(Violation::new("progress", "the engine", fault)),
            Event::Answered { .. } => {}
        }
        self.check_drains()
    }

    fn keep_knowledge(&mut self) {
        self.told_just_before.push(self.told.clone());
    }

    fn forget_reports(&mut self) {
        self.keep_knowledge();
        self.told.is_synced = false;
        self.versions = Versions::default();
    }

    fn take_change(&mut self, fact: &Fact) {
        if let Fact::Alloc(_, Some(alloc)) = fact {
            self.replaced.extend(alloc.replaces.clone());
        }
        self.truth.apply(fact.clone());
    }

    fn add_writer(&mut self, mount: &Mount) -> Verdict {
        if let Some(other) = self.writers.iter().find(|other| other.volume == mount.volume) {
            let what = format!("{} writes to it while {} still does", mount.node, other.node);
            return Err(Violation::new("one-writer", &mount.volume, what));
        }
        self.writers.insert(mount.clone());
        Ok(())
    }

    fn take_inspection(&mut self, node: &Id) -> Verdict {
        self.last_call_at = self.now;
        if self.told.is_synced || self.told_just_before.iter().any(|told| told.is_synced) {
            return Ok(());
        }
        Err(Violation::new("sync-first", node, "it was inspected before a sync"))
    }

    fn take_call(&mut self, call: &Call) -> Verdict {
        self.last_call_at = self.now;
        self.check_identity(call)?;
        if !self.told_just_before.iter().any(|told| self.check_action(call, told).is_ok()) {
            self.check_action(call, &self.told)?;
        }
        let (id, node) = match &call.action.kind {
            ActionKind::Move { allocation, node }
            | ActionKind::Stop { allocation, node }
            | ActionKind::StartReplacement { allocation, node } => (allocation, node),
            _ => return Ok(()),
        };
        let told_life = self.told.cluster.alloc_on(id, node).map(|alloc| alloc.life);
        self.asked_for.extend(told_life);
        if matches!(call.action.kind, ActionKind::StartReplacement { .. }) {
            return Ok(());
        }
        self.asked_to_leave.extend(told_life);
        if let Some(alloc) = self.truth.alloc_on(id, node) {
            let removal = PendingRemoval { action_id: call.action.id.clone(), life: alloc.life };
            self.pending_removals.insert(call.number, removal);
        }
        Ok(())
    }

    /// A host relies on the term to refuse a deposed engine, and on the ID to recognise a repeat.
    fn check_identity(&mut self, call: &Call) -> Verdict {
        let action = &call.action;
        if action.term != self.term {
            return Err(Violation::new(
                "identity",
                call,
                format!("it has term {}, not {}", action.term, self.term),
            ));
        }
        let first_kind = self.action_kinds.entry(action.id.clone()).or_insert_with(|| action.kind.clone());
        if *first_kind != action.kind {
            return Err(Violation::new("identity", call, format!("its ID has stood for {first_kind:?}")));
        }
        Ok(())
    }

    fn take_outcome(&mut self, call: &Call, outcome: Outcome) {
        let removal = self.pending_removals.remove(&call.number);
        match outcome {
            Outcome::CarriedOut => self.removed.extend(removal.map(|removal| removal.life)),
            Outcome::Refused => self.pending_removals.retain(|_, other| other.action_id != call.action.id),
            Outcome::NoEffect => {}
        }
    }

    /// Whether an action has stopped the allocation, or may yet.
    fn is_outdated(&self, life: Life) -> bool {
        self.removed.contains(&life) || self.pending_removals.values().any(|removal| removal.life == life)
    }

    fn see_drain(&mut self, node: &Id, state: DrainState, reason: Option<String>) {
        self.drains.insert(node.clone(), progress::SeenDrain { state, reason, since: self.now });
    }
}
