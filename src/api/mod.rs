//! The public data types and ports, with their conversions from and to the core's records.
//!
//! The calls that take and return them are in `engine/`.

pub(crate) mod attach;
mod cluster;
mod drain;
mod error;
mod event_log;
mod events;
mod execution;
mod fleet;
mod forecast;
mod health;
mod history;
mod hooks;
mod host_events;
mod host_view;
pub(crate) mod labels;
pub(crate) mod links;
mod listing;
pub(crate) mod lookup;
mod maintenance_metrics;
pub(crate) mod maintenance_names;
mod metrics;
mod mode;
pub(crate) mod nodes;
mod placer;
mod reason;
mod service_metrics;
pub(crate) mod wording;
mod work;

pub use cluster::{Assignment, Grant, Node, Report};
pub use drain::{Drain, DrainState, MaxNodes, NodeDrain, Started};
pub use error::{Error, ErrorKind};
pub(crate) use event_log::EventLog;
pub use event_log::{Cursor, Events};
pub use events::Event;
pub(crate) use execution::{Execution, StopOutcome};
pub use fleet::{FleetDrain, FleetStatus, Step};
pub use forecast::{Forecast, Move, NodeStart, Outcome};
pub use health::{ActorStatus, Health, SetAside};
pub use history::HistoryEntry;
pub use hooks::{HookCall, HookPurpose, HookRun};
pub(crate) use host_view::HostView;
pub use listing::{Allocation, Liveness, NodeSummary, Snapshot};
pub use maintenance_metrics::MaintenanceMetrics;
pub use metrics::{ClaimMetrics, DrainMetrics, Histogram, Metrics};
pub(crate) use mode::Mode;
pub use nodes::{
    CallKind, Controller, NewVolume, Nodes, PendingAnswer, StorageAnswer, StorageCall, VolumeMode,
};
pub(crate) use placer::HostPlacer;
pub use placer::{Candidate, Placement, Placer};
pub(crate) use reason::Reader;
pub use reason::{Next, Reason};
pub use service_metrics::{GroupHealth, ServiceMetrics};
pub use work::{Group, Job, JobKind, Volume};

pub(crate) use fleet::find as find_fleet_drain;

use std::time::SystemTime;

use unmoor_state::model::{State, Timestamp};

/// Starts the refusal of a request that nothing has acted on, which a client may therefore repeat.
pub(crate) const NO_LEADER: &str = "No cluster leader";

pub(crate) fn system_time(state: &State, at: Timestamp) -> SystemTime {
    state.time_of_day(at).into()
}
