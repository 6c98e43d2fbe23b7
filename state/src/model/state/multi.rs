//! Small helpers over persistent maps, which leave no empty entry behind.

use std::borrow::Borrow;

use imbl::{OrdMap, OrdSet};

/// A map from a key to a set of values.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Multi<K: Ord + Clone, V: Ord + Clone>(OrdMap<K, OrdSet<V>>);

impl<K: Ord + Clone, V: Ord + Clone> Default for Multi<K, V> {
    fn default() -> Self {
        Self(OrdMap::new())
    }
}

impl<K: Ord + Clone, V: Ord + Clone> Multi<K, V> {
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

    pub fn set(&mut self, key: &K, value: V, present: bool) {
        edit(&mut self.0, key, OrdSet::is_empty, |values| set(values, value, present));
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

pub(super) fn set<V: Ord + Clone>(values: &mut OrdSet<V>, value: V, present: bool) {
    if present {
        values.insert(value);
    } else if values.remove(&value).is_some() && values.is_empty() {
        // An emptied set keeps room for 16 values, and each job has several that are nearly always empty.
        *values = OrdSet::new();
    }
}

/// Moves a set from holding `old` to holding `new`, and copies nothing if they are the same.
pub(super) fn swap<V: Ord + Clone>(values: &mut OrdSet<V>, old: Option<V>, new: Option<V>) {
    if old != new {
        old.into_iter().for_each(|value| set(values, value, false));
        new.into_iter().for_each(|value| set(values, value, true));
    }
}

/// The same for a map of counts.
pub(super) fn recount<K: Ord + Clone>(counts: &mut OrdMap<K, u32>, old: Option<K>, new: Option<K>) {
    if old != new {
        old.iter().for_each(|key| edit(counts, key, |count| *count == 0, |count| *count -= 1));
        new.iter().for_each(|key| edit(counts, key, |count| *count == 0, |count| *count += 1));
    }
}
