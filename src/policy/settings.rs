//! What a [`Policy`](crate::Policy) holds.

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::RngExt;
use rand::rngs::SmallRng;

use super::{Backoff, GrpcConfig, Timeouts};
use crate::classify::IdempotencyRules;
use crate::limit::{Budget, Key, ReplayMemory, SharedPauses};
use crate::sync::lock;
use crate::types::{AttemptResult, Class, Event, RequestHead};

type Classifier = dyn Fn(&AttemptResult<'_>) -> Option<Class> + Send + Sync;
type WaitParser = dyn Fn(&AttemptResult<'_>) -> Option<Duration> + Send + Sync;
type Observer = dyn Fn(&Event<'_>) + Send + Sync;
type Partition = dyn Fn(&RequestHead<'_>) -> Option<Key> + Send + Sync;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) max_attempts: u32,
    pub(crate) backoff: Backoff,
    pub(crate) timeouts: Timeouts,
    pub(crate) max_retry_after: Duration,
    pub(crate) retry_unsent: bool,
    pub(crate) idempotency: IdempotencyRules,
    pub(crate) hedge_after: Option<Duration>,
    pub(crate) replay_limit: usize,
    pub(crate) classifier: Option<Hook<Classifier>>,
    pub(crate) wait_parsers: Vec<Hook<WaitParser>>,
    pub(crate) observer: Option<Hook<Observer>>,
    /// Shared by clones, so that they draw different numbers from the one seed.
    pub(crate) seeded: Option<Hook<Mutex<SmallRng>>>,
    pub(crate) grpc: Option<Arc<GrpcConfig>>,
    pub(crate) shared: Shared,
}

/// What a per-request policy takes from the layer's.
#[derive(Clone, Debug)]
pub(crate) struct Shared {
    pub(crate) budget: Option<Budget>,
    pub(crate) pauses: Option<Hook<SharedPauses>>,
    pub(crate) partition: Option<Hook<Partition>>,
    pub(crate) memory: Arc<ReplayMemory>,
}

impl Settings {
    /// A uniform number from 0 up to 1.
    pub(crate) fn draw(&self) -> f64 {
        match &self.seeded {
            Some(generator) => lock(generator).random(),
            None => rand::random(),
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_attempts: 4,
            backoff: Backoff::default(),
            timeouts: Timeouts::default(),
            max_retry_after: Duration::from_secs(30),
            retry_unsent: false,
            idempotency: IdempotencyRules::default(),
            hedge_after: None,
            replay_limit: 1 << 20,
            classifier: None,
            wait_parsers: Vec::new(),
            observer: None,
            seeded: None,
            grpc: None,
            shared: Shared {
                budget: Some(Budget::new()),
                pauses: None,
                partition: None,
                memory: ReplayMemory::new(64 << 20),
            },
        }
    }
}

/// A shared function or piece of state that `Debug` leaves out.
pub(crate) struct Hook<T: ?Sized>(pub(crate) Arc<T>);

impl<T: ?Sized> Clone for Hook<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: ?Sized> Deref for Hook<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: ?Sized> fmt::Debug for Hook<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
