//! Calls about what has been done, and by whom.

use unmoor_state::model::AuditInfo;

use super::Engine;
use crate::api::{Error, HistoryEntry, HookRun};

impl Engine {
    /// Who drained, fenced or forced what, oldest first. The last 10,000 entries are kept, or 1,000 in attached mode.
    pub fn history(&self) -> Result<Vec<HistoryEntry>, Error> {
        let state = self.state()?;
        Ok(state.history().map(|entry| HistoryEntry::of(&state, entry)).collect())
    }

    /// The latest run of each node's step, fence and closed gate, with its output. Newest first, and at most 256.
    pub fn hook_runs(&self) -> Result<Vec<HookRun>, Error> {
        Ok(HookRun::all(&*self.state()?, |_| true))
    }

    /// A handle whose calls go into the history under that name and reason, in place of "the host".
    #[must_use]
    pub fn acting_as(&self, who: &str, reason: &str) -> Self {
        Self { audit: Some(AuditInfo { by: who.into(), reason: reason.into() }.into()), ..self.clone() }
    }

    /// A call's own `reason` comes before the handle's.
    pub(super) fn audit(&self, reason: &str) -> AuditInfo {
        let mut audit = match &self.audit {
            Some(audit) => AuditInfo::clone(audit),
            None => AuditInfo { by: "the host".into(), reason: String::new() },
        };
        if !reason.is_empty() {
            audit.reason = reason.into();
        }
        audit
    }
}
