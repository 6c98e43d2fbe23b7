//! Sorts a fleet drain's nodes into failure domains, such as racks.

use std::collections::{BTreeMap, BTreeSet};

use super::selector::NodeField;
use crate::model::{FailureDomain, FleetOptions, NodeId, Refusal, State};

/// Each node's domain, or nothing if the fleet drain has none. Domains go in the order of their values.
///
/// An operator who names a key that a node lacks is refused, since that is usually a typo. A rule has nobody to tell,
/// so it takes such nodes last, one at a time.
pub(super) fn assign_domains(
    state: &State,
    nodes: &BTreeSet<NodeId>,
    options: &FleetOptions,
    max_nodes: u32,
) -> Result<BTreeMap<NodeId, FailureDomain>, Refusal> {
    let Some(key) = &options.by else { return Ok(BTreeMap::new()) };
    let field: NodeField = key.parse().map_err(|problem| Refusal::Invalid(vec![problem]))?;
    let mut by_value: BTreeMap<&str, Vec<NodeId>> = BTreeMap::new();
    let mut domains = BTreeMap::new();
    for node in nodes.iter().filter_map(|id| state.node(*id)) {
        match field.value_in(&node.profile).filter(|value| !value.is_empty()) {
            Some(value) => by_value.entry(value).or_default().push(node.id),
            None if options.rule.is_some() => {
                domains.insert(node.id, FailureDomain { rank: u32::MAX, max_nodes: 1 });
            }
            None => {
                return Err(Refusal::Invalid(vec![format!(
                    "node {} has no {key}; check the key, set it on that node, or leave the node out",
                    node.profile.name
                )]));
            }
        }
    }
    for (rank, members) in (0..).zip(by_value.values()) {
        let max_nodes = options.max_percent.map_or(max_nodes, |percent| share_of(members.len(), percent));
        domains.extend(members.iter().map(|id| (*id, FailureDomain { rank, max_nodes })));
    }
    Ok(domains)
}

/// Rounded down, but at least one.
pub fn share_of(nodes: usize, percent: u8) -> u32 {
    (nodes * usize::from(percent) / 100).max(1).try_into().unwrap_or(u32::MAX)
}
