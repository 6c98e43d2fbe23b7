//! What a Nomad token may do.
//!
//! Nomad silently leaves out of a listing what a token may not read, and checks some rights only in the middle of a
//! change. So the token's policies are read before anything else.

use std::collections::BTreeSet;

use reqwest::StatusCode;
use unmoor_state::model::{ANONYMOUS, Area, DEFAULT_NAMESPACE, Grants, Level, limits};
use uuid::Uuid;

use super::{api::Nomad, seen};
use crate::{
    api::{Error, ErrorKind},
    client::ClientError,
    text::flattened,
};

/// What it takes to follow the cluster, in every namespace.
const TO_READ: [&str; 4] = ["list-jobs", "read-job", "csi-list-volume", "csi-read-volume"];

/// Any one of them lets a token plan a job.
pub const TO_PLAN: &[&str] = &["submit-job", "plan-job"];

#[derive(Clone, Debug)]
pub enum Rights {
    /// Access control is off.
    Unchecked,
    Management,
    Granted(Grants),
}

/// Whoever holds a token.
#[derive(Clone, Debug)]
pub struct Caller {
    pub rights: Rights,
    /// The token's accessor and name, unless Nomad checks none or none was given.
    token: Option<String>,
}

impl Caller {
    pub async fn of(nomad: &Nomad) -> Result<Self, Error> {
        let token = match nomad.find::<seen::Token>(DEFAULT_NAMESPACE, &["acl", "token", "self"]).await {
            Ok(token) => token.unwrap_or_default(),
            Err(ClientError::Refused { text, .. }) if text.contains("ACL support disabled") => {
                return Ok(Self { rights: Rights::Unchecked, token: None });
            }
            Err(error) if is_unknown_token(&error) => {
                return Err(denied("Nomad does not accept the token; set NOMAD_TOKEN to a valid one"));
            }
            Err(error) => return Err(error.into()),
        };
        // Nomad's stand-ins for no token have a word as their accessor.
        let is_real = Uuid::try_parse(&token.accessor).is_ok();
        let name = format!("token {} ({})", token.accessor, flattened(&token.name, limits::NAME_BYTES));
        Ok(Self { rights: Rights::of(nomad, &token).await?, token: is_real.then_some(name) })
    }

    /// For the history. `claimed` is the user that the request says it is from.
    pub fn name(&self, claimed: Option<&str>) -> String {
        match (&self.token, claimed) {
            (Some(token), _) => token.clone(),
            (None, Some(user)) => format!("{} (unverified)", flattened(user, limits::NAME_BYTES)),
            (None, None) => "anonymous".into(),
        }
    }
}

impl Rights {
    async fn of(nomad: &Nomad, token: &seen::Token) -> Result<Self, Error> {
        if token.kind == "management" {
            return Ok(Self::Management);
        }
        if token.sees_everything() {
            return Ok(Self::Unchecked);
        }
        let mut grants = Grants::default();
        for name in policy_names(nomad, token).await? {
            let policy = nomad.find::<seen::Policy>(DEFAULT_NAMESPACE, &["acl", "policy", &name]).await?;
            if let Some(rules) = policy.and_then(|policy| policy.rules) {
                grants.add(&grants_of(&rules));
            }
        }
        Ok(Self::Granted(grants))
    }

    /// A token that cannot see every allocation and claim could take a node for empty, so it is refused outright.
    pub fn require_reading(&self) -> Result<(), Error> {
        self.require_level(Area::Node, Level::Read, "node { policy = \"read\" }")?;
        TO_READ.into_iter().try_for_each(|capability| self.require_everywhere(capability))
    }

    pub fn require_node_write(&self) -> Result<(), Error> {
        self.require_level(Area::Node, Level::Write, "node { policy = \"write\" }")
    }

    /// What Nomad asks of whoever registers a volume.
    pub fn require_volume_write(&self, namespace: &str) -> Result<(), Error> {
        self.require_level(Area::Plugin, Level::Read, "plugin { policy = \"read\" }")?;
        self.require_in(namespace, &["csi-write-volume"])
    }

    /// Any one of the capabilities will do.
    pub fn require_in(&self, namespace: &str, capabilities: &[&str]) -> Result<(), Error> {
        match self {
            Self::Granted(grants) if !grants.allows(namespace, capabilities) => Err(lacks(&format!(
                "the capability {} in namespace {namespace:?}",
                capabilities.join(" or ")
            ))),
            _ => Ok(()),
        }
    }

    /// One rule decides for each namespace, so there must be a rule for `*`, and every rule must have the capability.
    fn require_everywhere(&self, capability: &str) -> Result<(), Error> {
        let Self::Granted(grants) = self else { return Ok(()) };
        for pattern in grants.namespaces.keys().map(String::as_str).chain(["*"]) {
            let held = grants.namespaces.get(pattern);
            if !held.is_some_and(|held| held.contains(capability) && !held.contains("deny")) {
                return Err(lacks(&format!(
                    "the capability {capability} in namespace {pattern:?}, and so cannot see all that is on a node"
                )));
            }
        }
        Ok(())
    }

    fn require_level(&self, area: Area, level: Level, rule: &str) -> Result<(), Error> {
        match self {
            Self::Granted(grants) if !grants.reaches(area, level) => Err(lacks(&format!("`{rule}`"))),
            _ => Ok(()),
        }
    }
}

fn is_unknown_token(error: &ClientError) -> bool {
    let ClientError::Refused { status, text } = error else { return false };
    // Nomad answers 500 to a secret that is not a UUID.
    *status == StatusCode::FORBIDDEN || text.contains("token")
}

async fn policy_names(nomad: &Nomad, token: &seen::Token) -> Result<BTreeSet<String>, ClientError> {
    let mut names: BTreeSet<String> = token.policies.iter().flatten().cloned().collect();
    if token.accessor.is_empty() {
        names.insert(ANONYMOUS.into());
    }
    for link in token.roles.iter().flatten() {
        let role = nomad.find::<seen::Role>(DEFAULT_NAMESPACE, &["acl", "role", &link.id]).await?;
        names.extend(role.and_then(|role| role.policies).into_iter().flatten().map(|policy| policy.name));
    }
    Ok(names)
}

/// Nomad has already expanded each `policy = "…"` of a namespace into its capabilities.
fn grants_of(rules: &seen::Rules) -> Grants {
    let mut grants = Grants::default();
    for rule in rules.namespaces.iter().flatten() {
        let held = grants.namespaces.entry(rule.name.clone()).or_default();
        held.extend(rule.capabilities.iter().flatten().cloned());
    }
    for (area, rule) in [(Area::Node, &rules.node), (Area::Plugin, &rules.plugin)] {
        let Some(rule) = rule else { continue };
        let level = match &*rule.policy {
            "list" => Level::List,
            "read" => Level::Read,
            "write" => Level::Write,
            _ => Level::Deny,
        };
        grants.areas.insert(area, level);
    }
    grants
}

fn denied(text: &str) -> Error {
    Error::new(ErrorKind::Denied, format!("Permission denied: {text}"))
}

pub fn lacks(what: &str) -> Error {
    denied(&format!("the token lacks {what}; add that to its policy"))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn reading_needs_every_namespace() {
        let cases = [
            (json!([{ "Name": "*", "Capabilities": TO_READ }]), None),
            (json!([{ "Name": "default", "Capabilities": TO_READ }]), Some("list-jobs in namespace \"*\"")),
            (
                json!([{ "Name": "*", "Capabilities": TO_READ }, { "Name": "pay-*", "Capabilities": ["deny"] }]),
                Some("list-jobs in namespace \"pay-*\""),
            ),
            (
                json!([{ "Name": "*", "Capabilities": TO_READ }, { "Name": "web", "Capabilities": ["list-jobs"] }]),
                Some("read-job in namespace \"web\""),
            ),
        ];
        for (namespaces, lacking) in cases {
            let rules =
                from_value(json!({ "Namespaces": namespaces, "Node": { "Policy": "read" } })).unwrap();
            let error = Rights::Granted(grants_of(&rules)).require_reading().err().map(|it| it.to_string());
            assert_eq!(error.is_some(), lacking.is_some(), "{error:?}");
            assert!(error.unwrap_or_default().contains(lacking.unwrap_or_default()));
        }
    }
}
