//! Going back to a saved state while the machines carry on.

use crate::{Index, Key, Record, State};

impl State {
    /// The state that holds the saved records, at an index past both theirs and this one's.
    ///
    /// The disks are where they are now, not where they were then. So for each volume that this state
    /// knows, its attachments replace the saved ones, and what releasing them takes is kept.
    pub fn restored(&self, index: Index, saved: impl IntoIterator<Item = Record>) -> Self {
        let is_outdated =
            |record: &Record| matches!(record, Record::Attachment(old) if self.volume(&old.volume).is_some());
        let mut state =
            Self::load(self.index.max(index) + 1, saved.into_iter().filter(|record| !is_outdated(record)));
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
