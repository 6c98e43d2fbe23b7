//! What the host does with an action that has reached it.
//!
//! It keeps the promises of `Answer`: nothing comes of an ID that it has refused. It also guards what it can see for
//! itself, as a real host would: it fences no node that is up, and takes no volume from one that uses it.

use std::{collections::BTreeSet, time::Duration};

use tokio::sync::oneshot;

use super::Host;
use crate::{
    api::attach::{Action, ActionKind, Answer, NodeState, Phase},
    sim::attached::{
        cluster::Mount,
        event::{Call, Event, Outcome},
    },
};

const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct ActionLog {
    pub calls: u64,
    /// The downtime of an engine that is to be killed at its next call.
    pub kill_in_call: Option<Duration>,
    /// The IDs that it has carried out.
    done: BTreeSet<String>,
    refused: BTreeSet<String>,
}

/// A call on its way to the part of the host that acts.
pub struct Delivery {
    pub call: Call,
    /// It has waited on its way, so the host must not take a repeat for a new action.
    pub is_late: bool,
    /// `None` if the engine gets some other answer, or none.
    pub reply: Option<oneshot::Sender<Answer>>,
}

enum Verdict {
    CarriedOut,
    AlreadyDone,
    NotYet(&'static str),
    Refused(&'static str),
}

impl Host {
    pub(super) fn handle(&mut self, delivery: Delivery) {
        let verdict = self.decide(&delivery);
        let Delivery { call, reply, .. } = delivery;
        let (outcome, answer, text) = match verdict {
            Verdict::CarriedOut => (Outcome::CarriedOut, Answer::accepted(), "accepted"),
            Verdict::AlreadyDone => (Outcome::NoEffect, Answer::accepted(), "accepted"),
            Verdict::NotYet(why) if self.rng.bool() => (Outcome::NoEffect, Answer::not_yet(why), "not yet"),
            Verdict::NotYet(why) => {
                (Outcome::NoEffect, Answer::retry_after(self.up_to(LONGEST_RETRY_AFTER), why), "retry later")
            }
            Verdict::Refused(why) => (Outcome::Refused, Answer::refused(why), "refused"),
        };
        match outcome {
            Outcome::CarriedOut => drop(self.actions.done.insert(call.action.id.clone())),
            Outcome::Refused => drop(self.actions.refused.insert(call.action.id.clone())),
            Outcome::NoEffect => {}
        }
        let number = call.number;
        self.record(Event::Handled(call, outcome));
        if reply.is_some_and(|reply| reply.send(answer).is_ok()) {
            self.record(Event::Answered { call: number, answer: text });
        }
    }

    fn decide(&mut self, delivery: &Delivery) -> Verdict {
        let action = &delivery.call.action;
        let faults = self.scenario.host.faults.clone();
        if self.actions.refused.contains(&action.id) {
            return Verdict::Refused("it was refused before");
        }
        if self.actions.done.contains(&action.id) {
            let is_removal = matches!(action.kind, ActionKind::Move { .. } | ActionKind::Stop { .. });
            if is_removal && self.is_hit(faults.refusal) {
                return Verdict::Refused("the allocation is not running");
            }
            if !delivery.is_late && self.is_hit(faults.repeated_action) {
                self.carry_out(action);
            }
            return Verdict::AlreadyDone;
        }
        if self.is_hit(faults.refusal) {
            return Verdict::Refused("a policy forbids it");
        }
        if self.is_hit(faults.not_yet) {
            return Verdict::NotYet("leadership must move first");
        }
        self.carry_out(action)
    }

    fn carry_out(&mut self, action: &Action) -> Verdict {
        match &action.kind {
            ActionKind::Cordon { node } => self.edit_node(node, |node| node.is_schedulable = false),
            ActionKind::Uncordon { node } => self.edit_node(node, |node| node.is_schedulable = true),
            ActionKind::Move { .. } if !action.is_forced && self.node_with_room().is_none() => {
                return Verdict::NotYet("no node has room");
            }
            ActionKind::Move { allocation, node } | ActionKind::Stop { allocation, node } => {
                let Some(alloc) = self.cluster.alloc_on(allocation, node).cloned() else {
                    return Verdict::AlreadyDone;
                };
                if action.is_forced && !self.cluster.is_up(node) {
                    self.end_alloc(&alloc);
                } else {
                    self.stop_alloc(alloc);
                }
            }
            ActionKind::StartReplacement { allocation, node } => {
                return self.start_replacement(allocation, node);
            }
            ActionKind::Fence { node } if self.cluster.state_of(node) == Some(NodeState::Up) => {
                return Verdict::Refused("the node is back");
            }
            ActionKind::Fence { node } => self.power_off(node),
            ActionKind::ReleaseClaim { volume, node } => {
                let mount = Mount { volume: volume.as_str().into(), node: node.as_str().into() };
                if self.cluster.is_up(node) && self.writers.contains_key(&mount) {
                    return Verdict::Refused("the volume is in use");
                }
                self.detach(mount);
            }
        }
        Verdict::CarriedOut
    }

    fn start_replacement(&mut self, id: &str, node: &str) -> Verdict {
        let old = self.cluster.alloc_on(id, node).filter(|old| old.phase != Phase::Stopping);
        let Some(old) = old.cloned() else { return Verdict::AlreadyDone };
        if self.cluster.replacements_of(id).any(|new| new.phase != Phase::Stopping) {
            return Verdict::AlreadyDone;
        }
        let Some(node) = self.node_with_room() else { return Verdict::NotYet("no node has room") };
        self.place(&old.group, old.index, node, Some(old.id));
        Verdict::CarriedOut
    }
}
