//! Runs one allocation: tells its tasks when to start and stop, and reports what comes of it.

use std::{sync::Arc, time::Duration};

use tokio::{sync::watch, task::JoinSet};
use tokio_util::sync::CancellationToken;
use unmoor_state::model::AllocId;

use super::alloc_storage::AllocStorage;
use crate::{
    agent::{
        context::Context,
        local_state::desired::DesiredAlloc,
        os::clock::{self, Uptime},
        probes::alloc_probe::AllocProbe,
        session::lease::LeaseDeadline,
        tasks::{
            task_runner::{Directive, TaskRunner},
            task_state::{self, Health, ProbeVerdict, TaskState},
        },
    },
    wire::protocol::{AllocReport, AllocSpec, Nanos, ReportedStatus, TaskReport, TaskStatus},
};

/// How long a runner waits when nothing is due.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);

struct TaskHandle {
    name: String,
    is_leader: bool,
    directive: watch::Sender<Directive>,
}

/// What one look at the allocation comes to.
struct Step {
    report: AllocReport,
    /// The report is not to be sent: the server's last one stands until the probe has an answer.
    is_held: bool,
    /// How long this holds if nothing happens.
    pause: Duration,
}

pub struct AllocRunner {
    context: Arc<Context>,
    id: AllocId,
    desired: watch::Receiver<DesiredAlloc>,
    /// The allocations whose capacity this one takes over. Each is removed once it has ended.
    previous: Vec<CancellationToken>,
    tasks: Vec<TaskHandle>,
    /// In the order of `tasks`.
    task_states: watch::Receiver<Vec<TaskState>>,
    _task_runners: JoinSet<()>,
    storage: AllocStorage,
    probe: Option<AllocProbe>,
    /// Set once the allocation has had a valid lease. From then on, an expiry ends the allocation.
    lease_deadline: Option<LeaseDeadline>,
    fenced_at: Option<Uptime>,
    /// A task has been seen running since the agent started.
    has_run: bool,
    stopping_since: Option<Uptime>,
    /// Where `healthy_deadline` counts from.
    trying_since: Uptime,
    was_healthy: bool,
}

impl AllocRunner {
    pub fn new(
        context: Arc<Context>,
        id: AllocId,
        desired: watch::Receiver<DesiredAlloc>,
        previous: Vec<CancellationToken>,
    ) -> Self {
        let spec = desired.borrow().spec.clone();
        let saved: Vec<TaskState> =
            spec.tasks.iter().map(|task| TaskRunner::saved(&context, id, &task.name)).collect();
        let has_started = saved.iter().any(|task| task.report.start_time.is_some());
        let lease_deadline = match spec.stop_on_client_after {
            Some(ttl) if has_started => {
                Some(LeaseDeadline::new(*context.lease.renewed_at.borrow(), ttl.get()))
            }
            _ => None,
        };
        let task_states = watch::Sender::new(saved);
        let mut task_runners = JoinSet::new();
        let mut tasks = Vec::new();
        for (index, task) in spec.tasks.iter().enumerate() {
            let directive = watch::Sender::new(Directive::Wait);
            let runner = TaskRunner {
                context: context.clone(),
                alloc: id,
                index,
                first_spec: task.clone(),
                desired: desired.clone(),
                directive: directive.subscribe(),
                task_states: task_states.clone(),
            };
            task_runners.spawn(runner.run());
            tasks.push(TaskHandle { name: task.name.clone(), is_leader: task.leader, directive });
        }
        let storage = AllocStorage::start(&context, id, &desired.borrow());
        let mut runner = Self {
            context,
            id,
            desired,
            previous,
            tasks,
            task_states: task_states.subscribe(),
            _task_runners: task_runners,
            storage,
            probe: None,
            lease_deadline,
            fenced_at: None,
            has_run: false,
            stopping_since: None,
            trying_since: Uptime::now(),
            was_healthy: false,
        };
        runner.check_lease(&spec);
        runner
    }

    /// Returns the last report once every process is gone. `report_end` sends that one.
    pub async fn run(mut self) -> AllocReport {
        let context = self.context.clone();
        let id = self.id;
        let lease_ttl = self.desired.borrow().spec.stop_on_client_after.map(Nanos::get);
        let mut renewals = context.lease.renewed_at.subscribe();
        if let Some(ttl) = lease_ttl {
            context.lease.ttls.send_if_modified(|ttls| ttls.insert(id, ttl).is_none());
        }
        let last_report = loop {
            let Step { report, is_held, pause } = self.step();
            if !matches!(report.client_status, ReportedStatus::Pending | ReportedStatus::Running) {
                break report;
            }
            if !is_held {
                context.outbox.put(report);
            }
            let previous = self.previous.last().cloned().unwrap_or_default();
            tokio::select! {
                Ok(()) = self.desired.changed() => {}
                Ok(()) = self.task_states.changed() => {}
                () = self.storage.changed() => {}
                () = probe_changed(&mut self.probe) => {}
                Ok(()) = renewals.changed(), if lease_ttl.is_some() => {}
                () = previous.cancelled(), if !self.previous.is_empty() => {
                    self.previous.pop();
                }
                () = clock::sleep(pause.min(LONGEST_SLEEP)) => {}
            }
        };
        context.lease.ttls.send_if_modified(|ttls| ttls.remove(&id).is_some());
        context.mounts.live.send_if_modified(|live| live.remove(&id));
        last_report
    }

    /// Fences the allocation if its lease has expired. Returns what is left of the lease.
    fn check_lease(&mut self, spec: &AllocSpec) -> Duration {
        let Some(ttl) = spec.stop_on_client_after else { return Duration::MAX };
        let now = Uptime::now();
        let renewed_at = *self.context.lease.renewed_at.borrow();
        let mut deadline = self.lease_deadline.unwrap_or(LeaseDeadline::new(renewed_at, ttl.get()));
        deadline.extend(renewed_at, ttl.get());
        if now < deadline.expires_at() {
            self.lease_deadline = Some(deadline);
        } else if self.lease_deadline.is_some() {
            self.fenced_at.get_or_insert(deadline.expires_at());
        }
        deadline.expires_at().since(now)
    }

    /// Acts on the present state.
    fn step(&mut self) -> Step {
        let desired = self.desired.borrow_and_update().clone();
        let states = self.task_states.borrow_and_update().clone();
        let now = Uptime::now();
        let lease_left = self.check_lease(&desired.spec);
        if states.iter().any(|task| task.is_fenced) {
            self.fenced_at.get_or_insert(now);
        }
        let plugin_deadline = self.storage.update(&states, now);
        self.has_run |= is_any_running(&states);
        if self.must_stop(&desired, &states) {
            self.stopping_since.get_or_insert(now);
        }
        let stop_at = self.stop_at(&desired, &states, now);
        if let Some(stop_at) = stop_at {
            self.stop_tasks(&desired, &states, stop_at, now);
        } else {
            self.start_tasks(&desired, lease_left);
        }
        self.start_or_stop_probe(&desired.spec);
        let health = self.check_health(&desired.spec, &states, now);
        let held_until = self.reports_held_until(&states, now);

        let deadlines = [stop_at, health.recheck_at, plugin_deadline, held_until].into_iter().flatten();
        let pauses = deadlines.map(|at| at.since(now)).chain([lease_left]);
        let pause = pauses.filter(|pause| !pause.is_zero()).min().unwrap_or(Duration::MAX);
        Step { report: self.report(states, health), is_held: held_until.is_some(), pause }
    }

    /// The probe may turn up late, since an agent that knows no probes saves the allocation without it.
    fn start_or_stop_probe(&mut self, spec: &AllocSpec) {
        if spec.probe.is_none() {
            self.probe = None;
            return;
        }
        let probe = self.probe.get_or_insert_with(|| {
            AllocProbe::start(self.context.clone(), self.id, self.desired.clone(), self.task_states.clone())
        });
        if self.stopping_since.is_some() {
            probe.stop();
        }
    }

    fn reports_held_until(&self, states: &[TaskState], now: Uptime) -> Option<Uptime> {
        if self.stopping_since.is_some() {
            return None;
        }
        self.probe.as_ref()?.holds_reports_until(states, now)
    }

    /// Adds the events that are about the whole allocation.
    fn annotate(&self, mut report: TaskReport) -> TaskReport {
        if let Some(probe) = &self.probe {
            probe.annotate(&mut report);
        }
        self.storage.annotate(report)
    }

    fn report(&self, states: Vec<TaskState>, health: Health) -> AllocReport {
        // A reported end would free this allocation's capacity, which a previous one may still be using.
        let client_status = if !self.previous.is_empty() && !self.has_run {
            ReportedStatus::Pending
        } else {
            task_state::status(&states)
        };
        let names = self.tasks.iter().map(|task| task.name.clone());
        let reports = states.into_iter().map(|task| self.annotate(task.report));
        AllocReport {
            id: self.id,
            client_status,
            healthy: health.healthy,
            task_states: Some(names.zip(reports).collect()),
            sequence: None,
        }
    }

    fn check_health(&mut self, spec: &AllocSpec, states: &[TaskState], now: Uptime) -> Health {
        let is_blocked = !self.previous.is_empty() || !self.storage.is_ready();
        if self.was_healthy || is_blocked {
            self.trying_since = now;
        }
        let probe = match &self.probe {
            None => ProbeVerdict::NoProbe,
            Some(probe) if probe.is_ready(states) => ProbeVerdict::Ready,
            Some(_) => ProbeVerdict::Unready,
        };
        let mut health = match &spec.health {
            Some(rule) => task_state::health(rule, states, probe, self.trying_since, now),
            None => Health::default(),
        };
        if health.healthy == Some(true) && !self.storage.plugins_are_healthy() {
            health.healthy = None;
        }
        self.was_healthy = health.healthy == Some(true);
        // An allocation that is stopping must not count towards a budget.
        if self.was_healthy && self.stopping_since.is_some() {
            health.healthy = None;
        }
        health
    }

    fn start_tasks(&self, desired: &DesiredAlloc, lease_left: Duration) {
        let directive = if self.may_start(desired, lease_left) { Directive::Run } else { Directive::Wait };
        for task in &self.tasks {
            task.send(directive);
        }
    }

    fn may_start(&self, desired: &DesiredAlloc, lease_left: Duration) -> bool {
        // After a restart of the agent, what is on disk may be out of date.
        if !desired.is_confirmed && !self.has_run {
            return false;
        }
        if lease_left.is_zero() {
            return false;
        }
        if !self.previous.is_empty() {
            return false;
        }
        self.storage.is_ready()
    }

    fn must_stop(&self, desired: &DesiredAlloc, states: &[TaskState]) -> bool {
        desired.stop || self.fenced_at.is_some() || self.cannot_continue(states)
    }

    /// Whether the allocation ends for a cause of its own.
    fn cannot_continue(&self, states: &[TaskState]) -> bool {
        if self.storage.has_failed() {
            return true;
        }
        if states.iter().any(|task| task.report.failed) {
            return true;
        }
        self.leader(states).is_some_and(|leader| leader.is(TaskStatus::Dead))
    }

    fn leader<'a>(&self, states: &'a [TaskState]) -> Option<&'a TaskState> {
        states.get(self.tasks.iter().position(|task| task.is_leader)?)
    }

    fn skips_shutdown_delay(&self, desired: &DesiredAlloc) -> bool {
        desired.no_shutdown_delay || self.fenced_at.is_some()
    }

    /// When the tasks are told to stop. `None` if the allocation is not stopping.
    fn stop_at(&self, desired: &DesiredAlloc, states: &[TaskState], now: Uptime) -> Option<Uptime> {
        let since = self.stopping_since?;
        if self.skips_shutdown_delay(desired) {
            return Some(since);
        }
        if self.cannot_continue(states) || !is_any_running(states) {
            return Some(since);
        }
        if let Some(later) = self.storage.postpones_stop(since, now) {
            return Some(later);
        }
        Some(since + desired.spec.shutdown_delay.get())
    }

    /// The leader task stops first, unless the allocation is fenced.
    fn stop_tasks(&self, desired: &DesiredAlloc, states: &[TaskState], stop_at: Uptime, now: Uptime) {
        let stop = Directive::Stop {
            skips_delay: self.skips_shutdown_delay(desired),
            fenced_at: self.fenced_at,
            is_failure: self.storage.has_failed(),
        };
        let has_live_leader = self.leader(states).is_some_and(|leader| !leader.is(TaskStatus::Dead));
        let stops_leader_first = has_live_leader && self.fenced_at.is_none();
        for task in &self.tasks {
            let waits_for_leader = stops_leader_first && !task.is_leader;
            task.send(if now < stop_at || waits_for_leader { Directive::Wait } else { stop });
        }
    }
}

impl TaskHandle {
    fn send(&self, directive: Directive) {
        self.directive.send_if_modified(|current| std::mem::replace(current, directive) != directive);
    }
}

async fn probe_changed(probe: &mut Option<AllocProbe>) {
    match probe {
        Some(probe) => probe.changed().await,
        None => std::future::pending().await,
    }
}

fn is_any_running(states: &[TaskState]) -> bool {
    states.iter().any(|task| task.is(TaskStatus::Running))
}
