//! Runs one program as a hook, within limits of time and output. When it ends, so does all that it has started.

use std::{
    env,
    io::{self, PipeReader, Read, Write},
    os::unix::process::CommandExt,
    process::{Child, Command, ExitStatus},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use unmoor_state::model::{HookOutcome, Labels, scrub};

use super::{
    OUTPUT_BYTES, end_of, environment,
    input::Input,
    process_tree::{MARKER, kill_all},
};

const MAX_OUTPUT_BYTES: usize = 64 << 20;
/// A secret that the cut splits lies in the part before the end that is kept.
const BUFFER_BYTES: usize = 3 * OUTPUT_BYTES;
const POLL: Duration = Duration::from_millis(10);
/// From SIGTERM to SIGKILL.
const TIME_TO_END: Duration = Duration::from_secs(2);

pub(super) struct Invocation {
    pub command: Vec<String>,
    pub variables: Vec<(String, String)>,
    pub input: Input,
    pub timeout: Duration,
    /// What is left of an earlier run with the same marker is killed first.
    pub marker: String,
}

/// Blocks until the hook has ended. Setting `must_stop` ends it early.
pub(super) fn run(invocation: &Invocation, must_stop: &AtomicBool) -> HookOutcome {
    kill_all(&invocation.marker, None);
    let (mut child, mut output) = match start(invocation) {
        Ok(started) => started,
        Err(error) => return HookOutcome::failed(format!("it cannot be started: {error}")),
    };
    let group = Pid::from_child(&child);
    let cut_short = wait(group, &mut output, invocation.timeout, must_stop);
    if cut_short.is_some() {
        ask_to_end(group, &mut output);
    }
    // The first process is not reaped yet, so no other can have taken its group's ID.
    kill_all(&invocation.marker, Some(group));
    let _ = kill_process_group(group, Signal::KILL);
    while output.read_available() && !output.is_flood() {}
    let output = output.text(&invocation.input.secrets);
    let failure = match child.try_wait() {
        Ok(Some(status)) => cut_short.or(failure_of(status, &output)),
        _ => cut_short.or(Some("its exit status is unknown".into())),
    };
    HookOutcome { failure, output }
}

fn start(invocation: &Invocation) -> io::Result<(Child, Output)> {
    let (program, arguments) = invocation.command.split_first().ok_or(io::ErrorKind::NotFound)?;
    let (input_reader, mut input_writer) = io::pipe()?;
    input_writer.write_all(invocation.input.text.as_bytes())?;
    drop(input_writer);
    let (output_reader, output_writer) = io::pipe()?;
    rustix::io::ioctl_fionbio(&output_reader, true)?;
    let mut command = Command::new(program);
    // A label that the node lacks must not be filled in from the server's own environment.
    for (name, _) in
        env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with(environment::PREFIX))
    {
        command.env_remove(name);
    }
    let child = command
        .args(arguments)
        .envs(invocation.variables.iter().cloned())
        .env(MARKER, &invocation.marker)
        .stdin(input_reader)
        .stdout(output_writer.try_clone()?)
        .stderr(output_writer)
        .process_group(0)
        .spawn()?;
    Ok((child, Output { pipe: output_reader, end: Vec::new(), total: 0 }))
}

/// Returns why the hook must be cut short, or `None` once it has exited.
fn wait(process: Pid, output: &mut Output, timeout: Duration, must_stop: &AtomicBool) -> Option<String> {
    let began = Instant::now();
    while !has_exited(process) {
        if output.is_flood() {
            return Some(format!("it printed more than {} MiB", MAX_OUTPUT_BYTES >> 20));
        }
        if began.elapsed() >= timeout {
            return Some(format!("it timed out after {}", humantime::format_duration(timeout)));
        }
        if must_stop.load(SeqCst) {
            return Some("the server was stopped".into());
        }
        if !output.read_available() {
            thread::sleep(POLL);
        }
    }
    None
}

fn ask_to_end(group: Pid, output: &mut Output) {
    // An error means that it has just ended.
    let _ = kill_process_group(group, Signal::TERM);
    wait(group, output, TIME_TO_END, &AtomicBool::new(false));
}

fn has_exited(process: Pid) -> bool {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(waitid(WaitId::Pid(process), options), Ok(None))
}

/// The last line of the output usually says what is wrong.
fn failure_of(status: ExitStatus, output: &str) -> Option<String> {
    if status.success() {
        return None;
    }
    let status = status.code().map_or(status.to_string(), |code| format!("exit status {code}"));
    match output.lines().map(str::trim).rfind(|line| !line.is_empty()) {
        Some(last_line) => Some(format!("{status}: {last_line}")),
        None => Some(status),
    }
}

struct Output {
    pipe: PipeReader,
    end: Vec<u8>,
    total: usize,
}

impl Output {
    /// Returns whether there was anything.
    fn read_available(&mut self) -> bool {
        let mut bytes = [0; 64 << 10];
        let count = self.pipe.read(&mut bytes).unwrap_or(0);
        self.total += count;
        self.end.extend(&bytes[..count]);
        self.end.drain(..self.end.len().saturating_sub(BUFFER_BYTES));
        count > 0
    }

    fn is_flood(&self) -> bool {
        self.total > MAX_OUTPUT_BYTES
    }

    fn text(&self, secrets: &Labels) -> String {
        end_of(&scrub(&String::from_utf8_lossy(&self.end), secrets, &[]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run_script(script: &str, timeout: Duration) -> HookOutcome {
        let invocation = Invocation {
            command: ["sh", "-c", script].map(String::from).into(),
            variables: vec![("UNMOOR_NODE_NAME".into(), "$(id); x".into())],
            input: Input {
                text: "password=hunter2\n".into(),
                secrets: [("password".into(), "hunter2".into())].into(),
            },
            timeout,
            marker: uuid::Uuid::new_v4().to_string(),
        };
        run(&invocation, &AtomicBool::new(false))
    }

    fn is_alive(id: &str) -> bool {
        std::fs::read_to_string(format!("/proc/{id}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
    }

    #[test]
    fn only_exit_status_0_is_a_success_and_a_secret_is_not_kept() {
        let cases = [
            ("echo \"$UNMOOR_NODE_NAME\"", None, "$(id); x\n"),
            (
                "echo one; cat >&2; exit 3",
                Some("exit status 3: password=[REDACTED]"),
                "one\npassword=[REDACTED]\n",
            ),
            ("kill -9 $$", Some("signal: 9 (SIGKILL)"), ""),
            ("printf '\\377'", None, "\u{fffd}"),
        ];
        for (script, failure, output) in cases {
            let outcome = run_script(script, Duration::from_secs(60));
            assert_eq!((outcome.failure.as_deref(), &*outcome.output), (failure, output), "{script}");
        }
    }

    #[test]
    fn a_flood_is_cut_short_and_only_its_end_is_kept() {
        let outcome = run_script("yes", Duration::from_secs(60));
        assert_eq!(outcome.failure.as_deref(), Some("it printed more than 64 MiB"));
        assert_eq!(outcome.output.len(), OUTPUT_BYTES);
    }

    #[test]
    fn nothing_that_a_hook_has_started_outlives_it() {
        let forks = "sleep 60 & echo $!; setsid sleep 60 & echo $!; env -i sleep 60 & echo $!";
        let hangs = format!("trap '' TERM; {forks}; env -i setsid sleep 60 & echo $!; wait");
        for (script, timeout, failure) in [(forks, 60, None), (&*hangs, 1, Some("it timed out after 1s"))] {
            let outcome = run_script(script, Duration::from_secs(timeout));
            assert_eq!(outcome.failure.as_deref(), failure);
            assert!(outcome.output.lines().count() >= 3, "{outcome:?}");
            assert_eq!(outcome.output.lines().find(|id| is_alive(id)), None, "{script}");
        }
    }
}
