//! The state of one call, without I/O: its attempts, its time and its debts.
//!
//! The layer, hedging, gRPC, resuming and `Policy::run` each bring their attempts here, and this is
//! the only caller of `decide`.

mod steps;
mod time;

use http::{HeaderMap, HeaderValue};

use super::journal::Recorder;
use crate::classify::Safety;
#[allow(unused)]
use crate::grpc;
use crate::limit::{Key, Pause, Token};
use crate::policy::{MethodPolicy, Policy, Settings};
use crate::time::{Instant, after, earlier};
use crate::types::{Deadline, Outcome, RequestHead, RequestLabels};

pub(crate) struct Call {
    policy: Policy,
    partition: Key,
    pub(super) safety: Safety,
    pub(super) grpc: Option<grpc::GrpcCall>,
    /// Absent until there is something to tell.
    pub(super) journal: Option<Box<Recorder>>,
    started: Instant,
    attempts: u32,
    /// Absent while all goes well.
    past: Option<Box<RetryState>>,
}

#[derive(Default)]
struct RetryState {
    /// The caller's own deadline.
    inherited: Option<Instant>,
    /// How many sleeps the backoff has given.
    step: u32,
    /// How often a shared pause has held the call.
    holds: u32,
    /// The latest end of any wait that the server named to this call.
    pause: Option<Pause>,
    token: Option<Token>,
    moved: Option<Instant>,
    /// Why no further attempt may go out, whatever the running ones meet.
    halted: Option<Outcome>,
    was_refused: bool,
}

impl RetryState {
    #[cold]
    fn with_deadline(deadline: Instant) -> Box<Self> {
        Box::new(Self {
            inherited: Some(deadline),
            ..Self::default()
        })
    }
}

impl Call {
    #[inline(always)]
    pub(crate) fn of_request(
        head: &RequestHead<'_>,
        layer: &Policy,
        own_key: Key,
        now: Instant,
    ) -> Self {
        let policy = layer.for_request(head);
        let settings = policy.settings();
        let partition = match settings.shared.partition.as_ref().and_then(|key| key(head)) {
            Some(chosen) => chosen,
            None => Key::of_origin(head).unwrap_or(own_key),
        };
        let (grpc, timeout) = grpc::GrpcCall::of(head, settings).unzip();
        let inherited = head
            .extension::<Deadline>()
            .map(|deadline| deadline.instant());
        let inherited = earlier(
            inherited,
            timeout.flatten().map(|timeout| after(now, timeout)),
        );
        Self {
            partition,
            safety: settings.idempotency.assess(head),
            grpc,
            journal: None,
            started: now,
            attempts: 0,
            past: inherited.map(RetryState::with_deadline),
            policy,
        }
    }

    pub(super) fn of_operation(policy: &Policy, now: Instant) -> Self {
        Self {
            policy: policy.clone(),
            partition: Key::default(),
            safety: Safety::Repeatable,
            grpc: None,
            journal: Some(Box::new(Recorder::new(RequestLabels::NONE, None))),
            started: now,
            attempts: 0,
            past: None,
        }
    }

    #[inline]
    pub(crate) fn settings(&self) -> &Settings {
        self.policy.settings()
    }

    #[inline]
    pub(super) fn wants_key(&self) -> bool {
        self.safety == Safety::Unknown && self.settings().idempotency.generate_keys
    }

    #[cold]
    pub(super) fn generate_key(&mut self, headers: &mut HeaderMap) {
        if self.settings().idempotency.generate_key(headers) {
            self.safety = Safety::Repeatable;
        }
    }

    /// Whether any result could lead to another attempt.
    #[inline]
    pub(super) fn may_resend(&self) -> bool {
        let Settings {
            max_attempts,
            retry_unsent,
            ..
        } = *self.settings();
        self.grpc.is_some() || (max_attempts > 1 && (self.is_repeatable() || retry_unsent))
    }

    #[inline]
    pub(crate) fn is_repeatable(&self) -> bool {
        self.safety >= Safety::Repeatable
    }

    pub(super) fn trusts_proof(&self) -> bool {
        self.grpc.is_some() || self.settings().retry_unsent
    }

    pub(crate) fn next_number(&self) -> u32 {
        self.attempts.saturating_add(1)
    }

    /// Whether there is only the first attempt, and nothing to tell of it.
    #[inline]
    pub(super) fn is_uneventful(&self) -> bool {
        self.attempts == 1 && self.journal.is_none()
    }

    /// Whether this is a first attempt that the built-in HTTP rules alone judge, with nobody to tell.
    #[inline]
    pub(super) fn is_routine(&self) -> bool {
        let is_plain = self.grpc.is_none() && self.settings().classifier.is_none();
        self.is_uneventful() && self.past.is_none() && is_plain
    }

    #[inline]
    fn plan(&self) -> Option<&MethodPolicy> {
        self.grpc.as_ref()?.plan()
    }

    fn max_attempts(&self) -> u32 {
        self.plan()
            .map_or(self.settings().max_attempts, |plan| plan.max_attempts)
    }

    pub(crate) fn open_journal(&mut self, target: RequestLabels, key: Option<HeaderValue>) {
        self.journal = Some(Box::new(Recorder::new(target, key)));
    }

    fn journal(&mut self) -> (&mut Recorder, &Settings) {
        let blank = || Box::new(Recorder::new(RequestLabels::NONE, None));
        (
            self.journal.get_or_insert_with(blank),
            self.policy.settings(),
        )
    }

    fn past(&mut self) -> &mut RetryState {
        self.past.get_or_insert_default()
    }
}
