//! Calls that wait for a node to fetch them, or to answer them. None of this is stored.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use tokio::sync::oneshot;
use unmoor_state::model::{Answer, CallId, NodeId};

use super::StorageCall;

/// A node that works always has a poll open. A call that it has not fetched by now is taken back.
const PICKUP: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Mailboxes(Mutex<BTreeMap<NodeId, Mailbox>>);

#[derive(Default)]
struct Mailbox {
    /// The call is taken out when it is fetched.
    letters: BTreeMap<CallId, (Option<StorageCall>, oneshot::Sender<Answer>)>,
    /// Wakes the newest poll. An older one may be on a dead connection.
    bell: Option<oneshot::Sender<()>>,
}

/// Tidies up after a caller or a poll, even one that is cancelled.
struct Leaving<'a>(&'a Mailboxes, NodeId, Option<CallId>);

impl Drop for Leaving<'_> {
    fn drop(&mut self) {
        self.0.with(self.1, |mailbox| drop(self.2.map(|id| mailbox.letters.remove(&id))));
    }
}

impl Mailboxes {
    fn with<T>(&self, node: NodeId, change: impl FnOnce(&mut Mailbox) -> T) -> T {
        let mut all = self.0.lock();
        let mailbox = all.entry(node).or_default();
        let result = change(mailbox);
        if mailbox.letters.is_empty() && mailbox.bell.as_ref().is_none_or(oneshot::Sender::is_closed) {
            all.remove(&node);
        }
        result
    }

    pub async fn send(&self, node: NodeId, call: StorageCall) -> Option<Answer> {
        let (id, (reply, mut answer)) = (call.id, oneshot::channel());
        let _leaving = Leaving(self, node, Some(id));
        self.with(node, |mailbox| {
            mailbox.letters.insert(id, (Some(call), reply));
            mailbox.bell.take().map(|bell| bell.send(()))
        });
        if let Ok(answer) = tokio::time::timeout(PICKUP, &mut answer).await {
            return answer.ok();
        }
        match self.with(node, |mailbox| mailbox.letters.get_mut(&id).and_then(|(call, _)| call.take())) {
            Some(_) => Some(Answer::not_sent(format!("node {} is not fetching calls", node.short()))),
            None => answer.await.ok(),
        }
    }

    pub async fn fetch(&self, node: NodeId) -> Vec<StorageCall> {
        let _leaving = Leaving(self, node, None);
        loop {
            let (bell, rung) = oneshot::channel();
            let calls: Vec<StorageCall> = self.with(node, |mailbox| {
                mailbox.bell = Some(bell);
                mailbox.letters.values_mut().filter_map(|(call, _)| call.take()).collect()
            });
            if !calls.is_empty() || rung.await.is_err() {
                return calls;
            }
        }
    }

    pub fn answer(&self, node: NodeId, id: CallId, answer: Answer) {
        self.with(node, |mailbox| mailbox.letters.remove(&id).map(|(_, reply)| reply.send(answer).is_ok()));
    }

    pub fn abandon(&self, node: NodeId) {
        self.with(node, |mailbox| mailbox.letters.retain(|_, (call, _)| call.is_some()));
    }
}
