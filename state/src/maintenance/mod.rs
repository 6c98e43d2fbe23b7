//! What the server does with nobody watching.
//!
//! | Question | File |
//! |---|---|
//! | May a fleet drain's next node begin? | `admission`, with `window` |
//! | Which hook runs for an empty node, and what if its outcome is lost? | `steps` |
//! | Which nodes does a standing rule take? | `rules` |
//! | When is a lost machine powered off? | `fencing`, with `census` |
//! | What is stuck, and what is the webhook told? | `stuck`, `notifications` |

mod admission;
mod census;
mod command;
mod fencing;
mod notifications;
mod policy;
mod rules;
mod steps;
mod stuck;
mod window;

pub use admission::{Admission, decide_admission, node_to_admit};
pub use command::MaintenanceCommand;
pub(crate) use fencing::present_failures;
pub use fencing::{FenceDecision, FenceRules, decide_fence, holds_exclusive_claim};
pub use notifications::{NotifyDecision, decide_notification};
pub use policy::{
    Backoff, FencingPolicy, Hook, InputPart, InputValue, MaintenancePolicy, NotifyPolicy, Rule, WebhookUrl,
};
pub use rules::{MarkDecision, RuleStanding, decide_mark, rule_standing, rule_wait};
pub use steps::{nodes_due_a_step, step_hook};
pub use stuck::{Stall, stalls};
pub use window::{Opening, Window, WindowSpec};
