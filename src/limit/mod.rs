//! All state that calls share, behind one interface: [`Limits`].

mod account;
mod budget;
mod key;
mod memory;
mod pause;
mod sharded;
mod table;
#[cfg_attr(not(feature = "grpc-config"), allow(dead_code))]
mod throttle;

use std::sync::Arc;

pub use self::budget::Budget;
pub(crate) use self::budget::Token;
pub(crate) use self::key::Key;
pub(crate) use self::memory::{MemoryLease, ReplayMemory};
pub(crate) use self::pause::{Pause, SharedPauses};
pub(crate) use self::sharded::Sharded;
#[cfg(feature = "grpc-config")]
pub(crate) use self::throttle::TOKEN;
pub(crate) use self::throttle::Throttle;
use crate::time::{Instant, LazyNow};
use crate::types::{Hook, RequestHead};

type Partition = dyn Fn(&RequestHead<'_>) -> Option<Key> + Send + Sync;

/// The state that calls share. A call asks it whether an attempt may go and when, and tells it how
/// the attempt ended.
///
/// Clones share all state. It answers questions and keeps counts, but never stops a call: the
/// engine decides what an answer means.
#[derive(Clone, Debug)]
pub(crate) struct Limits {
    pub(crate) budget: Option<Budget>,
    pub(crate) throttle: Option<Arc<Throttle>>,
    pub(crate) pauses: Option<Hook<SharedPauses>>,
    pub(crate) partition: Option<Hook<Partition>>,
    pub(crate) memory: Arc<ReplayMemory>,
}

/// The part of the [`Limits`] that applies to one call.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scope {
    partition: Key,
    /// Whether gRPC's throttle, if there is one, replaces the budget.
    pub(crate) is_throttled: bool,
}

impl Limits {
    /// `service` is the key for requests that name no origin, as tonic's do not.
    #[inline(always)]
    pub(crate) fn scope(&self, head: &RequestHead<'_>, service: Key) -> Scope {
        let partition = match self.partition.as_ref().and_then(|key| key(head)) {
            Some(chosen) => chosen,
            None => Key::of_origin(head).unwrap_or(service),
        };
        Scope {
            partition,
            is_throttled: false,
        }
    }

    /// The wait that a server has named to another call, if that holds this one too.
    #[inline]
    pub(crate) fn pause(&self, scope: &Scope, now: Instant) -> Option<Pause> {
        self.pauses.as_ref()?.current(scope.partition, now)
    }

    /// Pays for one retry or hedge. `None` if the origin has had too many.
    pub(crate) fn reserve(&self, scope: &Scope, now: Instant) -> Option<Token> {
        match (self.throttle(scope), &self.budget) {
            (Some(throttle), _) => throttle.allows(scope.partition).then(Token::default),
            (None, Some(budget)) => budget.withdraw(scope.partition, now),
            (None, None) => Some(Token::default()),
        }
    }

    /// Records the success of an attempt that `started` then.
    #[inline(always)]
    pub(crate) fn record_success(&self, scope: &Scope, started: Instant, now: &LazyNow) {
        match (self.throttle(scope), &self.budget) {
            (Some(throttle), _) => throttle.credit(scope.partition),
            (None, Some(budget)) => budget.deposit(scope.partition, started, || now.get()),
            (None, None) => {}
        }
    }

    /// Records a failure that counts toward gRPC's throttle.
    pub(crate) fn record_failure(&self, scope: &Scope, now: Instant) {
        if let Some(throttle) = self.throttle(scope) {
            throttle.debit(scope.partition, now);
        }
    }

    /// Records a wait that the server has named.
    pub(crate) fn record_wait(&self, scope: &Scope, pause: Pause) {
        if let Some(pauses) = &self.pauses {
            pauses.announce(scope.partition, pause);
        }
    }

    #[inline]
    fn throttle(&self, scope: &Scope) -> Option<&Throttle> {
        self.throttle.as_deref().filter(|_| scope.is_throttled)
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            budget: Some(Budget::new()),
            throttle: None,
            pauses: None,
            partition: None,
            memory: ReplayMemory::new(64 << 20),
        }
    }
}
