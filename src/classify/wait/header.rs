//! The values of a header, and the times that they name.
//!
//! | Form | Example |
//! |---|---|
//! | seconds, also with decimals | `120`, `0.503` |
//! | an HTTP date in any of its three forms, also with `UTC` or `+0000` | `Sun, 06 Nov 1994 08:49:37 GMT` |
//! | RFC 3339, also without seconds | `2026-03-01T10:00:00+01:00` |
//! | a Unix time within a year of now | `1772359200` |
//! | a duration | `370ms`, `1m30s` |
//! | several, repeated or joined by commas | the longest wins |
//!
//! A time is measured from the response's own `Date` header where that is valid, so a wrong clock on either
//! side does no harm. A number with too many digits counts as a wait that is too long. A value that is
//! negative, in the past or only partly readable is ignored.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::header::{DATE, ValueIter};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::date;
use super::number::{self, SECOND, decimal};

/// A number this close to the present is a Unix time: nobody asks for a wait of fifty years.
pub(super) const NEAR: Duration = Duration::from_secs(366 * 24 * 60 * 60);

/// In a reset header, which often holds a Unix time, every number from here on is one.
const FIRST_UNIX_TIME: Duration = Duration::from_secs(1_000_000_000);

pub(super) const fn name(text: &'static str) -> HeaderName {
    HeaderName::from_static(text)
}

#[derive(Clone, Copy)]
pub(super) struct Clock {
    now: SystemTime,
    local: SystemTime,
}

impl Clock {
    /// Measured from 1970, a date is in the future whatever our own clock says.
    pub(super) const EPOCH: Self = Self {
        now: UNIX_EPOCH,
        local: UNIX_EPOCH,
    };

    /// Measuring from the server's own clock makes a wrong clock on either side harmless.
    pub(super) fn new(headers: &HeaderMap, local: SystemTime) -> Self {
        let stated = values(headers, &DATE).next().and_then(date::parse);
        Self {
            now: stated.unwrap_or(local),
            local,
        }
    }

    /// RFC 9110, section 10.2.3, and the other forms that real servers send.
    pub(super) fn retry_after(self, value: &str) -> Option<Duration> {
        match decimal(value, SECOND) {
            Some(number) => self
                .unix_time(number)
                .map_or(Some(number), |time| self.until(time)),
            None => {
                number::with_units(value).or_else(|| self.until(since_epoch(date::parse(value)?)))
            }
        }
    }

    pub(super) fn reset(self, value: &str) -> Option<Duration> {
        match decimal(value, SECOND) {
            Some(number) if number >= FIRST_UNIX_TIME * 1_000 => self.until(number / 1_000),
            Some(number) if number >= FIRST_UNIX_TIME => self.until(number),
            _ => self.retry_after(value),
        }
    }

    /// The time that `number` stands for, if it is near the present in seconds or milliseconds.
    fn unix_time(self, number: Duration) -> Option<Duration> {
        let presents = [self.now, self.local].map(since_epoch);
        // A device whose clock starts at 1970 must not turn every short wait into a time.
        let is_near = |time: &Duration| {
            *time > NEAR && presents.iter().any(|now| now.abs_diff(*time) <= NEAR)
        };
        [number, number / 1_000].into_iter().find(is_near)
    }

    /// `None` for a time in the past.
    fn until(self, time: Duration) -> Option<Duration> {
        time.checked_sub(since_epoch(self.now))
    }
}

fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

pub(super) fn values<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a str> + use<'a> {
    headers
        .get_all(name)
        .into_iter()
        .filter_map(|value| value.to_str().ok())
}

/// The values of a header that a proxy may have joined with commas. The comma in a date stays.
pub(super) fn members<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Members<'a> {
    let lines = headers.get_all(name).into_iter();
    Members { lines, rest: None }
}

/// A type of its own, so that all who read a header share its code.
pub(super) struct Members<'a> {
    lines: ValueIter<'a, HeaderValue>,
    rest: Option<&'a str>,
}

impl<'a> Iterator for Members<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let text = (self.rest).or_else(|| self.lines.find_map(|line| line.to_str().ok()))?;
        let mut commas = text.match_indices(',').map(|(position, _)| position);
        let first = commas.next();
        let in_date = first.is_some_and(|end| date::is_weekday(text[..end].trim()));
        let end = if in_date { commas.next() } else { first };
        self.rest = end.map(|end| &text[end + 1..]);
        Some(text[..end.unwrap_or(text.len())].trim())
    }
}
