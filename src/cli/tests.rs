//! What the commands say: their help, and every reason for waiting.

use std::collections::BTreeSet;

use unmoor_state::{explain::*, model::*, testing::*};

use super::{Cli, CommandFactory, Parser, explain::tree};
use crate::api::{
    Reason,
    wording::{Audience, samples::every_wait},
};

fn check(command: &clap::Command) {
    let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let examples: Vec<&str> = help.lines().filter_map(|line| line.trim().strip_prefix("Example: ")).collect();
    assert!(!examples.is_empty(), "{} has no example", command.get_name());
    for example in examples {
        let line = example.split(" > ").next().unwrap();
        let words = line
            .split('\'')
            .enumerate()
            .flat_map(|(at, part)| if at % 2 == 1 { vec![part] } else { part.split_whitespace().collect() });
        assert!(Cli::try_parse_from(words).is_ok(), "{example}");
    }
    assert!(
        command.get_arguments().all(|it| it.get_help().is_some()),
        "{} has an argument with no help",
        command.get_name()
    );
    for subcommand in command.get_subcommands().filter(|it| !it.is_hide_set()) {
        check(subcommand);
    }
}

#[test]
fn every_command_has_an_example_that_parses() {
    Cli::command().debug_assert();
    check(&Cli::command());
}

#[test]
fn explain_has_words_for_every_reason_and_the_manual_has_its_code() {
    let mut cluster = Cluster::default();
    let node = cluster.add_storage_node(1);
    cluster.run(register_volume("data", disk("data")));
    cluster.register("db", database(|_| {}));
    let alloc = cluster.active("db").remove(0);
    cluster.mount(&alloc, "data");
    let attachment = cluster.state.attachment(&volume("data"), node).unwrap();
    let manual = [include_str!("../../docs/drains.md"), include_str!("../../docs/volumes.md")].concat();
    let mut codes = BTreeSet::new();
    let mut texts = BTreeSet::new();
    for wait in every_wait(&attachment.key()) {
        let mut reason = Reason::alone(
            &cluster.state,
            &Waiter::Alloc(Waiting { alloc: alloc.clone(), wait: wait.clone() }),
            Audience::Operator,
        );
        if let Wait::Volume { cause, .. } = &wait {
            let claim = Waiter::Claim(attachment.clone(), ClaimReport { claim: None, wait: *cause.clone() });
            reason.because.push(Reason::alone(&cluster.state, &claim, Audience::Operator));
        }
        let mut lines = Vec::new();
        let root = reason.root();
        tree(&reason, 0, &mut lines);
        let shown = lines.join("\n");
        assert!(shown.contains(&root.text) && root.text.split(' ').count() > 4, "{shown}");
        assert_eq!(
            (shown.contains("next: "), shown.contains("fix: ")),
            (wait.next().is_some(), root.fix.is_some()),
            "{shown}"
        );
        assert!(codes.insert(root.code.clone()) && texts.insert(root.text.clone()), "{shown}");
        assert!(manual.contains(&format!("`{}`", root.code)), "the manual lacks {}", root.code);
        let is_tried = include_str!("../../tests/system/advice.rs").contains(&format!("{:?}", root.code));
        assert!(root.fix.is_none() || is_tried, "no test runs the fix of {}", root.code);
    }
    assert_eq!(codes.len(), 36);
}
