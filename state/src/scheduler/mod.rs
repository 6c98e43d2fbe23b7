//! The built-in scheduler: jobs, evaluations, placement and deployments. Only standalone mode uses it.

mod apply_plan;
mod command;
mod deployment_progress;
mod deployments;
mod draft;
mod evaluate;
mod failed_placements;
mod feasibility;
mod group_allocs;
mod guard;
mod jobs;
mod mover;
mod plan;
mod reconcile_action;
mod reconnect;
mod reschedule;
mod scale_in;
mod service_jobs;
mod spread;
mod system_jobs;
mod update_budget;
mod volume_feasibility;

pub use command::JobCommand;
pub use deployment_progress::review_deployment;
pub use draft::Draft;
pub use evaluate::{Scheduled, plan_job, waiting_system_jobs};
pub use failed_placements::FailedPlacements;
pub(crate) use feasibility::replacement_request;
pub use feasibility::{Choice, Infeasible, PlacementRequest, Placer, room_may_help};
pub use jobs::Submission;
pub use mover::{Moves, plan_moves};
pub use plan::{Cause, Placement, Plan, Step, Verdict};
pub(crate) use reconcile_action::{ReconcileAction, reconcile_action, why_unknown};
pub use spread::Spread;
