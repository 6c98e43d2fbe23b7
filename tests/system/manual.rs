//! The manual's walk-through, run as it is written.

use std::{env, path::Path, process::Command};

use crate::{nomad_cli::Nomad, support::*};

const PAGE: &str = include_str!("../../docs/patch-a-fleet.md");

fn blocks(language: &str) -> Vec<&'static str> {
    let fenced = PAGE.split("```").skip(1).step_by(2);
    fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

#[test]
fn patch_a_fleet_goes_from_nothing_to_a_standing_rule_with_the_nomad_cli() {
    let cluster = Cluster::prepare("");
    let Some(_) = Nomad::find(&cluster) else { return };
    // Only the address differs, so that the test cannot reach anyone's real cluster.
    let (host, _) = cluster.address.split_once(':').unwrap();
    let commands = blocks("sh").concat().replace("127.0.0.1", host);
    let nomad = env::var("NOMAD_BIN").unwrap_or("nomad".into());
    let script = format!(
        "set -e; trap 'kill $(jobs -p) 2> /dev/null || true' EXIT\nnomad() {{ command {nomad:?} \"$@\"; }}\n{commands}"
    );
    let path = format!("{}:{}", Path::new(UNMOOR).parent().unwrap().display(), env::var("PATH").unwrap());
    let mut shell = Command::new("timeout");
    shell
        .args(["180", "bash", "-c", &script])
        .env("PATH", path)
        .env_remove("UNMOOR_ADDR")
        .current_dir(cluster.path(""));
    let output = shell.output().unwrap();
    let text = printed(&output);
    assert!(output.status.success(), "{text}");
    for expected in ["of its window", "is complete: 4 of 4 nodes done", "rule patch", "| rebooting b2"] {
        assert!(text.contains(expected), "{expected}\n{text}");
    }
}

#[test]
fn the_file_for_real_machines_is_valid() {
    blocks("toml").concat().parse::<unmoor::Config>().unwrap();
}
