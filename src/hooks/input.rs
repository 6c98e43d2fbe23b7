//! A hook's standard input: one `key=value` a line, which is how the standard fence agents take their options.

use std::path::Path;

use unmoor_actors::HookCall;
use unmoor_state::{
    maintenance::{InputPart, InputValue},
    model::{HookPurpose, Labels},
};

use crate::{config::files::read_text, text::names_a_secret};

/// It fits into a pipe, so a hook that never reads it blocks nothing.
const MAX_INPUT_BYTES: usize = 4096;
const MAX_NODE_VALUE_BYTES: usize = 255;

pub(super) struct Input {
    pub text: String,
    /// To be removed from the output.
    pub secrets: Labels,
}

impl Input {
    pub fn of(call: &HookCall) -> Result<Self, String> {
        let mut input = Self { text: String::new(), secrets: Labels::new() };
        // A fence agent's own default is to reboot.
        if call.purpose == HookPurpose::Fence && !call.hook.input.contains_key("action") {
            input.text += "action=off\n";
        }
        for (key, value) in &call.hook.input {
            let (text, is_secret) = match value {
                InputValue::Template(parts) => (fill_in(parts, call)?, names_a_secret(key)),
                InputValue::File(path) => (read_secret(path)?, true),
            };
            input.text += &format!("{key}={text}\n");
            if is_secret {
                input.secrets.insert(key.clone(), text);
            }
        }
        if input.text.len() > MAX_INPUT_BYTES {
            return Err(format!("its input is over the limit of {MAX_INPUT_BYTES} bytes"));
        }
        Ok(input)
    }
}

pub(super) fn read_secret(path: &Path) -> Result<String, String> {
    let text = read_text(path).map_err(|error| error.to_string())?;
    let secret = text.trim();
    if secret.is_empty() || secret.contains(char::is_control) {
        return Err(format!("{} must hold one line", path.display()));
    }
    Ok(secret.into())
}

fn fill_in(parts: &[InputPart], call: &HookCall) -> Result<String, String> {
    let mut text = String::new();
    for part in parts {
        text += match part {
            InputPart::Text(literal) => &literal.0,
            InputPart::NodeId => plain_value("id", Some(&call.node_id))?,
            InputPart::Field(key, field) => plain_value(key, field.value_in(&call.node))?,
        };
    }
    Ok(text)
}

/// A node chooses its own labels. A fence agent passes them on to other programs, and splits them at commas and spaces
/// into several machines.
fn plain_value<'v>(key: &str, value: Option<&'v str>) -> Result<&'v str, String> {
    let value = value.filter(|value| !value.is_empty()).ok_or_else(|| format!("the node has no {key}"))?;
    let is_plain = value.starts_with(|c: char| c.is_ascii_alphanumeric())
        && value.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-' | ':'))
        && value.len() <= MAX_NODE_VALUE_BYTES;
    if !is_plain {
        return Err(format!(
            "the node's {key} is not fit for a hook's input; it must be a letter or digit, and then those or . _ - :"
        ));
    }
    Ok(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_add_a_line_a_flag_or_a_machine() {
        for value in ["10.0.0.7", "i-0abc_1", "fd00::7"] {
            assert_eq!(plain_value("meta.bmc", Some(value)), Ok(value));
        }
        for value in ["a\naction=on", "-h", "a,b", "a b", "$(id)", "../a", "\"a\"", "é", "", &"a".repeat(256)]
        {
            assert!(plain_value("meta.bmc", Some(value)).unwrap_err().contains("meta.bmc"), "{value}");
        }
    }
}
