//! As much of HCL 1 as a policy needs, and its JSON form. HCL 2 parsers refuse its quoted keys and its commas.

use serde_json::Value;

const MAX_DEPTH: usize = 16;

#[derive(Debug, PartialEq)]
pub enum Item {
    Text(String),
    List(Vec<Item>),
    /// A block's labels are keys of nested objects. A key may come more than once.
    Object(Vec<(String, Item)>),
}

pub fn parse(text: &str) -> Result<Vec<(String, Item)>, String> {
    if text.contains('\0') {
        return Err("it holds NUL bytes, so it is binary or UTF-16; save it as UTF-8".into());
    }
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    if text.trim_start().starts_with('{') {
        let fields: serde_json::Map<String, Value> =
            serde_json::from_str(&text).map_err(|error| format!("it is not valid JSON: {error}"))?;
        return Ok(fields.into_iter().map(|(key, value)| (key, from_json(value))).collect());
    }
    let mut reader = Reader { rest: &text };
    reader.entries(None, 0).map_err(|problem| {
        let line = 1 + text[..text.len() - reader.rest.len()].matches('\n').count();
        let advice = if reader.rest.starts_with(['“', '”', '‘', '’', '\'']) {
            "; use straight double quotes"
        } else {
            ""
        };
        format!("line {line}: {problem}{advice}")
    })
}

fn from_json(value: Value) -> Item {
    match value {
        Value::String(text) => Item::Text(text),
        Value::Array(items) => Item::List(items.into_iter().map(from_json).collect()),
        Value::Object(fields) => {
            Item::Object(fields.into_iter().map(|(key, value)| (key, from_json(value))).collect())
        }
        other => Item::Text(other.to_string()),
    }
}

struct Reader<'a> {
    rest: &'a str,
}

impl Reader<'_> {
    fn skip_whitespace_and_comments(&mut self) -> Result<(), &'static str> {
        loop {
            self.rest = self.rest.trim_start();
            self.rest = match self.rest {
                rest if rest.starts_with('#') || rest.starts_with("//") => {
                    rest.split_once('\n').map_or("", |(_, after)| after)
                }
                rest if rest.starts_with("/*") => {
                    rest[2..].split_once("*/").ok_or("a comment is never closed")?.1
                }
                _ => return Ok(()),
            };
        }
    }

    fn eat(&mut self, mark: char) -> Result<bool, &'static str> {
        self.skip_whitespace_and_comments()?;
        let Some(rest) = self.rest.strip_prefix(mark) else { return Ok(false) };
        self.rest = rest;
        Ok(true)
    }

    /// A quoted text, or a bare word.
    fn word(&mut self) -> Result<String, &'static str> {
        if !self.eat('"')? {
            let end = self
                .rest
                .find(|c: char| !c.is_alphanumeric() && !"_-.".contains(c))
                .unwrap_or(self.rest.len());
            let (word, rest) = self.rest.split_at(end);
            self.rest = rest;
            if word.is_empty() {
                return Err("expected a name or a quoted text");
            }
            return Ok(word.to_owned());
        }
        let mut text = String::new();
        let mut chars = self.rest.chars();
        loop {
            match chars.next() {
                Some('"') => break,
                Some('\\') => text.extend(chars.next()),
                None | Some('\n') => return Err("a quoted text is never closed"),
                Some(c) => text.push(c),
            }
        }
        self.rest = chars.as_str();
        Ok(text)
    }

    fn entries(&mut self, end: Option<char>, depth: usize) -> Result<Vec<(String, Item)>, &'static str> {
        let mut entries = Vec::new();
        loop {
            self.skip_whitespace_and_comments()?;
            match end {
                None if self.rest.is_empty() => return Ok(entries),
                Some(_) if self.rest.is_empty() => return Err("a block is never closed"),
                Some(end) if self.eat(end)? => return Ok(entries),
                _ => entries.push(self.entry(depth)?),
            }
            self.eat(',')?;
        }
    }

    fn entry(&mut self, depth: usize) -> Result<(String, Item), &'static str> {
        let key = self.word()?;
        let is_value_next = self.eat('=')? || self.rest.starts_with('{');
        // At the limit on depth, `value` reports the error.
        if is_value_next || depth >= MAX_DEPTH {
            return Ok((key, self.value(depth + 1)?));
        }
        Ok((key, Item::Object(vec![self.entry(depth + 1)?])))
    }

    fn value(&mut self, depth: usize) -> Result<Item, &'static str> {
        if depth > MAX_DEPTH {
            return Err("it is nested more than 16 deep");
        }
        if self.eat('{')? {
            return self.entries(Some('}'), depth).map(Item::Object);
        }
        if !self.eat('[')? {
            return self.word().map(Item::Text);
        }
        let mut items = Vec::new();
        while !self.eat(']')? {
            items.push(self.value(depth + 1)?);
            if !self.eat(',')? && !self.rest.starts_with(']') {
                return Err("expected a comma or the end of the list");
            }
        }
        Ok(Item::List(items))
    }
}
