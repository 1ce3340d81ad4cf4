//! Settles a write in doubt by asking the server what became of it.

mod sent;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::Extensions;
use tower::{BoxError, Layer, Service};

use self::sent::Sent;
use super::ready::{take_ready, until_ready};
use crate::body::RetryBody;
use crate::call::{CallSpec, Failure, Rounds};
use crate::classify::wait_in;
use crate::message::{Incoming, Outgoing, SavedHead, SavedRequest};
use crate::policy::{Policy, Replay};
use crate::rt::{Instant, timeout};
use crate::shared::{Pause, going_first};
use crate::types::{Deadline, Error, Hook, Outcome, Report, RequestHead, Resend};

type LookingUp<Res> = Pin<Box<dyn Future<Output = Result<Lookup<Res>, BoxError>> + Send>>;
type LookUp<Res> = dyn Fn(&RequestHead<'_>, &Report) -> LookingUp<Res> + Send + Sync;

/// What the lookup of a [`ReconcileLayer`] has found out about a write.
#[derive(Debug)]
#[non_exhaustive]
pub enum Lookup<Res> {
    /// It was applied, and the caller gets this response.
    Applied(Res),
    /// It has not been applied so far, and it may be sent again: the server applies at most one of
    /// the sends, as a unique constraint on your reference makes sure.
    ///
    /// The earlier send may still commit, so the call stays in doubt unless the new one succeeds. The
    /// manual shows [which answer to give](crate::manual::guides::payment#when-not-found-is-safe).
    NotApplied,
    /// It is not known yet, so the layer asks again later.
    Unknown,
    /// It was not applied, and no send so far ever will be, because the server has cancelled them or
    /// they have expired. This ends the doubt, and the request may be sent again.
    Cancelled,
}

/// Settles a write that has failed in doubt, by asking your function what became of it.
///
/// Place it outside [`SafeRetryLayer`](crate::SafeRetryLayer). The lookup runs after an error, a 408
/// or a 5xx that may have been applied, and after any failure that follows an attempt in doubt. Its
/// [`Lookup`] gives the response, or lets the layer send the request again. Reads are never looked up.
/// The manual has [a guide](crate::manual::guides::payment).
///
/// `Res` is the inner service's response.
///
/// ```
/// use tower::{BoxError, Layer, ServiceExt};
/// use tower_safe_retry::test_util::{Mock, Step};
/// use tower_safe_retry::{Lookup, Policy, ReconcileLayer, Report, RequestHead, SafeRetryLayer};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), BoxError> {
/// let reconcile = ReconcileLayer::new(Policy::new(), |head: &RequestHead, _: &Report| {
///     let order = head.headers()["order-id"].clone();
///     // Ask the server about `order` here.
///     async move { Ok::<_, BoxError>(Lookup::Applied(http::Response::new("paid".into()))) }
/// });
/// let server = Mock::new([Step::applied_then_lost()]);
/// let client = reconcile.layer(SafeRetryLayer::default().layer(server));
///
/// let payment = http::Request::post("/payments").header("order-id", "17").body(String::new())?;
/// let response = client.oneshot(payment).await?;
/// assert!(Report::of(&response).is_some_and(Report::is_reconciled));
/// # Ok(()) }
/// ```
///
/// # Rules
///
/// - **When does the lookup run?** After an error, a 408 or a 5xx that may have been applied. Also after
///   any failure that follows an attempt in doubt.
/// - **And for gRPC?** After CANCELLED, UNKNOWN, DEADLINE_EXCEEDED, INTERNAL, UNAVAILABLE, DATA_LOSS or
///   UNAUTHENTICATED.
/// - **What is not looked up?** Reads, requests that provably never arrived, and plain refusals such as a
///   402.
/// - **How often?** The layer's own policy gives the backoff and the timeouts. Its `max_attempts` limits
///   the sends, and the lookups after each send.
/// - **How long?** The default total timeout starts again for the lookups after each send. A
///   `total_timeout` or `Deadline` that you set covers everything.
/// - **What follows `NotApplied` or `Cancelled`?** The request is sent again with the same key, after the
///   backoff and the server's `Retry-After`. The retry layer's budget pays for it.
/// - **How do the two differ?** After `NotApplied`, the earlier send may still commit. So the call stays in
///   doubt, and stays in its tier. `Cancelled` ends the doubt about every send so far.
/// - **What if the resend gets a conflict?** After `NotApplied`, the earlier send may have won, so the
///   lookup runs again. Nothing more is sent.
/// - **And another refusal, such as a 402?** After `NotApplied`, the call ends as `in_doubt`. After
///   `Cancelled`, it is a `permanent_failure`.
/// - **When is it not sent again?** After `x-should-retry: false`, a shutdown or an exhausted budget, or if
///   the body was too large to record.
/// - **What does the report say?** `is_reconciled()` is true if a lookup has settled the last doubt, or has
///   permitted a resend that succeeded.
pub struct ReconcileLayer<Res> {
    policy: Policy,
    look_up: Hook<LookUp<Res>>,
}

impl<Res> ReconcileLayer<Res> {
    /// A layer that asks `look_up`, which gets the request's head and the report so far.
    ///
    /// The `policy` gives the backoff, the timeouts of the lookups, and the attempts: so many sends of
    /// the request, and so many lookups after each.
    pub fn new<F, Fut, E>(policy: Policy, look_up: F) -> Self
    where
        F: Fn(&RequestHead<'_>, &Report) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Lookup<Res>, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        let look_up = move |head: &RequestHead<'_>, report: &Report| -> LookingUp<Res> {
            let lookup = look_up(head, report);
            Box::pin(async { lookup.await.map_err(Into::into) })
        };
        Self {
            policy,
            look_up: Hook(Arc::new(look_up)),
        }
    }

    /// Sends `request` through `service`, which is ready, until it is settled or the layer gives up.
    ///
    /// The first send starts at once, so that its timeouts do not count from a late first poll.
    pub(crate) fn send<S, Req>(
        self,
        mut service: S,
        mut request: Req,
    ) -> impl Future<Output = Result<Res, Error>>
    where
        S: Service<Req, Response = Res, Error: Into<BoxError>> + Clone,
        Req: Outgoing<Body: RetryBody>,
        Res: Incoming,
    {
        let (started, mut write) = (Instant::now(), None);
        let mut rules = CallSpec::rules_for(&request.head(), &self.policy, started);
        if !rules.is_read {
            rules.replay = Replay::Always;
            let rounds = Rounds::new(&self.policy, rules.deadline());
            if let Some(deadline) = rounds.deadline() {
                request.insert_extension(Deadline::at(deadline));
            }
            let (saved, copy) = SavedRequest::new(request, &rules);
            (write, request) = (Some((rounds, saved)), copy);
        }
        let (sending, unsent) = match rules.awaits_lookup() {
            false => (Some(service.call(request)), None),
            true => {
                // The lookup may need the permit that this instance holds.
                service = service.clone();
                (None, Some(request))
            }
        };
        async move {
            let mut sent = match sending {
                Some(sending) => Sent::new(sending.await.map_err(Into::into), started),
                None => Sent::previously(),
            };
            if let Some((rounds, saved)) = write {
                sent = self.settle(service, rounds, saved, unsent, sent).await;
            }
            sent.finish(started)
        }
    }

    /// Looks a write up and sends it again for as long as it is in doubt. `unsent` is its first
    /// copy, if that has had to wait for a lookup.
    async fn settle<S, Req>(
        &self,
        mut service: S,
        mut rounds: Rounds,
        mut saved: SavedRequest<Req::Body>,
        mut unsent: Option<Req>,
        mut sent: Sent<Res>,
    ) -> Sent<Res>
    where
        S: Service<Req, Response = Res, Error: Into<BoxError>>,
        Req: Outgoing<Body: RetryBody>,
        Res: Incoming,
    {
        let mut sends = u32::from(unsent.is_none());
        while sent.is_in_doubt() || sent.report.conflicts_with_earlier_attempt() {
            rounds.renew();
            // A refusal is the server's last word on this send, whatever became of an earlier one.
            let was_refused = !sent.is_in_doubt();
            match self.look_up(&saved.head, &sent.report, &rounds).await {
                Lookup::Applied(response) => {
                    sent.applied(response);
                    break;
                }
                Lookup::NotApplied => sent.not_applied(true),
                Lookup::Cancelled => sent.not_applied(false),
                Lookup::Unknown => {
                    sent = sent.unknown();
                    break;
                }
            }
            if was_refused {
                break;
            }
            let is_replayable = unsent.is_some() || saved.is_replayable();
            let wait = rounds.wait(sends, Some(sent.server_wait()), is_replayable);
            let due = match sent.obstacle() {
                Some(outcome) => Err(outcome),
                None => wait.await,
            };
            let copy = |()| unsent.take().or_else(|| saved.copy(Extensions::new()));
            let mut request = match due.map(copy) {
                Ok(Some(request)) => request,
                stopped => {
                    sent.report.outcome = stopped.err().unwrap_or(Outcome::BodyNotReplayable);
                    break;
                }
            };
            request.insert_extension(Resend {
                is_retry: sends > 0,
                ..sent.report.resend(sent.report.may_have_applied())
            });
            // The last response may hold a connection that the next send needs.
            let (earlier, now) = (sent.into_report(), Instant::now());
            let result = match rounds.unless_stopped(until_ready(&mut service)).await {
                Ok(Ok(())) => service.call(request).await.map_err(Into::into),
                Ok(Err(error)) => Err(error),
                Err(outcome) => {
                    sent = Sent::stopped(earlier, outcome);
                    break;
                }
            };
            (sends, sent) = (sends + 1, Sent::new(result, now));
            sent.report.follow(earlier);
        }
        match &mut sent.result {
            Ok(_) => saved.release(),
            Err(failure) => failure.blame_body(saved.take_body_error()),
        }
        sent
    }

    /// Asks until it has an answer. `Unknown` means that the attempts or the time have run out.
    async fn look_up(&self, head: &SavedHead, report: &Report, rounds: &Rounds) -> Lookup<Res> {
        for count in 1.. {
            let lookup = going_first(|| head.view(|head| (self.look_up)(head, report)));
            let result = match rounds.timeout() {
                Some(end) => timeout(end - Instant::now(), lookup).await,
                None => Some(lookup.await),
            };
            let wait = match result {
                Some(Ok(Lookup::Unknown)) | None => None,
                Some(Ok(answer)) => return answer,
                Some(Err(error)) => wait_in(&*error),
            };
            let since = Instant::now();
            let wait = wait.map(|length| Pause { since, length });
            if rounds.wait(count, wait, true).await.is_err() {
                break;
            }
        }
        Lookup::Unknown
    }
}

impl<Res> Clone for ReconcileLayer<Res> {
    fn clone(&self) -> Self {
        Self {
            policy: self.policy.clone(),
            look_up: self.look_up.clone(),
        }
    }
}

impl<Res> fmt::Debug for ReconcileLayer<Res> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReconcileLayer").field(&self.policy).finish()
    }
}

impl<S, Res> Layer<S> for ReconcileLayer<Res> {
    type Service = Reconcile<S, Res>;

    fn layer(&self, inner: S) -> Reconcile<S, Res> {
        Reconcile {
            inner,
            layer: self.clone(),
        }
    }
}

/// The service of [`ReconcileLayer`].
///
/// Its future is boxed and may send again, so the inner service must be `Clone + Send + 'static`.
pub struct Reconcile<S, Res> {
    inner: S,
    layer: ReconcileLayer<Res>,
}

impl<S, Res> Reconcile<S, Res> {
    accessors!();
}

impl<S, Req, Res> Service<Req> for Reconcile<S, Res>
where
    S: Service<Req, Response = Res> + Clone + Send + 'static,
    S::Error: Into<BoxError>,
    S::Future: Send,
    Req: Outgoing<Body: RetryBody + Send> + Send + 'static,
    Res: Incoming + Send + 'static,
{
    type Response = Res;
    type Error = Error;
    type Future = Pin<Box<dyn Future<Output = Result<Res, Error>> + Send>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let ready = self.inner.poll_ready(cx);
        ready.map_err(|error| Failure::of_call(error.into()).before_call())
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let service = take_ready(&mut self.inner);
        Box::pin(self.layer.clone().send(service, request))
    }
}

impl<S: Clone, Res> Clone for Reconcile<S, Res> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}

impl<S: fmt::Debug, Res> fmt::Debug for Reconcile<S, Res> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reconcile").field(&self.inner).finish()
    }
}
