//! What the simulated hooks and the webhook do.

use std::{rc::Rc, time::Duration};

use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};
use unmoor_actors::HookCall;
use unmoor_state::model::{FleetDrainId, HookOutcome, HookPurpose};

use crate::sim::{
    maintenance_event::{HookEnd, MaintenanceEvent},
    node::SimNode,
    world::World,
};

/// How long a machine still answers once it was told to reboot.
const SHUTDOWN_TIME: Duration = Duration::from_secs(4);
/// When a new machine takes the place of one that was fenced.
const REPLACED_AFTER: Duration = Duration::from_secs(60);
const WEBHOOK_TIME: Duration = Duration::from_millis(200);

struct Run {
    world: Rc<World>,
    node: Rc<SimNode>,
    purpose: HookPurpose,
    roll: Option<FleetDrainId>,
    hook_time: Duration,
    reboot_time: Duration,
}

pub(super) fn start(world: &Rc<World>, call: &HookCall, reply: oneshot::Sender<HookOutcome>) {
    let Some(maintenance) = &world.scenario.maintenance else { return };
    let Some(node) = world.node_named(&call.node.name) else { return };
    let purpose = call.purpose;
    let roll = call.fleet_drain;
    world.record(MaintenanceEvent::HookBegan { purpose, roll, node: node.number });
    let run = Run {
        world: world.clone(),
        node,
        purpose,
        roll,
        hook_time: world.jitter(maintenance.hook_time),
        reboot_time: world.jitter(maintenance.reboot_time),
    };
    world.spawn_episode(|_| run.finish(call.timeout(), reply));
}

impl Run {
    async fn finish(self, limit: Duration, mut reply: oneshot::Sender<HookOutcome>) {
        let how = tokio::select! {
            biased;
            () = reply.closed() => HookEnd::CutOff,
            how = timeout(limit, self.work()) => how.unwrap_or(HookEnd::TimedOut),
        };
        let Self { purpose, roll, .. } = self;
        self.world.record(MaintenanceEvent::HookEnded { purpose, roll, node: self.node.number, how });
        let outcome = match how {
            HookEnd::Succeeded => HookOutcome::default(),
            HookEnd::Failed => HookOutcome::failed("exit status 1"),
            HookEnd::TimedOut => HookOutcome::failed("it timed out"),
            HookEnd::CutOff => return,
        };
        let _ = reply.send(outcome);
    }

    async fn work(&self) -> HookEnd {
        sleep(self.hook_time).await;
        let hangs = self.world.hook_hangs();
        let fails = self.world.hook_fails();
        // Half of the hooks that go wrong have had their effect.
        let is_without_effect = (hangs || fails) && self.world.chance(0.5);
        let has_worked = !is_without_effect && self.act().await;
        if hangs {
            std::future::pending::<()>().await;
        }
        if has_worked && !fails { HookEnd::Succeeded } else { HookEnd::Failed }
    }

    /// Returns whether it has worked.
    async fn act(&self) -> bool {
        match self.purpose {
            HookPurpose::Gate => !self.world.is_gate_closed(),
            HookPurpose::Step => self.reboot().await,
            HookPurpose::Fence => {
                self.power_off();
                true
            }
        }
    }

    async fn reboot(&self) -> bool {
        if self.node.is_dead.get() || self.node.is_disconnected() {
            return false;
        }
        let terms = self.roll.and_then(|roll| self.world.journal.borrow().terms_of(roll));
        let returns_at_once = terms.is_some_and(|terms| terms.expects_reboot);
        let shutdown_time = if returns_at_once { self.world.jitter(SHUTDOWN_TIME) } else { Duration::ZERO };
        let node = self.node.clone();
        let reboot_time = self.reboot_time;
        self.world.spawn_episode(|_| async move {
            sleep(shutdown_time).await;
            node.reboot(reboot_time).await;
        });
        if !returns_at_once {
            sleep(reboot_time).await;
        }
        true
    }

    fn power_off(&self) {
        if self.node.is_dead.get() {
            return;
        }
        self.node.power_off();
        let fleet = self.node.fleet;
        self.world.spawn_episode(|world| async move {
            sleep(REPLACED_AFTER).await;
            world.add_node(fleet);
        });
    }
}

pub(super) async fn receive_message(
    world: Rc<World>,
    entries: Vec<u64>,
    reply: oneshot::Sender<Result<(), String>>,
) {
    sleep(world.jitter(WEBHOOK_TIME)).await;
    if world.webhook_fails() {
        let _ = reply.send(Err("status 503".into()));
        return;
    }
    for entry in entries {
        world.record(MaintenanceEvent::Notified { entry });
    }
    let _ = reply.send(Ok(()));
}
