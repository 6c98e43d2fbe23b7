//! Start-first moves, which Nomad lacks.
//!
//! 1. The group's count is stored, and raised by one.
//! 2. Once the extra allocation is healthy, the engine stops the old one, and Nomad replaces that too.
//! 3. Once that replacement is healthy, the count is restored, which stops the extra allocation.
//!
//! The count is restored only if it is still the raised one and nobody else has set it since, so their change stands.

use std::{sync::PoisonError, time::Duration};

use serde_json::{Value, json};

use super::{
    Adapter, Hold, Outcome, Subject,
    scalings::{MOVED_ALLOC, Scalings},
};
use crate::{
    api::attach::BoxError,
    client::ClientError,
    nomad::{
        cluster::{Job, View},
        seen,
        variables::{Handover, Lead, Variables},
    },
};

/// The extra allocation, and the replacement of the old one.
const ROOM_NEEDED: u32 = 2;
const TIME_TO_SHOW: Duration = Duration::from_secs(5);
const MAX_NOTICES: usize = 100;

fn is_raised(job: &Job, handover: &Handover) -> bool {
    job.group(&handover.group)
        .is_some_and(|group| handover.original_count.checked_add(1) == Some(group.count))
}

/// Whether the count can go back without taking a healthy allocation that the group needs.
fn is_over(view: &View, handover: &Handover, is_draining: bool) -> bool {
    let Some(job) = view.jobs.get(&handover.job).filter(|job| !job.seen.stop) else { return true };
    let has_another_count = job.seen.job_modify_index > handover.job_index && !is_raised(job, handover);
    if has_another_count {
        return true;
    }
    if let Some(old) = view.allocs.get(&handover.alloc) {
        // While the old one is stopping, Nomad may not have placed its replacement yet.
        return !is_draining && !old.is_stopping();
    }
    let running = view.allocs_in(&handover.job, &handover.group).filter(|alloc| !alloc.is_stopping()).count();
    let has_nothing_to_stop = running <= handover.original_count as usize;
    let has_one_to_spare = view.healthy_count(&handover.job, &handover.group) > handover.original_count;
    has_nothing_to_stop || has_one_to_spare
}

/// Nomad gives a new allocation the lowest index that is free.
fn next_name(view: &View, subject: &Subject) -> String {
    let alloc = &subject.alloc;
    let taken: Vec<u32> = view
        .allocs_in(&alloc.job_key(), &alloc.task_group)
        .filter(|other| !other.is_stopping())
        .filter_map(|other| other.index())
        .collect();
    let index = (0..).find(|index| !taken.contains(index)).unwrap_or_default();
    format!("{}.{}[{index}]", alloc.job, alloc.task_group)
}

impl Adapter {
    pub(super) async fn start_replacement(&self, subject: &Subject) -> Result<Outcome, BoxError> {
        let _scaling = self.scaling.lock().await;
        let key = subject.job.key();
        let under_way = self.cluster.read(|view| view.handovers.iter().find(|it| it.job == key).cloned());
        let handover = match under_way {
            Some(handover) if handover.alloc == subject.alloc.id => handover,
            Some(_) => {
                return Ok(Hold::new("in-hand", "another start-first move of its job is under way").into());
            }
            None => {
                if let Some(hold) = self.check_scaling(subject).await? {
                    return Ok(hold.into());
                }
                if let Some(hold) = self.check_move(subject, ROOM_NEEDED).await? {
                    return Ok(hold.into());
                }
                // The extra allocation does not name this one as its predecessor.
                self.room.give_back(&subject.alloc.id);
                self.cluster.read(|view| Handover {
                    job: key.clone(),
                    group: subject.alloc.task_group.clone(),
                    alloc: subject.alloc.id.clone(),
                    node: subject.alloc.node.clone(),
                    extra_name: next_name(view, subject),
                    original_count: subject.group.count,
                    job_index: subject.job.seen.job_modify_index,
                    job_version: subject.job.seen.version,
                })
            }
        };
        let Some(variables) = &self.variables else { return Ok(Outcome::LeftToLeader) };
        self.store_handover(variables, &handover, Some(handover.clone())).await?;
        let job = self.cluster.read_job(&key).await?;
        let scaled = match job.filter(|job| job.seen.job_modify_index == handover.job_index) {
            Some(job) => self.scale(&job, &handover, handover.original_count.saturating_add(1)).await,
            None => Ok(()),
        };
        let refusal = match scaled {
            Ok(()) => None,
            Err(ClientError::Refused { text, .. }) => Some(text),
            Err(error) => return Err(error.into()),
        };
        if self.read_scalings(&handover).await?.is_last_ours(&handover) {
            return Ok(Outcome::Done);
        }
        // A refusal with a status of 500 may come from a leader that is still storing the change.
        if self.cluster.read_job(&key).await?.is_some_and(|job| is_raised(&job, &handover))
            && refusal.is_some()
        {
            return Ok(Outcome::CheckAgain);
        }
        self.store_handover(variables, &handover, None).await?;
        let why = refusal.unwrap_or("someone else has changed the job".into());
        Ok(Hold::new("cannot-scale", format!("its count could not be raised: {why}")).into())
    }

    /// What would make Nomad refuse to raise the count.
    async fn check_scaling(
        &self,
        Subject { alloc, group, .. }: &Subject,
    ) -> Result<Option<Hold>, ClientError> {
        if group.scaling.as_ref().is_some_and(|scaling| group.count >= scaling.max) {
            let text = "it moves start-first, and its count is at its `scaling` maximum; raise that";
            return Ok(Some(Hold::new("cannot-scale", text)));
        }
        let deployment = self.cluster.nomad.latest_deployment(&alloc.job_key()).await?;
        Ok(deployment.filter(|it| !it.has_ended()).map(|it| Hold::deployment(&it)))
    }

    async fn read_scalings(&self, handover: &Handover) -> Result<Scalings, ClientError> {
        let path = ["job", &handover.job.id, "scale"];
        let status = self.cluster.nomad.find::<seen::ScaleStatus>(&handover.job.namespace, &path).await?;
        Ok(Scalings::new(status.unwrap_or_default()))
    }

    /// Stops an allocation whose extra one is healthy.
    pub(super) async fn finish_handover(&self, subject: &Subject) -> Result<Outcome, BoxError> {
        let _scaling = self.scaling.lock().await;
        if !self.cluster.read(|view| view.handovers.iter().any(|it| it.alloc == subject.alloc.id)) {
            return Ok(Hold::new("in-hand", "its replacement has been withdrawn").into());
        }
        let outcome = self.stop_alloc(&subject.alloc).await;
        // Until the stop shows, a cancelled drain would restore the count, and so stop the extra allocation too.
        if !matches!(outcome, Ok(Outcome::LeftToLeader)) {
            let has_shown =
                |view: &View| view.allocs.get(&subject.alloc.id).is_none_or(seen::Alloc::is_stopping);
            self.cluster.wait_until(TIME_TO_SHOW, has_shown).await;
        }
        outcome
    }

    /// Restores each count whose move is over, or is no longer wanted.
    pub async fn restore_counts(&self, is_draining: impl Fn(&str) -> bool) -> Result<(), BoxError> {
        let Some(variables) = &self.variables else { return Ok(()) };
        let _scaling = self.scaling.lock().await;
        let mut outcome = Ok(());
        for handover in self.cluster.read(|view| view.handovers.clone()) {
            let is_draining = is_draining(&handover.node);
            if self.cluster.read(|view| is_over(view, &handover, is_draining)) {
                outcome = outcome.and(self.restore_count(variables, &handover).await);
            }
        }
        outcome
    }

    async fn restore_count(&self, variables: &Variables, handover: &Handover) -> Result<(), BoxError> {
        let job = self.cluster.read_job(&handover.job).await?;
        let Some(job) = job.filter(|job| is_raised(job, handover)) else {
            return self.store_handover(variables, handover, None).await;
        };
        let scalings = self.read_scalings(handover).await?;
        if scalings.is_last_ours(handover) && !scalings.was_submitted_since(handover, &job.seen) {
            // A process that has been deposed must not scale.
            variables.save(Lead::Active).await?;
            self.scale(&job, handover, handover.original_count).await?;
            self.cluster.read_job(&handover.job).await?;
        } else {
            self.note_count_left(handover);
        }
        self.store_handover(variables, handover, None).await
    }

    /// A job that is submitted with `-preserve-counts` keeps the raised count by accident, and that looks the same.
    fn note_count_left(&self, Handover { job, group, original_count, .. }: &Handover) {
        let notice = format!(
            "The count of {job}.{group} is left one above {original_count}, since someone else has scaled or submitted the job \
 during a start-first move."
        );
        tracing::warn!("{notice}");
        let mut notices = self.notices.lock().unwrap_or_else(PoisonError::into_inner);
        if notices.len() < MAX_NOTICES {
            notices.push(notice);
        }
    }

    /// Replaces or removes the job's handover.
    async fn store_handover(
        &self,
        variables: &Variables,
        of: &Handover,
        new: Option<Handover>,
    ) -> Result<(), BoxError> {
        let mut handovers = self.cluster.read(|view| view.handovers.clone());
        handovers.retain(|other| other.job != of.job);
        handovers.extend(new);
        variables.notes().handovers = handovers.clone();
        self.cluster.set_handovers(handovers);
        Ok(variables.save(Lead::Active).await?)
    }

    /// Nomad refuses this if the job has changed since it was read, and during a deployment.
    async fn scale(&self, job: &Job, handover: &Handover, count: u32) -> Result<(), ClientError> {
        let body = json!({
            "Target": { "Group": handover.group },
            "Count": count,
            "Message": "a start-first move by unmoor",
            "EnforceIndex": true,
            "JobModifyIndex": job.seen.job_modify_index,
            "Meta": { MOVED_ALLOC: handover.alloc },
        });
        self.cluster
            .nomad
            .write::<Value>(&job.seen.namespace, &["job", &job.seen.id, "scale"], &body)
            .await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::from_value;
    use unmoor_state::model::JobKey;

    use super::*;

    #[test]
    fn the_count_goes_back_only_when_that_costs_no_needed_allocation() {
        let cases: [(&str, u32, &[&str], bool, bool); 7] = [
            ("the old one still serves", 2, &["old", "extra"], true, false),
            ("the drain was cancelled", 2, &["old", "extra"], false, true),
            ("someone else has scaled", 5, &["old", "extra"], true, true),
            ("the replacement is starting", 2, &["extra", "starting"], true, false),
            ("the same, after a cancel", 2, &["extra", "starting"], false, false),
            ("the replacement is healthy", 2, &["extra", "new"], true, true),
            ("the replacement found no room", 2, &["extra"], true, true),
        ];
        for (name, count, allocs, is_draining, expected) in cases {
            let mut view = View::default();
            view.nodes.insert("n".into(), from_value(json!({ "Status": "ready" })).unwrap());
            let groups = json!([{ "Name": "main", "Count": count }]);
            let job =
                json!({ "ID": "web", "Namespace": "default", "JobModifyIndex": 9, "TaskGroups": groups });
            view.put_job(Arc::new(Job::parse(job).unwrap()));
            for id in allocs {
                let alloc = json!({
                    "ID": id, "Namespace": "default", "JobID": "web", "TaskGroup": "main", "NodeID": "n",
                    "DesiredStatus": "run", "ClientStatus": "running",
                    "DeploymentStatus": { "Healthy": (*id != "starting").then_some(true) },
                });
                view.put_alloc(from_value(alloc).unwrap());
            }
            let handover = Handover {
                job: JobKey::new("default", "web"),
                group: "main".into(),
                alloc: "old".into(),
                node: "n".into(),
                extra_name: "web.main[1]".into(),
                original_count: 1,
                job_index: 8,
                job_version: 0,
            };
            assert_eq!(is_over(&view, &handover, is_draining), expected, "{name}");
        }
    }
}
