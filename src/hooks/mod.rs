//! What carries out hooks and notifications: the host's own functions, programs, and the webhook.

#[cfg(feature = "cli")]
mod commands;
#[cfg(feature = "cli")]
pub mod environment;
mod host_hooks;
#[cfg(feature = "cli")]
mod input;
#[cfg(feature = "cli")]
mod process;
#[cfg(feature = "cli")]
mod process_tree;
#[cfg(feature = "cli")]
pub mod webhook;

use std::{collections::BTreeMap, sync::Arc};

#[cfg(feature = "cli")]
pub use commands::CommandHooks;
pub use host_hooks::HostHook;
use unmoor_actors::{EngineContext, HookCall, Hooks, PendingHook};
use unmoor_state::{maintenance::MaintenancePolicy, model::HookOutcome};

use crate::api::{Error, Execution};

/// How much of the end of a hook's output is kept.
const OUTPUT_BYTES: usize = 4096;

fn end_of(output: &str) -> String {
    output[output.ceil_char_boundary(output.len().saturating_sub(OUTPUT_BYTES))..].into()
}

/// All that one engine runs hooks and sends notifications with. Every term uses the same.
#[derive(Clone)]
pub struct HookPorts {
    pub host_hooks: BTreeMap<String, HostHook>,
    pub execution: Execution,
    /// Runs the hooks that have a `command`.
    pub commands: Option<Arc<dyn Hooks>>,
    #[cfg(feature = "cli")]
    pub reword: webhook::Reword,
}

impl Default for HookPorts {
    fn default() -> Self {
        Self {
            host_hooks: BTreeMap::new(),
            execution: Execution::Inline,
            commands: None,
            #[cfg(feature = "cli")]
            reword: Arc::new(|entry| entry),
        }
    }
}

impl HookPorts {
    pub fn connect(&self, context: &Arc<EngineContext>) {
        context.hooks.set_hooks(Arc::new(self.clone()));
        #[cfg(feature = "cli")]
        context.hooks.set_notifier(Arc::new(webhook::Webhook::new(context, self.reword.clone())));
    }

    /// The names of the hooks that the host supplies.
    pub fn supplied(&self) -> Vec<String> {
        self.host_hooks.keys().cloned().collect()
    }
}

impl Hooks for HookPorts {
    fn run(&self, call: HookCall) -> PendingHook {
        if let Some(hook) = self.host_hooks.get(&*call.name) {
            return hook.run(&call, &self.execution);
        }
        match &self.commands {
            Some(commands) => commands.run(call),
            None => Box::pin(async { HookOutcome::failed("this engine runs no programs") }),
        }
    }

    fn rejoin(&self, run: u64) -> Option<PendingHook> {
        self.commands.as_ref()?.rejoin(run)
    }
}

/// Refuses a hook or a webhook that could not work on this machine. `supplied` names the host's own hooks.
pub fn check(policy: &MaintenancePolicy, supplied: &[String]) -> Result<(), Error> {
    if policy.is_run_elsewhere {
        return Ok(());
    }
    if let Some(name) = supplied.iter().find(|name| !policy.hooks.contains_key(name.as_str())) {
        return Err(Error::invalid(format!(
            "`Builder::hook` was given {name:?}, which the configuration lacks; add the table [hooks.{name}], which may be empty"
        )));
    }
    for (name, hook) in &policy.hooks {
        let is_supplied = supplied.iter().any(|supplied| **supplied == **name);
        let checked = match (is_supplied, hook.command.0.is_empty()) {
            (true, true) => Ok(()),
            (true, false) => {
                Err("it has a `command`, and was also given to `Builder::hook`; keep one of them".into())
            }
            (false, true) => {
                Err("it has no `command`; give it one, or in an embedded engine use `Builder::hook`".into())
            }
            #[cfg(feature = "cli")]
            (false, false) => commands::check(hook),
            #[cfg(not(feature = "cli"))]
            (false, false) => {
                Err(String::from("a `command` needs the feature `cli`; turn that on, or use `Builder::hook`"))
            }
        };
        checked.map_err(|why| Error::invalid(format!("[hooks.{name}] cannot be run: {why}")))?;
    }
    let checked = match &policy.notify {
        None => Ok(()),
        #[cfg(feature = "cli")]
        Some(notify) => webhook::read_url(&notify.url).map(drop),
        #[cfg(not(feature = "cli"))]
        Some(_) => Err(String::from("it needs the feature `cli`; turn that on, or read `Engine::history`")),
    };
    checked.map_err(|why| Error::invalid(format!("[notify] cannot be used: {why}")))
}
