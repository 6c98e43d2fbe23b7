//! Which indexes of a group are filled, as runs, so that finding a free one takes no pass over the group.

use crate::model::{SortedMap, collections::Map};

/// The last index of each run, by its first. No two runs touch.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct FilledIndexes(SortedMap<u32, u32>);

impl FilledIndexes {
    /// The first and the last index of the run that holds this one.
    fn run_around(&self, index: u32) -> Option<(u32, u32)> {
        let (first, last) = self.0.range(..=index).next_back()?;
        (index <= *last).then_some((*first, *last))
    }

    pub fn fill(&mut self, index: u32) {
        if self.run_around(index).is_some() {
            return;
        }
        let run_before = index.checked_sub(1).and_then(|before| self.run_around(before));
        let end_of_run_after = index.checked_add(1).and_then(|after| self.0.remove(&after));
        self.0.insert(run_before.map_or(index, |(first, _)| first), end_of_run_after.unwrap_or(index));
    }

    pub fn free(&mut self, index: u32) {
        let Some((first, last)) = self.run_around(index) else { return };
        if first < index {
            self.0.insert(first, index - 1);
        } else {
            self.0.remove(&first);
        }
        if index < last {
            self.0.insert(index + 1, last);
        }
    }

    /// The lowest free index from this one on.
    pub fn first_free_from(&self, index: u32) -> u32 {
        self.run_around(index).map_or(index, |(_, last)| last.saturating_add(1))
    }
}

/// An index may come more than once.
impl FromIterator<u32> for FilledIndexes {
    fn from_iter<I: IntoIterator<Item = u32>>(indexes: I) -> Self {
        let mut indexes = Vec::from_iter(indexes);
        indexes.sort_unstable();
        let runs = indexes.chunk_by(|one, next| next - one <= 1);
        Self(runs.map(|run| (run[0], run[run.len() - 1])).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn runs_join_and_split_as_indexes_are_filled_and_freed() {
        let mut runs = FilledIndexes::default();
        let mut filled = BTreeSet::new();
        for step in 0..200u32 {
            let index = step * step % 13;
            if step % 3 == 0 {
                runs.free(index);
                filled.remove(&index);
            } else {
                runs.fill(index);
                filled.insert(index);
            }
            assert_eq!(runs, filled.iter().copied().collect());
            for from in 0..14 {
                assert_eq!(Some(runs.first_free_from(from)), (from..).find(|index| !filled.contains(index)));
            }
        }
    }
}
