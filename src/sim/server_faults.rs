//! The faults that reach inside the simulated server.

use std::{rc::Rc, sync::atomic::Ordering, time::Duration};

use futures_util::FutureExt;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use unmoor_actors::{
    Fault,
    watchers::{self, deadline, liveness, node_drain},
};
use unmoor_state::{acl::AclCommand, model::Labels};

use super::{
    event::{ClockStep, Event},
    scenario::Churn,
    world::World,
};

/// How long the server may take to get going again once its disk works.
const RECOVERY: Duration = Duration::from_secs(1);

pub async fn restart(world: Rc<World>, lasts: Duration) {
    if world.server.borrow().is_none() {
        return;
    }
    world.record(Event::ServerOutage(lasts + world.scenario.engine.heartbeat.failover_ttl));
    world.stats.borrow_mut().server_restarts += 1;
    world.kill_server();
    sleep(lasts).await;
    world.record(Event::ServerStarted);
    world.start_server();
}

pub async fn fill_disk(world: Rc<World>, lasts: Duration) {
    world.record(Event::ServerOutage(lasts + RECOVERY));
    world.disk.outages.fetch_add(1, Ordering::Relaxed);
    sleep(lasts).await;
    world.disk.outages.fetch_sub(1, Ordering::Relaxed);
}

pub async fn hang_commit(world: Rc<World>, lasts: Duration) {
    let until = Instant::now() + lasts;
    world.record(Event::ServerOutage(lasts + RECOVERY));
    world.disk.hang_until(until);
    let limit = Instant::now() + world.scenario.engine.supervisor.ping_timeout;
    if limit < until
        && let Some((_, killed)) = world.running_server()
        && let Some(Some(found)) = killed.run_until_cancelled(probe(&world, limit)).await
    {
        world.record(found);
    }
    sleep_until(until).await;
}

/// Makes a write that hangs. At `limit` it reads the server's health, and tries a second write.
async fn probe(world: &World, limit: Instant) -> Option<Event> {
    let context = world.server.borrow().as_ref()?.context.clone();
    let write = || {
        let description = format!("written at {:?}", world.now());
        context.store.submit(AclCommand::PutNamespace {
            name: "probe".into(),
            description,
            meta: Labels::new(),
        })
    };
    let first = timeout_at(limit, write()).await;
    sleep_until(limit).await;
    let second = write().now_or_never();
    Some(Event::HungCommitProbed {
        is_health_failing: !context.health().outages().is_empty(),
        are_writes_refused: matches!((first, second), (Ok(Err(_)), Some(Err(_)))),
    })
}

pub fn step_clock(world: &World, churn: &Churn) {
    let Some(step) = churn.forward.map(ClockStep::Forward).or(churn.back.map(ClockStep::Back)) else {
        return;
    };
    world.record(Event::ClockStepped(step));
    world.clock.step(step);
}

pub fn break_an_actor(world: &World) {
    let actor = world.rng.borrow_mut().choice(watchers::STANDALONE).map(|spec| spec.name);
    let fault = world.rng.borrow_mut().choice([Fault::Panic, Fault::Panic, Fault::Exit, Fault::Hang]);
    let Some((actor, fault)) = actor.zip(fault) else { return };
    let mut server = world.server.borrow_mut();
    let Some(server) = server.as_mut() else { return };
    server.injected_faults += 1;
    server.actors.inject(actor, fault);
    let rules = &world.scenario.engine.supervisor;
    let unnoticed =
        if fault == Fault::Hang { rules.ping_interval + rules.ping_timeout } else { Duration::ZERO };
    let out_for = unnoticed + rules.max_backoff;
    match actor {
        liveness::NAME => world.record(Event::ServerOutage(out_for)),
        node_drain::NAME | deadline::NAME => world.record(Event::DeadlineActorOutage(out_for)),
        _ => {}
    }
}
