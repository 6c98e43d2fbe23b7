//! All that a command prints goes through here, so that no name can drive the terminal. A closed pipe is the reader's choice.

use std::{
    io::{self, IsTerminal, Write},
    time::{Duration, SystemTime},
};

use comfy_table::{Table, presets};
use serde::Serialize;

use crate::text::{is_harmful, one_line, printable};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    pub fn from_json_flag(json: bool) -> Self {
        if json { Self::Json } else { Self::Text }
    }
}

/// Prints text of our own making, which may have several lines.
pub fn print(text: impl AsRef<str>) {
    let _ = writeln!(io::stdout(), "{}", printable(text.as_ref()));
}

/// Prints what must stay one line, whatever names it holds.
pub fn print_line(line: impl AsRef<str>) {
    print(one_line(line.as_ref()));
}

/// As [`say`], on standard error.
pub fn eprint(text: impl AsRef<str>) {
    let _ = writeln!(io::stderr(), "{}", printable(text.as_ref()));
}

/// Starts the line with a word in that style, if colour is wanted.
pub fn print_labelled(label: &str, style: clap::builder::styling::Style, line: &str) {
    let style = if has_colour(&io::stdout()) { style } else { Default::default() };
    let _ = writeln!(io::stdout(), "{style}{label}{style:#}{}", one_line(line));
}

pub fn has_colour(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// JSON escapes only the first 32 control characters by itself.
fn json_text(value: &impl Serialize) -> String {
    let text = serde_json::to_string_pretty(value).unwrap_or_default();
    text.chars()
        .map(|c| if c != '\n' && is_harmful(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() })
        .collect()
}

pub fn print_json(value: &impl Serialize) {
    print(json_text(value));
}

/// The lines of a table with no borders.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows.into_iter().map(|row| row.map(|cell| one_line(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt().lines().map(String::from).collect()
}

/// Such as `0.4s`, `12s`, `3m 5s` or `2h 10m`.
pub fn span(time: Duration) -> String {
    match time.as_secs() {
        ..10 => format!("{:.1}s", time.as_secs_f64()),
        seconds @ ..3600 => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
        seconds => humantime::format_duration(Duration::from_secs(seconds / 60 * 60)).to_string(),
    }
}

/// In UTC, to the second.
pub fn time(at: SystemTime) -> String {
    humantime::format_rfc3339_seconds(at).to_string()
}

pub fn age(since: SystemTime) -> String {
    span(since.elapsed().unwrap_or_default())
}

/// Such as `1 node` or `2 nodes`.
pub fn count(number: usize, thing: &str) -> String {
    format!("{number} {thing}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAME: &str = "a\u{1b}[2J\n\u{9b}\u{7f}\u{202e}é";

    #[test]
    fn a_name_stays_harmless_in_a_table_and_whole_in_json() {
        assert_eq!(table([[NAME.into(), "b".into()]]), [r"a\u{1b}[2J\n\u{9b}\u{7f}\u{202e}é  b"]);
        let text = printable(&json_text(&NAME));
        assert_eq!(serde_json::from_str::<String>(&text).unwrap(), NAME);
    }
}
