//! The wait that a server names in its headers. A value that cannot be read whole counts as absent.

mod date;
mod number;
mod quota;
mod rate_limit;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, StatusCode};

pub(crate) use self::number::{MILLISECOND, SECOND, decimal};
pub(crate) use self::quota::{Count, MAX_QUOTAS, Quotas, may_state_limit, quotas};
use self::quota::{OPENAI, Spelling, WINDOWS};

/// When the server wants the next attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    AtLeast(Duration),
    /// gRPC's pushback, which replaces the backoff and restarts it.
    Exactly(Duration),
    Never,
}

/// A number this close to the present is a Unix time: nobody asks for a wait of fifty years.
const NEAR: Duration = Duration::from_secs(366 * 24 * 60 * 60);

/// In a reset header, which often holds a Unix time, every number from here on is one.
const FIRST_UNIX_TIME: Duration = Duration::from_secs(1_000_000_000);

/// These name a wait in milliseconds: OpenAI's and Azure's, Azure's, and that of AWS.
static MILLISECOND_HEADERS: [HeaderName; 3] = [
    name("retry-after-ms"),
    name("x-ms-retry-after-ms"),
    name("x-amz-retry-after"),
];

static RATE_LIMIT: HeaderName = name("ratelimit");

const fn name(text: &'static str) -> HeaderName {
    HeaderName::from_static(text)
}

/// The wait in a failed response, from the header of highest rank that has one.
pub(crate) fn server_wait(
    status: StatusCode,
    headers: &HeaderMap,
    local: SystemTime,
) -> Option<Duration> {
    if !may_state_limit(headers) {
        return None;
    }
    let clock = Clock::new(headers, local);
    let is_limited = status == StatusCode::TOO_MANY_REQUESTS;
    let quota = |Spelling {
                     reset, remaining, ..
                 }: &Spelling| Quota {
        reset: members(headers, reset)
            .filter_map(|value| clock.reset(value))
            .max(),
        is_spent: members(headers, remaining).filter_map(is_spent).max(),
    };
    let from_resets = |group: &[_]| Quota::wait(group.iter().map(quota), is_limited);
    let structured = rate_limit::items(values(headers, &RATE_LIMIT)).map(|item| Quota {
        reset: item.reset,
        is_spent: item.remaining.map(|count| count <= 0),
    });
    retry_after(headers, clock)
        .or_else(|| Quota::wait(structured, is_limited))
        .or_else(|| WINDOWS.chunks(1).find_map(from_resets))
        .or_else(|| from_resets(&OPENAI))
}

/// Whether the response has a `Retry-After` that can be read, or one of its variants.
pub(crate) fn has_retry_after(headers: &HeaderMap) -> bool {
    // Measured from 1970, a date counts whatever our own clock says.
    retry_after(
        headers,
        Clock {
            now: UNIX_EPOCH,
            local: UNIX_EPOCH,
        },
    )
    .is_some()
}

/// The time that a caller has left, by a header that holds milliseconds.
pub(crate) fn time_left(headers: &HeaderMap, name: &HeaderName) -> Option<Duration> {
    // Envoy writes 0 for a route without a timeout.
    let is_limit = |left: &Duration| !(left.is_zero() && name.as_str().starts_with("x-envoy-"));
    milliseconds(headers, name).filter(is_limit).min()
}

/// The values of a header that holds milliseconds.
fn milliseconds<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = Duration> + use<'a> {
    members(headers, name).filter_map(|value| decimal(value, MILLISECOND))
}

fn retry_after(headers: &HeaderMap, clock: Clock) -> Option<Duration> {
    let millis = |name| milliseconds(headers, name).max();
    let standard = || {
        members(headers, &RETRY_AFTER)
            .filter_map(|value| clock.retry_after(value))
            .max()
    };
    MILLISECOND_HEADERS
        .iter()
        .find_map(millis)
        .or_else(standard)
}

/// Whether less than one request remains. Some servers count on below zero.
fn is_spent(remaining: &str) -> Option<bool> {
    let count = decimal(remaining.strip_prefix('-').unwrap_or(remaining), SECOND)?;
    Some(remaining.starts_with('-') || count.as_secs() == 0)
}

/// What a response says of one quota.
#[derive(Clone, Copy)]
struct Quota {
    reset: Option<Duration>,
    is_spent: Option<bool>,
}

impl Quota {
    /// A reset is a wait only if its quota is spent, or on a 429 that does not say what remains.
    fn wait(quotas: impl Iterator<Item = Self>, is_limited: bool) -> Option<Duration> {
        let (mut spent, mut any, mut says_what_remains) = (None, None, false);
        for Self { reset, is_spent } in quotas {
            spent = spent.max(reset.filter(|_| is_spent == Some(true)));
            any = any.max(reset);
            says_what_remains |= is_spent.is_some();
        }
        if is_limited && !says_what_remains {
            any
        } else {
            spent
        }
    }
}

#[derive(Clone, Copy)]
struct Clock {
    now: SystemTime,
    local: SystemTime,
}

impl Clock {
    /// Measuring from the server's own clock makes a wrong clock on either side harmless.
    fn new(headers: &HeaderMap, local: SystemTime) -> Self {
        let stated = values(headers, &DATE).next().and_then(date::parse);
        Self {
            now: stated.unwrap_or(local),
            local,
        }
    }

    /// RFC 9110, section 10.2.3, and the other forms that real servers send.
    fn retry_after(self, value: &str) -> Option<Duration> {
        match decimal(value, SECOND) {
            Some(number) => self
                .unix_time(number)
                .map_or(Some(number), |time| self.until(time)),
            None => {
                number::with_units(value).or_else(|| self.until(since_epoch(date::parse(value)?)))
            }
        }
    }

    fn reset(self, value: &str) -> Option<Duration> {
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

fn values<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a str> + use<'a> {
    headers
        .get_all(name)
        .into_iter()
        .filter_map(|value| value.to_str().ok())
}

/// The values of a header that a proxy may have joined with commas. The comma in a date stays.
fn members<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a str> + use<'a> {
    values(headers, name).flat_map(|value| {
        let mut rest = Some(value);
        std::iter::from_fn(move || {
            let text = rest?;
            let mut commas = text.match_indices(',').map(|(position, _)| position);
            let first = commas.next();
            let in_date = first.is_some_and(|end| date::is_weekday(text[..end].trim()));
            let end = if in_date { commas.next() } else { first };
            rest = end.map(|end| &text[end + 1..]);
            Some(text[..end.unwrap_or(text.len())].trim())
        })
    })
}

#[cfg(test)]
mod tests;
