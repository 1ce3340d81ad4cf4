//! A short search, and the shrinking of a finding.

use std::process::Command;

/// The seeds among the first 300 in which a check still fails. `docs/testing.md` has their kinds.
const OPEN: &[u64] = &[146, 284];

fn twins(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_twins"))
        .args(arguments)
        .output()
        .unwrap();
    assert!(
        output.stderr.is_empty(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_short_search_finds_only_what_is_known() {
    let printed = twins(&["--seeds", "300", "--no-shrinking"]);
    let seed = |line| serde_json::from_str::<serde_json::Value>(line).ok()?["seed"].as_u64();
    assert_eq!(
        Vec::from_iter(printed.lines().filter_map(seed)),
        OPEN,
        "{printed}"
    );
}

#[test]
fn a_finding_shrinks_to_a_world_that_fails_again() {
    let printed = twins(&["--seeds", "1", "--first", &OPEN[0].to_string()]);
    let world = printed.lines().nth(1).unwrap();
    assert_eq!(twins(&["--no-shrinking", "--world", world]), printed);
}

fn assert_passes(world: &str) {
    let printed = twins(&["--no-shrinking", "--world", world]);
    assert_eq!(printed.trim(), "0 findings in 1 worlds");
}

#[test]
fn a_call_that_has_waited_for_its_token_may_still_be_the_probe() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":429},"share":0.085},
        "calls":{"accounts":1,"count":910,"has_priorities":true,"latency":40.0,"rate":0.33,"routes":1},
        "features":{"one_attempt":true,"pacing":true},"logins":{"latency":0.12,"lifetime":190.0},"off":"Pacing","seed":5111}"#,
    );
}

#[test]
fn calls_that_are_refused_while_others_pass_wait_behind_those() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":429},"share":0.14},
        "calls":{"accounts":1,"count":1300,"has_priorities":true,"latency":0.22,"rate":180.0,"routes":1},
        "features":{"pacing":true},"off":"Pacing",
        "quota":{"by":"Tier","has_costs":true,"size":601,"stated":"Zeros","window":60.0},"seed":1186}"#,
    );
}

#[test]
fn the_copy_of_a_read_that_hangs_may_be_the_probe() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":100,"deadlines":[0.5,12.051],"latency":0.034,"routes":1},
        "features":{"breaker":true,"pacing":true},"fleet":{"hangs":true,"members":1},"off":"Pacing",
        "outage":{"fault":"Silent","from":0.0,"length":4.7},"seed":927}"#,
    );
}

#[test]
fn a_few_quick_failures_are_no_outage_while_the_backlog_waits_for_slow_answers() {
    assert_passes(
        r#"{"bad_few":{"by":"Size","fault":{"Status":503},"share":0.063},
        "calls":{"accounts":1,"count":100,"latency":36.0,"rate":330.0,"routes":1},
        "features":{"wait_for_ready":84.0},"off":"WaitForReady","seed":1091}"#,
    );
}

#[test]
fn a_lost_answer_that_takes_no_longer_than_others_is_no_sign_of_overload() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":900,"deadlines":[0.1,1.7285],"has_priorities":true,"latency":0.019,"routes":1,"writes":1.0},
        "features":{"health_check":true,"pacing":true,"wait_for_ready":7.2},"lookups":{"lost":0.2},"off":"Pacing",
        "outage":{"fault":"Silent","from":0.2,"length":6.2},"seed":1877}"#,
    );
}

#[test]
fn one_requests_long_wait_sends_no_calls_to_a_replica_that_hangs() {
    assert_passes(
        r#"{"bad_few":{"by":"Size","fault":{"Status":503},"share":0.012,"wait":3000},
        "calls":{"accounts":1,"count":300,"latency":0.073,"rate":0.81,"routes":1},
        "features":{},"off":"Balancing","replicas":{"count":2,"faulty":[0.48,"Silent"]},"seed":6360}"#,
    );
}

#[test]
fn a_replica_that_refuses_all_is_no_refuge_from_slow_ones() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":100,"latency":40.0,"rate":16.0,"routes":1},
        "features":{"ejection":true,"one_attempt":true},"off":"Ejection","replicas":{"count":3,"faulty":[0.19,{"Status":404}]},"seed":9793}"#,
    );
}

#[test]
fn attempts_that_hang_do_not_keep_a_quota_unused() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":"Silent","share":0.3},
        "calls":{"accounts":1,"count":100,"latency":0.018,"rate":1100.0,"routes":1},
        "features":{"breaker":true,"pacing":true},"off":"Breaker","quota":{"by":"Tier","is_bucket":true,"size":28,"stated":"Rightly","window":1.0},"seed":7553}"#,
    );
}

#[test]
fn the_copy_of_a_read_that_hangs_avoids_replicas_that_have_hung() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":465,"latency":0.024,"rate":0.084,"routes":1},
        "features":{"ejection":true},"off":"Ejection","replicas":{"count":100,"faulty":[0.43,"Silent"]},"seed":12187}"#,
    );
}

#[test]
fn a_short_stall_does_not_use_up_the_attempts_of_hedged_calls() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":225,"latency":0.22,"rate":85.0,"routes":1},
        "features":{"hedging":true},"off":"Hedging","outage":{"fault":"Silent","from":0.2,"length":1.8},"seed":8332}"#,
    );
}

#[test]
fn a_call_with_little_time_tries_the_token_that_another_route_has_rejected() {
    assert_passes(
        r#"{"bad_few":{"by":"Route","fault":{"Status":401},"share":0.055},
        "calls":{"accounts":1,"count":519,"deadlines":[1.0,1.0],"latency":0.074,"rate":207.9,"routes":1},
        "features":{},"logins":{"is_at_server":true,"latency":1.7,"lifetime":170.0},"off":"Bearer","seed":9972}"#,
    );
}

#[test]
fn attempts_that_hang_do_not_keep_the_backlog_from_leaving() {
    assert_passes(
        r#"{"bad_few":{"by":"Size","fault":"Silent","share":0.015},
        "calls":{"accounts":1,"count":610,"latency":0.018,"routes":1},
        "features":{"wait_for_ready":100.0},"noise":0.29,"off":"WaitForReady","outage":{"fault":"Refused","from":0.0,"length":0.11},"seed":7124}"#,
    );
}

#[test]
fn a_member_does_not_stall_after_a_long_run_of_urgent_leases() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":1500,"has_priorities":true,"latency":0.2,"rate":70.0,"routes":1},
        "features":{"at_most":19,"pacing":true},"fleet":{"hangs":true,"members":1,"outage":[0.2,3.9]},"off":"Pacing","seed":15414}"#,
    );
}

#[test]
fn a_retry_backs_off_if_pacing_keeps_it_from_the_untried_tier() {
    assert_passes(
        r#"{"bad_few":{"by":"Route","fault":{"Status":503},"share":0.29},
        "calls":{"accounts":1,"count":100,"latency":0.051,"rate":0.97,"routes":2},
        "features":{"ejection":true,"pacing":true,"wait_for_ready":20.0},"off":"Ejection","quota":{"by":"Tier","size":2948,"spent_for":140.0,"stated":"Rightly","window":60.0},"replicas":{"count":3,"faulty":[0.22,"Silent"],"has_fallback":true},"seed":17021}"#,
    );
}

#[test]
fn a_replica_that_hangs_until_the_deadline_gets_few_calls() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":100,"deadlines":[1.0,2.548],"latency":0.032,"rate":0.018,"routes":1},
        "features":{"ejection":true},"off":"Balancing","replicas":{"count":2,"faulty":[0.19,"Silent"]},"seed":17529}"#,
    );
}

#[test]
fn a_replica_that_fails_quickly_attracts_no_calls_without_ejection() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":600,"latency":0.24,"rate":210.0,"routes":1},
        "features":{},"off":"Balancing","replicas":{"count":2,"faulty":[0.21,{"Status":500}]},"seed":17827}"#,
    );
}

#[test]
fn copies_do_not_overload_a_server_that_is_slow_for_all() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":1302,"deadlines":[1.0,1.0],"latency":0.094,"rate":130.20000000000002,"routes":1},
        "capacity":{"rate":140.0},"features":{"hedging":true},"logins":{"latency":1.9,"lifetime":54.0},"off":"Hedging","seed":30081}"#,
    );
}

#[test]
fn copies_leave_the_budget_to_the_retries_after_a_stall() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":910,"latency":0.059,"rate":110.0,"routes":1},
        "features":{"hedging":true},"off":"Balancing","outage":{"fault":"Silent","from":0.5,"length":3.1},"replicas":{"count":8,"faulty":[0.22,"Slow"]},"seed":31693}"#,
    );
}

#[test]
fn one_requests_long_wait_sends_no_calls_to_a_replica_that_refuses_them() {
    assert_passes(
        r#"{"bad_few":{"by":"Size","fault":{"Status":503},"share":0.025,"wait":60},
        "calls":{"accounts":1,"count":100,"latency":0.047,"rate":25.0,"routes":1},
        "features":{},"off":"Balancing","replicas":{"count":2,"faulty":[0.1,{"Status":429}]},"seed":31109}"#,
    );
}

#[test]
fn a_call_that_has_never_left_is_sent_when_its_wait_for_readiness_ends() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":100,"latency":0.069,"routes":1},
        "features":{"wait_for_ready":1.0},"noise":0.16,"off":"WaitForReady","outage":{"fault":"Refused","from":0.9,"length":0.23},"seed":33263}"#,
    );
}

#[test]
fn a_short_outage_of_many_replicas_does_not_use_up_the_budget() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":100,"latency":0.04,"routes":1},
        "features":{"pacing":true},"off":"Balancing","outage":{"fault":{"Status":503},"from":0.5,"length":0.41},"replicas":{"count":8},"seed":35117}"#,
    );
}

#[test]
fn a_short_outage_of_many_replicas_does_not_use_up_the_attempts() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":100,"latency":46.0,"rate":11.0,"routes":1},
        "features":{},"off":"Balancing","outage":{"fault":"Refused","from":0.0,"length":2.4},"replicas":{"count":100},"seed":31127}"#,
    );
}

#[test]
fn a_replica_that_sheds_is_kept_while_the_other_answers_only_404() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":3915,"deadlines":[1.0,1.0],"latency":0.054,"rate":391.5,"routes":1},
        "capacity":{"rate":87.0,"sheds":true},"features":{"ejection":true},"off":"Balancing","replicas":{"count":2,"faulty":[0.11,{"Status":404}]},"seed":30624}"#,
    );
}

#[test]
fn a_success_that_was_sent_after_the_refusals_opens_the_gate() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":429},"share":0.023,"wait":60},
        "calls":{"accounts":1,"count":450,"deadlines":[0.5,0.98],"latency":0.1,"rate":2300.0,"routes":1},
        "features":{"pacing":true},"off":"Pacing","seed":36814}"#,
    );
}

#[test]
fn one_slow_replica_does_not_hold_the_backlog_back() {
    assert_passes(
        r#"{"bad_few":{"by":"Size","fault":{"Status":503},"share":0.11},
        "calls":{"accounts":2,"count":690,"latency":0.075,"routes":1},
        "features":{"breaker":true},"logins":{"is_at_server":true,"is_through_layer":true,"latency":0.019},"off":"Bearer","outage":{"fault":"Refused","from":0.0,"length":0.84},"replicas":{"count":3,"faulty":[0.45,"Slow"]},"seed":37988}"#,
    );
}

#[test]
fn a_broken_route_of_a_large_set_leaves_the_quota_to_the_others() {
    assert_passes(
        r#"{"bad_few":{"by":"Route","fault":{"Status":503},"share":0.3},
        "calls":{"accounts":1,"count":700,"deadlines":[1.0,21.0465],"latency":0.031,"routes":2},
        "features":{"ejection":true,"pacing":true,"wait_for_ready":20.0},"off":"Ejection","quota":{"by":"Tier","size":40,"stated":"Rightly","window":1.0},"replicas":{"count":4096},"seed":36239}"#,
    );
}

#[test]
fn a_call_that_has_waited_for_a_login_has_tried_no_replica() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":100,"latency":0.014,"rate":200.0,"routes":1},
        "features":{},"logins":{"is_at_server":true,"is_through_layer":true,"latency":0.47,"lifetime":40.0},"off":"Balancing","replicas":{"count":3,"faulty":[0.16,"Silent"]},"seed":40613}"#,
    );
}

#[test]
fn quick_failures_eject_no_replica_whose_answers_are_still_to_come() {
    assert_passes(
        r#"{"bad_few":{"by":"Route","fault":{"Status":503},"share":0.12},
        "calls":{"accounts":1,"count":120,"latency":0.058,"rate":670.0,"routes":1},
        "features":{"ejection":true},"off":"Balancing","replicas":{"count":3,"faulty":[0.54,{"Status":429}]},"seed":40966}"#,
    );
}

#[test]
fn refusals_close_the_gate_of_a_bucket_that_they_have_just_named() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":220,"latency":1.2,"routes":1},
        "features":{"health_check":true,"pacing":true},"off":"HealthCheck","quota":{"by":"Route","size":295,"spent_for":7.1,"stated":"Zeros","window":1.0},"seed":38956}"#,
    );
}

#[test]
fn one_spent_channel_does_not_hold_the_others_for_its_whole_wait() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":495,"latency":0.069,"routes":1},
        "features":{"pacing":true},"fleet":{"hangs":true,"members":1},"off":"Fleet","quota":{"by":"Channel","size":14,"spent_for":940.0,"stated":"OnlyTheWait","window":10.0},"seed":38322}"#,
    );
}

#[test]
fn cuts_that_do_not_end_the_refusals_are_tested() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":350,"latency":0.074,"rate":410.0,"routes":1},
        "features":{"pacing":true},"noise":0.27,"off":"Pacing","quota":{"by":"Tier","size":20,"stated":"Zeros","window":1.0},"seed":41485}"#,
    );
}

#[test]
fn retries_return_to_replicas_that_were_down_a_moment_ago() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":350,"latency":0.17,"routes":1},
        "features":{},"off":"Balancing","outage":{"fault":"Refused","from":0.5,"length":0.68},"replicas":{"count":3,"faulty":[0.35,{"Status":500}]},"seed":34636}"#,
    );
}

#[test]
fn probes_do_not_walk_through_a_run_of_bad_calls() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":429},"share":0.47},
        "calls":{"accounts":1,"count":445,"has_priorities":true,"latency":0.053,"rate":7.4,"routes":1},
        "features":{"ejection":true,"pacing":true},"off":"Ejection","replicas":{"count":2,"has_fallback":true,"name":"NeverResolves"},"seed":38388}"#,
    );
}

#[test]
fn half_of_a_batch_that_fails_quickly_opens_no_circuit() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":375,"deadlines":[1.0,5.458500000000001],"latency":0.039,"routes":1},
        "features":{"at_most":200,"breaker":true,"pacing":true},"off":"Breaker","outage":{"fault":{"Status":503},"from":0.0,"length":180.0,"share":0.5},"seed":51119}"#,
    );
}

#[test]
fn a_fallback_does_not_make_a_replica_that_answers_only_404_the_better_one() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":430,"latency":0.024,"rate":840.0,"routes":2,"writes":1.0},
        "features":{"ejection":true},"lookups":{"is_through_layer":true,"lost":0.093},"off":"Ejection","replicas":{"count":2,"faulty":[0.18,{"Status":404}],"has_fallback":true},"seed":58880}"#,
    );
}

#[test]
fn retries_at_other_replicas_leave_the_budget_to_those_that_back_off() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":375,"latency":0.022,"routes":1},
        "features":{},"off":"Balancing","quota":{"by":"Tier","is_bucket":true,"size":195,"stated":"Not","window":1.0},"replicas":{"count":20},"seed":60007}"#,
    );
}

#[test]
fn a_retry_backs_off_while_pacing_finds_the_replicas_overloaded() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":350,"latency":0.99,"routes":1},
        "features":{"pacing":true},"off":"Balancing","outage":{"fault":{"Status":503},"from":0.5,"length":0.15},"replicas":{"count":8},"seed":59025}"#,
    );
}

#[test]
fn a_token_costs_a_member_of_a_fleet_no_second_turn() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":460,"deadlines":[1.0,5.183999999999999],"latency":0.056,"rate":84.0,"routes":1},
        "features":{"at_most":76,"pacing":true},"fleet":{"hangs":true,"members":1},"logins":{"latency":0.1,"lifetime":30.0},"off":"Bearer","seed":72784}"#,
    );
}

#[test]
fn the_copy_of_a_read_that_hangs_is_held_after_its_wait_for_readiness_too() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":235,"deadlines":[0.1,1.3165],"latency":0.011,"routes":1},
        "features":{"breaker":true,"wait_for_ready":2.8},"off":"WaitForReady","outage":{"fault":"Silent","from":0.2,"length":1.7},"seed":69963}"#,
    );
}

#[test]
fn a_spent_quota_sends_no_calls_to_replicas_that_hang() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":740,"latency":0.23,"routes":1},
        "features":{"ejection":true,"pacing":true},"off":"Ejection","quota":{"by":"Tier","size":17,"stated":"Zeros","window":1.0},"replicas":{"count":8,"faulty":[0.36,"Silent"],"has_fallback":true},"seed":62269}"#,
    );
}

#[test]
fn a_replica_that_has_only_ever_refused_is_not_preferred_to_slow_ones() {
    assert_passes(
        r#"{"calls":{"accounts":2,"count":330,"deadlines":[1.0,88.0],"gives_costs":true,"latency":40.0,"rate":46.0,"routes":1,"writes":0.2},
        "features":{"breaker":true,"ejection":true,"pacing":true},"off":"Breaker","replicas":{"count":3,"faulty":[0.49,{"Status":429}]},"seed":15595}"#,
    );
}

#[test]
fn a_call_leaves_the_backlog_when_its_wait_for_readiness_ends() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":100,"deadlines":[1.0,9.86],"latency":6.0,"routes":1},
        "features":{"health_check":true,"wait_for_ready":1.2},"off":"HealthCheck","outage":{"fault":"Refused","from":0.0,"length":0.23},"seed":70661}"#,
    );
}

#[test]
fn the_last_attempt_goes_to_the_fallback_of_a_large_set_that_is_down() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":100,"latency":0.14,"routes":1},
        "features":{},"logins":{"is_at_server":true,"is_through_layer":true,"latency":0.039},"off":"Bearer","outage":{"fault":"Refused","from":0.2,"length":530.0},"replicas":{"count":8,"has_fallback":true},"seed":64284}"#,
    );
}

#[test]
fn an_error_of_a_broken_replica_opens_no_closed_gate() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":750,"latency":0.019,"rate":1300.0,"routes":1},
        "features":{"ejection":true,"pacing":true},"off":"Ejection",
        "outage":{"fault":"Refused","from":0.5,"length":180.0},
        "quota":{"by":"Tier","is_bucket":true,"size":115,"spent_for":220.0,"stated":"Zeros","window":1.0},
        "replicas":{"count":20,"faulty":[0.16,{"Status":500}]},"seed":1391}"#,
    );
}

#[test]
fn a_spent_route_is_set_apart_although_others_are_refused_now_and_then() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":275,"latency":0.5,"rate":740.0,"routes":5},"features":{"pacing":true},
        "fleet":{"hangs":true,"members":2},"off":"Pacing",
        "quota":{"by":"Route","size":32,"spent_for":180.0,"stated":"Not","window":1.0},"seed":1116}"#,
    );
}

#[test]
fn slow_start_holds_calls_with_short_deadlines_less() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":220,"deadlines":[0.5,4.115],"latency":0.41,"rate":1700.0,"routes":1},
        "features":{"pacing":true},"off":"Pacing",
        "quota":{"by":"Tier","is_bucket":true,"size":105,"stated":"Stale","window":1.0},"seed":5199}"#,
    );
}

#[test]
fn errors_of_a_broken_replica_lay_no_blame_on_calls_that_are_refused() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":120,"latency":0.15,"rate":19.0,"routes":1,"writes":0.2},
        "features":{"at_most":7,"ejection":true,"pacing":true},"fleet":{"members":4},"off":"Fleet",
        "quota":{"by":"Tier","size":415,"spent_for":1500.0,"stated":"Zeros","window":1.0},
        "replicas":{"count":3,"faulty":[0.16,{"Status":500}]},"seed":520}"#,
    );
}

#[test]
fn a_retry_that_the_budget_pays_for_leaves_a_failing_backlog() {
    assert_passes(
        r#"{"bad_few":{"by":"Route","fault":{"Status":429},"share":0.33},
        "calls":{"accounts":1,"count":120,"latency":0.05,"routes":1},"features":{"wait_for_ready":2.0},
        "off":"WaitForReady","outage":{"fault":{"Status":503},"from":0.0,"length":0.4},"seed":1}"#,
    );
}

#[test]
fn calls_that_are_held_before_any_answer_still_leave_in_time() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":100,"deadlines":[0.5,5.8100000000000005],"latency":0.74,"routes":1},
        "features":{"wait_for_ready":6.8},"off":"WaitForReady",
        "outage":{"fault":"Refused","from":0.0,"length":0.93},"seed":1001217}"#,
    );
}

#[test]
fn slow_answers_among_quick_ones_do_not_stall_the_backlog() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":180,"latency":0.033,"routes":1},"features":{"wait_for_ready":14.0},
        "off":"Balancing","outage":{"fault":"Refused","from":0.5,"length":0.74},
        "replicas":{"count":100,"faulty":[0.39,"Slow"]},"seed":1000871}"#,
    );
}

#[test]
fn timeouts_of_calls_that_others_overtake_do_not_stall_the_backlog() {
    assert_passes(
        r#"{"bad_few":{"by":"Size","fault":"Silent","share":0.37},
        "calls":{"accounts":1,"count":100,"deadlines":[0.1,1.7165],"latency":0.011,"rate":300.0,"routes":1},
        "features":{"wait_for_ready":22.0},"off":"WaitForReady",
        "outage":{"fault":"Refused","from":0.0,"length":0.54,"share":0.5},"seed":1002517}"#,
    );
}

#[test]
fn calls_with_short_deadlines_do_not_flood_a_slow_start() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":220,"deadlines":[1.0,5.7165],"latency":0.011,"routes":1},
        "features":{"pacing":true},"off":"Pacing",
        "quota":{"by":"Tier","is_bucket":true,"size":8,"stated":"Not","window":1.0},"seed":2005969}"#,
    );
}

#[test]
fn a_retry_prefers_a_replica_that_it_has_tried_to_one_that_answers_only_404() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":220,"latency":0.013,"rate":1500.0,"routes":1},
        "features":{"ejection":true},"off":"Ejection","outage":{"fault":"Silent","from":0.2,"length":0.16},
        "replicas":{"count":2,"faulty":[0.13,{"Status":404}]},"seed":9024}"#,
    );
}

#[test]
fn nor_does_a_rate_limit_send_the_retries_to_such_a_replica() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":305,"has_priorities":true,"latency":0.014,"routes":1},
        "features":{"pacing":true},"off":"Balancing","quota":{"by":"Tier","size":47,"stated":"Stale",
        "window":1.0},"replicas":{"count":2,"faulty":[0.34,{"Status":404}]},"seed":9487}"#,
    );
}

#[test]
fn a_replica_that_answers_only_429_gets_no_good_one_ejected_for_a_bad_route() {
    assert_passes(
        r#"{"bad_few":{"by":"Route","fault":{"Status":503},"share":0.31,"wait":1},"calls":{"accounts":1,
        "count":320,"latency":0.041,"routes":1,"writes":1.0},"features":{"at_most":26,"ejection":true,
        "pacing":true},"logins":{"is_at_server":true,"latency":0.25,"lifetime":220.0},
        "lookups":{"is_through_layer":true,"lost":0.16},"off":"Bearer","replicas":{"count":3,
        "faulty":[0.15,{"Status":429}]},"seed":3927}"#,
    );
}

#[test]
fn a_mild_overload_is_found_before_the_first_timeout() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":5120,"deadlines":[1.0,1.0],"latency":0.038,"rate":512.0,"routes":1},
        "capacity":{"rate":320.0},"features":{"pacing":true},"off":"Pacing","seed":10031}"#,
    );
}

#[test]
fn a_small_quota_with_slow_answers_keeps_up_with_its_calls() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":350,"deadlines":[1.0,8.155000000000001],"has_priorities":true,
        "latency":0.17,"rate":6.9,"routes":1},"features":{"pacing":true},"off":"Pacing","quota":{"by":"Tier",
        "is_bucket":true,"size":8,"stated":"Rightly","window":1.0},"seed":16059}"#,
    );
}

#[test]
fn calls_that_are_refused_at_every_retry_set_no_rate() {
    assert_passes(
        r#"{"bad_few":{"by":"Size","fault":{"Status":429},"share":0.47},"calls":{"accounts":1,"count":440,
        "latency":0.027,"rate":1.8,"routes":1},"features":{"pacing":true},"fleet":{"members":1},"off":"Fleet",
        "seed":11176}"#,
    );
}

#[test]
fn nor_do_those_that_are_left_in_the_queue_after_a_run_of_them() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":429},"share":0.48},"calls":{"accounts":2,"count":190,
        "latency":8.2,"rate":1.0,"routes":1},"features":{"pacing":true},"logins":{"is_at_server":true,
        "latency":1.8},"off":"Bearer","seed":4794}"#,
    );
}

#[test]
fn calls_of_a_slow_route_do_not_fill_the_limit_of_an_overloaded_server() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":2331,"deadlines":[1.0,1.0],"latency":0.068,"rate":233.1,"routes":5,
        "slow":[0.21,51.0]},"capacity":{"rate":37.0},"features":{"pacing":true},"off":"Balancing",
        "replicas":{"count":2},"seed":4062}"#,
    );
}

#[test]
fn nor_the_limit_after_a_run_of_503s() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":503},"share":0.19},"calls":{"accounts":1,"count":200,
        "deadlines":[0.5,1.718],"latency":0.012,"rate":79.0,"routes":1,"slow":[0.026,3.8]},
        "features":{"pacing":true},"off":"Pacing","seed":9867}"#,
    );
}

#[test]
fn a_slow_route_does_not_take_every_probe() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":503},"share":0.076},"calls":{"accounts":1,"count":1300,
        "latency":0.027,"rate":250.0,"routes":1,"slow":[0.26,17.0],"spread":3.1},"features":{"breaker":true},
        "off":"Breaker","seed":1415}"#,
    );
}

#[test]
fn one_bad_call_in_a_burst_does_not_keep_the_gate_closed() {
    assert_passes(
        r#"{"bad_few":{"by":"Size","fault":{"Status":429},"share":0.36},"calls":{"accounts":1,"burst":32,
        "count":100,"latency":0.054,"rate":0.17,"routes":1},"features":{"pacing":true},"off":"Pacing",
        "seed":2289}"#,
    );
}

#[test]
fn the_first_wave_leaves_an_urgent_call_time_for_its_answer() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":330,"deadlines":[1.0,0.889],"latency":0.026,"routes":1},
        "features":{"pacing":true},"off":"Pacing","outage":{"fault":"Slow","from":0.9,"length":43.0},
        "seed":8777}"#,
    );
}

#[test]
fn retries_back_off_while_the_replicas_share_a_backend_that_is_full() {
    assert_passes(
        r#"{"calls":{"accounts":1,"burst":55,"count":270,"latency":0.066,"rate":9.1,"routes":1},"features":{},
        "off":"Balancing","places":[8,503],"replicas":{"count":20},"seed":2860}"#,
    );
}

#[test]
fn good_replicas_that_are_ejected_are_probed_while_the_others_answer_only_429() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":503},"share":0.27},"calls":{"accounts":1,"count":115,
        "latency":0.018,"rate":2.4,"routes":1},"features":{"ejection":true},"off":"Balancing",
        "replicas":{"count":8,"faulty":[0.33,{"Status":429}]},"seed":206922}"#,
    );
}

#[test]
fn calls_that_hang_do_not_hold_the_rest_of_a_quota_for_seconds() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":"Silent","share":0.085},"calls":{"accounts":1,"count":1100,
        "latency":0.021,"routes":1},"features":{"pacing":true},"off":"Pacing","quota":{"by":"Tier","size":37,
        "stated":"Stale","window":1.0},"seed":13272}"#,
    );
}

#[test]
fn the_time_between_bursts_is_not_measured_as_a_spent_quota() {
    assert_passes(
        r#"{"calls":{"accounts":1,"burst":30,"count":177,"latency":0.09,"rate":0.19,"routes":1},
        "features":{"ejection":true,"one_attempt":true,"pacing":true},"off":"Ejection","quota":{"by":"Tier",
        "has_costs":true,"size":48,"stated":"Not","window":1.0},"replicas":{"count":1},"seed":205096}"#,
    );
}

#[test]
fn a_first_attempt_that_starts_again_with_its_token_is_still_a_new_call() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":429},"share":0.054},"calls":{"accounts":1,"count":430,
        "latency":0.075,"rate":0.18,"routes":1},"features":{"pacing":true},"logins":{"is_at_server":true,
        "latency":0.022,"lifetime":42.0},"off":"Pacing","seed":173}"#,
    );
}

#[test]
fn calls_that_cannot_be_answered_in_time_do_not_take_the_places_of_an_overloaded_server() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":2430,"deadlines":[1.0,1.0],"latency":0.088,"rate":243.00000000000003,
        "routes":1},"capacity":{"rate":45.0},"features":{"breaker":true,"pacing":true},"off":"Breaker",
        "seed":17332}"#,
    );
}

#[test]
fn a_limit_grows_when_only_slow_calls_are_left() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":2331,"deadlines":[1.0,1.0],"latency":0.068,"rate":233.1,"routes":5,
        "slow":[0.21,51.0],"writes":1.0},"capacity":{"rate":37.0},"features":{"ejection":true,"pacing":true},
        "logins":{"latency":0.023},"off":"Balancing","replicas":{"count":2},"seed":4062}"#,
    );
}

#[test]
fn the_time_in_which_only_bad_calls_were_refused_measures_no_rate() {
    assert_passes(
        r#"{"bad_few":{"by":"Size","fault":{"Status":429},"share":0.092},"calls":{"accounts":1,"burst":29,
        "count":415,"latency":0.034,"rate":0.024,"routes":1},"features":{"pacing":true},"noise":0.07,
        "off":"Pacing","seed":16498}"#,
    );
}

#[test]
fn the_retries_of_a_run_of_bad_calls_do_not_slow_down_later_calls() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":429},"share":0.13},"calls":{"accounts":1,"count":300,
        "latency":0.44,"rate":0.34,"routes":1},"features":{"breaker":true,"pacing":true},"off":"Breaker",
        "replicas":{"count":3,"faulty":[0.11,{"Status":429}]},"seed":3163}"#,
    );
}

#[test]
fn uneven_latencies_do_not_stall_the_backlog() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":375,"latency":5.0,"rate":140.0,"routes":1,"spread":4.6},
        "features":{"breaker":true},"off":"Breaker","outage":{"fault":"Refused","from":0.0,"length":0.87},
        "seed":15251}"#,
    );
}

#[test]
fn a_backlog_that_has_the_origin_to_itself_keeps_moving() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":400,"latency":0.31,"rate":87.0,"routes":1},"features":{"breaker":true,
        "wait_for_ready":98.0},"off":"Breaker","outage":{"fault":{"Status":503},"from":0.0,"length":1.3},
        "quota":{"by":"Tier","is_bucket":true,"size":43,"stated":"Not","window":1.0},"seed":12402}"#,
    );
}

#[test]
fn a_backlog_with_uneven_latencies_leaves_before_its_deadlines() {
    assert_passes(
        r#"{"bad_few":{"by":"Route","fault":{"Status":401},"share":0.011},"calls":{"accounts":1,"count":220,
        "deadlines":[1.0,6.3765],"latency":0.051,"routes":1,"spread":8.0},"features":{"wait_for_ready":110.0},
        "off":"WaitForReady","places":[170,503],"seed":18419}"#,
    );
}

#[test]
fn a_few_broken_calls_do_not_stall_the_backlog() {
    assert_passes(
        r#"{"bad_few":{"by":"Size","fault":{"Status":503},"share":0.22},"calls":{"accounts":1,"count":520,
        "latency":0.33,"rate":370.0,"routes":1,"spread":2.0,"writes":0.2},"features":{"wait_for_ready":8.3},
        "off":"WaitForReady","seed":3049}"#,
    );
}

#[test]
fn a_short_wait_is_tested_before_it_ends() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":2530,"deadlines":[1.0,1.0],"latency":0.014,"rate":253.00000000000003,
        "routes":1},"capacity":{"rate":230.0,"sheds":true},"features":{"pacing":true},"off":"Pacing",
        "quota":{"by":"Tier","size":115,"stated":"OnlyTheWait","window":1.0},"seed":15376}"#,
    );
}

#[test]
fn the_calls_that_a_login_has_held_do_not_flood_a_small_server() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":7040,"deadlines":[1.0,1.0],"latency":0.024,"rate":704.0,"routes":1},
        "capacity":{"rate":320.0},"features":{"pacing":true},"logins":{"latency":2.4},"off":"Bearer",
        "seed":18620}"#,
    );
}

#[test]
fn the_retries_of_bad_calls_do_not_keep_a_circuit_open_for_the_next_burst() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":503},"share":0.29},"calls":{"accounts":1,"burst":36,
        "count":100,"latency":0.054,"rate":9.0,"routes":1},"features":{"breaker":true},"off":"Breaker",
        "seed":12948}"#,
    );
}

#[test]
fn slow_routes_do_not_take_all_probes() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":503},"share":0.076},"calls":{"accounts":1,"count":1300,
        "latency":0.027,"rate":250.0,"routes":5,"slow":[0.26,17.0],"spread":3.1},"features":{"breaker":true},
        "off":"Breaker","seed":1415}"#,
    );
}

#[test]
fn a_bad_call_that_tests_the_places_of_a_server_holds_no_others_for_long() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":429},"share":0.39,"wait":3000},"calls":{"accounts":1,
        "count":700,"latency":59.0,"rate":2.0,"routes":1},"features":{"pacing":true},"fleet":{"members":1},
        "off":"Fleet","seed":4143}"#,
    );
}

#[test]
fn the_first_wave_outlasts_the_calls_that_a_joining_member_lets_through() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":380,"latency":0.086,"routes":1,"writes":1.0},"features":{"pacing":true},
        "fleet":{"hangs":true,"members":1},"off":"Fleet","places":[15,503],"seed":17329}"#,
    );
}

#[test]
fn a_burst_shows_which_endpoints_hang() {
    assert_passes(
        r#"{"calls":{"accounts":1,"answers":"Kept","burst":16,"count":325,"latency":0.051,"rate":0.019,"routes":1},
        "features":{"one_attempt":true},"off":"Balancing","replicas":{"count":20,"faulty":[0.21,"Silent"]},
        "seed":15933}"#,
    );
}

#[test]
fn a_healthy_fallback_does_not_put_off_the_next_lookup() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":350,"latency":0.022,"rate":160.0,"routes":1},"features":{},
        "off":"Balancing","replicas":{"count":3,"faulty":[0.21,{"Status":500}],"has_fallback":true,
        "name":"Rotates"},"seed":3882}"#,
    );
}

#[test]
fn attempts_that_hang_and_bad_calls_do_not_hold_a_limit_at_one_more() {
    assert_passes(
        r#"{"bad_few":{"by":"Route","fault":{"Status":503},"share":0.37},"calls":{"accounts":1,"count":890,
        "latency":0.013,"rate":95.0,"routes":1},"features":{"pacing":true},"off":"Pacing",
        "outage":{"fault":"Silent","from":0.0,"length":3.7},"seed":13558}"#,
    );
}

#[test]
fn a_failed_probe_loses_its_place_under_a_stated_limit() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":503},"share":0.25},"calls":{"accounts":1,"count":100,
        "latency":0.036,"rate":10.0,"routes":1},"features":{"at_most":13,"pacing":true,"wait_for_ready":37.0},
        "fleet":{"members":2},"off":"WaitForReady","seed":18573}"#,
    );
}

#[test]
fn a_name_whose_addresses_hang_is_looked_up_again() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":100,"latency":0.09,"rate":19.0,"routes":1},"features":{},
        "off":"Balancing","replicas":{"count":3,"faulty":[0.37,"Silent"],"name":"Rotates"},"seed":19061}"#,
    );
}

#[test]
fn refusals_by_chance_do_not_lower_the_rate_of_a_quota() {
    for noise in [0.03, 0.1, 0.2] {
        assert_passes(&format!(
            r#"{{"calls":{{"accounts":1,"count":2500,"latency":0.1,"routes":1}},"features":{{"pacing":true}},"noise":{noise},
            "off":"Pacing","quota":{{"by":"Tier","is_bucket":true,"size":50,"stated":"Not","window":1.0}},"seed":1}}"#
        ));
    }
}

#[test]
fn an_outage_before_the_first_answer_sets_no_limit() {
    assert_passes(
        r#"{"bad_few":{"by":"Route","fault":"Silent","share":0.057},"calls":{"accounts":1,"count":470,
        "deadlines":[0.1,1.59],"latency":0.52,"routes":1},"features":{"pacing":true,"wait_for_ready":9.0},
        "off":"Pacing","outage":{"fault":{"Status":503},"from":0.2,"length":0.16},"seed":4448}"#,
    );
}

#[test]
fn one_requests_long_wait_does_not_hold_all_addresses_of_a_rotating_name() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":503},"share":0.39,"wait":3000},"calls":{"accounts":1,
        "count":187,"latency":0.011,"rate":70.0,"routes":1},"features":{},"off":"Balancing",
        "replicas":{"count":8,"name":"Rotates"},"seed":4461}"#,
    );
}

#[test]
fn the_lookups_of_a_bad_write_do_not_take_every_probe() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":503},"share":0.049},"calls":{"accounts":1,"count":100,
        "latency":0.043,"rate":36.0,"routes":1,"writes":1.0},"features":{"wait_for_ready":58.0},
        "lookups":{"is_through_layer":true,"lost":0.17},"off":"WaitForReady","seed":114656}"#,
    );
}

#[test]
fn a_hanging_replica_and_a_fallback_do_not_get_the_last_that_answers_ejected() {
    assert_passes(
        r#"{"bad_few":{"by":"Route","fault":{"Status":503},"share":0.13},"calls":{"accounts":1,"count":100,
        "latency":0.032,"rate":15.0,"routes":1,"writes":1.0},"features":{"ejection":true},"off":"Ejection",
        "replicas":{"count":2,"faulty":[0.2,"Silent"],"has_fallback":true},"seed":105158}"#,
    );
}

#[test]
fn a_bad_call_is_not_every_test_of_a_servers_places() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":429},"share":0.41},"calls":{"accounts":1,"count":750,
        "latency":0.12,"rate":120.0,"routes":1,"slow":[0.13,74.0]},"features":{"at_most":110,"pacing":true},
        "off":"Pacing","replicas":{"count":100},"seed":102253}"#,
    );
}

#[test]
fn a_copy_prefers_an_ejected_replica_to_one_that_hangs() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":503},"share":0.12},
        "calls":{"accounts":1,"count":200,"latency":0.032,"rate":1100.0,"routes":1},
        "features":{"ejection":true},"off":"Ejection","replicas":{"count":8,"faulty":[0.15,"Silent"]},"seed":4147}"#,
    );
}

#[test]
fn a_probe_of_a_fallback_that_hangs_does_not_slow_the_primary_tier() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":503},"share":0.36},
        "calls":{"accounts":1,"burst":11,"count":1500,"latency":0.056,"rate":2300.0,"routes":1},
        "features":{"ejection":true,"pacing":true},"off":"Pacing",
        "quota":{"by":"Account","is_bucket":true,"size":8,"stated":"Rightly","window":1.0},
        "replicas":{"count":3,"fallback_fault":"Silent","has_fallback":true},"seed":12899}"#,
    );
}

#[test]
fn urgent_calls_keep_their_burst_if_the_gate_has_long_been_open() {
    assert_passes(
        r#"{"calls":{"accounts":1,"burst":47,"count":790,"deadlines":[1.0,0.568],"has_priorities":true,"latency":0.012,"rate":0.14,"routes":1},
        "features":{"pacing":true},"off":"Pacing","outage":{"fault":"Silent","from":0.2,"length":22.0},
        "places":[6,429],"seed":11364}"#,
    );
}

#[test]
fn a_replica_that_refuses_all_does_not_lower_the_rate_of_its_tier() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":340,"latency":0.039,"rate":960.0,"routes":1},"features":{"pacing":true},
        "off":"Balancing","quota":{"by":"Tier","has_costs":true,"size":14,"stated":"OnlyTheWait","window":1.0},
        "replicas":{"count":2,"faulty":[0.22,{"Status":429}]},"seed":11974}"#,
    );
}

#[test]
fn replicas_that_are_down_do_not_hide_that_the_tier_refuses_calls() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":250,"latency":0.041,"rate":420.0,"routes":1},
        "features":{"ejection":true},"off":"Ejection","quota":{"by":"Tier","has_costs":true,"size":89,
        "stated":"Stale","window":1.0},"replicas":{"count":8,"faulty":[0.6,"Refused"],"has_fallback":true},
        "seed":8375}"#,
    );
}

#[test]
fn a_store_that_hangs_costs_no_call_its_short_deadline() {
    assert_passes(
        r#"{"bad_few":{"by":"Route","fault":{"Status":503},"share":0.25},"calls":{"accounts":1,"count":1300,
        "deadlines":[1.0,0.5995],"latency":0.053,"routes":1,"spread":5.3},"features":{"pacing":true},
        "fleet":{"hangs":true,"members":1,"outage":[0.0,50.0]},"off":"Fleet","seed":13883}"#,
    );
}

#[test]
fn a_few_quick_failures_do_not_hold_a_route_whose_answers_are_still_to_come() {
    assert_passes(
        r#"{"bad_few":{"by":"Size","fault":{"Status":503},"share":0.058},"calls":{"accounts":1,"count":612,
        "deadlines":[0.1,10.887],"latency":7.313,"rate":7323.65,"routes":1},"features":{"wait_for_ready":10.0},
        "logins":{"is_at_server":true,"is_through_layer":true,"latency":0.024},"off":"WaitForReady","seed":530}"#,
    );
}

#[test]
fn replicas_that_find_no_place_do_not_count_as_broken() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":600,"latency":0.021,"routes":1},"features":{"one_attempt":true,
        "pacing":true},"off":"Balancing","places":[4,429],"replicas":{"count":20},"seed":17452}"#,
    );
}

#[test]
fn a_replica_that_hangs_does_not_hide_that_the_first_wave_is_shed() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":315,"latency":0.048,"routes":1},"features":{"ejection":true,
        "pacing":true},"off":"Ejection","places":[58,503],"replicas":{"count":3,"faulty":[0.2,"Silent"]},
        "seed":10960}"#,
    );
}

#[test]
fn a_few_quick_errors_do_not_make_a_healthy_server_seem_overloaded() {
    assert_passes(
        r#"{"bad_few":{"by":"Route","fault":{"Status":500},"share":0.006},"calls":{"accounts":1,"count":769,
        "deadlines":[0.5,2.023],"latency":0.439,"routes":1,"spread":2.5},"features":{"pacing":true},
        "off":"Pacing","seed":6561}"#,
    );
}

#[test]
fn one_bad_call_between_two_waves_of_answers_is_no_outage() {
    assert_passes(
        r#"{"bad_few":{"by":"Size","fault":{"Status":503},"share":0.028,"wait":1},"calls":{"accounts":1,
        "count":1500,"latency":0.743,"routes":2},"features":{"pacing":true,"wait_for_ready":10.0},
        "off":"Pacing","seed":5912}"#,
    );
}

#[test]
fn writes_do_not_flee_from_slow_replicas_to_one_that_refuses_all() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":306,"latency":14.915,"rate":282.838,"routes":1,"writes":1.0},
        "features":{"ejection":true},"off":"Ejection","replicas":{"count":8,"faulty":[0.1,{"Status":429}]},
        "seed":5155}"#,
    );
}

#[test]
fn the_retries_of_bad_calls_close_no_gate_between_bursts() {
    assert_passes(
        r#"{"bad_few":{"by":"Size","fault":{"Status":429},"share":0.026},"calls":{"accounts":1,"burst":400,
        "count":3000,"deadlines":[1.0,1.635],"latency":0.126,"rate":681.098,"routes":1,"spread":2.5,
        "writes":0.2},"features":{"pacing":true},"off":"Pacing","seed":4871}"#,
    );
}

#[test]
fn quick_attempts_that_only_replace_slow_ones_disprove_no_limit() {
    assert_passes(
        r#"{"calls":{"accounts":1,"count":210,"latency":0.017,"routes":1,"slow":[0.32,4.5]},
        "features":{"breaker":true,"ejection":true,"pacing":true},"fleet":{"hangs":true,"members":1},
        "off":"Fleet","places":[12,503],"replicas":{"count":1},"seed":19369}"#,
    );
}

#[test]
fn a_route_that_has_failed_everywhere_probes_beside_a_fallback_that_refuses_all() {
    assert_passes(
        r#"{"bad_few":{"by":"Object","fault":{"Status":503},"share":0.013},
        "calls":{"accounts":1,"count":1500,"deadlines":[1.0,0.702],"latency":0.015,"rate":5.5,"routes":1,"writes":1.0},
        "features":{"ejection":true,"wait_for_ready":64.0},"lookups":{"is_through_layer":true,"lost":0.15},"off":"Fallback",
        "replicas":{"count":3,"fallback_fault":{"Status":429},"has_fallback":true},"seed":9005848}"#,
    );
}
