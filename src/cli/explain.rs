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
use crate::{api::Reason, client::ClientError, text::clipped};

#[derive(Args)]
pub struct ExplainArgs {
    /// What to explain
    kind: Kind,
    /// An ID, the start of one, or a name, such as worker-3 or 'web.app[0]'
    id: String,
    /// The namespace of the volume, the job or the allocation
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

/// A reason's lines, and below them those of its causes, further in.
pub(super) fn tree(reason: &Reason, depth: usize, lines: &mut Vec<String>) {
    let indent = "  ".repeat(depth + 1);
    let (title, link) = (with_id(&reason.name, &reason.id), if depth == 0 { "" } else { "because of " });
    // Where the text ends with that of its cause, the next line has that.
    let own =
        reason.because.first().and_then(|cause| reason.text.strip_suffix(&cause.text)?.strip_suffix(": "));
    lines.push(format!("{indent}{link}{title}, for {}: {}", age(reason.since), own.unwrap_or(&reason.text)));
    if let Some(next) =
        reason.next.as_ref().filter(|_| reason.because.iter().all(|cause| cause.next != reason.next))
    {
        let left = span(next.at.duration_since(SystemTime::now()).unwrap_or_default());
        lines.push(format!("{indent}  next: {} in {left}", next.what));
    }
    lines.extend(reason.fix.as_ref().map(|fix| format!("{indent}  fix: {fix}")));
    lines.extend(reason.see.as_ref().map(|see| format!("{indent}  see: {see}")));
    reason.because.iter().for_each(|cause| tree(cause, depth + 1, lines));
}

pub async fn run(args: ExplainArgs) -> anyhow::Result<()> {
    let kind = match args.kind {
        Kind::Node => "node",
        Kind::Volume => "volume",
        Kind::Alloc => "alloc",
        Kind::Job => "job",
    };
    let client = args.connection.client()?;
    let request = client.request(Method::GET, &["unmoor", "explain", kind, &args.id]);
    let (reply, _) = client.send::<Value>(request.query(&[("namespace", &args.namespace)])).await?;
    let waits = Vec::<Reason>::deserialize(&reply["Waits"])
        .map_err(|error| ClientError::Garbled(error.to_string()))?;
    args.connection.show(&reply, |reply| {
        let mut lines = vec![format!("{kind} {}: {}", titled(reply), text(&reply["Summary"]))];
        waits.iter().for_each(|reason| tree(reason, 0, &mut lines));
        lines.extend(waits.is_empty().then(|| "  Nothing is waiting.".into()));
        lines.extend(list(&reply["Events"]).iter().map(|event| {
            let [at, message, by, reason] =
                ["Timestamp", "Message", "By", "Reason"].map(|key| text(&event[key]));
            format!("  {}Z {message}, by {by}: {reason}", clipped(at, 19))
        }));
        lines
    });
    Ok(())
}
