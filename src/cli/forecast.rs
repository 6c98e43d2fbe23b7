//! A forecast in words.

use std::collections::BTreeSet;

use super::output::{count, span, table, time};
use crate::api::{Forecast, Move, NodeStart, Outcome};

/// `--json` has them all.
const MAX_ROWS: usize = 200;

fn is_bad(entry: &Move) -> bool {
    matches!(entry.outcome, Outcome::Killed | Outcome::Stuck)
}

/// Whether the drain would end with nothing killed.
pub fn is_clean(forecast: &Forecast) -> bool {
    forecast.takes.is_some() && !forecast.moves.iter().any(is_bad)
}

pub fn summary(forecast: &Forecast) -> String {
    let number = |outcome| forecast.moves.iter().filter(|entry| entry.outcome == outcome).count();
    let mut parts = vec![format!(
        "{} in {}",
        count(number(Outcome::Moved), "move"),
        count(forecast.waves as usize, "wave")
    )];
    for (outcome, label) in
        [(Outcome::Stopped, "stopped with the node"), (Outcome::Killed, "killed"), (Outcome::Stuck, "stuck")]
    {
        if number(outcome) > 0 {
            parts.push(format!("{} {label}", number(outcome)));
        }
    }
    let end = match forecast.takes {
        _ if forecast.is_cut_short => {
            "The drain is too large to forecast in full; this is only its start".into()
        }
        Some(time) => format!("It would take about {}", span(time)),
        None => "It would never be complete".into(),
    };
    format!("Draining {}: {}. {end}.", count(forecast.nodes.len(), "node"), parts.join(", "))
}

fn row(entry: &Move) -> [String; 5] {
    let what = match entry.outcome {
        Outcome::Moved => format!("moves in wave {}", entry.wave.unwrap_or(1)),
        Outcome::Stopped => "stops".into(),
        Outcome::Killed => "KILLED".into(),
        Outcome::Stuck => "STUCK".into(),
    };
    let outage = if entry.is_outage { ", with an outage" } else { "" };
    let why = entry.reason.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
    let name = if matches!(&*entry.namespace, "default" | "") {
        entry.name.clone()
    } else {
        format!("{}/{}", entry.namespace, entry.name)
    };
    let after = if entry.outcome == Outcome::Stuck { "never".into() } else { span(entry.after) };
    [after, name, entry.from.clone(), entry.to.clone().unwrap_or("-".into()), format!("{what}{outage}{why}")]
}

/// If the table is cut short, stuck and killed allocations come first.
pub fn lines(forecast: &Forecast) -> Vec<String> {
    let mut moves: Vec<&Move> = forecast.moves.iter().collect();
    let more = moves.len().saturating_sub(MAX_ROWS);
    if more > 0 {
        moves.sort_by_key(|entry| (!is_bad(entry), !entry.is_outage));
    }
    let mut rows = Vec::new();
    if !moves.is_empty() {
        rows.push(["After", "Allocation", "From", "To", "Outcome"].map(String::from));
    }
    rows.extend(moves.into_iter().take(MAX_ROWS).map(row));
    let mut lines = table(rows);
    if more > 0 {
        lines.push(format!("{more} more are not shown; use --json to see all."));
    }
    lines.extend(schedule(forecast));
    lines.extend(outages(forecast));
    lines.push(summary(forecast));
    if forecast.windows > 0 {
        lines.push(format!("It needs {} of its window.", count(forecast.windows as usize, "opening")));
    }
    if !forecast.step_time.is_zero() {
        let step_time = span(forecast.step_time);
        lines.push(format!("This assumes open gates, and {step_time} from each step's start until its node is back (--step-time)."));
    }
    lines
}

/// A row for each run of nodes in one failure domain and one opening of the window.
fn schedule(forecast: &Forecast) -> Vec<String> {
    const NAMED_NODES: usize = 5;
    if forecast.starts.iter().all(|start| start.domain.is_none() && start.window.is_none()) {
        return Vec::new();
    }
    let row = |starts: &[NodeStart]| {
        let mut names: Vec<&str> = starts.iter().take(NAMED_NODES).map(|start| &*start.node).collect();
        let more = format!("and {} more", starts.len().saturating_sub(NAMED_NODES));
        if starts.len() > NAMED_NODES {
            names.push(&more);
        }
        let first = &starts[0];
        let window = first.window.map_or("-".into(), |number| number.to_string());
        [time(first.at), window, first.domain.clone().unwrap_or("-".into()), names.join(", ")]
    };
    let runs =
        forecast.starts.chunk_by(|one, other| one.domain == other.domain && one.window == other.window);
    let header = ["Begins", "Window", "Domain", "Nodes"].map(String::from);
    let rows = table([header].into_iter().chain(runs.take(MAX_ROWS).map(row)));
    [vec![String::new()], rows, vec![String::new()]].concat()
}

fn outages(forecast: &Forecast) -> Option<String> {
    let jobs: BTreeSet<&str> =
        forecast.moves.iter().filter(|entry| entry.is_outage).map(|entry| &*entry.job).collect();
    let named: Vec<&str> = jobs.into_iter().filter(|job| !job.is_empty()).take(MAX_ROWS).collect();
    (!named.is_empty()).then(|| format!("These would have an outage: {}.", named.join(", ")))
}
