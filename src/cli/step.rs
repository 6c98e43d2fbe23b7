//! The operator's command for an empty node, such as a reboot.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    process::Stdio,
    time::{Duration, Instant},
};

use clap::Args;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};

use super::output::span;
use crate::{
    api::{NodeDrain, Step},
    hooks::environment::NodeFacts,
};

/// How much of a step's output is shown at a time.
const OUTPUT_BYTES: usize = 64 << 10;

#[derive(Args)]
pub struct StepArgs {
    /// The step to run with `sh -c` after each node drains; the node then returns to service. Sets UNMOOR_NODE_ID, _NAME,
    /// _DATACENTER, _CLASS and _META_KEY. A failure pauses the fleet drain
    #[arg(long, value_name = "COMMAND")]
    pub exec: Option<String>,
    /// Kill the --exec command after this long, and treat it as failed
    #[arg(long, value_name = "TIME", default_value = "1h", requires = "exec")]
    exec_timeout: humantime::Duration,
}

impl StepArgs {
    /// An empty command, as from a variable that is not set, would put every node back untouched.
    pub fn is_given(&self) -> anyhow::Result<bool> {
        anyhow::ensure!(
            self.exec.as_ref().is_none_or(|command| !command.trim().is_empty()),
            "--exec is empty; give a command"
        );
        Ok(self.exec.is_some())
    }
}

/// A running step. The process has its own group and writes to a file, so that neither Ctrl-C nor our exit cuts a reboot short.
pub struct StepProcess {
    child: Child,
    output: File,
    shown: u64,
    began: Instant,
    timeout: Duration,
}

impl StepProcess {
    pub fn start(args: &StepArgs, fleet_drain: &str, node: &NodeDrain) -> io::Result<Self> {
        let NodeDrain { id, name, datacenter, class, meta, .. } = node;
        let output = tempfile::tempfile()?;
        let child = Command::new("sh")
            .arg("-c")
            .args(&args.exec)
            .envs(NodeFacts { id, name, datacenter, class, meta }.variables())
            .env("UNMOOR_FLEET_DRAIN", fleet_drain)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output.try_clone()?)
            .process_group(0)
            .spawn()?;
        Ok(Self { child, output, shown: 0, began: Instant::now(), timeout: *args.exec_timeout })
    }

    /// `None` while the step runs. Kills a step that has timed out.
    pub fn result(&mut self) -> Option<Step> {
        match self.child.try_wait() {
            Ok(Some(status)) if status.success() => Some(Step::Done),
            Ok(Some(status)) => Some(Step::Failed(format!("its step failed ({status})"))),
            Ok(None) if self.began.elapsed() < self.timeout => None,
            _ => {
                if let Some(group) = self.child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
                    // An error means that the step has just ended.
                    let _ = kill_process_group(group, Signal::KILL);
                }
                Some(Step::Failed(format!("its step was killed after {}", span(self.began.elapsed()))))
            }
        }
    }

    /// The complete lines written since the last call.
    pub fn new_output(&mut self) -> String {
        let mut bytes = self.unshown_bytes();
        if bytes.len() < OUTPUT_BYTES {
            let complete = bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
            bytes.truncate(complete);
        }
        self.shown += bytes.len() as u64;
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The tail of the output that has not been shown, once the step has ended.
    pub fn final_output(mut self) -> String {
        if let Ok(file) = self.output.metadata() {
            self.shown = self.shown.max(file.len().saturating_sub(OUTPUT_BYTES as u64));
        }
        String::from_utf8_lossy(&self.unshown_bytes()).into_owned()
    }

    fn unshown_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; OUTPUT_BYTES];
        let read = self.output.read_at(&mut bytes, self.shown).unwrap_or(0);
        bytes.truncate(read);
        bytes
    }
}
