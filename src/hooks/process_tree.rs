//! Finds and kills what a hook has started, also outside its process group.

use std::{collections::BTreeSet, fs, thread, time::Duration};

use rustix::process::{Pid, Signal, kill_process};

/// Every process of a hook inherits this variable.
pub(super) const MARKER: &str = "UNMOOR_HOOK_RUN";

/// A process may fork while it is being killed, so the search is repeated.
const MAX_ROUNDS: usize = 100;
const PAUSE: Duration = Duration::from_millis(5);

struct Process {
    id: i32,
    parent: i32,
    group: i32,
    has_marker: bool,
}

/// Kills each process that has this value of [`MARKER`] or is in `group`, and their descendants.
pub(super) fn kill_all(marker: &str, group: Option<Pid>) {
    let variable = format!("{MARKER}={marker}");
    for _ in 0..MAX_ROUNDS {
        let members = members(&live_processes(&variable), group.map(|group| group.as_raw_nonzero().get()));
        if members.is_empty() {
            return;
        }
        for id in members.into_iter().filter_map(Pid::from_raw) {
            // An error means that it has just ended, or has become another user's.
            let _ = kill_process(id, Signal::KILL);
        }
        thread::sleep(PAUSE);
    }
    tracing::warn!(marker, "some processes of a hook could not be killed");
}

fn members(processes: &[Process], group: Option<i32>) -> BTreeSet<i32> {
    let mut members = BTreeSet::new();
    loop {
        let known = members.len();
        for process in processes {
            if process.has_marker || Some(process.group) == group || members.contains(&process.parent) {
                members.insert(process.id);
            }
        }
        if members.len() == known {
            return members;
        }
    }
}

fn live_processes(variable: &str) -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| read_process(entry.file_name().to_str()?.parse().ok()?, variable)).collect()
}

fn read_process(id: i32, variable: &str) -> Option<Process> {
    let stat = fs::read(format!("/proc/{id}/stat")).ok()?;
    // The program's name comes first, in brackets, and may hold anything.
    let after_name = stat.rsplit(|byte| *byte == b')').next()?;
    let mut fields = str::from_utf8(after_name).ok()?.split_whitespace();
    if fields.next()? == "Z" {
        return None;
    }
    let parent = fields.next()?.parse().ok()?;
    let group = fields.next()?.parse().ok()?;
    let environment = fs::read(format!("/proc/{id}/environ")).unwrap_or_default();
    let has_marker = environment.split(|byte| *byte == 0).any(|entry| entry == variable.as_bytes());
    Some(Process { id, parent, group, has_marker })
}
