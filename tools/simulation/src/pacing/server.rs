//! Servers that have a quota, and the ways in which they state it.

use std::time::{Duration, UNIX_EPOCH};

use http::Response;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

/// The server's clock at the start of a run.
const EPOCH: f64 = 1_772_359_200.0;
/// A call of the usual cost uses this many tokens.
const TOKENS: f64 = 1_000.0;

/// Rates are calls a second, and spans are seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quota {
    /// A rate and a size.
    Bucket(f64, f64),
    /// A bucket of 50 whose rate changes after a minute.
    Changing(f64, f64),
    /// So many calls in each span.
    Window(f64, f64),
    AtATime(usize),
    /// This share is refused whatever the rate.
    Noise(f64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Says {
    Nothing,
    RetryAfter,
    GitHub,
    Draft6,
    GitLab,
    Draft7,
    Draft8,
    OpenAi,
    OpenAiTokens,
    Anthropic,
    AnthropicTokens,
    Discord,
    Docker,
    Shopify,
}

pub struct Server {
    pub quota: Quota,
    pub says: Says,
    pub dice: SmallRng,
    used: f64,
    since: f64,
    pub running: usize,
}

impl Quota {
    /// The seconds that a batch of this `size` needs at least, with so many `workers`.
    pub fn ideal(self, size: f64, workers: f64, latency: f64) -> f64 {
        let of_quota = match self {
            Self::Bucket(rate, burst) => (size - burst) / rate,
            Self::Changing(first, later) => 60.0 + (size - 50.0 - 60.0 * first) / later,
            Self::Window(calls, span) => ((size / calls).ceil() - 1.0) * span,
            Self::AtATime(most) => size * 0.2 / most as f64,
            // Each refusal costs its worker a backoff.
            Self::Noise(share) => size * (latency + share / (1.0 - share) * 0.5) / workers,
        };
        of_quota.max(size * latency / workers)
    }

    /// The calls a second that a bucket gets back at this time, and its size.
    pub fn bucket(self, now: f64) -> Option<(f64, f64)> {
        match self {
            Self::Bucket(rate, size) => Some((rate, size)),
            Self::Changing(first, later) => Some((if now < 60.0 { first } else { later }, 50.0)),
            _ => None,
        }
    }
}

impl Server {
    pub fn new(quota: Quota, says: Says, seed: u64) -> Self {
        Self {
            quota,
            says,
            dice: SmallRng::seed_from_u64(seed),
            used: 0.0,
            since: 0.0,
            running: 0,
        }
    }

    /// Answers a request of this `cost` that arrives `now`.
    pub fn answer(&mut self, cost: f64, now: f64) -> Response<()> {
        let (is_ok, size, reset, wait) = match (self.quota, self.quota.bucket(now)) {
            (_, Some((rate, size))) => {
                self.used = (self.used - (now - self.since) * rate).max(0.0);
                self.since = now;
                let (is_ok, missing) = (self.spend(cost, size), self.used + cost - size);
                (is_ok, size, self.used / rate, missing / rate)
            }
            (Quota::Window(size, span), _) => {
                if now >= self.since + span {
                    (self.since, self.used) = ((now / span).floor() * span, 0.0);
                }
                let left = self.since + span - now;
                (self.spend(cost, size), size, left, left)
            }
            (Quota::AtATime(most), _) => (self.running < most, 0.0, 0.0, 1.0),
            (Quota::Noise(share), _) => (!self.dice.random_bool(share), 0.0, 0.0, 1.0),
            _ => unreachable!(),
        };
        self.running += usize::from(is_ok);

        let mut response = Response::builder().status(if is_ok { 200 } else { 429 });
        if !is_ok && self.says != Says::Nothing {
            response = response.header("retry-after", wait.ceil().max(1.0) as u64);
        }
        for line in self
            .says
            .headers(size, size - self.used, reset, now)
            .lines()
        {
            let (name, value) = line.split_once(": ").unwrap();
            response = response.header(name, value);
        }
        response.body(()).unwrap()
    }

    fn spend(&mut self, cost: f64, size: f64) -> bool {
        let has_room = self.used + cost <= size + 1e-9;
        self.used += if has_room { cost } else { 0.0 };
        has_room
    }
}

impl Says {
    pub fn counts_tokens(self) -> bool {
        matches!(self, Self::OpenAiTokens | Self::AnthropicTokens)
    }

    fn headers(self, size: f64, left: f64, reset: f64, now: f64) -> String {
        let (unit, scale) = match self.counts_tokens() {
            true => ("tokens", TOKENS),
            false => ("requests", 1.0),
        };
        let (size, left) = ((size * scale) as u64, (left * scale + 1e-6) as u64);
        let (seconds, unix) = (reset.ceil(), (EPOCH + now + reset).ceil());
        let time = |seconds| UNIX_EPOCH + Duration::from_secs_f64(seconds);
        let date = || httpdate::fmt_http_date(time(EPOCH + now));
        match self {
            Self::Nothing | Self::RetryAfter => String::new(),
            Self::GitHub => format!(
                "date: {}\nx-ratelimit-limit: {size}\nx-ratelimit-remaining: {left}\n\
                 x-ratelimit-reset: {unix}\nx-ratelimit-resource: core",
                date()
            ),
            Self::Draft6 => format!(
                "ratelimit-limit: {size}\nratelimit-remaining: {left}\nratelimit-reset: {seconds}"
            ),
            Self::GitLab => format!(
                "date: {}\nratelimit-limit: 60\nratelimit-remaining: {left}\nratelimit-reset: {unix}",
                date()
            ),
            Self::Draft7 => format!("ratelimit: limit={size}, remaining={left}, reset={seconds}"),
            Self::Draft8 => format!("ratelimit: \"all\";r={left};t={seconds}"),
            Self::OpenAi | Self::OpenAiTokens => format!(
                "x-ratelimit-limit-{unit}: {size}\nx-ratelimit-remaining-{unit}: {left}\n\
                 x-ratelimit-reset-{unit}: {reset:.3}s"
            ),
            Self::Anthropic | Self::AnthropicTokens => format!(
                "date: {}\nanthropic-ratelimit-{unit}-limit: {size}\n\
                 anthropic-ratelimit-{unit}-remaining: {left}\nanthropic-ratelimit-{unit}-reset: {}",
                date(),
                humantime::format_rfc3339_seconds(time(unix))
            ),
            Self::Discord => format!(
                "x-ratelimit-limit: {size}\nx-ratelimit-remaining: {left}\n\
                 x-ratelimit-reset-after: {reset:.3}\nx-ratelimit-bucket: abcd"
            ),
            Self::Docker => format!("ratelimit-remaining: {left};w=21600"),
            Self::Shopify => format!("x-shopify-shop-api-call-limit: {}/{size}", size - left),
        }
    }
}
