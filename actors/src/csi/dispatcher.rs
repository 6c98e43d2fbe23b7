//! Calls to storage plugins: taking turns, getting a call to its node, and bringing the answer back.

mod claim;
mod courier;
mod drivers;
mod gates;
mod mailboxes;
mod settings;

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock},
    time::Duration,
};

pub(crate) use courier::Couriers;
use dashmap::DashMap;
pub use drivers::{DIR_PLUGIN, DetachFencing, STRICT_DIR_PLUGIN, maps_block_devices};
use futures_util::FutureExt;
use gates::{Gates, Pass};
use mailboxes::Mailboxes;
pub use settings::*;
use tokio::time::{Instant, sleep, timeout_at};
use unmoor_state::{
    model::{
        Answer, Attachment, CallId, CallKind, Code, Name, NodeId, Timestamp, Topic, VolumeKey, VolumeSpec,
        limits,
    },
    volume::pick_controller,
};

use crate::{EngineContext, Nodes, limiter::Limiter, supervisor::panic_text};

/// How many controllers an operator's request is put to before it fails.
const CONTROLLERS_TRIED: usize = 3;

/// One call to a plugin, with all that carrying it out takes.
#[derive(Clone, Debug)]
pub struct StorageCall {
    pub id: CallId,
    pub kind: CallKind,
    /// `None` for a controller that the host reaches.
    pub via: Option<NodeId>,
    pub volume: VolumeKey,
    pub spec: Arc<VolumeSpec>,
    /// Missing for a call about the volume as a whole.
    pub attachment: Option<Arc<Attachment>>,
    pub term: u64,
    pub deadline: Instant,
    /// The same moment in the cluster's time, which goes on while the machine is suspended.
    pub expires: Timestamp,
}

#[derive(Default)]
pub(crate) struct Switchboard {
    host: OnceLock<Arc<dyn Nodes>>,
    mailboxes: Mailboxes,
    /// CSI allows one call at a time for a volume.
    volumes: Gates<VolumeKey>,
    /// A plugin's controllers share one lane, and each of its nodes has its own.
    lanes: Gates<(Name, Option<NodeId>)>,
    rates: DashMap<Name, Limiter>,
}

impl EngineContext {
    /// Has the host carry out the calls that it wants to. Only the first one set counts.
    pub fn set_nodes(&self, nodes: Arc<dyn Nodes>) {
        self.calls.host.get_or_init(|| nodes);
    }

    /// Waits until there are calls for the node, and hands each out once. A newer poll ends this one with none.
    pub async fn fetch_calls(&self, node: NodeId) -> Vec<StorageCall> {
        let mut calls = self.calls.mailboxes.fetch(node).await;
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
        self.calls.mailboxes.answer(node, call, answer);
    }

    /// The node has restarted, so it will not answer what it was handed. Those calls are repeated.
    pub fn forget_calls(&self, node: NodeId) {
        self.calls.mailboxes.abandon(node);
    }

    /// Waits for a turn within the plugin's limits.
    async fn enter_lane(&self, plugin: &Name, node: Option<NodeId>) -> Pass<'_, (Name, Option<NodeId>)> {
        let (rate, concurrency) = self.settings().volumes.limits_of(plugin);
        let pass = self.calls.lanes.enter((plugin.clone(), node), concurrency.get() as usize).await;
        if node.is_none() {
            let period = Duration::from_secs(1) / rate.get();
            let admit = || {
                self.calls
                    .rates
                    .entry(plugin.clone())
                    .or_insert_with(|| Limiter::new(period, rate))
                    .retune(period, rate)
                    .admit()
            };
            while let Err(wait) = admit() {
                sleep(wait).await;
            }
        }
        pass
    }

    /// Carries out a call. `None` means that no answer will come, since its node restarted or fell silent.
    async fn deliver(&self, mut call: StorageCall) -> Option<Answer> {
        self.count_suspended_time(&mut call);
        if call.deadline <= Instant::now() {
            return Some(Answer::not_sent("its time ran out before it could be sent"));
        }
        let (spec, deadline) = (call.spec.clone(), call.deadline);
        let mount = call.attachment.as_ref().map(|attachment| attachment.mount.clone()).unwrap_or_default();
        let carried = async {
            match (self.ask_host(&call).await, call.via) {
                (Some(answer), _) => Some(answer),
                (None, None) => Some(Answer::not_sent("the host did not take the call")),
                (None, Some(node)) => tokio::select! {
                    biased;
                    answer = self.calls.mailboxes.send(node, call) => answer,
                    () = self.falls_silent(node) => None,
                },
            }
        };
        let late = |_| Some(Answer::failed(Code::DeadlineExceeded, "no answer came in time"));
        let mut answer = timeout_at(deadline, carried).await.unwrap_or_else(late)?;
        let message =
            unmoor_state::model::scrub(&spec.scrub(&answer.message), &Default::default(), &mount.flags.0);
        answer.message =
            message[..message.floor_char_boundary(limits::TEXT_BYTES)].replace(char::is_control, " ");
        Some(answer)
    }

    /// The host's answer, or `None` if it does not take the call. A panic in its code is a failed call.
    async fn ask_host(&self, call: &StorageCall) -> Option<Answer> {
        let asked = async { Some(self.calls.host.get()?.deliver(call)?.await) };
        match AssertUnwindSafe(asked).catch_unwind().await {
            Ok(answer) => answer,
            Err(payload) => {
                Some(Answer::failed(Code::Internal, format!("the host's code {}", panic_text(payload))))
            }
        }
    }

    async fn falls_silent(&self, node: NodeId) {
        let (topic, mut state) = (Topic::Node(node), self.store.snapshot());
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
        let turn = async {
            (self.calls.volumes.enter(volume.clone(), 1).await, self.enter_lane(&spec.plugin, None).await)
        };
        let Ok(_turn) = timeout_at(deadline, turn).await else {
            return Answer::failed(Code::Unavailable, "the plugin is busy with other calls");
        };
        let (mut answer, mut tried) =
            (Answer::failed(Code::Unavailable, "it has no healthy controller"), Vec::new());
        while let Some(via) =
            pick_controller(&self.store.snapshot(), &spec.plugin, tried.last().copied().flatten())
            && !tried.contains(&via)
            && tried.len() < CONTROLLERS_TRIED
            && matches!(answer.code, Code::Unavailable | Code::Aborted | Code::Internal | Code::Unknown)
        {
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
