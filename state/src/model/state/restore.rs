//! Going back to a saved state while the machines carry on.

use std::sync::Arc;

use crate::model::{
    AgentSession, Alloc, AllocId, Attachment, ClockOffset, ClusterInfo, FleetDrain, FleetDrainStatus,
    FleetMember, FleetPhase, Index, Key, Membership, Node, NodeLoss, NodeStatus, Record, State, StopReason,
    Timestamp,
};

/// A saved fleet drain may have gone on since, and a node that was empty then may have work now.
fn with_fleet_drain_paused(record: Record) -> Record {
    match record {
        Record::FleetDrain(fleet_drain) if fleet_drain.status.is_open() => {
            let status =
                FleetDrainStatus::Paused("a snapshot was restored, so resuming it may repeat steps".into());
            Record::FleetDrain(
                FleetDrain { status, steps: Default::default(), ..FleetDrain::clone(&fleet_drain) }.into(),
            )
        }
        Record::Node(node)
            if node
                .fleet_member
                .is_some_and(|member| matches!(member.phase, FleetPhase::Empty | FleetPhase::InStep)) =>
        {
            let failed = node.fleet_member.map(|member| FleetMember { phase: FleetPhase::Failed, ..member });
            Record::Node(Node { fleet_member: failed, ..Node::clone(&node) }.into())
        }
        record => record,
    }
}

/// Brings up to date what may have changed on a machine since: whether it is off, and which agent runs there.
fn with_current_agent(record: Record, current: &State) -> Record {
    let Record::Node(saved) = record else { return record };
    let session = match current.node(saved.id) {
        Some(node) => node.session.clone(),
        None => saved.session.as_deref().map(|it| AgentSession { is_restored: true, ..it.clone() }.into()),
    };
    Record::Node(Node { fenced: false, session, ..Node::clone(&saved) }.into())
}

impl State {
    /// The state that holds the saved records, at an index past both theirs and this one's.
    ///
    /// The disks are where they are now, not where they were then. So for each volume that this state
    /// knows, its attachments replace the saved ones, and what releasing them takes is kept.
    ///
    /// Apply `NodeCommand::RestartSafetyWaits` before anything else.
    pub fn restored(&self, index: Index, saved: impl IntoIterator<Item = Record>) -> Self {
        let is_outdated =
            |record: &Record| matches!(record, Record::Attachment(old) if self.volume(&old.volume).is_some());
        let mut state = Self::load(
            self.index.max(index) + 1,
            saved
                .into_iter()
                .filter(|record| !is_outdated(record))
                .map(with_fleet_drain_paused)
                .map(|record| with_current_agent(record, self)),
        );
        for attachment in self.attachments() {
            let namespace = Key::Namespace(attachment.volume.namespace.clone());
            for key in [namespace, Key::Plugin(attachment.plugin.clone())] {
                if state.record(&key).is_none() {
                    state.set(&key, self.record(&key));
                }
            }
            for key in [Key::Volume(attachment.volume.clone()), Key::Attachment(attachment.key())] {
                state.set(&key, self.record(&key));
            }
            for alloc in attachment.claims.keys().chain(&attachment.unmounts) {
                state.keep_until_ended(self, *alloc);
            }
        }
        // A machine that was powered off or rebooted since the snapshot stays so, and must go on counting.
        let attempts = self.fence_attempts().cloned().map(Record::FenceAttempt);
        for record in attempts.chain(self.rule_marks().cloned().map(Record::RuleMark)) {
            state.insert(record);
        }
        // A snapshot from before clusters had IDs says nothing against this one's.
        if state.cluster.is_none() {
            state.cluster =
                self.cluster.map(|cluster| ClusterInfo { clock_offset: ClockOffset::ZERO, ..cluster });
        }
        let attachments: Vec<Arc<Attachment>> = state.attachments().cloned().collect();
        for attachment in attachments {
            state.reset_loss(&attachment);
        }
        state
    }

    /// Keeps an allocation that the snapshot lacks, so that its volume is unmounted only after its node has stopped it.
    fn keep_until_ended(&mut self, current: &Self, id: AllocId) {
        let Some(alloc) = current.alloc(id) else { return };
        if self.alloc(id).is_some() {
            return;
        }
        if let Some(job) = current.job_at(&alloc.job, alloc.revision)
            && self.job_at(&alloc.job, alloc.revision).is_none()
        {
            self.insert(Record::JobVersion(job.clone()));
        }
        let mut stopping = Alloc::clone(alloc);
        stopping.desired.membership = Membership::Retired;
        stopping.desired.stop.get_or_insert(StopReason::NotNeeded);
        self.insert(Record::Alloc(stopping.into()));
    }

    /// Makes an attachment agree with its node's restored record. The node may be alive whatever that says, so it is
    /// given time to reconnect, and no earlier loss or operator's override counts.
    fn reset_loss(&mut self, attachment: &Attachment) {
        let is_lost = self.node(attachment.site.node).is_none_or(|node| node.status == NodeStatus::Down);
        let mut attachment = attachment.clone();
        // `NodeCommand::RestartSafetyWaits` sets the time.
        attachment.lost = is_lost.then_some(NodeLoss { since: Timestamp::MAX, was_connected: true });
        for claim in attachment.claims.values_mut() {
            claim.operator_override = None;
        }
        self.insert(Record::Attachment(attachment.into()));
    }
}
