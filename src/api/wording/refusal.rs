//! The next step after a refused command.

use unmoor_state::model::{IdentityRefusal, Refusal};

use super::{Audience, shell::unmoor_volume};

/// The cause of the refusal, and the next step if the audience has one.
pub(crate) fn text(refusal: &Refusal, audience: Audience) -> String {
    let next_step = match audience {
        Audience::Operator => operator_step(refusal),
        Audience::Embedder => embedder_step(refusal).map(String::from),
    };
    match next_step {
        Some(next_step) => format!("{refusal}; {next_step}"),
        None => refusal.to_string(),
    }
}

fn operator_step(refusal: &Refusal) -> Option<String> {
    let step = match refusal {
        Refusal::NoSuchNode(_) => "`nomad node status` lists the nodes".into(),
        Refusal::NoSuchJob(_) => "`nomad job status -namespace='*'` lists the jobs".into(),
        Refusal::NoSuchAlloc(_) => "`nomad job allocs JOB` lists a job's allocations".into(),
        Refusal::NoSuchNamespace(_) => "`nomad namespace apply` creates one".into(),
        Refusal::NoSuchVolume(_) => "`nomad volume status` lists the volumes".into(),
        Refusal::NoSuchPlugin(_) | Refusal::UnknownPlugin(_) => {
            "`nomad plugin status` lists the plugins".into()
        }
        Refusal::NoSuchPolicy(_) => "`nomad acl policy list` lists them".into(),
        Refusal::NoSuchToken(_) => "`nomad acl token list` lists their accessor IDs".into(),
        Refusal::NoSuchFleetDrain(_) => "`unmoor fleet list` lists them".into(),
        Refusal::JobTypeChanged(_) => "remove it with `nomad job stop -purge` first".into(),
        Refusal::NodeIsDraining { node, .. } => {
            format!("cancel the drain with `nomad node drain -disable {}`", node.short())
        }
        Refusal::NodeInFleetDrain { fleet_drain, .. } => {
            let id = fleet_drain.short();
            format!("end it with `unmoor fleet cancel {id}`, or carry it on with `unmoor fleet resume {id}`")
        }
        Refusal::NodeInCancelledStep { node, .. } => {
            format!("once that is over, run `unmoor drain --cancel {}`", node.short())
        }
        Refusal::NodeNotAtStep { fleet_drain, .. } => {
            format!("see `unmoor fleet status {}`", fleet_drain.short())
        }
        Refusal::VolumeNotReleased { volume, .. } => format!(
            "`unmoor explain volume {}` says why; -force forgets it and detaches nothing",
            unmoor_volume(volume)
        ),
        Refusal::Identity(identity) => identity_step(*identity).into(),
        Refusal::Invalid(_)
        | Refusal::WrongSecret(_)
        | Refusal::WrongRevision { .. }
        | Refusal::Conflict(_)
        | Refusal::Stale(_) => return None,
    };
    Some(step)
}

/// What an operator can do about an agent that the server refuses.
pub(crate) fn identity_step(refusal: IdentityRefusal) -> &'static str {
    match refusal {
        IdentityRefusal::OtherCluster => {
            "restore this server with `unmoor server --restore FILE`, give the agent its own server, \
             or start the agent with --new-identity"
        }
        IdentityRefusal::DuplicateAgent => "start it with --new-identity to join as a node of its own",
        IdentityRefusal::SessionPending => "if that machine is off, fence the node",
    }
}

fn embedder_step(refusal: &Refusal) -> Option<&'static str> {
    let step = match refusal {
        Refusal::NoSuchNode(_) => "`Engine::nodes` lists the nodes",
        Refusal::NoSuchJob(_) => "`Engine::jobs` lists the jobs",
        Refusal::NoSuchAlloc(_) => "`Engine::allocations` lists a job's allocations",
        Refusal::NoSuchVolume(_) => "`Engine::register_volume` adds one",
        Refusal::NoSuchPlugin(_) | Refusal::UnknownPlugin(_) => {
            "first call `Engine::register_node` with a node that has the plugin"
        }
        Refusal::NoSuchFleetDrain(_) => "`Engine::fleet_drains` lists them",
        Refusal::JobTypeChanged(_) => "remove it with `Engine::stop_job` and `Engine::collect` first",
        Refusal::NodeIsDraining { .. } => "cancel the drain with `Engine::cancel_drain`",
        Refusal::NodeInFleetDrain { .. } => "let that finish, or call `Engine::cancel_fleet_drain`",
        Refusal::NodeInCancelledStep { .. } => "once that is over, call `Engine::cancel_drain`",
        Refusal::NodeNotAtStep { .. } => "`Engine::fleet_drains` shows each node's phase",
        Refusal::VolumeNotReleased { .. } => "`Engine::explain_volume` says why",
        Refusal::Identity(IdentityRefusal::SessionPending) => "if that machine is off, call `Engine::fence`",
        Refusal::Identity(IdentityRefusal::OtherCluster | IdentityRefusal::DuplicateAgent)
        | Refusal::NoSuchNamespace(_)
        | Refusal::NoSuchPolicy(_)
        | Refusal::NoSuchToken(_)
        | Refusal::Invalid(_)
        | Refusal::WrongSecret(_)
        | Refusal::WrongRevision { .. }
        | Refusal::Conflict(_)
        | Refusal::Stale(_) => return None,
    };
    Some(step)
}
