//! What the commands say: their help, and every reason for waiting.

use std::{collections::BTreeSet, iter::successors};

use unmoor_state::{explain::*, model::*, testing::*};

use super::{Cli, CommandFactory, Parser, explain::tree};
use crate::api::Reason;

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
    command.get_subcommands().filter(|it| !it.is_hide_set()).for_each(check);
}

#[test]
fn every_command_has_an_example_that_parses() {
    Cli::command().debug_assert();
    check(&Cli::command());
}

/// The variant after this one. A new variant has to get its place here, or this does not compile.
fn next_blocker(blocker: &ClaimBlocker, at: &AttachmentKey) -> Option<ClaimBlocker> {
    let until = Timestamp::MAX;
    let kind = CallKind::Unpublish;
    let failure = Failure {
        kind,
        via: None,
        code: Code::Internal,
        message: "busy".into(),
        count: 4,
        at: until,
        located: false,
        retry_now: false,
    };
    Some(match blocker {
        ClaimBlocker::InUse => ClaimBlocker::Stopping,
        ClaimBlocker::Stopping => ClaimBlocker::Disconnected,
        ClaimBlocker::Disconnected => ClaimBlocker::Brake,
        ClaimBlocker::Brake => ClaimBlocker::Patience { until },
        ClaimBlocker::Patience { .. } => ClaimBlocker::Manual,
        ClaimBlocker::Manual => ClaimBlocker::Unfenced { until: Some(until) },
        ClaimBlocker::Unfenced { .. } => ClaimBlocker::Due(kind),
        ClaimBlocker::Due(_) => ClaimBlocker::Unanswered { kind, until },
        ClaimBlocker::Unanswered { .. } => ClaimBlocker::Failed { failure, retry: Retry::At(until) },
        ClaimBlocker::Failed { .. } => ClaimBlocker::NoController { plugin: PLUGIN.into() },
        ClaimBlocker::NoController { .. } => ClaimBlocker::OwedElsewhere(at.clone()),
        ClaimBlocker::OwedElsewhere(_) => return None,
    })
}

/// As [`next_snag`]. A wait for a volume is gone through with every snag.
fn next_wait(wait: &Wait, at: &AttachmentKey) -> Option<Wait> {
    let until = Timestamp::MAX;
    let node = at.node;
    let other = AllocId::MAX;
    let for_volume = |blocker| {
        let cause = ClaimWait {
            at: at.clone(),
            node_name: "a".into(),
            blocker,
            yields_to_force: true,
            holder: Holder::Finished,
        };
        Wait::Volume { holder: None, cause: Box::new(cause) }
    };
    Some(match wait {
        Wait::InHand => Wait::TooFewHealthy { healthy: 2, floor: 2 },
        Wait::TooFewHealthy { .. } => Wait::MayNotMigrate,
        Wait::MayNotMigrate => Wait::NoRoom(PlacementFailure::default()),
        Wait::NoRoom(_) => Wait::BatchRunning,
        Wait::BatchRunning => Wait::EarlierStage(Stage::Work),
        Wait::EarlierStage(_) => Wait::EarlierTier { first: other },
        Wait::EarlierTier { .. } => Wait::HandingOver { to: other },
        Wait::HandingOver { .. } => Wait::Stopping,
        Wait::Stopping => Wait::StopUnverified("no permission".into()),
        Wait::StopUnverified(_) => Wait::RolloutInFlight { unready: 2 },
        Wait::RolloutInFlight { .. } => Wait::RolloutFailed,
        Wait::RolloutFailed => Wait::NotYetHealthy,
        Wait::NotYetHealthy => {
            Wait::CrashLoop(Crash { task: "main".into(), restarts: 2, last_exit: "exit code 1".into() })
        }
        Wait::CrashLoop(_) => Wait::Unhealthy,
        Wait::Unhealthy => Wait::RescheduleDelay { until },
        Wait::RescheduleDelay { .. } => Wait::NoAttemptsLeft,
        Wait::NoAttemptsLeft => Wait::Brake { node },
        Wait::Brake { .. } => Wait::NodeSilent { node, lost_at: Some(until) },
        Wait::NodeSilent { .. } => Wait::Unreported,
        Wait::Unreported => Wait::SelfFencing { node, until },
        Wait::SelfFencing { .. } => Wait::EndUnconfirmed { node },
        Wait::EndUnconfirmed { .. } => for_volume(ClaimBlocker::InUse),
        Wait::Volume { cause, .. } => {
            next_blocker(&cause.blocker, at).map_or(Wait::NeededByClaim, for_volume)
        }
        Wait::NeededByClaim => {
            Wait::VolumeBarred { volume: at.volume.clone(), bar: ClaimConflict::AttachedOtherwise }
        }
        Wait::VolumeBarred { .. } => return None,
    })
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
    for wait in successors(Some(Wait::InHand), |wait| next_wait(wait, &attachment.key())) {
        let mut reason = Reason::alone(
            &cluster.state,
            &Waiter::Alloc(Waiting { alloc: alloc.clone(), wait: wait.clone() }),
        );
        if let Wait::Volume { cause, .. } = &wait {
            let claim = Waiter::Claim(attachment.clone(), ClaimReport { claim: None, wait: *cause.clone() });
            reason.because.push(Reason::alone(&cluster.state, &claim));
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
