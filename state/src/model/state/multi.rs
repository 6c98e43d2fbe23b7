//! Small helpers over persistent maps, which leave no empty entry behind.

use std::{borrow::Borrow, ops::RangeInclusive, sync::Arc};

use crate::model::{SortedMap, SortedSet, collections::Map};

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
pub(super) struct MultiMap<K: Ord + Clone, V: Ord + Clone>(SortedMap<K, SortedSet<V>>);

impl<K: Ord + Clone, V: Ord + Clone> Default for MultiMap<K, V> {
    fn default() -> Self {
        Self(SortedMap::default())
    }
}

impl<K: Ord + Clone, V: Ord + Clone> MultiMap<K, V> {
    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> impl Iterator<Item = &V> + use<'_, K, V, Q>
    where
        K: Borrow<Q>,
    {
        self.0.get(key).into_iter().flat_map(SortedSet::iter)
    }

    pub fn count<Q: Ord + ?Sized>(&self, key: &Q) -> usize
    where
        K: Borrow<Q>,
    {
        self.0.get(key).map_or(0, SortedSet::len)
    }

    pub fn range(&self, key: &K, range: RangeInclusive<V>) -> impl Iterator<Item = &V> + use<'_, K, V> {
        self.0.get(key).map(|values| values.range(range)).into_iter().flatten()
    }

    pub fn value_count(&self) -> usize {
        self.0.values().map(SortedSet::len).sum()
    }

    /// How many keys have a value.
    pub fn key_count(&self) -> usize {
        self.0.len()
    }

    /// Goes from holding `old` to holding `new`, and clones nothing if they are the same.
    pub fn swap(&mut self, old: Option<(K, V)>, new: Option<(K, V)>) {
        if old == new {
            return;
        }
        for ((key, value), op) in reindex(old, new) {
            self.set(&key, value, op);
        }
    }

    pub fn set(&mut self, key: &K, value: V, op: IndexOp) {
        edit(&mut self.0, key, SortedSet::is_empty, |values| set(values, value, op));
    }
}

/// Each pair must come once.
impl<K: Ord + Clone, V: Ord + Clone> FromIterator<(K, V)> for MultiMap<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let mut pairs = Vec::from_iter(pairs);
        pairs.sort_unstable();
        let by_key = pairs.chunk_by(|(one, _), (other, _)| one == other);
        let set_of = |pairs: &[(K, V)]| pairs.iter().map(|(_, value)| value.clone()).collect();
        Self(by_key.map(|pairs| (pairs[0].0.clone(), set_of(pairs))).collect())
    }
}

/// Changes the entry for `key`, starting from the default, and drops it if it ends up empty.
pub(super) fn edit<K: Ord + Clone, V: Clone + Default>(
    map: &mut impl Map<K, V>,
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

/// The same for a value behind a pointer, which keeps the map's own entries small and quick to copy.
pub(super) fn edit_shared<K: Ord + Clone, V: Clone + Default>(
    map: &mut impl Map<K, Arc<V>>,
    key: &K,
    is_empty: impl Fn(&V) -> bool,
    change: impl FnOnce(&mut V),
) {
    edit(map, key, |value| is_empty(value), |value| change(Arc::make_mut(value)));
}

pub(super) fn set<V: Ord + Clone>(values: &mut SortedSet<V>, value: V, op: IndexOp) {
    match op {
        IndexOp::Insert => values.insert(value),
        IndexOp::Remove => values.remove(&value),
    }
}

/// Moves a set from holding `old` to holding `new`, and clones nothing if they are the same.
pub(super) fn swap<V: Ord + Clone>(values: &mut SortedSet<V>, old: Option<V>, new: Option<V>) {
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

/// How often each key comes.
pub(super) fn counts_of<K: Ord + Clone>(keys: impl Iterator<Item = K>) -> SortedMap<K, u32> {
    let mut keys = Vec::from_iter(keys);
    keys.sort_unstable();
    keys.chunk_by(K::eq).map(|same| (same[0].clone(), same.len() as u32)).collect()
}

/// The same as [`swap`], for a map of counts.
pub(super) fn recount<K: Ord + Clone>(counts: &mut SortedMap<K, u32>, old: Option<K>, new: Option<K>) {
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
