//! All that the engine needs to know of an actor in order to wake it, start it and start it again.

use std::sync::Arc;

use actix::{Actor, AsyncContext, Context, Handler, Recipient};
use tokio::task::JoinSet;
use unmoor_state::model::State;

use super::{
    actor::{ActorGroup, ActorName, Probe, Wake},
    actor_set::ActorSet,
    change::{Change, KeysWokenBy},
    key::ReconcileKey,
};

/// An actor that the supervisor runs. Most are a [`Watcher`](super::Watcher), which is less to write.
pub(crate) trait SupervisedActor:
    Actor<Context = Context<Self>> + Handler<Wake> + Handler<Probe>
{
    const NAME: ActorName;
    const GROUP: ActorGroup;

    fn new(actors: Arc<ActorSet>) -> Self;

    /// The keys that a change makes dirty. This runs on the writer's thread, so it must be quick.
    fn keys_woken_by(state: &State, change: Change<'_>) -> Vec<ReconcileKey>;
}

/// One entry in the list of actors that an engine runs.
#[derive(Clone, Copy)]
pub struct ActorSpec {
    pub name: ActorName,
    pub group: ActorGroup,
    pub(crate) keys_woken_by: KeysWokenBy,
    pub(crate) spawn: fn(Arc<ActorSet>) -> RunningActor,
}

pub(crate) struct RunningActor {
    /// Holds the actor's one task. Dropping the set ends the actor.
    pub task: JoinSet<()>,
    pub wake: Recipient<Wake>,
    pub probe: Recipient<Probe>,
}

impl ActorSpec {
    pub(crate) const fn of<A: SupervisedActor>() -> Self {
        Self { name: A::NAME, group: A::GROUP, keys_woken_by: A::keys_woken_by, spawn: spawn::<A> }
    }
}

fn spawn<A: SupervisedActor>(actors: Arc<ActorSet>) -> RunningActor {
    let actor = A::new(actors);
    let ctx = Context::<A>::new();
    let address = ctx.address();
    let mut task = JoinSet::new();
    task.spawn_local(ctx.into_future(actor));
    RunningActor { task, wake: address.clone().recipient(), probe: address.recipient() }
}
