//! What a leader does beside running its engine.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use tokio::time::{sleep, timeout};

use super::{
    attachment::{Role, Running},
    configs,
};
use crate::{
    api::FleetStatus,
    config::Config,
    nomad::{
        cluster::Cluster,
        variables::{Handover, Lead},
    },
    text::clipped,
};

/// How often a leader with an open drain shows that it is alive.
const HEARTBEAT: Duration = Duration::from_secs(3);
const TICK: Duration = Duration::from_millis(100);
/// How long a command that is done waits for its last cordons, uncordons and counts.
const TIME_TO_FINISH: Duration = Duration::from_secs(5);

/// Thousands of these must fit into one variable.
pub fn short_id(node: &str) -> String {
    clipped(node, 8).into()
}

impl Running {
    fn draining_nodes(&self) -> BTreeSet<String> {
        let nodes = self.engine.nodes().unwrap_or_default();
        nodes.into_iter().filter(|node| node.is_draining).map(|node| node.id).collect()
    }

    /// Whether anything stored needs a process to carry it on.
    pub fn has_open_work(&self) -> bool {
        let fleets = self.engine.fleet_drains().unwrap_or_default();
        !self.draining_nodes().is_empty() || fleets.iter().any(|fleet| fleet.status == FleetStatus::Running)
    }

    /// Returns whether a count is still raised.
    async fn restore_counts(&self, cluster: &Cluster) -> bool {
        if cluster.read(|view| view.handovers.is_empty()) {
            return false;
        }
        // An engine that has ended lists no drain, which is not a cancellation.
        let Ok(nodes) = self.engine.nodes() else { return true };
        let is_draining = |id: &str| nodes.iter().any(|node| node.id == id && node.is_draining);
        if cluster.outage().is_none()
            && let Err(error) = self.adapter.restore_counts(is_draining).await
        {
            tracing::debug!("cannot restore a count yet: {error}");
            sleep(TICK * 5).await;
        }
        cluster.read(|view| !view.handovers.is_empty())
    }

    /// Returns whether the notes have changed.
    fn note_cordons(&self, cluster: &Cluster) -> bool {
        const MOST_NOTED: usize = 2000;
        let Role::Leader(variables) = &self.role else { return false };
        let Ok(nodes) = self.engine.nodes() else { return false };
        let cordoned: BTreeSet<String> = cluster.read(|view| {
            let is_cordoned = |id: &str| view.nodes.get(id).is_some_and(|node| node.is_cordoned());
            let noted = nodes.iter().filter(|node| node.is_draining && is_cordoned(&node.id));
            noted.take(MOST_NOTED).map(|node| short_id(&node.id)).collect()
        });
        std::mem::replace(&mut variables.notes().cordoned, cordoned.clone()) != cordoned
    }
}

pub async fn keep_up(cluster: Arc<Cluster>, running: Arc<Running>) {
    let Role::Leader(variables) = &running.role else { return };
    let mut saved_at = Instant::now();
    let mut has_unsaved_notes = false;
    while !running.engine.health().has_ended {
        let has_raised_counts = running.restore_counts(&cluster).await;
        let is_busy = has_raised_counts || running.has_open_work();
        // The maintainer's work can begin at any time, so others must be able to tell that it is alive.
        let shows_life = is_busy || running.is_maintainer;
        let lead = if shows_life { Lead::Active } else { Lead::Idle };
        has_unsaved_notes |= running.note_cordons(&cluster);
        let is_heartbeat_due = shows_life && saved_at.elapsed() >= HEARTBEAT;
        let is_save_due = has_unsaved_notes || is_heartbeat_due || variables.lead().await != lead;
        if is_save_due
            && running.is_maintainer
            && let Some(maintainer) = &mut variables.notes().maintainer
        {
            maintainer.alive_at = SystemTime::now();
        }
        if running.has_outlived_outline() {
            // This fails only for an engine that has ended.
            let _ = running.engine.reload(&configs::run_elsewhere(Config::clone(&running.config)));
        }
        // After a failure the engine finds out for itself whether it has been deposed.
        if is_save_due && variables.save(lead).await.is_ok() {
            saved_at = Instant::now();
            has_unsaved_notes = false;
        }
        sleep(if is_busy { TICK } else { TICK * 5 }).await;
    }
}

/// Waits until Nomad shows the eligibility that the engine wants, and the counts that can be restored are.
pub async fn finish(cluster: &Cluster, running: &Running) {
    let is_eligibility_pending = || {
        let nodes = running.engine.nodes().unwrap_or_default();
        cluster.read(|view| {
            let is_eligible_in_nomad = |id: &str| view.nodes.get(id).map(|node| !node.is_cordoned());
            nodes.iter().any(|node| is_eligible_in_nomad(&node.id).is_some_and(|it| it != node.is_eligible))
        })
    };
    let wait = async {
        while is_eligibility_pending() && cluster.outage().is_none() {
            sleep(Duration::from_millis(10)).await;
        }
        running.restore_counts(cluster).await;
    };
    // What is left is stored, and the next leader does it.
    let _ = timeout(TIME_TO_FINISH, wait).await;
    running.note_cordons(cluster);
}

/// Call this once the engine has stopped. Returns a line for each count that is still raised.
pub async fn release(running: &Running) -> Vec<String> {
    let Role::Leader(variables) = &running.role else { return Vec::new() };
    if running.is_maintainer {
        variables.notes().maintainer = None;
    }
    // Without this write, the others take the lead once this process has been silent for long enough.
    let _ = timeout(TIME_TO_FINISH, variables.save(Lead::Released)).await;
    let handovers = variables.notes().handovers.clone();
    let line = |it: Handover| {
        format!(
            "The count of {}.{} is still raised from {} for a start-first move. The next `unmoor drain` restores it, \
             and so does `unmoor doctor --fix`.",
            it.job, it.group, it.original_count
        )
    };
    handovers.into_iter().map(line).chain(running.adapter.notices()).collect()
}
