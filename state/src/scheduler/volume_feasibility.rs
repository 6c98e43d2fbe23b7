//! Whether an allocation could get its volumes on a node.

use std::collections::BTreeSet;

use super::feasibility::{Infeasible, PlacementRequest};
use crate::{
    model::{ClaimConflict, Node, State, Volume, VolumeKey},
    volume::{conflicting_claim, stale_identity, usable_volume, why_unusable_on},
};

impl PlacementRequest<'_> {
    /// The allocation's volumes, if each is usable and no other job's claim shuts it out.
    fn volumes<'s>(&self, state: &'s State) -> Result<Vec<&'s Volume>, Infeasible> {
        let volumes = self.group.volumes.iter().map(|request| {
            let key = request.key(&self.job.key.namespace, self.index);
            let volume = usable_volume(state, &key, request.modes).map_err(Infeasible::Storage)?;
            // A claim of the job's own is that of the allocation being replaced, or of one that is leaving.
            let job_of = |node, alloc| Some(&state.attachment(&key, node)?.claims.get(&alloc)?.job);
            let other = conflicting_claim(state, &key, request, |node, alloc| {
                job_of(node, alloc) != Some(&self.job.key)
            });
            match other.and_then(|(node, alloc)| job_of(node, alloc)) {
                Some(job) => Err(Infeasible::Storage(format!("volume {key} is held by job {job}"))),
                None => Ok(volume),
            }
        });
        volumes.collect()
    }

    /// What gives one answer for all nodes of a class.
    pub(super) fn check_plugins(&self, state: &State, node: &Node) -> Result<(), Infeasible> {
        let has_plugin = |volume: &&Volume| {
            node.profile.node_plugin(&volume.spec.plugin).is_some_and(|plugin| plugin.healthy)
        };
        let lacking = self.volumes(state)?.into_iter().find(|volume| !has_plugin(volume));
        lacking
            .and_then(|volume| why_unusable_on(state, volume, node))
            .map_or(Ok(()), |why| Err(Infeasible::Rule(why)))
    }

    pub(super) fn check_storage(&self, state: &State, node: &Node) -> Result<(), Infeasible> {
        let volumes = self.volumes(state)?;
        for volume in &volumes {
            let why_stale = || {
                stale_identity(state, volume, node)
                    .map(|earlier| ClaimConflict::StaleIdentity(earlier).to_string())
            };
            if let Some(why) = why_unusable_on(state, volume, node).or_else(why_stale) {
                return Err(Infeasible::Rule(why));
            }
            let plugin = &volume.spec.plugin;
            let Some(limit) =
                node.profile.node_plugin(plugin).map(|it| it.max_volumes).filter(|limit| *limit > 0)
            else {
                continue;
            };
            let mut there: BTreeSet<VolumeKey> = volumes.iter().map(|volume| volume.key.clone()).collect();
            there.extend(state.attachments_on(node.id).map(|attachment| attachment.volume.clone()));
            there.extend(
                state.assigned_to(node.id).flat_map(|alloc| state.volumes_of(alloc)).map(|(key, _)| key),
            );
            there.retain(|key| state.volume(key).is_some_and(|other| other.spec.plugin == *plugin));
            if there.len() as u64 > limit {
                return Err(Infeasible::Exhausted("room for volumes"));
            }
        }
        Ok(())
    }
}
