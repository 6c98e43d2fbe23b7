//! Advice as a command for an operator, or as a library call for an embedder.

use unmoor_state::model::{Advice, DEFAULT_NAMESPACE, NodeId};

use super::{
    Audience, Wording,
    shell::{nomad_arguments, nomad_volume, shell_operand, unmoor_volume},
};

const FORCE_REASON: &str = "the detach keeps failing";

impl Wording<'_> {
    /// The command or the call that follows the advice. `None` if the audience has none.
    pub(crate) fn advice(self, advice: &Advice) -> Option<String> {
        match self.audience {
            Audience::Operator => Some(self.command(advice)),
            Audience::Embedder => self.library_call(advice),
        }
    }

    /// Runs in a shell exactly as printed.
    pub(super) fn command(self, advice: &Advice) -> String {
        match advice {
            Advice::Fence { node } => format!("unmoor fence {}", self.id(*node)),
            Advice::ReleaseBrake => "unmoor brake release".into(),
            Advice::StopAlloc { job, alloc } => {
                format!("nomad alloc stop {}", nomad_arguments(&job.namespace, &self.id(*alloc)))
            }
            Advice::ForceReschedule { job } => {
                format!("nomad job eval -force-reschedule {}", nomad_arguments(&job.namespace, &job.id))
            }
            Advice::Detach { at } => {
                format!("nomad volume detach {} {}", nomad_volume(&at.volume), self.id(at.node))
            }
            Advice::ForceRelease { at } => format!(
                "unmoor volume release --node {} --force --reason '{FORCE_REASON}' {}",
                self.id(at.node),
                unmoor_volume(&at.volume)
            ),
            Advice::InspectNodes => "nomad node status".into(),
            Advice::InspectAlloc { job, alloc } => {
                format!("nomad alloc status {}", nomad_arguments(&job.namespace, &self.id(*alloc)))
            }
            Advice::InspectJob { job } => {
                format!("nomad job status {}", nomad_arguments(&job.namespace, &job.id))
            }
            Advice::InspectVolume { volume } => format!("nomad volume status {}", nomad_volume(volume)),
            Advice::InspectPlugin { plugin } => format!("nomad plugin status {}", shell_operand(plugin)),
            Advice::InspectFleetDrain { fleet_drain } => {
                format!("unmoor fleet status {}", fleet_drain.short())
            }
            Advice::InspectHistory { node } => format!("unmoor history --node {}", self.id(*node)),
        }
    }

    fn library_call(self, advice: &Advice) -> Option<String> {
        let call = match advice {
            Advice::Fence { node } => format!("Engine::fence({:?}, \"the machine is off\")", self.id(*node)),
            Advice::ReleaseBrake => "Engine::release_brake()".into(),
            Advice::StopAlloc { alloc, .. } => format!("Engine::stop_alloc({:?})", self.id(*alloc)),
            Advice::Detach { at } => {
                let volume = in_default_namespace(&at.volume.namespace, &at.volume.id)?;
                format!("Engine::detach({volume:?}, {:?})", self.id(at.node))
            }
            Advice::ForceRelease { at } => {
                let volume = in_default_namespace(&at.volume.namespace, &at.volume.id)?;
                format!("Engine::force_release({volume:?}, {:?}, {FORCE_REASON:?})", self.id(at.node))
            }
            Advice::InspectNodes => "Engine::nodes()".into(),
            Advice::InspectAlloc { job, .. } | Advice::InspectJob { job } => {
                format!("Engine::allocations({:?})", in_default_namespace(&job.namespace, &job.id)?)
            }
            Advice::InspectVolume { volume } => {
                format!("Engine::explain_volume({:?})", in_default_namespace(&volume.namespace, &volume.id)?)
            }
            Advice::InspectFleetDrain { .. } => "Engine::fleet_drains()".into(),
            Advice::InspectHistory { .. } => "Engine::hook_runs()".into(),
            Advice::ForceReschedule { .. } | Advice::InspectPlugin { .. } => return None,
        };
        Some(call)
    }

    /// Such as "run `unmoor fence 1a2b3c4d`".
    pub(super) fn fence(self, node: NodeId) -> String {
        match self.audience {
            Audience::Operator => format!("run `{}`", self.command(&Advice::Fence { node })),
            Audience::Embedder => "call `Engine::fence`".into(),
        }
    }

    pub(super) fn fence_if_off(self, node: NodeId) -> String {
        format!("if the machine is off, {}", self.fence(node))
    }

    /// The ways out for a node that the brake holds.
    pub(super) fn past_the_brake(self, node: NodeId) -> String {
        let brake = self.audience.pick("see `unmoor brake`", "see `Engine::release_brake`");
        format!("{brake}, or {}", self.fence_if_off(node))
    }
}

/// The ID that a typed call takes. Those calls reach only the default namespace.
fn in_default_namespace<'a>(namespace: &str, id: &'a str) -> Option<&'a str> {
    (namespace == DEFAULT_NAMESPACE).then_some(id)
}
