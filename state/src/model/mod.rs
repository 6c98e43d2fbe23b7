//! IDs, time, the stored records, their indexes, and the reasons for waiting. It imports no other folder.

mod collections;
mod ids;
mod outcome;
mod reason;
mod record;
mod refusal;
mod state;
mod time;

pub use collections::{NameMap, SortedMap, SortedSet};
pub use ids::{
    AllocId, CallId, ClusterId, DEFAULT_NAMESPACE, DeploymentId, EvalId, FleetDrainId, IdSource, Index,
    IntentId, JobKey, Name, NodeId, SessionId, TokenId, ids_starting_with,
};
pub(crate) use outcome::Applied;
pub use outcome::{Outcome, Stamp};
pub(crate) use reason::unverified_stop;
pub use reason::{
    ActionState, ActionWait, Advice, ClaimBlocker, ClaimConflict, ClaimWait, Crash, FeedGap, Holder,
    HostWait, MaintenanceWait, Retry, Upcoming, UpcomingEvent, Wait,
};
pub use record::{
    ANONYMOUS, Access, AgentSession, Alloc, AllocTemplate, Answer, Area, AttachedNode, Attachment,
    AttachmentKey, AttachmentMode, Attempt, AuditInfo, BootId, BudgetBreach, CallKind, Capability, Claim,
    ClaimPhase, ClientStatus, ClusterInfo, Code, Constraint, Contradiction, CurrentDomain, Deadline,
    DelayFunction, Deployment, DeploymentStatus, Desired, Disconnect, Drain, DrainSpec, DrainStatus, Eval,
    EvalStatus, Failing, Failure, FailureCause, FailureDomain, FenceAttempt, FleetDrain, FleetDrainStatus,
    FleetMember, FleetOptions, FleetPhase, Grants, Group, GroupProgress, Hidden, HistoryEntry, HistoryEvent,
    HookOutcome, HookPurpose, HookRun, HostAlloc, HostAnswer, HostCall, HostCallKind, HostClaim, HostFeed,
    HostLiveness, HostNode, HostPhase, Intent, IntentKey, IntentKind, IntentStatus, Job, JobKind, JobSpec,
    Key, Labels, LastDrain, Level, Logs, Membership, Modes, MountOptions, NamedNode, Namespace, Node,
    NodeEvent, NodeEventKind, NodeLoss, NodeStatus, Observed, Operator, OperatorOverride, Outbox, Pace,
    PendingCall, PlacementFailure, Plugin, PluginInstance, PluginKind, PluginTask, Policy, Presence, Profile,
    Progress, Provisioning, PublishState, Reconcile, Record, Removal, RemovalCause, RemovalMethod,
    ReplacementHold, Reschedule, Resources, Restart, Rollout, RuleMark, SecretHash, Source, Stage, Standing,
    StopReason, StuckKind, Target, Task, TaskEvent, TaskPhase, TaskState, TaskStates, Token, TokenKind,
    Trigger, Unknown, Unplaced, Volume, VolumeEvent, VolumeKey, VolumeMount, VolumeRequest, VolumeSpec,
    limits, scrub,
};
pub(crate) use record::{Checker, Share};
pub use record::{Groups, Interner, Probe, ProbeTarget, ProbeUrl, ProbeUrlError, RecordChange};
pub use refusal::{IdentityRefusal, Refusal};
#[cfg(feature = "testing")]
pub use state::visits;
pub use state::{
    Changes, GcCategory, GroupTally, JobStatus, NodeClassIndex, PluginTally, Readiness, State, Topic,
    VolumeTally, WaitingJobs,
};
pub(crate) use state::{ClassHash, Demand, Txn, holder_of};
pub use time::{ClockOffset, TimeOfDay, Timestamp, nanos};
