//! Which allocation holds an index of its group.

use std::sync::Arc;

use super::State;
use crate::model::{Alloc, JobKey};

/// The allocation that fills an index of a service or batch group.
pub(crate) fn holder_of<'s>(
    state: &'s State,
    job: &JobKey,
    group: &str,
    index: u32,
) -> Option<&'s Arc<Alloc>> {
    state
        .tally(job, group)
        .open_in(index)
        .filter_map(|id| state.alloc(id))
        .find(|alloc| alloc.desired.membership.fills_index())
}
