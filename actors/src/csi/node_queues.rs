//! Calls that wait for a node to fetch them, or to answer them. None of this is stored.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use tokio::sync::oneshot;
use unmoor_state::model::{Answer, CallId, NodeId};

use super::call::StorageCall;

/// A node that works always has a poll open. A call that it has not fetched by now is taken back.
const FETCH_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct NodeQueues(Mutex<BTreeMap<NodeId, NodeQueue>>);

#[derive(Default)]
struct NodeQueue {
    calls: BTreeMap<CallId, QueuedCall>,
    /// Wakes the newest poll. An older one may be on a dead connection.
    notify: Option<oneshot::Sender<()>>,
}

struct QueuedCall {
    /// `None` once the node has fetched the call.
    unfetched: Option<StorageCall>,
    reply: oneshot::Sender<Answer>,
}

/// Tidies up after a caller or a poll, even one that is cancelled.
struct Cleanup<'a> {
    queues: &'a NodeQueues,
    node: NodeId,
    call: Option<CallId>,
}

impl Drop for Cleanup<'_> {
    fn drop(&mut self) {
        self.queues.with(self.node, |queue| {
            if let Some(id) = self.call {
                queue.calls.remove(&id);
            }
        });
    }
}

impl NodeQueues {
    /// Changes a node's queue, and removes the queue if nobody uses it any more.
    fn with<T>(&self, node: NodeId, change: impl FnOnce(&mut NodeQueue) -> T) -> T {
        let mut all = self.0.lock();
        let queue = all.entry(node).or_default();
        let result = change(queue);
        let is_polled = queue.notify.as_ref().is_some_and(|notify| !notify.is_closed());
        if queue.calls.is_empty() && !is_polled {
            all.remove(&node);
        }
        result
    }

    pub async fn send(&self, node: NodeId, call: StorageCall) -> Option<Answer> {
        let id = call.id;
        let (reply, mut answer) = oneshot::channel();
        let _cleanup = Cleanup { queues: self, node, call: Some(id) };
        self.with(node, |queue| {
            queue.calls.insert(id, QueuedCall { unfetched: Some(call), reply });
            if let Some(notify) = queue.notify.take() {
                // The poll may have ended.
                let _ = notify.send(());
            }
        });
        if let Ok(answer) = tokio::time::timeout(FETCH_TIMEOUT, &mut answer).await {
            return answer.ok();
        }
        let taken_back = self.with(node, |queue| queue.calls.get_mut(&id)?.unfetched.take());
        if taken_back.is_some() {
            return Some(Answer::not_sent(format!("node {} is not fetching calls", node.short())));
        }
        answer.await.ok()
    }

    pub async fn fetch(&self, node: NodeId) -> Vec<StorageCall> {
        let _cleanup = Cleanup { queues: self, node, call: None };
        loop {
            let (notify, notified) = oneshot::channel();
            let calls: Vec<StorageCall> = self.with(node, |queue| {
                queue.notify = Some(notify);
                queue.calls.values_mut().filter_map(|call| call.unfetched.take()).collect()
            });
            if !calls.is_empty() {
                return calls;
            }
            let has_newer_poll = notified.await.is_err();
            if has_newer_poll {
                return Vec::new();
            }
        }
    }

    pub fn answer(&self, node: NodeId, id: CallId, answer: Answer) {
        self.with(node, |queue| {
            if let Some(call) = queue.calls.remove(&id) {
                // The caller may have timed out.
                let _ = call.reply.send(answer);
            }
        });
    }

    /// Drops the calls that the node has fetched and not answered.
    pub fn abandon(&self, node: NodeId) {
        self.with(node, |queue| queue.calls.retain(|_, call| call.unfetched.is_some()));
    }
}
