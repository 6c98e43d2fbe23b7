//! The `version` and `semver` constraint operators.
//!
//! Requirements such as `~> 1.2` and versions such as `6.1` or `1.2.3.4` are outside Cargo's
//! grammar, so the `semver` crate only orders the pre-release part.

use std::cmp::Ordering;

use semver::Prerelease;

struct Version {
    numbers: Vec<u64>,
    pre: Prerelease,
}

impl Version {
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim().trim_start_matches('v');
        let text = text.split_once('+').map_or(text, |(version, _build)| version);
        let (numbers, pre) = text.split_once('-').unwrap_or((text, ""));
        let numbers = numbers.split('.').map(|part| part.parse().ok()).collect::<Option<_>>()?;
        Some(Self { numbers, pre: Prerelease::new(pre).ok()? })
    }

    fn number(&self, at: usize) -> u64 {
        self.numbers.get(at).copied().unwrap_or(0)
    }

    fn compare_first(&self, other: &Self, count: usize) -> Ordering {
        (0..count).map(|at| self.number(at)).cmp((0..count).map(|at| other.number(at)))
    }

    fn compare_numbers(&self, other: &Self) -> Ordering {
        self.compare_first(other, self.numbers.len().max(other.numbers.len()))
    }
}

fn terms(requirement: &str) -> Option<Vec<(&str, Version)>> {
    requirement
        .split(',')
        .map(|term| {
            let term = term.trim();
            let signs = [">=", "<=", "!=", "~>", ">", "<", "="];
            let sign = signs.into_iter().find(|sign| term.starts_with(sign)).unwrap_or("");
            Some((sign, Version::parse(&term[sign.len()..])?))
        })
        .collect()
}

pub(super) fn is_requirement(text: &str) -> bool {
    terms(text).is_some()
}

/// Which pre-releases can meet a range.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Prereleases {
    /// Only if the range names a pre-release of the same numbers.
    OnlyIfNamed,
    All,
}

pub(super) fn meets(version: &str, requirement: &str, prereleases: Prereleases) -> bool {
    let (Some(version), Some(terms)) = (Version::parse(version), terms(requirement)) else { return false };
    terms.iter().all(|(sign, bound)| {
        let numbers = version.compare_numbers(bound);
        let order = numbers.then_with(|| version.pre.cmp(&bound.pre));
        let is_named = !bound.pre.is_empty() && numbers.is_eq();
        let comparable = prereleases == Prereleases::All || version.pre.is_empty() || is_named;
        match *sign {
            "" | "=" => order.is_eq(),
            "!=" => order.is_ne(),
            ">" => comparable && order.is_gt(),
            ">=" => comparable && order.is_ge(),
            "<" => comparable && order.is_lt(),
            "<=" => comparable && order.is_le(),
            _ => comparable && order.is_ge() && version.compare_first(bound, bound.numbers.len() - 1).is_eq(),
        }
    })
}
