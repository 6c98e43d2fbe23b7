//! Calls to the host, in attached mode: wait for the rate limiter, pass the guard, call, and note the answer.

use std::{pin::Pin, sync::Arc, time::Duration};

use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};
use unmoor_state::{
    attached::{CallResult, HostCommand, IntentRules},
    model::{HostAnswer, HostCallKind, Intent, IntentId, IntentKey},
};

use crate::{
    settings::SharedSettings,
    store::{ClusterClock, Store, SubmitError},
    time::RateLimiter,
};

/// The port to the system that owns placement. A call must not block, or panic; it is dropped at its time-out.
pub trait Host: Send + Sync {
    fn call(
        &self,
        kind: HostCallKind,
        intent: &Arc<Intent>,
        term: u64,
    ) -> Pin<Box<dyn Future<Output = CallResult>>>;

    /// The intents whose calls hold a thread, each as it was when its call began.
    fn running_calls(&self) -> Vec<Arc<Intent>>;
}

/// A call that does not block has ended well within this time of its time-out.
const TIME_TO_END: Duration = Duration::from_secs(1);

pub struct HostDispatcher {
    store: Store,
    clock: ClusterClock,
    settings: SharedSettings,
    term: u64,
    host: parking_lot::Mutex<Option<Arc<dyn Host>>>,
    /// Its lock is fair, so calls go out in the order in which they became due.
    limiter: Mutex<Option<RateLimiter>>,
}

impl HostDispatcher {
    pub(crate) fn new(store: Store, clock: ClusterClock, settings: SharedSettings, term: u64) -> Self {
        Self { store, clock, settings, term, host: Default::default(), limiter: Mutex::default() }
    }

    pub fn set_host(&self, host: Arc<dyn Host>) {
        *self.host.lock() = Some(host);
    }

    /// Lets go of the host when the engine stops. The host may hold the engine, and then neither would ever be freed.
    pub fn release_host(&self) {
        let host = self.host.lock().take();
        drop(host);
    }

    /// The intents whose calls still block a thread after their time-out, the oldest call first.
    pub fn blocked_calls(&self) -> Vec<Arc<Intent>> {
        let Some(host) = self.host.lock().clone() else { return Vec::new() };
        let now = self.clock.now();
        let expiry = |intent: &Arc<Intent>| intent.progress.in_flight.map(|call| call.expires);
        let mut calls = host.running_calls();
        calls.retain(|intent| expiry(intent).is_some_and(|at| at + TIME_TO_END <= now));
        calls.sort_by_key(expiry);
        calls
    }

    pub fn rules(&self) -> IntentRules {
        let settings = self.settings.load();
        settings.intent_rules(settings.claim_rules(&self.store.snapshot(), ""))
    }

    /// Makes the call that is due for the intent. It is refused if none is due any more.
    pub(crate) async fn run_due_call(&self, key: &IntentKey, id: IntentId) -> Result<(), SubmitError> {
        let host =
            self.host.lock().clone().ok_or_else(|| SubmitError::Unavailable("no host is attached".into()))?;
        self.wait_for_turn().await;
        let rules = self.rules();
        self.store.submit(HostCommand::BeginCall { key: key.clone(), id, rules }).await?;
        let Some(sent) = self.store.snapshot().intent(key).filter(|intent| intent.id == id).cloned() else {
            return Ok(());
        };
        let Some(call) = sent.progress.in_flight else { return Ok(()) };
        let time_left = call.expires.since(self.clock.now());
        let mut result = CallResult::Answered(HostAnswer::TimedOut);
        // After a freeze of this process, another engine may lead by now.
        if !time_left.is_zero()
            && let Ok(answered) = timeout(time_left, host.call(call.kind, &sent, self.term)).await
        {
            result = answered;
        }
        log_result(&sent, &result);
        self.store.submit(HostCommand::EndCall { sent, result: Box::new(result), rules }).await.map(drop)
    }

    async fn wait_for_turn(&self) {
        let mut limiter = self.limiter.lock().await;
        loop {
            let rate = self.settings.load().attach.calls_per_second;
            let period = Duration::from_secs(1) / rate.get();
            let limiter = limiter.get_or_insert_with(|| RateLimiter::new(period, rate));
            limiter.set_rate(period, rate);
            match limiter.admit() {
                Ok(()) => return,
                Err(wait) => sleep(wait).await,
            }
        }
    }
}

/// An answer that repeats the last one is not worth another line.
fn log_result(sent: &Intent, result: &CallResult) {
    let CallResult::Answered(answer) = result else { return };
    if sent.progress.answer.as_ref() == Some(answer) {
        return;
    }
    let node = &*sent.node_name;
    if matches!(answer, HostAnswer::Accepted | HostAnswer::NotYet { .. }) {
        tracing::info!(node, id = %sent.id, action = ?sent.kind, ?answer, "the host has answered");
    } else {
        tracing::warn!(node, id = %sent.id, action = ?sent.kind, ?answer, "a call to the host has not worked");
    }
}
