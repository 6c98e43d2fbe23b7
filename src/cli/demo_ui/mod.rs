//! `unmoor demo --ui`: a server and simulated machines in this process, which play a story until Ctrl-C.
//!
//! The store is in memory and no program is run, so nothing is left behind however the demo ends.

mod hooks;
mod layout;
mod machine;
mod story;

use std::{future::pending, process::ExitCode, sync::Arc, time::Duration};

use hooks::Hooks;
use story::Story;
use tokio::net::TcpListener;

use super::{exit::INTERRUPTED, output::print, signals::stop_signal};
use crate::{api::attach::MemoryStore, engine::Engine};

/// A detach is not trusted as a fence, so a dead node's volume waits for the hook.
const CONFIG: &str = r#"
[heartbeat]
min_ttl = "2s"
grace = "2s"
[volumes.lost]
detach_fences = false
[hooks.patch]
[hooks.power-off]
[fencing]
hook = "power-off"
max_per_hour = 100
[gc]
eval_threshold = "10m"
node_threshold = "15m"
"#;

/// How many times faster than usual the machines, the hooks and the story go. The engine's own timers do not change.
#[derive(Clone, Copy)]
struct Speed(u32);

impl Speed {
    async fn wait(self, seconds: u64) {
        tokio::time::sleep(Duration::from_secs(seconds) / self.0.max(1)).await;
    }
}

pub async fn run(speed: u32) -> anyhow::Result<ExitCode> {
    let stop = stop_signal()?;
    let speed = Speed(speed);
    let hooks = Arc::new(Hooks::new(speed));
    let builder = Engine::builder(CONFIG.parse()?).store(MemoryStore::new()).nodes(machine::Disks);
    let engine = hooks.add_to(builder).open().await?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = format!("http://{}", listener.local_addr()?);
    print(format!("Open {address}/ui"));
    print(format!("Or, in another terminal: unmoor status --watch --address {address}"));
    print("The machines are simulated, and the story repeats until Ctrl-C.\n");
    let outcome = tokio::select! {
        played = Story::new(engine.clone(), hooks, speed).play() => played.map(|()| ExitCode::SUCCESS),
        served = engine.serve(listener, pending()) => served.map(|()| ExitCode::FAILURE).map_err(Into::into),
        () = stop => Ok(ExitCode::from(INTERRUPTED)),
    };
    engine.shutdown().await?;
    print("\nStopped. Nothing is left behind.");
    outcome
}
