//! Takes an agent as its node, or remembers for a while that it was refused, so that an operator can see it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use unmoor_state::{
    liveness::{AgentCandidate, CurrentAgent, NodeCommand, SessionChange, admit_agent, is_another_machine},
    model::{
        AgentSession, IdentityRefusal, Name, Node, NodeId, NodeStatus, Profile, Refusal, SecretHash,
        SessionId, Timestamp,
    },
};

use crate::{Contact, EngineContext, SubmitError, heartbeats::Attended};

/// A refused agent asks again every few seconds. One that has not for this long is gone.
const REMEMBERED_FOR: Duration = Duration::from_secs(30);
/// A machine that has rebooted waits for a heartbeat TTL at most.
const LONGEST_USUAL_WAIT: Duration = Duration::from_secs(60);
const MOST_REMEMBERED: usize = 1024;

pub struct Registration {
    pub node: NodeId,
    pub secret: SecretHash,
    pub profile: Profile,
    /// An agent of 0.2, or a host's own, may have none.
    pub session: Option<AgentSession>,
    pub previous_sessions: Vec<SessionId>,
    /// The ID of the cluster that the node last belonged to, if it knows one.
    pub cluster: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RefusedAgent {
    pub node: NodeId,
    /// The name that it gave.
    pub name: Name,
    pub refusal: IdentityRefusal,
    pub since: Timestamp,
    first_asked: Attended,
    last_asked: Attended,
}

type AgentKey = (NodeId, Option<SessionId>);

#[derive(Default)]
pub(crate) struct RefusedAgents(Mutex<BTreeMap<AgentKey, RefusedAgent>>);

impl Registration {
    fn agent_key(&self) -> AgentKey {
        (self.node, self.session.as_ref().map(|session| session.id))
    }
}

impl EngineContext {
    /// Registers a node whose agent has no session and knows no cluster ID.
    pub async fn register(
        &self,
        node: NodeId,
        secret: SecretHash,
        profile: Profile,
    ) -> Result<Contact, SubmitError> {
        let registration = Registration {
            node,
            secret,
            profile,
            session: None,
            previous_sessions: Vec::new(),
            cluster: None,
        };
        self.register_agent(registration).await
    }

    pub async fn register_agent(&self, registration: Registration) -> Result<Contact, SubmitError> {
        // The name is about to be logged and shown.
        let problems = registration.profile.problems();
        if !problems.is_empty() {
            return Err(Refusal::Invalid(problems).into());
        }
        let known = self.store.snapshot().node(registration.node).cloned();
        if known.as_ref().is_some_and(|node| node.secret != registration.secret) {
            return Err(Refusal::WrongSecret(registration.node).into());
        }
        let verdict = match &known {
            Some(node) => self.check_session(node, &registration),
            None => self.check_cluster(&registration),
        };
        if let Err(refusal) = verdict {
            self.remember_refusal(&registration, refusal);
            return Err(Refusal::Identity(refusal).into());
        }
        self.refused_agents.0.lock().remove(&registration.agent_key());

        let Registration { node, secret, profile, session, .. } = registration;
        let from = known.and_then(|node| Some(node.session.as_ref()?.id));
        let session = SessionChange { from, to: session.map(Arc::new) };
        self.store
            .submit(NodeCommand::Register { node, secret, profile: Arc::new(profile), session })
            .await?;
        self.heartbeat(node).await
    }

    /// Only a node that is not known here can be another cluster's. One that is known has proved itself by its secret,
    /// and may have another ID only because the cluster was restored from a snapshot that had none.
    fn check_cluster(&self, registration: &Registration) -> Result<(), IdentityRefusal> {
        let Some(theirs) = &registration.cluster else { return Ok(()) };
        match self.store.snapshot().cluster_id() {
            Some(ours) if theirs.parse() == Ok(ours) => Ok(()),
            _ => Err(IdentityRefusal::OtherCluster),
        }
    }

    fn check_session(&self, node: &Node, registration: &Registration) -> Result<(), IdentityRefusal> {
        let earlier_refusal = self.refused_agents.0.lock().get(&registration.agent_key()).cloned();
        let first_asked = earlier_refusal.map(|refused| refused.first_asked);
        let candidate = AgentCandidate {
            session: registration.session.clone(),
            previous: registration.previous_sessions.clone(),
            is_another_machine: is_another_machine(&node.profile, &registration.profile),
        };
        admit_agent(node.session.as_deref(), self.current_agent(node, first_asked), &candidate)
    }

    fn current_agent(&self, node: &Node, candidate_first_asked: Option<Attended>) -> CurrentAgent {
        let has_claims = self.store.snapshot().claims_on(node.id).next().is_some();
        if node.status == NodeStatus::Down && (node.fenced || !has_claims) {
            return CurrentAgent::Gone;
        }
        if !node.status.is_connected() {
            return CurrentAgent::Silent;
        }
        let Some(beat) = self.heartbeats.last_beat(node.id) else { return CurrentAgent::Undecided };
        if let (Some(heard_at), Some(first_asked)) = (beat.heard_at, candidate_first_asked)
            && heard_at > first_asked
            && self.heartbeats.now() < beat.overdue_at
        {
            return CurrentAgent::Alive;
        }
        if beat.overdue_at <= self.heartbeats.now() { CurrentAgent::Silent } else { CurrentAgent::Undecided }
    }

    fn remember_refusal(&self, registration: &Registration, refusal: IdentityRefusal) {
        let now = self.heartbeats.now();
        let mut refused = self.refused_agents.0.lock();
        refused.retain(|_, agent| now < agent.last_asked + REMEMBERED_FOR);
        let key = registration.agent_key();
        let earlier = refused.remove(&key);
        if refused.len() >= MOST_REMEMBERED {
            return;
        }
        let name = registration.profile.name.clone();
        let is_news = earlier.as_ref().is_none_or(|earlier| earlier.refusal != refusal);
        if is_news && refusal != IdentityRefusal::SessionPending {
            tracing::warn!(node_id = %registration.node, agent = &*name, code = refusal.code(), "refusing an agent: {refusal}");
        }
        let since = earlier.as_ref().map_or(self.clock.now(), |earlier| earlier.since);
        let first_asked = earlier.map_or(now, |earlier| earlier.first_asked);
        refused.insert(
            key,
            RefusedAgent { node: registration.node, name, refusal, since, first_asked, last_asked: now },
        );
    }

    /// The agents that were refused lately, and that someone has to see to.
    pub fn refused_agents(&self) -> Vec<RefusedAgent> {
        let now = self.heartbeats.now();
        let refused = self.refused_agents.0.lock();
        let recent = refused.values().filter(|agent| now < agent.last_asked + REMEMBERED_FOR);
        let is_only_rebooting = |agent: &RefusedAgent| {
            agent.refusal == IdentityRefusal::SessionPending && now < agent.first_asked + LONGEST_USUAL_WAIT
        };
        recent.filter(|agent| !is_only_rebooting(agent)).cloned().collect()
    }
}
