//! Checks the hooks, gates and windows that a request or a rule names against the server's configuration.

use std::collections::BTreeMap;

use unmoor_state::{
    maintenance::{Hook, MaintenancePolicy},
    model::{FleetOptions, Name},
};

use crate::text::{clipped, nearest};

pub(crate) fn check_hook<'p>(name: &str, policy: &'p MaintenancePolicy) -> Result<&'p Hook, String> {
    Ok(find("hook", name, &policy.hooks)?)
}

pub(crate) fn check_window(name: &str, policy: &MaintenancePolicy) -> Result<(), String> {
    find("window", name, &policy.windows).map(drop)
}

/// A gate is run for a node that is still in service, so it must not be a hook that is known to take machines down.
pub(crate) fn check_gate(options: &FleetOptions, policy: &MaintenancePolicy) -> Result<(), String> {
    let Some(gate) = &options.gate else { return Ok(()) };
    check_hook(gate, policy)?;
    let refuse = |role: &str| {
        Err(format!(
            "hook {gate} is {role}, and as a gate it would be run for nodes that still have their work"
        ))
    };
    if policy.fencing.as_ref().is_some_and(|fencing| fencing.hook == *gate) {
        return refuse("the fencing hook");
    }
    let mut steps = policy.rules.values().map(|rule| &rule.options).chain([options]);
    if steps.any(|options| options.hook.as_ref() == Some(gate)) {
        return refuse("a step");
    }
    Ok(())
}

fn find<'t, T>(kind: &str, name: &str, tables: &'t BTreeMap<Name, T>) -> Result<&'t T, String> {
    tables.get(name).ok_or_else(|| {
        let next_step = match nearest(name, tables.keys().map(|name| &**name)) {
            Some(nearest) => format!("did you mean `{nearest}`?"),
            None => format!("define it there, as [{kind}s.NAME]"),
        };
        format!("there is no {kind} {:?} in the server's configuration; {next_step}", clipped(name, 128))
    })
}
