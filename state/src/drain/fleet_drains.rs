//! Starting, controlling and advancing fleet drains.

use std::collections::BTreeSet;

use super::{
    drains::{self, AfterCancel},
    failure_domains::assign_domains,
    fleet_order::{FleetDecision, NO_BOOT_ID, decide_fleet_drain},
    fleet_steps::{note_boot, skip_failed_steps},
    selector::NodeField,
};
use crate::{
    liveness::set_eligibility,
    model::{
        Applied, AuditInfo, Checker, CurrentDomain, Deadline, DrainSpec, FleetDrain, FleetDrainId,
        FleetDrainStatus, FleetMember, FleetOptions, FleetPhase, HistoryEvent, Labels, Node, NodeId, Refusal,
        State, TokenId, Txn, limits,
    },
};

const MAX_PAUSE_REASON_BYTES: usize = 2 * limits::TEXT_BYTES;

#[derive(Clone, Debug)]
pub struct NewFleetDrain {
    pub id: FleetDrainId,
    pub title: String,
    pub nodes: BTreeSet<NodeId>,
    pub spec: DrainSpec,
    pub max_nodes: u32,
    pub has_step: bool,
    pub overrides_budgets: bool,
    pub options: FleetOptions,
    pub by: Option<TokenId>,
}

impl NewFleetDrain {
    /// The open fleet drain that has these very nodes and options, if there is one.
    pub fn same_as_open(&self, state: &State) -> Option<FleetDrainId> {
        let fleet_drain_of = |id: &NodeId| Some(state.node(*id)?.fleet_member?.fleet_drain);
        let open = state.fleet_drain(fleet_drain_of(self.nodes.first()?)?)?;
        let is_same = open.status.is_open()
            && open.size as usize == self.nodes.len()
            && open.spec == self.spec
            && open.max_nodes == self.max_nodes
            && open.has_step == self.has_step
            && open.overrides_budgets == self.overrides_budgets
            && open.options == self.options
            && self.nodes.iter().all(|id| fleet_drain_of(id) == Some(open.id));
        is_same.then_some(open.id)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FleetControl {
    Pause,
    Resume,
    /// Runs the steps that are under way again, because their runner is gone.
    ResumeAndRepeatSteps,
    /// From now on, its deadlines stop work even if that takes a service below its floor.
    ResumeAndOverrideBudgets,
    /// Counts the failed nodes as done, instead of draining them again.
    ResumeAndSkipFailed,
    /// Also cancels the drains that are under way. Nodes that are empty stay out of service.
    Cancel,
}

pub(crate) fn start(txn: &mut Txn<'_>, new: &NewFleetDrain) -> Applied {
    check_text("the title", &new.title)?;
    if new.max_nodes == 0 || new.nodes.is_empty() {
        return Err(Refusal::Invalid(vec![
            "a fleet drain needs a node, and must take at least one at a time".into(),
        ]));
    }
    for &id in &new.nodes {
        check_may_join(txn, id)?;
    }
    check_options(txn, new)?;
    let domains = assign_domains(txn, &new.nodes, &new.options, new.max_nodes)?;
    let size = new.nodes.len().try_into().unwrap_or(u32::MAX);
    txn.record_event(HistoryEvent::FleetStarted { size, hook: new.options.hook.clone() }, &[], Some(new.id));
    txn.put_fleet_drain(FleetDrain {
        id: new.id,
        title: new.title.clone(),
        spec: new.spec,
        max_nodes: new.max_nodes,
        has_step: new.has_step,
        overrides_budgets: new.overrides_budgets,
        overridden_budgets: Vec::new(),
        options: new.options.clone(),
        status: FleetDrainStatus::Running,
        current_domain: None,
        closed_gate: None,
        holds_rule: false,
        steps: Default::default(),
        size,
        by: new.by,
        started_by: txn.audit.clone(),
        created_at: txn.now,
        modified_at: txn.now,
        modify_index: txn.index,
    });
    for &id in &new.nodes {
        let mut node = txn.node_to_edit(id)?;
        // This fleet drain brings back the nodes that a cancelled one left out of service.
        let was_eligible = is_left_ineligible(&node);
        node.fleet_member = Some(FleetMember {
            fleet_drain: new.id,
            phase: FleetPhase::Waiting,
            was_eligible,
            since: txn.now,
            domain: domains.get(&id).copied(),
            boot_before_step: None,
        });
        txn.put_node(node);
    }
    advance(txn, new.id)
}

fn check_options(state: &State, new: &NewFleetDrain) -> Result<(), Refusal> {
    let options = &new.options;
    let waits_for_a_return = options.expects_reboot || !options.soak.is_zero();
    if waits_for_a_return && !new.has_step {
        return Err(Refusal::Invalid(vec![
            "with no hook or step a node stays empty, so there is no reboot to expect and no soak; name a hook".into(),
        ]));
    }
    // A rule has nobody to tell now, so its fleet drain pauses at that node.
    if !options.expects_reboot || options.rule.is_some() {
        return Ok(());
    }
    match new.nodes.iter().filter_map(|id| state.node(*id)).find(|node| node.profile.boot().is_none()) {
        Some(node) => Err(Refusal::Invalid(vec![format!("node {}: {NO_BOOT_ID}", node.profile.name)])),
        None => Ok(()),
    }
}

pub(crate) fn check_may_join(state: &State, id: NodeId) -> Result<(), Refusal> {
    let node = state.node(id).ok_or(Refusal::NoSuchNode(id))?;
    if let Some(other) = state.fleet_drain_holding(node) {
        return Err(Refusal::NodeInFleetDrain { name: node.profile.name.clone(), fleet_drain: other.id });
    }
    let earlier = node.fleet_member.and_then(|member| state.fleet_drain(member.fleet_drain));
    let has_unfinished_step = earlier.is_some_and(|earlier| earlier.steps.contains_key(&id));
    if has_unfinished_step && !node.eligible {
        return Err(Refusal::NodeInCancelledStep { node: id, name: node.profile.name.clone() });
    }
    Ok(())
}

/// Whether an earlier fleet drain took the node out of service and never brought it back.
fn is_left_ineligible(node: &Node) -> bool {
    let Some(member) = node.fleet_member else { return false };
    if matches!(member.phase, FleetPhase::Done | FleetPhase::Skipped) {
        return false;
    }
    member.was_eligible && !node.eligible
}

/// Carries out the planner's decisions until it waits.
pub(crate) fn advance(txn: &mut Txn<'_>, id: FleetDrainId) -> Applied {
    let mut evals = Vec::new();
    while let Ok(fleet_drain) = to_edit(txn, id) {
        match decide_fleet_drain(txn, &fleet_drain, txn.now) {
            FleetDecision::Wait | FleetDecision::Admit(_) => break,
            FleetDecision::Drain(node) => evals.extend(drain_member(txn, &fleet_drain, node)?),
            FleetDecision::Uncordon(node) => evals.extend(set_eligibility(txn, node, true)?),
            FleetDecision::Returned(node) => evals.extend(put_back(txn, &fleet_drain, node)?),
            FleetDecision::Soaked(node) => set_phase(txn, node, FleetPhase::Done),
            FleetDecision::Emptied(node) => {
                let phase = if fleet_drain.has_step { FleetPhase::Empty } else { FleetPhase::Done };
                set_phase(txn, node, phase);
            }
            FleetDecision::Fail(node, why) => fail(txn, fleet_drain, node, why),
            FleetDecision::Finish => {
                txn.put_fleet_drain(FleetDrain { status: FleetDrainStatus::Complete, ..fleet_drain });
            }
        }
    }
    Ok(evals)
}

fn put_back(txn: &mut Txn<'_>, fleet_drain: &FleetDrain, id: NodeId) -> Applied {
    let node = txn.node_to_edit(id)?;
    let evals = if was_eligible(&node) { set_eligibility(txn, id, true)? } else { Vec::new() };
    let soaks = !fleet_drain.options.soak.is_zero() && !node.fenced;
    set_phase(txn, id, if soaks { FleetPhase::Soaking } else { FleetPhase::Done });
    Ok(evals)
}

/// Takes the next node out of service. A drain that is under way keeps its deadline if that is nearer.
pub(crate) fn drain_member(txn: &mut Txn<'_>, fleet_drain: &FleetDrain, id: NodeId) -> Applied {
    let current_domain = domain_of(fleet_drain, &txn.node_to_edit(id)?);
    txn.put_fleet_drain(FleetDrain { current_domain, closed_gate: None, ..fleet_drain.clone() });
    let event = HistoryEvent::DrainStarted { deadline: fleet_drain.spec.deadline };
    let audit = fleet_drain.started_by.clone().unwrap_or_else(AuditInfo::of_the_engine);
    txn.record_event_by(&audit, event, &[id], Some(fleet_drain.id));
    note_boot(txn, fleet_drain, id)?;
    set_phase(txn, id, FleetPhase::Draining);
    let mut node = txn.node_to_edit(id)?;
    let was_in_service = node.eligible || node.has_drained_itself();
    let ongoing = node.drain;
    if let Some(member) = &mut node.fleet_member {
        member.was_eligible |= was_in_service;
    }
    node.clear_self_drain_mark();
    txn.put_node(node);
    if ongoing.is_some_and(|drain| drain.is_at_least_as_strict_as(fleet_drain.spec, txn.now)) {
        return Ok(Vec::new());
    }
    start_drain(txn, fleet_drain, id)
}

fn domain_of(fleet_drain: &FleetDrain, node: &Node) -> Option<CurrentDomain> {
    let field: NodeField = fleet_drain.options.by.as_ref()?.parse().ok()?;
    let value = field.value_in(&node.profile).unwrap_or_default();
    let value = value[..value.floor_char_boundary(limits::NAME_BYTES)].into();
    Some(CurrentDomain { domain: node.fleet_member?.domain?, value })
}

fn start_drain(txn: &mut Txn<'_>, fleet_drain: &FleetDrain, id: NodeId) -> Applied {
    let meta = Labels::from([("fleet_drain".into(), fleet_drain.id.to_string())]);
    let evals = drains::set(txn, id, fleet_drain.spec, &meta, fleet_drain.by)?;
    // A forced drain ignores budgets by definition.
    let is_forced = fleet_drain.spec.deadline == Deadline::Now;
    let mut node = txn.node_to_edit(id)?;
    if let Some(drain) = &mut node.drain {
        drain.keeps_budgets = !fleet_drain.overrides_budgets && !is_forced;
    }
    txn.put_node(node);
    Ok(evals)
}

/// Marks the node as failed, and pauses the fleet drain.
pub(super) fn fail(txn: &mut Txn<'_>, fleet_drain: FleetDrain, node: NodeId, why: &str) {
    if phase_of(txn, fleet_drain.id, node).is_some() {
        set_phase(txn, node, FleetPhase::Failed);
    }
    let subject = match txn.node(node) {
        Some(node) => format!("node {}", node.profile.name),
        None if txn.is_attached() => "a node that is gone".into(),
        None => format!("node {}", node.short()),
    };
    let mut reason = match &fleet_drain.status {
        FleetDrainStatus::Running => format!("{subject}: {why}"),
        // Whoever resumes it must know of every step that is then repeated.
        FleetDrainStatus::Paused(earlier) => format!("{subject}: {why}; before that, {earlier}"),
        FleetDrainStatus::Complete | FleetDrainStatus::Canceled => return,
    };
    reason.truncate(reason.floor_char_boundary(MAX_PAUSE_REASON_BYTES));
    txn.put_fleet_drain(FleetDrain { status: FleetDrainStatus::Paused(reason), ..fleet_drain });
}

/// Pauses, resumes or cancels a fleet drain.
pub(super) fn control(txn: &mut Txn<'_>, id: FleetDrainId, control: FleetControl) -> Applied {
    let mut fleet_drain = to_edit(txn, id)?;
    if fleet_drain.holds_rule && control == FleetControl::Resume {
        txn.put_fleet_drain(FleetDrain { holds_rule: false, ..fleet_drain });
        return Ok(Vec::new());
    }
    if !fleet_drain.status.is_open() {
        return Err(Refusal::Conflict(format!("fleet drain {} has ended; start another", id.short())));
    }
    if fleet_drain.options.hook.is_some() && control == FleetControl::ResumeAndRepeatSteps {
        return Err(Refusal::Conflict(format!(
            "the server runs the steps of fleet drain {}, so a plain resume repeats those that have failed",
            id.short()
        )));
    }
    let mut evals = Vec::new();
    fleet_drain.status = match control {
        FleetControl::Pause if fleet_drain.status == FleetDrainStatus::Running => {
            FleetDrainStatus::Paused("an operator paused it".into())
        }
        FleetControl::Pause => fleet_drain.status.clone(),
        FleetControl::Resume => FleetDrainStatus::Running,
        FleetControl::ResumeAndOverrideBudgets => {
            fleet_drain.overrides_budgets = true;
            FleetDrainStatus::Running
        }
        FleetControl::ResumeAndRepeatSteps => {
            fleet_drain.steps.clear();
            for node in members_in(txn, id, FleetPhase::InStep) {
                set_phase(txn, node, FleetPhase::Empty);
            }
            FleetDrainStatus::Running
        }
        FleetControl::ResumeAndSkipFailed => {
            skip_failed_steps(txn, id)?;
            FleetDrainStatus::Running
        }
        FleetControl::Cancel => {
            // Otherwise the rule would start again at once, with the same nodes.
            fleet_drain.holds_rule = fleet_drain.options.rule.is_some();
            evals = cancel(txn, id)?;
            FleetDrainStatus::Canceled
        }
    };
    if fleet_drain.status == FleetDrainStatus::Running {
        resume_deadlines(txn, &fleet_drain)?;
    }
    txn.put_fleet_drain(fleet_drain);
    // What follows is the fleet drain's own doing.
    txn.audit = None;
    advance(txn, id)?;
    Ok(evals)
}

/// Cancels the drains that are under way, and skips every node that is not empty yet.
fn cancel(txn: &mut Txn<'_>, id: FleetDrainId) -> Applied {
    let mut evals = Vec::new();
    for node in members_in(txn, id, FleetPhase::Draining) {
        let after = if was_eligible(&txn.node_to_edit(node)?) {
            AfterCancel::MarkEligible
        } else {
            AfterCancel::KeepEligibility
        };
        evals.extend(drains::cancel(txn, node, after, &Labels::new(), None)?);
    }
    for phase in [FleetPhase::Draining, FleetPhase::Waiting] {
        for node in members_in(txn, id, phase) {
            set_phase(txn, node, FleetPhase::Skipped);
        }
    }
    Ok(evals)
}

/// Gives each drain whose deadline was suspended a new one: now, if the fleet drain overrides budgets.
fn resume_deadlines(txn: &mut Txn<'_>, fleet_drain: &FleetDrain) -> Result<(), Refusal> {
    for id in members_in(txn, fleet_drain.id, FleetPhase::Draining) {
        let mut node = txn.node_to_edit(id)?;
        let Some(drain) = node.drain.as_mut() else { continue };
        // A server of 0.2 drops `keeps_budgets` when it rewrites the node.
        if !drain.keeps_budgets && !drain.is_deadline_suspended() {
            continue;
        }
        drain.keeps_budgets = !fleet_drain.overrides_budgets;
        if drain.is_deadline_suspended() {
            let deadline = if fleet_drain.overrides_budgets { Deadline::Now } else { drain.spec.deadline };
            drain.force_at = deadline.reached_from(txn.now);
        }
        txn.put_node(node);
    }
    Ok(())
}

/// The node's phase, if it is a member of that fleet drain.
pub(crate) fn phase_of(state: &State, fleet_drain: FleetDrainId, node: NodeId) -> Option<FleetPhase> {
    let member = state.node(node)?.fleet_member?;
    (member.fleet_drain == fleet_drain).then_some(member.phase)
}

pub(super) fn set_phase(txn: &mut Txn<'_>, id: NodeId, phase: FleetPhase) {
    let Ok(mut node) = txn.node_to_edit(id) else { return };
    if let Some(member) = &mut node.fleet_member {
        member.phase = phase;
        member.since = txn.now;
    }
    txn.put_node(node);
}

pub(super) fn members_in(txn: &Txn<'_>, fleet_drain: FleetDrainId, phase: FleetPhase) -> Vec<NodeId> {
    txn.nodes_in_phase(fleet_drain, phase).map(|node| node.id).collect()
}

/// Whether the node was in service before its fleet drain took it out.
fn was_eligible(node: &Node) -> bool {
    node.fleet_member.is_some_and(|member| member.was_eligible)
}

pub(crate) fn to_edit(txn: &Txn<'_>, id: FleetDrainId) -> Result<FleetDrain, Refusal> {
    let fleet_drain = txn.fleet_drain(id).ok_or(Refusal::NoSuchFleetDrain(id))?;
    Ok(FleetDrain::clone(fleet_drain))
}

pub(super) fn check_text(what: &str, text: &str) -> Result<(), Refusal> {
    Refusal::unless_empty(Checker::run(|check| check.text(what, text, limits::TEXT_BYTES)))
}
