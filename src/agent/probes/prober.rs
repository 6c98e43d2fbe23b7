//! Checks one allocation's probe again and again, for as long as all its tasks run.

use std::{convert::Infallible, sync::Arc};

use tokio::sync::watch;
use unmoor_state::model::{AllocId, ProbeTarget, ProbeUrl, ProbeUrlError};

use super::{
    check::check,
    record::ProbeRecord,
    standing::{Standing, Thresholds},
};
use crate::{
    agent::{
        context::Context,
        local_state::desired::DesiredAlloc,
        os::{
            blocking::run_blocking,
            clock::{self, Uptime},
            disk,
        },
        tasks::{
            launch,
            task_state::{TaskState, all_running_since},
        },
    },
    wire::protocol::ProbeRule,
};

pub struct Prober {
    pub context: Arc<Context>,
    pub alloc: AllocId,
    pub desired: watch::Receiver<DesiredAlloc>,
    pub record: watch::Sender<ProbeRecord>,
}

impl Prober {
    pub async fn run(self, mut task_states: watch::Receiver<Vec<TaskState>>) {
        loop {
            let run = all_running_since(&task_states.borrow_and_update());
            tokio::select! {
                biased;
                changed = task_states.wait_for(|tasks| all_running_since(tasks) != run) => {
                    if changed.is_err() {
                        return;
                    }
                }
                never = self.probe_during(run) => match never {},
            }
        }
    }

    async fn probe_during(&self, run: Option<Uptime>) -> Infallible {
        let Some(run) = run else { return std::future::pending().await };
        loop {
            // The interval and the limits can change while the tasks run.
            let Some((rule, thresholds)) = self.rule() else { return std::future::pending().await };
            let started_at = Uptime::now();
            let mut record = self.record.borrow().clone();
            record.enter_run(run);
            self.check_once(&mut record, &rule, thresholds).await;
            let next_check = record.standing.next_check(thresholds, started_at + rule.interval.get());
            self.publish(record).await;
            clock::sleep_until(next_check).await;
        }
    }

    fn rule(&self) -> Option<(ProbeRule, Thresholds)> {
        let spec = &self.desired.borrow().spec;
        let rule = spec.probe.clone()?;
        let thresholds =
            Thresholds { min_healthy_time: spec.health?.min_healthy_time.get(), failures: rule.failures };
        Some((rule, thresholds))
    }

    async fn check_once(&self, record: &mut ProbeRecord, rule: &ProbeRule, thresholds: Thresholds) {
        let target = match record.target.clone().map_or_else(|| self.resolve(&rule.url), Ok) {
            Ok(target) => target,
            Err(error) => {
                record.standing = Standing::Unready;
                return record.note_failure(format!("The probe {} {error}", rule.url));
            }
        };
        match check(&target, rule.timeout.get()).await {
            Ok(()) => {
                record.standing = record.standing.after_pass(thresholds, Uptime::now());
                record.note_pass(format!("The probe {target} passes"));
            }
            Err(error) => {
                tracing::debug!(alloc = self.alloc.short(), %target, %error, "a check failed");
                record.standing = record.standing.after_failure(thresholds);
                if record.standing == Standing::Unready {
                    record.note_failure(format!("The probe {target} fails: {error}"));
                }
            }
        }
        record.target = Some(target);
    }

    /// References have the values that they have in the arguments of the leader task, or else of the first.
    fn resolve(&self, url: &str) -> Result<ProbeTarget, ProbeUrlError> {
        let desired = self.desired.borrow();
        let tasks = &desired.spec.tasks;
        let task = tasks.iter().find(|task| task.leader).or(tasks.first());
        let env = task.map(|task| launch::variables(&self.context, self.alloc, &desired, task));
        let env = env.unwrap_or_default();
        ProbeUrl::parse(url)?.resolve(|name| launch::value_of(&self.context, &env, name))
    }

    /// Readiness is saved before it is reported, so that a restart cannot take it back. Its loss waits for no disk.
    async fn publish(&self, record: ProbeRecord) {
        let old = self.record.borrow().clone();
        if old == record {
            return;
        }
        if let Some(event) = record.events.last()
            && old.events.last() != Some(event)
        {
            tracing::info!(alloc = self.alloc.short(), "{}", event.display_message);
        }
        if !record.standing.is_ready() {
            self.record.send_replace(record.clone());
        }
        if old.to_saved() != record.to_saved() {
            self.save(&record).await;
        }
        self.record.send_replace(record);
    }

    async fn save(&self, record: &ProbeRecord) {
        if self.context.has_lost_directory() {
            return;
        }
        let path = self.context.layout.probe_record(self.alloc);
        let saved = record.to_saved();
        if let Err(error) = run_blocking(move || disk::write(&path, &saved)).await {
            tracing::error!(alloc = self.alloc.short(), %error, "cannot save the probe's result");
        }
    }
}
