//! What is wrong with one value of the configuration.

use std::time::Duration;

use humantime::format_duration;

pub(super) struct Problem {
    /// Dotted, such as `hooks.reboot.timeout`.
    pub key: String,
    /// It follows the key in a sentence.
    pub text: String,
}

impl Problem {
    pub fn new(key: impl Into<String>, text: impl Into<String>) -> Self {
        Self { key: key.into(), text: text.into() }
    }

    /// For a `why` that is a sentence of its own.
    pub fn of(key: impl Into<String>, why: String) -> Self {
        Self::new(key, format!("is wrong: {why}"))
    }

    pub fn within(self, table: &str) -> Self {
        Self { key: format!("{table}.{}", self.key), ..self }
    }
}

pub(super) fn require(holds: bool, key: &str, text: impl Into<String>) -> Result<(), Problem> {
    if holds { Ok(()) } else { Err(Problem::new(key, text)) }
}

pub(super) fn require_span(
    value: Duration,
    least: Duration,
    most: Duration,
    key: &str,
) -> Result<(), Problem> {
    let text = format!("must be from {} to {}h", format_duration(least), most.as_secs() / 3600);
    require((least..=most).contains(&value), key, text)
}
