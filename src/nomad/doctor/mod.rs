//! Finds what is stuck in a Nomad cluster, or in one of ours, by GET requests alone. Only `repairs` changes anything.
//!
//! Our server gives its planners' reasons itself. A Nomad cluster is read into a state, and the same planners run here.

mod claims;
mod drains;
mod plugins;
mod reader;
mod repairs;
mod survey;
#[cfg(test)]
mod tests;

use std::time::Duration;

use reader::Reader;
pub use repairs::Repair;
use serde::Serialize;
use survey::Survey;
use unmoor_actors::{Clock, SystemClock};
use unmoor_state::model::{ClockOffset, Timestamp};

use crate::{
    api::{Drain, Forecast},
    client::{Client, ClientError},
    wire::finding::{Finding, Overview, Severity},
};

/// What `nomad node drain` gives a drain unless told otherwise.
const DEFAULT_DEADLINE: Duration = Duration::from_secs(3600);

#[derive(Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Diagnosis {
    /// `nomad` or `unmoor`.
    pub server: &'static str,
    /// Worst first.
    #[serde(rename = "Troubles")]
    pub findings: Vec<Finding>,
    /// What the token could not read.
    pub unseen: Vec<String>,
    /// Of draining the nodes that were asked about.
    pub forecast: Option<Forecast>,
    /// What `--fix` would do.
    #[serde(skip)]
    pub repairs: Vec<Repair>,
}

/// Something that ends by itself is stuck only once it has gone on for longer than `timeout`.
fn severity_by_age(since: Timestamp, timeout: Duration, now: Timestamp) -> Severity {
    if now.since(since) > timeout { Severity::Stuck } else { Severity::Busy }
}

/// A collection frees the claims of every lost node, so it is no fix while one of those is not fenced.
fn withhold_unsafe_collection(findings: &mut [Finding]) {
    if !findings.iter().any(|finding| finding.code.starts_with("claim-node-")) {
        return;
    }
    for finding in findings.iter_mut().filter(|finding| finding.fix.as_deref() == Some("nomad system gc")) {
        finding.fix = None;
        finding.text +=
            "; deal with the claims of lost nodes first, since `nomad system gc` frees them with no fence";
    }
}

fn of_nomad(
    survey: &Survey,
    drain: Option<&Drain>,
    now: Timestamp,
) -> Result<(Vec<Finding>, Option<Forecast>), crate::api::Error> {
    let state = survey.state(now);
    let claims = claims::stale(survey, now);
    let mut findings = drains::open(survey, &state, &claims, now);
    findings.extend(claims.into_iter().map(|(_, finding)| finding));
    findings.extend(plugins::miscounted(survey));
    findings.extend(claims::unfenced_writers(survey));
    findings.extend(repairs::leftovers(survey));
    withhold_unsafe_collection(&mut findings);
    let forecast = match drain {
        Some(drain) if survey.nodes.is_some() => Some(drains::forecast(&state, drain, now)?),
        _ => None,
    };
    Ok((findings, forecast))
}

/// With `nodes`, it also says what draining those would break.
pub async fn examine(client: &Client, nodes: &[String]) -> anyhow::Result<Diagnosis> {
    let client = &client.for_nomad();
    let reader = Reader::new(client);
    let drain = Drain { deadline: Some(DEFAULT_DEADLINE), ..Drain::nodes(nodes) };
    let drain = if nodes.is_empty() { None } else { Some(&drain) };
    let visibility = reader.probe_token().await?;
    let mut repairs = Vec::new();
    let (server, (mut findings, forecast)) = match client.get::<Overview>(&["unmoor", "status"]).await {
        Err(error) if error.status().is_some_and(|status| status == 404) => {
            let survey = Survey::take(&reader, nodes, visibility).await?;
            let now = ClockOffset::ZERO.timestamp(SystemClock.time_of_day());
            repairs = repairs::needed(&survey, now);
            ("nomad", of_nomad(&survey, drain, now)?)
        }
        overview => ("unmoor", of_unmoor(&reader, overview, drain).await?),
    };
    findings.extend(forecast.iter().flat_map(drains::predicted_problems));
    Finding::sort(&mut findings);
    Ok(Diagnosis { server, findings, unseen: reader.unseen(), forecast, repairs })
}

async fn of_unmoor(
    reader: &Reader<'_>,
    overview: Result<Overview, ClientError>,
    drain: Option<&Drain>,
) -> Result<(Vec<Finding>, Option<Forecast>), ClientError> {
    let Some(overview) = reader.permitted("the nodes, and so the drains and claims", overview)? else {
        return Ok(Default::default());
    };
    let mut findings = overview.findings;
    if overview.more_findings > 0 {
        findings.push(Finding::new(
            Severity::Busy,
            "more",
            format!("{} less severe findings are not shown", overview.more_findings),
        ));
    }
    findings.extend(plugins::miscounted(&Survey::of_our_plugins(reader).await?));
    let forecast = match drain {
        Some(drain) => Some(reader.client.forecast(drain).await?),
        None => None,
    };
    Ok((findings, forecast))
}
