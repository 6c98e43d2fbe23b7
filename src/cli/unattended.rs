//! The flags of `unmoor drain` for a fleet drain that the server runs by itself.

use clap::Args;

use crate::api::Drain;

#[derive(Args)]
#[command(next_help_heading = "Unattended fleet drains")]
pub struct UnattendedArgs {
    /// Have the server run its [hooks.NAME] for each empty node; the node then returns to service. A failure pauses the
    /// fleet drain
    #[arg(long, value_name = "NAME", conflicts_with_all = ["exec", "cancel"])]
    hook: Option<String>,
    /// Begin each node only after the server's [hooks.NAME] has succeeded
    #[arg(long, value_name = "NAME", conflicts_with = "cancel")]
    gate: Option<String>,
    /// Begin nodes only while the server's [windows.NAME] is open
    #[arg(long, value_name = "NAME", conflicts_with = "cancel")]
    window: Option<String>,
    /// Finish all nodes with one value of this key, such as meta.rack, before the next. --max-nodes applies within each
    #[arg(long, value_name = "KEY", conflicts_with = "cancel")]
    by: Option<String>,
    /// Wait this long after a node is back, before the next takes its place
    #[arg(long, value_name = "TIME", conflicts_with = "cancel")]
    soak: Option<humantime::Duration>,
    /// Count a node as back only once it reports a new boot, so that its hook may return at once
    #[arg(long, conflicts_with = "cancel")]
    expect_reboot: bool,
    /// In a dry run, the time from the start of a node's hook until the node is back [default: 5m]
    #[arg(long, value_name = "TIME", requires = "dry_run")]
    step_time: Option<humantime::Duration>,
}

impl UnattendedArgs {
    pub fn add_to(&self, drain: Drain) -> Drain {
        Drain {
            hook: self.hook.clone(),
            gate: self.gate.clone(),
            window: self.window.clone(),
            by: self.by.clone(),
            soak: self.soak.map(Into::into).unwrap_or_default(),
            expect_reboot: self.expect_reboot,
            step_time: self.step_time.map(Into::into),
            ..drain
        }
    }
}
