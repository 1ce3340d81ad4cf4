//! tower's contract: readiness, permits, dropping, and stacking.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::{join, join_all};
use http::{Request, Response};
use tokio::time::{sleep, timeout};
use tower::buffer::Buffer;
use tower::limit::ConcurrencyLimit;
use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_safe_retry::Outcome::{
    DeadlineExceeded, NotIdempotent, PermanentFailure, RetryExhausted, Success,
};
use tower_safe_retry::test_util::{Mock, Step};
use tower_safe_retry::{
    Backoff, BufferResponse, Class, ReplayBody, Report, Resume, SafeRetry, SafeRetryLayer,
};

use crate::support::{busy, end, get, ms, post, report, steady, through, times};

#[tokio::test(start_paused = true)]
async fn many_calls_pass_a_buffer_and_a_limit_of_one() {
    let mock = Mock::new([Step::status(503).after(ms(5))]);
    let client = ServiceBuilder::new()
        .layer(SafeRetryLayer::new(steady()))
        .buffer(1)
        .concurrency_limit(1)
        .service(mock.clone());
    for answer in join_all((0..20).map(|_| tokio::spawn(client.clone().oneshot(get())))).await {
        assert_eq!(end(&answer.unwrap()), (RetryExhausted, 4));
    }
    assert_eq!(mock.received().len(), 80);
}

#[tokio::test(start_paused = true)]
async fn another_call_proceeds_while_one_sleeps() {
    async fn story<S>(wrap: impl Fn(Mock<ReplayBody>) -> S)
    where
        S: Service<
                Request<ReplayBody>,
                Response = <Mock<ReplayBody> as Service<Request<ReplayBody>>>::Response,
                Error = BoxError,
            > + Clone,
    {
        let mock = Mock::new([Step::status(503), Step::ok()]);
        let client = SafeRetryLayer::new(steady()).layer(wrap(mock.clone()));
        let later = async {
            sleep(ms(10)).await;
            client.clone().oneshot(get()).await
        };
        let (first, second) = join(client.clone().oneshot(get()), later).await;
        assert_eq!((end(&first), end(&second)), ((Success, 2), (Success, 1)));
        assert_eq!(times(&mock), [0, 10, 100]);
    }
    story(|mock| ConcurrencyLimit::new(mock, 1)).await;
    story(|mock| Buffer::new(mock, 1)).await;
}

#[tokio::test(start_paused = true)]
async fn the_deadline_cuts_a_wait_for_readiness() {
    let limited = ConcurrencyLimit::new(Mock::new([Step::status(503), Step::hang()]), 1);
    let hog = async {
        sleep(ms(10)).await;
        timeout(ms(5_000), limited.clone().oneshot(get())).await
    };
    let (answer, _) = join(
        through(steady().total_timeout(ms(1_000)), limited.clone(), get()),
        hog,
    )
    .await;
    assert_eq!(
        (end(&answer), report(&answer).elapsed()),
        ((DeadlineExceeded, 1), ms(1_000))
    );
}

#[tokio::test(start_paused = true)]
async fn a_service_that_fails_its_readiness_ends_the_call_with_what_is_known() {
    struct OnlyTheOriginal(bool, Mock<ReplayBody>);

    impl Clone for OnlyTheOriginal {
        fn clone(&self) -> Self {
            Self(false, self.1.clone())
        }
    }

    impl Service<Request<ReplayBody>> for OnlyTheOriginal {
        type Response = <Mock<ReplayBody> as Service<Request<ReplayBody>>>::Response;
        type Error = BoxError;
        type Future = <Mock<ReplayBody> as Service<Request<ReplayBody>>>::Future;

        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
            Poll::Ready(self.0.then_some(()).ok_or("gone".into()))
        }

        fn call(&mut self, request: Request<ReplayBody>) -> Self::Future {
            assert!(self.0, "called without readiness");
            self.1.call(request)
        }
    }

    let answer = through(
        steady(),
        OnlyTheOriginal(true, Mock::new([Step::status(503)])),
        get(),
    )
    .await;
    assert_eq!(
        (end(&answer), report(&answer).may_have_applied()),
        ((PermanentFailure, 1), true)
    );
    assert_eq!(
        answer.unwrap_err().into_source().unwrap().to_string(),
        "gone"
    );

    // A response with nothing left to read holds no connection, so it is kept through the sleep.
    let empty = Step::status(503).header("content-length", "0");
    let answer = through(steady(), OnlyTheOriginal(true, Mock::new([empty])), get()).await;
    assert_eq!(
        (end(&answer), answer.unwrap().status().as_u16()),
        ((PermanentFailure, 1), 503)
    );
}

#[tokio::test(start_paused = true)]
async fn dropping_the_future_in_any_state_sends_nothing_more_and_frees_the_permit() {
    // In the first attempt, asleep, waiting for readiness, and in the second attempt.
    for (drop_at, sent) in [(5, 1), (50, 1), (150, 1), (205, 2)] {
        let mock = Mock::new([Step::status(503).after(ms(10))]);
        let limited = ConcurrencyLimit::new(mock.clone(), 1);
        let mut hog = limited.clone();
        let hog = async move {
            sleep(ms(60)).await;
            ServiceExt::<Request<ReplayBody>>::ready(&mut hog)
                .await
                .unwrap();
            sleep(ms(140)).await;
        };
        assert!(
            join(
                timeout(ms(drop_at), through(steady(), limited.clone(), get())),
                hog
            )
            .await
            .0
            .is_err()
        );
        sleep(ms(60_000)).await;
        assert_eq!(mock.received().len(), sent, "dropped at {drop_at} ms");
        assert!(timeout(ms(20), limited.oneshot(get())).await.is_ok());
    }
}

#[tokio::test(start_paused = true)]
async fn the_failed_response_is_dropped_before_the_sleep() {
    let connection = Arc::new(());
    let service =
        service_fn(|_| async { Response::builder().status(503).body(connection.clone()) });
    let mut call = pin!(through(steady(), service, get()));
    assert!(timeout(ms(50), &mut call).await.is_err());
    assert_eq!(Arc::strong_count(&connection), 1);
}

#[tokio::test]
async fn endless_retries_without_backoff_let_other_tasks_run() {
    let policy = steady()
        .backoff(Backoff::constant(ms(0)))
        .max_attempts(100_000)
        .budget(None);
    let mock = Mock::new([Step::status(503)]);
    assert!(futures_util::poll!(pin!(through(policy, mock.clone(), get()))).is_pending());
    assert_eq!(mock.received().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn two_stacked_layers_make_four_attempts_and_one_report() {
    let eager = steady().classifier(|_| Some(Class::Transient));
    for (step, request, expected) in [
        (Step::status(503), get(), (RetryExhausted, 4)),
        (Step::applied_then_lost(), get(), (RetryExhausted, 4)),
        (busy("31"), get(), (tower_safe_retry::Outcome::Deferred, 1)),
        (Step::applied_then_lost(), post(), (NotIdempotent, 1)),
    ] {
        let mock = Mock::new([step]);
        let inner = ServiceBuilder::new()
            .buffer(1)
            .layer(SafeRetryLayer::new(steady()))
            .service(mock.clone());
        let answer = through(eager.clone(), inner, request).await;
        assert_eq!(
            (end(&answer), mock.received().len()),
            (expected, expected.1 as usize)
        );
        assert_eq!(report(&answer).history().len(), expected.1 as usize);
    }
}

#[test]
fn the_public_types_are_send_sync_and_debug() {
    use tower_safe_retry::*;

    fn holds<T: Send + Sync + std::fmt::Debug + 'static>() {}
    holds::<(
        SafeRetryLayer,
        SafeRetry<()>,
        Policy,
        Backoff,
        Jitter,
        Budget,
        Error,
        Report,
        AttemptRecord,
        Outcome,
    )>();
    holds::<(
        Idempotency,
        Deadline,
        Attempt,
        Class,
        ErrorClass,
        ErrorKind,
        Event<'_>,
        EventKind<'_>,
        RequestHead<'_>,
    )>();
    holds::<(
        ReplayBody,
        BodySource<String>,
        BufferResponseLayer,
        BufferResponse<()>,
        BufferedBody,
        BufferResponseFuture<()>,
    )>();
    holds::<(
        tower_safe_retry::Overrides,
        tower_safe_retry::grpc::TrailersLayer,
        tower_safe_retry::grpc::Trailers<()>,
        tower_safe_retry::grpc::TrailersFuture<()>,
        tower_safe_retry::grpc::TrailersBody<()>,
        ResumeLayer,
        Resume<()>,
        ResumedBody,
        ResumeFuture<()>,
        ResponseFuture<(), (), (), (), ()>,
    )>();
    holds::<(
        Breaker,
        Endpoints,
        EndpointError,
        NotSent,
        RetryAfter,
        grpc::Methods,
    )>();
    holds::<(Mock<std::rc::Rc<()>>, Step, test_util::Received)>();
    #[cfg(feature = "grpc-config")]
    holds::<(grpc::ServiceConfig, grpc::ConfigError)>();
    assert_eq!(size_of::<Error>(), size_of::<usize>());
}

#[tokio::test]
async fn a_service_that_never_stops_working_still_times_out() {
    let busy = service_fn(|_| async {
        for _ in 0..u32::MAX {
            tokio::task::consume_budget().await;
        }
        Response::builder().body(())
    });
    assert_eq!(
        end(&through(steady().total_timeout(ms(20)), busy, get()).await),
        (DeadlineExceeded, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn each_service_can_be_built_without_its_layer() {
    let has_body = |result: &tower_safe_retry::AttemptResult<'_>| {
        (result.body()? == b"again").then_some(Class::Transient)
    };
    let mock = Mock::new([
        Step::ok().body("again"),
        Step::ok().header("content-length", "9"),
    ]);
    let retry = SafeRetry::new(BufferResponse::new(mock, 5), steady().classifier(has_body));
    let answer = Resume::new(retry, steady()).oneshot(get()).await;
    assert_eq!(Report::of(&answer).map(Report::attempts), Some(2));
    // Only the resuming layer notices that the body is shorter than its header says.
    assert!(crate::support::drain(answer.unwrap()).await.1.is_some());
}
