//! Picks nodes by what they say of themselves.

use std::str::FromStr;

use wildmatch::WildMatch;

use crate::model::Profile;

const MAX_BYTES: usize = 4096;

/// Terms such as `class=gpu,meta.rack!=r1*`, all of which must hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Selector(Vec<Term>);

#[derive(Clone, Debug, PartialEq)]
struct Term {
    field: NodeField,
    pattern: WildMatch,
    is_negated: bool,
}

/// Something that a node says of itself, such as `meta.rack`.
#[derive(Clone, Debug, PartialEq)]
pub enum NodeField {
    Name,
    Datacenter,
    Class,
    Meta(String),
    Attribute(String),
}

impl FromStr for NodeField {
    type Err = String;

    fn from_str(key: &str) -> Result<Self, String> {
        if key.len() > MAX_BYTES {
            return Err(format!("the key is over the limit of {MAX_BYTES} bytes"));
        }
        match (&*key.to_lowercase(), key.split_once('.')) {
            ("name", _) => Ok(Self::Name),
            ("datacenter" | "dc", _) => Ok(Self::Datacenter),
            ("class", _) => Ok(Self::Class),
            (_, Some(("meta", name))) => Ok(Self::Meta(name.into())),
            (_, Some(("attr", name))) => Ok(Self::Attribute(name.into())),
            _ => Err(format!(
                "{key:?} is not a node's key; give name, datacenter, class, meta.NAME or attr.NAME"
            )),
        }
    }
}

impl NodeField {
    pub fn value_in<'a>(&self, node: &'a Profile) -> Option<&'a str> {
        match self {
            Self::Name => Some(node.shown_name()),
            Self::Datacenter => Some(&node.datacenter),
            Self::Class => Some(&node.class),
            Self::Meta(name) => node.meta.get(name).map(String::as_str),
            Self::Attribute(name) => node.attributes.get(name).map(String::as_str),
        }
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("the selector is over the limit of {MAX_BYTES} bytes"));
        }
        text.split(',').map(term).collect::<Result<_, _>>().map(Self)
    }
}

fn term(text: &str) -> Result<Term, String> {
    let wrong = || {
        format!(
            "{text:?} is not a selector; give KEY=VALUE or KEY!=VALUE, where KEY is name, datacenter, class, meta.NAME or attr.NAME"
        )
    };
    let (key, value) = text.split_once('=').filter(|(_, value)| !value.starts_with('=')).ok_or_else(wrong)?;
    let (key, is_negated) = key.strip_suffix('!').map_or((key.trim(), false), |key| (key.trim(), true));
    let field = key.parse().map_err(|_| wrong())?;
    Ok(Term { field, pattern: WildMatch::new(value.trim()), is_negated })
}

impl Selector {
    pub fn matches(&self, node: &Profile) -> bool {
        self.0.iter().all(|term| {
            let value = term.field.value_in(node);
            value.is_some_and(|value| term.pattern.matches(value)) != term.is_negated
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_term_must_hold_and_a_typo_is_refused() {
        let meta = [("rack".into(), "r12".into())].into();
        let node = Profile { name: "web-1".into(), datacenter: "east".into(), meta, ..Profile::default() };
        let cases = [
            ("name=web-*", Some(true)),
            (" DC = east , meta.rack=r1?", Some(true)),
            ("dc=east,meta.rack!=r1*", Some(false)),
            ("meta.gpu=*", Some(false)),
            ("attr.gpu!=*", Some(true)),
            ("class=", Some(true)),
            ("", None),
            ("dc=east,", None),
            ("rack=r12", None),
            ("name==web-1", None),
        ];
        for (text, expected) in cases {
            assert_eq!(text.parse::<Selector>().ok().map(|it| it.matches(&node)), expected, "{text}");
        }
    }
}
