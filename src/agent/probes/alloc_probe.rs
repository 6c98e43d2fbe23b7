//! What its probe means for one allocation's reports.

use std::{sync::Arc, time::Duration};

use tokio::{sync::watch, task::JoinSet};
use unmoor_state::model::AllocId;

use super::{prober::Prober, record::ProbeRecord, standing::Standing};
use crate::{
    agent::{
        context::Context,
        local_state::desired::DesiredAlloc,
        os::clock::Uptime,
        tasks::task_state::{TaskState, all_running_since, insert_event},
    },
    wire::protocol::TaskReport,
};

/// After a restart of the agent, the longest that the server is left with the last agent's report.
const MAX_HOLD: Duration = Duration::from_secs(10);

pub struct AllocProbe {
    record: watch::Receiver<ProbeRecord>,
    started_at: Uptime,
    prober: JoinSet<()>,
}

impl AllocProbe {
    pub fn start(
        context: Arc<Context>,
        alloc: AllocId,
        desired: watch::Receiver<DesiredAlloc>,
        task_states: watch::Receiver<Vec<TaskState>>,
    ) -> Self {
        let (sender, record) = watch::channel(ProbeRecord::load(&context.layout.probe_record(alloc)));
        let mut prober = JoinSet::new();
        prober.spawn(Prober { context, alloc, desired, record: sender }.run(task_states));
        Self { record, started_at: Uptime::now(), prober }
    }

    /// A task that is shutting down is expected to fail its probe.
    pub fn stop(&mut self) {
        self.prober.abort_all();
    }

    pub async fn changed(&mut self) {
        if self.record.changed().await.is_err() {
            std::future::pending().await
        }
    }

    fn standing(&self, tasks: &[TaskState]) -> Standing {
        let record = self.record.borrow();
        match all_running_since(tasks) {
            Some(run) if record.run == Some(run) => record.standing,
            _ => Standing::Unready,
        }
    }

    pub fn is_ready(&self, tasks: &[TaskState]) -> bool {
        self.standing(tasks).is_ready()
    }

    /// Until when to report nothing, if the allocation was ready under the last agent and no check has settled it yet.
    /// To report it healthy would be a guess, and to report it unproven would be a dip in a service that is well.
    pub fn holds_reports_until(&self, tasks: &[TaskState], now: Uptime) -> Option<Uptime> {
        if !matches!(self.standing(tasks), Standing::Unconfirmed { .. }) {
            return None;
        }
        let until = self.started_at + MAX_HOLD;
        (now < until).then_some(until)
    }

    pub fn annotate(&self, report: &mut TaskReport) {
        for event in &self.record.borrow().events {
            insert_event(report, event.clone());
        }
    }
}
