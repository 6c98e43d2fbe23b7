//! `[hooks.NAME]`.

use std::{collections::BTreeMap, path::Path, time::Duration};

use serde::Deserialize;
use unmoor_state::{
    drain::NodeField,
    maintenance::{Hook, InputPart, InputValue},
    model::Hidden,
};

use super::problem::{Problem, require, require_span};

const MAX_INPUT_LINES: usize = 64;
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct HookSection {
    command: Vec<String>,
    #[serde(with = "humantime_serde")]
    timeout: Option<Duration>,
    safe_to_repeat: bool,
    input: BTreeMap<String, Scalar>,
    input_files: BTreeMap<String, String>,
}

/// A fence agent's options include ports and switches, which nobody would think to quote.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text, a whole number, true or false")]
enum Scalar {
    Text(String),
    Number(i64),
    Flag(bool),
}

impl HookSection {
    pub fn checked(self) -> Result<Hook, Problem> {
        if let Some(timeout) = self.timeout {
            require_span(timeout, Duration::from_millis(10), MAX_TIMEOUT, "timeout")?;
        }
        let mut input = BTreeMap::new();
        for (key, value) in self.input {
            check_input_key(&key, "input")?;
            let template =
                parse_template(value).map_err(|text| Problem::new(format!("input.{key}"), text))?;
            input.insert(key, InputValue::Template(template));
        }
        for (key, file) in self.input_files {
            check_input_key(&key, "input_files")?;
            let dotted = format!("input_files.{key}");
            require(Path::new(&file).is_absolute(), &dotted, "must be an absolute path")?;
            require(!input.contains_key(&key), &dotted, "is also in `input`; keep one of them")?;
            input.insert(key, InputValue::File(file.into()));
        }
        require(input.len() <= MAX_INPUT_LINES, "input", format!("has more than {MAX_INPUT_LINES} keys"))?;
        check_command(&self.command, &input)?;
        Ok(Hook {
            command: Hidden(self.command),
            timeout: self.timeout,
            is_safe_to_repeat: self.safe_to_repeat,
            input,
        })
    }
}

fn check_command(command: &[String], input: &BTreeMap<String, InputValue>) -> Result<(), Problem> {
    let Some((program, arguments)) = command.split_first() else { return Ok(()) };
    let is_bare_name = !program.is_empty() && !program.contains('/');
    require(
        is_bare_name || Path::new(program).is_absolute(),
        "command",
        "must start with an absolute path, or with the name of a program on the PATH",
    )?;
    require(command.iter().all(|word| !word.contains('\0')), "command", "must hold no NUL character")?;
    let has_both = !arguments.is_empty() && !input.is_empty();
    require(
        !(has_both && is_fence_agent(program)),
        "command",
        "has arguments, and a fence agent that has any ignores its input; move them to `input`",
    )
}

fn is_fence_agent(program: &str) -> bool {
    program.rsplit('/').next().is_some_and(|name| name.starts_with("fence_"))
}

pub(super) fn check_as_fence(hook: &Hook) -> Result<(), Problem> {
    check_fence_action(hook)?;
    if !hook.command.0.first().is_some_and(|program| is_fence_agent(program)) {
        return Ok(());
    }
    // It would power off the same machine whichever node is lost, and free the claims of one that still runs.
    require(
        hook.input.values().any(names_the_node),
        "command",
        "is a fence agent, and nothing tells it which machine is lost; give it no arguments, and an `input` such as \
         { ip = \"${name}.bmc.example.com\" }",
    )
}

fn names_the_node(value: &InputValue) -> bool {
    let InputValue::Template(parts) = value else { return false };
    parts.iter().any(|part| match part {
        InputPart::Text(_) | InputPart::Field(_, NodeField::Datacenter | NodeField::Class) => false,
        InputPart::NodeId | InputPart::Field(..) => true,
    })
}

/// A fence agent also exits with 0 for actions that leave the machine running.
fn check_fence_action(hook: &Hook) -> Result<(), Problem> {
    let (key, action) = match hook.input.get("action") {
        Some(InputValue::Template(parts)) => match &parts[..] {
            [InputPart::Text(action)] => ("input.action", &*action.0),
            _ => ("input.action", ""),
        },
        Some(InputValue::File(_)) => ("input_files.action", ""),
        None => return Ok(()),
    };
    let cuts_power = action.eq_ignore_ascii_case("off") || action.eq_ignore_ascii_case("reboot");
    require(
        cuts_power,
        key,
        format!("has the action {action:?}, which does not power a machine off; use \"off\""),
    )
}

fn check_input_key(key: &str, table: &str) -> Result<(), Problem> {
    let is_plain =
        !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '-'));
    require(is_plain, table, format!("has the key {key:?}; a key is letters, digits, _ and -"))
}

/// Splits text such as `${name}.bmc.example.com`.
fn parse_template(value: Scalar) -> Result<Vec<InputPart>, String> {
    let text = match value {
        Scalar::Text(text) => text,
        Scalar::Number(number) => number.to_string(),
        Scalar::Flag(flag) => u8::from(flag).to_string(),
    };
    if text.contains(char::is_control) {
        return Err("must be one line".into());
    }
    let mut parts = Vec::new();
    let mut rest = &*text;
    while let Some((before, after)) = rest.split_once("${") {
        let (key, after) = after.split_once('}').ok_or("has a `${` with no `}`")?;
        parts.push(InputPart::Text(Hidden(before.into())));
        parts.push(match key {
            "id" => InputPart::NodeId,
            _ => InputPart::Field(key.into(), key.parse().map_err(|why| format!("is wrong: {why}"))?),
        });
        rest = after;
    }
    parts.push(InputPart::Text(Hidden(rest.into())));
    Ok(parts)
}
