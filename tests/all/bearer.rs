//! Bearer tokens.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::join_all;
use http::{Request, Response};
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep, timeout};
use tower::limit::ConcurrencyLimit;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_safe_retry::Outcome::{
    BodyNotReplayable, DeadlineExceeded, Deferred, NotIdempotent, PermanentFailure, RetryExhausted,
    Success,
};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{
    BearerLayer, Class, Endpoints, Idempotency, NotSent, Overrides, Pacing, Policy, ReplayBody,
    RetryAfter, SafeRetry, Token,
};

use crate::support::server::{PROTOCOLS, client, respond, serve};
use crate::support::{
    Answer, RequestExt, URL, blob, chunked, end, get, logged, ms, post, report, request, steady,
    through, times,
};

const ORIGIN: &str = "http://api.test";

/// A layer whose login number N, counted from 1, takes 10 ms and ends as `login` says.
pub fn logging_in<F>(
    origin: &str,
    login: impl Fn(u32) -> F + Copy + Send + Sync + 'static,
) -> (BearerLayer, Arc<AtomicU32>)
where
    F: Future<Output = Result<Token, BoxError>> + Send + 'static,
{
    let logins = Arc::new(AtomicU32::new(0));
    let count = logins.clone();
    let layer = BearerLayer::new(origin, move || {
        let number = count.fetch_add(1, SeqCst) + 1;
        async move {
            sleep(ms(10)).await;
            login(number).await
        }
    });
    (layer, logins)
}

pub async fn numbered(number: u32) -> Result<Token, BoxError> {
    Ok(Token::new(format!("s3cret-{number}")))
}

/// The number in the token of each request, or 0 for none.
pub fn tokens<B>(mock: &Mock<B>) -> Vec<u32> {
    let number = |text: &str| {
        text.strip_prefix("Bearer s3cret-")
            .unwrap()
            .parse()
            .unwrap()
    };
    let sent = mock.received();
    let headers = sent.iter().map(|it| it.head().headers.get("authorization"));
    headers
        .map(|it| it.map_or(0, |it| number(it.to_str().unwrap())))
        .collect()
}

async fn call(
    policy: Policy,
    layer: &BearerLayer,
    mock: &Mock<ReplayBody>,
    request: Request<ReplayBody>,
) -> Answer {
    tokio::spawn(through(policy, layer.layer(mock.clone()), request))
        .await
        .unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_calls_that_meet_an_expired_token_share_one_login() {
    for protocol in PROTOCOLS {
        let (valid, applied) = (Arc::new(AtomicU32::new(0)), Arc::new(AtomicU32::new(0)));
        let (current, count) = (valid.clone(), applied.clone());
        let url = serve(move |_, request| {
            let token = format!("Bearer {}", current.load(SeqCst));
            let is_valid = request.headers()["authorization"] == token;
            count.fetch_add(is_valid.into(), SeqCst);
            async move {
                // Or else hyper may close the connection under the next request.
                request.into_body().collect().await?;
                respond(if is_valid { 200 } else { 401 }, "")
            }
        })
        .await;
        let issued = valid.clone();
        let layer = BearerLayer::new(&url, move || {
            // Each login revokes the last token before it has returned the next.
            let token = Token::new((issued.fetch_add(1, SeqCst) + 1).to_string());
            async {
                sleep(ms(20)).await;
                Ok::<_, BoxError>(token)
            }
        });
        let limited = ConcurrencyLimit::new(client(protocol), 200);
        let client = SafeRetry::new(layer.layer(limited), Policy::new());
        let pay = || tokio::spawn(client.clone().oneshot(request("POST", &url, "amount=10")));
        pay().await.unwrap().unwrap();

        valid.store(100, SeqCst);
        for answer in join_all((0..1_000).map(|_| pay())).await {
            assert_eq!(end(&answer.unwrap()), (Success, 1));
        }
        assert_eq!((valid.load(SeqCst), applied.load(SeqCst)), (101, 1_001));
    }
}

#[tokio::test(start_paused = true)]
async fn any_method_goes_again_at_once_with_the_new_token_and_the_same_body() {
    let grpc = Step::ok().header("grpc-status", "16");
    for (rejection, (name, value)) in [
        (Step::status(401), ("content-type", "text/plain")),
        (Step::status(401), ("content-type", "application/grpc")),
        (grpc, ("idempotency-key", "order-17")),
    ] {
        let ((layer, _), data) = (logging_in(ORIGIN, numbered), blob(100_000, 1));
        let mock = Mock::new([rejection, Step::ok()]);
        let upload = request("POST", URL, chunked(&data, 999)).header(name, value);
        let answer = call(steady().max_attempts(1).budget(None), &layer, &mock, upload).await;
        assert_eq!(
            (end(&answer), tokens(&mock), times(&mock)),
            ((Success, 1), vec![1, 2], vec![10, 20])
        );
        assert_eq!(mock.received()[1].body(), Some(&data));
        assert!(mock.received()[1].head().headers["authorization"].is_sensitive());
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_that_rejects_every_token_causes_one_login_in_ten_seconds() {
    let ((layer, logins), mock) = (logging_in(ORIGIN, numbered), Mock::new([Step::status(401)]));
    for _ in 0..250 {
        let answer = call(steady(), &layer, &mock, post()).await;
        assert!(end(&answer) == (PermanentFailure, 1) && !report(&answer).may_have_applied());
        sleep(ms(100)).await;
    }
    assert_eq!((logins.load(SeqCst), mock.received().len()), (4, 253));
}

#[tokio::test(start_paused = true)]
async fn a_request_goes_again_at_most_twice_and_never_with_the_same_token() {
    let (layer, _) = logging_in(ORIGIN, numbered);
    let slow = Mock::new([Step::status(401).after(ms(11_000))]);
    call(steady(), &layer, &slow, post()).await.unwrap();
    assert_eq!(tokens(&slow), [1, 2, 3]);

    let (layer, _) = logging_in(ORIGIN, |_| numbered(7));
    let mock = Mock::new([Step::status(401)]);
    call(steady(), &layer, &mock, post()).await.unwrap();
    assert_eq!(tokens(&mock), [7]);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_is_too_large_to_go_again_leaves_the_401_as_not_applied() {
    let ((layer, _), mock) = (logging_in(ORIGIN, numbered), Mock::new([Step::status(401)]));
    let upload = request("POST", URL, chunked(&blob(2 << 20, 1), 1 << 16));
    let answer = call(steady(), &layer, &mock, upload).await;
    assert!(end(&answer) == (BodyNotReplayable, 1) && !report(&answer).may_have_applied());
}

#[tokio::test(start_paused = true)]
async fn a_token_is_replaced_before_it_expires_and_no_call_waits_for_that() {
    let for_a_minute = async |number| Ok(numbered(number).await?.expires_in(ms(60_000)));
    let ((layer, _), mock) = (logging_in(ORIGIN, for_a_minute), Mock::new([]));
    for pause in [47_000, 2_000, 1_000, 600_000, 0] {
        call(steady(), &layer, &mock, get()).await.unwrap();
        sleep(ms(pause)).await;
    }
    assert_eq!(tokens(&mock), [1, 1, 1, 2, 3]);
    assert_eq!(times(&mock), [10, 47_010, 49_010, 50_010, 650_020]);
}

#[tokio::test(start_paused = true)]
async fn a_token_that_has_expired_already_causes_no_storm() {
    let expired = async |number| Ok(numbered(number).await?.expires_in(Duration::ZERO));
    let ((layer, logins), mock) = (logging_in(ORIGIN, expired), Mock::new([]));
    for _ in 0..1_000 {
        call(steady(), &layer, &mock, get()).await.unwrap();
        sleep(ms(1)).await;
    }
    assert!(logins.load(SeqCst) <= 5);
}

#[tokio::test(start_paused = true)]
async fn a_login_that_fails_or_hangs_ends_every_waiting_call_in_time_and_unsent() {
    for ((layer, logins), total) in [
        (logging_in(ORIGIN, async |_| Err("no".into())), None),
        (logging_in(ORIGIN, async |_| Ok(Token::new("a\nb"))), None),
        (logging_in(ORIGIN, async |_| Ok(Token::new(" "))), None),
        (logging_in(ORIGIN, |_| std::future::pending()), None),
        (
            logging_in(ORIGIN, |_| std::future::pending()),
            Some(ms(2_000)),
        ),
    ] {
        let policy = total.into_iter().fold(Policy::new(), Policy::total_timeout);
        let (mock, started) = (Mock::new([]), Instant::now());
        let requests = (0..1_000).map(|number| if number % 2 == 0 { post() } else { get() });
        for answer in join_all(requests.map(|it| call(policy.clone(), &layer, &mock, it))).await {
            assert!(
                answer.is_err() && !report(&answer).may_have_applied(),
                "{answer:?}"
            );
        }
        assert!(started.elapsed() <= total.unwrap_or(ms(45_000)));
        assert!(
            mock.received().is_empty() && logins.load(SeqCst) <= 6,
            "{logins:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_after_the_request_has_left_is_still_in_doubt() {
    for script in [vec![Step::hang()], vec![Step::status(401), Step::hang()]] {
        let answer = call(
            steady(),
            &logging_in(ORIGIN, numbered).0,
            &Mock::new(script),
            post(),
        )
        .await;
        assert!(report(&answer).may_have_applied());
    }
}

#[tokio::test(start_paused = true)]
async fn the_next_login_follows_a_panic_and_keeps_to_a_wait() {
    let (layer, _) = logging_in(ORIGIN, async |number| match number {
        1 => panic!("in the login"),
        2 => Err(RetryAfter::new(ms(5_000), "busy").into()),
        _ => numbered(number).await,
    });
    let mock = Mock::new([]);
    assert_eq!(
        end(&call(steady(), &layer, &mock, post()).await),
        (Success, 3)
    );
    assert!(times(&mock)[0] >= 5_000);
}

#[tokio::test(start_paused = true)]
async fn a_login_goes_on_when_the_call_that_began_it_is_dropped() {
    let ((layer, logins), mock) = (logging_in(ORIGIN, numbered), Mock::new([]));
    timeout(ms(1), layer.layer(mock.clone()).oneshot(get()))
        .await
        .unwrap_err();
    sleep(ms(99)).await;
    call(steady(), &layer, &mock, get()).await.unwrap();
    assert_eq!((logins.load(SeqCst), times(&mock)), (1, vec![100]));
}

#[tokio::test(start_paused = true)]
async fn the_token_goes_only_to_its_origin_on_the_primary_tier() {
    let ((layer, _), mock) = (logging_in("HTTP://api.test:80/", numbered), Mock::new([]));
    for url in [
        URL,
        "/orders",
        "https://api.test/",
        "http://api.test:81/",
        "http://api.test.evil.test/",
    ] {
        call(steady(), &layer, &mock, request("GET", url, ""))
            .await
            .unwrap();
    }
    assert_eq!(tokens(&mock), [1, 1, 0, 0, 0]);

    let tiers = Endpoints::new(["http://a"])
        .unwrap()
        .named("api.test")
        .unwrap()
        .fallback(["http://other.test"]);
    let mock = Mock::new([Step::refused(), Step::ok()]);
    call(steady().endpoints(tiers.unwrap()), &layer, &mock, get())
        .await
        .unwrap();
    assert_eq!(tokens(&mock), [1, 0]);

    for (name, token) in [("api.test", 1), ("other.test", 0)] {
        let (set, mock) = (
            Endpoints::new(["http://a"]).unwrap().named(name).unwrap(),
            Mock::new([]),
        );
        call(
            steady().endpoints(set),
            &layer,
            &mock,
            request("GET", "/", ""),
        )
        .await
        .unwrap();
        assert_eq!(tokens(&mock), [token]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_invalid_origin_fails_each_call_unsent_and_says_why() {
    let ((layer, _), mock) = (logging_in("api.test", numbered), Mock::new([]));
    let error = call(steady(), &layer, &mock, post()).await.unwrap_err();
    assert!(
        error
            .to_string()
            .contains("`BearerLayer` is invalid; the request was not applied"),
        "{error}"
    );
    assert!(mock.received().is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_failed_login_of_a_side_call_proves_nothing_of_the_write_before_it() {
    let (layer, _) = logging_in(ORIGIN, async |_| Err("no".into()));
    let (payments, audit) = (Mock::new([]), layer.layer(Mock::new([])));
    let pay_and_audit = service_fn(|payment| async {
        let response: Response<_> = payments.clone().oneshot(payment).await?;
        audit
            .clone()
            .oneshot(request("POST", "http://api.test/audit", ""))
            .await?;
        Ok::<_, BoxError>(response)
    });
    let answer = through(steady(), pay_and_audit, post()).await;
    assert!(report(&answer).may_have_applied() && payments.received().len() == 1);
}

#[test]
fn no_log_line_or_debug_output_holds_the_token() {
    let (layer, _) = logging_in(ORIGIN, async |number| match number {
        1 => numbered(1).await,
        _ => Err("s3cret".into()),
    });
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build();
    let log = logged(|| {
        let mock = Mock::new([Step::status(401)]);
        let answer = runtime
            .unwrap()
            .block_on(call(steady(), &layer, &mock, post()));
        assert_eq!(end(&answer), (RetryExhausted, 4));
    });
    assert!(
        log.contains("token rejected") && log.contains("login failed"),
        "{log}"
    );
    assert!(!format!("{log}{layer:?}{:?}", Token::new("s3cret")).contains("s3cret"));
}

fn rpc() -> Request<ReplayBody> {
    post().header("content-type", "application/grpc")
}

fn unauthenticated() -> Step {
    Step::ok().header("grpc-status", "16")
}

#[tokio::test(start_paused = true)]
async fn a_write_that_may_have_run_is_not_sent_again_but_the_token_is_renewed() {
    let forbidden = Overrides::new().idempotency(Idempotency::NotIdempotent);
    for (policy, rejection, request) in [
        (steady(), unauthenticated(), rpc()),
        (
            steady(),
            Step::status(401),
            post().extension(Idempotency::NotIdempotent),
        ),
        (
            steady().route(|_| true, forbidden),
            Step::status(401),
            post(),
        ),
    ] {
        let ((layer, _), mock) = (
            logging_in(ORIGIN, numbered),
            Mock::new([rejection, Step::ok()]),
        );
        let answer = call(policy, &layer, &mock, request).await;
        assert!(end(&answer) == (NotIdempotent, 1) && report(&answer).may_have_applied());
        call(steady(), &layer, &mock, get()).await.unwrap();
        assert_eq!(tokens(&mock), [1, 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_repeatable_call_goes_again_after_unauthenticated_and_stays_in_doubt() {
    let methods = || tower_safe_retry::grpc::Methods::new().idempotent(["shop.Orders/Set"]);
    let set = || {
        request("POST", "http://api.test/shop.Orders/Set", "a")
            .header("content-type", "application/grpc")
    };
    let (layer, _) = logging_in(ORIGIN, numbered);
    let mock = Mock::new([unauthenticated(), Step::refused()]);
    let answer = call(
        steady().max_attempts(1).grpc_methods(methods()),
        &layer,
        &mock,
        set(),
    )
    .await;
    assert_eq!(tokens(&mock), [1, 2]);
    assert!(report(&answer).may_have_applied());
}

#[tokio::test(start_paused = true)]
async fn outside_the_retry_layer_it_keeps_the_generated_key_and_the_doubt() {
    let (layer, _) = logging_in(ORIGIN, numbered);
    let mock = Mock::new([
        Step::applied_then_lost(),
        Step::status(401),
        Step::refused(),
    ]);
    let retry = SafeRetry::new(
        mock.clone(),
        steady().generate_keys(true).retry_unsent(true),
    );
    let result = layer.layer(retry).oneshot(post()).await;
    assert!(
        tower_safe_retry::Report::of(&result)
            .unwrap()
            .may_have_applied()
    );
    let keys: Vec<_> = mock
        .received()
        .iter()
        .map(|it| it.head().headers["idempotency-key"].clone())
        .collect();
    assert_eq!(keys, vec![keys[0].clone(); 6]);
}

#[tokio::test(start_paused = true)]
async fn a_failed_login_does_not_deny_an_earlier_attempt_of_a_retry_layer_inside() {
    let (layer, _) = logging_in(ORIGIN, |number| async move {
        numbered(number)
            .await
            .ok()
            .filter(|_| number == 1)
            .ok_or("no token".into())
    });
    let mock = Mock::new([Step::applied_then_lost(), Step::status(401)]);
    let response = layer
        .layer(SafeRetry::new(mock, steady()))
        .oneshot(post().keyed())
        .await;
    assert!(
        tower_safe_retry::Report::of(&response)
            .unwrap()
            .may_have_applied()
    );
}

#[tokio::test(start_paused = true)]
async fn the_wait_on_a_401_is_kept() {
    let script = |wait| [Step::status(401).header("retry-after", wait), Step::ok()];
    for (wait, ending, sends) in [("5", (Success, 2), 2), ("600", (Deferred, 1), 1)] {
        let ((layer, _), mock) = (logging_in(ORIGIN, numbered), Mock::new(script(wait)));
        assert_eq!(end(&call(steady(), &layer, &mock, post()).await), ending);
        assert!(times(&mock)[1..].iter().all(|time| *time >= 5_010));

        let ((layer, _), alone) = (logging_in(ORIGIN, numbered), Mock::new(script(wait)));
        layer.layer(alone.clone()).oneshot(post()).await.unwrap();
        assert!(times(&alone)[1..].iter().all(|time| *time >= 5_010));
        assert_eq!([tokens(&mock).len(), tokens(&alone).len()], [sends; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_login_may_go_through_the_same_layer() {
    let (shared, mock) = (
        Arc::new(std::sync::OnceLock::<BearerLayer>::new()),
        Mock::new([]),
    );
    let (itself, server) = (Arc::downgrade(&shared), mock.clone());
    let layer = shared.get_or_init(|| {
        BearerLayer::new(ORIGIN, move || {
            let client = itself
                .upgrade()
                .unwrap()
                .get()
                .unwrap()
                .layer(server.clone());
            let logging_in = tower::Service::call(&mut { client }, post());
            async { logging_in.await.and(numbered(1).await) }
        })
    });
    assert_eq!(
        end(&call(steady(), layer, &mock, get()).await),
        (Success, 1)
    );
    assert_eq!(tokens(&mock), [0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_login_that_fails_for_good_ends_calls_and_backs_off_to_minutes() {
    let by_classifier = steady().classifier(|result| result.error().and(Some(Class::Permanent)));
    for (policy, says_so) in [(steady(), true), (by_classifier, false)] {
        let login = move |_| async move {
            Err(match says_so {
                true => NotSent::permanent("invalid_client").into(),
                false => "invalid_client".into(),
            })
        };
        let ((layer, logins), mock) = (logging_in(ORIGIN, login), Mock::new([Step::ok()]));
        for _ in 0..360 {
            let error = call(policy.clone(), &layer, &mock, post())
                .await
                .unwrap_err();
            assert_eq!(
                (error.report().outcome(), error.report().may_have_applied()),
                (PermanentFailure, false)
            );
            assert!(
                error.to_string().contains("login")
                    && format!("{error:?}").contains("invalid_client")
            );
            sleep(ms(10_000)).await;
        }
        assert!((10..20).contains(&logins.load(SeqCst)), "{logins:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_login_that_panics_backs_off() {
    let (layer, logins) = logging_in(ORIGIN, |_| async {
        std::panic::resume_unwind(Box::new(()))
    });
    let (mock, end) = (Mock::new([Step::ok()]), Instant::now() + ms(10_000));
    while Instant::now() < end {
        call(steady(), &layer, &mock, get()).await.unwrap_err();
    }
    assert!(logins.load(SeqCst) < 12, "{logins:?}");
}

#[tokio::test(start_paused = true)]
async fn a_classifier_can_wait_out_a_401_and_discard_a_token_after_a_403() {
    let (layer, _) = logging_in(ORIGIN, numbered);
    let bearer = layer.clone();
    let policy = steady()
        .classifier(|result| (result.status()? == 401).then_some(Class::NotApplied))
        .add_classifier(move |result| {
            (result.status()? == 403)
                .then(|| bearer.discard_token())
                .and(Some(Class::NotApplied))
        });
    let mock = Mock::new([403, 401, 401, 200].map(Step::status));
    assert_eq!(
        end(&call(policy, &layer, &mock, post()).await),
        (Success, 4)
    );
    assert_eq!(tokens(&mock), [1, 2, 2, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_request_without_an_authority_has_the_token_at_the_primary_endpoints_only() {
    let endpoints = Endpoints::new(["http://10.0.0.1"])
        .unwrap()
        .fallback(["http://other"])
        .unwrap();
    let (mock, (layer, _)) = (
        Mock::new([Step::status(503), Step::ok()]),
        logging_in(ORIGIN, numbered),
    );
    call(
        steady().endpoints(endpoints),
        &layer,
        &mock,
        request("GET", "/", ""),
    )
    .await
    .unwrap();
    assert_eq!(tokens(&mock), [1, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_polled_again_after_its_time_is_up_sends_nothing_more() {
    // At first it waits for its login, or else for the answer that rejects its token.
    for (polled_for, sent) in [(5, 0), (15, 1)] {
        for policy in [steady(), steady().pacing(Pacing::new())] {
            let (layer, _) = logging_in(ORIGIN, numbered);
            let mock = Mock::new([Step::status(401).after(ms(10)), Step::ok()]);
            let inner = SafeRetry::new(layer.layer(mock.clone()), policy);
            let mut call = pin!(through(steady().total_timeout(ms(100)), inner, post()));
            assert!(timeout(ms(polled_for), &mut call).await.is_err());
            layer.discard_token();
            through(steady(), layer.layer(Mock::new([])), get())
                .await
                .unwrap();
            sleep(ms(200)).await;
            assert_eq!(
                (end(&call.await).0, mock.received().len()),
                (DeadlineExceeded, sent)
            );
        }
    }
}
