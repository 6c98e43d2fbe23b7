//! The repairs that `unmoor doctor --fix` makes on a Nomad cluster. None of them declares a machine off.

use std::{fmt, time::Duration};

use anyhow::{bail, ensure};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use unmoor_state::model::{DEFAULT_NAMESPACE, Timestamp, VolumeKey, nanos};

use super::{claims, drains, survey::Survey};
use crate::{
    client::Client,
    config::Config,
    nomad::{
        api::Nomad,
        commands::Attachment,
        lost_claims::{self, SCRATCH_VOLUME},
        seen,
        variables::Handover,
    },
    wire::finding::{Finding, Severity},
};

pub const FIX_COMMAND: &str = "unmoor doctor --fix";
const TIME_TO_WORK: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, PartialEq)]
pub enum Repair {
    /// Nomad looks at a node again when its drain is set anew.
    EndDrain {
        node: String,
        name: String,
        time_left: Option<Duration>,
        ignores_system_jobs: bool,
    },
    FreeClaim {
        volume: VolumeKey,
    },
    RemoveScratch {
        namespace: String,
    },
    RestoreCount(Handover),
}

fn scratch_volumes(survey: &Survey) -> impl Iterator<Item = &seen::Volume> {
    survey.volumes.iter().filter(|volume| volume.id == SCRATCH_VOLUME)
}

/// What an unmoor command that was killed has left behind.
pub fn leftovers(survey: &Survey) -> Vec<Finding> {
    let scratch = scratch_volumes(survey).map(|volume| {
        (
            "scratch-volume",
            format!(
                "volume {} was left by a fence that did not finish; never `nomad volume delete` it",
                volume.key()
            ),
        )
    });
    let counts = survey.abandoned_handovers.iter().map(|Handover { job, group, original_count, .. }| {
        let text = format!(
            "the count of {job}.{group} was raised from {original_count} by a drain that nobody is running"
        );
        ("count-raised", text)
    });
    let finding = |(code, text)| Finding::new(Severity::Stuck, code, text).fixed_by(FIX_COMMAND.into());
    let unreadable = survey
        .unreadable_state
        .iter()
        .map(|why| Finding::new(Severity::Stuck, "state-unreadable", why.clone()));
    scratch.chain(counts).map(finding).chain(unreadable).collect()
}

pub fn needed(survey: &Survey, now: Timestamp) -> Vec<Repair> {
    let state = survey.state(now);
    let mut repairs = Vec::new();
    for node in state.draining_nodes().filter_map(|id| state.node(id)) {
        if let Some(drain) = node.drain.filter(|drain| drains::is_hung(survey, &state, node, drain, now)) {
            repairs.push(Repair::EndDrain {
                node: node.id.to_string(),
                name: node.profile.name.to_string(),
                time_left: drains::time_left(&drain, now),
                ignores_system_jobs: drain.spec.ignore_system_jobs,
            });
        }
    }
    let is_left_behind = |it: &Finding| it.code == "claim-alloc-ended" && it.severity == Severity::Stuck;
    let stale = claims::stale(survey, now).into_iter().filter(|(_, finding)| is_left_behind(finding));
    repairs.extend(stale.map(|(volume, _)| Repair::FreeClaim { volume }));
    repairs
        .extend(scratch_volumes(survey).map(|it| Repair::RemoveScratch { namespace: it.namespace.clone() }));
    repairs.extend(survey.abandoned_handovers.iter().cloned().map(Repair::RestoreCount));
    repairs.dedup();
    repairs
}

impl fmt::Display for Repair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::EndDrain { name, .. } => {
                write!(f, "end the hung drain of node {name}, by setting it again")
            }
            Self::FreeClaim { volume } => {
                write!(f, "have Nomad free the claims of ended allocations, such as that on volume {volume}")
            }
            Self::RemoveScratch { namespace } => {
                write!(f, "deregister volume {}", VolumeKey::new(namespace, SCRATCH_VOLUME))
            }
            Self::RestoreCount(Handover { job, group, original_count, .. }) => {
                write!(
                    f,
                    "cancel the drain that was moving {job}.{group}, and set its count back to {original_count}"
                )
            }
        }
    }
}

impl Repair {
    /// Makes the repair, and checks that it has worked.
    pub async fn make(&self, client: &Client) -> anyhow::Result<()> {
        let nomad = Nomad::new(client);
        match self {
            Self::EndDrain { node, time_left, ignores_system_jobs, .. } => {
                let spec = json!({ "Deadline": time_left.map_or(0, nanos), "IgnoreSystemJobs": ignores_system_jobs });
                end_drain(&nomad, node, spec).await
            }
            Self::FreeClaim { volume } => {
                let held = lost_claims::release(&nomad, |claim| claim.volume.key() == *volume).await?;
                ensure!(held.is_empty(), "Nomad still holds the claim; its log says why");
                Ok(())
            }
            Self::RemoveScratch { namespace } => {
                lost_claims::release(&nomad, |_| false).await?;
                let left = nomad.find::<seen::Volume>(namespace, &["volume", "csi", SCRATCH_VOLUME]).await?;
                ensure!(left.is_none(), "Nomad still has it");
                Ok(())
            }
            Self::RestoreCount(handover) => restore_count(nomad, handover).await,
        }
    }
}

async fn end_drain(nomad: &Nomad, node: &str, spec: Value) -> anyhow::Result<()> {
    let is_draining = async || {
        let node = nomad.find::<seen::Node>(DEFAULT_NAMESPACE, &["node", node]).await?;
        anyhow::Ok(node.is_some_and(|node| node.has_own_drain()))
    };
    // It may have ended while the question was open, and the node may have work again.
    if !is_draining().await? {
        return Ok(());
    }
    nomad.write::<Value>(DEFAULT_NAMESPACE, &["node", node, "drain"], &json!({ "DrainSpec": spec })).await?;
    let give_up_at = Instant::now() + TIME_TO_WORK;
    while is_draining().await? {
        ensure!(Instant::now() < give_up_at, "the node is still draining");
        sleep(POLL).await;
    }
    Ok(())
}

async fn restore_count(nomad: Nomad, handover: &Handover) -> anyhow::Result<()> {
    let attachment = Attachment::open(nomad, Config::default()).await?;
    let canceled = attachment.cancel_drain_of(&handover.node).await;
    let is_restored =
        attachment.cluster.wait_until(TIME_TO_WORK, |view| !view.handovers.contains(handover)).await;
    attachment.close().await;
    canceled?;
    if !is_restored {
        bail!(
            "the count cannot go back while a deployment runs or a replacement is not healthy; try again later"
        );
    }
    Ok(())
}
