//! Reads a TOML file into a type, with errors that give the file, the line and the fix.

use std::path::Path;

use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue};

use crate::{
    api::Error,
    config::files::read_text,
    text::{clipped, names_a_secret, nearest},
};

pub struct TomlFile {
    name: String,
    text: String,
}

impl TomlFile {
    pub fn new(name: &str, text: &str) -> Self {
        Self {
            name: name.into(),
            text: text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"),
        }
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        Ok(Self::new(&path.display().to_string(), &read_text(path)?))
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        toml::from_str(&self.text).map_err(|error| {
            self.error_at(error.span().map_or(0, |span| span.start), &reword(error.message()))
        })
    }

    /// An error about the value at a dotted key, in which a number picks from an array.
    /// If the file leaves the key out, it points at the nearest table that is there.
    pub fn error_for(&self, key: &str, problem: &str) -> Error {
        let root = DeTable::parse(&self.text).ok().map(|table| DeValue::Table(table.into_inner()));
        let mut value = root.as_ref();
        let mut offset = 0;
        for part in key.split('.') {
            let found = value
                .and_then(|value| part.parse::<usize>().map_or_else(|_| value.get(part), |at| value.get(at)));
            offset = found.map_or(offset, |found| found.span().start);
            value = found.map(|found| found.get_ref());
        }
        let shown: Vec<&str> = key.split('.').filter(|part| part.parse::<usize>().is_err()).collect();
        self.error_at(offset, &format!("`{}` {problem}", shown.join(".")))
    }

    /// An error about one entry of the table at a dotted key. The entry's own key may hold anything, dots too.
    pub fn error_for_entry(&self, table: &str, key: &str, problem: &str) -> Error {
        let root = DeTable::parse(&self.text).ok().map(|table| DeValue::Table(table.into_inner()));
        let mut entries = root.as_ref();
        for part in table.split('.') {
            entries = entries.and_then(|value| value.get(part)).map(|found| found.get_ref());
        }
        let offset = entries.and_then(|entries| entries.get(key)).map_or(0, |found| found.span().start);
        self.error_at(offset, &format!("{:?} in `{table}` {problem}", clipped(key, 128)))
    }

    fn error_at(&self, offset: usize, problem: &str) -> Error {
        let number = clipped(&self.text, offset).matches('\n').count();
        let line = self.text.lines().nth(number).unwrap_or_default().trim();
        let hint = if line.contains(['“', '”', '‘', '’', '\u{a0}']) {
            "; the line has curly quotes or a no-break space, so retype it"
        } else {
            ""
        };
        Error::invalid(format!(
            "{}:{}: {problem}{hint}\n  {}",
            self.name,
            number + 1,
            clipped(&shown_line(line), 200)
        ))
    }
}

/// An error goes to the log, so the value on a line that may hold a secret is left out.
fn shown_line(line: &str) -> String {
    let (key, _) = line.split_once('=').unwrap_or((line, ""));
    let is_url = key.trim().rsplit('.').next() == Some("url");
    let has_value = line.contains('=');
    if has_value && (is_url || names_a_secret(line)) { format!("{key}= …") } else { line.into() }
}

/// Turns serde's list of expected names into a suggestion.
pub(super) fn reword(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let what = match message {
        _ if message.starts_with("unknown field") => "key",
        _ if message.starts_with("unknown variant") => "value",
        _ if message.ends_with("expected a duration") => {
            return format!("{message}, in quotes, such as \"30s\" or \"1h 30m\"");
        }
        _ => return message.replace("a nonzero u32", "a whole number of 1 or more"),
    };
    let typed = quoted.next().unwrap_or_default();
    let valid: Vec<&str> = quoted.collect();
    match nearest(typed, valid.iter().copied()) {
        Some(nearest) => {
            format!("unknown {what} `{typed}`; did you mean `{nearest}`? Valid here: {}", valid.join(", "))
        }
        None => format!("unknown {what} `{typed}`"),
    }
}
