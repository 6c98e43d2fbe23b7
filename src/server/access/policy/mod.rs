//! A policy file, made into what it grants.

pub mod capabilities;
mod hcl;

use std::{borrow::Cow, collections::BTreeSet};

use hcl::Item;
use unmoor_state::model::{Area, Grants, Level, Name, Policy, State};

use crate::text::{clipped, nearest};

const MAX_BYTES: usize = 64 << 10;
const MAX_NAMESPACES: usize = 256;

const OPERATOR_CAPABILITIES: [&str; 6] =
    ["snapshot-save", "license-read", "keyring-rotate", "keyring-read", "keyring-delete", "deny"];
const AREAS: [(&str, Area); 4] =
    [("node", Area::Node), ("plugin", Area::Plugin), ("agent", Area::Agent), ("operator", Area::Operator)];
/// These guard things that unmoor does not have.
const WITHOUT_EFFECT: [&str; 4] = ["quota", "host_volume", "node_pool", "sentinel"];

/// What those policies allow together. One that does not exist allows nothing.
pub fn grants_of(state: &State, names: &[Name]) -> Grants {
    let mut grants = Grants::default();
    for policy in names.iter().filter_map(|name| state.policy(name)) {
        grants.add(&current_grants(policy));
    }
    grants
}

/// Release 0.2.0 stores too little for `policy = "scale"`. Only the policy's text tells such a rule from
/// one that names the same capabilities, so a policy that may have one is read again.
fn current_grants(policy: &Policy) -> Cow<'_, Grants> {
    let may_be_outdated = policy.grants.namespaces.values().any(|held| {
        let holds_all = |wanted: &[&str]| wanted.iter().all(|capability| held.contains(*capability));
        holds_all(capabilities::SCALE_IN_0_2) && !holds_all(capabilities::SCALE)
    });
    if may_be_outdated && let Ok(grants) = read(&policy.source) {
        return Cow::Owned(grants);
    }
    Cow::Borrowed(&policy.grants)
}

pub fn read(source: &str) -> Result<Grants, String> {
    if source.len() > MAX_BYTES {
        return Err("it is over the limit of 64 KiB".into());
    }
    let mut grants = Grants::default();
    for (key, item) in hcl::parse(source)? {
        let key = keyword(
            "block",
            &key,
            ["namespace"].into_iter().chain(AREAS.map(|(name, _)| name)).chain(WITHOUT_EFFECT),
        )?;
        if key == "namespace" {
            for (pattern, rule) in fields(item)? {
                let capabilities = namespace_rule(&pattern, rule)
                    .map_err(|problem| format!("namespace {:?}: {problem}", clipped(&pattern, 128)))?;
                grants.namespaces.entry(pattern).or_default().extend(capabilities);
            }
        } else if let Some((_, which)) = AREAS.into_iter().find(|(name, _)| *name == key) {
            grants.add(&area_rule(which, item).map_err(|problem| format!("{key}: {problem}"))?);
        }
    }
    match grants.namespaces.len() {
        ..=MAX_NAMESPACES => Ok(grants),
        count => Err(format!("{count} namespace rules is over the limit of {MAX_NAMESPACES}")),
    }
}

fn keyword(
    what: &str,
    word: &str,
    valid: impl IntoIterator<Item = &'static str>,
) -> Result<&'static str, String> {
    match nearest(word, valid) {
        Some(found) if found == word => Ok(found),
        other => Err(format!(
            "unknown {what} {:?}; did you mean {:?}?",
            clipped(word, 128),
            other.unwrap_or_default()
        )),
    }
}

/// JSON may wrap a block in a list.
fn fields(item: Item) -> Result<Vec<(String, Item)>, String> {
    match item {
        Item::Object(fields) => Ok(fields),
        Item::List(items) => {
            Ok(items.into_iter().map(fields).collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
        }
        Item::Text(_) => Err("expected a block, such as namespace \"default\" { policy = \"read\" }".into()),
    }
}

fn text(item: &Item) -> Result<&str, String> {
    if let Item::Text(text) = item { Ok(text) } else { Err("expected a quoted text".into()) }
}

fn capabilities(item: &Item, valid: &[&'static str]) -> Result<Vec<&'static str>, String> {
    let Item::List(items) = item else { return Err("capabilities must be a list".into()) };
    items
        .iter()
        .map(|item| keyword("capability", text(item)?, valid.iter().copied().chain(["deny"])))
        .collect()
}

fn namespace_rule(pattern: &str, rule: Item) -> Result<BTreeSet<String>, String> {
    let has_valid_length = (1..=128).contains(&pattern.len());
    let has_valid_characters = pattern.chars().all(|c| c.is_ascii_alphanumeric() || "-*".contains(c));
    if !has_valid_length || !has_valid_characters {
        return Err("a name takes 1 to 128 letters, digits, hyphens and asterisks".into());
    }
    let mut held = Vec::new();
    for (key, item) in fields(rule)? {
        match keyword("key", &key, ["policy", "capabilities", "variables"])? {
            "capabilities" => held.extend(capabilities(&item, &capabilities::all())?),
            // Tools that fill in a template leave it empty beside a list of capabilities.
            "policy" if text(&item)?.is_empty() => {}
            "policy" => match keyword("policy", text(&item)?, ["read", "write", "scale", "deny"])? {
                "read" => held.extend(capabilities::READ),
                "write" => held.extend(capabilities::READ.iter().chain(capabilities::WRITE)),
                "scale" => held.extend(capabilities::SCALE),
                deny => held.push(deny),
            },
            _ => {}
        }
    }
    Ok(held.into_iter().map(String::from).collect())
}

fn area_rule(area: Area, rule: Item) -> Result<Grants, String> {
    let mut levels = vec![("read", Level::Read), ("write", Level::Write), ("deny", Level::Deny)];
    if area == Area::Plugin {
        levels.push(("list", Level::List));
    }
    let keys: &[&str] = if area == Area::Operator { &["policy", "capabilities"] } else { &["policy"] };
    let mut grants = Grants::default();
    for (key, item) in fields(rule)? {
        if keyword("key", &key, keys.iter().copied())? == "capabilities" {
            grants
                .operator_capabilities
                .extend(capabilities(&item, &OPERATOR_CAPABILITIES)?.into_iter().map(String::from));
            continue;
        }
        let word = keyword("policy", text(&item)?, levels.iter().map(|(name, _)| *name))?;
        let areas =
            levels.iter().filter(|(name, _)| *name == word).map(|(_, level)| (area, *level)).collect();
        grants.add(&Grants { areas, ..Grants::default() });
    }
    Ok(grants)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "namespace \"team-*\" {\n  policy = \"read\"\n  capabilities = [\"submit-job\"]\n}\nnode {\n  policy = \"write\"\n}\n";

    #[test]
    fn a_policy_grants_the_same_however_it_is_written() {
        let grants = read(CLEAN).unwrap();
        let held = ["list-jobs", "submit-job", "alloc-lifecycle"]
            .map(|capability| grants.allows("team-a", &[capability]));
        assert!(
            held == [true, true, false]
                && grants.reaches(Area::Node, Level::Write)
                && !grants.allows("other", &capabilities::all())
        );
        let variants = [
            format!("\u{feff}{}", CLEAN.replace('\n', "\r\n\r\n")),
            format!("# größe\r{}// the end", CLEAN.replace('\n', "\r")),
            format!("{CLEAN}/* more */ quota {{ policy = \"read\" }} host_volume \"*\" {{ policy = \"write\" }}"),
            r#""namespace" "team-*" { "policy" = "read", capabilities = ["submit-job",], variables { path "*" { capabilities = ["read"] } } }
               node = { policy = "read" } node { policy = "write" }"#.into(),
            r#"{ "namespace": { "team-*": { "policy": "read", "capabilities": ["submit-job"] } }, "node": [{ "policy": "write" }] }"#.into(),
        ];
        for variant in &variants {
            assert_eq!(read(variant).as_ref(), Ok(&grants), "{variant}");
        }
    }

    #[test]
    fn write_does_not_include_running_a_storage_plugin() {
        let grants = read("namespace \"a\" { policy = \"write\" }").unwrap();
        assert!(grants.allows("a", &["csi-mount-volume"]) && !grants.allows("a", &["csi-register-plugin"]));
    }

    #[test]
    fn a_rule_may_name_capabilities_that_guard_nothing_here() {
        for capability in ["force-periodic-job", "delete-service-registration"] {
            let rule = format!("namespace \"a\" {{ policy = \"\", capabilities = [{capability:?}] }}");
            assert_eq!(read(&rule).unwrap().namespaces["a"], [capability.to_owned()].into());
        }
    }

    #[test]
    fn scale_reads_a_job_even_as_release_0_2_stored_it() {
        let by_word = "namespace \"a\" { policy = \"scale\" }";
        let by_list = format!("namespace \"a\" {{ capabilities = {:?} }}", capabilities::SCALE_IN_0_2);
        let stored_by_0_2 = |source: &str| Policy {
            name: "scaler".into(),
            description: String::new(),
            source: source.into(),
            grants: read(&by_list).unwrap(),
            create_index: 1,
            modify_index: 1,
        };
        let grants = read(by_word).unwrap();
        assert!(grants.allows("a", &["read-job"]));
        assert!(!grants.allows("a", &["list-jobs", "submit-job"]));
        assert_eq!(*current_grants(&stored_by_0_2(by_word)), grants);
        assert!(!current_grants(&stored_by_0_2(&by_list)).allows("a", &["read-job"]));
    }

    #[test]
    fn a_mistake_is_named() {
        let cases = [
            (
                CLEAN.replace("submit-job", "submit-jobs"),
                "unknown capability \"submit-jobs\"; did you mean \"submit-job\"?",
            ),
            (CLEAN.replace("node", "Node"), "did you mean \"node\"?"),
            (
                CLEAN.replace("\"write\"", "“write”"),
                "line 6: expected a name or a quoted text; use straight double quotes",
            ),
            (CLEAN.replace("\"write\"", "\"list\""), "node: unknown policy \"list\""),
            (CLEAN.replace(" \"team-*\"", ""), "expected a block"),
            (CLEAN.trim_end_matches("}\n").into(), "a block is never closed"),
            (CLEAN.chars().flat_map(|c| [c, '\0']).collect(), "UTF-16; save it as UTF-8"),
            ("a ".repeat(9999), "nested more than 16 deep"),
            (format!("a = {}", "[".repeat(9999)), "nested more than 16 deep"),
            (" ".repeat(MAX_BYTES + 1), "over the limit"),
        ];
        for (text, expected) in cases {
            let problem = read(&text).unwrap_err();
            assert!(problem.contains(expected), "{problem}");
        }
    }
}
