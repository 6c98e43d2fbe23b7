//! Volume claims: who may take one (`admission`), the next storage call (`attach`), and when one is freed (`release`).

mod admission;
mod attach;
mod calls;
pub(crate) mod claims;
mod command;
mod host_release;
mod overrides;
pub(crate) mod plugins;
mod release;
mod volumes;

pub use admission::{Admission, admission, claimant};
pub(crate) use admission::{conflicting_claim, stale_identity, usable_volume, why_unusable_on};
pub use attach::{AttachmentReview, pick_controller, review};
pub use command::VolumeCommand;
pub(crate) use host_release::needs_fence_first;
pub use host_release::{HostRelease, decide_host_release};
pub use release::{ClaimRules, Release};
