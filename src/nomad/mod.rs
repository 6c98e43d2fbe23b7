//! The client side of Nomad: reads a cluster's JSON, and finds what is stuck there.

pub mod doctor;
pub mod import;
pub mod seen;
