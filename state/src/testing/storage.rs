//! Volumes in the test cluster. Tests play the plugin, one call at a time.

use std::sync::Arc;

use super::{Cluster, service};
use crate::{command::*, explain::*, model::*, volume::*};

pub const PLUGIN: &str = "disks";

pub fn volume(id: &str) -> VolumeKey {
    VolumeKey::new(DEFAULT_NAMESPACE, id)
}

/// A volume that can be mounted in every access mode.
pub fn disk(id: &str) -> VolumeSpec {
    let capabilities =
        Access::SPELLINGS.map(|(_, access)| Modes { access, medium: AttachmentMode::FileSystem }).into();
    VolumeSpec { external_id: id.into(), plugin: PLUGIN.into(), capabilities, ..VolumeSpec::default() }
}

pub fn register_volume(id: &str, spec: VolumeSpec) -> Command {
    Command::Volume(VolumeCommand::Register(vec![(volume(id), Arc::new(spec))]))
}

pub fn controller(capabilities: &[Capability]) -> PluginInstance {
    PluginInstance {
        capabilities: capabilities.iter().copied().collect(),
        ..PluginInstance::new(PLUGIN, PluginKind::Controller, "")
    }
}

pub fn node_plugin(node_name: &str) -> PluginInstance {
    PluginInstance::new(PLUGIN, PluginKind::Node, &format!("ext-{node_name}"))
}

/// A service whose one allocation writes to the volume `data`.
pub fn database(change: impl FnOnce(&mut Group)) -> JobSpec {
    service(1, |group| {
        group.volumes.push(VolumeRequest::new("data", "data"));
        change(group);
    })
}

pub fn claim(alloc: &Alloc, volume: &str) -> Command {
    Command::Volume(VolumeCommand::Claim { node: alloc.node, alloc: alloc.id, volume: volume.into() })
}

impl Cluster {
    /// A node with no capacity that runs a controller.
    pub fn add_controller(&mut self, capabilities: &[Capability]) -> NodeId {
        self.add_node_with(0, |profile| profile.plugins.push(controller(capabilities)))
    }

    pub fn add_storage_node(&mut self, capacity: u64) -> NodeId {
        self.add_node_with(capacity, |profile| profile.plugins.push(node_plugin(&profile.name)))
    }

    pub fn admission(&self, alloc: &Alloc, volume: &str) -> Admission {
        let (alloc, key, request) = claimant(&self.state, alloc.node, alloc.id, volume).unwrap();
        admission(&self.state, alloc, &key, request, self.now)
    }

    /// The first call that is due, with its attachment and the node that would carry it out.
    pub fn due(&self) -> Option<(AttachmentKey, CallKind, Option<NodeId>)> {
        self.state.attachments().find_map(|attachment| {
            let (kind, via) = review(&self.state, attachment, &self.rules, self.now).call?;
            Some((attachment.key(), kind, via))
        })
    }

    /// Sends the call that is due, and leaves it unanswered.
    pub fn issue(&mut self) -> (AttachmentKey, PendingCall) {
        let (at, kind, via) = self.due().expect("a call is due");
        let call = PendingCall::new(self.ids.fresh(), kind, via, self.rules.call_timeout, self.now);
        self.run(VolumeCommand::IssueCall { at: at.clone(), call, rules: self.rules });
        (at, call)
    }

    pub fn answer(&mut self, (at, call): (AttachmentKey, PendingCall), answer: Answer) {
        self.run(VolumeCommand::CallAnswered { at, call: call.id, answer: Box::new(answer) });
    }

    /// Sends the call that is due, and answers it so. Returns its kind and the node that it was about.
    pub fn call(&mut self, code: Code) -> (CallKind, NodeId) {
        let (at, call) = self.issue();
        self.answer((at.clone(), call), Answer::failed(code, ""));
        (call.kind, at.node)
    }

    /// The plugin does all that it is asked. Returns what that was.
    pub fn serve_calls(&mut self) -> Vec<(CallKind, NodeId)> {
        std::iter::from_fn(|| self.due().map(|_| self.call(Code::Ok))).take(1000).collect()
    }

    /// The allocation's node claims the volume, gets it and reports the allocation healthy.
    pub fn mount(&mut self, alloc: &Alloc, volume: &str) {
        self.run(claim(alloc, volume));
        self.serve_calls();
        assert_eq!(self.admission(alloc, volume), Admission::Granted);
        self.report(alloc, ClientStatus::Running, Some(true));
    }

    /// The allocations that hold a claim on the volume.
    pub fn holders(&self, id: &str) -> Vec<AllocId> {
        self.state
            .attachments_of(&volume(id))
            .flat_map(|attachment| attachment.claims.keys().copied())
            .collect()
    }

    /// What the first claim or pending detach on the node waits for.
    pub fn blocker_on(&self, node: NodeId) -> Option<ClaimBlocker> {
        let reports = explain_attachment(
            &self.state,
            self.state.attachments_on(node).next()?,
            &|_| self.rules,
            self.now,
        );
        reports.into_iter().next().map(|report| report.wait.blocker)
    }
}
