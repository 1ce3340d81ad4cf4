//! The steps of a call, in order, and their way to [`decide`].

use std::time::Duration;

use http::HeaderMap;

use super::{Call, RetryState};
#[allow(unused)]
use crate::call::Classification;
#[allow(unused)]
use crate::call::journal::Recorder;
use crate::classify::Wait;
use crate::engine::{Decision, Situation, TimeLeft, decide};
#[allow(unused)]
use crate::grpc;
use crate::limit::{Pause, Throttle};
use crate::policy::fraction_of;
use crate::time::Instant;
use crate::types::{AttemptRecord, Class, ErrorKind, Outcome, Report, RequestLabels};

/// The share of a server's wait that is added, at most, to spread the clients' return.
const SPREAD: f64 = 0.1;

/// Ends a call without a deadline whose origin keeps extending the shared pause.
const MAX_HOLDS: u32 = 8;

impl Call {
    /// Whether [`clear`](Self::clear) has to be asked before the first attempt.
    #[inline]
    pub(in crate::call) fn is_held(&self, now: Instant) -> bool {
        // Comparing spans is cheaper than working out the deadline.
        let total = self.settings().timeouts.total(self.defaults());
        let may_be_late = self.past.is_some() || total.is_some_and(|total| total.span().is_zero());
        (may_be_late && self.is_late(now)) || self.shared_pause(now).is_some()
    }

    /// Asked just before sending, since another call may have been told to wait meanwhile.
    pub(in crate::call) fn clear(&mut self, now: Instant) -> Decision {
        let Some(pause) = self.shared_pause(now) else {
            return Decision::RetryAfter(Duration::ZERO);
        };
        let attempt_left = self.deadline().is_some() || self.past().holds < MAX_HOLDS;
        let decision = decide(
            &Situation {
                attempt_left,
                ..self.situation(Some(pause), now)
            },
            || true,
        );
        let past = self.past();
        past.holds = past.holds.saturating_add(1);
        past.pause = Some(pause);
        let Decision::RetryAfter(wait) = decision else {
            return Decision::Stop(Outcome::Deferred);
        };
        let (journal, settings) = self.journal();
        journal.waiting(settings, wait);
        decision
    }

    /// Counts an attempt that goes out now with these headers, and gives its number.
    #[inline]
    pub(in crate::call) fn begin(&mut self, headers: &mut HeaderMap, now: Instant) -> u32 {
        let number = self.count();
        if let Some(grpc) = &self.grpc {
            grpc.stamp(
                headers,
                number,
                self.deadline().map(|deadline| deadline - now),
            );
        }
        if let Some(journal) = &self.journal {
            journal.started(self.settings(), number);
        }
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
    pub(in crate::call) fn hedge(&mut self, replayable: bool, now: Instant) -> Decision {
        let pause = self.pause(now);
        self.decide(
            Situation {
                replayable,
                ..self.situation(pause, now)
            },
            now,
        )
    }

    /// Takes in how an attempt ended, and decides what follows.
    pub(crate) fn settle(
        &mut self,
        verdict: Classification,
        replayable: bool,
        now: Instant,
    ) -> Decision {
        if verdict.class != Class::Success {
            return self.settle_failure(verdict, replayable, now);
        }
        self.earn();
        if !self.is_uneventful() {
            let (journal, settings) = self.journal();
            journal.ended(settings, verdict.record, false, verdict.beneath);
        }
        Decision::Stop(Outcome::Success)
    }

    #[inline]
    pub(in crate::call) fn earn(&self) {
        match (self.throttle(), &self.settings().shared.budget) {
            (Some(throttle), _) => throttle.credit(self.partition),
            (None, Some(budget)) => budget.deposit(self.partition, self.started, Instant::now),
            (None, None) => {}
        }
    }

    fn settle_failure(
        &mut self,
        verdict: Classification,
        replayable: bool,
        now: Instant,
    ) -> Decision {
        let Classification {
            class,
            unsent,
            wait,
            ends,
            ..
        } = verdict;
        let is_refusal = unsent && verdict.record.error == Some(ErrorKind::Refused);
        let (journal, settings) = self.journal();
        journal.ended(settings, verdict.record, unsent, verdict.beneath);
        self.refund();

        // gRFC A6's transparent retry: once, at once, and counted nowhere.
        if is_refusal && replayable && ends.is_none() && self.may_retry_transparently(now) {
            self.past().was_refused = true;
            self.attempts -= 1;
            self.journal().0.uncount();
            self.tell_retry(Duration::ZERO);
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

    /// Not even that goes out before the time that the server named to another copy.
    fn may_retry_transparently(&mut self, now: Instant) -> bool {
        let RetryState {
            was_refused,
            halted,
            ..
        } = *self.past();
        self.grpc.is_some() && !was_refused && halted.is_none() && self.own_pause(now).is_none()
    }

    /// Notes an attempt that was dropped while it ran.
    pub(in crate::call) fn cancel(&mut self, number: u32, elapsed: Duration) {
        let record = AttemptRecord {
            number,
            elapsed,
            ..AttemptRecord::default()
        };
        let (journal, settings) = self.journal();
        journal.ended(settings, record, false, None);
    }

    pub(in crate::call) fn halt(&mut self, outcome: Outcome) {
        self.past().halted = Some(outcome);
    }

    /// Gives back the token of an attempt that will not go out.
    pub(in crate::call) fn refund(&mut self) {
        if let Some(past) = &mut self.past {
            past.token = None;
        }
    }

    pub(crate) fn finish(&mut self, outcome: Outcome, now: Instant) -> Report {
        self.refund();
        let retry_after = self.own_pause(now).map(|pause| pause.left(now));
        let journal = self
            .journal
            .take()
            .map_or(Recorder::new(RequestLabels::NONE, None), |journal| *journal);
        journal.finished(self.settings(), outcome, retry_after, now - self.started)
    }

    fn decide(&mut self, situation: Situation, now: Instant) -> Decision {
        if let (Some(outcome), Class::Transient) = (self.past().halted, situation.class) {
            return Decision::Stop(outcome);
        }
        let mut token = None;
        let decision = decide(&situation, || {
            match (self.throttle(), &self.settings().shared.budget) {
                (Some(throttle), _) => throttle.allows(self.partition),
                (None, Some(budget)) => {
                    token = budget.withdraw(self.partition, now);
                    token.is_some()
                }
                (None, None) => true,
            }
        });
        self.past().token = token;
        if let Decision::RetryAfter(wait) = decision {
            self.tell_retry(wait);
        }
        decision
    }

    fn tell_retry(&mut self, wait: Duration) {
        let resend_count = self.attempts;
        let (journal, settings) = self.journal();
        journal.retrying(settings, resend_count, wait);
    }

    /// The situation of an attempt that only the limits and `pause` stand in the way of.
    fn situation(&self, pause: Option<Pause>, now: Instant) -> Situation {
        let settings = self.settings();
        let since = self
            .past
            .as_ref()
            .and_then(|past| past.moved)
            .unwrap_or(self.started);
        Situation {
            class: Class::Transient,
            safe_to_repeat: true,
            server_wait: pause.map(|pause| pause.left(now)),
            spread: pause.map_or(Duration::ZERO, |pause| {
                fraction_of(pause.length, SPREAD * settings.draw())
            }),
            max_retry_after: settings.max_retry_after,
            attempt_left: self.attempts < self.max_attempts(),
            replayable: true,
            backoff: Duration::ZERO,
            time: self.deadline().map(|deadline| TimeLeft {
                left: deadline - now,
                total: deadline - since,
            }),
        }
    }

    fn next_backoff(&mut self) -> Duration {
        let past = self.past();
        past.step = past.step.saturating_add(1);
        let (step, settings) = (past.step, self.settings());
        self.plan()
            .map_or(&settings.backoff, |plan| &plan.backoff)
            .delay(step, settings.draw())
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
        let pause = self
            .shared_pause(now)
            .map(|shared| shared.or_later(own, now))
            .or(own);
        self.past().pause = pause;
        pause
    }

    #[inline]
    fn throttle(&self) -> Option<&Throttle> {
        self.grpc
            .as_ref()
            .and(self.settings().grpc.as_ref())?
            .throttle
            .as_ref()
    }
}
