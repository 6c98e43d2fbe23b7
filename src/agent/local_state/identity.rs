//! Which node this agent is, in which cluster, and in which session.

use std::{
    io,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use anyhow::Context as _;
use serde::{Deserialize, Serialize};
use unmoor_state::model::NodeId;
use uuid::Uuid;

use crate::{
    agent::os::{blocking::run_blocking, disk},
    wire::protocol::Session,
};

const MAX_PREVIOUS_SESSIONS: usize = 16;

/// The contents of `identity.json`. Release 0.2.0 wrote only `id` and `secret`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub id: NodeId,
    pub secret: String,
    #[serde(default)]
    pub cluster_id: String,
    #[serde(default)]
    pub session: Option<Session>,
    /// The last session that a server accepted.
    #[serde(default)]
    accepted_session: Option<Uuid>,
    /// A server has found that another agent is this node.
    #[serde(default)]
    is_duplicate: bool,
    /// Rises whenever the uptime may have started again. It leads the sequence numbers of reports.
    #[serde(default)]
    pub generation: u64,
}

impl Identity {
    pub fn random() -> Self {
        Self {
            id: Uuid::new_v4().into(),
            secret: Uuid::new_v4().to_string(),
            cluster_id: String::new(),
            session: None,
            accepted_session: None,
            is_duplicate: false,
            generation: 0,
        }
    }

    fn with_new_session(&self, id: Uuid, instance: &str) -> Self {
        let mut previous = Vec::new();
        if let Some(last) = &self.session
            && !self.is_duplicate
        {
            previous.push(last.id);
            previous.extend(&last.previous);
        }
        previous.truncate(MAX_PREVIOUS_SESSIONS);
        // However many starts have failed since, the server may still hold this one.
        if let Some(accepted) = self.accepted_session
            && !previous.contains(&accepted)
        {
            previous.truncate(MAX_PREVIOUS_SESSIONS - 1);
            previous.push(accepted);
        }
        let is_same_instance = self.session.as_ref().is_some_and(|last| last.instance == instance);
        Self {
            session: Some(Session { id, previous, instance: instance.into() }),
            generation: self.generation.saturating_add(u64::from(!is_same_instance)),
            ..self.clone()
        }
    }

    pub fn note_accepted(&mut self, cluster_id: &str) {
        self.accepted_session = self.session.as_ref().map(|session| session.id);
        self.is_duplicate = false;
        if !cluster_id.is_empty() {
            self.cluster_id = cluster_id.into();
        }
    }

    /// With no earlier session to show, this directory can never take the node over from the other agent.
    pub fn note_duplicate(&mut self) {
        self.is_duplicate = true;
        self.accepted_session = None;
        if let Some(session) = &mut self.session {
            session.previous.clear();
        }
    }
}

/// Whether the file is known not to name that node. A file that cannot be read just now may still do so.
pub fn is_gone(path: &Path, node: NodeId) -> bool {
    match disk::read::<Identity>(path) {
        Some(identity) => identity.id != node,
        None => matches!(path.try_exists(), Ok(false)),
    }
}

/// Reads or makes the identity, and saves a new session in it.
pub fn begin_session(path: &Path, instance: &str) -> anyhow::Result<Identity> {
    let unreadable = || format!("cannot read {}", path.display());
    let is_new = !path.try_exists().with_context(unreadable)?;
    let stored = if is_new {
        Identity::random()
    } else {
        disk::try_read(path).with_context(unreadable)?.with_context(|| {
            format!("{} is damaged; restore it, or join as a new node with --new-identity", path.display())
        })?
    };
    let next = stored.with_new_session(Uuid::new_v4(), instance);
    let Err(error) = disk::write_durably(path, &next) else { return Ok(next) };
    // A session that is not on disk would lock the next run out. On the same instance, the last one will do.
    let is_same_instance = stored.session.as_ref().is_none_or(|last| last.instance == instance);
    if is_new || !is_same_instance {
        return Err(error)
            .with_context(|| format!("cannot write {}; free some space on that disk", path.display()));
    }
    tracing::warn!(%error, "cannot write {}; going on with the last session", path.display());
    Ok(stored)
}

/// The identity in memory, and what of it the file holds.
pub struct IdentityFile {
    path: PathBuf,
    current: Mutex<Identity>,
    saved: tokio::sync::Mutex<Identity>,
}

impl IdentityFile {
    pub fn new(path: PathBuf, identity: Identity) -> Self {
        Self { path, current: Mutex::new(identity.clone()), saved: tokio::sync::Mutex::new(identity) }
    }

    pub fn get(&self) -> Identity {
        self.current.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn update(&self, change: impl FnOnce(&mut Identity)) {
        change(&mut self.current.lock().unwrap_or_else(PoisonError::into_inner));
    }

    /// Writes what has changed. It never brings back a file that was deleted or replaced.
    pub async fn save(&self) -> io::Result<()> {
        let mut saved = self.saved.lock().await;
        let current = self.get();
        if *saved == current || is_gone(&self.path, current.id) {
            return Ok(());
        }
        let path = self.path.clone();
        *saved = run_blocking(move || disk::write_durably(&path, &current).map(|()| current)).await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn previous(identity: &Identity) -> Vec<u128> {
        identity.session.as_ref().unwrap().previous.iter().map(Uuid::as_u128).collect()
    }

    #[test]
    fn the_accepted_session_outlasts_any_number_of_failed_starts_but_not_a_duplicate() {
        let mut identity = Identity::random().with_new_session(Uuid::from_u128(1), "here");
        identity.note_accepted("cluster");
        for id in 2..=40 {
            identity = identity.with_new_session(Uuid::from_u128(id), "here");
        }
        assert_eq!(previous(&identity), (25..=39).rev().chain([1]).collect::<Vec<_>>());

        identity.note_duplicate();
        assert_eq!(previous(&identity.with_new_session(Uuid::from_u128(41), "here")), [0; 0]);
    }

    #[test]
    fn the_generation_rises_with_each_boot_and_an_empty_cluster_id_changes_nothing() {
        let mut identity = Identity::random();
        let generations = ["boot 1", "boot 1", "boot 2"].map(|instance| {
            identity = identity.with_new_session(Uuid::new_v4(), instance);
            identity.generation
        });
        assert_eq!(generations, [1, 1, 2]);
        identity.note_accepted("cluster");
        identity.note_accepted("");
        assert_eq!(identity.cluster_id, "cluster");
    }
}
