//! A commit as a line of the event stream. Each event is encoded once, however many readers want it.

use std::sync::OnceLock;

use axum::body::Bytes;
use serde_json::json;
use unmoor_actors::Commit;
use unmoor_state::model::{Record, State};

use crate::wire::nomad::event::{EventHeader, event_header, payload};

struct Event {
    header: EventHeader,
    old: Option<Record>,
    new: Option<Record>,
    /// Made when the first reader wants it.
    json: OnceLock<String>,
}

/// The events of one commit.
struct Events {
    all: Vec<Event>,
    /// The line for those who want all of them.
    whole_line: OnceLock<Bytes>,
}

impl Events {
    fn of(commit: &Commit) -> Self {
        let events = commit.changes.iter().filter_map(|(old, new)| {
            let header = event_header(old.as_ref(), new.as_ref())?;
            Some(Event { header, old: old.clone(), new: new.clone(), json: OnceLock::new() })
        });
        Self { all: events.collect(), whole_line: OnceLock::new() }
    }
}

impl Event {
    fn json(&self, state: &State, commit: &Commit) -> &str {
        self.json.get_or_init(|| {
            let header = &self.header;
            let mut event = json!({
                "Topic": header.topic,
                "Type": header.kind,
                "Key": header.key,
                "Namespace": header.namespace,
                "FilterKeys": (!header.filter_keys.is_empty()).then_some(&header.filter_keys),
                "Index": commit.index,
            });
            event["Payload"] = payload(state, self.old.as_ref(), self.new.as_ref()).unwrap_or_default();
            event.to_string()
        })
    }
}

/// The line with the events that the reader wants, or `None` if it wants none.
pub fn line_for(state: &State, commit: &Commit, wants: impl Fn(&EventHeader) -> bool) -> Option<Bytes> {
    let events: &Events = commit.encoded.get_or_init(|| Box::new(Events::of(commit))).downcast_ref()?;
    let wanted: Vec<&Event> = events.all.iter().filter(|event| wants(&event.header)).collect();
    if wanted.is_empty() {
        return None;
    }
    let line = || {
        let texts: Vec<&str> = wanted.iter().map(|event| event.json(state, commit)).collect();
        Bytes::from(format!("{{\"Events\":[{}],\"Index\":{}}}\n", texts.join(","), commit.index))
    };
    if wanted.len() == events.all.len() {
        return Some(events.whole_line.get_or_init(line).clone());
    }
    Some(line())
}

#[cfg(test)]
mod tests {
    use serde_json::Value;
    use unmoor_state::{
        model::{JobKind, visits},
        testing::{Cluster, spec},
    };

    use super::*;

    #[test]
    fn an_event_is_encoded_for_its_first_reader_alone() {
        let mut cluster = Cluster::default();
        cluster.add_node(9);
        cluster.start("web", spec(JobKind::Service, 3));
        let state = &cluster.state;
        let changes = state.records().map(|record| (None, Some(record))).collect();
        let commit = Commit { after: 1, index: 7, changes, encoded: OnceLock::new() };
        let read = |topic: &str| {
            let before = visits();
            let line = line_for(state, &commit, |event| topic == "*" || event.topic == topic)?;
            let line: Value = serde_json::from_slice(&line).unwrap();
            assert_eq!(line["Index"], 7);
            Some((line["Events"].as_array().unwrap().len(), visits() > before))
        };
        assert_eq!(read("Allocation"), Some((3, true)));
        assert_eq!(read("Allocation"), Some((3, false)));
        let (all, _) = read("*").unwrap();
        assert_eq!(read("*"), Some((all, false)));
        assert_eq!(read("Job"), Some((1, false)));
        assert_eq!(read("CSIVolume"), None);
    }
}
