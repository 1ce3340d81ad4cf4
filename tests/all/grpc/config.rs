//! Reading a service config.

use tower_safe_retry::grpc::ServiceConfig;

use super::fixture::*;
use crate::support::steady;

async fn attempts(json: &str) -> usize {
    result(
        steady().grpc(ServiceConfig::from_json(json).unwrap()),
        "14",
        hello(),
    )
    .await
    .1
}

#[tokio::test(start_paused = true)]
async fn the_most_exact_name_wins() {
    let entry = |name: &str, attempts: u32| {
        format!(
            r#"{{"name": [{name}], {}}}"#,
            RETRY.replace(": 4", &format!(": {attempts}"))
        )
    };
    let entries = [
        entry(
            r#"{"service": "test.Echo", "method": "Other"}, {"service": "test"}"#,
            5,
        ),
        entry("{}", 2),
        entry(r#"{"service": "test.Echo", "method": ""}"#, 3),
        entry(r#"{"service": "test.Echo", "method": "Say"}"#, 4),
    ];
    for count in 1..=4 {
        assert_eq!(
            attempts(&format!(
                r#"{{"methodConfig": [{}]}}"#,
                entries[..count].join(",")
            ))
            .await,
            count
        );
    }
    let exempt = r#"{"name": [{"service": "test.Echo"}]}"#;
    assert_eq!(
        attempts(&format!(
            r#"{{"methodConfig": [{}, {exempt}]}}"#,
            entries[1]
        ))
        .await,
        1
    );
}

#[tokio::test(start_paused = true)]
async fn configs_are_read_as_people_write_them() {
    let plain = json(RETRY, "");
    for text in [
        format!("\u{feff}{}\r\n", plain.replace('\n', "\r\n")),
        plain
            .replace("maxAttempts", "MaxAttempts")
            .replace("retryPolicy", "retry_policy")
            .replace("methodConfig", "method_config"),
        plain
            .replace("0.1s", ".01s")
            .replace(": 4", ": \"4\"")
            .replace(": 2", ": 1.5"),
        plain
            .replace("\"UNAVAILABLE\"", "\"Unavailable\"")
            .replace(": 4", ": 4.0"),
        plain.replace("\"UNAVAILABLE\"", "14"),
        json(
            &format!(r#"{RETRY}, "waitForReady": true, "hedgingPolicy": null, "timeout": "0s""#),
            r#", "loadBalancingConfig": [{}]"#,
        ),
        plain.clone() + &" ".repeat((1 << 20) - plain.len()),
    ] {
        assert_eq!(attempts(&text).await, 4, "{}", text.trim_end());
    }
    assert_eq!(attempts("{}").await, 1);
}

#[test]
fn an_invalid_config_is_refused_with_its_field_and_rule() {
    let retry = |old, new| json(&RETRY.replace(old, new), "");
    let throttle = |max, ratio| {
        format!(r#"{{"retryThrottling": {{"maxTokens": {max}, "tokenRatio": {ratio}}}}}"#)
    };
    let names = |names| format!(r#"{{"methodConfig": [{{"name": [{names}]}}]}}"#);
    for (text, expected) in [
        (
            retry(": 4", ": 1"),
            "methodConfig[0].retryPolicy.maxAttempts must be a number that is whole and above 1",
        ),
        (
            retry(": 4", ": 2.5"),
            "maxAttempts must be a number that is whole",
        ),
        (
            retry(": 4", ": 4, \"max_attempts\": 2"),
            "maxAttempts must not be given in two spellings",
        ),
        (
            retry("maxBackoff", "typo"),
            "retryPolicy.maxBackoff is required",
        ),
        (retry("0.1s", "0s"), "initialBackoff must be above 0"),
        (retry("0.1s", "-1s"), "initialBackoff must be a duration"),
        (retry("0.1s", "100ms"), "initialBackoff must be a duration"),
        (
            retry(": 2", ": 0"),
            "backoffMultiplier must be a number above 0",
        ),
        (
            retry(": 2", ": \"NaN\""),
            "backoffMultiplier must be a number above 0",
        ),
        (
            retry("\"UNAVAILABLE\", \"ABORTED\"", ""),
            "retryableStatusCodes must not be empty",
        ),
        (
            retry("\"ABORTED\"", "17"),
            "retryableStatusCodes[1] must be a status code",
        ),
        (
            retry("ABORTED", "BROKEN"),
            "retryableStatusCodes[1] must be a status code",
        ),
        (
            json(
                &format!(r#"{RETRY}, "hedgingPolicy": {{"maxAttempts": 2}}"#),
                "",
            ),
            "methodConfig[0] must not have both",
        ),
        (
            json(r#""hedgingPolicy": {}"#, ""),
            "hedgingPolicy.maxAttempts is required",
        ),
        (json(r#""timeout": 5"#, ""), "timeout must be a duration"),
        (names(r#"{"method": "Say"}"#), "name[0] must have a service"),
        (
            names(r#"{}, {"service": ""}"#),
            "name[1] must not be listed twice",
        ),
        (
            throttle("0", "1"),
            "maxTokens must be a number above 0 and at most 1000",
        ),
        (
            throttle("1001", "1"),
            "maxTokens must be a number above 0 and at most 1000",
        ),
        (
            throttle("10", "0.0009"),
            "tokenRatio must be a number above 0",
        ),
        (
            r#"{"methodConfig": {}}"#.into(),
            "methodConfig must be an array",
        ),
        ("[]".into(), "the document must be an object"),
        ("[".repeat(100_000), "the document must be JSON"),
        (
            " ".repeat(1 << 20) + "{}",
            "the document must not be larger than 1 MiB",
        ),
    ] {
        let error = ServiceConfig::from_json(&text).unwrap_err();
        assert!(
            error.to_string().contains(expected) && error.to_string().contains(error.field()),
            "{error}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_config_can_be_parsed_from_a_string() {
    let policy = steady().grpc(json(RETRY, "").parse().unwrap());
    assert_eq!(result(policy, "14", hello()).await.1, 4);
    assert_eq!(
        "[]".parse::<ServiceConfig>().err(),
        ServiceConfig::from_json("[]").err()
    );
    assert!("[]".parse::<ServiceConfig>().is_err());
}

#[tokio::test(start_paused = true)]
async fn only_the_lenient_mode_reads_a_policy_without_max_attempts() {
    let lacking = json(&RETRY.replace(r#""maxAttempts": 4,"#, ""), "");
    assert_eq!(
        ServiceConfig::from_json(&lacking).unwrap_err().field(),
        "methodConfig[0].retryPolicy.maxAttempts"
    );
    let lenient = |json: &str| {
        steady()
            .max_attempts(3)
            .grpc(ServiceConfig::from_json_lenient(json).unwrap())
    };
    assert_eq!(result(lenient(&lacking), "14", hello()).await.1, 3);
    assert_eq!(result(lenient(&json(RETRY, "")), "14", hello()).await.1, 4);
    assert!(ServiceConfig::from_json_lenient(&json(&RETRY.replace(": 4", ": 1"), "")).is_err());
}
