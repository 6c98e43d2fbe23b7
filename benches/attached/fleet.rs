//! The fleet is computed from numbers and never held, so that the memory measured is the engine's.

use unmoor::attach::{Allocation, Group, Node, Observation};

pub const NODES: usize = 100_000;
const GROUP_SIZE: usize = 3;
const GROUPS: usize = 1_000_000_usize.div_ceil(GROUP_SIZE);
pub const ALLOCATIONS: usize = GROUPS * GROUP_SIZE;
/// A prime that does not divide `ALLOCATIONS`, so that steps of this size visit each allocation once.
const STRIDE: usize = 611_953;

pub fn listing() -> impl Iterator<Item = Observation> + Send {
    let nodes = (0..NODES).map(|number| node(number).into());
    let groups = (0..GROUPS).map(|number| Group::service(group_id(number), GROUP_SIZE as u32).into());
    let allocations = (0..ALLOCATIONS).map(|number| allocation(number).healthy(true).into());
    nodes.chain(groups).chain(allocations)
}

pub fn node_id(number: usize) -> String {
    format!("node-{number:06}")
}

fn group_id(number: usize) -> String {
    format!("shard-{number:06}")
}

pub fn allocation_id(number: usize) -> String {
    format!("shard-{:06}/replica-{}", number / GROUP_SIZE, number % GROUP_SIZE)
}

pub fn node(number: usize) -> Node {
    Node::new(node_id(number))
        .label("rack", format!("rack-{}", number / 40))
        .label("zone", format!("zone-{}", number % 3))
        .label("hardware", format!("generation-{}", number % 5))
}

pub fn allocation(number: usize) -> Allocation {
    Allocation::new(allocation_id(number), group_id(number / GROUP_SIZE), node_id(number % NODES))
}

pub fn allocations_on(node: usize) -> impl Iterator<Item = usize> {
    (node..ALLOCATIONS).step_by(NODES)
}

/// Another allocation of the same group.
pub fn sibling(number: usize) -> usize {
    number - number % GROUP_SIZE + (number + 1) % GROUP_SIZE
}

pub fn scattered_allocations() -> impl Iterator<Item = usize> {
    (0..ALLOCATIONS).map(|step| step * STRIDE % ALLOCATIONS)
}
