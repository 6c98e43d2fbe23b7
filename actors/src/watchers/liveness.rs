//! Decides which nodes are lost, and works the brake.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU32,
    sync::Arc,
    time::Duration,
};

use actix::{Actor, Context, Handler};
use unmoor_state::{
    command::Command,
    liveness::NodeCommand,
    model::{Node, NodeId, NodeStatus, State},
};

use crate::{
    ActorKind, ActorSet, EngineContext, ReconcileKey, crew::Probe, heartbeats::Attended, inbox::Wake,
    limiter::Limiter, timer::Timer,
};

pub(super) struct Liveness {
    crew: Arc<ActorSet>,
    /// When to look at each node next. A heartbeat does not move this; the look does.
    timers: BTreeSet<(Attended, NodeId)>,
    armed: BTreeMap<NodeId, Attended>,
    timer: Timer,
    /// The last time at which no node at all was being heard.
    deaf_at: Attended,
    brake_release: Limiter,
}

impl Liveness {
    pub fn new(crew: Arc<ActorSet>) -> Self {
        let brake_release = Limiter::new(crew.context.settings().brake.release_interval, NonZeroU32::MIN);
        let deaf_at = crew.context.heartbeats.attend();
        Self {
            crew,
            timers: BTreeSet::new(),
            armed: BTreeMap::new(),
            timer: Timer::default(),
            deaf_at,
            brake_release,
        }
    }

    fn arm(&mut self, node: NodeId, at: Option<Attended>) {
        if let Some(old) = self.armed.remove(&node) {
            self.timers.remove(&(old, node));
        }
        if let Some(at) = at {
            self.armed.insert(node, at);
            self.timers.insert((at, node));
        }
    }

    fn pass(&mut self, ctx: &mut Context<Self>) {
        let crew = self.crew.clone();
        let (context, inbox) = (&crew.context, crew.inbox(ActorKind::Liveness));
        if crew.is_dismissed() {
            return;
        }
        let (is_rescan, changed) = (inbox.take_rescan(), inbox.take(usize::MAX));
        let (now, state, ttl) = (context.heartbeats.attend(), context.store.snapshot(), context.ttl());
        let patience = ttl + context.settings().heartbeat.grace;
        if is_rescan {
            // Nodes may need a while to find a server that has just taken over.
            let patience = context.settings().heartbeat.failover_ttl.max(ttl);
            state.nodes(..).for_each(|node| self.track(&state, node.id, now, ttl, patience));
        }
        for subject in changed {
            if let ReconcileKey::Node(node) = subject {
                self.track(&state, node, now, ttl, patience);
            }
        }

        let expired = self.take_expired(&state, now, ttl, patience);
        let mut commands: Vec<Command> = expired.iter().map(|node| verdict(context, &state, node)).collect();
        let mut sleep = self
            .timers
            .first()
            .map_or(Duration::MAX, |(at, _)| at.saturating_sub(now))
            .min(context.heartbeats.tick());
        if let Some(node) = self.due_for_release(&state, now, ttl, patience) {
            match self
                .brake_release
                .retune(context.settings().brake.release_interval, NonZeroU32::MIN)
                .admit()
            {
                Ok(()) => commands.push(Command::Node(NodeCommand::LiftBrake { node })),
                Err(wait) => sleep = sleep.min(wait),
            }
        }
        if !commands.is_empty() {
            actix::spawn(submit(crew.clone(), commands, expired.iter().map(|node| node.id).collect()));
        }
        context.board.with(ActorKind::Liveness, |status| status.passes += 1);
        self.timer.set(ctx, Some(sleep), Self::pass);
    }

    /// Starts or stops watching a node, as its record demands.
    fn track(&mut self, state: &State, id: NodeId, now: Attended, ttl: Duration, patience: Duration) {
        let heartbeats = &self.crew.context.heartbeats;
        if state.node(id).is_none_or(|node| node.status == NodeStatus::Down) {
            heartbeats.forget(id);
            return self.arm(id, None);
        }
        heartbeats.expect(id, now + ttl, now + patience);
        self.arm(id, Some(now));
    }

    /// Looks at every node whose timer is due, and puts those that have expired on trial.
    fn take_expired(
        &mut self,
        state: &State,
        now: Attended,
        ttl: Duration,
        patience: Duration,
    ) -> Vec<Arc<Node>> {
        let (context, mut expired) = (self.crew.context.clone(), Vec::new());
        while let Some(&(_, id)) = self.timers.first().filter(|(at, _)| *at <= now) {
            let found = state
                .node(id)
                .and_then(|node| Some((node, context.heartbeats.review(id, &node.profile.datacenter, now)?)));
            let next = found.map(|(node, beat)| {
                if now < beat.overdue_at {
                    return beat.overdue_at;
                }
                if node.braked_at.is_none() && context.heartbeats.open_trial(id, now) {
                    expired.push(node.clone());
                    // A disconnected node is tried again, until nothing on it is owed more time.
                    return now + patience;
                }
                // A heartbeat in between may bring a nearer expiry than a failover's.
                Some(beat.expires_at).filter(|at| now < *at).map_or(now + ttl, |at| at.min(now + ttl))
            });
            self.arm(id, next);
        }
        expired
    }

    /// The node that the brake has held longest, if it has been held long enough.
    fn due_for_release(
        &mut self,
        state: &State,
        now: Attended,
        ttl: Duration,
        patience: Duration,
    ) -> Option<NodeId> {
        let context = &self.crew.context;
        if context.heartbeats.last_heard().is_none_or(|at| at + ttl < now) {
            self.deaf_at = now;
        }
        // A new leader cannot be sure how long the brake has held, and nodes need time to find it.
        let time_as_leader: Duration = now;
        if time_as_leader < context.settings().heartbeat.failover_ttl.min(context.settings().brake.hold) {
            return None;
        }
        // When contact returns, every node gets a full period in which to be heard.
        let node = state.braked_nodes().next().filter(|_| self.deaf_at + patience <= now)?;
        node.braked_at
            .filter(|at| *at + context.settings().brake.hold <= context.clock.now())
            .map(|_| node.id)
    }
}

fn verdict(context: &EngineContext, state: &State, node: &Node) -> Command {
    let datacenter = &*node.profile.datacenter;
    let (overdue, members) = (context.heartbeats.overdue_in(datacenter), state.members_of(datacenter));
    let brake = context.settings().brake.rule().is_some_and(|rule| rule.trips(overdue, members));
    if node.status.is_connected() {
        tracing::warn!(
            node = &*node.profile.name,
            datacenter,
            overdue,
            members,
            brake,
            "a node missed its heartbeat"
        );
    }
    Command::Node(NodeCommand::MissedHeartbeat { node: node.id, brake })
}

/// A task of its own, so that the trials are closed even if the actor is restarted meanwhile.
/// After a failure they stay open, since the verdicts may have been stored; the store's recovery
/// brings a rescan, which tries those nodes again.
async fn submit(crew: Arc<ActorSet>, commands: Vec<Command>, on_trial: Vec<NodeId>) {
    if crew.context.store.submit_all(commands).await.is_ok() {
        on_trial.into_iter().for_each(|node| crew.context.heartbeats.close_trial(node));
    }
}

impl Actor for Liveness {
    type Context = Context<Self>;
}

impl Handler<Wake> for Liveness {
    type Result = ();

    fn handle(&mut self, _: Wake, ctx: &mut Context<Self>) {
        self.pass(ctx);
        self.crew.inbox(ActorKind::Liveness).finish_pass();
    }
}

impl Handler<Probe> for Liveness {
    type Result = ();

    fn handle(&mut self, probe: Probe, ctx: &mut Context<Self>) {
        probe.answer(ctx);
    }
}
