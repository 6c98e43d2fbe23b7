//! Maps and sets that are cloned in constant time and copied on write, so that a clone of the state is a snapshot.
//!
//! | Type | For |
//! |---|---|
//! | [`Table`] | The records and totals of which there are many, found by an ID or by a job's key |
//! | [`SortedMap`], [`SortedSet`] | Every other index. Most hold a few entries, and take only the memory for those |
//!
//! [`NameMap`] is for the few entries within one record.

mod name_map;
mod sorted;
mod table;
#[cfg(test)]
mod tests;

pub use name_map::NameMap;
pub use sorted::{SortedMap, SortedSet};
pub(crate) use table::{Table, TableKey};

/// What the helpers for indexes need of a map.
pub(crate) trait Map<K, V> {
    fn get_mut(&mut self, key: &K) -> Option<&mut V>;
    fn insert(&mut self, key: K, value: V) -> Option<V>;
    fn remove(&mut self, key: &K) -> Option<V>;
}
