//! The `Orchestrator` for Nomad. It reaches the engine through the public port alone.
//!
//! | Action | Call |
//! |---|---|
//! | cordon, uncordon | the node's eligibility |
//! | move | a plan that shows room, and then the allocation's stop |
//! | start a replacement | the group's count, in `start_first` |
//! | stop a system job | the allocation's stop. On an ineligible node it stays stopped |
//! | stop batch work | Nomad's own forced drain. The allocation's stop would run it again elsewhere |
//! | fence, release a claim | none. A node frees its own claims, and a fence, by hand or by the hook, frees those of a dead one |

mod inspection;
pub mod room;
mod scalings;
mod start_first;
pub mod trial_job;

use std::{
    collections::{BTreeSet, HashMap},
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, SystemTime},
};

use inspection::OwnDrain;
use room::{Room, Verdict};
use serde_json::{Value, json};
use trial_job::Trial;
use unmoor_state::model::DEFAULT_NAMESPACE;

use super::{
    cluster::{Cluster, Job, Kind, View},
    seen,
    variables::Variables,
};
use crate::{
    api::attach::{Action, ActionKind, Answer, BoxError, Observation, Orchestrator},
    client::ClientError,
    text::clipped,
};

const UNTIL_STARTED: Duration = Duration::from_millis(20);
const UNTIL_UNMOUNTED: Duration = Duration::from_secs(60);

/// Forgetting a stop costs only a second look by the engine.
const REMEMBERED_STOPS: usize = 10_000;

/// Why an allocation is kept where it is.
#[derive(Clone, Debug)]
pub struct Hold {
    /// A reason's code.
    pub code: &'static str,
    pub text: String,
    /// Since when this process has held it with that code.
    pub since: SystemTime,
}

impl Hold {
    fn new(code: &'static str, text: impl Into<String>) -> Self {
        Self { code, text: text.into(), since: SystemTime::now() }
    }

    fn deployment(deployment: &seen::Deployment) -> Self {
        let text = format!("it moves once deployment {} of its job has ended", clipped(&deployment.id, 8));
        Self::new("deployment-running", text)
    }

    pub fn no_room(why: &str) -> Self {
        Self::new(
            "no-room",
            format!("its replacement fits nowhere ({why}); add a node, or free capacity on one"),
        )
    }
}

enum Outcome {
    Done,
    Held(Hold),
    CheckAgain,
    /// This process does not lead, and only looks.
    LeftToLeader,
}

impl From<Hold> for Outcome {
    fn from(hold: Hold) -> Self {
        Self::Held(hold)
    }
}

/// An allocation that an action is about.
struct Subject {
    alloc: seen::Alloc,
    job: Arc<Job>,
    group: seen::Group,
}

/// What the engine's decision to move an allocation rests on.
struct Premises {
    is_cordoned: bool,
    job_index: Option<u64>,
    /// The healthy allocations of its group.
    healthy: BTreeSet<String>,
}

impl Premises {
    fn of(view: &View, alloc: &seen::Alloc) -> Self {
        let group = view.allocs_in(&alloc.job_key(), &alloc.task_group);
        Self {
            is_cordoned: view.nodes.get(&alloc.node).is_some_and(seen::Node::is_cordoned),
            job_index: view.job_of(alloc).map(|job| job.seen.job_modify_index),
            healthy: group.filter(|other| view.serves(other)).map(|other| other.id.clone()).collect(),
        }
    }
}

pub struct Adapter {
    cluster: Arc<Cluster>,
    /// `None` if this process does not lead. It then finds out what would hold each move, and changes nothing.
    variables: Option<Arc<Variables>>,
    /// A new leader first makes the change for which it took the lead, which may end an old deadline.
    has_started: AtomicBool,
    room: Room,
    /// By allocation.
    holds: Mutex<Arc<HashMap<String, Hold>>>,
    /// The allocations that this adapter has stopped.
    stopped: Mutex<BTreeSet<String>>,
    /// What the user should hear when the command ends.
    notices: Mutex<Vec<String>>,
    /// Held while a count is changed, or relied on.
    scaling: tokio::sync::Mutex<()>,
    /// Held by an uncordon, and shared by whatever needs a node to stay cordoned.
    uncordons: tokio::sync::RwLock<()>,
    /// Shared by the calls that are under way.
    calls: tokio::sync::RwLock<()>,
}

impl Adapter {
    pub fn new(cluster: Arc<Cluster>, variables: Option<Arc<Variables>>) -> Self {
        Self {
            room: Room::new(cluster.clone()),
            cluster,
            has_started: AtomicBool::new(variables.is_none()),
            variables,
            holds: Mutex::default(),
            stopped: Mutex::default(),
            notices: Mutex::default(),
            scaling: tokio::sync::Mutex::default(),
            uncordons: tokio::sync::RwLock::default(),
            calls: tokio::sync::RwLock::default(),
        }
    }

    pub fn start(&self) {
        self.has_started.store(true, SeqCst);
    }

    /// By allocation.
    pub fn holds(&self) -> Arc<HashMap<String, Hold>> {
        self.holds.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn notices(&self) -> Vec<String> {
        self.notices.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Waits until the calls that are under way have ended.
    pub async fn until_idle(&self) {
        drop(self.calls.write().await);
    }

    async fn act(&self, action: &Action) -> Result<Outcome, BoxError> {
        let allocation = match &action.kind {
            ActionKind::Cordon { node } => return self.set_eligibility(node, "ineligible").await,
            ActionKind::Uncordon { node } => {
                let _uncordon = self.uncordons.write().await;
                return self.set_eligibility(node, "eligible").await;
            }
            kind => allocation_of(kind).unwrap_or_default(),
        };
        let Some(subject) = self.subject(allocation) else { return Ok(Outcome::Done) };
        if let Some(hold) = self.check_node(&subject) {
            return Ok(hold.into());
        }
        match (&action.kind, subject.job.kind()) {
            (_, Kind::Batch) => self.stop_batch_work(&subject).await,
            (_, Kind::System) => self.stop_alloc(&subject.alloc).await,
            (_, Kind::Service) if action.is_forced => self.stop_alloc(&subject.alloc).await,
            (ActionKind::StartReplacement { .. }, _) => self.start_replacement(&subject).await,
            (ActionKind::Stop { .. }, _) => self.finish_handover(&subject).await,
            _ => self.move_alloc(&subject).await,
        }
    }

    /// `None` if Nomad is stopping the allocation already.
    fn subject(&self, id: &str) -> Option<Subject> {
        self.cluster.read(|view| {
            let alloc = view.allocs.get(id).filter(|alloc| !alloc.is_stopping())?.clone();
            let job = view.job_of(&alloc)?.clone();
            let group = job.group(&alloc.task_group)?.clone();
            Some(Subject { alloc, job, group })
        })
    }

    /// What holds an allocation even past the deadline.
    fn check_node(&self, Subject { alloc, job, group }: &Subject) -> Option<Hold> {
        self.cluster.read(|view| {
            // Stopping it would override the job's `disconnect` block, and leave its claims stuck.
            if !view.is_node_ready(&alloc.node) {
                return Some(Hold::new(
                    "node-silent",
                    format!("node {} is not connected to Nomad", alloc.node_name),
                ));
            }
            let has_claims = || view.claims().any(|claim| claim.alloc.node == alloc.node);
            // A controller that is a service moves to another node instead.
            let is_needed_here =
                group.runs_node_plugin() || (group.runs_plugin() && job.kind() == Kind::System);
            if is_needed_here && has_claims() {
                return Some(Hold::new(
                    "needed-by-claim",
                    "a volume claim on its node still needs this storage plugin",
                ));
            }
            None
        })
    }

    /// Returns what holds a move that keeps the budget. If nothing does, room has been set aside for it.
    async fn check_move(&self, subject: &Subject, room_needed: u32) -> Result<Option<Hold>, ClientError> {
        if let Some(hold) = self.check_deployment(subject).await? {
            return Ok(Some(hold));
        }
        let alloc = &subject.alloc;
        let job = room::job_of_replacement(&self.cluster, &subject.job, alloc).await?;
        let group = job.group(&alloc.task_group).unwrap_or(&subject.group);
        let trial = Trial { job: &job, group, alloc, excluded: &BTreeSet::new() };
        Ok(match self.room.take(&trial, room_needed).await {
            Ok(Verdict::SetAside) => None,
            Ok(Verdict::NoRoom(why)) => Some(Hold::no_room(&why)),
            Err(error) => {
                Some(Hold::new("room-unknown", format!("Nomad would not plan its replacement: {error}")))
            }
        })
    }

    /// A deployment stops allocations without counting ours, so together the two could pass the floor.
    async fn check_deployment(
        &self,
        Subject { alloc, group, .. }: &Subject,
    ) -> Result<Option<Hold>, ClientError> {
        if alloc.health() == Some(false) {
            return Ok(None);
        }
        let has_deployments = group.update.as_ref().is_some_and(|update| update.max_parallel > 0);
        if !has_deployments {
            return Ok(None);
        }
        let deployment = self.cluster.nomad.latest_deployment(&alloc.job_key()).await?;
        Ok(deployment.filter(seen::Deployment::is_replacing_allocs).map(|it| Hold::deployment(&it)))
    }

    async fn move_alloc(&self, subject: &Subject) -> Result<Outcome, BoxError> {
        let before = self.cluster.read(|view| Premises::of(view, &subject.alloc));
        match self.check_move(subject, 1).await {
            Ok(None) => {}
            Ok(Some(hold)) => return Ok(hold.into()),
            // Nothing has been changed, so the move is not in doubt.
            Err(error) => return Ok(Hold::new("room-unknown", format!("Nomad: {error}")).into()),
        }
        let outcome = if self.still_hold(&before, &subject.alloc) {
            self.stop_alloc(&subject.alloc).await
        } else {
            Ok(Outcome::CheckAgain)
        };
        if matches!(outcome, Ok(Outcome::CheckAgain | Outcome::LeftToLeader)) {
            self.room.give_back(&subject.alloc.id);
        }
        outcome
    }

    /// The wait for a plan can be long. If anything but our own moves has changed meanwhile, the engine decides again.
    fn still_hold(&self, before: &Premises, alloc: &seen::Alloc) -> bool {
        let now = self.cluster.read(|view| Premises::of(view, alloc));
        let stopped = self.stopped.lock().unwrap_or_else(PoisonError::into_inner);
        now.is_cordoned
            && now.job_index == before.job_index
            && before.healthy.difference(&now.healthy).all(|id| stopped.contains(id))
    }

    async fn stop_alloc(&self, alloc: &seen::Alloc) -> Result<Outcome, BoxError> {
        {
            let mut stopped = self.stopped.lock().unwrap_or_else(PoisonError::into_inner);
            if stopped.len() >= REMEMBERED_STOPS {
                stopped.clear();
            }
            stopped.insert(alloc.id.clone());
        }
        self.write(&alloc.namespace, &["allocation", &alloc.id, "stop"], json!({})).await
    }

    async fn stop_batch_work(&self, subject: &Subject) -> Result<Outcome, BoxError> {
        if self.variables.is_none() {
            return Ok(Outcome::LeftToLeader);
        }
        self.start_own_drain(&subject.alloc.node, OwnDrain::Forced).await?;
        Ok(Outcome::Done)
    }

    async fn set_eligibility(&self, node: &str, eligibility: &str) -> Result<Outcome, BoxError> {
        self.write(DEFAULT_NAMESPACE, &["node", node, "eligibility"], json!({ "Eligibility": eligibility }))
            .await
    }

    async fn write(&self, namespace: &str, path: &[&str], body: Value) -> Result<Outcome, BoxError> {
        if self.variables.is_none() {
            return Ok(Outcome::LeftToLeader);
        }
        self.cluster.nomad.write::<Value>(namespace, path, &body).await?;
        Ok(Outcome::Done)
    }

    fn note_hold(&self, action: &Action, outcome: &Result<Outcome, BoxError>) {
        let Some(allocation) = allocation_of(&action.kind) else { return };
        let mut holds = self.holds.lock().unwrap_or_else(PoisonError::into_inner);
        let holds = Arc::make_mut(&mut holds);
        match outcome {
            Ok(Outcome::Held(hold)) => {
                self.cluster.read(|view| holds.retain(|id, _| view.allocs.contains_key(id)));
                let same = holds.get(allocation).filter(|earlier| earlier.code == hold.code);
                let since = same.map_or(hold.since, |earlier| earlier.since);
                holds.insert(allocation.into(), Hold { since, ..hold.clone() });
            }
            _ => drop(holds.remove(allocation)),
        }
    }
}

fn allocation_of(kind: &ActionKind) -> Option<&str> {
    match kind {
        ActionKind::Move { allocation, .. }
        | ActionKind::StartReplacement { allocation, .. }
        | ActionKind::Stop { allocation, .. } => Some(allocation),
        _ => None,
    }
}

impl Orchestrator for Adapter {
    async fn perform(&self, action: Action) -> Result<Answer, BoxError> {
        match action.kind {
            ActionKind::Fence { .. } => return Ok(Answer::unsupported()),
            ActionKind::ReleaseClaim { .. } => {
                return Ok(Answer::retry_after(UNTIL_UNMOUNTED, "the node has not unmounted the volume yet"));
            }
            _ => {}
        }
        if !self.has_started.load(SeqCst) {
            return Ok(Answer::retry_after(UNTIL_STARTED, "this command is starting"));
        }
        let outcome = {
            let _call = self.calls.read().await;
            let outcome = self.act(&action).await;
            self.note_hold(&action, &outcome);
            outcome
        };
        match outcome? {
            Outcome::Done => Ok(Answer::accepted()),
            Outcome::Held(hold) => Ok(Answer::refused(hold.text)),
            Outcome::CheckAgain => {
                Ok(Answer::retry_after(Duration::ZERO, "its job changed while Nomad was being asked"))
            }
            // Any answer would change what this copy of the engine shows. A time-out only repeats the call.
            Outcome::LeftToLeader => std::future::pending().await,
        }
    }

    async fn inspect(&self, node: &str) -> Result<Vec<Observation>, BoxError> {
        let call = self.calls.read().await;
        let inspection = self.read_node(node).await?;
        drop(call);
        if inspection.is_drained {
            if self.variables.is_none() {
                // Only the leader may end a drain.
                return std::future::pending().await;
            }
            self.mark_drained(node).await?;
        }
        Ok(inspection.listing)
    }
}
