//! Which timeouts apply to a call. The user's always do, and the defaults only where they suit.

use std::time::Duration;

pub(crate) const DEFAULT_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(15);
pub(crate) const DEFAULT_TOTAL_TIMEOUT: Duration = Duration::from_secs(45);

/// A body without a length may be made while it is sent, as an export is, so it may be silent for longer.
const DEFAULT_SILENCE: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    pub(crate) attempt: TimeoutSetting,
    pub(crate) total: TimeoutSetting,
    /// A preset may have a longer one than ours.
    pub(crate) default_total: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum TimeoutSetting {
    #[default]
    Default,
    Set(Option<Duration>),
    /// The client limits each attempt to this itself, so the default does not apply.
    Client(Duration),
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
    /// The user's, which is counted from the start and always ends what it limits.
    Fixed(Duration),
    /// A default, which is counted from the last progress of an upload.
    Idle(Duration),
}

impl Timeout {
    pub(crate) fn span(self) -> Duration {
        let (Self::Fixed(span) | Self::Idle(span)) = self;
        span
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            attempt: TimeoutSetting::Default,
            total: TimeoutSetting::Default,
            default_total: DEFAULT_TOTAL_TIMEOUT,
        }
    }
}

impl Timeouts {
    pub(crate) fn attempt(&self, defaults: DefaultTimeouts) -> Option<Timeout> {
        match self.attempt {
            TimeoutSetting::Set(span) => span.map(Timeout::Fixed),
            TimeoutSetting::Client(_) => None,
            TimeoutSetting::Default if defaults == DefaultTimeouts::Both => {
                // Who allows a call ten minutes does not expect an answer within 15 s.
                let total = self.total(defaults).map_or(Duration::ZERO, Timeout::span);
                let third = (total > DEFAULT_TOTAL_TIMEOUT).then(|| total / 3);
                Some(Timeout::Idle(third.unwrap_or(DEFAULT_ATTEMPT_TIMEOUT)))
            }
            TimeoutSetting::Default => None,
        }
    }

    pub(crate) fn total(&self, defaults: DefaultTimeouts) -> Option<Timeout> {
        match (self.total, self.attempt) {
            (TimeoutSetting::Set(span), _) => span.map(Timeout::Fixed),
            _ if defaults == DefaultTimeouts::Neither => None,
            (_, TimeoutSetting::Set(Some(attempt)) | TimeoutSetting::Client(attempt)) => Some(
                Timeout::Idle(self.default_total.max(attempt.saturating_mul(3))),
            ),
            _ => Some(Timeout::Idle(self.default_total)),
        }
    }

    /// Neither timeout is shorter than this. `None` if there is none.
    pub(crate) fn lower_bound(&self, defaults: DefaultTimeouts) -> Option<Duration> {
        match (self.attempt, self.total) {
            (TimeoutSetting::Default, TimeoutSetting::Default)
                if defaults != DefaultTimeouts::Neither =>
            {
                Some(DEFAULT_ATTEMPT_TIMEOUT.min(self.default_total))
            }
            _ => {
                let both = [self.attempt(defaults), self.total(defaults)];
                both.into_iter().flatten().map(Timeout::span).min()
            }
        }
    }

    /// Gives a call only the time that is `left` of an earlier one.
    pub(crate) fn shorten_to(&mut self, left: Duration) {
        self.default_total = left;
        if let TimeoutSetting::Set(Some(total)) = &mut self.total {
            *total = left;
        }
    }

    /// How long a read of a response body may wait, unless that is a live stream.
    pub(crate) fn body(&self, has_length: bool) -> Option<Duration> {
        let total = self.total(DefaultTimeouts::Both)?.span();
        let is_set = matches!(self.total, TimeoutSetting::Set(_))
            || matches!(
                self.attempt,
                TimeoutSetting::Set(Some(_)) | TimeoutSetting::Client(_)
            );
        Some(match has_length || is_set {
            true => total,
            false => total.max(DEFAULT_SILENCE),
        })
    }

    /// The same for a body that is resumed after a stall, where the user's own choice is `stall`.
    pub(crate) fn stall(
        &self,
        stall: TimeoutSetting,
        is_finite: bool,
        is_live: bool,
    ) -> Option<Duration> {
        match (stall, self.attempt) {
            (TimeoutSetting::Set(span), _) | (_, TimeoutSetting::Set(span)) => span,
            (_, TimeoutSetting::Client(_)) => None,
            _ if is_finite => Some(DEFAULT_ATTEMPT_TIMEOUT),
            _ => self.body(false).filter(|_| !is_live),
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
        let timeouts = Timeouts {
            attempt,
            total,
            ..Timeouts::default()
        };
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
    fn no_timeout_is_below_the_lower_bound() {
        use DefaultTimeouts::{Both, Neither, TotalOnly};
        let spans = [0, 5, 15, 45, 46, 600].map(secs);
        let settings = [TimeoutSetting::Default, TimeoutSetting::Set(None)]
            .into_iter()
            .chain(spans.map(Some).map(TimeoutSetting::Set))
            .chain(spans.map(TimeoutSetting::Client));
        for (attempt, total) in settings
            .clone()
            .flat_map(|a| settings.clone().map(move |b| (a, b)))
        {
            for (default_total, defaults) in spans
                .into_iter()
                .flat_map(|a| [Both, TotalOnly, Neither].map(|b| (a, b)))
            {
                let timeouts = Timeouts {
                    attempt,
                    total,
                    default_total,
                };
                let bound = timeouts.lower_bound(defaults).unwrap_or(Duration::MAX);
                let both = [timeouts.attempt(defaults), timeouts.total(defaults)];
                assert!(
                    both.iter().flatten().all(|it| bound <= it.span()),
                    "{timeouts:?}"
                );
            }
        }
    }

    #[test]
    fn the_clients_own_timeout_displaces_the_defaults() {
        let client = TimeoutSetting::Client(secs(120));
        assert_eq!(
            both(client, TimeoutSetting::Default, DefaultTimeouts::Both),
            [None, Some(Idle(secs(360)))]
        );
    }
}
