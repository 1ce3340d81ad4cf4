//! The state of one call, without I/O: its attempts, its time and its debts.
//!
//! The layer, hedging, gRPC, resuming and `Policy::run` each bring their attempts here, and this is
//! the only caller of [`decide`].

use std::time::Duration;

use http::HeaderMap;
use tokio::time::Instant;

use super::flight::Ticket;
use super::journal::Journal;
use super::target::{Target, origin};
use crate::classify::{Class, ErrorKind, Safety};
use crate::extension::Deadline;
use crate::grpc;
use crate::head::RequestHead;
use crate::policy::{
    Decision, Defaults, Key, Pause, Policy, Settings, Situation, TimeLeft, Token, decide, part,
};
use crate::report::{AttemptRecord, Outcome, Report};
use crate::util::{after, earlier};

/// The share of a server's wait that is added, at most, to spread the clients' return.
const SPREAD: f64 = 0.1;

pub(crate) struct Course {
    policy: Policy,
    partition: Key,
    pub(super) safety: Safety,
    pub(super) grpc: Option<grpc::Call>,
    pub(super) journal: Journal,
    started: Instant,
    /// The caller's own deadline.
    inherited: Option<Instant>,
    attempts: u32,
    /// Absent while all goes well.
    past: Option<Box<Past>>,
}

#[derive(Default)]
struct Past {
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

/// What an attempt came to.
pub(crate) struct Verdict {
    pub(crate) class: Class,
    pub(crate) record: AttemptRecord,
    /// It is proven never to have arrived.
    pub(crate) unsent: bool,
    /// A gRPC service config allows a retry of this failure.
    pub(crate) permitted: bool,
    pub(crate) wait: Option<Wait>,
    /// An end that the rules have no say in: the deadline, or a layer beneath that gave up.
    pub(crate) ends: Option<Outcome>,
    pub(crate) beneath: Option<Box<Report>>,
}

/// When the server wants the next attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    AtLeast(Duration),
    /// gRPC's pushback, which replaces the backoff and restarts it.
    Exactly(Duration),
    Never,
}

impl Verdict {
    #[inline]
    pub(crate) fn new(class: Class, record: AttemptRecord) -> Self {
        Self {
            class,
            record,
            unsent: false,
            permitted: false,
            wait: None,
            ends: None,
            beneath: None,
        }
    }

    /// Whether it settles the call even while a hedge runs. A copy that the local stack turned
    /// away says nothing about the others.
    pub(super) fn is_answer(&self) -> bool {
        let is_local =
            matches!(self.record.error, Some(ErrorKind::Overloaded | ErrorKind::ServiceClosed));
        self.class != Class::Transient && !is_local
    }
}

impl Course {
    #[inline]
    pub(crate) fn of_request(
        head: &RequestHead<'_>,
        layer: &Policy,
        own_key: Key,
        now: Instant,
    ) -> Self {
        let policy = layer.for_request(head);
        let settings = policy.settings();
        let chosen = settings.shared.partition.as_ref().and_then(|key| key(head));
        let (grpc, timeout) = grpc::Call::of(head, settings).unzip();
        let inherited = head.extension::<Deadline>().map(|deadline| deadline.instant());
        Self {
            partition: chosen.or_else(|| origin(head)).unwrap_or(own_key),
            safety: settings.gate.assess(head),
            grpc,
            journal: Journal::new(Target::new(head)),
            started: now,
            inherited: earlier(inherited, timeout.flatten().map(|timeout| after(now, timeout))),
            attempts: 0,
            past: None,
            policy,
        }
    }

    pub(super) fn of_operation(policy: &Policy, now: Instant) -> Self {
        Self {
            policy: policy.clone(),
            partition: Key::default(),
            safety: Safety::Repeatable,
            grpc: None,
            journal: Journal::new(Target::NONE),
            started: now,
            inherited: None,
            attempts: 0,
            past: None,
        }
    }

    #[inline]
    pub(crate) fn settings(&self) -> &Settings {
        self.policy.settings()
    }

    /// Whether any result could lead to another attempt.
    #[inline]
    pub(super) fn may_resend(&self) -> bool {
        let Settings { max_attempts, retry_unsent, .. } = *self.settings();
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

    /// Whether the attempt that just ended is the only one, and needs no report.
    #[inline]
    pub(super) fn is_uneventful(&self) -> bool {
        self.attempts == 1 && self.journal.is_blank()
    }

    #[inline]
    fn plan(&self) -> Option<&grpc::Plan> {
        self.grpc.as_ref()?.plan()
    }

    fn max_attempts(&self) -> u32 {
        self.plan().map_or(self.settings().max_attempts, |plan| plan.max_attempts)
    }

    fn past(&mut self) -> &mut Past {
        self.past.get_or_insert_default()
    }
}

/// Time.
impl Course {
    #[inline]
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let moved = self.past.as_ref().and_then(|past| past.moved);
        let total = self.settings().timeouts.total(self.defaults());
        earlier(total.map(|total| total.expiry(self.started, moved)), self.inherited)
    }

    #[inline]
    pub(super) fn attempt_deadline(&self, ticket: &Ticket) -> Option<Instant> {
        let timeout = self.settings().timeouts.attempt(self.defaults())?;
        Some(timeout.expiry(ticket.started, ticket.moved()))
    }

    #[inline]
    pub(crate) fn is_late(&self, now: Instant) -> bool {
        self.deadline().is_some_and(|deadline| deadline <= now)
    }

    #[inline]
    pub(super) fn note_progress(&mut self, moved: Option<Instant>) {
        if moved.is_some() {
            let past = self.past();
            past.moved = past.moved.max(moved);
        }
    }

    /// Starts the total timeout afresh, for a download that has moved.
    pub(crate) fn restart_clock(&mut self, now: Instant) {
        self.started = now;
    }

    /// Forgets all attempts but the running one, for a download that has moved far.
    pub(crate) fn renew(&mut self) {
        self.journal = Journal::new(self.journal.target.clone());
        self.past = None;
        self.attempts = 1;
    }

    /// When an attempt that starts `now` is to get a parallel copy.
    #[inline]
    pub(super) fn hedge_time(&self, now: Instant) -> Option<Instant> {
        let delay = match self.plan() {
            Some(plan) => plan.hedging_delay.filter(|_| self.safety != Safety::Forbidden),
            None => self.settings().hedge_after.filter(|_| self.safety == Safety::Hedgeable),
        };
        delay.map(|delay| after(now, delay))
    }

    #[inline]
    fn defaults(&self) -> Defaults {
        match self.grpc {
            Some(_) => Defaults::Neither,
            None if self.is_repeatable() => Defaults::Both,
            None => Defaults::TotalOnly,
        }
    }

    #[inline]
    fn shared_pause(&self, now: Instant) -> Option<Pause> {
        self.settings().shared.pauses.as_ref()?.current(self.partition, now)
    }

    fn own_pause(&self, now: Instant) -> Option<Pause> {
        let pause = self.past.as_ref()?.pause?;
        (pause.since == now || !pause.left(now).is_zero()).then_some(pause)
    }
}

/// The steps of a call, in order.
impl Course {
    /// Whether [`clear`](Self::clear) has to be asked before the first attempt.
    #[inline]
    pub(super) fn is_held(&self, now: Instant) -> bool {
        self.is_late(now) || self.shared_pause(now).is_some()
    }

    /// Asked just before sending, since another call may have been told to wait meanwhile.
    pub(super) fn clear(&mut self, now: Instant) -> Decision {
        let Some(pause) = self.shared_pause(now) else {
            return Decision::RetryAfter(Duration::ZERO);
        };
        // Counting the holds ends a call without a deadline whose origin keeps extending the pause.
        let attempt_left = self.past().holds < self.max_attempts();
        let decision =
            decide(&Situation { attempt_left, ..self.situation(Some(pause), now) }, || true);
        let past = self.past();
        past.holds += u32::from(attempt_left);
        past.pause = Some(pause);
        let Decision::RetryAfter(wait) = decision else {
            return Decision::Stop(Outcome::Deferred);
        };
        self.journal.waiting(self.policy.settings(), wait);
        decision
    }

    /// Counts an attempt that goes out now with these headers, and gives its number.
    #[inline]
    pub(super) fn begin(&mut self, headers: &mut HeaderMap, now: Instant) -> u32 {
        let number = self.count();
        if let Some(grpc) = &self.grpc {
            grpc.stamp(headers, number, self.deadline().map(|deadline| deadline - now));
        }
        self.journal.started(self.policy.settings(), number);
        number
    }

    #[inline]
    pub(crate) fn count(&mut self) -> u32 {
        if let Some(token) = self.past.as_mut().and_then(|past| past.token.take()) {
            token.spend();
        }
        self.attempts = self.next_number();
        self.attempts
    }

    /// Decides on a parallel copy of a slow attempt.
    pub(super) fn hedge(&mut self, replayable: bool, now: Instant) -> Decision {
        let pause = self.pause(now);
        self.decide(Situation { replayable, ..self.situation(pause, now) }, now)
    }

    /// Takes in how an attempt ended, and decides what follows.
    #[inline]
    pub(crate) fn settle(
        &mut self,
        verdict: Verdict,
        replayable: impl FnOnce() -> bool,
        now: Instant,
    ) -> Decision {
        if verdict.class != Class::Success {
            return self.settle_failure(verdict, replayable(), now);
        }
        match self.throttle() {
            Some(throttle) => throttle.credit(self.partition),
            None => self
                .settings()
                .shared
                .budget
                .iter()
                .for_each(|budget| budget.deposit(self.partition, now)),
        }
        if !self.is_uneventful() || self.settings().observer.is_some() {
            self.journal.ended(self.policy.settings(), verdict.record, false, verdict.beneath);
        }
        Decision::Stop(Outcome::Success)
    }

    fn settle_failure(&mut self, verdict: Verdict, replayable: bool, now: Instant) -> Decision {
        let Verdict { class, unsent, wait, ends, .. } = verdict;
        let is_refusal = unsent && verdict.record.error == Some(ErrorKind::Refused);
        self.journal.ended(self.policy.settings(), verdict.record, unsent, verdict.beneath);
        self.refund();

        // gRFC A6's transparent retry: once, at once, and counted nowhere.
        if is_refusal
            && self.grpc.is_some()
            && replayable
            && ends.is_none()
            && !self.past().was_refused
        {
            self.past().was_refused = true;
            self.attempts -= 1;
            self.journal.uncount();
            self.journal.retrying(self.policy.settings(), self.attempts, Duration::ZERO);
            return Decision::RetryAfter(Duration::ZERO);
        }
        if let Some(throttle) = self.throttle()
            && (class == Class::Transient || wait == Some(Wait::Never))
        {
            throttle.debit(self.partition, now);
        }
        match wait {
            Some(Wait::AtLeast(length) | Wait::Exactly(length)) => {
                self.heed(Pause { since: now, length })
            }
            Some(Wait::Never) => self.halt(Outcome::PermanentFailure),
            None => {}
        }
        if let Some(outcome) = ends {
            self.halt(outcome);
            return Decision::Stop(outcome);
        }

        let pause = self.pause(now);
        let mut situation = Situation {
            class,
            safe_to_repeat: self.is_repeatable() || unsent || verdict.permitted,
            replayable,
            ..self.situation(pause, now)
        };
        if let Some(Wait::Exactly(_)) = wait {
            self.past().step = 0;
            situation.spread = Duration::ZERO;
        } else if class == Class::Transient {
            situation.backoff = self.next_backoff();
        }
        self.decide(situation, now)
    }

    /// Notes an attempt that was dropped while it ran.
    pub(super) fn cancel(&mut self, number: u32, elapsed: Duration) {
        let record = AttemptRecord { number, elapsed, ..AttemptRecord::default() };
        self.journal.ended(self.policy.settings(), record, false, None);
    }

    pub(super) fn halt(&mut self, outcome: Outcome) {
        self.past().halted = Some(outcome);
    }

    /// Gives back the token of an attempt that will not go out.
    pub(super) fn refund(&mut self) {
        if let Some(past) = &mut self.past {
            past.token = None;
        }
    }

    pub(crate) fn finish(&mut self, outcome: Outcome, now: Instant) -> Report {
        self.refund();
        let retry_after = self.own_pause(now).map(|pause| pause.left(now));
        self.journal.finished(self.policy.settings(), outcome, retry_after, now - self.started)
    }
}

/// The way to [`decide`].
impl Course {
    fn decide(&mut self, situation: Situation, now: Instant) -> Decision {
        if let (Some(outcome), Class::Transient) = (self.past().halted, situation.class) {
            return Decision::Stop(outcome);
        }
        let mut token = None;
        let decision =
            decide(&situation, || match (self.throttle(), &self.settings().shared.budget) {
                (Some(throttle), _) => throttle.allows(self.partition),
                (None, Some(budget)) => {
                    token = budget.withdraw(self.partition, now);
                    token.is_some()
                }
                (None, None) => true,
            });
        self.past().token = token;
        if let Decision::RetryAfter(wait) = decision {
            self.journal.retrying(self.policy.settings(), self.attempts, wait);
        }
        decision
    }

    /// The situation of an attempt that only the limits and `pause` stand in the way of.
    fn situation(&self, pause: Option<Pause>, now: Instant) -> Situation {
        let settings = self.settings();
        let since = self.past.as_ref().and_then(|past| past.moved).unwrap_or(self.started);
        Situation {
            class: Class::Transient,
            safe_to_repeat: true,
            server_wait: pause.map(|pause| pause.left(now)),
            spread: pause
                .map_or(Duration::ZERO, |pause| part(pause.length, SPREAD * settings.draw())),
            max_retry_after: settings.max_retry_after,
            attempt_left: self.attempts < self.max_attempts(),
            replayable: true,
            backoff: Duration::ZERO,
            time: self
                .deadline()
                .map(|deadline| TimeLeft { left: deadline - now, total: deadline - since }),
        }
    }

    fn next_backoff(&mut self) -> Duration {
        let past = self.past();
        past.step = past.step.saturating_add(1);
        let (step, settings) = (past.step, self.settings());
        self.plan().map_or(&settings.backoff, |plan| &plan.backoff).delay(step, settings.draw())
    }

    fn heed(&mut self, pause: Pause) {
        if let Some(pauses) = &self.settings().shared.pauses {
            pauses.announce(self.partition, pause);
        }
        let past = self.past();
        past.pause = Some(pause.or_later(past.pause, pause.since));
    }

    /// The wait named to this call or shared with it, whichever ends later.
    fn pause(&mut self, now: Instant) -> Option<Pause> {
        let own = self.own_pause(now);
        let pause = self.shared_pause(now).map(|shared| shared.or_later(own, now)).or(own);
        self.past().pause = pause;
        pause
    }

    #[inline]
    fn throttle(&self) -> Option<&grpc::Throttle> {
        self.grpc.as_ref().and(self.settings().grpc.as_ref())?.throttle.as_ref()
    }
}
