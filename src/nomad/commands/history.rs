//! Who drained, fenced or forced what.

use unmoor_state::attached::group_key;

use super::{Call, wording::history_entry};
use crate::server::{ApiResult, HistoryFilter, json};

pub async fn list(call: Call) -> ApiResult {
    let mut filter = HistoryFilter::from_query(&call.query)?;
    if let Some(job) = filter.jobs.first().cloned() {
        // To the engine, each of the job's groups is a job.
        call.cluster().read(|view| {
            let groups = view.groups.iter().filter(|(_, (owner, _))| *owner == job);
            filter.jobs.extend(groups.map(|(id, _)| group_key(&id.as_str().into())));
        });
    }
    let running = call.attachment.reader().await?;
    let mut history = running.engine.inspect(|_, state| filter.apply(state, |_| true))?;
    call.cluster().read(|view| {
        history.entries = history.entries.drain(..).map(|entry| history_entry(view, entry)).collect();
    });
    json(history, 1)
}
