//! The variables that tell a hook, or an `--exec` step, which node it is for.

use std::collections::BTreeMap;

pub const PREFIX: &str = "UNMOOR_NODE_";

pub struct NodeFacts<'a> {
    pub id: &'a str,
    pub name: &'a str,
    pub datacenter: &'a str,
    pub class: &'a str,
    pub meta: &'a BTreeMap<String, String>,
}

impl NodeFacts<'_> {
    /// A node's facts go only into the environment, and so never become shell text or a flag.
    pub fn variables(&self) -> Vec<(String, String)> {
        let meta =
            self.meta.iter().map(|(key, value)| (format!("META_{}", variable_name(key)), value.as_str()));
        let facts =
            [("ID", self.id), ("NAME", self.name), ("DATACENTER", self.datacenter), ("CLASS", self.class)];
        let all = meta.chain(facts.map(|(key, value)| (key.to_owned(), value)));
        // The environment cannot hold a NUL, and one in any label would keep the hook from starting.
        all.map(|(key, value)| (format!("{PREFIX}{key}"), value.replace('\0', " "))).collect()
    }
}

fn variable_name(key: &str) -> String {
    key.chars().map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_uppercase() } else { '_' }).collect()
}
