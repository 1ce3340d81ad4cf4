//! What the servers saw and applied, what the callers were told, and where the two disagree.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderValue;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::Instant;

/// The last of these hosts is the fallback, and the first is the origin where there are no endpoints.
pub const HOSTS: [&str; 4] = ["a", "b", "c", "dr"];
pub const FALLBACK: usize = 3;

/// Every body is a slice of this.
static NOISE: LazyLock<Bytes> = LazyLock::new(|| {
    let mut bytes = vec![0; 1 << 20];
    SmallRng::seed_from_u64(0).fill(&mut bytes[..]);
    Bytes::from_static(bytes.leak())
});

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Breach {
    // No duplicate.
    AppliedTwice,
    WritesOverlap,
    // No wrong bytes.
    AlteredRequest,
    AlteredResponse,
    TokenMisplaced,
    CredentialsMisplaced,
    // Never early.
    EarlyRetry,
    SharedPauseIgnored,
    // Always ends, never storms.
    EndedLate,
    SentLate,
    TooManyAttempts,
    OverBudget,
    // Says why.
    NoReport,
    AppliedButDenied,
    SucceededButNotApplied,
    AttemptsMiscounted,
    ForeignKey,
    EventsUnbalanced,
    // What calls borrow must come back.
    TokensLost,
    MemoryLost,
    StillCounted,
    NoRecovery,
    LeftOver,
}

#[derive(Default)]
pub struct Totals {
    pub counts: BTreeMap<&'static str, u64>,
    /// How often, and the first seed and call.
    pub breaches: BTreeMap<Breach, (u64, u64, usize)>,
    /// A hash of every step and its time.
    pub fingerprint: u64,
}

pub struct Ledger {
    pub entries: Vec<Entry>,
    /// For each tier, until when a shared pause holds every call.
    pub paused_until: [Duration; 2],
    /// Attempts and calls that observers have seen to start, less those seen to end.
    pub open_events: (i64, i64),
    seed: u64,
    started: Instant,
    is_traced: bool,
    totals: Totals,
    steps: DefaultHasher,
}

/// All that is known of one call. Times count from the world's start.
#[derive(Default)]
pub struct Entry {
    pub payload: Bytes,
    pub is_idempotent: bool,
    pub may_overlap: bool,
    /// Whether it has the primary's credentials in a header, and in its query.
    pub credentials: [bool; 2],
    /// No request may start after this.
    pub deadline: Option<Duration>,
    pub requests: u32,
    /// Those of them that have ended nowhere but in the `BearerLayer`, by being dropped.
    /// The retry layer may take such a one back.
    pub withheld: u32,
    /// Those that the layer cannot prove to be unsent.
    pub loads: u32,
    pub running: u32,
    pub key: Option<HeaderValue>,
    /// An earlier process has sent it without the key that it may have now.
    pub has_lost_key: bool,
    /// A lookup has cancelled so many of its first requests.
    pub cancelled: u32,
    /// Its response is being read, so a further request is for the rest.
    pub is_read: bool,
    /// How often each tier has applied it. Only the hosts of one tier share their keys.
    pub applied: [u32; 2],
    /// For each host, the time that it or its tier has named to this call.
    pub not_before: [Duration; 4],
    /// The version of the object that a download gets now.
    pub version: usize,
    pub is_denied: bool,
    /// The time that a side call's server has asked for.
    pub side_wait: Duration,
    /// Whether its report may count the attempts of a side call: one that has failed, or looks like it.
    pub has_side_attempts: bool,
}

impl Totals {
    pub fn plus(mut self, other: Self) -> Self {
        for (what, count) in other.counts {
            *self.counts.entry(what).or_default() += count;
        }
        for (breach, (count, seed, call)) in other.breaches {
            let own = self.breaches.entry(breach).or_insert((0, seed, call));
            let (seed, call) = (own.1, own.2).min((seed, call));
            *own = (own.0 + count, seed, call);
        }
        self.fingerprint ^= other.fingerprint;
        self
    }
}

impl Ledger {
    pub fn new(seed: u64, is_traced: bool) -> Self {
        Self {
            entries: Vec::new(),
            paused_until: Default::default(),
            open_events: (0, 0),
            seed,
            started: Instant::now(),
            is_traced,
            totals: Totals::default(),
            steps: DefaultHasher::new(),
        }
    }

    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn step(&mut self, call: usize, what: impl Hash + Debug) {
        (self.now(), call, &what).hash(&mut self.steps);
        if self.is_traced {
            println!("{:?} call {call}: {what:?}", self.now());
        }
    }

    pub fn count(&mut self, what: &'static str) {
        *self.totals.counts.entry(what).or_default() += 1;
    }

    pub fn check(&mut self, call: usize, holds: bool, breach: Breach) {
        if !holds {
            self.step(call, breach);
            self.totals
                .breaches
                .entry(breach)
                .or_insert((0, self.seed, call))
                .0 += 1;
        }
    }

    /// Checks the entries once no straggler is left.
    pub fn audit(&mut self) -> Totals {
        for call in 0..self.entries.len() {
            let entry = &self.entries[call];
            let applied = entry.applied[0] + entry.applied[1];
            let (is_once, is_truthful) = (
                applied <= 1 || entry.is_idempotent,
                applied == 0 || !entry.is_denied,
            );
            self.check(call, is_once, Breach::AppliedTwice);
            self.check(call, is_truthful, Breach::AppliedButDenied);
        }
        self.check(0, self.open_events == (0, 0), Breach::EventsUnbalanced);
        self.totals.fingerprint = self.steps.finish();
        std::mem::take(&mut self.totals)
    }
}

/// `length` bytes that differ for each `variant`.
pub fn noise(variant: usize, length: usize) -> Bytes {
    NOISE.slice(variant * 997 % (512 << 10)..).slice(..length)
}

pub fn tier(host: usize) -> usize {
    usize::from(host == FALLBACK)
}
