//! Accepts an agent as its node, or refuses the agent.

use std::sync::Arc;

use unmoor_state::{
    liveness::{AgentCandidate, CurrentAgent, NodeCommand, SessionChange, admit_agent, is_another_machine},
    model::{
        AgentSession, IdentityRefusal, Node, NodeId, NodeStatus, Profile, Refusal, SecretHash, SessionId,
    },
};

use super::{
    heartbeats::Uptime,
    refused_agents::AgentKey,
    registry::{Contact, NodeRegistry},
};
use crate::store::SubmitError;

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

impl Registration {
    fn agent_key(&self) -> AgentKey {
        AgentKey { node: self.node, session: self.session.as_ref().map(|session| session.id) }
    }
}

impl NodeRegistry {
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
            let name = registration.profile.name.clone();
            self.refused.remember(
                registration.agent_key(),
                name,
                refusal,
                self.heartbeats.now(),
                self.clock.now(),
            );
            return Err(Refusal::Identity(refusal).into());
        }
        self.refused.forget(registration.agent_key());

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
        let first_asked = self.refused.first_asked(registration.agent_key());
        let candidate = AgentCandidate {
            session: registration.session.clone(),
            previous: registration.previous_sessions.clone(),
            is_another_machine: is_another_machine(&node.profile, &registration.profile),
        };
        admit_agent(node.session.as_deref(), self.current_agent(node, first_asked), &candidate)
    }

    fn current_agent(&self, node: &Node, candidate_first_asked: Option<Uptime>) -> CurrentAgent {
        let has_claims = self.store.snapshot().claims_on(node.id).next().is_some();
        if node.status == NodeStatus::Down && (node.fenced || !has_claims) {
            return CurrentAgent::Gone;
        }
        if !node.status.is_connected() {
            return CurrentAgent::Silent;
        }
        let Some(heartbeat) = self.heartbeats.get(node.id) else { return CurrentAgent::Undecided };
        if heartbeat.overdue_at <= self.heartbeats.now() {
            return CurrentAgent::Silent;
        }
        match (heartbeat.received_at, candidate_first_asked) {
            (Some(received_at), Some(first_asked)) if received_at > first_asked => CurrentAgent::Alive,
            _ => CurrentAgent::Undecided,
        }
    }
}
