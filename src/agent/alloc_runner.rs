//! Runs one allocation: tells its tasks when to start and stop, and reports what comes of it.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::{sync::watch, task::JoinSet};
use tokio_util::sync::CancellationToken;
use unmoor_state::model::{AllocId, VolumeMount};

use super::{
    Context,
    clock::{self, TimeOfDay, Uptime},
    lease::Hold,
    rules::{self, Progress},
    storage::Storage,
    task::{Directive, STOP_UNVERIFIED, TaskRunner},
};
use crate::wire::protocol::{
    AllocReport, AllocSpec, EventReport, Nanos, ReportedStatus, TaskStatus, VolumeAssignment,
};

/// How long a runner waits when nothing is due.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);
const MOUNT_CHECK: Duration = Duration::from_millis(100);

/// What the server last asked of an allocation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Orders {
    pub job_id: String,
    pub spec: AllocSpec,
    #[serde(default)]
    pub volumes: Vec<VolumeAssignment>,
    pub stop: bool,
    pub no_shutdown_delay: bool,
    /// They were heard since the agent started, rather than read from disk.
    #[serde(skip)]
    pub is_confirmed: bool,
}

impl Orders {
    /// Whether both run the same side of the same storage plugin.
    pub fn shares_plugin_with(&self, other: &Self) -> bool {
        self.plugins().any(|own| {
            other.plugins().any(|other| {
                own.id == other.id
                    && (own.r#type == other.r#type || own.r#type == "monolith" || other.r#type == "monolith")
            })
        })
    }

    fn plugins(&self) -> impl Iterator<Item = &crate::wire::protocol::PluginRule> {
        self.spec.tasks.iter().filter_map(|task| task.plugin.as_ref())
    }

    /// Whether all that it names stays inside the allocation's directory.
    pub fn is_safe(&self) -> bool {
        let mut mounts = self.spec.tasks.iter().flat_map(|task| &task.volume_mounts);
        self.spec.tasks.iter().all(|task| crate::config::files::is_plain_name(&task.name))
            && mounts.all(|mount| VolumeMount::parts(&mount.destination).is_some())
    }
}

pub struct Runner {
    context: Arc<Context>,
    id: AllocId,
    orders: watch::Receiver<Orders>,
    /// The allocations whose room this one may take, until they have ended.
    previous: Vec<CancellationToken>,
    progress: watch::Receiver<Vec<Progress>>,
    /// For each task, whether it is the leader, and how to direct it.
    directives: Vec<(bool, watch::Sender<Directive>)>,
    names: Vec<String>,
    _tasks: JoinSet<()>,
    storage: Storage,
    /// It has run on the lease, so a lapse from now on ends it.
    hold: Option<Hold>,
    fenced_at: Option<Uptime>,
    /// A task has been seen running since the agent started.
    has_run: bool,
    stopping_since: Option<Uptime>,
    trying_since: Uptime,
    was_healthy: bool,
}

impl Runner {
    pub fn new(
        context: Arc<Context>,
        id: AllocId,
        orders: watch::Receiver<Orders>,
        previous: Vec<CancellationToken>,
    ) -> Self {
        let spec = orders.borrow().spec.clone();
        let saved: Vec<Progress> =
            spec.tasks.iter().map(|task| TaskRunner::saved(&context, id, &task.name)).collect();
        let has_started = saved.iter().any(|task| task.report.start_time.is_some());
        let hold = match spec.stop_on_client_after {
            Some(span) if has_started => Some(Hold::new(*context.lease.renewed_at.borrow(), span.get())),
            _ => None,
        };
        let (progress, mut tasks, mut directives) = (watch::Sender::new(saved), JoinSet::new(), Vec::new());
        for (at, task) in spec.tasks.iter().enumerate() {
            let (sender, directive) = watch::channel(Directive::Hold);
            let (context, orders, progress) = (context.clone(), orders.clone(), progress.clone());
            tasks.spawn(
                TaskRunner { context, alloc: id, at, first_spec: task.clone(), orders, directive, progress }
                    .run(),
            );
            directives.push((task.leader, sender));
        }
        let storage = Storage::start(&context, id, &orders.borrow());
        let mut runner = Self {
            storage,
            context,
            id,
            orders,
            previous,
            progress: progress.subscribe(),
            directives,
            names: spec.tasks.iter().map(|task| task.name.clone()).collect(),
            _tasks: tasks,
            hold,
            fenced_at: None,
            has_run: false,
            stopping_since: None,
            trying_since: Uptime::now(),
            was_healthy: false,
        };
        runner.check_lease(&spec);
        runner
    }

    /// Returns the last report once every process is gone. It is for [`report_end`] to send.
    pub async fn run(mut self) -> AllocReport {
        let (context, id) = (self.context.clone(), self.id);
        let span = self.orders.borrow().spec.stop_on_client_after.map(Nanos::get);
        let mut renewals = context.lease.renewed_at.subscribe();
        context
            .lease
            .spans
            .send_if_modified(|spans| span.is_some_and(|span| spans.insert(id, span).is_none()));
        let last_report = loop {
            let (report, pause) = self.step();
            if !matches!(report.client_status, ReportedStatus::Pending | ReportedStatus::Running) {
                break report;
            }
            context.outbox.put(report);
            let previous = self.previous.last().cloned().unwrap_or_default();
            tokio::select! {
                Ok(()) = self.orders.changed() => {}
                Ok(()) = self.progress.changed() => {}
                () = self.storage.changed() => {}
                Ok(()) = renewals.changed(), if span.is_some() => {}
                () = previous.cancelled(), if !self.previous.is_empty() => drop(self.previous.pop()),
                () = clock::sleep(pause.min(LONGEST_SLEEP)) => {}
            }
        };
        context.lease.spans.send_if_modified(|spans| spans.remove(&id).is_some());
        context.mounts.live.send_if_modified(|live| live.remove(&id));
        last_report
    }

    /// Notes a lapse, and returns what is left of the lease.
    fn check_lease(&mut self, spec: &AllocSpec) -> Duration {
        let Some(span) = spec.stop_on_client_after else { return Duration::MAX };
        let now = Uptime::now();
        let renewed_at = *self.context.lease.renewed_at.borrow();
        let mut hold = self.hold.unwrap_or(Hold::new(renewed_at, span.get()));
        hold.extend(renewed_at, span.get());
        if now < hold.ends_at() {
            self.hold = Some(hold);
        } else if self.hold.is_some() {
            self.fenced_at.get_or_insert(hold.ends_at());
        }
        hold.ends_at().since(now)
    }

    /// Acts on the present state. Returns what to report, and how long that holds if nothing happens.
    fn step(&mut self) -> (AllocReport, Duration) {
        let (orders, tasks) =
            (self.orders.borrow_and_update().clone(), self.progress.borrow_and_update().clone());
        let (now, lease_left) = (Uptime::now(), self.check_lease(&orders.spec));
        if tasks.iter().any(|task| task.is_fenced) {
            self.fenced_at.get_or_insert(now);
        }
        let plugin_due_at = self.storage.review(&tasks, now);
        let stop_at = self.direct(&orders, &tasks, !lease_left.is_zero(), now);

        let (healthy, verdict_at) = self.judge(&orders.spec, &tasks, now);
        // Its end frees the room that it was given, which the one before it may still be using.
        let client_status = if !self.previous.is_empty() && !self.has_run {
            ReportedStatus::Pending
        } else {
            rules::status(&tasks)
        };
        let reports = tasks.into_iter().map(|task| self.storage.annotate(task.report));
        let task_states = Some(self.names.iter().cloned().zip(reports).collect());
        let report = AllocReport { id: self.id, client_status, healthy, task_states, sequence: None };

        let pauses = [stop_at, verdict_at, plugin_due_at]
            .into_iter()
            .flatten()
            .map(|at| at.since(now))
            .chain([lease_left]);
        let pause = pauses.filter(|pause| !pause.is_zero()).min().unwrap_or(Duration::MAX);
        (report, pause)
    }

    fn judge(&mut self, spec: &AllocSpec, tasks: &[Progress], now: Uptime) -> (Option<bool>, Option<Uptime>) {
        if self.was_healthy || !self.previous.is_empty() || !self.storage.is_ready() {
            self.trying_since = now;
        }
        let (verdict, next) =
            spec.health.map_or((None, None), |rule| rules::health(&rule, tasks, self.trying_since, now));
        let verdict = verdict.filter(|healthy| !healthy || self.storage.plugins_are_healthy());
        self.was_healthy = verdict == Some(true);
        // A copy that is on its way out must not count towards a budget.
        (verdict.filter(|healthy| !healthy || self.stopping_since.is_none()), next)
    }

    /// Tells each task what to do. Returns when a stop that is being delayed is due.
    fn direct(
        &mut self,
        orders: &Orders,
        tasks: &[Progress],
        has_lease: bool,
        now: Uptime,
    ) -> Option<Uptime> {
        let is_running = tasks.iter().any(|task| task.is(TaskStatus::Running));
        self.has_run |= is_running;
        let leader =
            self.directives.iter().zip(tasks).find(|((is_leader, _), _)| *is_leader).map(|(_, task)| task);
        let is_failure = self.storage.has_failed();
        let has_broken_up = is_failure
            || tasks.iter().any(|task| task.report.failed)
            || leader.is_some_and(|task| task.is(TaskStatus::Dead));
        if orders.stop || self.fenced_at.is_some() || has_broken_up {
            self.stopping_since.get_or_insert(now);
        }
        let is_prompt = orders.no_shutdown_delay || self.fenced_at.is_some();
        let delay = if is_prompt || has_broken_up || !is_running {
            Duration::ZERO
        } else {
            orders.spec.shutdown_delay.get()
        };
        let lingers =
            |since| self.storage.lingers(since, now).filter(|_| is_running && !is_prompt && !has_broken_up);
        let stop_at = self.stopping_since.map(|since| lingers(since).unwrap_or(since + delay));
        // After its own restart, the agent starts nothing on old orders.
        let may_start = (orders.is_confirmed || self.has_run)
            && has_lease
            && self.previous.is_empty()
            && self.storage.is_ready();
        for (is_leader, sender) in &self.directives {
            let has_turn =
                *is_leader || self.fenced_at.is_some() || leader.is_none_or(|task| task.is(TaskStatus::Dead));
            let directive = match stop_at {
                Some(at) if at <= now && has_turn => {
                    Directive::Stop { is_prompt, fenced_at: self.fenced_at, is_failure }
                }
                None if may_start => Directive::Run,
                _ => Directive::Hold,
            };
            sender.send_if_modified(|current| std::mem::replace(current, directive) != directive);
        }
        stop_at
    }
}

/// Reports the end of an allocation whose processes are gone, once the kernel shows none of its mounts.
///
/// The server's claim alone would not do: it may have been freed while the node was lost.
pub async fn report_end(context: &Context, report: AllocReport) {
    let mut last_reason = None;
    loop {
        let reason = match context.has_live_mount(report.id) {
            Ok(false) => break,
            Ok(true) => context.mounts.failure_of(report.id),
            Err(error) => Some(format!("Cannot verify that the volumes are unmounted: {error}")),
        };
        if let Some(message) = &reason
            && reason != last_reason
        {
            context.outbox.put(held_open(&report, message));
            last_reason = reason;
        } else if last_reason.is_none() {
            context.outbox.put(AllocReport { client_status: ReportedStatus::Pending, ..report.clone() });
        }
        clock::sleep(if last_reason.is_some() { MOUNT_CHECK * 10 } else { MOUNT_CHECK }).await;
    }
    context.outbox.put(report);
}

fn held_open(report: &AllocReport, reason: &str) -> AllocReport {
    let mut report = AllocReport { client_status: ReportedStatus::Pending, ..report.clone() };
    let event = EventReport {
        r#type: STOP_UNVERIFIED.into(),
        time: TimeOfDay::now().for_report(),
        display_message: reason.into(),
    };
    for task in report.task_states.iter_mut().flat_map(|tasks| tasks.values_mut()) {
        task.events.push(event.clone());
    }
    report
}
