//! The hooks of an attached server. They belong to its process, and so outlast each of its engines.
//!
//! The fencing hook succeeds only once the fence is on record in Nomad, for a node whose status is the same after the
//! hook as before it.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use tokio::runtime::Handle;
use unmoor_actors::{HookCall, Hooks, PendingHook};
use unmoor_state::model::{HookOutcome, HookPurpose};

use super::{api::Nomad, fence, seen};
use crate::{api::Error, hooks::CommandHooks};

type PendingFence = Shared<BoxFuture<'static, HookOutcome>>;

pub struct NomadHooks {
    nomad: Nomad,
    commands: Arc<CommandHooks>,
    /// A fence runs there, since an engine's own threads end with its lead.
    runtime: Handle,
    /// By node. An engine that asks for a fence that is under way waits for that one.
    fences: Arc<Mutex<HashMap<String, PendingFence>>>,
}

impl NomadHooks {
    /// Call this within the process's runtime.
    pub fn new(nomad: Nomad) -> Self {
        Self { nomad, commands: Arc::default(), runtime: Handle::current(), fences: Arc::default() }
    }

    /// Ends the hooks that are running.
    pub async fn stop(&self) {
        let commands = self.commands.clone();
        // This fails only if the runtime is shutting down.
        let _ = tokio::task::spawn_blocking(move || commands.stop()).await;
    }

    fn start_fence(&self, call: HookCall) -> PendingFence {
        let nomad = self.nomad.clone();
        let commands = self.commands.clone();
        let fences = self.fences.clone();
        let task = self.runtime.spawn(async move {
            let node = call.node_id.clone();
            let outcome = run_fence(&nomad, &commands, call).await;
            fences.lock().unwrap_or_else(PoisonError::into_inner).remove(&node);
            outcome.unwrap_or_else(|error| HookOutcome::failed(format!("it was not started: {error}")))
        });
        task.map(|ended| ended.unwrap_or_else(|error| HookOutcome::failed(error.to_string())))
            .boxed()
            .shared()
    }
}

impl Hooks for NomadHooks {
    fn run(&self, call: HookCall) -> PendingHook {
        if call.purpose != HookPurpose::Fence {
            return self.commands.run(call);
        }
        let mut fences = self.fences.lock().unwrap_or_else(PoisonError::into_inner);
        Box::pin(fences.entry(call.node_id.clone()).or_insert_with(|| self.start_fence(call)).clone())
    }

    fn rejoin(&self, run: u64) -> Option<PendingHook> {
        self.commands.rejoin(run)
    }
}

/// An error means that the hook has not run.
async fn run_fence(nomad: &Nomad, commands: &CommandHooks, call: HookCall) -> Result<HookOutcome, Error> {
    let id = call.node_id.clone();
    let reason = format!("hook {} has powered it off", call.name);
    // The engine's own picture may be a moment old.
    let before = fence::read_node(nomad, &id).await?;
    if before.as_ref().is_some_and(|node| !node.is_silent()) {
        return Ok(HookOutcome::failed("it was not started, since the node is back"));
    }
    if fence::is_on_record(nomad, &id, before.as_ref()).await? {
        return Ok(HookOutcome { failure: None, output: "Not run: the machine is on record as off.".into() });
    }
    let outcome = commands.start(call).await;
    if outcome.failure.is_some() {
        return Ok(outcome);
    }
    let failure = match record_if_still_silent(nomad, &id, before.as_ref(), &reason).await {
        Ok(true) => None,
        Ok(false) => Some("it succeeded, but the node's status changed while it ran".into()),
        Err(error) => Some(format!("it succeeded, but that could not be recorded: {error}")),
    };
    Ok(HookOutcome { failure, ..outcome })
}

async fn record_if_still_silent(
    nomad: &Nomad,
    id: &str,
    before: Option<&seen::Node>,
    reason: &str,
) -> Result<bool, Error> {
    let after = fence::read_node(nomad, id).await?;
    if !has_stayed_silent(before, after.as_ref()) {
        return Ok(false);
    }
    // The machine is off whatever the token may do. A missing right shows when the claims are to be freed.
    fence::record(nomad, id, after.as_ref(), reason, |_| Ok(())).await?;
    Ok(true)
}

/// `None` is a node that has been purged.
fn has_stayed_silent(before: Option<&seen::Node>, after: Option<&seen::Node>) -> bool {
    match (before, after) {
        (Some(before), Some(after)) => after.is_still_in(before.silence()),
        (None, None) => true,
        (Some(_), None) | (None, Some(_)) => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_a_missed_heartbeat_may_move_the_time_of_a_silence() {
        let node = |at: i64, index: u64| {
            let missed = json!({ "Message": "Node heartbeat missed", "CreateIndex": 20 });
            let node = json!({
                "Status": "disconnected",
                "StatusUpdatedAt": at,
                "LastMissedHeartbeatIndex": 10,
                "ModifyIndex": index,
                "Events": [missed],
            });
            from_value(node).unwrap()
        };
        assert!(has_stayed_silent(Some(&node(7, 10)), Some(&node(9, 20))));
        assert!(!has_stayed_silent(Some(&node(7, 10)), Some(&node(9, 21))), "it has registered again");
    }

    #[test]
    fn any_change_of_status_during_the_hook_voids_its_fence() {
        let node = |(status, at): (&str, i64)| {
            from_value(json!({ "Status": status, "StatusUpdatedAt": at })).unwrap()
        };
        let cases = [
            (Some(("down", 7)), Some(("down", 7)), true),
            (Some(("disconnected", 7)), Some(("disconnected", 7)), true),
            (Some(("down", 7)), Some(("down", 9)), false),
            (Some(("down", 7)), Some(("initializing", 7)), false),
            (Some(("down", 7)), None, false),
            (None, Some(("down", 7)), false),
            (None, None, true),
        ];
        for case @ (before, after, expected) in cases {
            assert_eq!(
                has_stayed_silent(before.map(node).as_ref(), after.map(node).as_ref()),
                expected,
                "{case:?}"
            );
        }
    }
}
