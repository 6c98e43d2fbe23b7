//! Finds the moment at which a service was lowest against its floor, and what had taken it there.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use super::verdict::{Dip, seconds};

/// A cause that touched more nodes gives only their number.
const MAX_NAMED_NODES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level {
    pub healthy: u32,
    pub count: u32,
    pub floor: u32,
}

impl Level {
    /// First by the distance from the floor, and then by the share that is healthy.
    fn is_worse_than(self, other: &Dip) -> bool {
        let margin = i64::from(self.healthy) - i64::from(self.floor);
        let other_margin = i64::from(other.healthy) - i64::from(other.floor);
        if margin != other_margin {
            return margin < other_margin;
        }
        u64::from(self.healthy) * u64::from(other.count) < u64::from(other.healthy) * u64::from(self.count)
    }
}

/// Why an allocation stopped being healthy.
#[derive(Clone, Debug)]
pub struct Loss {
    /// It is followed by the node's name, as in "crashed on".
    pub how: &'static str,
    pub node: String,
}

#[derive(Default)]
pub struct Dips {
    /// By group, the losses that have not been made up for, oldest first.
    open_losses: BTreeMap<String, VecDeque<Loss>>,
    worst: Option<Dip>,
    /// The groups that have had no healthy allocation.
    outages: BTreeSet<String>,
}

impl Dips {
    /// Notes that the group has just lost that many healthy allocations, and is left at `level`.
    pub fn note(&mut self, now: Duration, group: &str, level: Level, lost: u32, loss: Loss) {
        let losses = self.open_losses.entry(group.into()).or_default();
        losses.extend(std::iter::repeat_n(loss, lost as usize));
        let missing = level.count.saturating_sub(level.healthy) as usize;
        losses.drain(..losses.len().saturating_sub(missing));
        if missing == 0 {
            return;
        }
        if level.healthy == 0 {
            self.outages.insert(group.into());
        }
        if self.worst.as_ref().is_none_or(|worst| level.is_worse_than(worst)) {
            let Level { healthy, count, floor } = level;
            let why = in_words(losses, missing);
            self.worst = Some(Dip {
                group: group.into(),
                healthy,
                count,
                floor,
                at_seconds: seconds(now),
                why,
                other_outages: Vec::new(),
            });
        }
    }

    pub fn into_worst(self) -> Option<Dip> {
        let worst = self.worst?;
        let is_told_already = |group: &String| *group == worst.group && worst.healthy == 0;
        let other_outages = self.outages.into_iter().filter(|group| !is_told_already(group)).collect();
        Some(Dip { other_outages, ..worst })
    }
}

fn in_words(losses: &VecDeque<Loss>, missing: usize) -> String {
    let mut nodes_by_cause: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for loss in losses {
        nodes_by_cause.entry(loss.how).or_default().push(&loss.node);
    }
    let mut parts = Vec::new();
    for (how, mut nodes) in nodes_by_cause {
        let allocs = nodes.len();
        nodes.sort_unstable();
        nodes.dedup();
        let place =
            if nodes.len() > MAX_NAMED_NODES { format!("{} nodes", nodes.len()) } else { nodes.join(", ") };
        parts.push(format!("{allocs} {how} {place}"));
    }
    if missing > losses.len() {
        parts.push(format!("{} not yet started", missing - losses.len()));
    }
    parts.join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worst_dip_is_furthest_below_its_floor_and_names_only_losses_that_are_still_open() {
        let mut dips = Dips::default();
        let mut note = |at, group, [healthy, count, floor]: [u32; 3], lost, how| {
            let loss = Loss { how, node: format!("node-{at}") };
            dips.note(Duration::from_secs(at), group, Level { healthy, count, floor }, lost, loss);
        };
        note(1, "single", [0, 1, 0], 1, "crashed on");
        note(2, "web", [9, 10, 9], 1, "crashed on");
        note(3, "web", [9, 10, 9], 1, "drained from");
        note(4, "web", [7, 10, 9], 2, "died with");
        note(5, "web", [8, 10, 9], 1, "crashed on");
        let dip = dips.into_worst().unwrap();
        let text = format!("{} at {}: {}", dip.group, dip.at_seconds, dip.why);
        assert_eq!(text, "web at 4: 2 died with node-4; 1 drained from node-3");
        assert_eq!(dip.other_outages, ["single"]);
    }
}
