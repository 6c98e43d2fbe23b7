//! Simulated storage: a provider whose disks attach to one node at a time.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use tokio::time::{Instant, sleep};
use unmoor_state::model::{
    Answer, CallKind, Capability, Code, PluginInstance, PluginKind, VolumeKey, VolumeSpec, limits,
};

use super::{
    event::{Disk, Event, NodeNo},
    server_api::{PluginCall, Request},
    world::World,
};

const PLUGIN: &str = "disks";
/// How long before its timeout a call is last sure to count as in time.
const LAST_MOMENT: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Provider {
    /// Where each disk is attached.
    pub attached: BTreeMap<Disk, NodeNo>,
    /// Attaches that have failed and are still under way. A retry that succeeds is the same attach, and ends it.
    under_way: BTreeSet<(Disk, NodeNo)>,
}

impl World {
    /// Every node runs the whole plugin, so controllers die with their nodes.
    pub fn plugins_of(&self, node: NodeNo) -> Vec<PluginInstance> {
        if !self.has_volumes {
            return Vec::new();
        }
        let mut capabilities = Vec::new();
        if self.scenario.storage.attaches {
            capabilities.push(Capability::Attach);
        }
        if self.scenario.storage.locates {
            capabilities.push(Capability::Locate);
        }
        let plugin = PluginInstance::new(PLUGIN, PluginKind::Monolith, &node.to_string());
        vec![PluginInstance { capabilities: capabilities.into_iter().collect(), ..plugin }]
    }

    pub(super) fn volume_of(&self, (job, index): Disk) -> VolumeKey {
        let (key, jobs) = &self.jobs[job];
        jobs.volume_request(key).key(&key.namespace, index)
    }

    pub async fn submit_volumes(&self) {
        let mut volumes = Vec::new();
        for (job, (key, jobs)) in self.jobs.iter().enumerate().filter(|(_, (_, jobs))| jobs.volume) {
            let capabilities = [jobs.volume_request(key).modes];
            volumes.extend((0..self.scenario.max_count(jobs)).map(|index| {
                let spec = VolumeSpec {
                    external_id: format!("{job}/{index}"),
                    plugin: PLUGIN.into(),
                    capabilities: capabilities.into(),
                    ..VolumeSpec::default()
                };
                (self.volume_of((job, index)), spec)
            }));
        }
        for batch in volumes.chunks(limits::VOLUMES_AT_ONCE) {
            self.submit_ignoring_refusal(Request::AddVolumes(batch.to_vec())).await;
        }
    }

    /// Fails an attach at once, and carries it out all the same before the call's time is up.
    fn attach_after_failing(self: &Rc<Self>, disk: Disk, node: NodeNo, at: Instant) -> Answer {
        self.provider.borrow_mut().under_way.insert((disk, node));
        self.spawn_episode(|world| async move {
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
    pub(super) async fn run_controller_call(self: &Rc<Self>, call: PluginCall) -> Option<Answer> {
        let (job, index) = call.external_id.split_once('/')?;
        let disk: Disk = (job.parse().ok()?, index.parse().ok()?);
        let node: NodeNo = call.external_node.parse().ok()?;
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
            None => sleep(self.jitter(self.scenario.storage.call_time) + self.storage_delay()).await,
        }
        let is_late = call.deadline <= Instant::now();
        let fails = self.storage_fails();
        if is_late && lateness.is_none() {
            return None;
        }
        let failure = Answer::failed(
            self.rng.borrow_mut().choice([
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
