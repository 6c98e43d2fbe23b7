//! What goes over HTTP: the shapes that servers, agents and commands share.

pub mod finding;
pub mod history;
pub mod nomad;
pub mod protocol;
pub mod work;
