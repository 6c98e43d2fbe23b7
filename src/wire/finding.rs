//! One line of `unmoor status` or `unmoor doctor`.

use std::{collections::BTreeMap, time::SystemTime};

use serde::{Deserialize, Serialize};

use crate::api::{
    DrainState, NodeDrain, Reason,
    links::{Links, NamespacedLink, NodeLink},
};

/// The reply of `/v1/unmoor/status`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Overview {
    /// How many are in each state.
    pub nodes: BTreeMap<String, usize>,
    pub jobs: usize,
    /// Worst first.
    #[serde(rename = "Troubles")]
    pub findings: Vec<Finding>,
    /// How many were left out.
    #[serde(rename = "MoreTroubles")]
    pub more_findings: usize,
    /// The first few of the nodes that are draining.
    #[serde(default)]
    pub drains: Vec<NodeDrain>,
}

impl Overview {
    const MAX_FINDINGS: usize = 1000;
    const MAX_DRAINS: usize = 50;

    pub fn new(
        nodes: BTreeMap<String, usize>,
        jobs: usize,
        mut findings: Vec<Finding>,
        mut drains: Vec<NodeDrain>,
    ) -> Self {
        Finding::sort(&mut findings);
        let more_findings = findings.len().saturating_sub(Self::MAX_FINDINGS);
        findings.truncate(Self::MAX_FINDINGS);
        drains.retain(|drain| drain.state == DrainState::Draining);
        drains.sort_by(|a, b| (a.started_at, &a.name).cmp(&(b.started_at, &b.name)));
        drains.truncate(Self::MAX_DRAINS);
        Self { nodes, jobs, findings, more_findings, drains }
    }
}

/// Worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// A service is down, or the server is not doing its work.
    Critical,
    /// It is unlikely to end unless someone acts.
    Stuck,
    /// Nothing waits, but something puts a promise at risk.
    Warning,
    Busy,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Finding {
    pub severity: Severity,
    /// A stable name for scripts.
    pub code: String,
    pub text: String,
    #[serde(with = "humantime_serde")]
    pub since: Option<SystemTime>,
    /// A command that ends it.
    pub fix: Option<String>,
    /// A command that shows what to fix.
    #[serde(default)]
    pub see: Option<String>,
    /// The wait that its text ends with.
    pub cause: Option<Reason>,
    #[serde(flatten)]
    pub links: Links,
}

impl Finding {
    pub fn new(severity: Severity, code: &str, text: String) -> Self {
        let links = Links::default();
        Self { severity, code: code.into(), text, since: None, fix: None, see: None, cause: None, links }
    }

    pub fn about_node(mut self, node: NodeLink) -> Self {
        self.links.node = Some(node);
        self
    }

    pub fn about_job(mut self, job: impl Into<NamespacedLink>) -> Self {
        self.links.job = Some(job.into());
        self
    }

    pub fn about_fleet_drain(mut self, id: impl ToString) -> Self {
        self.links.fleet_drain = Some(id.to_string());
        self
    }

    pub fn fixed_by(self, command: String) -> Self {
        Self { fix: Some(command), ..self }
    }

    pub fn shown_by(self, command: String) -> Self {
        Self { see: Some(command), ..self }
    }

    /// Something that waits for `root`. It is stuck if it takes an operator to end that.
    pub fn waiting(code: &str, what: &str, root: &Reason) -> Self {
        let is_stuck = root.has_advice() && !matches!(&*root.code, "batch-running" | "reschedule-delay");
        Self {
            severity: if is_stuck { Severity::Stuck } else { Severity::Busy },
            code: code.into(),
            text: format!("{what}{}: {}", root.name, root.text),
            since: Some(root.since),
            fix: if is_stuck { root.fix.clone() } else { None },
            see: root.see.clone(),
            cause: Some(root.clone()),
            links: root.links.clone(),
        }
    }

    /// Worst first, and of those that are as bad, the oldest.
    pub fn sort(findings: &mut [Self]) {
        findings.sort_by_key(|finding| (finding.severity, finding.since));
    }
}
