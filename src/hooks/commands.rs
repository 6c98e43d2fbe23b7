//! Hooks that are programs. Each runs on a thread of its own, which goes on if this server loses the lead: a reboot is
//! not cut short, and its outcome is still here if the lead comes back.

use std::{
    collections::VecDeque,
    env, fs,
    io::{BufRead, BufReader, Read},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use tokio::{sync::watch, time::timeout};
use unmoor_actors::{HookCall, Hooks, PendingHook};
use unmoor_state::{
    maintenance::{Hook, InputValue},
    model::{HookOutcome, HookPurpose},
};

use super::{
    environment::NodeFacts,
    input::{Input, read_secret},
    process::{self, Invocation},
};
use crate::text::names_a_secret;

const REMEMBERED_STEPS: usize = 256;
/// A thread that is this far past its hook's time-out hangs itself, as on a dead disk.
const TIME_TO_END: Duration = Duration::from_secs(10);
/// A shorter value is too likely to be an ordinary word of the output.
const SHORTEST_SECRET_VARIABLE: usize = 8;

type Outcome = watch::Receiver<Option<HookOutcome>>;

#[derive(Clone)]
struct Run {
    id: u64,
    purpose: HookPurpose,
    timeout: Duration,
    outcome: Outcome,
}

#[derive(Default)]
pub struct CommandHooks {
    /// Those under way, and the latest steps that have ended. Oldest first.
    runs: Mutex<VecDeque<Run>>,
    must_stop: Arc<AtomicBool>,
}

impl CommandHooks {
    /// Ends the hooks that are running, since nothing would enforce their time-outs. It blocks for a moment.
    pub fn stop(&self) {
        self.must_stop.store(true, SeqCst);
        let began = Instant::now();
        while self.runs().iter().any(|run| !run.has_ended()) && began.elapsed() < TIME_TO_END {
            thread::sleep(Duration::from_millis(10));
        }
    }

    fn runs(&self) -> MutexGuard<'_, VecDeque<Run>> {
        self.runs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn remember(&self, new: Run) {
        let mut runs = self.runs();
        runs.retain(|run| run.purpose == HookPurpose::Step || !run.has_ended());
        if runs.len() >= REMEMBERED_STEPS
            && let Some(oldest) = runs.iter().position(Run::has_ended)
        {
            runs.remove(oldest);
        }
        runs.push_back(new);
    }
}

impl Run {
    fn has_ended(&self) -> bool {
        self.outcome.borrow().is_some()
    }

    fn pending(mut self) -> BoxFuture<'static, HookOutcome> {
        Box::pin(async move {
            match timeout(self.timeout + TIME_TO_END, self.outcome.wait_for(Option::is_some)).await {
                Ok(Ok(outcome)) => outcome.clone().unwrap_or_default(),
                _ => HookOutcome::failed(
                    "its outcome is unknown, since the thread that runs it does not answer",
                ),
            }
        })
    }
}

impl CommandHooks {
    /// As [`Hooks::run`], for a caller on any thread.
    pub fn start(&self, call: HookCall) -> BoxFuture<'static, HookOutcome> {
        let (sender, outcome) = watch::channel(None);
        let run = Run { id: call.run, purpose: call.purpose, timeout: call.timeout(), outcome };
        let must_stop = self.must_stop.clone();
        let run_to_the_end = move || {
            let outcome = match invocation(&call) {
                Ok(_) if must_stop.load(SeqCst) => {
                    HookOutcome::failed("it was not started, since the server is stopping")
                }
                Ok(invocation) => process::run(&invocation, &must_stop),
                Err(why) => HookOutcome::failed(format!("it was not started, since {why}")),
            };
            sender.send_replace(Some(outcome));
        };
        if let Err(error) = thread::Builder::new().name("unmoor-hook".into()).spawn(run_to_the_end) {
            return Box::pin(async move { HookOutcome::failed(format!("cannot start a thread: {error}")) });
        }
        self.remember(run.clone());
        run.pending()
    }
}

impl Hooks for CommandHooks {
    fn run(&self, call: HookCall) -> PendingHook {
        self.start(call)
    }

    fn rejoin(&self, id: u64) -> Option<PendingHook> {
        Some(self.runs().iter().find(|run| run.id == id)?.clone().pending())
    }
}

fn invocation(call: &HookCall) -> Result<Invocation, String> {
    let node = &call.node;
    let facts = NodeFacts {
        id: &call.node_id,
        name: node.shown_name(),
        datacenter: &node.datacenter,
        class: &node.class,
        meta: &node.meta,
    };
    let mut variables = facts.variables();
    variables.push(("UNMOOR_HOOK_PURPOSE".into(), call.purpose.spelling().into()));
    variables.extend(call.fleet_drain.map(|id| ("UNMOOR_FLEET_DRAIN".into(), id.to_string())));
    let mut input = Input::of(call)?;
    input.secrets.extend(secret_variables());
    // A repeat has the marker of the run that it repeats, which a killed server may have left behind.
    let scope = call.fleet_drain.map_or(call.run.to_string(), |id| id.to_string());
    let marker = format!("{}/{scope}/{}", call.purpose.spelling(), call.node_id.escape_default());
    Ok(Invocation { command: call.hook.command.0.clone(), variables, input, timeout: call.timeout(), marker })
}

/// A hook inherits the server's environment, with such values as `NOMAD_TOKEN`.
fn secret_variables() -> impl Iterator<Item = (String, String)> {
    let variables =
        env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    variables.filter(|(name, value)| names_a_secret(name) && value.len() >= SHORTEST_SECRET_VARIABLE)
}

/// Whether the program and the files are there now.
pub(super) fn check(hook: &Hook) -> Result<(), String> {
    let program = hook.command.0.first().map_or("", String::as_str);
    let candidates: Vec<PathBuf> = if Path::new(program).is_absolute() {
        vec![program.into()]
    } else {
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).map(|dir| dir.join(program)).collect()
    };
    let Some(found) = candidates.iter().find(|path| is_executable(path)) else {
        let name = program.split_whitespace().next().unwrap_or_default();
        let next_step = if name == program {
            "install it, make it executable, or give its full path"
        } else {
            "give the program and each argument as separate items of `command`"
        };
        let more = if name == program { "" } else { " …" };
        return Err(format!("there is no executable program \"{name}{more}\"; {next_step}"));
    };
    if is_script_with_crlf(found) {
        return Err(format!(
            "{} has Windows line ends (CRLF), so its interpreter is not found; save it with LF",
            found.display()
        ));
    }
    for value in hook.input.values() {
        if let InputValue::File(path) = value {
            read_secret(path)?;
        }
    }
    Ok(())
}

/// A file that cannot be read may still be executed.
fn is_script_with_crlf(path: &Path) -> bool {
    const LONGEST_FIRST_LINE: u64 = 256;
    let Ok(file) = fs::File::open(path) else { return false };
    let mut first_line = Vec::new();
    let is_read = BufReader::new(file.take(LONGEST_FIRST_LINE)).read_until(b'\n', &mut first_line).is_ok();
    is_read && first_line.starts_with(b"#!") && first_line.ends_with(b"\r\n")
}

fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    use super::*;

    #[test]
    fn a_script_with_windows_line_ends_is_refused_before_any_drain() {
        let dir = tempfile::tempdir().unwrap();
        let script = dir.path().join("reboot");
        let config: Config = format!("[hooks.reboot]\ncommand = [{script:?}]").parse().unwrap();
        let check_with = |text: &str| {
            fs::write(&script, text).unwrap();
            fs::set_permissions(&script, fs::Permissions::from_mode(0o755)).unwrap();
            check(&config.settings.maintenance.hooks["reboot"])
        };
        assert!(check_with("#!/bin/sh\r\ntrue\r\n").unwrap_err().contains("CRLF"));
        assert_eq!(check_with("#!/bin/sh\ntrue\n"), Ok(()));
    }
}
