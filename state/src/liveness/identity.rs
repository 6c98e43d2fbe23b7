//! Which agent may be a node. Two machines can hold one identity, as when both boot from an image with a data directory.

use crate::model::{AgentSession, IdentityRefusal, Profile, SessionId};

/// An agent that asks to be a node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AgentCandidate {
    /// An agent of 0.2, or a host's own, may have none.
    pub session: Option<AgentSession>,
    /// The earlier sessions of its data directory.
    pub previous: Vec<SessionId>,
    /// See [`is_another_machine`].
    pub is_another_machine: bool,
}

/// Whether the name, host name or address differs. A reboot seldom changes those, and a copy nearly always does.
pub fn is_another_machine(known: &Profile, candidate: &Profile) -> bool {
    let differs = |key: &str| known.attributes.get(key) != candidate.attributes.get(key);
    known.name != candidate.name || differs("unique.hostname") || differs("unique.network.ip-address")
}

/// What is known of the agent that is the node now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CurrentAgent {
    /// The agent has sent a heartbeat since the candidate first asked.
    Alive,
    /// The agent has missed its heartbeat.
    Silent,
    /// Its node is down, and holds no claim or is fenced.
    Gone,
    Undecided,
}

/// Whether the candidate may take the place of the node's `current` session.
pub fn admit_agent(
    current: Option<&AgentSession>,
    current_agent: CurrentAgent,
    candidate: &AgentCandidate,
) -> Result<(), IdentityRefusal> {
    let Some(current) = current else { return Ok(()) };
    let mut is_successor = true;
    if let Some(session) = &candidate.session {
        if session.id == current.id {
            return Ok(());
        }
        // An agent that knows that it is a copy forgets its earlier sessions.
        if candidate.previous.is_empty() {
            return Err(IdentityRefusal::DuplicateAgent);
        }
        // The directory's lock proves that the current agent has ended.
        if !session.instance.is_empty() && session.instance == current.instance {
            return Ok(());
        }
        is_successor = current.is_restored || candidate.previous.contains(&current.id);
    }
    // The machine has rebooted, or this is a copy. Only the current agent's heartbeats can tell.
    match current_agent {
        CurrentAgent::Alive => Err(IdentityRefusal::DuplicateAgent),
        CurrentAgent::Gone => Ok(()),
        // The original may only be cut off, and still run the node's work.
        CurrentAgent::Silent if candidate.is_another_machine => Err(IdentityRefusal::SessionPending),
        // An older state of the directory, as from a backup, knows nothing of what the node runs now.
        CurrentAgent::Silent if is_successor => Ok(()),
        CurrentAgent::Silent | CurrentAgent::Undecided => Err(IdentityRefusal::SessionPending),
    }
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::{CurrentAgent::*, IdentityRefusal::*, *};

    fn session(number: u128, instance: &str) -> AgentSession {
        AgentSession { id: Uuid::from_u128(number).into(), instance: instance.into(), is_restored: false }
    }

    fn candidate(number: u128, previous: &[u128], instance: &str) -> AgentCandidate {
        let previous = previous.iter().map(|number| Uuid::from_u128(*number).into()).collect();
        AgentCandidate { session: Some(session(number, instance)), previous, is_another_machine: false }
    }

    #[test]
    fn an_agent_takes_over_only_from_one_that_has_surely_ended() {
        let current = session(2, "here");
        let elsewhere = AgentCandidate { is_another_machine: true, ..candidate(3, &[2], "there") };
        let cases = [
            ("a copy of an agent that is cut off", elsewhere.clone(), Silent, Err(SessionPending)),
            ("a disk moved out of a dead machine", elsewhere, Gone, Ok(())),
            ("the same run", candidate(2, &[], "here"), Alive, Ok(())),
            ("a restart", candidate(3, &[2], "here"), Undecided, Ok(())),
            ("a quick reboot", candidate(3, &[2], "rebooted"), Undecided, Err(SessionPending)),
            ("a reboot", candidate(3, &[2], "rebooted"), Silent, Ok(())),
            ("a copy of a running agent", candidate(3, &[2], "there"), Alive, Err(DuplicateAgent)),
            ("an older copy", candidate(3, &[1], "there"), Silent, Err(SessionPending)),
            ("a backup of a dead machine", candidate(3, &[1], "there"), Gone, Ok(())),
            ("a copy that was refused before", candidate(3, &[], "there"), Gone, Err(DuplicateAgent)),
            ("a downgrade", AgentCandidate::default(), Silent, Ok(())),
            ("a copy with no session", AgentCandidate::default(), Alive, Err(DuplicateAgent)),
        ];
        for (name, candidate, current_agent, expected) in cases {
            assert_eq!(admit_agent(Some(&current), current_agent, &candidate), expected, "{name}");
            assert_eq!(admit_agent(None, current_agent, &candidate), Ok(()), "{name}, after an upgrade");
        }
    }

    #[test]
    fn a_restored_session_yields_to_any_later_run_but_not_to_a_refused_copy() {
        let saved = AgentSession { is_restored: true, ..session(2, "long ago") };
        assert_eq!(admit_agent(Some(&saved), Silent, &candidate(40, &[39], "here")), Ok(()));
        assert_eq!(admit_agent(Some(&saved), Silent, &candidate(41, &[], "there")), Err(DuplicateAgent));
    }
}
