//! An actor's one timer.

use std::{cell::Cell, rc::Rc, time::Duration};

use actix::{Actor, AsyncContext, Context, SpawnHandle};

/// actix may still run a cancelled timer that is due at that very moment. One that sets itself
/// again would then go on beside its replacement for ever, so each also has a flag.
#[derive(Default)]
pub(crate) struct Timer(Option<(SpawnHandle, Rc<Cell<bool>>)>);

impl Timer {
    /// Replaces the earlier setting. With `None`, nothing rings.
    pub fn set<A: Actor<Context = Context<A>>>(
        &mut self,
        ctx: &mut Context<A>,
        after: Option<Duration>,
        ring: fn(&mut A, &mut Context<A>),
    ) {
        if let Some((handle, is_set)) = self.0.take()
            && is_set.replace(false)
        {
            ctx.cancel_future(handle);
        }
        self.0 = after.map(|after| {
            let is_set = Rc::new(Cell::new(true));
            let own = is_set.clone();
            let handle = ctx.run_later(after, move |actor, ctx| {
                if own.replace(false) {
                    ring(actor, ctx);
                }
            });
            (handle, is_set)
        });
    }
}
