//! Everything that can be asked of the state.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use crate::{
    AgentSession, AllocId, Answer, AttachmentKey, Call, CallId, ClientStatus, ClockOffset, DeploymentId,
    DrainSpec, EvalId, IdSource, Index, JobKey, JobSpec, Key, Labels, Name, NodeId, PluginInstance, Policy,
    Profile, RollId, SecretHash, SessionId, Source, StopReason, TaskStates, Timestamp, Token, TokenId,
    TokenKind, Unplaced, VolumeKey, VolumeSpec,
    plan::{Ages, ClaimRules},
};

/// The time and the fresh IDs that one command is applied with.
#[derive(Clone, Debug)]
pub struct Stamp {
    pub now: Timestamp,
    pub ids: IdSource,
}

#[derive(Clone, Debug)]
pub enum Command {
    /// A server has begun to lead. It restarts every safety wait, since it cannot know how much of one has passed.
    RestartSafetyWaits {
        /// For calls that were stored with no time-out of their own.
        call_timeout: Duration,
    },
    /// The server has been unable to hear from nodes, so no `lost_after` window ends sooner than this from now.
    ExtendDisconnectWindows {
        at_least: Duration,
    },
    /// Stores the offset, and gives the cluster an ID if it has none.
    SetClockOffset(ClockOffset),
    PutNamespace {
        name: Name,
        description: String,
        meta: Labels,
    },
    DeleteNamespace {
        name: Name,
    },

    RegisterJob(Submission),
    StopJob {
        job: JobKey,
        purge: bool,
        skip_shutdown_delay: bool,
    },
    EvaluateJob {
        job: JobKey,
        force_reschedule: bool,
    },
    /// Stops one allocation, and has it replaced.
    StopAlloc {
        alloc: AllocId,
        skip_shutdown_delay: bool,
    },

    RegisterNode {
        node: NodeId,
        secret: SecretHash,
        profile: Arc<Profile>,
        session: SessionChange,
    },
    /// A heartbeat that may change the node's status. Others never reach the store.
    Heartbeat {
        node: NodeId,
    },
    Report {
        node: NodeId,
        updates: Vec<AllocUpdate>,
    },
    SetEligibility {
        node: NodeId,
        eligible: bool,
    },
    EvaluateNode {
        node: NodeId,
    },
    PurgeNode {
        node: NodeId,
    },

    /// Starts or updates a drain. Empty `meta` keeps what an ongoing drain has.
    Drain {
        node: NodeId,
        spec: DrainSpec,
        meta: Labels,
        by: Option<TokenId>,
    },
    CancelDrain {
        node: NodeId,
        mark_eligible: bool,
        meta: Labels,
        by: Option<TokenId>,
    },
    /// Takes a drain as far as it can go now.
    AdvanceDrain {
        node: NodeId,
        stage_grace: Duration,
    },

    /// Starts or updates the drains of all of these, or of none.
    DrainAll {
        nodes: BTreeSet<NodeId>,
        spec: DrainSpec,
        by: Option<TokenId>,
    },
    /// The node is about to be shut down.
    DrainSelf {
        node: NodeId,
        within: Duration,
    },
    /// It is back.
    UndoOwnDrain {
        node: NodeId,
    },
    StartRoll(NewRoll),
    /// Takes a roll as far as it can go now.
    AdvanceRoll {
        roll: RollId,
    },
    SteerRoll {
        roll: RollId,
        steer: Steer,
    },
    /// News of the operator's step for an empty node.
    RollStep {
        roll: RollId,
        node: NodeId,
        news: StepNews,
    },
    /// The node's heartbeat expired. With `brake`, its work is left as it is.
    NodeSilent {
        node: NodeId,
        brake: bool,
    },
    /// The brake lets go of a node that is still silent.
    LiftBrake {
        node: NodeId,
    },
    /// The machine is declared powered off.
    Fence {
        node: NodeId,
        reason: String,
    },

    /// Registers or updates all of these, or none.
    RegisterVolumes(Vec<(VolumeKey, Arc<VolumeSpec>)>),
    DeregisterVolume {
        volume: VolumeKey,
        force: bool,
    },
    /// Bars claims for that long, while the storage is destroyed.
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
        word: Override,
    },
    /// Takes back an operator's approval of a detach, for the claims that it has not freed.
    WithdrawDetach {
        at: AttachmentKey,
    },
    ForceRelease {
        at: AttachmentKey,
        alloc: Option<AllocId>,
        word: Override,
    },
    /// Stores a call, if it is the one that is due. Only then may it go out.
    IssueCall {
        at: AttachmentKey,
        call: Call,
        rules: ClaimRules,
    },
    CallAnswered {
        at: AttachmentKey,
        call: CallId,
        answer: Box<Answer>,
    },
    /// Brings the job's running deployment up to date.
    AdvanceDeployment {
        job: JobKey,
    },
    FailDeployment {
        deployment: DeploymentId,
    },
    /// Forgets those of these records that are still garbage.
    Collect {
        keys: Vec<Key>,
        ages: Ages,
    },
    PutPolicy(Arc<Policy>),
    DeletePolicy {
        name: Name,
    },
    Bootstrap {
        token: Arc<Token>,
        reset: Index,
    },
    CreateToken(Arc<Token>),
    UpdateToken {
        token: TokenId,
        name: String,
        kind: TokenKind,
        policies: Vec<Name>,
    },
    DeleteToken {
        token: TokenId,
    },
    /// The job watcher's moves.
    Migrate(Plan),
    /// The scheduler's work on a job. `verdict` is missing when the plan was cut short by its size.
    Schedule {
        plan: Plan,
        verdict: Option<Verdict>,
    },
}

/// It is refused unless the node's session is still `from`, or is `to` already.
#[derive(Clone, Debug, Default)]
pub struct SessionChange {
    pub from: Option<SessionId>,
    pub to: Option<Arc<AgentSession>>,
}

#[derive(Clone, Debug)]
pub struct NewRoll {
    pub id: RollId,
    pub title: String,
    pub nodes: BTreeSet<NodeId>,
    pub spec: DrainSpec,
    pub max_nodes: u32,
    pub has_step: bool,
    pub overrides_budgets: bool,
    pub by: Option<TokenId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Steer {
    Pause,
    Resume,
    /// Whoever began the steps that are under way is gone.
    ResumeAndRepeatSteps,
    /// From now on, its deadlines stop work even if that takes a service below its floor.
    ResumeAndOverrideBudgets,
    /// Also cancels the drains that are under way. Nodes that are empty stay out of service.
    Cancel,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StepNews {
    /// It is accepted from one runner only, so that two operators cannot both run the step. A runner
    /// other than 0 may say it again, as after a lost reply.
    Begun {
        runner: u64,
    },
    Done,
    Failed(String),
}

/// Who overrode the rules, and why.
#[derive(Clone, Debug, Default)]
pub struct Override {
    pub by: String,
    pub reason: String,
}

#[derive(Clone, Debug)]
pub struct Submission {
    pub job: JobKey,
    pub spec: Arc<JobSpec>,
    pub source: Option<Arc<Source>>,
    pub stopped: bool,
    /// Refuse unless the job is at this revision; 0 means that it must not exist.
    pub expect_revision: Option<Index>,
}

impl Submission {
    pub fn new(job: JobKey, spec: JobSpec) -> Self {
        Self { job, spec: Arc::new(spec), source: None, stopped: false, expect_revision: None }
    }
}

/// What a node says about one allocation.
#[derive(Clone, Debug)]
pub struct AllocUpdate {
    pub id: AllocId,
    pub status: ClientStatus,
    pub healthy: Option<bool>,
    pub tasks: Option<Arc<TaskStates>>,
    /// Rises with each of the node's reports, so that a late one can be told from a new one.
    pub sequence: Option<u64>,
}

/// Changes to one job's allocations. `apply` checks each step anew and skips those that no longer hold.
#[derive(Clone, Debug)]
pub struct Plan {
    pub job: JobKey,
    /// The job's revision when this was planned; `None` if it was purged.
    pub revision: Option<Index>,
    /// The evaluation that new allocations belong to.
    pub eval: EvalId,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Place(Placement),
    /// Ends an allocation's part in its group, with no replacement.
    Stop {
        alloc: AllocId,
        reason: StopReason,
    },
    /// Stops a copy for a drain although there is no room for its replacement yet.
    Vacate {
        alloc: AllocId,
    },
    /// Moves a running copy to the job's current version, with no restart.
    Update {
        alloc: AllocId,
    },
    /// Has the job evaluated again when the allocation may be replaced.
    Defer {
        alloc: AllocId,
        until: Timestamp,
    },
    /// Gives up on an unknown copy whose window has closed.
    Lose {
        alloc: AllocId,
    },
    /// Gives a returned copy its slot back, and stops whichever copy held it meanwhile.
    Restore {
        alloc: AllocId,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub id: AllocId,
    pub group: Name,
    pub slot: u32,
    pub node: NodeId,
    pub score: i32,
    /// [`State::returns_before`](crate::State::returns_before) for the node, as the planner saw it.
    pub returns_before: Option<usize>,
    /// The allocation that this one takes over from, and why.
    pub replaces: Option<(AllocId, Cause)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// It is on a draining node. Spends the `migrate` budget.
    Drain,
    /// It runs an older version. Spends the `update` budget.
    Update,
    /// It was stopped or lost, or it ended when it should have gone on.
    Vacancy,
    /// It failed, and this long was waited.
    Reschedule(Duration),
    /// Its node is silent, and this long was waited. It is not stopped.
    Cover(Duration),
}

/// How the evaluations behind a plan end.
#[derive(Clone, Debug)]
pub struct Verdict {
    pub evals: Vec<EvalId>,
    pub unplaced: Unplaced,
    /// The whole job was looked at, so an older blocked evaluation is out of date.
    pub whole_job: bool,
}

/// What a command did.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    /// The state's index after it.
    pub index: Index,
    /// The evaluations that it asked for.
    pub evals: Vec<EvalId>,
    /// How many steps of a plan no longer held.
    pub stale_steps: usize,
}
