//! A Nomad job, and what its groups are to the engine.

use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};
use unmoor_state::model::{JobKey, VolumeKey};
use uuid::Uuid;

use crate::{api::attach::Group, client::ClientError, nomad::seen};

/// The highest order that a job's own meta can ask for.
const LAST_OWN_ORDER: u8 = 253;
const PLUGIN_ORDER: u8 = 254;
/// Batch work is stopped by Nomad's own forced drain, which takes every service with it. So it goes last.
const BATCH_ORDER: u8 = 255;

/// A job as Nomad gave it, since a plan needs all of it, and the fields that are read here.
pub struct Job {
    pub json: Value,
    pub seen: seen::Job,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Service,
    Batch,
    System,
}

impl Job {
    pub fn parse(json: Value) -> Result<Self, ClientError> {
        let seen =
            seen::Job::deserialize(&json).map_err(|error| ClientError::InvalidReply(error.to_string()))?;
        Ok(Self { json, seen })
    }

    pub fn key(&self) -> JobKey {
        JobKey::new(&self.seen.namespace, &self.seen.id)
    }

    /// Nothing is known of a type from a newer Nomad, so its work is left to finish.
    pub fn kind(&self) -> Kind {
        match &*self.seen.kind {
            "service" => Kind::Service,
            "system" | "sysbatch" => Kind::System,
            _ => Kind::Batch,
        }
    }

    pub fn groups(&self) -> impl Iterator<Item = &seen::Group> {
        self.seen.task_groups.iter().flatten()
    }

    pub fn group(&self, name: &str) -> Option<&seen::Group> {
        self.groups().find(|group| group.name == name)
    }

    fn meta<'a>(&'a self, group: &'a seen::Group, key: &str) -> Option<&'a str> {
        [&group.meta, &self.seen.meta]
            .into_iter()
            .flatten()
            .find_map(|meta| meta.get(key))
            .map(|it| it.trim())
    }

    /// Two allocations cannot hold one volume, and with `per_alloc` the extra one has none.
    pub fn starts_first(&self, group: &seen::Group) -> bool {
        let needs_its_volume = group.volumes().any(|volume| volume.per_alloc || volume.is_single_writer());
        self.meta(group, "unmoor.migrate") == Some("start-first") && !needs_its_volume
    }

    fn drain_order(&self, group: &seen::Group) -> u8 {
        if group.runs_plugin() {
            return PLUGIN_ORDER;
        }
        let own_order = self.meta(group, "unmoor.drain_order").and_then(|order| order.parse::<u8>().ok());
        own_order.unwrap_or(0).min(LAST_OWN_ORDER)
    }

    pub fn has_canaries(&self, group: &seen::Group) -> bool {
        self.kind() == Kind::Service && group.canaries() > 0
    }

    /// Canaries run beside the count and need not serve. As a group of their own, with no floor, they neither add to
    /// the budget nor look like allocations that Nomad is about to stop.
    pub fn engine_group_of_canaries(&self, group: &seen::Group) -> Group {
        Group::service(canary_group_id(&self.key(), &group.name), group.canaries())
            .max_parallel(group.canaries())
            .drain_order(self.drain_order(group))
    }

    /// `count` is the group's own, less an extra allocation of a start-first move.
    pub fn engine_group(&self, group: &seen::Group, count: u32) -> Group {
        let id = group_id(&self.key(), &group.name);
        let order = self.drain_order(group);
        match self.kind() {
            Kind::Batch => Group::batch(id).drain_order(BATCH_ORDER),
            Kind::System => Group::system(id).drain_order(order),
            Kind::Service => {
                let count = if self.seen.stop { 0 } else { count };
                let service = Group::service(id, count).max_parallel(group.max_parallel()).drain_order(order);
                if self.starts_first(group) { service.start_first() } else { service }
            }
        }
    }
}

/// Nomad's names can be long and can hold any character, so the engine gets a UUID for each.
fn derived_id(parts: &[&str]) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update(part.len().to_le_bytes());
        hash.update(part);
    }
    let mut bytes = [0; 16];
    bytes.copy_from_slice(&hash.finalize()[..16]);
    Uuid::from_bytes(bytes).to_string()
}

pub fn group_id(job: &JobKey, group: &str) -> String {
    derived_id(&["group", &job.namespace, &job.id, group])
}

pub fn canary_group_id(job: &JobKey, group: &str) -> String {
    derived_id(&["canaries", &job.namespace, &job.id, group])
}

pub fn volume_id(volume: &VolumeKey) -> String {
    derived_id(&["volume", &volume.namespace, &volume.id])
}
