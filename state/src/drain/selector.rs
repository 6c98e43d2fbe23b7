//! Picks nodes by what they say of themselves.

use std::str::FromStr;

use wildmatch::WildMatch;

use crate::model::Profile;

const MAX_BYTES: usize = 4096;

/// Terms such as `class=gpu,meta.rack!=r1*`, all of which must hold.
#[derive(Clone, Debug)]
pub struct Selector(Vec<Term>);

#[derive(Clone, Debug)]
struct Term {
    field: Field,
    pattern: WildMatch,
    is_negated: bool,
}

#[derive(Clone, Debug)]
enum Field {
    Name,
    Datacenter,
    Class,
    Meta(String),
    Attribute(String),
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
    let field = match (&*key.to_lowercase(), key.split_once('.')) {
        ("name", _) => Field::Name,
        ("datacenter" | "dc", _) => Field::Datacenter,
        ("class", _) => Field::Class,
        (_, Some(("meta", name))) => Field::Meta(name.into()),
        (_, Some(("attr", name))) => Field::Attribute(name.into()),
        _ => return Err(wrong()),
    };
    Ok(Term { field, pattern: WildMatch::new(value.trim()), is_negated })
}

impl Selector {
    pub fn matches(&self, node: &Profile) -> bool {
        self.0.iter().all(|term| {
            let value = match &term.field {
                Field::Name => Some(&*node.name),
                Field::Datacenter => Some(&*node.datacenter),
                Field::Class => Some(&*node.class),
                Field::Meta(name) => node.meta.get(name).map(String::as_str),
                Field::Attribute(name) => node.attributes.get(name).map(String::as_str),
            };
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
