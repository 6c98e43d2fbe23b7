//! The parameters in a request's URL.

use std::{collections::BTreeMap, ops::RangeInclusive, str::FromStr, time::Duration};

use axum::{extract::Query, http::Uri};
use unmoor_state::model::{DEFAULT_NAMESPACE, JobKey, VolumeKey, ids_starting_with};
use uuid::Uuid;

use crate::{api::Error, text::clipped};

pub(super) const MAX_WAIT: Duration = Duration::from_secs(300);
/// Every route takes these.
const COMMON_PARAMS: [&str; 5] = ["namespace", "region", "index", "wait", "stale"];

#[derive(Clone)]
pub struct QueryParams {
    uri: Uri,
    /// The last value of each parameter.
    values: BTreeMap<String, String>,
}

/// Takes every spelling that Nomad takes.
fn parse_bool(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

fn invalid_value(name: &str, expected: &str, text: &str) -> Error {
    Error::invalid(format!("`{name}` must be {expected}, not {:?}", clipped(text, 64)))
}

impl QueryParams {
    pub fn parse(uri: &Uri) -> Result<Self, Error> {
        let Query(values) = Query::try_from_uri(uri).map_err(|error| Error::invalid(error.body_text()))?;
        Ok(Self { uri: uri.clone(), values })
    }

    pub fn path(&self) -> &str {
        self.uri.path()
    }

    /// A parameter, unless it is missing or empty.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str).filter(|text| !text.is_empty())
    }

    /// Every value of a parameter that may be repeated.
    pub fn texts(&self, name: &str) -> Vec<String> {
        let Ok(Query(pairs)) = Query::<Vec<(String, String)>>::try_from_uri(&self.uri) else {
            return Vec::new();
        };
        pairs.into_iter().filter(|(key, _)| key == name).map(|(_, value)| value).collect()
    }

    pub fn parsed<T: FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>, Error> {
        let Some(text) = self.text(name) else { return Ok(None) };
        text.parse().map(Some).map_err(|_| invalid_value(name, expected, text))
    }

    /// A boolean that defaults to false.
    pub fn flag(&self, name: &str) -> Result<bool, Error> {
        Ok(self.optional_flag(name)?.unwrap_or(false))
    }

    pub fn optional_flag(&self, name: &str) -> Result<Option<bool>, Error> {
        let Some(text) = self.text(name) else { return Ok(None) };
        parse_bool(text).map(Some).ok_or_else(|| invalid_value(name, "true or false", text))
    }

    /// Refuses any other parameter, for a route where a misspelled one would do harm.
    pub fn allow_only(&self, known: &[&str]) -> Result<(), Error> {
        for name in self.values.keys().map(String::as_str) {
            if known.contains(&name) || COMMON_PARAMS.contains(&name) {
                continue;
            }
            return Err(Error::invalid(format!(
                "{:?} is not a parameter here; these are: {}",
                clipped(name, 64),
                known.join(", ")
            )));
        }
        Ok(())
    }

    pub fn check_region(&self) -> Result<(), Error> {
        match self.text("region") {
            None | Some("global") => Ok(()),
            Some(other) => Err(Error::invalid(format!(
                "Region {:?} does not exist; the only one is \"global\"",
                clipped(other, 128)
            ))),
        }
    }

    /// A bare `?stale` counts as true.
    pub fn asks_for_stale(&self) -> bool {
        let Some(value) = self.values.get("stale") else { return false };
        value.is_empty() || parse_bool(value) == Some(true)
    }

    /// How long a blocking query may wait, if the request says.
    pub fn wait(&self) -> Result<Option<Duration>, Error> {
        let wait = self.parsed::<humantime::Duration>("wait", "a duration such as 30s")?.map(Duration::from);
        Ok(wait.filter(|wait| !wait.is_zero()).map(|wait| wait.min(MAX_WAIT)))
    }

    pub fn prefix(&self) -> &str {
        self.text("prefix").unwrap_or_default()
    }

    /// The IDs that start with `prefix`.
    pub fn id_range<Id: From<Uuid>>(&self) -> Option<RangeInclusive<Id>> {
        ids_starting_with(self.prefix())
    }

    pub fn namespace(&self) -> &str {
        self.text("namespace").unwrap_or(DEFAULT_NAMESPACE)
    }

    pub fn is_for_all_namespaces(&self) -> bool {
        self.namespace() == "*"
    }

    pub fn covers_namespace(&self, namespace: &str) -> bool {
        self.is_for_all_namespaces() || self.namespace() == namespace
    }

    /// The namespace at which a listing in the order of keys begins.
    pub fn first_namespace(&self) -> &str {
        if self.is_for_all_namespaces() { "" } else { self.namespace() }
    }

    pub fn job_key(&self, id: &str) -> JobKey {
        JobKey::new(self.namespace(), id)
    }

    pub fn volume_key(&self, id: &str) -> VolumeKey {
        VolumeKey::new(self.namespace(), id)
    }
}
