//! A server's health, which depends on its role.

use super::state::{LeaderState, Role, RoleContext};
use crate::api::{ActorStatus, Health, wording::blocked_calls_text};

pub fn report(leader_state: &LeaderState, role_context: &RoleContext) -> Health {
    let context = &role_context.context;
    let state = context.store.snapshot();
    let health = context.health();
    let mut problems = outages(leader_state, role_context, &health);
    if state.awaits_sync() {
        problems.push("the host has given no full sync since the start, or since its feed broke".into());
    }
    let is_ok = problems.is_empty();
    if is_ok {
        problems.extend(leader_state.election.borrow().error.clone());
    }
    problems.extend(blocked_calls_text(&context.host.blocked_calls()));
    let braked_nodes = state.braked_nodes().count();
    let counts = [
        (health.actors.values().map(|status| status.set_aside.len()).sum(), "keys set aside"),
        (health.abandoned_threads as usize, "threads stuck in a loop"),
        (braked_nodes, "nodes held by the brake"),
    ];
    for (count, what) in counts {
        if count > 0 {
            problems.push(format!("{what}: {count}"));
        }
    }
    Health {
        is_ok,
        problems,
        is_leader: leader_state.is_current(role_context),
        has_ended: false,
        awaits_sync: state.awaits_sync(),
        actors: ActorStatus::all(context, &state, &health),
        store_fault: health.store_fault,
        abandoned_threads: health.abandoned_threads,
        braked_nodes,
    }
}

fn outages(
    leader_state: &LeaderState,
    role_context: &RoleContext,
    health: &unmoor_actors::Health,
) -> Vec<String> {
    if !leader_state.knows_a_leader(role_context) {
        return vec![leader_state.no_leader()];
    }
    match role_context.role {
        Role::Follower(_) => Vec::new(),
        Role::Alone | Role::Leader => health.outages(),
    }
}
