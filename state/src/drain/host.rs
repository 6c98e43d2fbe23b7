//! What a drain needs from the host in attached mode: a cordon before it begins, and a listing before it ends.

use crate::model::{
    AllocId, Drain, IntentKind, IntentStatus, Node, Presence, RemovalCause, Stage, State, Target, Txn,
};

/// Whether the host has been seen to place no more work on the node, with no request to the contrary under way.
pub fn is_cordoned(state: &State, node: &Node) -> bool {
    let Some(host) = node.host else { return false };
    if host.presence != Presence::Known || host.is_schedulable {
        return false;
    }
    state.intent_at(node.id, Target::Eligibility).is_none_or(|intent| intent.kind != IntentKind::Uncordon)
}

/// Whether the state holds all that the host has on the node.
pub(crate) fn is_fully_observed(state: &State, node: &Node) -> bool {
    !state.awaits_sync() && node.host.is_some_and(|host| host.is_projected)
}

/// Whether the observations show a drain with nothing left to do. They may be late, so this is not yet proof.
pub(crate) fn looks_drained(state: &State, node: &Node) -> bool {
    let Some(drain) = node.drain else { return false };
    drain.stages().last() == Some(&drain.stage) && is_cordoned(state, node) && is_empty(state, node, &drain)
}

/// Work on a down node counts too: only the host can say that it is gone.
fn is_empty(state: &State, node: &Node, drain: &Drain) -> bool {
    let is_drained = |stage: Stage| drain.stages().contains(&stage);
    !state.assigned_to(node.id).any(|alloc| is_drained(alloc.stage()))
        && !state.claims_on(node.id).any(|(.., claim)| is_drained(claim.stage))
}

/// Whether a listing that was asked for after the cordon has shown the node empty.
pub(super) fn is_confirmed_empty(state: &State, node: &Node) -> bool {
    let inspection = state.intent_at(node.id, Target::Emptiness);
    looks_drained(state, node)
        && inspection.is_some_and(|intent| intent.progress.status == IntentStatus::Confirmed)
}

/// Asks the host to remove these allocations, whatever their budgets.
pub(super) fn evict(txn: &mut Txn<'_>, node: &Node, allocs: &[AllocId]) {
    let is_overdue = node.drain.is_some_and(|drain| drain.is_overdue(txn.now));
    let cause = if is_overdue { RemovalCause::Deadline } else { RemovalCause::Stage };
    for id in allocs {
        if let Some(alloc) = txn.alloc(*id) {
            let removal = txn.direct_removal(alloc, cause);
            txn.start_intent(node, IntentKind::Remove(removal));
        }
    }
}
