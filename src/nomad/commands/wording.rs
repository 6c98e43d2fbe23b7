//! Puts the engine's replies into the names and the commands that an operator of Nomad knows.

use std::{
    collections::{BTreeMap, HashMap},
    time::SystemTime,
};

use unmoor_state::model::JobKey;
use uuid::Uuid;

use super::work::node_of;
use crate::{
    api::{
        Error, HistoryEntry, NodeDrain, Reason,
        links::{Links, NodeLink},
        wording::shell::{nomad_arguments, shell_word},
    },
    nomad::{
        adapter::Hold,
        cluster::{Claim, Kind, Outage, View, volume_id},
        seen,
    },
    text::clipped,
    wire::finding::Finding,
};

const UUID_BYTES: usize = 36;
/// The engine's advice that holds on Nomad too, up to the ID that it takes.
const COMMANDS: [&str; 5] = [
    "unmoor drain --cancel ",
    "unmoor fence ",
    "unmoor history --node ",
    "unmoor fleet status ",
    "unmoor fleet resume ",
];

pub struct Wording<'a> {
    pub view: &'a View,
    /// By allocation.
    pub holds: &'a HashMap<String, Hold>,
    pub outage: Option<Outage>,
    /// By node: what its automatic fence waits for, in the engine's words.
    pub fences: BTreeMap<String, Reason>,
    /// By node: why its claims are not free after its fence.
    pub unreleased: BTreeMap<String, String>,
}

/// Replaces each ID in the text with the name of its node, allocation, group or volume.
pub fn with_names(view: &View, text: &str) -> String {
    let mut named = String::new();
    let mut rest = text;
    while let Some(next) = rest.chars().next() {
        match rest.get(..UUID_BYTES).filter(|start| Uuid::try_parse(start).is_ok()) {
            Some(id) => {
                // A name need not be unique, nor safe in a shell.
                let is_argument = COMMANDS.iter().any(|command| named.ends_with(command));
                named += &if is_argument { clipped(id, 8).into() } else { name_of(view, id) };
                rest = &rest[UUID_BYTES..];
                // The engine writes a group as its job and its name, and here both are the same ID.
                rest = rest.strip_prefix('.').and_then(|rest| rest.strip_prefix(id)).unwrap_or(rest);
            }
            None => {
                named.push(next);
                rest = &rest[next.len_utf8()..];
            }
        }
    }
    named
}

fn name_of(view: &View, id: &str) -> String {
    if let Some(node) = view.nodes.get(id) {
        return node.name.clone();
    }
    if let Some(alloc) = view.allocs.get(id) {
        return alloc.name.clone();
    }
    if let Some((job, group)) = view.groups.get(id) {
        return format!("{job}.{group}");
    }
    if let Some(claim) = view.claims().find(|claim| claim.alloc.id == id) {
        return claim.alloc.name.clone();
    }
    match view.volumes.keys().find(|volume| volume_id(volume) == id) {
        Some(volume) => volume.to_string(),
        None => clipped(id, 8).into(),
    }
}

fn in_nomads_terms(view: &View, text: &str) -> String {
    with_names(view, &text.replace("the host", "Nomad").replace("`Orchestrator::inspect`", "a fresh listing"))
}

/// An entry has its nodes' names already, but not those of the groups and the nodes in a cause.
pub fn history_entry(view: &View, mut entry: HistoryEntry) -> HistoryEntry {
    entry.text = with_names(view, &entry.text);
    if entry.code == "stuck" {
        entry.text = in_nomads_terms(view, &entry.text);
    }
    entry
}

fn history_command(node: &str) -> String {
    format!("unmoor history --node {}", shell_word(clipped(node, 8)))
}

pub fn error_with_names(view: &View, error: &Error) -> Error {
    Error::new(error.kind(), with_names(view, error.operator_text()))
}

pub fn job_status_command(job: &JobKey) -> String {
    format!("nomad job status {}", nomad_arguments(&job.namespace, &job.id))
}

fn alloc_status_command(alloc: &seen::Alloc) -> String {
    format!("nomad alloc status {}", nomad_arguments(&alloc.namespace, clipped(&alloc.id, 8)))
}

pub fn fence_command(node: &str) -> String {
    format!("unmoor fence {}", shell_word(clipped(node, 8)))
}

pub fn new_reason(kind: &str, id: &str, name: String, code: &str, text: String, since: SystemTime) -> Reason {
    Reason {
        kind: kind.into(),
        id: id.into(),
        name,
        code: code.into(),
        text,
        since,
        next: None,
        fix: None,
        see: None,
        because: Vec::new(),
        links: Links::default(),
    }
}

/// From Nomad's nanoseconds since 1970.
pub fn system_time(nanos: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + std::time::Duration::from_nanos(nanos.try_into().unwrap_or(0))
}

/// What a claim waits for. Only Nomad and the node free one, so the engine has nothing to add.
fn claim_reason(view: &View, Claim { volume, alloc }: &Claim<'_>) -> Reason {
    let node = &alloc.node_name;
    let name = format!("claim of {} on {volume}", alloc.name);
    let reason =
        |code, text| new_reason("claim", &alloc.id, name.clone(), code, text, system_time(alloc.modify_time));
    if !view.is_node_ready(&alloc.node) {
        let text = format!("{node} is lost, and may still write to it; if the machine is off, fence it");
        return Reason { fix: Some(fence_command(&alloc.node)), ..reason("claim-unfenced", text) };
    }
    match view.allocs.get(&alloc.id) {
        Some(alloc) if !alloc.is_stopping() => reason("claim-in-use", format!("it is in use on {node}")),
        Some(_) => reason("claim-stopping", format!("its allocation is stopping on {node}")),
        None => {
            reason("claim-stopping", format!("its allocation has ended, and {node} has not unmounted it yet"))
        }
    }
}

pub fn not_followed(why: &str) -> String {
    format!("nothing moves until Nomad can be followed again: {why}")
}

impl Wording<'_> {
    pub fn node_drain(&self, mut drain: NodeDrain) -> NodeDrain {
        if let Some(node) = self.view.nodes.get(&drain.id) {
            drain.name = node.name.clone();
            drain.datacenter = node.datacenter.clone();
            drain.class = node.node_class.clone();
            drain.meta = node.meta.clone().unwrap_or_default();
        }
        drain.overridden_budgets =
            drain.overridden_budgets.iter().map(|text| with_names(self.view, text)).collect();
        drain
    }

    /// What each of these claims waits for.
    pub fn claims(&self, is_wanted: impl Fn(&Claim<'_>) -> bool) -> Vec<Reason> {
        self.view.claims().filter(is_wanted).map(|claim| self.claim(&claim)).collect()
    }

    fn claim(&self, claim: &Claim<'_>) -> Reason {
        let node = &claim.alloc.node;
        let mut reason = claim_reason(self.view, claim);
        reason.links = Links {
            node: Some(node_of(claim.alloc)),
            job: Some((&claim.alloc.job_key()).into()),
            volume: Some(claim.volume.into()),
            fleet_drain: None,
        };
        let fence = self.unreleased(node).or_else(|| Some(self.reason(self.fences.get(node)?.clone())));
        if let Some(fence) = fence {
            // A fence that is on its way needs nobody, and one that is held up has its own advice.
            reason.text =
                format!("{} is lost, and holds it until its fence is complete", claim.alloc.node_name);
            reason.fix = None;
            reason.because.push(fence);
        }
        reason
    }

    /// Why the node still has claims, if the fencing hook has powered it off.
    pub fn unreleased(&self, node: &str) -> Option<Reason> {
        let why = self.unreleased.get(node).filter(|_| !self.view.is_node_ready(node))?;
        let claim = self.view.claims().find(|claim| claim.alloc.node == node)?;
        let text = format!("it is fenced, but {why}; freeing its claims is tried again");
        let since = system_time(claim.alloc.modify_time);
        let reason = new_reason("node", node, claim.alloc.node_name.clone(), "fence-unreleased", text, since);
        let links = Links { node: Some(node_of(claim.alloc)), ..Links::default() };
        Some(Reason { see: Some(history_command(node)), links, ..reason })
    }

    /// The engine knows a node only by its ID, and a job or a volume by an ID that is derived from its name.
    fn links(&self, links: Links) -> Links {
        let view = self.view;
        let volume_with = |id: &str| view.volumes.keys().find(|volume| volume_id(volume) == id);
        Links {
            node: links.node.map(|node| NodeLink { name: name_of(view, &node.id), id: node.id }),
            job: links.job.and_then(|job| view.groups.get(&job.id)).map(|(job, _)| job.into()),
            volume: links.volume.and_then(|volume| volume_with(&volume.id)).map(Into::into),
            fleet_drain: links.fleet_drain,
        }
    }

    pub fn finding(&self, finding: Finding) -> Finding {
        Finding {
            text: with_names(self.view, &finding.text),
            fix: self.command(finding.fix),
            see: self.command(finding.see),
            links: self.links(finding.links),
            cause: finding.cause.map(|cause| self.reason(cause)),
            ..finding
        }
    }

    /// Keeps only the advice that is one of unmoor's commands on Nomad.
    fn command(&self, advice: Option<String>) -> Option<String> {
        let works_on_nomad = |command: &String| COMMANDS.iter().any(|start| command.starts_with(start));
        advice.filter(works_on_nomad).map(|command| with_names(self.view, &command))
    }

    /// While Nomad is away the engine may be stuck in a commit, so its own reasons are out of date.
    pub fn reasons_of_drain(&self, node: &str, reasons: Vec<Reason>) -> Vec<Reason> {
        let Some(outage) = &self.outage else { return self.reasons(reasons) };
        let name = name_of(self.view, node);
        vec![new_reason("node", node, name, "feed-broken", not_followed(&outage.why), outage.since)]
    }

    pub fn reasons(&self, reasons: Vec<Reason>) -> Vec<Reason> {
        reasons.into_iter().map(|reason| self.reason(reason)).collect()
    }

    pub fn reason(&self, mut reason: Reason) -> Reason {
        if reason.kind == "claim"
            && let Some(claim) = self.view.claims().find(|claim| self.is_about(&reason, claim))
        {
            return self.claim(&claim);
        }
        let alloc = self.view.allocs.get(&reason.id);
        reason.fix = self.command(reason.fix);
        reason.see = self.command(reason.see);
        reason.because = self.reasons(reason.because);
        reason.links = self.links(reason.links);
        match (alloc, self.holds.get(&reason.id)) {
            (Some(alloc), Some(hold)) if reason.code.starts_with("action-") => {
                self.held(&mut reason, alloc, hold)
            }
            (Some(alloc), _) if self.is_silent(&alloc.node) && reason.kind == "alloc" => {
                self.on_silent_node(&mut reason, alloc)
            }
            _ => self.reword(&mut reason, alloc),
        }
        reason.name = with_names(self.view, &reason.name);
        if let Some((job, _)) = self.view.groups.get(&reason.id) {
            reason.id = job.id.to_string();
        }
        reason
    }

    fn is_silent(&self, node: &str) -> bool {
        self.outage.is_none() && self.view.nodes.get(node).is_some_and(seen::Node::is_silent)
    }

    /// The engine never asks for its removal, since its job's `disconnect` block decides.
    fn on_silent_node(&self, reason: &mut Reason, alloc: &seen::Alloc) {
        reason.code = "node-silent".into();
        reason.text = format!("node {} is not connected to Nomad", alloc.node_name);
        reason.next = None;
        reason.see = None;
        reason.fix = (!self.fences.contains_key(&alloc.node)).then(|| fence_command(&alloc.node));
    }

    fn is_about(&self, reason: &Reason, claim: &Claim<'_>) -> bool {
        claim.alloc.id == reason.id && reason.name.ends_with(&volume_id(claim.volume))
    }

    fn held(&self, reason: &mut Reason, alloc: &seen::Alloc, hold: &Hold) {
        match hold.code {
            "no-room" => reason.see = Some("nomad node status".into()),
            "room-unknown" | "cannot-scale" => reason.see = Some(job_status_command(&alloc.job_key())),
            "node-silent" => reason.fix = Some(fence_command(&alloc.node)),
            _ => {}
        }
        reason.code = hold.code.into();
        reason.text = hold.text.clone();
        reason.since = reason.since.min(hold.since);
    }

    fn reword(&self, reason: &mut Reason, alloc: Option<&seen::Alloc>) {
        let is_unfinished_move =
            alloc.is_none() && self.view.handovers.iter().any(|it| it.alloc == reason.id);
        let has_no_job = alloc.is_some_and(|alloc| self.view.job_of(alloc).is_none());
        let is_batch = alloc.and_then(|it| self.view.job_of(it)).is_some_and(|job| job.kind() == Kind::Batch);
        // The engine knows only since when this process has been watching.
        if let Some(alloc) = alloc
            && matches!(&*reason.code, "unhealthy" | "not-yet-healthy" | "stopping")
        {
            reason.since = system_time(alloc.modify_time);
        }
        let (code, text) = match &*reason.code {
            "earlier-tier" if is_batch => {
                (Some("batch-running"), "batch work is left to finish, until the drain's deadline".into())
            }
            "not-synced" | "feed-broken" => {
                (None, not_followed(self.outage.as_ref().map_or("it is being listed", |outage| &outage.why)))
            }
            _ if has_no_job => {
                reason.see = alloc.map(alloc_status_command);
                (None, "its job has been purged, or has an ID that Nomad's API cannot look up".into())
            }
            _ if is_unfinished_move => (
                Some("in-hand"),
                "it has moved, and its group's count is restored once all of it is healthy".into(),
            ),
            "action-due" | "action-unanswered" | "action-accepted" => {
                (Some("in-hand"), "Nomad is being asked".into())
            }
            "awaiting-inspection" | "inspection-unanswered" | "inspection-disagrees" => {
                (Some("in-hand"), "it looks empty, and Nomad has yet to confirm that".into())
            }
            "awaiting-cordon" => (Some("in-hand"), "it is being made ineligible".into()),
            "too-few-listed" => {
                reason.see = self.view.groups.get(&reason.id).map(|(job, _)| job_status_command(job));
                (None, "Nomad has not placed all of its allocations".into())
            }
            "unhealthy" => {
                reason.see = alloc.map(alloc_status_command);
                (None, "its node reports it unhealthy".into())
            }
            "may-not-migrate" => {
                reason.see = alloc.map(|alloc| job_status_command(&alloc.job_key()));
                (None, self.sentence(&reason.text))
            }
            // These quote a hook's own words.
            "gate-closed" | "fence-failed" | "fleet-paused" => (None, with_names(self.view, &reason.text)),
            _ => (None, self.sentence(&reason.text)),
        };
        reason.text = text;
        if let Some(code) = code {
            reason.code = code.into();
        }
    }

    fn sentence(&self, text: &str) -> String {
        in_nomads_terms(self.view, text)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn ids_become_names_in_any_text() {
        let id = "11111111-0000-4000-8000-000000000000";
        let mut view = View::default();
        view.nodes.insert(id.into(), from_value(json!({ "Name": "größe" })).unwrap());
        let text = format!("é{id}, {} and {}", id.replace('1', "2"), &id[..35]);
        assert_eq!(with_names(&view, &text), format!("égröße, 22222222 and {}", &id[..35]));
        assert_eq!(
            with_names(&view, &format!("{id}.{id}: `unmoor fence {id}`")),
            "größe: `unmoor fence 11111111`"
        );
    }
}
