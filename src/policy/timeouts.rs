//! Which timeouts apply to a call. The user's always do; the defaults never break a call that works.

use std::time::Duration;

use crate::time::{Expiry, Instant};

const DEFAULT_ATTEMPT: Duration = Duration::from_secs(15);
const DEFAULT_TOTAL: Duration = Duration::from_secs(45);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timeouts {
    pub(crate) attempt: TimeoutSetting,
    pub(crate) total: TimeoutSetting,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum TimeoutSetting {
    #[default]
    Default,
    Set(Option<Duration>),
}

/// Which of the default timeouts suit a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DefaultTimeouts {
    /// A request that may be repeated.
    Both,
    /// A request that may not: cutting its only attempt early would gain nothing.
    TotalOnly,
    /// gRPC, where a stream may rightly wait long for its headers.
    Neither,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Timeout {
    /// Counted from the start.
    Fixed(Duration),
    /// Counted from the last progress of an upload.
    Idle(Duration),
}

impl Timeouts {
    #[inline]
    pub(crate) fn attempt(&self, defaults: DefaultTimeouts) -> Option<Timeout> {
        match self.attempt {
            TimeoutSetting::Set(span) => span.map(Timeout::Fixed),
            TimeoutSetting::Default => {
                (defaults == DefaultTimeouts::Both).then_some(Timeout::Idle(DEFAULT_ATTEMPT))
            }
        }
    }

    /// How long a read of a response body may wait, where the user's own choice is `stall`.
    ///
    /// A body of unknown length may be an event stream, so it has no default limit.
    pub(crate) fn stall(&self, stall: TimeoutSetting, has_length: bool) -> Option<Duration> {
        match (stall, self.attempt) {
            (TimeoutSetting::Set(span), _) | (_, TimeoutSetting::Set(span)) => span,
            _ => has_length.then_some(DEFAULT_ATTEMPT),
        }
    }

    #[inline]
    pub(crate) fn total(&self, defaults: DefaultTimeouts) -> Option<Timeout> {
        match (self.total, self.attempt) {
            (TimeoutSetting::Set(span), _) => span.map(Timeout::Fixed),
            _ if defaults == DefaultTimeouts::Neither => None,
            (_, TimeoutSetting::Set(Some(attempt))) => {
                Some(Timeout::Idle(DEFAULT_TOTAL.max(attempt.saturating_mul(3))))
            }
            _ => Some(Timeout::Idle(DEFAULT_TOTAL)),
        }
    }
}

impl Timeout {
    #[inline]
    pub(crate) fn expiry(self, started: Instant, last_progress: Option<Instant>) -> Expiry {
        match self {
            Self::Fixed(span) => Expiry::after(started, span),
            Self::Idle(span) => Expiry::after(last_progress.unwrap_or(started), span),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Timeout::{Fixed, Idle};
    use super::*;
    use crate::testing::secs;

    fn both(
        attempt: TimeoutSetting,
        total: TimeoutSetting,
        defaults: DefaultTimeouts,
    ) -> [Option<Timeout>; 2] {
        let timeouts = Timeouts { attempt, total };
        [timeouts.attempt(defaults), timeouts.total(defaults)]
    }

    #[test]
    fn defaults_apply_only_where_they_suit() {
        let unset = |defaults| both(TimeoutSetting::Default, TimeoutSetting::Default, defaults);
        assert_eq!(
            unset(DefaultTimeouts::Both),
            [Some(Idle(secs(15))), Some(Idle(secs(45)))]
        );
        assert_eq!(
            unset(DefaultTimeouts::TotalOnly),
            [None, Some(Idle(secs(45)))]
        );
        assert_eq!(unset(DefaultTimeouts::Neither), [None, None]);
    }

    #[test]
    fn the_users_choice_always_applies() {
        let set = |count| TimeoutSetting::Set(Some(secs(count)));
        assert_eq!(
            both(set(1), set(2), DefaultTimeouts::Neither),
            [Some(Fixed(secs(1))), Some(Fixed(secs(2)))]
        );
        assert_eq!(
            both(
                TimeoutSetting::Set(None),
                TimeoutSetting::Set(None),
                DefaultTimeouts::Both
            ),
            [None, None]
        );
        assert_eq!(
            both(set(2), TimeoutSetting::Default, DefaultTimeouts::Both)[1],
            Some(Idle(secs(45)))
        );
        assert_eq!(
            both(set(60), TimeoutSetting::Default, DefaultTimeouts::Both)[1],
            Some(Idle(secs(180)))
        );
    }

    #[test]
    fn only_a_default_starts_afresh() {
        let start = Instant::now();
        let last_progress = Some(start + secs(100));
        assert_eq!(
            Idle(secs(5)).expiry(start, last_progress).instant(),
            start + secs(105)
        );
        assert_eq!(Idle(secs(5)).expiry(start, None).instant(), start + secs(5));
        assert_eq!(
            Fixed(secs(5)).expiry(start, last_progress).instant(),
            start + secs(5)
        );
    }
}
