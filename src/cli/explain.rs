//! `unmoor explain`.

use std::time::SystemTime;

use clap::{Args, ValueEnum};
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

use super::{
    connection::{Connection, list, text, titled, with_id},
    output::{age, span},
};
use crate::{
    api::Reason,
    client::{Client, ClientError},
    text::clipped,
};

#[derive(Args)]
pub struct ExplainArgs {
    /// The type of object
    kind: Kind,
    /// An ID, ID prefix or name, such as worker-3 or 'web.app[0]'
    id: String,
    /// Namespace of the volume, job or allocation
    #[arg(long, env = "NOMAD_NAMESPACE", default_value = "default")]
    namespace: String,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Node,
    Volume,
    Alloc,
    Job,
}

/// Appends a reason, then its causes, each indented one level further.
pub(super) fn tree(reason: &Reason, depth: usize, lines: &mut Vec<String>) {
    let indent = "  ".repeat(depth + 1);
    let title = with_id(&reason.name, &reason.id);
    let prefix = if depth == 0 { "" } else { "because of " };
    lines.push(format!("{indent}{prefix}{title}, for {}: {}", age(reason.since), own_text(reason)));
    let cause_shows_next = reason.because.iter().any(|cause| cause.next == reason.next);
    if let Some(next) = &reason.next
        && !cause_shows_next
    {
        let left = span(next.at.duration_since(SystemTime::now()).unwrap_or_default());
        lines.push(format!("{indent}  next: {} in {left}", next.what));
    }
    if let Some(fix) = &reason.fix {
        lines.push(format!("{indent}  fix: {fix}"));
    }
    if let Some(see) = &reason.see {
        lines.push(format!("{indent}  see: {see}"));
    }
    for cause in &reason.because {
        tree(cause, depth + 1, lines);
    }
}

/// The reason's text without the text of its first cause, which the next line shows.
fn own_text(reason: &Reason) -> &str {
    let Some(cause) = reason.because.first() else { return &reason.text };
    let start = reason.text.strip_suffix(&cause.text).and_then(|start| start.strip_suffix(": "));
    start.unwrap_or(&reason.text)
}

pub async fn run(args: ExplainArgs) -> anyhow::Result<()> {
    let kind = match args.kind {
        Kind::Node => "node",
        Kind::Volume => "volume",
        Kind::Alloc => "alloc",
        Kind::Job => "job",
    };
    let ask = async |client: &Client| {
        let request = client.request(Method::GET, &["unmoor", "explain", kind, &args.id]);
        Ok(client.send::<Value>(request.query(&[("namespace", &args.namespace)])).await?.0)
    };
    let reply = args.connection.with_client(ask).await?;
    let waits = Vec::<Reason>::deserialize(&reply["Waits"])
        .map_err(|error| ClientError::InvalidReply(error.to_string()))?;
    args.connection.show(&reply, |reply| {
        let mut lines = vec![format!("{kind} {}: {}", titled(reply), text(&reply["Summary"]))];
        for reason in &waits {
            tree(reason, 0, &mut lines);
        }
        if waits.is_empty() {
            lines.push("  Nothing is waiting.".into());
        }
        lines.extend(list(&reply["Events"]).iter().map(|event| {
            let [at, message, by, reason] =
                ["Timestamp", "Message", "By", "Reason"].map(|key| text(&event[key]));
            format!("  {}Z {message}, by {by}: {reason}", clipped(at, 19))
        }));
        lines
    });
    Ok(())
}
