//! A fleet as the user names it, and the way to its store.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tower::BoxError;

use super::protocol::{KEY_PREFIX, Reply, Request, SCRIPT};
use crate::rt::{Aborted, Instant, isolated};
use crate::shared::Key;
use crate::types::shown;

/// A command, with any connecting, is given up after this long.
const TIMEOUT: Duration = Duration::from_secs(3);

/// Runs a Lua script on one key, with these arguments.
type Eval = dyn Fn(&'static str, Arc<str>, Vec<u64>) -> Evaluation + Send + Sync;
type Evaluation = Pin<Box<dyn Future<Output = Result<Vec<u64>, BoxError>> + Send>>;

/// Processes that share one quota, through Valkey or Redis. Give it to [`Pacing::fleet`](crate::Pacing::fleet).
///
/// Its members keep to the stated limits together, and each takes only its share of what the server says
/// remains. Calls go on while the store is away. The [manual](crate::manual::pacing#a-fleet) has the rules.
///
/// Clones share one connection.
///
/// ```
/// # #[cfg(feature = "redis")] fn main() -> Result<(), tower_safe_retry::FleetError> {
/// use std::time::Duration;
/// use tower_safe_retry::{Fleet, Pacing};
///
/// let fleet = Fleet::redis("redis://cache:6379", "openai")?;
/// let pacing = Pacing::new().at_most(500, Duration::from_secs(60)).fleet(fleet);
/// # Ok(()) }
/// # #[cfg(not(feature = "redis"))] fn main() {}
/// ```
#[derive(Clone)]
pub struct Fleet(Arc<Inner>);

struct Inner {
    name: Box<str>,
    /// That of the store's URL and the name.
    identity: Key,
    eval: Box<Eval>,
    is_away: AtomicBool,
    has_logged_limits: AtomicBool,
}

impl Fleet {
    pub(crate) fn new<F>(
        url: &str,
        name: &str,
        eval: impl Fn(&'static str, Arc<str>, Vec<u64>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Vec<u64>, BoxError>> + Send + 'static,
    {
        Self(Arc::new(Inner {
            name: name.into(),
            identity: Key::of(&(url, name)),
            eval: Box::new(move |script, key, arguments| Box::pin(eval(script, key, arguments))),
            is_away: AtomicBool::new(false),
            has_logged_limits: AtomicBool::new(false),
        }))
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.0.identity == other.0.identity
    }

    pub(super) fn name(&self) -> String {
        shown(&self.0.name).to_string()
    }

    /// The key in the store for the quota of a `partition`.
    pub(super) fn key(&self, partition: Key) -> Arc<str> {
        let text = format!("{:x} {}", u64::from(partition), self.0.name);
        format!("{KEY_PREFIX}{:016x}", u64::from(Key::portable(&text))).into()
    }

    pub(super) async fn send(&self, key: Arc<str>, request: &Request) -> Result<Reply, BoxError> {
        let evaluation = (self.0.eval)(SCRIPT, key, request.arguments(Instant::now()));
        let result = isolated(TIMEOUT, evaluation)
            .await
            .map_err(|why| match why {
                Aborted::Panicked => "its client has panicked",
                Aborted::TimedOut => "it does not answer",
            });
        Ok(request.read(&result??).ok_or("its answer cannot be read")?)
    }

    /// Logs that the store is away for this `reason`, unless that is known.
    pub(super) fn log_away(&self, reason: &str) {
        if !self.0.is_away.swap(true, Relaxed) {
            let (fleet, reason) = (self.name(), shown(reason).to_string());
            tracing::warn!(target: "tower_safe_retry", fleet, reason, "fleet goes on without its store");
        }
    }

    /// Logs what is news in the `reply` to a `request`.
    pub(super) fn log_reply(&self, request: &Request, reply: &Reply) {
        if self.0.is_away.swap(false, Relaxed) {
            tracing::info!(target: "tower_safe_retry", fleet = self.name(), "fleet has its store again");
        }
        if request.own.is_looser_than(reply.spacing)
            && !self.0.has_logged_limits.swap(true, Relaxed)
        {
            let fleet = self.name();
            tracing::warn!(target: "tower_safe_retry", fleet, "fleet keeps to the tighter limit of another member");
        }
    }
}

// A panic in the store's client ends only its own task.
impl UnwindSafe for Inner {}
impl RefUnwindSafe for Inner {}

impl fmt::Debug for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Fleet").field(&self.0.name).finish()
    }
}
