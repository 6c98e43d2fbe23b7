//! Whole attached runs.

use super::{report::Report, *};
use crate::{
    config::TomlFile,
    sim::{self, Mode, search::try_text},
};

const SAMPLE: &str = include_str!("../../../config/scenarios/attached.toml");
const SMALL: &str = "mode = \"attached\"\n[[groups]]\ncount = 3\n";

fn scenario(text: &str) -> Result<Scenario, String> {
    Scenario::from_file(&TomlFile::new("s.toml", text)).map_err(|error| error.to_string())
}

pub(super) fn clean_run(text: &str, seed: u64) -> Report {
    let report = run(&scenario(text).unwrap(), seed).unwrap();
    if let Some(failure) = &report.violation {
        panic!("{}", failure.with_events(seed));
    }
    report
}

#[test]
fn every_promise_holds_with_random_hosts() {
    let findings = sim::search(1..33, &[Mode::Attached], || {});
    assert_eq!(findings.first().map(|finding| &finding.scenario), None);
}

#[test]
fn a_seed_gives_the_same_run_every_time_and_another_seed_does_not() {
    let [first, again, other] = [1, 1, 2].map(|seed| clean_run(SAMPLE, seed));
    assert!(first == again && first.events != other.events);
    let counts = |report: &Report| {
        [report.drains_complete, report.refusals, report.releases, report.fences, report.engine_restarts]
    };
    assert!(counts(&first).iter().zip(counts(&other)).all(|(a, b)| a + b > 0), "{first:?} {other:?}");
}

#[test]
fn adopting_a_fleet_calls_nothing() {
    let report = clean_run(&format!("{SMALL}[[churn]]\nkind = \"restart\"\nevery = \"2m\""), 1);
    assert!(report.syncs > 1);
    assert_eq!((report.calls, report.inspections), (0, 0));
}

#[test]
fn a_release_with_no_fence_is_printed_as_a_file_that_fails_in_the_same_way() {
    let churn = "[[churn]]\nkind = \"partition\"\nevery = \"1m\"\n";
    let fenced = format!("{SMALL}volume = \"needs-fence\"\n{churn}");
    assert!(clean_run(&fenced, 1).fences > 0);

    let unfenced = format!("{fenced}[engine.volumes.lost]\nrelease = \"always\"\n");
    let finding = try_text(1, Mode::Attached, &unfenced).unwrap();
    assert!(
        finding.scenario.starts_with("# Seed 1 broke the promise \"one-writer\""),
        "{}",
        finding.scenario
    );
    let saved = scenario(&finding.scenario).unwrap();
    assert_eq!(run(&saved, saved.seed).unwrap().violation, Some(finding.violation));
}

#[test]
fn an_engine_that_does_not_catch_up_fails_the_run() {
    let churn = "[[churn]]\nkind = \"partition\"\n[[churn]]\nkind = \"drain\"\nat = \"9m\"\nevery = \"1s\"\n";
    let text = format!("settle = \"1m\"\n{SMALL}{churn}[host]\nstop_time = \"1h\"");
    let failure = run(&scenario(&text).unwrap(), 1).unwrap().violation.unwrap();
    assert_eq!((failure.promise, failure.at_seconds), ("progress", 660.0));
}

#[test]
fn every_random_scenario_is_valid_and_follows_from_its_seed() {
    for seed in (0..300).chain([i64::MAX as u64]) {
        assert_eq!(scenario(&scenario_text(seed)).unwrap().seed, seed);
        assert_eq!(scenario_text(seed), scenario_text(seed));
    }
}

#[test]
fn an_attached_scenario_cannot_load_a_server() {
    let error = sim::Scenario::from_file(&TomlFile::new("s.toml", SMALL)).unwrap_err().to_string();
    assert!(
        error.contains("s.toml:1: `mode` is \"attached\", which only `unmoor simulate` can run"),
        "{error}"
    );
}

#[test]
fn a_bad_scenario_is_refused_with_its_line() {
    let before = |keys: &str| format!("{keys}\n{SMALL}");
    let after = |keys: &str| format!("{SMALL}{keys}");
    let churn = |keys: &str| format!("{SMALL}[[churn]]\nkind = \"death\"\n{keys}");
    let cases = [
        ("mode = \"attached\"".into(), "s.toml:1: `groups` is missing"),
        ("mode = \"atached\"".into(), "did you mean `attached`?"),
        (before("nodes = 101"), "s.toml:1: `nodes` must be from 1 to 100"),
        (before("capacity = 0"), "s.toml:1: `capacity` must be"),
        (before("duration = \"2d\""), "s.toml:1: `duration` must be"),
        (before("nodes = 1\ncapacity = 2"), "s.toml:5: `groups.count` does not fit"),
        (
            after("[[groups]]\nname = \"b\"\ncount = 4000000000"),
            "s.toml:6: `groups.count` takes the run over",
        ),
        (after("[[groups]]\nname = \"group\""), "s.toml:5: `groups.name` is used twice"),
        (after("name = \"a\\n\""), "s.toml:4: `groups.name` must have"),
        (after("max_parallel = 0"), "s.toml:4: `groups.max_parallel` must be"),
        (after("start_first = true\nkeeps_ids = true"), "s.toml:4: `groups.start_first` runs two"),
        (
            after("type = \"batch\"\nvolume = \"needs-fence\""),
            "s.toml:5: `groups.volume` is only for a service",
        ),
        (after("[host]\nstop_time = \"1year\""), "s.toml:5: `host.stop_time` must be"),
        (after("[host.faults]\nhang = nan"), "s.toml:5: `host.faults.hang` must be from 0 to 1"),
        (after("[host.faults]\nhangs = 1"), "s.toml:5: unknown key `hangs`; did you mean `hang`?"),
        (after("[host]\nfeed = \"ordered\"\nfaults.repeated_report = 1"), "needs `feed = \"versioned\"`"),
        (after("[engine.attach]\nheartbeats = true"), "s.toml:5: `engine.attach.heartbeats` cannot be"),
        (after("[engine.drain]\nwhen_no_room = \"stop\""), "s.toml:5: `engine.drain.when_no_room` has no"),
        (churn("every = \"0s\""), "s.toml:6: `churn.every` is over the limit"),
        (churn("at = \"10m\""), "s.toml:6: `churn.at` must be less than `duration`"),
        (churn("step = true"), "s.toml:6: `churn.step` means nothing for this kind"),
    ];
    for (text, expected) in cases {
        let error = scenario(&text).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn the_verdict_says_why_a_group_dipped_and_a_drain_was_slow() {
    let text = "mode = 'attached'\nnodes = 3\ngroups = [{ name = 'web', count = 6 }]\n\
                churn = [{ kind = 'drain', at = '10s' }]";
    let report = clean_run(text, 1);
    let [_, dip, drain] = report.verdict.rows(None).map(|(_, text)| text);
    assert!(dip.starts_with("web fell to 5 of 6 healthy, at its floor of 5"), "{dip}");
    assert!(dip.contains("1 drained from"), "{dip}");
    assert!(drain.contains(" took ") && drain.contains("Its longest wait"), "{drain}");
    assert!(sim::page("a", &report.summary()).unwrap().contains(&dip));
}
