//! The hooks `check`, `power-off` and `reboot`, which note each run and do as they are told.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use unmoor::HookCall;

use crate::host::*;

/// How long `reboot` takes, unless it is told otherwise. The others take no time.
pub const HOOK_TIME: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub enum Behaviour {
    Succeed,
    SucceedAfter(Duration),
    Fail,
    Panic,
    Hang,
}

/// It also keeps the store, so a second run is a restart.
#[derive(Clone, Default)]
pub struct Hooks {
    begun: Arc<Mutex<Vec<String>>>,
    behaviours: Arc<Mutex<BTreeMap<&'static str, Behaviour>>>,
    store: MemoryStore,
}

impl Hooks {
    pub fn set(&self, hook: &'static str, behaviour: Behaviour) {
        self.behaviours.lock().unwrap().insert(hook, behaviour);
    }

    /// `config` carries on from within `[hooks.reboot]`.
    pub async fn run(&self, host: &Host, config: &str, body: impl AsyncFnOnce(Engine)) {
        let config = format!("[hooks.check]\n[hooks.power-off]\n[hooks.reboot]\n{config}");
        let mut builder = Engine::builder(config.parse().unwrap()).store(self.store.clone());
        for name in ["check", "power-off", "reboot"] {
            let hooks = self.clone();
            builder = builder.hook(name, move |call| hooks.clone().behave(name, call));
        }
        host.run_unsynced(builder, async |engine| {
            engine.sync(host.everything()).await.unwrap();
            body(engine).await;
        })
        .await;
    }

    async fn behave(self, name: &'static str, call: HookCall) -> Result<String, BoxError> {
        self.begun.lock().unwrap().push(format!("{name} {}", call.node_id));
        let behaviour = self.behaviours.lock().unwrap().get(name).copied();
        match behaviour.unwrap_or(Behaviour::Succeed) {
            Behaviour::Succeed if name == "reboot" => tokio::time::sleep(HOOK_TIME).await,
            Behaviour::Succeed => {}
            Behaviour::SucceedAfter(time) => tokio::time::sleep(time).await,
            Behaviour::Fail => return Err("an alert is firing".into()),
            Behaviour::Panic => std::panic::resume_unwind(Box::new("a bug of the host's")),
            Behaviour::Hang => std::future::pending().await,
        }
        Ok(format!("done with {}", call.node_id))
    }

    /// Lets that time pass, and returns the runs that have begun since the last call. Those of one hook in a row are sorted.
    pub async fn begun_after(&self, seconds: u64) -> Vec<String> {
        pass(seconds).await;
        let mut begun = std::mem::take(&mut *self.begun.lock().unwrap());
        for alike in begun.chunk_by_mut(|one, other| one.split(' ').next() == other.split(' ').next()) {
            alike.sort();
        }
        begun
    }
}
