//! Which server leads: the election, the lease and the terms.

#[cfg(feature = "etcd")]
pub mod etcd;
pub mod health;
pub mod state;
pub mod term;
