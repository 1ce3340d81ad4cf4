//! The token that all calls share, and the one login at a time that replaces it.

use std::error::Error as StdError;
use std::fmt;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::HeaderValue;
use tokio::sync::SetOnce;
use tower::BoxError;

use super::Token;
use crate::classify::{classify_error, find_cause, redact_error, wait_in};
use crate::policy::{Backoff, Jitter};
use crate::rt::{Aborted, Instant, Task, after, isolated, sleep_until, timeout};
use crate::shared::{Key, going_first};
use crate::sync::lock;
use crate::types::{ErrorKind, NotSent, Outcome, Report, timed_out};

/// Rejections cause at most one login in this time, since a route may reject every token.
const REJECTION_INTERVAL: Duration = Duration::from_secs(10);
/// After a rejection, new calls wait this long for the next token, or half of their time. Then they try the
/// old one, which other routes may still accept.
const LOGIN_PATIENCE: Duration = Duration::from_secs(1);
/// A token is used for at least this long, so that one that has expired already causes no storm.
const SHORTEST_USE: Duration = Duration::from_millis(250);
/// A token is not sent in the last tenth of its life, or in this time if that is shorter.
const EXPIRY_MARGIN: Duration = Duration::from_secs(10);
/// The shortest and the longest step of the backoff between logins that fail.
const LOGIN_BACKOFF: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(5)];

/// The same after a login has failed for good. Someone may yet mend the account.
const PERMANENT_BACKOFF: [Duration; 2] = [Duration::from_secs(30), Duration::from_secs(5 * 60)];

pub(super) type LoginFuture = Pin<Box<dyn Future<Output = Result<Token, BoxError>> + Send>>;
type LoginResult = Result<HeaderValue, LoginError>;

tokio::task_local! {
    /// The session whose login this task runs.
    static LOGGING_IN: Key;
}

pub(super) struct Session {
    /// Names its account, which outlasts its tokens.
    pub(super) id: Key,
    login: Box<dyn Fn() -> LoginFuture + Send + Sync>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    token: Option<Current>,
    /// A token that was rejected, until a login has replaced it.
    rejected: Option<(Current, Instant)>,
    running: Option<(Login, Task)>,
    failed: Option<Failed>,
    /// When a rejection last caused a login.
    rejected_at: Option<Instant>,
}

struct Current {
    header: HeaderValue,
    /// From here on, a call starts the next login but does not wait for it.
    refresh_at: Instant,
    usable_until: Instant,
}

/// The logins that have failed in a row.
struct Failed {
    count: u32,
    at: Instant,
    /// What the token server has asked for.
    wait: Duration,
    last: LoginError,
}

/// The result of a login, now or later.
#[derive(Clone, Default)]
pub(super) struct Login(Arc<SetOnce<LoginResult>>);

/// The error of one login, which every call that has waited for it gets.
#[derive(Clone, Debug)]
pub(super) struct LoginError {
    source: Arc<dyn StdError + Send + Sync>,
    /// A call's classifier may set it later.
    is_permanent: Arc<AtomicBool>,
}

impl Session {
    pub(super) fn new(login: impl Fn() -> LoginFuture + Send + Sync + 'static) -> Self {
        Self {
            id: Key::unique(),
            login: Box::new(login),
            state: Mutex::default(),
        }
    }

    /// Whether the current task is its login, which would wait for itself if it asked for the token.
    pub(super) fn is_own_login(&self) -> bool {
        LOGGING_IN.try_get() == Ok(self.id)
    }

    /// The token, or else the login to wait for. A login that starts here has this time `limit`.
    pub(super) fn token(self: &Arc<Self>, limit: Duration) -> Result<HeaderValue, Login> {
        let (state, now) = (&mut *lock(&self.state), Instant::now());
        let Some(token) = state.token.as_ref().filter(|it| now < it.usable_until) else {
            return Err(self.join_login(state, limit));
        };
        let header = token.header.clone();
        if token.refresh_at <= now {
            self.join_login(state, limit);
        }
        Ok(header)
    }

    /// The token that was last rejected, if the login that is to replace it fails or outlasts this `patience`.
    pub(super) fn last_resort(&self, patience: Duration) -> Option<HeaderValue> {
        let (state, now) = (lock(&self.state), Instant::now());
        let (token, since) = state.rejected.as_ref()?;
        let is_due = state.failed.is_some() || now - *since >= patience;
        (is_due && now < token.usable_until).then(|| token.header.clone())
    }

    /// Waits for the token of a `login`, or for the [last resort](Self::last_resort).
    pub(super) async fn any_token(&self, login: Login, patience: Duration) -> LoginResult {
        let quick = timeout(patience, login.clone().result()).await;
        match quick
            .and_then(Result::ok)
            .or_else(|| self.last_resort(patience))
        {
            Some(token) => Ok(token),
            None => login.result().await,
        }
    }

    pub(super) fn current(&self) -> Option<HeaderValue> {
        Some(lock(&self.state).token.as_ref()?.header.clone())
    }

    /// Sets aside the token that the server has `rejected`, unless it has been replaced already.
    ///
    /// Returns whether this is what causes the next login.
    pub(super) fn reject(&self, rejected: &HeaderValue) -> bool {
        let (state, now) = (&mut *lock(&self.state), Instant::now());
        if state.token.as_ref().is_none_or(|it| it.header != rejected) {
            return false;
        }
        // A login that is running may be what has revoked it.
        let is_replacing = state.running.is_some();
        let is_due = !is_replacing
            && state
                .rejected_at
                .is_none_or(|at| now - at >= REJECTION_INTERVAL);
        if let Some(token) = state.token.take_if(|_| is_replacing || is_due) {
            state.rejected = Some((token, now));
        }
        state.rejected_at = is_due.then_some(now).or(state.rejected_at);
        is_due
    }

    fn join_login(self: &Arc<Self>, state: &mut State, limit: Duration) -> Login {
        if let Some((login, task)) = &mut state.running {
            task.join();
            return login.clone();
        }
        let now = Instant::now();
        let failed = state.failed.as_ref();
        if let Some(failed) = failed.filter(|it| it.retry_at() - now > it.patience(limit)) {
            return Login(Arc::new(SetOnce::new_with(Some(Err(failed.last.clone())))));
        }
        let (session, start) = (Arc::downgrade(self), failed.map(Failed::retry_at));
        // A task, so that the login goes on when the call that began it is dropped.
        let mut task = Task::new(move || {
            let session = session.upgrade();
            async move {
                if let Some(session) = session {
                    session.log_in(start, limit).await;
                }
            }
        });
        task.join();
        state.running.insert((Login::default(), task)).0.clone()
    }

    async fn log_in(self: Arc<Self>, start: Option<Instant>, limit: Duration) {
        if let Some(start) = start {
            sleep_until(start).await;
        }
        let (started, session) = (Instant::now(), self.clone());
        let logging_in = LOGGING_IN.scope(self.id, going_first(move || (session.login)()));
        let token = match isolated(limit, logging_in).await {
            Ok(token) => token.and_then(|token| Current::new(&token, started)),
            Err(Aborted::TimedOut) => Err(timed_out()),
            Err(Aborted::Panicked) => Err("it has panicked".into()),
        };
        let mut state = lock(&self.state);
        let (running, result) = (state.running.take(), state.end_login(token));
        drop(state);
        if let Some((login, _)) = running {
            let _ = login.0.set(result);
        }
    }
}

impl State {
    fn end_login(&mut self, result: Result<Current, BoxError>) -> LoginResult {
        let count = self
            .failed
            .take()
            .map_or(1, |it| it.count.saturating_add(1));
        let mut error = match result {
            Ok(token) => {
                tracing::debug!(target: "tower_safe_retry", "logged in");
                self.rejected = None;
                return Ok(self.token.insert(token).header.clone());
            }
            Err(error) => error,
        };
        // The error's text may hold a secret, so only the callers get it.
        tracing::warn!(target: "tower_safe_retry", failures = count, "login failed");
        let (wait, is_permanent) = (wait_in(&*error).unwrap_or_default(), is_for_good(&*error));
        redact_error(&mut *error);
        let last = LoginError {
            source: error.into(),
            is_permanent: Arc::new(is_permanent.into()),
        };
        self.failed = Some(Failed {
            count,
            at: Instant::now(),
            wait,
            last: last.clone(),
        });
        Err(last)
    }
}

impl Failed {
    fn retry_at(&self) -> Instant {
        let [first, longest] = if self.last.is_permanent.load(Relaxed) {
            PERMANENT_BACKOFF
        } else {
            LOGIN_BACKOFF
        };
        // The calls that start the next login have jitter of their own.
        let backoff = Backoff::exponential(first, longest).jitter(Jitter::None);
        after(self.at, backoff.delay(self.count).max(self.wait))
    }

    /// How long a call waits for the next login to start, if that may take this `limit`.
    fn patience(&self, limit: Duration) -> Duration {
        limit * u32::from(!self.last.is_permanent.load(Relaxed))
    }
}

/// How long a call with this `deadline` waits for the next token after a rejection.
pub(super) fn login_patience(deadline: Option<Instant>) -> Duration {
    deadline.map_or(LOGIN_PATIENCE, |end| {
        LOGIN_PATIENCE.min((end - Instant::now()) / 2)
    })
}

/// Whether a login says so itself, or the token server has refused it with a status such as 400 or 401.
fn is_for_good(error: &(dyn StdError + 'static)) -> bool {
    let class = classify_error(error);
    let is_refused = match Report::of(error) {
        Some(report) => report.outcome == Outcome::PermanentFailure,
        None => !class.transient,
    };
    (class.kind == ErrorKind::Status && is_refused)
        || find_cause(error, &[]).is_some_and(|it: &NotSent| it.is_permanent.load(Relaxed))
}

impl LoginError {
    pub(super) fn into_not_sent(self) -> NotSent {
        NotSent {
            is_permanent: self.is_permanent.clone(),
            source: self.into(),
        }
    }
}

impl Current {
    /// The server may have issued the token at any time since the login `started`.
    fn new(token: &Token, started: Instant) -> Result<Self, BoxError> {
        let lifetime = token.lifetime.unwrap_or(Duration::MAX);
        let soonest = Instant::now() + SHORTEST_USE;
        let before_expiry = |margin| after(started, lifetime - margin).max(soonest);
        Ok(Self {
            header: token.header()?,
            refresh_at: before_expiry(lifetime / 5),
            usable_until: before_expiry(EXPIRY_MARGIN.min(lifetime / 10)),
        })
    }
}

impl Login {
    pub(super) async fn result(self) -> LoginResult {
        self.0.wait().await.clone()
    }
}

impl fmt::Display for LoginError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the login has failed")
    }
}

impl StdError for LoginError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.source)
    }
}
