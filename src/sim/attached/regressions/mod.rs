//! Small scenarios, each of which fails on some of its seeds without one of the engine's safeguards.

use super::tests::clean_run;

fn holds(text: &str, seeds: u64) {
    for seed in 1..=seeds {
        clean_run(text, seed);
    }
}

#[test]
fn work_that_the_host_gives_up_early_keeps_its_claim_until_the_fence() {
    holds(include_str!("given-up-in-grace.toml"), 3);
}

#[test]
fn two_moves_in_doubt_do_not_wait_for_each_other() {
    holds(include_str!("moves-in-doubt.toml"), 6);
}

#[test]
fn a_fleet_drain_that_has_run_out_of_time_still_keeps_the_floor() {
    holds(include_str!("fleet-gave-up.toml"), 2);
}

#[test]
fn a_forced_removal_is_repeated_although_the_allocation_is_stopping() {
    holds(include_str!("stopping-on-a-dead-node.toml"), 1);
}

#[test]
fn a_drain_that_starts_over_moves_nothing_before_its_cordon() {
    holds(include_str!("drained-again.toml"), 3);
}

#[test]
fn an_old_report_that_a_sync_corrects_undoes_no_drain() {
    holds(include_str!("old-report-before-sync.toml"), 3);
}

#[test]
fn a_deadline_that_was_withdrawn_does_not_return_when_the_drain_ends() {
    clean_run(include_str!("deadline-withdrawn.toml"), 2072);
}

#[test]
fn a_handover_that_was_forced_for_a_while_is_finished() {
    clean_run(include_str!("handover-forced-for-a-while.toml"), 7);
}

#[test]
fn a_handover_outlasts_the_passing_loss_of_its_replacement() {
    clean_run(include_str!("replacement-returns.toml"), 2128);
}
