//! Going back to a saved state while the machines carry on.

use crate::{Index, Key, Node, Record, Roll, RollStatus, State, Turn, TurnPhase};

/// A saved roll may have gone on since, and a node that was empty then may have work now.
fn halted(record: Record) -> Record {
    match record {
        Record::Roll(roll) if roll.status.is_open() => {
            let status =
                RollStatus::Paused("a snapshot was restored, so resuming it may repeat steps".into());
            Record::Roll(Roll { status, steps: Default::default(), ..Roll::clone(&roll) }.into())
        }
        Record::Node(node)
            if node.turn.is_some_and(|turn| matches!(turn.phase, TurnPhase::Empty | TurnPhase::InStep)) =>
        {
            let turn = node.turn.map(|turn| Turn { phase: TurnPhase::Failed, ..turn });
            Record::Node(Node { turn, ..Node::clone(&node) }.into())
        }
        record => record,
    }
}

impl State {
    /// The state that holds the saved records, at an index past both theirs and this one's.
    ///
    /// The disks are where they are now, not where they were then. So for each volume that this state
    /// knows, its attachments replace the saved ones, and what releasing them takes is kept.
    pub fn restored(&self, index: Index, saved: impl IntoIterator<Item = Record>) -> Self {
        let is_outdated =
            |record: &Record| matches!(record, Record::Attachment(old) if self.volume(&old.volume).is_some());
        let mut state = Self::load(
            self.index.max(index) + 1,
            saved.into_iter().filter(|record| !is_outdated(record)).map(halted),
        );
        for attachment in self.attachments() {
            let (volume, plugin) = (attachment.volume.clone(), attachment.plugin.clone());
            let lacking = [Key::Namespace(volume.namespace.clone()), Key::Plugin(plugin)]
                .into_iter()
                .filter(|key| state.record(key).is_none());
            let kept: Vec<Key> =
                lacking.chain([Key::Volume(volume), Key::Attachment(attachment.key())]).collect();
            kept.iter().for_each(|key| state.set(key, self.record(key)));
        }
        state
    }
}
