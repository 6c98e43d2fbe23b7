//! The provider behind the directory plugin. It refuses calls that come out of CSI's order.
//!
//! A mount is a link to `attached/NODE/VOLUME`, which is a link to `volumes/VOLUME`. A detach removes the
//! middle link. That leaves the node every file that it has open, so a detach is a fence only under `--strict`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use tonic::Status;
use unmoor_state::model::Access;

use super::{
    Options,
    arguments::{self, Mode, absolute_path, file_name, is_file_name, required},
    processes::{self, OpenFiles},
};
use crate::csi::messages::*;

/// Small, so that a few volumes take several pages.
const PAGE_SIZE: usize = 2;
/// A page's token is this and the ID of its first volume.
const TOKEN_PREFIX: &str = "from:";

pub struct Provider {
    pub options: Options,
    /// Locked for as long as this node's plugin runs.
    _alive: File,
}

/// By node.
type Attachments = BTreeMap<String, Attachment>;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Attachment {
    is_exclusive: bool,
    /// Missing if version 0.2.0 attached it.
    mode: Option<Mode>,
    staged_at: Option<String>,
    published_at: BTreeSet<String>,
    /// Those of `published_at` that were asked for as read-only.
    read_only_at: BTreeSet<String>,
}

impl Attachment {
    fn has_mode(&self, mode: Mode) -> bool {
        self.mode.is_none_or(|attached| attached == mode)
    }

    fn is_the_one_writer(&self) -> bool {
        let allows_one_writer = self.mode.is_some_and(|mode| mode.access == Access::MultiNodeSingleWriter);
        allows_one_writer && self.published_at != self.read_only_at
    }
}

fn require(holds: bool, otherwise: impl Into<String>) -> Result<(), Status> {
    if holds { Ok(()) } else { Err(Status::failed_precondition(otherwise)) }
}

fn unlink(path: &Path) -> io::Result<()> {
    if path.is_symlink() { fs::remove_file(path) } else { Ok(()) }
}

/// A missing file counts as 0, which stands for an unknown size and for no limit.
fn read_number(path: &Path) -> i64 {
    fs::read_to_string(path).ok().and_then(|text| text.parse().ok()).unwrap_or(0)
}

impl Provider {
    pub fn open(mut options: Options) -> io::Result<Self> {
        options.root = std::path::absolute(&options.root)?;
        let node = file_name("--node-id", &options.node_id)
            .map_err(|status| io::Error::other(status.message().to_owned()))?;
        for dir in ["volumes", "state", "sizes", "faults", "nodes"] {
            fs::create_dir_all(options.root.join(dir))?;
        }
        // Any instance's controller reads the node's limit from this file.
        let node_file = options.root.join("nodes").join(node);
        fs::write(&node_file, options.max_volumes.to_string())?;
        let alive = File::open(node_file)?;
        alive.lock_shared()?;
        Ok(Self { options, _alive: alive })
    }

    fn path(&self, dir: &str, name: &str) -> PathBuf {
        self.options.root.join(dir).join(name)
    }

    fn has_volume(&self, id: &str) -> bool {
        is_file_name(id) && self.path("volumes", id).is_dir()
    }

    fn device_link(&self, id: &str, node: &str) -> PathBuf {
        self.path("attached", node).join(id)
    }

    fn is_alive(&self, node: &str) -> bool {
        File::open(self.path("nodes", node)).is_ok_and(|file| file.try_lock().is_err())
    }

    /// Shuts every other instance out until the file is dropped.
    fn lock(&self) -> io::Result<File> {
        let lock = File::create(self.options.root.join("lock"))?;
        lock.lock()?;
        Ok(lock)
    }

    /// Runs `change` on a volume's attachments, and stores them if it succeeds.
    fn update_attachments<T>(
        &self,
        id: &str,
        change: impl FnOnce(&mut Attachments) -> Result<T, Status>,
    ) -> Result<T, Status> {
        let _lock = self.lock()?;
        if !self.has_volume(id) {
            return Err(Status::not_found(format!(
                "there is no directory {}",
                self.path("volumes", id).display()
            )));
        }
        let path = self.path("state", id);
        let mut attachments = fs::read(&path)
            .map_or(Ok(Attachments::new()), |bytes| serde_json::from_slice(&bytes))
            .map_err(io::Error::from)?;
        let result = change(&mut attachments)?;
        let temp_path = self.options.root.join("draft");
        fs::write(&temp_path, serde_json::to_vec(&attachments).map_err(io::Error::from)?)?;
        fs::rename(temp_path, path)?;
        Ok(result)
    }

    fn own_attachment<'a>(&self, all: &'a mut Attachments) -> Result<&'a mut Attachment, Status> {
        all.get_mut(&self.options.node_id)
            .ok_or_else(|| Status::failed_precondition("the volume is not attached to this node"))
    }

    fn volume(&self, id: &str) -> Volume {
        Volume { id: id.into(), capacity_bytes: read_number(&self.path("sizes", id)), ..Volume::default() }
    }

    pub fn entry(&self, id: &str) -> Result<VolumeEntry, Status> {
        let node_ids =
            self.update_attachments(required("volume_id", id)?, |all| Ok(all.keys().cloned().collect()))?;
        Ok(VolumeEntry { volume: Some(self.volume(id)), status: Some(VolumeStatus { node_ids }) })
    }

    pub fn list(&self, request: ListVolumesRequest) -> Result<ListVolumesResponse, Status> {
        let page_size = match usize::try_from(request.max_entries) {
            Ok(0) => usize::MAX,
            Ok(most) => most.min(PAGE_SIZE),
            Err(_) => return Err(Status::invalid_argument("max_entries is negative")),
        };
        let first = match request.token.strip_prefix(TOKEN_PREFIX) {
            Some(id) => id,
            None if request.token.is_empty() => "",
            None => return Err(Status::aborted("this plugin did not give out that starting_token")),
        };
        let entries = fs::read_dir(self.options.root.join("volumes"))?.flatten();
        let ids: BTreeSet<String> =
            entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        let mut rest = ids.range(first.to_owned()..);
        let entries = rest.by_ref().take(page_size).filter_map(|id| self.entry(id).ok()).collect();
        Ok(ListVolumesResponse {
            entries,
            next_token: rest.next().map(|id| format!("{TOKEN_PREFIX}{id}")).unwrap_or_default(),
        })
    }

    pub fn create(&self, request: CreateVolumeRequest) -> Result<CreateVolumeResponse, Status> {
        let id = file_name("name", &request.name)?;
        for capability in arguments::some_capabilities(&request.capabilities)? {
            arguments::mode(Some(capability))?;
        }
        let wanted = arguments::capacity(request.capacity)?;
        if request.source.is_some() {
            return Err(Status::invalid_argument("this plugin has no snapshots or clones"));
        }
        let _lock = self.lock()?;
        if !self.has_volume(id) {
            fs::write(self.path("sizes", id), wanted.min.to_string())?;
            fs::create_dir_all(self.path("volumes", id))?;
        }
        let volume = self.volume(id);
        let size = volume.capacity_bytes;
        let is_too_small = size > 0 && size < wanted.min;
        let is_too_large = wanted.max > 0 && size > wanted.max;
        if is_too_small || is_too_large {
            return Err(Status::already_exists(format!("the volume exists, with {size} bytes")));
        }
        Ok(CreateVolumeResponse { volume: Some(volume) })
    }

    pub fn delete(&self, request: DeleteVolumeRequest) -> Result<Empty, Status> {
        let id = required("volume_id", &request.volume_id)?;
        if !self.has_volume(id) {
            return Ok(Empty {});
        }
        self.update_attachments(id, |all| {
            require(all.is_empty(), "the volume is attached")?;
            fs::remove_dir_all(self.path("volumes", id))?;
            // A volume that was made by hand has no size.
            if self.path("sizes", id).exists() {
                fs::remove_file(self.path("sizes", id))?;
            }
            Ok(Empty {})
        })
    }

    pub fn validate(&self, request: ValidateRequest) -> Result<ValidateResponse, Status> {
        let id = required("volume_id", &request.volume_id)?;
        let mut supports_all = true;
        for capability in arguments::some_capabilities(&request.capabilities)? {
            supports_all &= arguments::mode_if_supported(capability)?.is_some();
        }
        self.entry(id)?;
        if !supports_all {
            return Ok(ValidateResponse {
                confirmed: None,
                message: "an access mode is not supported".into(),
            });
        }
        Ok(ValidateResponse {
            confirmed: Some(Confirmed { capabilities: request.capabilities }),
            message: String::new(),
        })
    }

    pub fn attach(&self, request: ControllerPublishRequest) -> Result<StringMap, Status> {
        let id = required("volume_id", &request.volume_id)?;
        let node = required("node_id", &request.node_id)?;
        let mode = arguments::mode(request.capability.as_ref())?;
        if request.read_only {
            return Err(Status::invalid_argument("readonly needs PUBLISH_READONLY, which this plugin lacks"));
        }
        self.update_attachments(id, |all| {
            if !is_file_name(node) || !self.path("nodes", node).exists() {
                return Err(Status::not_found(format!("no plugin has run with the node ID {node:?}")));
            }
            let is_exclusive = mode.access.is_single_node();
            if let Some((other, _)) =
                all.iter().find(|(other, attached)| *other != node && (is_exclusive || attached.is_exclusive))
            {
                return Err(Status::failed_precondition(format!("the volume is attached to {other}")));
            }
            fs::create_dir_all(self.path("attached", node))?;
            match all.get(node) {
                Some(attached) if attached.has_mode(mode) => {}
                Some(_) => {
                    return Err(Status::already_exists("the volume is attached there in another mode"));
                }
                None => self.check_volume_limit(node)?,
            }
            let device_link = self.device_link(id, node);
            if !device_link.is_symlink() {
                symlink(self.path("volumes", id), &device_link)?;
            }
            let attached = all.entry(node.into()).or_default();
            attached.is_exclusive = is_exclusive;
            attached.mode = Some(mode);
            Ok(StringMap { map: [("device".into(), device_link.to_string_lossy().into_owned())].into() })
        })
    }

    fn check_volume_limit(&self, node: &str) -> Result<(), Status> {
        let limit = read_number(&self.path("nodes", node));
        let attached = fs::read_dir(self.path("attached", node))?.count();
        if limit > 0 && attached as i64 >= limit {
            return Err(Status::resource_exhausted(format!("{node} has its limit of {limit} volumes")));
        }
        Ok(())
    }

    pub fn detach(&self, request: ControllerUnpublishRequest) -> Result<Empty, Status> {
        let id = required("volume_id", &request.volume_id)?;
        if !self.has_volume(id) {
            return Ok(Empty {});
        }
        self.update_attachments(id, |all| {
            // CSI reads a missing node as every node.
            let is_meant = |node: &&String| request.node_id.is_empty() || **node == request.node_id;
            let nodes: Vec<String> = all.keys().filter(is_meant).cloned().collect();
            if self.options.strict {
                for node in &nodes {
                    self.check_cannot_write(id, node, all)?;
                }
            }
            for node in nodes {
                unlink(&self.device_link(id, &node))?;
                all.remove(&node);
            }
            Ok(Empty {})
        })
    }

    /// Succeeds if the node has unmounted the volume, or nothing that could use the mount is left running.
    fn check_cannot_write(&self, id: &str, node: &str, all: &Attachments) -> Result<(), Status> {
        let Some(attached) = all.get(node).filter(|attached| attached.staged_at.is_some()) else {
            return Ok(());
        };
        require(!self.is_alive(node), format!("{node} still has the volume mounted"))?;
        let counted = match all.len() {
            1 => OpenFiles::All,
            _ if attached.is_the_one_writer() => OpenFiles::Writable,
            _ => OpenFiles::None,
        };
        let user = processes::find_user(&self.path("volumes", id), &attached.published_at, counted).map_err(
            |error| Status::internal(format!("cannot look for the volume's users in /proc: {error}")),
        )?;
        match user {
            Some(pid) => Err(Status::failed_precondition(format!(
                "{node} still has the volume mounted, and process {pid} uses it"
            ))),
            None => Ok(()),
        }
    }

    pub fn stage(&self, request: NodeStageRequest) -> Result<Empty, Status> {
        let id = required("volume_id", &request.volume_id)?;
        let staging = absolute_path("staging_target_path", &request.staging_path)?;
        let mode = arguments::mode(request.capability.as_ref())?;
        self.update_attachments(id, |all| {
            let attachment = self.own_attachment(all)?;
            require(request.publish_context.contains_key("device"), "the publish context is missing")?;
            require(staging.is_dir(), "the staging path is not a directory")?;
            if attachment.staged_at.as_ref() == Some(&request.staging_path) && !attachment.has_mode(mode) {
                return Err(Status::already_exists("the volume is staged there in another mode"));
            }
            require(attachment.has_mode(mode), "the volume is attached in another mode")?;
            let staged_at = attachment.staged_at.get_or_insert_with(|| request.staging_path.clone());
            require(*staged_at == request.staging_path, "the volume is staged elsewhere on this node")?;
            Ok(Empty {})
        })
    }

    pub fn publish(&self, request: NodePublishRequest) -> Result<Empty, Status> {
        let id = required("volume_id", &request.volume_id)?;
        let target = absolute_path("target_path", &request.target_path)?;
        let mode = arguments::mode(request.capability.as_ref())?;
        self.update_attachments(id, |all| {
            let attachment = self.own_attachment(all)?;
            check_can_publish(attachment, &request, mode)?;
            require(
                target.parent().is_some_and(Path::is_dir),
                "the target path's parent is not a directory",
            )?;
            let mut source = self.device_link(id, &self.options.node_id);
            if mode.is_block {
                source.push("block");
                File::options().create(true).append(true).open(&source)?;
            }
            if !target.is_symlink() {
                symlink(&source, target)?;
            }
            attachment.published_at.insert(request.target_path.clone());
            if request.read_only {
                attachment.read_only_at.insert(request.target_path.clone());
            }
            Ok(Empty {})
        })
    }

    pub fn unpublish(&self, request: NodeUnmountRequest) -> Result<Empty, Status> {
        let id = required("volume_id", &request.volume_id)?;
        unlink(absolute_path("target_path", &request.path)?)?;
        self.update_attachments(id, |all| {
            if let Ok(attachment) = self.own_attachment(all) {
                attachment.published_at.remove(&request.path);
                attachment.read_only_at.remove(&request.path);
            }
            Ok(Empty {})
        })
    }

    pub fn unstage(&self, request: NodeUnmountRequest) -> Result<Empty, Status> {
        let id = required("volume_id", &request.volume_id)?;
        absolute_path("staging_target_path", &request.path)?;
        self.update_attachments(id, |all| {
            if let Ok(attachment) = self.own_attachment(all)
                && attachment.staged_at.as_ref() == Some(&request.path)
            {
                require(attachment.published_at.is_empty(), "the volume is still published on this node")?;
                attachment.staged_at = None;
            }
            Ok(Empty {})
        })
    }
}

/// CSI's rules for a node's publish, including a second one of the same volume.
fn check_can_publish(
    attachment: &Attachment,
    request: &NodePublishRequest,
    mode: Mode,
) -> Result<(), Status> {
    require(attachment.staged_at.as_ref() == Some(&request.staging_path), "the volume is not staged there")?;
    if attachment.published_at.contains(&request.target_path) {
        // Version 0.2.0 recorded neither the mode nor whether a mount is read-only.
        let Some(published_mode) = attachment.mode else { return Ok(()) };
        let is_read_only = attachment.read_only_at.contains(&request.target_path);
        if published_mode != mode || is_read_only != request.read_only {
            return Err(Status::already_exists("the volume is published there in another way"));
        }
        return Ok(());
    }
    require(attachment.has_mode(mode), "the volume is attached in another mode")?;
    let is_published = attachment.published_at.iter().any(|path| Path::new(path).is_symlink());
    require(!(is_published && mode.access.is_single_node()), "a single-node volume is published only once")
}
