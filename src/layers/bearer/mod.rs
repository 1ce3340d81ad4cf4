//! Gives each attempt a bearer token, and sends it again with a new one after a 401.

mod rejection;
mod session;
mod token;

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{Extensions, HeaderValue};
use tower::{BoxError, Layer, Service};

use self::rejection::Rejection;
use self::session::{LoginError, Session, login_patience};
pub use self::token::Token;
use super::ready::{call_when_ready, take_ready};
use crate::body::RetryBody;
use crate::call::{AttemptLink, CallSpec, Failure, Need, OuterAttempt, SendState};
use crate::classify::is_unauthenticated;
use crate::message::{Incoming, Outgoing, SavedHead, SavedRequest};
use crate::policy::{Policy, Replay, Rules};
use crate::rt::{Instant, MaybeSend, sendable, sleep, yield_once};
use crate::shared::{Key, Placement};
use crate::types::{EndpointError, Hook, Origin, Report, RequestHead, UriText};

/// How often one attempt is sent again with another token.
const MAX_RESENDS: u32 = 2;
const DEFAULT_LOGIN_TIMEOUT: Duration = Duration::from_secs(30);

/// Adds a bearer token to each request for one origin, and logs in when it needs a new one.
///
/// Place it inside [`SafeRetryLayer`](crate::SafeRetryLayer). All its clones share one token and one
/// login at a time. When a login fails, the calls that wait for it fail as [`NotSent`](crate::NotSent).
///
/// ```
/// use std::time::Duration;
/// use tower::{BoxError, ServiceBuilder};
/// use tower_safe_retry::{BearerLayer, SafeRetryLayer, Token};
///
/// # async fn log_in() -> Result<String, BoxError> { Ok("secret".into()) }
/// let bearer = BearerLayer::new("https://api.example.test", || async {
///     Ok::<_, BoxError>(Token::new(log_in().await?).expires_in(Duration::from_secs(3600)))
/// });
/// let layers = ServiceBuilder::new().layer(SafeRetryLayer::default()).layer(bearer);
/// ```
///
/// # Rules
///
/// - **When does it log in?** At the first call, and at the first call in the last fifth of a token's
///   lifetime. That call still uses the old token, unless less than a tenth and less than 10 s are left.
/// - **How many logins run?** One at a time, shared by all calls. It runs on its own task, so it goes on if
///   the call that began it is dropped. If that runtime goes idle, another logs in again.
/// - **What if the login fails?** The calls that wait for it fail as `NotSent`, which the retry layer
///   retries. A login may take 30 s, or your `login_timeout`. Further logins back off from 250 ms to 5 s.
/// - **What if it fails for good?** Return `NotSent::permanent(error)`, as for `invalid_client`. An error
///   for a permanent status, such as that of `error_for_status` for 401, counts too, and so does one that
///   your classifier calls permanent. Calls then end at once as `permanent_failure`, and logins back off
///   from 30 s to 5 minutes.
/// - **What follows a 401?** A server checks the token before any work, so the request is sent again,
///   whatever its method, and at no cost to the budget. That happens at most twice, and only with a
///   different token.
/// - **And gRPC's UNAUTHENTICATED?** A handler may pass that on after its work. So only a call that is safe
///   to repeat is sent again. Any other ends in doubt, and the next call has a new token.
/// - **When is it not sent again?** If it is declared `NotIdempotent`, or the 401 came from another URL
///   after a redirect. Also if the body was a stream too large to record. Its copy counts toward the replay
///   limits of the retry layer around it, unless a `Buffer` is between the two.
/// - **What if the 401 has a `Retry-After`?** The retry layer waits, and sends the request as an ordinary
///   retry. With none around it, `BearerLayer` waits for up to 30 s, or else returns the 401.
/// - **What if a route always answers 401?** A 401 sets aside only the token that it was sent with, and
///   401s cause at most one login in 10 s. If that login fails or takes over a second, new calls use the
///   old token.
/// - **May the login use the same retry layer?** Yes. It goes before the calls that wait for it. With
///   pacing, endpoints or the breaker, such a call gives up its turn, and then passes the layers in between
///   once more. That counts as one attempt.
/// - **Where does the token go?** Only to the origin that you named, or to its primary endpoints. A request
///   with no authority, as over a tonic `Channel`, counts as going there, unless its endpoints have another
///   name. It is not logged.
///
/// Two kinds of server need a classifier:
///
/// ```
/// use tower_safe_retry::{BearerLayer, Class, Policy};
///
/// // A new token gets 401 for its first second. So back off, and send it again.
/// let patient = Policy::new().classifier(|it| (it.status()? == 401).then_some(Class::NotApplied));
///
/// // An expired token gets 403. So discard it, and send the request with a new one.
/// let renewing = |bearer: BearerLayer| {
///     Policy::new().classifier(move |it| (it.status()? == 403).then(|| bearer.discard_token()).and(Some(Class::NotApplied)))
/// };
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct BearerLayer {
    /// The keys of its origin, and of that one's host.
    origin: Result<(Key, Key), EndpointError>,
    session: Hook<Session>,
    login_timeout: Duration,
    /// Applies where no retry layer is around it.
    alone: Policy,
}

impl BearerLayer {
    /// A layer that gets the tokens for `origin`, such as `https://api.example.test`, from `login`.
    ///
    /// Requests for other origins are sent unchanged. If `origin` is invalid, every call fails unsent,
    /// with an error that says why. `login` runs in a task of its own, whose requests pass this layer unchanged.
    pub fn new<F, Fut, E>(origin: impl AsRef<str>, login: F) -> Self
    where
        F: Fn() -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Token, E>> + MaybeSend + 'static,
        E: Into<BoxError>,
    {
        let session = Session::new(move || {
            let token = login();
            Box::pin(sendable(async { token.await.map_err(Into::into) }))
        });
        Self {
            origin: Origin::parse(origin.as_ref())
                .map(|it| (Key::of_uri(it.uri()), Key::of_name(it.authority.host()))),
            session: Hook(Arc::new(session)),
            login_timeout: DEFAULT_LOGIN_TIMEOUT,
            alone: Policy::new(),
        }
    }

    /// Sets how long one login may take. The default is 30 s.
    pub fn login_timeout(self, timeout: Duration) -> Self {
        Self {
            login_timeout: timeout,
            ..self
        }
    }

    /// Sets the token aside as a 401 would, so that the next attempt logs in.
    ///
    /// Call it from a [classifier](crate::Policy::classifier) if your server reports an expired token in
    /// another way. Like a 401, it causes at most one login in 10 s.
    pub fn discard_token(&self) {
        self.session
            .current()
            .inspect(|token| _ = self.session.reject(token));
    }

    /// Sends `request` with a token through `service`, which is ready.
    pub(crate) async fn send<S, Req>(
        &self,
        mut service: S,
        mut request: Req,
    ) -> Result<S::Response, BoxError>
    where
        S: Service<Req, Response: Incoming, Error: Into<BoxError>> + Clone,
        Req: Outgoing<Body: RetryBody>,
    {
        let head = request.head();
        if !self.is_for_origin(&head)? || self.session.is_own_login() {
            return service.call(request).await.map_err(Into::into);
        }
        let link = AttemptLink::take(&head);
        let rules = CallSpec::rules_for(&head, &self.alone, Instant::now());
        let outer = OuterAttempt::streaming_policy();
        let mut limits = Rules::for_operation(outer.as_ref().unwrap_or(&self.alone));
        limits.replay = Replay::Always;
        let (mut saved, mut request) = SavedRequest::new(request, &limits);

        let patience = || login_patience(rules.deadline());
        let token = self.session.0.token(self.login_timeout);
        let token = token.or_else(|login| self.session.last_resort(patience()).ok_or(login));
        let (mut token, mut is_ready) = match token {
            Ok(token) => (token, true),
            Err(login) => {
                // A call that waits holds no permit, which the login itself may need.
                service = service.clone();
                link.ask(Need::Nothing { has_sent: false }).await;
                let token = self.session.any_token(login, patience()).await;
                (token.map_err(|error| unsent(error, &link))?, false)
            }
        };
        let (mut resends, mut is_in_doubt) = (0, false);
        let response = loop {
            // If it has not been polled for a while, the calls around it must first see their timers.
            if !is_ready {
                yield_once().await;
            }
            link.ask(Need::Turn(self.session.id)).await;
            let headers = request.headers_mut();
            headers.try_insert(AUTHORIZATION, token.clone())?;
            link.note(match resends {
                0 => SendState::Sent,
                _ => SendState::SentAgain,
            });
            let result = call_when_ready(&mut service, mem::take(&mut is_ready), request).await;
            let response = result.map_err(|error| saved.take_body_error().unwrap_or(error))?;
            if !self.is_rejection(&response, &saved.head) {
                break response;
            }
            if self.session.reject(&token) {
                let status = response.status().as_u16();
                tracing::info!(target: "tower_safe_retry", { http.response.status_code = status }, "token rejected");
            }
            let rejection = Rejection::of(&response, &link, &rules);
            if rejection.is_in_doubt {
                is_in_doubt = true;
                link.note_doubt();
            }
            // Asking starts the next login, even if this request will not use it.
            let is_same = |current| current == token;
            if resends == MAX_RESENDS || self.session.0.token(self.login_timeout).is_ok_and(is_same)
            {
                link.note(SendState::Rejected);
                break response;
            }
            let Some(wait) = rejection.wait_before_resend else {
                link.note(SendState::Stale);
                break response;
            };
            link.note(SendState::Held);
            link.ask(Need::Nothing { has_sent: true }).await;
            if !wait.is_zero() {
                sleep(wait).await;
            }
            let next = match self.token().await {
                Ok(next) => Some(next).filter(|next| *next != token),
                // `NotSent` would deny the send that is in doubt.
                Err(_) if is_in_doubt => None,
                Err(error) => return Err(unsent(error, &link)),
            };
            let Some(next) = next else {
                link.note(SendState::Rejected);
                break response;
            };
            // A retry layer inside makes a new call of it, which must have the same key.
            let mut extensions = Extensions::new();
            if let Some(report) = response.extensions().get::<Report>() {
                extensions.insert(report.resend(is_in_doubt));
            }
            let Some(copy) = saved.copy(extensions) else {
                link.note(SendState::Stale);
                return Ok(response);
            };
            (request, token, resends) = (copy, next, resends + 1);
        };
        saved.release();
        Ok(response)
    }

    async fn token(&self) -> Result<HeaderValue, LoginError> {
        match self.session.0.token(self.login_timeout) {
            Ok(token) => Ok(token),
            Err(login) => login.result().await,
        }
    }

    fn is_for_origin(&self, head: &RequestHead<'_>) -> Result<bool, BoxError> {
        let (origin, host) = self.origin.clone().map_err(|error| {
            // The note stays, and tells the retry layer that nothing was sent.
            AttemptLink::take(head);
            let remark = "the origin of the `BearerLayer` is invalid";
            Failure::new(error).with_remark(remark).before_call()
        })?;
        let sent_to = Key::of_uri(head.uri);
        // A redirect may have kept the extension of an attempt that went elsewhere.
        let is_current = |it: &&Placement| Key::of_uri(it.address().uri()) == sent_to;
        Ok(match head.extension().filter(is_current) {
            Some(placement) => placement.serves(origin) || placement.stands_for(host),
            None => head.uri.authority.is_empty() || sent_to == origin,
        })
    }

    /// Whether the server has rejected the token of this `request`. After a redirect, the first hop
    /// may have been applied.
    fn is_rejection(&self, response: &impl Incoming, request: &SavedHead) -> bool {
        let is_first_hop = |uri: UriText<'_>| {
            let (origin, asked) = (Key::of_uri(uri), request.uri());
            // A client of the endpoint may have put the service's name back.
            let is_own = origin == Key::of_uri(asked)
                || self.origin.as_ref().is_ok_and(|own| own.0 == origin)
                || request
                    .extension()
                    .is_some_and(|it: &Placement| it.serves(origin));
            is_own && uri.target() == asked.target()
        };
        is_unauthenticated(response.status(), response.headers())
            && response.final_uri().is_none_or(is_first_hop)
    }
}

/// [`NotSent`](crate::NotSent) speaks for the whole attempt, so a side call must not return it.
fn unsent(error: LoginError, link: &AttemptLink) -> BoxError {
    match link {
        AttemptLink::SideCall => error.into(),
        AttemptLink::Alone | AttemptLink::Of(_) => error.into_not_sent().into(),
    }
}

impl<S> Layer<S> for BearerLayer {
    type Service = Bearer<S>;

    fn layer(&self, inner: S) -> Bearer<S> {
        Bearer {
            inner,
            layer: self.clone(),
        }
    }
}

/// The service of [`BearerLayer`].
///
/// Its future is boxed and may send again, so the inner service must be `Clone + Send + 'static`.
#[derive(Clone, Debug)]
pub struct Bearer<S> {
    inner: S,
    layer: BearerLayer,
}

impl<S> Bearer<S> {
    accessors!();
}

impl<S, Req> Service<Req> for Bearer<S>
where
    S: Service<Req> + Clone + Send + 'static,
    S::Response: Incoming + Send,
    S::Error: Into<BoxError>,
    S::Future: Send,
    Req: Outgoing<Body: RetryBody + Send> + Send + 'static,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<S::Response, BoxError>> + Send>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let (layer, service) = (self.layer.clone(), take_ready(&mut self.inner));
        Box::pin(async move { layer.send(service, request).await })
    }
}
