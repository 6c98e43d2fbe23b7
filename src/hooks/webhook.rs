//! Posts entries of the history as JSON, with a `text` that Slack and receivers like it show as it is.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use reqwest::{Url, redirect::Policy};
use serde_json::{Value, json};
use unmoor_actors::{EngineContext, Notifier, PendingNotification};
use unmoor_state::{
    maintenance::WebhookUrl,
    model::{self, AuditInfo, HistoryEvent},
};

use super::input::read_secret;
use crate::{
    api::{HistoryEntry, Reader, Reason},
    text::{one_line, root_cause},
    tls::ClientTls,
};

const TIMEOUT: Duration = Duration::from_secs(10);

/// Puts an attached scheduler's own names into an entry.
pub type Reword = Arc<dyn Fn(HistoryEntry) -> HistoryEntry + Send + Sync>;

pub(super) struct Webhook {
    /// The context holds this.
    context: Weak<EngineContext>,
    reword: Reword,
}

impl Webhook {
    pub fn new(context: &Arc<EngineContext>, reword: Reword) -> Self {
        Self { context: Arc::downgrade(context), reword }
    }

    fn message(&self, entries: &[Arc<model::HistoryEntry>]) -> Option<Value> {
        let context = self.context.upgrade()?;
        let state = context.store.snapshot();
        let entries: Vec<HistoryEntry> =
            entries.iter().map(|entry| (self.reword)(with_its_cause(&context, entry))).collect();
        let lines: Vec<String> = entries.iter().map(line).collect();
        Some(json!({ "text": lines.join("\n"), "ClusterID": state.cluster_id(), "Entries": entries }))
    }
}

impl Notifier for Webhook {
    fn send(&self, url: &WebhookUrl, entries: &[Arc<model::HistoryEntry>]) -> PendingNotification {
        let message = self.message(entries);
        let url = url.clone();
        Box::pin(async move {
            let message = message.ok_or("the engine has stopped")?;
            // Both read files, and this thread runs actors.
            let prepare = tokio::task::spawn_blocking(move || read_url(&url).and_then(with_client));
            let (url, client) = prepare.await.map_err(|error| error.to_string())??;
            let reply = client.post(url).json(&message).send().await;
            let status = reply.map_err(|error| root_cause(&error.without_url()))?.status();
            if status.is_success() { Ok(()) } else { Err(format!("it answered {status}")) }
        })
    }
}

pub(super) fn read_url(url: &WebhookUrl) -> Result<Url, String> {
    let text = match url {
        WebhookUrl::Given(text) => text.0.clone(),
        WebhookUrl::File(path) => read_secret(path)?,
    };
    let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| "its URL must be a whole one that starts with https:// or http://".into())
}

fn with_client(url: Url) -> Result<(Url, reqwest::Client), String> {
    let builder = reqwest::Client::builder().redirect(Policy::none()).timeout(TIMEOUT);
    let (builder, tls) = if url.scheme() == "https" {
        (builder, ClientTls::default().build())
    } else {
        // A proxy would see all of the URL.
        (builder.no_proxy(), ClientTls::trusting_nobody())
    };
    let client = builder.tls_backend_preconfigured(tls.map_err(|error| error.to_string())?).build();
    Ok((url, client.map_err(|error| root_cause(&error))?))
}

/// What is stuck is told with what its first node waits for now.
fn with_its_cause(context: &EngineContext, entry: &model::HistoryEntry) -> HistoryEntry {
    let state = context.store.snapshot();
    let mut shown = HistoryEntry::of(&state, entry);
    if let (HistoryEvent::Stuck(_), Some(node)) = (&entry.event, entry.nodes.first()) {
        let reasons =
            Reason::all(&state, &Reason::node_chains(context, &state, node.id), Reader::operator(&|_| true));
        if let Some(root) = Reason::root_of(&reasons) {
            shown.text += &format!("; {}: {}", root.name, root.text);
        }
    }
    shown
}

fn line(entry: &HistoryEntry) -> String {
    let mut line = format!("unmoor: {}", entry.text);
    if entry.by != AuditInfo::ENGINE {
        line += &format!(" (by {})", entry.by);
    }
    if !entry.reason.is_empty() {
        line += &format!(". Reason: {}", entry.reason);
    }
    as_plain_text(&line)
}

/// So that no name can mention a channel or make a link with a text of its own.
fn as_plain_text(line: &str) -> String {
    one_line(line)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('@', "@\u{200b}")
        .replace("](", "]\u{200b}(")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_text_in_a_chat() {
        assert_eq!(
            as_plain_text("<!channel> &\n@all [a](b)"),
            "&lt;!channel&gt; &amp;\\n@\u{200b}all [a]\u{200b}(b)"
        );
    }
}
