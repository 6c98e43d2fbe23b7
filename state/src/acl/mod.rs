//! Namespaces, policies and tokens.

mod command;
mod namespaces;
mod tokens;

pub use command::AclCommand;
