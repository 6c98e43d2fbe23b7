//! Who drained, fenced or forced what.

use super::{Call, wording::history_entry};
use crate::server::{ApiResult, HistoryFilter, json};

pub async fn list(call: Call) -> ApiResult {
    let filter = HistoryFilter::from_query(&call.query)?;
    let running = call.attachment.reader().await?;
    let mut history = running.engine.inspect(|_, state| filter.apply(state, |_| true))?;
    call.cluster().read(|view| {
        history.entries = history.entries.drain(..).map(|entry| history_entry(view, entry)).collect();
    });
    json(history, 1)
}
