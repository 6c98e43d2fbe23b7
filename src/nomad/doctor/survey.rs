//! What a cluster's API shows. It is read over some seconds, and so is not one instant.

use std::collections::{BTreeMap, BTreeSet};

use unmoor_state::model::{JobKey, Record, State, Timestamp};

use super::reader::{Reader, Visibility};
use crate::{
    client::ClientError,
    nomad::{
        api::Nomad,
        import, seen,
        variables::{Handover, Stored},
    },
};

#[derive(Default)]
pub struct Survey {
    /// By ID. `None` if the token may not read them.
    pub nodes: Option<BTreeMap<String, seen::Node>>,
    pub allocs: Vec<seen::Alloc>,
    /// Only those that hold a claim, or have work on a node that drains or that was asked about.
    pub jobs: Vec<seen::Job>,
    pub blocked_evals: Vec<seen::Eval>,
    pub volumes: Vec<seen::Volume>,
    /// The volumes that are claimed, in full.
    pub claimed: Vec<seen::Volume>,
    pub plugins: Vec<seen::Plugin>,
    /// The start-first moves that were left with their count raised, while no unmoor process leads.
    pub abandoned_handovers: Vec<Handover>,
    /// Why the variable that holds the drains cannot be decoded.
    pub unreadable_state: Option<String>,
    pub visibility: Visibility,
    /// The server is unmoor.
    pub is_unmoor: bool,
}

const CSI: &[(&str, &str)] = &[("type", "csi")];

impl Survey {
    /// Reading every node in full takes a request for each, so it is done only if `needs_details` or a plugin needs it.
    async fn of_nodes(
        reader: &Reader<'_>,
        needs_details: impl Fn(&seen::Node) -> bool,
    ) -> Result<Self, ClientError> {
        let plugins: Vec<seen::Plugin> = reader.list("plugins", CSI).await?.unwrap_or_default();
        let mut nodes: Option<Vec<seen::Node>> = reader.list("nodes", &[]).await?;
        if let Some(stubs) = &nodes
            && (!plugins.is_empty() || stubs.iter().any(needs_details))
        {
            nodes = Some(reader.each(&["node"], stubs.iter().map(|node| ("default", &*node.id))).await?);
        }
        let nodes = nodes.map(|nodes| nodes.into_iter().map(|node| (node.id.clone(), node)).collect());
        Ok(Self { nodes, plugins, ..Self::default() })
    }

    /// Our server says the rest itself.
    pub async fn of_our_plugins(reader: &Reader<'_>) -> Result<Self, ClientError> {
        Ok(Self { is_unmoor: true, ..Self::of_nodes(reader, |_| false).await? })
    }

    /// `asked` has names or IDs of nodes.
    pub async fn take(
        reader: &Reader<'_>,
        asked: &[String],
        visibility: Visibility,
    ) -> Result<Self, ClientError> {
        let leaves = |node: &seen::Node| {
            node.drain
                || asked.iter().any(|typed| node.name == *typed || node.id.starts_with(&typed.to_lowercase()))
        };
        let mut survey = Self { visibility, ..Self::of_nodes(reader, leaves).await? };
        survey.volumes = reader.list("volumes", CSI).await?.unwrap_or_default();
        let claimed = survey.volumes.iter().filter(|volume| volume.is_claimed());
        survey.claimed =
            reader.each(&["volume", "csi"], claimed.map(|volume| (&*volume.namespace, &*volume.id))).await?;
        if survey.nodes().any(leaves) {
            survey.allocs = reader
                .list("allocations", &[("resources", "true"), ("task_states", "false")])
                .await?
                .unwrap_or_default();
            survey.blocked_evals =
                reader.list("evaluations", &[("status", "blocked")]).await?.unwrap_or_default();
        }
        let leaving = survey.allocs.iter().filter(|alloc| survey.node(&alloc.node).is_some_and(leaves));
        let holders =
            survey.claimed.iter().flat_map(|volume| volume.holders()).filter_map(|(_, alloc)| alloc);
        let jobs: BTreeSet<JobKey> =
            leaving.chain(holders).filter(|alloc| !alloc.has_ended()).map(seen::Alloc::job_key).collect();
        survey.jobs = reader.jobs(jobs).await?;
        let nomad = Nomad::new(reader.client);
        match Stored::read(&nomad).await {
            Ok(stored) if stored.is_unattended() => {
                survey.abandoned_handovers = stored.notes().handovers.clone()
            }
            Ok(_) => {}
            // A token or a Nomad that has no variables has never been used for a drain, and shows no damage.
            Err(_) => survey.unreadable_state = Stored::why_unreadable(&nomad).await,
        }
        Ok(survey)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &seen::Node> {
        self.nodes.iter().flat_map(BTreeMap::values)
    }

    pub fn node(&self, id: &str) -> Option<&seen::Node> {
        self.nodes.as_ref()?.get(id)
    }

    pub fn state(&self, now: Timestamp) -> State {
        let jobs: BTreeMap<_, _> =
            self.jobs.iter().filter_map(import::job).map(|job| (job.key.clone(), job)).collect();
        let job = |namespace: &str, id: &str| jobs.get(&JobKey::new(namespace, id));
        let mut records = Vec::new();
        records.extend(self.nodes().filter_map(|node| import::node(node, now)));
        records.extend(
            self.allocs.iter().filter_map(|alloc| import::alloc(alloc, job(&alloc.namespace, &alloc.job))),
        );
        records.extend(
            self.blocked_evals
                .iter()
                .filter_map(|eval| import::blocked_eval(eval, job(&eval.namespace, &eval.job)?)),
        );
        records.extend(jobs.values().cloned().map(Record::Job));
        records.extend(self.volumes.iter().map(import::volume));
        records.extend(self.plugins.iter().map(import::plugin));
        // A record may show on two pages of a listing that changes.
        State::load(
            1,
            records
                .into_iter()
                .map(|record| (record.key(), record))
                .collect::<BTreeMap<_, _>>()
                .into_values(),
        )
    }
}
