//! Volumes as the CLI sends them, and a job's blocks that are about storage.

use std::time::Duration;

use serde_json::Value;
use unmoor_state::model::{
    Access, AttachmentMode, Hidden, Labels, Modes, MountOptions, PluginKind, PluginTask, Provisioning,
    VolumeKey, VolumeMount, VolumeRequest, VolumeSpec,
};

use super::Fields;
use crate::api::Error;

const HEALTH_TIMEOUT: Duration = Duration::from_secs(30);

/// What the server fills in, so that a volume that was read can be sent back.
const SHOWN_ONLY: [&str; 23] = [
    "Topologies",
    "Capacity",
    "ReadAllocs",
    "WriteAllocs",
    "Allocations",
    "Claims",
    "Events",
    "CurrentReaders",
    "CurrentWriters",
    "Schedulable",
    "Provider",
    "ProviderVersion",
    "ControllerRequired",
    "ControllersHealthy",
    "ControllersExpected",
    "NodesHealthy",
    "NodesExpected",
    "ResourceExhausted",
    "CreateIndex",
    "ModifyIndex",
    "CreateTime",
    "ModifyTime",
    "Type",
];

/// A volume's own namespace outranks the request's.
pub fn read_volumes(body: Value, namespace: &str) -> Result<Vec<(VolumeKey, VolumeSpec)>, Error> {
    Fields::read(body, |request| {
        request.ignore(&["PolicyOverride", "Region", "Namespace", "SecretID"]);
        request.objects("Volumes").into_iter().map(|fields| volume(fields, namespace)).collect()
    })
}

fn volume(mut fields: Fields, namespace: &str) -> (VolumeKey, VolumeSpec) {
    fields.ignore(&SHOWN_ONLY);
    let id = fields.text("ID").unwrap_or_default();
    let key = VolumeKey::new(fields.text("Namespace").as_deref().unwrap_or(namespace), &id);
    let listed = fields.objects("RequestedCapabilities");
    // Older files give one pair of modes at the top. In a reply, that pair is the one in use.
    let top = optional_modes(&mut fields);
    let top = if listed.is_empty() { top } else { None };
    let (required, preferred) = match fields.object("RequestedTopologies") {
        Some(mut asked) => (topologies(&mut asked, "Required"), topologies(&mut asked, "Preferred")),
        None => Default::default(),
    };
    let spec = VolumeSpec {
        name: fields.text("Name").unwrap_or_else(|| id.clone()),
        external_id: fields.text("ExternalID").unwrap_or_default(),
        plugin: fields.text("PluginID").unwrap_or_default().into(),
        capabilities: listed.into_iter().filter_map(|mut fields| modes(&mut fields)).chain(top).collect(),
        mount: mount_options(&mut fields),
        secrets: Hidden(fields.labels("Secrets")),
        parameters: fields.labels("Parameters"),
        context: fields.labels("Context"),
        topologies: required.clone(),
        capacity_bytes: 0,
        request: Provisioning {
            min_bytes: fields.count("RequestedCapacityMin").unwrap_or(0),
            max_bytes: fields.count("RequestedCapacityMax").unwrap_or(0),
            required,
            preferred,
            snapshot_id: fields.text("SnapshotID").unwrap_or_default(),
            clone_id: fields.text("CloneID").unwrap_or_default(),
        },
    };
    (key, spec)
}

fn topologies(fields: &mut Fields, key: &'static str) -> Vec<Labels> {
    fields.objects(key).into_iter().map(|mut topology| topology.labels("Segments")).collect()
}

fn optional_modes(fields: &mut Fields) -> Option<Modes> {
    let access = fields.choice("AccessMode", &Access::SPELLINGS);
    let medium = fields.choice("AttachmentMode", &AttachmentMode::SPELLINGS);
    Some(Modes { access: access?, medium: medium? })
}

fn modes(fields: &mut Fields) -> Option<Modes> {
    let modes = optional_modes(fields);
    if modes.is_none() {
        fields.problem(
            "AccessMode",
            "and AttachmentMode are both needed, such as \"single-node-writer\" and \"file-system\"",
        );
    }
    modes
}

fn mount_options(fields: &mut Fields) -> MountOptions {
    let Some(mut options) = fields.object("MountOptions") else { return MountOptions::default() };
    let flags = options.texts("MountFlags");
    if flags.iter().any(|flag| flag == super::volume::REDACTED) {
        options.problem("MountFlags", "holds the placeholder of a reply; give the real flags");
    }
    MountOptions { fs_type: options.text("FSType").unwrap_or_default(), flags: Hidden(flags) }
}

pub(super) fn requests(group: &mut Fields) -> Vec<VolumeRequest> {
    let request = |(name, mut fields): (String, Fields)| {
        fields.ignore(&["Name"]);
        if fields.text("Type").as_deref() != Some("csi") {
            fields.refuse(
                "is not of type \"csi\": host volumes (type = \"host\", the default) are not supported; \
                 register a CSI volume and set type = \"csi\"",
            );
            return None;
        }
        let source = fields.text("Source").unwrap_or_default();
        let mount = mount_options(&mut fields);
        let per_alloc = fields.flag("PerAlloc").unwrap_or(false);
        let read_only = fields.flag("ReadOnly").unwrap_or(false);
        Some(VolumeRequest {
            name: name.into(),
            source: source.into(),
            per_alloc,
            modes: modes(&mut fields)?,
            read_only,
            mount,
        })
    };
    group.named_objects("Volumes").into_iter().filter_map(request).collect()
}

pub(super) fn mounts(task: &mut Fields, warnings: &mut Vec<String>) -> Vec<VolumeMount> {
    let mount = |mut fields: Fields| {
        fields.choice("PropagationMode", &[("private", ())]);
        let volume = fields.text("Volume").unwrap_or_default();
        let destination = fields.text("Destination").unwrap_or_default();
        if destination.starts_with('/') {
            warnings.push(format!(
                "Volume {volume:?}: a raw_exec task has no root of its own, so {destination:?} is taken within the task's directory."
            ));
        }
        VolumeMount {
            volume: volume.into(),
            destination,
            read_only: fields.flag("ReadOnly").unwrap_or(false),
        }
    };
    task.objects("VolumeMounts").into_iter().map(mount).collect()
}

pub(super) fn plugin(task: &mut Fields) -> Option<PluginTask> {
    let mut fields = task.object("CSIPluginConfig")?;
    // These are paths inside a container. A plain process is given the machine's own.
    fields.ignore(&["MountDir", "StagePublishBaseDir"]);
    let id = fields.text("ID").unwrap_or_default();
    let health_timeout = fields.positive_duration("HealthTimeout");
    let kind = fields.choice("Type", &PluginKind::SPELLINGS);
    if kind.is_none() {
        fields.problem("Type", "must be \"controller\", \"node\" or \"monolith\"");
    }
    Some(PluginTask { id: id.into(), kind: kind?, health_timeout: health_timeout.unwrap_or(HEALTH_TIMEOUT) })
}
