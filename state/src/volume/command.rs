//! Commands on volumes, plugins, claims and the calls to storage.

use std::{sync::Arc, time::Duration};

use super::{
    calls, claims, overrides, plugins,
    release::ClaimRules,
    volumes::{self, Deregistration},
};
use crate::model::{
    AllocId, Answer, Applied, AttachmentKey, AuditInfo, CallId, Name, NodeId, PendingCall, PluginInstance,
    Txn, VolumeKey, VolumeSpec,
};

#[derive(Clone, Debug)]
pub enum VolumeCommand {
    /// Registers or updates all of these, or none.
    Register(Vec<(VolumeKey, Arc<VolumeSpec>)>),
    Deregister {
        volume: VolumeKey,
        force: bool,
    },
    /// Denies new claims for that long, while the storage is destroyed.
    MarkDeleting {
        volume: VolumeKey,
        span: Option<Duration>,
    },
    /// These, and no others, are the controllers that the host reaches by itself.
    HostControllers(Vec<PluginInstance>),
    DeletePlugin {
        plugin: Name,
    },
    Claim {
        node: NodeId,
        alloc: AllocId,
        volume: Name,
    },
    /// Frees the claims there that may be freed now.
    AdvanceClaims {
        at: AttachmentKey,
        rules: ClaimRules,
    },
    /// Has every failed call tried again at once.
    RetryCalls,
    Detach {
        at: AttachmentKey,
        audit: AuditInfo,
    },
    /// Takes back an operator's approval of a detach, for the claims that it has not freed.
    WithdrawDetach {
        at: AttachmentKey,
    },
    ForceRelease {
        at: AttachmentKey,
        alloc: Option<AllocId>,
        audit: AuditInfo,
    },
    /// Stores a call, if it is the one that is due. Only then may it go out.
    IssueCall {
        at: AttachmentKey,
        call: PendingCall,
        rules: ClaimRules,
    },
    CallAnswered {
        at: AttachmentKey,
        call: CallId,
        answer: Box<Answer>,
    },
}

impl VolumeCommand {
    pub(crate) fn apply(&self, txn: &mut Txn<'_>) -> Applied {
        match self {
            Self::Register(volumes) => volumes::register(txn, volumes),
            Self::Deregister { volume, force } => {
                let mode = if *force { Deregistration::Forced } else { Deregistration::OnlyIfReleased };
                volumes::deregister(txn, volume, mode)
            }
            Self::MarkDeleting { volume, span } => volumes::mark_deleting(txn, volume, *span),
            Self::HostControllers(controllers) => plugins::host_controllers(txn, controllers),
            Self::DeletePlugin { plugin } => plugins::delete(txn, plugin),
            Self::Claim { node, alloc, volume } => claims::take(txn, *node, *alloc, volume),
            Self::AdvanceClaims { at, rules } => claims::advance(txn, at, rules),
            Self::RetryCalls => claims::retry_all(txn),
            Self::Detach { at, audit } => overrides::detach(txn, at, audit),
            Self::WithdrawDetach { at } => overrides::withdraw_detach(txn, at),
            Self::ForceRelease { at, alloc, audit } => overrides::force_release(txn, at, *alloc, audit),
            Self::IssueCall { at, call, rules } => calls::issue(txn, at, *call, rules),
            Self::CallAnswered { at, call, answer } => calls::answered(txn, at, *call, answer),
        }
    }
}
