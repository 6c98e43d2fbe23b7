//! The history, and how far the webhook has been told of it.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    multi::{reindex, set},
    write::replace,
};
use crate::model::{
    AuditInfo, FleetDrainId, HistoryEntry, HistoryEvent, Key, NamedNode, NodeId, Outbox, Record, SortedMap,
    SortedSet, State, StuckKind, Timestamp, Txn,
};

const MAX_ENTRIES: usize = 10_000;
/// A host's store may be small, and a command on Nomad reads all of it.
const MAX_ENTRIES_ATTACHED: usize = 1000;
/// While the webhook fails, this many of the entries that it lacks outlast newer ones.
const MAX_KEPT_FOR_WEBHOOK: usize = 500;
const NODES_PER_ENTRY: usize = 100;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct History {
    pub entries: SortedMap<u64, Arc<HistoryEntry>>,
    pub outbox: Option<Arc<Outbox>>,
    notable: SortedSet<u64>,
    /// With the entry's sequence number last.
    stuck: SortedSet<(StuckKind, NodeId, Timestamp, u64)>,
}

impl History {
    pub fn set_entry(&mut self, sequence: u64, new: Option<Arc<HistoryEntry>>) {
        let old = replace(&mut self.entries, &sequence, new.clone());
        for (entry, op) in reindex(old, new) {
            set(&mut self.notable, sequence, op.only_if(entry.event.is_notable()));
            let HistoryEvent::Stuck(kind) = entry.event else { continue };
            for node in &entry.nodes {
                set(&mut self.stuck, (kind, node.id, entry.at, sequence), op);
            }
        }
    }
}

impl State {
    /// Oldest first.
    pub fn history(&self) -> impl DoubleEndedIterator<Item = &Arc<HistoryEntry>> {
        self.history.entries.values()
    }

    /// The entries after that sequence number of which the webhook is told, oldest first.
    pub fn notable_history_after(&self, sequence: u64) -> impl Iterator<Item = &Arc<HistoryEntry>> {
        let notable = self.history.notable.range(sequence.saturating_add(1)..);
        notable.filter_map(|sequence| self.history.entries.get(sequence))
    }

    pub fn outbox(&self) -> Option<&Arc<Outbox>> {
        self.history.outbox.as_ref()
    }

    pub fn is_reported_stuck(&self, kind: StuckKind, node: NodeId, since: Timestamp) -> bool {
        let reports = (kind, node, since, 0)..=(kind, node, Timestamp::MAX, u64::MAX);
        self.history.stuck.range(reports).next().is_some()
    }

    /// Whether a server of 0.2, which can read none of the records of maintenance, may still be running.
    pub fn may_have_older_servers(&self) -> bool {
        self.cluster_id().is_none()
    }

    pub fn named_node(&self, id: NodeId) -> NamedNode {
        let name = self.node(id).map(|node| node.profile.name.clone());
        let name = name.or_else(|| self.attachments_on(id).next().map(|it| it.site.name.clone()));
        let alias = self.node(id).and_then(|node| node.profile.alias.clone());
        NamedNode { id, name: name.unwrap_or_else(|| id.short().into()), alias }
    }
}

impl Txn<'_> {
    /// Adds to the history, in the name of whoever has sent the command.
    pub(crate) fn record_event(
        &mut self,
        event: HistoryEvent,
        nodes: &[NodeId],
        fleet: Option<FleetDrainId>,
    ) {
        let audit = self.audit.clone().unwrap_or_else(AuditInfo::of_the_engine);
        self.record_event_by(&audit, event, nodes, fleet);
    }

    pub(crate) fn record_event_by(
        &mut self,
        audit: &AuditInfo,
        event: HistoryEvent,
        nodes: &[NodeId],
        fleet_drain: Option<FleetDrainId>,
    ) {
        if self.may_have_older_servers() {
            return;
        }
        let mut entry = HistoryEntry {
            sequence: self.history().next_back().map_or(0, |last| last.sequence),
            at: self.now,
            time_of_day: self.time_of_day(self.now),
            by: audit.by.clone(),
            reason: audit.reason.clone(),
            nodes: Vec::new(),
            fleet_drain,
            event,
        };
        let mut chunks: Vec<&[NodeId]> = nodes.chunks(NODES_PER_ENTRY).collect();
        if chunks.is_empty() {
            chunks.push(&[]);
        }
        for chunk in chunks {
            entry.sequence += 1;
            entry.nodes = chunk.iter().map(|id| self.named_node(*id)).collect();
            self.put(Record::History(entry.clone().into()));
        }
        self.drop_oldest_entries();
    }

    fn drop_oldest_entries(&mut self) {
        let limit = if self.is_attached() { MAX_ENTRIES_ATTACHED } else { MAX_ENTRIES };
        let excess = self.history.entries.len().saturating_sub(limit);
        let mut unsent = BTreeSet::new();
        if let Some(outbox) = self.outbox().filter(|outbox| outbox.failing.is_some()) {
            let entries = self.notable_history_after(outbox.sent_through).take(MAX_KEPT_FOR_WEBHOOK);
            unsent.extend(entries.map(|entry| entry.sequence));
        }
        let sequences = self.history().map(|entry| entry.sequence);
        let oldest: Vec<u64> = sequences.filter(|sequence| !unsent.contains(sequence)).take(excess).collect();
        for sequence in oldest {
            self.delete(&Key::History(sequence));
        }
    }
}
