//! A trie over the bits of an ID.
//!
//! At a million records, a lookup's time is that of its cache misses. A B-tree searches within each of its levels,
//! and each step of a search waits for the one before. Here the ID says which child to take, so a lookup reads one
//! slot of each branch and then scans one short leaf. imbl's hash map does the same, but cannot list IDs in order.

use std::{
    array, fmt,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    mem,
    ops::{Bound, RangeBounds},
    slice,
    sync::Arc,
};

use super::Map;
use crate::model::JobKey;

const BITS_PER_LEVEL: u32 = 4;
const CHILDREN: usize = 1 << BITS_PER_LEVEL;
/// Only keys whose hashes collide agree in all bits, and those share a leaf of any size.
const LEVELS: u32 = u128::BITS.div_ceil(BITS_PER_LEVEL);
/// A leaf with more becomes a branch. A branch with half of this becomes a leaf again.
const MOST_IN_LEAF: usize = 32;

pub(crate) trait TableKey: Ord + Clone {
    /// Kept beside the key, if the key is slow to compare. An ID needs none.
    type Hash: Copy + Ord;

    fn hash_for_table(&self) -> Self::Hash;

    /// The bits that lead to the entry, from the highest. They must sort as the hash and then the key do.
    fn path(&self, hash: Self::Hash) -> u128;
}

impl TableKey for JobKey {
    type Hash = u64;

    /// With a fixed seed, so that a simulation repeats exactly.
    fn hash_for_table(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one(self)
    }

    fn path(&self, hash: u64) -> u128 {
        u128::from(hash) << u64::BITS
    }
}

/// It lists IDs in order, and jobs in the order of their hashes.
#[derive(Clone)]
pub(crate) struct Table<K: TableKey, V> {
    root: Option<Subtree<K, V>>,
    len: usize,
}

#[derive(Clone)]
enum Subtree<K: TableKey, V> {
    /// Sorted by hash and then by key.
    Leaf(Arc<[Entry<K, V>]>),
    Branch(Arc<[Subtree<K, V>; CHILDREN]>),
}

#[derive(Clone)]
struct Entry<K: TableKey, V> {
    hash: K::Hash,
    key: K,
    value: V,
}

impl<K: TableKey, V> Entry<K, V> {
    fn new(key: K, value: V) -> Self {
        Self { hash: key.hash_for_table(), key, value }
    }

    fn order(&self) -> (K::Hash, &K) {
        (self.hash, &self.key)
    }

    fn child_at(&self, level: u32) -> usize {
        child_at(self.key.path(self.hash), level)
    }
}

fn child_at(path: u128, level: u32) -> usize {
    (path << (level * BITS_PER_LEVEL) >> (u128::BITS - BITS_PER_LEVEL)) as usize
}

/// A plain scan, whose loads do not wait for each other.
fn position_of<K: TableKey, V>(entries: &[Entry<K, V>], hash: K::Hash, key: &K) -> Option<usize> {
    entries.iter().position(|entry| entry.hash == hash && entry.key == *key)
}

impl<K: TableKey, V: Clone> Subtree<K, V> {
    /// Takes the next `count` entries, which are sorted and agree in their first `level` levels.
    fn build(entries: &mut std::vec::IntoIter<Entry<K, V>>, count: usize, level: u32) -> Self {
        if count <= MOST_IN_LEAF || level == LEVELS {
            return Self::Leaf(entries.take(count).collect());
        }
        let mut left = count;
        Self::Branch(Arc::new(array::from_fn(|child| {
            let count = entries.as_slice()[..left].partition_point(|entry| entry.child_at(level) == child);
            left -= count;
            Self::build(entries, count, level + 1)
        })))
    }

    fn of(entries: Vec<Entry<K, V>>, level: u32) -> Self {
        let count = entries.len();
        Self::build(&mut entries.into_iter(), count, level)
    }

    fn insert(&mut self, entry: Entry<K, V>, level: u32) -> Option<V> {
        let entries = match self {
            Self::Branch(children) => {
                return Arc::make_mut(children)[entry.child_at(level)].insert(entry, level + 1);
            }
            Self::Leaf(entries) => entries,
        };
        if let Some(position) = position_of(entries, entry.hash, &entry.key) {
            return Some(mem::replace(&mut Arc::make_mut(entries)[position].value, entry.value));
        }
        let (before, after) =
            entries.split_at(entries.partition_point(|other| other.order() < entry.order()));
        let all = before.iter().cloned().chain([entry]).chain(after.iter().cloned());
        *self = if entries.len() < MOST_IN_LEAF {
            Self::Leaf(all.collect())
        } else {
            Self::of(all.collect(), level)
        };
        None
    }

    fn remove(&mut self, hash: K::Hash, key: &K, level: u32) -> Option<V> {
        match self {
            Self::Leaf(entries) => {
                let position = position_of(entries, hash, key)?;
                let old = entries[position].value.clone();
                *entries = entries[..position].iter().chain(&entries[position + 1..]).cloned().collect();
                Some(old)
            }
            Self::Branch(children) => {
                let old =
                    Arc::make_mut(children)[child_at(key.path(hash), level)].remove(hash, key, level + 1);
                self.merge_if_small();
                old
            }
        }
    }

    fn merge_if_small(&mut self) {
        let Self::Branch(children) = self else { return };
        let leaves = children.iter().map(Self::as_leaf);
        let count: Option<usize> = leaves.clone().map(|leaf| leaf.map(<[_]>::len)).sum();
        if count.is_some_and(|count| count <= MOST_IN_LEAF / 2) {
            *self = Self::Leaf(leaves.flatten().flatten().cloned().collect());
        }
    }

    fn as_leaf(&self) -> Option<&[Entry<K, V>]> {
        match self {
            Self::Leaf(entries) => Some(entries),
            Self::Branch(_) => None,
        }
    }
}

impl<K: TableKey, V> Default for Table<K, V> {
    fn default() -> Self {
        Self { root: None, len: 0 }
    }
}

impl<K: TableKey, V> Table<K, V> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        let mut subtree = self.root.as_ref()?;
        let hash = key.hash_for_table();
        let path = key.path(hash);
        let mut level = 0;
        loop {
            match subtree {
                Subtree::Branch(children) => subtree = &children[child_at(path, level)],
                Subtree::Leaf(entries) => return Some(&entries[position_of(entries, hash, key)?].value),
            }
            level += 1;
        }
    }

    pub fn contains_key(&self, key: &K) -> bool {
        self.get(key).is_some()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.leaves_from(0).flatten().map(|entry| (&entry.key, &entry.value))
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.iter().map(|(key, _)| key)
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.iter().map(|(_, value)| value)
    }

    /// The leaf that the path leads to, and all after it.
    fn leaves_from(&self, path: u128) -> Leaves<'_, K, V> {
        let mut unvisited = vec![self.root.as_slice().iter()];
        let mut level = 0;
        while let Some(siblings) = unvisited.last_mut()
            && let Some(Subtree::Branch(children)) = siblings.as_slice().first()
        {
            siblings.next();
            unvisited.push(children[child_at(path, level)..].iter());
            level += 1;
        }
        Leaves { unvisited }
    }
}

impl<K: TableKey<Hash = ()>, V> Table<K, V> {
    pub fn range(&self, range: impl RangeBounds<K>) -> impl Iterator<Item = (&K, &V)> {
        let path = match range.start_bound() {
            Bound::Included(start) | Bound::Excluded(start) => start.path(()),
            Bound::Unbounded => 0,
        };
        let from_start = (range.start_bound().cloned(), Bound::Unbounded);
        self.leaves_from(path)
            .flatten()
            .skip_while(move |entry| !from_start.contains(&entry.key))
            .take_while(move |entry| range.contains(&entry.key))
            .map(|entry| (&entry.key, &entry.value))
    }
}

struct Leaves<'a, K: TableKey, V> {
    /// For each level down to the present one, the subtrees that are still to come.
    unvisited: Vec<slice::Iter<'a, Subtree<K, V>>>,
}

impl<'a, K: TableKey, V> Iterator for Leaves<'a, K, V> {
    type Item = &'a [Entry<K, V>];

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match self.unvisited.last_mut()?.next() {
                Some(Subtree::Leaf(entries)) => return Some(entries),
                Some(Subtree::Branch(children)) => self.unvisited.push(children.iter()),
                None => drop(self.unvisited.pop()),
            }
        }
    }
}

impl<K: TableKey, V: Clone> Map<K, V> for Table<K, V> {
    fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        let mut subtree = self.root.as_mut()?;
        let hash = key.hash_for_table();
        let path = key.path(hash);
        let mut level = 0;
        loop {
            match subtree {
                Subtree::Branch(children) => subtree = &mut Arc::make_mut(children)[child_at(path, level)],
                Subtree::Leaf(entries) => {
                    let position = position_of(entries, hash, key)?;
                    return Some(&mut Arc::make_mut(entries)[position].value);
                }
            }
            level += 1;
        }
    }

    fn insert(&mut self, key: K, value: V) -> Option<V> {
        let root = self.root.get_or_insert_with(|| Subtree::Leaf(Arc::default()));
        let old = root.insert(Entry::new(key, value), 0);
        self.len += usize::from(old.is_none());
        old
    }

    fn remove(&mut self, key: &K) -> Option<V> {
        // Removing copies the path to the key, even if that is not there.
        self.get(key)?;
        self.len -= 1;
        self.root.as_mut()?.remove(key.hash_for_table(), key, 0)
    }
}

/// Each key must come once.
impl<K: TableKey, V: Clone> FromIterator<(K, V)> for Table<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut entries: Vec<_> = entries.into_iter().map(|(key, value)| Entry::new(key, value)).collect();
        entries.sort_unstable_by(|one, other| one.order().cmp(&other.order()));
        Self { len: entries.len(), root: (!entries.is_empty()).then(|| Subtree::of(entries, 0)) }
    }
}

impl<K: TableKey, V: PartialEq> PartialEq for Table<K, V> {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl<K: TableKey + fmt::Debug, V: fmt::Debug> fmt::Debug for Table<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
