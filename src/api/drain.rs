//! Asking for drains, and how far each has come.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use unmoor_actors::EngineContext;
use unmoor_state::{
    command::Command,
    drain::{DrainCommand, NewFleetDrain, Selector, share_of},
    explain::Chain,
    maintenance::MaintenancePolicy,
    model::{
        Deadline, DrainSpec, DrainStatus, FleetDrainId, FleetOptions, FleetPhase, Name, Node, NodeId,
        NodeStatus, State, TokenId,
    },
};

use super::{
    HostView, Reader, Reason,
    maintenance_names::{check_gate, check_hook, check_window},
    system_time,
    wording::ids::{IdLength, shown_id},
};
#[cfg(doc)]
use crate::engine::Engine;
use crate::{
    api::{Error, ErrorKind, lookup},
    text::{clipped, flattened},
};

/// Which nodes to drain, and how.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Drain {
    /// Names, IDs, or the first eight digits of IDs. For an attached engine, the host's IDs in full.
    pub nodes: Vec<String>,
    /// Adds the nodes that are not down and match, such as `class=gpu,meta.rack=r1*`.
    pub selector: Option<String>,
    /// Lets the selector take every node of a datacenter.
    pub whole_datacenter: bool,
    /// When to stop all remaining work, ignoring budgets, from the start of each node's drain. `None` means never.
    pub deadline: Option<Duration>,
    /// Leaves system jobs, their claims and storage plugins running.
    pub ignore_system_jobs: bool,
    /// Makes it a [fleet drain](crate::api::FleetDrain), which has only this many nodes out at once.
    pub max_nodes: Option<MaxNodes>,
    /// Makes it a fleet drain in which each empty node waits for a [step](Engine::fleet_step), and then goes back into service.
    pub has_step: bool,
    /// Lets a fleet drain's deadline take a service below its floor. Otherwise the fleet drain pauses there.
    pub override_budgets: bool,
    /// Makes it a fleet drain whose step the engine runs itself: the name of one of the configuration's `[hooks]`.
    pub hook: Option<String>,
    /// Makes it a fleet drain in which this hook must succeed before each node begins.
    pub gate: Option<String>,
    /// Makes it a fleet drain whose nodes begin only within this one of the configuration's `[windows]`.
    pub window: Option<String>,
    /// Makes it a fleet drain that finishes each value of this key, such as `meta.rack`, before it begins the next.
    /// [`Self::max_nodes`] applies within each.
    pub by: Option<String>,
    /// How long a node still counts as out once it is back from its step.
    pub soak: Duration,
    /// A node is back from its step only once its meta `boot_id`, or its attribute `unique.boot_id`, has changed.
    pub expect_reboot: bool,
    /// Why, for the history.
    pub reason: String,
    /// For a forecast: from the start of a step until its node is back. Default: 5 minutes for a hook, and no time for
    /// any other step.
    pub step_time: Option<Duration>,
}

/// How many nodes of a fleet drain may be out at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MaxNodes {
    /// That many.
    Count(u32),
    /// That share of the selection, rounded down, but at least one.
    Percent(u8),
}

impl FromStr for MaxNodes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parsed = match text.strip_suffix('%') {
            Some(share) => share.parse().map(Self::Percent),
            None => text.parse().map(Self::Count),
        };
        parsed.ok().filter(|max| max.resolve(1).is_ok()).ok_or_else(Self::invalid)
    }
}

impl fmt::Display for MaxNodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => write!(f, "{count}"),
            Self::Percent(share) => write!(f, "{share}%"),
        }
    }
}

impl MaxNodes {
    fn invalid() -> Error {
        Error::invalid("the most nodes at once must be a number from 1, or a share from 1% to 100%")
    }

    fn resolve(self, nodes: usize) -> Result<u32, Error> {
        match self {
            Self::Count(count @ 1..) => Ok(count),
            Self::Percent(share @ 1..=100) => Ok(share_of(nodes, share)),
            _ => Err(Self::invalid()),
        }
    }
}

/// What [`Engine::drain`] has begun.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Started {
    /// The IDs of the nodes.
    pub nodes: Vec<String>,
    /// The ID of the fleet drain, if it is one.
    pub fleet_drain: Option<String>,
}

impl Drain {
    /// These nodes, all at once, with no deadline.
    pub fn nodes(nodes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { nodes: nodes.into_iter().map(Into::into).collect(), ..Self::default() }
    }

    fn selected(&self, state: &State, text: &str) -> Result<Vec<NodeId>, Error> {
        let selector: Selector = text.parse().map_err(Error::invalid)?;
        if state.awaits_sync() {
            return Err(lookup::not_synced());
        }
        let nodes: Vec<_> = state
            .nodes(..)
            .filter(|node| node.status != NodeStatus::Down && selector.matches(&node.profile))
            .collect();
        if nodes.is_empty() {
            return Err(Error::worded(ErrorKind::NotFound, |audience| {
                let listing = audience.pick("`nomad node status -verbose ID`", "`Engine::drain_progress`");
                format!(
                    "the selector {:?} matches no node that is not down; {listing} shows what a node has",
                    clipped(text, 256)
                )
            }));
        }
        if !self.whole_datacenter {
            refuse_whole_datacenter(state, &nodes)?;
        }
        Ok(nodes.iter().map(|node| node.id).collect())
    }

    pub(crate) fn node_ids(&self, state: &State) -> Result<BTreeSet<NodeId>, Error> {
        let mut nodes = BTreeSet::new();
        for typed in &self.nodes {
            nodes.insert(lookup::node(state, typed, lookup::CAREFUL_PREFIX)?.id);
        }
        if let Some(selector) = &self.selector {
            nodes.extend(self.selected(state, selector)?);
        }
        if nodes.is_empty() {
            return Err(Error::invalid("name a node, or give a selector"));
        }
        Ok(nodes)
    }

    fn fleet_options(&self, policy: &MaintenancePolicy) -> Result<FleetOptions, Error> {
        if self.has_step && self.hook.is_some() {
            return Err(Error::invalid(
                "a fleet drain has either a hook or a step of the caller's own; give one of them",
            ));
        }
        let max_percent = match self.max_nodes {
            Some(MaxNodes::Percent(share)) if self.by.is_some() => Some(share),
            _ => None,
        };
        let options = FleetOptions {
            hook: self.hook.as_deref().map(Name::from),
            gate: self.gate.as_deref().map(Name::from),
            window: self.window.as_deref().map(Name::from),
            rule: None,
            by: self.by.clone(),
            max_percent,
            soak: self.soak,
            expects_reboot: self.expect_reboot,
        };
        if let Some(hook) = &options.hook {
            check_hook(hook, policy).map_err(Error::invalid)?;
        }
        if let Some(window) = &options.window {
            check_window(window, policy).map_err(Error::invalid)?;
        }
        check_gate(&options, policy).map_err(Error::invalid)?;
        Ok(options)
    }

    /// The command that starts it, and its nodes.
    pub(crate) fn command(
        &self,
        state: &State,
        policy: &MaintenancePolicy,
        by: Option<TokenId>,
        fleet_drain_id: impl FnOnce() -> FleetDrainId,
    ) -> Result<(Command, BTreeSet<NodeId>), Error> {
        let options = self.fleet_options(policy)?;
        let nodes = self.node_ids(state)?;
        let deadline = match self.deadline {
            None => Deadline::Never,
            Some(Duration::ZERO) => Deadline::Now,
            Some(span) => Deadline::After(span),
        };
        let spec = DrainSpec { deadline, ignore_system_jobs: self.ignore_system_jobs };
        let needs_a_fleet_drain = self.has_step || !options.are_default();
        let Some(max_nodes) = self.max_nodes.or(needs_a_fleet_drain.then_some(MaxNodes::Count(1))) else {
            return Ok((Command::Drain(DrainCommand::StartAll { nodes: nodes.clone(), spec, by }), nodes));
        };
        let words: Vec<&str> = self.selector.iter().chain(&self.nodes).map(String::as_str).collect();
        let fleet_drain = NewFleetDrain {
            id: fleet_drain_id(),
            title: flattened(&words.join(" "), 128),
            max_nodes: max_nodes.resolve(nodes.len())?,
            nodes: nodes.clone(),
            spec,
            has_step: self.has_step || self.hook.is_some(),
            overrides_budgets: self.override_budgets,
            options,
            by,
        };
        Ok((Command::Drain(DrainCommand::StartFleet(fleet_drain)), nodes))
    }
}

fn refuse_whole_datacenter(state: &State, selected: &[&Arc<Node>]) -> Result<(), Error> {
    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    for node in selected {
        *counts.entry(&node.profile.datacenter).or_default() += 1;
    }
    for (name, count) in counts {
        if state.members_of(name) == count {
            return Err(Error::worded(ErrorKind::Conflict, |audience| {
                let consent = audience.pick("--whole-datacenter", "`Drain::whole_datacenter`");
                format!(
                    "the selector matches every node of datacenter {name} ({count}); narrow it, or allow that with {consent}"
                )
            }));
        }
    }
    Ok(())
}

/// Where a node stands with regard to draining.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum DrainState {
    /// Its drain is under way, or an attached engine needs a sync to see that the node is still empty.
    Draining,
    /// Its drain is complete and it takes no work, so the machine may be powered off.
    Drained,
    /// A fleet drain's step is being run for it.
    InStep,
    /// Its step is done, and the fleet drain waits until it is ready again, or is fenced or purged.
    Returning,
    /// It is back in service, and its fleet drain still counts it as out.
    Soaking,
    /// Its drain was cancelled or ended with something left, or its step has failed.
    Failed,
    /// It is not drained, and not being drained.
    #[serde(other)]
    InService,
}

impl DrainState {
    pub(crate) fn of(state: &State, node: &Node) -> Self {
        if node.drain.is_some() {
            return Self::Draining;
        }
        if state.fleet_drain_holding(node).is_some() {
            match node.fleet_member.map(|member| member.phase) {
                Some(FleetPhase::InStep) => return Self::InStep,
                Some(FleetPhase::Returning) => return Self::Returning,
                Some(FleetPhase::Soaking) => return Self::Soaking,
                Some(FleetPhase::Failed) => return Self::Failed,
                _ => {}
            }
        }
        if state.is_emptied(node) {
            return Self::Drained;
        }
        let is_unobserved = state.awaits_sync() || node.is_missing();
        if is_unobserved && node.is_drained() {
            return Self::Draining;
        }
        match &node.last_drain {
            Some(last) if !last.is_outdated && last.status == DrainStatus::Canceled => Self::Failed,
            _ => Self::InService,
        }
    }
}

/// A node, and how far its drain has come.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct NodeDrain {
    /// The node's ID.
    #[serde(rename = "ID")]
    pub id: String,
    /// The node's name.
    pub name: String,
    /// The node's datacenter.
    pub datacenter: String,
    /// The node's class.
    pub class: String,
    /// The node's meta.
    pub meta: BTreeMap<String, String>,
    /// Where it stands.
    pub state: DrainState,
    /// The allocations that are still there, those of system jobs included.
    pub allocs: usize,
    /// The volume claims that are still there.
    pub claims: usize,
    /// The root cause of what the drain waits for, or what it has left behind.
    pub reason: Option<Reason>,
    /// For a person: each service that the deadline of this drain took below its floor.
    #[serde(default)]
    pub overridden_budgets: Vec<String>,
    /// The allocations that count as stopped only because the node is down. They run on if it is merely cut off.
    #[serde(default)]
    pub unconfirmed: usize,
    /// When its latest drain began.
    #[serde(default, with = "humantime_serde")]
    pub started_at: Option<SystemTime>,
    /// When the drain under way stops what is left, whatever the budgets say.
    #[serde(default, with = "humantime_serde")]
    pub deadline: Option<SystemTime>,
    /// The ID of the fleet drain that has the node, or is yet to take it.
    #[serde(default)]
    pub fleet_drain: Option<String>,
}

impl NodeDrain {
    /// Without a `reader`, no reason is looked for.
    pub(crate) fn of(
        context: &EngineContext,
        state: &State,
        node: &Node,
        reader: Option<Reader<'_>>,
    ) -> Self {
        let Some(mut view) = HostView::new(context, state) else {
            return Self::in_state(context, state, node, reader);
        };
        view.project(&node.profile.name);
        Self::in_state(context, &view.state, node, reader)
    }

    /// `state` must hold all that is on the node.
    fn in_state(context: &EngineContext, state: &State, node: &Node, reader: Option<Reader<'_>>) -> Self {
        let drain_state = DrainState::of(state, node);
        let may_wait = match drain_state {
            DrainState::Draining | DrainState::Failed | DrainState::Soaking => true,
            DrainState::Returning => state.is_attached() || node.awaits_reboot(),
            DrainState::Drained | DrainState::InStep | DrainState::InService => state.awaits_sync(),
        };
        let reason = match reader {
            Some(reader) if may_wait => {
                let chains = chains_of_drain(context, state, node, drain_state);
                Reason::root_of(&Reason::all(state, &chains, reader)).cloned()
            }
            _ => None,
        };
        let last_drain = node.last_drain.as_ref().filter(|last| !last.is_outdated);
        // Only the host can say that its work on a down node is gone.
        let counts_as_stopped = node.status == NodeStatus::Down && !state.is_attached();
        let is_presumed_off = counts_as_stopped && !node.fenced;
        Self {
            unconfirmed: if is_presumed_off { state.assigned_to(node.id).count() } else { 0 },
            id: shown_id(state, node.id, IdLength::Full),
            name: node.profile.name.to_string(),
            datacenter: node.profile.datacenter.to_string(),
            class: node.profile.class.clone(),
            meta: node.profile.meta.clone(),
            state: drain_state,
            allocs: state
                .assigned_to(node.id)
                .filter(|alloc| !(counts_as_stopped && alloc.has_ended()))
                .count(),
            claims: state.claims_on(node.id).count(),
            reason,
            started_at: node.last_drain.as_ref().map(|last| system_time(state, last.started_at)),
            deadline: node.drain.and_then(|drain| drain.force_at).map(|at| system_time(state, at)),
            fleet_drain: state.fleet_drain_holding(node).map(|fleet_drain| fleet_drain.id.to_string()),
            overridden_budgets: last_drain
                .iter()
                .flat_map(|last| &last.overridden_budgets)
                .map(ToString::to_string)
                .collect(),
        }
    }
}

fn chains_of_drain(
    context: &EngineContext,
    state: &State,
    node: &Node,
    drain_state: DrainState,
) -> Vec<Chain> {
    let is_past_its_step = matches!(drain_state, DrainState::Returning | DrainState::Soaking);
    if is_past_its_step
        && !state.awaits_sync()
        && let Some(waiting) = context.maintenance_waits(state).of_node(node).pop()
    {
        return vec![waiting.into()];
    }
    Reason::chains(context, state, |causes| causes.of_node(node.id))
}
