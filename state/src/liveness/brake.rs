//! When silence looks like a network fault rather than dead machines.

/// The brake trips when more than `share` of a datacenter, and at least `min_nodes`, are overdue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BrakeRule {
    pub share: f64,
    pub min_nodes: usize,
}

impl BrakeRule {
    /// `members` counts the datacenter's nodes that are not down, the overdue ones among them.
    pub fn trips(&self, overdue: usize, members: usize) -> bool {
        overdue >= self.min_nodes && overdue as f64 / members.max(1) as f64 > self.share
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_needs_both_the_share_and_the_number() {
        let rule = BrakeRule { share: 0.55, min_nodes: 5 };
        for (overdue, members, trips) in
            [(1, 100, false), (55, 100, false), (56, 100, true), (11, 20, false), (4, 4, false), (5, 5, true)]
        {
            assert_eq!(rule.trips(overdue, members), trips, "{overdue} of {members}");
        }
    }
}
