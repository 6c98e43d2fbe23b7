//! Reads a JSON object field by field. Whatever is set and left unread is refused by name, so
//! nothing that a caller asks for can be ignored by oversight.

use std::{cell::RefCell, rc::Rc, time::Duration};

use serde_json::{Map, Value};
use unmoor_state::model::Labels;

use super::job_file;
use crate::{
    api::Error,
    text::{clipped, named, nearest},
};

/// More problems than this would only bury the first ones.
const MAX_PROBLEMS: usize = 20;

pub struct Fields {
    /// Such as `Job.TaskGroups[web].`
    path: String,
    unread: Map<String, Value>,
    asked: Vec<&'static str>,
    problems: Rc<RefCell<Vec<String>>>,
}

/// What Go sends for a field that was not set.
fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Bool(true) => false,
        Value::Number(number) => number.as_u64() == Some(0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
    }
}

/// HCL lets a number or a boolean stand for its text.
fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

impl Fields {
    /// What `reader` makes of the body, or every problem with it.
    pub fn gather<T>(body: Value, reader: impl FnOnce(&mut Self) -> T) -> Result<T, Vec<String>> {
        let Value::Object(unread) = body else { return Err(vec!["the body must be a JSON object".into()]) };
        let problems = Rc::new(RefCell::new(Vec::new()));
        let value =
            reader(&mut Self { path: String::new(), unread, asked: Vec::new(), problems: problems.clone() });
        let problems = problems.take();
        if problems.is_empty() { Ok(value) } else { Err(problems) }
    }

    pub fn read<T>(body: Value, reader: impl FnOnce(&mut Self) -> T) -> Result<T, Error> {
        Self::gather(body, reader).map_err(|problems| Error::invalid(problems.join("; ")))
    }

    pub fn problem(&self, key: &str, problem: &str) {
        let mut problems = self.problems.borrow_mut();
        if problems.len() < MAX_PROBLEMS {
            problems.push(format!("{}{} {problem}", self.path, clipped(key, 128)));
        }
    }

    /// Like Go, this takes a name in any letter case.
    fn take(&mut self, key: &'static str) -> Option<Value> {
        self.asked.push(key);
        let found = self.unread.keys().find(|name| name.eq_ignore_ascii_case(key))?.clone();
        self.unread.remove(&found)
    }

    fn convert<T>(
        &mut self,
        key: &'static str,
        expected: &str,
        convert: impl FnOnce(Value) -> Option<T>,
    ) -> Option<T> {
        let converted = convert(self.take(key)?);
        if converted.is_none() {
            self.problem(key, &format!("must be {expected}"));
        }
        converted
    }

    /// Fields that the server fills in, or that change no behaviour.
    pub fn ignore(&mut self, keys: &[&'static str]) {
        for key in keys {
            self.take(key);
        }
    }

    /// Whether any field that is still unread is set.
    pub fn has_more(&self) -> bool {
        !self.unread.values().all(is_blank)
    }

    /// Refuses the whole object, in place of each of its fields.
    pub fn refuse(mut self, problem: &str) {
        self.unread.clear();
        self.path.pop();
        self.problem("", problem);
    }

    /// `None` for an empty text too.
    pub fn text(&mut self, key: &'static str) -> Option<String> {
        self.convert(key, "text", |value| value.as_str().map(String::from)).filter(|text| !text.is_empty())
    }

    pub fn flag(&mut self, key: &'static str) -> Option<bool> {
        self.convert(key, "true or false", |value| value.as_bool())
    }

    pub fn integer(&mut self, key: &'static str) -> Option<i64> {
        self.convert(key, "a whole number", |value| value.as_i64())
    }

    pub fn count<T: TryFrom<i64>>(&mut self, key: &'static str) -> Option<T> {
        let number = self.integer(key)?;
        let count = T::try_from(number).ok();
        if count.is_none() {
            self.problem(
                key,
                &format!(
                    "is {number}, but {}",
                    if number < 0 { "cannot be negative" } else { "that is too large" }
                ),
            );
        }
        count
    }

    /// `None` for 0 too, where that is how Go says "not set".
    pub fn positive<T: TryFrom<i64> + Default + PartialEq>(&mut self, key: &'static str) -> Option<T> {
        self.count(key).filter(|count| *count != T::default())
    }

    pub fn duration(&mut self, key: &'static str) -> Option<Duration> {
        let nanos = |value: Value| u64::try_from(value.as_i64()?).ok().map(Duration::from_nanos);
        self.convert(key, "a number of nanoseconds, and not negative", nanos)
    }

    pub fn positive_duration(&mut self, key: &'static str) -> Option<Duration> {
        self.duration(key).filter(|span| !span.is_zero())
    }

    pub fn choice<T: Copy>(&mut self, key: &'static str, options: &[(&str, T)]) -> Option<T> {
        let text = self.text(key)?;
        let chosen = named(options, &text);
        if chosen.is_none() {
            let names: Vec<String> = options.iter().map(|(name, _)| format!("{name:?}")).collect();
            self.problem(
                key,
                &format!("{:?} is not supported; use {}", clipped(&text, 64), names.join(" or ")),
            );
        }
        chosen
    }

    pub fn texts(&mut self, key: &'static str) -> Vec<String> {
        self.convert(key, "a list of strings", |value| value.as_array()?.iter().map(scalar).collect())
            .unwrap_or_default()
    }

    pub fn labels(&mut self, key: &'static str) -> Labels {
        let labels = |value: Value| {
            value.as_object()?.iter().map(|(key, value)| Some((key.clone(), scalar(value)?))).collect()
        };
        self.convert(key, "an object whose values are strings", labels).unwrap_or_default()
    }

    fn child(&self, name: &str, value: Value) -> Option<Self> {
        let Value::Object(unread) = value else { return None };
        Some(Self {
            path: format!("{}{name}.", self.path),
            unread,
            asked: Vec::new(),
            problems: self.problems.clone(),
        })
    }

    pub fn object(&mut self, key: &'static str) -> Option<Self> {
        let value = self.convert(key, "an object", |value| value.is_object().then_some(value))?;
        self.child(key, value)
    }

    /// The objects of a map, with their keys.
    pub fn named_objects(&mut self, key: &'static str) -> Vec<(String, Self)> {
        let map = |value: Value| match value {
            Value::Object(items) if items.values().all(Value::is_object) => Some(items),
            _ => None,
        };
        let items = self.convert(key, "an object of objects", map).unwrap_or_default();
        let child = |(name, item): (String, Value)| {
            self.child(&format!("{key}[{}]", clipped(&name, 128)), item).map(|fields| (name, fields))
        };
        items.into_iter().filter_map(child).collect()
    }

    /// The objects of a list. Messages call each by its `Name` if it has one.
    pub fn objects(&mut self, key: &'static str) -> Vec<Self> {
        let list = |value: Value| match value {
            Value::Array(items) if items.iter().all(Value::is_object) => Some(items),
            _ => None,
        };
        let items = self.convert(key, "a list of objects", list).unwrap_or_default();
        let child = |(at, item): (usize, Value)| {
            let name = item["Name"].as_str().map_or(at.to_string(), |name| clipped(name, 128).to_owned());
            self.child(&format!("{key}[{name}]"), item)
        };
        items.into_iter().enumerate().filter_map(child).collect()
    }
}

impl Drop for Fields {
    fn drop(&mut self) {
        for key in
            self.unread.iter().filter(|(_, value)| !is_blank(value)).map(|(key, _)| key).take(MAX_PROBLEMS)
        {
            if let Some(advice) = job_file::advice_for(&format!("{}{key}", self.path)) {
                self.problem(key, &format!("is not supported by unmoor; {advice}"));
                continue;
            }
            let is_close = |known: &&str| {
                strsim::damerau_levenshtein(&known.to_lowercase(), &clipped(key, 128).to_lowercase()) <= 2
            };
            match nearest(key, self.asked.iter().copied()).filter(is_close) {
                Some(known) => self.problem(key, &format!("is not a field; did you mean {known}?")),
                None => self.problem(key, "is not supported by unmoor; remove it"),
            }
        }
    }
}
