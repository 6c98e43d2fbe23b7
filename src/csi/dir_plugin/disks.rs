//! The provider behind the directory plugin. It refuses calls that come out of CSI's order.
//!
//! A mount is a link to `attached/NODE/VOLUME`, which is a link to `volumes/VOLUME`. A detach removes the
//! middle link, and so cuts the node off from every file that it has not opened yet.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use tonic::Status;

use super::Options;
use crate::csi::messages::*;

/// Small, so that a few volumes take several pages.
const PAGE_SIZE: usize = 2;

pub struct Provider {
    pub options: Options,
    /// Locked for as long as this node's plugin runs.
    _alive: File,
}

/// By node.
type Attachments = BTreeMap<String, Attached>;

#[derive(Default, Serialize, Deserialize)]
struct Attached {
    is_exclusive: bool,
    staged_at: Option<String>,
    published_at: BTreeSet<String>,
}

fn plain(name: &str) -> Result<&str, Status> {
    crate::files::is_plain_name(name)
        .then_some(name)
        .ok_or_else(|| Status::invalid_argument(format!("{name:?} cannot name a volume or a node")))
}

fn require(holds: bool, otherwise: impl Into<String>) -> Result<(), Status> {
    holds.then_some(()).ok_or_else(|| Status::failed_precondition(otherwise))
}

fn unlink(path: &Path) -> io::Result<()> {
    if path.is_symlink() { fs::remove_file(path) } else { Ok(()) }
}

impl Provider {
    pub fn open(mut options: Options) -> io::Result<Self> {
        options.root = std::path::absolute(&options.root)?;
        let node = plain(&options.node_id).map_err(|status| io::Error::other(status.message().to_owned()))?;
        for dir in ["volumes", "state", "faults", "nodes"] {
            fs::create_dir_all(options.root.join(dir))?;
        }
        let alive = File::create(options.root.join("nodes").join(node))?;
        alive.lock_shared()?;
        Ok(Self { options, _alive: alive })
    }

    fn data(&self, id: &str) -> Result<PathBuf, Status> {
        Ok(self.options.root.join("volumes").join(plain(id)?))
    }

    fn gate(&self, id: &str, node: &str) -> Result<PathBuf, Status> {
        Ok(self.options.root.join("attached").join(plain(node)?).join(plain(id)?))
    }

    fn is_alive(&self, node: &str) -> bool {
        File::open(self.options.root.join("nodes").join(node)).is_ok_and(|file| file.try_lock().is_err())
    }

    /// Runs `change` on a volume's attachments, with every other instance shut out.
    fn with<T>(
        &self,
        id: &str,
        change: impl FnOnce(&mut Attachments) -> Result<T, Status>,
    ) -> Result<T, Status> {
        let lock = File::create(self.options.root.join("lock"))?;
        lock.lock()?;
        if !self.data(id)?.is_dir() {
            return Err(Status::not_found(format!("there is no directory {}", self.data(id)?.display())));
        }
        let (path, draft) = (self.options.root.join("state").join(id), self.options.root.join("draft"));
        let mut attachments = fs::read(&path)
            .map_or(Ok(Attachments::new()), |bytes| serde_json::from_slice(&bytes))
            .map_err(io::Error::from)?;
        let result = change(&mut attachments)?;
        fs::write(&draft, serde_json::to_vec(&attachments).map_err(io::Error::from)?)?;
        fs::rename(draft, path)?;
        Ok(result)
    }

    fn here<'a>(&self, all: &'a mut Attachments) -> Result<&'a mut Attached, Status> {
        all.get_mut(&self.options.node_id)
            .ok_or_else(|| Status::failed_precondition("the volume is not attached to this node"))
    }

    pub fn entry(&self, id: &str) -> Result<Entry, Status> {
        let node_ids = self.with(id, |all| Ok(all.keys().cloned().collect()))?;
        Ok(Entry {
            volume: Some(Volume { id: id.into(), ..Volume::default() }),
            status: Some(Published { node_ids }),
        })
    }

    pub fn list(&self, request: List) -> Result<Page, Status> {
        let entries = fs::read_dir(self.options.root.join("volumes"))?.flatten();
        let ids: BTreeSet<String> =
            entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        let mut rest = ids.range(request.token..);
        let entries = rest.by_ref().take(PAGE_SIZE).filter_map(|id| self.entry(id).ok()).collect();
        Ok(Page { entries, next_token: rest.next().cloned().unwrap_or_default() })
    }

    pub fn create(&self, request: Create) -> Result<Entry, Status> {
        if request.source.is_some() {
            return Err(Status::invalid_argument("this plugin has no snapshots or clones"));
        }
        fs::create_dir_all(self.data(&request.name)?)?;
        let capacity_bytes = request.capacity.map_or(0, |range| range.min);
        Ok(Entry {
            volume: Some(Volume { id: request.name, capacity_bytes, ..Volume::default() }),
            status: None,
        })
    }

    pub fn delete(&self, request: Delete) -> Result<Empty, Status> {
        let data = self.data(&request.volume_id)?;
        if data.exists() {
            self.with(&request.volume_id, |all| {
                require(all.is_empty(), "the volume is attached")
                    .and_then(|()| Ok(fs::remove_dir_all(&data)?))
            })?;
        }
        Ok(Empty {})
    }

    pub fn validate(&self, request: Validate) -> Result<Validated, Status> {
        self.entry(&request.volume_id)?;
        Ok(Validated {
            confirmed: Some(Confirmed { capabilities: request.capabilities }),
            message: String::new(),
        })
    }

    pub fn attach(&self, request: Attach) -> Result<Strings, Status> {
        let (id, node) = (&request.volume_id, &request.node_id);
        let access = request
            .capability
            .and_then(|it| it.access)
            .ok_or_else(|| Status::invalid_argument("the capability is missing"))?;
        let (gate, is_exclusive) = (self.gate(id, node)?, access.number <= 2);
        self.with(id, |all| {
            if let Some((other, _)) =
                all.iter().find(|(other, it)| *other != node && (is_exclusive || it.is_exclusive))
            {
                return Err(Status::failed_precondition(format!("the volume is attached to {other}")));
            }
            fs::create_dir_all(self.options.root.join("attached").join(node))?;
            if !gate.is_symlink() {
                symlink(self.data(id)?, &gate)?;
            }
            all.entry(node.clone()).or_default().is_exclusive = is_exclusive;
            Ok(Strings { map: [("device".into(), gate.to_string_lossy().into_owned())].into() })
        })
    }

    pub fn detach(&self, request: Detach) -> Result<Empty, Status> {
        let (id, node) = (&request.volume_id, &request.node_id);
        let gate = self.gate(id, node)?;
        if self.data(id)?.exists() {
            self.with(id, |all| {
                let is_mounted = all.remove(node).is_some_and(|it| it.staged_at.is_some());
                require(
                    !(self.options.strict && is_mounted && self.is_alive(node)),
                    format!("{node} still has the volume mounted"),
                )?;
                Ok(unlink(&gate)?)
            })?;
        }
        Ok(Empty {})
    }

    pub fn stage(&self, request: Stage) -> Result<Empty, Status> {
        self.with(&request.volume_id, |all| {
            let here = self.here(all)?;
            require(request.publish_context.contains_key("device"), "the publish context is missing")?;
            require(Path::new(&request.staging_path).is_dir(), "the staging path is not a directory")?;
            let staged_at = here.staged_at.get_or_insert_with(|| request.staging_path.clone());
            require(*staged_at == request.staging_path, "the volume is staged elsewhere on this node")
                .map(|()| Empty {})
        })
    }

    pub fn publish(&self, request: Publish) -> Result<Empty, Status> {
        let mut source = self.gate(&request.volume_id, &self.options.node_id)?;
        self.with(&request.volume_id, |all| {
            let here = self.here(all)?;
            require(
                here.staged_at.as_ref() == Some(&request.staging_path),
                "the volume is not staged there",
            )?;
            if request.capability.as_ref().is_some_and(|it| it.block.is_some()) {
                source.push("block");
                File::options().create(true).append(true).open(&source)?;
            }
            if !Path::new(&request.target_path).is_symlink() {
                symlink(&source, &request.target_path)?;
            }
            here.published_at.insert(request.target_path.clone());
            Ok(Empty {})
        })
    }

    pub fn unpublish(&self, request: Undo) -> Result<Empty, Status> {
        unlink(Path::new(&request.path))?;
        self.with(&request.volume_id, |all| {
            all.entry(self.options.node_id.clone())
                .and_modify(|here| here.published_at.retain(|path| *path != request.path));
            Ok(Empty {})
        })
    }

    pub fn unstage(&self, request: Undo) -> Result<Empty, Status> {
        self.with(&request.volume_id, |all| {
            if let Ok(here) = self.here(all) {
                require(here.published_at.is_empty(), "the volume is still published on this node")?;
                here.staged_at = None;
            }
            Ok(Empty {})
        })
    }
}
