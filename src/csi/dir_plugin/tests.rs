//! The directory plugin against CSI's table of errors, and its detach against real processes.
#![allow(clippy::unwrap_used)]

use std::{
    fs::File,
    process::{Child, Command},
};

use tempfile::TempDir;
use tonic::{Code, Status};

use super::{Options, provider::Provider};
use crate::csi::messages::*;

const ONE_WRITER: i32 = 1;
const READERS_AND_ONE_WRITER: i32 = 4;
const MANY_WRITERS: i32 = 5;
const UNSUPPORTED_ACCESS: i32 = 7;

fn capability(access: i32) -> Capability {
    Capability { block: None, mount: Some(Mount::default()), access: Some(EnumValue { number: access }) }
}

/// A root with the volume `data`, and requests for it that are valid until a test changes them.
struct Root {
    dir: TempDir,
    access: i32,
}

impl Root {
    fn new(access: i32) -> Self {
        let root = Self { dir: TempDir::new().unwrap(), access };
        root.plugin("a").create(root.creation("data")).unwrap();
        root
    }

    fn options(&self, node: &str) -> Options {
        Options {
            endpoint: String::new(),
            root: self.dir.path().into(),
            node_id: node.into(),
            strict: true,
            list: false,
            max_volumes: 0,
        }
    }

    fn plugin(&self, node: &str) -> Provider {
        Provider::open(self.options(node)).unwrap()
    }

    fn path(&self, name: &str) -> String {
        self.dir.path().join(name).to_str().unwrap().into()
    }

    fn creation(&self, name: &str) -> CreateVolumeRequest {
        CreateVolumeRequest {
            name: name.into(),
            capacity: Some(CapacityRange { min: 100, max: 0 }),
            capabilities: vec![capability(self.access)],
            ..CreateVolumeRequest::default()
        }
    }

    fn attach(&self, node: &str) -> ControllerPublishRequest {
        ControllerPublishRequest {
            volume_id: "data".into(),
            node_id: node.into(),
            capability: Some(capability(self.access)),
            ..ControllerPublishRequest::default()
        }
    }

    fn stage(&self) -> NodeStageRequest {
        NodeStageRequest {
            volume_id: "data".into(),
            publish_context: [("device".into(), "any".into())].into(),
            staging_path: self.path("volumes"),
            capability: Some(capability(self.access)),
            ..NodeStageRequest::default()
        }
    }

    fn publish(&self, target: &str) -> NodePublishRequest {
        NodePublishRequest {
            volume_id: "data".into(),
            staging_path: self.path("volumes"),
            target_path: self.path(target),
            capability: Some(capability(self.access)),
            ..NodePublishRequest::default()
        }
    }

    /// Mounts the volume at `mount-NODE`, and returns the node's plugin.
    fn mount(&self, node: &str) -> Provider {
        let plugin = self.plugin(node);
        plugin.attach(self.attach(node)).unwrap();
        plugin.stage(self.stage()).unwrap();
        plugin.publish(self.publish(&format!("mount-{node}"))).unwrap();
        plugin
    }
}

fn detach(node: &str) -> ControllerUnpublishRequest {
    ControllerUnpublishRequest {
        volume_id: "data".into(),
        node_id: node.into(),
        ..ControllerUnpublishRequest::default()
    }
}

fn code<T>(outcome: Result<T, Status>) -> Code {
    outcome.map_or_else(|status| status.code(), |_| Code::Ok)
}

type Case<'a, Request> = (&'a str, &'a dyn Fn(&mut Request), Code);

#[track_caller]
fn check<Request: Clone, Reply>(
    valid: Request,
    call: impl Fn(Request) -> Result<Reply, Status>,
    cases: &[Case<Request>],
) {
    for (name, change, expected) in cases {
        let mut request = valid.clone();
        change(&mut request);
        assert_eq!(code(call(request)), *expected, "{name}");
    }
}

#[test]
fn create_and_delete_answer_with_the_codes_of_the_spec() {
    let root = Root::new(ONE_WRITER);
    let plugin = root.mount("a");
    let range = |min, max| Some(CapacityRange { min, max });
    let creations: &[Case<CreateVolumeRequest>] = &[
        ("a repeat", &|_| {}, Code::Ok),
        ("a repeat with any size", &|it| it.capacity = None, Code::Ok),
        ("the longest name", &|it| it.name = "x".repeat(128), Code::Ok),
        ("no name", &|it| it.name.clear(), Code::InvalidArgument),
        ("a path as the name", &|it| it.name = "../x".into(), Code::InvalidArgument),
        ("a name too long", &|it| it.name = "x".repeat(256), Code::InvalidArgument),
        ("no capabilities", &|it| it.capabilities.clear(), Code::InvalidArgument),
        ("no access type", &|it| it.capabilities[0].mount = None, Code::InvalidArgument),
        ("no access mode", &|it| it.capabilities[0].access = None, Code::InvalidArgument),
        (
            "a mode that it lacks",
            &|it| it.capabilities[0] = capability(UNSUPPORTED_ACCESS),
            Code::InvalidArgument,
        ),
        ("a source", &|it| it.source = Some(VolumeContentSource::default()), Code::InvalidArgument),
        ("a negative size", &|it| it.capacity = range(-1, 0), Code::InvalidArgument),
        ("an empty range", &|it| it.capacity = range(2, 1), Code::OutOfRange),
        ("a larger size", &|it| it.capacity = range(101, 0), Code::AlreadyExists),
        ("a smaller size", &|it| it.capacity = range(1, 99), Code::AlreadyExists),
    ];
    check(root.creation("data"), |it| plugin.create(it), creations);
    let deletions: &[Case<DeleteVolumeRequest>] = &[
        ("no ID", &|_| {}, Code::InvalidArgument),
        ("an unknown volume", &|it| it.volume_id = "other".into(), Code::Ok),
        ("an ID that is a path", &|it| it.volume_id = "../state".into(), Code::Ok),
        ("a volume in use", &|it| it.volume_id = "data".into(), Code::FailedPrecondition),
    ];
    check(DeleteVolumeRequest::default(), |it| plugin.delete(it), deletions);
    assert!(root.dir.path().join("state").is_dir());
}

#[test]
fn validate_get_and_list_answer_with_the_codes_of_the_spec() {
    let root = Root::new(ONE_WRITER);
    let plugin = root.plugin("a");
    let validation = |access| ValidateRequest {
        volume_id: "data".into(),
        capabilities: vec![capability(access)],
        ..ValidateRequest::default()
    };
    let validations: &[Case<ValidateRequest>] = &[
        ("no ID", &|it| it.volume_id.clear(), Code::InvalidArgument),
        ("no capabilities", &|it| it.capabilities.clear(), Code::InvalidArgument),
        ("an unknown volume", &|it| it.volume_id = "other".into(), Code::NotFound),
        ("an ID that is a path", &|it| it.volume_id = "../state".into(), Code::NotFound),
    ];
    check(validation(ONE_WRITER), |it| plugin.validate(it), validations);
    assert!(plugin.validate(validation(ONE_WRITER)).unwrap().confirmed.is_some());
    assert!(plugin.validate(validation(UNSUPPORTED_ACCESS)).unwrap().confirmed.is_none());
    assert_eq!(["", "other"].map(|id| code(plugin.entry(id))), [Code::InvalidArgument, Code::NotFound]);

    let listings: &[Case<ListVolumesRequest>] = &[
        ("a made-up token", &|it| it.token = "made-up".into(), Code::Aborted),
        ("a negative count", &|it| it.max_entries = -1, Code::InvalidArgument),
    ];
    check(ListVolumesRequest::default(), |it| plugin.list(it), listings);
    for name in ["b", "c"] {
        plugin.create(root.creation(name)).unwrap();
    }
    assert_eq!(plugin.list(ListVolumesRequest::default()).unwrap().entries.len(), 3);
    let first = plugin.list(ListVolumesRequest { max_entries: 1, token: String::new() }).unwrap();
    let rest = plugin.list(ListVolumesRequest { max_entries: 9, token: first.next_token }).unwrap();
    assert_eq!((first.entries.len(), rest.entries.len(), &*rest.next_token), (1, 2, ""));
}

#[test]
fn attach_and_detach_answer_with_the_codes_of_the_spec() {
    let root = Root::new(ONE_WRITER);
    let plugin = Provider::open(Options { max_volumes: 1, ..root.options("a") }).unwrap();
    root.plugin("b").create(root.creation("second")).unwrap();
    let attaches: &[Case<ControllerPublishRequest>] = &[
        ("the first", &|_| {}, Code::Ok),
        ("a repeat", &|_| {}, Code::Ok),
        ("no ID", &|it| it.volume_id.clear(), Code::InvalidArgument),
        ("no node", &|it| it.node_id.clear(), Code::InvalidArgument),
        ("no capability", &|it| it.capability = None, Code::InvalidArgument),
        ("read-only", &|it| it.read_only = true, Code::InvalidArgument),
        ("an unknown volume", &|it| it.volume_id = "other".into(), Code::NotFound),
        ("an unknown node", &|it| it.node_id = "z".into(), Code::NotFound),
        ("a node that is a path", &|it| it.node_id = "..".into(), Code::NotFound),
        ("another mode", &|it| it.capability = Some(capability(MANY_WRITERS)), Code::AlreadyExists),
        ("a second node", &|it| it.node_id = "b".into(), Code::FailedPrecondition),
        ("a full node", &|it| it.volume_id = "second".into(), Code::ResourceExhausted),
    ];
    check(root.attach("a"), |it| plugin.attach(it), attaches);
    let detaches: &[Case<ControllerUnpublishRequest>] = &[
        ("no ID", &|it| it.volume_id.clear(), Code::InvalidArgument),
        ("an unknown volume", &|it| it.volume_id = "other".into(), Code::Ok),
        ("an unknown node", &|it| it.node_id = "z".into(), Code::Ok),
    ];
    check(detach("a"), |it| plugin.detach(it), detaches);
    let nodes = || plugin.entry("data").unwrap().status.unwrap().node_ids;
    assert_eq!(nodes(), ["a"]);
    plugin.detach(detach("")).unwrap();
    assert!(nodes().is_empty(), "no node means every node");
}

#[test]
fn the_node_service_answers_with_the_codes_of_the_spec() {
    let root = Root::new(ONE_WRITER);
    let plugin = root.mount("a");
    let stages: &[Case<NodeStageRequest>] = &[
        ("a repeat", &|_| {}, Code::Ok),
        ("no ID", &|it| it.volume_id.clear(), Code::InvalidArgument),
        ("no path", &|it| it.staging_path.clear(), Code::InvalidArgument),
        ("a relative path", &|it| it.staging_path = "here".into(), Code::InvalidArgument),
        ("no capability", &|it| it.capability = None, Code::InvalidArgument),
        ("an unknown volume", &|it| it.volume_id = "other".into(), Code::NotFound),
        ("another mode", &|it| it.capability = Some(capability(MANY_WRITERS)), Code::AlreadyExists),
    ];
    check(root.stage(), |it| plugin.stage(it), stages);
    let publishes: &[Case<NodePublishRequest>] = &[
        ("a repeat", &|_| {}, Code::Ok),
        ("no ID", &|it| it.volume_id.clear(), Code::InvalidArgument),
        ("no target", &|it| it.target_path.clear(), Code::InvalidArgument),
        ("no capability", &|it| it.capability = None, Code::InvalidArgument),
        ("an unknown volume", &|it| it.volume_id = "other".into(), Code::NotFound),
        ("no staging path", &|it| it.staging_path.clear(), Code::FailedPrecondition),
        ("now read-only", &|it| it.read_only = true, Code::AlreadyExists),
        ("a second target", &|it| it.target_path = root.path("second"), Code::FailedPrecondition),
    ];
    check(root.publish("mount-a"), |it| plugin.publish(it), publishes);
    let undos: &[Case<NodeUnmountRequest>] = &[
        ("no ID", &|it| it.volume_id.clear(), Code::InvalidArgument),
        ("no path", &|it| it.path.clear(), Code::InvalidArgument),
        ("the first", &|_| {}, Code::Ok),
        ("a repeat", &|_| {}, Code::Ok),
        ("an unknown volume", &|it| it.volume_id = "other".into(), Code::NotFound),
    ];
    let undo = |path| NodeUnmountRequest { volume_id: "data".into(), path: root.path(path) };
    check(undo("mount-a"), |it| plugin.unpublish(it), undos);
    check(undo("volumes"), |it| plugin.unstage(it), undos);
    assert!(!root.dir.path().join("mount-a").is_symlink());
    assert_eq!(code(plugin.detach(detach("a"))), Code::Ok);
}

/// A process that ends when this is dropped.
struct Sleeper(Child);

impl Sleeper {
    fn start(prepare: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        Self(prepare(Command::new("sleep").arg("600")).spawn().unwrap())
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// Repeats the detach until its outcome has `text`, since a child that another test is starting can briefly
/// hold this test's files and locks.
#[track_caller]
fn until_detach_says(controller: &Provider, text: &str) {
    let limit = std::time::Instant::now() + std::time::Duration::from_secs(20);
    loop {
        let outcome =
            controller.detach(detach("a")).map_or_else(|status| status.message().into(), |_| "OK".to_owned());
        if outcome.contains(text) {
            return;
        }
        assert!(outcome != "OK" && std::time::Instant::now() < limit, "{outcome}");
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}

#[test]
fn a_strict_detach_waits_for_the_nodes_plugin_and_for_every_process_that_can_write() {
    let users: [fn(&Root) -> Sleeper; 3] = [
        |root| Sleeper::start(|it| it.stdout(File::create(root.path("mount-a/journal")).unwrap())),
        |root| Sleeper::start(|it| it.current_dir(root.path("mount-a"))),
        |root| Sleeper::start(|it| it.env("NOMAD_VOLUME_data", root.path("mount-a"))),
    ];
    for start_user in users {
        let root = Root::new(ONE_WRITER);
        let controller = root.plugin("b");
        let plugin = root.mount("a");
        assert_eq!(code(controller.detach(detach("a"))), Code::FailedPrecondition);
        let user = start_user(&root);
        // The kernel shows a new process's environment a moment after `spawn` returns.
        while std::fs::read(format!("/proc/{}/environ", user.0.id())).unwrap().is_empty() {
            std::thread::yield_now();
        }
        drop(plugin);
        until_detach_says(&controller, &format!("process {} uses it", user.0.id()));
        drop(user);
        until_detach_says(&controller, "OK");
    }
}

#[test]
fn a_strict_detach_of_the_one_writer_does_not_wait_for_another_nodes_reader() {
    let root = Root::new(READERS_AND_ONE_WRITER);
    let controller = root.mount("b");
    drop(root.mount("a"));
    let writer = Sleeper::start(|it| it.stdout(File::create(root.path("mount-a/journal")).unwrap()));
    let _reader = Sleeper::start(|it| it.stdin(File::open(root.path("mount-b/journal")).unwrap()));
    until_detach_says(&controller, &format!("process {} uses it", writer.0.id()));
    drop(writer);
    until_detach_says(&controller, "OK");
}
