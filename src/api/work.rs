//! Jobs and volumes as a host gives them. They live in the default namespace.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use unmoor_state::{
    model as record,
    model::{
        Access, AttachmentKey, AttachmentMode, Constraint, DEFAULT_NAMESPACE, Hidden, JobKey, JobSpec, Modes,
        Operator, Pace, Resources, State, Task, VolumeKey, VolumeRequest, VolumeSpec,
    },
    scheduler::{JobCommand, Submission},
    volume::{AuditInfo, VolumeCommand},
};

use super::cluster::alloc_id;
use crate::{
    api::{Error, lookup},
    engine::Engine,
    text::named,
};

/// How a job's copies are run and drained.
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
    /// Names, or patterns with `*`. At first, all.
    pub datacenters: Vec<String>,
    /// At least one.
    pub groups: Vec<Group>,
}

impl Job {
    /// A job that may run in any datacenter.
    pub fn new(id: impl Into<String>, kind: JobKind, groups: impl IntoIterator<Item = Group>) -> Self {
        Self { id: id.into(), kind, datacenters: vec!["*".into()], groups: groups.into_iter().collect() }
    }
}

/// A number of copies that are alike.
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
    /// Each copy's, in MHz. 100 at first.
    pub cpu: u64,
    /// Each copy's, in MiB. 300 at first.
    pub memory_mb: u64,
    /// As in a job file, such as `["${meta.rack}", "!=", "r1"]`.
    pub constraints: Vec<[String; 3]>,
    /// How many copies a drain or an update may have away at once. 1 at first.
    /// With 0, a drain waits for its deadline, and an update takes one at a time.
    pub max_parallel: u32,
    /// How long a copy takes to get healthy, for forecasts. 10 s at first.
    pub min_healthy_time: Duration,
    /// How long a copy may take to stop. 5 s at first.
    pub kill_timeout: Duration,
    /// A drain stops a copy only once its replacement is healthy.
    pub start_first: bool,
    /// A copy leaves its node after all those with a lower number.
    pub drain_order: u8,
    /// How long a copy on a silent node is given to come back.
    pub lost_after: Option<Duration>,
    /// How long a node that is out of contact lets a copy run.
    pub stop_on_client_after: Option<Duration>,
    /// The IDs of the volumes that its copies write to.
    pub volumes: Vec<String>,
    /// Each copy has volumes of its own, named as those with its index in brackets, such as `data[0]`.
    pub volumes_per_copy: bool,
}

impl Group {
    /// That many copies of a program.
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

    fn record(self, kind: record::JobKind, state: &State) -> Result<record::Group, Error> {
        let mut words = self.command.into_iter();
        let task = Task {
            env: self.env,
            resources: Resources { cpu: self.cpu, memory_mb: self.memory_mb },
            kill_timeout: self.kill_timeout,
            ..Task::new("main", kind, &words.next().unwrap_or_default())
        };
        let mut group = record::Group::new(&self.name, kind, vec![Task { args: words.collect(), ..task }]);
        (group.count, group.meta) = (self.count, self.meta);
        group.meta.extend(
            self.start_first.then(|| (record::Group::MIGRATE.into(), record::Group::START_FIRST.into())),
        );
        group.meta.extend(
            (self.drain_order > 0).then(|| (record::Group::DRAIN_ORDER.into(), self.drain_order.to_string())),
        );
        let healthy_deadline = group.migrate.healthy_deadline.max(self.min_healthy_time.saturating_mul(2));
        group.migrate = Pace {
            max_parallel: self.max_parallel,
            min_healthy_time: self.min_healthy_time,
            healthy_deadline,
        };
        if !kind.runs_to_completion() {
            (group.update, group.progress_deadline) = (
                Pace { max_parallel: self.max_parallel.max(1), ..group.migrate },
                healthy_deadline.saturating_mul(2),
            );
        }
        (group.disconnect.lost_after, group.disconnect.stop_on_client_after) =
            (self.lost_after, self.stop_on_client_after);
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
        let (secrets, context) = Default::default();
        Self {
            id: id.into(),
            plugin_id: plugin_id.into(),
            external_id: external_id.into(),
            is_shared: false,
            secrets,
            context,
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

pub(super) fn volume_key(id: &str) -> VolumeKey {
    VolumeKey::new(DEFAULT_NAMESPACE, id)
}

impl Engine {
    /// Stores a job, or its next version, and has it scheduled.
    pub async fn run_job(&self, job: Job) -> Result<(), Error> {
        let (state, kind) = (
            self.state()?,
            match job.kind {
                JobKind::Service => record::JobKind::Service,
                JobKind::Batch => record::JobKind::Batch,
                JobKind::System => record::JobKind::System,
            },
        );
        let groups =
            job.groups.into_iter().map(|group| group.record(kind, &state)).collect::<Result<_, _>>()?;
        let spec = JobSpec { datacenters: job.datacenters, ..JobSpec::new(&job.id, kind, groups) };
        self.submit(JobCommand::Register(Submission::new(JobKey::new(DEFAULT_NAMESPACE, &job.id), spec)))
            .await
    }

    /// Stops all of a job's copies. The collector forgets it later.
    pub async fn stop_job(&self, id: &str) -> Result<(), Error> {
        self.submit(JobCommand::Stop {
            job: JobKey::new(DEFAULT_NAMESPACE, id),
            purge: false,
            skip_shutdown_delay: false,
        })
        .await
    }

    /// Stops one allocation whatever its budget, and has it replaced.
    pub async fn stop_alloc(&self, id: &str) -> Result<(), Error> {
        self.submit(JobCommand::StopAlloc { alloc: alloc_id(id)?, skip_shutdown_delay: false }).await
    }

    /// Adds or changes a volume. The plugin is not asked whether it exists.
    pub async fn register_volume(&self, volume: Volume) -> Result<(), Error> {
        let access = if volume.is_shared { Access::MultiNodeMultiWriter } else { Access::SingleNodeWriter };
        let spec = VolumeSpec {
            name: volume.id.clone(),
            external_id: volume.external_id,
            plugin: volume.plugin_id.into(),
            capabilities: [Modes { access, medium: AttachmentMode::FileSystem }].into(),
            secrets: Hidden(volume.secrets),
            context: volume.context,
            ..VolumeSpec::default()
        };
        self.submit(VolumeCommand::Register(vec![(volume_key(&volume.id), Arc::new(spec))])).await
    }

    /// Forgets a volume that is free. The disk is left as it is.
    pub async fn deregister_volume(&self, id: &str) -> Result<(), Error> {
        self.submit(VolumeCommand::Deregister { volume: volume_key(id), force: false }).await
    }

    /// Has the volume detached from a node whose work has ended, or that is lost and surely does not write.
    ///
    /// That is the word that `release = "manual"` waits for. [`Event::ClaimFreed`](crate::api::Event::ClaimFreed) follows.
    pub async fn detach(&self, volume: &str, node: &str) -> Result<(), Error> {
        let (node, _) = lookup::machine(&*self.state()?, node, lookup::CAREFUL_PREFIX)?;
        let word = AuditInfo { by: "the host".into(), reason: "Engine::detach".into() };
        self.submit(VolumeCommand::Detach { at: AttachmentKey { volume: volume_key(volume), node }, word })
            .await
    }

    /// Frees the volume's claims on a node whatever the plugin says. If that node still writes, the data may be corrupted.
    pub async fn force_release(&self, volume: &str, node: &str, reason: &str) -> Result<(), Error> {
        let (node, _) = lookup::machine(&*self.state()?, node, lookup::CAREFUL_PREFIX)?;
        let word = AuditInfo { by: "the host".into(), reason: reason.into() };
        self.submit(VolumeCommand::ForceRelease {
            at: AttachmentKey { volume: volume_key(volume), node },
            alloc: None,
            word,
        })
        .await
    }

    /// Tries every failed storage call again, and forgets all that is over, however young.
    pub async fn collect(&self) -> Result<(), Error> {
        self.leading()?.collect_now().await.map_err(Error::unsubmitted)
    }
}
