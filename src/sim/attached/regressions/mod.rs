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

#[test]
fn a_forced_move_is_asked_anew_when_its_node_dies_meanwhile() {
    clean_run(include_str!("lost-while-stopping.toml"), 1021);
}

#[test]
fn a_forced_removal_whose_id_was_refused_gets_another() {
    clean_run(include_str!("refused-while-stopping.toml"), 2511);
}

#[test]
fn a_forced_move_is_asked_anew_if_the_id_comes_back_unseen() {
    clean_run(include_str!("id-back-unseen.toml"), 1325);
}

#[test]
fn a_replacement_that_is_reported_before_the_first_sync_counts() {
    clean_run(include_str!("replacement-before-sync.toml"), 2456);
}

#[test]
fn a_replacement_that_was_only_ever_lost_is_asked_for_again() {
    clean_run(include_str!("replacement-born-lost.toml"), 2935);
}

#[test]
fn a_late_replacement_is_handed_over_to() {
    clean_run(include_str!("late-replacement.toml"), 714);
}

#[test]
fn a_handover_outlasts_an_attempt_to_move_its_replacement() {
    clean_run(include_str!("replacement-moved.toml"), 11711);
}

#[test]
fn a_fleet_drain_does_not_undo_a_later_drain() {
    clean_run(include_str!("drained-while-returning.toml"), 1470);
}

#[test]
fn an_uncordon_waits_for_every_id_of_the_cordon() {
    clean_run(include_str!("cordoned-twice.toml"), 10682);
}

#[test]
fn an_old_report_does_not_stand_in_for_an_uncordon() {
    clean_run(include_str!("cancelled-before-sync.toml"), 12995);
}

#[test]
fn a_stored_move_of_an_allocation_that_has_recovered_starts_first() {
    clean_run(include_str!("healthy-after-restart.toml"), 8646);
}

#[test]
fn a_move_that_is_held_back_is_looked_at_in_time() {
    clean_run(include_str!("held-between-calls.toml"), 9188);
}

#[test]
fn a_refusal_frees_no_budget_that_an_earlier_id_may_spend() {
    clean_run(include_str!("refused-under-new-id.toml"), 14508);
}

#[test]
fn an_inspection_from_an_earlier_drain_allows_no_release() {
    clean_run(include_str!("release-across-drains.toml"), 11369);
}

#[test]
fn a_later_tier_is_woken_although_the_drain_has_left_its_stage() {
    clean_run(include_str!("tier-of-an-earlier-stage.toml"), 13640);
}

#[test]
fn a_handover_is_finished_although_its_replacement_comes_of_an_earlier_id() {
    clean_run(include_str!("start-under-old-id.toml"), 901_154);
}
