//! `PolicyConfig`, from each format.

use std::collections::HashMap;
use std::time::Duration;

use http::{HeaderName, Method, StatusCode};
use tower::{Layer, ServiceExt};
use tower_safe_retry::Outcome::{BudgetExhausted, NotIdempotent, RetryExhausted};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{
    Backoff, Breaker, Budget, Ejection, Endpoints, Jitter, Pacing, Policy, PolicyConfig,
    SafeRetryLayer, grpc,
};

use crate::support::{RequestExt, end, get, logged, ms, play, request, steady, times};

/// Has every key that needs no further feature. It must keep loading in every later release.
const EVERY_KEY: &str = include_str!("config.toml");

fn from_toml(text: &str) -> PolicyConfig {
    toml::from_str(text).unwrap()
}

fn from_variables(variables: &[(&str, &str)]) -> PolicyConfig {
    let variables = variables
        .iter()
        .map(|(name, value)| (format!("RETRY_{name}"), value.to_string()));
    let source = config::Environment::with_prefix("RETRY")
        .prefix_separator("_")
        .separator("__")
        .source(Some(variables.collect::<HashMap<_, _>>()));
    config::Config::builder()
        .add_source(source)
        .build()
        .unwrap()
        .try_deserialize()
        .unwrap()
}

#[track_caller]
fn assert_means(config: &PolicyConfig, expected: Policy) {
    assert_eq!(
        format!("{:#?}", Policy::new().with_config(config)),
        format!("{expected:#?}")
    );
}

#[test]
fn the_keys_of_pacing_do_what_their_setters_do() {
    let paced = |pacing| Policy::new().pacing(pacing);
    assert_means(&from_toml("pacing = true"), paced(Pacing::new()));
    assert_means(&from_toml("pacing = 'off'"), Policy::new());
    let config = from_toml("pacing = { max_in_flight = 8, max_wait = '5m', max_queued = 70 }");
    assert_means(
        &config,
        paced(
            Pacing::new()
                .max_in_flight(8)
                .max_wait(ms(300_000))
                .max_queued(70),
        ),
    );

    let expected = || paced(Pacing::new().at_most(1_000, ms(60_000)));
    for text in [
        "'1000/60s'",
        "'1,000 / min'",
        "'1000 per Minute'",
        "[1000, '1m']",
    ] {
        assert_means(&from_toml(&format!("pacing.at_most = {text}")), expected());
    }
    assert_means(
        &from_variables(&[("PACING__AT_MOST", "1000/m")]),
        expected(),
    );
    for text in ["100", "'0/s'", "'5/0s'", "'5/60'", "'many/s'", "[1, 2, 3]"] {
        let error =
            toml::from_str::<PolicyConfig>(&format!("pacing.at_most = {text}")).unwrap_err();
        assert!(
            error
                .to_string()
                .contains("`pacing.at_most` must be a count over a period")
        );
    }
}

#[cfg(feature = "redis")]
#[test]
fn a_fleet_is_read_from_a_file_or_from_variables() {
    let fleet = tower_safe_retry::Fleet::redis("redis://cache", "openai").unwrap();
    let in_fleet = || Policy::new().pacing(Pacing::new().fleet(fleet.clone()));
    assert_means(
        &from_toml("pacing.fleet = { url = 'redis://cache', name = 'openai' }"),
        in_fleet(),
    );
    let variables = [
        ("PACING__FLEET__URL", "redis://:p%40ss,word@cache/2\n"),
        ("PACING__FLEET__NAME", "openai"),
    ];
    assert_means(&from_variables(&variables), in_fleet());
    let left = in_fleet().with_config(&from_toml("pacing.fleet = 'off'"));
    assert_eq!(
        format!("{left:?}"),
        format!("{:?}", Policy::new().pacing(Pacing::new()))
    );

    for (text, expected) in [
        (
            "{ url = 'http://:secret@cache', name = 'a' }",
            "`pacing.fleet` is refused: the store's URL must",
        ),
        (
            "{ url = 'redis://:secret@cache' }",
            "`pacing.fleet.name` is missing",
        ),
        (
            "{ uri = 'redis://:secret@cache', name = 'a' }",
            "`pacing.fleet.uri` is not one of the keys url, name",
        ),
        ("'redis://:secret@cache'", "`pacing.fleet` must be a table"),
    ] {
        let error = toml::from_str::<PolicyConfig>(&format!("pacing.fleet = {text}")).unwrap_err();
        assert!(
            error.message().starts_with(expected) && !error.message().contains("secret"),
            "{error}"
        );
    }
}

#[test]
fn the_keys_of_waiting_and_ejection_do_what_their_setters_do() {
    let config = from_toml("wait_for_ready = '30s'\nhealth_check_timeout = '2s'");
    let expected = Policy::new().wait_for_ready(ms(30_000));
    assert_means(&config, expected.health_check_timeout(ms(2_000)));
    assert_means(&from_toml("wait_for_ready = 'off'"), Policy::new());

    let figures = "{ failures = 3, probe_interval = ['2s', '9s'], outlier_failures = 20, \
                   outlier_factor = 2, outlier_margin = '10%' }";
    let ejection = Ejection::new()
        .failures(3)
        .probe_interval(ms(2_000), ms(9_000));
    let ejection = ejection
        .outlier_failures(20)
        .outlier_factor(2.0)
        .outlier_margin(0.1);
    for (text, ejection) in [
        (figures, Some(ejection)),
        ("true", Some(Ejection::new())),
        ("'off'", None),
    ] {
        let config = from_toml(&format!(
            "[endpoints]\nprimary = ['http://a']\nejection = {text}"
        ));
        let endpoints = Endpoints::new(["http://a"]).unwrap().ejection(ejection);
        assert_means(&config, Policy::new().endpoints(endpoints));
    }
    let error = toml::from_str::<PolicyConfig>(
        "[endpoints]\nprimary = ['http://a']\nejection.failures = 0",
    );
    assert!(
        error
            .unwrap_err()
            .to_string()
            .contains("endpoints.ejection.failures")
    );
}

#[test]
fn every_key_does_what_its_setter_does() {
    let endpoints = Endpoints::new(["http://a:80", "http://b:80"]).unwrap();
    let expected = Policy::stripe()
        .max_attempts(3)
        .attempt_timeout(ms(2_000))
        .total_timeout(ms(90_000))
        .max_retry_after(Duration::MAX)
        .hedge_at_percentile(0.95)
        .backoff(
            Backoff::exponential(ms(25), ms(250))
                .factor(3.0)
                .jitter(Jitter::None),
        )
        .retry_unsent(true)
        .not_applied_statuses([StatusCode::TOO_MANY_REQUESTS])
        .transient_statuses([StatusCode::LOCKED])
        .idempotent_methods([Method::GET, Method::HEAD])
        .key_headers([HeaderName::from_static("x-request-key")])
        .generate_keys(false)
        .quote_keys(true)
        .replay_limit(512 << 10)
        .total_replay_limit(16_000_000)
        .grpc_methods(
            grpc::Methods::new()
                .idempotent(["shop.Orders"])
                .single_message(["shop.Orders"]),
        )
        .budget(
            Budget::new()
                .ratio(1, 10)
                .window(ms(20_000))
                .reserve(5)
                .refill_every(ms(2_000)),
        )
        .breaker(
            Breaker::new()
                .failures(7)
                .probe_interval(ms(10), ms(100))
                .hold_for(ms(1_500))
                .max_held(9),
        )
        .endpoints(endpoints.fallback(["https://dr.example.test"]).unwrap())
        .shared_pause(true)
        .mark_exhausted(true)
        .deadline_header(HeaderName::from_static("x-time-left"))
        .ready_in_call(true)
        .seed(1)
        .attempt_spans(true)
        .hide_paths(true);
    assert_means(&from_toml(EVERY_KEY), expected.clone());

    let tree: serde_json::Value = toml::from_str(EVERY_KEY).unwrap();
    assert_means(
        &serde_json::from_str(&tree.to_string()).unwrap(),
        expected.clone(),
    );
    assert_means(
        &serde_norway::from_str(&serde_norway::to_string(&tree).unwrap()).unwrap(),
        expected,
    );
}

#[test]
fn values_are_read_as_people_write_them() {
    let expected = || {
        Policy::github()
            .max_attempts(3)
            .attempt_timeout(None)
            .total_timeout(ms(90_000))
            .backoff(Backoff::exponential(ms(1_500), ms(16_000)).jitter(Jitter::Fraction(0.2)))
            .idempotent_methods([Method::GET, Method::PUT])
            .not_applied_statuses([StatusCode::UNAUTHORIZED, StatusCode::TOO_MANY_REQUESTS])
            .retry_unsent(true)
            .budget(None)
            .breaker(Breaker::new())
            .endpoints(Endpoints::new(["http://a", "http://b"]).unwrap())
    };
    let yaml = "Preset: GitHub\nmax-attempts: 3.0\nattempt_timeout: off\ntotal_timeout: 1M30S\n\
        backoff: {base: 1.5 s, jitter: 0.2}\nidempotent_methods: [get, Put]\n\
        not_applied_statuses: ['401', 429]\nretry_unsent: yes\nbudget: false\nbreaker:\n\
        endpoints: [HTTP://A/, http://b]";
    assert_means(&serde_norway::from_str(yaml).unwrap(), expected());
    let variables = from_variables(&[
        ("PRESET", "GITHUB"),
        ("MAX_ATTEMPTS", " 3 "),
        ("ATTEMPT_TIMEOUT", "OFF"),
        ("TOTAL_TIMEOUT", "90 seconds"),
        ("BACKOFF__BASE", "1500ms"),
        ("BACKOFF__JITTER", "20%"),
        ("IDEMPOTENT_METHODS", "get, put,"),
        ("NOT_APPLIED_STATUSES", "[401,429]"),
        ("RETRY_UNSENT", "1"),
        ("BUDGET", "off"),
        ("BREAKER", "True"),
        ("ENDPOINTS__1", "http://b"),
        ("ENDPOINTS__0", "http://a"),
    ]);
    assert_means(&variables, expected());
}

#[test]
fn an_absent_key_changes_nothing() {
    let policy = Policy::kubernetes()
        .max_attempts(9)
        .backoff(
            Backoff::exponential(ms(1), ms(7))
                .factor(3.0)
                .jitter(Jitter::Full),
        )
        .budget(Budget::new().reserve(1));
    let applied = |config| format!("{:?}", policy.clone().with_config(&config));
    for empty in [
        from_toml(""),
        serde_norway::from_str("# nothing").unwrap(),
        from_variables(&[]),
        from_toml("[budget]\n[backoff]"),
    ] {
        assert_eq!(applied(empty), format!("{policy:?}"));
    }
    let expected = policy
        .clone()
        .backoff(
            Backoff::exponential(ms(2), ms(7))
                .factor(3.0)
                .jitter(Jitter::Full),
        )
        .budget(Budget::new().reserve(1).window(ms(5)));
    assert_eq!(
        applied(from_toml("backoff.base = '2ms'\nbudget.window = '5ms'")),
        format!("{expected:?}")
    );
}

#[test]
fn a_refusal_names_the_key_and_the_rule() {
    for (text, message) in [
        (
            "max_attemps = 3",
            "`max_attemps` is not one of the keys preset, max_attempts,",
        ),
        (
            "backoff.cap = '1s'",
            "`backoff.cap` is not one of the keys base, max, factor, jitter",
        ),
        (
            "max_attempts = 1\nMAX-ATTEMPTS = 2",
            "`max_attempts` is given twice",
        ),
        (
            "max_attempts = 0",
            "`max_attempts` must be a whole number from 1",
        ),
        (
            "max_attempts = 2.5",
            "`max_attempts` must be a whole number",
        ),
        (
            "max_attempts = [3]",
            "`max_attempts` must be a single value",
        ),
        (
            "attempt_timeout = 30",
            "`attempt_timeout` must be a duration with a unit",
        ),
        (
            "attempt_timeout = '1m 30'",
            "`attempt_timeout` must be a duration with a unit",
        ),
        (
            "attempt_timeout = '1,5s'",
            "`attempt_timeout` must be a duration with a unit",
        ),
        ("attempt_timeout = ''", "`attempt_timeout` has no value"),
        (
            "hedge_after = '0'",
            "`hedge_after` must be a duration with a unit",
        ),
        (
            "total_timeout = '-1s'",
            "`total_timeout` must be a duration",
        ),
        (
            "total_timeout = '0s'",
            "`total_timeout` must be more than zero",
        ),
        (
            "total_timeout = '99999999999999999999y'",
            "`total_timeout` must be a duration",
        ),
        (
            "hedge_at_percentile = 101",
            "`hedge_at_percentile` must be a share",
        ),
        (
            "hedge_after = '1s'\nhedge_at_percentile = 95",
            "`hedge_after` cannot be set beside",
        ),
        (
            "backoff = {base = '2s', max = '1s'}",
            "`backoff.base` must not be above `max`",
        ),
        (
            "backoff.factor = nan",
            "`backoff.factor` must be a number from 1",
        ),
        (
            "backoff.jitter = 100",
            "`backoff.jitter` must be none, full,",
        ),
        ("preset = 'gitlab'", "`preset` must be one of mesh, github,"),
        (
            "retry_unsent = 'maybe'",
            "`retry_unsent` must be true or false",
        ),
        (
            "not_applied_statuses = [429, 200]",
            "`not_applied_statuses[1]` must be a whole number from 400 to 599",
        ),
        (
            "read_only = true\nidempotent_methods = ['PUT']",
            "`read_only` cannot be true beside",
        ),
        (
            "key_headers = ['a b']",
            "`key_headers[0]` must be the name of a header",
        ),
        (
            "replay_limit = -1",
            "`replay_limit` must be a number of bytes",
        ),
        (
            "budget.ratio = '1/0'",
            "`budget.ratio` must be retries over successes",
        ),
        (
            "budget.ratio = 20",
            "`budget.ratio` must be retries over successes",
        ),
        ("breaker = 5", "`breaker` must be a table, true or false"),
        (
            "breaker.probe_interval = ['2s', '1s']",
            "`breaker.probe_interval` must be the first interval",
        ),
        (
            "endpoints = []",
            "`endpoints` is refused: invalid endpoints: the list of primary endpoints is empty",
        ),
        (
            "endpoints = ['http://me:s3cret@a']",
            "must not have user info",
        ),
        ("[routes]\npath_prefix = '/'", "`routes` must be a list"),
        (
            "[[routes]]\nidempotent = true",
            "`routes[0].path_prefix` or `methods` is needed",
        ),
        (
            "[[routes]]\npath = '/a'",
            "`routes[0].path` is not one of the keys methods,",
        ),
        (
            "[[routes]]\nmethods = []",
            "`routes[0].methods` must not be empty",
        ),
        (
            "[[routes]]\npath_prefix = 'search'",
            "`routes[0].path_prefix` must start with a slash",
        ),
        (
            "[[routes]]\npath_prefix = '/search/*'",
            "`routes[0].path_prefix` must start with a slash",
        ),
        ("a = [[[[[[[[[[1]]]]]]]]]]", "nested more than 8 levels"),
    ] {
        let error = toml::from_str::<PolicyConfig>(text).unwrap_err();
        assert!(
            error.message().contains(message) && !error.message().contains("s3cret"),
            "{text}: {}",
            error.message()
        );
    }
    let error = serde_json::from_str::<PolicyConfig>(r#"{"total_timeout": null}"#).unwrap_err();
    assert!(error.to_string().contains("`total_timeout` has no value"));
}

#[tokio::test(start_paused = true)]
async fn a_route_matches_whole_segments_and_no_path_that_climbs() {
    let config = from_variables(&[
        ("ROUTES__0__METHODS", "post"),
        ("ROUTES__0__PATH_PREFIX", "/search"),
        ("ROUTES__0__IDEMPOTENT", "true"),
        ("ROUTES__0__MAX_ATTEMPTS", "2"),
        ("ROUTES__1__METHODS", "GET"),
        ("ROUTES__1__PATH_PREFIX", "/send/"),
        ("ROUTES__1__IDEMPOTENT", "false"),
    ]);
    for (method, path, attempts) in [
        ("POST", "/search", 2),
        ("POST", "/search/all?q=../a", 2),
        ("POST", "/search/a..b/group%2Fname", 2),
        ("PATCH", "/search", 1),
        ("POST", "/Search", 1),
        ("POST", "/search-index", 1),
        ("POST", "/search/../pay", 1),
        ("POST", "/search/%2E%2e/pay", 1),
        ("POST", "/search/.%252e%2fpay", 1),
        ("POST", "/search/..;/pay", 1),
        ("POST", "/search/..\\pay", 1),
        ("GET", "/send/mail", 1),
        ("GET", "/list/../send/mail", 1),
        ("GET", "/sender", 4),
    ] {
        let (answer, _) = play(
            steady().with_config(&config),
            [Step::status(503)],
            request(method, path, ""),
        )
        .await;
        assert_eq!(end(&answer).1, attempts, "{method} {path}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_routes_backoff_starts_from_the_policys_and_later_routes_replace_earlier_ones() {
    let config = from_toml(
        "backoff = {base = '10ms', jitter = 'none'}
         [[routes]]
         path_prefix = '/'
         idempotent = true
         backoff.max = '20ms'",
    );
    let (policy, post) = (Policy::new().with_config(&config), || {
        request("POST", "http://a", "")
    });
    assert_eq!(
        times(&play(policy.clone(), [Step::status(503)], post()).await.1),
        [0, 10, 30, 50]
    );
    let policy = policy.with_config(&from_toml("routes = []"));
    assert_eq!(
        end(&play(policy, [Step::status(503)], post()).await.0),
        (NotIdempotent, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_reloaded_config_keeps_the_budget_but_another_layer_has_its_own() {
    let config = from_toml("budget = {reserve = 3, refill_every = '1h'}");
    let policy = || steady().with_config(&config);
    let layer = SafeRetryLayer::new(policy());
    let client = layer.layer(Mock::new([Step::status(503)]));
    assert_eq!(
        end(&client.clone().oneshot(get()).await),
        (RetryExhausted, 4)
    );
    layer.reload(policy());
    assert_eq!(end(&client.oneshot(get()).await), (BudgetExhausted, 1));
    assert_eq!(
        end(&play(policy(), [Step::status(503)], get()).await.0),
        (RetryExhausted, 4)
    );
}

#[cfg(all(feature = "grpc-config", feature = "metrics-0_25"))]
#[test]
fn the_keys_of_other_features_are_read_with_them() {
    let json = r#"{"methodConfig": [{"name": [{}], "timeout": "2s"}]}"#;
    let expected = Policy::new().metrics("shop").grpc(json.parse().unwrap());
    assert_means(
        &from_toml(&format!("metrics = 'shop'\ngrpc = '{json}'")),
        expected,
    );
    let error = toml::from_str::<PolicyConfig>("grpc = '[]'").unwrap_err();
    assert!(error.message().starts_with("`grpc` is refused"));
}

#[tokio::test(start_paused = true)]
async fn a_word_for_on_or_off_is_not_the_name_of_a_key_header() {
    for value in ["'off'", "false", "'None'", "['no']", "0", "true", "'on'"] {
        let text = format!("preset = 'stripe'\nkey_headers = {value}");
        let policy = steady().with_config(&from_toml(&text));
        let post = request("POST", "/pay", "").keyed();
        let (answer, mock) = play(policy, [Step::applied_then_lost()], post).await;
        assert_eq!(end(&answer), (NotIdempotent, 1), "{value}");
        assert_eq!(mock.received()[0].head().headers.len(), 1, "{value}");
        let has_warned = logged(|| drop(from_toml(&text))).contains("`key_headers`");
        assert_eq!(has_warned, ["true", "'on'"].contains(&value), "{value}");
    }
    assert_means(&from_toml("deadline_header = 'none'"), Policy::new());
}

async fn is_repeated(route: &str, method: &str, path: &str) -> bool {
    let policy = steady().with_config(&from_toml(&format!("[[routes]]\n{route}")));
    let request = request(method, &format!("http://a{path}"), "");
    end(&play(policy, [Step::status(503)], request).await.0).1 > 1
}

#[tokio::test(start_paused = true)]
async fn a_route_that_forbids_retries_matches_all_that_it_might_mean() {
    for (key, value, warns, covered, other) in [
        ("methods", "PUT|DELETE", false, "DELETE /", Some("GET /")),
        ("methods", "put | delete", false, "PUT /", Some("GET /")),
        ("methods", "ALL", true, "GET /", None),
        ("methods", "PUT+DELETE", true, "PUT /", None),
        (
            "path_prefix",
            "/users/:id/",
            true,
            "PUT /users/7/mail",
            Some("PUT /teams/7/mail"),
        ),
        (
            "path_prefix",
            "/a/<id>/pay",
            true,
            "PUT /a/7/pay",
            Some("PUT /a/7/name"),
        ),
        (
            "path_prefix",
            "/a/(b/c|d)/e",
            true,
            "PUT /a/b/c/e",
            Some("PUT /b"),
        ),
        ("path_prefix", "/a,/b", true, "PUT /b", None),
        (
            "path_prefix",
            "/café",
            false,
            "PUT /caf%C3%A9/1",
            Some("PUT /cafe"),
        ),
        (
            "path_prefix",
            "/caf%C3%A9",
            false,
            "PUT /café",
            Some("PUT /cafe"),
        ),
        (
            "path_prefix",
            "/pay",
            false,
            "PUT //pay",
            Some("PUT /payer"),
        ),
        (
            "path_prefix",
            "/pay",
            false,
            "PUT /./%70AY;v=1",
            Some("PUT /a/pay"),
        ),
        ("path_prefix", "//pay/", false, "PUT /pay", Some("PUT /")),
    ] {
        let route = format!("{key} = '{value}'\nidempotent = false");
        for (line, expected) in [(Some(covered), false), (other, true)] {
            let Some((method, path)) = line.and_then(|line| line.split_once(' ')) else {
                continue;
            };
            assert_eq!(
                is_repeated(&route, method, path).await,
                expected,
                "{value}: {path}"
            );
        }
        let log = logged(|| drop(from_toml(&format!("[[routes]]\n{route}"))));
        assert_eq!(
            log.contains(&format!("`routes[0].{key}`")),
            warns,
            "{value}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_that_permits_retries_matches_only_what_it_surely_means() {
    for (prefix, path, expected) in [
        ("/users/:id/", "/users/7/pay", false),
        ("/search", "//search", false),
        ("/search/", "/search", false),
        ("/café", "/caf%c3%a9/1", true),
    ] {
        let route = format!("path_prefix = '{prefix}'\nidempotent = true");
        assert_eq!(is_repeated(&route, "POST", path).await, expected, "{path}");
    }
}

#[test]
fn a_duration_that_overflows_is_refused() {
    let read = |text| toml::from_str::<PolicyConfig>(&format!("total_timeout = '{text}'"));
    for text in [
        "18446744073709551615s 1000ms",
        "18446744073709551615s999ms1000us",
        "999999999999y",
    ] {
        assert!(
            read(text)
                .unwrap_err()
                .to_string()
                .contains("total_timeout")
        );
    }
    assert!(read("18446744073709551615s").is_ok());
    assert_means(
        &read("1m30.5s 2 µs").unwrap(),
        Policy::new().total_timeout(ms(90_500) + ms(2) / 1_000),
    );
}

#[test]
fn a_list_from_variables_warns_that_it_replaces_that_of_a_file() {
    let log = logged(|| drop(from_variables(&[("ROUTES__0__METHODS", "get")])));
    assert!(log.contains("`routes` is given by number"), "{log}");
}

#[test]
fn an_empty_table_in_yaml_turns_its_feature_on() {
    let config = serde_norway::from_str("breaker:\nbudget:\n").unwrap();
    let policy = Policy::new().budget(None).with_config(&config);
    assert_eq!(
        format!("{policy:?}"),
        format!("{:?}", Policy::new().breaker(Breaker::new()))
    );
}

#[tokio::test(start_paused = true)]
async fn a_report_is_serialized_without_its_key() {
    let script = [
        Step::applied_then_lost().after(ms(250)),
        Step::status(429).header("retry-after", "60"),
    ];
    let (answer, _) = play(
        crate::support::steady().generate_keys(true),
        script,
        crate::support::post(),
    )
    .await;
    let attempt = |number, status: Option<u16>, error: Option<&str>, elapsed, wait: Option<f64>| {
        serde_json::json!({
            "number": number, "is_hedge": false, "endpoint": null, "status": status, "grpc_code": null,
            "error": error, "elapsed_seconds": elapsed, "wait_seconds": wait,
        })
    };
    let expected = serde_json::json!({
        "outcome": "deferred", "attempts": 2, "may_have_applied": true, "is_reconciled": false,
        "retry_after_seconds": 60.0, "elapsed_seconds": 0.35, "queued_seconds": 0.0,
        "history": [
            attempt(1, None, Some("connection_lost"), 0.25, Some(0.1)),
            attempt(2, Some(429), None, 0.0, None),
        ],
    });
    assert_eq!(
        serde_json::to_value(crate::support::report(&answer)).unwrap(),
        expected
    );
}
