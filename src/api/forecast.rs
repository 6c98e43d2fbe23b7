//! What a drain would do.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};
use unmoor_actors::{
    EngineContext,
    dry_run::{self, DryRunRules, ForecastEntry, ForecastOutcome, HostDryRun, forecast},
};
use unmoor_state::model::{FleetDrainId, HostWait, NodeId, State, Timestamp};

use super::{
    Drain,
    wording::{Audience, Wording},
};
use crate::api::{Error, lookup};

/// The real planners' work on a copy of the state.
///
/// A new allocation is taken to be healthy after its `min_healthy_time`, a stop to take its `shutdown_delay`, and storage
/// and a fleet drain's steps to take no time. Batch work never finishes, and what is broken now stays so.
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

impl Forecast {
    pub(crate) fn by_rules(
        state: &State,
        drain: &Drain,
        rules: &DryRunRules<'_>,
        now: Timestamp,
        audience: Audience,
    ) -> Result<Self, Error> {
        let (start, ids) = drain.command(state, None, || FleetDrainId::MAX)?;
        let forecast = forecast(state, &start, &ids, rules, now).map_err(Error::refused)?;
        let wording = Wording::new(state, audience);
        Ok(Self::worded(state, &ids, forecast, |wait| wording.wait(wait)))
    }

    fn worded<W>(
        state: &State,
        ids: &BTreeSet<NodeId>,
        forecast: dry_run::Forecast<W>,
        text_of: impl Fn(&W) -> String,
    ) -> Self {
        let moves: Vec<Move> = forecast.entries.into_iter().map(|entry| Move::of(entry, &text_of)).collect();
        let mut nodes: Vec<String> =
            ids.iter().filter_map(|id| state.node(*id)).map(|node| node.profile.name.to_string()).collect();
        nodes.sort();
        let waves = moves.iter().filter_map(|it| it.wave).max().unwrap_or(0);
        Self { nodes, moves, waves, takes: forecast.takes, is_cut_short: forecast.is_cut_short }
    }

    pub(crate) fn of(context: &EngineContext, drain: &Drain, audience: Audience) -> Result<Self, Error> {
        let rules = DryRunRules {
            placer: &*context.placer,
            drain: context.settings().drain.policy(),
            claims: &|plugin| context.claim_rules(plugin),
        };
        let state = context.store.snapshot();
        let Some((feed, host_rules)) = context.store.feed().zip(context.host_rules()) else {
            return Self::by_rules(&state, drain, &rules, context.clock.now(), audience);
        };
        if state.awaits_sync() {
            return Err(lookup::not_synced());
        }
        let (start, ids) = drain.command(&state, None, || FleetDrainId::MAX)?;
        let text_of = |state: &State, wait: &HostWait| Wording::new(state, audience).host_wait(wait);
        let run = HostDryRun { context, feed, host_rules, rules: &rules, text_of: &text_of };
        let forecast = run.forecast(&state, &start, &ids).map_err(Error::refused)?;
        Ok(Self::worded(&state, &ids, forecast, String::clone))
    }
}
