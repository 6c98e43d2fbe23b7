//! Small helpers over persistent maps, which leave no empty entry behind.

use std::borrow::Borrow;

use imbl::{OrdMap, OrdSet};

/// What to do to an entry of an index.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IndexOp {
    Insert,
    Remove,
}

impl IndexOp {
    pub fn insert_if(belongs: bool) -> Self {
        if belongs { Self::Insert } else { Self::Remove }
    }

    /// The same, except that an entry that does not belong is never inserted.
    pub fn only_if(self, belongs: bool) -> Self {
        if belongs { self } else { Self::Remove }
    }
}

/// The steps that take an index from a record's old version to its new one.
pub(super) fn reindex<T>(old: Option<T>, new: Option<T>) -> impl Iterator<Item = (T, IndexOp)> {
    let removal = old.map(|old| (old, IndexOp::Remove));
    let insertion = new.map(|new| (new, IndexOp::Insert));
    removal.into_iter().chain(insertion)
}

/// A map from a key to a set of values.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct MultiMap<K: Ord + Clone, V: Ord + Clone>(OrdMap<K, OrdSet<V>>);

impl<K: Ord + Clone, V: Ord + Clone> Default for MultiMap<K, V> {
    fn default() -> Self {
        Self(OrdMap::new())
    }
}

impl<K: Ord + Clone, V: Ord + Clone> MultiMap<K, V> {
    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> impl Iterator<Item = &V> + use<'_, K, V, Q>
    where
        K: Borrow<Q>,
    {
        self.0.get(key).into_iter().flatten()
    }

    pub fn count<Q: Ord + ?Sized>(&self, key: &Q) -> usize
    where
        K: Borrow<Q>,
    {
        self.0.get(key).map_or(0, OrdSet::len)
    }

    pub fn total(&self) -> usize {
        self.0.values().map(OrdSet::len).sum()
    }

    pub fn set(&mut self, key: &K, value: V, op: IndexOp) {
        edit(&mut self.0, key, OrdSet::is_empty, |values| set(values, value, op));
    }
}

/// Changes the entry for `key`, starting from the default, and drops it if it ends up empty.
pub(super) fn edit<K: Ord + Clone, V: Clone + Default>(
    map: &mut OrdMap<K, V>,
    key: &K,
    is_empty: impl Fn(&V) -> bool,
    change: impl FnOnce(&mut V),
) {
    let Some(value) = map.get_mut(key) else {
        let mut value = V::default();
        change(&mut value);
        if !is_empty(&value) {
            map.insert(key.clone(), value);
        }
        return;
    };
    change(value);
    if is_empty(value) {
        map.remove(key);
    }
}

pub(super) fn set<V: Ord + Clone>(values: &mut OrdSet<V>, value: V, op: IndexOp) {
    if op == IndexOp::Insert {
        values.insert(value);
    } else if values.remove(&value).is_some() && values.is_empty() {
        // An emptied set keeps space for 16 values, and each job has several that are nearly always empty.
        *values = OrdSet::new();
    }
}

/// Moves a set from holding `old` to holding `new`, and clones nothing if they are the same.
pub(super) fn swap<V: Ord + Clone>(values: &mut OrdSet<V>, old: Option<V>, new: Option<V>) {
    if old == new {
        return;
    }
    if let Some(old) = old {
        set(values, old, IndexOp::Remove);
    }
    if let Some(new) = new {
        set(values, new, IndexOp::Insert);
    }
}

/// The same for a map of counts.
pub(super) fn recount<K: Ord + Clone>(counts: &mut OrdMap<K, u32>, old: Option<K>, new: Option<K>) {
    if old == new {
        return;
    }
    if let Some(old) = &old {
        edit(counts, old, |count| *count == 0, |count| *count -= 1);
    }
    if let Some(new) = &new {
        edit(counts, new, |count| *count == 0, |count| *count += 1);
    }
}
