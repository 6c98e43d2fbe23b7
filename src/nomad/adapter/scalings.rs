//! Tells from a job's scaling events whether a raised count is still ours to restore.

use std::collections::BTreeMap;

use crate::nomad::{seen, variables::Handover};

/// The key in a scaling event's meta that marks the event as ours.
pub const MOVED_ALLOC: &str = "unmoor_moves";
/// Nomad keeps this many of a group's scaling events.
const KEPT_EVENTS: usize = 20;

pub struct Scalings {
    by_group: BTreeMap<String, Vec<seen::ScalingEvent>>,
}

impl Scalings {
    pub fn new(status: seen::ScaleStatus) -> Self {
        let groups = status.task_groups.into_iter().flatten();
        Self { by_group: groups.map(|(name, group)| (name, group.events.unwrap_or_default())).collect() }
    }

    /// If none of the events that Nomad has kept changed the count, ours has been pushed out.
    pub fn is_last_ours(&self, handover: &Handover) -> bool {
        let Some(events) = self.by_group.get(&handover.group) else { return false };
        let last = events.iter().filter(|event| event.count.is_some()).max_by_key(|event| event.create_index);
        match last {
            Some(event) => {
                event.meta[MOVED_ALLOC] == *handover.alloc && event.create_index > handover.job_index
            }
            None => events.len() >= KEPT_EVENTS,
        }
    }

    /// A scaling makes one version of the job, and so does a stop. Any other version was submitted, with its counts.
    pub fn was_submitted_since(&self, handover: &Handover, job: &seen::Job) -> bool {
        let raised_at = self.raised_at(handover);
        let is_recent = |event: &seen::ScalingEvent| event.create_index >= raised_at;
        let may_have_lost_events =
            self.by_group.values().any(|events| events.len() >= KEPT_EVENTS && events.iter().all(is_recent));
        if may_have_lost_events {
            return false;
        }
        let recent = self.by_group.values().flatten().filter(|event| is_recent(event));
        let explained = recent.filter(|event| event.count.is_some()).count() as u64 + u64::from(job.stop);
        job.version.saturating_sub(handover.job_version) > explained
    }

    /// The index of our own event, or 0 if Nomad does not have it.
    fn raised_at(&self, handover: &Handover) -> u64 {
        let events = self.by_group.get(&handover.group).into_iter().flatten();
        let ours = events.filter(|event| event.meta[MOVED_ALLOC] == *handover.alloc);
        ours.map(|event| event.create_index).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};
    use unmoor_state::model::JobKey;

    use super::*;

    #[test]
    fn a_version_that_no_scaling_and_no_stop_explains_was_submitted() {
        let handover = Handover {
            job: JobKey::new("default", "web"),
            group: "main".into(),
            alloc: "old".into(),
            node: "n".into(),
            extra_name: "web.main[1]".into(),
            original_count: 1,
            job_index: 8,
            job_version: 3,
        };
        let ours = json!({ "Count": 2, "CreateIndex": 20, "Meta": { MOVED_ALLOC: "old" } });
        let scaled_at = |index: u64| json!({ "Count": 5, "CreateIndex": index });
        let errors = vec![json!({ "CreateIndex": 30 }); KEPT_EVENTS];
        let cases: [(&str, Value, Vec<Value>, bool); 7] = [
            ("only ours", json!({ "Version": 4 }), vec![], false),
            ("a submission", json!({ "Version": 5 }), vec![], true),
            ("a stop", json!({ "Version": 5, "Stop": true }), vec![], false),
            ("another group was scaled", json!({ "Version": 5 }), vec![scaled_at(30)], false),
            ("both", json!({ "Version": 6 }), vec![scaled_at(30)], true),
            ("it was scaled just before the move", json!({ "Version": 5 }), vec![scaled_at(10)], true),
            ("its scaling may have been pushed out", json!({ "Version": 5 }), errors, false),
        ];
        for (name, job, others, expected) in cases {
            let status =
                json!({ "TaskGroups": { "main": { "Events": [ours] }, "other": { "Events": others } } });
            let scalings = Scalings::new(from_value(status).unwrap());
            assert!(scalings.is_last_ours(&handover), "{name}");
            assert_eq!(
                scalings.was_submitted_since(&handover, &from_value(job).unwrap()),
                expected,
                "{name}"
            );
        }
    }
}
