//! Runs hooks and sends notifications: store the start, call the port, and store the outcome.

mod dispatcher;
mod ports;

pub use dispatcher::HookDispatcher;
pub(crate) use dispatcher::HookTask;
pub use ports::{HookCall, Hooks, Notifier, PendingHook, PendingNotification};
