//! An actor's one timer.

use std::{cell::Cell, rc::Rc, time::Duration};

use actix::{Actor, AsyncContext, Context, SpawnHandle};

/// actix may still run a cancelled timer that is due at that very moment. One that sets itself
/// again would then go on beside its replacement for ever, so each also has a flag.
#[derive(Default)]
pub(crate) struct Timer(Option<Scheduled>);

struct Scheduled {
    handle: SpawnHandle,
    is_pending: Rc<Cell<bool>>,
}

impl Timer {
    /// Replaces the earlier setting. With `None`, nothing fires.
    pub fn set<A: Actor<Context = Context<A>>>(
        &mut self,
        ctx: &mut Context<A>,
        after: Option<Duration>,
        fire: fn(&mut A, &mut Context<A>),
    ) {
        if let Some(earlier) = self.0.take()
            && earlier.is_pending.replace(false)
        {
            ctx.cancel_future(earlier.handle);
        }
        let Some(after) = after else { return };
        let is_pending = Rc::new(Cell::new(true));
        let is_still_pending = is_pending.clone();
        let handle = ctx.run_later(after, move |actor, ctx| {
            if is_still_pending.replace(false) {
                fire(actor, ctx);
            }
        });
        self.0 = Some(Scheduled { handle, is_pending });
    }
}
