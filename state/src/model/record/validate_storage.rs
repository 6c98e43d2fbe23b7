//! What makes volumes, plugins and a job's use of them acceptable.

use std::collections::BTreeSet;

use super::{Checker, limits};
use crate::model::{
    Group, JobKind, Labels, MountOptions, PluginInstance, VolumeKey, VolumeMount, VolumeRequest, VolumeSpec,
};

impl Checker<'_> {
    /// A name that is also a part of a URL's path.
    fn path_part(&mut self, what: &str, name: &str) {
        self.name(what, name);
        self.require(!name.contains('/') && !matches!(name, "." | ".."), || {
            format!("{what} must not contain a slash, or be \".\" or \"..\"")
        });
    }

    fn mount_options(&mut self, mount: &MountOptions) {
        self.text("fs_type", &mount.fs_type, limits::NAME_BYTES);
        self.at_most(
            "bytes of mount_flags",
            mount.flags.0.iter().map(|flag| flag.len() + 1).sum(),
            limits::MOUNT_FLAG_BYTES,
        );
    }

    fn volume_request(&mut self, kind: JobKind, group: &Group, request: &VolumeRequest) {
        let access = request.modes.access;
        self.name("its name", &request.name);
        self.path_part("source", &request.source);
        self.mount_options(&request.mount);
        self.require(request.read_only || !access.is_read_only(), || {
            format!("access_mode {:?} needs read_only = true", access.spelling())
        });
        self.require(!request.per_alloc || !kind.is_per_node(), || {
            "per_alloc is for service and batch jobs only".into()
        });
        let is_shared = !request.per_alloc && group.count > 1;
        let is_exclusive = request.is_exclusive();
        self.require(!(is_shared && is_exclusive), || {
            format!(
                "{} allocations cannot share a {} volume; set per_alloc = true, or count = 1",
                group.count,
                access.spelling()
            )
        });
        let mounts =
            group.tasks.iter().flat_map(|task| &task.mounts).filter(|mount| mount.volume == request.name);
        let ways: BTreeSet<bool> = mounts.map(|mount| mount.read_only).collect();
        self.require(request.read_only || ways.len() < 2, || {
            "a group's tasks share one mount of it, so read_only must be the same in each volume_mount".into()
        });
    }

    pub(super) fn group_storage(&mut self, kind: JobKind, group: &Group) {
        self.at_most("volumes", group.volumes.len(), limits::VOLUMES);
        if group.volumes.len() > limits::VOLUMES {
            return;
        }
        self.unique("volumes", group.volumes.iter().map(|request| &*request.name));
        self.unique("volume sources", group.volumes.iter().map(|request| &*request.source));
        for request in &group.volumes {
            self.within("volume", &request.name).volume_request(kind, group, request);
        }
        self.require(!group.is_plugin() || group.volumes.is_empty(), || {
            "a group with a csi_plugin cannot have volumes, since it is the last to leave a node".into()
        });
        for task in &group.tasks {
            let mut check = self.within("task", &task.name);
            if let Some(plugin) = &task.plugin {
                check.path_part("the csi_plugin's id", &plugin.id);
                check.require(!kind.runs_to_completion(), || {
                    "csi_plugin is for service and system jobs only".into()
                });
            }
            check.mounts(group, &task.mounts);
        }
    }

    fn mounts(&mut self, group: &Group, mounts: &[VolumeMount]) {
        self.at_most("volume_mount blocks", mounts.len(), limits::VOLUMES);
        let mut places: Vec<Vec<&str>> = Vec::new();
        for mount in mounts.iter().take(limits::VOLUMES) {
            let mut check = self.within("volume_mount", &mount.volume);
            check.require(group.volumes.iter().any(|request| request.name == mount.volume), || {
                "the group has no volume of that name".into()
            });
            check.text("destination", &mount.destination, limits::TEXT_BYTES);
            let place = VolumeMount::parts(&mount.destination);
            check.require(place.is_some(), || {
                "destination must be a path of its own within the task's directory, with no \"..\"".into()
            });
            let overlaps =
                |new: &Vec<&str>| places.iter().any(|old| old.starts_with(new) || new.starts_with(old));
            check.require(!place.as_ref().is_some_and(overlaps), || {
                "destination overlaps that of another".into()
            });
            places.extend(place);
        }
    }

    pub(super) fn plugin_instances(&mut self, plugins: &[PluginInstance]) {
        self.at_most("plugins", plugins.len(), limits::PLUGINS);
        self.unique(
            "controllers",
            plugins.iter().filter(|plugin| plugin.kind.controls()).map(|plugin| &*plugin.id),
        );
        self.unique(
            "node plugins",
            plugins.iter().filter(|plugin| plugin.kind.mounts()).map(|plugin| &*plugin.id),
        );
        for plugin in plugins.iter().take(limits::PLUGINS) {
            let mut check = self.within("plugin", &plugin.id);
            check.path_part("its ID", &plugin.id);
            check.text("its provider", &plugin.provider, limits::NAME_BYTES);
            check.text("its version", &plugin.version, limits::NAME_BYTES);
            check.text("its description", &plugin.description, limits::TEXT_BYTES);
            check.text("its ID for the node", &plugin.external_node, limits::TEXT_BYTES);
            check.labels("its topology", &plugin.topology);
        }
    }
}

fn repeats_a_key(topology: &Labels) -> bool {
    let distinct: BTreeSet<String> = topology.keys().map(|key| key.to_ascii_lowercase()).collect();
    distinct.len() < topology.len()
}

impl PluginInstance {
    pub fn problems(&self) -> Vec<String> {
        Checker::run(|check| check.plugin_instances(std::slice::from_ref(self)))
    }
}

impl VolumeSpec {
    /// Everything that keeps this volume from being registered under `key`.
    pub fn problems(&self, key: &VolumeKey) -> Vec<String> {
        Checker::run(|check| {
            check.require(!key.id.is_empty(), || "missing volume ID".into());
            let mut check = check.within("volume", &key.id);
            check.path_part("its ID", &key.id);
            check.text("its name", &self.name, limits::NAME_BYTES);
            check.text("its external ID", &self.external_id, limits::TEXT_BYTES);
            check.require(!self.plugin.is_empty(), || "missing plugin ID".into());
            check.text("its plugin's ID", &self.plugin, limits::NAME_BYTES);
            check.require(!self.capabilities.is_empty(), || "it needs at least one capability block".into());
            check.mount_options(&self.mount);
            for (what, labels) in
                [("secrets", &self.secrets.0), ("parameters", &self.parameters), ("context", &self.context)]
            {
                check.labels(what, labels);
            }
            let request = &self.request;
            for topologies in [&self.topologies, &request.required, &request.preferred] {
                check.at_most("topologies", topologies.len(), limits::TOPOLOGIES);
                for segments in topologies.iter().take(limits::TOPOLOGIES) {
                    check.labels("a topology", segments);
                }
            }
            let mut requested = request.required.iter().chain(&request.preferred);
            check.require(!requested.any(repeats_a_key), || {
                "a topology has two keys that differ only in letter case, which CSI reads as one; keep one".into()
            });
            check.require(request.max_bytes == 0 || request.min_bytes <= request.max_bytes, || {
                "capacity_min is above capacity_max".into()
            });
            check.text("snapshot_id", &request.snapshot_id, limits::TEXT_BYTES);
            check.text("clone_id", &request.clone_id, limits::TEXT_BYTES);
            check.require(request.snapshot_id.is_empty() || request.clone_id.is_empty(), || {
                "snapshot_id and clone_id exclude each other; keep one".into()
            });
        })
    }
}
