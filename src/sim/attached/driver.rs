//! Takes the host's steps in order, and starts and kills the engine between them.

use std::{sync::Arc, time::Duration};

use tokio::{sync::Notify, time::sleep_until};

use super::{
    checker::Violation,
    event::Event,
    host::{Host, SharedHost, Step, operate, read_drains},
    report::Report,
    scenario::Scenario,
};
use crate::{api::attach::MemoryStore, config::Config, engine::Engine};

const REST_CHECK_INTERVAL: Duration = Duration::from_secs(10);

pub fn run(scenario: &Scenario, seed: u64) -> anyhow::Result<Report> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build()?;
    runtime.block_on(async {
        let agenda_changed = Arc::new(Notify::new());
        let driver = Driver { host: SharedHost::new(scenario, seed, agenda_changed.clone()), agenda_changed };
        driver.run_engines(scenario, seed).await?;
        Ok(driver.host.lock().take_report())
    })
}

struct Driver {
    host: SharedHost,
    agenda_changed: Arc<Notify>,
}

#[derive(PartialEq, Eq)]
enum Pause {
    /// The engine is to be started, or killed.
    Switch,
    RunIsOver,
}

impl Driver {
    /// Each engine carries on from the store of the one before, in a new term.
    async fn run_engines(&self, scenario: &Scenario, seed: u64) -> anyhow::Result<()> {
        let store = MemoryStore::new();
        let config = Config { settings: scenario.engine.clone(), ..Config::default() };
        let mut term = 0;
        while self.take_steps(None).await == Pause::Switch {
            term += 1;
            self.host.lock().record(Event::EngineStarted { term });
            self.host.lock().connect_feed();
            let builder = Engine::builder(config.clone()).attach(self.host.clone()).store(store.clone());
            let lead = async |engine: Engine| {
                let pause = self.take_steps(Some(&engine)).await;
                check_health(&mut self.host.lock(), &engine);
                pause
            };
            // Each engine makes IDs from its seed, so no two may share one.
            if builder.term(term).test(seed.rotate_left(32) ^ term, lead).await? == Pause::RunIsOver {
                break;
            }
            self.host.lock().record(Event::EngineKilled);
            self.host.lock().disconnect_feed();
        }
        Ok(())
    }

    async fn take_steps(&self, engine: Option<&Engine>) -> Pause {
        while !self.host.lock().has_failed() {
            let step = self.next_step().await;
            if let Some(engine) = engine {
                read_drains(&mut self.host.lock(), engine);
            }
            match (step, engine) {
                (Step::Host(step), _) => self.host.lock().take_step(step),
                (Step::Operator(step), _) => operate(&self.host, engine, step).await,
                (Step::Feed(step), Some(engine)) => self.host.lock().deliver_feed(engine, step),
                (Step::StartEngine, None) => return Pause::Switch,
                (Step::KillEngine { downtime }, Some(_)) => {
                    self.host.lock().schedule(downtime, Step::StartEngine);
                    return Pause::Switch;
                }
                (Step::CheckRest, _) if is_at_rest(&mut self.host.lock()) => break,
                _ => {}
            }
        }
        Pause::RunIsOver
    }

    async fn next_step(&self) -> Step {
        loop {
            if let Some(step) = self.host.lock().take_due_step() {
                return step;
            }
            let next =
                self.host.lock().next_step_at().expect("the operator's next look is always on the agenda");
            tokio::select! { biased; () = self.agenda_changed.notified() => {}, () = sleep_until(next) => {} }
        }
    }
}

/// Fails the run if the cluster is out of time, and otherwise looks again later.
fn is_at_rest(host: &mut Host) -> bool {
    let scenario = host.scenario.clone();
    let settings = &scenario.engine;
    // Long enough for the engine to repeat whatever it still wants, and for its resync to look twice.
    let quiet_time = settings.attach.max_retry.max(settings.supervisor.resync_interval + REST_CHECK_INTERVAL);
    let mut verdict = host.checker.check_rest(host.now(), quiet_time);
    if verdict.is_ok() && host.has_fleet_drain() {
        verdict = Err(Violation::new("progress", "the fleet drain", "it has not ended"));
    }
    let Err(violation) = verdict else { return true };
    if scenario.duration + scenario.settle <= host.now() {
        host.fail(violation);
    }
    host.schedule(REST_CHECK_INTERVAL, Step::CheckRest);
    false
}

/// No fault is injected into the engine itself, so each of these is one of its own.
fn check_health(host: &mut Host, engine: &Engine) {
    for actor in engine.health().actors {
        let name = &actor.name;
        if actor.resync_found > 0 {
            host.record(Event::EngineFault(format!("the resync of {name} has found a missed wake-up")));
        }
        if let Some(failure) = &actor.last_failure {
            host.record(Event::EngineFault(format!("{name} has failed: {failure}")));
        }
        if let Some(key) = actor.set_aside.first() {
            host.record(Event::EngineFault(format!("{name} has set {} aside: {}", key.key, key.error)));
        }
    }
}
