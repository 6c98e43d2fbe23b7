//! Helpers for text that comes from outside or goes to a person.

/// A control character, or one that changes the direction of the text after it.
pub fn is_harmful(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The text with such characters spelled out, so that it cannot drive a terminal.
#[cfg(feature = "server")]
pub fn one_line(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_harmful(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

/// The same, but line feeds stay.
#[cfg(feature = "server")]
pub fn printable(text: &str) -> String {
    text.split('\n').map(one_line).collect::<Vec<_>>().join("\n")
}

/// The start of a text, at most `bytes` long.
pub fn clipped(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

/// The same with spaces for control characters, for outside text that is stored.
pub fn flattened(text: &str, bytes: usize) -> String {
    clipped(text, bytes).replace(char::is_control, " ")
}

/// Whether a key or a variable of that name is likely to hold a secret.
pub fn names_a_secret(name: &str) -> bool {
    let name = name.to_lowercase();
    ["passw", "secret", "token", "_key", "-key", "apikey", "community"].iter().any(|word| name.contains(word))
}

/// What a word stands for in a table of spellings.
pub fn named<T: Copy>(spellings: &[(&str, T)], word: &str) -> Option<T> {
    spellings.iter().find(|(known, _)| *known == word).map(|(_, value)| *value)
}

/// The candidate that is fewest edits away.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = clipped(word, 128).to_lowercase();
    candidates
        .into_iter()
        .min_by_key(|candidate| strsim::damerau_levenshtein(&word, &candidate.to_lowercase()))
}

/// Reads text as editors save it: UTF-8 with or without a byte order mark, or UTF-16 with one.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks::<2>();
        let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
        match String::from_utf16(&units) {
            Ok(text) if rest.is_empty() => Ok(text),
            _ => Err("it is broken UTF-16; save it as UTF-8".to_owned()),
        }
    };
    match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ if bytes.contains(&0) => {
            Err("it holds NUL bytes, so it is binary or UTF-16; save it as UTF-8".into())
        }
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => str::from_utf8(rest).map(str::to_owned).map_err(|error| {
            let line = 1 + rest[..error.valid_up_to()].iter().filter(|byte| **byte == b'\n').count();
            format!("line {line} is not UTF-8; save it as UTF-8")
        }),
    }
}

/// What lies at the bottom of an error.
#[cfg(feature = "etcd")]
pub fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

#[cfg(all(test, feature = "server"))]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(printable("é\u{1b}[2J\r\n"), "é\\u{1b}[2J\\r\n");
    }
}
