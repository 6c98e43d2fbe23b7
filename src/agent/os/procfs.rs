//! The machine's process table. An error in reading it is never taken to mean that a process is gone.

use std::{fs, io, path::PathBuf, time::Duration};

use rustix::{
    io::Errno,
    process::{Pid, Signal, kill_process},
};

use super::clock::Uptime;

/// The unit of the times in `/proc`.
const TICK_MILLIS: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessInfo {
    pub pid: Pid,
    pub parent: i32,
    pub session: i32,
    /// Tells this process from a later one with the same ID.
    pub started_at: Uptime,
}

/// `None` if the process is gone, or belongs to a user whose processes are hidden from us.
fn read(pid: Pid, file: &str) -> io::Result<Option<String>> {
    match fs::read(format!("/proc/{}/{file}", pid.as_raw_nonzero())) {
        Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
        Err(error) => match Errno::from_io_error(&error) {
            Some(Errno::NOENT | Errno::SRCH | Errno::ACCESS | Errno::PERM) => Ok(None),
            _ => Err(error),
        },
    }
}

/// `None` if the process has exited, even if its parent has yet to collect it.
pub fn inspect(pid: Pid) -> io::Result<Option<ProcessInfo>> {
    match read(pid, "stat")? {
        Some(stat) => parse_stat(pid, &stat),
        None => Ok(None),
    }
}

fn parse_stat(pid: Pid, stat: &str) -> io::Result<Option<ProcessInfo>> {
    let garbled = || io::Error::other(format!("cannot understand /proc/{}/stat", pid.as_raw_nonzero()));
    // The name may hold anything. After it comes field 3, by the numbers in proc_pid_stat(5).
    let fields: Vec<&str> = stat.rsplit_once(')').ok_or_else(garbled)?.1.split_whitespace().collect();
    let number =
        |field: usize| fields.get(field - 3).and_then(|text| text.parse::<i64>().ok()).ok_or_else(garbled);
    let main_thread_has_exited = matches!(fields.first(), Some(&("Z" | "X")));
    let threads = number(20)?;
    if main_thread_has_exited && threads <= 1 {
        return Ok(None);
    }
    Ok(Some(ProcessInfo {
        pid,
        parent: number(4)? as i32,
        session: number(6)? as i32,
        started_at: Uptime::BOOT
            + Duration::from_millis(number(22)?.unsigned_abs().saturating_mul(TICK_MILLIS)),
    }))
}

pub fn list() -> io::Result<Vec<ProcessInfo>> {
    let mut processes = Vec::new();
    for entry in fs::read_dir("/proc")? {
        let pid = entry?.file_name().to_str().and_then(|name| name.parse().ok()).and_then(Pid::from_raw);
        if let Some(pid) = pid {
            processes.extend(inspect(pid)?);
        }
    }
    if processes.is_empty() {
        return Err(io::Error::other("/proc is not mounted"));
    }
    Ok(processes)
}

/// A process's environment, as it was when the process started.
pub struct Environment(String);

impl Environment {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }
}

impl ProcessInfo {
    pub fn id(&self) -> i32 {
        self.pid.as_raw_nonzero().get()
    }

    pub fn is_alive(&self) -> io::Result<bool> {
        Ok(inspect(self.pid)?.is_some_and(|now| now.started_at == self.started_at))
    }

    /// Whoever needs the process gone looks again afterwards, so a failure is not reported here.
    pub fn signal(&self, signal: Signal) {
        if self.is_alive().unwrap_or(false) {
            let _ = kill_process(self.pid, signal);
        }
    }

    pub fn environment(&self) -> io::Result<Environment> {
        Ok(Environment(read(self.pid, "environ")?.unwrap_or_default()))
    }

    pub fn arguments(&self) -> io::Result<Vec<String>> {
        Ok(read(self.pid, "cmdline")?.unwrap_or_default().split_terminator('\0').map(String::from).collect())
    }

    /// The soft `RLIMIT_LOCKS`; `None` if it is unlimited.
    pub fn file_lock_limit(&self) -> io::Result<Option<u64>> {
        let limits = read(self.pid, "limits")?.unwrap_or_default();
        let values = limits.lines().find_map(|line| line.strip_prefix("Max file locks"));
        Ok(values.and_then(|values| values.split_whitespace().next()?.parse().ok()))
    }

    /// The root of the file system as this process sees it.
    pub fn root(&self) -> PathBuf {
        format!("/proc/{}/root", self.id()).into()
    }
}

/// Adds the children of the chosen processes, and theirs.
pub fn with_descendants(mut chosen: Vec<ProcessInfo>, all: &[ProcessInfo]) -> Vec<ProcessInfo> {
    let mut next = 0;
    while let Some(parent) = chosen.get(next).map(ProcessInfo::id) {
        for child in all.iter().filter(|process| process.parent == parent) {
            if !chosen.contains(child) {
                chosen.push(*child);
            }
        }
        next += 1;
    }
    chosen
}

/// The first few IDs, for a message.
pub fn describe(processes: &[ProcessInfo]) -> String {
    let ids: Vec<String> = processes.iter().take(8).map(|process| process.id().to_string()).collect();
    let noun = if ids.len() == 1 { "process" } else { "processes" };
    format!("{noun} {}", ids.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_has_exited_only_once_its_last_thread_has() {
        let parse = |state: &str, threads: u32| {
            let stat = format!("1 (a) Z (b) {state} 7 8 9 0 -1 0 0 0 0 0 0 0 0 0 20 0 {threads} 0 250 0");
            parse_stat(Pid::INIT, &stat).unwrap()
        };
        let started_at = Uptime::BOOT + Duration::from_millis(2500);
        let alive = Some(ProcessInfo { pid: Pid::INIT, parent: 7, session: 9, started_at });
        assert_eq!([parse("S", 1), parse("Z", 2), parse("Z", 1)], [alive, alive, None]);
        assert!(parse_stat(Pid::INIT, "1 (cut").is_err());
    }
}
