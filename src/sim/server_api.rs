//! How simulated nodes and their operator reach a server: one in this process, or a real one.

use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use tokio::time::Instant;
use unmoor_actors::Contact;
use unmoor_state::{
    drain::FleetControl,
    liveness::AllocUpdate,
    model::{
        AllocId, Answer, CallId, CallKind, DrainStatus, FleetDrainId, Index, JobKey, JobSpec, Name, NodeId,
        Profile, StopReason, VolumeKey, VolumeSpec,
    },
};

use super::scenario::RollTerms;
use crate::api::FleetDrain;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestError {
    /// The server said no, and would again.
    Refused,
    Unanswered,
}

pub type Reply<'a, T> = LocalBoxFuture<'a, Result<T, RequestError>>;

/// One entry of a node's list of allocations.
pub struct Assignment {
    pub id: AllocId,
    pub job: Name,
    pub index: u32,
    pub stop: Option<StopReason>,
    /// The allocation that it takes over from.
    pub after: Option<AllocId>,
}

/// A call to the storage plugin.
pub struct PluginCall {
    pub id: CallId,
    pub kind: CallKind,
    pub external_id: String,
    pub external_node: String,
    pub deadline: Instant,
}

/// What the operator asks for.
#[derive(Clone)]
pub enum Request {
    RunJob(JobKey, JobSpec),
    AddVolumes(Vec<(VolumeKey, VolumeSpec)>),
    Drain(NodeId, Option<Duration>),
    MakeEligible(NodeId),
    Fence(NodeId),
    Purge(NodeId),
    StartFleetDrain(FleetRequest),
    ControlFleetDrain(FleetDrainId, FleetControl),
    BeginStep(FleetDrainId, NodeId),
    FinishStep(FleetDrainId, NodeId),
}

/// Tells the server that a repeated `BeginStep` is from the same operator.
pub const STEP_RUNNER: u64 = 1;

#[derive(Clone)]
pub struct FleetRequest {
    /// For a server in this process. A real one makes up its own.
    pub id: FleetDrainId,
    pub nodes: Vec<NodeId>,
    pub deadline: Option<Duration>,
    pub max_nodes: u32,
    pub has_step: bool,
    pub overrides_budgets: bool,
    /// Set if the server runs its steps. Only a server in this process has the hooks for that.
    pub roll: Option<RollTerms>,
}

/// The server's own metrics, for the report. The checker never sees it.
#[derive(Clone, Copy, Default)]
pub struct ServerMetrics {
    pub records: u64,
    pub braked: u64,
    /// The braked nodes among them.
    pub disconnected: u64,
    pub passes: u64,
    pub actor_restarts: u64,
    pub peak_queue: usize,
}

pub trait ServerApi {
    fn register(&self, node: NodeId, profile: Profile) -> Reply<'_, Contact>;

    fn heartbeat(&self, node: NodeId) -> Reply<'_, Contact>;

    fn report(&self, node: NodeId, updates: Vec<AllocUpdate>) -> Reply<'_, ()>;

    /// Waits for the list to change after `index`.
    fn assignments(&self, node: NodeId, index: Index) -> Reply<'_, (Vec<Assignment>, Index)>;

    /// One request, which waits for a while. It fails unless the volume is granted.
    fn claim(&self, node: NodeId, alloc: AllocId, volume: VolumeKey) -> Reply<'_, ()>;

    fn calls(&self, node: NodeId) -> Reply<'_, Vec<PluginCall>>;

    fn answer(&self, node: NodeId, call: CallId, answer: Answer) -> Reply<'_, ()>;

    fn submit(&self, request: Request) -> Reply<'_, ()>;

    /// Waits for the node to change after `index`, and gives the status of its last drain.
    fn drain_status(&self, node: NodeId, index: Index) -> Reply<'_, (Option<DrainStatus>, Index)>;

    fn fleet_drains(&self) -> Reply<'_, Vec<FleetDrain>>;

    fn server_metrics(&self) -> Reply<'_, ServerMetrics>;
}
