//! Tokens, policies, and what they allow.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::model::{Index, Name, SecretHash, Timestamp, TokenId};

/// The policy of requests that carry no token.
pub const ANONYMOUS: &str = "anonymous";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub accessor: TokenId,
    pub secret: SecretHash,
    pub name: String,
    pub kind: TokenKind,
    pub policies: Vec<Name>,
    pub global: bool,
    pub expires_at: Option<Timestamp>,
    pub created_at: Timestamp,
    pub create_index: Index,
    pub modify_index: Index,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TokenKind {
    Management,
    Client,
    /// It lets a node join, and nothing else.
    Node,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub name: Name,
    pub description: String,
    /// As it was written.
    pub source: String,
    pub grants: Grants,
    pub create_index: Index,
    pub modify_index: Index,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Area {
    Node,
    Plugin,
    Agent,
    Operator,
}

/// Of several policies the greatest holds, so a denial outranks all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Level {
    List,
    Read,
    Write,
    Deny,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Grants {
    /// Capabilities, by a namespace's name or a pattern with `*`.
    pub namespaces: BTreeMap<String, BTreeSet<String>>,
    pub areas: BTreeMap<Area, Level>,
    pub operator_capabilities: BTreeSet<String>,
}

fn has_any(held: &BTreeSet<String>, wanted: &[&str]) -> bool {
    !held.contains("deny") && wanted.iter().any(|capability| held.contains(*capability))
}

impl Grants {
    pub fn add(&mut self, other: &Self) {
        for (pattern, capabilities) in &other.namespaces {
            self.namespaces.entry(pattern.clone()).or_default().extend(capabilities.iter().cloned());
        }
        for (area, level) in &other.areas {
            self.areas.entry(*area).and_modify(|held| *held = (*held).max(*level)).or_insert(*level);
        }
        self.operator_capabilities.extend(other.operator_capabilities.iter().cloned());
    }

    pub fn reaches(&self, area: Area, level: Level) -> bool {
        self.areas.get(&area).is_some_and(|held| (level..Level::Deny).contains(held))
    }

    pub fn may_operate(&self, capability: &str) -> bool {
        self.areas.get(&Area::Operator) != Some(&Level::Deny)
            && has_any(&self.operator_capabilities, &[capability])
    }

    /// Whether any of the capabilities is held there. One rule decides: the exact one, or else the
    /// matching pattern that spells out the most, with a denial first among equals.
    pub fn allows(&self, namespace: &str, wanted: &[&str]) -> bool {
        let matching =
            self.namespaces.iter().filter(|(pattern, _)| WildMatch::new(pattern).matches(namespace));
        let rank = |(pattern, held): &(&String, &BTreeSet<String>)| {
            (!pattern.contains('*'), pattern.chars().filter(|c| *c != '*').count(), held.contains("deny"))
        };
        matching.max_by_key(rank).is_some_and(|(_, held)| has_any(held, wanted))
    }

    pub fn allows_somewhere(&self, wanted: &[&str]) -> bool {
        self.namespaces.values().any(|held| has_any(held, wanted))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_closest_rule_decides_and_a_denial_outranks_a_grant() {
        let grants = |rules: &[(&str, &str)], level| Grants {
            namespaces: rules
                .iter()
                .map(|(pattern, capability)| (pattern.to_string(), [capability.to_string()].into()))
                .collect(),
            areas: [(Area::Node, level)].into(),
            ..Grants::default()
        };
        let mut all = grants(
            &[("*", "read"), ("prod-*", "write"), ("prod-db", "read"), ("*-keys", "deny"), ("dev", "read")],
            Level::Write,
        );
        assert!(all.reaches(Area::Node, Level::Read) && !all.reaches(Area::Agent, Level::List));
        all.add(&grants(&[("dev", "deny")], Level::Deny));
        let held = |namespace| ["read", "write"].map(|capability| all.allows(namespace, &[capability]));
        assert_eq!(
            ["other", "prod-web", "prod-db", "prod-keys", "dev"].map(held),
            [[true, false], [false, true], [true, false], [false, false], [false, false]]
        );
        assert!(!all.reaches(Area::Node, Level::List));
    }
}
