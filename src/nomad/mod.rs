//! Works on a cluster that Nomad schedules. Each module imports only from those above it.
//!
//! | Module | Job |
//! |---|---|
//! | `seen`, `api` | Nomad's replies, and the requests that get them |
//! | `rights` | What a token may do |
//! | `import` | Nomad's objects as records, for lookups and for `doctor` |
//! | `variables` | The engine's store, in Nomad's variables |
//! | `cluster` | Follows the cluster, and turns it into observations |
//! | `fence_record`, `lost_claims`, `fence` | Which machines are off; the release of their claims; `unmoor fence` |
//! | `hooks` | A server's hooks, and the fencing hook's part in a fence |
//! | `adapter` | The `Orchestrator`: each action as calls to Nomad |
//! | `commands` | The routes that `unmoor drain`, `status` and the others call |
//! | `doctor` | Finds what is stuck, and repairs it |

mod adapter;
pub mod api;
mod cluster;
pub mod commands;
pub mod doctor;
mod fence;
mod fence_record;
mod hooks;
mod import;
mod lost_claims;
mod rights;
mod seen;
mod variables;
