//! What a response says remains of its quotas. A count that cannot be read whole is left out.
//!
//! | Sender | Headers | The reset |
//! |---|---|---|
//! | GitHub, GitLab, Kong, express-rate-limit, Flask-Limiter | `x-ratelimit-remaining` and `-reset`, also without `x-` or as `x-rate-limit-` | seconds from now, or a Unix time |
//! | Discord | `x-ratelimit-remaining`, `-reset-after` | seconds with a fraction |
//! | IETF draft 7 | `ratelimit: limit=100, remaining=50, reset=5` | seconds |
//! | later IETF drafts | `ratelimit: "name";r=50;t=30`, or with `a` and `w` | seconds |
//! | OpenAI | `x-ratelimit-{limit,remaining,reset}-{requests,tokens,project-tokens}` | until the bucket is full, such as `6m0s` |
//! | Anthropic | `anthropic-ratelimit-{requests,tokens,input-tokens,output-tokens}-{limit,remaining,reset}` | when it is full, in RFC 3339 |
//! | Docker Hub | `ratelimit-remaining: 76;w=21600` | none |
//! | Shopify | `x-shopify-shop-api-call-limit: 32/40` | none |
//!
//! A count is ignored if it is negative, cannot be read or comes from a cache, if its limit is 0, or if its
//! reset is in the past or more than 32 days away.

use std::time::{Duration, SystemTime};

use http::header::AGE;
use http::{HeaderMap, HeaderName};

use super::header::{Clock, members, name, values};
use super::{SECOND, decimal, rate_limit};

/// A response is read for at most this many quotas.
pub(crate) const MAX_QUOTAS: usize = 8;

/// The longest real quotas are monthly.
const LONGEST_RESET: Duration = Duration::from_secs(32 * 24 * 60 * 60);

/// The headers that state one quota.
pub(super) struct Spelling {
    pub(super) remaining: HeaderName,
    pub(super) reset: HeaderName,
    other_reset: Option<HeaderName>,
    size: HeaderName,
    /// Whether the reset is the time when a bucket is full, not the end of a window.
    is_bucket: bool,
}

macro_rules! window {
    ($prefix:literal, $reset:literal) => {
        Spelling {
            remaining: name(concat!($prefix, "remaining")),
            reset: name(concat!($prefix, $reset)),
            other_reset: None,
            size: name(concat!($prefix, "limit")),
            is_bucket: false,
        }
    };
}

macro_rules! bucket {
    ($prefix:literal, $suffix:literal) => {
        bucket!($prefix, $suffix, None)
    };
    ($prefix:literal, $suffix:literal, $other_reset:expr) => {
        Spelling {
            remaining: name(concat!($prefix, "remaining", $suffix)),
            reset: name(concat!($prefix, "reset", $suffix)),
            other_reset: $other_reset,
            size: name(concat!($prefix, "limit", $suffix)),
            is_bucket: true,
        }
    };
}

/// The spellings of a single quota, in order of rank.
pub(super) static WINDOWS: [Spelling; 4] = [
    window!("ratelimit-", "reset"),
    // Discord sends this beside a Unix time, and it needs no clock.
    window!("x-ratelimit-", "reset-after"),
    window!("x-ratelimit-", "reset"),
    window!("x-rate-limit-", "reset"),
];

/// OpenAI's quotas, which hold at once. Azure spells the reset of the tokens in its own way.
pub(super) static OPENAI: [Spelling; 3] = [
    bucket!("x-ratelimit-", "-requests"),
    bucket!(
        "x-ratelimit-",
        "-tokens",
        Some(name("x-rate-limit-reset-tokens"))
    ),
    bucket!("x-ratelimit-", "-project-tokens"),
];

static ANTHROPIC: [Spelling; 4] = [
    bucket!("anthropic-ratelimit-requests-", ""),
    bucket!("anthropic-ratelimit-tokens-", ""),
    bucket!("anthropic-ratelimit-input-tokens-", ""),
    bucket!("anthropic-ratelimit-output-tokens-", ""),
];

static GLOBAL: HeaderName = name("x-ratelimit-global");
static SHOPIFY: HeaderName = name("x-shopify-shop-api-call-limit");

/// GitHub's and Discord's names for the quota that a request has counted toward.
static BUCKET_NAMES: [HeaderName; 2] = [name("x-ratelimit-resource"), name("x-ratelimit-bucket")];

/// What one response says of its quotas.
#[derive(Debug, PartialEq)]
pub(crate) struct Quotas {
    /// The server's name for them, if it has several for different routes.
    pub(crate) bucket: Option<String>,
    pub(crate) counts: Vec<Count>,
    /// Whether it says, as Discord does, that its limit holds for every request.
    pub(crate) is_global: bool,
}

/// What remains of one quota.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Count {
    /// Tells it from the others of its response.
    pub(crate) name: String,
    pub(crate) remaining: u64,
    pub(crate) reset: Option<Duration>,
    /// Present if the reset is the time when a bucket of this size is full.
    pub(crate) size: Option<u64>,
    /// Whether a call uses many units, not one.
    pub(crate) is_of_tokens: bool,
}

/// Whether any header is named like one of a quota or a wait. Most responses have none, and one look
/// at their names is cheaper than a lookup of each spelling.
pub(super) fn may_state_limit(headers: &HeaderMap) -> bool {
    let prefixes = [
        "x-rate",
        "ratelimit",
        "anthropic-rate",
        "x-shopify-shop",
        "retry-after",
        "x-ms-retry",
        "x-amz-retry",
    ];
    let is_like = |name: &HeaderName| prefixes.iter().any(|it| name.as_str().starts_with(it));
    headers.keys().any(is_like)
}

/// `None` if the response states no quota.
pub(crate) fn quotas(headers: &HeaderMap, local: impl FnOnce() -> SystemTime) -> Option<Quotas> {
    // A response from a cache has the counts of its own time.
    let is_cached = || members(headers, &AGE).filter_map(units).any(|age| age > 0);
    if !may_state_limit(headers) || is_cached() {
        return None;
    }

    let clock = Clock::new(headers, local());
    let mut counts: Vec<_> = structured(headers).take(MAX_QUOTAS).collect();
    if counts.is_empty() {
        let is_sent = |header| headers.contains_key(header);
        let sent = || WINDOWS.iter().filter(|it| is_sent(&it.remaining));
        let window = sent().find(|it| is_sent(&it.reset)).or(sent().next());
        let spellings = window.into_iter().chain(&OPENAI).chain(&ANTHROPIC);
        for spelling in spellings {
            counts.extend(spelling.counts(headers, clock));
        }
        counts.extend(shopify(headers));
        counts.truncate(MAX_QUOTAS);
    }
    counts.retain(|count| count.reset <= Some(LONGEST_RESET));
    let bucket = (BUCKET_NAMES.iter()).find_map(|name| values(headers, name).next());
    let bucket = bucket.map(|name| name.trim().to_owned());
    let is_global = values(headers, &GLOBAL).any(|it| it.trim().eq_ignore_ascii_case("true"));
    (bucket.is_some() || is_global || !counts.is_empty()).then_some(Quotas {
        bucket,
        counts,
        is_global,
    })
}

impl Spelling {
    /// The name that the reset has in these `headers`.
    pub(super) fn reset(&self, headers: &HeaderMap) -> &HeaderName {
        let other = self.other_reset.as_ref();
        other
            .filter(|_| !headers.contains_key(&self.reset))
            .unwrap_or(&self.reset)
    }

    /// A header may list several quotas, as Brave's do. Each has the same position in all of them.
    fn counts(&self, headers: &HeaderMap, clock: Clock) -> impl Iterator<Item = Count> {
        let listed = members(headers, &self.remaining).take(MAX_QUOTAS);
        listed.enumerate().filter_map(move |(index, remaining)| {
            let member = |name| members(headers, name).nth(index);
            let size = member(&self.size).and_then(units);
            let reset = match member(self.reset(headers)) {
                // A count whose reset is in the past is out of date.
                Some(text) => Some(clock.reset(text)?),
                None => None,
            };
            let is_of_tokens = self.remaining.as_str().contains("tokens");
            Some(Count {
                name: format!("{} {index}", self.remaining),
                // Nothing could ever pass a quota of size zero.
                remaining: units(remaining).filter(|_| size != Some(0))?,
                reset,
                size: size.filter(|_| self.is_bucket),
                is_of_tokens,
            })
        })
    }
}

impl Count {
    fn of_requests(name: String, remaining: u64, reset: Option<Duration>) -> Self {
        Self {
            name,
            remaining,
            reset,
            size: None,
            is_of_tokens: false,
        }
    }
}

fn structured(headers: &HeaderMap) -> impl Iterator<Item = Count> {
    rate_limit::items(headers).filter_map(|item| {
        let remaining = item.remaining?.try_into().ok()?;
        Some(Count::of_requests(item.name, remaining, item.reset))
    })
}

/// `32/40`: how much of the bucket is used, and its size.
fn shopify(headers: &HeaderMap) -> Option<Count> {
    let (used, size) = values(headers, &SHOPIFY).next()?.split_once('/')?;
    let size = units(size).filter(|size| *size > 0)?;
    let remaining = size.saturating_sub(units(used)?);
    Some(Count::of_requests(SHOPIFY.to_string(), remaining, None))
}

/// Reads `76`, Reddit's `76.0` and Docker Hub's `76;w=21600`. Azure's `-1` means unknown.
fn units(text: &str) -> Option<u64> {
    let number = text.split(';').next()?.trim();
    Some(decimal(number, SECOND)?.as_secs())
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;
    use crate::testing::{check, headers, secs};

    /// 2026-03-01T10:00:00Z.
    const NOW: u64 = 1_772_359_200;

    /// Each count, with its reset in milliseconds.
    fn read(fields: &str) -> Vec<(u64, Option<u128>)> {
        let found = quotas(&headers(fields), || UNIX_EPOCH + secs(NOW));
        let counts = found.into_iter().flat_map(|found| found.counts);
        let plain = |count: Count| (count.remaining, count.reset.map(|it| it.as_millis()));
        counts.map(plain).collect()
    }

    #[test]
    fn each_spelling_of_one_quota_is_read() {
        for fields in [
            "x-ratelimit-limit: 60\nx-ratelimit-remaining: 7\nx-ratelimit-reset: 1772359230",
            "x-ratelimit-remaining: 7.0\nx-ratelimit-reset: 30",
            "x-ratelimit-remaining: 7\nx-ratelimit-reset: 1772359230000",
            "x-rate-limit-remaining: 7\nx-rate-limit-reset: 1772359230",
            "ratelimit-limit: 100\nratelimit-remaining: 7\nratelimit-reset: 30",
            // GitLab scales its limit to a minute, so more than the limit may remain.
            "ratelimit-limit: 2\nratelimit-remaining: 7\nratelimit-reset: 1772359230",
            "ratelimit: limit=100, remaining=7, reset=30",
            "ratelimit: \"a\"; r=7; t=30\nratelimit-policy: \"a\"; q=100; w=60",
            "ratelimit: \"a\";a=7;w=30\nx-ratelimit-remaining: 7\nx-ratelimit-reset: 31",
            "x-ratelimit-remaining: 7\nx-ratelimit-reset: 1772359999\nx-ratelimit-reset-after: 30.000",
            "x-ratelimit-remaining-requests: 7\nx-ratelimit-reset-requests: 0m30s",
            "anthropic-ratelimit-output-tokens-remaining: 7\n\
             anthropic-ratelimit-output-tokens-reset: 2026-03-01T10:00:30Z",
            // The server's clock is a year behind ours.
            "date: Sat, 01 Mar 2025 10:00:00 GMT\nx-ratelimit-remaining: 7\nx-ratelimit-reset: 1740823230",
            "age: 0\nratelimit-remaining: 7\nratelimit-reset: 30",
        ] {
            assert_eq!(read(fields), [(7, Some(30_000))], "{fields}");
        }
        for fields in [
            "ratelimit-remaining: 8;w=21600",
            "x-shopify-shop-api-call-limit: 32/40",
            "ratelimit: \"a\";r=8",
        ] {
            assert_eq!(read(fields), [(8, None)], "{fields}");
        }
    }

    #[test]
    fn several_quotas_are_kept_apart() {
        for fields in [
            "ratelimit: \"second\";r=1;t=1, \"day\";r=900;t=360",
            "ratelimit: \"second\";r=1;t=1\nratelimit: \"day\";r=900;t=360",
            "x-ratelimit-remaining: 1, 900\nx-ratelimit-reset: 1, 360",
            "x-ratelimit-remaining-requests: 1\nx-ratelimit-reset-requests: 1s\n\
             x-ratelimit-remaining-tokens: 900\nx-ratelimit-reset-tokens: 6m0s",
        ] {
            assert_eq!(read(fields), [(1, Some(1_000)), (900, Some(360_000))]);
            let counts = quotas(&headers(fields), SystemTime::now).unwrap().counts;
            assert_ne!(counts[0].name, counts[1].name);
        }
        let many = format!("x-ratelimit-remaining: {}", "1,".repeat(50));
        assert_eq!(read(&many).len(), MAX_QUOTAS);
    }

    #[test]
    fn what_is_absurd_malformed_or_out_of_date_is_left_out() {
        for fields in [
            "x-ratelimit-remaining-tokens: -1\nx-ratelimit-reset-tokens: 0",
            "x-ratelimit-limit-tokens: 0\nx-ratelimit-remaining-tokens: 0",
            "x-ratelimit-remaining: none\nx-ratelimit-reset: 30",
            "x-ratelimit-remaining: 0\nx-ratelimit-reset: soon",
            "x-ratelimit-remaining: 0\nx-ratelimit-reset: -5",
            "x-ratelimit-remaining: 0\nx-ratelimit-reset: 1772359100",
            "x-ratelimit-remaining: 0\nx-ratelimit-reset: 99999999999999999999999",
            "x-ratelimit-remaining: 0\nx-ratelimit-reset: 31536000",
            "x-ratelimit-reset: 30\nx-ratelimit-limit: 60",
            "age: 20\nx-ratelimit-remaining: 0\nx-ratelimit-reset: 30",
            "ratelimit: \"a\";r=-1;t=30",
            "ratelimit: \"a\";r=0;t=999999999999",
            "ratelimit: \"a;r=0",
            "x-shopify-shop-api-call-limit: 0/0",
            "x-shopify-shop-api-call-limit: 40",
            "retry-after: 30",
        ] {
            assert_eq!(read(fields), [], "{fields}");
        }
    }

    #[test]
    fn any_value_gives_a_bounded_reset_or_nothing() {
        let value = "[-0-9.,;/=\"a-z ]{0,24}";
        check((value, value), |(count, reset)| {
            let fields = format!(
                "ratelimit: {count}\nx-ratelimit-remaining: {count}\nx-ratelimit-reset: {reset}"
            );
            let longest = Some(LONGEST_RESET.as_millis());
            assert!(read(&fields).iter().all(|(_, reset)| *reset <= longest));
        });
    }
}
