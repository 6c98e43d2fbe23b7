//! Jobs and volumes as a host gives them. They live in the default namespace.

use std::{collections::BTreeMap, time::Duration};

use unmoor_state::{
    model as record,
    model::{
        Access, AttachmentMode, Constraint, DEFAULT_NAMESPACE, Hidden, JobSpec, Modes, Operator, Pace,
        Resources, State, Task, VolumeRequest, VolumeSpec,
    },
};

#[cfg(doc)]
use crate::engine::Engine;
use crate::{api::Error, text::named};

/// How a job's allocations are run and drained.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobKind {
    /// They run until they are stopped, and a drain moves them within their budget.
    Service,
    /// They run to their end, and a drain waits for that until its deadline.
    Batch,
    /// One runs on every node, and a drain stops it last.
    System,
}

/// What should run, for [`Engine::run_job`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Job {
    /// Running the same ID again updates the job.
    pub id: String,
    /// It cannot change.
    pub kind: JobKind,
    /// Names, or patterns with `*`. Default: all.
    pub datacenters: Vec<String>,
    /// At least one.
    pub groups: Vec<Group>,
}

impl Job {
    /// A job that may run in any datacenter.
    pub fn new(id: impl Into<String>, kind: JobKind, groups: impl IntoIterator<Item = Group>) -> Self {
        Self { id: id.into(), kind, datacenters: vec!["*".into()], groups: groups.into_iter().collect() }
    }

    pub(crate) fn into_spec(self, state: &State) -> Result<JobSpec, Error> {
        let kind = match self.kind {
            JobKind::Service => record::JobKind::Service,
            JobKind::Batch => record::JobKind::Batch,
            JobKind::System => record::JobKind::System,
        };
        let groups =
            self.groups.into_iter().map(|group| group.into_record(kind, state)).collect::<Result<_, _>>()?;
        Ok(JobSpec { datacenters: self.datacenters, ..JobSpec::new(&self.id, kind, groups) })
    }
}

/// A number of allocations that are alike.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Group {
    /// Unique in its job.
    pub name: String,
    /// 1 for a system job.
    pub count: u32,
    /// The program and its arguments. The engine only passes them on to the node.
    pub command: Vec<String>,
    /// Passed on to the node.
    pub env: BTreeMap<String, String>,
    /// For a [`Placer`](crate::api::Placer).
    pub meta: BTreeMap<String, String>,
    /// Each allocation's, in MHz. Default: 100.
    pub cpu: u64,
    /// Each allocation's, in MiB. Default: 300.
    pub memory_mb: u64,
    /// As in a job file, such as `["${meta.rack}", "!=", "r1"]`.
    pub constraints: Vec<[String; 3]>,
    /// How many allocations a drain or an update may have away at once. Default: 1.
    /// With 0, a drain waits for its deadline, and an update takes one at a time.
    pub max_parallel: u32,
    /// How long an allocation takes to get healthy, for forecasts. Default: 10 s.
    pub min_healthy_time: Duration,
    /// How long an allocation may take to stop. Default: 5 s.
    pub kill_timeout: Duration,
    /// A drain stops an allocation only once its replacement is healthy.
    pub start_first: bool,
    /// An allocation leaves its node after all those with a lower number.
    pub drain_order: u8,
    /// How long an allocation on a silent node is given to come back.
    pub lost_after: Option<Duration>,
    /// How long a node that is out of contact lets an allocation run.
    pub stop_on_client_after: Option<Duration>,
    /// The IDs of the volumes that its allocations write to.
    pub volumes: Vec<String>,
    /// Each allocation has volumes of its own, named as those with its index in brackets, such as `data[0]`.
    pub volumes_per_copy: bool,
}

impl Group {
    /// That many allocations of a program.
    pub fn new(
        name: impl Into<String>,
        count: u32,
        command: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let task = Task::new("", record::JobKind::Service, "");
        Self {
            name: name.into(),
            count,
            command: command.into_iter().map(Into::into).collect(),
            env: BTreeMap::new(),
            meta: BTreeMap::new(),
            cpu: task.resources.cpu,
            memory_mb: task.resources.memory_mb,
            constraints: Vec::new(),
            max_parallel: Pace::default().max_parallel,
            min_healthy_time: Pace::default().min_healthy_time,
            kill_timeout: task.kill_timeout,
            start_first: false,
            drain_order: 0,
            lost_after: None,
            stop_on_client_after: None,
            volumes: Vec::new(),
            volumes_per_copy: false,
        }
    }

    fn into_record(self, kind: record::JobKind, state: &State) -> Result<record::Group, Error> {
        let mut words = self.command.into_iter();
        let task = Task {
            env: self.env,
            resources: Resources { cpu: self.cpu, memory_mb: self.memory_mb },
            kill_timeout: self.kill_timeout,
            ..Task::new("main", kind, &words.next().unwrap_or_default())
        };
        let mut group = record::Group::new(&self.name, kind, vec![Task { args: words.collect(), ..task }]);
        group.count = self.count;
        group.meta = self.meta;
        if self.start_first {
            group.meta.insert(record::Group::MIGRATE.into(), record::Group::START_FIRST.into());
        }
        if self.drain_order > 0 {
            group.meta.insert(record::Group::DRAIN_ORDER.into(), self.drain_order.to_string());
        }
        let healthy_deadline = group.migrate.healthy_deadline.max(self.min_healthy_time.saturating_mul(2));
        group.migrate = Pace {
            max_parallel: self.max_parallel,
            min_healthy_time: self.min_healthy_time,
            healthy_deadline,
        };
        if !kind.runs_to_completion() {
            group.update = Pace { max_parallel: self.max_parallel.max(1), ..group.migrate };
            group.progress_deadline = healthy_deadline.saturating_mul(2);
        }
        group.disconnect.lost_after = self.lost_after;
        group.disconnect.stop_on_client_after = self.stop_on_client_after;
        group.constraints = self.constraints.iter().map(constraint).collect::<Result<_, _>>()?;
        for (number, id) in self.volumes.iter().enumerate() {
            let mut request = VolumeRequest {
                per_alloc: self.volumes_per_copy,
                ..VolumeRequest::new(&format!("v{number}"), id)
            };
            let volume = state.volume(&request.key(&DEFAULT_NAMESPACE.into(), 0));
            request.modes =
                volume.and_then(|it| it.spec.capabilities.first().copied()).unwrap_or(request.modes);
            group.volumes.push(request);
        }
        Ok(group)
    }
}

fn constraint([left, operator, right]: &[String; 3]) -> Result<Constraint, Error> {
    let known = named(&Operator::SPELLINGS, operator);
    let unknown = || {
        Error::invalid(format!(
            "{operator:?} is not an operator; use one of {}",
            Operator::SPELLINGS.map(|(name, _)| name).join(", ")
        ))
    };
    Ok(Constraint::new(left, known.ok_or_else(unknown)?, right))
}

/// A disk that exists at the provider, for [`Engine::register_volume`]. Its `Debug` leaves out the secrets.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Volume {
    /// What groups call it.
    pub id: String,
    /// The ID of its storage plugin.
    pub plugin_id: String,
    /// The provider's ID of it.
    pub external_id: String,
    /// Several nodes may write to it at once. Register it before the jobs that use it.
    pub is_shared: bool,
    /// Passed to the plugin's controller.
    pub secrets: BTreeMap<String, String>,
    /// Passed to the plugin's controller.
    pub context: BTreeMap<String, String>,
}

impl Volume {
    /// A file system with one writer.
    pub fn new(id: impl Into<String>, plugin_id: impl Into<String>, external_id: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            plugin_id: plugin_id.into(),
            external_id: external_id.into(),
            is_shared: false,
            secrets: BTreeMap::new(),
            context: BTreeMap::new(),
        }
    }

    pub(crate) fn into_spec(self) -> VolumeSpec {
        let access = if self.is_shared { Access::MultiNodeMultiWriter } else { Access::SingleNodeWriter };
        VolumeSpec {
            name: self.id,
            external_id: self.external_id,
            plugin: self.plugin_id.into(),
            capabilities: [Modes { access, medium: AttachmentMode::FileSystem }].into(),
            secrets: Hidden(self.secrets),
            context: self.context,
            ..VolumeSpec::default()
        }
    }
}

impl std::fmt::Debug for Volume {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Volume")
            .field("id", &self.id)
            .field("external_id", &self.external_id)
            .finish_non_exhaustive()
    }
}
