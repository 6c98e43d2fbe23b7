//! Synthetic storage: a provider whose disks attach to one node at a time, and the nodes' dealings with it.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};
use unmoor_state::model::{
    Answer, CallKind, Capability, Code, PluginInstance, PluginKind, VolumeKey, VolumeSpec, limits,
};

use super::{
    event::{Copy, Disk, Event, NodeNo},
    link::{Call, Failed, Link, Request},
    node::SimNode,
    world::{RETRY, World},
};

const PLUGIN: &str = "disks";
/// How long before its timeout a call is last sure to count as in time.
const LAST_MOMENT: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Provider {
    /// Where each disk is attached.
    attached: BTreeMap<Disk, NodeNo>,
    /// Attaches that have failed and are still under way. A retry that succeeds is the same attach, and ends it.
    under_way: BTreeSet<(Disk, NodeNo)>,
}

impl World {
    /// Every node runs the whole plugin, so controllers die with their nodes.
    pub fn plugins_of(&self, node: NodeNo) -> Vec<PluginInstance> {
        let storage = &self.scenario.storage;
        let offered = [(Capability::Attach, storage.attaches), (Capability::Locate, storage.locates)];
        let capabilities =
            offered.into_iter().filter_map(|(capability, has)| has.then_some(capability)).collect();
        let plugin = PluginInstance {
            capabilities,
            ..PluginInstance::new(PLUGIN, PluginKind::Monolith, &node.to_string())
        };
        self.has_volumes.then_some(plugin).into_iter().collect()
    }

    fn volume_of(&self, (job, slot): Disk) -> VolumeKey {
        let (key, jobs) = &self.jobs[job];
        jobs.volume_request(key).key(&key.namespace, slot)
    }

    pub async fn submit_volumes(&self) {
        let mut volumes = Vec::new();
        for (job, (key, jobs)) in self.jobs.iter().enumerate().filter(|(_, (_, jobs))| jobs.volume) {
            let capabilities = [jobs.volume_request(key).modes];
            volumes.extend((0..self.scenario.most_copies(jobs)).map(|slot| {
                let spec = VolumeSpec {
                    external_id: format!("{job}/{slot}"),
                    plugin: PLUGIN.into(),
                    capabilities: capabilities.into(),
                    ..VolumeSpec::default()
                };
                (self.volume_of((job, slot)), spec)
            }));
        }
        for batch in volumes.chunks(limits::VOLUMES_AT_ONCE) {
            self.tell(Request::AddVolumes(batch.to_vec())).await;
        }
    }

    /// Fails an attach at once, and carries it out all the same before the call's time is up.
    fn attach_after_failing(self: &Rc<Self>, disk: Disk, node: NodeNo, at: Instant) -> Answer {
        self.provider.borrow_mut().under_way.insert((disk, node));
        self.episode(|world| async move {
            tokio::time::sleep_until(at).await;
            let is_under_way = world.provider.borrow_mut().under_way.remove(&(disk, node));
            if is_under_way && !world.provider.borrow().attached.contains_key(&disk) {
                world.provider.borrow_mut().attached.insert(disk, node);
                world.record(Event::Attached { disk, node, is_late: false });
            }
        });
        Answer::failed(Code::Internal, "the attach is taking longer than expected")
    }

    /// The provider's work on a controller's call. It goes on even if the controller's node dies.
    async fn provide(self: &Rc<Self>, call: Call) -> Option<Answer> {
        let (job, slot) = call.external_id.split_once('/')?;
        let (disk, node): (Disk, NodeNo) =
            ((job.parse().ok()?, slot.parse().ok()?), call.external_node.parse().ok()?);
        if call.kind == CallKind::Publish
            && let Some(delay) = self.uncertain_attach_delay()
        {
            let at = (Instant::now() + delay).min(call.deadline - LAST_MOMENT);
            if Instant::now() < at {
                return Some(self.attach_after_failing(disk, node, at));
            }
        }
        let lateness = self.storage_lateness();
        match lateness {
            Some(lateness) => tokio::time::sleep_until(call.deadline + lateness).await,
            None => sleep(self.about(self.scenario.storage.call_time) + self.storage_delay()).await,
        }
        let (is_late, fails) = (call.deadline <= Instant::now(), self.storage_fails());
        if is_late && lateness.is_none() {
            return None;
        }
        let failure = Answer::failed(
            self.dice.borrow_mut().choice([
                Code::Unavailable,
                Code::Internal,
                Code::Aborted,
                Code::NotFound,
            ])?,
            "bad weather",
        );
        // Half of the calls that fail have had their effect all the same.
        if fails && self.chance(0.5) {
            return Some(failure);
        }
        let holder = self.provider.borrow().attached.get(&disk).copied();
        let mut answer = Answer::default();
        match (call.kind, holder) {
            (CallKind::Publish, Some(other)) if other != node => answer.code = Code::FailedPrecondition,
            (CallKind::Publish, None) => {
                self.provider.borrow_mut().attached.insert(disk, node);
                self.record(Event::Attached { disk, node, is_late });
            }
            (CallKind::Unpublish, Some(holder)) if holder == node => {
                self.provider.borrow_mut().attached.remove(&disk);
                self.record(Event::Detached { disk, node, is_late });
            }
            (CallKind::Locate, _) => {
                answer.published_on = Some(holder.iter().map(ToString::to_string).collect())
            }
            _ => {}
        }
        if call.kind == CallKind::Publish && answer.code == Code::Ok {
            self.provider.borrow_mut().under_way.remove(&(disk, node));
        }
        Some(if fails { failure } else { answer })
    }
}

impl SimNode {
    pub(super) async fn serve_calls(self: &Rc<Self>, link: &Rc<dyn Link>) -> Result<(), Failed> {
        loop {
            self.world.travel().await;
            for call in link.calls(self.id).await? {
                let (node, link) = (self.clone(), link.clone());
                self.tasks.spawn(async move {
                    node.world.travel().await;
                    let id = call.id;
                    let Some(answer) = node.carry_out(call).await else { return };
                    node.world.travel().await;
                    while node.is_cut() {
                        sleep(RETRY).await;
                    }
                    // The server repeats a call whose answer is lost.
                    let _ = link.answer(node.id, id, answer).await;
                });
            }
        }
    }

    async fn carry_out(&self, call: Call) -> Option<Answer> {
        let world = self.world.clone();
        if call.kind == CallKind::Validate {
            return Some(Answer::default());
        }
        if let CallKind::Unmount(alloc) = call.kind {
            sleep(world.about(world.scenario.storage.call_time) + world.storage_delay()).await;
            if world.storage_fails() {
                return Some(Answer::failed(Code::Internal, "the mount is busy"));
            }
            let mounted = self.mounts.borrow_mut().remove(&alloc);
            mounted.inspect(|copy| world.record(Event::Unmounted(*copy)));
            return Some(Answer::default());
        }
        let (reply, answer) = oneshot::channel();
        self.world.tasks.spawn(async move { drop(reply.send(world.provide(call).await)) });
        answer.await.ok()?
    }

    /// Claims the copy's volume and mounts it. Returns whether the disk was really there.
    pub(super) async fn obtain_volume(&self, copy: Copy) -> bool {
        let world = &self.world;
        loop {
            let ((link, killed), cut) = (world.reach_server().await, self.connection());
            let claim = killed.run_until_cancelled(self.claim(&*link, copy));
            if !self.is_cut() && cut.run_until_cancelled(claim).await == Some(Some(Ok(()))) {
                break;
            }
            sleep(world.about(RETRY)).await;
        }
        let is_there = !world.scenario.storage.attaches
            || world.provider.borrow().attached.get(&copy.disk()) == Some(&self.number);
        if is_there {
            self.mounts.borrow_mut().insert(copy.id, copy);
            world.record(Event::Mounted(copy));
        }
        is_there
    }

    async fn claim(&self, link: &dyn Link, copy: Copy) -> Result<(), Failed> {
        self.world.travel().await;
        link.claim(self.id, copy.id, self.world.volume_of(copy.disk())).await?;
        self.world.travel().await;
        Ok(())
    }

    /// A node that has been out of touch unmounts what has ended, since the server may no longer ask.
    pub(super) fn sweep_mounts(&self, has_ended: impl Fn(&Copy) -> bool) {
        let ended: Vec<_> = self.mounts.borrow_mut().extract_if(.., |_, copy| has_ended(copy)).collect();
        ended.into_iter().for_each(|(_, copy)| self.world.record(Event::Unmounted(copy)));
    }
}
