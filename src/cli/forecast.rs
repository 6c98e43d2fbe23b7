//! A forecast in words.

use super::output::{count, span, table};
use crate::api::{Forecast, Move, Outcome};

/// `--json` has them all.
const MOST_ROWS: usize = 200;

fn is_bad(it: &Move) -> bool {
    matches!(it.outcome, Outcome::Killed | Outcome::Stuck)
}

/// Whether the drain would end with nothing killed.
pub fn is_clean(forecast: &Forecast) -> bool {
    forecast.takes.is_some() && !forecast.moves.iter().any(is_bad)
}

pub fn summary(forecast: &Forecast) -> String {
    let number = |outcome| forecast.moves.iter().filter(|it| it.outcome == outcome).count();
    let mut parts = vec![format!(
        "{} in {}",
        count(number(Outcome::Moved), "move"),
        count(forecast.waves as usize, "wave")
    )];
    for (outcome, word) in
        [(Outcome::Stopped, "stopped with the node"), (Outcome::Killed, "killed"), (Outcome::Stuck, "stuck")]
    {
        parts.extend((number(outcome) > 0).then(|| format!("{} {word}", number(outcome))));
    }
    let end = match forecast.takes {
        _ if forecast.is_cut_short => "That is only its beginning; the drain is too large to rehearse".into(),
        Some(time) => format!("It would take about {}", span(time)),
        None => "It would never be complete".into(),
    };
    format!("Draining {}: {}. {end}.", count(forecast.nodes.len(), "node"), parts.join(", "))
}

fn row(it: &Move) -> [String; 5] {
    let what = match it.outcome {
        Outcome::Moved => format!("moves in wave {}", it.wave.unwrap_or(1)),
        Outcome::Stopped => "stops".into(),
        Outcome::Killed => "KILLED".into(),
        Outcome::Stuck => "STUCK".into(),
    };
    let outage = if it.is_outage { ", with an outage" } else { "" };
    let why = it.reason.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
    let name = if matches!(&*it.namespace, "default" | "") {
        it.name.clone()
    } else {
        format!("{}/{}", it.namespace, it.name)
    };
    let after = if it.outcome == Outcome::Stuck { "never".into() } else { span(it.after) };
    [after, name, it.from.clone(), it.to.clone().unwrap_or("-".into()), format!("{what}{outage}{why}")]
}

/// Of a long one, what would go wrong is shown first.
pub fn lines(forecast: &Forecast) -> Vec<String> {
    let mut moves: Vec<&Move> = forecast.moves.iter().collect();
    let more = moves.len().saturating_sub(MOST_ROWS);
    moves.sort_by_key(|it| more > 0 && !is_bad(it));
    let header = (!moves.is_empty()).then(|| ["After", "Copy", "From", "To", "Outcome"].map(String::from));
    let mut lines = table(header.into_iter().chain(moves.into_iter().take(MOST_ROWS).map(row)));
    lines.extend((more > 0).then(|| format!("{more} more are left out; --json has them all.")));
    lines.push(summary(forecast));
    lines
}
