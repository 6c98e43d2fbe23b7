//! An actor's name and thread, and the two messages that every actor takes.

use std::fmt;

use actix::{Actor, ActorContext, AsyncContext, Context, Message, fut};

/// Identifies an actor, also in logs, health reports and metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ActorName(pub(crate) &'static str);

impl fmt::Display for ActorName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

/// The actors that share a thread. Only their own group can hold them up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ActorGroup {
    /// Deadlines, liveness and the watch on the writer. This thread runs no placer and no code of a host's.
    Timing,
    Planning,
    /// Volume claims and intents, and the calls to storage plugins or to the host.
    Storage,
}

impl ActorGroup {
    pub const ALL: [Self; 3] = [Self::Timing, Self::Planning, Self::Storage];
}

/// Tells an actor that its work queue has something for it.
pub(crate) struct Wake;

impl Message for Wake {
    type Result = ();
}

/// A failure to inject into an actor, for tests and the simulator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Panic,
    Exit,
    /// The actor stops answering, but leaves its thread free.
    Hang,
}

/// The supervisor's ping, or an injected fault.
pub(crate) struct Probe(pub Option<Fault>);

impl Message for Probe {
    type Result = ();
}

impl Probe {
    pub fn answer<A: Actor<Context = Context<A>>>(self, ctx: &mut Context<A>) {
        match self.0 {
            None => {}
            // Unlike `panic!`, this prints nothing.
            Some(Fault::Panic) => std::panic::resume_unwind(Box::new("an injected fault")),
            Some(Fault::Exit) => ctx.terminate(),
            Some(Fault::Hang) => ctx.wait(fut::wrap_future(std::future::pending())),
        }
    }
}
