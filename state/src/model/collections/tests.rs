//! Each collection against the standard library's map, through growth and shrinking.

use std::collections::BTreeMap;

use proptest::{prelude::*, test_runner::RngSeed};
use uuid::Uuid;

use super::*;
use crate::model::{JobKey, NodeId};

/// IDs that differ in their highest bits, or only in their lowest, as those that people make up do.
fn id(number: u16) -> NodeId {
    let bits = u128::from(number);
    NodeId(Uuid::from_u128(if number.is_multiple_of(2) { bits.reverse_bits() } else { bits }))
}

/// Inserts or changes each of `added`, then removes each of `removed`. Calls `check` along the way.
fn follow_model<K: Ord + Clone, M: Map<K, u16> + Default + Clone>(
    added: &[K],
    removed: &[K],
    check: impl Fn(&M, &BTreeMap<K, u16>),
) {
    let mut map = M::default();
    let mut model = BTreeMap::new();
    let mut snapshots = Vec::new();
    for (step, key) in (0..).zip(added.iter().chain(removed).chain(added)) {
        if usize::from(step) >= added.len() {
            assert_eq!(map.remove(key), model.remove(key));
        } else if step % 3 == 0 {
            let replace = |value: &mut u16| std::mem::replace(value, step);
            assert_eq!(map.get_mut(key).map(replace), model.get_mut(key).map(replace));
        } else {
            assert_eq!(map.insert(key.clone(), step), model.insert(key.clone(), step));
        }
        if step % 23 == 0 {
            snapshots.push((map.clone(), model.clone()));
        }
    }
    snapshots.push((map, model));
    for (map, model) in &snapshots {
        check(map, model);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn maps_by_id_agree_with_a_btree_and_keep_their_snapshots(
        added in prop::collection::vec((0..300u16).prop_map(id), 0..400),
        removed in prop::collection::vec((0..300u16).prop_map(id), 0..100),
        ends in [(0..300u16).prop_map(id), (0..300u16).prop_map(id)],
    ) {
        let range = ends[0].min(ends[1])..=ends[0].max(ends[1]);
        follow_model(&added, &removed, |table: &Table<NodeId, u16>, model| {
            assert_eq!(table.len(), model.len());
            assert!(table.iter().eq(model));
            assert!(table.range(range.clone()).eq(model.range(range.clone())));
            assert!(added.iter().all(|key| table.get(key) == model.get(key)));
            assert_eq!(*table, model.clone().into_iter().rev().collect());
        });
        follow_model(&added, &removed, |map: &SortedMap<NodeId, u16>, model| {
            assert_eq!((map.len(), map.is_empty()), (model.len(), model.is_empty()));
            assert!(map.iter().eq(model));
            assert!(map.range(range.clone()).rev().eq(model.range(range.clone()).rev()));
            assert!(added.iter().all(|key| map.get(key) == model.get(key)));
            assert_eq!(*map, model.clone().into_iter().rev().collect());
        });
    }

    #[test]
    fn a_table_of_jobs_agrees_with_a_btree(numbers in prop::collection::vec(0..300u16, 0..400)) {
        let keys: Vec<JobKey> = numbers.iter().map(|number| JobKey::new("default", &number.to_string())).collect();
        follow_model(&keys, &[], |table: &Table<JobKey, u16>, model| {
            assert!(keys.iter().all(|key| table.get(key) == model.get(key)));
            assert_eq!(*table, model.clone().into_iter().collect());
        });
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Colliding(u16);

impl TableKey for Colliding {
    type Hash = u64;

    fn hash_for_table(&self) -> u64 {
        7
    }

    fn path(&self, hash: u64) -> u128 {
        hash.into()
    }
}

#[test]
fn keys_whose_hashes_collide_are_all_kept() {
    let keys: Vec<Colliding> = (0..100).map(Colliding).collect();
    follow_model(&keys, &[], |table: &Table<Colliding, u16>, model| assert!(table.iter().eq(model)));
}
