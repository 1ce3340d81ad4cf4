//! The five promises, for any sequence of results and any settings.

use std::time::Duration;

use proptest::option;
use proptest::prelude::*;
use tower_safe_retry::test_util::Step;
use tower_safe_retry::{
    AttemptRecord, Backoff, Budget, Class, Error, ErrorKind, Idempotency, Jitter, NotSent, Outcome,
    Policy, Report,
};

use crate::support::{RequestExt, URL, blob, check, chunked, end, ms, play, request, times};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Reply {
    Status(u16, Option<u64>),
    Refused,
    NotSent,
    Lost,
    Unknown,
    Hang,
}

#[derive(Clone, Debug)]
struct Settings {
    attempts: u32,
    backoff: (Duration, Duration, Jitter),
    timeouts: (Option<Duration>, Duration),
    max_retry_after: Duration,
    hedge_after: Option<Duration>,
    reserve: u32,
    replay_limit: usize,
    retry_unsent: bool,
    shared_pause: bool,
    /// Whether the user guarantees that a 429 and a 401 have had no effect.
    has_proofs: bool,
}

fn span() -> impl Strategy<Value = Duration> {
    prop_oneof![1 => Just(Duration::ZERO), 1 => Just(Duration::MAX), 8 => (1..5_000u64).prop_map(ms)]
}

fn settings() -> impl Strategy<Value = Settings> {
    let jitter = prop_oneof![
        Just(Jitter::None),
        Just(Jitter::Full),
        any::<f64>().prop_map(Jitter::Fraction),
        span().prop_map(Jitter::Added)
    ];
    let limits = (prop_oneof![0..8u32, Just(u32::MAX)], 0..12u32, 0..400usize);
    let times = (
        (span(), span(), jitter),
        (option::of(span()), (0..60_000u64).prop_map(ms)),
        span(),
        option::weighted(0.3, span()),
    );
    (limits, times, any::<[bool; 3]>()).prop_map(
        |(
            (attempts, reserve, replay_limit),
            (backoff, timeouts, max_retry_after, hedge_after),
            [retry_unsent, shared_pause, has_proofs],
        )| {
            Settings {
                attempts,
                backoff,
                timeouts,
                max_retry_after,
                hedge_after,
                reserve,
                replay_limit,
                retry_unsent,
                shared_pause,
                has_proofs,
            }
        },
    )
}

fn replies() -> impl Strategy<Value = Vec<(Reply, u64)>> {
    let status = (
        prop::sample::select(vec![200, 401, 404, 409, 429, 503, 503]),
        option::of(0..4_000u64),
    );
    let reply = prop_oneof![6 => status.prop_map(|(status, wait)| Reply::Status(status, wait)), 3 => Just(Reply::Refused), 1 => Just(Reply::NotSent), 2 => Just(Reply::Lost), 1 => Just(Reply::Unknown), 1 => Just(Reply::Hang)];
    prop::collection::vec((reply, 0..300u64), 1..8)
}

impl Settings {
    fn policy(&self) -> Policy {
        let policy = Policy::new()
            .seed(1)
            .max_attempts(self.attempts)
            .backoff(Backoff::exponential(self.backoff.0, self.backoff.1).jitter(self.backoff.2))
            .attempt_timeout(self.timeouts.0)
            .total_timeout(self.timeouts.1)
            .max_retry_after(self.max_retry_after)
            .hedge_after(self.hedge_after)
            .budget(
                Budget::new()
                    .reserve(self.reserve)
                    .refill_every(Duration::MAX),
            )
            .replay_limit(self.replay_limit)
            .retry_unsent(self.retry_unsent)
            .shared_pause(self.shared_pause);
        if !self.has_proofs {
            return policy;
        }
        let policy = policy.not_applied_statuses([http::StatusCode::TOO_MANY_REQUESTS]);
        policy.classifier(|result| (result.status()? == 401).then_some(Class::NotApplied))
    }

    /// Whether the client can know that this attempt never left.
    fn proves_unsent(&self, reply: Reply) -> bool {
        reply == Reply::NotSent || (reply == Reply::Refused && self.retry_unsent)
    }

    fn proves_not_applied(&self, reply: Reply) -> bool {
        self.proves_unsent(reply)
            || (self.has_proofs && matches!(reply, Reply::Status(401 | 429, _)))
    }
}

fn step((reply, delay): (Reply, u64)) -> Step {
    let step = match reply {
        Reply::Status(status, None) => Step::status(status),
        Reply::Status(status, Some(wait)) => Step::status(status).header("retry-after-ms", wait),
        Reply::Refused => Step::refused(),
        Reply::NotSent => Step::error(|| NotSent::new("no token")),
        Reply::Lost => Step::applied_then_lost(),
        Reply::Unknown => Step::error(|| "unknown"),
        Reply::Hang => Step::hang(),
    };
    step.after(ms(delay))
}

#[test]
#[ignore = "takes over five seconds"]
fn the_promises_hold() {
    check(
        3_000,
        (settings(), replies(), 0..5u8, any::<bool>()),
        async |(settings, replies, kind, is_streamed)| {
            let plain = run(&settings, settings.policy(), &replies, kind, is_streamed).await;
            // An observer makes the call keep records that a plain success skips.
            let observed = settings.policy().observer(|_| ());
            assert_eq!(
                run(&settings, observed, &replies, kind, is_streamed).await,
                plain
            );
        },
    );
}

/// Makes one call and checks the promises. Returns all that the caller and the server saw.
async fn run(
    settings: &Settings,
    policy: Policy,
    replies: &[(Reply, u64)],
    kind: u8,
    is_streamed: bool,
) -> String {
    let data = blob(200, 1);
    let with = |method| {
        request(
            method,
            URL,
            if is_streamed {
                chunked(&data, 64)
            } else {
                data.clone().into()
            },
        )
    };
    let (request, is_safe) = match kind {
        0 => (with("QUERY"), true),
        1 => (with("PUT"), true),
        2 => (with("POST").keyed(), true),
        3 => (with("POST"), false),
        _ => (with("GET").extension(Idempotency::NotIdempotent), false),
    };
    let started = tokio::time::Instant::now();
    let (answer, mock) = play(policy, replies.iter().copied().map(step), request).await;
    let received = mock.received();
    let played = |index: usize| replies[index.min(replies.len() - 1)];
    let count = |is_counted: &dyn Fn(Reply) -> bool| {
        (0..received.len())
            .filter(|index| is_counted(played(*index).0))
            .count()
    };
    let in_doubt = count(&|reply| !settings.proves_not_applied(reply));

    // No duplicate, and no wrong bytes. Only the last attempt of an unsafe request may be in doubt.
    assert!(
        is_safe || (1..received.len()).all(|next| settings.proves_not_applied(played(next - 1).0))
    );
    assert!(
        received
            .iter()
            .all(|seen| seen.body().is_none_or(|body| *body == data)
                && seen.head().headers == received[0].head().headers)
    );

    // Never early, for each wait that the client was told.
    let report = Report::of(&answer);
    for told in report
        .map_or(&[][..], Report::history)
        .iter()
        .filter(|attempt| attempt.status().is_some_and(|status| status != 200))
    {
        let index = told.number() as usize - 1;
        if let (Reply::Status(_, Some(wait)), delay) = played(index) {
            let heard = received[index].at() + ms(delay);
            let is_early = |at| (at > heard || (at == heard && kind != 0)) && at < heard + ms(wait);
            assert!(
                !received[index + 1..]
                    .iter()
                    .any(|later| is_early(later.at()))
            );
        }
    }

    // Always ends, and never storms.
    assert!(started.elapsed() <= settings.timeouts.1);
    assert!(received.len() <= settings.attempts.max(1) as usize);
    let load = count(&|reply| !settings.proves_unsent(reply));
    assert!(load <= settings.reserve as usize + 1);

    // Says why.
    let (outcome, attempts) = end(&answer);
    assert_eq!(attempts as usize, received.len());
    assert_eq!(
        outcome == Outcome::Success,
        answer
            .as_ref()
            .is_ok_and(|response| response.status() == 200)
    );
    assert!(in_doubt == 0 || report.is_none_or(Report::may_have_applied));
    // An attempt that was cut or cancelled has not delivered its proof.
    if let Some(report) = report.filter(|_| in_doubt == 0) {
        let has_proof = |attempt: &AttemptRecord| {
            attempt.status().is_some()
                || attempt
                    .error()
                    .is_some_and(|kind| kind != ErrorKind::Timeout)
        };
        let is_complete =
            report.history().len() == received.len() && report.history().iter().all(has_proof);
        assert!(!is_complete || !report.may_have_applied());
    }
    assert!(outcome != Outcome::Deferred || report.unwrap().retry_after().is_some());
    assert!(outcome != Outcome::RetryExhausted || attempts == settings.attempts.max(1));

    let status = answer
        .as_ref()
        .map(http::Response::status)
        .map_err(Error::kind);
    format!(
        "{status:?} {report:?} {:?} {:?}",
        times(&mock),
        started.elapsed()
    )
}
