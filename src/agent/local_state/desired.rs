//! What the server wants of an allocation. The agent saves it as `orders.json`.

use std::io;

use serde::{Deserialize, Serialize};
use unmoor_state::model::{AllocId, VolumeMount};

use super::layout::Layout;
use crate::{
    agent::os::disk,
    config::files::is_plain_name,
    wire::protocol::{AllocSpec, PluginRule, VolumeAssignment},
};

/// What the server last asked of an allocation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DesiredAlloc {
    pub job_id: String,
    pub spec: AllocSpec,
    #[serde(default)]
    pub volumes: Vec<VolumeAssignment>,
    pub stop: bool,
    pub no_shutdown_delay: bool,
    /// This came from the server since the agent started, rather than from disk.
    #[serde(skip)]
    pub is_confirmed: bool,
}

impl DesiredAlloc {
    /// Whether both run the same side of the same storage plugin.
    pub fn shares_plugin_with(&self, other: &Self) -> bool {
        self.plugins().any(|own| other.plugins().any(|other| overlap(own, other)))
    }

    fn plugins(&self) -> impl Iterator<Item = &PluginRule> {
        self.spec.tasks.iter().filter_map(|task| task.plugin.as_ref())
    }

    /// Whether every task name and mount destination stays inside the allocation's directory.
    pub fn has_safe_paths(&self) -> bool {
        let has_plain_names = self.spec.tasks.iter().all(|task| is_plain_name(&task.name));
        let mut mounts = self.spec.tasks.iter().flat_map(|task| &task.volume_mounts);
        has_plain_names && mounts.all(|mount| VolumeMount::parts(&mount.destination).is_some())
    }
}

fn overlap(one: &PluginRule, other: &PluginRule) -> bool {
    if one.id != other.id {
        return false;
    }
    let has_monolith = one.r#type == "monolith" || other.r#type == "monolith";
    has_monolith || one.r#type == other.r#type
}

/// The allocations that an earlier agent left in the data directory.
pub fn load_saved(layout: &Layout) -> io::Result<Vec<(AllocId, DesiredAlloc)>> {
    let mut saved = Vec::new();
    for id in layout.saved_allocs()? {
        saved.extend(disk::try_read(&layout.desired_file(id))?.map(|desired| (id, desired)));
    }
    Ok(saved)
}
