//! What the server applied, what each caller was told, and where the two disagree.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Mutex;

use bytes::Bytes;
use http::request::Parts;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::Instant;

use crate::server::{ATTEMPT, UNIQUE, number};

#[derive(Clone, Copy, Debug)]
pub enum Breach {
    AppliedTwice,
    AlteredBody,
    EarlyRetry,
    AppliedButDenied,
    SucceededButNotApplied,
    PastDeadline,
    CredentialsMisplaced,
    HeldByUnreadBody,
    LeftOver,
}

pub struct Ledger {
    seed: u64,
    started: Instant,
    entries: Vec<Mutex<Entry>>,
    counts: Mutex<BTreeMap<String, u64>>,
}

#[derive(Default)]
struct Entry {
    applied: u8,
    /// A hash of the key under which it was applied.
    key: Option<u64>,
    is_denied: bool,
    /// How many sends have been numbered, and how many of those a lookup has cancelled.
    sends: u64,
    cancelled: u64,
}

impl Ledger {
    pub fn new(calls: usize, seed: u64) -> Self {
        let entries = (0..calls).map(|_| Mutex::default()).collect();
        Self {
            seed,
            started: Instant::now(),
            entries,
            counts: Mutex::default(),
        }
    }

    /// A generator that depends on the seed and `purpose` alone.
    pub fn dice(&self, purpose: impl Hash) -> SmallRng {
        SmallRng::seed_from_u64(hash((self.seed, purpose)))
    }

    /// The body of call `id`, which is also the answer to it.
    pub fn payload(&self, id: usize) -> Bytes {
        let mut dice = self.dice(("payload", id));
        let length = [0, dice.random_range(1..2_000), dice.random_range(1..40_000)]
            [dice.random_range(0..5usize).div_ceil(3)];
        let mut bytes = vec![0; length];
        dice.fill(&mut bytes[..]);
        bytes.into()
    }

    pub fn micros(&self) -> u64 {
        self.started.elapsed().as_micros() as u64
    }

    /// The number of the next send of call `id`, counted from 1.
    pub fn next_send(&self, id: usize) -> u64 {
        let sends = &mut self.entries[id].lock().unwrap().sends;
        *sends += 1;
        *sends
    }

    /// Blocks the sends so far for good.
    pub fn cancel(&self, id: usize) {
        let entry = &mut *self.entries[id].lock().unwrap();
        entry.cancelled = entry.sends;
    }

    /// Applies a request, unless it repeats an idempotent one or a key. False if it is refused, since
    /// it has been cancelled or breaks the unique constraint.
    pub fn commit(&self, id: usize, head: &Parts) -> bool {
        let (is_idempotent, key) = (
            head.method.is_idempotent(),
            head.headers.get("idempotency-key").map(hash),
        );
        let mut entry = self.entries[id].lock().unwrap();
        let is_cancelled = number(&head.headers, ATTEMPT).is_some_and(|it| it <= entry.cancelled);
        if is_cancelled || (entry.applied > 0 && head.headers.contains_key(UNIQUE)) {
            return false;
        }
        let is_repeat = entry.applied > 0 && (is_idempotent || (key.is_some() && key == entry.key));
        entry.applied += u8::from(!is_repeat);
        entry.key = key;
        true
    }

    pub fn is_applied(&self, id: usize) -> bool {
        self.entries[id].lock().unwrap().applied > 0
    }

    /// The caller was told that the request was not applied. A straggler may yet prove that wrong.
    pub fn deny(&self, id: usize) {
        self.entries[id].lock().unwrap().is_denied = true;
        self.count("told not applied");
    }

    pub fn count(&self, what: impl Into<String>) {
        *self.counts.lock().unwrap().entry(what.into()).or_default() += 1;
    }

    pub fn breach(&self, breach: Breach) {
        self.count(format!("breach {breach:?}"));
    }

    /// Checks the entries once all is quiet, and gives the number of breaches of any kind.
    pub fn audit(&self) -> u64 {
        for entry in self.entries.iter().map(|entry| entry.lock().unwrap()) {
            if entry.applied > 1 {
                self.breach(Breach::AppliedTwice);
            }
            if entry.applied > 0 && entry.is_denied {
                self.breach(Breach::AppliedButDenied);
            }
        }
        self.counts()
            .iter()
            .filter(|(what, _)| what.starts_with("breach"))
            .map(|(_, count)| count)
            .sum()
    }

    pub fn counts(&self) -> BTreeMap<String, u64> {
        self.counts.lock().unwrap().clone()
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
