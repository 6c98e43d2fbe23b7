//! Each rule of unattended work is fed a bad history, and the nearest good one.

use std::rc::Rc;

use unmoor_state::{
    model::{HookPurpose::*, Resources},
    testing::secs,
};
use uuid::Uuid;

use super::{HookEnd::*, MaintenanceEvent::*, *};
use crate::sim::{
    checker::{DetachEffect, Timing},
    event::SimAlloc,
    scenario::{Jobs, RollTerms},
};

type History = Vec<(u64, Event)>;

/// The window is open from the second minute of the run to the end of the tenth.
const SETTINGS: &str = r#"
    webhook = true
    window = { from = "00:01", to = "00:10" }
    fencing = { max_per_hour = 1 }
    rules = [{ cooldown = "100s" }, {}]
"#;

fn id(roll: u128) -> FleetDrainId {
    Uuid::from_u128(roll).into()
}

fn at<E: Into<Event> + Copy>(time: u64, events: &[E]) -> History {
    events.iter().map(|event| (time, (*event).into())).collect()
}

fn started(roll: u128, edit: impl FnOnce(&mut RollTerms)) -> MaintenanceEvent {
    let mut terms = RollTerms { max_nodes: 1, ..RollTerms::default() };
    edit(&mut terms);
    RollStarted { roll: id(roll), terms }
}

fn began(roll: u128, node: NodeNo) -> MaintenanceEvent {
    NodeBegan { roll: id(roll), node }
}

fn back(roll: u128, node: NodeNo) -> MaintenanceEvent {
    NodeBack { roll: id(roll), node }
}

fn run(purpose: HookPurpose, roll: u128, node: NodeNo) -> MaintenanceEvent {
    HookBegan { purpose, roll: Some(id(roll)), node }
}

fn ended(purpose: HookPurpose, roll: u128, node: NodeNo, how: HookEnd) -> MaintenanceEvent {
    HookEnded { purpose, roll: Some(id(roll)), node, how }
}

fn serviced(roll: u128, node: NodeNo) -> [MaintenanceEvent; 4] {
    [began(roll, node), run(Step, roll, node), ended(Step, roll, node, Succeeded), back(roll, node)]
}

/// Five nodes, of which the even ones are in one rack and the odd ones in another.
fn after(extra_settings: &str, history: &History) -> Result<Checker, Violation> {
    let timing = Timing {
        shortest_loss: secs(20),
        longest_loss: secs(20),
        delivery: secs(1),
        deadline_slack: secs(2),
    };
    let settings = toml::from_str(&format!("{SETTINGS}{extra_settings}")).unwrap();
    let batch = Jobs { kind: crate::sim::scenario::Kind::Batch, count: 0, ..Jobs::default() };
    let mut checker = Checker::new(timing, DetachEffect::Fences, [Rc::new(batch)].into_iter())
        .with_maintenance(Some(settings));
    for node in 0..5 {
        checker.observe(secs(0), Event::Joined { node, capacity: Resources { cpu: 500, memory_mb: 500 } })?;
        checker.observe(secs(0), Racked { node, datacenter: 0, rack: node % 2 }.into())?;
    }
    history.iter().try_for_each(|(time, event)| checker.observe(secs(*time), *event))?;
    Ok(checker)
}

/// Each case has the words of the violation, a history that has it, and one that has none.
fn assert_caught(cases: Vec<(&str, History, History)>) {
    for (words, bad, good) in cases {
        let what = after("", &bad).err().map(|violation| violation.what).unwrap_or_default();
        assert!(what.contains(words), "{words}: {what}");
        assert_eq!(after("", &good).err(), None, "{words}");
    }
}

#[test]
fn a_node_begins_only_in_its_window_after_its_gate_and_while_its_roll_runs() {
    let windowed = |time| at(time, &[started(1, |terms| terms.has_window = true), began(1, 0)]);
    let stepped =
        |span| [at(1, &[Event::ClockStepped(ClockStep::Forward(secs(span)))]), windowed(100)].concat();
    let gated = |node, how, time| {
        let gate = at(1, &[started(1, |terms| terms.has_gate = true), ended(Gate, 1, node, how)]);
        [gate, at(time, &[began(1, 0)])].concat()
    };
    let paused = |last| at(1, &[started(1, |_| {}), RollPaused(id(1)), last, began(1, 0)]);
    assert_caught(vec![
        ("outside its window", windowed(59), windowed(60)),
        ("outside its window", windowed(601), windowed(600)),
        ("outside its window", stepped(510), stepped(490)),
        ("fresh success", gated(0, Failed, 1), gated(0, Succeeded, 1)),
        ("fresh success", gated(1, Succeeded, 1), gated(0, Succeeded, 1)),
        ("fresh success", gated(0, Succeeded, 3), gated(0, Succeeded, 2)),
        ("was paused", paused(Rebooted(4)), paused(RollResumed(id(1)))),
    ]);
}

#[test]
fn a_window_belongs_to_the_local_day_on_which_it_opens() {
    let window = toml::from_str("days = ['mon']\nfrom = '22:00'\nto = '05:00'\nutc_offset = -3").unwrap();
    let cases = [
        (0.99, false),
        (1.0, true),
        (7.99, true),
        (8.0, false),
        (25.0, false),
        (169.0, true),
        (-167.0, true),
    ];
    for (hour, is_open) in cases {
        assert_eq!(window::is_open(&window, hour * 3600.0), is_open, "{hour}");
    }
}

#[test]
fn no_more_nodes_and_racks_are_out_than_the_roll_and_the_rules_allow() {
    let two = |max_nodes| at(1, &[started(1, |terms| terms.max_nodes = max_nodes), began(1, 0), began(1, 1)]);
    let by_rack = started(1, |terms| *terms = RollTerms { max_nodes: 2, is_by_rack: true, ..*terms });
    let racks = |node| at(1, &[by_rack, began(1, 0), began(1, node)]);
    let soaked = |time, next| {
        [at(0, &[started(1, |terms| terms.soak = secs(30))]), at(0, &serviced(1, 0)), at(time, &[next])]
            .concat()
    };
    let rules = |second: Option<usize>| {
        let labels = at(1, &[LabelRaised { node: 0, rule: 0 }, LabelRaised { node: 1, rule: 1 }]);
        let rolls = [started(1, |terms| terms.rule = Some(0)), started(2, |terms| terms.rule = second)];
        [labels, at(1, &rolls), at(1, &[began(1, 0), began(2, 1)])].concat()
    };
    assert_caught(vec![
        ("1 other nodes of its roll", two(1), two(2)),
        ("another rack", racks(1), racks(2)),
        ("counted as out", soaked(28, began(1, 1)), soaked(29, began(1, 1))),
        ("last soak", soaked(28, RollComplete(id(1))), soaked(29, RollComplete(id(1)))),
        ("the rules had 1", rules(Some(1)), rules(None)),
    ]);
}

#[test]
fn a_step_runs_once_for_an_empty_node_which_is_back_only_after_it() {
    let out = |rest: &[History]| [at(1, &[started(1, |_| {}), began(1, 0)]), rest.concat()].concat();
    let step = run(Step, 1, 0);
    let working = |node| {
        let alloc = SimAlloc { id: Uuid::nil().into(), node, job: 0, index: 0 };
        out(&[at(1, &[Event::Started(alloc)]), at(1, &[step])])
    };
    let twice = |between: &[MaintenanceEvent]| out(&[at(1, &[step]), at(1, between), at(1, &[step])]);
    let failed = ended(Step, 1, 0, Failed);
    let resumed = RollResumed(id(1));
    let paused = |time| out(&[at(1, &[RollPaused(id(1))]), at(time, &[step])]);
    let returned = |how| out(&[at(1, &[step, ended(Step, 1, 0, how), back(1, 0)])]);
    let rebooted = |node| {
        let [began, step, success, back] = serviced(1, 0);
        at(1, &[started(1, |terms| terms.expects_reboot = true), began, step, success, Rebooted(node), back])
    };
    assert_caught(vec![
        ("no roll had it", out(&[at(1, &[run(Step, 1, 1)])]), out(&[at(1, &[step])])),
        ("had work", working(0), working(1)),
        ("without a resume", twice(&[failed]), twice(&[failed, resumed])),
        ("twice at once", twice(&[resumed]), twice(&[failed, resumed])),
        (
            "after a success",
            twice(&[failed, StepStored { roll: id(1), node: 0 }, resumed]),
            twice(&[failed, resumed]),
        ),
        ("was paused", paused(3), paused(2)),
        ("had not succeeded", returned(TimedOut), returned(Succeeded)),
        ("new boot", rebooted(1), rebooted(0)),
    ]);
    let crashed =
        out(&[at(1, &[step, ended(Step, 1, 0, CutOff)]), at(2, &[Event::ServerStarted, step.into()])]);
    assert!(after("", &crashed).is_err());
    assert!(after("safe_to_repeat = true", &crashed).is_ok());
}

#[test]
fn a_rule_takes_a_node_again_only_once_it_has_stopped_matching_and_cooled_down() {
    let raised = LabelRaised { node: 0, rule: 0 };
    let of_rule = |roll| started(roll, |terms| terms.rule = Some(0));
    let again = |between: &[MaintenanceEvent], time| {
        let first = [at(1, &[raised, of_rule(1)]), at(1, &serviced(1, 0)), at(1, &[RollComplete(id(1))])];
        [first.concat(), at(2, between), at(time, &[of_rule(2), began(2, 0)])].concat()
    };
    let anew = [LabelCleared(0), raised];
    assert_caught(vec![
        ("never matched", at(1, &[of_rule(1), began(1, 0)]), at(1, &[raised, of_rule(1), began(1, 0)])),
        ("stopped matching", again(&[], 200), again(&anew, 200)),
        ("cooldown", again(&anew, 99), again(&anew, 100)),
    ]);
}

#[test]
fn a_fence_needs_a_lost_minority_no_brake_room_in_the_hour_and_a_success() {
    let fence = |node| run(Fence, 0, node);
    let cut_off = |nodes: usize, rest: &[History]| {
        let cuts: Vec<Event> = (0..nodes).map(Event::Disconnected).collect();
        [at(1, &cuts), rest.concat()].concat()
    };
    let once = |nodes| cut_off(nodes, &[at(40, &[fence(0)])]);
    let braked = |is_held| cut_off(2, &[at(40, &[Braked { node: 1, is_held }, fence(0)])]);
    let second = |time| cut_off(2, &[at(40, &[fence(0)]), at(time, &[fence(1)])]);
    let declared = |how| cut_off(1, &[at(40, &[fence(0), ended(Fence, 0, 0, how), DeclaredOffByHook(0)])]);
    assert_caught(vec![
        ("in touch", once(0), once(1)),
        ("3 nodes were cut off", once(3), once(2)),
        ("brake", braked(true), braked(false)),
        ("within an hour", second(3638), second(3639)),
        ("had not succeeded", declared(Failed), declared(Succeeded)),
    ]);
}

#[test]
fn in_the_end_rolls_are_complete_rules_have_run_and_the_webhook_knows() {
    let raised = LabelRaised { node: 0, rule: 0 };
    let cases = [
        ("never took entry 7", Notable { entry: 7 }, Notified { entry: 7 }),
        ("has not ended", started(1, |_| {}), RollComplete(id(1))),
        ("has not taken it", raised, LabelCleared(0)),
    ];
    for (words, owed, paid) in cases {
        let unfinished = |events: &[MaintenanceEvent]| after("", &at(1, events)).unwrap().unfinished_work();
        let what = unfinished(&[owed]).unwrap().what;
        assert!(what.contains(words), "{what}");
        assert_eq!(unfinished(&[owed, paid]), None, "{words}");
    }
}
