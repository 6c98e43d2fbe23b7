//! `/v1/unmoor/nodes`: every node with one word for its state, small enough to send for a whole fleet.

use std::collections::BTreeSet;

use serde::Serialize;
use unmoor_actors::EngineContext;
use unmoor_state::{
    drain::NodeField,
    model::{Name, Node, NodeStatus, State},
};

use crate::{
    api::{DrainState, Error, links::NodeLink},
    server::{
        reply::{ApiResult, json},
        request::{QueryParams, RequestContext},
    },
    text::clipped,
};

const MAX_META_KEYS: usize = 200;

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct NodeStates {
    /// What `by` may be.
    keys: Vec<String>,
    /// The names that a forecast may be given.
    hooks: Vec<Name>,
    windows: Vec<Name>,
    /// By group, and then by name.
    pub nodes: Vec<NodeRow>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct NodeRow {
    #[serde(flatten)]
    pub link: NodeLink,
    pub state: &'static str,
    /// Its value of the key that `by` names. Empty if it has none.
    group: String,
}

pub struct GroupBy(NodeField);

impl GroupBy {
    pub fn from_query(query: &QueryParams) -> Result<Self, Error> {
        query.allow_only(&["by"])?;
        match query.text("by") {
            None | Some("datacenter") => Ok(Self(NodeField::Datacenter)),
            Some("class") => Ok(Self(NodeField::Class)),
            Some(other) => match other.strip_prefix("meta.") {
                Some(key) => Ok(Self(NodeField::Meta(key.into()))),
                None => Err(Error::invalid(format!(
                    "`by` must be datacenter, class or meta.KEY, not {:?}",
                    clipped(other, 64)
                ))),
            },
        }
    }
}

impl NodeStates {
    pub fn of(context: &EngineContext, state: &State, by: &GroupBy) -> Self {
        let row = |node: &Node| NodeRow {
            link: NodeLink::of(state, node),
            state: state_word(state, node),
            group: by.0.value_in(&node.profile).unwrap_or_default().into(),
        };
        let mut nodes: Vec<NodeRow> = state.nodes(..).map(|node| row(node)).collect();
        nodes.sort_unstable_by(|a, b| {
            (&a.group, &a.link.name, &a.link.id).cmp(&(&b.group, &b.link.name, &b.link.id))
        });
        let policy = &context.settings().maintenance;
        Self {
            keys: keys(state),
            hooks: policy.hooks.keys().cloned().collect(),
            windows: policy.windows.keys().cloned().collect(),
            nodes,
        }
    }
}

fn keys(state: &State) -> Vec<String> {
    let mut meta_keys = BTreeSet::new();
    meta_keys.extend(state.nodes(..).flat_map(|node| node.profile.meta.keys()));
    let mut keys = vec!["datacenter".to_owned(), "class".to_owned()];
    keys.extend(meta_keys.into_iter().take(MAX_META_KEYS).map(|key| format!("meta.{key}")));
    keys
}

fn state_word(state: &State, node: &Node) -> &'static str {
    if node.fenced {
        return "fenced";
    }
    match (DrainState::of(state, node), node.status) {
        // A machine that is being rebooted is silent, and nothing is wrong with that.
        (DrainState::InStep, _) => "in-step",
        (DrainState::Returning, _) => "returning",
        (_, NodeStatus::Down) => "down",
        (_, NodeStatus::Disconnected) => "disconnected",
        (_, NodeStatus::Initializing) => "initializing",
        (DrainState::Draining, _) => "draining",
        (DrainState::Drained, _) => "drained",
        (DrainState::Soaking, _) => "soaking",
        (DrainState::Failed, _) => "failed",
        (DrainState::InService, _) if node.is_to_be_drained() => "queued",
        (DrainState::InService, _) if !node.eligible => "ineligible",
        (DrainState::InService, _) => "ready",
    }
}

pub async fn list(request: RequestContext) -> ApiResult {
    let by = GroupBy::from_query(&request.query)?;
    let state = request.state();
    json(NodeStates::of(request.context(), &state, &by), state.index())
}
