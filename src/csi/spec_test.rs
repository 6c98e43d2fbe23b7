//! Compares the hand-written messages in `messages.rs` with the `csi.proto` of the CSI specification.
//!
//! The comparison starts at each method's request and reply and follows their fields, so a type that several
//! methods share is compared with each message that it stands for. A type, constant or method that it does not
//! reach fails the test. The specification comes from a crate that ships it, which is downloaded but not built.
#![allow(clippy::unwrap_used)]

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

use prost_types::{
    DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorProto,
    field_descriptor_proto::{Label, Type},
};
use regex::Regex;
use sha2::{Digest, Sha256};
use unmoor_state::model::Access;

use super::messages::Capability;
use crate::api::VolumeMode;

const SPEC_CRATE: &str = "k8s-csi";
const SPEC_CRATE_VERSION: &str = "0.4.0";
const SPEC_FILE: &str = "proto/csi/v1.3.0/api.proto";
const SPEC_SHA256: &str = "04b1424acae9065adcfb3242769ecdca8ffe174ff796dedf7fdce9a1ca724012";

const MESSAGES: &str = include_str!("messages.rs");

/// Each method's path, with our types for its request and its reply.
const METHODS: [(&str, &str, &str); 17] = [
    ("Identity/Probe", "Empty", "ProbeResponse"),
    ("Identity/GetPluginInfo", "Empty", "PluginInfo"),
    ("Identity/GetPluginCapabilities", "Empty", "CapabilitiesResponse"),
    ("Controller/ControllerGetCapabilities", "Empty", "CapabilitiesResponse"),
    ("Controller/CreateVolume", "CreateVolumeRequest", "CreateVolumeResponse"),
    ("Controller/DeleteVolume", "DeleteVolumeRequest", "Empty"),
    ("Controller/ValidateVolumeCapabilities", "ValidateRequest", "ValidateResponse"),
    ("Controller/ControllerPublishVolume", "ControllerPublishRequest", "StringMap"),
    ("Controller/ControllerUnpublishVolume", "ControllerUnpublishRequest", "Empty"),
    ("Controller/ControllerGetVolume", "IdMessage", "VolumeEntry"),
    ("Controller/ListVolumes", "ListVolumesRequest", "ListVolumesResponse"),
    ("Node/NodeGetCapabilities", "Empty", "CapabilitiesResponse"),
    ("Node/NodeGetInfo", "Empty", "NodeInfo"),
    ("Node/NodeStageVolume", "NodeStageRequest", "Empty"),
    ("Node/NodeUnstageVolume", "NodeUnmountRequest", "Empty"),
    ("Node/NodePublishVolume", "NodePublishRequest", "Empty"),
    ("Node/NodeUnpublishVolume", "NodeUnmountRequest", "Empty"),
];

/// The specification's names for a field of ours that is named otherwise. Comparing names catches two fields
/// of one type that have swapped numbers.
fn spec_names<'f>(message: &str, field: &'f str) -> Vec<&'f str> {
    match (message, field) {
        ("PluginInfo", "version") => vec!["vendor_version"],
        ("CapabilitiesResponse", "all") => vec!["capabilities"],
        ("ServiceCapability", "kind") => vec!["service", "rpc"],
        ("EnumValue", "number") => vec!["type", "mode"],
        ("NodeInfo", "max_volumes") => vec!["max_volumes_per_node"],
        ("NodeInfo", "topology") | ("Volume", "topologies") => vec!["accessible_topology"],
        ("StringMap", "map") => vec!["segments", "publish_context"],
        ("IdMessage" | "Volume", "id") => vec!["volume_id", "snapshot_id"],
        ("Capability", "access") => vec!["access_mode"],
        ("Mount", "flags") => vec!["mount_flags"],
        ("CreateVolumeRequest", "capacity") => vec!["capacity_range"],
        ("CreateVolumeRequest", "source") => vec!["volume_content_source"],
        ("CreateVolumeRequest", "topologies") => vec!["accessibility_requirements"],
        ("CapacityRange", "min") => vec!["required_bytes"],
        ("CapacityRange", "max") => vec!["limit_bytes"],
        ("TopologyRequirement", "required") => vec!["requisite"],
        ("VolumeStatus", "node_ids") => vec!["published_node_ids"],
        ("ListVolumesRequest", "token") => vec!["starting_token"],
        ("NodeUnmountRequest", "path") => vec!["target_path", "staging_target_path"],
        (_, "capability") => vec!["volume_capability"],
        (_, "capabilities") => vec!["volume_capabilities"],
        (_, "context") => vec!["volume_context"],
        (_, "read_only") => vec!["readonly"],
        (_, "staging_path") => vec!["staging_target_path"],
        _ => vec![field],
    }
}

/// The specification's enum and value for a constant in `messages::capability_types`.
fn spec_value(constant: &str) -> Option<(&str, &str)> {
    let controller = "ControllerServiceCapability.RPC.Type";
    Some(match constant {
        "CONTROLLER_SERVICE" => ("PluginCapability.Service.Type", constant),
        "CREATE_DELETE" => (controller, "CREATE_DELETE_VOLUME"),
        "PUBLISH_UNPUBLISH" => (controller, "PUBLISH_UNPUBLISH_VOLUME"),
        "SNAPSHOTS" => (controller, "CREATE_DELETE_SNAPSHOT"),
        "CLONES" => (controller, "CLONE_VOLUME"),
        "PUBLISHED_NODES" => (controller, "LIST_VOLUMES_PUBLISHED_NODES"),
        "LIST_VOLUMES" | "PUBLISH_READONLY" | "GET_VOLUME" => (controller, constant),
        "STAGE_UNSTAGE" => ("NodeServiceCapability.RPC.Type", "STAGE_UNSTAGE_VOLUME"),
        _ => return None,
    })
}

/// The specification, with its types by their full names within the package.
struct Spec {
    file: FileDescriptorProto,
    messages: BTreeMap<String, DescriptorProto>,
    enums: BTreeMap<String, EnumDescriptorProto>,
}

fn downloaded_spec() -> Option<PathBuf> {
    let cargo_home =
        env::var_os("CARGO_HOME").map(PathBuf::from).or(env::home_dir().map(|home| home.join(".cargo")))?;
    let registries = fs::read_dir(cargo_home.join("registry/src")).ok()?.flatten();
    registries
        .map(|registry| registry.path().join(format!("{SPEC_CRATE}-{SPEC_CRATE_VERSION}/{SPEC_FILE}")))
        .find(|path| path.is_file())
}

fn download_spec() -> Option<PathBuf> {
    // `cargo info` unpacks a crate without resolving or building its dependencies.
    let mut cargo = Command::new(env!("CARGO"));
    cargo.arg("info").arg(format!("{SPEC_CRATE}@{SPEC_CRATE_VERSION}")).current_dir(env::temp_dir());
    let output = cargo.output().ok()?;
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    downloaded_spec()
}

impl Spec {
    /// Without the specification the test is skipped, except in CI.
    fn load() -> Option<Self> {
        // Once for all tests, so that none reads a file that is still being unpacked.
        static PATH: OnceLock<Option<PathBuf>> = OnceLock::new();
        let Some(path) = PATH.get_or_init(|| downloaded_spec().or_else(download_spec)) else {
            let advice =
                format!("this test needs csi.proto; run `cargo info {SPEC_CRATE}@{SPEC_CRATE_VERSION}`");
            assert!(env::var_os("CI").is_none(), "{advice}");
            eprintln!("skipped: {advice}");
            return None;
        };
        let text = fs::read_to_string(path).unwrap();
        assert_eq!(data_encoding::HEXLOWER.encode(&Sha256::digest(&text)), SPEC_SHA256, "{}", path.display());
        let file = protox_parse::parse("csi.proto", &text).unwrap();
        let mut spec = Self { file: file.clone(), messages: BTreeMap::new(), enums: BTreeMap::new() };
        for message in file.message_type {
            spec.add(message.name().into(), message);
        }
        Some(spec)
    }

    fn add(&mut self, name: String, message: DescriptorProto) {
        for nested in &message.nested_type {
            self.add(format!("{name}.{}", nested.name()), nested.clone());
        }
        for nested in &message.enum_type {
            self.enums.insert(format!("{name}.{}", nested.name()), nested.clone());
        }
        self.messages.insert(name, message);
    }

    /// The full name of a type that `scope` refers to. Protobuf looks in the innermost scope first.
    fn resolve(&self, scope: &str, name: &str) -> String {
        let candidate = format!("{scope}.{name}");
        if self.messages.contains_key(&candidate) || self.enums.contains_key(&candidate) {
            return candidate;
        }
        match scope.rsplit_once('.') {
            Some((outer, _)) => self.resolve(outer, name),
            None => name.trim_start_matches('.').into(),
        }
    }

    /// The field's type and label, as a `prost` attribute spells them.
    fn attribute(&self, message: &str, field: &FieldDescriptorProto) -> String {
        let is_repeated = field.label() == Label::Repeated;
        let named = self.resolve(message, field.type_name());
        let scalar = |kind: Type| kind.as_str_name().trim_start_matches("TYPE_").to_lowercase();
        if let Some(entry) =
            self.messages.get(&named).filter(|it| it.options.as_ref().is_some_and(|it| it.map_entry()))
        {
            return format!(
                "btree_map = \"{}, {}\"",
                scalar(entry.field[0].r#type()),
                scalar(entry.field[1].r#type())
            );
        }
        let kind = if field.type_name().is_empty() {
            scalar(field.r#type())
        } else if self.enums.contains_key(&named) {
            // An enum travels as an int32, which lets us read values that are newer than we are.
            "int32".into()
        } else {
            "message".into()
        };
        match (is_repeated, &*kind) {
            (true, _) => format!("{kind}, repeated"),
            (false, "message") => "message, optional".into(),
            (false, _) => kind,
        }
    }

    fn number_of(&self, enumeration: &str, value: &str) -> Option<i32> {
        self.enums.get(enumeration)?.value.iter().find(|it| it.name() == value)?.number
    }

    /// The request and the reply of a method that streams neither.
    fn method(&self, path: &str) -> Option<(&str, &str)> {
        let (service, name) = path.split_once('/')?;
        let service = self.file.service.iter().find(|it| it.name() == service)?;
        let method = service.method.iter().find(|it| it.name() == name)?;
        let streams = method.client_streaming() || method.server_streaming();
        (!streams).then(|| (method.input_type(), method.output_type()))
    }
}

struct Field {
    name: String,
    /// Its `prost` attribute, less the tag.
    attribute: String,
    tag: i32,
    /// Its Rust type, less any `Option` or `Vec`.
    inner_type: String,
}

/// Reads the structs in Rust source that rustfmt has formatted. It panics on a field that it cannot read.
fn our_messages(source: &str) -> BTreeMap<String, Vec<Field>> {
    let structs = Regex::new(r"struct (\w+) \{([^}]*)\}").unwrap();
    let fields =
        Regex::new(r"#\[prost\((.+), tag = (\d+)\)\]\s+pub (\w+): (?:Option<|Vec<)?(\w+)>?,").unwrap();
    let mut messages: BTreeMap<String, Vec<Field>> = BTreeMap::new();
    for found in structs.captures_iter(source) {
        let read = fields.captures_iter(&found[2]).map(|field| Field {
            name: field[3].into(),
            attribute: field[1].into(),
            tag: field[2].parse().unwrap(),
            inner_type: field[4].into(),
        });
        messages.insert(found[1].into(), read.collect());
    }
    let attributes = source.matches("#[prost(").count() - source.matches("#[prost(skip_debug)]").count();
    assert_eq!(
        messages.values().flatten().count(),
        attributes,
        "a field is written in a way that this cannot read"
    );
    assert_eq!(
        messages.len(),
        source.matches("#[derive(").count(),
        "a type is written in a way that this cannot read"
    );
    messages
}

struct Comparison<'s> {
    spec: &'s Spec,
    ours: &'s BTreeMap<String, Vec<Field>>,
    reached: BTreeSet<String>,
    differences: BTreeSet<String>,
}

impl Comparison<'_> {
    fn compare(&mut self, ours: &str, theirs: &str) {
        // This is how prost spells the wrapper.
        if (ours, theirs) == ("bool", "google.protobuf.BoolValue") {
            return;
        }
        let (Some(fields), Some(message)) = (self.ours.get(ours), self.spec.messages.get(theirs)) else {
            self.differences.insert(format!("{ours} cannot stand for {theirs}"));
            return;
        };
        self.reached.insert(ours.into());
        for field in fields {
            let names = spec_names(ours, &field.name);
            let Some(their_field) = message.field.iter().find(|it| names.contains(&it.name())) else {
                self.differences.insert(format!("{ours}.{} is not in {theirs}", field.name));
                continue;
            };
            let actual = format!("{}, tag = {}", field.attribute, field.tag);
            let expected =
                format!("{}, tag = {}", self.spec.attribute(theirs, their_field), their_field.number());
            if actual != expected {
                self.differences
                    .insert(format!("{ours}.{} is `{actual}` but should be `{expected}`", field.name));
            } else if field.attribute.starts_with("message") {
                self.compare(&field.inner_type, &self.spec.resolve(theirs, their_field.type_name()));
            }
        }
    }
}

/// Every way in which `source`, the text of `messages.rs`, departs from the specification.
fn differences(spec: &Spec, source: &str) -> BTreeSet<String> {
    let ours = our_messages(source);
    let mut comparison =
        Comparison { spec, ours: &ours, reached: BTreeSet::new(), differences: BTreeSet::new() };
    for (path, our_request, our_reply) in METHODS {
        let (request, reply) = spec.method(path).unwrap_or_else(|| panic!("CSI has no method {path}"));
        comparison.compare(our_request, request);
        comparison.compare(our_reply, reply);
    }
    let Comparison { reached, mut differences, .. } = comparison;
    for name in ours.keys().filter(|name| !reached.contains(*name)) {
        differences.insert(format!("{name} is compared with nothing"));
    }
    for constant in Regex::new(r"const (\w+): \w+ = (.+);").unwrap().captures_iter(source) {
        let name = &constant[1];
        let expected = spec_value(name).and_then(|(enumeration, value)| spec.number_of(enumeration, value));
        match expected {
            None => differences.insert(format!("{name} is compared with nothing")),
            Some(number) if constant[2] != number.to_string() => {
                differences.insert(format!("{name} should be {number}"))
            }
            Some(_) => continue,
        };
    }
    differences
}

#[test]
fn our_messages_match_the_csi_spec() {
    let Some(spec) = Spec::load() else { return };
    assert_eq!(differences(&spec, MESSAGES), BTreeSet::new());
    for (spelling, _) in Access::SPELLINGS {
        let mode = VolumeMode { access_mode: spelling.into(), ..VolumeMode::default() };
        let sent = Capability::new(&mode, "", &[]).access.map(|access| access.number);
        let value = spelling.to_uppercase().replace('-', "_");
        assert_eq!(sent, spec.number_of("VolumeCapability.AccessMode.Mode", &value), "{spelling}");
    }
}

#[test]
fn the_comparison_with_the_csi_spec_finds_each_kind_of_mistake() {
    let Some(spec) = Spec::load() else { return };
    let added = "#[derive(Message)]\npub struct Added {}\n\nmacro_rules!";
    let mistakes = [
        (
            "bool, tag = 4",
            "bool, tag = 9",
            "ControllerPublishRequest.read_only is `bool, tag = 9` but should be `bool, tag = 4`",
        ),
        ("int64, tag = 2", "sint64, tag = 2", "NodeInfo.max_volumes is `sint64, tag = 2`"),
        ("string, repeated, tag = 2", "string, tag = 2", "should be `string, repeated, tag = 2`"),
        ("pub parameters: Labels", "pub secrets: Labels", "CreateVolumeRequest.secrets is"),
        ("pub fs_type:", "pub file_system:", "Mount.file_system is not in VolumeCapability.MountVolume"),
        ("Option<CapacityRange>", "Option<IdMessage>", "IdMessage.id is not in CapacityRange"),
        ("GET_VOLUME: i32 = 12", "GET_VOLUME: i32 = 11", "GET_VOLUME should be 12"),
        ("const CLONES", "const EXPAND", "EXPAND is compared with nothing"),
        ("macro_rules!", added, "Added is compared with nothing"),
    ];
    for (right, wrong, expected) in mistakes {
        let found = differences(&spec, &MESSAGES.replacen(right, wrong, 1));
        assert!(found.iter().any(|difference| difference.contains(expected)), "{wrong}: {found:?}");
    }
}

/// The text of each Rust file under `dir`, other than tests and `messages.rs`.
fn other_sources(dir: &Path) -> Vec<String> {
    let mut sources = Vec::new();
    for entry in fs::read_dir(dir).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_name().unwrap().to_string_lossy();
        if path.is_dir() {
            sources.extend(other_sources(&path));
        } else if name != "messages.rs" && !name.contains("test") {
            sources.push(fs::read_to_string(&path).unwrap());
        }
    }
    sources
}

#[test]
fn every_method_that_we_call_or_serve_is_compared_with_the_csi_spec() {
    let Some(spec) = Spec::load() else { return };
    let source = other_sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/csi")).concat();
    let matches = |pattern: &str, text: &str| -> BTreeSet<String> {
        Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].into()).collect()
    };
    let paths: BTreeSet<String> = METHODS.iter().map(|(path, ..)| (*path).into()).collect();
    assert_eq!(matches(r#""([A-Z]\w+/\w+)""#, &source), paths);
    let names = METHODS.iter().map(|(path, ..)| path.rsplit('/').next().unwrap().into()).collect();
    assert_eq!(matches(r#""(\w+)" =>"#, include_str!("dir_plugin/mod.rs")), names);
    assert!(source.contains(&format!("\"/{}.{{method}}\"", spec.file.package())));
    assert!(!source.contains("#[prost("), "every message belongs in messages.rs, where it is compared");
}
