//! The ports to whatever runs hooks and sends notifications.

use std::{pin::Pin, sync::Arc, time::Duration};

use unmoor_state::{
    maintenance::{Hook, WebhookUrl},
    model::{FleetDrainId, HistoryEntry, HookOutcome, HookPurpose, Name, Profile},
};

#[derive(Clone, Debug)]
pub struct HookCall {
    pub purpose: HookPurpose,
    pub name: Name,
    pub hook: Arc<Hook>,
    /// The ID by which people and the host know the node.
    pub node_id: String,
    pub node: Arc<Profile>,
    pub fleet_drain: Option<FleetDrainId>,
    /// Tells this run from any other.
    pub run: u64,
}

impl HookCall {
    pub fn timeout(&self) -> Duration {
        self.hook.timeout_as(self.purpose)
    }
}

pub type PendingHook = Pin<Box<dyn Future<Output = HookOutcome>>>;

/// A call must not block or panic, and must end at its time-out.
pub trait Hooks: Send + Sync {
    fn run(&self, call: HookCall) -> PendingHook;

    /// The outcome of a step that this process began under an earlier set of actors, or in an earlier term.
    fn rejoin(&self, _run: u64) -> Option<PendingHook> {
        None
    }
}

/// An error is stored and shown, so it must not hold the URL.
pub type PendingNotification = Pin<Box<dyn Future<Output = Result<(), String>>>>;

/// A call must not block or panic, and must end by itself.
pub trait Notifier: Send + Sync {
    fn send(&self, url: &WebhookUrl, entries: &[Arc<HistoryEntry>]) -> PendingNotification;
}
