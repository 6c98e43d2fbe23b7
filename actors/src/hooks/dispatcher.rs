//! Carries out one [`HookTask`]. A task holds only keys, and decides again on the latest state.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::sleep};
use unmoor_state::{
    maintenance::{
        Admission, FenceRules, MaintenanceCommand, MaintenancePolicy, NotifyDecision, decide_admission,
        decide_notification, node_to_admit, step_hook,
    },
    model::{FleetDrainId, HookOutcome, HookPurpose, IdSource, IntentId, Name, NodeId, Timestamp},
};

use super::ports::{HookCall, Hooks, Notifier};
use crate::{
    settings::SharedSettings,
    store::{ClusterClock, Store, SubmitError},
};

/// Further steps and gates wait. Fences have their own limit, and wait for neither.
const MAX_RUNNING_STEPS: usize = 128;
const MAX_RUNNING_GATES: usize = 32;
/// After a longer freeze between storing a start and running the hook, another server may lead by now.
const START_WITHIN: Duration = Duration::from_secs(10);
const STORE_RETRY: Duration = Duration::from_secs(1);
/// Slack takes about one message a second.
const PAUSE_BETWEEN_MESSAGES: Duration = Duration::from_secs(1);
const MAX_FAILURE_BYTES: usize = 512;

/// At most one of each runs at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum HookTask {
    Gate(FleetDrainId),
    Step(FleetDrainId, NodeId),
    Fence(NodeId),
    Notify,
}

pub struct HookDispatcher {
    store: Store,
    clock: ClusterClock,
    settings: SharedSettings,
    ids: Arc<Mutex<IdSource>>,
    leader_since: Timestamp,
    hooks: Mutex<Option<Arc<dyn Hooks>>>,
    notifier: Mutex<Option<Arc<dyn Notifier>>>,
    step_permits: Semaphore,
    gate_permits: Semaphore,
}

impl HookDispatcher {
    pub(crate) fn new(
        store: Store,
        clock: ClusterClock,
        settings: SharedSettings,
        ids: Arc<Mutex<IdSource>>,
    ) -> Self {
        Self {
            leader_since: clock.now(),
            store,
            clock,
            settings,
            ids,
            hooks: Mutex::default(),
            notifier: Mutex::default(),
            step_permits: Semaphore::new(MAX_RUNNING_STEPS),
            gate_permits: Semaphore::new(MAX_RUNNING_GATES),
        }
    }

    pub fn set_hooks(&self, hooks: Arc<dyn Hooks>) {
        *self.hooks.lock() = Some(hooks);
    }

    pub fn set_notifier(&self, notifier: Arc<dyn Notifier>) {
        *self.notifier.lock() = Some(notifier);
    }

    /// Lets go of the hooks when the engine stops. They may hold the engine, and then neither would ever be freed.
    pub fn release_hooks(&self) {
        let hooks = self.hooks.lock().take();
        drop(hooks);
    }

    pub fn fence_rules(&self) -> FenceRules {
        self.settings.load().fence_rules(&self.store.snapshot(), self.leader_since)
    }

    pub(crate) fn leader_since(&self) -> Timestamp {
        self.leader_since
    }

    fn policy(&self) -> Arc<MaintenancePolicy> {
        self.settings.load().maintenance.clone()
    }

    pub(crate) async fn run(&self, task: HookTask) -> Result<(), SubmitError> {
        match task {
            HookTask::Gate(fleet_drain) => self.run_gate(fleet_drain).await,
            HookTask::Step(fleet_drain, node) => self.run_step(fleet_drain, node).await,
            HookTask::Fence(node) => self.run_fence(node).await,
            HookTask::Notify => self.notify().await,
        }
    }

    async fn run_gate(&self, fleet_drain: FleetDrainId) -> Result<(), SubmitError> {
        let _permit = self.gate_permits.acquire().await;
        let Some((node, gate)) = self.due_gate(fleet_drain) else { return Ok(()) };
        let Some(call) = self.call(HookPurpose::Gate, gate, node, Some(fleet_drain)) else { return Ok(()) };
        let outcome = self.run_hook(call, self.clock.now()).await;
        // Not retried: an old success of a gate says nothing of the present.
        let policy = self.policy();
        self.store.submit(MaintenanceCommand::EndGate { fleet_drain, node, outcome, policy }).await.map(drop)
    }

    fn due_gate(&self, id: FleetDrainId) -> Option<(NodeId, Name)> {
        let state = self.store.snapshot();
        let now = self.clock.now();
        let fleet_drain = state.fleet_drain(id)?;
        let node = node_to_admit(&state, fleet_drain, now)?;
        match decide_admission(&state, fleet_drain, node, &self.policy(), now) {
            Admission::RunGate(gate) => Some((node.id, gate)),
            _ => None,
        }
    }

    async fn run_step(&self, fleet_drain: FleetDrainId, node: NodeId) -> Result<(), SubmitError> {
        let _permit = self.step_permits.acquire().await;
        let Some(record) = self.store.snapshot().fleet_drain(fleet_drain).cloned() else { return Ok(()) };
        let Some((hook, _)) = step_hook(&record, &self.policy()) else { return Ok(()) };
        if let Some(&run) = record.steps.get(&node) {
            return self.recover_step(fleet_drain, node, run).await;
        }
        let Some(call) = self.call(HookPurpose::Step, hook, node, Some(fleet_drain)) else { return Ok(()) };
        let run = call.run;
        let asked_at =
            self.submit_until_answered(MaintenanceCommand::BeginStep { fleet_drain, node, run }).await?;
        let outcome = self.run_hook(call, asked_at).await;
        self.submit_until_answered(MaintenanceCommand::EndStep { fleet_drain, node, run, outcome })
            .await
            .map(drop)
    }

    /// For a step that has begun, and that no task waits for.
    async fn recover_step(
        &self,
        fleet_drain: FleetDrainId,
        node: NodeId,
        run: u64,
    ) -> Result<(), SubmitError> {
        let pending = self.hooks.lock().as_ref().and_then(|hooks| hooks.rejoin(run));
        let command = match pending {
            Some(pending) => {
                MaintenanceCommand::EndStep { fleet_drain, node, run, outcome: storable(pending.await) }
            }
            None => {
                tracing::warn!(%node, %fleet_drain, "the outcome of a hook is unknown");
                MaintenanceCommand::LoseStep { fleet_drain, node, run, policy: self.policy() }
            }
        };
        self.submit_until_answered(command).await.map(drop)
    }

    async fn run_fence(&self, node: NodeId) -> Result<(), SubmitError> {
        let rules = self.fence_rules();
        let Some(fencing) = rules.policy.fencing.clone() else { return Ok(()) };
        let Some(call) = self.call(HookPurpose::Fence, fencing.hook.clone(), node, None) else {
            return Ok(());
        };
        self.store.submit(MaintenanceCommand::BeginFence { node, rules }).await?;
        let Some(began_at) = self.store.snapshot().fence_attempt(node).map(|attempt| attempt.began_at) else {
            return Ok(());
        };
        let outcome = self.run_hook(call, began_at).await;
        // Not retried: while the store is away, the node cannot be heard either. The hook is run again instead.
        self.store.submit(MaintenanceCommand::EndFence { node, began_at, outcome, fencing }).await.map(drop)
    }

    async fn notify(&self) -> Result<(), SubmitError> {
        let Some(notify) = self.policy().notify.clone() else { return Ok(()) };
        let NotifyDecision::Send(entries) = decide_notification(&self.store.snapshot(), self.clock.now())
        else {
            return Ok(());
        };
        let notifier = self.notifier.lock().clone();
        let failure = match notifier {
            Some(notifier) => notifier.send(&notify.url, &entries).await.err().as_deref().map(one_short_line),
            None => Some("this engine cannot send a webhook".into()),
        };
        if let Some(why) = &failure {
            tracing::warn!("the webhook has failed: {why}");
        }
        let through = entries.last().map_or(0, |entry| entry.sequence);
        self.submit_until_answered(MaintenanceCommand::EndNotification { through, failure }).await?;
        sleep(PAUSE_BETWEEN_MESSAGES).await;
        Ok(())
    }

    fn call(
        &self,
        purpose: HookPurpose,
        name: Name,
        node: NodeId,
        fleet_drain: Option<FleetDrainId>,
    ) -> Option<HookCall> {
        let state = self.store.snapshot();
        let profile = state.node(node)?.profile.clone();
        let run: IntentId = self.ids.lock().fresh();
        Some(HookCall {
            purpose,
            hook: self.policy().hooks.get(&name)?.clone(),
            name,
            node_id: if state.is_attached() { profile.name.to_string() } else { node.to_string() },
            node: profile,
            fleet_drain,
            run: run.0.as_u64_pair().1.max(1),
        })
    }

    async fn run_hook(&self, call: HookCall, allowed_at: Timestamp) -> HookOutcome {
        let Some(hooks) = self.hooks.lock().clone() else {
            return HookOutcome::failed("it was not started, since the engine is stopping");
        };
        if self.clock.now().since(allowed_at) > START_WITHIN {
            return HookOutcome::failed("it was not started, since the server had stalled");
        }
        let hook = call.name.clone();
        let node = call.node.shown_name().clone();
        let purpose = call.purpose.spelling();
        tracing::info!(hook = &*hook, node = &*node, purpose, "running a hook");
        let outcome = storable(hooks.run(call).await);
        match &outcome.failure {
            None => tracing::info!(hook = &*hook, node = &*node, purpose, "a hook has succeeded"),
            Some(why) => tracing::warn!(hook = &*hook, node = &*node, purpose, why, "a hook has failed"),
        }
        outcome
    }

    /// For a command that may be repeated. Returns when the attempt that succeeded began.
    async fn submit_until_answered(&self, command: MaintenanceCommand) -> Result<Timestamp, SubmitError> {
        loop {
            let asked_at = self.clock.now();
            match self.store.submit(command.clone()).await {
                Ok(_) => return Ok(asked_at),
                Err(SubmitError::Busy | SubmitError::Unavailable(_)) => sleep(STORE_RETRY).await,
                Err(error) => return Err(error),
            }
        }
    }
}

fn storable(outcome: HookOutcome) -> HookOutcome {
    HookOutcome { failure: outcome.failure.as_deref().map(one_short_line), ..outcome }
}

fn one_short_line(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_FAILURE_BYTES)].replace(char::is_control, " ")
}
