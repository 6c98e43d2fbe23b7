//! Which server leads: the election, the lease and the terms.

#[cfg(feature = "etcd")]
pub mod etcd;
pub mod state;
pub mod term;
