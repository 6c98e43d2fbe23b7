//! `/v1/unmoor/history`.

use unmoor_state::model::{self, HistoryEvent, JobKey, NamedNode, State, Topic};

use crate::{
    api::{Error, HistoryEntry, HookRun, lookup, wording::ids::shown_node_id},
    server::{
        reply::{ApiResult, json},
        request::{QueryParams, RequestContext},
    },
    wire::history::History,
};

const DEFAULT_LIMIT: usize = 50;

/// Which part of the history a request asks for.
pub struct HistoryFilter {
    /// A name, an ID, or eight digits or more of one. The node need not exist any more.
    pub node: Option<String>,
    /// The start of a fleet drain's ID.
    pub fleet_drain: Option<String>,
    /// If there are any, only what names one of these jobs.
    pub jobs: Vec<JobKey>,
    /// How many of the newest entries.
    pub limit: usize,
}

impl HistoryFilter {
    pub fn from_query(query: &QueryParams) -> Result<Self, Error> {
        query.allow_only(&["node", "fleet", "job", "limit", "index", "wait", "stale"])?;
        Ok(Self {
            node: query.text("node").map(String::from),
            fleet_drain: query.text("fleet").map(str::to_lowercase),
            jobs: Vec::from_iter(query.text("job").map(|id| query.job_key(id))),
            limit: query.parsed("limit", "a whole number")?.unwrap_or(DEFAULT_LIMIT),
        })
    }

    fn covers(&self, state: &State, nodes: &[NamedNode], fleet_drain: Option<model::FleetDrainId>) -> bool {
        if let Some(prefix) = &self.fleet_drain
            && !fleet_drain.is_some_and(|id| id.to_string().starts_with(prefix))
        {
            return false;
        }
        let Some(typed) = &self.node else { return true };
        let is_prefix = lookup::digits_in(typed) >= lookup::CAREFUL_PREFIX;
        let has_that_id = |node: &NamedNode| is_prefix && shown_node_id(state, node).starts_with(typed);
        nodes.iter().any(|node| **node.shown_name() == **typed || has_that_id(node))
    }

    fn covers_job_of(&self, event: &HistoryEvent) -> bool {
        match event {
            _ if self.jobs.is_empty() => true,
            HistoryEvent::BudgetOverridden(breach) => self.jobs.contains(&breach.job),
            _ => false,
        }
    }

    /// Hooks' runs are listed only for one node or one fleet drain.
    pub fn apply(&self, state: &State, may_see: impl Fn(&str) -> bool) -> History {
        let newest_first = state.history().rev().filter(|entry| {
            entry.event.namespace().is_none_or(&may_see)
                && self.covers_job_of(&entry.event)
                && self.covers(state, &entry.nodes, entry.fleet_drain)
        });
        let mut entries: Vec<HistoryEntry> =
            newest_first.take(self.limit).map(|entry| HistoryEntry::of(state, entry)).collect();
        entries.reverse();
        let is_narrowed = self.node.is_some() || self.fleet_drain.is_some();
        let mut hook_runs = HookRun::all(state, |run| {
            is_narrowed && self.covers(state, std::slice::from_ref(&run.node), run.fleet_drain)
        });
        hook_runs.truncate(self.limit);
        History { entries, hook_runs }
    }
}

pub async fn list(request: RequestContext) -> ApiResult {
    let filter = HistoryFilter::from_query(&request.query)?;
    let (state, index) = request.blocking().read(Topic::Maintenance).await?;
    json(filter.apply(&state, |namespace| request.access.allows(namespace)), index)
}
