//! The most recent events, from which a failure's report takes the relevant ones.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use super::event::{Event, JobNo, NodeNo};

const KEPT_EVENTS: usize = 20_000;
const SHOWN_EVENTS: usize = 100;

#[derive(Default)]
pub struct EventLog(VecDeque<(Duration, Event)>);

impl EventLog {
    pub fn push(&mut self, at: Duration, event: Event) {
        if self.0.len() == KEPT_EVENTS {
            self.0.pop_front();
        }
        self.0.push_back((at, event));
    }

    /// The last events about the server, this job or node, and the nodes that ran the job. Oldest first.
    pub fn relevant_to(&self, node: Option<NodeNo>, job: Option<JobNo>) -> Vec<(Duration, Event)> {
        let allocs = self.0.iter().filter_map(|(_, event)| event.alloc());
        let hosts: BTreeSet<NodeNo> =
            allocs.filter(|alloc| Some(alloc.job) == job).map(|alloc| alloc.node).chain(node).collect();
        let is_relevant = |event: &Event| match (event.node(), event.job()) {
            (None, None) => true,
            (Some(event_node), None) => hosts.contains(&event_node),
            (event_node, Some(_)) if job.is_none() => event_node == node,
            (_, event_job) => event_job == job,
        };
        let newest_first = self.0.iter().rev().filter(|(_, event)| is_relevant(event));
        let mut events: Vec<_> = newest_first.take(SHOWN_EVENTS).copied().collect();
        events.reverse();
        events
    }
}
