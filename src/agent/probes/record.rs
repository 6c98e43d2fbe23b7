//! What is known of one allocation's probe. The agent saves it as `probe.json`, so that a restart changes no health.

use std::path::Path;

use serde::{Deserialize, Serialize};
use unmoor_state::model::{Probe, ProbeTarget};

use super::standing::Standing;
use crate::{
    agent::{
        os::{
            clock::{BOOT_ID, Uptime},
            disk,
        },
        tasks::task_state::event_now,
    },
    wire::protocol::EventReport,
};

/// The server keeps few events of a task, and a probe that flaps must not push out the task's own.
const MAX_EVENTS: usize = 3;

#[derive(Clone, Debug, PartialEq)]
pub struct ProbeRecord {
    /// When the last of the tasks started. `target` and `standing` are about that run alone.
    pub run: Option<Uptime>,
    /// Kept for the whole run: the tasks go on with the values that they started with, whatever the node's are now.
    pub target: Option<ProbeTarget>,
    pub standing: Standing,
    pub events: Vec<EventReport>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SavedProbe {
    boot_id: String,
    run: Option<Uptime>,
    target: Option<ProbeTarget>,
    was_ready: bool,
    events: Vec<EventReport>,
}

impl ProbeRecord {
    pub fn load(path: &Path) -> Self {
        Self::resumed(disk::read(path).unwrap_or_default(), &BOOT_ID)
    }

    fn resumed(saved: SavedProbe, boot_id: &str) -> Self {
        if saved.boot_id != boot_id {
            return Self { run: None, target: None, standing: Standing::Unready, events: saved.events };
        }
        let standing =
            if saved.was_ready { Standing::Unconfirmed { failures: 0 } } else { Standing::Unready };
        Self { run: saved.run, target: saved.target, standing, events: saved.events }
    }

    pub fn to_saved(&self) -> SavedProbe {
        SavedProbe {
            boot_id: BOOT_ID.clone(),
            run: self.run,
            target: self.target.clone(),
            was_ready: matches!(self.standing, Standing::Ready { .. } | Standing::Unconfirmed { .. }),
            events: self.events.clone(),
        }
    }

    /// Forgets what was learnt about any other run.
    pub fn enter_run(&mut self, run: Uptime) {
        if self.run != Some(run) {
            self.run = Some(run);
            self.target = None;
            self.standing = Standing::Unready;
        }
    }

    pub fn note_failure(&mut self, message: String) {
        self.note(Probe::FAILED_EVENT, message);
    }

    pub fn note_pass(&mut self, message: String) {
        self.note(Probe::PASSED_EVENT, message);
    }

    /// A repeat of the latest event adds nothing, so a steady probe causes no reports and no writes.
    fn note(&mut self, kind: &str, message: String) {
        if self.events.last().is_some_and(|last| last.display_message == message) {
            return;
        }
        self.events.drain(..self.events.len().saturating_sub(MAX_EVENTS - 1));
        self.events.push(event_now(kind, message));
    }
}

#[cfg(test)]
mod tests {
    use unmoor_state::testing::secs;

    use super::*;

    #[test]
    fn readiness_carries_over_only_to_the_same_run_in_the_same_boot() {
        let run = Uptime::BOOT + secs(5);
        let cases = [
            (true, "boot", run, Standing::Unconfirmed { failures: 0 }),
            (false, "boot", run, Standing::Unready),
            (true, "another", run, Standing::Unready),
            (true, "boot", run + secs(1), Standing::Unready),
        ];
        for (was_ready, boot_id, present_run, expected) in cases {
            let saved =
                SavedProbe { boot_id: "boot".into(), run: Some(run), was_ready, ..Default::default() };
            let mut record = ProbeRecord::resumed(saved, boot_id);
            record.enter_run(present_run);
            assert_eq!(record.standing, expected);
        }
    }

    #[test]
    fn events_are_few_and_never_repeat() {
        let mut record = ProbeRecord::resumed(SavedProbe::default(), "boot");
        for message in ["a", "b", "c", "d", "d"] {
            record.note_failure(message.into());
        }
        let messages: Vec<&str> = record.events.iter().map(|event| &*event.display_message).collect();
        assert_eq!(messages, ["b", "c", "d"]);
    }
}
