//! A sorted slice while it is small, and imbl's B-tree after that.
//!
//! Each job and each node has several indexes of a few entries. As B-trees, whose smallest node has space for
//! 16 entries, they would take more memory than the allocations themselves.

use std::{
    borrow::Borrow,
    fmt, mem,
    ops::{Bound, RangeBounds},
    sync::Arc,
};

use either::Either;
use imbl::OrdMap;

use super::Map;

/// The most entries in a slice. A tree becomes a slice again at half of this.
const MOST_IN_SLICE: usize = 32;

#[derive(Clone)]
pub struct SortedMap<K, V>(Entries<K, V>);

#[derive(Clone)]
enum Entries<K, V> {
    None,
    Slice(Arc<[(K, V)]>),
    Tree(OrdMap<K, V>),
}

impl<K, V> Default for SortedMap<K, V> {
    fn default() -> Self {
        Self(Entries::None)
    }
}

fn search<K: Borrow<Q>, V, Q: Ord + ?Sized>(entries: &[(K, V)], key: &Q) -> Result<usize, usize> {
    entries.binary_search_by(|(other, _)| other.borrow().cmp(key))
}

fn as_refs<K, V>((key, value): &(K, V)) -> (&K, &V) {
    (key, value)
}

impl<K: Ord + Clone, V: Clone> SortedMap<K, V> {
    /// The entries, unless they are in a tree.
    fn slice(&self) -> &[(K, V)] {
        match &self.0 {
            Entries::Slice(entries) => entries,
            Entries::None | Entries::Tree(_) => &[],
        }
    }

    pub fn len(&self) -> usize {
        match &self.0 {
            Entries::Tree(tree) => tree.len(),
            Entries::None | Entries::Slice(_) => self.slice().len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        matches!(self.0, Entries::None)
    }

    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        if let Entries::Tree(tree) = &self.0 {
            return tree.get(key);
        }
        let entries = self.slice();
        search(entries, key).ok().map(|position| &entries[position].1)
    }

    pub fn contains_key<Q: Ord + ?Sized>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        self.get(key).is_some()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&K, &V)> + use<'_, K, V> {
        match &self.0 {
            Entries::Tree(tree) => Either::Left(tree.iter()),
            Entries::None | Entries::Slice(_) => Either::Right(self.slice().iter().map(as_refs)),
        }
    }

    pub fn keys(&self) -> impl DoubleEndedIterator<Item = &K> + use<'_, K, V> {
        self.iter().map(|(key, _)| key)
    }

    pub fn values(&self) -> impl DoubleEndedIterator<Item = &V> + use<'_, K, V> {
        self.iter().map(|(_, value)| value)
    }

    pub fn range<R: RangeBounds<K>>(
        &self,
        range: R,
    ) -> impl DoubleEndedIterator<Item = (&K, &V)> + use<'_, K, V, R> {
        if let Entries::Tree(tree) = &self.0 {
            return Either::Left(tree.range::<_, K>(range));
        }
        let entries = self.slice();
        let from_start = (range.start_bound(), Bound::Unbounded);
        let entries = &entries[entries.partition_point(|(key, _)| !from_start.contains(key))..];
        let entries = &entries[..entries.partition_point(|(key, _)| range.contains(key))];
        Either::Right(entries.iter().map(as_refs))
    }

    /// The keys must be sorted, and each must come once.
    fn from_sorted(entries: Vec<(K, V)>) -> Self {
        Self(match entries.len() {
            0 => Entries::None,
            1..=MOST_IN_SLICE => Entries::Slice(entries.into()),
            _ => Entries::Tree(entries.into_iter().collect()),
        })
    }
}

impl<K: Ord + Clone, V: Clone> Map<K, V> for SortedMap<K, V> {
    fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        match &mut self.0 {
            Entries::None => None,
            Entries::Slice(entries) => {
                let position = search(entries, key).ok()?;
                Some(&mut Arc::make_mut(entries)[position].1)
            }
            Entries::Tree(tree) => tree.get_mut(key),
        }
    }

    fn insert(&mut self, key: K, value: V) -> Option<V> {
        if let Entries::Tree(tree) = &mut self.0 {
            return tree.insert(key, value);
        }
        let entries = self.slice();
        let Err(position) = search(entries, &key) else {
            return self.get_mut(&key).map(|old| mem::replace(old, value));
        };
        let (before, after) = entries.split_at(position);
        let all = before.iter().cloned().chain([(key, value)]).chain(after.iter().cloned());
        self.0 = if entries.len() < MOST_IN_SLICE {
            Entries::Slice(all.collect())
        } else {
            Entries::Tree(all.collect())
        };
        None
    }

    fn remove(&mut self, key: &K) -> Option<V> {
        if let Entries::Tree(tree) = &mut self.0 {
            let old = tree.remove(key);
            if tree.len() <= MOST_IN_SLICE / 2 {
                *self =
                    Self::from_sorted(tree.iter().map(|(key, value)| (key.clone(), value.clone())).collect());
            }
            return old;
        }
        let entries = self.slice();
        let position = search(entries, key).ok()?;
        let old = entries[position].1.clone();
        let others = entries[..position].iter().chain(&entries[position + 1..]).cloned();
        self.0 = if entries.len() > 1 { Entries::Slice(others.collect()) } else { Entries::None };
        Some(old)
    }
}

/// Each key must come once.
impl<K: Ord + Clone, V: Clone> FromIterator<(K, V)> for SortedMap<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut entries = Vec::from_iter(entries);
        entries.sort_unstable_by(|(one, _), (other, _)| one.cmp(other));
        Self::from_sorted(entries)
    }
}

impl<K: Ord + Clone, V: Clone + PartialEq> PartialEq for SortedMap<K, V> {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl<K: Ord + Clone + fmt::Debug, V: Clone + fmt::Debug> fmt::Debug for SortedMap<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

#[derive(Clone)]
pub struct SortedSet<T>(SortedMap<T, ()>);

impl<T> Default for SortedSet<T> {
    fn default() -> Self {
        Self(SortedMap::default())
    }
}

impl<T: Ord + Clone> SortedSet<T> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains<Q: Ord + ?Sized>(&self, value: &Q) -> bool
    where
        T: Borrow<Q>,
    {
        self.0.contains_key(value)
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &T> + use<'_, T> {
        self.0.keys()
    }

    pub fn range<R: RangeBounds<T>>(&self, range: R) -> impl DoubleEndedIterator<Item = &T> + use<'_, T, R> {
        self.0.range(range).map(|(value, ())| value)
    }

    pub fn insert(&mut self, value: T) {
        self.0.insert(value, ());
    }

    pub fn remove(&mut self, value: &T) {
        self.0.remove(value);
    }
}

/// Each value must come once.
impl<T: Ord + Clone> FromIterator<T> for SortedSet<T> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        Self(values.into_iter().map(|value| (value, ())).collect())
    }
}

impl<T: Ord + Clone> PartialEq for SortedSet<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T: Ord + Clone + fmt::Debug> fmt::Debug for SortedSet<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}
