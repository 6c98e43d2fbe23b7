//! The liveness watcher: finds the nodes whose heartbeats have expired, and works the brake.
//!
//! In attached mode, unless the host sends heartbeats, a node is overdue from when the host reports it down.
//!
//! - **Woken by:** its own timer, and `Change::Node`. A heartbeat wakes nobody.
//! - **Sends:** `NodeCommand::MissedHeartbeat` and `NodeCommand::LiftBrake` to the store.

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
    model::{HostLiveness, Node, NodeId, NodeStatus, Presence, State},
};

use crate::{
    nodes::{Heartbeats, Uptime},
    runtime::{
        ActorGroup, ActorName, ActorSet, Change, EngineContext, Probe, ReconcileKey, SupervisedActor, Wake,
    },
    time::{RateLimiter, Timer},
};

pub const NAME: ActorName = ActorName("node-liveness");

pub(crate) struct LivenessWatcher {
    actors: Arc<ActorSet>,
    /// When to check each node next. A heartbeat does not move this; the check does.
    checks_by_time: BTreeSet<(Uptime, NodeId)>,
    checks_by_node: BTreeMap<NodeId, Uptime>,
    timer: Timer,
    /// The last time at which no node at all was sending heartbeats.
    all_silent_at: Uptime,
    brake_release: RateLimiter,
}

/// The times by which one pass judges heartbeats.
#[derive(Clone, Copy)]
struct Timing {
    now: Uptime,
    /// A node is overdue after this long.
    ttl: Duration,
    /// A node's heartbeat expires after this long.
    timeout: Duration,
}

impl SupervisedActor for LivenessWatcher {
    const NAME: ActorName = NAME;
    const GROUP: ActorGroup = ActorGroup::Timing;

    fn new(actors: Arc<ActorSet>) -> Self {
        let brake_release =
            RateLimiter::new(actors.context.settings().brake.release_interval, NonZeroU32::MIN);
        let all_silent_at = actors.context.nodes.heartbeats.tick();
        Self {
            actors,
            checks_by_time: BTreeSet::new(),
            checks_by_node: BTreeMap::new(),
            timer: Timer::default(),
            all_silent_at,
            brake_release,
        }
    }

    fn keys_woken_by(_: &State, change: Change<'_>) -> Vec<ReconcileKey> {
        match change {
            Change::Node(node) => vec![ReconcileKey::Node(node)],
            _ => Vec::new(),
        }
    }
}

impl LivenessWatcher {
    fn heartbeats(&self) -> &Heartbeats {
        &self.actors.context.nodes.heartbeats
    }

    fn pass(&mut self, ctx: &mut Context<Self>) {
        if self.actors.is_retired() {
            return;
        }
        let context = self.actors.context.clone();
        let settings = context.settings();
        let is_rescan = self.actors.queue(NAME).take_rescan();
        let dirty = self.actors.queue(NAME).take(usize::MAX);
        let now = self.heartbeats().tick();
        let state = context.store.snapshot();
        let ttl = context.nodes.ttl();
        let timing = Timing { now, ttl, timeout: ttl + settings.heartbeat.grace };

        if is_rescan {
            for node in self.checks_by_node.keys().copied().collect::<Vec<_>>() {
                if state.node(node).is_none() {
                    self.track(&state, node, timing);
                }
            }
            // Nodes may need a while to find a server that has just taken over.
            let after_failover = Timing { timeout: settings.heartbeat.failover_ttl.max(ttl), ..timing };
            for node in state.nodes(..) {
                self.track(&state, node.id, after_failover);
            }
        }
        for key in dirty {
            if let ReconcileKey::Node(node) = key {
                self.track(&state, node, timing);
            }
        }

        let expired = self.take_expired(&state, timing);
        let mut commands: Vec<Command> =
            expired.iter().map(|node| missed_heartbeat(&context, &state, node)).collect();
        let mut sleep = self.heartbeats().tick_interval();
        if let Some((next_check, _)) = self.checks_by_time.first() {
            sleep = sleep.min(next_check.saturating_sub(now));
        }
        if let Some(node) = self.due_for_release(&state, timing) {
            self.brake_release.set_rate(settings.brake.release_interval, NonZeroU32::MIN);
            match self.brake_release.admit() {
                Ok(()) => commands.push(Command::Node(NodeCommand::LiftBrake { node })),
                Err(wait) => sleep = sleep.min(wait),
            }
        }
        if !commands.is_empty() {
            actix::spawn(submit(context.clone(), commands, expired.iter().map(|node| node.id).collect()));
        }
        context.statuses.update(NAME, |status| status.passes += 1);
        self.timer.set(ctx, Some(sleep), Self::pass);
    }

    fn set_next_check(&mut self, node: NodeId, at: Option<Uptime>) {
        if let Some(old) = self.checks_by_node.remove(&node) {
            self.checks_by_time.remove(&(old, node));
        }
        if let Some(at) = at {
            self.checks_by_node.insert(node, at);
            self.checks_by_time.insert((at, node));
        }
    }

    /// Starts or stops watching a node, as its record demands.
    fn track(&mut self, state: &State, id: NodeId, timing: Timing) {
        if !state.node(id).is_some_and(|node| may_expire(state, node)) {
            self.heartbeats().forget(id);
            self.set_next_check(id, None);
            return;
        }
        if is_liveness_reported(state) {
            let grace = self.actors.context.settings().heartbeat.grace;
            self.heartbeats().expect(id, timing.now, timing.now + grace);
        } else {
            self.heartbeats().expect(id, timing.now + timing.ttl, timing.now + timing.timeout);
        }
        self.set_next_check(id, Some(timing.now));
    }

    /// Checks every node that is due for it, and returns those whose heartbeats have expired.
    fn take_expired(&mut self, state: &State, timing: Timing) -> Vec<Arc<Node>> {
        let mut expired = Vec::new();
        while let Some(&(at, id)) = self.checks_by_time.first()
            && at <= timing.now
        {
            let next_check = state.node(id).and_then(|node| self.check(node, timing, &mut expired));
            self.set_next_check(id, next_check);
        }
        expired
    }

    /// Adds the node to `expired` if its heartbeat has expired. Returns when to check the node next.
    fn check(&self, node: &Arc<Node>, timing: Timing, expired: &mut Vec<Arc<Node>>) -> Option<Uptime> {
        let Timing { now, ttl, timeout } = timing;
        let heartbeat = self.heartbeats().count_if_overdue(node.id, &node.profile.datacenter, now)?;
        if now < heartbeat.overdue_at {
            return Some(heartbeat.overdue_at);
        }
        if node.braked_at.is_none() && self.heartbeats().begin_expiry(node.id, now) {
            expired.push(node.clone());
            // A disconnected node expires again and again, until every disconnect window on it has ended.
            return Some(now + timeout);
        }
        if now < heartbeat.expires_at {
            // A heartbeat in between may bring a nearer expiry than a failover's.
            return Some(heartbeat.expires_at.min(now + ttl));
        }
        Some(now + ttl)
    }

    fn is_all_silent(&self, state: &State, timing: Timing) -> bool {
        if state.awaits_sync() {
            return true;
        }
        if is_liveness_reported(state) {
            // Only the nodes that are reported down are checked.
            return self.checks_by_node.len() >= state.member_count();
        }
        self.heartbeats().last_received_at().is_none_or(|at| at + timing.ttl < timing.now)
    }

    /// The node that the brake has held longest, if it has been held long enough.
    fn due_for_release(&mut self, state: &State, timing: Timing) -> Option<NodeId> {
        let Timing { now, timeout, .. } = timing;
        if self.is_all_silent(state, timing) {
            self.all_silent_at = now;
        }
        let context = &self.actors.context;
        let settings = context.settings();
        // A new leader cannot be sure how long the brake has held, and nodes need time to find the leader.
        let time_as_leader: Duration = now;
        if time_as_leader < settings.heartbeat.failover_ttl.min(settings.brake.hold) {
            return None;
        }
        let node = state.braked_nodes().next()?;
        // When contact returns, every node gets a full period in which to send a heartbeat.
        if now < self.all_silent_at + timeout {
            return None;
        }
        if context.clock.now() < node.braked_at? + settings.brake.hold {
            return None;
        }
        Some(node.id)
    }
}

/// Whether the host says which nodes are down, instead of sending heartbeats for them.
fn is_liveness_reported(state: &State) -> bool {
    state.host_feed().is_some_and(|feed| !feed.uses_heartbeats)
}

fn may_expire(state: &State, node: &Node) -> bool {
    if node.status == NodeStatus::Down {
        return false;
    }
    let Some(host) = node.host else { return true };
    if state.awaits_sync() || host.presence == Presence::Unknown {
        return false;
    }
    !is_liveness_reported(state) || host.liveness != HostLiveness::Up
}

fn missed_heartbeat(context: &EngineContext, state: &State, node: &Node) -> Command {
    let datacenter = &*node.profile.datacenter;
    let overdue = context.nodes.heartbeats.overdue_in(datacenter);
    let members = state.members_of(datacenter);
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

/// A task of its own, so that the pending expiries are finished even if the actor is restarted meanwhile.
/// After a failure they stay pending, since the commands may have been stored; the store's recovery
/// brings a rescan, which checks those nodes again.
async fn submit(context: Arc<EngineContext>, commands: Vec<Command>, expired: Vec<NodeId>) {
    if context.store.submit_all(commands).await.is_ok() {
        for node in expired {
            context.nodes.heartbeats.finish_expiry(node);
        }
    }
}

impl Actor for LivenessWatcher {
    type Context = Context<Self>;
}

impl Handler<Wake> for LivenessWatcher {
    type Result = ();

    fn handle(&mut self, _: Wake, ctx: &mut Context<Self>) {
        self.pass(ctx);
        self.actors.queue(NAME).finish_pass();
    }
}

impl Handler<Probe> for LivenessWatcher {
    type Result = ();

    fn handle(&mut self, probe: Probe, ctx: &mut Context<Self>) {
        probe.answer(ctx);
    }
}
