//! How many allocations of each service are healthy, against its count and its floor.

use std::collections::{BTreeMap, HashSet};

use unmoor_actors::EngineContext;
use unmoor_state::model::{DEFAULT_NAMESPACE, JobKind, State};

/// So that an outage of everything does not flood whoever stores the metrics.
const MAX_NAMED_GROUPS: usize = 200;
/// The writer waits while the inventory is read, so it is read a little at a time.
const GROUPS_PER_LOOK: usize = 64;

/// The groups of all services that are meant to run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServiceMetrics {
    /// `healthy`; `degraded`, which is short of its count; `below-floor`; and `down`, with no healthy allocation.
    pub groups_by_state: BTreeMap<&'static str, usize>,
    /// The groups that are short of their count, worst first. At most 200.
    pub short_groups: Vec<GroupHealth>,
}

/// One group of a service.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupHealth {
    /// The job's namespace.
    pub namespace: String,
    /// The job's ID. In attached mode, the host's ID of the group.
    pub job: String,
    /// The group's name. In attached mode, the same as `job`.
    pub group: String,
    /// Its healthy allocations.
    pub healthy: u32,
    /// How many it should have.
    pub count: u32,
    /// The fewest that a drain may leave it.
    pub floor: u32,
}

/// Worst first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum GroupState {
    Down,
    BelowFloor,
    Degraded,
    Healthy,
}

impl GroupState {
    const ALL: [Self; 4] = [Self::Down, Self::BelowFloor, Self::Degraded, Self::Healthy];

    fn of(group: &GroupHealth) -> Self {
        if group.healthy >= group.count {
            return Self::Healthy;
        }
        if group.healthy == 0 {
            return Self::Down;
        }
        if group.healthy < group.floor {
            return Self::BelowFloor;
        }
        Self::Degraded
    }

    fn label(self) -> &'static str {
        match self {
            Self::Down => "down",
            Self::BelowFloor => "below-floor",
            Self::Degraded => "degraded",
            Self::Healthy => "healthy",
        }
    }
}

impl ServiceMetrics {
    pub(super) fn gather(context: &EngineContext, state: &State, may_read: &dyn Fn(&str) -> bool) -> Self {
        let groups = host_groups(context, state).unwrap_or_else(|| own_groups(state));
        Self::of(groups, may_read)
    }

    /// Counts every group, but names only those whose namespace passes `may_read`.
    pub(crate) fn of(groups: Vec<GroupHealth>, may_read: &dyn Fn(&str) -> bool) -> Self {
        let mut groups_by_state = BTreeMap::from(GroupState::ALL.map(|state| (state.label(), 0)));
        let mut short = BTreeMap::new();
        for group in groups.into_iter().filter(|group| group.count > 0) {
            let state = GroupState::of(&group);
            *groups_by_state.entry(state.label()).or_default() += 1;
            if state != GroupState::Healthy && may_read(&group.namespace) {
                // Then by name, so that the same groups make the cut each time.
                short.insert((state, group.namespace.clone(), group.job.clone(), group.group.clone()), group);
            }
        }
        Self { groups_by_state, short_groups: short.into_values().take(MAX_NAMED_GROUPS).collect() }
    }
}

fn own_groups(state: &State) -> Vec<GroupHealth> {
    let mut groups = Vec::new();
    for job in state.known_jobs().filter_map(|key| state.job(key)) {
        if job.stopped || job.spec.kind != JobKind::Service {
            continue;
        }
        groups.extend(job.spec.groups.iter().map(|group| GroupHealth {
            namespace: job.key.namespace.to_string(),
            job: job.key.id.to_string(),
            group: group.name.to_string(),
            healthy: state.serving(&job.key, &group.name),
            count: group.count,
            floor: group.floor(),
        }));
    }
    groups
}

/// `None` in standalone mode. The state has only the groups that a drain or a loss touches, so this reads the inventory.
fn host_groups(context: &EngineContext, state: &State) -> Option<Vec<GroupHealth>> {
    let feed = context.store.feed()?;
    // A node that has missed its heartbeats may still be up for all that the host says.
    let silent_nodes: HashSet<&str> = state.silent_nodes().map(|node| &*node.profile.name).collect();
    let ids = feed.inventory().service_ids();
    let mut groups = Vec::new();
    for ids in ids.chunks(GROUPS_PER_LOOK) {
        let inventory = feed.inventory();
        for id in ids {
            let Some(group) = inventory.group(id) else { continue };
            let serving = inventory.serving_in(id).filter(|alloc| !silent_nodes.contains(&*alloc.node));
            groups.push(GroupHealth {
                namespace: DEFAULT_NAMESPACE.into(),
                job: id.to_string(),
                group: id.to_string(),
                healthy: serving.count().try_into().unwrap_or(u32::MAX),
                count: group.count,
                floor: group.count.saturating_sub(group.max_parallel),
            });
        }
    }
    Some(groups)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn group(namespace: &str, job: &str, healthy: u32) -> GroupHealth {
        GroupHealth {
            namespace: namespace.into(),
            job: job.into(),
            group: "g".into(),
            healthy,
            count: 4,
            floor: 3,
        }
    }

    #[test]
    fn all_groups_are_counted_and_only_the_worst_readable_ones_are_named() {
        let mut groups: Vec<_> = (0..300).map(|number| group("a", &number.to_string(), 3)).collect();
        groups.extend([
            group("a", "low", 2),
            group("a", "out", 0),
            group("a", "whole", 4),
            group("b", "hidden", 0),
        ]);
        groups.push(GroupHealth { count: 0, floor: 0, ..group("a", "scaled-to-zero", 0) });
        let metrics = ServiceMetrics::of(groups, &|namespace| namespace == "a");
        let counts = [("down", 2), ("below-floor", 1), ("degraded", 300), ("healthy", 1)];
        assert_eq!(metrics.groups_by_state, counts.into());
        let named: Vec<&str> = metrics.short_groups.iter().map(|group| &*group.job).collect();
        assert_eq!(named.len(), MAX_NAMED_GROUPS);
        assert_eq!(named[..3], ["out", "low", "0"]);
    }
}
