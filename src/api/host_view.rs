//! Reading an attached engine. Its state holds only what a rule may read, so the rest is projected on demand.

use unmoor_actors::{EngineContext, Feed};
use unmoor_state::{
    attached::{project_on_demand, volume_key},
    explain::{Chain, HostCauses, HostRules, HostSubject, HostWaits},
    model::{AllocId, IdSource, Name, NodeId, Stamp, State},
};

use super::{Error, Reader, Reason, lookup};

/// A private copy of an attached engine's state.
pub(crate) struct HostView<'a> {
    context: &'a EngineContext,
    feed: &'a Feed,
    rules: HostRules,
    pub reader: Reader<'a>,
    pub state: State,
}

impl<'a> HostView<'a> {
    /// `None` in standalone mode.
    pub fn new(context: &'a EngineContext, state: &State) -> Option<Self> {
        Some(Self {
            context,
            feed: context.store.feed()?,
            rules: context.host_rules()?,
            reader: Reader::embedder(),
            state: state.clone(),
        })
    }

    /// Adds all that is on the node. Returns whether there is such a node.
    pub fn project(&mut self, name: &str) -> bool {
        let id = NodeId::named(name);
        if self.state.node(id).is_none() {
            return false;
        }
        if !self.state.is_projected(name) {
            let stamp = Stamp { now: self.context.clock.now(), ids: IdSource::new(0) };
            project_on_demand(&mut self.state, &self.feed.inventory(), id, stamp);
        }
        true
    }

    /// Adds the group's allocations. Returns whether the host has such a group.
    #[cfg(feature = "server")]
    pub fn project_group(&mut self, id: &str) -> bool {
        const MAX_NODES: usize = 50;
        let inventory = self.feed.inventory();
        let Some(group) = inventory.group(id) else { return false };
        // One allocation of a service brings all the others with it.
        let needed = if group.kind == unmoor_state::model::JobKind::Service { 1 } else { MAX_NODES };
        let allocs = inventory.allocs_in(id).filter_map(|alloc| inventory.alloc(alloc));
        let nodes = allocs.map(|alloc| alloc.node.clone());
        let known: Vec<Name> =
            nodes.filter(|node| self.state.node(NodeId::named(node)).is_some()).take(needed).collect();
        drop(inventory);
        for node in known {
            self.project(&node);
        }
        true
    }

    /// Adds all that is on the nodes that have the volume.
    #[cfg(feature = "server")]
    pub fn project_volume(&mut self, id: &str) {
        let nodes = self.feed.inventory().nodes_with_volume(id);
        for node in nodes {
            self.project(&node);
        }
    }

    /// Why the group has too few healthy allocations.
    #[cfg(feature = "server")]
    pub fn explain_group(mut self, id: &str) -> Result<Vec<Reason>, Error> {
        let group = Name::from(id);
        if let Some(chain) = self.causes().of_feed(HostSubject::Group(group.clone())) {
            return Ok(self.reasons(&[chain]));
        }
        if !self.project_group(id) {
            return Err(lookup::not_observed("group", id));
        }
        let key = unmoor_state::attached::group_key(&group);
        Ok(self.reasons(&Reason::chains(self.context, &self.state, |causes| causes.of_group(&key, &group))))
    }

    fn causes(&self) -> HostCauses<'_> {
        HostCauses::new(HostWaits { state: &self.state, rules: self.rules, now: self.context.clock.now() })
    }

    fn reasons(&self, chains: &[Chain]) -> Vec<Reason> {
        Reason::all(&self.state, chains, self.reader)
    }

    pub fn explain_node(mut self, id: &str) -> Result<Vec<Reason>, Error> {
        let subject = HostSubject::Node(id.into());
        if let Some(chain) = self.causes().of_feed(subject.clone()) {
            return Ok(self.reasons(&[chain]));
        }
        if self.project(id) {
            return Ok(self.reasons(&Reason::node_chains(self.context, &self.state, NodeId::named(id))));
        }
        if !self.feed.inventory().has_anything_on(id) {
            return Err(lookup::not_observed("node", id));
        }
        Ok(self.reasons(&[self.causes().of_unknown_node(subject, &id.into())]))
    }

    pub fn explain_alloc(mut self, id: &str) -> Result<Vec<Reason>, Error> {
        let subject = HostSubject::Alloc(id.into());
        if let Some(chain) = self.causes().of_feed(subject.clone()) {
            return Ok(self.reasons(&[chain]));
        }
        let missing = || lookup::not_observed("allocation", id);
        let node = self.feed.inventory().alloc(id).map(|view| view.node.clone()).ok_or_else(missing)?;
        if !self.project(&node) {
            return Ok(self.reasons(&[self.causes().of_unknown_node(subject, &node)]));
        }
        let alloc = self.state.alloc(AllocId::of_host(id, &node)).ok_or_else(missing)?;
        Ok(self.reasons(&Reason::chains(self.context, &self.state, |causes| causes.of_alloc(alloc))))
    }

    pub fn explain_volume(mut self, id: &str) -> Result<Vec<Reason>, Error> {
        let volume = Name::from(id);
        let subject = HostSubject::Volume(volume.clone());
        if let Some(chain) = self.causes().of_feed(subject.clone()) {
            return Ok(self.reasons(&[chain]));
        }
        let nodes = self.feed.inventory().nodes_with_volume(id);
        if nodes.is_empty() {
            return Err(lookup::not_observed("attachment of volume", id));
        }
        let mut chains = Vec::new();
        for node in nodes {
            if !self.project(&node) {
                chains.push(self.causes().of_unknown_node(subject.clone(), &node));
            }
        }
        chains.extend(Reason::chains(self.context, &self.state, |causes| {
            causes.of_volume(&volume_key(&volume))
        }));
        Ok(self.reasons(&chains))
    }
}
