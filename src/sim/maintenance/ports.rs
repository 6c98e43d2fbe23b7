//! Carries what the server does to the simulated world. One queue keeps commits, hooks and messages in their order.

use std::{rc::Rc, sync::Arc};

use tokio::sync::{mpsc, oneshot};
use unmoor_actors::{HookCall, Hooks, Notifier, PendingHook, PendingNotification};
use unmoor_state::{
    maintenance::WebhookUrl,
    model::{HistoryEntry, HookOutcome, Key, Record},
};

use super::{hooks, journal};
use crate::sim::world::World;

pub enum Signal {
    Stored(Vec<(Key, Option<Record>)>),
    Hook(HookCall, oneshot::Sender<HookOutcome>),
    /// The sequence numbers of the entries in a message to the webhook.
    Message(Vec<u64>, oneshot::Sender<Result<(), String>>),
}

#[derive(Clone)]
pub struct Ports(mpsc::UnboundedSender<Signal>);

impl Ports {
    pub fn open() -> (Self, mpsc::UnboundedReceiver<Signal>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), receiver)
    }

    /// The disk has stored a commit.
    pub fn note_commit(&self, writes: &[(Key, Option<Record>)]) {
        let is_public = |key: &Key| matches!(key, Key::History(_) | Key::Node(_));
        let public: Vec<_> = writes.iter().filter(|(key, _)| is_public(key)).cloned().collect();
        if !public.is_empty() {
            self.signal(Signal::Stored(public));
        }
    }

    fn signal(&self, signal: Signal) {
        // Nobody listens once the run is over.
        let _ = self.0.send(signal);
    }
}

impl Hooks for Ports {
    fn run(&self, call: HookCall) -> PendingHook {
        let (reply, outcome) = oneshot::channel();
        self.signal(Signal::Hook(call, reply));
        Box::pin(async { outcome.await.unwrap_or_else(|_| HookOutcome::failed("no such machine")) })
    }
}

impl Notifier for Ports {
    fn send(&self, _: &WebhookUrl, entries: &[Arc<HistoryEntry>]) -> PendingNotification {
        let (reply, outcome) = oneshot::channel();
        self.signal(Signal::Message(entries.iter().map(|entry| entry.sequence).collect(), reply));
        Box::pin(async { outcome.await.unwrap_or_else(|_| Err("the run is over".into())) })
    }
}

pub async fn serve(world: Rc<World>, mut signals: mpsc::UnboundedReceiver<Signal>) {
    while let Some(signal) = signals.recv().await {
        match signal {
            Signal::Stored(writes) => journal::read_commit(&world, &writes),
            Signal::Hook(call, reply) => hooks::start(&world, &call, reply),
            Signal::Message(entries, reply) => {
                world.spawn_episode(|world| hooks::receive_message(world, entries, reply));
            }
        }
    }
}
