//! Why something waits, as codes and data.

mod advice;
mod claim_conflict;
mod claim_wait;
mod crash;
mod host_wait;
mod maintenance_wait;
mod upcoming;
mod wait;

pub use advice::Advice;
pub use claim_conflict::ClaimConflict;
pub use claim_wait::{ClaimBlocker, ClaimWait, Holder, Retry};
pub use crash::Crash;
pub(crate) use crash::unverified_stop;
pub use host_wait::{ActionState, ActionWait, FeedGap, HostWait};
pub use maintenance_wait::MaintenanceWait;
pub use upcoming::{Upcoming, UpcomingEvent};
pub use wait::Wait;
