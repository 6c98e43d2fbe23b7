//! A simulated node's side of storage: plugin calls, claims and mounts.

use super::{
    event::{Event, SimAlloc},
    node::SimNode,
    server_api::{PluginCall, RequestError, ServerApi},
    world::RETRY_INTERVAL,
};
use std::rc::Rc;
use tokio::{sync::oneshot, time::sleep};
use unmoor_state::model::{Answer, CallKind, Code};

impl SimNode {
    pub(super) async fn serve_calls(self: &Rc<Self>, api: &Rc<dyn ServerApi>) -> Result<(), RequestError> {
        loop {
            self.world.network_delay().await;
            for call in api.calls(self.id).await? {
                let node = self.clone();
                let api = api.clone();
                self.tasks.spawn(async move {
                    node.world.network_delay().await;
                    let id = call.id;
                    let Some(answer) = node.execute_call(call).await else { return };
                    node.world.network_delay().await;
                    while node.is_disconnected() {
                        sleep(RETRY_INTERVAL).await;
                    }
                    // The server repeats a call whose answer is lost.
                    let _ = api.answer(node.id, id, answer).await;
                });
            }
        }
    }

    async fn execute_call(&self, call: PluginCall) -> Option<Answer> {
        let world = self.world.clone();
        if call.kind == CallKind::Validate {
            return Some(Answer::default());
        }
        if let CallKind::Unmount(alloc) = call.kind {
            sleep(world.jitter(world.scenario.storage.call_time) + world.storage_delay()).await;
            if world.storage_fails() {
                return Some(Answer::failed(Code::Internal, "the mount is busy"));
            }
            let mounted = self.mounts.borrow_mut().remove(&alloc);
            if let Some(mounted) = mounted {
                world.record(Event::Unmounted(mounted));
            }
            return Some(Answer::default());
        }
        let (reply, answer) = oneshot::channel();
        self.world.tasks.spawn(async move { drop(reply.send(world.run_controller_call(call).await)) });
        answer.await.ok()?
    }

    /// Claims the allocation's volume and mounts it. Returns whether the disk was really there.
    pub(super) async fn obtain_volume(&self, alloc: SimAlloc) -> bool {
        let world = &self.world;
        loop {
            let (api, killed) = world.reach_server().await;
            let cut = self.connection();
            let claim = killed.run_until_cancelled(self.claim(&*api, alloc));
            if !self.is_disconnected() && cut.run_until_cancelled(claim).await == Some(Some(Ok(()))) {
                break;
            }
            sleep(world.jitter(RETRY_INTERVAL)).await;
        }
        let is_there = !world.scenario.storage.attaches
            || world.provider.borrow().attached.get(&alloc.disk()) == Some(&self.number);
        if is_there {
            self.mounts.borrow_mut().insert(alloc.id, alloc);
            world.record(Event::Mounted(alloc));
        }
        is_there
    }

    async fn claim(&self, api: &dyn ServerApi, alloc: SimAlloc) -> Result<(), RequestError> {
        self.world.network_delay().await;
        api.claim(self.id, alloc.id, self.world.volume_of(alloc.disk())).await?;
        self.world.network_delay().await;
        Ok(())
    }

    /// A node that has been out of touch unmounts what has ended, since the server may no longer ask.
    pub(super) fn sweep_mounts(&self, has_ended: impl Fn(&SimAlloc) -> bool) {
        let ended: Vec<_> = self.mounts.borrow_mut().extract_if(.., |_, alloc| has_ended(alloc)).collect();
        for (_, alloc) in ended {
            self.world.record(Event::Unmounted(alloc));
        }
    }
}
