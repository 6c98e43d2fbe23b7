//! Rules on where an allocation may run.

use std::{borrow::Cow, cmp::Ordering, fmt, sync::OnceLock};

use regex::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use super::{
    limits,
    version::{self, Prereleases},
};
use crate::model::{NodeId, Profile};

/// `left operator right`, where either side is plain text or a variable such as `${meta.rack}`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Constraint {
    pub left: String,
    pub operator: Operator,
    pub right: String,
    #[serde(skip)]
    pattern: OnceLock<Option<Regex>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operator {
    Equal,
    NotEqual,
    Less,
    AtMost,
    Greater,
    AtLeast,
    Regexp,
    Version,
    Semver,
    ContainsAll,
    ContainsAny,
    IsSet,
    IsNotSet,
    DistinctHosts,
    DistinctProperty,
}

impl Operator {
    /// Every spelling; the first of each operator is the one shown.
    pub const SPELLINGS: [(&str, Self); 19] = [
        ("=", Self::Equal),
        ("==", Self::Equal),
        ("is", Self::Equal),
        ("!=", Self::NotEqual),
        ("not", Self::NotEqual),
        ("<", Self::Less),
        ("<=", Self::AtMost),
        (">", Self::Greater),
        (">=", Self::AtLeast),
        ("regexp", Self::Regexp),
        ("version", Self::Version),
        ("semver", Self::Semver),
        ("set_contains", Self::ContainsAll),
        ("set_contains_all", Self::ContainsAll),
        ("set_contains_any", Self::ContainsAny),
        ("is_set", Self::IsSet),
        ("is_not_set", Self::IsNotSet),
        ("distinct_hosts", Self::DistinctHosts),
        ("distinct_property", Self::DistinctProperty),
    ];

    pub fn spelling(self) -> &'static str {
        Self::SPELLINGS.iter().find(|(_, operator)| *operator == self).map_or("", |(text, _)| text)
    }
}

impl Profile {
    /// The value of a variable such as `meta.rack` or `node.class` on this node.
    pub fn variable(&self, id: NodeId, name: &str) -> Option<Cow<'_, str>> {
        let text: &str = match name {
            "node.unique.id" => return Some(id.to_string().into()),
            "node.unique.name" => &self.name,
            "node.datacenter" => &self.datacenter,
            "node.class" => &self.class,
            "node.pool" => "default",
            "node.region" => "global",
            _ => match name.split_once('.')? {
                ("attr", key) => self.attributes.get(key)?,
                ("meta", key) => self.meta.get(key)?,
                _ => return None,
            },
        };
        Some(text.into())
    }

    /// What one side of a constraint stands for on this node.
    pub(crate) fn resolve<'a>(&'a self, id: NodeId, side: &'a str) -> Option<Cow<'a, str>> {
        variable_in(side).map_or(Some(side.into()), |name| self.variable(id, name))
    }
}

fn variable_in(side: &str) -> Option<&str> {
    side.strip_prefix("${")?.strip_suffix('}')
}

fn compile(pattern: &str) -> Result<Regex, regex::Error> {
    RegexBuilder::new(pattern).size_limit(limits::REGEX_BYTES).build()
}

/// As integers if both are, else as decimals if both are, else as text.
fn compare(left: &str, right: &str) -> Ordering {
    if let (Ok(left), Ok(right)) = (left.parse::<i64>(), right.parse::<i64>()) {
        return left.cmp(&right);
    }
    match (left.parse::<f64>(), right.parse::<f64>()) {
        (Ok(left), Ok(right)) => left.total_cmp(&right),
        _ => left.cmp(right),
    }
}

impl Constraint {
    pub fn new(left: &str, operator: Operator, right: &str) -> Self {
        Self { left: left.into(), operator, right: right.into(), pattern: OnceLock::new() }
    }

    /// It depends on where the job's other allocations are, not on the node alone.
    pub fn is_distinct(&self) -> bool {
        matches!(self.operator, Operator::DistinctHosts | Operator::DistinctProperty)
    }

    /// Whether this distinct rule is at least as strict as the other.
    pub fn implies_distinct(&self, other: &Self) -> bool {
        match (self.operator, other.operator) {
            (Operator::DistinctHosts, Operator::DistinctHosts) => true,
            (Operator::DistinctProperty, Operator::DistinctProperty) => {
                self.left == other.left && self.share_limit() <= other.share_limit()
            }
            _ => false,
        }
    }

    /// The names of the variables that it reads.
    pub fn variables(&self) -> impl Iterator<Item = &str> {
        [&self.left, &self.right].into_iter().filter_map(|side| variable_in(side))
    }

    /// The variable and the text that it must have, if this is a plain equality.
    pub fn pin(&self) -> Option<(&str, &str)> {
        if self.operator != Operator::Equal || variable_in(&self.right).is_some() {
            return None;
        }
        Some((variable_in(&self.left)?, &self.right))
    }

    /// The left side's value on a node.
    pub fn property<'a>(&'a self, id: NodeId, node: &'a Profile) -> Option<Cow<'a, str>> {
        node.resolve(id, &self.left)
    }

    /// How many allocations may share one value of a distinct property.
    pub fn share_limit(&self) -> u32 {
        self.right.parse().unwrap_or(1)
    }

    /// Whether the node passes. Distinct rules always do here; placement checks those.
    pub fn allows(&self, id: NodeId, node: &Profile) -> bool {
        let left = node.resolve(id, &self.left);
        let right = node.resolve(id, &self.right);
        let both = |test: &dyn Fn(&str, &str) -> bool| {
            left.as_deref().zip(right.as_deref()).is_some_and(|(l, r)| test(l, r))
        };
        let has = |set: &str, item: &str| set.split(',').any(|member| member.trim() == item.trim());
        match self.operator {
            Operator::DistinctHosts | Operator::DistinctProperty => true,
            Operator::IsSet => left.is_some(),
            Operator::IsNotSet => left.is_none(),
            Operator::NotEqual => left != right,
            Operator::Equal => both(&|l, r| l == r),
            Operator::Less => both(&|l, r| compare(l, r).is_lt()),
            Operator::AtMost => both(&|l, r| compare(l, r).is_le()),
            Operator::Greater => both(&|l, r| compare(l, r).is_gt()),
            Operator::AtLeast => both(&|l, r| compare(l, r).is_ge()),
            Operator::Regexp => both(&|l, r| self.matches(l, r)),
            Operator::Version => both(&|l, r| version::meets(l, r, Prereleases::OnlyIfNamed)),
            Operator::Semver => both(&|l, r| version::meets(l, r, Prereleases::All)),
            Operator::ContainsAll => both(&|l, r| r.split(',').all(|item| has(l, item))),
            Operator::ContainsAny => both(&|l, r| r.split(',').any(|item| has(l, item))),
        }
    }

    fn matches(&self, text: &str, pattern: &str) -> bool {
        if variable_in(&self.right).is_some() {
            return compile(pattern).is_ok_and(|regex| regex.is_match(text));
        }
        self.pattern.get_or_init(|| compile(pattern).ok()).as_ref().is_some_and(|regex| regex.is_match(text))
    }

    /// What is wrong with it, if anything.
    pub(super) fn problem(&self) -> Option<String> {
        if self.left.len().max(self.right.len()) > limits::CONSTRAINT_BYTES {
            return Some(format!("a side is longer than {} bytes", limits::CONSTRAINT_BYTES));
        }
        let is_known = |name: &str| {
            name.starts_with("attr.")
                || name.starts_with("meta.")
                || Profile::default().variable(NodeId::MIN, name).is_some()
        };
        if let Some(name) = self.variables().find(|name| !is_known(name)) {
            return Some(format!(
                "${{{name}}} is not a variable; use ${{attr.*}}, ${{meta.*}} or ${{node.*}}"
            ));
        }
        let literal = variable_in(&self.right).is_none();
        match self.operator {
            Operator::DistinctHosts => None,
            _ if self.left.is_empty() => Some("it needs an attribute".into()),
            Operator::DistinctProperty
                if !self.right.is_empty() && !self.right.parse().is_ok_and(|n: u32| n > 0) =>
            {
                Some("its value must be a count of 1 or more".into())
            }
            Operator::Regexp if literal => {
                compile(&self.right).err().map(|error| format!("bad pattern: {error}"))
            }
            Operator::Version | Operator::Semver if literal && !version::is_requirement(&self.right) => {
                Some("its value must be a version range, such as \">= 1.2, < 2\"".into())
            }
            _ => None,
        }
    }
}

impl PartialEq for Constraint {
    fn eq(&self, other: &Self) -> bool {
        (&self.left, self.operator, &self.right) == (&other.left, other.operator, &other.right)
    }
}

impl fmt::Display for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.operator {
            Operator::DistinctHosts => f.write_str(self.operator.spelling()),
            operator => {
                f.write_str(format!("{} {} {}", self.left, operator.spelling(), self.right).trim_end())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Operator::*, *};

    #[test]
    fn operators_judge_a_value_or_its_absence() {
        let cases = [
            (Some("a"), Equal, "a", true),
            (None, Equal, "", false),
            (None, NotEqual, "a", true),
            (Some("a"), NotEqual, "a", false),
            (Some("9"), Less, "10", true),
            (Some("9.5"), Greater, "10", false),
            (Some("b"), AtLeast, "a", true),
            (Some("10"), AtMost, "10", true),
            (None, Less, "10", false),
            (Some("r12"), Regexp, "^r[0-9]+$", true),
            (Some("rx"), Regexp, "^r[0-9]+$", false),
            (Some("1.2.3"), Version, ">= 1.0, < 1.4", true),
            (Some("1.10"), Version, "> 1.9", true),
            (Some("1.9.1"), Version, "~> 1.2", true),
            (Some("1.3.0"), Version, "~> 1.2.1", false),
            (Some("1.3.0-beta1"), Version, ">= 0.6.1", false),
            (Some("1.3.0-beta1"), Semver, ">= 0.6.1", true),
            (Some("1.3.0-beta1"), Semver, ">= 1.3.0", false),
            (Some("nonsense"), Version, ">= 1", false),
            (Some("a, b,c"), ContainsAll, "c,b", true),
            (Some("a,b"), ContainsAll, "a,z", false),
            (Some("a,b"), ContainsAny, "z,a", true),
            (Some(""), IsSet, "", true),
            (None, IsNotSet, "", true),
        ];
        for (value, operator, right, expected) in cases {
            let meta = value.map(|value| ("key".to_owned(), value.to_owned())).into_iter().collect();
            let node = Profile { meta, ..Profile::default() };
            let rule = Constraint::new("${meta.key}", operator, right);
            assert_eq!(rule.problem(), None);
            assert_eq!(rule.allows(NodeId::MIN, &node), expected, "{value:?} {rule}");
        }
    }

    #[test]
    fn a_rule_that_can_never_work_is_a_problem() {
        let cases = [
            ("${node.rack}", Equal, "a", "not a variable"),
            ("", Equal, "a", "needs an attribute"),
            ("${meta.a}", Regexp, "(", "bad pattern"),
            ("${meta.a}", Regexp, "(a{1000}){1000}", "bad pattern"),
            ("${meta.a}", Version, "new", "version range"),
            ("${meta.a}", DistinctProperty, "0", "count of 1"),
        ];
        for (left, operator, right, expected) in cases {
            let problem = Constraint::new(left, operator, right).problem().unwrap();
            assert!(problem.contains(expected), "{problem}");
        }
    }
}
