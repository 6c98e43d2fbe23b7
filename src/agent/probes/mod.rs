//! Readiness probes: an allocation whose group has one is healthy only while it passes.

pub(super) mod alloc_probe;
mod check;
mod prober;
mod record;
mod standing;
