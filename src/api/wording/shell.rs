//! Quoting for commands that a person may paste into a shell.

use unmoor_state::model::{DEFAULT_NAMESPACE, VolumeKey};

/// A name as one word that a shell takes literally.
pub(crate) fn shell_word(name: &str) -> String {
    let is_plain = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if is_plain { name.into() } else { format!("'{}'", name.replace('\'', r"'\''")) }
}

/// A command's first operand. If the name looks like a flag, `--` precedes it, so no flag may follow.
pub(crate) fn shell_operand(name: &str) -> String {
    let word = shell_word(name);
    if name.starts_with('-') { format!("-- {word}") } else { word }
}

/// The arguments that name a record to the `nomad` CLI. No flag may follow them.
pub(crate) fn nomad_arguments(namespace: &str, id: &str) -> String {
    arguments("-namespace", namespace, id)
}

/// The arguments that name a volume to the `nomad` CLI. No flag may follow them.
pub(crate) fn nomad_volume(volume: &VolumeKey) -> String {
    nomad_arguments(&volume.namespace, &volume.id)
}

/// The arguments that name a volume to the `unmoor` CLI. No flag may follow them.
pub(crate) fn unmoor_volume(volume: &VolumeKey) -> String {
    arguments("--namespace", &volume.namespace, &volume.id)
}

fn arguments(namespace_flag: &str, namespace: &str, id: &str) -> String {
    let id = shell_operand(id);
    if namespace == DEFAULT_NAMESPACE {
        return id;
    }
    format!("{namespace_flag}={} {id}", shell_word(namespace))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_looks_like_a_flag_stays_an_operand() {
        let cases = [("data", "data"), ("a-b", "a-b"), ("--force", "-- --force"), ("-a b", "-- '-a b'")];
        for (name, expected) in cases {
            assert_eq!(shell_operand(name), expected);
        }
    }

    #[test]
    fn a_volume_is_quoted_for_the_shell_when_it_has_to_be() {
        assert_eq!(nomad_volume(&VolumeKey::new("default", "db-1")), "db-1");
        assert_eq!(unmoor_volume(&VolumeKey::new("team", "it's[2]")), r"--namespace=team 'it'\''s[2]'");
    }
}
