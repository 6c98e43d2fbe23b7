//! Delivers calls to storage plugins, through the host or through a node, within each plugin's limits.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock},
    time::Duration,
};

use dashmap::DashMap;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};
use unmoor_state::{
    model::{
        Answer, CallId, CallKind, Code, IdSource, Name, NodeId, Topic, VolumeKey, VolumeSpec, limits, scrub,
    },
    volume::pick_controller,
};

use super::{
    call::{Nodes, StorageCall},
    keyed_semaphore::{KeyedSemaphore, Permit},
    node_queues::NodeQueues,
};
use crate::{
    panics::panic_text,
    settings::SharedSettings,
    store::{ClusterClock, Store},
    time::RateLimiter,
};

/// How many controllers an operator's request is put to before it fails.
const CONTROLLERS_TRIED: usize = 3;

/// What one concurrency limit applies to: all of a plugin's controllers, or its instance on one node.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Endpoint {
    Controllers(Name),
    Node(Name, NodeId),
}

pub struct CsiDispatcher {
    pub(super) store: Store,
    pub(super) clock: ClusterClock,
    pub(super) settings: SharedSettings,
    pub(super) ids: Arc<Mutex<IdSource>>,
    pub(super) term: u64,
    host: OnceLock<Arc<dyn Nodes>>,
    node_queues: NodeQueues,
    volumes: KeyedSemaphore<VolumeKey>,
    endpoints: KeyedSemaphore<Endpoint>,
    controller_rates: DashMap<Name, RateLimiter>,
}

impl CsiDispatcher {
    pub(crate) fn new(
        store: Store,
        clock: ClusterClock,
        settings: SharedSettings,
        ids: Arc<Mutex<IdSource>>,
        term: u64,
    ) -> Self {
        Self {
            store,
            clock,
            settings,
            ids,
            term,
            host: OnceLock::new(),
            node_queues: NodeQueues::default(),
            volumes: KeyedSemaphore::default(),
            endpoints: KeyedSemaphore::default(),
            controller_rates: DashMap::new(),
        }
    }

    /// Has the host carry out the calls that it wants to. Only the first one set counts.
    pub fn set_nodes(&self, nodes: Arc<dyn Nodes>) {
        self.host.get_or_init(|| nodes);
    }

    /// Waits until there are calls for the node, and hands each out once. A newer poll ends this one with none.
    pub async fn fetch_calls(&self, node: NodeId) -> Vec<StorageCall> {
        let mut calls = self.node_queues.fetch(node).await;
        for call in &mut calls {
            self.count_suspended_time(call);
        }
        calls
    }

    /// Brings a call's deadline forward by any time for which this machine has been suspended.
    fn count_suspended_time(&self, call: &mut StorageCall) {
        call.deadline = call.deadline.min(Instant::now() + call.expires.since(self.clock.now()));
    }

    /// An answer to a call that is unknown, or another node's, is ignored.
    pub fn answer_call(&self, node: NodeId, call: CallId, answer: Answer) {
        self.node_queues.answer(node, call, answer);
    }

    /// The node has restarted, so it will not answer what it was handed. Those calls are repeated.
    pub fn forget_calls(&self, node: NodeId) {
        self.node_queues.abandon(node);
    }

    /// CSI allows one call at a time for a volume.
    pub(super) async fn lock_volume(&self, volume: &VolumeKey) -> Permit<'_, VolumeKey> {
        self.volumes.acquire(volume.clone(), 1).await
    }

    /// Waits until the plugin's limits allow another call. Only controllers have a rate limit.
    pub(super) async fn acquire_endpoint(&self, endpoint: &Endpoint) -> Permit<'_, Endpoint> {
        let (Endpoint::Controllers(plugin) | Endpoint::Node(plugin, _)) = endpoint;
        let rate = self.settings.load().volumes.calls_per_second_of(plugin);
        let concurrency = self.settings.load().volumes.concurrency_of(plugin);
        let permit = self.endpoints.acquire(endpoint.clone(), concurrency.get() as usize).await;
        if matches!(endpoint, Endpoint::Node(..)) {
            return permit;
        }
        let period = Duration::from_secs(1) / rate.get();
        let admit = || {
            let mut limiter =
                self.controller_rates.entry(plugin.clone()).or_insert_with(|| RateLimiter::new(period, rate));
            limiter.set_rate(period, rate);
            limiter.admit()
        };
        while let Err(wait) = admit() {
            sleep(wait).await;
        }
        permit
    }

    /// Carries out a call. `None` means that no answer will come, since its node restarted or disconnected.
    pub(super) async fn deliver(&self, mut call: StorageCall) -> Option<Answer> {
        self.count_suspended_time(&mut call);
        if call.deadline <= Instant::now() {
            return Some(Answer::not_sent("its time ran out before it could be sent"));
        }
        let spec = call.spec.clone();
        let mount = call.attachment.as_ref().map(|attachment| attachment.mount.clone()).unwrap_or_default();
        let mut answer = match timeout_at(call.deadline, self.send(call)).await {
            Ok(answer) => answer?,
            Err(_) => Answer::failed(Code::DeadlineExceeded, "no answer came in time"),
        };
        let message = scrub(&spec.scrub(&answer.message), &Default::default(), &mount.flags.0);
        answer.message =
            message[..message.floor_char_boundary(limits::TEXT_BYTES)].replace(char::is_control, " ");
        Some(answer)
    }

    async fn send(&self, call: StorageCall) -> Option<Answer> {
        if let Some(answer) = self.ask_host(&call).await {
            return Some(answer);
        }
        let Some(node) = call.via else {
            return Some(Answer::not_sent("the host did not take the call"));
        };
        tokio::select! {
            biased;
            answer = self.node_queues.send(node, call) => answer,
            () = self.until_disconnected(node) => None,
        }
    }

    /// The host's answer, or `None` if it does not take the call. A panic in its code is a failed call.
    async fn ask_host(&self, call: &StorageCall) -> Option<Answer> {
        let asked = async { Some(self.host.get()?.deliver(call)?.await) };
        match AssertUnwindSafe(asked).catch_unwind().await {
            Ok(answer) => answer,
            Err(payload) => {
                Some(Answer::failed(Code::Internal, format!("the host's code {}", panic_text(payload))))
            }
        }
    }

    async fn until_disconnected(&self, node: NodeId) {
        let topic = Topic::Node(node);
        let mut state = self.store.snapshot();
        while state.node(node).is_some_and(|node| node.status.is_connected()) {
            let index = state.index_of(&topic);
            drop(state);
            state = self.store.changed(&topic, index).await;
        }
    }

    /// Asks a controller to validate, create or delete a volume, and tries another if one cannot.
    pub async fn ask_controller(
        &self,
        kind: CallKind,
        volume: &VolumeKey,
        spec: &Arc<VolumeSpec>,
        deadline: Instant,
    ) -> Answer {
        let permits = async {
            let volume = self.lock_volume(volume).await;
            let endpoint = self.acquire_endpoint(&Endpoint::Controllers(spec.plugin.clone())).await;
            (volume, endpoint)
        };
        let Ok(_permits) = timeout_at(deadline, permits).await else {
            return Answer::failed(Code::Unavailable, "the plugin is busy with other calls");
        };
        let mut answer = Answer::failed(Code::Unavailable, "it has no healthy controller");
        let mut tried = Vec::new();
        while tried.len() < CONTROLLERS_TRIED && another_controller_may_succeed(answer.code) {
            let last_tried = tried.last().copied().flatten();
            let Some(via) = pick_controller(&self.store.snapshot(), &spec.plugin, last_tried) else { break };
            if tried.contains(&via) {
                break;
            }
            let id = self.ids.lock().fresh();
            let call = StorageCall {
                id,
                kind,
                via,
                volume: volume.clone(),
                spec: spec.clone(),
                attachment: None,
                term: self.term,
                deadline,
                expires: self.clock.now() + deadline.saturating_duration_since(Instant::now()),
            };
            answer = self
                .deliver(call)
                .await
                .unwrap_or(Answer::failed(Code::Cancelled, "the controller's node went away"));
            tried.push(via);
        }
        answer
    }
}

fn another_controller_may_succeed(code: Code) -> bool {
    matches!(code, Code::Unavailable | Code::Aborted | Code::Internal | Code::Unknown)
}
