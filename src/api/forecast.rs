//! What a drain would do.

use std::{
    collections::BTreeSet,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};
use unmoor_actors::{
    EngineContext,
    dry_run::{self, AssumedMaintenance, DryRunRules, ForecastEntry, ForecastOutcome, HostDryRun, forecast},
};
use unmoor_state::{
    command::{Command, apply},
    drain::{DrainCommand, NodeField},
    maintenance::MaintenancePolicy,
    model::{Changes, FleetDrainId, HostWait, IdSource, NodeId, Stamp, State, Timestamp},
};

use super::{
    Drain, system_time,
    wording::{Audience, Wording},
};
use crate::api::{Error, lookup};

const DEFAULT_HOOK_TIME: Duration = Duration::from_secs(300);

/// The real planners' work on a copy of the state.
///
/// A new allocation is taken to be healthy after its `min_healthy_time`, a stop to take its `shutdown_delay`, and storage
/// to take no time. Each gate is open, and each step succeeds after [`Drain::step_time`]. Batch work never finishes, and what is broken now stays so.
///
/// An attached engine does not call its host. It assumes that the host has room for everything and carries out each action
/// at once, and that an allocation with no verdict on its health is healthy after 10 s. So its waves and its order hold,
/// but its times are only as good as those 10 s.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Forecast {
    /// The names of the nodes.
    pub nodes: Vec<String>,
    /// Each allocation that would have to leave, in the order of time.
    pub moves: Vec<Move>,
    /// The most waves that any group needs.
    pub waves: u32,
    /// Until the last node is empty, or `None` if one never would be.
    #[serde(with = "humantime_serde")]
    pub takes: Option<Duration>,
    /// The drain is too large to forecast, and this is only its beginning.
    pub is_cut_short: bool,
    /// When each node's drain would begin, in that order.
    #[serde(default)]
    pub starts: Vec<NodeStart>,
    /// In how many openings of its window a node would begin. It is 0 with no window.
    #[serde(default)]
    pub windows: u32,
    /// The time that each step is taken to need.
    #[serde(default, with = "humantime_serde")]
    pub step_time: Duration,
}

/// When one node's drain would begin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct NodeStart {
    /// The node's name.
    pub node: String,
    /// Its value of the key in [`Drain::by`].
    pub domain: Option<String>,
    /// The time of day.
    #[serde(with = "humantime_serde")]
    pub at: SystemTime,
    /// Which opening of the window that is in, from 1.
    pub window: Option<u32>,
}

/// What would become of one allocation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Move {
    /// Such as `web.frontend[2]`.
    pub name: String,
    /// Its job's ID.
    pub job: String,
    /// Its job's namespace.
    pub namespace: String,
    /// The name of the node that it is on.
    pub from: String,
    /// The name of the node that its replacement gets, if it gets one. Attached, only the host knows.
    pub to: Option<String>,
    /// How it leaves.
    pub outcome: Outcome,
    /// For a move, which of its group's waves it is in, from 1.
    pub wave: Option<u32>,
    /// From the start of the drain.
    #[serde(with = "humantime_serde")]
    pub after: Duration,
    /// Why it could not move.
    pub reason: Option<String>,
    /// Its service has no healthy allocation from then on, until a replacement is healthy.
    pub is_outage: bool,
}

/// How an allocation leaves its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Outcome {
    /// Within its budget.
    Moved,
    /// It is a system job's, and ends with its node.
    Stopped,
    /// The deadline stops it, or the lack of capacity where `when_no_room` is `stop`.
    Killed,
    /// It never leaves.
    Stuck,
}

impl Move {
    fn of<W>(entry: ForecastEntry<W>, text_of: impl Fn(&W) -> String) -> Self {
        let ForecastEntry { alloc, outcome, after, is_outage } = entry;
        let (outcome, to, wave, wait) = match outcome {
            ForecastOutcome::Moved { to, wave } => (Outcome::Moved, to, Some(wave), None),
            ForecastOutcome::Stopped => (Outcome::Stopped, None, None, None),
            ForecastOutcome::Killed { despite, replaced_on } => (Outcome::Killed, replaced_on, None, despite),
            ForecastOutcome::Stuck(wait) => (Outcome::Stuck, None, None, Some(wait)),
        };
        Self {
            name: alloc.name(),
            job: alloc.job.id.to_string(),
            is_outage,
            namespace: alloc.job.namespace.to_string(),
            from: alloc.node_name.to_string(),
            to: to.map(|name| name.to_string()),
            outcome,
            wave,
            after,
            reason: wait.as_ref().map(text_of),
        }
    }
}

/// A drain that has been checked, and is ready for its dry run.
struct Request<'a> {
    state: &'a State,
    drain: &'a Drain,
    assumed: &'a AssumedMaintenance,
    start: Command,
    nodes: BTreeSet<NodeId>,
}

impl<'a> Request<'a> {
    fn new(
        state: &'a State,
        drain: &'a Drain,
        assumed: &'a AssumedMaintenance,
        now: Timestamp,
    ) -> Result<Self, Error> {
        let (mut start, nodes) = drain.command(state, &assumed.policy, None, || FleetDrainId::MAX)?;
        if drain.expect_reboot {
            // It is refused where the real one would be. But no node reboots in a dry run.
            let stamp = Stamp { now, ids: IdSource::new(0) };
            apply(&mut state.clone(), &start, stamp, &mut Changes::default()).map_err(Error::refused)?;
            if let Command::Drain(DrainCommand::StartFleet(new)) = &mut start {
                new.options.expects_reboot = false;
            }
        }
        Ok(Self { state, drain, assumed, start, nodes })
    }

    fn worded<W>(&self, forecast: dry_run::Forecast<W>, text_of: impl Fn(&W) -> String) -> Forecast {
        let moves: Vec<Move> = forecast.entries.into_iter().map(|entry| Move::of(entry, &text_of)).collect();
        let nodes = self.nodes.iter().filter_map(|id| self.state.node(*id));
        let mut nodes: Vec<String> = nodes.map(|node| node.profile.name.to_string()).collect();
        nodes.sort();
        let starts = self.starts(&forecast.starts);
        Forecast {
            nodes,
            waves: moves.iter().filter_map(|it| it.wave).max().unwrap_or(0),
            moves,
            takes: forecast.takes,
            is_cut_short: forecast.is_cut_short,
            windows: starts.iter().filter_map(|start| start.window).max().unwrap_or(0),
            starts,
            step_time: self.assumed.step_time,
        }
    }

    fn starts(&self, starts: &[dry_run::NodeStart]) -> Vec<NodeStart> {
        let state = self.state;
        let window = self.drain.window.as_deref().and_then(|name| self.assumed.policy.windows.get(name));
        let field = self.drain.by.as_ref().and_then(|key| key.parse::<NodeField>().ok());
        let mut openings = BTreeSet::new();
        let mut worded = Vec::new();
        for start in starts {
            let Some(node) = state.node(start.node) else { continue };
            openings.extend(window.and_then(|window| window.opening_from(state.time_of_day(start.at))));
            worded.push(NodeStart {
                node: node.profile.name.to_string(),
                domain: field.as_ref().and_then(|field| field.value_in(&node.profile)).map(String::from),
                at: system_time(state, start.at),
                window: window.and(openings.len().try_into().ok()),
            });
        }
        worded
    }
}

impl Forecast {
    pub(crate) fn by_rules(
        state: &State,
        drain: &Drain,
        rules: &DryRunRules<'_>,
        now: Timestamp,
        audience: Audience,
    ) -> Result<Self, Error> {
        let request = Request::new(state, drain, &rules.maintenance, now)?;
        let forecast = forecast(state, &request.start, &request.nodes, rules, now).map_err(Error::refused)?;
        let wording = Wording::new(state, audience);
        Ok(request.worded(forecast, |wait| wording.wait(wait)))
    }

    pub(crate) fn of(context: &EngineContext, drain: &Drain, audience: Audience) -> Result<Self, Error> {
        let default_step_time = if drain.hook.is_some() { DEFAULT_HOOK_TIME } else { Duration::ZERO };
        // A dry run stands in for whichever process would run the hooks.
        let policy = MaintenancePolicy {
            is_run_elsewhere: false,
            ..MaintenancePolicy::clone(&context.settings().maintenance)
        };
        let rules = DryRunRules {
            placer: &*context.placer,
            drain: context.settings().drain.policy(),
            claims: &|plugin| context.claim_rules(plugin),
            maintenance: AssumedMaintenance {
                policy: policy.into(),
                step_time: drain.step_time.unwrap_or(default_step_time),
            },
        };
        let state = context.store.snapshot();
        let now = context.clock.now();
        let Some((feed, host_rules)) = context.store.feed().zip(context.host_rules()) else {
            return Self::by_rules(&state, drain, &rules, now, audience);
        };
        if state.awaits_sync() {
            return Err(lookup::not_synced());
        }
        let request = Request::new(&state, drain, &rules.maintenance, now)?;
        let text_of = |state: &State, wait: &HostWait| Wording::new(state, audience).host_wait(wait);
        let run = HostDryRun { context, feed, host_rules, rules: &rules, text_of: &text_of };
        let forecast = run.forecast(&state, &request.start, &request.nodes).map_err(Error::refused)?;
        Ok(request.worded(forecast, String::clone))
    }
}
