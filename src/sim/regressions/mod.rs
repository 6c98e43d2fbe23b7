//! Small scenarios, each of which fails without one of the engine's safeguards.

use super::tests::clean_run;

fn holds(text: &str, seeds: u64) {
    for seed in 1..=seeds {
        clean_run(text, seed);
    }
}

#[test]
fn a_clock_step_moves_no_deadline() {
    holds(include_str!("clock-step-deadline.toml"), 2);
}

#[test]
fn a_clock_step_lets_in_no_second_writer() {
    holds(include_str!("clock-step-two-writers.toml"), 2);
}

#[test]
fn a_late_report_spends_no_budget() {
    holds(include_str!("late-report.toml"), 4);
}

#[test]
fn a_hung_commit_fails_health_and_writes() {
    holds(include_str!("hung-commit.toml"), 1);
}

#[test]
fn a_slow_placer_holds_up_no_deadline() {
    holds(include_str!("slow-placer.toml"), 3);
}

#[test]
fn a_scale_in_keeps_the_right_allocations() {
    holds(include_str!("scale-in.toml"), 3);
}

#[test]
fn a_start_first_move_keeps_the_floor() {
    holds(include_str!("start-first.toml"), 4);
}

#[test]
fn a_fleet_drains_deadline_keeps_the_floor() {
    holds(include_str!("fleet-deadline.toml"), 3);
}

#[test]
fn an_attach_that_failed_and_landed_strands_no_disk() {
    holds(include_str!("attach-in-doubt.toml"), 3);
}

#[test]
fn the_capacity_of_a_refused_plan_goes_to_the_next_job() {
    holds(include_str!("refused-plan.toml"), 4);
}

#[test]
fn batch_work_that_stopped_itself_runs_again_despite_a_deadline() {
    holds(include_str!("self-fenced-batch.toml"), 2);
}

#[test]
fn the_drain_of_a_collected_node_ends() {
    holds(include_str!("collected-node.toml"), 1);
}

#[test]
fn a_drain_waits_for_work_that_the_server_has_forgotten() {
    clean_run(include_str!("forgotten-work.toml"), 13313);
}

#[test]
fn a_majority_that_is_drained_while_it_is_cut_off_is_not_fenced() {
    for seed in 1..=3 {
        assert_eq!(clean_run(include_str!("drained-while-cut-off.toml"), seed).maintenance.nodes_fenced, 0);
    }
}

#[test]
fn a_blocked_update_follows_its_budget() {
    clean_run(include_str!("blocked-update.toml"), 868);
}

#[test]
fn a_majority_that_is_collected_while_it_is_cut_off_is_not_fenced() {
    assert_eq!(clean_run(include_str!("collected-while-cut-off.toml"), 1).maintenance.nodes_fenced, 0);
}
