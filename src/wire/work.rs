//! The reply of `/v1/unmoor/work`: what runs on a node, in a job or on a volume, and what has moved.

use std::time::SystemTime;

use serde::Serialize;

use crate::api::links::{NamespacedLink, NodeLink};

/// How many groups, allocations and moves one reply holds of each.
pub const MAX_ROWS: usize = 200;

#[derive(Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Work {
    groups: Vec<GroupHealth>,
    allocs: Vec<AllocRow>,
    more_allocs: usize,
    /// Oldest first.
    moves: Vec<MoveRow>,
    /// How many older ones were left out.
    more_moves: usize,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct GroupHealth {
    pub job: NamespacedLink,
    /// Empty for a host's group, which `job` names.
    pub group: String,
    pub count: u32,
    pub healthy: u32,
    pub floor: u32,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct AllocRow {
    #[serde(rename = "ID")]
    pub id: String,
    pub name: String,
    pub job: NamespacedLink,
    pub node: NodeLink,
    pub status: WorkStatus,
    /// A host does not say.
    #[serde(with = "humantime_serde")]
    pub since: Option<SystemTime>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct MoveRow {
    pub name: String,
    pub job: NamespacedLink,
    pub from: NodeLink,
    pub to: Option<NodeLink>,
    #[serde(with = "humantime_serde")]
    pub started_at: SystemTime,
    /// When the old allocation ended.
    #[serde(with = "humantime_serde")]
    pub stopped_at: Option<SystemTime>,
    /// When the replacement began to run.
    #[serde(with = "humantime_serde")]
    pub running_at: Option<SystemTime>,
    /// The replacement's.
    pub status: WorkStatus,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum WorkStatus {
    Unplaced,
    Starting,
    /// It has no verdict on its health.
    Running,
    Healthy,
    Unhealthy,
    Stopping,
    Unknown,
    Ended,
    Failed,
    Lost,
}

impl WorkStatus {
    pub fn of_running(is_healthy: Option<bool>) -> Self {
        match is_healthy {
            Some(true) => Self::Healthy,
            Some(false) => Self::Unhealthy,
            None => Self::Running,
        }
    }
}

impl Work {
    /// Where there is too much, it keeps the groups with the least to spare, what is not healthy, and the latest moves.
    pub fn new(mut groups: Vec<GroupHealth>, mut allocs: Vec<AllocRow>, mut moves: Vec<MoveRow>) -> Self {
        groups.sort_by_key(|group| i64::from(group.healthy) - i64::from(group.floor));
        groups.truncate(MAX_ROWS);
        groups.sort_by(|a, b| (&a.job, &a.group).cmp(&(&b.job, &b.group)));

        let more_allocs = allocs.len().saturating_sub(MAX_ROWS);
        allocs.sort_by_key(|alloc| alloc.status == WorkStatus::Healthy);
        allocs.truncate(MAX_ROWS);
        allocs.sort_by(|a, b| (&a.job, &a.name, &a.node.name).cmp(&(&b.job, &b.name, &b.node.name)));

        let more_moves = moves.len().saturating_sub(MAX_ROWS);
        moves.sort_by_key(|row| row.started_at);
        moves.drain(..more_moves);
        Self { groups, allocs, more_allocs, moves, more_moves }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_reply_that_is_too_long_keeps_what_is_wrong_and_what_is_latest() {
        let job = || NamespacedLink { namespace: "default".into(), id: "web".into() };
        let node = || NodeLink { id: "a".into(), name: "a".into() };
        let last = MAX_ROWS + 9;
        let group = |number| GroupHealth {
            job: job(),
            group: format!("{number:03}"),
            count: 3,
            healthy: if number == last { 1 } else { 3 },
            floor: 2,
        };
        let alloc = |number| AllocRow {
            id: String::new(),
            name: format!("{number:03}"),
            job: job(),
            node: node(),
            status: if number == last { WorkStatus::Unhealthy } else { WorkStatus::Healthy },
            since: None,
        };
        let moved = |number: usize| MoveRow {
            name: number.to_string(),
            job: job(),
            from: node(),
            to: None,
            started_at: SystemTime::UNIX_EPOCH + Duration::from_secs(number as u64),
            stopped_at: None,
            running_at: None,
            status: WorkStatus::Unplaced,
        };
        let work = Work::new(
            (0..=last).map(group).collect(),
            (0..=last).map(alloc).collect(),
            (0..=last).rev().map(moved).collect(),
        );
        assert_eq!((work.groups.len(), work.groups[MAX_ROWS - 1].healthy), (MAX_ROWS, 1));
        assert_eq!((work.more_allocs, work.allocs[MAX_ROWS - 1].status), (10, WorkStatus::Unhealthy));
        assert_eq!((work.more_moves, &*work.moves[0].name), (10, "10"));
    }
}
